//! The keyring that the engine gets.

use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::Arc;

use super::secrets::Secrets;
use crate::crypto::Secret;
use crate::ike::{Identity, Keyring, PeerKey};
use crate::pki::Credentials;

/// What a tunnel in ikeep.toml authenticates with.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Credential {
    Psk(Secret),
    Certificates(Arc<Credentials>),
}

/// What is known of the key of a peer in a file.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Key {
    Known(Credential),
    /// The file from which it was last read has been deleted.
    Withdrawn,
    /// This process has never been able to read it.
    Unknown,
}

/// A peer of ikeep.toml has its own key. Every other peer is looked up in the secrets files.
#[derive(Clone, Default)]
pub struct Keys {
    pub tunnels: Rc<BTreeMap<PeerKey, Key>>,
    /// The certificates for the peers of ipsec.conf.
    pub sections: Rc<BTreeMap<PeerKey, Key>>,
    pub secrets: Rc<Secrets>,
    /// Whether a key that `secrets` lacks is gone, rather than not yet written or read.
    pub secrets_complete: bool,
}

impl Keyring for Keys {
    fn psk(&self, local: &Identity, peer: &PeerKey) -> Option<&Secret> {
        match self.tunnels.get(peer) {
            Some(Key::Known(Credential::Psk(key))) => Some(key),
            Some(_) => None,
            None => self.secrets.find(local, &peer.remote_id),
        }
    }

    fn certificates(&self, peer: &PeerKey) -> Option<&Arc<Credentials>> {
        match self.tunnels.get(peer).or(self.sections.get(peer))? {
            Key::Known(Credential::Certificates(credentials)) => Some(credentials),
            _ => None,
        }
    }

    fn is_withdrawn(&self, local: &Identity, peer: &PeerKey) -> bool {
        match self.tunnels.get(peer) {
            Some(key) => *key == Key::Withdrawn,
            None => self.secrets_complete && self.psk(local, peer).is_none(),
        }
    }

    fn is_distrusted(&self, local: &Identity, peer: &PeerKey) -> bool {
        match self
            .sections
            .get(peer)
            .filter(|_| !self.tunnels.contains_key(peer))
        {
            Some(key) => *key == Key::Withdrawn,
            None => self.is_withdrawn(local, peer),
        }
    }
}
