//! A peer as a journal: what to commit after an input, and the way back from the records.

use super::context::Context;
use super::journaling::Journaling;
use super::outbox::Stage;
use super::peer::Peer;
use super::sa::{ChildSa, Session};
use super::state::{self, Loaded, Saved};
use super::table::Record;
use super::{Action, Commit, Format, Journal, Rejected};

impl Peer {
    pub fn save(&mut self, stage: Stage, cx: &mut Context) {
        let (own, is_empty) = (Saved::Peer(&self.key, &self.settings), self.is_empty());
        // The removals are those of the records as they were last written.
        let changes = self
            .journaling
            .take_changes(own, is_empty, |format, unknown, changes| {
                self.tunnels.take_changes(format, unknown, changes);
                self.sessions.take_changes(format, unknown, changes);
                self.children.take_changes(format, unknown, changes);
            });
        let (journal, format) = (self.id, self.journaling.format());
        let removes_journal = is_empty && !changes.is_empty();
        // An earlier version must not misread the journal, so it is left unable to read it.
        let fits = cx.format == Format::LATEST || self.records().all(|it| it.fits(cx.format));
        let wanted = if fits { cx.format } else { Format::LATEST };
        if format != wanted && !removes_journal {
            self.journaling.convert_to(wanted);
            cx.out.push(stage, Action::Save(self.snapshot()));
        } else if !changes.is_empty() {
            let commit = Commit {
                journal,
                format,
                changes,
            };
            cx.out.push(stage, Action::Save(commit));
        }
    }

    fn records(&self) -> impl Iterator<Item = Saved<'_>> {
        let own = (!self.is_empty()).then_some(Saved::Peer(&self.key, &self.settings));
        (self.tunnels.iter().map(Record::saved))
            .chain(self.sessions.iter().map(Record::saved))
            .chain(self.children.iter().map(Record::saved))
            .chain(own)
    }

    pub fn snapshot(&self) -> Commit {
        self.journaling.snapshot(self.id, self.records())
    }

    /// The saved part of a peer, if every record decodes and they fit together.
    pub fn load(journal: &Journal) -> Result<Self, Rejected> {
        let Loaded {
            key,
            settings,
            tunnels,
            sessions,
            children,
            unknown,
        } = state::load(journal)?;
        let requests = sessions
            .iter()
            .flat_map(|it| &it.sas)
            .filter_map(|sa| sa.request.as_ref()?.purpose.child());
        let named =
            (requests.map(|it| it.scope.tunnel)).chain(children.iter().map(|it| it.scope.tunnel));
        let members = tunnels
            .iter()
            .flat_map(|it| &it.bundle)
            .flat_map(|it| &it.members);
        let last_tunnel = (named
            .chain(members.copied())
            .chain(tunnels.iter().map(|it| it.id)))
        .max();
        let journaling =
            Journaling::loaded(journal.format, unknown, last_tunnel.unwrap_or_default());
        let peer = Self {
            tunnels: tunnels.into_iter().collect(),
            sessions: sessions.into_iter().collect(),
            children: children.into_iter().collect(),
            ..Self::new(journal.id, key, settings, journaling)
        };
        let has_parents = |child: &ChildSa| {
            let session = peer.sessions.get(child.session);
            peer.tunnels.get(child.scope.tunnel).is_some()
                && session.is_some_and(Session::is_established)
        };
        let whole = peer
            .children
            .iter()
            .filter(|child| child.is_in_use())
            .all(has_parents);
        let is_flat = (peer.tunnels.iter()).all(|it| peer.members(it).all(|it| !it.is_bundle()));
        (whole && is_flat)
            .then_some(peer)
            .ok_or(Rejected::Malformed)
    }
}
