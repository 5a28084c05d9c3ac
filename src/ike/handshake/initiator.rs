//! One peer's attempt to make an IKE SA, from finding its address up to IKE_AUTH. An attempt is not
//! saved: until IKE_AUTH, starting again costs nothing.

use std::net::SocketAddr;
use std::sync::Arc;

use super::init_request::{InitRequest, Outcome};
use super::intermediate::Asking;
use super::keys::Handshake;
use crate::crypto::Group;
use crate::ike::context::{Context, OrReport};
use crate::ike::outbox::Stage;
use crate::ike::timers::{Backoff, Wake};
use crate::ike::{
    Action, Cause, Checked, Dropped, Identity, IkeSettings, Job, JournalId, Path, Signed, Time,
    timing,
};
use crate::pki::Credentials;
use crate::wire::{Exchange, Header, IKE_PORT, IkeSpi, NAT_T_PORT};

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
        let request = InitRequest::new(settings, self.group, path, cx)?;
        cx.ike_spis.insert(request.spi, peer);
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
        let path = request.path;
        Ok(
            match request.on_response(settings, from, header, bytes, cx)? {
                Outcome::Restarted => Progress::Continues,
                Outcome::Refused(cause) => Progress::Refused(cause),
                Outcome::Exchanged(exchanged) => {
                    self.on_answered(Handshake::new(*exchanged, true, cx.now), path, cx);
                    Progress::Answered
                }
            },
        )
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
