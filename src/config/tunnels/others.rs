//! Checks a tunnel against the sound ones before it in the file.

use std::collections::{BTreeMap, HashMap, HashSet};

use super::tunnel::{Conflict, conflict};
use super::{Pair, Tunnel};
use crate::config::Credential;
use crate::ike::{InterfaceId, PeerKey, Subnets, limits};

/// Finds the sound tunnels by their positions in the list of them.
#[derive(Default)]
pub(super) struct Others {
    /// By a pair of subnets and the tunnel's priority.
    subnets: BTreeMap<(Subnets, u8), usize>,
    /// The first with each peer, and with each interface.
    peers: BTreeMap<PeerKey, usize>,
    interfaces: HashMap<InterfaceId, usize>,
    /// Those with an interface, by the first tunnel with their peer and by what that peer can ask for.
    routed: HashMap<(usize, Subnets), usize>,
}

fn as_asked_for(subnets: Subnets) -> Subnets {
    Subnets {
        interface: None,
        ..subnets
    }
}

impl Others {
    pub fn pairs(&self) -> usize {
        self.subnets.len()
    }

    pub fn add(&mut self, tunnel: &Tunnel, index: usize) {
        let peer = *self.peers.entry(tunnel.peer.clone()).or_insert(index);
        for Pair {
            subnets, routing, ..
        } in &tunnel.pairs
        {
            self.subnets.insert((*subnets, routing.priority), index);
            if let Some(interface) = subnets.interface {
                self.interfaces.entry(interface).or_insert(index);
                self.routed.insert((peer, as_asked_for(*subnets)), index);
            }
        }
    }

    pub fn check(
        &self,
        tunnel: &Tunnel,
        key: &Credential,
        sound: &[(Tunnel, Credential)],
    ) -> Result<(), Conflict> {
        let peer = self.peers.get(&tunnel.peer).copied();
        if let Some((other, other_key)) = peer.and_then(|it| sound.get(it)) {
            let shared = format!(
                "tunnel {:?} has the same peer and IDs, so the two share an IKE SA; give them the same",
                other.name
            );
            if other_key != key {
                return conflict(tunnel.key_file.setting(), format!("{shared} key"));
            }
            if other.ike != tunnel.ike {
                let what = "ports, encapsulation, ike_proposals, ike_lifetime and dpd_delay";
                return conflict("peer", format!("{shared} {what}"));
            }
        }
        let at = |index: &usize| sound.get(*index).map(|(it, _)| it);
        let mut own = HashSet::new();
        for Pair {
            subnets, routing, ..
        } in &tunnel.pairs
        {
            let sharing = |it: Subnets| {
                self.subnets
                    .range((it, 0)..=(it, u8::MAX))
                    .filter_map(|(_, it)| at(it))
            };
            let asked = as_asked_for(*subnets);
            let with_same_peer = (sharing(asked).find(|it| it.peer == tunnel.peer))
                .or_else(|| at(self.routed.get(&(peer?, asked))?))
                .or((!own.insert(subnets)).then_some(tunnel));
            let why = match (
                with_same_peer,
                self.subnets.get(&(*subnets, routing.priority)).and_then(at),
            ) {
                (Some(other), _) => format!(
                    "is already in tunnel {:?}, with the same peer and IDs",
                    other.name
                ),
                (None, Some(other)) => {
                    format!(
                        "is already in tunnel {:?}; to make this a spare, give it a higher `priority` number",
                        other.name
                    )
                }
                _ if sharing(*subnets).count() >= limits::CONNECTIONS_PER_SUBNETS => {
                    "has 64 other peers".into()
                }
                _ => continue,
            };
            return conflict("remote_subnets", format!("{subnets} {why}"));
        }
        self.check_interface(tunnel, at)
    }

    fn check_interface<'a>(
        &self,
        tunnel: &Tunnel,
        at: impl Fn(&usize) -> Option<&'a Tunnel>,
    ) -> Result<(), Conflict> {
        let interface_of = |tunnel: &Tunnel| tunnel.pairs.first()?.routing.interface.clone();
        let Some(ours) = interface_of(tunnel) else {
            return Ok(());
        };
        let other = self
            .interfaces
            .get(&InterfaceId::of(&ours.name))
            .and_then(at);
        match other.and_then(|it| Some((&it.name, interface_of(it)?))) {
            Some((_, theirs)) if theirs.name != ours.name => conflict(
                "interface",
                format!(
                    "this name gives the same ID as {}; choose another",
                    theirs.name
                ),
            ),
            Some((other, theirs)) if theirs.mtu != ours.mtu => conflict(
                "interface",
                format!("tunnel {other:?} has this interface with another `mtu`"),
            ),
            None if self.interfaces.len() >= limits::INTERFACES => {
                conflict("interface", "the file has more than 4,096 interfaces")
            }
            _ => Ok(()),
        }
    }
}
