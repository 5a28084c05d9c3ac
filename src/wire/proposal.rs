//! The Security Association payload (RFC 7296 section 3.3).

use super::ParseError;
use super::reader::{Reader, write_frame};

pub const MAX_PROPOSALS: usize = 64;
const MORE_PROPOSALS: u8 = 2;
const MORE_TRANSFORMS: u8 = 3;
const KEY_LENGTH: [u8; 2] = [0x80, 14];

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Protocol(pub u8);

impl Protocol {
    pub const NONE: Self = Self(0);
    pub const IKE: Self = Self(1);
    pub const ESP: Self = Self(3);
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct TransformKind(pub u8);

impl TransformKind {
    pub const CIPHER: Self = Self(1);
    pub const PRF: Self = Self(2);
    pub const INTEGRITY: Self = Self(3);
    pub const GROUP: Self = Self(4);
    pub const ESN: Self = Self(5);
    /// The first of the seven additional key exchanges of RFC 9370.
    pub const KEM: Self = Self(6);

    pub fn is_additional_exchange(self) -> bool {
        (Self::KEM.0..Self::KEM.0 + 7).contains(&self.0)
    }
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Attributes {
    None,
    KeyBits(u16),
    /// Anything else makes the transform one that ikeep does not know (section 3.3.6).
    Other(Vec<u8>),
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Transform {
    pub kind: TransformKind,
    pub id: u16,
    pub attributes: Attributes,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Proposal {
    pub number: u8,
    pub protocol: Protocol,
    pub spi: Vec<u8>,
    pub transforms: Vec<Transform>,
}

impl Transform {
    pub const fn new(kind: TransformKind, id: u16) -> Self {
        Self {
            kind,
            id,
            attributes: Attributes::None,
        }
    }

    fn parse(mut body: Reader<'_>) -> Result<Self, ParseError> {
        let [kind, _] = body.array()?;
        let id = body.u16()?;
        let attributes = match *body.rest() {
            [] => Attributes::None,
            [a, b, high, low] if [a, b] == KEY_LENGTH => {
                Attributes::KeyBits(u16::from_be_bytes([high, low]))
            }
            ref other => Attributes::Other(other.to_vec()),
        };
        Ok(Self {
            kind: TransformKind(kind),
            id,
            attributes,
        })
    }

    fn encode(&self, out: &mut Vec<u8>) {
        out.extend([self.kind.0, 0]);
        out.extend(self.id.to_be_bytes());
        match &self.attributes {
            Attributes::None => {}
            Attributes::KeyBits(bits) => {
                out.extend(KEY_LENGTH.into_iter().chain(bits.to_be_bytes()))
            }
            Attributes::Other(bytes) => out.extend(bytes),
        }
    }
}

impl Proposal {
    pub(super) fn parse_all(mut payload: Reader<'_>) -> Result<Vec<Self>, ParseError> {
        let mut proposals = Vec::new();
        while !payload.is_empty() {
            if proposals.len() == MAX_PROPOSALS {
                return Err(ParseError::TooMany("proposals"));
            }
            let (_, mut body) = payload.frame()?;
            let [number, protocol, spi_len, count] = body.array()?;
            let spi = body.take(spi_len.into())?.to_vec();
            let mut transforms = Vec::with_capacity(count.into());
            for _ in 0..count {
                transforms.push(Transform::parse(body.frame()?.1)?);
            }
            body.finish("proposal")?;
            proposals.push(Self {
                number,
                protocol: Protocol(protocol),
                spi,
                transforms,
            });
        }
        Ok(proposals)
    }

    pub(super) fn encode_all(proposals: &[Self], out: &mut Vec<u8>) {
        write_list(out, proposals, MORE_PROPOSALS, |proposal, out| {
            let (spi_len, count) = (proposal.spi.len() as u8, proposal.transforms.len() as u8);
            out.extend([proposal.number, proposal.protocol.0, spi_len, count]);
            out.extend(&proposal.spi);
            write_list(
                out,
                &proposal.transforms,
                MORE_TRANSFORMS,
                Transform::encode,
            );
        });
    }
}

/// Writes substructures, each marked `more` but the last.
fn write_list<T>(out: &mut Vec<u8>, items: &[T], more: u8, body: impl Fn(&T, &mut Vec<u8>)) {
    for (index, item) in items.iter().enumerate() {
        let lead = if index + 1 < items.len() { more } else { 0 };
        write_frame(out, [lead, 0], |out| body(item, out));
    }
}
