//! What happens to a datagram between two nodes.

use std::collections::BTreeSet;
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use ikeep::ike::Path;

use super::world::Due;
use super::{Seen, World, millis};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Fate {
    Pass,
    Drop,
    Delay(Duration),
}

type Rule = Box<dyn FnMut(&Seen) -> Fate>;

#[derive(Default)]
pub struct Network {
    /// Chances in a hundred, for IKE datagrams.
    pub loss: u64,
    pub duplication: u64,
    /// Each IKE datagram is delayed by up to this many milliseconds more, which reorders them.
    pub jitter: u64,
    /// Nodes that nothing reaches or leaves.
    pub isolated: BTreeSet<usize>,
    /// Decides on single IKE messages.
    pub rule: Option<Rule>,
    /// Datagrams for addresses that no node has, where a scripted peer finds them.
    pub stray: Vec<(Path, Vec<u8>)>,
}

/// Shows a node at another address, with its ports shifted.
#[derive(Debug, Clone)]
pub struct Nat {
    pub address: IpAddr,
    pub shift: u16,
    /// The inside ports that are forwarded: those from which the node has sent.
    pub open: BTreeSet<u16>,
}

impl Nat {
    pub fn new(address: IpAddr, shift: u16) -> Self {
        Self {
            address,
            shift,
            open: BTreeSet::new(),
        }
    }
}

impl World {
    pub const LATENCY: Duration = millis(10);

    pub fn set_rule(&mut self, rule: impl FnMut(&Seen) -> Fate + 'static) {
        self.network.rule = Some(Box::new(rule));
    }

    /// How the rest of the world sees a node's socket.
    pub(super) fn outside(&self, node: usize, inside: SocketAddr) -> SocketAddr {
        let nat = self.nodes[node].nat.as_ref();
        nat.map_or(inside, |nat| {
            (nat.address, inside.port() + nat.shift).into()
        })
    }

    /// The node that a datagram reaches, and the socket address that it sees.
    pub(super) fn inside(&self, outside: SocketAddr) -> Option<(usize, SocketAddr)> {
        self.nodes.iter().enumerate().find_map(|(index, node)| {
            let port = match &node.nat {
                None => (outside.ip() == node.address).then_some(outside.port()),
                Some(nat) => (outside.port().checked_sub(nat.shift))
                    .filter(|port| outside.ip() == nat.address && nat.open.contains(port)),
            }?;
            self.online(index)
                .then_some((index, (node.address, port).into()))
        })
    }

    pub(super) fn online(&self, node: usize) -> bool {
        self.nodes[node].has_address && !self.network.isolated.contains(&node)
    }

    pub(super) fn transmit(&mut self, node: usize, path: Path, bytes: &[u8], fate: Fate) {
        let sender = &mut self.nodes[node];
        if !sender.listens(path.local) || path.local.ip() != sender.address {
            return self.note(node, || format!("  lost: no socket on {}", path.local));
        }
        if let Some(nat) = &mut sender.nat {
            nat.open.insert(path.local.port());
        }
        if fate == Fate::Drop || !self.online(node) || self.rng.percent(self.network.loss) {
            return self.note(node, || "  lost on the way".into());
        }
        let path = Path {
            local: path.remote,
            remote: self.outside(node, path.local),
        };
        for _ in 0..=u8::from(self.rng.percent(self.network.duplication)) {
            let mut delay = Self::LATENCY + millis(self.rng.within(0..self.network.jitter + 1));
            if let Fate::Delay(more) = fate {
                delay += more;
            }
            self.schedule(delay, Due::Datagram(path, bytes.to_vec()));
        }
    }
}
