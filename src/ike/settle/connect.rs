//! When to make a new IKE SA, and where to call.

use std::net::{IpAddr, SocketAddr};

use crate::ike::context::{Context, Stage};
use crate::ike::exchange::{Attempt, Door};
use crate::ike::peer::Peer;
use crate::ike::sa::{Health, Lineage};
use crate::ike::timers::Wake;
use crate::ike::{Action, Cause, Host, Listener, Path, Role, Time, TunnelId, timing};
use crate::wire::{IKE_PORT, NAT_T_PORT};

impl Peer {
    /// Ours, then the peer's.
    fn ports(&self) -> (u16, u16) {
        match (self.settings.local_port, self.settings.remote_port) {
            (None, None) => (IKE_PORT, IKE_PORT),
            (local, remote) => (local.unwrap_or(NAT_T_PORT), remote.unwrap_or(NAT_T_PORT)),
        }
    }

    pub fn listeners(&self) -> [Option<Listener>; 2] {
        let (port, _) = self.ports();
        let ports = match self.key.is_nobody() {
            true => [None; 2],
            false => [Some(port), (port == IKE_PORT).then_some(NAT_T_PORT)],
        };
        ports.map(|port| {
            Some(Listener {
                address: self.key.local,
                port: port?,
            })
        })
    }

    pub fn door(&self) -> Door {
        let (proposals, force_encapsulation) = (
            self.settings.proposals.clone(),
            self.settings.force_encapsulation,
        );
        Door {
            listeners: self.listeners(),
            proposals,
            force_encapsulation,
        }
    }

    fn path(&self, local: IpAddr, remote: IpAddr) -> Path {
        let ports = self.ports();
        Path {
            local: SocketAddr::new(local, ports.0),
            remote: SocketAddr::new(remote, ports.1),
        }
    }

    /// A peer without an address is called only to replace SAs that show where it is.
    fn path_back(&self, cx: &Context) -> Option<Path> {
        if let Some(lineage) = self.best_lineage() {
            return Some(lineage.path);
        }
        let tunnel = self.tunnels.get(*self.stranded.first()?)?;
        let outbound = self
            .leftovers(tunnel, cx)
            .into_iter()
            .find(|sa| tunnel.is_outbound(sa))?;
        let mut path = self.path(outbound.source, outbound.id.destination);
        if let Some(ports) = outbound.encapsulation {
            path.local.set_port(ports.source_port);
            path.remote.set_port(ports.destination_port);
        }
        self.door().admits(path).then_some(path)
    }

    fn needs_ike_sa(&self, cx: &Context) -> bool {
        let will_do = |it: &Lineage| {
            (it.is_authenticating() && it.watch.health == Health::Answering)
                || (it.is_answering() && !it.is_outdated())
        };
        let in_use =
            !self.stranded.is_empty() || self.lineages.iter().any(|it| it.work.live_children > 0);
        cx.role == Role::Primary
            && cx.keyring.is_some()
            && in_use
            && !self.lineages.iter().any(will_do)
    }

    /// The network has changed, so what did not get out may get out now. What did get out and has no
    /// answer keeps to its schedule. Tells whether there was anything.
    pub fn retry_unsent(&mut self, now: Time) -> bool {
        let unsent = self.send_failure(now).is_some();
        if unsent {
            self.lineages.iter_live().for_each(Lineage::hurry);
            if let Some(Attempt::Calling(call)) = self.attempt.as_deref_mut() {
                call.resend.hurry();
            }
        }
        let unrouted = matches!(self.trouble.cause(), Some(Cause::Unreachable { .. }));
        if unrouted {
            self.attempt_retry.until = self.attempt_retry.until.min(now + timing::FIRST_RETRY);
        }
        unsent || unrouted
    }

    /// The keys were read. Tells whether anything may follow from that.
    pub fn on_keys(&mut self, cx: &mut Context) -> bool {
        self.review_lineages(cx);
        if let Some(Cause::NoPsk | Cause::AuthenticationFailed { .. }) = self.trouble.cause() {
            self.attempt_retry = Default::default();
        }
        !self.is_content() || !self.unsettled.is_empty()
    }

    /// It has one good IKE SA, and so no reason to call.
    fn is_content(&self) -> bool {
        let is_good = |it: &Lineage| it.is_answering() && !it.is_outdated();
        self.lineages.len() == 1 && self.lineages.iter().all(is_good)
    }

    fn first_tunnel(&self) -> Option<TunnelId> {
        let in_use = || {
            self.tunnels
                .iter()
                .find(|it| it.is_enabled() && !it.live.children.is_empty())
        };
        self.stranded
            .first()
            .copied()
            .or_else(|| Some(in_use()?.id))
    }

    pub(super) fn connect(&mut self, wake: &mut Wake, cx: &mut Context) {
        let began = match self.attempt.as_deref() {
            Some(Attempt::Locating { since }) => Some(*since),
            Some(Attempt::Calling(call)) => Some(call.resend.since(cx.now)),
            _ => None,
        };
        let needed = self.needs_ike_sa(cx);
        if self.best_lineage().is_some_and(|it| !it.is_outdated()) {
            self.trouble.clear();
        }
        if !needed || began.is_some_and(|at| wake.due(at + timing::HANDSHAKE)) {
            self.hang_up(cx);
        }
        if needed && self.attempt.is_none() {
            self.begin_attempt(wake, cx);
        }
        match self.attempt.as_deref_mut() {
            Some(Attempt::Calling(call)) => {
                if call.resend.due(wake) {
                    cx.out.send(call.path, &call.message);
                }
                let remote = call.path.remote;
                if !call.refused && wake.due(call.resend.since(cx.now) + timing::PATIENCE) {
                    self.fail(self.silence(remote, cx.now), cx);
                }
            }
            Some(Attempt::Answered { .. }) => _ = self.proceed(wake, cx),
            _ => {}
        }
    }

    fn begin_attempt(&mut self, wake: &mut Wake, cx: &mut Context) {
        let path = match (self.key.local, &self.key.remote) {
            (Some(local), Host::Address(remote)) => Some(self.path(local, *remote)),
            (_, Host::Any) => match self.path_back(cx) {
                None => return,
                path => path,
            },
            _ => None,
        };
        if !wake.due(self.attempt_retry.until) {
            return;
        }
        self.attempt_retry.spend(cx.now, cx.random.as_mut());
        if let Some(path) = path {
            self.call(path, cx);
        } else {
            self.attempt = Some(Box::new(Attempt::Locating { since: cx.now }));
            cx.out.push(
                Stage::Send,
                Action::Locate {
                    peer: self.id,
                    host: self.key.remote.clone(),
                    local: self.key.local,
                },
            );
        }
        wake.due(if self.attempt.is_none() {
            self.attempt_retry.until
        } else {
            cx.now + timing::HANDSHAKE
        });
    }

    pub fn on_located(&mut self, found: Result<(IpAddr, IpAddr), String>, cx: &mut Context) {
        if self
            .attempt
            .take_if(|attempt| matches!(**attempt, Attempt::Locating { .. }))
            .is_some()
        {
            match found {
                Ok((local, remote)) => _ = self.call(self.path(local, remote), cx),
                Err(detail) => self.fail(Cause::Unreachable { detail }, cx),
            }
        }
    }

    /// Goes on to IKE_AUTH, unless waiting a moment may make it needless.
    fn proceed(&mut self, wake: &mut Wake, cx: &mut Context) -> Option<()> {
        let Attempt::Answered { handshake, path } = self.attempt.as_deref()? else {
            return None;
        };
        let (local, remote) = (path.local.ip(), path.remote.ip());
        let goes_first = handshake.traits.software.is_ikeep()
            && self.is_senior(&self.local_id(local), local, remote);
        let last_call = cx.half_open.last_call(remote).filter(|_| !goes_first);
        let crossed = last_call.is_some_and(|at| !wake.due(at + timing::PATIENCE));
        let challenged = self
            .lineages
            .iter()
            .any(|lineage| lineage.watch.challenge.is_some());
        if challenged || (crossed && !wake.due(handshake.sa.created + timing::CROSSING)) {
            return None;
        }
        let Attempt::Answered { handshake, path } = self.hang_up(cx)? else {
            return None;
        };
        wake.due(self.attempt_retry.until);
        self.authenticate(*handshake, path, self.first_tunnel()?, cx)
    }
}
