//! A cluster of two nodes: one has the leading gateway, and the other is a worker until a failover.

use crate::host::Host;
use crate::network::{self, Layout};
use proto_tests::lab::{self, Engine, Lab};

/// Seconds to allow for a step of Submariner's, on a busy emulated processor.
pub const SLOW: u64 = 400;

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
        let worker = self.worker();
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
        lab::wait_until(&what, SLOW, || {
            lab::sleep(0.25);
            self.logged(text) > earlier
        });
    }
}
