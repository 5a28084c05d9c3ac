//! IKE_SA_INIT as initiator (RFC 7296 sections 1.2 and 2.6).

use super::keys::{self, Announced, Exchanged};
use crate::crypto::{Algorithm, Group, Pair, PrivateKey};
use crate::ike::context::{Context, OrReport};
use crate::ike::message::Contents;
use crate::ike::proposals::{self, IkeTerms};
use crate::ike::quirks::VENDOR_ID;
use crate::ike::timers::Resend;
use crate::ike::{Cause, Checked, Dropped, IkeSettings, Path, Required, limits};
use crate::wire::{Exchange, Header, IkeSpi, KeyShare, Message, MessageId, NotifyKind, Payload};

/// RFC 7296 section 2.6.
const COOKIE_LEN: std::ops::RangeInclusive<usize> = 1..=64;

pub struct InitRequest {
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
    /// Whether the default proposals have ML-KEM.
    hybrid: bool,
}

/// What a response has led to.
pub enum Outcome {
    /// The request goes out again, with a cookie or another group.
    Restarted,
    Refused(Cause),
    Exchanged(Box<Exchanged>),
}

impl InitRequest {
    /// It has the group that we `wish` for, if the settings allow that.
    pub fn new(
        settings: &IkeSettings,
        wish: Option<Group>,
        path: Path,
        cx: &mut Context,
    ) -> Checked<Self> {
        let group = IkeTerms::new(&settings.proposals).group(wish).required()?;
        let spi = cx.new_ike_spi();
        let (spis, force) = (
            Pair {
                initiator: spi.0,
                responder: 0,
            },
            settings.force_encapsulation,
        );
        let mut request = Self {
            spi,
            path,
            message: Vec::new(),
            resend: Resend::default(),
            refused: false,
            nonce: cx.nonce(),
            key: PrivateKey::generate(group, cx.random.as_mut()),
            cookie: None,
            nat_detection: keys::nat_detection(&spis, path, force, cx.random.as_mut()),
            restarts: 0,
            hybrid: cx.allows_hybrid(),
        };
        request.write(settings)?;
        Ok(request)
    }

    pub fn on_response(
        &mut self,
        settings: &IkeSettings,
        from: Path,
        header: Header,
        bytes: &[u8],
        cx: &mut Context,
    ) -> Result<Outcome, Dropped> {
        let ours =
            header.initiator_spi == self.spi && !header.from_initiator && header.id == MessageId(0);
        if !ours || from.remote.ip() != self.path.remote.ip() {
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
        let terms = IkeTerms::with(&settings.proposals, self.hybrid);
        let allowed = contents
            .wanted_group()
            .is_some_and(|wanted| terms.groups().any(|group| group == wanted));
        let cause = match contents.error() {
            error
                if allowed
                    || (error.is_none() && contents.notification(NotifyKind::COOKIE).is_some()) =>
            {
                return self
                    .restart(&contents, settings, cx)
                    .then_some(Outcome::Restarted)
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
            None => match self.conclude(header, bytes, &contents, settings) {
                Some(exchanged) => return Ok(Outcome::Exchanged(Box::new(exchanged))),
                None => Cause::nonsense("IKE_SA_INIT"),
            },
        };
        self.refused = true;
        Ok(Outcome::Refused(cause))
    }

    fn write(&mut self, settings: &IkeSettings) -> Checked {
        let terms = IkeTerms::with(&settings.proposals, self.hybrid);
        let mut payloads = Vec::from_iter(
            self.cookie
                .iter()
                .map(|it| Payload::notify(NotifyKind::COOKIE, it)),
        );
        payloads.extend([
            Payload::Sa(terms.offer(&[])),
            Payload::Ke(KeyShare {
                group: self.key.group().id(),
                public: self.key.public().required()?,
            }),
            Payload::Nonce(self.nonce.clone()),
        ]);
        payloads.extend(self.nat_detection.clone());
        payloads.push(Payload::notify(NotifyKind::FRAGMENTATION_SUPPORTED, &[]));
        payloads.extend(
            (terms.has_kem())
                .then(|| Payload::notify(NotifyKind::INTERMEDIATE_EXCHANGE_SUPPORTED, &[])),
        );
        payloads.extend(settings.signatures.then(keys::signature_hashes));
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
        self.resend.resend_now();
        Ok(())
    }

    /// Takes up a cookie or another group, and tells whether it did. A late copy of such an answer
    /// changes nothing.
    fn restart(&mut self, contents: &Contents, settings: &IkeSettings, cx: &mut Context) -> bool {
        let cookie = contents
            .notification(NotifyKind::COOKIE)
            .map(|notify| &notify.data);
        let cookie =
            cookie.filter(|it| COOKIE_LEN.contains(&it.len()) && self.cookie.as_ref() != Some(it));
        let group = contents
            .wanted_group()
            .filter(|group| *group != self.key.group());
        if self.restarts == limits::INIT_RESTARTS || (cookie.is_none() && group.is_none()) {
            return false;
        }
        self.restarts += 1;
        self.cookie = cookie.cloned().or(self.cookie.take());
        if let Some(group) = group {
            self.key = PrivateKey::generate(group, cx.random.as_mut());
        }
        self.write(settings).or_report(cx).is_some()
    }

    fn conclude(
        &self,
        header: Header,
        bytes: &[u8],
        contents: &Contents,
        settings: &IkeSettings,
    ) -> Option<Exchanged> {
        let group = self.key.group();
        let suite = IkeTerms::with(&settings.proposals, self.hybrid)
            .accept::<0>(contents.proposals()?, group)?
            .suite;
        (header.responder_spi != IkeSpi::UNSET).then_some(())?;
        let spis = Pair {
            initiator: self.spi.0,
            responder: header.responder_spi.0,
        };
        Some(Exchanged {
            suite,
            announced: Announced::read(
                contents,
                &spis,
                self.path,
                settings.force_encapsulation,
                settings.signatures,
            ),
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
