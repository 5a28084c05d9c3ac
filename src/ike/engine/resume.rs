//! From saved records and a kernel dump to a running engine.

use std::collections::BTreeSet;

use super::directory::Directory;
use super::{Engine, Peers, Start};
use crate::ike::Role;
use crate::ike::context::Context;
use crate::ike::context::OrReport;
use crate::ike::peer::Peer;
use crate::ike::sa::{EspSa, Liveness, Meter, Purpose, Side};
use crate::ike::timers::Wake;
use crate::ike::tunnel::Tunnel;
use crate::ike::{JournalId, Rejected, Time};

impl Engine {
    /// Also returns the journals that it cannot serve, which the caller sets aside.
    pub fn resume(now: Time, start: Start) -> (Self, Vec<(JournalId, Rejected)>) {
        let Start {
            role,
            generation,
            format,
            journals,
            kernel,
            random,
            controller,
        } = start;
        let readd_by = now + controller.time_to_add_after_resume();
        let mut cx = Context::new(now, role, generation, format, random, controller);
        // Only a controller that leads starts a primary.
        if role == Role::Primary {
            cx.policies.note_call(now, true);
        }
        let mut engine = Self {
            peers: Peers::default(),
            directory: Directory::new(cx.random.as_mut()),
            cx,
            readd_by: (role == Role::Primary && !journals.is_empty()).then_some(readd_by),
            mistakes: Default::default(),
            refusals: Default::default(),
            next_audit: None,
            dump_wanted: false,
        };
        let mut rejected = Vec::new();
        for journal in journals {
            match Peer::load(&journal) {
                Ok(peer) if engine.has_room_for(&peer) => engine.adopt(Box::new(peer)),
                Ok(_) => rejected.push((journal.id, Rejected::Malformed)),
                Err(why) => rejected.push((journal.id, why)),
            }
        }
        engine.resume_names().or_report(&mut engine.cx);
        engine.reconcile(kernel);
        for peer in engine.peers.all.values() {
            for session in peer.sessions.iter() {
                if let Some(request) = session.purpose().and_then(Purpose::child) {
                    peer.hold_overtakers(request, &mut engine.cx);
                }
            }
        }
        engine.settle();
        (engine, rejected)
    }

    /// Journals of one directory never clash, but a file can have been copied in.
    fn has_room_for(&self, peer: &Peer) -> bool {
        let policies = &self.cx.policies;
        let reqid_fits = |tunnel: &Tunnel| {
            let (subnets, reqid) = (tunnel.subnets, tunnel.reqid);
            (tunnel.is_bundle() || policies.reqid(subnets).is_none_or(|it| it == reqid))
                && policies.subnets(reqid).is_none_or(|it| it == subnets)
        };
        let mut pairs = BTreeSet::new();
        !self.directory.keys.contains_key(&peer.key)
            && peer.pairs().all(|it| pairs.insert(it.subnets))
            && self.peers.get(peer.id).is_none()
            && peer.tunnels.iter().all(reqid_fits)
            && peer
                .children
                .iter()
                .all(|child| !self.cx.sa_exists(child.sa_id(Side::Inbound)))
    }

    fn adopt(&mut self, mut peer: Box<Peer>) {
        let cx = &mut self.cx;
        self.directory.enter(&peer, cx);
        if peer.is_empty() {
            peer.journaling.mark_changed();
        }
        peer.revive(cx);

        for tunnel in peer.tunnels.iter() {
            if let Some(bundle) = &tunnel.bundle {
                cx.policies.open_bundle(&bundle.selectors, tunnel.reqid);
                continue;
            }
            cx.policies
                .open(tunnel.subnets, tunnel.reqid, tunnel.routed);
            let claim = peer.claim(tunnel, &mut Wake::new(cx.now), cx);
            cx.policies.claim(tunnel.subnets, claim);
            cx.hold_routing(tunnel.subnets, &tunnel.routing);
        }
        self.peers.touched.insert(peer.id);
        self.peers.all.insert(peer.id, peer);
    }
}

impl Peer {
    /// Rebuilds what is not saved.
    fn revive(&mut self, cx: &mut Context) {
        let mut children: Vec<_> = self
            .children
            .iter()
            .map(|child| (child.created, child.inbound_spi))
            .collect();
        children.sort_unstable();
        for (_, spi) in children {
            self.index_child(spi, cx).or_report(cx);
            if let Ok(child) = self.children.edit_unsaved(spi) {
                child.meter = Meter::new(cx.now);
            }
        }
        let bundles = self.tunnels.iter().filter(|it| it.is_bundle());
        for id in Vec::from_iter(bundles.map(|it| it.id)) {
            self.link_bundle(id).or_report(cx);
        }
        self.unsettle_all();
        for session in self.sessions.edit_all_unsaved() {
            session.liveness = Liveness::new(cx.now);
            cx.ike_spis
                .extend(session.sas.iter().map(|sa| (sa.local_spi(), self.id)));
            if let Some(Purpose::DeleteChildren(spis)) = session.purpose() {
                spis.clone()
                    .iter()
                    .for_each(|spi| _ = session.pending.deletes.remove(spi));
            }
            // The last process may have died between saving a response and sending it.
            let child = session.unconfirmed.and_then(|spi| self.children.get(spi));
            if session.sas.len() > 1
                || child.is_some_and(|child| matches!(child.inbound, EspSa::Installing(_)))
            {
                session.repeat_responses(cx);
            }
        }
    }
}
