//! Which of the peer's requests wait for the response to ours.
//!
//! To the peer that is only a slow network, where TEMPORARY_FAILURE would make Libreswan drop a
//! rekey, and obeying a Delete that overtook a response would leave us nothing to send on. It
//! cannot deadlock: in each case our own request is of a kind that the peer answers at once. If that
//! answer does not come, the wait ends after `Software::longest_deferral`.

use crate::ike::message::Contents;
use crate::ike::peer::Peer;
use crate::ike::quirks::{Quirk, Software};
use crate::ike::sa::{ChildSa, Health, Purpose, Session};
use crate::ike::{Time, timing};
use crate::wire::{Exchange, Header};

impl Peer {
    pub(super) fn must_wait(
        &self,
        session: &Session,
        header: Header,
        contents: &Contents,
        now: Time,
    ) -> bool {
        let on_current =
            (session.current()).is_some_and(|sa| sa.local_spi() == header.receiver_spi());
        match (header.exchange, session.purpose()) {
            (Exchange::INFORMATIONAL, ours) => {
                let rekeying =
                    matches!(ours, Some(Purpose::RekeyIke(_))) && session.rival().is_none();
                let mut deleted = contents
                    .deleted_children()
                    .map(|spi| self.children.named(session.id, spi));
                (on_current && rekeying && contents.deletes_ike())
                    || deleted.any(|child| self.awaits_successor(session, child, now))
            }
            (Exchange::CREATE_CHILD_SA, Some(ours)) if on_current => match ours {
                // Pluto 4.10 aborts if it has a request and a response of this kind in hand at
                // once, and no Libreswan compares nonces. Only ikeep defers, so these do answer.
                Purpose::Child(_) | Purpose::RekeyIke(_) | Purpose::CrossCheck(_)
                    if session.has(Quirk::CannotCrossExchanges) =>
                {
                    true
                }
                // Any other peer is told TEMPORARY_FAILURE at once (section 2.25.2).
                Purpose::Child(_) | Purpose::DeleteChildren(_) => {
                    contents.rekeys_ike() && session.detected.software != Software::Other
                }
                _ => false,
            },
            _ => false,
        }
    }

    /// Whether a child that the peer deletes is about to be replaced. One that we do not know may
    /// be that of the response on its way.
    fn awaits_successor(&self, session: &Session, child: Option<&ChildSa>, now: Time) -> bool {
        let Some(child) = child else {
            return matches!(session.purpose(), Some(Purpose::Child(_)));
        };
        // While we ask on another IKE SA, the peer's retransmission ends the wait.
        let heeded = self
            .sessions
            .iter()
            .filter(|it| it.id == session.id || it.is_answering());
        heeded
            .filter_map(|it| it.purpose()?.child())
            .any(|ours| ours.scope.tunnel == child.scope.tunnel)
            || (session.detected.software.is_ikeep() && self.has_only_broken_twins(child, now))
    }

    /// Whether the tunnel's other children are all broken at our end, while their IKE SAs may yet
    /// rekey them. The peer then deletes this child as a duplicate, though it is the only one that works.
    fn has_only_broken_twins(&self, child: &ChildSa, now: Time) -> bool {
        let all =
            (self.tunnels.get(child.scope.tunnel).into_iter()).flat_map(|it| self.children_of(it));
        let mut twins = all
            .filter(|(other, _)| other.inbound_spi != child.inbound_spi)
            .peekable();
        let may_mend = |on: &Session| match on.liveness.health {
            Health::Ignored { since } => now.since(since) < timing::IGNORED,
            Health::Answering => on.pending.rekeys.contains(&child.scope.tunnel),
            // While the peer speaks on it, only our request is being lost.
            Health::Silent => now.since(on.liveness.heard) < timing::IGNORED,
        };
        child.is_sending()
            && twins.peek().is_some()
            && twins.all(|(other, on)| other.is_broken() && on.id != child.session && may_mend(on))
    }
}
