//! IKE_AUTH with a pre-shared key, in both roles (RFC 7296 sections 1.2, 2.15 and 2.21.2).

use super::half_open::{HalfOpen, Progress};
use super::handshake::Handshake;
use super::{Contents, Refusal};
use crate::crypto::{Pair, Secret};
use crate::ike::context::Context;
use crate::ike::peer::Peer;
use crate::ike::proposals::{IkeTerms, Pfs};
use crate::ike::sa::{AuthRequest, Lineage, LineageId, Phase, Purpose, Received};
use crate::ike::{Cause, Dropped, EventKind, Host, Identity, Path, TunnelId, limits};
use crate::wire::{Exchange, Header, IkeSpi, MessageId, NotifyKind, Payload};

/// An IKE_AUTH request on a half-open SA, decrypted but not yet believed.
pub struct Caller {
    entry: (IkeSpi, super::half_open::Origin, crate::ike::Time),
    handshake: Box<Handshake>,
    header: Header,
    pub path: Path,
    pub contents: Contents,
}

impl Context {
    /// `None` if there is nothing more to do about the message.
    pub fn open_auth(
        &mut self,
        path: Path,
        header: Header,
        bytes: &[u8],
    ) -> Result<Option<Caller>, Dropped> {
        let spi = header.receiver_spi();
        let handshake = self.half_open.answered(spi).ok_or(Dropped::UnknownSa)?;
        if header.exchange != Exchange::IKE_AUTH || header.id != MessageId(1) {
            return Err(Dropped::OutOfWindow);
        }
        let contents = match handshake.sa.receive(header, bytes)? {
            Received::New(contents) => contents
                .map_err(|_| Refusal::SYNTAX)
                .and_then(Contents::understood),
            Received::Partial => {
                self.half_open.note_fragment(spi);
                return Ok(None);
            }
            Received::Repeat => {
                self.out.send_all(path, &handshake.sa.response);
                return Ok(None);
            }
        };
        let Some(HalfOpen {
            origin,
            since,
            progress: Progress::Answered(handshake),
        }) = self.half_open.remove(spi)
        else {
            return Ok(None);
        };
        let caller = Caller {
            entry: (spi, origin, since),
            handshake,
            header,
            path,
            contents: Contents::default(),
        };
        match contents {
            Ok(contents) => Ok(Some(Caller { contents, ..caller })),
            Err(refusal) => {
                caller.turn_away(refusal, self);
                Err(Dropped::Malformed)
            }
        }
    }
}

impl Caller {
    /// Who it says it is, and whom it says it wants.
    pub fn identities(&self) -> Option<(Identity, Option<Identity>)> {
        let claimed = Identity::from_wire(self.contents.initiator_id()?)?;
        Some((
            claimed,
            self.contents.responder_id().and_then(Identity::from_wire),
        ))
    }

    /// Whether it may be this peer, whose ID it has claimed.
    pub fn could_be(&self, peer: &Peer) -> bool {
        let elsewhere =
            matches!(peer.key.remote, Host::Address(address) if address != self.path.remote.ip());
        !elsewhere && !peer.tunnels.is_empty() && peer.door().admits(self.path)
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

    /// Every failure gets the same answer, so that a stranger cannot probe for IDs.
    pub fn refuse(self, cx: &mut Context) {
        self.turn_away(Refusal::of(NotifyKind::AUTHENTICATION_FAILED), cx);
    }

    /// The half-open SA stays, to repeat the refusal.
    fn turn_away(self, refusal: Refusal, cx: &mut Context) {
        let Self {
            entry: (spi, origin, since),
            mut handshake,
            header,
            path,
            ..
        } = self;
        handshake.sa.respond(header, refusal.payloads(), path, cx);
        cx.half_open.insert(
            spi,
            HalfOpen {
                origin,
                since,
                progress: Progress::Answered(handshake),
            },
        );
    }
}

impl Peer {
    /// Answers a caller that has been verified.
    pub fn welcome(&mut self, caller: Caller, psk: &Secret, cx: &mut Context) -> Option<()> {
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
            sa, traits, nonces, ..
        } = *handshake;
        let lineage = self.add_lineage(
            Lineage::new(sa, path, traits, (local_id, psk), &self.settings, cx),
            cx,
        );
        self.establish(lineage, cx);
        // The IKE SA stands even if its first child is refused, or if none is asked for.
        if contents.proposals().is_some() {
            let nonces = Pair {
                initiator: nonces.initiator.as_slice(),
                responder: nonces.responder.as_slice(),
            };
            let child = self.answer_child(lineage, &contents, Some(nonces), cx);
            payloads.extend(child.unwrap_or_else(|refusal| refusal.payloads()));
        }
        self.lineages
            .edit(lineage)?
            .current_mut()?
            .respond(header, payloads, path, cx);
        Some(())
    }

    /// Sends IKE_AUTH, with a first child for `tunnel`.
    pub fn authenticate(
        &mut self,
        handshake: Handshake,
        path: Path,
        tunnel: TunnelId,
        cx: &mut Context,
    ) -> Option<()> {
        let local_id = self.local_id(path.local.ip());
        let psk = cx.psk(&local_id, &self.key)?.clone();
        let id = local_id.to_wire();
        let auth = handshake.our_auth(&psk, &id);
        let mut payloads = vec![
            Payload::IdI(id),
            Payload::IdR(self.key.remote_id.to_wire()),
            auth,
        ];
        let (child, asked) = self.child_request(tunnel, None, None, path, cx)?;
        payloads.extend(asked);

        let Handshake {
            mut sa,
            traits,
            sk_p,
            nonces,
            messages,
        } = handshake;
        let request = AuthRequest {
            peer_init: messages.responder,
            peer_sk_p: sk_p.responder,
            nonces,
            child,
        };
        sa.ask(Purpose::Auth(Box::new(request)), payloads, path, cx);
        self.add_lineage(
            Lineage::new(sa, path, traits, (local_id, &psk), &self.settings, cx),
            cx,
        );
        Some(())
    }

    pub(super) fn on_auth_response(
        &mut self,
        id: LineageId,
        request: &AuthRequest,
        contents: &Contents,
        cx: &mut Context,
    ) -> Option<()> {
        let lineage = self.lineages.get(id)?;
        let prf = lineage.sas.first()?.suite.prf;
        let psk = cx.psk(&lineage.local_id, &self.key)?;
        let given = contents.responder_id().zip(contents.psk_auth());
        let proved = given.is_some_and(|(id, auth)| {
            let proof = prf.psk_auth(
                psk,
                &request.peer_init,
                &request.nonces.initiator,
                &request.peer_sk_p,
                &id.body(),
            );
            proof.matches(auth) && Identity::from_wire(id).as_ref() == Some(&self.key.remote_id)
        });
        if !proved {
            let (cause, tell) = match (contents.responder_id(), contents.error()) {
                (Some(id), _) if Identity::from_wire(id).as_ref() != Some(&self.key.remote_id) => {
                    (Cause::wrong_id(Some(id), lineage.path), true)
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
            self.end_lineage(id, tell, "authentication failed", cx);
            return None;
        }
        self.establish(id, cx);
        let nonces = Pair {
            initiator: request.nonces.initiator.as_slice(),
            responder: request.nonces.responder.as_slice(),
        };
        self.on_child_response(id, &request.child, contents, Some(nonces), cx)
    }

    fn add_lineage(&mut self, mut lineage: Lineage, cx: &mut Context) -> LineageId {
        while self.lineages.get(lineage.id).is_some() {
            lineage.id.0 = lineage.id.0.wrapping_add(1);
        }
        let worth = |it: &&Lineage| {
            (
                it.is_established(),
                it.is_answering(),
                it.work.live_children > 0,
                it.born,
            )
        };
        let least = self.lineages.iter().min_by_key(worth).map(|it| it.id);
        if let Some(least) = least.filter(|_| self.lineages.len() >= limits::IKE_SAS_PER_PEER) {
            self.end_lineage(least, false, "the peer has too many", cx);
            self.forget_lineage(least, cx);
        }
        let id = lineage.id;
        cx.ike_spis
            .extend(lineage.sas.iter().map(|sa| (sa.local_spi(), self.id)));
        self.lineages.insert(Box::new(lineage));
        id
    }

    fn establish(&mut self, id: LineageId, cx: &mut Context) -> Option<()> {
        // A peer that makes a new IKE SA may have lost the others. Asking them tells as much as
        // INITIAL_CONTACT would, and cannot be wrong about SAs that crossed.
        let others = self.lineages.iter().any(Lineage::is_established);
        if self.lineages.get(id)?.initiator {
            self.lineages
                .iter_live()
                .for_each(|other| other.challenge(cx));
        }
        let lineage = self.lineages.edit(id)?;
        // A caller may have died since it sent its request, so it first has to show life.
        lineage.watch.unproven = others && !lineage.initiator;
        lineage.watch.probe_wanted |= lineage.watch.unproven;
        let (remote, encapsulated) = (lineage.path.remote, lineage.is_encapsulated());
        let sa = lineage.sas.first_mut()?;
        sa.phase = Phase::Current;
        let suite = sa.suite;
        self.group = Some(suite.group);
        self.trouble.clear();
        self.last_caller.clear();
        self.review_lineages(cx);
        self.unsettle_all();
        self.report(
            EventKind::IkeEstablished {
                remote,
                suite,
                encapsulated,
            },
            cx,
        );
        Some(())
    }
}
