//! Two clusters joined by Submariner, and what an event costs their pods.

use crate::cluster::{Cluster, await_step};
use crate::host::Host;
use crate::network::Layout;
use crate::turn::Turn;
use proto_tests::lab::{self, Capture, Engine, Lab, Loss, Pings, Signal};
use std::collections::BTreeSet;
use std::net::IpAddr;
use std::time::Instant;

/// The time between two pings, in each direction on each of the two paths.
pub const PERIOD_MS: u64 = 200;
/// How long the engines get to pass traffic, once Submariner has done its part.
const RECOVERY_SECONDS: u64 = 30;
/// How long an event is watched after that, for what the engines still clear away.
const AFTERMATH_SECONDS: f64 = 10.0;

/// What a gateway logs before its first call to the engine for a cable, and after its last.
const INSTALLING: &str = "Installing Endpoint cable";
pub const INSTALLED: &str = "Successfully installed";

/// Which leading gateways install their cable in the course of an event.
#[derive(Clone, Copy, PartialEq)]
pub enum Installs {
    Neither,
    Ours,
    Theirs,
    Both,
}

/// What one event cost.
pub struct Cost {
    /// Between pods on the nodes that led before the event, and between pods on the workers.
    pub paths: [Loss; 2],
    /// Cleartext from our node that led before the event, from theirs, and from the two workers.
    pub cleartext: [usize; 3],
    /// Seconds until Submariner had turned to our engine, served the remote's, and set all routes.
    pub submariner: f64,
    pub same_spis: bool,
    pub recovered: bool,
}

pub struct World<'a> {
    pub ours: Cluster,
    pub theirs: Cluster,
    pub layout: Layout,
    /// The engine of `ours` that is being compared.
    pub engine: Engine,
    pub costs: Vec<(&'static str, Cost)>,
    /// From when the seconds that Submariner takes are counted.
    pub counted_from: Instant,
    capture: &'a Capture,
    turn: Option<Turn>,
}

fn address(host: &Host) -> IpAddr {
    format!("{}.2", host.place.pods()).parse().unwrap()
}

pub fn ping(near: &Host, far: &Host, every_ms: u64) -> Pings {
    let (from, to) = (address(near), address(far));
    Pings::between((&near.workload, from), (&far.workload, to), every_ms)
}

pub fn reaches(near: &Host, far: &Host) -> bool {
    let loss = (near.workload).probe(address(near), &far.workload, address(far));
    loss.lost() == 0
}

impl<'a> World<'a> {
    /// Clusters `number` and `number + 1`, on which nothing runs yet.
    pub fn new(
        (lab, capture, prefix): (&Lab, &'a Capture, &str),
        number: u8,
        layout: Layout,
        [engine, remote]: [Engine; 2],
    ) -> Self {
        Self {
            ours: Cluster::new(lab, number, engine, layout, prefix),
            theirs: Cluster::new(lab, number + 1, remote, layout, prefix),
            layout,
            engine,
            costs: Vec::new(),
            counted_from: Instant::now(),
            capture,
            turn: None,
        }
    }

    /// Starts Submariner on both clusters, and waits until their pods reach each other.
    pub fn join(&mut self) {
        let (turn, start) = (Turn::take(), Instant::now());
        for host in self.ours.hosts.iter_mut().chain(&mut self.theirs.hosts) {
            host.start_route_agent();
            await_step("the route agent has started", || {
                host.log("route-agent").contains("Event controller started")
            });
        }
        self.start_both();
        drop(turn);
        await_step("the pods reach each other", || self.carries_traffic());
        lab::sleep(AFTERMATH_SECONDS);
        let (engine, took) = (self.engine.name(), start.elapsed());
        println!("{engine}: joined in {took:.0?}");
    }

    fn start_both(&mut self) {
        let marks = [self.ours.mark(INSTALLED), self.theirs.mark(INSTALLED)];
        self.ours.leader().start_gateway();
        self.theirs.leader().start_gateway();
        self.ours.wait_past(&marks[0]);
        self.theirs.wait_past(&marks[1]);
    }

    /// Waits, and meanwhile lets other scenarios have the processor.
    pub fn idle(&mut self, seconds: f64) {
        self.turn = None;
        lab::sleep(seconds);
        self.turn = Some(Turn::take());
    }

    fn paths(&self) -> [(&Host, &Host); 2] {
        let (ours, theirs) = (self.ours.by_role(), self.theirs.by_role());
        [(ours[0], theirs[0]), (ours[1], theirs[1])]
    }

    pub fn carries_traffic(&self) -> bool {
        lab::sleep(0.5);
        self.paths().iter().all(|(near, far)| reaches(near, far))
    }

    /// A restart of a preferred server makes the remote install its cable again too.
    pub fn after_our_restart(&self) -> Installs {
        match self.layout.is_server(self.ours.number) {
            true => Installs::Both,
            false => Installs::Ours,
        }
    }

    pub fn restart(&mut self, name: &'static str, signal: Signal, meanwhile: fn(&mut Self)) {
        self.measure(name, self.after_our_restart(), |world| {
            world.ours.leader().stop_gateway(signal);
            meanwhile(world);
            world.ours.leader().start_gateway();
        });
    }

    pub fn delete_our_pod(&mut self) {
        self.ours.leader().delete_pod();
    }

    /// Pings and watches from before `event` until the clusters have come to rest after it.
    pub fn measure(
        &mut self,
        name: &'static str,
        installs: Installs,
        event: impl FnOnce(&mut Self),
    ) {
        self.turn = Some(Turn::take());
        let numbers = self
            .paths()
            .map(|(near, far)| [near.node.number, far.node.number]);
        let gateway = self.ours.leader().node.clone();
        let spis: BTreeSet<u32> = gateway.spis();
        let (ours_begins, ours_ends) = (self.ours.mark(INSTALLING), self.ours.mark(INSTALLED));
        let theirs_ends = self.theirs.mark(INSTALLED);
        let ours_installs = matches!(installs, Installs::Ours | Installs::Both);
        let leaked = self.capture.seen().cleartext;
        let pings = self.paths().map(|(near, far)| ping(near, far, PERIOD_MS));

        self.counted_from = Instant::now();
        event(self);
        if ours_installs {
            self.ours.wait_past(&ours_begins);
        }
        if matches!(installs, Installs::Theirs | Installs::Both) {
            self.theirs.wait_past(&theirs_ends);
        }
        await_step("the route agents have set their routes", || {
            self.ours.has_routes(self.theirs.number) && self.theirs.has_routes(self.ours.number)
        });
        let submariner = self.counted_from.elapsed().as_secs_f64();
        if ours_installs {
            self.ours.wait_past(&ours_ends);
        }
        self.turn = None;
        let since = Instant::now();
        while !self.carries_traffic() && since.elapsed().as_secs() < RECOVERY_SECONDS {}
        lab::sleep(AFTERMATH_SECONDS);
        let recovered = (0..3).any(|_| self.carries_traffic());

        let paths = pings.map(Pings::finish);
        let seen = self.capture.seen().cleartext;
        let [[ours, theirs], workers] = numbers.map(|pair| {
            pair.map(|node| seen.get(&node).unwrap_or(&0) - leaked.get(&node).unwrap_or(&0))
        });
        let cost = Cost {
            paths,
            cleartext: [ours, theirs, workers.iter().sum()],
            submariner,
            same_spis: gateway.spis() == spis,
            recovered,
        };
        let (engine, [gateways, workers]) = (self.engine.name(), &cost.paths);
        let (cleartext, now) = (cost.cleartext, std::time::UNIX_EPOCH.elapsed().unwrap());
        let clock = format!("{:02}:{:02}", now.as_secs() / 60 % 60, now.as_secs() % 60);
        println!(
            "{engine}, {name}, until minute {clock}: Submariner took {submariner:.1} s; \
             gateways {gateways}; workers {workers}; cleartext {cleartext:?}"
        );
        self.costs.push((name, cost));
        if !recovered {
            self.repair();
        }
    }

    /// Keeps the evidence of an event that broke the cable, and sees that it does not spoil the next.
    fn repair(&mut self) {
        println!("{}: the cable stays broken", self.engine.name());
        for host in self.ours.hosts.iter().chain(&self.theirs.hosts) {
            let tables = host
                .node
                .ip("xfrm policy list\nxfrm state list nokeys\nroute list");
            let name = format!("{}-event{}.txt", host.place.name(), self.costs.len());
            std::fs::write(lab::logs().join(name), tables).unwrap();
        }
        for cluster in [&mut self.ours, &mut self.theirs] {
            if cluster.worker().has_gateway() {
                cluster.worker().lose_ipsec();
                cluster.add_candidate();
            }
        }
        if !(0..10).any(|_| self.carries_traffic()) {
            self.start_afresh();
        }
    }

    /// Starts both leaders again with no tunnel and no state.
    pub fn start_afresh(&mut self) {
        let turn = Turn::take();
        self.ours.leader().lose_ipsec();
        self.theirs.leader().lose_ipsec();
        self.start_both();
        drop(turn);
        await_step("the cable is repaired", || self.carries_traffic());
        lab::sleep(AFTERMATH_SECONDS);
    }
}
