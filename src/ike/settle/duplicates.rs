//! Clearing away children that duplicate each other, as after both ends initiated at once.
//!
//! Libreswan loses its policy when its newest child is deleted, whichever one its kernel sends on.
//! So the child that is kept must surely be the newest at its end too, or is rekeyed to become so.

use crate::ike::context::Context;
use crate::ike::peer::Peer;
use crate::ike::quirks::Quirk;
use crate::ike::sa::{ChildSa, ChildState, Purpose, Session, SessionId};
use crate::ike::timers::Wake;
use crate::ike::{Checked, Required};
use crate::ike::{Time, TunnelId, timing};
use crate::wire::EspSpi;

impl Peer {
    /// Follows the response to a request that was sent more than once. The peer may have made the
    /// child at any time since `first_sent`, and so before a duplicate that looks older to us.
    pub fn doubt_order(&mut self, repeated: &Purpose, first_sent: Time, cx: &Context) -> Checked {
        // It is not known when an earlier process first sent it.
        let inherited = first_sent <= cx.started;
        let child = repeated
            .child()
            .and_then(|it| self.children.get(it.inbound_spi));
        let Some((child, tunnel)) =
            child.and_then(|it| Some((it, self.tunnels.get(it.scope.tunnel)?)))
        else {
            return Ok(());
        };
        let is_elsewhere = |other: &&ChildSa| {
            let on = self.sessions.get(other.session);
            on.is_some_and(|it| it.id != child.session && it.has(Quirk::NewestChildOwnsPolicy))
        };
        // One that we have closed since counts too, for the peer's policy may go with it.
        let may_be_newer = (tunnel.unsaved.children.iter().chain(&tunnel.unsaved.closed))
            .filter_map(|spi| self.children.get(*spi))
            .filter(is_elsewhere)
            .any(|other| {
                // A confirmed child that was made before we asked is the older. To doubt that would
                // have two children rekeyed in turn for as long as the peer is slow to answer.
                let known_by = match other.confirmed {
                    true => other.created,
                    false => other.created + timing::CLEARLY_NEWER,
                };
                !matches!(other.state, ChildState::Superseded { .. })
                    && (inherited || known_by > first_sent)
            });
        if may_be_newer {
            self.children.edit(child.inbound_spi)?.rekey_now = true;
        }
        Ok(())
    }

    /// Comes before our request for a child. The peer may get the answer that made an unconfirmed
    /// child only after that request, and then holds the older child for its newest.
    pub fn doubt_unconfirmed(&mut self, tunnel: TunnelId, replaces: Option<EspSpi>) -> Checked {
        self.doubt(tunnel, |child| {
            !child.confirmed && Some(child.inbound_spi) != replaces
        })
    }

    /// Comes before we give up on a session. The peer may have granted the child that we asked for
    /// there, and then loses its policy with that child.
    pub(super) fn doubt_unanswered(&mut self, id: SessionId) -> Checked {
        match self.sessions.row(id)?.purpose().and_then(Purpose::child) {
            Some(request) => self.doubt(request.scope.tunnel, |_| true),
            None => Ok(()),
        }
    }

    pub(super) fn clear_duplicates(
        &mut self,
        tunnel_id: TunnelId,
        wake: &mut Wake,
        cx: &mut Context,
    ) -> Checked {
        let tunnel = self.tunnels.row(tunnel_id)?;
        if tunnel.unsaved.children.len() < 2 {
            return Ok(());
        }
        let active = || {
            self.children_of(tunnel)
                .filter(|(child, session)| child.is_active() && session.is_answering())
        };
        let twins = |of: &ChildSa| {
            active()
                .filter(|(child, _)| child.scope.selectors == of.scope.selectors)
                .collect::<Vec<_>>()
        };
        let Some(group) = active()
            .map(|(child, _)| twins(child))
            .find(|group| group.len() > 1)
        else {
            return Ok(());
        };
        let (newest, session) = *group.last().required()?;
        let ikeep = session.detected.software.is_ikeep();
        let is_futile = group.iter().all(|(_, on)| !on.is_outdated())
            && !wake.due(tunnel.unsaved.comebacks.tolerated_until());
        if !self.clears_duplicates_on(session) || is_futile {
            return Ok(());
        }

        // A child that we answered with is as old, to the peer, as the moment when it gets that
        // answer. If a later one is made before then, only a rekey settles which is the newest.
        let overtaken = (group.iter())
            .find(|(child, _)| !child.confirmed && child.inbound_spi != newest.inbound_spi)
            .filter(|(child, on)| on.has(Quirk::NewestChildOwnsPolicy) && !child.rekey_now);
        if let Some(spi) = overtaken.map(|(child, _)| child.inbound_spi) {
            self.children.edit(spi)?.rekey_now = true;
            return Ok(());
        }

        // A child whose rekey is not yet finished says too little about what the peer has.
        let unfinished = self.asked_for(tunnel).is_some()
            || self
                .children_of(tunnel)
                .any(|(child, _)| !child.is_active());
        let doubted = group
            .iter()
            .any(|(_, session)| session.liveness.challenge.is_some() || session.liveness.unproven);
        let settled = wake.due(newest.created.max(cx.started) + timing::DUPLICATES_SETTLE);
        if !settled || unfinished || doubted {
            return Ok(());
        }
        let merit = |(child, session): &&(&ChildSa, &Session)| {
            let gathered = ikeep.then_some(session.authenticated);
            (
                !session.is_outdated(),
                !child.is_broken(),
                !child.redundant,
                gathered,
                child.created,
            )
        };
        let (kept, _) = *group.iter().max_by_key(merit).required()?;
        let others = group
            .iter()
            .map(|(child, _)| child)
            .filter(|child| child.inbound_spi != kept.inbound_spi);
        // On one IKE SA such exchanges take turns, so both ends see them in the same order.
        let is_older = |other: &&ChildSa| match other.session == kept.session {
            true => other.created < kept.created,
            false => other.created + timing::CLEARLY_NEWER <= kept.created,
        };
        // Our Delete could overtake the answer that made a child, and another daemon would then take
        // the child up and send on it. A rekey shows whether it has the child, except on an IKE
        // SA that the peer has mixed up. A child whose place in the order is in doubt waits for its
        // rekey too.
        let can_ask =
            |it: &ChildSa| (self.sessions.get(it.session)).is_some_and(|on| !on.outdated.failing);
        let in_doubt = |it: &ChildSa| {
            !it.confirmed
                || (it.rekey_now && !it.redundant && session.has(Quirk::NewestChildOwnsPolicy))
        };
        if let Some(unknown) = others
            .clone()
            .find(|it| in_doubt(it) && !ikeep && can_ask(it))
        {
            if !unknown.rekey_now {
                self.children.edit(unknown.inbound_spi)?.rekey_now = true;
            }
            return Ok(());
        }
        // An ikeep that makes a further child may have given up sending on the one that we would keep.
        let is_overtaken = ikeep
            && others
                .clone()
                .any(|it| kept.created + timing::DUPLICATES_SETTLE <= it.created);
        let safe = kept.confirmed
            && !kept.is_broken()
            && !is_overtaken
            && (!session.has(Quirk::NewestChildOwnsPolicy)
                || (!kept.rekey_now && others.clone().all(is_older)));
        if safe {
            for spi in others.map(|other| other.inbound_spi).collect::<Vec<_>>() {
                self.close_child(spi, ChildState::Closing, Some("it was a duplicate"), cx);
            }
            (self.tunnels.edit_unsaved(tunnel_id)?.unsaved.comebacks).note_cleared(cx.now);
        } else if !kept.rekey_now {
            self.children.edit(kept.inbound_spi)?.rekey_now = true;
        }
        Ok(())
    }
}
