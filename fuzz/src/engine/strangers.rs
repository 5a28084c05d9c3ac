//! What those without the key can send.

use ikeep::crypto::Group;
use ikeep::ike::*;
use ikeep::wire::{Datagram, Exchange, Header, IkeSpi};
use proto_tests::sim::peer::Peer;

use super::Script;

impl Script<'_> {
    /// The peer's last datagram with one byte changed.
    pub fn forge(&mut self) -> Option<()> {
        let path = self.peer.reverse();
        let mut datagram = Datagram::frame(path.local.port(), &self.peer.last);
        let place = usize::from(self.byte());
        *datagram.get_mut(place)? ^= self.byte().max(1);
        // Nothing protects the response to IKE_SA_INIT, so a changed one can be as good.
        let may_count = Header::parse(&self.peer.last)
            .is_ok_and(|it| it.response && it.exchange == Exchange::IKE_SA_INIT);
        self.world.deliver(path, &datagram, !may_count);
        Some(())
    }

    /// Enough unfinished handshakes that the next needs a cookie. It is slow, so once will do.
    pub fn crowd(&mut self) -> Option<()> {
        if std::mem::replace(&mut self.crowded, true) {
            return None;
        }
        let mut stranger = Peer::new(1 + usize::from(self.flag()));
        stranger.suite.group = Group::Curve25519;
        let (path, (_, mut request)) = (stranger.reverse(), stranger.init_request());
        for spi in 1..=limits::COOKIE_THRESHOLD as u64 {
            request.header.initiator_spi = IkeSpi(spi);
            let datagram = Datagram::frame(path.local.port(), &request.encode());
            self.world.deliver(path, &datagram, true);
        }
        Some(())
    }
}
