//! IKE_AUTH with a pre-shared key, in both roles (RFC 7296 sections 1.2, 2.15 and 2.21.2).

use super::follow_up::Round;
use crate::crypto::Secret;
use crate::ike::context::Context;
use crate::ike::handshake::{Caller, Handshake};
use crate::ike::message::Contents;
use crate::ike::peer::Peer;
use crate::ike::proposals::{IkeTerms, Pfs};
use crate::ike::sa::{AuthRequest, Phase, Purpose, Session, SessionId};
use crate::ike::{Cause, EventKind, Host, Identity, Path, TunnelId};
use crate::ike::{Checked, Required};
use crate::wire::{NotifyKind, Payload};

impl Caller {
    /// Whether it may be this peer, whose ID it has claimed.
    pub fn could_be(&self, peer: &Peer) -> bool {
        let elsewhere =
            matches!(peer.key.remote, Host::Address(address) if address != self.path.remote.ip());
        !elsewhere && !peer.tunnels.is_empty() && peer.init_terms().admits(self.path)
    }

    /// The PSK, if the caller has proved that it has it.
    pub fn verify(&self, peer: &Peer, cx: &Context) -> Result<Secret, Cause> {
        let psk = cx
            .psk(&peer.local_id(self.path.local.ip()), &peer.key)
            .ok_or(Cause::NoPsk)?;
        let given = self.contents.initiator_id().zip(self.contents.psk_auth());
        if !given.is_some_and(|(id, auth)| self.handshake.proof(true, psk, id).matches(auth)) {
            return Err(Cause::AuthenticationFailed { by_peer: false });
        }
        // IKE_SA_INIT may have been accepted on the terms of another peer at that address.
        let suite = self.handshake.sa.suite;
        if !IkeTerms::new(&peer.settings.proposals).allows(suite) {
            return Err(Cause::NoProposal {
                by_peer: false,
                esp: false,
                offered: suite.to_string(),
            });
        }
        Ok(psk.clone())
    }
}

impl Peer {
    /// Answers a caller that has been verified.
    pub fn accept_caller(&mut self, caller: Caller, psk: &Secret, cx: &mut Context) -> Checked {
        let Caller {
            handshake,
            header,
            path,
            contents,
            ..
        } = caller;
        let local_id = self.local_id(path.local.ip());
        let id = local_id.to_wire();
        let mut payloads = vec![Payload::IdR(id.clone()), handshake.our_auth(psk, &id)];
        let Handshake {
            sa,
            detected,
            nonces,
            ..
        } = *handshake;
        let called = sa.created;
        let session = self.add_session(
            Session::new(sa, path, detected, (local_id, psk), &self.settings, cx),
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
        handshake: Handshake,
        path: Path,
        tunnel: TunnelId,
        first_contact: bool,
        cx: &mut Context,
    ) -> Checked {
        let local_id = self.local_id(path.local.ip());
        let Some(psk) = cx.psk(&local_id, &self.key).cloned() else {
            self.fail(Cause::NoPsk, cx);
            return Ok(());
        };
        let id = local_id.to_wire();
        let auth = handshake.our_auth(&psk, &id);
        let mut payloads = vec![
            Payload::IdI(id),
            Payload::IdR(self.key.remote_id.to_wire()),
            auth,
        ];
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
        let mut session = Session::new(sa, path, detected, (local_id, &psk), &self.settings, cx);
        session.pending.first_contact = first_contact;
        self.add_session(session, cx);
        Ok(())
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
        let psk = cx.psk(&session.local_id, &self.key).required()?;
        let given = contents.responder_id().zip(contents.psk_auth());
        let proved = given.is_some_and(|(id, auth)| {
            let octets = prf.signed_octets(
                &request.peer_init,
                &request.nonces.initiator,
                &request.peer_sk_p,
                &id.body(),
                &request.intermediate,
            );
            prf.psk_auth(psk, &octets).matches(auth)
                && Identity::from_wire(id).as_ref() == Some(&self.key.remote_id)
        });
        if !proved {
            let (cause, tell) = match (contents.responder_id(), contents.error()) {
                (Some(id), _) if Identity::from_wire(id).as_ref() != Some(&self.key.remote_id) => {
                    (Cause::wrong_id(Some(id), session.path), true)
                }
                (Some(_), _) | (None, None) => {
                    (Cause::AuthenticationFailed { by_peer: false }, true)
                }
                (None, Some(NotifyKind::AUTHENTICATION_FAILED)) => {
                    (Cause::AuthenticationFailed { by_peer: true }, false)
                }
                (None, Some(kind)) => (
                    self.child_refusal(&request.child, kind, Pfs::NotInAuth),
                    false,
                ),
            };
            self.fail(cause, cx);
            self.end_session(id, tell, "authentication failed", cx);
            return Ok(());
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
