//! The view of connections that status commands and metrics are made from.

use std::ops::Bound;

use super::Engine;
use crate::ike::peer::Peer;
use crate::ike::sa::{ChildSa, Lineage};
use crate::ike::tunnel::Tunnel;
use crate::ike::{ChildStatus, Host, State, Status, Time};
use crate::wire::IkeSpi;

impl Engine {
    /// Every connection that is not deleted, by name.
    pub fn status(&self, now: Time) -> impl Iterator<Item = Status<'_>> {
        self.status_from(now, "")
    }

    /// The connections from `first` on, by name: for one name, or those that share a prefix.
    pub fn status_from<'a>(
        &'a self,
        now: Time,
        first: &str,
    ) -> impl Iterator<Item = Status<'a>> + use<'a> {
        let names = self
            .directory
            .names
            .range::<str, _>((Bound::Included(first), Bound::Unbounded));
        names.filter_map(move |(name, (id, subnets))| {
            let peer = self.peers.get(*id)?;
            let tunnel = peer.tunnels.get(*subnets)?;
            let state = peer.state(tunnel);
            let listed = peer
                .children_of(tunnel)
                .filter(|(child, lineage)| !child.is_broken() && lineage.is_listed(now));
            // With a tunnel that is up, the peer's asking for other subnets has nothing to do.
            let refusal = peer.refusal.cause().filter(|_| state != State::Up);
            Some(Status {
                name,
                origin: tunnel.names.iter().find(|it| it.text == *name)?.origin,
                peer: &peer.key,
                subnets: *subnets,
                listeners: peer.listeners(),
                state,
                cause: peer
                    .trouble
                    .cause()
                    .or(tunnel.live.trouble.cause())
                    .or(refusal)
                    .filter(|_| !tunnel.down),
                children: listed
                    .filter_map(|(child, lineage)| {
                        self.child_status(peer, tunnel, child, lineage, now)
                    })
                    .collect(),
                total_in: tunnel.live.total_in,
                total_out: tunnel.live.total_out,
            })
        })
    }

    fn child_status(
        &self,
        peer: &Peer,
        tunnel: &Tunnel,
        child: &ChildSa,
        lineage: &Lineage,
        now: Time,
    ) -> Option<ChildStatus> {
        let sa = lineage.current()?;
        Some(ChildStatus {
            inbound_spi: child.inbound_spi,
            outbound_spi: child.outbound_spi,
            suite: child.suite,
            path: child.path,
            encapsulated: child.encapsulated,
            inbound: child.meter.inbound,
            outbound: child.meter.outbound,
            one_way: child.meter.is_one_way(now) && tunnel.live.children.len() == 1,
            age: now.since(child.created),
            rekey_in: child.rekey_time(tunnel.settings.lifetime).since(now),
            ike_spis: (IkeSpi(sa.spis.initiator), IkeSpi(sa.spis.responder)),
            ike_suite: sa.suite,
            ike_rekey_in: lineage.rekey_time(&peer.settings)?.since(now),
            ike_age: now.since(lineage.born),
            restarts_survived: self.cx.generation.saturating_sub(lineage.generation),
        })
    }
}

impl Peer {
    fn state(&self, tunnel: &Tunnel) -> State {
        let whole = self
            .children_of(tunnel)
            .filter(|(child, _)| !child.is_broken());
        let can_ask = self.key.remote != Host::Any || self.best_lineage().is_some();
        let wanted = tunnel.keep_up || tunnel.live.demanded || !tunnel.live.children.is_empty();
        match whole.clone().next() {
            _ if tunnel.down => State::Down,
            Some(_) if whole.clone().any(|(_, lineage)| lineage.is_answering()) => State::Up,
            Some(_) => State::Silent,
            None if wanted && can_ask => State::Connecting,
            None => State::Waiting,
        }
    }
}
