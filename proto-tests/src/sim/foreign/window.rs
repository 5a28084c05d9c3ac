//! An IKE SA's messages: sealing and opening, message IDs, and retransmission (RFC 7296 section 2.1).

use std::collections::BTreeMap;
use std::time::Duration;

use ikeep::crypto::Plaintext;
use ikeep::ike::{Path, Time};
use ikeep::wire::*;

use super::child_exchanges::ChildRequest;
use super::handshake::Opening;
use super::rekey_ike::IkeRequest;
use super::{Foreign, Output, Profile, Quirk, Serial};
use crate::sim::Purpose;
use crate::sim::excuses::{Excuse, Slot};
use crate::sim::peer::{Session, plaintext};

pub(super) enum Stage {
    /// IKE_AUTH is not done yet.
    Opening(Box<Opening>),
    Established,
    /// The other end's rekey made it while ours was open, and it is not known which one stays.
    Contested,
    /// A rekey has made this other SA in its place.
    Replaced(Serial),
}

pub(super) enum Asked {
    Auth(ChildRequest),
    Child(ChildRequest),
    RekeyIke(IkeRequest),
    DeleteChild(EspSpi),
    DeleteIke,
    Probe,
}

pub(super) struct Retransmission {
    pub due: Time,
    wait: Duration,
    gives_up: Time,
}

pub(super) struct Request {
    pub asked: Asked,
    header: Header,
    sent: Sealed,
    /// `None` once it has stopped resending, after which it never gives up either.
    pub retransmission: Option<Retransmission>,
    /// It will ignore the answer.
    mixed_up: bool,
}

/// A message, and the payloads inside it.
type Sealed = (Vec<u8>, Vec<Payload>);

/// A request whose answer is being computed.
pub(super) struct Computation {
    pub done: Time,
    path: Path,
    request: Message,
    mixed_up: bool,
}

pub(super) struct IkeSa {
    pub session: Session,
    pub stage: Stage,
    pub path: Path,
    pub encapsulated: bool,
    /// Only the other end is behind a NAT, so its messages may move the SA.
    pub follows: bool,
    pub heard: Time,
    pub request: Option<Request>,
    pub computation: Option<Computation>,
    next_expected: u32,
    last_response: Option<Sealed>,
    /// By whether they are of a response, the message ID, and their number.
    fragments: BTreeMap<(bool, MessageId), BTreeMap<u16, Plaintext>>,
}

impl Retransmission {
    pub fn new(profile: Profile, now: Time) -> Self {
        let (wait, _, limit) = profile.retransmission();
        Self {
            due: now + wait,
            wait,
            gives_up: now + limit,
        }
    }

    /// Returns false when it is time to give up.
    pub fn advance(&mut self, profile: Profile, now: Time) -> bool {
        self.wait = self.wait.mul_f64(profile.retransmission().1);
        self.due = (now + self.wait).min(self.gives_up);
        now < self.gives_up
    }
}

impl IkeSa {
    pub fn new(mut session: Session, stage: Stage, path: Path, now: Time) -> Self {
        // IKE_SA_INIT has used its initiator's first message ID.
        let opening = matches!(stage, Stage::Opening(_));
        session.next_id = (opening && session.initiator).into();
        Self {
            next_expected: (opening && !session.initiator).into(),
            session,
            stage,
            path,
            encapsulated: false,
            follows: false,
            heard: now,
            request: None,
            computation: None,
            last_response: None,
            fragments: BTreeMap::new(),
        }
    }

    pub fn asked(&self) -> Option<&Asked> {
        Some(&self.request.as_ref()?.asked)
    }

    pub fn is_established(&self) -> bool {
        matches!(self.stage, Stage::Established)
    }

    fn receives(&self, header: &Header) -> bool {
        let spis = &self.session.spis;
        (header.initiator_spi.0, header.responder_spi.0) == (spis.initiator, spis.responder)
            && header.from_initiator != self.session.initiator
    }

    fn join(&mut self, header: &Header, piece: Plaintext) -> Option<Vec<Payload>> {
        let (number, total) = piece.fragment.map_or((1, 1), |it| (it.number, it.total));
        let key = (header.response, header.id);
        let pieces = self.fragments.entry(key).or_default();
        pieces.insert(number, piece);
        (pieces.len() == usize::from(total)).then_some(())?;
        let pieces = self.fragments.remove(&key)?;
        let bytes: Vec<u8> = pieces.values().flat_map(|it| &it.bytes).copied().collect();
        Some(parse_payloads(pieces[&1].first, &bytes).expect("what the engine sends parses"))
    }
}

impl Foreign {
    pub(super) fn sa(&mut self, serial: Serial) -> &mut IkeSa {
        self.ike_sas.get_mut(&serial).expect("the IKE SA exists")
    }

    pub(super) fn add_ike_sa(&mut self, sa: IkeSa) -> Serial {
        self.serials += 1;
        self.ike_sas.insert(self.serials, sa);
        self.serials
    }

    fn seal(&mut self, session: &Session, header: Header, payloads: Vec<Payload>) -> Sealed {
        let protection = self.profile.suite().protection;
        let iv = self.ivs.next(protection, &mut self.rng);
        let keys = session.keys(session.initiator);
        let bytes = protection.seal(keys, &iv, header, &plaintext(&payloads));
        (bytes.expect("the keys fit the protection"), payloads)
    }

    fn send(&mut self, path: Path, (bytes, payloads): Sealed) {
        self.out.push(Output::Send(path, bytes, payloads));
    }

    pub(super) fn ask(&mut self, serial: Serial, asked: Asked, payloads: Vec<Payload>) {
        let session = self.sa(serial).session.clone();
        let header = session.header(match asked {
            Asked::Auth(_) => Exchange::IKE_AUTH,
            Asked::Child(_) | Asked::RekeyIke(_) => Exchange::CREATE_CHILD_SA,
            _ => Exchange::INFORMATIONAL,
        });
        let sent = self.seal(&session, header, payloads);
        let retransmission = Some(Retransmission::new(self.profile, self.now));
        let sa = self.sa(serial);
        sa.session.next_id += 1;
        (sa.computation.iter_mut()).for_each(|it| it.mixed_up = true);
        sa.request = Some(Request {
            asked,
            header,
            sent: sent.clone(),
            retransmission,
            mixed_up: sa.computation.is_some(),
        });
        let path = sa.path;
        self.send(path, sent);
    }

    pub(super) fn retransmit(&mut self, serial: Serial) -> Option<()> {
        let (profile, now, crossed) = (self.profile, self.now, self.abandons_handshakes());
        let sa = self.ike_sas.get_mut(&serial)?;
        let (path, request) = (sa.path, sa.request.as_mut()?);
        let timer = request.retransmission.as_mut().filter(|it| it.due <= now)?;
        if crossed && matches!(request.asked, Asked::Auth(_)) {
            self.end_ike_sa(serial, "the other end's handshake was quicker", None);
        } else if timer.advance(profile, now) {
            let sent = request.sent.clone();
            self.send(path, sent);
        } else {
            let excuse = Excuse::GaveUp(Slot::of(&request.header));
            self.end_ike_sa(serial, "a request went unanswered", Some(excuse));
        }
        Some(())
    }

    /// Whatever it cannot place, it ignores in silence.
    pub(super) fn receive(&mut self, path: Path, bytes: &[u8]) -> Option<()> {
        let Message { header, payloads } = Message::parse(bytes).ok()?;
        let Some(Payload::Encrypted(encrypted)) = payloads.last() else {
            return self.on_init(path, Message { header, payloads }, bytes);
        };
        let (&serial, sa) = (self.ike_sas.iter_mut()).find(|(_, sa)| sa.receives(&header))?;
        let keys = sa.session.keys(header.from_initiator);
        let piece = (self.profile.suite().protection).open(keys, bytes, encrypted)?;
        let payloads = sa.join(&header, piece)?;
        if header.response {
            let awaited = |it: &mut Request| it.header.id == header.id && !it.mixed_up;
            let request = sa.request.take_if(awaited)?;
            sa.heard = self.now;
            self.on_response(serial, request.asked, &payloads);
        } else if header.id.0 + 1 == sa.next_expected {
            let again = sa.last_response.clone()?;
            self.send(path, again);
        } else if header.id.0 == sa.next_expected && sa.computation.is_none() {
            self.on_request(serial, path, Message { header, payloads });
        }
        Some(())
    }

    fn on_response(&mut self, serial: Serial, asked: Asked, payloads: &[Payload]) {
        match asked {
            Asked::Auth(child) => self.on_auth_response(serial, child, payloads),
            Asked::Child(child) => self.on_child_response(serial, child, payloads, None),
            Asked::RekeyIke(request) => self.on_ike_rekey_response(serial, request, payloads),
            Asked::DeleteChild(spi) => self.on_delete_response(serial, spi, payloads),
            Asked::DeleteIke => self.end_ike_sa(serial, "its Delete is answered", None),
            Asked::Probe => {}
        }
    }

    fn on_request(&mut self, serial: Serial, path: Path, request: Message) {
        let (profile, now, done) = (self.profile, self.now, self.now + self.computing);
        let sa = self.sa(serial);
        let purpose = Purpose::of(request.header.exchange, &request.payloads);
        let admitted = match sa.stage {
            Stage::Opening(_) => purpose == Purpose::Auth && !sa.session.initiator,
            Stage::Contested => purpose == Purpose::DeleteIke,
            Stage::Established | Stage::Replaced(_) => true,
        };
        if !admitted {
            return;
        }
        sa.heard = now;
        if sa.follows || purpose == Purpose::Auth {
            sa.path = path;
        }
        let creates = request.header.exchange == Exchange::CREATE_CHILD_SA;
        if creates && profile.has(Quirk::StopsResending) {
            (sa.request.iter_mut()).for_each(|it| it.retransmission = None);
        }
        let computation = Computation {
            done,
            path,
            request,
            mixed_up: false,
        };
        match creates && profile.has(Quirk::MixesUpExchanges) {
            true => sa.computation = Some(computation),
            false => self.answer(serial, computation),
        }
    }

    pub(super) fn answer(&mut self, serial: Serial, computation: Computation) {
        let Message { header, payloads } = computation.request;
        let session = self.sa(serial).session.clone();
        let excuse = match computation.mixed_up {
            true => Excuse::NeverAnswered,
            false => Excuse::OvertakesAnswer(Slot::of(&header)),
        };
        let answer = match Purpose::of(header.exchange, &payloads) {
            Purpose::Auth => self.answer_auth(serial, &payloads, excuse),
            Purpose::RekeyIke => self.answer_ike_rekey(serial, &payloads),
            Purpose::NewChild | Purpose::RekeyChild | Purpose::CrossCheck => {
                self.answer_child(serial, &payloads, None, excuse)
            }
            Purpose::DeleteChild => self.answer_child_deletes(serial, &payloads),
            Purpose::DeleteIke => self.answer_ike_delete(serial),
            Purpose::Init | Purpose::Probe => Vec::new(),
            Purpose::Intermediate | Purpose::FollowUp => panic!("the model never agrees to ML-KEM"),
        };
        if computation.mixed_up {
            self.mixups += 1;
            return self.log("mixes up two exchanges, and sends no answer");
        }
        let sealed = self.seal(&session, header.reply(), answer);
        if let Some(sa) = self.ike_sas.get_mut(&serial) {
            sa.next_expected += 1;
            sa.last_response = Some(sealed.clone());
        }
        self.send(computation.path, sealed);
    }
}
