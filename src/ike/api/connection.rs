//! The connection model that whack, ikeep.toml and ipsec.conf all feed.

use std::fmt;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use super::{Identity, InterfaceId, Subnets};
use crate::crypto::{Cipher, Group, Integrity, Kem, Prf, Secret};
use crate::pki::Credentials;

/// Later than Libreswan rekeys (by 7 h 56 min), because a rekey that it starts loses nothing,
/// and before its SAs expire (8 h).
pub const DEFAULT_LIFETIME: Duration = Duration::from_secs(8 * 3600 - 60);
pub const DEFAULT_DPD_DELAY: Duration = Duration::from_secs(30);

/// The connections of one tunnel in ikeep.toml are named `TUNNEL/1-1`, `TUNNEL/1-2` and so on. The
/// engine asks for those in one child.
pub const PAIR_SEPARATOR: char = '/';

/// A tunnel between one pair of subnets.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Connection {
    /// Up to 255 bytes, with no control character, `"` or `\`.
    pub name: String,
    pub origin: Origin,
    /// Connections with equal `peer` share an IKE SA, whose settings are those added last.
    pub peer: PeerKey,
    pub ike: IkeSettings,
    pub subnets: Subnets,
    pub child: ChildSettings,
    #[serde(default, skip_serializing_if = "Routing::is_default")]
    pub routing: Routing,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Origin {
    Whack,
    /// ikeep.toml.
    Config,
    /// A section of ipsec.conf that waits for a call, as those of Submariner's gateway do.
    Section,
    /// A section of ipsec.conf whose traffic is protected from the start.
    RoutedSection,
}

/// What ESP protects (RFC 4301 section 4.1).
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum EspMode {
    /// Whole packets, between the subnets.
    #[default]
    Tunnel,
    /// The payload of packets between the two hosts themselves.
    Transport,
}

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct PeerKey {
    pub remote_id: Identity,
    /// `None`: the address from which ikeep speaks.
    pub local_id: Option<Identity>,
    /// `None`: whichever address the route to the peer gives.
    pub local: Option<IpAddr>,
    pub remote: Host,
}

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Host {
    /// The peer must call first.
    Any,
    Address(IpAddr),
    /// Resolved before each attempt to connect.
    Name(Box<str>),
}

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct IkeSettings {
    /// With neither port set, IKE starts on 500 and moves to 4500 at a NAT. With either set, it
    /// has the non-ESP marker throughout, and the other port is 4500.
    pub local_port: Option<u16>,
    pub remote_port: Option<u16>,
    pub force_encapsulation: bool,
    /// Empty: everything that ikeep has.
    pub proposals: Vec<IkeProposal>,
    /// The age by which the IKE SA is rekeyed.
    pub lifetime: Duration,
    pub dpd_delay: Duration,
    /// Both ends prove their IDs with certificates, and not with a pre-shared key.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub signatures: bool,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct ChildSettings {
    /// Empty: everything that ikeep has, with or without PFS and ESN.
    pub proposals: Vec<EspProposal>,
    /// The age by which the child is rekeyed.
    pub lifetime: Duration,
    /// Rekey after this many packets in either direction. Without ESN it is 2^31 at most.
    pub rekey_packets: Option<u64>,
    #[serde(default, skip_serializing_if = "EspMode::is_tunnel")]
    pub mode: EspMode,
}

/// Any one of each list. The ciphers are all CBC, or none is and there is no integrity algorithm.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct IkeProposal {
    pub ciphers: Vec<Cipher>,
    pub integrities: Vec<Integrity>,
    pub prfs: Vec<Prf>,
    pub groups: Vec<Group>,
    /// `None` allows an SA without ML-KEM. An empty list allows only that.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub kems: Vec<Option<Kem>>,
}

/// As [`IkeProposal`]. A group of `None` allows a child without PFS.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct EspProposal {
    pub ciphers: Vec<Cipher>,
    pub integrities: Vec<Integrity>,
    pub groups: Vec<Option<Group>>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub kems: Vec<Option<Kem>>,
    pub esn: Vec<bool>,
}

/// Which of the traffic between a connection's subnets goes into its tunnel.
#[derive(Debug, Default, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Routing {
    /// If this is set, the operator's routes decide, and the subnets only bound what they can send.
    pub interface: Option<Box<Interface>>,
    /// Parts of the remote subnet whose traffic with the local one stays out of the tunnel.
    pub exempt: Box<[IpNet]>,
    /// Among the working tunnels for the same subnets, the lowest gets the outbound traffic.
    pub priority: u8,
}

/// An xfrm interface that ikeep makes.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Interface {
    pub name: Box<str>,
    /// `None`: what fits the route to the peer.
    pub mtu: Option<u16>,
}

impl Origin {
    /// Whether a file asks for the connection, whatever any caller does.
    pub fn is_configured(self) -> bool {
        matches!(self, Self::Config | Self::RoutedSection)
    }

    pub fn is_section(self) -> bool {
        matches!(self, Self::Section | Self::RoutedSection)
    }
}

impl EspMode {
    pub fn is_tunnel(&self) -> bool {
        *self == Self::Tunnel
    }

    pub fn word(self) -> &'static str {
        match self {
            Self::Tunnel => "tunnel",
            Self::Transport => "transport",
        }
    }
}

impl Routing {
    pub fn interface_id(&self) -> Option<InterfaceId> {
        self.interface.as_ref().map(|it| InterfaceId::of(&it.name))
    }

    pub fn is_default(&self) -> bool {
        *self == Self::default()
    }
}

/// The pre-shared keys, and the certificates with their keys. The engine asks when it needs one, and never saves it.
pub trait Keyring {
    /// `local` is the ID that ikeep presents to `peer`.
    fn psk(&self, local: &Identity, peer: &PeerKey) -> Option<&Secret>;

    /// They count only for a peer whose settings have `signatures`.
    fn certificates(&self, _peer: &PeerKey) -> Option<&Arc<Credentials>> {
        None
    }

    /// Whether the key was taken away on purpose, which ends the SAs that were made with it. A key
    /// that only cannot be read just now is not withdrawn.
    fn is_withdrawn(&self, local: &Identity, peer: &PeerKey) -> bool {
        self.psk(local, peer).is_none()
    }

    /// The same for what a peer with a certificate was trusted by.
    fn is_distrusted(&self, local: &Identity, peer: &PeerKey) -> bool {
        self.is_withdrawn(local, peer)
    }
}

impl Host {
    pub fn address(&self) -> Option<IpAddr> {
        match self {
            Self::Address(address) => Some(*address),
            Self::Any | Self::Name(_) => None,
        }
    }
}

impl Default for IkeSettings {
    fn default() -> Self {
        Self {
            local_port: None,
            remote_port: None,
            force_encapsulation: false,
            proposals: Vec::new(),
            lifetime: DEFAULT_LIFETIME,
            dpd_delay: DEFAULT_DPD_DELAY,
            signatures: false,
        }
    }
}

impl Default for ChildSettings {
    fn default() -> Self {
        Self {
            proposals: Vec::new(),
            lifetime: DEFAULT_LIFETIME,
            rekey_packets: None,
            mode: EspMode::Tunnel,
        }
    }
}

impl fmt::Display for Host {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Any => f.write_str("any"),
            Self::Address(ip) => ip.fmt(f),
            Self::Name(name) => f.write_str(name),
        }
    }
}
