//! The clock, and the queue of all that is yet to happen.

use std::collections::BTreeMap;
use std::time::Duration;

use ikeep::ike::{Command, Input, KernelEvent, Path, Role, Time};

use super::invariants::Checks;
use super::trace::Trace;
use super::traffic::{Packet, Traffic};
use super::wiretap::Wiretap;
use super::{Arrival, Network, Node, Rng, Seen};

const POLL_INTERVAL: Duration = secs(5);
const MAX_STEPS_PER_INSTANT: u32 = 20_000;

pub const fn millis(count: u64) -> Duration {
    Duration::from_millis(count)
}

pub const fn secs(count: u64) -> Duration {
    Duration::from_secs(count)
}

pub const fn minutes(count: u64) -> Duration {
    Duration::from_mins(count)
}

pub(super) enum Due {
    /// The path is the receiver's, before its own NAT.
    Datagram(Path, Vec<u8>),
    Packet(Box<Packet>),
    /// For one process of one node.
    Input(usize, u64, Input<'static>),
    Primary(usize),
    Standby(usize, u64),

    Poll,
    Traffic,
}

pub struct World {
    pub now: Time,
    pub rng: Rng,
    pub nodes: Vec<Node>,
    pub network: Network,
    pub traffic: Traffic,
    /// Every IKE message that a node sent.
    pub seen: Vec<Seen>,
    pub arrivals: Vec<Arrival>,
    pub keepalives: usize,
    pub(super) checks: Checks,
    pub(super) wiretap: Wiretap,
    pub(super) trace: Trace,
    queue: BTreeMap<(Time, u64), Due>,
    scheduled: u64,
}

impl World {
    /// No node's daemon runs yet.
    pub fn new(seed: u64, nodes: Vec<Node>) -> Self {
        let mut world = Self {
            now: Time(1_000_000),
            rng: Rng::new(seed),
            nodes,
            network: Network::default(),
            traffic: Traffic::default(),
            seen: Vec::new(),
            arrivals: Vec::new(),
            keepalives: 0,
            checks: Checks::default(),
            wiretap: Wiretap::default(),
            trace: Trace::new(),
            queue: BTreeMap::new(),
            scheduled: 0,
        };
        world.schedule(POLL_INTERVAL, Due::Poll);
        world.schedule(Traffic::INTERVAL, Due::Traffic);
        world
    }

    pub fn run(&mut self, span: Duration) {
        let end = self.now + span;
        let mut steps = 0;
        loop {
            let timer = (self.nodes.iter().enumerate())
                .filter_map(|(index, node)| Some((node.next_timer()?, index)))
                .min();
            let queued = self.queue.first_key_value().map(|((at, _), _)| *at);
            let timer = timer.filter(|(at, _)| queued.is_none_or(|queued| *at <= queued));
            let Some(at) = timer.map(|(at, _)| at).or(queued).filter(|at| *at <= end) else {
                break;
            };
            steps = if at > self.now { 0 } else { steps + 1 };
            assert!(steps < MAX_STEPS_PER_INSTANT, "an engine spins");
            self.now = self.now.max(at);
            if let Some((_, node)) = timer {
                self.input(node, Input::Timer);
            } else if let Some((_, due)) = self.queue.pop_first() {
                self.happen(due);
            }
        }
        self.now = end;
    }

    /// Returns how long it took for `done` to hold, which must be within `limit`.
    #[track_caller]
    pub fn run_until(&mut self, limit: Duration, done: impl Fn(&Self) -> bool) -> Duration {
        let start = self.now;
        while !done(self) {
            let taken = self.now.since(start);
            assert!(taken < limit, "it did not happen within {limit:?}");
            self.run((taken / 16).clamp(millis(1), secs(1)));
        }
        self.now.since(start)
    }

    pub(super) fn schedule(&mut self, delay: Duration, due: Due) {
        self.scheduled += 1;
        self.queue.insert((self.now + delay, self.scheduled), due);
    }

    /// Gives the node's process an input soon, after those that are already on their way.
    pub(super) fn answer(&mut self, node: usize, input: Input<'static>) {
        let delay = millis(self.rng.within(0..self.network.jitter.min(3) + 1));
        self.schedule(delay, Due::Input(node, self.nodes[node].process, input));
    }

    pub fn kernel_event(&mut self, node: usize, event: KernelEvent) {
        if !self.rng.percent(self.nodes[node].kernel.event_loss) {
            self.answer(node, Input::Kernel(event));
        }
    }

    fn happen(&mut self, due: Due) {
        match due {
            Due::Datagram(path, bytes) => self.deliver(path, &bytes, false),
            Due::Packet(packet) => self.arrive(&packet),
            Due::Input(node, process, input) if self.nodes[node].process == process => {
                self.input(node, input);
            }
            Due::Primary(node) if !self.nodes[node].is_primary() => self.start(node, Role::Primary),
            Due::Standby(node, process) if self.nodes[node].process == process => {
                self.start(node, Role::Standby);
            }
            Due::Input(..) | Due::Primary(_) | Due::Standby(..) => {}
            Due::Poll => {
                for node in 0..self.nodes.len() {
                    if self.nodes[node].polls {
                        self.command(node, Command::Polled).expect("a poll works");
                    }
                }
                self.schedule(POLL_INTERVAL, Due::Poll);
            }
            Due::Traffic => {
                self.send_traffic();
                self.schedule(Traffic::INTERVAL, Due::Traffic);
            }
        }
    }
}
