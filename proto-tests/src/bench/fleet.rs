//! Many tunnels between two nodes.

use super::kind::{Kind, NEAR};
use super::site::Site;
use crate::lab::{Cable, Connection, Engine, Family, Lab, Node, Starter};
use crate::sim::Setup;
use std::net::Ipv4Addr;
use std::sync::atomic::{AtomicU8, Ordering};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Shape {
    /// Each tunnel has its own IKE SA, to an address of its own on the far node.
    Peers,
    /// All are children of one IKE SA.
    Subnets,
}

/// The near node is the one measured. The first tunnel carries the nodes' pings.
pub struct Fleet {
    pub near: Node,
    far: Node,
    shape: Shape,
    kind: Kind,
    count: usize,
    pub cable: Cable,
}

fn peer_address(index: usize) -> Ipv4Addr {
    Ipv4Addr::new(198, 18, (index / 250) as u8, (index % 250) as u8 + 1)
}

/// The name in a peer's certificate.
pub fn far_name(index: usize) -> String {
    format!("far{index}")
}

pub fn new_node(lab: &Lab) -> Node {
    static NEXT: AtomicU8 = AtomicU8::new(1);
    lab.node(NEXT.fetch_add(1, Ordering::Relaxed), 1)
}

impl Fleet {
    pub fn new(lab: &Lab, shape: Shape, count: usize) -> Self {
        let (near, far) = (new_node(lab), new_node(lab));
        // One route gives the far node all of the addresses.
        far.ip("route add local 198.18.0.0/16 dev lo");
        let via = far.public(Family::V4);
        near.ip(&format!("route add 198.18.0.0/16 via {via}"));
        let cable = Cable::default()
            .starter(Starter::Remote)
            .dpd_delay(3600)
            .proposals("aes256gcm16-prfsha512-ecp256", "aes256gcm16-ecp256-esn");
        Self {
            near,
            far,
            shape,
            kind: Kind::Psk,
            count,
            cable,
        }
    }

    pub fn of_kind(lab: &Lab, kind: Kind, count: usize) -> Self {
        let mut fleet = Self::new(lab, Shape::Peers, count);
        match kind {
            Kind::Psk => {}
            Kind::Rsa | Kind::Ecdsa => fleet.cable.auth = "pubkey",
            Kind::MlKem => fleet.cable.proposals.0 += "-ke1_mlkem768",
        }
        Self { kind, ..fleet }
    }

    /// The near end. Its daemon is not running yet.
    pub fn near(&self, engine: Engine) -> Site {
        Site::new(&self.near, engine, self.connections().collect()).of_kind(self.kind)
    }

    /// The far end, running and with every tunnel defined.
    pub fn far(&self, engine: Engine) -> Site {
        self.far_at_rest(engine).ready()
    }

    /// The far end, whose daemon is not running yet.
    pub fn far_at_rest(&self, engine: Engine) -> Site {
        if engine == Engine::Strongswan && self.shape == Shape::Peers {
            // It ignores an address that no interface has.
            let add = |index| format!("addr add {} dev eth0\n", peer_address(index));
            self.far.ip(&(0..self.count).map(add).collect::<String>());
        }
        let reverse = |it: Connection| Connection {
            local_id: it.remote_id,
            local_host: it.remote_host,
            local_subnet: it.remote_subnet,
            remote_id: it.local_id,
            remote_host: it.local_host,
            remote_subnet: it.local_subnet,
            ..it
        };
        let site = Site::new(&self.far, engine, self.connections().map(reverse).collect());
        let mut site = site.of_kind(self.kind);
        if engine == Engine::Ikeep {
            // Two ikeeps would otherwise agree on ML-KEM, which is a kind of its own here.
            site.proposals = Setup::default().classic().ike.proposals;
            // It opens up to two sockets for each address.
            let limit = format!("prlimit --nofile={} ", 2 * self.count + 1024);
            site.gateway.command.insert_str(0, &limit);
        }
        site
    }

    pub fn connections(&self) -> impl Iterator<Item = Connection> {
        let first = self.cable.connections(&self.near, &self.far).remove(0);
        (0..self.count).map(move |index| {
            let mut connection = first.clone();
            connection.name = format!("submariner-cable-cluster{index}-v4-0-0");
            if index > 0 {
                connection.remote_subnet = format!("10.{}.{}.0/24", 100 + index / 256, index % 256);
            }
            if self.shape == Shape::Peers {
                connection.remote_host = peer_address(index).to_string();
                connection.remote_id = connection.remote_host.clone();
            }
            if self.kind.has_certificates() {
                connection.local_id = format!("@{NEAR}.lab");
                connection.remote_id = format!("@{}.lab", far_name(index));
            }
            connection
        })
    }
}
