//! Finding a peer or a tunnel: by name, by identity, by address. And the ports that they need.

use std::collections::BTreeMap;
use std::net::IpAddr;

use crate::crypto::Random;
use crate::ike::context::Context;
use crate::ike::handshake::Responder;
use crate::ike::outbox::Stage;
use crate::ike::peer::Peer;
use crate::ike::{
    Action, Host, Identity, IkeSettings, JournalId, Listener, PeerKey, TunnelRef, limits,
};

pub struct Directory {
    /// The connections that are not deleted.
    pub names: BTreeMap<Box<str>, TunnelRef>,
    /// The tunnels that have lost their last name. An entry can outlast its tunnel for a minute.
    pub former: BTreeMap<Box<str>, TunnelRef>,
    pub keys: BTreeMap<PeerKey, JournalId>,
    pub responder: Responder,
    /// The peers whose ID is a pattern, by their address if they have one.
    patterns: BTreeMap<(Option<IpAddr>, JournalId), Identity>,
    /// With the number of peers that need each.
    listeners: BTreeMap<Listener, usize>,
}

impl Directory {
    pub fn new(random: &mut dyn Random) -> Self {
        Self {
            names: BTreeMap::new(),
            former: BTreeMap::new(),
            keys: BTreeMap::new(),
            responder: Responder::new(random),
            patterns: BTreeMap::new(),
            listeners: BTreeMap::new(),
        }
    }

    pub fn enter(&mut self, peer: &Peer, cx: &mut Context) {
        self.keys.insert(peer.key.clone(), peer.id);
        let place = (peer.key.remote.address(), peer.id);
        match peer.settings.signatures && peer.key.remote_id.is_pattern() {
            true => self.patterns.insert(place, peer.key.remote_id.clone()),
            false => self.patterns.remove(&place),
        };
        self.responder
            .add_peer(peer.key.remote.address(), peer.init_terms(), peer.id);
        self.listen(peer.listeners(), cx);
    }

    pub fn leave(&mut self, peer: &Peer, cx: &mut Context) {
        self.keys.remove(&peer.key);
        self.patterns.remove(&(peer.key.remote.address(), peer.id));
        self.responder
            .remove_peer(peer.key.remote.address(), peer.init_terms(), peer.id);
        self.unlisten(peer.listeners(), cx);
    }

    /// A port that is needed before and after stays open throughout.
    pub fn change_settings(&mut self, peer: &mut Peer, settings: IkeSettings, cx: &mut Context) {
        let before = peer.listeners();
        self.responder
            .remove_peer(peer.key.remote.address(), peer.init_terms(), peer.id);
        peer.settings = settings;
        peer.journaling.mark_changed();
        self.enter(peer, cx);
        self.unlisten(before, cx);
    }

    fn listen(&mut self, listeners: [Option<Listener>; 2], cx: &mut Context) {
        for listener in listeners.into_iter().flatten() {
            let users = self.listeners.entry(listener).or_default();
            *users += 1;
            if *users == 1 {
                cx.out.push(Stage::Policies, Action::Listen(listener));
            }
        }
    }

    fn unlisten(&mut self, listeners: [Option<Listener>; 2], cx: &mut Context) {
        for listener in listeners.into_iter().flatten() {
            match self.listeners.get_mut(&listener) {
                Some(users) if *users > 1 => *users -= 1,
                _ => {
                    self.listeners.remove(&listener);
                    cx.out.push(Stage::Report, Action::Unlisten(listener));
                }
            }
        }
    }

    /// The peers that may call from there, and whose pattern fits one of the names.
    pub fn with_pattern(
        &self,
        remote: IpAddr,
        names: &[Identity],
    ) -> impl Iterator<Item = JournalId> {
        let at = |address| {
            self.patterns
                .range((address, JournalId(0))..=(address, JournalId(u64::MAX)))
        };
        (at(Some(remote)).chain(at(None)))
            .filter(|(_, pattern)| names.iter().any(|name| name.fits(pattern)))
            .map(|((_, id), _)| *id)
    }

    /// The peers with this remote ID that `could_call`: those that also have the local ID
    /// asked for, or failing that any, since IDr is only a wish (RFC 7296 section 1.2).
    pub fn with_identity(
        &self,
        remote_id: Identity,
        local_id: Option<Identity>,
        could_call: impl Fn(JournalId) -> bool,
    ) -> Vec<JournalId> {
        let find = |local_id: Option<Identity>| -> Vec<_> {
            let first = PeerKey {
                remote_id: remote_id.clone(),
                local_id,
                local: None,
                remote: Host::Any,
            };
            let fits = |key: &PeerKey| {
                key.remote_id == first.remote_id
                    && (first.local_id.is_none() || key.local_id == first.local_id)
            };
            self.keys
                .range(&first..)
                .take_while(|(key, _)| fits(key))
                .map(|(_, id)| *id)
                .filter(|id| could_call(*id))
                .take(limits::PEERS_PER_IDENTITY)
                .collect()
        };
        Some(find(local_id))
            .filter(|found| !found.is_empty())
            .unwrap_or_else(|| find(None))
    }
}
