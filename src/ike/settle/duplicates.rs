//! Clearing away children that duplicate each other, as after both ends initiated at once.
//!
//! Libreswan sends only on its newest child, and loses its policy when that one is deleted. So a
//! child is kept that the peer is seen to send on, or that is surely the newest at its end too.
//! Failing both, the tunnel is idle, and a rekey makes one the newest at no cost.

use crate::ike::context::Context;
use crate::ike::peer::Peer;
use crate::ike::sa::{ChildSa, ChildState, Lineage};
use crate::ike::timers::Wake;
use crate::ike::{Subnets, timing};

impl Peer {
    /// `Some` if there are duplicates for us to clear away, now or later.
    pub(super) fn clear_duplicates(
        &mut self,
        subnets: Subnets,
        wake: &mut Wake,
        cx: &mut Context,
    ) -> Option<()> {
        let tunnel = self
            .tunnels
            .get(subnets)
            .filter(|tunnel| tunnel.live.children.len() > 1)?;
        let active = || {
            self.children_of(tunnel)
                .filter(|(child, lineage)| child.is_active() && lineage.is_answering())
        };
        let twins = |of: &ChildSa| {
            active()
                .filter(|(child, _)| child.subnets == of.subnets)
                .collect::<Vec<_>>()
        };
        let group = active()
            .map(|(child, _)| twins(child))
            .find(|group| group.len() > 1)?;
        let (newest, lineage) = *group.last()?;
        let ikeep = lineage.traits.ikeep;
        self.tidies(lineage).then_some(())?;

        // A child whose rekey is not yet finished says too little about what the peer has.
        let unfinished = self.asked_for(tunnel).is_some()
            || self
                .children_of(tunnel)
                .any(|(child, _)| !child.is_active());
        let doubted = group
            .iter()
            .any(|(_, lineage)| lineage.watch.challenge.is_some() || lineage.watch.unproven);
        if !wake.due(newest.created.max(cx.started) + timing::OBSERVE) || unfinished || doubted {
            return Some(());
        }
        let in_use = |child: &ChildSa| {
            child
                .meter
                .heard_after
                .filter(|after| !ikeep && *after > newest.created)
        };
        let merit = |(child, lineage): &&(&ChildSa, &Lineage)| {
            let gathered = ikeep.then_some(lineage.born);
            (
                !lineage.is_outdated(),
                !child.is_broken(),
                in_use(child),
                !child.redundant,
                gathered,
                child.created,
            )
        };
        let (kept, _) = *group.iter().max_by_key(merit)?;
        let others = group
            .iter()
            .map(|(child, _)| child)
            .filter(|child| child.inbound_spi != kept.inbound_spi);
        let surely_newest = others
            .clone()
            .all(|other| other.created + timing::CLEARLY_NEWER <= kept.created);
        let safe = kept.confirmed
            && !kept.is_broken()
            && (ikeep || surely_newest || in_use(kept).is_some());
        if safe {
            for spi in others.map(|other| other.inbound_spi).collect::<Vec<_>>() {
                self.close_child(spi, ChildState::Closing, Some("it was a duplicate"), cx);
            }
        } else if !kept.rekey_now {
            self.children.edit(kept.inbound_spi)?.rekey_now = true;
        }
        Some(())
    }
}
