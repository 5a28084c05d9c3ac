//! Bytes to typed IKEv2 messages and back (RFC 7296 section 3). No state and no keys.

#![deny(clippy::indexing_slicing, clippy::unwrap_used, clippy::expect_used)]

mod datagram;
mod header;
mod message;
mod notify;
mod payload;
mod proposal;
mod reader;
mod selector;

pub use datagram::{Datagram, IKE_PORT, KEEPALIVE, NAT_T_PORT, NON_ESP_MARKER};
pub use header::{EspSpi, Exchange, HEADER_LEN, Header, IkeSpi, MessageId};
pub use message::{MAX_PAYLOADS, Message, encode_payloads, parse_payloads};
pub use notify::{Notify, NotifyKind};
pub use payload::{Auth, Cert, Delete, Encrypted, Fragment, Id, KeyShare, Payload};
pub use proposal::{Attributes, MAX_PROPOSALS, Proposal, Protocol, Transform, TransformKind};
pub use selector::TrafficSelector;

/// Why bytes are not an IKEv2 message.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
pub enum ParseError {
    #[error("it is cut short")]
    Truncated,
    #[error("it is IKE version {0}, not 2")]
    Version(u8, Header),
    #[error("its {0} is malformed")]
    Malformed(&'static str),
    #[error("it has too many {0}")]
    TooMany(&'static str),
}

/// An address as the protocol writes it: four or sixteen bytes.
pub fn octets(address: std::net::IpAddr) -> Vec<u8> {
    match address {
        std::net::IpAddr::V4(v4) => v4.octets().to_vec(),
        std::net::IpAddr::V6(v6) => v6.octets().to_vec(),
    }
}

/// The reverse of [`octets`].
pub fn from_octets(octets: &[u8]) -> Option<std::net::IpAddr> {
    let v4 = <[u8; 4]>::try_from(octets).map(Into::into);
    v4.or(<[u8; 16]>::try_from(octets).map(Into::into)).ok()
}
