//! IKE_SA_INIT as initiator (RFC 7296 sections 1.2 and 2.6). An attempt is not saved: until
//! IKE_AUTH, starting again costs nothing.

use super::Contents;
use super::handshake::{self, Announced, Exchanged, Handshake};
use crate::crypto::{Pair, PrivateKey};
use crate::ike::context::Context;
use crate::ike::peer::Peer;
use crate::ike::proposals::{self, IkeTerms};
use crate::ike::quirks::VENDOR_ID;
use crate::ike::sa::Health;
use crate::ike::timers::Resend;
use crate::ike::{Cause, Dropped, IkeSettings, Path, Time, limits};
use crate::wire::{
    Exchange, Header, IKE_PORT, IkeSpi, KeyShare, Message, MessageId, NAT_T_PORT, NotifyKind,
    Payload,
};

/// RFC 7296 section 2.6.
const COOKIE_LEN: std::ops::RangeInclusive<usize> = 1..=64;

pub enum Attempt {
    Locating {
        since: Time,
    },
    Calling(Box<Call>),
    /// IKE_AUTH follows, unless an older or a crossing IKE SA turns out to work.
    Answered {
        handshake: Box<Handshake>,
        path: Path,
    },
}

pub struct Call {
    pub spi: IkeSpi,
    pub path: Path,
    pub message: Vec<u8>,
    pub resend: Resend,
    /// An error has come back. Anyone could have sent it, so the request is still repeated.
    pub refused: bool,
    nonce: Vec<u8>,
    key: PrivateKey,
    cookie: Option<Vec<u8>>,
    /// They are kept, because after a cookie the other payloads must be as before.
    nat_detection: [Payload; 2],
    restarts: u8,
}

impl Attempt {
    pub fn spi(&self) -> Option<IkeSpi> {
        match self {
            Self::Locating { .. } => None,
            Self::Calling(call) => Some(call.spi),
            Self::Answered { handshake, .. } => Some(handshake.sa.local_spi()),
        }
    }
}

impl Call {
    fn write(&mut self, settings: &IkeSettings) -> Option<()> {
        let mut payloads = Vec::from_iter(
            self.cookie
                .iter()
                .map(|it| Payload::notify(NotifyKind::COOKIE, it)),
        );
        payloads.extend([
            Payload::Sa(IkeTerms::new(&settings.proposals).offer(&[])),
            Payload::Ke(KeyShare {
                group: self.key.group().id(),
                public: self.key.public()?,
            }),
            Payload::Nonce(self.nonce.clone()),
        ]);
        payloads.extend(self.nat_detection.clone());
        payloads.push(Payload::notify(NotifyKind::FRAGMENTATION_SUPPORTED, &[]));
        payloads.push(Payload::Vendor(VENDOR_ID.to_vec()));
        let header = Header {
            initiator_spi: self.spi,
            responder_spi: IkeSpi::UNSET,
            exchange: Exchange::IKE_SA_INIT,
            from_initiator: true,
            response: false,
            id: MessageId(0),
        };
        let message = Message { header, payloads };
        self.message = message.encode();
        Contents(message.payloads).trace("sending", header);
        self.resend.hurry();
        Some(())
    }

    /// Takes up a cookie or another group. A late copy of such an answer changes nothing.
    fn restart(
        &mut self,
        contents: &Contents,
        settings: &IkeSettings,
        cx: &mut Context,
    ) -> Option<()> {
        let cookie = contents
            .notification(NotifyKind::COOKIE)
            .map(|notify| &notify.data);
        let cookie =
            cookie.filter(|it| COOKIE_LEN.contains(&it.len()) && self.cookie.as_ref() != Some(it));
        let group = contents
            .wanted_group()
            .filter(|group| *group != self.key.group());
        if self.restarts == limits::INIT_RESTARTS || (cookie.is_none() && group.is_none()) {
            return None;
        }
        self.restarts += 1;
        self.cookie = cookie.cloned().or(self.cookie.take());
        if let Some(group) = group {
            self.key = PrivateKey::generate(group, cx.random.as_mut());
        }
        self.write(settings)
    }

    fn conclude(
        &self,
        header: Header,
        bytes: &[u8],
        contents: &Contents,
        settings: &IkeSettings,
    ) -> Option<Exchanged> {
        let group = self.key.group();
        let suite = IkeTerms::new(&settings.proposals)
            .accept::<0>(contents.proposals()?, group)?
            .suite;
        (header.responder_spi != IkeSpi::UNSET).then_some(())?;
        let spis = Pair {
            initiator: self.spi.0,
            responder: header.responder_spi.0,
        };
        Some(Exchanged {
            suite,
            announced: Announced::read(contents, &spis, self.path, settings.force_encapsulation),
            spis,
            nonces: Pair {
                initiator: self.nonce.clone(),
                responder: contents.nonce()?.to_vec(),
            },
            messages: Pair {
                initiator: self.message.clone(),
                responder: bytes.to_vec(),
            },
            shared: self.key.agree(contents.public(group)?)?,
        })
    }
}

impl Peer {
    pub fn call(&mut self, path: Path, cx: &mut Context) -> Option<()> {
        self.hang_up(cx);
        if cx.psk(&self.local_id(path.local.ip()), &self.key).is_none() {
            self.fail(Cause::NoPsk, cx);
            return None;
        }
        let group = IkeTerms::new(&self.settings.proposals).group(self.group)?;
        let spi = cx.new_ike_spi();
        let (spis, force) = (
            Pair {
                initiator: spi.0,
                responder: 0,
            },
            self.settings.force_encapsulation,
        );
        let mut call = Call {
            spi,
            path,
            message: Vec::new(),
            resend: Resend::default(),
            refused: false,
            nonce: cx.nonce(),
            key: PrivateKey::generate(group, cx.random.as_mut()),
            cookie: None,
            nat_detection: handshake::nat_detection(&spis, path, force, cx.random.as_mut()),
            restarts: 0,
        };
        call.write(&self.settings)?;
        cx.ike_spis.insert(spi, self.id);
        self.attempt = Some(Box::new(Attempt::Calling(Box::new(call))));
        Some(())
    }

    pub fn hang_up(&mut self, cx: &mut Context) -> Option<Attempt> {
        let attempt = *self.attempt.take()?;
        attempt.spi().map(|spi| cx.ike_spis.remove(&spi));
        Some(attempt)
    }

    pub fn on_init_response(
        &mut self,
        from: Path,
        header: Header,
        bytes: &[u8],
        cx: &mut Context,
    ) -> Result<(), Dropped> {
        let Some(Attempt::Calling(call)) = self.attempt.as_deref_mut() else {
            return Err(Dropped::OutOfWindow);
        };
        let ours =
            header.initiator_spi == call.spi && !header.from_initiator && header.id == MessageId(0);
        if !ours || from.remote.ip() != call.path.remote.ip() {
            return Err(Dropped::UnknownSa);
        }
        if bytes.len() > limits::INIT_MESSAGE_BYTES {
            return Err(Dropped::OverLimit);
        }
        let payloads = Message::parse(bytes)
            .map_err(|_| Dropped::Malformed)?
            .payloads;
        let contents = Contents(payloads)
            .understood()
            .map_err(|_| Dropped::Malformed)?;
        contents.trace("received", header);
        let terms = IkeTerms::new(&self.settings.proposals);
        let allowed = contents
            .wanted_group()
            .is_some_and(|wanted| terms.groups().any(|group| group == wanted));
        let cause = match contents.error() {
            error
                if allowed
                    || (error.is_none() && contents.notification(NotifyKind::COOKIE).is_some()) =>
            {
                return call
                    .restart(&contents, &self.settings, cx)
                    .ok_or(Dropped::OutOfWindow);
            }
            Some(NotifyKind::NO_PROPOSAL_CHOSEN | NotifyKind::INVALID_KE_PAYLOAD) => {
                Cause::NoProposal {
                    by_peer: true,
                    esp: false,
                    offered: proposals::describe(&terms.offer(&[])),
                }
            }
            Some(other) => Cause::refused("IKE_SA_INIT", other),
            None => match call.conclude(header, bytes, &contents, &self.settings) {
                Some(exchanged) => {
                    let path = call.path;
                    self.on_answered(Handshake::new(exchanged, true, cx.now), path, cx);
                    return Ok(());
                }
                None => Cause::nonsense("IKE_SA_INIT"),
            },
        };
        call.refused = true;
        self.fail(cause, cx);
        Ok(())
    }

    fn on_answered(&mut self, handshake: Handshake, mut path: Path, cx: &mut Context) {
        if handshake.traits.nat() && path.local.port() == IKE_PORT {
            path.local.set_port(NAT_T_PORT);
            path.remote.set_port(NAT_T_PORT);
        }
        // A peer that has only restarted will now answer on the SA that it had.
        let silent = self
            .lineages
            .iter_live()
            .filter(|lineage| lineage.watch.health == Health::Silent);
        silent.for_each(|lineage| lineage.challenge(cx));
        self.attempt = Some(Box::new(Attempt::Answered {
            handshake: Box::new(handshake),
            path,
        }));
    }
}
