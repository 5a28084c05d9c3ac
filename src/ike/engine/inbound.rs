//! From a datagram to the peer or the handshake that it is for.

use super::Engine;
use crate::ike::{Dropped, Path, Role};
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
                let caller =
                    (self.directory.responder).open_auth(path, header, bytes, &mut self.cx)?;
                caller.map_or(Ok(()), |caller| self.identify(caller))
            }
        }
    }
}
