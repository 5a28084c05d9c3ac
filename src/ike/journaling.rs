//! How a peer stands with its journal, apart from the rows of its tables.

use super::state::{Saved, Unknown};
use super::table::Changes;
use super::{Checked, Commit, Format, JournalId, Required, TunnelId};

pub struct Journaling {
    /// The peer's own record, with its key and settings, needs saving.
    changed: bool,
    format: Format,
    unknown: Unknown,
    /// The highest number that any record gives a tunnel.
    last_tunnel: TunnelId,
}

impl Journaling {
    /// For a peer that has no journal yet.
    pub fn new(format: Format) -> Self {
        Self {
            changed: true,
            ..Self::loaded(format, Unknown::default(), TunnelId::default())
        }
    }

    pub fn loaded(format: Format, unknown: Unknown, last_tunnel: TunnelId) -> Self {
        Self {
            changed: false,
            format,
            unknown,
            last_tunnel,
        }
    }

    pub fn format(&self) -> Format {
        self.format
    }

    /// The caller must then save a [`Self::snapshot`].
    pub fn convert_to(&mut self, format: Format) {
        self.format = format;
    }

    pub fn mark_changed(&mut self) {
        self.changed = true;
    }

    pub fn new_tunnel_id(&mut self) -> Checked<TunnelId> {
        self.last_tunnel.0 = self.last_tunnel.0.checked_add(1).required()?;
        Ok(self.last_tunnel)
    }

    /// What has to be saved: the rows that `take_rows` gives, and the peer's `own` record if it has
    /// changed. The last change of a peer that `is_empty` removes every record.
    pub fn take_changes(
        &mut self,
        own: Saved<'_>,
        is_empty: bool,
        take_rows: impl FnOnce(Format, &mut Unknown, &mut Changes),
    ) -> Changes {
        let (format, mut changes) = (self.format, Changes::new());
        take_rows(format, &mut self.unknown, &mut changes);
        let changed = std::mem::take(&mut self.changed);
        if is_empty && (changed || !changes.is_empty()) {
            let unknown = self.unknown.records(format).map(|(key, _)| *key);
            changes.extend(unknown.chain([own.key(format)]).map(|key| (key, None)));
        } else if changed {
            changes.push(own.change(format, &self.unknown));
        }
        changes
    }

    /// The `known` records, with those that a later version has added.
    pub fn snapshot<'a>(
        &self,
        journal: JournalId,
        known: impl Iterator<Item = Saved<'a>>,
    ) -> Commit {
        let (format, unknown) = (self.format, &self.unknown);
        let kept = (unknown.records(format)).map(|(key, bytes)| (*key, Some(bytes.clone())));
        let known = known.map(|it| it.change(format, unknown));
        Commit {
            journal,
            format,
            changes: known.chain(kept).collect(),
        }
    }
}
