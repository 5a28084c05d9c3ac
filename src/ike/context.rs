//! What all peers share, and the order in which one input's actions come out.

use std::collections::{BTreeMap, VecDeque};

use super::exchange::HalfOpens;
use super::kernel::{Leftovers, Policies};
use super::timers::Timers;
use super::{
    Action, Event, EventKind, Format, Identity, JournalId, KernelOp, Keyring, Path, PeerKey, Role,
    SaId, Time, TunnelId,
};
use crate::crypto::{Ivs, Random, Secret};
use crate::wire::{Datagram, EspSpi, IkeSpi};

const NONCE_LEN: usize = 32;

pub struct Context {
    pub now: Time,
    /// When this process resumed.
    pub started: Time,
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
    pub half_open: HalfOpens,
    pub policies: Policies,
    pub leftovers: Leftovers,
    /// Tunnels whose settling may concern other peers' tunnels, for the engine to look at next.
    pub settled: Vec<(JournalId, TunnelId)>,
}

impl Context {
    pub fn new(
        now: Time,
        role: Role,
        generation: u32,
        format: Format,
        mut random: Box<dyn Random>,
    ) -> Self {
        Self {
            now,
            started: now,
            role,
            generation,
            format,
            ivs: Ivs::new(random.as_mut()),
            half_open: HalfOpens::new(random.as_mut()),
            random,
            keyring: None,
            out: Outbox::default(),
            timers: Timers::default(),
            ike_spis: BTreeMap::new(),
            sa_owners: BTreeMap::new(),
            policies: Policies::default(),
            leftovers: Leftovers::default(),
            settled: Vec::new(),
        }
    }

    pub fn psk(&self, local: &Identity, peer: &PeerKey) -> Option<&Secret> {
        self.keyring.as_ref()?.psk(local, peer)
    }

    pub fn nonce(&mut self) -> Vec<u8> {
        self.random.bytes(NONCE_LEN)
    }

    pub fn new_ike_spi(&mut self) -> IkeSpi {
        IkeSpi(self.random.u64().max(1))
    }

    pub fn sa_exists(&self, id: SaId) -> bool {
        self.sa_owners.contains_key(&id) || self.leftovers.has_sa(id)
    }
}

/// The actions of one input come out in this order, whatever order the code asked for them in.
/// It is what makes a crash between any two of them safe.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Stage {
    /// Outbound policies that were removed come back before all else, since traffic is leaving in
    /// the clear meanwhile.
    StopLeaks,
    /// Policies come and go before the record that says so. After a crash in between, new ones
    /// are taken over like any leftovers, and a saved tombstone finishes the removal.
    Guard,
    Save,
    Make,
    /// An outbound policy turns to another gateway once the SA for it is there.
    Switch,
    Break,
    Send,
    /// The second save, which drops the keys of the SAs that are now installed.
    Confirm,
    Tell,
}

#[derive(Default)]
pub struct Outbox {
    staged: Vec<(Stage, Action)>,
    ready: VecDeque<Action>,
}

impl Outbox {
    pub fn push(&mut self, stage: Stage, action: Action) {
        self.staged.push((stage, action));
    }

    pub fn kernel(&mut self, stage: Stage, op: KernelOp) {
        self.push(stage, Action::Kernel(op));
    }

    pub fn send(&mut self, path: Path, message: &[u8]) {
        let bytes = Datagram::frame(path.local.port(), message);
        self.push(Stage::Send, Action::Send { path, bytes });
    }

    pub fn send_all(&mut self, path: Path, messages: &[Vec<u8>]) {
        messages.iter().for_each(|message| self.send(path, message));
    }

    pub fn report(&mut self, connection: Option<&str>, kind: EventKind) {
        let connection = connection.map(str::to_owned);
        self.push(Stage::Tell, Action::Report(Event { connection, kind }));
    }

    /// Ends an input.
    pub fn release(&mut self) {
        let mut staged = std::mem::take(&mut self.staged);
        staged.sort_by_key(|(stage, _)| *stage);
        self.ready
            .extend(staged.into_iter().map(|(_, action)| action));
    }

    pub fn pop(&mut self) -> Option<Action> {
        let action = self.ready.pop_front();
        if action.is_none() {
            // A resume or a cleanup can have queued an action for every tunnel.
            self.ready.shrink_to(32);
        }
        action
    }
}
