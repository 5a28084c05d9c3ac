//! When to make a new IKE SA, and where to call.

use std::net::{IpAddr, SocketAddr};

use crate::ike::context::Context;
use crate::ike::context::OrReport;
use crate::ike::exchange::Neighbours;
use crate::ike::handshake::{InitTerms, Progress, Proof};
use crate::ike::outbox::Stage;
use crate::ike::peer::Peer;
use crate::ike::quirks::Quirk;
use crate::ike::sa::{Health, Session};
use crate::ike::timers::Wake;
use crate::ike::{Action, Cause, Dropped, Host, Listener, Path, Role, Time, TunnelId, timing};
use crate::ike::{Checked, Required};
use crate::wire::{Header, IKE_PORT, NAT_T_PORT};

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

    pub fn init_terms(&self) -> InitTerms {
        let (proposals, force_encapsulation) = (
            self.settings.proposals.clone(),
            self.settings.force_encapsulation,
        );
        InitTerms {
            listeners: self.listeners(),
            proposals,
            force_encapsulation,
            signatures: self.settings.signatures,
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
        // A Pluto that has mixed up a rekey of the IKE SA still sends ESP, but never answers again.
        let is_stuck = |it: &&Session| {
            it.has(Quirk::RunsRequestTwice)
                && it.is_established()
                && it
                    .request()
                    .is_some_and(|asked| it.liveness.life > asked.resend.since(cx.now))
        };
        if let Some(session) = self
            .best_session()
            .or_else(|| self.sessions.iter().find(is_stuck))
        {
            return Some(session.path);
        }
        let tunnel = self.tunnels.get(self.agenda.first_without_ike_sa()?)?;
        let outbound = self
            .leftovers(tunnel, cx)
            .into_iter()
            .find(|sa| tunnel.is_outbound(sa))?;
        let mut path = self.path(outbound.source, outbound.id.destination);
        if let Some(ports) = outbound.encapsulation {
            path.local.set_port(ports.source_port);
            path.remote.set_port(ports.destination_port);
        }
        self.init_terms().admits(path).then_some(path)
    }

    fn needs_ike_sa(&self, cx: &Context) -> bool {
        let lacking = self.agenda.first_without_ike_sa().is_some();
        let will_do = |it: &Session| {
            (it.is_authenticating() && it.liveness.health == Health::Answering)
                || (it.is_answering() && !it.is_outdated() && !(lacking && self.needs_another(it)))
        };
        let in_use = lacking
            || self
                .sessions
                .iter()
                .any(|it| it.pending.children_in_use > 0);
        cx.role == Role::Primary
            && cx.keyring.is_some()
            && in_use
            && !self.sessions.iter().any(will_do)
    }

    /// The network has changed, so what did not get out may get out now. What did get out and has no
    /// answer keeps to its schedule. Tells whether there was anything.
    pub fn retry_unsent(&mut self, now: Time) -> bool {
        let unsent = self.failures.of_sending(now).is_some();
        if unsent {
            self.sessions
                .edit_all_unsaved()
                .for_each(Session::resend_now);
            self.initiator.resend_now();
        }
        let unrouted = matches!(self.failures.of_ike_sa(), Some(Cause::Unreachable { .. }));
        if unrouted {
            self.initiator.retry_by(now + timing::FIRST_RETRY);
        }
        unsent || unrouted
    }

    /// The keys were read, or the wall clock was set. Tells whether anything may follow from that.
    pub fn on_keys(&mut self, cx: &mut Context) -> bool {
        self.review_sessions(cx);
        if let Some(
            Cause::NoPsk
            | Cause::AuthenticationFailed { .. }
            | Cause::OwnCertificate(_)
            | Cause::PeerCertificate { .. },
        ) = self.failures.of_ike_sa()
        {
            self.initiator.forget_failures();
        }
        self.settings.signatures || !self.is_content() || !self.agenda.is_settled()
    }

    /// It has one good IKE SA, and so no reason to call.
    fn is_content(&self) -> bool {
        let is_good = |it: &Session| it.is_answering() && !it.is_outdated();
        self.sessions.len() == 1 && self.sessions.iter().all(is_good)
    }

    fn first_tunnel(&self) -> Option<TunnelId> {
        let in_use = || {
            self.pairs()
                .find(|it| it.is_enabled() && self.is_served(it))
        };
        self.agenda
            .first_without_ike_sa()
            .or_else(|| Some(in_use()?.id))
    }

    pub(super) fn connect(
        &mut self,
        neighbours: Neighbours<'_>,
        wake: &mut Wake,
        cx: &mut Context,
    ) -> Checked {
        let needed = self.needs_ike_sa(cx);
        if self.best_session().is_some_and(|it| !it.is_outdated()) {
            self.failures.on_ike_sa_working();
        }
        if !needed || self.initiator.has_timed_out(wake, cx.now) {
            self.initiator.finish(cx);
        }
        if needed && self.initiator.is_idle() {
            self.begin_attempt(wake, cx);
        }
        if let Some(remote) = self.initiator.transmit(wake, cx) {
            self.fail(self.failures.silence(remote, cx.now), cx);
        }
        self.proceed(neighbours, wake, cx)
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
        if !self.initiator.may_start(wake, cx) {
            return;
        }
        if let Some(path) = path {
            self.send_init(path, cx);
        } else {
            self.initiator.start_locating(cx.now);
            let (peer, host, local) = (self.id, self.key.remote.clone(), self.key.local);
            (cx.out).push(Stage::Send, Action::Locate { peer, host, local });
        }
        self.initiator.plan_wake_up(wake, cx.now);
    }

    fn send_init(&mut self, path: Path, cx: &mut Context) {
        match self.has_key(&self.local_id(path.local.ip()), cx) {
            true => _ = (self.initiator.request(self.id, &self.settings, path, cx)).or_report(cx),
            false => self.fail(Cause::NoPsk, cx),
        }
    }

    pub fn on_located(&mut self, found: Result<(IpAddr, IpAddr), String>, cx: &mut Context) {
        if self.initiator.finish_locating() {
            match found {
                Ok((local, remote)) => self.send_init(self.path(local, remote), cx),
                Err(detail) => self.fail(Cause::Unreachable { detail }, cx),
            }
        }
    }

    pub fn on_init_response(
        &mut self,
        from: Path,
        header: Header,
        bytes: &[u8],
        cx: &mut Context,
    ) -> Result<(), Dropped> {
        match (self.initiator).on_response(&self.settings, from, header, bytes, cx)? {
            Progress::Continues => {}
            Progress::Refused(cause) => self.fail(cause, cx),
            // A peer that has only restarted will now answer on the SA that it had.
            Progress::Answered => (self.sessions.edit_all_unsaved())
                .filter(|session| session.liveness.health == Health::Silent)
                .for_each(|session| session.challenge(cx)),
        }
        Ok(())
    }

    /// Goes on to IKE_AUTH, unless waiting a moment may make it needless.
    fn proceed(
        &mut self,
        neighbours: Neighbours<'_>,
        wake: &mut Wake,
        cx: &mut Context,
    ) -> Checked {
        let Some((handshake, path)) = self.initiator.answered() else {
            return Ok(());
        };
        let (local, remote) = (path.local.ip(), path.remote.ip());
        // A peer with a certificate may send any of its names.
        let (local_id, theirs) = (
            self.local_id(local),
            (!self.settings.signatures).then_some(&self.key.remote_id),
        );
        let goes_first = handshake.detected.software.is_ikeep()
            && self.goes_first((&local_id, theirs), local, remote);
        let last_call = neighbours
            .responder
            .last_call(remote)
            .filter(|_| !goes_first);
        let crossed = last_call.is_some_and(|at| !wake.due(at + timing::CROSSING_IS_RECENT));
        let challenged = (self.sessions.iter()).any(|it| it.liveness.challenge.is_some());
        if challenged || (crossed && !wake.due(handshake.sa.created + timing::CROSSING)) {
            return Ok(());
        }
        let first_contact = self.is_first_contact((handshake, path), neighbours, cx);
        let proof = match self.certificates(cx).cloned() {
            Some(credentials) if !self.initiator.sign(&local_id, &credentials, cx) => return Ok(()),
            Some(_) => self.initiator.take_signature().required()?.try_into(),
            None => (self.psk(&local_id, cx).cloned().map(Proof::Psk)).ok_or(Cause::NoPsk),
        };
        let handshake = self.initiator.finish(cx).required()?;
        self.initiator.plan_wake_up(wake, cx.now);
        match (proof, self.first_tunnel()) {
            (Err(cause), _) => self.fail(cause, cx),
            (Ok(proof), Some(tunnel)) => {
                self.authenticate((handshake, path), &proof, tunnel, first_contact, cx)?
            }
            (Ok(_), None) => {}
        }
        Ok(())
    }
}
