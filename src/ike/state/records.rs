//! The records of format 2, which docs/state-format.md defines: CBOR maps with numbered fields.
//!
//! A number is never given another meaning. A new field is an `Option` at the top level of a record,
//! where an earlier version keeps it without knowing it. Number 0 is `cbor::NEEDS` in every record.
//! Times are milliseconds of `CLOCK_BOOTTIME`, and spans are milliseconds.

use std::num::NonZeroU32;

use minicbor::bytes::{ByteSlice, ByteVec};
use minicbor::{CborLen, Decode, Encode};

use super::addresses::{Address, Endpoint, Prefix};
use super::few::Few;

type Bytes<'a> = &'a ByteSlice;

/// A field that is false or empty is left out.
fn is_blank<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

#[derive(Encode, Decode, CborLen)]
#[cbor(map)]
pub struct Peer<'a> {
    #[b(1)]
    pub remote_id: Identity<'a>,
    #[b(2)]
    pub local_id: Option<Identity<'a>>,
    #[n(3)]
    pub local_address: Option<Address>,
    /// With neither this nor a name, the peer calls from anywhere.
    #[n(4)]
    pub remote_address: Option<Address>,
    #[b(5)]
    pub remote_name: Option<&'a str>,
    #[n(6)]
    pub transport: Transport,
    #[cbor(n(7), skip_if = "is_blank")]
    pub proposals: Vec<Transforms>,
    #[n(8)]
    pub lifetime: u64,
    #[n(9)]
    pub dpd_delay: u64,
    #[n(10)]
    pub signatures: Option<bool>,
}

#[derive(Encode, Decode, CborLen)]
#[cbor(map)]
pub struct Tunnel<'a> {
    #[n(1)]
    pub id: u32,
    #[n(2)]
    pub selectors: Selectors,
    #[n(3)]
    pub reqid: u32,
    #[b(4)]
    pub names: Few<Name<'a>>,
    #[cbor(n(5), skip_if = "is_blank")]
    pub proposals: Vec<Transforms>,
    #[n(6)]
    pub lifetime: u64,
    #[n(7)]
    pub rekey_packets: Option<u64>,
    /// Ours, then the peer's.
    #[n(8)]
    pub gateways: Option<(Address, Address)>,
    #[cbor(n(9), skip_if = "is_blank")]
    pub routed: bool,
    #[cbor(n(10), skip_if = "is_blank")]
    pub keep_up: bool,
    #[cbor(n(11), skip_if = "is_blank")]
    pub down: bool,
    #[n(12)]
    pub standing: Standing,
    /// For a bundle, the numbers of the tunnels that it was made for.
    #[n(13)]
    pub members: Option<Vec<u32>>,
    #[b(14)]
    pub interface: Option<&'a str>,
    #[n(15)]
    pub mtu: Option<u16>,
    #[n(16)]
    pub exempt: Option<Few<Prefix>>,
    #[n(17)]
    pub priority: Option<u8>,
    #[n(18)]
    pub transport_mode: Option<bool>,
}

#[derive(Encode, Decode, CborLen)]
#[cbor(map)]
pub struct Session<'a> {
    #[n(1)]
    pub id: u32,
    #[b(2)]
    pub ike_sas: Few<IkeSa<'a>>,
    #[n(3)]
    pub path: Path,
    #[cbor(n(4), skip_if = "is_blank")]
    pub peer_is_ikeep: bool,
    #[cbor(n(5), skip_if = "is_blank")]
    pub local_nat: bool,
    #[cbor(n(6), skip_if = "is_blank")]
    pub remote_nat: bool,
    #[cbor(n(7), skip_if = "is_blank")]
    pub feigned_nat: bool,
    #[b(8)]
    pub local_id: Identity<'a>,
    #[cbor(n(9), skip_if = "is_blank")]
    pub initiator: bool,
    #[n(10)]
    pub authenticated: u64,
    #[n(11)]
    pub generation: u32,
    #[n(12)]
    pub psk_salt: u64,
    #[b(13)]
    pub psk_digest: Bytes<'a>,
    #[n(14)]
    pub transport: Transport,
    #[cbor(n(15), skip_if = "is_blank")]
    pub outdated: Outdated,
    #[cbor(n(16), skip_if = "is_blank")]
    pub rekey_now: bool,
    #[cbor(n(17), skip_if = "is_blank")]
    pub abandoned_children: Vec<u32>,
    #[n(18)]
    pub unconfirmed_child: Option<u32>,
    /// Set if the peer is known to be neither ikeep nor Libreswan.
    #[n(19)]
    pub needs_no_quirks: Option<bool>,
    #[b(20)]
    pub certified: Option<Certified<'a>>,
}

#[derive(Encode, Decode, CborLen)]
#[cbor(map)]
pub struct Certified<'a> {
    #[b(0)]
    pub id: Identity<'a>,
    #[b(1)]
    pub chain: Few<Bytes<'a>>,
    /// Seconds since 1970.
    #[n(2)]
    pub expires: u64,
    #[cbor(n(3), skip_if = "is_blank")]
    pub distrusted: bool,
}

#[derive(Encode, Decode, CborLen)]
#[cbor(map)]
pub struct Child<'a> {
    #[n(1)]
    pub inbound_spi: u32,
    #[n(2)]
    pub outbound_spi: u32,
    #[n(3)]
    pub session: u32,
    #[n(4)]
    pub scope: Scope,
    #[n(5)]
    pub reqid: u32,
    #[n(6)]
    pub suite: Transforms,
    #[n(7)]
    pub path: Path,
    #[cbor(n(8), skip_if = "is_blank")]
    pub encapsulated: bool,
    #[n(9)]
    pub created: u64,
    #[n(10)]
    pub lifetime: u64,
    #[n(11)]
    pub rekey_packets: Option<u64>,
    #[b(12)]
    pub inbound: EspSa<'a>,
    #[b(13)]
    pub outbound: EspSa<'a>,
    #[n(14)]
    pub state: ChildState,
    #[cbor(n(15), skip_if = "is_blank")]
    pub confirmed: bool,
    #[cbor(n(16), skip_if = "is_blank")]
    pub redundant: bool,
    #[cbor(n(17), skip_if = "is_blank")]
    pub rekey_now: bool,
    #[n(18)]
    pub transport_mode: Option<bool>,
}

#[derive(Encode, Decode, CborLen)]
#[cbor(flat)]
pub enum Identity<'a> {
    #[n(0)]
    Address(#[n(0)] Address),
    #[n(1)]
    Name(#[b(0)] &'a str),
    #[n(2)]
    Email(#[b(0)] &'a str),
    #[n(3)]
    KeyId(#[b(0)] Bytes<'a>),
    #[n(4)]
    Dn(#[b(0)] &'a str),
}

#[derive(Encode, Decode, CborLen)]
#[cbor(map)]
pub struct Transport {
    #[n(0)]
    pub local_port: Option<u16>,
    #[n(1)]
    pub remote_port: Option<u16>,
    #[cbor(n(2), skip_if = "is_blank")]
    pub force_encapsulation: bool,
}

/// Five bytes for each, as `algorithms` writes them. Of one type, the best is first.
pub type Transforms = ByteVec;

/// Ours, then the peer's.
pub type Path = (Endpoint, Endpoint);

#[derive(Encode, Decode, CborLen)]
#[cbor(map)]
pub struct Selectors {
    #[n(0)]
    pub local: Few<Prefix>,
    #[n(1)]
    pub remote: Few<Prefix>,
    #[n(2)]
    pub interface: Option<NonZeroU32>,
    /// The protocol, our port and the peer's.
    #[n(3)]
    pub ports: Option<(u8, u16, u16)>,
}

/// What a child covers, or is asked to.
#[derive(Encode, Decode, CborLen)]
#[cbor(map)]
pub struct Scope {
    #[n(0)]
    pub tunnel: u32,
    #[n(1)]
    pub selectors: Selectors,
    /// The tunnel's subnets or a bundle's first pair, unless the selectors are just those.
    #[n(2)]
    pub narrowed_from: Option<Selectors>,
}

#[derive(Encode, Decode, CborLen)]
#[cbor(map)]
pub struct Name<'a> {
    #[b(0)]
    pub text: &'a str,
    #[n(1)]
    pub origin: Origin,
    #[n(2)]
    pub digest: u64,
}

#[derive(Encode, Decode, CborLen)]
#[cbor(index_only)]
pub enum Origin {
    #[n(0)]
    Whack,
    #[n(1)]
    Config,
    #[n(2)]
    Section,
    #[n(3)]
    RoutedSection,
}

#[derive(Encode, Decode, CborLen)]
#[cbor(flat)]
pub enum Standing {
    #[n(0)]
    Named,
    #[n(1)]
    Replaced,
    #[n(2)]
    Deleted {
        #[n(0)]
        until: u64,
    },
}

#[derive(Default, PartialEq, Encode, Decode, CborLen)]
#[cbor(map)]
pub struct Outdated {
    #[cbor(n(0), skip_if = "is_blank")]
    pub psk: bool,
    #[cbor(n(1), skip_if = "is_blank")]
    pub settings: bool,
    #[cbor(n(2), skip_if = "is_blank")]
    pub failing: bool,
    #[n(3)]
    pub since: Option<u64>,
}

#[derive(Encode, Decode, CborLen)]
#[cbor(map)]
pub struct IkeSa<'a> {
    #[n(0)]
    pub initiator_spi: u64,
    #[n(1)]
    pub responder_spi: u64,
    #[cbor(n(2), skip_if = "is_blank")]
    pub initiator: bool,
    #[n(3)]
    pub suite: Transforms,
    #[b(4)]
    pub sk_d: Bytes<'a>,
    #[b(5)]
    pub our_keys: Keys<'a>,
    #[b(6)]
    pub their_keys: Keys<'a>,
    #[cbor(n(7), skip_if = "is_blank")]
    pub fragmentation: bool,
    #[n(8)]
    pub created: u64,
    #[n(9)]
    pub phase: Phase,
    #[n(10)]
    pub next_id: u32,
    #[b(11)]
    pub request: Option<Request<'a>>,
    #[n(12)]
    pub expected_id: u32,
    #[b(13)]
    pub response: Few<Bytes<'a>>,
    #[b(14)]
    pub promise: Option<Box<Promise<'a>>>,
}

/// The type of the first payload, and the chain of them as it is on the wire.
pub type Payloads = (u8, ByteVec);

#[derive(Encode, Decode, CborLen)]
#[cbor(map)]
pub struct Promise<'a> {
    #[n(0)]
    pub request: Payloads,
    #[n(1)]
    pub answer: Payloads,
    #[n(2)]
    pub kem: u16,
    #[b(3)]
    pub shared: Bytes<'a>,
    #[n(4)]
    pub since: u64,
}

/// The response to CREATE_CHILD_SA, and our key for ML-KEM.
pub type FollowUp<'a> = (Payloads, PrivateKey<'a>);

#[derive(Encode, Decode, CborLen)]
#[cbor(map)]
pub struct Keys<'a> {
    #[b(0)]
    pub cipher: Bytes<'a>,
    #[b(1)]
    pub integrity: Bytes<'a>,
}

#[derive(Encode, Decode, CborLen)]
#[cbor(flat)]
pub enum Phase {
    #[n(0)]
    Authenticating,
    #[n(1)]
    Current,
    #[n(2)]
    Rival,
    #[n(3)]
    Retiring {
        #[n(0)]
        ours: bool,
        #[n(1)]
        until: u64,
    },
    #[n(4)]
    Closed {
        #[n(0)]
        until: u64,
    },
}

#[derive(Encode, Decode, CborLen)]
#[cbor(map)]
pub struct Request<'a> {
    #[n(0)]
    pub id: u32,
    #[b(1)]
    pub messages: Few<Bytes<'a>>,
    #[b(2)]
    pub purpose: Purpose<'a>,
}

#[derive(Encode, Decode, CborLen)]
#[cbor(flat)]
pub enum Purpose<'a> {
    #[n(0)]
    Auth(#[b(0)] AuthRequest<'a>, #[b(1)] ChildRequest<'a>),
    #[n(1)]
    Child(#[b(0)] ChildRequest<'a>),
    #[n(2)]
    RekeyIke(#[b(0)] IkeRekeyRequest<'a>),
    #[n(3)]
    Probe,
    #[n(4)]
    DeleteChildren(#[n(0)] Vec<u32>),
    #[n(5)]
    DeleteIke,
    #[n(6)]
    CrossCheck(#[n(0)] u32),
}

#[derive(Encode, Decode, CborLen)]
#[cbor(map)]
pub struct AuthRequest<'a> {
    #[b(0)]
    pub peer_init: Bytes<'a>,
    #[b(1)]
    pub peer_sk_p: Bytes<'a>,
    #[b(2)]
    pub initiator_nonce: Bytes<'a>,
    #[b(3)]
    pub responder_nonce: Bytes<'a>,
    #[b(4)]
    pub intermediate: Option<Bytes<'a>>,
}

#[derive(Encode, Decode, CborLen)]
#[cbor(map)]
pub struct ChildRequest<'a> {
    #[n(0)]
    pub scope: Scope,
    #[n(1)]
    pub inbound_spi: u32,
    #[b(2)]
    pub nonce: Bytes<'a>,
    #[b(3)]
    pub key: Option<PrivateKey<'a>>,
    #[n(4)]
    pub replaces: Option<u32>,
    /// The inbound SPI of the child that the peer's crossing rekey made, and its lowest nonce.
    #[b(5)]
    pub rival: Option<(u32, Bytes<'a>)>,
    #[b(6)]
    pub follow_up: Option<Box<FollowUp<'a>>>,
}

#[derive(Encode, Decode, CborLen)]
#[cbor(map)]
pub struct IkeRekeyRequest<'a> {
    #[n(0)]
    pub spi: u64,
    #[b(1)]
    pub nonce: Bytes<'a>,
    #[b(2)]
    pub key: PrivateKey<'a>,
    /// Our SPI of the IKE SA that the peer's crossing rekey made, and its lowest nonce.
    #[b(3)]
    pub rival: Option<(u64, Bytes<'a>)>,
    #[b(4)]
    pub follow_up: Option<Box<FollowUp<'a>>>,
}

/// IANA's number of the key exchange method, and the key.
pub type PrivateKey<'a> = (u16, Bytes<'a>);

#[derive(Encode, Decode, CborLen)]
#[cbor(flat)]
pub enum EspSa<'a> {
    #[n(0)]
    Held(#[b(0)] Keys<'a>),
    #[n(1)]
    Installing(#[b(0)] Keys<'a>),
    #[n(2)]
    Installed,
    #[n(3)]
    Gone,
}

#[derive(Encode, Decode, CborLen)]
#[cbor(flat)]
pub enum ChildState {
    #[n(0)]
    Active,
    #[n(1)]
    Superseded {
        #[n(0)]
        until: u64,
    },
    #[n(2)]
    Closing,
    #[n(3)]
    Closed {
        #[n(0)]
        until: u64,
    },
}
