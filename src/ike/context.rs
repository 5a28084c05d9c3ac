//! What all peers share.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::outbox::Outbox;
use super::spd::{Interfaces, Leftovers, Policies};
use super::timers::Timers;
use super::{
    Checked, Controller, EventKind, Format, Identity, JournalId, Keyring, PeerKey, Reqid, Role,
    Routing, SaId, Selectors, Subnets, Time, TunnelRef,
};
use crate::crypto::{Ivs, Random, Secret};
use crate::pki::{Credentials, WallTime};
use crate::wire::{EspSpi, IkeSpi};

const NONCE_LEN: usize = 32;

pub struct Context {
    pub now: Time,
    /// When this process resumed.
    pub started: Time,
    /// One moment by both clocks. Only certificates go by the wall clock.
    pub clocks: (Time, WallTime),
    pub role: Role,
    pub generation: u32,
    /// The format in which journals are to be saved.
    pub format: Format,
    pub random: Box<dyn Random>,
    pub ivs: Ivs,
    pub keyring: Option<Box<dyn Keyring>>,
    pub out: Outbox,
    pub timers: Timers,
    /// Whose IKE SA or attempt has this local SPI.
    pub ike_spis: BTreeMap<IkeSpi, JournalId>,
    /// Whose child a kernel SA belongs to.
    pub sa_owners: BTreeMap<SaId, (JournalId, EspSpi)>,

    pub policies: Policies,
    pub interfaces: Interfaces,
    pub leftovers: Leftovers,
    /// Tunnels whose settling may concern other peers' tunnels, for the engine to look at next.
    pub settled: Vec<TunnelRef>,
}

impl Context {
    pub fn new(
        now: Time,
        role: Role,
        generation: u32,
        format: Format,
        mut random: Box<dyn Random>,
        controller: Box<dyn Controller>,
    ) -> Self {
        Self {
            now,
            started: now,
            clocks: (now, WallTime::default()),
            role,
            generation,
            format,
            ivs: Ivs::new(random.as_mut()),

            random,
            keyring: None,
            out: Outbox::default(),
            timers: Timers::default(),
            ike_spis: BTreeMap::new(),
            sa_owners: BTreeMap::new(),
            policies: Policies::new(controller),
            interfaces: Interfaces::default(),
            leftovers: Leftovers::default(),
            settled: Vec::new(),
        }
    }

    pub fn psk(&self, local: &Identity, peer: &PeerKey) -> Option<&Secret> {
        self.keyring.as_ref()?.psk(local, peer)
    }

    pub fn certificates(&self, peer: &PeerKey) -> Option<&Arc<Credentials>> {
        self.keyring.as_ref()?.certificates(peer)
    }

    pub fn wall_time(&self, at: Time) -> WallTime {
        let (time, wall) = self.clocks;
        WallTime(wall.0.saturating_add(at.since(time).as_secs()))
    }

    /// When the wall clock will have passed this second.
    pub fn time_after(&self, second: WallTime) -> Time {
        let (time, wall) = self.clocks;
        time + WallTime(second.0.saturating_add(1)).since(wall)
    }

    /// Whether ML-KEM is on by default. Format 1 has no place for such an exchange in flight, so it is
    /// off while an earlier version may have to resume the state.
    pub fn allows_hybrid(&self) -> bool {
        self.format > Format::FIRST
    }

    pub fn nonce(&mut self) -> Vec<u8> {
        self.random.bytes(NONCE_LEN)
    }

    pub fn new_ike_spi(&mut self) -> IkeSpi {
        IkeSpi(self.random.u64().max(1))
    }

    pub fn unused_reqid(&mut self) -> Reqid {
        let is_leftovers = |reqid| self.leftovers.with_reqid(reqid).next().is_some();
        (self.policies).unused_reqid(self.random.as_mut(), is_leftovers)
    }

    /// That of another peer's bundle with these selectors, so that the same policies take both.
    pub fn reqid_for_bundle(&mut self, selectors: &Selectors) -> Reqid {
        let shared = self.policies.bundle_reqid(selectors);
        shared.unwrap_or_else(|| self.unused_reqid())
    }

    /// Notes that a tunnel needs the interface and the exemptions of its routing.
    pub fn hold_routing(&mut self, subnets: Subnets, routing: &Routing) {
        self.policies.hold_exemptions(subnets, &routing.exempt);
        routing
            .interface
            .iter()
            .for_each(|it| self.interfaces.hold(it));
    }

    /// Undoes one [`Self::hold_routing`].
    pub fn release_routing(&mut self, subnets: Subnets, routing: &Routing) {
        self.policies.release_exemptions(subnets, &routing.exempt);
        subnets
            .interface
            .into_iter()
            .for_each(|it| self.interfaces.release(it));
    }

    pub fn sa_exists(&self, id: SaId) -> bool {
        self.sa_owners.contains_key(&id) || self.leftovers.has_sa(id)
    }
}

pub trait OrReport<T> {
    /// Ends an error's way up, where the rest of the input can still be handled.
    fn or_report(self, cx: &mut Context) -> Option<T>;
}

impl<T> OrReport<T> for Checked<T> {
    fn or_report(self, cx: &mut Context) -> Option<T> {
        self.map_err(|error| cx.out.report(None, EventKind::Inconsistency(error)))
            .ok()
    }
}
