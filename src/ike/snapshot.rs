//! A peer as records: one for itself, and one for each tunnel, lineage and child. A commit holds
//! those that one input changed, so its cost does not grow with the peer.

use std::collections::BTreeMap;

use postcard::ser_flavors::Size;
use serde::Serialize;

use super::context::{Context, Stage};
use super::peer::Peer;
use super::sa::{ChildSa, Lineage, LineageId};
use super::tunnel::Tunnel;
use super::{Action, Commit, Journal, RecordKey, Subnets};
use crate::crypto::Secret;
use crate::wire::EspSpi;

const PEER: RecordKey = RecordKey(0);

pub trait Record: Serialize {
    type Id: Copy + Ord;
    /// The upper half of its record's key.
    const KIND: u64;

    fn id(&self) -> Self::Id;

    /// The lower half.
    fn number(&self) -> u32;

    fn key(&self) -> RecordKey {
        RecordKey(Self::KIND << 32 | u64::from(self.number()))
    }
}

impl Record for Tunnel {
    type Id = Subnets;
    const KIND: u64 = 1;

    fn id(&self) -> Subnets {
        self.subnets
    }

    fn number(&self) -> u32 {
        self.reqid.0
    }
}

impl Record for Lineage {
    type Id = LineageId;
    const KIND: u64 = 2;

    fn id(&self) -> LineageId {
        self.id
    }

    fn number(&self) -> u32 {
        self.id.0
    }
}

impl Record for ChildSa {
    type Id = EspSpi;
    const KIND: u64 = 3;

    fn id(&self) -> EspSpi {
        self.inbound_spi
    }

    fn number(&self) -> u32 {
        self.inbound_spi.0
    }
}

/// Sizes the buffer first, since growing it would leave copies of keys behind.
#[expect(
    clippy::expect_used,
    reason = "no input can make plain data fail to encode"
)]
pub fn encode(value: &impl Serialize) -> Secret {
    let len = postcard::serialize_with_flavor(value, Size::default()).expect("records encode");
    let mut bytes = vec![0; len];
    postcard::to_slice(value, &mut bytes).expect("the buffer fits");
    bytes.into()
}

/// Records of one kind, which remembers those that need saving.
pub struct Table<R: Record> {
    rows: BTreeMap<R::Id, Box<R>>,
    dirty: Vec<(RecordKey, R::Id)>,
}

impl<R: Record> Default for Table<R> {
    fn default() -> Self {
        Self {
            rows: BTreeMap::new(),
            dirty: Vec::new(),
        }
    }
}

impl<R: Record> Table<R> {
    pub fn get(&self, id: R::Id) -> Option<&R> {
        self.rows.get(&id).map(|row| &**row)
    }

    /// To change what is saved.
    pub fn edit(&mut self, id: R::Id) -> Option<&mut R> {
        let row = self.rows.get_mut(&id)?;
        self.dirty.push((row.key(), id));
        Some(row)
    }

    /// To change only what is not saved.
    pub fn live(&mut self, id: R::Id) -> Option<&mut R> {
        self.rows.get_mut(&id).map(|row| &mut **row)
    }

    /// As [`Self::live`], for all.
    pub fn iter_live(&mut self) -> impl Iterator<Item = &mut R> {
        self.rows.values_mut().map(|row| &mut **row)
    }

    pub fn insert(&mut self, row: Box<R>) {
        self.dirty.push((row.key(), row.id()));
        self.rows.insert(row.id(), row);
    }

    pub fn remove(&mut self, id: R::Id) -> Option<Box<R>> {
        self.edit(id)?;
        self.rows.remove(&id)
    }

    pub fn iter(&self) -> impl Iterator<Item = &R> {
        self.rows.values().map(|row| &**row)
    }

    pub fn ids(&self) -> Vec<R::Id> {
        self.rows.keys().copied().collect()
    }

    pub fn len(&self) -> usize {
        self.rows.len()
    }

    pub fn is_empty(&self) -> bool {
        self.rows.is_empty()
    }

    /// Those that changed since the last save.
    pub fn changed(&self) -> Vec<R::Id> {
        self.dirty.iter().map(|(_, id)| *id).collect()
    }

    fn take_changes(&mut self, changes: &mut Vec<(RecordKey, Option<Secret>)>) {
        let mut dirty = std::mem::take(&mut self.dirty);
        dirty.sort_unstable();
        dirty.dedup();
        let row = |key, id| self.get(id).filter(|row| row.key() == key);
        changes.extend(
            dirty
                .into_iter()
                .map(|(key, id)| (key, row(key, id).map(encode))),
        );
    }

    fn records(&self) -> impl Iterator<Item = (RecordKey, Option<Secret>)> {
        self.iter().map(|row| (row.key(), Some(encode(row))))
    }

    fn load<'a>(&mut self, key: RecordKey, bytes: &'a [u8]) -> Option<()>
    where
        R: serde::Deserialize<'a>,
    {
        let (row, rest): (Box<R>, _) = postcard::take_from_bytes(bytes).ok()?;
        (rest.is_empty() && row.key() == key && self.rows.insert(row.id(), row).is_none())
            .then_some(())
    }
}

impl Peer {
    fn own_record(&self) -> (RecordKey, Option<Secret>) {
        (
            PEER,
            (!self.is_empty()).then(|| encode(&(&self.key, &self.settings))),
        )
    }

    pub fn save(&mut self, stage: Stage, cx: &mut Context) {
        let mut changes = Vec::new();
        self.tunnels.take_changes(&mut changes);
        self.lineages.take_changes(&mut changes);
        self.children.take_changes(&mut changes);
        if std::mem::take(&mut self.unsaved) || (self.is_empty() && !changes.is_empty()) {
            changes.push(self.own_record());
        }
        if !changes.is_empty() {
            cx.out.push(
                stage,
                Action::Save(Commit {
                    journal: self.id,
                    changes,
                }),
            );
        }
    }

    pub fn snapshot(&self) -> Commit {
        let records = self
            .tunnels
            .records()
            .chain(self.lineages.records())
            .chain(self.children.records());
        Commit {
            journal: self.id,
            changes: records.chain([self.own_record()]).collect(),
        }
    }

    /// The saved part of a peer. `None` unless every record decodes and they fit together.
    pub fn load(journal: &Journal) -> Option<Self> {
        let (_, own) = journal.records.iter().find(|(key, _)| *key == PEER)?;
        let (key, settings) = postcard::from_bytes(own.expose()).ok()?;
        let mut peer = Self::new(journal.id, key, settings);
        for (key, bytes) in journal.records.iter().filter(|(key, _)| *key != PEER) {
            match key.0 >> 32 {
                Tunnel::KIND => peer.tunnels.load(*key, bytes.expose())?,
                Lineage::KIND => peer.lineages.load(*key, bytes.expose())?,
                ChildSa::KIND => peer.children.load(*key, bytes.expose())?,
                _ => return None,
            }
        }
        let has_parents = |child: &ChildSa| {
            peer.tunnels.get(child.tunnel).is_some()
                && peer
                    .lineages
                    .get(child.lineage)
                    .is_some_and(Lineage::is_established)
        };
        let whole = peer
            .children
            .iter()
            .filter(|child| child.is_live())
            .all(has_parents);
        whole.then_some(peer)
    }
}
