//! From a caller's IKE_AUTH request to the peer that it proves to be.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::Engine;
use crate::ike::context::OrReport;
use crate::ike::handshake::{Caller, Proof};
use crate::ike::peer::Peer;
use crate::ike::{
    Candidate, Cause, Certified, Computed, Dropped, EventKind, JournalId, Required, limits,
};

impl Engine {
    /// The peers that a caller could be, the likeliest first.
    fn candidates(&self, caller: &Caller) -> Vec<&Peer> {
        let (names, wish, mut seen) = (caller.names(), caller.wish(), BTreeSet::new());
        let could_call = |id| self.peers.get(id).is_some_and(|peer| caller.could_be(peer));
        let named = (names.iter()).flat_map(|name| {
            (self.directory).with_identity(name.clone(), wish.clone(), could_call)
        });
        let by_pattern = self.directory.with_pattern(caller.path.remote.ip(), &names);
        let mut candidates: Vec<&Peer> = (named.chain(by_pattern.filter(|id| could_call(*id))))
            .filter(|id| seen.insert(*id))
            .filter_map(|id| self.peers.get(id))
            .take(limits::PEERS_PER_IDENTITY)
            .collect();
        if candidates.len() > 1 {
            let asked = caller.contents.selectors(false);
            let has_tunnel =
                |peer: &Peer| asked.is_some_and(|it| peer.grant(it, &self.cx).is_some());
            candidates.sort_by_cached_key(|peer| {
                (!has_tunnel(peer), peer.key.remote.address().is_none())
            });
        }
        candidates
    }

    pub(super) fn identify(&mut self, caller: Caller) -> Result<(), Dropped> {
        let candidates = self.candidates(&caller);
        let with_certificates = |peer: &&Peer| {
            let (credentials, local) = (
                peer.certificates(&self.cx)?,
                peer.local_id(caller.path.local.ip()),
            );
            Some(Candidate {
                peer: peer.id,
                expected: peer.key.remote_id.clone(),
                answer: caller.handshake.unsigned(&local, credentials),
            })
        };
        let to_check = candidates
            .iter()
            .filter(|_| caller.signs())
            .filter_map(with_certificates);
        let to_check: Vec<_> = to_check.take(limits::PEERS_PER_CERTIFICATE).collect();
        if !to_check.is_empty()
            && let Some(evidence) = caller.evidence()
        {
            return (self.directory.responder).check(caller, evidence, to_check, &mut self.cx);
        }
        let verdicts = (candidates.iter()).map(|peer| (peer.id, caller.verify_psk(peer, &self.cx)));
        match verdicts.min_by_key(|(_, verdict)| verdict.is_err()) {
            Some((id, verdict)) => self.conclude(caller, id, verdict, None),
            None => {
                let cause = match caller.certificate() {
                    Some(Err(flaw)) => flaw.into(),
                    _ => Cause::wrong_id(caller.contents.initiator_id(), caller.path),
                };
                self.blame(self.directory.responder.suspects(caller.path), cause);
                self.directory.responder.refuse(caller, &mut self.cx);
            }
        }
        Ok(())
    }

    pub(super) fn on_computed(&mut self, computed: Computed) {
        match computed {
            Computed::Signed(spi, signed) => {
                if let Some(peer) =
                    (self.cx.ike_spis.get(&spi)).and_then(|id| self.peers.touch(*id))
                {
                    peer.initiator.on_signed(spi, signed);
                }
            }
            Computed::Believed(spi, id, certified, signed) => {
                let Some(caller) = self.directory.responder.take_checked(spi) else {
                    return;
                };
                // After a reload, the caller's retransmission is judged by the new files.
                let is_current = |peer: &&Peer| {
                    caller.could_be(peer)
                        && (peer.certificates(&self.cx))
                            .is_some_and(|it| Arc::ptr_eq(it, &signed.credentials))
                };
                match self.peers.get(id).filter(is_current) {
                    Some(peer) => {
                        let verdict = caller.check_suite(peer).and_then(|()| signed.try_into());
                        self.conclude(caller, id, verdict, Some(certified));
                    }
                    None => self.directory.responder.put_back(caller),
                }
            }
            Computed::Disbelieved(spi, flaws) => {
                if let Some(caller) = self.directory.responder.take_checked(spi) {
                    (flaws.into_iter()).for_each(|(id, flaw)| self.blame(vec![id], flaw.into()));
                    self.directory.responder.refuse(caller, &mut self.cx);
                }
            }
        }
    }

    /// Answers a caller as this peer, with our own proof or with a refusal.
    fn conclude(
        &mut self,
        caller: Caller,
        id: JournalId,
        verdict: Result<Proof, Cause>,
        certified: Option<Box<Certified>>,
    ) {
        match verdict {
            Ok(_) if self.peers.get(id).is_some_and(Peer::awaits_first_contact) => {
                self.directory.responder.put_back(caller)
            }
            Ok(proof) => {
                let (peer, cx) = (self.peers.touch(id).required(), &mut self.cx);
                (peer.and_then(|it| it.accept_caller(caller, &proof, certified, cx))).or_report(cx);
            }
            Err(cause) => {
                self.blame(vec![id], cause);
                self.directory.responder.refuse(caller, &mut self.cx);
            }
        }
    }

    /// Notes a failure that anyone could have caused, with those peers that are not up anyway. It
    /// counts as a peer's own failure only if it came from that peer's configured address.
    pub(super) fn blame(&mut self, suspects: Vec<JournalId>, cause: Cause) {
        let is_down = |id: &JournalId| {
            self.peers
                .get(*id)
                .is_some_and(|peer| peer.best_session().is_none_or(|it| it.is_outdated()))
        };
        let down: Vec<_> = suspects.into_iter().filter(is_down).collect();
        if down.is_empty() {
            self.cx.out.report(None, EventKind::Failed(cause.clone()));
        }
        for id in down {
            match self.peers.touch(id) {
                Some(peer) if peer.key.remote.address().is_some() => {
                    peer.fail(cause.clone(), &mut self.cx);
                }
                Some(peer) => {
                    let name = peer.tunnels.iter().next().and_then(|it| it.name());
                    peer.failures
                        .note_refused_caller(cause.clone(), name, &mut self.cx);
                }
                None => {}
            }
        }
    }
}
