//! Format 1, which is frozen. It is postcard's encoding, in which a field is known by its position
//! and a variant by its index, so nothing in the types below may change.
//!
//! It is read after an upgrade, and written for as long as a process on the node knows no other.

mod read;
mod write;

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use crate::crypto::{Cipher, Group, Integrity, Prf};
use crate::ike;
pub use read::load;
pub use write::{can_hold, encode};

// An algorithm is saved as its position here.
const CIPHERS: &[Cipher] = &[
    Cipher::Aes256Gcm,
    Cipher::Aes128Gcm,
    Cipher::Aes256Cbc,
    Cipher::Aes128Cbc,
];
const INTEGRITIES: &[Integrity] = &[Integrity::Sha512, Integrity::Sha384, Integrity::Sha256];
const PRFS: &[Prf] = &[Prf::Sha256, Prf::Sha512, Prf::Sha384];
const GROUPS: &[Group] = &[
    Group::Ecp256,
    Group::Curve25519,
    Group::Ecp384,
    Group::Ecp521,
    Group::Modp2048,
    Group::Modp3072,
    Group::Modp4096,
];
const ORIGINS: &[ike::Origin] = &[ike::Origin::Whack, ike::Origin::Config];

/// A replaced tunnel is saved as one whose deletion never comes.
const NEVER: u64 = u64::MAX;

/// Ours, then the peer's.
type Both<T> = (T, T);
/// The cipher's, then the integrity algorithm's.
type Keys<'a> = (&'a [u8], &'a [u8]);
type Protection = (u8, Option<u8>);
type Transport = (Option<u16>, Option<u16>, bool);
/// The group and the scalar.
type PrivateKey<'a> = (u8, &'a [u8]);
/// Ciphers, integrity algorithms, PRFs and groups.
type IkeProposal = [Vec<u8>; 4];
/// Ciphers, integrity algorithms, groups and whether to have ESN.
type EspProposal = (Vec<u8>, Vec<u8>, Vec<Option<u8>>, Vec<bool>);

#[derive(Serialize, Deserialize)]
enum Identity<'a> {
    Address(IpAddr),
    Name(&'a str),
    Email(&'a str),
}

#[derive(Serialize, Deserialize)]
enum Host<'a> {
    Any,
    Address(IpAddr),
    Name(&'a str),
}

#[derive(Serialize, Deserialize)]
struct Peer<'a> {
    #[serde(borrow)]
    remote_id: Identity<'a>,
    local_id: Option<Identity<'a>>,
    local: Option<IpAddr>,
    remote: Host<'a>,
    transport: Transport,
    proposals: Vec<IkeProposal>,
    lifetime: Duration,
    dpd_delay: Duration,
}

#[derive(Serialize, Deserialize)]
struct Tunnel<'a> {
    subnets: Both<IpNet>,
    reqid: u32,
    /// The text, the origin and the digest.
    #[serde(borrow)]
    names: Vec<(&'a str, u8, u64)>,
    proposals: Vec<EspProposal>,
    lifetime: Duration,
    rekey_packets: Option<u64>,
    gateways: Option<Both<IpAddr>>,
    routed: bool,
    keep_up: bool,
    down: bool,
    deleted_at: Option<u64>,
}

#[derive(Serialize, Deserialize)]
struct Session<'a> {
    id: u32,
    #[serde(borrow)]
    sas: Vec<IkeSa<'a>>,
    path: Both<SocketAddr>,
    peer_is_ikeep: bool,
    /// Ours, the peer's, and one that we feigned.
    nat: [bool; 3],
    local_id: Identity<'a>,
    initiator: bool,
    authenticated: u64,
    generation: u32,
    fingerprint: (u64, &'a [u8]),
    transport: Transport,
    /// By its key, by its settings, by failing, and since when.
    outdated: (bool, bool, bool, Option<u64>),
    rekey_now: bool,
    abandoned: Vec<u32>,
    unconfirmed: Option<u32>,
}

#[derive(Serialize, Deserialize)]
struct IkeSa<'a> {
    spis: (u64, u64),
    initiator: bool,
    suite: (Protection, u8, u8),
    sk_d: &'a [u8],
    keys: Both<Keys<'a>>,
    fragmentation: bool,
    created: u64,
    phase: Phase,
    next_id: u32,
    request: Option<(u32, Vec<&'a [u8]>, Purpose<'a>)>,
    expected_id: u32,
    response: Vec<&'a [u8]>,
}

#[derive(Serialize, Deserialize)]
enum Phase {
    Authenticating,
    Current,
    Rival,
    Retiring(bool, u64),
    Closed(u64),
}

#[derive(Serialize, Deserialize)]
enum Purpose<'a> {
    /// The peer's IKE_SA_INIT message and SK_p, and the initiator's and the responder's nonce.
    Auth(#[serde(borrow)] [&'a [u8]; 4], ChildRequest<'a>),
    Child(ChildRequest<'a>),
    /// Our SPI, nonce and key, and the rival.
    RekeyIke(u64, &'a [u8], PrivateKey<'a>, Option<(u64, &'a [u8])>),
    Probe,
    DeleteChildren(Vec<u32>),
    DeleteIke,
    CrossCheck(u32),
}

#[derive(Serialize, Deserialize)]
struct ChildRequest<'a> {
    scope: Scope,
    inbound_spi: u32,
    nonce: &'a [u8],
    key: Option<PrivateKey<'a>>,
    replaces: Option<u32>,
    rival: Option<(u32, &'a [u8])>,
}

/// The tunnel's subnets, which also name it, and the child's own.
type Scope = [Both<IpNet>; 2];

#[derive(Serialize, Deserialize)]
struct Child<'a> {
    spis: Both<u32>,
    session: u32,
    scope: Scope,
    reqid: u32,
    suite: (Protection, Option<u8>, bool),
    path: Both<SocketAddr>,
    encapsulated: bool,
    created: u64,
    lifetime: Duration,
    rekey_packets: Option<u64>,
    #[serde(borrow)]
    inbound: EspSa<'a>,
    outbound: EspSa<'a>,
    state: ChildState,
    confirmed: bool,
    redundant: bool,
    rekey_now: bool,
}

#[derive(Serialize, Deserialize)]
enum EspSa<'a> {
    Held(#[serde(borrow)] Keys<'a>),
    Installing(Keys<'a>),
    Installed,
    Gone,
}

#[derive(Serialize, Deserialize)]
enum ChildState {
    Active,
    Superseded(u64),
    Closing,
    Closed(u64),
}
