//! What the kernel says: events, which are hints, and counters and dumps, which are the truth.

use super::Engine;
use crate::ike::context::Context;
use crate::ike::context::OrReport;
use crate::ike::outbox::Stage;
use crate::ike::peer::Peer;
use crate::ike::sa::{EspSa, Session, Side};
use crate::ike::{
    Action, Dump, EventKind, FoundSa, KernelEvent, KernelOp, Reqid, SaId, Subnets, Time, Usage,
    timing,
};
use crate::ike::{Checked, Required};
use crate::wire::EspSpi;

impl Engine {
    pub(super) fn on_kernel_event(&mut self, event: KernelEvent) -> Checked {
        match event {
            KernelEvent::Acquire { policy, packet } => {
                let subnets = policy.subnets();
                for (id, tunnel_id) in self.cx.policies.claimants(subnets).collect::<Vec<_>>() {
                    let peer = self.peers.touch_tunnel(id, tunnel_id)?;
                    let tunnel = peer.tunnels.row(tunnel_id)?;
                    let (is_served, in_gap) =
                        (peer.is_served(tunnel), peer.gap(tunnel, packet).is_some());
                    // The gateway's peer has the very same subnets, and needs no hint.
                    let is_hint = in_gap || (!is_served && tunnel.is_configured());
                    let unsaved = &mut peer.tunnels.edit_unsaved(tunnel_id)?.unsaved;
                    (unsaved.demanded, unsaved.trigger) =
                        (!is_served, is_hint.then(|| Box::new(packet)));
                    if is_served {
                        self.audit_by(self.cx.now + timing::AUDIT_AFTER_CHANGE);
                    }
                }
            }
            KernelEvent::PolicyGone(policy) => {
                self.cx.policies.note_removed(policy);
                self.touch_claimants(policy.subnets());
            }
            KernelEvent::PoliciesFlushed => {
                for subnets in self.cx.policies.note_flush() {
                    self.touch_claimants(subnets);
                }
            }
            KernelEvent::Worn(sa) => {
                if self.cx.sa_owners.contains_key(&sa) {
                    self.cx.out.push(Stage::Report, Action::Measure(vec![sa]));
                }
            }
            KernelEvent::Moved { sa, from } => {
                if let Some(&(id, spi)) = self.cx.sa_owners.get(&sa) {
                    let peer = self.peers.touch(id).required()?;
                    peer.on_esp_moved(peer.children.row(spi)?.session, from);
                }
            }
            KernelEvent::Lost => self.dump_wanted = true,
            KernelEvent::LinksChanged if self.cx.interfaces.is_empty() => {}
            KernelEvent::Changed | KernelEvent::LinksChanged => {
                self.audit_by(self.cx.now + timing::AUDIT_AFTER_CHANGE)
            }
        }
        Ok(())
    }

    /// A status reads all counters at once, so a peer is settled only if something follows.
    pub(super) fn on_usage(&mut self, sa: SaId, usage: Option<Usage>) -> Checked {
        let Some(&(id, spi)) = self.cx.sa_owners.get(&sa) else {
            return Ok(());
        };
        let peer = self.peers.all.get_mut(&id).required()?;
        let child = peer.children.row(spi)?;
        let side = child.side_of(sa);
        let missing = usage.is_none() && child.esp_sa(side).in_kernel();
        if peer.read_usage(spi, side, usage.unwrap_or_default(), &self.cx)? {
            self.peers.touch(id);
        }
        if missing {
            self.audit_by(self.cx.now + timing::AUDIT_AFTER_CHANGE);
        }
        Ok(())
    }

    pub(super) fn reconcile(&mut self, dump: Dump) {
        self.refusals.try_again();
        self.forget_vanished_formers();
        self.cx.interfaces.reconcile(&dump.interfaces);
        let mut sas = Vec::from_iter(dump.sas.iter().map(|sa| (sa.id, Some(sa))));
        sas.sort_unstable_by_key(|(id, _)| *id);
        for (id, peer) in &mut self.peers.all {
            self.peers.working_on = Some(*id);
            for spi in peer.children.ids() {
                for side in Side::BOTH {
                    if peer
                        .reconcile_esp_sa(spi, side, &mut sas, &mut self.cx)
                        .or_report(&mut self.cx)
                        == Some(true)
                    {
                        self.peers.touched.insert(*id);
                    }
                }
            }
        }
        let (changed, policies) = self.cx.policies.reconcile(dump.policies, self.cx.now);
        for subnets in changed {
            self.touch_claimants(subnets);
        }
        let mut reqids: Vec<_> = self.cx.leftovers.reqids().collect();
        let sas = sas.into_iter().filter_map(|(id, sa)| Some((id, *sa?)));
        (self.cx.leftovers).replace(sas, policies, self.cx.role, self.cx.now);
        self.cx.leftovers.other_daemon = dump.other_daemon;
        let claimed = |reqid| self.cx.policies.subnets(reqid).is_some();
        self.cx.leftovers.expire_unused(claimed, self.cx.now);
        reqids.extend(self.cx.leftovers.reqids());
        self.touch_reqids(reqids);
    }

    pub(super) fn expire_leftovers(&mut self, by: Time) {
        let reqids = self.cx.leftovers.expire(by, &mut self.cx.out);
        self.touch_reqids(reqids);
    }

    pub(super) fn touch_claimants(&mut self, subnets: Subnets) {
        for (id, tunnel) in self.cx.policies.claimants(subnets).collect::<Vec<_>>() {
            self.peers.touch_tunnel(id, tunnel).or_report(&mut self.cx);
        }
    }

    fn touch_reqids(&mut self, reqids: Vec<Reqid>) {
        for reqid in reqids {
            if let Some(subnets) = self.cx.policies.subnets(reqid) {
                self.touch_claimants(subnets);
            }
        }
    }
}

impl Peer {
    /// Returns whether the peer has to be settled.
    fn read_usage(&mut self, spi: EspSpi, side: Side, usage: Usage, cx: &Context) -> Checked<bool> {
        let counted_under = self.counted_under(self.children.row(spi)?);
        let child = self.children.edit_unsaved(spi)?;
        let (new, heard_after) = child.meter.read(side, usage, cx.now);
        if let Ok(unsaved) = self
            .tunnels
            .edit_unsaved(counted_under)
            .map(|tunnel| &mut tunnel.unsaved)
        {
            let total = if side == Side::Inbound {
                &mut unsaved.total_in
            } else {
                &mut unsaved.total_out
            };
            *total = Usage {
                bytes: total.bytes.saturating_add(new.bytes),
                packets: total.packets.saturating_add(new.packets),
                sequence: 0,
            };
        }
        let Ok(Session { liveness, .. }) = self.sessions.edit_unsaved(child.session) else {
            // A closed child can outlast its session.
            return Ok(false);
        };
        liveness.life = liveness.life.max(heard_after.unwrap_or_default());
        let awaited = std::mem::take(&mut liveness.measuring);
        if awaited {
            liveness.measured = cx.now;
        }
        let calls_for_probe = awaited && liveness.is_quiet(&self.settings);
        // A peer that sends on a child has installed it.
        let confirms = !child.confirmed && child.meter.inbound.packets > 0;
        let matters = child.is_in_use() && (confirms || child.is_worn());
        if matters {
            self.agenda.unsettle(child.scope.tunnel);
            self.children.edit(spi)?.confirmed |= confirms;
        }
        Ok(calls_for_probe || matters)
    }

    /// Takes the SA out of `found`, which is sorted, and returns whether the peer has to be settled.
    fn reconcile_esp_sa(
        &mut self,
        spi: EspSpi,
        side: Side,
        found: &mut [(SaId, Option<&FoundSa>)],
        cx: &mut Context,
    ) -> Checked<bool> {
        let child = self.children.row(spi)?;
        let id = child.sa_id(side);
        let position = found.binary_search_by_key(&id, |(id, _)| *id).ok();
        let sa = position.and_then(|it| found.get_mut(it)?.1.take_if(|sa| sa.reqid == child.reqid));
        match (child.esp_sa(side), sa) {
            (EspSa::Held(_), _) | (EspSa::Gone, None) => return Ok(false),
            // The last process died between saving and removing it.
            (EspSa::Gone, Some(_)) => cx.out.kernel(Stage::Break, KernelOp::RemoveSa(id)),
            (EspSa::Installed | EspSa::Installing(_), Some(sa)) => {
                let unconfirmed = matches!(child.esp_sa(side), EspSa::Installing(_));
                if sa.encapsulation != child.kernel_sa(side).encapsulation {
                    child.update_ports(side, cx);
                }
                if !unconfirmed {
                    return self.read_usage(spi, side, sa.usage, cx);
                }
                self.children.edit(spi)?;
            }
            // It was probably never installed. In case it was, its keys are replaced at once.
            (EspSa::Installing(_), None) => {
                let child = self.children.edit(spi)?;
                child.install(side, cx);
                child.rekey_now = true;
            }
            (EspSa::Installed, None) => {
                let child = self.children.edit(spi)?;
                let first = !child.is_broken() && child.is_active();
                *child.esp_sa_mut(side) = EspSa::Gone;
                self.agenda.unsettle(child.scope.tunnel);
                if first {
                    let why = "the kernel no longer has it, so it is negotiated again";
                    cx.out.report(
                        self.tunnels.row(child.scope.tunnel)?.name(),
                        EventKind::ChildClosed { inbound: spi, why },
                    );
                }
            }
        }
        Ok(true)
    }
}
