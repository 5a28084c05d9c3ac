//! A peer as a journal: what to commit after an input, and the way back from the records.

use super::context::Context;
use super::outbox::Stage;
use super::peer::Peer;
use super::sa::{ChildSa, Session};
use super::state::{self, Loaded, Saved};
use super::table::{Changes, Record};
use super::{Action, Commit, Journal, Rejected};

impl Peer {
    pub fn save(&mut self, stage: Stage, cx: &mut Context) {
        // The removals are those of the records as they were last written.
        let (format, unknown) = (self.saved_as, &mut self.unknown);
        let mut changes = Changes::new();
        self.tunnels.take_changes(format, unknown, &mut changes);
        self.sessions.take_changes(format, unknown, &mut changes);
        self.children.take_changes(format, unknown, &mut changes);
        let own = Saved::Peer(&self.key, &self.settings);
        let unsaved = std::mem::take(&mut self.unsaved);
        if self.is_empty() && (unsaved || !changes.is_empty()) {
            let unknown = self.unknown.records(format).map(|(key, _)| *key);
            changes.extend(unknown.chain([own.key(format)]).map(|key| (key, None)));
        } else if format != cx.format {
            self.saved_as = cx.format;
            return cx.out.push(stage, Action::Save(self.snapshot()));
        } else if unsaved {
            changes.push(own.change(format, &self.unknown));
        }
        if !changes.is_empty() {
            let journal = self.id;
            cx.out.push(
                stage,
                Action::Save(Commit {
                    journal,
                    format,
                    changes,
                }),
            );
        }
    }

    pub fn snapshot(&self) -> Commit {
        let (format, unknown) = (self.saved_as, &self.unknown);
        let own = (!self.is_empty()).then_some(Saved::Peer(&self.key, &self.settings));
        let known = (self.tunnels.iter().map(Record::saved))
            .chain(self.sessions.iter().map(Record::saved))
            .chain(self.children.iter().map(Record::saved))
            .chain(own);
        let kept = unknown
            .records(format)
            .map(|(key, bytes)| (*key, Some(bytes.clone())));
        Commit {
            journal: self.id,
            format,
            changes: known
                .map(|it| it.change(format, unknown))
                .chain(kept)
                .collect(),
        }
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
        let peer = Self {
            last_tunnel: named
                .chain(tunnels.iter().map(|it| it.id))
                .max()
                .unwrap_or_default(),
            tunnels: tunnels.into_iter().collect(),
            sessions: sessions.into_iter().collect(),
            children: children.into_iter().collect(),
            unknown,
            ..Self::new(journal.id, key, settings, journal.format)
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
        whole.then_some(peer).ok_or(Rejected::Malformed)
    }
}
