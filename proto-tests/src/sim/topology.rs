//! Nodes and connections, as the gateway lays them out.

use std::net::IpAddr;

use ikeep::crypto::{Algorithm, Cipher, Group, Integrity, Prf};
use ikeep::ike::*;
use ipnet::IpNet;

use super::{Foreign, Nat, Node, Profile, World, secs};

pub const A: usize = 0;
pub const B: usize = 1;

#[derive(Debug, Default, Clone, Copy, PartialEq, Eq)]
pub enum Mode {
    /// Each knows the other's address, and both initiate.
    #[default]
    Both,
    /// Each knows the other's address, and A initiates.
    OneWay,
    /// A calls B, which takes any address.
    Client,
    /// As `Client`, from behind a NAT.
    Natted,
}

#[derive(Debug, Clone)]
pub struct Setup {
    pub seed: u64,
    pub nodes: usize,
    /// Pairs of subnets between each two nodes.
    pub subnets: usize,
    /// If this is set, they are one tunnel of ikeep.toml, with so many subnets on the second node.
    pub site: Option<usize>,
    /// Each ikeep has that tunnel on an interface.
    pub route_based: bool,
    pub mode: Mode,
    pub ipv6: bool,
    /// As the first of two nodes sees them.
    pub ports: Ports,
    /// The node, of two, that runs another daemon.
    pub foreign: Option<(usize, Profile)>,
    pub ike: IkeSettings,
    pub child: ChildSettings,
}

impl Default for Setup {
    fn default() -> Self {
        Self {
            seed: 0,
            nodes: 2,
            subnets: 1,
            site: None,
            route_based: false,
            mode: Mode::default(),
            ipv6: false,
            ports: Ports::default(),
            foreign: None,
            ike: IkeSettings {
                local_port: Some(4500),
                remote_port: Some(4500),
                ..IkeSettings::default()
            },
            child: ChildSettings::default(),
        }
    }
}

pub fn address(node: usize) -> IpAddr {
    [192, 0, 2, node as u8 + 1].into()
}

pub fn subnet(node: usize, index: usize) -> IpNet {
    IpNet::new_assert(
        [10 + (index >> 8) as u8, node as u8, index as u8, 0].into(),
        24,
    )
}

/// What any node calls its connection to `remote`.
pub fn name(remote: usize, index: usize) -> String {
    format!("cable-{remote}-{index}")
}

/// The simulator's DNS: `node-1` is the second node.
pub(super) fn resolve(name: &str) -> Option<IpAddr> {
    name.strip_prefix("node-")?.parse().ok().map(address)
}

/// A connection of the default setup.
pub fn connection(local: usize, remote: usize, index: usize) -> Connection {
    Setup::default().connection(local, remote, index)
}

impl Setup {
    pub fn with(mode: Mode, subnets: usize) -> Self {
        Self {
            mode,
            subnets,
            ..Self::default()
        }
    }

    /// One tunnel of ikeep.toml with so many subnets a side.
    pub fn site(mode: Mode, side: usize) -> Self {
        Self {
            site: Some(side),
            ..Self::with(mode, side * side)
        }
    }

    /// One connection between the hosts themselves, in transport mode, for Geneve's UDP port.
    pub fn transport(mode: Mode) -> Self {
        let mut setup = Self::with(mode, 1);
        setup.child.mode = EspMode::Transport;
        setup.ports = Ports {
            protocol: 17,
            local: 0,
            remote: 6081,
        };
        setup
    }

    /// Each node has a certificate from one CA, with all of the IDs that it may use.
    pub fn certified(mut self) -> Self {
        self.ike.signatures = true;
        self
    }

    /// With all default algorithms but ML-KEM, as between two ikeeps of which one is of version 0.1.0.
    pub fn classic(mut self) -> Self {
        let (aead, cbc): (Vec<_>, _) = Cipher::ALL.iter().partition(|it| it.is_aead());
        let protections = [(aead, Vec::new()), (cbc, Integrity::ALL.to_vec())];
        self.ike.proposals = Vec::from(protections.map(|(ciphers, integrities)| IkeProposal {
            ciphers,
            integrities,
            prfs: Prf::ALL.to_vec(),
            groups: Group::ALL.to_vec(),
            kems: Vec::new(),
        }));
        self
    }

    /// What any node calls its connection to `remote`.
    pub fn name(&self, remote: usize, index: usize) -> String {
        match self.site {
            Some(_) => format!("site-{remote}{PAIR_SEPARATOR}{index}"),
            None => name(remote, index),
        }
    }

    pub fn address(&self, node: usize) -> IpAddr {
        match self.ipv6 {
            true => [0x2001, 0xdb8, 0, 0, 0, 0, 0, node as u16 + 1].into(),
            false => address(node),
        }
    }

    fn subnet(&self, node: usize, index: usize) -> IpNet {
        let v6 = [0xfd00, node as u16, index as u16, 0, 0, 0, 0, 0];
        match self.ipv6 {
            true => IpNet::new_assert(v6.into(), 64),
            false => subnet(node, index),
        }
    }

    pub fn connection(&self, local: usize, remote: usize, index: usize) -> Connection {
        let by_name = matches!(self.mode, Mode::Client | Mode::Natted);
        let id = |node| match by_name {
            true => Identity::Name(format!("node-{node}").into()),
            false => Identity::Address(self.address(node)),
        };
        let subnet = |node| match self.site {
            _ if !self.child.mode.is_tunnel() => self.address(node).into(),
            Some(side) if node == local.min(remote) => self.subnet(node, index / side),
            Some(side) => self.subnet(node, index % side),
            None => self.subnet(node, index),
        };
        let has_interface = self.route_based && self.foreign.is_none_or(|(node, _)| node != local);
        let (name, mtu) = (format!("ipsec{remote}").into(), None);
        Connection {
            name: self.name(remote, index),
            origin: self.site.map_or(Origin::Whack, |_| Origin::Config),
            routing: Routing {
                interface: has_interface.then(|| Box::new(Interface { name, mtu })),
                ..Routing::default()
            },
            peer: PeerKey {
                remote_id: id(remote),
                local_id: Some(id(local)),
                local: Some(self.address(local)),
                remote: match by_name && local > remote {
                    true => Host::Any,
                    false => Host::Address(self.address(remote)),
                },
            },
            ike: self.ike.clone(),
            subnets: Subnets {
                ports: if local < remote {
                    self.ports
                } else {
                    self.ports.mirrored()
                },
                ..Subnets::new(subnet(local), subnet(remote))
            },
            child: self.child.clone(),
        }
    }

    pub fn initiates(&self, local: usize, remote: usize) -> bool {
        self.mode == Mode::Both || local < remote
    }

    /// The gateways know what they want, and no daemon runs yet.
    pub fn build(&self) -> World {
        let node = |local| {
            let mut node = Node::new(self.address(local));
            for remote in (0..self.nodes).filter(|remote| *remote != local) {
                for index in 0..self.subnets {
                    let call = (
                        self.connection(local, remote, index),
                        self.initiates(local, remote),
                    );
                    node.wanted.insert(self.name(remote, index), call);
                }
            }
            node.certificates = self
                .ike
                .signatures
                .then(|| super::pki::ROOT.issue_node(local).usual());
            let foreign = self.foreign.filter(|(node, _)| *node == local);
            node.foreign = foreign.map(|(_, profile)| Foreign::new(profile));
            if self.mode == Mode::Natted && local == A {
                node.nat = Some(Nat::new(self.address(100), 10_000));
            }
            node
        };
        World::new(self.seed, (0..self.nodes).map(node).collect())
    }

    /// Every daemon has started, in the same instant.
    pub fn start(&self) -> World {
        let mut world = self.build();
        world.start_all();
        world
    }

    /// Every tunnel is up, and any duplicate is gone.
    pub fn established(&self) -> World {
        let mut world = self.start();
        world.settle(secs(60));
        // A node is slow to rekey or add to what its peer has only just made.
        world.run(secs(1));
        world
    }
}

impl World {
    pub fn start_all(&mut self) {
        for node in 0..self.nodes.len() {
            self.start(node, Role::Primary);
        }
    }
}
