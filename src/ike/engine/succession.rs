//! When a tunnel ends that no connection asks for any longer.
//!
//! Such a tunnel was deleted, or redefined, or resumed and not added again. One rule holds for all
//! three: it carries the traffic until a tunnel that is wanted has a child in its place, or until
//! its owner has had the time to ask for it again.

use super::Engine;
use crate::ike::context::OrReport;
use crate::ike::peer::Peer;
use crate::ike::spd::{Claim, Demand};
use crate::ike::tunnel::{Name, Standing, Tunnel};
use crate::ike::{Checked, Required};
use crate::ike::{EventKind, Origin, Time, TunnelRef, timing};

impl Engine {
    pub(super) fn tunnel(&self, (id, tunnel): TunnelRef) -> Option<(&Peer, &Tunnel)> {
        let peer = self.peers.get(id)?;
        Some((peer, peer.tunnels.get(tunnel)?))
    }

    #[track_caller]
    fn edit_tunnel(&mut self, (id, tunnel): TunnelRef) -> Checked<&mut Tunnel> {
        self.peers.touch_tunnel(id, tunnel)?.tunnels.edit(tunnel)
    }

    /// The tunnel that had this name before, if it is still there.
    pub(super) fn former(&self, name: &str) -> Option<TunnelRef> {
        let place = *self.directory.former.get(name)?;
        let (_, tunnel) = self.tunnel(place)?;
        (!tunnel.is_named() && tunnel.name() == Some(name)).then_some(place)
    }

    /// The connection's tunnel, or its former one while only that has a child.
    pub(super) fn carrier(&self, name: &str) -> Option<TunnelRef> {
        Some(self.carrier_for(name, *self.directory.names.get(name)?))
    }

    /// The same, where the connection's `own` tunnel is known.
    pub(super) fn carrier_for(&self, name: &str, own: TunnelRef) -> TunnelRef {
        let has_child = |it: &TunnelRef| {
            self.tunnel(*it)
                .is_some_and(|(peer, it)| peer.is_served(it))
        };
        let former = self
            .former(name)
            .filter(|it| has_child(it) && !has_child(&own));
        former.unwrap_or(own)
    }

    /// Takes a name off its tunnel, which without one is deleted after a while. Returns whether the
    /// tunnel was routed and whether it was initiated, if one had the name.
    pub(super) fn unname(&mut self, name: &str) -> Checked<Option<(bool, bool)>> {
        let Some(place) = self.directory.names.remove(name) else {
            return Ok(None);
        };
        let (peer, tunnel) = self.tunnel(place).required()?;
        let until = match tunnel.is_configured() {
            true => self.cx.now + timing::UNCONFIGURED,
            false => {
                self.cx.now
                    + self
                        .cx
                        .policies
                        .controller()
                        .time_to_add_after_delete(&peer.key)
            }
        };
        if let Some(former) = self.former(name) {
            self.edit_tunnel(former)?.delete_by(until);
        }
        let tunnel = self.edit_tunnel(place)?;
        tunnel.drop_name(name, until);
        let before = (tunnel.routed, tunnel.keep_up);
        self.remember_former(name, place);
        Ok(Some(before))
    }

    /// Of the tunnels that have lost a name, the last one with a child is remembered.
    pub(super) fn remember_former(&mut self, name: &str, place: TunnelRef) {
        let works = |(peer, it): (&Peer, &Tunnel)| !it.is_named() && peer.is_served(it);
        if self.former(name).is_none() || self.tunnel(place).is_some_and(works) {
            self.directory.former.insert(name.into(), place);
        }
    }

    /// Tells whether there was such a connection.
    pub(super) fn delete(&mut self, name: &str, why: &'static str) -> bool {
        let found = self
            .unname(name)
            .or_report(&mut self.cx)
            .flatten()
            .is_some();
        if found {
            (self.cx.out).report(Some(name), EventKind::ConnectionRemoved { why });
        }
        found
    }

    /// As [`Self::delete`], but a tunnel that is left without a name ends at `until`.
    pub(super) fn unload(&mut self, name: &str, until: Time) -> bool {
        let Some(&place) = self.directory.names.get(name) else {
            return false;
        };
        self.delete(name, "deleted");
        if let Some(tunnel) = self.edit_tunnel(place).ok().filter(|it| !it.is_named()) {
            tunnel.standing = Standing::Deleted { until };
        }
        true
    }

    /// Keeps the tunnel that had this name, if it works and the new definition allows its traffic.
    /// One to another party is kept no longer than one with an outdated key.
    pub(super) fn keep_former(&mut self, name: &str) -> Checked {
        let Some(place) = self.former(name) else {
            return Ok(());
        };
        let (old_peer, old) = self.tunnel(place).required()?;
        let own = self.directory.names.get(name);
        let (new_peer, new) = own.and_then(|it| self.tunnel(*it)).required()?;
        let works = old_peer.is_served(old);
        let standing = match old_peer.key.remote_id == new_peer.key.remote_id {
            true => Standing::Replaced,
            false => Standing::Deleted {
                until: self.cx.now + timing::EVICTION,
            },
        };
        if works && new.subnets.contains(old.subnets) {
            self.edit_tunnel(place)?.standing = standing;
        }
        Ok(())
    }

    /// If this tunnel is wanted and works, ends those that were only standing in for it.
    pub(super) fn end_predecessors(&mut self, place: TunnelRef) -> Checked {
        let Some((_, tunnel)) = self.tunnel(place) else {
            return Ok(());
        };
        let claims = self.cx.policies.claims(tunnel.subnets);
        // The claim of a peer that is yet to be settled in this step may be out of date.
        let is_wanted = |claim: &Claim| {
            self.tunnel(claim.place)
                .is_some_and(|(_, it)| it.demand() == Demand::Wanted)
        };
        let works = |it: &&Claim| it.answered.is_some() && is_wanted(it);
        let successor = claims.iter().find(works);
        let mut ended: Vec<TunnelRef> = (claims.iter())
            .filter(|claim| successor.is_some() && !is_wanted(claim))
            .map(|claim| claim.place)
            .collect();
        if claims
            .iter()
            .filter(works)
            .any(|claim| claim.place == place)
        {
            ended.extend(tunnel.names.iter().filter_map(|it| self.former(&it.text)));
        }
        for place in ended {
            self.end_now(place, "another connection has taken its place")?;
        }
        Ok(())
    }

    pub(super) fn end_now(&mut self, place: TunnelRef, why: &'static str) -> Checked {
        let (_, tunnel) = self.tunnel(place).required()?;
        let names = tunnel.names.iter().filter(|_| tunnel.is_named());
        for name in names.map(|it| it.text.clone()).collect::<Vec<_>>() {
            self.delete(&name, why);
        }
        let now = self.cx.now;
        self.edit_tunnel(place)?.delete_by(now);
        Ok(())
    }

    pub(super) fn tunnels_where(&self, wanted: impl Fn(&Tunnel) -> bool) -> Vec<TunnelRef> {
        let places = self.peers.all.values().flat_map(|peer| {
            let tunnels = peer.tunnels.iter().filter(|it| wanted(it));
            tunnels.map(|it| (peer.id, it.id))
        });
        places.collect()
    }

    pub(super) fn names_where(&self, wanted: impl Fn(&Name) -> bool) -> Vec<Box<str>> {
        let tunnels = self.peers.all.values().flat_map(|peer| peer.tunnels.iter());
        let names = tunnels.filter(|it| it.is_named()).flat_map(|it| &it.names);
        (names.filter(|name| wanted(name)))
            .map(|name| name.text.clone())
            .collect()
    }

    pub(super) fn delete_where(&mut self, wanted: impl Fn(&Name) -> bool, why: &'static str) {
        for name in self.names_where(wanted) {
            self.delete(&name, why);
        }
    }

    /// Nothing else deletes a connection whose cluster left while the gateway was down.
    pub(super) fn expire_connections(&mut self) {
        let unwanted = |name: &Name| name.origin == Origin::Whack && !name.added;
        self.delete_where(unwanted, "it was not added again after the restart");
    }

    /// Ends the tunnels of deleted connections without waiting for them to be added again.
    pub(super) fn finish_deletes(&mut self, now: Time) {
        let is_deleted = |it: &Tunnel| {
            let redefined = it
                .name()
                .is_some_and(|name| self.directory.names.contains_key(name));
            !it.is_named() && !redefined
        };
        for place in self.tunnels_where(is_deleted) {
            if let Some(tunnel) = (self.peers.touch_tunnel(place.0, place.1))
                .and_then(|peer| peer.tunnels.edit(place.1))
                .or_report(&mut self.cx)
            {
                tunnel.delete_by(now);
            }
        }
    }

    pub(super) fn forget_vanished_formers(&mut self) {
        let names = self.directory.former.keys();
        let vanished: Vec<_> = names
            .filter(|it| self.former(it).is_none())
            .cloned()
            .collect();
        for name in vanished {
            self.directory.former.remove(&name);
        }
    }

    /// Sorts out the resumed names. The last process may have died while it moved one from peer to
    /// peer, so that two tunnels have it, or none.
    pub(super) fn resume_names(&mut self) -> Checked {
        let mut named = self.tunnels_where(Tunnel::is_named);
        named.sort_by_cached_key(|it| self.tunnel(*it).map(|(peer, it)| peer.is_served(it)));
        for place in named {
            for name in self.names_at(place) {
                if *self.directory.names.entry(name.clone()).or_insert(place) != place {
                    let until = self.cx.now + timing::UNCONFIGURED;
                    self.edit_tunnel(place)?.drop_name(&name, until);
                    self.remember_former(&name, place);
                    self.keep_former(&name)?;
                }
            }
        }
        for place in self.tunnels_where(|it| !it.is_named()) {
            for name in self.names_at(place) {
                self.remember_former(&name, place);
                let replaced =
                    (self.tunnel(place)).is_some_and(|(_, it)| it.standing == Standing::Replaced);
                if replaced && !self.directory.names.contains_key(&name) {
                    self.edit_tunnel(place)?.standing = Standing::Named;
                    self.directory.names.insert(name, place);
                }
            }
        }
        Ok(())
    }

    fn names_at(&self, place: TunnelRef) -> Vec<Box<str>> {
        let names = self.tunnel(place).into_iter().flat_map(|(_, it)| &it.names);
        names.map(|name| name.text.clone()).collect()
    }
}
