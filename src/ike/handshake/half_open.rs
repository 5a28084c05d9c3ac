//! A responder's state for initiators that have not proved who they are, and the defences that
//! keep it small: cookies (RFC 7296 section 2.6), caps, and a budget for replies. None is saved.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::net::IpAddr;

use subtle::ConstantTimeEq;

use super::Caller;
use super::keys::{Announced, Handshake};
use crate::crypto::{IkeSuite, Prf, Random, Secret};
use crate::ike::{Path, Time, limits, timing};
use crate::wire::{self, IkeSpi, Proposal};

const COOKIE_LEN: usize = 16;

/// Tells a repeated request from a new one: source, the initiator's SPI, a checksum of the bytes.
pub type Origin = (IpAddr, IkeSpi, u32);

pub struct HalfOpen {
    pub origin: Origin,
    pub since: Time,
    pub progress: Progress,
}

pub enum Progress {
    Agreeing(Box<Agreeing>),
    Answered(Box<Handshake>),
    /// Its certificate and its signature are being checked.
    Checking(Box<Caller>),
}

/// An acceptable request whose key exchange is being computed.
pub struct Agreeing {
    pub path: Path,
    pub suite: IkeSuite,
    pub answer: Vec<Proposal>,
    pub announced: Announced,
    pub nonce: Vec<u8>,
    pub request: Vec<u8>,
}

/// Work of one kind that is not back yet, even if its entry has gone.
#[derive(Default)]
pub struct Queued(pub BTreeSet<IkeSpi>);

impl Queued {
    pub fn has_room(&self, configured: bool) -> bool {
        self.0.len()
            < match configured {
                true => limits::SLOW_AGREEMENTS,
                false => limits::SLOW_AGREEMENTS_STRANGERS,
            }
    }
}

pub struct HalfOpens {
    /// By our SPI.
    entries: BTreeMap<IkeSpi, HalfOpen>,
    by_origin: BTreeMap<Origin, IkeSpi>,
    by_age: BTreeSet<(Time, IkeSpi)>,
    /// The last to have sent a fragment, oldest first. No other holds any.
    reassembling: VecDeque<IkeSpi>,
    pub slow_agreements: Queued,
    /// They are counted apart, so that a flood of IKE_SA_INIT leaves room for callers with certificates.
    pub checks: Queued,
    cookie_key: Secret,
    /// This second, and the replies sent in it to strangers and to configured addresses.
    replies: (Time, u32, u32),
}

impl HalfOpens {
    pub fn new(random: &mut dyn Random) -> Self {
        Self {
            entries: BTreeMap::new(),
            by_origin: BTreeMap::new(),
            by_age: BTreeSet::new(),
            reassembling: VecDeque::new(),
            slow_agreements: Queued::default(),
            checks: Queued::default(),
            cookie_key: Secret::random(random, 32),
            replies: Default::default(),
        }
    }

    pub fn answered(&mut self, spi: IkeSpi) -> Option<&mut Handshake> {
        match &mut self.entries.get_mut(&spi)?.progress {
            Progress::Answered(handshake) => Some(handshake),
            Progress::Agreeing(_) | Progress::Checking(_) => None,
        }
    }

    pub fn find(&self, origin: Origin) -> Option<&HalfOpen> {
        self.entries.get(self.by_origin.get(&origin)?)
    }

    fn spis_from(&self, source: IpAddr) -> impl Iterator<Item = IkeSpi> {
        let range = (source, IkeSpi(0), 0)..=(source, IkeSpi(u64::MAX), u32::MAX);
        self.by_origin.range(range).map(|(_, spi)| *spi)
    }

    /// When the latest unfinished handshake from there began.
    pub fn last_call(&self, source: IpAddr) -> Option<Time> {
        self.spis_from(source)
            .filter_map(|spi| self.entries.get(&spi))
            .map(|entry| entry.since)
            .max()
    }

    pub fn needs_cookie(&self) -> bool {
        self.entries.len() >= limits::COOKIE_THRESHOLD
            || self.slow_agreements.0.len() + self.checks.0.len() >= limits::SLOW_AGREEMENTS_COOKIE
    }

    pub fn has_room(&self, source: IpAddr) -> bool {
        self.spis_from(source).count() < limits::HALF_OPEN_PER_SOURCE
    }

    /// When full, the oldest gives way: a real initiator needs its place for one round trip only.
    pub fn insert(&mut self, spi: IkeSpi, entry: HalfOpen) {
        if let Some((_, oldest)) = self
            .by_age
            .first()
            .filter(|_| self.entries.len() >= limits::HALF_OPEN)
        {
            self.remove(*oldest);
        }
        self.by_origin.insert(entry.origin, spi);
        self.by_age.insert((entry.since, spi));
        self.entries.insert(spi, entry);
    }

    pub fn remove(&mut self, spi: IkeSpi) -> Option<HalfOpen> {
        let entry = self.entries.remove(&spi)?;
        self.by_origin.remove(&entry.origin);
        self.by_age.remove(&(entry.since, spi));
        Some(entry)
    }

    pub fn note_fragment(&mut self, spi: IkeSpi) {
        self.reassembling.retain(|other| *other != spi);
        self.reassembling.push_back(spi);
        if self.reassembling.len() > limits::HALF_OPEN_REASSEMBLIES
            && let Some(oldest) = self.reassembling.pop_front()
            && let Some(handshake) = self.answered(oldest)
        {
            handshake.sa.drop_fragments();
        }
    }

    pub fn next_expiry(&self) -> Option<Time> {
        self.by_age
            .first()
            .map(|(since, _)| (*since + timing::HALF_OPEN).coarse())
    }

    pub fn expire(&mut self, now: Time) {
        while let Some((_, spi)) = self
            .by_age
            .first()
            .filter(|(since, _)| *since + timing::HALF_OPEN <= now)
        {
            self.remove(*spi);
        }
    }

    /// Takes one reply from this second's budget.
    pub fn may_reply(&mut self, configured: bool, now: Time) -> bool {
        if self.replies.0 != now.coarse() {
            self.replies = (now.coarse(), 0, 0);
        }
        let sent = if configured {
            &mut self.replies.2
        } else {
            &mut self.replies.1
        };
        *sent = sent.saturating_add(1);
        *sent <= limits::UNAUTHENTICATED_REPLIES
    }

    /// The cookie of the period that was current `age` periods before `now`.
    pub fn cookie(&self, (source, spi, _): Origin, nonce: &[u8], now: Time, age: u64) -> Vec<u8> {
        let period = (now.0 / timing::COOKIE_PERIOD.as_millis() as u64)
            .wrapping_sub(age)
            .to_be_bytes();
        let family = [u8::from(source.is_ipv4())];
        let parts = [
            &period[..],
            &spi.0.to_be_bytes(),
            &family,
            &wire::octets(source),
            nonce,
        ];
        Prf::Sha256
            .compute(self.cookie_key.expose(), &parts)
            .expose()
            .iter()
            .copied()
            .take(COOKIE_LEN)
            .collect()
    }

    pub fn is_cookie(&self, cookie: &[u8], origin: Origin, nonce: &[u8], now: Time) -> bool {
        (0..2).any(|age| self.cookie(origin, nonce, now, age).ct_eq(cookie).into())
    }
}
