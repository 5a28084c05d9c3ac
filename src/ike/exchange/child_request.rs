//! Asking for a child, new or rekeyed (RFC 7296 sections 1.3.1, 1.3.3 and 2.8.1).

use super::child::{Home, Negotiated};
use crate::crypto::{Algorithm, IkeSuite, Pair, PrivateKey, Secret};
use crate::ike::context::Context;
use crate::ike::message::Contents;
use crate::ike::narrowing::{grant_among, grant_around};
use crate::ike::outbox::Stage;
use crate::ike::peer::Peer;
use crate::ike::proposals::{EspTerms, Pfs};
use crate::ike::quirks::Software;
use crate::ike::sa::{ChildRequest, ChildSa, ChildState, Purpose, Scope, SessionId};
use crate::ike::selectors::{Proposed, Trigger};
use crate::ike::tunnel::Tunnel;
use crate::ike::{Action, Cause, Checked, Path, Required, Time, TunnelId, selectors, timing};
use crate::wire::{EspSpi, KeyShare, Notify, NotifyKind, Payload, Protocol};
use std::collections::BTreeSet;

/// Names the child to be replaced, by our inbound SPI.
pub(super) fn rekey_notice(spi: EspSpi) -> Payload {
    Payload::Notify(Notify {
        kind: NotifyKind::REKEY_SA,
        protocol: Protocol::ESP,
        spi: spi.0.to_be_bytes().to_vec(),
        data: Vec::new(),
    })
}

impl ChildRequest {
    pub(super) fn is_for_several(&self) -> bool {
        self.replaces.is_none() && !self.scope.selectors.is_one_pair()
    }
    pub(super) fn pfs(&self, in_auth: bool) -> Pfs {
        match &self.key {
            _ if in_auth => Pfs::NotInAuth,
            Some(key) => Pfs::Group(key.group().id()),
            None => Pfs::Without,
        }
    }
}

impl Peer {
    /// By this time the peer has our answer that made the child, or has stopped asking for it.
    pub(super) fn known_by(&self, child: &ChildSa, cx: &Context) -> Time {
        let session = self.sessions.get(child.session);
        let software = session.map_or(Software::Other, |it| it.detected.software);
        child.created.max(cx.started) + software.time_to_get_answer()
    }

    /// What to ask for when this tunnel needs a child: the gap in which a packet fell, or all of its
    /// group that lack a child too, or its own subnets.
    fn scope_to_ask(
        &self,
        tunnel: &Tunnel,
        trigger: Option<Trigger>,
        in_auth: bool,
        cx: &Context,
    ) -> Scope {
        let own = tunnel.scope();
        if let Some(gap) = trigger.and_then(|it| self.gap(tunnel, it)) {
            return own.with(gap.into());
        }
        if tunnel.group().is_none() || cx.now < self.agenda.one_by_one_until {
            return own;
        }
        // A new IKE SA takes over all children, unless the peer has no room for them on one.
        let moves_all = in_auth && !self.sessions.iter().any(|it| it.pending.refuses_children);
        let lacking = |it: &&Tunnel| {
            it.id == tunnel.id || (it.is_enabled() && (moves_all || !self.is_covered(it)))
        };
        let group: Vec<_> = self.group_of(tunnel).filter(lacking).collect();
        let side = |of: fn(&Tunnel) -> _| {
            Vec::from_iter(BTreeSet::from_iter(group.iter().map(|it| of(it))))
        };
        let all = Proposed {
            local: side(|it| it.subnets.local),
            remote: side(|it| it.subnets.remote),
            ports: tunnel.subnets.ports,
            first: None,
        };
        let grant = grant_around(tunnel, group.iter().copied(), &all);
        grant.map_or(own.clone(), |it| own.with(it.selectors))
    }

    /// `ike` is `None` in IKE_AUTH, where a child has no nonce or key exchange of its own.
    pub(super) fn child_request(
        &mut self,
        key: TunnelId,
        replaces: Option<EspSpi>,
        ike: Option<IkeSuite>,
        path: Path,
        cx: &mut Context,
    ) -> Checked<(ChildRequest, Vec<Payload>)> {
        let mut trigger = None;
        if replaces.is_none() {
            let unsaved = &mut self.tunnels.edit_unsaved(key)?.unsaved;
            unsaved.create_retry.spend(cx.now, cx.random.as_mut());
            trigger = unsaved.trigger.take().map(|it| *it);
        }
        let tunnel = self.tunnels.row(key)?;
        let old = replaces.and_then(|spi| self.children.get(spi));
        // A peer that has not used ML-KEM for the IKE SA is spared the mention of it.
        let hybrid = cx.allows_hybrid() && ike.is_some_and(|it| it.kem.is_some());
        let (terms, ike_group) = (
            EspTerms::with(&tunnel.settings, hybrid),
            ike.map(|it| it.group),
        );
        let wish = ike_group.map(|ike| {
            tunnel
                .unsaved
                .group
                .or(old.and_then(|old| old.suite.group))
                .unwrap_or(ike)
        });
        let request = ChildRequest {
            scope: old.map_or_else(
                || self.scope_to_ask(tunnel, trigger, ike_group.is_none(), cx),
                |old| old.scope.clone(),
            ),
            inbound_spi: self.new_inbound_spi(path, cx),
            nonce: if ike_group.is_some() {
                cx.nonce()
            } else {
                Vec::new()
            },
            key: wish
                .and_then(|wish| terms.group(wish))
                .map(|group| PrivateKey::generate(group, cx.random.as_mut())),
            replaces,
            conclusive: old.is_some_and(|old| old.confirmed || cx.now >= self.known_by(old, cx)),
            rival: None,
            follow_up: None,
        };
        let mut payloads = Vec::from_iter(replaces.map(rekey_notice));
        payloads.push(Payload::Sa(
            terms.offer(request.inbound_spi, request.pfs(ike_group.is_none())),
        ));
        payloads.extend(ike_group.map(|_| Payload::Nonce(request.nonce.clone())));
        if let Some(key) = &request.key {
            payloads.push(Payload::Ke(KeyShare {
                group: key.group().id(),
                public: key.public().required()?,
            }));
        }
        let wide = old
            .filter(|_| tunnel.unsaved.rekey_wide)
            .and_then(|old| selectors::with_all_addresses(&old.scope.selectors));
        payloads.extend(selectors::payloads(
            wide.as_ref().unwrap_or(&request.scope.selectors),
            trigger,
            true,
        ));
        payloads.extend(tunnel.settings.mode.notice());
        self.hold_overtakers(&request, cx);
        Ok((request, payloads))
    }

    /// Other daemons send on a new child before their response is out. That loses packets only where
    /// the subnets carry traffic already, so a first connection is spared the work of holding them.
    pub fn hold_overtakers(&self, request: &ChildRequest, cx: &mut Context) {
        let in_use = |tunnel: &Tunnel| {
            self.is_served(tunnel)
                || (cx.policies.claims(tunnel.subnets).iter()).any(|claim| claim.sending)
                || cx.leftovers.with_reqid(tunnel.reqid).next().is_some()
        };
        let ikeep = !self.sessions.is_empty()
            && self
                .sessions
                .iter()
                .all(|it| it.detected.software.is_ikeep());
        if !ikeep && self.tunnels.get(request.scope.tunnel).is_some_and(in_use) {
            (cx.out).push(Stage::Send, Action::HoldEsp(request.inbound_spi));
        }
    }

    pub fn ask_child(
        &mut self,
        id: SessionId,
        tunnel: TunnelId,
        replaces: Option<EspSpi>,
        cx: &mut Context,
    ) -> Checked {
        self.doubt_unconfirmed(tunnel, replaces)?;
        let session = self.sessions.row(id)?;
        let (suite, path) = (session.current().required()?.suite, session.path);
        let (request, payloads) = self.child_request(tunnel, replaces, Some(suite), path, cx)?;
        self.sessions.edit(id)?.current_mut()?.ask(
            Purpose::Child(Box::new(request)),
            payloads,
            path,
            cx,
        );
        Ok(())
    }

    /// `auth_nonces` are those of IKE_SA_INIT, for the first child. `added` is the secret of a follow-up.
    pub(super) fn on_child_response(
        &mut self,
        id: SessionId,
        request: &ChildRequest,
        contents: &Contents,
        auth_nonces: Option<Pair<&[u8]>>,
        added: Option<Secret>,
        cx: &mut Context,
    ) -> Checked {
        self.agenda.unsettle(request.scope.tunnel);

        let pfs = request.pfs(auth_nonces.is_some());
        if let Some(kind) = contents.error() {
            return self.on_child_refused(id, request, kind, contents.wanted_group(), pfs, cx);
        }
        let nonces = auth_nonces.or(contents.nonce().map(|responder| Pair {
            initiator: request.nonce.as_slice(),
            responder,
        }));
        let is_outdated = request.is_for_several() && !self.still_has(&request.scope);
        let made = (nonces.as_ref().filter(|_| !is_outdated))
            .and_then(|nonces| self.negotiated(id, request, contents, nonces, pfs, added));
        // Unless the peer has granted all, those that are left would get the same answer again.
        if request.is_for_several()
            && made
                .as_ref()
                .is_none_or(|it| *it.home.selectors() != request.scope.selectors)
        {
            self.agenda.one_by_one_until = cx.now + timing::ONE_BY_ONE;
        }
        let is_astray = made
            .as_ref()
            .is_some_and(|it| !it.home.selectors().overlaps(&request.scope.selectors));
        let added = match made {
            Some(made) => self.add_child(made, cx)?,
            None => false,
        };
        let Some(nonces) = nonces.filter(|_| added) else {
            // The peer has made a child that we cannot use, or no longer want.
            self.sessions.edit(id)?.abandoned.push(request.inbound_spi);
            if let Ok(tunnel) = self.tunnels.edit_unsaved(request.scope.tunnel)
                && !(tunnel.down || is_outdated)
            {
                tunnel.unsaved.rekey_retry.spend(cx.now, cx.random.as_mut());
                let cause = match tunnel.settings.mode {
                    ours if ours != contents.mode() => Cause::OtherMode { ours },
                    _ => Cause::nonsense("a child SA"),
                };
                tunnel.fail(cause, cx);
            }
            return Ok(());
        };

        if is_astray {
            // OpenIKED ties an IKE SA to one of its policies, and answers each request with that.
            let cause = self.child_refusal(request, NotifyKind::TS_UNACCEPTABLE, pfs);
            self.tunnels
                .edit_unsaved(request.scope.tunnel)?
                .fail(cause, cx);
        }
        let rival = request.rival.as_ref().filter(|rival| {
            self.children
                .get(rival.spi)
                .is_some_and(|it| it.is_active())
        });
        if rival.is_some_and(|rival| rival.beats(&nonces)) {
            self.children.edit(request.inbound_spi)?.redundant = true;
            self.close_child(
                request.inbound_spi,
                ChildState::Closing,
                Some("the peer's rekey won"),
                cx,
            );
            return Ok(());
        }
        if let Some(rival) = rival {
            self.children.edit(rival.spi)?.redundant = true;
        }
        match request
            .replaces
            .filter(|old| self.children.get(*old).is_some_and(|old| old.is_in_use()))
        {
            Some(old) => self.close_child(old, ChildState::Closing, None, cx),
            // With an older child to send on, the peer waits for a request to show that we have this one.
            None => {
                let home = self
                    .tunnels
                    .row(self.children.row(request.inbound_spi)?.scope.tunnel)?;
                let has_others = |it: &Tunnel| self.serving(it).count() > 1;
                let has_older = has_others(home) || self.members(home).any(has_others);
                self.sessions.edit_unsaved(id)?.liveness.probe_wanted |= has_older;
            }
        }
        Ok(())
    }

    /// Whether each pair that was asked for is still wanted. To keep only some would leave the peer
    /// believing in the others.
    fn still_has(&self, asked: &Scope) -> bool {
        let grant = (self.tunnels.get(asked.tunnel))
            .and_then(|it| grant_around(it, self.group_of(it), &(&asked.selectors).into()));
        grant.is_some_and(|it| it.selectors.contains(&asked.selectors))
    }

    /// The child that the response grants, if it is one that we asked for and still want.
    fn negotiated<'a>(
        &self,
        id: SessionId,
        request: &ChildRequest,
        contents: &Contents,
        nonces: &'a Pair<&'a [u8]>,
        pfs: Pfs,
        added: Option<Secret>,
    ) -> Option<Negotiated<'a>> {
        let tunnel = self
            .tunnels
            .get(request.scope.tunnel)
            .filter(|tunnel| !tunnel.down)?;
        (contents.mode() == tunnel.settings.mode).then_some(())?;
        let agreed = contents.selectors_on(self.sessions.get(id)?, true)?;
        let proposed = agreed.proposed(tunnel.subnets.ports);
        let home = match request.replaces {
            Some(_) => self.home_after_rekey(&request.scope, &proposed)?,
            None if proposed.local == [tunnel.subnets.local]
                && proposed.remote == [tunnel.subnets.remote] =>
            {
                Home::Known(tunnel.scope())
            }
            // OpenIKED answers with all of its subnets, whichever were asked for.
            None => Home::Granted(
                grant_among(self.group_of(tunnel), &proposed).filter(|it| self.has_room_for(it))?,
            ),
        };
        let choice = EspTerms::new(&tunnel.settings).accept(contents.proposals()?, pfs)?;
        let shared = match choice.suite.group {
            Some(group) => Some(request.key.as_ref()?.agree(contents.public(group)?)?),
            None => None,
        };
        (choice.suite.kem.is_some() == added.is_some()).then_some(())?;
        Some(Negotiated {
            session: id,
            home,
            suite: choice.suite,
            inbound_spi: request.inbound_spi,
            outbound_spi: choice.spi,
            initiator: true,
            rekey: request.replaces.is_some(),
            nonces,
            shared: shared.into_iter().chain(added).collect(),
        })
    }
}
