//! Bundles: the tunnels that hold the children which serve several pairs of subnets at once.
//!
//! An SA has one reqid, so a bundle has its own, and each member points its policies there for as long
//! as the bundle serves it best. Bundles with the same selectors share the reqid, as pairs do.

use std::collections::BTreeMap;

use super::context::Context;
use super::narrowing::Grant;
use super::peer::Peer;
use super::sa::{ChildSa, Scope, Session};
use super::tunnel::{Bundle, Tunnel};
use super::{Checked, Required, TunnelId, limits};

impl Peer {
    /// The tunnels that are no bundles.
    pub fn pairs(&self) -> impl Iterator<Item = &Tunnel> {
        self.tunnels.iter().filter(|it| !it.is_bundle())
    }

    /// The tunnels whose children may carry this one's traffic: itself, and its bundles.
    pub fn carriers<'a>(&'a self, tunnel: &'a Tunnel) -> impl Iterator<Item = &'a Tunnel> + Clone {
        let bundles = tunnel.unsaved.bundles.iter().filter(|_| !tunnel.down);
        std::iter::once(tunnel).chain(bundles.filter_map(|id| self.tunnels.get(*id)))
    }

    /// The children in use of all its carriers.
    pub fn serving<'a>(
        &'a self,
        tunnel: &'a Tunnel,
    ) -> impl Iterator<Item = (&'a ChildSa, &'a Session)> + Clone {
        self.carriers(tunnel).flat_map(|it| self.children_of(it))
    }

    pub fn is_served(&self, tunnel: &Tunnel) -> bool {
        (self.carriers(tunnel)).any(|it| !it.unsaved.children.is_empty())
    }

    /// The other tunnels whose children may carry some of this one's traffic.
    pub fn overlapping<'a>(&'a self, tunnel: &'a Tunnel) -> Vec<&'a Tunnel> {
        let pairs = std::iter::once(tunnel).chain(self.members(tunnel));
        let others = pairs
            .flat_map(|it| self.carriers(it))
            .filter(|it| it.id != tunnel.id && !it.unsaved.children.is_empty());
        BTreeMap::from_iter(others.map(|it| (it.id, it)))
            .into_values()
            .collect()
    }

    /// Another tunnel's child may have kept its outbound SA back only because this tunnel had one.
    pub fn unsettle_those_held_for(&mut self, id: TunnelId) {
        let others = self
            .tunnels
            .get(id)
            .into_iter()
            .flat_map(|it| self.overlapping(it));
        let holding = others.filter(|it| self.children_of(it).any(|(child, _)| child.is_held()));
        for other in Vec::from_iter(holding.map(|it| it.id)) {
            self.agenda.unsettle(other);
        }
    }

    /// Those of a bundle's members that still exist and are not down.
    pub fn members<'a>(
        &'a self,
        bundle: &'a Tunnel,
    ) -> impl DoubleEndedIterator<Item = &'a Tunnel> {
        let ids = bundle.bundle.iter().flat_map(|it| &it.members);
        ids.filter_map(|id| self.tunnels.get(*id))
            .filter(|it| !it.down)
    }

    /// The tunnel that a child for this grant belongs to, if it exists already.
    pub fn home_of(&self, grant: &Grant) -> Option<&Tunnel> {
        let lead = self.tunnels.get(grant.lead)?;
        if grant.members.len() == 1 {
            return Some(lead);
        }
        let mut members = grant.members.iter().filter_map(|id| self.tunnels.get(*id));
        let is_it = |it: &&Tunnel| {
            it.bundle
                .as_ref()
                .is_some_and(|it| it.selectors == grant.selectors)
        };
        members.find_map(|member| self.carriers(member).find(is_it))
    }

    /// Whether a further child for this grant stays within the limits.
    pub fn has_room_for(&self, grant: &Grant) -> bool {
        match self.home_of(grant) {
            Some(home) => home.unsaved.children.len() < limits::CHILDREN_PER_CONNECTION,
            None => (grant.members.iter().filter_map(|id| self.tunnels.get(*id)))
                .all(|it| it.unsaved.bundles.len() < limits::BUNDLES_PER_CONNECTION),
        }
    }

    /// Gives the scope for a child that is about to be added, and makes its bundle if it needs one.
    pub fn place(&mut self, grant: Grant, cx: &mut Context) -> Checked<Scope> {
        let lead = self.tunnels.row(grant.lead)?;
        if grant.members.len() == 1 {
            return Ok(lead.scope().with(grant.selectors));
        }
        let settings = lead.settings.clone();
        let id = match self.home_of(&grant) {
            Some(home) => home.id,
            None => {
                let id = self.journaling.new_tunnel_id()?;
                let reqid = cx.reqid_for_bundle(&grant.selectors);
                cx.policies.open_bundle(&grant.selectors, reqid);
                let pair = grant.selectors.first_pair();
                self.tunnels.insert(Box::new(Tunnel::new(id, pair, reqid)));
                id
            }
        };
        self.unlink_bundle(id)?;
        for member in &grant.members {
            self.on_served(*member)?;
        }
        let bundle = self.tunnels.edit(id)?;
        (bundle.settings, bundle.routed) = (settings, true);
        bundle.bundle = Some(Bundle::new(grant.selectors, grant.members));
        let scope = bundle.scope();
        self.link_bundle(id)?;
        Ok(scope)
    }

    /// A new child serves this tunnel.
    pub fn on_served(&mut self, id: TunnelId) -> Checked {
        if !self.tunnels.row(id)?.routed {
            self.tunnels.edit(id)?.routed = true;
        }
        let unsaved = &mut self.tunnels.edit_unsaved(id)?.unsaved;
        (unsaved.demanded, unsaved.group, unsaved.rekey_wide) = (false, None, false);
        unsaved.failure.clear();
        Ok(())
    }

    /// Makes a new or resumed bundle known to its members.
    pub fn link_bundle(&mut self, id: TunnelId) -> Checked {
        let tunnel = self.tunnels.row(id)?;
        let members = tunnel.bundle.as_ref().required()?.members.clone();
        let first = self.members(tunnel).next();
        let label = first
            .and_then(|it| it.group().or(it.name()))
            .unwrap_or_default()
            .into();
        let stale = self.members(tunnel).count() < members.len();
        for member in members {
            if let Ok(member) = self.tunnels.edit_unsaved(member) {
                member.unsaved.bundles.push(id);
                self.agenda.unsettle(member.id);
            }
        }
        let bundle = self.tunnels.edit_unsaved(id)?.bundle.as_mut().required()?;
        (bundle.label, bundle.stale) = (label, stale);
        self.agenda.unsettle(id);
        Ok(())
    }

    pub fn unlink_bundle(&mut self, id: TunnelId) -> Checked {
        let members = self
            .tunnels
            .row(id)?
            .bundle
            .as_ref()
            .map(|it| it.members.clone());
        for member in members.into_iter().flatten() {
            if let Ok(member) = self.tunnels.edit_unsaved(member) {
                member.unsaved.bundles.retain(|it| *it != id);
                self.agenda.unsettle(member.id);
            }
        }
        Ok(())
    }

    /// The tunnel is going, is down or has other settings, so its bundles no longer fit.
    pub fn outdate_bundle(&mut self, id: TunnelId) -> Checked {
        self.tunnels
            .edit_unsaved(id)?
            .bundle
            .as_mut()
            .required()?
            .stale = true;
        self.agenda.unsettle(id);
        Ok(())
    }

    /// The tunnel to whose totals a child's traffic counts.
    pub fn counted_under(&self, child: &ChildSa) -> TunnelId {
        let home = self.tunnels.get(child.scope.tunnel);
        let first = home.and_then(|it| self.members(it).next());
        first.map_or(child.scope.tunnel, |it| it.id)
    }
}
