//! Carrying out commands on connections that exist.

use super::Engine;
use crate::ike::context::OrReport;
use crate::ike::peer::Peer;
use crate::ike::tunnel::Tunnel;
use crate::ike::{Command, CommandError, Host, Origin, Time, TunnelId};

impl Engine {
    pub fn command(&mut self, now: Time, command: Command) -> Result<(), CommandError> {
        self.cx.now = now;
        // A call for a connection that a file asks for says nothing of the gateway.
        let defines = match &command {
            Command::Add(connection) => !connection.origin.is_configured(),
            Command::Route(name) | Command::Initiate(name) => {
                let place = self.directory.names.get(name.as_str());
                (place.and_then(|it| self.tunnel(*it))).is_none_or(|(_, it)| !it.is_configured())
            }
            _ => false,
        };
        if defines || command == Command::Polled {
            for subnets in self.cx.policies.note_call(now, defines) {
                self.touch_claimants(subnets);
            }
        }
        let result = match command {
            Command::Add(connection) => self.add(*connection),
            Command::Configure(configuration) => self.configure(configuration),
            Command::Route(name) => {
                self.change(&name, |tunnel| !std::mem::replace(&mut tunnel.routed, true))
            }
            Command::Initiate(name) => self.initiate(&name),
            Command::Down(name) => self.take_down(&name),
            Command::Delete(name) => {
                (self.delete(&name, "deleted").then_some(())).ok_or(CommandError::Unknown(name))
            }
            Command::Unload { name, wait } => {
                (self.unload(&name, now + wait).then_some(())).ok_or(CommandError::Unknown(name))
            }
            Command::Rekey { name, ike } => self.rekey(&name, ike),
            Command::Polled => Ok(()),
            Command::Shutdown => {
                self.finish_deletes(now);
                Ok(())
            }
            Command::DeleteWhackConnections => {
                self.delete_where(|it| it.origin == Origin::Whack, "the gateway is gone");
                self.finish_deletes(now);
                Ok(())
            }
            Command::Cleanup => {
                self.delete_where(|_| true, "cleanup");
                self.finish_deletes(now);
                self.cx.leftovers.give_up(now);
                self.expire_leftovers(now);
                Ok(())
            }
        };
        self.settle();
        result
    }

    pub(super) fn find(&mut self, name: &str) -> Result<(&mut Peer, TunnelId), CommandError> {
        let found = self.directory.names.get(name).copied();
        let found = found.and_then(|(id, tunnel_id)| {
            Some((self.peers.touch_tunnel(id, tunnel_id).ok()?, tunnel_id))
        });
        found.ok_or_else(|| CommandError::Unknown(name.into()))
    }

    /// `change` says whether it changed anything that is saved.
    pub(super) fn change(
        &mut self,
        name: &str,
        change: impl FnOnce(&mut Tunnel) -> bool,
    ) -> Result<(), CommandError> {
        let (peer, tunnel_id) = self.find(name)?;
        if peer.tunnels.edit_unsaved(tunnel_id).is_ok_and(change) {
            _ = peer.tunnels.edit(tunnel_id);
        }
        Ok(())
    }

    fn initiate(&mut self, name: &str) -> Result<(), CommandError> {
        let (peer, tunnel_id) = self.find(name)?;
        let by_whack = peer
            .tunnels
            .get(tunnel_id)
            .is_some_and(|it| !it.down && it.names.iter().all(|name| name.origin == Origin::Whack));
        if by_whack && peer.key.remote == Host::Any && peer.best_session().is_none() {
            return Err(CommandError::NoAddress(name.into()));
        }
        peer.initiator.forget_failures();
        self.change(name, |tunnel| {
            tunnel.unsaved.create_retry = Default::default();
            let before = (tunnel.routed, tunnel.keep_up, tunnel.down);
            (tunnel.routed, tunnel.keep_up, tunnel.down) = (true, true, false);
            before != (true, true, false)
        })
    }

    fn take_down(&mut self, name: &str) -> Result<(), CommandError> {
        if let Some(former) = self.former(name) {
            self.end_now(former, "the connection was taken down")
                .or_report(&mut self.cx);
        }
        self.change(name, |tunnel| !std::mem::replace(&mut tunnel.down, true))?;
        let id = self.find(name)?.0.id;
        if let Some(peer) = self
            .peers
            .touch(id)
            .filter(|peer| peer.pairs().all(|tunnel| tunnel.down))
        {
            for id in peer.sessions.ids() {
                peer.end_session(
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
        let carrier = self.carrier(name);
        let found = carrier.and_then(|(id, it)| Some((self.peers.touch_tunnel(id, it).ok()?, it)));
        let (peer, tunnel_id) = found.ok_or_else(|| CommandError::Unknown(name.into()))?;
        let children = peer
            .tunnels
            .get(tunnel_id)
            .into_iter()
            .flat_map(|tunnel| peer.serving(tunnel));
        let active: Vec<_> = children
            .filter(|(child, _)| child.is_active())
            .map(|(child, _)| (child.inbound_spi, child.session, child.scope.tunnel))
            .collect();
        for (spi, session, home) in &active {
            peer.agenda.unsettle(*home);
            let flag = match ike {
                true => peer
                    .sessions
                    .edit(*session)
                    .map(|session| &mut session.rekey_now),
                false => peer.children.edit(*spi).map(|child| &mut child.rekey_now),
            };
            flag.into_iter().for_each(|flag| *flag = true);
        }
        active
            .first()
            .map(drop)
            .ok_or_else(|| CommandError::NotUp(name.into()))
    }
}
