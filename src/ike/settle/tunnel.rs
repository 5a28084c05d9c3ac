//! Which of a tunnel's children send. This is where make before break happens.

use super::claim::delivers;
use super::plan::{Job, Plan};
use crate::ike::context::Context;
use crate::ike::context::OrReport;
use crate::ike::outbox::Stage;
use crate::ike::peer::Peer;
use crate::ike::quirks::Quirk;
use crate::ike::sa::{ChildSa, ChildState, Session, Side};
use crate::ike::timers::Wake;
use crate::ike::tunnel::Standing;
use crate::ike::{Action, TunnelId, timing};
use crate::ike::{Checked, Required};
use crate::wire::EspSpi;

impl Peer {
    pub(super) fn settle_tunnel(&mut self, tunnel_id: TunnelId, cx: &mut Context) -> Checked {
        let mut wake = Wake::new(cx.now);
        // An exchange or a closed child can name a tunnel that has gone since.
        let Some(tunnel) = self.tunnels.get(tunnel_id) else {
            return Ok(());
        };
        if let Standing::Deleted { until } = tunnel.standing
            && wake.due(until)
        {
            return self.remove_tunnel(tunnel_id, cx);
        }
        if tunnel.is_bundle() && self.is_spent(tunnel, &mut wake) {
            return self.remove_tunnel(tunnel_id, cx);
        }
        self.take_steps(tunnel_id, &mut wake, cx).or_report(cx);
        cx.timers.set(
            (self.id, Some(tunnel_id)),
            &mut self.tunnels.edit_unsaved(tunnel_id)?.unsaved.timer,
            wake,
        );
        // Closing a child asked for another look, which the later steps have already had.
        self.agenda.mark_settled(tunnel_id);
        Ok(())
    }

    fn take_steps(&mut self, tunnel_id: TunnelId, wake: &mut Wake, cx: &mut Context) -> Checked {
        self.settle_bundles_of(tunnel_id, cx)?;
        self.close_unwanted(tunnel_id, wake, cx)?;
        self.close_needless(tunnel_id, wake, cx)?;
        self.clear_duplicates(tunnel_id, wake, cx)?;
        for spi in self
            .tunnels
            .row(tunnel_id)?
            .unsaved
            .children
            .clone()
            .into_iter()
            .rev()
        {
            self.start_sending(tunnel_id, spi, wake, cx)?;
        }
        for spi in self.tunnels.row(tunnel_id)?.unsaved.children.clone() {
            self.stop_replaced(tunnel_id, spi, cx)?;
        }
        if self.tunnels.row(tunnel_id)?.is_bundle() {
            self.inform_members(tunnel_id)?;
            let bundle = self.tunnels.row(tunnel_id)?;
            self.end_leftovers(bundle, self.service(bundle).sends, cx);
        } else {
            self.review_bundles_of(tunnel_id, cx)?;
            self.update_policies(tunnel_id, wake, cx)?;
            cx.settled.push((self.id, tunnel_id));
        }
        self.observe(tunnel_id, wake, cx)?;

        let plan = self.plan(self.tunnels.row(tunnel_id)?, wake, cx);
        (self.agenda).set_needs_ike_sa(tunnel_id, matches!(plan, Plan::NeedsIkeSa));
        if let Plan::Run(id, job) = plan {
            let pending = &mut self.sessions.edit_unsaved(id)?.pending;
            match job {
                Job::Create => pending.creates.insert(tunnel_id),
                Job::Rekey(_) => pending.rekeys.insert(tunnel_id),
            };
        }
        Ok(())
    }

    fn remove_tunnel(&mut self, tunnel_id: TunnelId, cx: &mut Context) -> Checked {
        for sa in self.leftovers(self.tunnels.row(tunnel_id)?, cx) {
            cx.leftovers.remove_sa(sa.id, Stage::Policies, &mut cx.out);
        }
        self.unlink_bundle(tunnel_id)?;
        let mut tunnel = self.tunnels.remove(tunnel_id).required()?;
        if let Some(bundle) = tunnel.bundle.take() {
            cx.policies.close_bundle(bundle.selectors, tunnel.reqid);
        } else {
            (cx.policies).release(tunnel.subnets, (self.id, tunnel_id), cx.now, &mut cx.out);
            cx.release_routing(tunnel.subnets, &tunnel.routing);
        }
        (tunnel.unsaved.bundles.iter()).try_for_each(|it| self.outdate_bundle(*it))?;
        // Where the policies stay for another tunnel, packets that are on their way still arrive.
        let succeeded = !cx.policies.claims(tunnel.subnets).is_empty();
        for spi in &tunnel.unsaved.children {
            match succeeded {
                true => self.close_child(*spi, ChildState::Closing, None, cx),
                false => self.cut_child(*spi, ChildState::Closing, None, cx),
            }
        }
        cx.timers.set(
            (self.id, Some(tunnel_id)),
            &mut tunnel.unsaved.timer,
            Wake::new(cx.now),
        );
        self.agenda.set_needs_ike_sa(tunnel_id, false);
        Ok(())
    }

    fn close_unwanted(
        &mut self,
        tunnel_id: TunnelId,
        wake: &mut Wake,
        cx: &mut Context,
    ) -> Checked {
        let tunnel = self.tunnels.row(tunnel_id)?;
        // Libreswan forgets a Delete that is unanswered when its IKE SA is rekeyed.
        let forgotten_at = |old: &ChildSa| {
            let mut children = self.children_of(tunnel);
            let (new, _) = children.find(|(new, session)| {
                new.succeeds(old)
                    && new.is_in_use()
                    && new.confirmed
                    && session.has(Quirk::DeletesLate)
            })?;
            Some(new.created.max(cx.started) + timing::LATE_DELETE_FORGOTTEN)
        };
        // On an IKE SA that the peer has mixed up, its Delete may never reach us.
        let has_moved_on = |old: &ChildSa, on: &Session| {
            on.outdated.failing
                && self.children_of(tunnel).any(|(new, session)| {
                    new.scope.selectors == old.scope.selectors
                        && new.confirmed
                        && delivers(new, session)
                        && !session.is_outdated()
                })
        };
        let unwanted = self
            .children_of(tunnel)
            .filter_map(|(child, on)| match child.state {
                _ if tunnel.down => Some((child.inbound_spi, "the connection was taken down")),
                _ if child.mode != tunnel.settings.mode => {
                    Some((child.inbound_spi, "the connection's mode was changed"))
                }
                _ if wake.due(child.expiry()) => Some((
                    child.inbound_spi,
                    "its lifetime is over, and no rekey has replaced it",
                )),
                ChildState::Superseded { until }
                    if has_moved_on(child, on)
                        || wake.due(forgotten_at(child).map_or(until, |at| at.min(until))) =>
                {
                    Some((
                        child.inbound_spi,
                        "the peer did not delete it after its rekey",
                    ))
                }
                _ => None,
            });
        for (spi, why) in unwanted.collect::<Vec<_>>() {
            self.close_child(spi, ChildState::Closing, Some(why), cx);
        }
        Ok(())
    }

    /// Installs a held outbound SA once the peer can receive it, or when there is nothing else.
    fn start_sending(
        &mut self,
        tunnel_id: TunnelId,
        spi: EspSpi,
        wake: &mut Wake,
        cx: &mut Context,
    ) -> Checked {
        let (tunnel, child) = (self.tunnels.row(tunnel_id)?, self.children.row(spi)?);
        let overlaps = |(other, _): &(&ChildSa, &Session)| {
            other.inbound_spi != spi && other.scope.selectors.overlaps(&child.scope.selectors)
        };
        let siblings = || self.children_of(tunnel).filter(overlaps);
        let redundant =
            child.redundant && siblings().any(|(other, _)| other.is_active() && !other.redundant);
        let neighbours = match child.is_held() && !child.confirmed {
            true => self.overlapping(tunnel),
            false => Vec::new(),
        };
        let others = || {
            siblings().chain(
                neighbours
                    .iter()
                    .flat_map(|it| self.children_of(it))
                    .filter(overlaps),
            )
        };
        // Until a collision is decided, it is not known which of its two children will stay.
        let contested = self
            .asked_for(tunnel)
            .is_some_and(|request| request.rival.is_some());
        let served = others().any(|(other, session)| delivers(other, session));
        let ready = child.is_held()
            && !redundant
            && match served {
                true => child.confirmed && !contested,
                false if child.confirmed => true,
                // A leftover may still work, or an SA that the peer only seems to have lost,
                // or one that is about to be installed.
                false => {
                    let leftovers = self.leftovers(tunnel, cx);
                    let usable = |it: &ChildSa| {
                        it.is_sending() || (it.is_held() && it.confirmed && !it.redundant)
                    };
                    let session = self.sessions.row(child.session)?;
                    let has_older =
                        others().any(|(other, on)| usable(other) && !on.liveness.disowned);
                    let patience = match (has_older, session.detected.software.is_ikeep()) {
                        // An ikeep that has an older child too sends a request as soon as it has the new one.
                        (true, true) => timing::CHILD_KNOWN_TO_IKEEP,
                        (false, false) => timing::LEFTOVER_PATIENCE,
                        _ => timing::CHILD_CONFIRMATION,
                    };
                    !(has_older || leftovers.iter().any(|sa| tunnel.is_outbound(sa)))
                        || (session.is_answering() && wake.due(child.created + patience))
                }
            };
        if child.redundant != redundant {
            self.children.edit(spi)?.redundant = redundant;
        }
        if ready {
            self.children.edit(spi)?.install(Side::Outbound, cx);
        }
        Ok(())
    }

    /// Of two outbound SAs the kernel may use either, so one that must not be used has to go.
    fn stop_replaced(&mut self, tunnel_id: TunnelId, spi: EspSpi, cx: &mut Context) -> Checked {
        let (tunnel, child) = (self.tunnels.row(tunnel_id)?, self.children.row(spi)?);
        let ignored = self.sessions.row(child.session)?.is_ignored();
        let replaces = |(other, session): (&ChildSa, &Session)| {
            (other.succeeds(child)
                || (ignored && other.scope.selectors.overlaps(&child.scope.selectors)))
                && delivers(other, session)
        };
        if child.is_sending() && self.children_of(tunnel).any(replaces) {
            self.children.edit(spi)?.stop_sending(cx);
        }
        Ok(())
    }

    /// Reads the counters closely while a child waits for the peer's first packet on it.
    fn observe(&mut self, tunnel_id: TunnelId, wake: &mut Wake, cx: &mut Context) -> Checked {
        let children = self.children_of(self.tunnels.row(tunnel_id)?);
        let waiting = children
            .clone()
            .any(|(child, _)| child.is_held() && !child.confirmed);
        let ids: Vec<_> = children
            .take_while(|_| waiting)
            .flat_map(|(child, _)| child.kernel_ids())
            .collect();
        let (next, later) = (
            &mut self.tunnels.edit_unsaved(tunnel_id)?.unsaved.next_measure,
            cx.now + timing::MEASURE_CLOSELY,
        );
        if ids.is_empty() {
            *next = None;
        } else if wake.tick(next.get_or_insert(later), later) {
            cx.out.push(Stage::Report, Action::Measure(ids));
        }
        Ok(())
    }
}
