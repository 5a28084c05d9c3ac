//! All that ikeep has with one peer, and the changes that several parts of the engine make to it.

use std::cmp::Ordering;
use std::net::IpAddr;
use std::sync::Arc;

use super::agenda::Agenda;
use super::children::Children;
use super::context::{Context, OrReport};
use super::failure::Failures;
use super::handshake::Initiator;
use super::journaling::Journaling;
use super::quirks::Quirk;
use super::sa::{ChildSa, ChildState, Phase, Session, SessionId, Side};
use super::table::Table;
use super::tunnel::Tunnel;
use super::{
    Cause, Checked, EventKind, Host, Identity, IkeSettings, JournalId, Path, PeerKey, TunnelId,
    limits, timing,
};

use crate::crypto::Secret;
use crate::pki::{Credentials, Flaw};
use crate::wire::EspSpi;

pub struct Peer {
    pub id: JournalId,
    pub key: PeerKey,
    pub settings: IkeSettings,
    pub journaling: Journaling,
    pub tunnels: Table<Tunnel>,
    pub sessions: Table<Session>,
    pub children: Children,
    pub initiator: Initiator,
    pub agenda: Agenda,
    pub failures: Failures,
}

impl Peer {
    pub fn new(id: JournalId, key: PeerKey, settings: IkeSettings, journaling: Journaling) -> Self {
        Self {
            id,
            key,
            settings,
            journaling,
            tunnels: Table::default(),
            sessions: Table::default(),
            children: Children::default(),
            initiator: Initiator::default(),
            agenda: Agenda::default(),
            failures: Failures::default(),
        }
    }

    pub fn is_empty(&self) -> bool {
        self.tunnels.is_empty() && self.sessions.is_empty() && self.children.is_empty()
    }

    pub fn name(&self) -> Option<&str> {
        self.tunnels.iter().next()?.name()
    }

    pub fn report(&self, kind: EventKind, cx: &mut Context) {
        cx.out.report(self.name(), kind);
    }

    pub fn fail(&mut self, cause: Cause, cx: &mut Context) {
        self.failures
            .note_ike_sa(cause, self.tunnels.iter().next().and_then(Tunnel::name), cx);
    }

    /// The peer has answered our proof with AUTHENTICATION_FAILED.
    pub fn disbelief(&self) -> Cause {
        match self.settings.signatures {
            true => Cause::OwnCertificate(Flaw::Refused),
            false => Cause::AuthenticationFailed { by_peer: true },
        }
    }

    /// One that is to use certificates has none, even if the secrets have a key for every ID.
    pub fn psk<'a>(&self, local: &Identity, cx: &'a Context) -> Option<&'a Secret> {
        cx.psk(local, &self.key)
            .filter(|_| !self.settings.signatures)
    }

    /// One that is to use a pre-shared key has none, even if a file has some for its IDs.
    pub fn certificates<'a>(&self, cx: &'a Context) -> Option<&'a Arc<Credentials>> {
        cx.certificates(&self.key)
            .filter(|_| self.settings.signatures)
    }

    /// Whether we have what it takes to authenticate with it.
    pub fn has_key(&self, local: &Identity, cx: &Context) -> bool {
        self.certificates(cx).is_some() || self.psk(local, cx).is_some()
    }

    pub fn local_id(&self, address: IpAddr) -> Identity {
        self.key
            .local_id
            .clone()
            .unwrap_or(Identity::Address(address))
    }

    /// Between two ikeeps, the lower ID goes first in a crossing and clears duplicates away.
    /// With equal IDs, or if the peer's is not known yet, it is the end that has the lowest subnet, since across a NAT the two ends do
    /// not see the same addresses.
    pub fn goes_first(
        &self,
        ids: (&Identity, Option<&Identity>),
        local: IpAddr,
        remote: IpAddr,
    ) -> bool {
        let by_subnets = || {
            let subnets = || self.pairs().map(|tunnel| tunnel.subnets);
            let (ours, theirs) = (subnets().map(|it| it.local), subnets().map(|it| it.remote));
            ours.min().cmp(&theirs.min())
        };
        let order = ids
            .1
            .map_or(Ordering::Equal, |theirs| ids.0.cmp(theirs))
            .then_with(by_subnets);
        order.then(local.cmp(&remote)) == Ordering::Less
    }

    /// Whether it is for us to remove what is redundant on this session.
    pub fn clears_duplicates_on(&self, session: &Session) -> bool {
        let Path { local, remote } = session.path;
        let theirs = (session.certified.as_ref()).map_or(&self.key.remote_id, |it| &it.id);
        !session.detected.software.is_ikeep()
            || self.goes_first((&session.local_id, Some(theirs)), local.ip(), remote.ip())
    }

    pub fn best_session(&self) -> Option<&Session> {
        self.best_among(|_| true)
    }

    fn best_among(&self, fits: impl Fn(&Session) -> bool) -> Option<&Session> {
        let rank = |it: &&Session| {
            (
                !it.is_outdated(),
                it.pending.children_in_use > 0,
                it.authenticated,
            )
        };
        let answering = self.sessions.iter().filter(|it| it.is_answering());
        answering.filter(|it| fits(it)).max_by_key(rank)
    }

    /// Where the tunnel's new children go. Several hosts may call with the ID of a peer that has no
    /// address, as two clusters with one private IP do, and each knows only its own subnets.
    pub fn best_session_for(&self, tunnel: &Tunnel) -> Option<&Session> {
        let last_seen = tunnel.gateways.filter(|_| self.key.remote == Host::Any);
        self.best_among(|session| {
            let knows_it = last_seen.is_none_or(|it| it.remote == session.path.remote.ip())
                || self.serving(tunnel).any(|(_, on)| on.id == session.id);
            knows_it && !self.needs_another(session)
        })
    }

    /// Whether the peer takes no further child on this session, and we can make it one more.
    pub fn needs_another(&self, session: &Session) -> bool {
        session.is_full() && self.has_room_for_session()
    }

    pub fn has_room_for_session(&self) -> bool {
        let (count, further) = (self.sessions.len(), self.pairs().skip(1));
        count < limits::IKE_SAS_PER_PEER
            || count
                < limits::MOST_IKE_SAS_PER_PEER
                    .min(limits::IKE_SAS_PER_PEER + further.take(count).count())
    }

    /// Whether two sessions lead to the same host, so that either can do the work of the other.
    pub fn is_same_host(&self, one: &Session, other: &Session) -> bool {
        let also_on_other = |child: &ChildSa| {
            let tunnel = self.tunnels.get(child.scope.tunnel);
            tunnel.is_some_and(|it| self.children_of(it).any(|(_, on)| on.id == other.id))
        };
        self.key.remote != Host::Any
            || one.path.remote.ip() == other.path.remote.ip()
            || one.pending.children_in_use == 0
            || self.children.of_session(one.id).any(also_on_other)
    }

    /// A tunnel's children in use, oldest first.
    pub fn children_of<'a>(
        &'a self,
        tunnel: &'a Tunnel,
    ) -> impl Iterator<Item = (&'a ChildSa, &'a Session)> + Clone {
        tunnel.unsaved.children.iter().filter_map(|spi| {
            let child = self.children.get(*spi)?;
            Some((child, self.sessions.get(child.session)?))
        })
    }

    pub fn unsettle_all(&mut self) {
        for tunnel in self.tunnels.iter() {
            self.agenda.unsettle(tunnel.id);
        }
    }

    /// Enters a new or resumed child in the indexes. Children come oldest first.
    pub fn index_child(&mut self, spi: EspSpi, cx: &mut Context) -> Checked {
        let child = self.children.index(spi, self.id, cx)?;
        if !child.is_in_use()
            && let Ok(tunnel) = self.tunnels.edit_unsaved(child.scope.tunnel)
        {
            tunnel.unsaved.closed.push(spi);
        }
        match child.state {
            ChildState::Closed { .. } => {}
            ChildState::Closing => {
                self.sessions
                    .edit_unsaved(child.session)?
                    .pending
                    .deletes
                    .insert(spi);
            }
            ChildState::Active | ChildState::Superseded { .. } => {
                self.sessions
                    .edit_unsaved(child.session)?
                    .pending
                    .children_in_use += 1;
                self.tunnels
                    .edit_unsaved(child.scope.tunnel)?
                    .unsaved
                    .children
                    .push(spi);
                self.agenda.unsettle(child.scope.tunnel);
            }
        }
        Ok(())
    }

    /// Takes a child out of use. `state` is `Closing` or `Closed`; the inbound SA stays for now.
    pub fn close_child(
        &mut self,
        spi: EspSpi,
        state: ChildState,
        why: Option<&'static str>,
        cx: &mut Context,
    ) {
        let Some((child, was_in_use)) = self.children.close(spi, state, cx).or_report(cx) else {
            return;
        };
        // A child can outlast both its session and its tunnel.
        if let Ok(session) = self.sessions.edit_unsaved(child.session) {
            session.pending.children_in_use -= usize::from(was_in_use);
            match state {
                ChildState::Closing => session.pending.deletes.insert(spi),
                _ => session.pending.deletes.remove(&spi),
            };
        }
        let Ok(tunnel) = self.tunnels.edit_unsaved(child.scope.tunnel) else {
            return;
        };
        // Only where bundles are concerned do the policies depend on a closed child.
        if tunnel.is_bundle() || !tunnel.unsaved.bundles.is_empty() {
            self.agenda.unsettle(tunnel.id);
        }
        if was_in_use {
            tunnel.unsaved.children.retain(|other| *other != spi);
            tunnel.unsaved.closed.push(spi);
            self.agenda.unsettle(child.scope.tunnel);
            if let Some(why) = why {
                cx.out
                    .report(tunnel.name(), EventKind::ChildClosed { inbound: spi, why });
            }
            // Our Delete of the peer's newest child would leave the older ones without a policy there.
            let (id, created) = (child.scope.tunnel, child.created);
            let mut left = (tunnel.unsaved.children.iter()).filter_map(|it| self.children.get(*it));
            if state == ChildState::Closing && left.all(|it| it.created < created) {
                self.doubt(id, |_| true).or_report(cx);
            }
            self.unsettle_those_held_for(id);
        }
    }

    /// Has the chosen children rekeyed, where it matters which one the peer holds for its newest.
    pub fn doubt(&mut self, tunnel: TunnelId, chosen: impl Fn(&ChildSa) -> bool) -> Checked {
        let children = (self.tunnels.get(tunnel).into_iter()).flat_map(|it| self.serving(it));
        let doubted: Vec<_> = children
            .filter(|(child, on)| {
                child.is_active() && on.has(Quirk::NewestChildOwnsPolicy) && chosen(child)
            })
            .map(|(child, _)| child.inbound_spi)
            .collect();
        for spi in doubted {
            let child = self.children.edit(spi)?;
            child.rekey_now = true;
            if child.scope.tunnel != tunnel {
                self.agenda.unsettle(child.scope.tunnel);
            }
        }
        Ok(())
    }

    /// As [`Self::close_child`], with both SAs removed at once.
    pub fn cut_child(
        &mut self,
        spi: EspSpi,
        state: ChildState,
        why: Option<&'static str>,
        cx: &mut Context,
    ) {
        if let Some(child) = self.children.edit(spi).or_report(cx) {
            Side::BOTH
                .into_iter()
                .for_each(|side| child.remove(side, cx));
            self.close_child(spi, state, why, cx);
        }
    }

    /// Drops the record of a closed child whose SAs are gone.
    pub fn forget_child(&mut self, spi: EspSpi, cx: &mut Context) {
        if let Some(child) = self.children.get(spi)
            && let Ok(tunnel) = self.tunnels.edit_unsaved(child.scope.tunnel)
        {
            tunnel.unsaved.closed.retain(|other| *other != spi);
            tunnel.unsaved.closed.shrink_to_fit();
        }
        self.children.forget(spi, cx);
    }

    /// Ends a session with all its children. With `tell` the peer gets a Delete.
    pub fn end_session(&mut self, id: SessionId, tell: bool, why: &'static str, cx: &mut Context) {
        let children: Vec<_> = self
            .children
            .of_session(id)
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
        let Some(session) = self.sessions.edit(id).or_report(cx) else {
            return;
        };
        let established = session.is_established();
        let until = if tell {
            cx.now + timing::IKE_DELETE
        } else {
            cx.now
        };
        for sa in &mut session.sas {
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
        session.pending = Default::default();
        session.liveness.challenge = None;
        let remote = session.path.remote;
        self.unsettle_all();
        if established {
            self.report(EventKind::IkeClosed { remote, why }, cx);
        }
    }

    /// Drops the record of a session that has ended.
    pub fn forget_session(&mut self, id: SessionId, cx: &mut Context) {
        for sa in self
            .sessions
            .remove(id)
            .into_iter()
            .flat_map(|session| session.sas)
        {
            cx.ike_spis.remove(&sa.local_spi());
        }
    }
}
