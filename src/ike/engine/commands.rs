//! Adding, changing and deleting connections.

use std::collections::BTreeSet;

use super::Engine;
use super::definition::Definition;
use crate::ike::kernel::Site;
use crate::ike::peer::Peer;
use crate::ike::tunnel::{Gateways, Live, Name, Tunnel};
use crate::ike::{
    Command, CommandError, Connection, EventKind, Host, JournalId, Origin, Subnets, Time, limits,
    timing,
};

impl Engine {
    pub fn command(&mut self, now: Time, command: Command) -> Result<(), CommandError> {
        self.cx.now = now;
        if matches!(
            command,
            Command::Add(_) | Command::Route(_) | Command::Initiate(_) | Command::Polled
        ) {
            for subnets in self.cx.policies.polled(now) {
                self.touch_claimants(subnets);
            }
        }
        let result = match command {
            Command::Add(connection) => self.add(*connection),
            Command::Configure(connections) => self.configure(connections),
            Command::Route(name) => self.change(&name, |tunnel| {
                !std::mem::replace(&mut tunnel.guarded, true)
            }),
            Command::Initiate(name) => self.initiate(&name),
            Command::Down(name) => self.take_down(&name),
            Command::Delete(name) => self
                .unname(&name, Some("deleted"))
                .map(drop)
                .ok_or(CommandError::Unknown(name)),
            Command::Rekey { name, ike } => self.rekey(&name, ike),
            Command::Polled => Ok(()),
            Command::Shutdown => {
                self.finish_deletes();
                Ok(())
            }
            Command::Cleanup => {
                self.clean_up();
                Ok(())
            }
        };
        self.settle();
        result
    }

    fn find(&mut self, name: &str) -> Result<(&mut Peer, Subnets), CommandError> {
        let found = self.directory.names.get(name).copied();
        let found =
            found.and_then(|(id, subnets)| Some((self.peers.touch_tunnel(id, subnets)?, subnets)));
        found.ok_or_else(|| CommandError::Unknown(name.into()))
    }

    /// `change` says whether it changed anything that is saved.
    fn change(
        &mut self,
        name: &str,
        change: impl FnOnce(&mut Tunnel) -> bool,
    ) -> Result<(), CommandError> {
        let (peer, subnets) = self.find(name)?;
        if peer.tunnels.live(subnets).is_some_and(change) {
            peer.tunnels.edit(subnets);
        }
        Ok(())
    }

    fn initiate(&mut self, name: &str) -> Result<(), CommandError> {
        let (peer, subnets) = self.find(name)?;
        let by_whack = peer
            .tunnels
            .get(subnets)
            .is_some_and(|it| !it.down && it.names.iter().all(|name| name.origin == Origin::Whack));
        if by_whack && peer.key.remote == Host::Any && peer.best_lineage().is_none() {
            return Err(CommandError::NoAddress(name.into()));
        }
        peer.attempt_retry = Default::default();
        self.change(name, |tunnel| {
            tunnel.live.create_retry = Default::default();
            let before = (tunnel.guarded, tunnel.keep_up, tunnel.down);
            (tunnel.guarded, tunnel.keep_up, tunnel.down) = (true, true, false);
            before != (true, true, false)
        })
    }

    fn take_down(&mut self, name: &str) -> Result<(), CommandError> {
        self.change(name, |tunnel| !std::mem::replace(&mut tunnel.down, true))?;
        let id = self.find(name)?.0.id;
        if let Some(peer) = self
            .peers
            .touch(id)
            .filter(|peer| peer.tunnels.iter().all(|tunnel| tunnel.down))
        {
            for id in peer.lineages.ids() {
                peer.end_lineage(
                    id,
                    true,
                    "all its connections were taken down",
                    &mut self.cx,
                );
            }
        }
        Ok(())
    }

    fn rekey(&mut self, name: &str, ike: bool) -> Result<(), CommandError> {
        let (peer, subnets) = self.find(name)?;
        let children = peer
            .tunnels
            .get(subnets)
            .into_iter()
            .flat_map(|tunnel| peer.children_of(tunnel));
        let active: Vec<_> = children
            .filter(|(child, _)| child.is_active())
            .map(|(child, _)| (child.inbound_spi, child.lineage))
            .collect();
        for (spi, lineage) in &active {
            let flag = match ike {
                true => peer
                    .lineages
                    .edit(*lineage)
                    .map(|lineage| &mut lineage.rekey_now),
                false => peer.children.edit(*spi).map(|child| &mut child.rekey_now),
            };
            flag.into_iter().for_each(|flag| *flag = true);
        }
        active
            .first()
            .map(drop)
            .ok_or_else(|| CommandError::NotUp(name.into()))
    }

    fn add(&mut self, connection: Connection) -> Result<(), CommandError> {
        let definition = self.check(connection, None, self.directory.names.len())?;
        self.define(definition);
        Ok(())
    }

    fn configure(&mut self, connections: Vec<(Connection, bool)>) -> Result<(), CommandError> {
        let old = self.names_where(|name| name.origin == Origin::Config);
        let others = self.directory.names.len() - old.len();
        let mut names = BTreeSet::new();
        let mut definitions = Vec::with_capacity(connections.len());
        for (connection, start) in connections {
            if !names.insert(connection.name.clone()) {
                return Err(connection.invalid("the name is used twice"));
            }
            let connection = Connection {
                origin: Origin::Config,
                ..connection
            };
            definitions.push(self.check(connection, Some(start), others + definitions.len())?);
        }
        for name in old.iter().filter(|name| !names.contains(&***name)) {
            self.unname(name, Some("it is no longer configured"));
        }
        definitions
            .into_iter()
            .for_each(|definition| _ = self.define(definition));
        Ok(())
    }

    /// `count` is the number of connections besides this one.
    fn check(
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
        if matches!(self.cx.leftovers.site(*subnets, peer), Site::Taken) {
            self.dump_wanted = true;
            return Err(CommandError::PolicyTaken {
                name: name.clone(),
                subnets: *subnets,
            });
        }
        Ok(definition)
    }

    /// A tunnel is its peer and subnets. So a definition that keeps both changes it in place,
    /// whatever it is called, and one that was just deleted comes back untouched.
    fn define(
        &mut self,
        Definition {
            connection,
            start,
            digest,
        }: Definition,
    ) -> Option<()> {
        if let Ok((peer, subnets)) = self.find(&connection.name)
            && let Some(name) = peer
                .tunnels
                .live(subnets)?
                .names
                .iter_mut()
                .find(|name| name.digest == digest)
        {
            name.added = true;
            return Some(());
        }
        // What the name was routed or initiated as carries over, so nothing leaves in the clear.
        let (guarded, keep_up) = self.unname(&connection.name, None).unwrap_or_default();
        let id = self.peer_for(&connection);
        let Connection {
            name,
            origin,
            subnets,
            child,
            ..
        } = connection;
        if self.peers.get(id)?.tunnels.get(subnets).is_none() {
            self.new_tunnel(id, subnets, &name);
        }
        let peer = self.peers.touch_tunnel(id, subnets)?;
        peer.refusal.clear();
        let tunnel = peer.tunnels.edit(subnets)?;
        if tunnel.tombstone.take().is_some() {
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
        tunnel.guarded |= guarded || start.is_some();
        tunnel.keep_up = start.unwrap_or(tunnel.keep_up || keep_up);
        (tunnel.live.create_retry, tunnel.live.rekey_retry) = Default::default();
        self.directory.names.insert(name.into(), (id, subnets));
        Some(())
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
                peer.hang_up(cx);
                peer.attempt_retry = Default::default();
                peer.review_lineages(cx);
            }
            return peer.id;
        }
        let mut peer = Peer::new(
            JournalId(cx.random.u64()),
            connection.peer.clone(),
            connection.ike.clone(),
        );
        peer.unsaved = true;
        self.directory.enter(&peer, cx);
        self.peers.all.entry(peer.id).or_insert(Box::new(peer)).id
    }

    /// If policies for its subnets are in the kernel already, the tunnel takes them over with
    /// their reqid, so that their SAs forward on until it has its own.
    fn new_tunnel(&mut self, id: JournalId, subnets: Subnets, name: &str) -> Option<()> {
        let (cx, peer) = (&mut self.cx, self.peers.touch(id)?);
        let site = cx.leftovers.site(subnets, &peer.key);
        let inherited = match site {
            Site::Inherited(inherited) => {
                inherited.filter(|(reqid, _)| cx.policies.subnets(*reqid).is_none())
            }
            Site::Free | Site::Taken => None,
        };
        let reqid = cx
            .policies
            .reqid(subnets)
            .or(inherited.map(|(reqid, _)| reqid))
            .unwrap_or_else(|| {
                cx.policies.unused_reqid(cx.random.as_mut(), |reqid| {
                    cx.leftovers.with_reqid(reqid).next().is_some()
                })
            });
        cx.leftovers.forget_policies(subnets);
        cx.policies.open(subnets, reqid, false);
        if inherited.is_some() {
            cx.out.report(Some(name), EventKind::TookOver);
        }
        let configured = peer
            .key
            .local
            .zip(peer.key.remote.address())
            .map(|(local, remote)| Gateways { local, remote });
        let tunnel = Tunnel {
            subnets,
            reqid,
            names: Vec::new(),
            settings: Default::default(),
            gateways: inherited.map(|(_, gateways)| gateways).or(configured),
            guarded: matches!(site, Site::Inherited(_)),
            keep_up: false,
            down: false,
            tombstone: None,
            live: Live::default(),
        };
        cx.policies.claim(subnets, peer.claim(&tunnel));
        peer.tunnels.insert(Box::new(tunnel));
        Some(())
    }

    /// Takes a name off its tunnel, which without one gets a tombstone. Returns whether the
    /// tunnel was routed and whether it was initiated.
    fn unname(&mut self, name: &str, why: Option<&'static str>) -> Option<(bool, bool)> {
        let (id, subnets) = self.directory.names.remove(name)?;
        let tunnel = self
            .peers
            .touch_tunnel(id, subnets)?
            .tunnels
            .edit(subnets)?;
        tunnel.drop_name(name, self.cx.now);
        if let Some(why) = why {
            self.cx
                .out
                .report(Some(name), EventKind::ConnectionRemoved { why });
        }
        Some((tunnel.guarded, tunnel.keep_up))
    }

    fn names_where(&self, wanted: impl Fn(&Name) -> bool) -> Vec<Box<str>> {
        let tunnels = self.peers.all.values().flat_map(|peer| peer.tunnels.iter());
        let names = tunnels
            .filter(|tunnel| tunnel.tombstone.is_none())
            .flat_map(|tunnel| &tunnel.names);
        names
            .filter(|name| wanted(name))
            .map(|name| name.text.clone())
            .collect()
    }

    /// Nothing else deletes a connection whose cluster left while the gateway was down.
    pub(super) fn expire_connections(&mut self) {
        for name in self.names_where(|name| name.origin == Origin::Whack && !name.added) {
            self.unname(&name, Some("it was not added again after the restart"));
        }
    }

    fn finish_deletes(&mut self) {
        let tunnels = self
            .peers
            .all
            .values()
            .flat_map(|peer| peer.tunnels.iter().map(|tunnel| (peer.id, tunnel)));
        let deleted = tunnels
            .filter(|(_, tunnel)| tunnel.tombstone.is_some())
            .map(|(id, tunnel)| (id, tunnel.subnets));
        for (id, subnets) in deleted.collect::<Vec<_>>() {
            if let Some(tunnel) = self
                .peers
                .touch_tunnel(id, subnets)
                .and_then(|peer| peer.tunnels.edit(subnets))
            {
                tunnel.tombstone = Some(self.cx.now);
            }
        }
    }

    fn clean_up(&mut self) {
        for name in self.names_where(|_| true) {
            self.unname(&name, Some("cleanup"));
        }
        self.finish_deletes();
        self.expire_leftovers(self.cx.now + timing::LEFTOVER);
    }
}
