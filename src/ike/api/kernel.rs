//! The kernel's IPsec objects, as the engine sees them.

use std::net::IpAddr;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use crate::crypto::{EspSuite, SaKeys};
use crate::wire::EspSpi;

/// Ties a pair of subnets' policies to their SAs. Never zero in an object that ikeep makes.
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

/// A tunnel-mode ESP SA, without its keys. Its inner family may differ from its outer one. It has no
/// time limit in the kernel, which would run by the wall clock and end the SA if that were stepped.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Sa {
    pub id: SaId,
    pub source: IpAddr,
    pub inbound: bool,
    pub reqid: Reqid,
    pub suite: EspSuite,
    pub encapsulation: Option<Encapsulation>,
    /// Inner source and destination, if the peer narrowed the child to less than its policies.
    pub selector: Option<(IpNet, IpNet)>,
    /// The kernel reports [`KernelEvent::Worn`] after this many packets.
    pub soft_packets: Option<u64>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Direction {
    In,
    Forward,
    Out,
}

/// What names a policy in the kernel: all protocols and ports, with no mark or interface.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct PolicyId {
    pub source: IpNet,
    pub destination: IpNet,
    pub direction: Direction,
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
    /// One required ESP template in tunnel mode, with its outer source and destination. `None`
    /// stands for zero addresses, with which an inbound policy takes any SA of the reqid.
    Protect {
        reqid: Reqid,
        tunnel: Option<(IpAddr, IpAddr)>,
    },
    /// Found in dumps only: any other shape.
    Other,
}

/// Drops the traffic of a pair of subnets only if it is about to leave by one interface. Every
/// tunnel's policy outranks it, it is in no dump, and it ends by itself unless it is set again.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct UplinkBlock {
    pub subnets: super::Subnets,
    /// An address of that interface.
    pub address: IpAddr,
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

/// Everyone's ESP SAs (but not larval ones), and the policies that a [`PolicyId`] can name.
#[derive(Debug, Default, Clone, PartialEq, Eq)]
pub struct Dump {
    pub sas: Vec<FoundSa>,
    pub policies: Vec<Policy>,
    /// Another IKE daemon is running, so the objects that are not ikeep's may be in its care.
    pub other_daemon: bool,
}

/// A hint from the kernel. Any of them may be lost.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum KernelEvent {
    /// Traffic met this outbound policy and found no SA.
    Acquire(PolicyId),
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
}
