//! IKE_AUTH, in both roles (RFC 7296 sections 1.2, 2.15 and 2.21.2).

use super::follow_up::Round;
use crate::crypto::{Prf, Secret};
use crate::ike::context::Context;
use crate::ike::handshake::{Caller, Handshake, Proof};
use crate::ike::message::Contents;
use crate::ike::peer::Peer;
use crate::ike::proposals::{IkeTerms, Pfs};
use crate::ike::sa::{AuthRequest, Fingerprint, Phase, Purpose, Session, SessionId};
use crate::ike::{Cause, Certified, EventKind, Evidence, Host, Identity, Path, TunnelId};
use crate::ike::{Checked, Required};
use crate::pki::Flaw;
use crate::wire::{Auth, NotifyKind, Payload};

impl Caller {
    /// Whether it may be this peer, whose ID it has claimed.
    pub fn could_be(&self, peer: &Peer) -> bool {
        let elsewhere =
            matches!(peer.key.remote, Host::Address(address) if address != self.path.remote.ip());
        !elsewhere && !peer.tunnels.is_empty() && peer.init_terms().admits(self.path)
    }

    /// Our own proof, if the caller has proved that it has the peer's pre-shared key.
    pub fn verify_psk(&self, peer: &Peer, cx: &Context) -> Result<Proof, Cause> {
        if peer.settings.signatures {
            return Err(Flaw::Unused.into());
        }
        let psk = (peer.psk(&peer.local_id(self.path.local.ip()), cx)).ok_or(Cause::NoPsk)?;
        let prf = self.handshake.sa.suite.prf;
        if !self.evidence().is_some_and(|it| it.shows(psk, prf)) {
            return Err(Cause::AuthenticationFailed { by_peer: false });
        }
        self.check_suite(peer).map(|()| Proof::Psk(psk.clone()))
    }

    /// IKE_SA_INIT may have been accepted on the terms of another peer at that address.
    pub fn check_suite(&self, peer: &Peer) -> Result<(), Cause> {
        let suite = self.handshake.sa.suite;
        let allowed = IkeTerms::new(&peer.settings.proposals).allows(suite);
        allowed.then_some(()).ok_or_else(|| Cause::NoProposal {
            by_peer: false,
            esp: false,
            offered: suite.to_string(),
        })
    }
}

impl Evidence {
    fn shows(&self, psk: &Secret, prf: Prf) -> bool {
        self.auth.method == Auth::SHARED_KEY
            && prf.psk_auth(psk, &self.octets).matches(&self.auth.data)
    }
}

impl Peer {
    /// Answers a caller that has been verified.
    pub fn accept_caller(
        &mut self,
        caller: Caller,
        proof: &Proof,
        certified: Option<Box<Certified>>,
        cx: &mut Context,
    ) -> Checked {
        let Caller {
            handshake,
            header,
            path,
            contents,
            ..
        } = caller;
        let local_id = self.local_id(path.local.ip());
        let mut payloads = handshake.prove(&local_id, &self.key.remote_id, proof);
        let Handshake {
            sa,
            detected,
            nonces,
            ..
        } = *handshake;
        let called = sa.created;
        let session = Session::new(
            sa,
            path,
            detected,
            (local_id, proof.key()),
            &self.settings,
            cx,
        );
        let session = self.add_session(
            Session {
                certified,
                ..session
            },
            cx,
        );
        self.establish(session, cx)?;
        if contents.notification(NotifyKind::INITIAL_CONTACT).is_some() {
            self.on_initial_contact(session, called, cx)?;
        }
        // The IKE SA stands even if its first child is refused, or if none is asked for.
        if contents.proposals().is_some() {
            let child = self.answer_child(session, &contents, Round::Auth(nonces.borrowed()), cx);
            payloads.extend(child.unwrap_or_else(|it| it.refusal(cx).payloads()));
        }
        self.sessions
            .edit(session)?
            .current_mut()?
            .respond(header, payloads, path, cx);
        Ok(())
    }

    /// Sends IKE_AUTH, with a first child for `tunnel`.
    pub fn authenticate(
        &mut self,
        (handshake, path): (Handshake, Path),
        proof: &Proof,
        tunnel: TunnelId,
        first_contact: bool,
        cx: &mut Context,
    ) -> Checked {
        let local_id = self.local_id(path.local.ip());
        let mut payloads = handshake.prove(&local_id, &self.key.remote_id, proof);
        let (child, asked) = self.child_request(tunnel, None, None, path, cx)?;
        payloads.extend(asked);
        payloads.extend(first_contact.then(|| Payload::notify(NotifyKind::INITIAL_CONTACT, &[])));

        let Handshake {
            mut sa,
            detected,
            sk_p,
            nonces,
            messages,
            intermediate,
            ..
        } = handshake;
        let request = AuthRequest {
            peer_init: messages.responder,
            peer_sk_p: sk_p.responder,
            nonces,
            intermediate,
            child,
        };
        sa.ask(Purpose::Auth(Box::new(request)), payloads, path, cx);
        let mut session = Session::new(
            sa,
            path,
            detected,
            (local_id, proof.key()),
            &self.settings,
            cx,
        );
        session.pending.first_contact = first_contact;
        self.add_session(session, cx);
        Ok(())
    }

    /// Judges the responder's proof. With a certificate, it also returns what that was judged by.
    fn verify_responder(
        &self,
        session: &Session,
        evidence: &Evidence,
        prf: Prf,
        cx: &Context,
    ) -> Result<Option<(Certified, [u8; 32])>, Cause> {
        let expected = &self.key.remote_id;
        if let Some(credentials) = self.certificates(cx) {
            let certified = evidence.check(expected, credentials, cx.wall_time(cx.now))?;
            return Ok(Some((certified, credentials.trust.digest)));
        }
        if Identity::from_wire(&evidence.id).as_ref() != Some(expected) {
            return Err(Cause::wrong_id(Some(&evidence.id), session.path));
        }
        let psk = self.psk(&session.local_id, cx).ok_or(Cause::NoPsk)?;
        (evidence.shows(psk, prf).then_some(None))
            .ok_or(Cause::AuthenticationFailed { by_peer: false })
    }

    pub(super) fn on_auth_response(
        &mut self,
        id: SessionId,
        request: &AuthRequest,
        contents: &Contents,
        cx: &mut Context,
    ) -> Checked {
        let session = self.sessions.row(id)?;
        let prf = session.sas.first().required()?.suite.prf;
        let evidence = contents.responder_id().and_then(|id| {
            let (init, nonce) = (&request.peer_init, &request.nonces.initiator);
            contents.evidence(
                id,
                prf.signed_octets(
                    init,
                    nonce,
                    &request.peer_sk_p,
                    &id.body(),
                    &request.intermediate,
                ),
            )
        });
        // A peer that has refused us has no IKE SA to be told about.
        let has_refused = contents.responder_id().is_none() && contents.error().is_some();
        let verdict = match (evidence, contents.error().filter(|_| has_refused)) {
            (Some(evidence), _) => self.verify_responder(session, &evidence, prf, cx),
            (None, Some(NotifyKind::AUTHENTICATION_FAILED)) => Err(self.disbelief()),
            (None, Some(kind)) => Err(self.child_refusal(&request.child, kind, Pfs::NotInAuth)),
            (None, None) => Err(Cause::AuthenticationFailed { by_peer: false }),
        };
        match verdict {
            Ok(None) => {}
            Ok(Some((certified, trust))) => {
                let session = self.sessions.edit(id)?;
                session.certified = Some(Box::new(certified));
                session.fingerprint = Fingerprint::new(&trust, cx.random.as_mut());
            }
            Err(cause) => {
                self.fail(cause, cx);
                self.end_session(id, !has_refused, "authentication failed", cx);
                return Ok(());
            }
        }
        self.establish(id, cx)?;
        self.on_child_response(
            id,
            &request.child,
            contents,
            Some(request.nonces.borrowed()),
            None,
            cx,
        )
    }

    fn add_session(&mut self, mut session: Session, cx: &mut Context) -> SessionId {
        while self.sessions.get(session.id).is_some() {
            session.id.0 = session.id.0.wrapping_add(1);
        }
        let worth = |it: &&Session| {
            (
                it.is_established(),
                it.is_answering(),
                it.pending.children_in_use > 0,
                it.authenticated,
            )
        };
        let least = self.sessions.iter().min_by_key(worth).map(|it| it.id);
        if let Some(least) = least.filter(|_| !self.has_room_for_session()) {
            self.end_session(least, false, "the peer has too many", cx);
            self.forget_session(least, cx);
        }
        let id = session.id;
        cx.ike_spis
            .extend(session.sas.iter().map(|sa| (sa.local_spi(), self.id)));
        self.sessions.insert(Box::new(session));
        id
    }

    fn establish(&mut self, id: SessionId, cx: &mut Context) -> Checked {
        // A peer that makes a new IKE SA may have lost the others. Asking them tells, whether or not
        // it sends INITIAL_CONTACT, and cannot be wrong about SAs that crossed.
        let others = self.sessions.iter().any(Session::is_established);
        if self.sessions.row(id)?.initiator {
            self.sessions
                .edit_all_unsaved()
                .for_each(|other| other.challenge(cx));
        }
        let session = self.sessions.edit(id)?;
        // A caller may have died since it sent its request, so it first has to show life.
        session.liveness.unproven = others && !session.initiator;
        session.liveness.probe_wanted |= session.liveness.unproven;
        let (remote, encapsulated) = (session.path.remote, session.is_encapsulated());
        let sa = session.sas.first_mut().required()?;
        sa.phase = Phase::Current;
        let suite = sa.suite;
        self.initiator.group = Some(suite.group);
        self.failures.on_authenticated();
        self.review_sessions(cx);
        self.unsettle_all();
        self.report(
            EventKind::IkeEstablished {
                remote,
                suite,
                encapsulated,
            },
            cx,
        );
        Ok(())
    }
}
