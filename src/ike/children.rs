//! A peer's child SAs, and the ways of finding them.

use std::collections::{BTreeMap, BTreeSet};

use super::context::{Context, OrReport};
use super::sa::{ChildSa, ChildState, SessionId, Side};
use super::state::Unknown;
use super::table::{Changes, Table};
use super::timers::Wake;
use super::{Checked, Format, JournalId, Time};
use crate::wire::EspSpi;

/// A child is named by its inbound SPI.
#[derive(Default)]
pub struct Children {
    table: Table<ChildSa>,
    /// The peer names a child by our outbound SPI.
    by_outbound_spi: BTreeMap<(SessionId, EspSpi), EspSpi>,
    /// The closed ones, by when they go.
    lingering: BTreeSet<(Time, EspSpi)>,
}

impl FromIterator<Box<ChildSa>> for Children {
    /// They count as saved. Each still has to be given to [`Children::index`].
    fn from_iter<All: IntoIterator<Item = Box<ChildSa>>>(all: All) -> Self {
        Self {
            table: all.into_iter().collect(),
            ..Self::default()
        }
    }
}

impl Children {
    pub fn get(&self, spi: EspSpi) -> Option<&ChildSa> {
        self.table.get(spi)
    }

    /// For a child that has to exist.
    #[track_caller]
    pub fn row(&self, spi: EspSpi) -> Checked<&ChildSa> {
        self.table.row(spi)
    }

    /// To change what is saved. A child is closed by [`Self::close`], and not by this.
    #[track_caller]
    pub fn edit(&mut self, spi: EspSpi) -> Checked<&mut ChildSa> {
        self.table.edit(spi)
    }

    /// To change only what is not saved.
    #[track_caller]
    pub fn edit_unsaved(&mut self, spi: EspSpi) -> Checked<&mut ChildSa> {
        self.table.edit_unsaved(spi)
    }

    pub fn iter(&self) -> impl Iterator<Item = &ChildSa> {
        self.table.iter()
    }

    pub fn ids(&self) -> Vec<EspSpi> {
        self.table.ids()
    }

    pub fn is_empty(&self) -> bool {
        self.table.is_empty()
    }

    /// Those that changed since the last save.
    pub fn changed(&self) -> Vec<EspSpi> {
        self.table.changed()
    }

    pub fn take_changes(&mut self, format: Format, unknown: &mut Unknown, changes: &mut Changes) {
        self.table.take_changes(format, unknown, changes);
    }

    /// A session's children, in any state.
    pub fn of_session(&self, id: SessionId) -> impl Iterator<Item = &ChildSa> {
        let range = (self.by_outbound_spi).range((id, EspSpi(0))..=(id, EspSpi(u32::MAX)));
        range.filter_map(|(_, spi)| self.get(*spi))
    }

    /// The child that the peer means by this SPI of its own.
    pub fn named(&self, session: SessionId, outbound_spi: EspSpi) -> Option<&ChildSa> {
        self.get(*self.by_outbound_spi.get(&(session, outbound_spi))?)
    }

    /// It still has to be given to [`Self::index`].
    pub fn insert(&mut self, child: ChildSa) {
        self.table.insert(Box::new(child));
    }

    /// Makes a new or resumed child of `peer` findable, also by the kernel's names for its SAs.
    pub fn index(&mut self, spi: EspSpi, peer: JournalId, cx: &mut Context) -> Checked<&ChildSa> {
        let child = self.table.row(spi)?;
        (self.by_outbound_spi).insert((child.session, child.outbound_spi), spi);
        (cx.sa_owners).extend(Side::BOTH.map(|side| (child.sa_id(side), (peer, spi))));
        if let ChildState::Closed { until } = child.state {
            self.lingering.insert((until, spi));
        }
        Ok(child)
    }

    /// Gives it the state `Closing` or `Closed`, and stops sending on it. Returns it, and whether it
    /// was in use.
    pub fn close(
        &mut self,
        spi: EspSpi,
        state: ChildState,
        cx: &mut Context,
    ) -> Checked<(&ChildSa, bool)> {
        let child = self.table.edit(spi)?;
        let was_in_use = child.is_in_use();
        if let ChildState::Closed { until } = std::mem::replace(&mut child.state, state) {
            self.lingering.remove(&(until, spi));
        }
        if let ChildState::Closed { until } = state {
            self.lingering.insert((until, spi));
        }
        child.stop_sending(cx);
        Ok((child, was_in_use))
    }

    /// Removes the SAs of the closed children whose time is up, and of the oldest beyond `limit`, and
    /// returns those children. That needs no save beforehand: a resume would come to the same end.
    pub fn end_lingering(
        &mut self,
        limit: usize,
        wake: &mut Wake,
        cx: &mut Context,
    ) -> Vec<EspSpi> {
        let excess = self.lingering.len().saturating_sub(limit);
        let over = (self.lingering.iter().enumerate())
            .take_while(|(index, (until, _))| *index < excess || wake.due(*until));
        let spent: Vec<_> = over.map(|(_, (_, spi))| *spi).collect();
        for spi in &spent {
            if let Some(child) = self.table.edit_unsaved(*spi).or_report(cx) {
                (Side::BOTH.into_iter()).for_each(|side| child.remove(side, cx));
            }
        }
        spent
    }

    /// Drops the record of a closed child whose SAs are gone.
    pub fn forget(&mut self, spi: EspSpi, cx: &mut Context) {
        let Some(child) = self.table.remove(spi) else {
            return;
        };
        if let ChildState::Closed { until } = child.state {
            self.lingering.remove(&(until, spi));
        }
        if self.lingering.is_empty() {
            // An emptied set keeps a node of some hundred bytes until it is cleared.
            self.lingering.clear();
        }
        (self.by_outbound_spi).remove(&(child.session, child.outbound_spi));
        for side in Side::BOTH {
            cx.sa_owners.remove(&child.sa_id(side));
        }
    }
}
