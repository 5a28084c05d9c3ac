//! A bundle's life, and the children that another tunnel's children have made needless.

use super::claim::delivers;
use crate::ike::context::Context;
use crate::ike::peer::Peer;
use crate::ike::sa::{ChildSa, ChildState, Session};
use crate::ike::timers::Wake;
use crate::ike::tunnel::Tunnel;
use crate::ike::{Checked, Required, Time, TunnelId, timing};

impl Peer {
    /// Whether it has no member left, or no child that takes packets.
    pub(super) fn is_spent(&self, bundle: &Tunnel, wake: &mut Wake) -> bool {
        // Members go in order, so the search for one that is left starts from the end.
        self.members(bundle).next_back().is_none() || !self.receives(bundle, wake)
    }

    /// Has the members settled, if what the bundle does for them has changed. They can be thousands,
    /// and a rekey changes nothing for them.
    pub(super) fn inform_members(&mut self, id: TunnelId) -> Checked {
        let service = self.service(self.tunnels.row(id)?);
        if service.gateways != self.tunnels.row(id)?.gateways {
            self.tunnels.edit(id)?.gateways = service.gateways;
        }
        let bundle = self.tunnels.edit_unsaved(id)?.bundle.as_mut().required()?;
        if std::mem::replace(&mut bundle.service, service) != service {
            (bundle.members.iter()).for_each(|member| self.agenda.unsettle(*member));
        }
        Ok(())
    }

    /// Comes before a member is settled, whose policies must not follow a bundle's passing state.
    pub(super) fn settle_bundles_of(&mut self, id: TunnelId, cx: &mut Context) -> Checked {
        for bundle in self.tunnels.row(id)?.unsaved.bundles.clone() {
            let (member, carrier) = (self.tunnels.row(id)?, self.tunnels.row(bundle)?);
            let differs = member.settings != carrier.settings;
            if (differs || member.down) && !carrier.is_stale() {
                self.outdate_bundle(bundle)?;
            }
            if differs {
                self.tunnels.edit(bundle)?.settings = self.tunnels.row(id)?.settings.clone();
            }
            if self.agenda.mark_settled(bundle) {
                self.settle_tunnel(bundle, cx)?;
            }
        }
        Ok(())
    }

    /// Comes once a member's own children send, since they may be what its bundles wait for.
    pub(super) fn review_bundles_of(&mut self, id: TunnelId, cx: &mut Context) -> Checked {
        let member = self.tunnels.row(id)?;
        let in_use = self
            .carriers(member)
            .filter(|it| !it.unsaved.children.is_empty());
        if in_use.count() > 1 {
            for bundle in member.unsaved.bundles.clone() {
                self.settle_tunnel(bundle, cx)?;
            }
        }
        Ok(())
    }

    /// Closes the children whose traffic other tunnels' children carry for good: those that were to be
    /// replaced, and those within a wider one.
    pub(super) fn close_needless(
        &mut self,
        id: TunnelId,
        wake: &mut Wake,
        cx: &mut Context,
    ) -> Checked {
        let tunnel = self.tunnels.row(id)?;
        if !tunnel.is_bundle() && tunnel.unsaved.bundles.is_empty() {
            return Ok(());
        }
        let mut needless = Vec::new();
        for (child, session) in self.children_of(tunnel) {
            let lasts = self
                .lasting_children(tunnel)
                .any(|(it, _)| it.inbound_spi == child.inbound_spi);
            // Our Delete must not overtake the answer that made the child.
            let can_go = child.is_active() && child.confirmed && session.is_answering();
            if !can_go || (lasts && !self.clears_duplicates_on(session)) {
                continue;
            }
            let Some(replaced) = self.replaced_since(tunnel, child, lasts) else {
                // A stand-in that is being rekeyed does not count, and tells no other bundle when it does.
                if !lasts {
                    wake.due((cx.now + timing::DUPLICATES_SETTLE).coarse());
                }
                continue;
            };
            // The peer may have made a new child because it is about to delete the others.
            let since = if lasts {
                replaced.max(cx.started)
            } else {
                child.created
            };
            let is_between_ikeeps = !lasts && session.detected.software.is_ikeep();
            if wake.due(since + timing::DUPLICATES_SETTLE)
                && (is_between_ikeeps || wake.due(tunnel.unsaved.comebacks.tolerated_until()))
            {
                needless.push(child.inbound_spi);
            }
        }
        for spi in needless {
            self.close_child(
                spi,
                ChildState::Closing,
                Some("other child SAs carry its subnets"),
                cx,
            );
            (self.tunnels.edit_unsaved(id)?.unsaved.comebacks).note_cleared(cx.now);
        }
        Ok(())
    }

    /// When the last of the children was made that now do all this one's work, if there are such.
    fn replaced_since(&self, home: &Tunnel, child: &ChildSa, only_by_wider: bool) -> Option<Time> {
        let ours = &child.scope.selectors;
        let stand_in = |member: &Tunnel| {
            let part = ours.within(member.subnets)?;
            let does_it = |(other, on): &(&ChildSa, &Session)| {
                let theirs = &other.scope.selectors;
                other.confirmed
                    && on.is_answering()
                    && delivers(other, on)
                    && !other.is_broken()
                    && match only_by_wider {
                        true => theirs.contains(ours) && !ours.contains(theirs),
                        false => theirs.contains(&part),
                    }
            };
            // The kernel may send on any of a tunnel's children, so the peer must have them all.
            let others = self
                .carriers(member)
                .filter(|it| it.id != home.id && self.service(it).confirmed);
            let (found, _) = others
                .flat_map(|it| self.lasting_children(it))
                .find(does_it)?;
            Some(found.created)
        };
        let own = Some(home).filter(|it| !it.is_bundle());
        // One wider child does for all members, and others come in the members' order.
        let pairs = (own.into_iter().chain(self.members(home).rev())).take(if only_by_wider {
            1
        } else {
            usize::MAX
        });
        pairs
            .map(stand_in)
            .try_fold(child.created, |latest, made| Some(latest.max(made?)))
    }
}
