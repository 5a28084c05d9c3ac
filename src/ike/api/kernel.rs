//! The kernel's IPsec objects, as the engine sees them.

use std::net::IpAddr;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use super::{EspMode, Gateways, InterfaceId, Ports};
use crate::crypto::{EspSuite, Protection, SaKeys};
use crate::wire::EspSpi;

/// Ties policies to their SAs. In an inbound policy, zero stands for any SA from one gateway.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Reqid(pub u32);

/// What names an ESP SA in the kernel.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct SaId {
    pub spi: EspSpi,
    pub destination: IpAddr,
}

/// The ports of UDP encapsulation, in the SA's own direction.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Encapsulation {
    pub source_port: u16,
    pub destination_port: u16,
}

/// An ESP SA, without its keys. In tunnel mode its inner family may differ from its outer one. It has no
/// time limit in the kernel, which would run by the wall clock and end the SA if that were stepped.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Sa {
    pub id: SaId,
    pub source: IpAddr,
    pub inbound: bool,
    pub reqid: Reqid,
    pub suite: EspSuite,
    pub mode: EspMode,
    pub encapsulation: Option<Encapsulation>,
    /// Inner source and destination, unless the child is for exactly one pair's policies.
    pub selector: Option<(IpNet, IpNet)>,
    pub interface: Option<InterfaceId>,
    /// The kernel reports [`KernelEvent::Worn`] after this many packets.
    pub soft_packets: Option<u64>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Direction {
    In,
    Forward,
    Out,
}

/// What names a policy in the kernel. It has no mark.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct PolicyId {
    pub source: IpNet,
    pub destination: IpNet,
    pub direction: Direction,
    pub interface: Option<InterfaceId>,
    /// As this host sees them, whichever the direction.
    pub ports: Ports,
    /// The one type of ICMPv6 message that it is for, in place of `ports`.
    pub icmp_type: Option<u8>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Policy {
    pub id: PolicyId,
    /// Lower wins.
    pub priority: u32,
    pub rule: Rule,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Rule {
    Block,
    /// The traffic is left unencrypted.
    Pass,
    /// One required ESP template in tunnel mode, with its outer source and destination. `None`
    /// stands for zero addresses, with which an inbound policy takes any SA of the reqid.
    Protect {
        reqid: Reqid,
        tunnel: Option<(IpAddr, IpAddr)>,
    },
    /// One required ESP template in transport mode, which has the addresses of each packet.
    Transport {
        reqid: Reqid,
    },
    /// Found in dumps only: any other shape.
    Other,
}

impl Rule {
    /// That of the SAs to which it leads.
    pub fn reqid(self) -> Option<Reqid> {
        match self {
            Self::Protect { reqid, .. } | Self::Transport { reqid } => Some(reqid),
            Self::Block | Self::Pass | Self::Other => None,
        }
    }
}

/// Drops the traffic of a pair of subnets only if it is about to leave by one interface. Every
/// tunnel's policy outranks it, it is in no dump, and it ends by itself unless it is set again.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct UplinkBlock {
    pub subnets: super::Subnets,
    /// An address of that interface.
    pub address: IpAddr,
}

/// An xfrm interface as it should be.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct InterfaceSetting {
    pub name: Box<str>,
    /// `None` leaves an interface's MTU as it is, and gives a new one a cautious value.
    pub mtu: Option<Mtu>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Mtu {
    Fixed(u16),
    /// The longest packet that still fits the route between the gateways once it is in such ESP.
    Fitted(Wrapping),
}

/// What ESP puts around a packet.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Wrapping {
    pub gateways: Gateways,
    pub encapsulated: bool,
    pub protection: Protection,
}

impl Wrapping {
    /// The longest inner packet for an outer one of this length (RFC 4303 section 2).
    pub fn room_in(self, outer: u32) -> u32 {
        let ip = if self.gateways.remote.is_ipv4() {
            20
        } else {
            40
        };
        let udp = if self.encapsulated { 8 } else { 0 };
        let (iv, block, checksum) = match self.protection.integrity() {
            Some(integrity) => (16, 16, integrity.checksum_len() as u32),
            None => (8, 4, 16),
        };
        let (header, trailer) = (8, 2);
        let padded = outer.saturating_sub(ip + udp + header + iv + checksum);
        (padded - padded % block).saturating_sub(trailer)
    }
}

/// A failure comes back as `Input::Refused`.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum KernelOp {
    /// Fails if the SA exists.
    AddSa(Box<(Sa, SaKeys)>),
    /// Changes the encapsulation ports of an installed SA, and keeps its keys and sequence number.
    MoveSa(Box<Sa>),
    /// An SA that is already gone is no error.
    RemoveSa(SaId),
    /// Adds the policy, or replaces the one of that ID.
    SetPolicy(Policy),
    /// A policy that is already gone is no error.
    RemovePolicy(PolicyId),
    SetUplinkBlock(UplinkBlock),
    RemoveUplinkBlock(UplinkBlock),
    /// Makes the interface, or changes it. Fails if another program's has that name.
    SetInterface(Box<InterfaceSetting>),
    /// An interface that is already gone, or is not ikeep's, is no error.
    RemoveInterface(Box<str>),
}

#[derive(Debug, Default, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Usage {
    pub bytes: u64,
    pub packets: u64,
    /// The low 32 bits of the SA's last sequence number. With segmentation offload the kernel counts
    /// a batch as one packet, so this can be far ahead of `packets`.
    #[serde(skip)]
    pub sequence: u32,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct FoundSa {
    pub id: SaId,
    pub source: IpAddr,
    pub reqid: Reqid,
    pub encapsulation: Option<Encapsulation>,
    pub usage: Usage,
}

/// An xfrm interface whose ID is that of its name, as ikeep makes them.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct FoundInterface {
    pub id: InterfaceId,
    pub up: bool,
}

/// Everyone's ESP SAs (but not larval ones), and the policies that a [`PolicyId`] can name.
#[derive(Debug, Default, Clone, PartialEq, Eq)]
pub struct Dump {
    pub sas: Vec<FoundSa>,
    pub policies: Vec<Policy>,
    /// They are listed only if one of the policies has an interface.
    pub interfaces: Vec<FoundInterface>,
    /// Another IKE daemon is running, so the objects that are not ikeep's may be in its care.
    pub other_daemon: bool,
}

/// A hint from the kernel. Any of them may be lost.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum KernelEvent {
    /// A packet with this source and destination met this outbound policy, and found no SA.
    Acquire {
        policy: PolicyId,
        packet: (IpAddr, IpAddr),
    },
    /// The SA reached its soft limit.
    Worn(SaId),
    /// Authentic ESP for this inbound SA came from another address or port.
    Moved {
        sa: SaId,
        from: std::net::SocketAddr,
    },
    /// Another program removed this policy, or put its own in that place.
    PolicyGone(PolicyId),
    /// Another program removed all policies.
    PoliciesFlushed,
    /// Events were lost, any of which may have been one of the above.
    Lost,
    /// Another program changed SAs or policies.
    Changed,
    /// A network interface came, went or changed.
    LinksChanged,
}
