//! What a tunnel wants of its policies: the SAs that they lead to, and those that they take packets from.

use crate::ike::context::Context;
use crate::ike::outbox::Stage;
use crate::ike::peer::Peer;
use crate::ike::sa::{ChildSa, ChildState, Session};
use crate::ike::spd::Claim;
use crate::ike::timers::Wake;
use crate::ike::tunnel::{Service, Tunnel};
use crate::ike::{Checked, FoundSa, Gateways, TunnelId, Wrapping, timing};

impl Tunnel {
    pub(super) fn is_outbound(&self, sa: &FoundSa) -> bool {
        self.gateways
            .is_none_or(|gateways| sa.id.destination != gateways.local)
    }
}

/// Whether what is sent on the child can be expected to arrive.
pub(super) fn delivers(child: &ChildSa, session: &Session) -> bool {
    child.is_sending()
        && !session.is_ignored()
        && child.path.remote.ip() == session.path.remote.ip()
}

fn is_answered((child, session): &(&ChildSa, &Session)) -> bool {
    delivers(child, session) && !child.is_broken() && session.is_answering()
}

impl Peer {
    /// The SAs from before this tunnel's saved state, which forward until a child replaces them.
    pub(super) fn leftovers(&self, tunnel: &Tunnel, cx: &Context) -> Vec<FoundSa> {
        if cx.leftovers.with_reqid(tunnel.reqid).next().is_none() {
            return Vec::new();
        }
        cx.leftovers.of_tunnel(
            tunnel.reqid,
            tunnel.gateways,
            !tunnel.is_bundle() && cx.policies.claimants(tunnel.subnets).count() <= 1,
        )
    }

    /// Gives the tunnel's leftovers their time, which is short once a child is `sending`.
    pub(super) fn end_leftovers(&self, tunnel: &Tunnel, sending: bool, cx: &mut Context) {
        for sa in self.leftovers(tunnel, cx) {
            match sending || tunnel.down {
                true if tunnel.is_outbound(&sa) => {
                    cx.leftovers.remove_sa(sa.id, Stage::Break, &mut cx.out)
                }
                true => (cx.leftovers).expire_by(sa.id, cx.now + timing::LEFTOVER_LINGER),
                false => cx.leftovers.expire_by(sa.id, cx.now + timing::LEFTOVER),
            }
        }
    }

    /// The child that decides where the tunnel's traffic goes.
    fn newest_sending<'a>(&'a self, tunnel: &'a Tunnel) -> Option<&'a ChildSa> {
        let sending = self
            .children_of(tunnel)
            .filter(|(child, _)| child.is_sending());
        let newest =
            sending.max_by_key(|(child, session)| (delivers(child, session), child.created));
        newest.map(|(child, _)| child)
    }

    /// Whether one of its own children takes packets, as a closed one still does for a while.
    pub(super) fn receives(&self, tunnel: &Tunnel, wake: &mut Wake) -> bool {
        let mut closed = (tunnel.unsaved.closed.iter()).filter_map(|spi| self.children.get(*spi));
        let lingers = |child: &ChildSa| {
            child.inbound.in_kernel()
                && !matches!(child.state, ChildState::Closed { until } if wake.due(until))
        };
        !tunnel.unsaved.children.is_empty() || closed.any(lingers)
    }

    pub(super) fn service(&self, tunnel: &Tunnel) -> Service {
        let children = || self.children_of(tunnel);
        let newest = self.newest_sending(tunnel);
        Service {
            in_use: !tunnel.unsaved.children.is_empty(),
            has_outbound: newest.is_some(),
            sends: children().any(|(child, on)| delivers(child, on)),
            answered: children().any(|it| is_answered(&it)),
            // Of two outbound SAs the kernel may use either.
            confirmed: children().any(|it| is_answered(&it))
                && children().all(|(child, _)| child.confirmed || !child.is_sending()),
            lasting: self.lasting_children(tunnel).next().is_some(),
            gateways: newest.map(|it| Gateways::from(it.path)).or(tunnel.gateways),
        }
    }

    /// Of a tunnel and its bundles, the one whose children get its traffic.
    pub fn best_carrier<'a>(&'a self, tunnel: &'a Tunnel) -> &'a Tunnel {
        let rank = |it: &&Tunnel| {
            let service = self.service(it);
            let width = it.bundle.as_ref().map_or(0, |it| it.members.len());
            let works = (
                service.confirmed,
                service.answered,
                service.sends,
                service.has_outbound,
                service.in_use,
            );
            (
                works,
                service.lasting,
                service.in_use.then_some(width),
                !it.is_bundle(),
            )
        };
        match tunnel.unsaved.bundles.is_empty() {
            true => tunnel,
            false => self.carriers(tunnel).max_by_key(rank).unwrap_or(tunnel),
        }
    }

    pub fn claim(&self, tunnel: &Tunnel, wake: &mut Wake, cx: &Context) -> Claim {
        let carrier = self.best_carrier(tunnel);
        let children = || self.children_of(carrier);
        let mut receiving = self
            .carriers(tunnel)
            .filter(|it| self.receives(it, wake) || !self.leftovers(it, cx).is_empty());
        let inbound = match (receiving.next(), receiving.next()) {
            (Some(_), Some(_)) => Some(Claim::SEVERAL),
            (first, _) => first.map(|it| it.reqid),
        };
        // A resumed session counts as answering before it has been heard.
        let mut is_proven = |(child, on): (&ChildSa, &Session)| {
            on.liveness.heard > cx.started
                && (child.confirmed || wake.due(child.created + timing::CHILD_CONFIRMATION))
        };
        let gateways = self
            .newest_sending(carrier)
            .map(|it| Gateways::from(it.path));
        Claim {
            place: (self.id, tunnel.id),
            routed: tunnel.routed,
            reqid: carrier.reqid,
            mode: tunnel.settings.mode,
            inbound,
            gateways: gateways.or(tunnel.gateways),
            local: self.key.local,
            sending: children().any(|(child, on)| delivers(child, on)),
            answered: children()
                .filter(is_answered)
                .map(|(_, on)| on.liveness.heard)
                .max(),
            proven: self.has_rival(tunnel, cx)
                && children().filter(is_answered).any(&mut is_proven),
            priority: tunnel.routing.priority,
            demand: tunnel.demand(),
            configured: tunnel.is_configured(),
        }
    }

    /// Whether a file has another peer for the same subnets.
    fn has_rival(&self, tunnel: &Tunnel, cx: &Context) -> bool {
        tunnel.is_configured() && cx.policies.claims(tunnel.subnets).len() > 1
    }

    /// Points the policies at the newest child that sends, and clears away what it has replaced.
    pub(super) fn update_policies(
        &mut self,
        tunnel_id: TunnelId,
        wake: &mut Wake,
        cx: &mut Context,
    ) -> Checked {
        let tunnel = self.tunnels.row(tunnel_id)?;
        let claim = self.claim(tunnel, wake, cx);
        self.end_leftovers(tunnel, claim.sending, cx);
        if let Some(interface) = tunnel.subnets.interface
            && let Some(child) = self.newest_sending(self.best_carrier(tunnel))
        {
            let wrapping = Wrapping {
                gateways: child.path.into(),
                encapsulated: child.encapsulated,
                protection: child.suite.protection,
            };
            cx.interfaces.note_wrapping(interface, wrapping);
        }
        cx.policies.claim(tunnel.subnets, claim);
        let event = cx.policies.apply(tunnel.subnets, wake, cx.now, &mut cx.out);
        // Whether whack's policies stay, or come back, depends on whether the peer still answers. So
        // does whether a preferred peer gets the traffic back after a resume.
        let (withdrawn, has_rival) = (
            cx.policies.withdrawn_at(tunnel.subnets),
            self.has_rival(tunnel, cx),
        );
        let awaited = withdrawn
            .filter(|_| !claim.configured)
            .or(has_rival.then_some(cx.started));
        let sessions = Vec::from_iter(self.serving(tunnel).map(|(_, session)| session.id));
        let is_repaired = !claim.configured && event.is_some();
        if let Some(event) = event {
            cx.out.report(tunnel.name(), event);
        }
        if claim.gateways != tunnel.gateways {
            self.tunnels.edit(tunnel_id)?.gateways = claim.gateways;
        }
        for id in sessions {
            let liveness = &mut self.sessions.edit_unsaved(id)?.liveness;
            liveness.has_spare |= has_rival;
            if is_repaired || awaited.is_some_and(|since| liveness.heard <= since) {
                liveness.probe_wanted = true;
                liveness.unproven |= awaited.is_some();
            }
        }
        Ok(())
    }
}
