//! Who an end says it is (RFC 7296 section 3.5).

use std::fmt;
use std::net::IpAddr;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::pki::{self, AltName, Certificate};
use crate::wire::{self, Id};

const MAX_LEN: usize = 255;
const DESCRIBED_BYTES: usize = 64;
const ANYONE: &str = "*";
const IPV4: u8 = 1;
const FQDN: u8 = 2;
const EMAIL: u8 = 3;
const IPV6: u8 = 5;
const DN: u8 = 9;
const KEY_ID: u8 = 11;

/// Names are printable ASCII, in lower case. With certificates, one that has a `*` is a pattern.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum Identity {
    Address(IpAddr),
    Name(Box<str>),
    Email(Box<str>),
    /// Opaque bytes, which are written as `@#` and their hex digits.
    KeyId(Box<[u8]>),
    /// A distinguished name, in the spelling of [`pki::name`].
    Dn(Box<str>),
}

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error(
    "an ID is an IP address, @name or user@name in at most 255 printable ASCII characters, @# and \
     the hex digits of at most 255 bytes, or a distinguished name such as O=Example, CN=gateway"
)]
pub struct BadIdentity;

fn name(bytes: &[u8]) -> Option<Box<str>> {
    let valid = (1..=MAX_LEN).contains(&bytes.len()) && bytes.iter().all(u8::is_ascii_graphic);
    valid.then(|| String::from_utf8_lossy(bytes).to_ascii_lowercase().into())
}

fn key_id(bytes: &[u8]) -> Option<Identity> {
    ((1..=MAX_LEN).contains(&bytes.len())).then(|| Identity::KeyId(bytes.into()))
}

fn parts_fit(text: &str, pattern: &str, separators: &[char]) -> bool {
    let fits = |(part, pattern): (&str, &str)| match pattern.split_once('*') {
        Some((start, end)) => part
            .strip_prefix(start)
            .is_some_and(|rest| rest.ends_with(end)),
        None => part == pattern,
    };
    let (parts, patterns) = (text.split(separators), pattern.split(separators));
    parts.clone().count() == patterns.clone().count() && parts.zip(patterns).all(fits)
}

impl Identity {
    /// The pattern that every name fits, for a peer that may have any certificate under its CAs.
    pub fn anyone() -> Self {
        Self::Dn(ANYONE.into())
    }

    pub fn from_wire(id: &Id) -> Option<Self> {
        let data = id.data.as_slice();
        match id.kind {
            IPV4 | IPV6 => wire::from_octets(data)
                .filter(|ip| ip.is_ipv4() == (id.kind == IPV4))
                .map(Self::Address),
            DN => pki::name::from_der(data).map(Self::Dn),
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

    /// The names that a certificate proves. A wildcard in it proves none.
    pub fn all_in(certificate: &Certificate) -> impl Iterator<Item = Self> {
        let subject = Some(&certificate.subject).filter(|it| !it.is_empty());
        let others = certificate.alt_names.iter().filter_map(|it| match it {
            AltName::Dns(text) => name(text.as_bytes()).map(Self::Name),
            AltName::Email(text) => name(text.as_bytes()).map(Self::Email),
            AltName::Address(ip) => Some(Self::Address(*ip)),
        });
        (subject.cloned().map(Self::Dn).into_iter().chain(others)).filter(|it| !it.is_pattern())
    }

    pub fn is_pattern(&self) -> bool {
        matches!(self, Self::Name(text) | Self::Email(text) | Self::Dn(text) if text.contains('*'))
    }

    /// A `*` stands for any text within one label of a name, or within one attribute's value.
    pub fn fits(&self, pattern: &Self) -> bool {
        let (text, pattern, separators) = match (self, pattern) {
            (_, Self::Dn(pattern)) if **pattern == *ANYONE => return true,
            (Self::Name(text), Self::Name(pattern)) => (text, pattern, &['.'][..]),
            (Self::Dn(text), Self::Dn(pattern)) => (text, pattern, &[','][..]),
            (Self::Email(text), Self::Email(pattern)) if text != pattern => {
                return (text.rsplit_once('@').zip(pattern.rsplit_once('@'))).is_some_and(
                    |(text, pattern)| {
                        parts_fit(text.0, pattern.0, &[]) && parts_fit(text.1, pattern.1, &['.'])
                    },
                );
            }
            _ => return self == pattern,
        };
        parts_fit(text, pattern, separators)
    }

    /// The error says which names the certificate has instead.
    pub fn check_in(&self, certificate: &Certificate) -> Result<(), pki::Flaw> {
        const LISTED: usize = 4;
        let names = || Self::all_in(certificate);
        (names().any(|it| it.fits(self)).then_some(())).ok_or_else(|| pki::Flaw::WrongName {
            wanted: self.to_string(),
            has: Vec::from_iter(names().take(LISTED).map(|it| it.to_string())).join(" and "),
        })
    }

    /// Our ID with this certificate. A distinguished name goes out just as that encodes it.
    pub fn to_wire_with(&self, certificate: &Certificate) -> Id {
        match self {
            Self::Dn(_) => Id {
                data: certificate.subject_der.clone(),
                ..self.to_wire()
            },
            _ => self.to_wire(),
        }
    }

    /// A distinguished name needs [`Self::to_wire_with`].
    pub fn to_wire(&self) -> Id {
        let (kind, data) = match self {
            Self::Address(ip) => (if ip.is_ipv4() { IPV4 } else { IPV6 }, wire::octets(*ip)),
            Self::Name(name) => (FQDN, name.as_bytes().to_vec()),
            Self::Email(name) => (EMAIL, name.as_bytes().to_vec()),
            Self::KeyId(bytes) => (KEY_ID, bytes.to_vec()),
            Self::Dn(_) => (DN, Vec::new()),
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
            None if let Some(name) = pki::name::parse(text) => Some(Self::Dn(name)),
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
            Self::Email(name) | Self::Dn(name) => f.write_str(name),
            Self::KeyId(bytes) => write!(f, "@#{}", hex::encode(bytes)),
        }
    }
}
