//! The payloads that ikeep reads or writes (RFC 7296 sections 3.3 to 3.14, RFC 7383).

use super::reader::Reader;
use super::{EspSpi, Notify, NotifyKind, ParseError, Proposal, Protocol, TrafficSelector};

const SA: u8 = 33;
const KE: u8 = 34;
const ID_I: u8 = 35;
const ID_R: u8 = 36;
const CERT: u8 = 37;
const CERT_REQ: u8 = 38;
const AUTH: u8 = 39;
const NONCE: u8 = 40;
const NOTIFY: u8 = 41;
const DELETE: u8 = 42;
const VENDOR: u8 = 43;
const TS_I: u8 = 44;
const TS_R: u8 = 45;
const SK: u8 = 46;
const EAP: u8 = 48;
const SKF: u8 = 53;

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Payload {
    Sa(Vec<Proposal>),
    Ke(KeyShare),
    IdI(Id),
    IdR(Id),
    Cert(Cert),
    CertReq(Cert),
    Auth(Auth),
    Nonce(Vec<u8>),
    Notify(Notify),
    Delete(Delete),
    Vendor(Vec<u8>),
    TsI(Vec<TrafficSelector>),
    TsR(Vec<TrafficSelector>),
    Encrypted(Encrypted),
    Other {
        kind: u8,
        critical: bool,
        body: Vec<u8>,
    },
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct KeyShare {
    pub group: u16,
    pub public: Vec<u8>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Id {
    pub kind: u8,
    /// Kept as received, because AUTH covers it (section 2.15).
    pub reserved: [u8; 3],
    pub data: Vec<u8>,
}

/// A certificate, or in a request the hashes of the CAs that are trusted.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Cert {
    pub encoding: u8,
    pub data: Vec<u8>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Auth {
    pub method: u8,
    pub data: Vec<u8>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Delete {
    pub protocol: Protocol,
    pub spis: Vec<EspSpi>,
}

/// An SK payload or, with `fragment`, an SKF payload.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Encrypted {
    /// The type of the first payload inside.
    pub first: u8,
    pub fragment: Option<Fragment>,
    /// IV, ciphertext and checksum.
    pub body: Vec<u8>,
}

/// Counted from 1, and `number` is at most `total`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Fragment {
    pub number: u16,
    pub total: u16,
}

impl Id {
    /// The payload without its generic header.
    pub fn body(&self) -> Vec<u8> {
        [&[self.kind][..], &self.reserved, &self.data].concat()
    }

    fn parse(mut body: Reader<'_>) -> Result<Self, ParseError> {
        Ok(Self {
            kind: body.u8()?,
            reserved: body.array()?,
            data: body.rest().to_vec(),
        })
    }
}

impl Cert {
    pub const X509: u8 = 4;

    pub fn x509(data: &[u8]) -> Self {
        Self {
            encoding: Self::X509,
            data: data.to_vec(),
        }
    }

    fn parse(mut body: Reader<'_>) -> Result<Self, ParseError> {
        Ok(Self {
            encoding: body.u8()?,
            data: body.rest().to_vec(),
        })
    }
}

impl Auth {
    pub const SHARED_KEY: u8 = 2;
    pub const SIGNATURE: u8 = 14;
}

impl Delete {
    fn spi_len(protocol: Protocol) -> u8 {
        if protocol == Protocol::IKE { 0 } else { 4 }
    }

    fn parse(mut body: Reader<'_>) -> Result<Self, ParseError> {
        let (protocol, spi_len, count) = (Protocol(body.u8()?), body.u8()?, body.u16()?);
        let count = if protocol == Protocol::IKE { 0 } else { count };
        if count > 0 && spi_len != Self::spi_len(protocol) {
            return Err(ParseError::Malformed("Delete payload"));
        }
        let spis = (0..count)
            .map(|_| body.u32().map(EspSpi))
            .collect::<Result<_, _>>()?;
        body.finish("Delete payload")?;
        Ok(Self { protocol, spis })
    }
}

impl Payload {
    /// A notification about the message as a whole.
    pub fn notify(kind: NotifyKind, data: &[u8]) -> Self {
        Self::Notify(Notify {
            kind,
            protocol: Protocol::NONE,
            spi: Vec::new(),
            data: data.to_vec(),
        })
    }

    pub fn key_share(group: u16, public: Vec<u8>) -> Self {
        Self::Ke(KeyShare { group, public })
    }

    pub fn kind(&self) -> u8 {
        match self {
            Self::Sa(_) => SA,
            Self::Ke(_) => KE,
            Self::IdI(_) => ID_I,
            Self::IdR(_) => ID_R,
            Self::Cert(_) => CERT,
            Self::CertReq(_) => CERT_REQ,
            Self::Auth(_) => AUTH,
            Self::Nonce(_) => NONCE,
            Self::Notify(_) => NOTIFY,
            Self::Delete(_) => DELETE,
            Self::Vendor(_) => VENDOR,
            Self::TsI(_) => TS_I,
            Self::TsR(_) => TS_R,
            Self::Encrypted(Encrypted { fragment: None, .. }) => SK,
            Self::Encrypted(_) => SKF,
            Self::Other { kind, .. } => *kind,
        }
    }

    /// Whether the message must be refused for this payload. The critical bit means nothing on
    /// the types that RFC 7296 itself defines (section 3.2).
    pub fn is_unsupported_critical(&self) -> bool {
        matches!(self, Self::Other { kind, critical: true, .. } if !(SA..=EAP).contains(kind))
    }

    pub(super) fn parse(
        kind: u8,
        next: u8,
        critical: bool,
        mut body: Reader<'_>,
    ) -> Result<Self, ParseError> {
        Ok(match kind {
            SA => Self::Sa(Proposal::parse_all(body)?),
            KE => {
                let (group, _reserved) = (body.u16()?, body.u16()?);
                Self::Ke(KeyShare {
                    group,
                    public: body.rest().to_vec(),
                })
            }
            ID_I => Self::IdI(Id::parse(body)?),
            ID_R => Self::IdR(Id::parse(body)?),
            CERT => Self::Cert(Cert::parse(body)?),
            CERT_REQ => Self::CertReq(Cert::parse(body)?),
            AUTH => {
                let [method, ..] = body.array::<4>()?;
                Self::Auth(Auth {
                    method,
                    data: body.rest().to_vec(),
                })
            }
            NONCE => Self::Nonce(body.rest().to_vec()),
            NOTIFY => Self::Notify(Notify::parse(body)?),
            DELETE => Self::Delete(Delete::parse(body)?),
            VENDOR => Self::Vendor(body.rest().to_vec()),
            TS_I => Self::TsI(TrafficSelector::parse_all(body)?),
            TS_R => Self::TsR(TrafficSelector::parse_all(body)?),
            SK | SKF => {
                let fragment = match kind {
                    SK => None,
                    _ => Some(Fragment {
                        number: body.u16()?,
                        total: body.u16()?,
                    }),
                };
                if fragment.is_some_and(|f| !(1..=f.total).contains(&f.number)) {
                    return Err(ParseError::Malformed("fragment number"));
                }
                Self::Encrypted(Encrypted {
                    first: next,
                    fragment,
                    body: body.rest().to_vec(),
                })
            }
            _ => Self::Other {
                kind,
                critical,
                body: body.rest().to_vec(),
            },
        })
    }

    pub(super) fn encode(&self, out: &mut Vec<u8>) {
        match self {
            Self::Sa(proposals) => Proposal::encode_all(proposals, out),
            Self::Ke(share) => {
                out.extend(share.group.to_be_bytes().into_iter().chain([0, 0]));
                out.extend(&share.public);
            }
            Self::IdI(id) | Self::IdR(id) => out.extend(id.body()),
            Self::Cert(cert) | Self::CertReq(cert) => {
                out.push(cert.encoding);
                out.extend(&cert.data);
            }
            Self::Auth(auth) => {
                out.extend([auth.method, 0, 0, 0]);
                out.extend(&auth.data);
            }
            Self::Notify(notify) => notify.encode(out),
            Self::Delete(delete) => {
                out.extend([delete.protocol.0, Delete::spi_len(delete.protocol)]);
                out.extend((delete.spis.len() as u16).to_be_bytes());
                out.extend(delete.spis.iter().flat_map(|spi| spi.0.to_be_bytes()));
            }
            Self::TsI(selectors) | Self::TsR(selectors) => {
                TrafficSelector::encode_all(selectors, out)
            }
            Self::Encrypted(encrypted) => {
                if let Some(Fragment { number, total }) = encrypted.fragment {
                    out.extend(number.to_be_bytes().into_iter().chain(total.to_be_bytes()));
                }
                out.extend(&encrypted.body);
            }
            Self::Nonce(body) | Self::Vendor(body) | Self::Other { body, .. } => out.extend(body),
        }
    }
}
