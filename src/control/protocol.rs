//! One request and one reply for each connection to the control socket.
//!
//! Both are JSON, since a client and a daemon may be of different versions. Either ignores a field
//! that it does not know, and a field that is added needs a default. Something that an older daemon
//! must not ignore needs a new kind of request, which that daemon refuses.

use std::io::{self, BufReader, ErrorKind, Read};
use std::path::PathBuf;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::ike::Connection;

/// Tells ikeep from Libreswan's Pluto, which uses the same path. The last byte names the encoding.
const MAGIC: [u8; 4] = *b"ikc\x02";
const HEADER_LEN: usize = 8;

/// A standby also relays these to a primary of any version, so their names never change.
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
        #[serde(default)]
        ike: bool,
    },
    /// Reads the secrets and the NSS database again.
    Listen,
    /// Reads all files again.
    Reload,
    Debug(bool),
    TrafficStatus(Option<String>),
    Status {
        name: Option<String>,
        #[serde(default)]
        json: bool,
    },
    /// Succeeds if every pair of subnets of the tunnel is up, and otherwise says why not.
    IsUp(String),
    /// The daemon's part of `ikeep doctor`.
    Doctor,
    /// Loads a section of ipsec.conf, which the caller expects in `file`.
    Load {
        name: String,
        file: Option<PathBuf>,
    },
    /// The lines that Libreswan's callers look for, and then the status.
    PlutoStatus,
    /// Of those lines, the ones for SAs.
    PlutoStates,
}

/// What the client prints: to standard output, or as an error with a nonzero exit.
pub type Reply = Result<String, String>;

/// What a [`Reply`] starts with, with room for more fields. Its text follows as it is, since a status
/// can be megabytes long and is full of quotes.
#[derive(Serialize, Deserialize)]
struct Answer {
    success: bool,
    text_bytes: usize,
}

pub(super) fn frame_reply(reply: &Reply) -> Vec<u8> {
    let (Ok(text) | Err(text)) = reply;
    let (success, text_bytes) = (reply.is_ok(), text.len());
    [
        &frame(&Answer {
            success,
            text_bytes,
        }),
        text.as_bytes(),
    ]
    .concat()
}

/// Reads a reply to its end. `InvalidData` and `UnexpectedEof` mean that there is none.
pub(super) fn read_reply(stream: impl Read) -> io::Result<Reply> {
    let (mut stream, mut bytes) = (BufReader::new(stream), Vec::new());
    let answer: Answer = loop {
        match unframe(&bytes) {
            Unframed::Whole(answer) => break answer,
            Unframed::Incomplete { lacking } => read_more(&mut stream, lacking, &mut bytes)?,
            Unframed::Foreign | Unframed::NotUnderstood(_) => {
                return Err(ErrorKind::InvalidData.into());
            }
        }
    };
    bytes.clear();
    read_more(&mut stream, answer.text_bytes, &mut bytes)?;
    let text = String::from_utf8(bytes).or(Err(ErrorKind::InvalidData))?;
    Ok(if answer.success { Ok(text) } else { Err(text) })
}

fn read_more(stream: &mut impl Read, count: usize, bytes: &mut Vec<u8>) -> io::Result<()> {
    bytes.try_reserve(count)?;
    let is_whole = stream.take(count as u64).read_to_end(bytes)? == count;
    is_whole
        .then_some(())
        .ok_or(ErrorKind::UnexpectedEof.into())
}

/// The magic, the length, and the message.
pub(super) fn frame(message: &impl Serialize) -> Vec<u8> {
    let mut bytes = vec![0; HEADER_LEN];
    serde_json::to_writer(&mut bytes, message).expect("requests and replies always encode");
    let len = u32::try_from(bytes.len() - HEADER_LEN).unwrap_or(u32::MAX);
    bytes[..4].copy_from_slice(&MAGIC);
    bytes[4..HEADER_LEN].copy_from_slice(&len.to_le_bytes());
    bytes
}

pub(super) enum Unframed<T> {
    /// At least this many bytes are yet to come.
    Incomplete {
        lacking: usize,
    },
    /// It does not have the magic.
    Foreign,
    NotUnderstood(serde_json::Error),
    Whole(T),
}

pub(super) fn unframe<T: DeserializeOwned>(bytes: &[u8]) -> Unframed<T> {
    let Some((&[a, b, c, d, len @ ..], body)) = bytes.split_first_chunk::<HEADER_LEN>() else {
        return Unframed::Incomplete {
            lacking: HEADER_LEN - bytes.len(),
        };
    };
    let lacking = (u32::from_le_bytes(len) as usize).saturating_sub(body.len());
    if [a, b, c, d] != MAGIC {
        Unframed::Foreign
    } else if lacking > 0 {
        Unframed::Incomplete { lacking }
    } else {
        serde_json::from_slice(body).map_or_else(Unframed::NotUnderstood, Unframed::Whole)
    }
}
