//! Defining a connection, and giving it a peer and a tunnel.

use super::Engine;
use super::definition::Definition;
use crate::ike::context::OrReport;
use crate::ike::journaling::Journaling;
use crate::ike::peer::Peer;
use crate::ike::spd::Existing;
use crate::ike::timers::Wake;
use crate::ike::tunnel::{Name, Standing, Tunnel};
use crate::ike::{Checked, Required};
use crate::ike::{
    CommandError, Connection, EventKind, Gateways, JournalId, Origin, Subnets, TunnelId, limits,
};

impl Engine {
    pub(super) fn add(&mut self, connection: Connection) -> Result<(), CommandError> {
        let section = (connection.origin.is_section()).then(|| connection.name.clone());
        let routed = (connection.origin == Origin::RoutedSection).then_some(false);
        let definition = self.check(connection, routed, self.directory.names.len())?;
        self.define(definition).or_report(&mut self.cx);
        // As under Libreswan, to add a section again undoes `down`.
        section.map_or(Ok(()), |name| {
            self.change(&name, |it| std::mem::take(&mut it.down))
        })
    }

    /// `count` is the number of connections besides this one.
    pub(super) fn check(
        &mut self,
        connection: Connection,
        start: Option<bool>,
        count: usize,
    ) -> Result<Definition, CommandError> {
        let definition = Definition::new(connection, start)?;
        let Connection {
            name,
            peer,
            subnets,
            ..
        } = &definition.connection;
        if count >= limits::CONNECTIONS && !self.directory.names.contains_key(name.as_str()) {
            return Err(definition
                .connection
                .invalid("the limit of 65,536 connections is reached"));
        }
        let has_them = (self.directory.names.get(name.as_str()))
            .and_then(|it| self.tunnel(*it))
            .is_some_and(|(_, old)| old.subnets == *subnets);
        if !has_them && self.connections_for(*subnets) >= limits::CONNECTIONS_PER_SUBNETS {
            return Err(definition
                .connection
                .invalid("64 other connections have the same subnets"));
        }
        if matches!(self.cx.leftovers.existing(*subnets, peer), Existing::Taken) {
            self.dump_wanted = true;
            return Err(CommandError::PolicyTaken {
                name: name.clone(),
                subnets: *subnets,
            });
        }
        Ok(definition)
    }

    fn connections_for(&self, subnets: Subnets) -> usize {
        (self.cx.policies.claimants(subnets))
            .filter_map(|place| Some(self.tunnel(place)?.1))
            .filter(|tunnel| tunnel.is_named())
            .map(|tunnel| tunnel.names.len())
            .sum()
    }

    /// A tunnel is its peer and subnets. So a definition that keeps both changes it in place,
    /// whatever it is called, and one that was just deleted comes back untouched.
    pub(super) fn define(
        &mut self,
        Definition {
            connection,
            start,
            digest,
        }: Definition,
    ) -> Checked {
        if let Ok((peer, tunnel)) = self.find(&connection.name)
            && let Some(name) = peer
                .tunnels
                .edit_unsaved(tunnel)?
                .names
                .iter_mut()
                .find(|name| name.digest == digest)
        {
            name.added = true;
            return Ok(());
        }
        // What the name was routed or initiated as carries over, so nothing leaves in the clear.
        let (routed, keep_up) = self.unname(&connection.name)?.unwrap_or_default();
        let id = self.peer_for(&connection);
        let Connection {
            name,
            origin,
            subnets,
            child,
            routing,
            ..
        } = connection;
        let existing = self.cx.policies.tunnel_of(id, subnets);
        let number = existing.map_or_else(|| self.new_tunnel(id, subnets, &name), Ok)?;
        // Another peer's tunnel for these subnets has a spare now.
        self.touch_claimants(subnets);
        let peer = self.peers.touch_tunnel(id, number)?;
        peer.failures.on_tunnel_defined();
        let tunnel = peer.tunnels.edit(number)?;
        let returns = std::mem::replace(&mut tunnel.standing, Standing::Named) != Standing::Named;
        if returns {
            tunnel.names.clear();
        }
        tunnel.names.reserve_exact(1);
        tunnel.names.push(Name {
            text: name.as_str().into(),
            origin,
            digest,
            added: true,
        });
        tunnel.settings = child;
        self.cx.hold_routing(subnets, &routing);
        let earlier = std::mem::replace(&mut tunnel.routing, routing);
        if existing.is_some() {
            self.cx.release_routing(subnets, &earlier);
        }
        tunnel.routed |= (routed && !peer.key.is_nobody()) || start.is_some();
        tunnel.keep_up = start.unwrap_or(tunnel.keep_up || keep_up);
        (tunnel.unsaved.create_retry, tunnel.unsaved.rekey_retry) = Default::default();
        // The gateway deletes a connection and adds it again when the peer has restarted. Unless that
        // peer is an ikeep, it has then lost the SAs that were kept.
        if returns {
            peer.probe_all();
        }
        (self.directory.names).insert(name.as_str().into(), (id, number));
        self.keep_former(&name)
    }

    /// Finds or makes the connection's peer, and gives it the connection's settings.
    fn peer_for(&mut self, connection: &Connection) -> JournalId {
        let cx = &mut self.cx;
        if let Some(peer) = self
            .directory
            .keys
            .get(&connection.peer)
            .and_then(|id| self.peers.touch(*id))
        {
            if peer.settings != connection.ike {
                self.directory
                    .change_settings(peer, connection.ike.clone(), cx);
                peer.initiator.finish(cx);
                peer.initiator.forget_failures();
                peer.review_sessions(cx);
            }
            return peer.id;
        }
        let peer = Peer::new(
            JournalId(cx.random.u64()),
            connection.peer.clone(),
            connection.ike.clone(),
            Journaling::new(cx.format),
        );
        self.directory.enter(&peer, cx);
        self.peers.all.entry(peer.id).or_insert(Box::new(peer)).id
    }

    /// If policies for its subnets are in the kernel already, the tunnel takes them over with
    /// their reqid, so that their SAs forward on until it has its own.
    fn new_tunnel(&mut self, id: JournalId, subnets: Subnets, name: &str) -> Checked<TunnelId> {
        let (cx, peer) = (&mut self.cx, self.peers.touch(id).required()?);
        let existing = match peer.key.is_nobody() {
            true => Existing::Free,
            false => cx.leftovers.existing(subnets, &peer.key),
        };
        let inherited = match existing {
            Existing::Inherited(inherited) => {
                inherited.filter(|(reqid, _)| cx.policies.subnets(*reqid).is_none())
            }
            Existing::Free | Existing::Taken => None,
        };
        let reqid = cx
            .policies
            .reqid(subnets)
            .or(inherited.map(|(reqid, _)| reqid))
            .unwrap_or_else(|| cx.unused_reqid());
        cx.leftovers.forget_own_policies(subnets);
        cx.policies.open(subnets, reqid, false);
        if inherited.is_some() {
            cx.out.report(Some(name), EventKind::TookOver);
        }
        let configured = peer
            .key
            .local
            .zip(peer.key.remote.address())
            .map(|(local, remote)| Gateways { local, remote });
        let tunnel_id = peer.journaling.new_tunnel_id()?;
        let tunnel = Tunnel {
            gateways: inherited.map(|(_, gateways)| gateways).or(configured),
            routed: matches!(existing, Existing::Inherited(_)),
            ..Tunnel::new(tunnel_id, subnets, reqid)
        };
        let claim = peer.claim(&tunnel, &mut Wake::new(cx.now), cx);
        cx.policies.claim(subnets, claim);
        peer.tunnels.insert(Box::new(tunnel));
        Ok(tunnel_id)
    }
}
