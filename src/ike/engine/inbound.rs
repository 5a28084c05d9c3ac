//! From a datagram to the peer or the handshake that it is for.

use super::Engine;
use crate::ike::Role;
use crate::ike::context::OrReport;
use crate::ike::handshake::Caller;
use crate::ike::peer::Peer;
use crate::ike::{Cause, Dropped, EventKind, JournalId, Path};
use crate::ike::{Checked, Required};
use crate::wire::{Datagram, Exchange, Header, ParseError};

impl Engine {
    pub(super) fn on_datagram(&mut self, path: Path, bytes: &[u8]) -> Result<(), Dropped> {
        let bytes = match Datagram::classify(path.local.port(), bytes) {
            Datagram::Ike(message) => message,
            Datagram::Keepalive => return Ok(()),
            Datagram::Esp => return Err(Dropped::NotIke),
        };
        let header = match Header::parse(bytes) {
            Ok(header) => header,
            Err(ParseError::Version(3.., header)) if header.opens() => {
                return self
                    .directory
                    .responder
                    .refuse_version(path, header, &mut self.cx);
            }
            Err(_) => return Err(Dropped::NotIke),
        };
        let init = header.exchange == Exchange::IKE_SA_INIT;
        if init && !header.response {
            // A standby has no PSK. An answer would only make the peer doubt the SA that it has.
            if self.cx.role == Role::Standby {
                return Err(Dropped::UnknownPeer);
            }
            if let Some(cause) =
                self.directory
                    .responder
                    .answer_init(path, header, bytes, &mut self.cx)?
            {
                self.blame(self.directory.responder.suspects(path), cause);
            }
            return Ok(());
        }
        let owner = self.cx.ike_spis.get(&header.receiver_spi()).copied();
        match owner.and_then(|id| self.peers.touch(id)) {
            Some(peer) if init || header.exchange == Exchange::IKE_INTERMEDIATE => {
                peer.on_init_response(path, header, bytes, &mut self.cx)
            }
            Some(peer) => peer.receive(path, header, bytes, &mut self.cx),
            None => {
                if let Some(caller) =
                    (self.directory.responder).open_auth(path, header, bytes, &mut self.cx)?
                {
                    self.identify(caller).or_report(&mut self.cx);
                }
                Ok(())
            }
        }
    }

    /// Hands a caller to the peer that it proves to be.
    fn identify(&mut self, caller: Caller) -> Checked {
        let named = caller
            .identities()
            .map(|(remote, local)| self.directory.with_identity(remote, local));
        let mut candidates: Vec<&Peer> = named
            .into_iter()
            .flatten()
            .filter_map(|id| self.peers.get(id))
            .collect();
        candidates.retain(|peer| caller.could_be(peer));
        if candidates.len() > 1 {
            let proposed = caller.contents.selectors(false).map(|it| it.proposed());
            let has_tunnel = |peer: &Peer| {
                (proposed.as_ref()).is_some_and(|it| peer.grant(it, &self.cx).is_some())
            };
            candidates.sort_by_cached_key(|peer| {
                (!has_tunnel(peer), peer.key.remote.address().is_none())
            });
        }
        let verdicts = candidates
            .iter()
            .map(|peer| (peer.id, caller.verify(peer, &self.cx)));
        match verdicts.min_by_key(|(_, verdict)| verdict.is_err()) {
            Some((id, Ok(_))) if self.peers.get(id).is_some_and(Peer::awaits_first_contact) => {
                self.directory.responder.put_back(caller);
                return Ok(());
            }
            Some((id, Ok(psk))) => {
                return self
                    .peers
                    .touch(id)
                    .required()?
                    .accept_caller(caller, &psk, &mut self.cx);
            }
            Some((id, Err(cause))) => self.blame(vec![id], cause),
            None => {
                let cause = Cause::wrong_id(caller.contents.initiator_id(), caller.path);
                self.blame(self.directory.responder.suspects(caller.path), cause);
            }
        }
        self.directory.responder.refuse(caller, &mut self.cx);
        Ok(())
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
