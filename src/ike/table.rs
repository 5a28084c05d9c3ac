//! A peer's tunnels, sessions or children, with a note of which need saving. A commit holds only
//! those that one input changed, so its cost does not grow with the peer.

use std::collections::BTreeMap;

use super::sa::{ChildSa, Session, SessionId};
use super::state::{Saved, Unknown};
use super::tunnel::Tunnel;
use super::{Checked, Format, RecordKey, Required, TunnelId};
use crate::crypto::Secret;
use crate::wire::EspSpi;

pub type Changes = Vec<(RecordKey, Option<Secret>)>;

pub trait Record {
    type Id: Copy + Ord;

    fn id(&self) -> Self::Id;

    fn saved(&self) -> Saved<'_>;
}

impl Record for Tunnel {
    type Id = TunnelId;

    fn id(&self) -> TunnelId {
        self.id
    }

    fn saved(&self) -> Saved<'_> {
        Saved::Tunnel(self)
    }
}

impl Record for Session {
    type Id = SessionId;

    fn id(&self) -> SessionId {
        self.id
    }

    fn saved(&self) -> Saved<'_> {
        Saved::Session(self)
    }
}

impl Record for ChildSa {
    type Id = EspSpi;

    fn id(&self) -> EspSpi {
        self.inbound_spi
    }

    fn saved(&self) -> Saved<'_> {
        Saved::Child(self)
    }
}

pub struct Table<R: Record> {
    rows: BTreeMap<R::Id, Box<R>>,
    dirty: Vec<R::Id>,
    /// The keys of the rows that were removed since the last save, in each format.
    removed: Vec<(Format, RecordKey)>,
}

impl<R: Record> Default for Table<R> {
    fn default() -> Self {
        Self {
            rows: BTreeMap::new(),
            dirty: Vec::new(),
            removed: Vec::new(),
        }
    }
}

impl<R: Record> Table<R> {
    pub fn get(&self, id: R::Id) -> Option<&R> {
        self.rows.get(&id).map(|row| &**row)
    }

    /// For a row that has to exist.
    #[track_caller]
    pub fn row(&self, id: R::Id) -> Checked<&R> {
        self.get(id).required()
    }

    /// To change what is saved.
    #[track_caller]
    pub fn edit(&mut self, id: R::Id) -> Checked<&mut R> {
        let row = self.rows.get_mut(&id).required()?;
        self.dirty.push(id);
        Ok(row)
    }

    /// To change only what is not saved.
    #[track_caller]
    pub fn edit_unsaved(&mut self, id: R::Id) -> Checked<&mut R> {
        Ok(self.rows.get_mut(&id).required()?)
    }

    /// As [`Self::edit_unsaved`], for all.
    pub fn edit_all_unsaved(&mut self) -> impl Iterator<Item = &mut R> {
        self.rows.values_mut().map(|row| &mut **row)
    }

    pub fn insert(&mut self, row: Box<R>) {
        self.dirty.push(row.id());
        self.rows.insert(row.id(), row);
    }

    pub fn remove(&mut self, id: R::Id) -> Option<Box<R>> {
        let row = self.rows.remove(&id)?;
        (self.removed).extend(Format::ALL.map(|format| (format, row.saved().key(format))));
        Some(row)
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
        self.dirty.clone()
    }

    pub fn take_changes(&mut self, format: Format, unknown: &mut Unknown, changes: &mut Changes) {
        for (_, key) in std::mem::take(&mut self.removed)
            .into_iter()
            .filter(|(it, _)| *it == format)
        {
            unknown.forget(key);
            changes.push((key, None));
        }
        let mut dirty = std::mem::take(&mut self.dirty);
        dirty.sort_unstable();
        dirty.dedup();
        let rows = dirty.into_iter().filter_map(|id| self.get(id));
        changes.extend(rows.map(|row| row.saved().change(format, unknown)));
    }
}

impl<R: Record> FromIterator<Box<R>> for Table<R> {
    /// The rows count as saved.
    fn from_iter<Rows: IntoIterator<Item = Box<R>>>(rows: Rows) -> Self {
        let mut table = Self::default();
        table
            .rows
            .extend(rows.into_iter().map(|row| (row.id(), row)));
        table
    }
}
