//! IKE_SA_INIT as initiator (RFC 7296 sections 1.2 and 2.6). An attempt is not saved: until
//! IKE_AUTH, starting again costs nothing.

use super::intermediate::Asking;
use super::keys::{self, Announced, Exchanged, Handshake};
use crate::ike::context::OrReport;
use crate::ike::message::Contents;
use crate::ike::outbox::Stage;
use crate::ike::{Checked, Required};
use crate::pki::Credentials;
use std::net::SocketAddr;
use std::sync::Arc;

use crate::crypto::{Algorithm, Group, Pair, PrivateKey};
use crate::ike::context::Context;

use crate::ike::proposals::{self, IkeTerms};
use crate::ike::quirks::VENDOR_ID;

use crate::ike::timers::{Backoff, Resend, Wake};
use crate::ike::{
    Action, Cause, Dropped, Identity, IkeSettings, Job, JournalId, Path, Signed, Time, limits,
    timing,
};
use crate::wire::{
    Exchange, Header, IKE_PORT, IkeSpi, KeyShare, Message, MessageId, NAT_T_PORT, NotifyKind,
    Payload,
};

/// RFC 7296 section 2.6.
const COOKIE_LEN: std::ops::RangeInclusive<usize> = 1..=64;

/// One peer's attempts to make an IKE SA, of which one runs at a time.
#[derive(Default)]
pub struct Initiator {
    attempt: Option<Box<Attempt>>,
    retry: Backoff,
    /// The group of the last IKE SA, which spares the next a round of INVALID_KE_PAYLOAD.
    pub group: Option<Group>,
}

/// What a response has led to.
pub enum Progress {
    /// The attempt goes on, as with a cookie, another group or a further fragment.
    Continues,
    Refused(Cause),
    Answered,
}

enum Attempt {
    Locating {
        since: Time,
    },
    Requesting(Box<InitRequest>),
    Intermediate(Box<Asking>),
    /// IKE_AUTH follows, unless an older or a crossing IKE SA turns out to work.
    Answered {
        handshake: Box<Handshake>,
        path: Path,
        signature: Signature,
    },
}

/// Our signature for IKE_AUTH, which another thread makes.
enum Signature {
    NotAsked,
    Asked,
    Made(Signed),
}

struct InitRequest {
    spi: IkeSpi,
    path: Path,
    message: Vec<u8>,
    resend: Resend,
    /// An error has come back. Anyone could have sent it, so the request is still repeated.
    refused: bool,
    nonce: Vec<u8>,
    key: PrivateKey,
    cookie: Option<Vec<u8>>,
    /// They are kept, because after a cookie the other payloads must be as before.
    nat_detection: [Payload; 2],
    restarts: u8,
    /// Whether the default proposals have ML-KEM.
    hybrid: bool,
}

impl Attempt {
    fn spi(&self) -> Option<IkeSpi> {
        match self {
            Self::Locating { .. } => None,
            Self::Requesting(request) => Some(request.spi),
            Self::Intermediate(asking) => Some(asking.handshake.sa.local_spi()),
            Self::Answered { handshake, .. } => Some(handshake.sa.local_spi()),
        }
    }
}

impl InitRequest {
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

impl Initiator {
    pub fn is_idle(&self) -> bool {
        self.attempt.is_none()
    }

    /// Takes the right to start an attempt, if the pause after the last one is over.
    pub fn may_start(&mut self, wake: &mut Wake, cx: &mut Context) -> bool {
        let due = wake.due(self.retry.until);
        if due {
            self.retry.spend(cx.now, cx.random.as_mut());
        }
        due
    }

    /// Asks for a wake-up when the attempt times out, or without one when the next may start.
    pub fn plan_wake_up(&self, wake: &mut Wake, now: Time) {
        match self.is_idle() {
            true => wake.due(self.retry.until),
            false => self.has_timed_out(wake, now),
        };
    }

    /// Something has changed, so the next attempt need not wait.
    pub fn forget_failures(&mut self) {
        self.retry = Backoff::default();
    }

    pub fn retry_by(&mut self, deadline: Time) {
        self.retry.until = self.retry.until.min(deadline);
    }

    pub fn has_timed_out(&self, wake: &mut Wake, now: Time) -> bool {
        wake.due(match self.attempt.as_deref() {
            Some(Attempt::Locating { since }) => *since + timing::INIT_ATTEMPT,
            Some(Attempt::Requesting(request)) => request.resend.since(now) + timing::INIT_ATTEMPT,
            Some(Attempt::Intermediate(asking)) => asking.resend.since(now) + timing::AUTH_PATIENCE,
            Some(Attempt::Answered { .. }) | None => return false,
        })
    }

    /// The attempt waits for the addresses.
    pub fn start_locating(&mut self, now: Time) {
        self.attempt = Some(Box::new(Attempt::Locating { since: now }));
    }

    /// Tells whether the attempt was still waiting for them.
    pub fn finish_locating(&mut self) -> bool {
        let is_locating = |it: &mut Box<Attempt>| matches!(**it, Attempt::Locating { .. });
        self.attempt.take_if(is_locating).is_some()
    }

    pub fn resend_now(&mut self) {
        match self.attempt.as_deref_mut() {
            Some(Attempt::Requesting(request)) => request.resend.resend_now(),
            Some(Attempt::Intermediate(asking)) => asking.resend.resend_now(),
            _ => {}
        }
    }

    /// Sends the request if that is due. Returns where it goes if nothing has come from there in time.
    pub fn transmit(&mut self, wake: &mut Wake, cx: &mut Context) -> Option<SocketAddr> {
        let (resend, path, messages, refused) = match self.attempt.as_deref_mut()? {
            Attempt::Requesting(it) => (
                &mut it.resend,
                it.path,
                std::slice::from_ref(&it.message),
                it.refused,
            ),
            Attempt::Intermediate(it) => (&mut it.resend, it.path, &it.messages[..], false),
            Attempt::Locating { .. } | Attempt::Answered { .. } => return None,
        };
        if resend.due(wake) {
            cx.out.send_all(path, messages);
        }
        let silent = !refused && wake.due(resend.since(cx.now) + timing::SILENCE);
        silent.then_some(path.remote)
    }

    /// The handshake that is ready for IKE_AUTH, and its path.
    pub fn answered(&self) -> Option<(&Handshake, Path)> {
        match self.attempt.as_deref()? {
            Attempt::Answered {
                handshake, path, ..
            } => Some((handshake, *path)),
            _ => None,
        }
    }

    /// Has our AUTH signed, once. Tells whether [`Self::take_signature`] has the result.
    pub fn sign(
        &mut self,
        local: &Identity,
        credentials: &Arc<Credentials>,
        cx: &mut Context,
    ) -> bool {
        let Some(Attempt::Answered {
            handshake,
            signature,
            ..
        }) = self.attempt.as_deref_mut()
        else {
            return false;
        };
        if let Signature::NotAsked = signature {
            let job = Job::Sign(
                handshake.sa.local_spi(),
                handshake.unsigned(local, credentials),
            );
            cx.out.push(Stage::Send, Action::Compute(job));
            *signature = Signature::Asked;
        }
        matches!(signature, Signature::Made(_))
    }

    pub fn on_signed(&mut self, spi: IkeSpi, signed: Signed) {
        if let Some(Attempt::Answered {
            handshake,
            signature,
            ..
        }) = self.attempt.as_deref_mut()
            && handshake.sa.local_spi() == spi
        {
            *signature = Signature::Made(signed);
        }
    }

    pub fn take_signature(&mut self) -> Option<Signed> {
        let Attempt::Answered { signature, .. } = self.attempt.as_deref_mut()? else {
            return None;
        };
        match std::mem::replace(signature, Signature::NotAsked) {
            Signature::Made(signed) => Some(signed),
            Signature::NotAsked | Signature::Asked => None,
        }
    }

    /// Ends the attempt, and returns its handshake if it had got that far.
    pub fn finish(&mut self, cx: &mut Context) -> Option<Handshake> {
        let attempt = *self.attempt.take()?;
        attempt.spi().map(|spi| cx.ike_spis.remove(&spi));
        match attempt {
            Attempt::Answered { handshake, .. } => Some(*handshake),
            _ => None,
        }
    }

    /// Starts an attempt for `peer`. `transmit` sends its request.
    pub fn request(
        &mut self,
        peer: JournalId,
        settings: &IkeSettings,
        path: Path,
        cx: &mut Context,
    ) -> Checked {
        self.finish(cx);
        let group = IkeTerms::new(&settings.proposals)
            .group(self.group)
            .required()?;
        let spi = cx.new_ike_spi();
        let (spis, force) = (
            Pair {
                initiator: spi.0,
                responder: 0,
            },
            settings.force_encapsulation,
        );
        let mut request = InitRequest {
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
        cx.ike_spis.insert(spi, peer);
        self.attempt = Some(Box::new(Attempt::Requesting(Box::new(request))));
        Ok(())
    }

    pub fn on_response(
        &mut self,
        settings: &IkeSettings,
        from: Path,
        header: Header,
        bytes: &[u8],
        cx: &mut Context,
    ) -> Result<Progress, Dropped> {
        if header.exchange == Exchange::IKE_INTERMEDIATE {
            return self.on_intermediate_response(header, bytes, cx);
        }
        let Some(Attempt::Requesting(request)) = self.attempt.as_deref_mut() else {
            return Err(Dropped::OutOfWindow);
        };
        let ours = header.initiator_spi == request.spi
            && !header.from_initiator
            && header.id == MessageId(0);
        if !ours || from.remote.ip() != request.path.remote.ip() {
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
        let terms = IkeTerms::with(&settings.proposals, request.hybrid);
        let allowed = contents
            .wanted_group()
            .is_some_and(|wanted| terms.groups().any(|group| group == wanted));
        let cause = match contents.error() {
            error
                if allowed
                    || (error.is_none() && contents.notification(NotifyKind::COOKIE).is_some()) =>
            {
                return request
                    .restart(&contents, settings, cx)
                    .then_some(Progress::Continues)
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
            None => match request.conclude(header, bytes, &contents, settings) {
                Some(exchanged) => {
                    let path = request.path;
                    self.on_answered(Handshake::new(exchanged, true, cx.now), path, cx);
                    return Ok(Progress::Answered);
                }
                None => Cause::nonsense("IKE_SA_INIT"),
            },
        };
        request.refused = true;
        Ok(Progress::Refused(cause))
    }

    fn on_answered(&mut self, handshake: Handshake, mut path: Path, cx: &mut Context) {
        if handshake.detected.nat() && path.local.port() == IKE_PORT {
            path.local.set_port(NAT_T_PORT);
            path.remote.set_port(NAT_T_PORT);
        }
        let next = match handshake.missing_exchange() {
            Some(kem) => {
                Asking::new(handshake, kem, path, cx).map(|it| Attempt::Intermediate(Box::new(it)))
            }
            None => Ok(Attempt::Answered {
                handshake: Box::new(handshake),
                path,
                signature: Signature::NotAsked,
            }),
        };
        if let Some(next) = next.or_report(cx) {
            self.attempt = Some(Box::new(next));
        }
    }

    fn on_intermediate_response(
        &mut self,
        header: Header,
        bytes: &[u8],
        cx: &mut Context,
    ) -> Result<Progress, Dropped> {
        let Some(Attempt::Intermediate(asking)) = self.attempt.as_deref_mut() else {
            return Err(Dropped::OutOfWindow);
        };
        match asking.on_response(header, bytes)? {
            None => {}
            Some(Ok(())) => {
                if let Some(Attempt::Intermediate(asking)) = self.attempt.take().map(|it| *it) {
                    self.on_answered(asking.handshake, asking.path, cx);
                }
            }
            Some(Err(cause)) => {
                self.finish(cx);
                return Ok(Progress::Refused(cause));
            }
        }
        Ok(Progress::Continues)
    }
}
