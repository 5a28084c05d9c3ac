//! The Notify payload (RFC 7296 section 3.10).

use std::fmt;

use super::reader::Reader;
use super::{ParseError, Protocol};

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct NotifyKind(pub u16);

macro_rules! notify_kinds {
    ($($name:ident = $value:literal,)*) => {
        impl NotifyKind {
            $(pub const $name: Self = Self($value);)*
        }

        impl fmt::Display for NotifyKind {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                match self.0 {
                    $($value => f.write_str(stringify!($name)),)*
                    other => write!(f, "notification {other}"),
                }
            }
        }
    };
}

notify_kinds! {
    UNSUPPORTED_CRITICAL_PAYLOAD = 1,
    INVALID_MAJOR_VERSION = 5,
    INVALID_SYNTAX = 7,
    NO_PROPOSAL_CHOSEN = 14,
    INVALID_KE_PAYLOAD = 17,
    AUTHENTICATION_FAILED = 24,
    SINGLE_PAIR_REQUIRED = 34,
    NO_ADDITIONAL_SAS = 35,
    INTERNAL_ADDRESS_FAILURE = 36,
    FAILED_CP_REQUIRED = 37,
    TS_UNACCEPTABLE = 38,
    TEMPORARY_FAILURE = 43,
    CHILD_SA_NOT_FOUND = 44,
    STATE_NOT_FOUND = 47,
    INITIAL_CONTACT = 16384,
    NAT_DETECTION_SOURCE_IP = 16388,
    NAT_DETECTION_DESTINATION_IP = 16389,
    COOKIE = 16390,
    USE_TRANSPORT_MODE = 16391,
    REKEY_SA = 16393,
    MULTIPLE_AUTH_SUPPORTED = 16404,
    REDIRECT_SUPPORTED = 16406,
    CHILDLESS_IKEV2_SUPPORTED = 16418,
    FRAGMENTATION_SUPPORTED = 16430,
    SIGNATURE_HASH_ALGORITHMS = 16431,
    INTERMEDIATE_EXCHANGE_SUPPORTED = 16438,
    ADDITIONAL_KEY_EXCHANGE = 16441,
}

impl NotifyKind {
    pub fn is_error(self) -> bool {
        self.0 < Self::INITIAL_CONTACT.0
    }
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Notify {
    pub kind: NotifyKind,
    pub protocol: Protocol,
    pub spi: Vec<u8>,
    pub data: Vec<u8>,
}

impl Notify {
    pub(super) fn parse(mut body: Reader<'_>) -> Result<Self, ParseError> {
        let [protocol, spi_len] = body.array()?;
        Ok(Self {
            protocol: Protocol(protocol),
            kind: NotifyKind(body.u16()?),
            spi: body.take(spi_len.into())?.to_vec(),
            data: body.rest().to_vec(),
        })
    }

    pub(super) fn encode(&self, out: &mut Vec<u8>) {
        out.extend([self.protocol.0, self.spi.len() as u8]);
        out.extend(self.kind.0.to_be_bytes());
        out.extend(&self.spi);
        out.extend(&self.data);
    }
}
