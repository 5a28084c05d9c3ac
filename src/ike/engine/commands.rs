//! Carrying out commands on connections that exist.

use super::Engine;
use crate::ike::peer::Peer;
use crate::ike::tunnel::{Name, Tunnel};
use crate::ike::{Command, CommandError, EventKind, Host, Origin, Subnets, Time, timing};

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

    pub(super) fn find(&mut self, name: &str) -> Result<(&mut Peer, Subnets), CommandError> {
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

    /// Takes a name off its tunnel, which without one gets a tombstone. Returns whether the
    /// tunnel was routed and whether it was initiated.
    pub(super) fn unname(&mut self, name: &str, why: Option<&'static str>) -> Option<(bool, bool)> {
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

    pub(super) fn names_where(&self, wanted: impl Fn(&Name) -> bool) -> Vec<Box<str>> {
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
