//! The next exchange that a tunnel needs.

use crate::ike::context::Context;
use crate::ike::peer::Peer;
use crate::ike::proposals::EspTerms;
use crate::ike::quirks::Quirk;
use crate::ike::sa::{ChildRequest, ChildSa, Session, SessionId};
use crate::ike::timers::Wake;
use crate::ike::tunnel::Tunnel;
use crate::ike::{Time, timing};
use crate::wire::EspSpi;

pub enum Job {
    Create,
    Rekey(EspSpi),
}

pub enum Plan {
    Nothing,
    Run(SessionId, Job),
    NeedsIkeSa,
}

impl Peer {
    /// Our unanswered request about this tunnel.
    pub(super) fn asked_for(&self, tunnel: &Tunnel) -> Option<&ChildRequest> {
        let heeded = self.sessions.iter().filter(|session| !session.is_ignored());
        heeded
            .filter_map(|session| session.purpose()?.child())
            .find(|request| request.scope.tunnel == tunnel.id)
    }

    /// Whether the session's children are to be replaced by ones on `best`.
    fn is_bettered(&self, session: &Session, best: Option<&Session>) -> bool {
        // Between two ikeeps, children are also gathered on one IKE SA, so that the others can go.
        let gathers = || {
            session.detected.software.is_ikeep()
                && session.is_answering()
                && self.clears_duplicates_on(session)
        };
        (session.is_outdated() && self.needs_another(session))
            || best.is_some_and(|best| {
                !best.is_outdated()
                    && (session.is_outdated() || (best.id != session.id && gathers()))
            })
    }

    /// The tunnel's own children that need no replacement.
    pub(super) fn lasting_children<'a>(
        &'a self,
        tunnel: &'a Tunnel,
    ) -> impl Iterator<Item = (&'a ChildSa, &'a Session)> {
        let best = self.best_session_for(tunnel);
        self.children_of(tunnel).filter(move |(child, session)| {
            child.is_active()
                && !session.is_ignored()
                && !tunnel.is_stale()
                && !self.is_bettered(session, best)
        })
    }

    /// Whether it has such a child, or one of its bundles has.
    pub fn is_covered(&self, tunnel: &Tunnel) -> bool {
        (self.carriers(tunnel)).any(|it| self.lasting_children(it).next().is_some())
    }

    /// It is for its members to ask for a bundle's new children.
    fn needs_child(&self, tunnel: &Tunnel, cx: &Context) -> bool {
        let has_gap =
            (tunnel.unsaved.trigger.as_deref()).is_some_and(|it| self.gap(tunnel, *it).is_some());
        let had_one = || self.is_served(tunnel) || !self.leftovers(tunnel, cx).is_empty();
        let is_wanted = || tunnel.keep_up || tunnel.unsaved.demanded || had_one();
        !tunnel.is_bundle() && (has_gap || (!self.is_covered(tunnel) && is_wanted()))
    }

    pub(super) fn plan(&self, tunnel: &Tunnel, wake: &mut Wake, cx: &Context) -> Plan {
        if !tunnel.is_enabled() {
            return Plan::Nothing;
        }
        let (best, needs_child) = (self.best_session_for(tunnel), self.needs_child(tunnel, cx));
        let usable = self
            .children_of(tunnel)
            .filter(|(child, session)| child.is_active() && !session.is_ignored());
        match best {
            // A further IKE SA may fail to bring the child too, so it waits as a further request would.
            None if needs_child
                && (!self
                    .sessions
                    .iter()
                    .any(|it| it.is_full() && it.is_answering())
                    || wake.due(tunnel.unsaved.create_retry.until)) =>
            {
                return Plan::NeedsIkeSa;
            }
            _ if self.asked_for(tunnel).is_some() => return Plan::Nothing,
            Some(best) if needs_child && wake.due(tunnel.unsaved.create_retry.until) => {
                return Plan::Run(best.id, Job::Create);
            }
            _ => {}
        }
        let mut rekeyable = usable.filter(|(child, _)| !child.redundant);
        let delete_due = self
            .children_of(tunnel)
            .any(|(child, _)| child.is_in_use() && !child.is_active());
        let due = rekeyable
            .find(|(child, session)| wake.due(rekey_time(tunnel, child, session, delete_due, cx)));
        due.map_or(Plan::Nothing, |(child, session)| {
            Plan::Run(session.id, Job::Rekey(child.inbound_spi))
        })
    }
}

/// `delete_due`: the peer has rekeyed one of the tunnel's children and has yet to delete it.
fn rekey_time(
    tunnel: &Tunnel,
    child: &ChildSa,
    session: &Session,
    delete_due: bool,
    cx: &Context,
) -> Time {
    let moved = child.path.remote.ip() != session.path.remote.ip();
    let unfit = moved || !EspTerms::new(&tunnel.settings).allows(child.suite);
    let wanted = if unfit {
        child.created
    } else {
        child.rekey_time(tunnel.settings.lifetime)
    };
    let answered = child.created.max(cx.started);
    // A peer that has stopped resending may never have got our answer. A rekey finds that out
    // before the old child is deleted.
    let wanted = match delete_due && !child.confirmed && session.has(Quirk::StopsResending) {
        true => wanted.min(answered + timing::UNCONFIRMED_CHILD),
        false => wanted,
    };
    // The peer may keep the child on another IKE SA, and its CHILD_SA_NOT_FOUND would then close
    // a child that works. The new IKE SA that is on its way replaces the child anyway.
    let wanted = match session.outdated.since {
        Some(since) if session.outdated.failing && !child.is_broken() => {
            wanted.max(since + timing::HOLD)
        }
        _ => wanted,
    };
    let known = if delete_due && session.has(Quirk::DeletesLate) {
        // Libreswan's Delete follows after a second, and must not find it busy with our request.
        answered + timing::LATE_DELETE
    } else if child.confirmed {
        child.created
    } else {
        // Our response needs time to reach the peer.
        answered + timing::RESPONSE_TRANSIT
    };
    wanted.max(known).max(tunnel.unsaved.rekey_retry.until)
}
