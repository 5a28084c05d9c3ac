//! What Submariner's gateway says to its engine for one remote cluster.

use super::{Engine, Family, Node};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    Bidirectional,
    Client,
    Server,
}

/// Which ends route and initiate, where the mode allows it. An end that does not only adds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Starter {
    /// As gateways do.
    Both,
    Local,
    Remote,
}

/// One end's view of the tunnels between two gateways.
#[derive(Clone, Debug)]
pub struct Cable {
    pub mode: Mode,
    pub starter: Starter,
    /// Forces UDP encapsulation.
    pub encapsulated: bool,
    /// The local and remote subnet of each connection.
    pub pairs: Vec<(u8, u8)>,
    pub outer: Family,
    pub inner: Family,
    pub local_port: u16,
    pub remote_port: u16,
    pub dpd_delay: u32,
    /// Whether Libreswan runs its updown script, which is most of its cost under emulation.
    pub updown: bool,
    /// Further words for the add, or lines for strongSwan's child.
    pub flags: String,
    /// strongSwan's IKE and ESP proposals. Whack has no words for them.
    pub proposals: (String, String),
    /// How strongSwan authenticates: `psk` or `pubkey`.
    pub auth: &'static str,
}

impl Default for Cable {
    fn default() -> Self {
        Self {
            mode: Mode::Bidirectional,
            starter: Starter::Both,
            encapsulated: false,
            pairs: vec![(0, 0)],
            outer: Family::V4,
            inner: Family::V4,
            local_port: 4500,
            remote_port: 4500,
            dpd_delay: 30,
            updown: true,
            flags: String::new(),
            proposals: ("aes256gcm16-prfsha512-ecp256".into(), "aes256gcm16".into()),
            auth: "psk",
        }
    }
}

/// One pair of subnets. Change its fields to make a call that the gateway would not.
#[derive(Clone, Debug)]
pub struct Connection {
    pub name: String,
    pub cable: Cable,
    pub local_id: String,
    pub local_host: String,
    pub local_subnet: String,
    pub remote_id: String,
    pub remote_host: String,
    pub remote_subnet: String,
}

impl Cable {
    pub fn mode(self, mode: Mode) -> Self {
        Self { mode, ..self }
    }

    pub fn starter(self, starter: Starter) -> Self {
        Self { starter, ..self }
    }

    /// Whether this end routes and initiates.
    pub fn starts(&self) -> bool {
        self.mode != Mode::Server && self.starter != Starter::Remote
    }

    pub fn encapsulated(self, encapsulated: bool) -> Self {
        Self {
            encapsulated,
            ..self
        }
    }

    pub fn pairs(self, pairs: &[(u8, u8)]) -> Self {
        let pairs = pairs.to_vec();
        Self { pairs, ..self }
    }

    /// Every pair of two subnets a side.
    pub fn two_by_two(self) -> Self {
        self.pairs(&[(0, 0), (0, 1), (1, 0), (1, 1)])
    }

    pub fn families(self, outer: Family, inner: Family) -> Self {
        Self {
            outer,
            inner,
            ..self
        }
    }

    pub fn ports(self, local_port: u16, remote_port: u16) -> Self {
        Self {
            local_port,
            remote_port,
            ..self
        }
    }

    pub fn dpd_delay(self, dpd_delay: u32) -> Self {
        Self { dpd_delay, ..self }
    }

    pub fn updown(self, updown: bool) -> Self {
        Self { updown, ..self }
    }

    pub fn flags(self, flags: &str) -> Self {
        let flags = flags.into();
        Self { flags, ..self }
    }

    pub fn proposals(self, ike: &str, esp: &str) -> Self {
        let proposals = (ike.into(), esp.into());
        Self { proposals, ..self }
    }

    /// The same cable as the other end sees it. `flags` stay with this end.
    pub fn reversed(&self) -> Self {
        Self {
            mode: match self.mode {
                Mode::Bidirectional => Mode::Bidirectional,
                Mode::Client => Mode::Server,
                Mode::Server => Mode::Client,
            },
            starter: match self.starter {
                Starter::Both => Starter::Both,
                Starter::Local => Starter::Remote,
                Starter::Remote => Starter::Local,
            },
            pairs: self.pairs.iter().map(|&(near, far)| (far, near)).collect(),
            local_port: self.remote_port,
            remote_port: self.local_port,
            flags: String::new(),
            ..self.clone()
        }
    }

    pub fn connections(&self, local: &Node, remote: &Node) -> Vec<Connection> {
        let id = |node: &Node, own: u8, other: u8| match self.mode {
            Mode::Bidirectional => node.address(self.outer).to_string(),
            Mode::Client | Mode::Server => format!("@{}-{own}-{other}", node.address(self.outer)),
        };
        let family = match self.inner {
            Family::V4 => "v4",
            Family::V6 => "v6",
        };
        let connection = |&(near, far): &(u8, u8)| Connection {
            name: format!(
                "submariner-cable-cluster{}-{family}-{near}-{far}",
                remote.number
            ),
            cable: self.clone(),
            local_id: id(local, near, far),
            local_host: local.address(self.outer).to_string(),
            local_subnet: local.subnet(near, self.inner),
            remote_id: id(remote, far, near),
            remote_host: match self.mode {
                Mode::Server => "%any".into(),
                _ => remote.public(self.outer).to_string(),
            },
            remote_subnet: remote.subnet(far, self.inner),
        };
        self.pairs.iter().map(connection).collect()
    }
}

impl Connection {
    /// Whack's arguments for the add.
    pub fn add_call(&self, engine: Engine) -> String {
        let cable = &self.cable;
        let encapsulation = match engine {
            _ if !cable.encapsulated => "",
            Engine::Libreswan5 => "--encapsulation=yes",
            _ => "--forceencaps",
        };
        let family = match (cable.outer, cable.inner, engine) {
            (Family::V4, Family::V4, _) | (Family::V4, Family::V6, Engine::Ikeep) => "--ipv4",
            (Family::V6, Family::V6, _) | (Family::V6, Family::V4, Engine::Ikeep) => "--ipv6",
            (Family::V4, Family::V6, _) => "--ipv4 --tunnelipv6",
            (Family::V6, Family::V4, _) => "--ipv6 --tunnelipv4",
        };
        let port = |port: u16, left_out_by: Mode| match cable.mode == left_out_by {
            true => String::new(),
            false => format!("--ikeport {port}"),
        };
        let updown = match engine {
            Engine::Libreswan4 | Engine::Libreswan5 if !cable.updown => "--updown %disabled",
            _ => "",
        };
        format!(
            "--psk --encrypt {encapsulation} {family} {} --name {} {updown} \
             --id {} --host {} --client {} {} --to --id {} --host {} --client {} {} \
             --dpdaction=hold --dpddelay {}",
            cable.flags,
            self.name,
            self.local_id,
            self.local_host,
            self.local_subnet,
            port(cable.local_port, Mode::Client),
            self.remote_id,
            self.remote_host,
            self.remote_subnet,
            port(cable.remote_port, Mode::Server),
            cable.dpd_delay,
        )
    }
}
