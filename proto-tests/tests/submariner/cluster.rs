//! A cluster of two nodes: one has the leading gateway, and the other is a worker until a failover.

use crate::host::Host;
use crate::network::{self, Layout};
use crate::turn::Turn;
use proto_tests::lab::{self, Engine, Lab};

/// Seconds to allow for a step of Submariner's, on a busy emulated processor.
const SLOW: u64 = 300;

/// Polls at a fixed, slow pace, since a check reads whole logs.
#[track_caller]
pub fn await_step(what: &str, mut check: impl FnMut() -> bool) {
    let start = std::time::Instant::now();
    while !check() {
        assert!(
            start.elapsed().as_secs() < SLOW,
            "not within {SLOW} s: {what}"
        );
        lab::sleep(0.4);
    }
}

/// How often each of a cluster's gateways had logged a text at some moment.
pub struct Mark(&'static str, [usize; 2]);

pub struct Cluster {
    pub number: u8,
    pub hosts: [Host; 2],
    leading: usize,
    layout: Layout,
}

impl Cluster {
    pub fn new(lab: &Lab, number: u8, engine: Engine, layout: Layout, prefix: &str) -> Self {
        let hosts = network::build_cluster(lab, number);
        let cluster = Self {
            number,
            hosts: hosts.map(|at| Host::new(at, engine, layout, prefix)),
            leading: 0,
            layout,
        };
        cluster.point_balancer();
        cluster
    }

    pub fn leader(&mut self) -> &mut Host {
        &mut self.hosts[self.leading]
    }

    pub fn worker(&mut self) -> &mut Host {
        &mut self.hosts[1 - self.leading]
    }

    /// The leader, and then the worker.
    pub fn by_role(&self) -> [&Host; 2] {
        [&self.hosts[self.leading], &self.hosts[1 - self.leading]]
    }

    fn point_balancer(&self) {
        if self.layout.is_balanced(self.number) {
            network::balance_to(self.hosts[self.leading].place);
        }
    }

    /// Starts a gateway on the worker, and waits until it competes for the lease.
    pub fn add_candidate(&mut self) {
        let (_turn, worker) = (Turn::take(), self.worker());
        let earlier = worker.logged("Starting leader election");
        worker.start_gateway();
        worker.wait_for_more("Starting leader election", earlier);
    }

    /// Does `harm` to the leader, and waits until the other node has taken the lease.
    pub fn fail_over(&mut self, harm: impl FnOnce(&mut Host)) {
        let earlier = self.worker().logged("Leadership acquired");
        harm(self.leader());
        self.worker().wait_for_more("Leadership acquired", earlier);
        self.leading = 1 - self.leading;
        self.point_balancer();
    }

    pub fn mark(&self, text: &'static str) -> Mark {
        Mark(text, self.hosts.each_ref().map(|it| it.logged(text)))
    }

    /// Waits until the gateway that leads now has logged the text again.
    #[track_caller]
    pub fn wait_past(&self, Mark(text, counts): &Mark) {
        self.hosts[self.leading].wait_for_more(text, counts[self.leading]);
    }

    pub fn has_routes(&self, remote: u8) -> bool {
        let gateway = self.hosts[self.leading].place;
        self.hosts.iter().all(|it| it.has_routes(gateway, remote))
    }
}

impl Host {
    /// How often its gateway has logged that.
    pub fn logged(&self, text: &str) -> usize {
        self.log("gateway").matches(text).count()
    }

    #[track_caller]
    pub fn wait_for_more(&self, text: &str, earlier: usize) {
        let what = format!("the gateway of {} logs {text:?}", self.place.name());
        await_step(&what, || {
            let log = self.log("gateway");
            // The gateway never tries a cable again once a call for it has failed.
            assert!(
                !log.contains("Error installing cable"),
                "a call failed before {what}"
            );
            log.matches(text).count() > earlier
        });
    }
}
