//! The keyring that the engine gets.

use std::rc::Rc;

use super::secrets::Secrets;
use super::tunnels::PeerKeys;
use crate::crypto::Secret;
use crate::ike::{Identity, Keyring, PeerKey};

/// A tunnel of ikeep.toml has its own key. Every other peer is looked up in the secrets files.
#[derive(Clone, Default)]
pub struct Keys {
    pub tunnels: Rc<PeerKeys>,
    pub secrets: Rc<Secrets>,
}

impl Keyring for Keys {
    fn psk(&self, local: &Identity, peer: &PeerKey) -> Option<&Secret> {
        self.tunnels
            .get(peer)
            .or_else(|| self.secrets.find(local, &peer.remote_id))
    }
}
