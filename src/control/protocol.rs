//! One request and one reply for each connection to the control socket.

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::ike::Connection;

/// Tells ikeep from Libreswan's Pluto, which uses the same path. The last byte is a version.
const MAGIC: [u8; 4] = *b"ikc\x01";
pub(super) const HEADER_LEN: usize = 8;

/// A standby relays the first two to a primary of any version, so they keep their places.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum Request {
    Metrics,
    Health,
    Add(Box<Connection>),
    Route(String),
    Initiate(String),
    Down(String),
    Delete(String),
    Rekey {
        name: String,
        ike: bool,
    },
    /// Reads the secrets again.
    Listen,
    /// Reads the secrets and ikeep.toml again.
    Reload,
    Debug(bool),
    TrafficStatus(Option<String>),
    Status {
        name: Option<String>,
        json: bool,
    },
    /// Succeeds if every pair of subnets of the tunnel is up, and otherwise says why not.
    IsUp(String),
    /// The daemon's part of `ikeep doctor`.
    Doctor,
}

/// What the client prints: to standard output, or as an error with a nonzero exit.
pub type Reply = Result<String, String>;

/// The magic, the length, and the message in postcard's encoding.
pub(super) fn frame(message: &impl Serialize) -> Vec<u8> {
    let mut bytes = postcard::to_extend(message, vec![0; HEADER_LEN])
        .expect("requests and replies always encode");
    let len = u32::try_from(bytes.len() - HEADER_LEN).unwrap_or(u32::MAX);
    bytes[..4].copy_from_slice(&MAGIC);
    bytes[4..HEADER_LEN].copy_from_slice(&len.to_le_bytes());
    bytes
}

pub(super) enum Unframed<T> {
    Incomplete,
    Foreign,
    Whole(T),
}

pub(super) fn unframe<T: DeserializeOwned>(bytes: &[u8]) -> Unframed<T> {
    let Some((&[a, b, c, d, len @ ..], body)) = bytes.split_first_chunk::<HEADER_LEN>() else {
        return Unframed::Incomplete;
    };
    if [a, b, c, d] != MAGIC {
        Unframed::Foreign
    } else if body.len() < u32::from_le_bytes(len) as usize {
        Unframed::Incomplete
    } else {
        postcard::from_bytes(body).map_or(Unframed::Foreign, Unframed::Whole)
    }
}
