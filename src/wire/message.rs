//! A whole message: the header and the chain of payloads (RFC 7296 section 3.2).

use super::reader::{Reader, write_frame};
use super::{HEADER_LEN, Header, ParseError, Payload};

pub const MAX_PAYLOADS: usize = 64;
const CRITICAL: u8 = 0x80;

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Message {
    pub header: Header,
    pub payloads: Vec<Payload>,
}

impl Message {
    pub fn parse(bytes: &[u8]) -> Result<Self, ParseError> {
        let (header, first, body) = Header::split(bytes)?;
        Ok(Self {
            header,
            payloads: parse_payloads(first, body)?,
        })
    }

    pub fn encode(&self) -> Vec<u8> {
        let mut out = Vec::with_capacity(512);
        out.resize(HEADER_LEN, 0);
        let first = encode_payloads(&self.payloads, &mut out);
        let header = self.header.encode(first, out.len());
        out.iter_mut()
            .zip(header)
            .for_each(|(slot, byte)| *slot = byte);
        out
    }
}

/// Parses a chain of payloads, of which the first has the type `first`.
pub fn parse_payloads(first: u8, bytes: &[u8]) -> Result<Vec<Payload>, ParseError> {
    let mut reader = Reader::new(bytes);
    let mut payloads = Vec::new();
    let mut kind = first;
    while kind != 0 {
        if payloads.len() == MAX_PAYLOADS {
            return Err(ParseError::TooMany("payloads"));
        }
        let ([next, flags], body) = reader.frame()?;
        let payload = Payload::parse(kind, next, flags & CRITICAL != 0, body)?;
        // An encrypted payload ends the chain: its "next" field names what is inside.
        kind = if matches!(payload, Payload::Encrypted(_)) {
            0
        } else {
            next
        };
        payloads.push(payload);
    }
    reader.finish("chain of payloads")?;
    Ok(payloads)
}

/// Appends a chain of payloads, and returns the type of the first.
pub fn encode_payloads(payloads: &[Payload], out: &mut Vec<u8>) -> u8 {
    let kind_at = |index| payloads.get(index).map_or(0, Payload::kind);
    for (index, payload) in payloads.iter().enumerate() {
        let lead = match payload {
            Payload::Encrypted(encrypted) => [encrypted.first, 0],
            Payload::Other { critical: true, .. } => [kind_at(index + 1), CRITICAL],
            _ => [kind_at(index + 1), 0],
        };
        write_frame(out, lead, |out| payload.encode(out));
    }
    kind_at(0)
}
