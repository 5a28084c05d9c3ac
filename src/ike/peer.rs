//! All that ikeep has with one peer, and the changes that several parts of the engine make to it.

use std::cmp::Ordering;
use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, SocketAddr};

use super::context::Context;
use super::exchange::Attempt;
use super::sa::{ChildSa, ChildState, Lineage, LineageId, Phase, Side};
use super::state::Unknown;
use super::table::Table;
use super::timers::Backoff;
use super::trouble::Trouble;
use super::tunnel::Tunnel;
use super::{
    Cause, EventKind, Format, Host, Identity, IkeSettings, JournalId, Path, PeerKey, Time,
    TunnelId, timing,
};
use crate::crypto::Group;
use crate::wire::EspSpi;

pub struct Peer {
    pub id: JournalId,
    pub key: PeerKey,
    pub settings: IkeSettings,
    /// `key` and `settings` need saving.
    pub unsaved: bool,
    /// The format of its journal.
    pub saved_as: Format,
    pub unknown: Unknown,
    /// The highest number that any of its records gives a tunnel.
    pub last_tunnel: TunnelId,
    pub tunnels: Table<Tunnel>,
    pub lineages: Table<Lineage>,
    pub children: Table<ChildSa>,
    /// The peer names a child by our outbound SPI.
    pub by_outbound_spi: BTreeMap<(LineageId, EspSpi), EspSpi>,
    /// Closed children, by when they go.
    pub lingering: BTreeSet<(Time, EspSpi)>,
    /// Tunnels whose facts have changed.
    pub unsettled: BTreeSet<TunnelId>,
    /// Tunnels that need an IKE SA.
    pub stranded: BTreeSet<TunnelId>,
    pub attempt: Option<Box<Attempt>>,
    pub attempt_retry: Backoff,
    /// The group of the last IKE SA, which spares the next a round of INVALID_KE_PAYLOAD.
    pub group: Option<Group>,
    /// Why there is no working IKE SA.
    pub trouble: Trouble,
    /// Why we refused a child that matches none of the tunnels.
    pub refusal: Trouble,
    /// Why we turned away the last caller that may have been this peer.
    pub last_caller: Trouble,
    /// When this host last refused to send it a message, and why.
    pub unsent: Option<Box<(Time, Cause)>>,
    pub timer: Option<Time>,
}

impl Peer {
    pub fn new(id: JournalId, key: PeerKey, settings: IkeSettings, saved_as: Format) -> Self {
        Self {
            id,
            key,
            settings,
            unsaved: false,
            saved_as,
            unknown: Unknown::default(),
            last_tunnel: TunnelId::default(),
            tunnels: Table::default(),
            lineages: Table::default(),
            children: Table::default(),
            by_outbound_spi: BTreeMap::new(),
            lingering: BTreeSet::new(),
            unsettled: BTreeSet::new(),
            stranded: BTreeSet::new(),
            attempt: None,
            attempt_retry: Backoff::default(),
            group: None,
            trouble: Trouble::default(),
            refusal: Trouble::default(),
            last_caller: Trouble::default(),
            unsent: None,
            timer: None,
        }
    }

    pub fn is_empty(&self) -> bool {
        self.tunnels.is_empty() && self.lineages.is_empty() && self.children.is_empty()
    }

    pub fn name(&self) -> Option<&str> {
        self.tunnels.iter().next()?.name()
    }

    pub fn report(&self, kind: EventKind, cx: &mut Context) {
        cx.out.report(self.name(), kind);
    }

    pub fn fail(&mut self, cause: Cause, cx: &mut Context) {
        self.trouble
            .note(cause, self.tunnels.iter().next().and_then(Tunnel::name), cx);
    }

    /// Why messages to the peer are not getting out, if the last one did not.
    pub fn send_failure(&self, now: Time) -> Option<&Cause> {
        let (at, cause) = self.unsent.as_deref()?;
        (now.since(*at) <= timing::MAX_RETRANSMIT + timing::FIRST_RETRANSMIT).then_some(cause)
    }

    /// Why a request has no answer.
    pub fn silence(&self, remote: SocketAddr, now: Time) -> Cause {
        (self.send_failure(now).cloned()).unwrap_or(Cause::NoAnswer { remote })
    }

    pub fn local_id(&self, address: IpAddr) -> Identity {
        self.key
            .local_id
            .clone()
            .unwrap_or(Identity::Address(address))
    }

    /// Between two ikeeps, the lower ID goes first in a crossing and clears duplicates away.
    /// With equal IDs it is the end that has the lowest subnet, since across a NAT the two ends do
    /// not see the same addresses.
    pub fn is_senior(&self, local_id: &Identity, local: IpAddr, remote: IpAddr) -> bool {
        let by_subnets = || {
            let subnets = || self.tunnels.iter().map(|tunnel| tunnel.subnets);
            let (ours, theirs) = (subnets().map(|it| it.local), subnets().map(|it| it.remote));
            ours.min().cmp(&theirs.min())
        };
        let order = local_id.cmp(&self.key.remote_id).then_with(by_subnets);
        order.then(local.cmp(&remote)) == Ordering::Less
    }

    /// Whether it is for us to remove what is redundant on this lineage.
    pub fn tidies(&self, lineage: &Lineage) -> bool {
        let Path { local, remote } = lineage.path;
        !lineage.traits.software.is_ikeep()
            || self.is_senior(&lineage.local_id, local.ip(), remote.ip())
    }

    pub fn best_lineage(&self) -> Option<&Lineage> {
        self.best_among(|_| true)
    }

    fn best_among(&self, fits: impl Fn(&Lineage) -> bool) -> Option<&Lineage> {
        let rank = |it: &&Lineage| (!it.is_outdated(), it.work.live_children > 0, it.born);
        let answering = self.lineages.iter().filter(|it| it.is_answering());
        answering.filter(|it| fits(it)).max_by_key(rank)
    }

    /// Where the tunnel's new children go. Several hosts may call with the ID of a peer that has no
    /// address, as two clusters with one private IP do, and each knows only its own subnets.
    pub fn best_lineage_for(&self, tunnel: &Tunnel) -> Option<&Lineage> {
        let last_seen = tunnel.gateways.filter(|_| self.key.remote == Host::Any);
        self.best_among(|lineage| {
            last_seen.is_none_or(|it| it.remote == lineage.path.remote.ip())
                || self.children_of(tunnel).any(|(_, on)| on.id == lineage.id)
        })
    }

    /// Whether two lineages lead to the same host, so that either can do the work of the other.
    pub fn is_same_host(&self, one: &Lineage, other: &Lineage) -> bool {
        let also_on_other = |child: &ChildSa| {
            let tunnel = self.tunnels.get(child.scope.tunnel);
            tunnel.is_some_and(|it| self.children_of(it).any(|(_, on)| on.id == other.id))
        };
        self.key.remote != Host::Any
            || one.path.remote.ip() == other.path.remote.ip()
            || one.work.live_children == 0
            || self.children_in(one.id).any(also_on_other)
    }

    /// A tunnel's live children, oldest first.
    pub fn children_of<'a>(
        &'a self,
        tunnel: &'a Tunnel,
    ) -> impl Iterator<Item = (&'a ChildSa, &'a Lineage)> + Clone {
        tunnel.live.children.iter().filter_map(|spi| {
            let child = self.children.get(*spi)?;
            Some((child, self.lineages.get(child.lineage)?))
        })
    }

    /// A lineage's children, in any state.
    pub fn children_in(&self, id: LineageId) -> impl Iterator<Item = &ChildSa> {
        let range = self
            .by_outbound_spi
            .range((id, EspSpi(0))..=(id, EspSpi(u32::MAX)));
        range.filter_map(|(_, spi)| self.children.get(*spi))
    }

    pub fn child_named(&self, lineage: LineageId, outbound_spi: EspSpi) -> Option<&ChildSa> {
        self.children
            .get(*self.by_outbound_spi.get(&(lineage, outbound_spi))?)
    }

    pub fn unsettle_all(&mut self) {
        self.unsettled.extend(self.tunnels.ids());
    }

    /// Enters a new or resumed child in the indexes. Children come oldest first.
    pub fn index_child(&mut self, spi: EspSpi, cx: &mut Context) -> Option<()> {
        let child = self.children.get(spi)?;
        self.by_outbound_spi
            .insert((child.lineage, child.outbound_spi), spi);
        cx.sa_owners
            .extend(Side::BOTH.map(|side| (child.sa_id(side), (self.id, spi))));
        match child.state {
            ChildState::Closed { until } => _ = self.lingering.insert((until, spi)),
            ChildState::Closing => {
                self.lineages.live(child.lineage)?.work.deletes.insert(spi);
            }
            ChildState::Active | ChildState::Superseded { .. } => {
                self.lineages.live(child.lineage)?.work.live_children += 1;
                self.tunnels
                    .live(child.scope.tunnel)?
                    .live
                    .children
                    .push(spi);
                self.unsettled.insert(child.scope.tunnel);
            }
        }
        Some(())
    }

    /// Takes a child out of use. `state` is `Closing` or `Closed`; the inbound SA stays for now.
    pub fn close_child(
        &mut self,
        spi: EspSpi,
        state: ChildState,
        why: Option<&'static str>,
        cx: &mut Context,
    ) -> Option<()> {
        let child = self.children.edit(spi)?;
        let was_live = child.is_live();
        if let ChildState::Closed { until } = std::mem::replace(&mut child.state, state) {
            self.lingering.remove(&(until, spi));
        }
        if let ChildState::Closed { until } = state {
            self.lingering.insert((until, spi));
        }
        child.stop_sending(cx);
        if let Some(lineage) = self.lineages.live(child.lineage) {
            lineage.work.live_children -= usize::from(was_live);
            match state {
                ChildState::Closing => lineage.work.deletes.insert(spi),
                _ => lineage.work.deletes.remove(&spi),
            };
        }
        let tunnel = self.tunnels.live(child.scope.tunnel).filter(|_| was_live)?;
        tunnel.live.children.retain(|other| *other != spi);
        self.unsettled.insert(child.scope.tunnel);
        cx.out.report(
            tunnel.name(),
            EventKind::ChildClosed {
                inbound: spi,
                why: why?,
            },
        );
        Some(())
    }

    /// As [`Self::close_child`], with both SAs removed at once.
    pub fn cut_child(
        &mut self,
        spi: EspSpi,
        state: ChildState,
        why: Option<&'static str>,
        cx: &mut Context,
    ) {
        if let Some(child) = self.children.edit(spi) {
            Side::BOTH
                .into_iter()
                .for_each(|side| child.remove(side, cx));
            self.close_child(spi, state, why, cx);
        }
    }

    /// Drops the record of a closed child whose SAs are gone.
    pub fn forget_child(&mut self, spi: EspSpi, cx: &mut Context) {
        let Some(child) = self.children.remove(spi) else {
            return;
        };
        if let ChildState::Closed { until } = child.state {
            self.lingering.remove(&(until, spi));
        }
        self.by_outbound_spi
            .remove(&(child.lineage, child.outbound_spi));
        for side in Side::BOTH {
            cx.sa_owners.remove(&child.sa_id(side));
        }
    }

    /// Ends a lineage with all its children. With `tell` the peer gets a Delete.
    pub fn end_lineage(&mut self, id: LineageId, tell: bool, why: &'static str, cx: &mut Context) {
        let children: Vec<_> = self
            .children_in(id)
            .map(|child| child.inbound_spi)
            .collect();
        for spi in children {
            match self
                .children
                .get(spi)
                .map(|child| (child.state, child.inbound.in_kernel()))
            {
                // Children that were being deleted anyway keep taking what is on its way.
                None | Some((ChildState::Closed { .. }, _)) => {}
                Some((ChildState::Closing, true)) => {
                    self.close_child(spi, ChildState::lingering(cx.now), None, cx);
                }
                Some(_) => self.cut_child(spi, ChildState::Closed { until: cx.now }, None, cx),
            }
        }
        let Some(lineage) = self.lineages.edit(id) else {
            return;
        };
        let established = lineage.is_established();
        let until = if tell {
            cx.now + timing::FAREWELL
        } else {
            cx.now
        };
        for sa in &mut lineage.sas {
            sa.phase = match sa.phase {
                Phase::Closed { until } => Phase::Closed { until },
                Phase::Retiring { ours, until: old } => Phase::Retiring {
                    ours,
                    until: until.min(old),
                },
                Phase::Current | Phase::Authenticating | Phase::Rival => {
                    Phase::Retiring { ours: true, until }
                }
            };
        }
        lineage.work = Default::default();
        lineage.watch.challenge = None;
        let remote = lineage.path.remote;
        self.unsettle_all();
        if established {
            self.report(EventKind::IkeClosed { remote, why }, cx);
        }
    }

    /// Drops the record of a lineage that has ended.
    pub fn forget_lineage(&mut self, id: LineageId, cx: &mut Context) {
        for sa in self
            .lineages
            .remove(id)
            .into_iter()
            .flat_map(|lineage| lineage.sas)
        {
            cx.ike_spis.remove(&sa.local_spi());
        }
    }
}
