//! The protocol and the ports to which a connection is limited.

use std::fmt;

use serde::{Deserialize, Serialize};

/// The protocols that have a name here, with IANA's numbers.
pub const PROTOCOLS: [(&str, u8); 10] = [
    ("icmp", 1),
    ("ipip", 4),
    ("tcp", 6),
    ("udp", 17),
    ("ipv6", 41),
    ("gre", 47),
    ("ipv6-icmp", 58),
    ("l2tp", 115),
    ("sctp", 132),
    ("udplite", 136),
];

/// Zero stands for any protocol, and for any port. The default is all traffic.
#[derive(
    Debug, Default, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
pub struct Ports {
    pub protocol: u8,
    pub local: u16,
    pub remote: u16,
}

impl Ports {
    pub fn is_all(&self) -> bool {
        *self == Self::default()
    }

    /// The same traffic as the other end sees it.
    pub fn mirrored(self) -> Self {
        Self {
            local: self.remote,
            remote: self.local,
            ..self
        }
    }

    /// Whether its protocol has ports, if it names one.
    pub fn is_valid(self) -> bool {
        matches!(self.protocol, 6 | 17 | 132 | 136) || (self.local, self.remote) == (0, 0)
    }

    pub(in crate::ike) fn contains(self, other: Self) -> bool {
        [0, other.protocol].contains(&self.protocol)
            && [0, other.local].contains(&self.local)
            && [0, other.remote].contains(&self.remote)
    }

    /// How many of its three parts are given.
    pub(in crate::ike) fn narrowness(self) -> u32 {
        let given = [self.protocol != 0, self.local != 0, self.remote != 0];
        given.into_iter().map(u32::from).sum()
    }

    /// What follows an address for the local and the remote side, such as `[udp/6081]`. Both are
    /// empty for all traffic.
    pub fn suffixes(self) -> [impl fmt::Display; 2] {
        let name = PROTOCOLS.iter().find(|(_, it)| *it == self.protocol);
        [self.local, self.remote].map(|port| {
            fmt::from_fn(move |f| {
                match name {
                    _ if self.protocol == 0 => return Ok(()),
                    Some((name, _)) => write!(f, "[{name}")?,
                    None => write!(f, "[{}", self.protocol)?,
                }
                match port {
                    0 => f.write_str("]"),
                    _ => write!(f, "/{port}]"),
                }
            })
        })
    }
}
