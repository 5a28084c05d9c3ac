//! What must hold once faults have stopped: both ends have the same SAs, once, and nothing else.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use ikeep::ike::*;

use super::traffic::hosts;
use super::{Store, World, millis, secs};

impl World {
    #[track_caller]
    pub fn status(&self, node: usize, name: &str) -> Status<'_> {
        let mut statuses = self.nodes[node].engine().status_from(self.now, name);
        (statuses.next().filter(|it| it.name == name)).expect("the connection is listed")
    }

    /// The connection's newest child.
    #[track_caller]
    pub fn child(&self, node: usize, name: &str) -> ChildStatus {
        (self.status(node, name).children.pop()).expect("the connection has a child")
    }

    /// Runs until the nodes agree, which must be within `limit`. Returns how long it took.
    #[track_caller]
    pub fn settle(&mut self, limit: Duration) -> Duration {
        let start = self.now;
        while let Err(why) = self.agreement() {
            let taken = self.now.since(start);
            assert!(taken < limit, "no agreement within {limit:?}: {why}");
            self.run((taken / 2).clamp(millis(100), secs(3)));
        }
        self.now.since(start)
    }

    #[track_caller]
    pub fn assert_nothing_left(&self, node: usize) {
        let node = &self.nodes[node];
        assert_eq!(node.kernel.own_sas(), [].into());
        assert_eq!(node.kernel.own_policies(), [].into());
        assert_eq!(node.kernel.uplink_blocks, [].into());
        assert_eq!(node.store, Store::default());
        assert_eq!(node.listeners, [].into());
        assert!(node.engine().is_empty());
    }

    pub fn agreement(&self) -> Result<(), String> {
        let mut children = BTreeMap::new();
        for index in 0..self.nodes.len() {
            let found = self.children(index);
            children.extend(found.map_err(|why| format!("node {index}: {why}"))?);
        }
        for (&Subnets { local, remote }, child) in &children {
            let mirror = Subnets {
                local: remote,
                remote: local,
            };
            let ours = (child.inbound_spi, child.outbound_spi, child.ike_spis);
            let theirs =
                (children.get(&mirror)).map(|it| (it.outbound_spi, it.inbound_spi, it.ike_spis));
            if theirs != Some(ours) {
                return Err(format!("{mirror} has the SPIs {ours:x?} and {theirs:x?}"));
            }
        }
        Ok(())
    }

    /// The one child of each wanted connection, if the node has nothing besides.
    fn children(&self, index: usize) -> Result<Vec<(Subnets, ChildStatus)>, String> {
        let node = &self.nodes[index];
        if !node.is_primary() {
            return Err("no primary runs".into());
        }
        let (mut children, mut spis, mut ike_sas) = (Vec::new(), BTreeSet::new(), BTreeMap::new());
        for status in node.engine().status(self.now) {
            let (name, state, count) = (status.name, status.state, status.children.len());
            let ([child], State::Up) = (status.children.as_slice(), state) else {
                return Err(format!(
                    "{name} is {state:?} with {count} children: {:?}",
                    status.cause
                ));
            };
            if *ike_sas.entry(status.peer).or_insert(child.ike_spis) != child.ike_spis {
                return Err(format!("{name} has an IKE SA of its own"));
            }
            (self.passage(index, hosts(status.subnets)))
                .map_err(|why| format!("a packet of {name} is lost: {why}"))?;
            spis.extend([child.inbound_spi, child.outbound_spi]);
            children.push((status.subnets, child.clone()));
        }
        let installed: BTreeSet<_> = node.kernel.own_sas().iter().map(|id| id.spi).collect();
        let policies = node.kernel.own_policies().len();
        if children.len() != node.wanted.len() {
            Err(format!("{} connections are listed", children.len()))
        } else if installed != spis {
            Err(format!(
                "the kernel has {installed:x?}, the engine {spis:x?}"
            ))
        } else if policies != 3 * children.len() {
            Err(format!("the kernel has {policies} policies"))
        } else {
            Ok(children)
        }
    }
}
