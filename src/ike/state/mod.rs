//! The only code that knows how a peer's state looks when it is saved. See docs/state-format.md.
//!
//! A peer is one record for itself, and one for each of its tunnels, sessions and children.

mod addresses;
mod algorithms;
mod cbor;
mod few;
mod format1;
mod read;
mod records;
#[cfg(test)]
#[expect(clippy::unwrap_used, reason = "a test fails by a panic")]
mod tests;
mod write;

use std::collections::BTreeMap;

use self::cbor::UnknownFields;
use super::sa::{ChildSa, Session};
use super::tunnel::Tunnel;
use super::{Format, IkeSettings, Journal, PeerKey, RecordKey, Rejected};
use crate::crypto::Secret;

/// The upper half of a record's key.
const PEER: u64 = 0;
const TUNNEL: u64 = 1;
const SESSION: u64 = 2;
const CHILD: u64 = 3;

/// One of the things that have a record.
#[derive(Clone, Copy)]
pub enum Saved<'a> {
    Peer(&'a PeerKey, &'a IkeSettings),
    Tunnel(&'a Tunnel),
    Session(&'a Session),
    Child(&'a ChildSa),
}

/// All that a journal holds.
#[expect(
    clippy::vec_box,
    reason = "the peer's tables take the boxes as they are"
)]
pub struct Loaded {
    pub key: PeerKey,
    pub settings: IkeSettings,
    pub tunnels: Vec<Box<Tunnel>>,
    pub sessions: Vec<Box<Session>>,
    pub children: Vec<Box<ChildSa>>,
    pub unknown: Unknown,
}

/// What a later version has put in a journal, and this one keeps for it.
#[derive(Default)]
pub struct Unknown {
    fields: BTreeMap<RecordKey, UnknownFields>,
    records: Vec<(RecordKey, Secret)>,
}

impl Unknown {
    /// The records of kinds that this version does not know. Format 1 has no place for them.
    pub fn records(&self, format: Format) -> impl Iterator<Item = &(RecordKey, Secret)> {
        self.records.iter().filter(move |_| format > Format::FIRST)
    }

    /// The record is gone, and another may get its key.
    pub fn forget(&mut self, key: RecordKey) {
        self.fields.remove(&key);
    }
}

impl Saved<'_> {
    pub fn key(self, format: Format) -> RecordKey {
        let (kind, number) = match self {
            Self::Peer(..) => (PEER, 0),
            Self::Tunnel(it) if format == Format::FIRST => (TUNNEL, it.reqid.0),
            Self::Tunnel(it) => (TUNNEL, it.id.0),
            Self::Session(it) => (SESSION, it.id.0),
            Self::Child(it) => (CHILD, it.inbound_spi.0),
        };
        RecordKey(kind << 32 | u64::from(number))
    }

    pub fn fits(self, format: Format) -> bool {
        format > Format::FIRST || format1::can_hold(self)
    }

    /// Its record, as a change to a journal.
    pub fn change(self, format: Format, unknown: &Unknown) -> (RecordKey, Option<Secret>) {
        (self.key(format), Some(self.encode(format, unknown)))
    }

    fn encode(self, format: Format, unknown: &Unknown) -> Secret {
        if format == Format::FIRST {
            return format1::encode(self);
        }
        let unknown = unknown.fields.get(&self.key(format));
        match self {
            Self::Peer(key, settings) => cbor::encode(&write::peer(key, settings), unknown),
            Self::Tunnel(it) => cbor::encode(&write::tunnel(it), unknown),
            Self::Session(it) => cbor::encode(&write::session(it), unknown),
            Self::Child(it) => cbor::encode(&write::child(it), unknown),
        }
    }
}

/// The records of one kind.
fn of_kind(journal: &Journal, kind: u64) -> impl Iterator<Item = (RecordKey, &[u8])> {
    let records = journal
        .records
        .iter()
        .filter(move |(key, _)| key.0 >> 32 == kind);
    records.map(|(key, bytes)| (*key, bytes.expose()))
}

pub fn load(journal: &Journal) -> Result<Loaded, Rejected> {
    let format = journal.format;
    let loaded = match format {
        Format::FIRST => format1::load(journal)?,
        _ => load_cbor(journal)?,
    };
    // Each record must lie under its own key, or saving it again would leave the old one too.
    let mut expected = Vec::with_capacity(journal.records.len());
    expected.push(Saved::Peer(&loaded.key, &loaded.settings).key(format));
    expected.extend(
        loaded
            .tunnels
            .iter()
            .map(|it| Saved::Tunnel(it).key(format)),
    );
    expected.extend(
        loaded
            .sessions
            .iter()
            .map(|it| Saved::Session(it).key(format)),
    );
    expected.extend(
        loaded
            .children
            .iter()
            .map(|it| Saved::Child(it).key(format)),
    );
    expected.extend(loaded.unknown.records(format).map(|(key, _)| *key));
    let mut found: Vec<_> = journal.records.iter().map(|(key, _)| *key).collect();
    expected.sort_unstable();
    expected.dedup();
    found.sort_unstable();
    (expected == found)
        .then_some(loaded)
        .ok_or(Rejected::Malformed)
}

fn load_cbor(journal: &Journal) -> Result<Loaded, Rejected> {
    let (mut peer, mut unknown) = (None, Unknown::default());
    let (mut tunnels, mut sessions, mut children) = (Vec::new(), Vec::new(), Vec::new());
    for (key, record) in &journal.records {
        let (bytes, mut fields) = (record.expose(), UnknownFields::default());
        match key.0 >> 32 {
            PEER => peer = Some(read::peer(cbor::decode(bytes, &mut fields)?)?),
            TUNNEL => tunnels.push(read::tunnel(cbor::decode(bytes, &mut fields)?)?),
            SESSION => sessions.push(read::session(cbor::decode(bytes, &mut fields)?)?),
            CHILD => children.push(read::child(cbor::decode(bytes, &mut fields)?)?),
            _ => {
                UnknownFields::find(bytes, None)?;
                unknown.records.push((*key, record.clone()));
            }
        }
        if !fields.is_empty() {
            unknown.fields.insert(*key, fields);
        }
    }
    let (key, settings) = peer.ok_or(Rejected::Malformed)?;
    Ok(Loaded {
        key,
        settings,
        tunnels,
        sessions,
        children,
        unknown,
    })
}
