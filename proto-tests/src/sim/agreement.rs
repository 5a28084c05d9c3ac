//! What must hold once faults have stopped: both ends have the same SAs, once, and nothing else.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use ikeep::ike::*;
use ikeep::wire::{EspSpi, IkeSpi};

use super::traffic::hosts;
use super::{Store, World, millis, secs};

/// A child's inbound and outbound SPIs, and those of its IKE SA.
pub(super) type ChildSpis = (EspSpi, EspSpi, (IkeSpi, IkeSpi));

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
            if taken > secs(30) {
                self.free_stuck_peer(taken);
            }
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
        assert_eq!(node.kernel.interfaces, [].into());
        assert_eq!(node.store, Store::default());
        if node.foreign.is_none() {
            assert_eq!(node.listeners, [].into());
            assert!(node.engine().is_empty());
        }
    }

    pub fn agreement(&self) -> Result<(), String> {
        let mut children = BTreeSet::new();
        for index in 0..self.nodes.len() {
            let found = self.children(index);
            children.extend(found.map_err(|why| format!("node {index}: {why}"))?);
        }
        for &(subnets, (inbound, outbound, ike)) in &children {
            if !children.contains(&(subnets.mirrored(), (outbound, inbound, ike))) {
                return Err(format!(
                    "only one end of {subnets} has the SPIs {inbound:x?}, {outbound:x?} on {ike:x?}"
                ));
            }
        }
        Ok(())
    }

    /// The child of each wanted connection, if the node has nothing besides.
    fn children(&self, index: usize) -> Result<Vec<(Subnets, ChildSpis)>, String> {
        let node = &self.nodes[index];
        if !node.is_primary() {
            return Err("no primary runs".into());
        }
        if let Some(foreign) = &node.foreign {
            let children = foreign.agreed_children()?;
            for (subnets, _) in &children {
                (self.passage(index, hosts(*subnets)))
                    .map_err(|why| format!("a packet of {subnets} is lost: {why}"))?;
            }
            return Ok(children);
        }
        let (mut children, mut spis, mut ike_sas) = (Vec::new(), BTreeSet::new(), BTreeMap::new());
        for status in node.engine().status(self.now) {
            let (name, state, count) = (status.name, status.state, status.children.len());
            // Two ends that regroup their pairs at once may each choose other groups, which overlap.
            let reqid = |it: &ChildStatus| {
                node.kernel
                    .sas
                    .iter()
                    .find(|(id, _)| id.spi == it.inbound_spi)
                    .map(|(_, sa)| sa.sa.reqid)
            };
            let bundles: BTreeSet<_> = status
                .children
                .iter()
                .filter(|it| it.connections > 1)
                .map(reqid)
                .collect();
            if state != State::Up || (count != 1 && count != bundles.len()) {
                return Err(format!(
                    "{name} is {state:?} with {count} children: {:?}",
                    status.cause
                ));
            }
            (self.passage(index, hosts(status.subnets)))
                .map_err(|why| format!("a packet of {name} is lost: {why}"))?;
            for child in &status.children {
                let shared = *ike_sas.entry(status.peer).or_insert(child.ike_spis);
                // Only two engines gather their children on one IKE SA.
                if shared != child.ike_spis && self.nodes.iter().all(|it| it.foreign.is_none()) {
                    return Err(format!("{name} has an IKE SA of its own"));
                }
                spis.extend([child.inbound_spi, child.outbound_spi]);
                let child_spis = (child.inbound_spi, child.outbound_spi, child.ike_spis);
                let subnets = Subnets {
                    interface: None,
                    ..status.subnets
                };
                children.push((subnets, child_spis));
            }
        }
        let listed = node.engine().status(self.now).count();
        let installed: BTreeSet<_> = node.kernel.own_sas().iter().map(|id| id.spi).collect();
        let protects = |id: &PolicyId| node.kernel.policies[id].rule != Rule::Pass;
        let policies = node
            .kernel
            .own_policies()
            .into_iter()
            .filter(protects)
            .count();
        if listed != node.wanted.len() {
            Err(format!("{listed} connections are listed"))
        } else if installed != spis {
            Err(format!(
                "the kernel has {installed:x?}, the engine {spis:x?}"
            ))
        } else if policies != 3 * listed {
            Err(format!("the kernel has {policies} policies"))
        } else {
            Ok(children)
        }
    }
}
