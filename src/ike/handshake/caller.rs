//! An IKE_AUTH request from someone who has not been believed yet.

use super::half_open::{HalfOpen, Origin, Progress};
use super::{Handshake, Responder};
use crate::ike::context::Context;
use crate::ike::message::{Contents, Refusal};
use crate::ike::outbox::Stage;
use crate::ike::sa::Received;
use crate::ike::{Action, Candidate, Dropped, Evidence, Identity, Job, Path, Time};
use crate::pki::{self, Certificate, Flaw};
use crate::wire::{Exchange, Header, IkeSpi, MessageId, NotifyKind};

/// An IKE_AUTH request on a half-open SA, decrypted but not yet believed.
pub struct Caller {
    entry: (IkeSpi, Origin, Time),
    pub handshake: Box<Handshake>,
    pub header: Header,
    pub path: Path,
    pub contents: Contents,
}

impl Responder {
    /// `None` if there is nothing more to do about the message.
    pub fn open_auth(
        &mut self,
        path: Path,
        header: Header,
        bytes: &[u8],
        cx: &mut Context,
    ) -> Result<Option<Caller>, Dropped> {
        let spi = header.receiver_spi();
        let handshake = self.half_open.answered(spi).ok_or(Dropped::UnknownSa)?;
        if header.exchange == Exchange::IKE_INTERMEDIATE {
            if handshake.answer_intermediate(path, header, bytes, cx)? {
                self.half_open.note_fragment(spi);
            }
            return Ok(None);
        }
        // Only one IKE_AUTH request is ever taken, and only after every key exchange that was agreed.
        let id = MessageId(1 + u32::from(handshake.sa.suite.kem.is_some()));
        if (header.exchange, header.id) != (Exchange::IKE_AUTH, id)
            || handshake.missing_exchange().is_some()
        {
            return Err(Dropped::OutOfWindow);
        }
        let contents = match handshake.sa.receive(header, bytes)? {
            Received::New(opened) => opened.contents,
            Received::Partial => {
                self.half_open.note_fragment(spi);
                return Ok(None);
            }
            Received::Repeat => {
                cx.out.send_all(path, &handshake.sa.response);
                return Ok(None);
            }
        };
        let Some(HalfOpen {
            origin,
            since,
            progress: Progress::Answered(handshake),
        }) = self.half_open.remove(spi)
        else {
            return Ok(None);
        };
        let caller = Caller {
            entry: (spi, origin, since),
            handshake,
            header,
            path,
            contents: Contents::default(),
        };
        match contents {
            Ok(contents) => Ok(Some(Caller { contents, ..caller })),
            Err(refusal) => {
                self.turn_away(caller, refusal, cx);
                Err(Dropped::Malformed)
            }
        }
    }

    /// Every failure gets the same answer, so that a stranger cannot probe for IDs.
    pub fn refuse(&mut self, caller: Caller, cx: &mut Context) {
        self.turn_away(caller, Refusal::of(NotifyKind::AUTHENTICATION_FAILED), cx);
    }

    /// The half-open SA stays, to repeat the refusal.
    fn turn_away(&mut self, mut caller: Caller, refusal: Refusal, cx: &mut Context) {
        (caller.handshake.sa).respond(caller.header, refusal.payloads(), caller.path, cx);
        self.put_back(caller);
    }

    /// Has the caller's certificate checked, if there is room in the queue. [`Self::take_checked`] ends that.
    pub fn check(
        &mut self,
        caller: Caller,
        evidence: Evidence,
        candidates: Vec<Candidate>,
        cx: &mut Context,
    ) -> Result<(), Dropped> {
        if !self
            .half_open
            .checks
            .has_room(self.is_configured(caller.path))
        {
            self.put_back(caller);
            return Err(Dropped::OverLimit);
        }
        let (spi, origin, since) = caller.entry;
        let progress = Progress::Checking(Box::new(caller));
        self.half_open.insert(
            spi,
            HalfOpen {
                origin,
                since,
                progress,
            },
        );
        self.half_open.checks.0.insert(spi);
        let job = Job::Check(spi, Box::new(evidence), candidates, cx.wall_time(cx.now));
        cx.out.push(Stage::Send, Action::Compute(job));
        Ok(())
    }

    /// It is `None` if the caller has had to give way meanwhile.
    pub fn take_checked(&mut self, spi: IkeSpi) -> Option<Caller> {
        self.half_open.checks.0.remove(&spi);
        match self.half_open.remove(spi)?.progress {
            Progress::Checking(caller) => Some(*caller),
            Progress::Agreeing(_) | Progress::Answered(_) => None,
        }
    }

    /// A request that is left unanswered is taken up when it comes again.
    pub fn put_back(&mut self, caller: Caller) {
        let (spi, origin, since) = caller.entry;
        let progress = Progress::Answered(caller.handshake);
        (self.half_open).insert(
            spi,
            HalfOpen {
                origin,
                since,
                progress,
            },
        );
    }
}

impl Caller {
    /// The IDs by which we may know it: the one that it sends, and any in its certificate.
    pub fn names(&self) -> Vec<Identity> {
        let sent = self.contents.initiator_id().and_then(Identity::from_wire);
        let own = self.certificate().and_then(Result::ok);
        sent.into_iter()
            .chain(own.iter().flat_map(Identity::all_in))
            .collect()
    }

    /// The certificate that it sends as its own, if it signs. Nothing in it has been checked against a CA.
    pub fn certificate(&self) -> Option<Result<Certificate, Flaw>> {
        let der = self
            .contents
            .certificates()
            .next()
            .filter(|_| self.signs())?;
        Some(match der.len() {
            ..=pki::MAX_CHAIN_BYTES => Certificate::parse(der),
            _ => Err(Flaw::TooLong),
        })
    }

    /// Whom it says it wants.
    pub fn wish(&self) -> Option<Identity> {
        self.contents.responder_id().and_then(Identity::from_wire)
    }

    pub fn signs(&self) -> bool {
        self.contents.psk_auth().is_none()
    }

    pub fn evidence(&self) -> Option<Evidence> {
        let id = self.contents.initiator_id()?;
        (self.contents).evidence(id, self.handshake.signed_octets(true, id))
    }
}
