//! The IKE header (RFC 7296 section 3.1) and the numbers that name SAs and messages.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::ParseError;
use super::reader::Reader;

pub const HEADER_LEN: usize = 28;
const VERSION: u8 = 0x20;
const FLAG_INITIATOR: u8 = 0x08;
const FLAG_RESPONSE: u8 = 0x20;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct IkeSpi(pub u64);

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct EspSpi(pub u32);

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct MessageId(pub u32);

impl IkeSpi {
    /// The responder's SPI before it has chosen one.
    pub const UNSET: Self = Self(0);
}

impl fmt::Display for IkeSpi {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:016x}", self.0)
    }
}

impl fmt::Display for EspSpi {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:#010x}", self.0)
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Exchange(pub u8);

impl Exchange {
    pub const IKE_SA_INIT: Self = Self(34);
    pub const IKE_AUTH: Self = Self(35);
    pub const CREATE_CHILD_SA: Self = Self(36);
    pub const INFORMATIONAL: Self = Self(37);
    pub const IKE_INTERMEDIATE: Self = Self(43);
    pub const IKE_FOLLOWUP_KE: Self = Self(44);
}

impl fmt::Display for Exchange {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::IKE_SA_INIT => f.write_str("IKE_SA_INIT"),
            Self::IKE_AUTH => f.write_str("IKE_AUTH"),
            Self::CREATE_CHILD_SA => f.write_str("CREATE_CHILD_SA"),
            Self::INFORMATIONAL => f.write_str("INFORMATIONAL"),
            Self::IKE_INTERMEDIATE => f.write_str("IKE_INTERMEDIATE"),
            Self::IKE_FOLLOWUP_KE => f.write_str("IKE_FOLLOWUP_KE"),
            Self(other) => write!(f, "exchange {other}"),
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Header {
    pub initiator_spi: IkeSpi,
    pub responder_spi: IkeSpi,
    pub exchange: Exchange,
    /// The sender is the original initiator of the IKE SA.
    pub from_initiator: bool,
    pub response: bool,
    pub id: MessageId,
}

impl Header {
    /// Reads the header alone, which is enough to find the SA or to drop the message.
    pub fn parse(message: &[u8]) -> Result<Self, ParseError> {
        Self::split(message).map(|(header, ..)| header)
    }

    /// The header, the type of the first payload, and the payloads' bytes.
    pub(super) fn split(message: &[u8]) -> Result<(Self, u8, &[u8]), ParseError> {
        let mut reader = Reader::new(message);
        let initiator_spi = IkeSpi(u64::from_be_bytes(reader.array()?));
        let responder_spi = IkeSpi(u64::from_be_bytes(reader.array()?));
        let [first, version, exchange, flags] = reader.array()?;
        let id = MessageId(reader.u32()?);
        if reader.u32()? as usize != message.len() {
            return Err(ParseError::Malformed("message length"));
        }
        let header = Self {
            initiator_spi,
            responder_spi,
            exchange: Exchange(exchange),
            from_initiator: flags & FLAG_INITIATOR != 0,
            response: flags & FLAG_RESPONSE != 0,
            id,
        };
        if version >> 4 != VERSION >> 4 {
            return Err(ParseError::Version(version >> 4, header));
        }
        Ok((header, first, reader.rest()))
    }

    pub(super) fn encode(&self, first: u8, message_len: usize) -> impl Iterator<Item = u8> {
        let flags = (u8::from(self.from_initiator) * FLAG_INITIATOR)
            | (u8::from(self.response) * FLAG_RESPONSE);
        (self.initiator_spi.0.to_be_bytes().into_iter())
            .chain(self.responder_spi.0.to_be_bytes())
            .chain([first, VERSION, self.exchange.0, flags])
            .chain(self.id.0.to_be_bytes())
            .chain((message_len as u32).to_be_bytes())
    }

    /// Whether this is the first message of a new IKE SA.
    pub fn opens(&self) -> bool {
        self.exchange == Exchange::IKE_SA_INIT
            && (self.from_initiator, self.response, self.id) == (true, false, MessageId(0))
            && self.initiator_spi != IkeSpi::UNSET
            && self.responder_spi == IkeSpi::UNSET
    }

    /// The SPI that the receiver of this message chose.
    pub fn receiver_spi(&self) -> IkeSpi {
        if self.from_initiator {
            self.responder_spi
        } else {
            self.initiator_spi
        }
    }

    /// The header of the response to this request.
    pub fn reply(&self) -> Self {
        Self {
            from_initiator: !self.from_initiator,
            response: true,
            ..*self
        }
    }
}
