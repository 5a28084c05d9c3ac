//! An IKE SA together with those that its rekeys make. Children belong to the session, so an IKE
//! rekey moves none of them, and a request about a child means the same on any SA of it.

use std::collections::BTreeSet;
use std::net::SocketAddr;

use super::{IkeSa, Phase, Purpose, Request};
use crate::crypto::{Prf, Random, Secret};
use crate::ike::context::Context;
use crate::ike::failure::LastFailure;
use crate::ike::message::Incoming;
use crate::ike::quirks::{Quirk, Software};
use crate::ike::timers::{self, Backoff, Resend};
use crate::ike::{Certified, Identity, IkeSettings, Path, Time, TunnelId, timing};
use crate::ike::{Checked, Required};
use crate::wire::{EspSpi, IKE_PORT, IkeSpi};

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct SessionId(pub u32);

/// What IKE_SA_INIT showed about the peer and the path.
#[derive(Debug, Clone, Copy)]
pub struct Detected {
    pub software: Software,
    pub local_nat: bool,
    pub remote_nat: bool,
    /// We feigned a NAT, to get encapsulation.
    pub forced: bool,
}

/// Tells whether the PSK has changed, without saving it. With certificates it does so for what is trusted.
#[derive(Debug)]
pub struct Fingerprint {
    pub salt: u64,
    pub digest: Secret,
}

/// Reasons to replace the session by a new IKE_AUTH.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq)]
pub struct Outdated {
    /// The PSK has changed, or one kind of key has taken the place of the other.
    pub psk: bool,
    /// The peer's certificate is no longer trusted.
    pub certificate: bool,
    pub settings: bool,
    /// The peer keeps refusing to rekey, or has mixed up its SAs.
    pub failing: bool,
    /// When the first reason was seen.
    pub since: Option<Time>,
}

#[derive(Debug)]
pub struct Session {
    pub id: SessionId,
    pub sas: Vec<IkeSa>,
    pub path: Path,
    pub detected: Detected,
    pub local_id: Identity,
    /// We sent the IKE_AUTH request.
    pub initiator: bool,
    pub authenticated: Time,
    pub generation: u32,
    pub fingerprint: Fingerprint,
    pub certified: Option<Box<Certified>>,
    /// The ports and the forcing of encapsulation that were configured at its birth.
    pub transport: (Option<u16>, Option<u16>, bool),
    pub outdated: Outdated,
    pub rekey_now: bool,
    /// Children that the peer made and we could not use, to be deleted.
    pub abandoned: Vec<EspSpi>,
    /// The child that our last response made. The next request proves that it arrived.
    pub unconfirmed: Option<EspSpi>,
    pub liveness: Liveness,
    pub pending: Pending,
}

#[derive(Debug, Default, Clone, Copy, PartialEq, Eq)]
pub enum Health {
    #[default]
    Answering,
    /// A request is unanswered. The peer may only be restarting.
    Silent,
    /// The peer is up and still does not answer here, so it has probably lost this SA.
    Ignored { since: Time },
}

/// Liveness. It starts afresh in each process.
#[derive(Debug, Default)]
pub struct Liveness {
    pub health: Health,
    /// The time by which it has to answer, now that the peer is known to be up.
    pub challenge: Option<Time>,
    /// The peer has not spoken since its IKE_AUTH request, and has older IKE SAs with us.
    pub unproven: bool,
    /// The peer has said with INITIAL_CONTACT that it has lost this SA, and has not answered on it since.
    pub disowned: bool,
    /// Another peer stands ready for the same subnets, so its silence has to be noticed on time.
    pub has_spare: bool,
    pub probe_wanted: bool,
    /// Where ESP has come from lately, if that is not `path`.
    pub candidate: Option<SocketAddr>,
    /// The last new IKE message.
    pub heard: Time,
    /// The peer was alive at this time or later, by IKE or by ESP.
    pub life: Time,
    pub measuring: bool,
    pub measured: Time,
    pub next_measure: Time,
    pub next_keepalive: Time,
}

/// What waits for the window. Settling rebuilds it after a resume.
#[derive(Debug, Default)]
pub struct Pending {
    pub children_in_use: usize,
    pub deletes: BTreeSet<EspSpi>,
    pub rekeys: BTreeSet<TunnelId>,
    pub creates: BTreeSet<TunnelId>,
    pub creates_from: Time,
    /// When the answer that made the unconfirmed child last went out.
    pub answered: Time,
    /// Our IKE_AUTH request has INITIAL_CONTACT.
    pub first_contact: bool,
    /// The peer has refused a child with NO_ADDITIONAL_SAS.
    pub refuses_children: bool,
    pub rekey_retry: Backoff,
    /// Why the last rekey of the IKE SA failed.
    pub rekey_failure: LastFailure,
    /// A request of the peer's that is answered once ours has been.
    pub deferred: Option<Box<Incoming>>,
    /// For our answer to a request that crossed our CREATE_CHILD_SA. Pluto 4.10 stops resending
    /// its own when it takes up ours, and drops what arrives while it computes.
    pub answer_again: Option<Box<Resend>>,
}

impl Fingerprint {
    pub fn new(key: &[u8], random: &mut dyn Random) -> Self {
        Self::salted(key, random.u64())
    }

    pub fn matches(&self, key: &[u8]) -> bool {
        Self::salted(key, self.salt).digest == self.digest
    }

    fn salted(key: &[u8], salt: u64) -> Self {
        Self {
            salt,
            digest: Prf::Sha256.compute(key, &[b"ikeep PSK fingerprint", &salt.to_be_bytes()]),
        }
    }
}

impl Outdated {
    /// When the session ends, unless it has been replaced.
    pub fn deadline(self) -> Option<Time> {
        Some(
            self.since?
                + if self.certificate {
                    timing::DISTRUSTED
                } else {
                    timing::EVICTION
                },
        )
    }
}

impl Detected {
    pub fn nat(self) -> bool {
        self.local_nat || self.remote_nat || self.forced
    }
}

impl Liveness {
    pub fn new(now: Time) -> Self {
        Self {
            heard: now,
            life: now,
            measured: now,
            next_measure: (now + timing::MEASURE_CLOSELY).coarse(),
            next_keepalive: (now + timing::MEASURE_CLOSELY).coarse(),
            ..Self::default()
        }
    }
}

impl IkeSettings {
    pub(in crate::ike) fn transport(&self) -> (Option<u16>, Option<u16>, bool) {
        (self.local_port, self.remote_port, self.force_encapsulation)
    }
}

impl Session {
    pub fn new(
        sa: IkeSa,
        path: Path,
        detected: Detected,
        (local_id, key): (Identity, &[u8]),
        settings: &IkeSettings,
        cx: &mut Context,
    ) -> Self {
        Self {
            id: SessionId(cx.random.u64() as u32),
            path,
            detected,
            local_id,
            initiator: sa.initiator,
            sas: vec![sa],
            authenticated: cx.now,
            generation: cx.generation,
            fingerprint: Fingerprint::new(key, cx.random.as_mut()),
            certified: None,
            transport: settings.transport(),
            outdated: Outdated::default(),
            rekey_now: false,
            abandoned: Vec::new(),
            unconfirmed: None,
            liveness: Liveness::new(cx.now),
            pending: Pending::default(),
        }
    }

    pub fn current(&self) -> Option<&IkeSa> {
        self.sas.iter().find(|sa| sa.phase == Phase::Current)
    }

    #[track_caller]
    pub fn current_mut(&mut self) -> Checked<&mut IkeSa> {
        self.sas
            .iter_mut()
            .find(|sa| sa.phase == Phase::Current)
            .required()
    }

    #[track_caller]
    pub fn sa_mut(&mut self, local_spi: IkeSpi) -> Checked<&mut IkeSa> {
        self.sas
            .iter_mut()
            .find(|sa| sa.local_spi() == local_spi)
            .required()
    }

    pub fn has(&self, quirk: Quirk) -> bool {
        self.detected.software.has(quirk)
    }

    pub fn is_established(&self) -> bool {
        self.current().is_some()
    }

    pub fn is_authenticating(&self) -> bool {
        self.sas.iter().any(|sa| sa.phase == Phase::Authenticating)
    }

    pub fn is_answering(&self) -> bool {
        self.is_established() && self.liveness.health == Health::Answering
    }

    pub fn is_ignored(&self) -> bool {
        matches!(self.liveness.health, Health::Ignored { .. })
    }

    /// Whether a further child needs another IKE SA.
    pub fn is_full(&self) -> bool {
        self.pending.refuses_children && self.pending.children_in_use > 0
    }

    pub fn is_outdated(&self) -> bool {
        self.outdated.since.is_some()
    }

    pub fn is_encapsulated(&self) -> bool {
        self.detected.nat() && self.path.local.port() != IKE_PORT
    }

    /// A host behind a NAT does not follow a peer that is not (section 2.23).
    pub fn follows_peer(&self) -> bool {
        self.is_encapsulated() && (self.detected.remote_nat || !self.detected.local_nat)
    }

    /// Our unanswered request on the SA that is or will be in use.
    pub fn request(&self) -> Option<&Request> {
        let in_use = |sa: &&IkeSa| matches!(sa.phase, Phase::Current | Phase::Authenticating);
        self.sas.iter().find(in_use)?.request.as_deref()
    }

    pub fn purpose(&self) -> Option<&Purpose> {
        self.request().map(|request| &request.purpose)
    }

    pub fn rekey_time(&self, settings: &IkeSettings) -> Option<Time> {
        let sa = self.current()?;
        let planned = timers::rekey_time(sa.created, settings.lifetime, sa.local_spi().0);
        Some(if self.rekey_now || sa.is_worn() {
            sa.created
        } else {
            planned
        })
    }

    /// Until when a Delete of this child could overtake the answer that made it. Another daemon would
    /// ignore that Delete and then take the child up, whereas an ikeep lets it wait.
    pub fn overtakes_until(&self, child: EspSpi, cx: &Context) -> Time {
        match self.unconfirmed == Some(child) && !self.detected.software.is_ikeep() {
            true => self.pending.answered.max(cx.started) + timing::RESPONSE_TRANSIT,
            false => Time::default(),
        }
    }

    pub fn resend_now(&mut self) {
        self.sas
            .iter_mut()
            .filter_map(|sa| sa.request.as_mut())
            .for_each(|request| request.resend.resend_now());
    }

    /// Sends the last responses again, unasked. The peer cannot answer on a new SA before it has
    /// the response that made it.
    pub fn repeat_responses(&self, cx: &mut Context) {
        self.sas
            .iter()
            .for_each(|sa| cx.out.send_all(self.path, &sa.response));
    }

    /// The peer is up: finds out whether it still knows this session.
    pub fn challenge(&mut self, cx: &mut Context) {
        let silent = self.liveness.health == Health::Silent;
        let doubtful =
            (self.is_established() && !self.is_ignored()) || (self.is_authenticating() && silent);
        if doubtful && self.liveness.challenge.is_none() {
            self.liveness.challenge = Some(cx.now + timing::CHALLENGE);
            self.resend_now();
            if self.sas.len() > 1 {
                self.repeat_responses(cx);
            }
        }
    }
}
