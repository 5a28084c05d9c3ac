//! One host: its kernel, its state directory, the daemon's process, and the gateway that drives it.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use ikeep::crypto::Secret;
use ikeep::ike::*;
use ikeep::pki::{Credentials, WallTime};
use ikeep::submariner::Gateway;

use super::world::Due;
use super::{Foreign, Kernel, Nat, Store, World};

pub const PSK: &[u8] = b"the simulator's pre-shared key";

/// The same key for every peer, as the gateway has it.
pub struct OneKey(pub Option<Secret>, pub Option<Arc<Credentials>>);

impl Keyring for OneKey {
    fn psk(&self, _: &Identity, _: &PeerKey) -> Option<&Secret> {
        self.0.as_ref().filter(|_| self.1.is_none())
    }

    fn certificates(&self, _: &PeerKey) -> Option<&Arc<Credentials>> {
        self.1.as_ref()
    }
}

#[derive(Debug, Clone, Copy)]
pub struct Crash {
    /// How many crash points to pass first. There is one before each save, kernel change and
    /// send, and one after the last of those that an input caused.
    pub after: usize,
    pub down: Duration,
    /// A standby resumes at once, and yields when the primary is back.
    pub standby: bool,
}

type Tamper = Box<dyn FnMut(&mut Vec<Action>)>;

pub struct Node {
    pub address: IpAddr,
    pub has_address: bool,
    /// Its own firewall refuses to let IKE out.
    pub firewalled: bool,
    pub nat: Option<Nat>,
    /// Another daemon, which runs here in place of an engine.
    pub foreign: Option<Foreign>,
    pub kernel: Kernel,
    pub store: Store,
    /// The format in which its next process saves.
    pub format: Format,
    pub psk: Option<Secret>,
    /// If it has these, it does not use its PSK.
    pub certificates: Option<Arc<Credentials>>,
    /// By how many seconds its wall clock is off.
    clock_error: i64,
    /// What the gateway adds after each start, and whether it also initiates.
    pub wanted: BTreeMap<String, (Connection, bool)>,
    /// Whether the gateway asks for the status every five seconds.
    pub polls: bool,
    /// Something keeps the ports open while no engine runs.
    pub holds_ports: bool,
    pub crash: Option<Crash>,
    /// Rewrites the actions of each step, to show that the checks notice.
    pub tamper: Option<Tamper>,
    pub events: Vec<Event>,
    pub set_aside: Vec<JournalId>,
    pub listeners: BTreeSet<Listener>,
    /// The ports of earlier processes that are still kept open.
    pub(super) held: BTreeSet<Listener>,
    pub(super) engine: Option<Engine>,
    pub(super) role: Role,
    /// Changes whenever a process starts or ends, so that answers to the last one are dropped.
    pub(super) process: u64,
    /// The names whose add a process has seen through.
    pub(super) added: BTreeSet<String>,
    generation: u32,
    /// Deletes that the gateway repeats, because no process saw them through.
    undelivered: BTreeSet<String>,
}

impl Node {
    pub fn new(address: IpAddr) -> Self {
        Self {
            address,
            has_address: true,
            firewalled: false,
            nat: None,
            foreign: None,
            kernel: Kernel::default(),
            store: Store::default(),
            format: Format::LATEST,
            psk: Some(PSK.into()),
            certificates: None,
            clock_error: 0,
            wanted: BTreeMap::new(),
            polls: true,
            holds_ports: true,
            crash: None,
            tamper: None,
            events: Vec::new(),
            set_aside: Vec::new(),
            listeners: BTreeSet::new(),
            held: BTreeSet::new(),
            engine: None,
            role: Role::Primary,
            process: 0,
            added: BTreeSet::new(),
            generation: 0,
            undelivered: BTreeSet::new(),
        }
    }

    pub fn engine(&self) -> &Engine {
        self.engine.as_ref().expect("the node's daemon runs")
    }

    pub fn is_primary(&self) -> bool {
        self.runs() && self.role == Role::Primary
    }

    pub(super) fn runs(&self) -> bool {
        self.engine.is_some() || self.foreign.as_ref().is_some_and(|it| it.running)
    }

    pub(super) fn next_timer(&self) -> Option<Time> {
        match &self.foreign {
            Some(foreign) => foreign.next_timer(),
            None => self.engine.as_ref()?.next_timer(),
        }
    }

    fn wall_clock(&self, now: Time) -> Input<'static> {
        let right = super::pki::wall_time(now).0;
        Input::WallClock(WallTime(right.saturating_add_signed(self.clock_error)))
    }

    pub fn count(&self, matches: impl Fn(&EventKind) -> bool) -> usize {
        self.events.iter().filter(|it| matches(&it.kind)).count()
    }

    pub(super) fn listens(&self, local: SocketAddr) -> bool {
        (self.listeners.iter().chain(&self.held))
            .any(|it| it.port == local.port() && it.address.is_none_or(|ip| ip == local.ip()))
    }
}

impl World {
    /// Starts a process, in place of any that runs. The gateway repeats its calls to a primary.
    pub fn start(&mut self, node: usize, role: Role) {
        self.resume(node, role);
        if !self.nodes[node].is_primary() {
            return;
        }
        self.set_psk(node, self.nodes[node].psk.clone());
        for name in self.nodes[node].undelivered.clone() {
            self.delete(node, &name);
        }
        for (connection, initiate) in self.nodes[node].wanted.clone().into_values() {
            self.add(node, connection, initiate);
        }
    }

    /// Starts a process that gets no key and no call.
    pub fn resume(&mut self, node: usize, role: Role) {
        self.note(node, || format!("STARTS as {role:?}"));
        if self.nodes[node].foreign.is_some() {
            return self.reset_foreign(node, true);
        }
        let random = Box::new(self.rng.fork());
        let host = &mut self.nodes[node];
        host.held.append(&mut host.listeners);
        host.generation += u32::from(role == Role::Primary);
        let start = Start {
            role,
            generation: host.generation,
            format: host.format,
            journals: host.store.journals(),
            kernel: host.kernel.dump(),
            random,
            controller: Box::new(Gateway::default()),
        };
        let (mut engine, unreadable) = Engine::resume(self.now, start);
        engine.handle(self.now, host.wall_clock(self.now));
        let unreadable: Vec<_> = unreadable.into_iter().map(|(id, _)| id).collect();
        host.store.0.retain(|id, _| !unreadable.contains(id));
        host.set_aside.extend(unreadable);
        (host.engine, host.role) = (Some(engine), role);
        host.process += 1;
        self.checks.resumed(node, &host.store);
        self.carry_out(node, false);
    }

    pub fn kill(&mut self, node: usize) {
        self.note(node, || "DIES".into());
        if self.nodes[node].foreign.is_some() {
            return self.reset_foreign(node, false);
        }
        let host = &mut self.nodes[node];
        host.engine = None;
        host.process += 1;
        host.held.append(&mut host.listeners);
        if !host.holds_ports {
            host.held.clear();
        }
    }

    /// Kills the process now, and starts a primary later.
    pub fn restart(&mut self, node: usize, down: Duration, standby: bool) {
        self.kill(node);
        if standby {
            let process = self.nodes[node].process;
            self.schedule(Duration::ZERO, Due::Standby(node, process));
        }
        self.schedule(down, Due::Primary(node));
    }

    /// Empties the kernel and the state, in silence.
    pub fn reboot(&mut self, node: usize, down: Duration) {
        self.note(node, || "REBOOTS".into());
        self.restart(node, down, false);
        let host = &mut self.nodes[node];
        (host.kernel, host.store) = Default::default();
        host.held.clear();
    }

    pub fn set_psk(&mut self, node: usize, psk: Option<Secret>) {
        self.nodes[node].psk.clone_from(&psk);
        if self.nodes[node].is_primary() {
            let keys = OneKey(psk, self.nodes[node].certificates.clone());
            self.input(node, Input::Keys(Box::new(keys)));
        }
    }

    /// Changes the node's files, and has a primary that runs read them.
    pub fn set_certificates(&mut self, node: usize, certificates: Arc<Credentials>) {
        self.nodes[node].certificates = Some(certificates);
        self.set_psk(node, None);
    }

    /// Sets the node's wall clock this many seconds ahead of the right time.
    pub fn set_clock(&mut self, node: usize, error: i64) {
        self.nodes[node].clock_error = error;
        self.input(node, self.nodes[node].wall_clock(self.now));
    }

    /// The gateway's calls for one connection, which it repeats after each start.
    pub fn add(&mut self, node: usize, connection: Connection, initiate: bool) {
        let name = connection.name.clone();
        let mut calls = vec![Command::Add(Box::new(connection.clone()))];
        if initiate {
            calls.extend([Command::Route, Command::Initiate].map(|call| call(name.clone())));
        }
        self.nodes[node].undelivered.remove(&name);
        self.nodes[node]
            .wanted
            .insert(name.clone(), (connection, initiate));
        for call in calls {
            self.command(node, call).expect("the engine takes the call");
        }
        if self.nodes[node].is_primary() {
            self.nodes[node].added.insert(name);
        }
    }

    pub fn delete(&mut self, node: usize, name: &str) {
        self.nodes[node].wanted.remove(name);
        self.nodes[node].added.remove(name);
        self.nodes[node].undelivered.insert(name.into());
        // A repeated delete may find the name gone.
        self.command(node, Command::Delete(name.into())).ok();
        if self.nodes[node].is_primary() {
            self.nodes[node].undelivered.remove(name);
        }
    }

    pub fn rekey(&mut self, node: usize, name: &str, ike: bool) {
        let name = name.into();
        (self.command(node, Command::Rekey { name, ike })).expect("the tunnel is up");
    }

    /// Does nothing unless a primary runs.
    pub fn command(&mut self, node: usize, command: Command) -> Result<(), CommandError> {
        let host = &mut self.nodes[node];
        if host.foreign.is_some() {
            self.command_foreign(node, command);
            return Ok(());
        }
        let (Some(engine), Role::Primary) = (&mut host.engine, host.role) else {
            return Ok(());
        };
        let result = engine.command(self.now, command.clone());
        match &command {
            Command::Polled => {}
            Command::Add(connection) => self.note(node, || format!("Add({})", connection.name)),
            _ => self.note(node, || format!("{command:?}: {result:?}")),
        }
        self.carry_out(node, false);
        if let (Command::Route(name) | Command::Initiate(name), Ok(())) = (command, &result) {
            self.check_covered(node, &name);
        }
        result
    }
}
