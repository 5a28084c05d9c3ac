//! Cutting a message into fragments and putting it together again (RFC 7383).

use std::collections::BTreeMap;

use crate::crypto::{MAX_OVERHEAD, Plaintext};
use crate::ike::{Dropped, Path, limits};
use crate::wire::{Fragment, HEADER_LEN};

/// The plaintext that fits the IP packet which section 2.5.1 recommends for the path.
fn room(path: Path) -> usize {
    let ip_payload = if path.remote.is_ipv4() {
        576 - 20
    } else {
        1280 - 40
    };
    let (udp, marker, skf_header) = (8, 4, 8);
    ip_payload - udp - marker - HEADER_LEN - skf_header - MAX_OVERHEAD
}

pub fn split(whole: Plaintext, path: Path) -> Vec<Plaintext> {
    let total = whole.bytes.len().div_ceil(room(path)) as u16;
    if total <= 1 {
        return vec![whole];
    }
    let piece = |(number, bytes): (u16, &[u8])| Plaintext {
        first: if number == 1 { whole.first } else { 0 },
        fragment: Some(Fragment { number, total }),
        bytes: bytes.to_vec(),
    };
    (1..=total)
        .zip(whole.bytes.chunks(room(path)))
        .map(piece)
        .collect()
}

/// The authenticated fragments of the one message that the window admits.
#[derive(Debug, Default)]
pub struct Reassembly {
    total: u16,
    pieces: BTreeMap<u16, Plaintext>,
}

impl Reassembly {
    /// Returns the message once it is whole.
    pub fn add(&mut self, piece: Plaintext) -> Result<Option<Plaintext>, Dropped> {
        let Some(Fragment { number, total }) = piece.fragment else {
            *self = Self::default();
            return Ok(Some(piece));
        };
        if total > limits::FRAGMENTS {
            return Err(Dropped::OverLimit);
        }
        // A sender that gets no answer may cut the message smaller, never larger (section 2.6).
        if total < self.total {
            return Err(Dropped::OutOfWindow);
        }
        if total > self.total {
            *self = Self {
                total,
                pieces: BTreeMap::new(),
            };
        }
        self.pieces.entry(number).or_insert(piece);
        if self
            .pieces
            .values()
            .map(|piece| piece.bytes.len())
            .sum::<usize>()
            > limits::MESSAGE_BYTES
        {
            *self = Self::default();
            return Err(Dropped::OverLimit);
        }
        if self.pieces.len() < total.into() {
            return Ok(None);
        }
        Ok(std::mem::take(self)
            .pieces
            .into_values()
            .reduce(|mut whole, piece| {
                whole.bytes.extend(piece.bytes);
                whole
            }))
    }
}
