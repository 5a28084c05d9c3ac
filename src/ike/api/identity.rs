//! Who an end says it is (RFC 7296 section 3.5).

use std::fmt;
use std::net::IpAddr;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::wire::{self, Id};

const MAX_LEN: usize = 255;
const DESCRIBED_BYTES: usize = 64;
const IPV4: u8 = 1;
const FQDN: u8 = 2;
const EMAIL: u8 = 3;
const IPV6: u8 = 5;
const KEY_ID: u8 = 11;

/// Names are printable ASCII, in lower case.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum Identity {
    Address(IpAddr),
    Name(Box<str>),
    Email(Box<str>),
    /// Opaque bytes, which are written as `@#` and their hex digits.
    KeyId(Box<[u8]>),
}

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error(
    "an ID is an IP address, @name or user@name in at most 255 printable ASCII characters, or @# and \
     the hex digits of at most 255 bytes"
)]
pub struct BadIdentity;

fn name(bytes: &[u8]) -> Option<Box<str>> {
    let valid = (1..=MAX_LEN).contains(&bytes.len()) && bytes.iter().all(u8::is_ascii_graphic);
    valid.then(|| String::from_utf8_lossy(bytes).to_ascii_lowercase().into())
}

fn key_id(bytes: &[u8]) -> Option<Identity> {
    ((1..=MAX_LEN).contains(&bytes.len())).then(|| Identity::KeyId(bytes.into()))
}

impl Identity {
    pub fn from_wire(id: &Id) -> Option<Self> {
        let data = id.data.as_slice();
        match id.kind {
            IPV4 => <[u8; 4]>::try_from(data)
                .ok()
                .map(|bytes| Self::Address(bytes.into())),
            IPV6 => <[u8; 16]>::try_from(data)
                .ok()
                .map(|bytes| Self::Address(bytes.into())),
            FQDN => name(data).map(Self::Name),
            EMAIL => name(data).map(Self::Email),
            KEY_ID => key_id(data),
            _ => None,
        }
    }

    /// Any ID that a peer may send, as text that is safe to log.
    pub fn describe(id: &Id) -> String {
        match Self::from_wire(id) {
            Some(known) => known.to_string(),
            None => {
                let start = id.data.get(..DESCRIBED_BYTES).unwrap_or(&id.data);
                format!("of type {}, 0x{}", id.kind, hex::encode(start))
            }
        }
    }

    pub fn to_wire(&self) -> Id {
        let (kind, data) = match self {
            Self::Address(ip) => (if ip.is_ipv4() { IPV4 } else { IPV6 }, wire::octets(*ip)),
            Self::Name(name) => (FQDN, name.as_bytes().to_vec()),
            Self::Email(name) => (EMAIL, name.as_bytes().to_vec()),
            Self::KeyId(bytes) => (KEY_ID, bytes.to_vec()),
        };
        Id {
            kind,
            reserved: [0; 3],
            data,
        }
    }
}

impl FromStr for Identity {
    type Err = BadIdentity;

    fn from_str(text: &str) -> Result<Self, BadIdentity> {
        if let Some(digits) = text.strip_prefix("@#") {
            let bytes = hex::decode(digits.trim_start_matches("0x")).or(Err(BadIdentity))?;
            return key_id(&bytes).ok_or(BadIdentity);
        }
        match text.strip_prefix('@') {
            Some(rest) => name(rest.as_bytes()).map(Self::Name),
            None if text.contains('@') => name(text.as_bytes()).map(Self::Email),
            None => text.parse().ok().map(Self::Address),
        }
        .ok_or(BadIdentity)
    }
}

impl fmt::Display for Identity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Address(ip) => ip.fmt(f),
            Self::Name(name) => write!(f, "@{name}"),
            Self::Email(name) => f.write_str(name),
            Self::KeyId(bytes) => write!(f, "@#{}", hex::encode(bytes)),
        }
    }
}
