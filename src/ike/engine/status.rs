//! The view of connections that status commands and metrics are made from.

use std::ops::Bound;

use super::Engine;
use crate::ike::peer::Peer;
use crate::ike::sa::{ChildSa, Outdated, Session};
use crate::ike::tunnel::{Standing, Tunnel};
use crate::ike::{Cause, CertificateStatus, ChildStatus, Host, State, Status, Time, TunnelRef};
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
        names.filter_map(move |(name, own)| self.status_if(name, *own, now, |_, _| true))
    }

    /// The connections that have a child, by name.
    pub fn status_of_served(&self, now: Time) -> impl Iterator<Item = Status<'_>> {
        (self.directory.names.iter())
            .filter_map(move |(name, own)| self.status_if(name, *own, now, Peer::is_served))
    }

    /// `is_wanted` judges by the tunnel that carries the connection's traffic.
    fn status_if<'a>(
        &'a self,
        name: &'a str,
        own: TunnelRef,
        now: Time,
        is_wanted: fn(&Peer, &Tunnel) -> bool,
    ) -> Option<Status<'a>> {
        let carrier = self.carrier_for(name, own);
        let (peer, tunnel) = self
            .tunnel(carrier)
            .filter(|(peer, it)| is_wanted(peer, it))?;
        let (own_peer, own_tunnel) = self.tunnel(own)?;
        let (state, mut cause) = self.diagnose(name, peer, tunnel, now);
        if carrier != own && cause.is_none() {
            let because = own_peer.cause(own_tunnel, now).map(Box::new);
            cause = Some(match tunnel.standing {
                Standing::Deleted { until } => Cause::Outdated {
                    what: "the peer's ID was changed",
                    left: until.since(now),
                    because,
                },
                _ => Cause::EarlierDefinition { because },
            });
        }
        let children = (peer.serving(tunnel))
            .filter(|(child, on)| state != State::Broken && !child.is_broken() && on.is_listed(now))
            .filter_map(|(child, on)| self.child_status(peer, tunnel, child, on, now));
        Some(Status {
            name,
            origin: own_tunnel.names.iter().find(|it| *it.text == *name)?.origin,
            peer: &own_peer.key,
            subnets: own_tunnel.subnets,
            mode: own_tunnel.settings.mode,
            routing: &own_tunnel.routing,
            listeners: peer.listeners(),
            state,
            cause,
            children: children.collect(),
            total_in: tunnel.unsaved.total_in,
            total_out: tunnel.unsaved.total_out,
            certificates: self.certificate_status(peer, tunnel, now),
        })
    }

    fn certificate_status<'a>(
        &self,
        peer: &'a Peer,
        tunnel: &'a Tunnel,
        now: Time,
    ) -> CertificateStatus<'a> {
        if !peer.settings.signatures {
            return CertificateStatus::default();
        }
        let (now, credentials) = (self.cx.wall_time(now), peer.certificates(&self.cx));
        let certified = peer
            .serving(tunnel)
            .filter_map(|(_, on)| on.certified.as_deref())
            .last();
        let next_update = credentials.and_then(|it| it.trust.authorities()?.next_update);
        CertificateStatus {
            local: credentials.map(|it| it.own.expires().since(now)),
            remote: certified.map(|it| (&it.id, it.expires.since(now))),
            revocation_lists: next_update.map(|it| it.since(now)),
        }
    }

    /// What stops the traffic on this host comes first, then what the negotiations say.
    fn diagnose(
        &self,
        name: &str,
        peer: &Peer,
        tunnel: &Tunnel,
        now: Time,
    ) -> (State, Option<Cause>) {
        let (subnets, policies) = (tunnel.subnets, &self.cx.policies);
        let misconfigured = |reason: &str| Cause::Misconfigured {
            reason: reason.into(),
        };
        let mistake = self.mistakes.get(name).map(|it| misconfigured(it));
        let fault = (self.refusals.of(tunnel).cloned())
            .or_else(|| policies.fault(subnets))
            .or_else(|| self.cx.interfaces.fault(subnets.interface?));
        if let Some(fault) = fault {
            return (State::Broken, Some(fault));
        }
        if peer.key.is_nobody() {
            let unknown = || misconfigured("its definition has a mistake");
            return (State::Broken, Some(mistake.unwrap_or_else(unknown)));
        }
        let state = peer.state(tunnel);
        let shared =
            state == State::Up && policies.claimants(subnets).next() != Some((peer.id, tunnel.id));
        let of_coverage = || match state {
            State::Up if shared && policies.turns_away(subnets, (peer.id, tunnel.id)) => {
                Some(Cause::GroupedDifferently)
            }
            State::Up => peer.narrowing(tunnel, peer.best_carrier(tunnel)),
            _ => None,
        };
        // A tunnel that is up with such a certificate could not be made again.
        let own_flaw =
            (peer.certificates(&self.cx)).and_then(|it| it.check_own(self.cx.wall_time(now)).err());
        let mistake = mistake.or(own_flaw.map(Cause::OwnCertificate));
        let cause = match (peer.cause(tunnel, now), mistake) {
            (
                ending @ Some(Cause::PeerCertificate {
                    ends_in: Some(_), ..
                }),
                _,
            ) => ending,
            // The time that is left matters most, and the mistake is why nothing replaces the SA.
            (Some(Cause::Outdated { what, left, .. }), Some(mistake)) => {
                let because = Some(Box::new(mistake));
                Some(Cause::Outdated {
                    what,
                    left,
                    because,
                })
            }
            (cause, mistake) => mistake
                .or(cause)
                .or_else(of_coverage)
                .or(shared.then_some(Cause::SubnetsShared)),
        };
        (state, cause.filter(|_| !tunnel.down))
    }

    fn child_status(
        &self,
        peer: &Peer,
        tunnel: &Tunnel,
        child: &ChildSa,
        session: &Session,
        now: Time,
    ) -> Option<ChildStatus> {
        let (sa, home) = (session.current()?, peer.tunnels.get(child.scope.tunnel)?);
        Some(ChildStatus {
            inbound_spi: child.inbound_spi,
            outbound_spi: child.outbound_spi,
            covers: child.scope.selectors.within(tunnel.subnets)?,
            connections: home.bundle.as_ref().map_or(1, |it| it.members.len()),
            suite: child.suite,
            path: child.path,
            encapsulated: child.encapsulated,
            inbound: child.meter.inbound,
            outbound: child.meter.outbound,
            one_way: child.meter.is_one_way(now) && peer.serving(tunnel).count() == 1,
            age: now.since(child.created),
            rekey_in: child.rekey_time(tunnel.settings.lifetime).since(now),
            ike_spis: (IkeSpi(sa.spis.initiator), IkeSpi(sa.spis.responder)),
            ike_suite: sa.suite,
            ike_rekey_in: session.rekey_time(&peer.settings)?.since(now),
            ike_age: now.since(session.authenticated),
            restarts_survived: self.cx.generation.saturating_sub(session.generation),
        })
    }
}

impl Peer {
    fn cause(&self, tunnel: &Tunnel, now: Time) -> Option<Cause> {
        let sessions = || self.serving(tunnel).map(|(_, session)| session);
        let negotiation = (self.failures.of_ike_sa()).or_else(|| {
            self.carriers(tunnel)
                .find_map(|it| it.unsaved.failure.cause())
        });
        match self.state(tunnel) {
            State::Up => {
                let session = sessions().filter(|it| it.is_answering()).last()?;
                let because = negotiation
                    .or(session.pending.rekey_failure.cause())
                    .cloned();
                let Some(left) = session.outdated.deadline().map(|it| it.since(now)) else {
                    return because;
                };
                if let Some(flaw) = session.certified.as_ref().and_then(|it| it.flaw.clone()) {
                    return Some(Cause::PeerCertificate {
                        flaw,
                        ends_in: Some(left),
                    });
                }
                Some(Cause::Outdated {
                    what: match session.outdated {
                        Outdated { psk: true, .. } => "the key was changed or withdrawn",
                        Outdated { settings: true, .. } => "the IKE settings were changed",
                        Outdated { .. } => "the IKE SA no longer works as it should",
                    },
                    left,
                    because: because.map(Box::new),
                })
            }
            State::Silent => {
                let silence = || Some(self.failures.silence(sessions().last()?.path.remote, now));
                negotiation.cloned().or_else(silence)
            }
            // Only here can the peer's asking for other subnets, or a refused caller, be the reason.
            _ => negotiation.or(self.failures.refusal()).cloned(),
        }
    }

    fn state(&self, tunnel: &Tunnel) -> State {
        let whole = self.serving(tunnel).filter(|(child, _)| !child.is_broken());
        let can_ask = self.key.remote != Host::Any || self.best_session().is_some();
        let wanted = tunnel.keep_up || tunnel.unsaved.demanded || self.is_served(tunnel);
        match whole.clone().next() {
            _ if tunnel.down => State::Down,
            Some(_) if whole.clone().any(|(_, session)| session.is_answering()) => State::Up,
            Some(_) => State::Silent,
            None if wanted && can_ask => State::Connecting,
            None => State::Waiting,
        }
    }
}
