//! Which of a peer's tunnels one child is to serve (RFC 7296 section 2.9).
//!
//! A child covers each of its local subnets with each of its remote ones. So it can serve several
//! tunnels only if the peer has a tunnel for every such pair.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use ipnet::IpNet;

use super::context::Context;
use super::peer::Peer;
use super::selectors::{Proposed, SelectorPayloads};
use super::tunnel::Tunnel;
use super::{Selectors, Subnets, TunnelId, common, is_ipv4, limits, parts_of};

/// What a child may cover.
pub struct Grant {
    /// The tunnel that was most clearly meant. The members all have its settings.
    pub lead: TunnelId,
    pub selectors: Selectors,
    /// In order, and with the lead among them.
    pub members: Vec<TunnelId>,
    /// The tunnels that were proposed too, and do not fit into the same child.
    pub left_out: Vec<TunnelId>,
}

/// One side of a child, while its subnets are chosen.
struct Side<'a> {
    proposed: &'a [IpNet],
    /// What is proposed of each of the tunnels' subnets.
    parts: BTreeMap<IpNet, Vec<IpNet>>,
    chosen: Vec<IpNet>,
    selectors: Vec<IpNet>,
}

impl<'a> Side<'a> {
    fn new(proposed: &'a [IpNet]) -> Self {
        Self {
            proposed,
            parts: BTreeMap::new(),
            chosen: Vec::new(),
            selectors: Vec::new(),
        }
    }

    fn parts(&mut self, net: IpNet) -> &[IpNet] {
        self.parts.entry(net).or_insert_with(|| {
            let mut parts = parts_of(net, self.proposed);
            parts.truncate(limits::SELECTORS);
            parts
        })
    }

    /// Of two subnets that overlap, the second counts only if it is named outright. Otherwise the
    /// ends could disagree on whether the child serves it.
    fn choose(&mut self, net: IpNet) -> bool {
        let parts = self.parts(net).to_vec();
        let overlaps = self.chosen.iter().any(|it| common(*it, net).is_some());
        let fits = self.selectors.len() + parts.len() <= limits::SELECTORS
            && (!overlaps || (self.proposed.contains(&net) && !self.chosen.contains(&net)));
        if fits {
            self.chosen.push(net);
            self.selectors.extend(parts);
        }
        fits
    }
}

impl Grant {
    fn whole(tunnel: &Tunnel) -> Self {
        Self {
            lead: tunnel.id,
            selectors: tunnel.subnets.into(),
            members: vec![tunnel.id],
            left_out: Vec::new(),
        }
    }
}

impl Peer {
    /// What the peer's request for a new child gets. Only this peer's tunnels are searched, which is
    /// all the authorisation there is to it.
    pub fn grant(&self, asked: SelectorPayloads<'_>, cx: &Context) -> Option<Grant> {
        let meant = asked.proposed(asked.ports());
        if let ([local], [remote]) = (&meant.local[..], &meant.remote[..])
            && let subnets = (Subnets {
                ports: meant.ports,
                ..Subnets::new(*local, *remote)
            })
            && let Some(id) = cx.policies.tunnel_of(self.id, subnets)
            && let Some(tunnel) = self.tunnels.get(id).filter(|it| !it.down)
        {
            return Some(Grant::whole(tunnel));
        }
        grant_among(self.pairs(), &meant).or_else(|| {
            // The peer may have proposed more ports than any tunnel has. The widest get their turn first.
            let mut by_ports = BTreeMap::<_, Vec<_>>::new();
            for tunnel in self.pairs().filter(|it| it.subnets.ports != meant.ports) {
                by_ports
                    .entry(tunnel.subnets.ports)
                    .or_default()
                    .push(tunnel);
            }
            let grants = by_ports.into_iter().filter_map(|(ports, tunnels)| {
                grant_among(tunnels.into_iter(), &asked.proposed(ports))
            });
            grants.min_by_key(|it| self.tunnels.get(it.lead).map(|lead| self.is_served(lead)))
        })
    }

    /// The tunnel, and the other pairs of subnets that a file gives under the same heading.
    pub fn group_of<'a>(&'a self, tunnel: &'a Tunnel) -> impl Iterator<Item = &'a Tunnel> {
        let group = tunnel.group().filter(|_| tunnel.is_named());
        let others = group.into_iter().flat_map(move |group| {
            (self.pairs()).filter(move |it| it.group() == Some(group) && it.is_named())
        });
        std::iter::once(tunnel).chain(others.filter(|it| it.id != tunnel.id))
    }
}

/// The most that one child can cover of what is proposed, among these tunnels.
pub fn grant_among<'a>(
    tunnels: impl Iterator<Item = &'a Tunnel>,
    proposed: &Proposed,
) -> Option<Grant> {
    best_grant(None, tunnels, proposed)
}

/// The same, for a child that has to serve `lead`.
pub fn grant_around<'a>(
    lead: &Tunnel,
    tunnels: impl Iterator<Item = &'a Tunnel>,
    proposed: &Proposed,
) -> Option<Grant> {
    best_grant(Some(lead.id), tunnels, proposed)
}

fn best_grant<'a>(
    lead: Option<TunnelId>,
    tunnels: impl Iterator<Item = &'a Tunnel>,
    proposed: &Proposed,
) -> Option<Grant> {
    let (mut local, mut remote) = (Side::new(&proposed.local), Side::new(&proposed.remote));
    let mut candidates = Vec::new();
    for tunnel in tunnels.filter(|it| !it.down && it.subnets.ports == proposed.ports) {
        let widest = |parts: &[IpNet]| parts.iter().map(|it| u32::from(it.prefix_len())).min();
        let Subnets {
            local: ours,
            remote: theirs,
            ..
        } = tunnel.subnets;
        let Some((near, far)) = widest(local.parts(ours)).zip(widest(remote.parts(theirs))) else {
            continue;
        };
        let has_first = |(first_local, first_remote): (IpNet, IpNet)| {
            ours.contains(&first_local) && theirs.contains(&first_remote)
        };
        let is_whole = near + far == tunnel.subnets.prefix_bits();
        let rank = (
            lead != Some(tunnel.id),
            !proposed.first.is_some_and(has_first),
            !tunnel.is_named(),
            !is_whole,
            !tunnel.unsaved.children.is_empty(),
            near + far,
            Reverse(tunnel.subnets.prefix_bits()),
        );
        candidates.push((rank, tunnel));
    }
    let (_, lead) = *candidates.iter().min_by_key(|(rank, _)| *rank)?;
    let tunnels = || candidates.iter().map(|(_, tunnel)| *tunnel);
    let alike = tunnels().filter(|it| {
        it.settings == lead.settings
            && it.subnets.interface == lead.subnets.interface
            && it.is_named() == lead.is_named()
    });
    let members = choose(lead, alike, &mut local, &mut remote);
    let selectors = Selectors::new(local.selectors, remote.selectors, lead.subnets)?;
    let left_out = tunnels().filter(|it| {
        members.binary_search(&it.id).is_err() && selectors.within(it.subnets).is_none()
    });
    Some(Grant {
        lead: lead.id,
        left_out: left_out.map(|it| it.id).collect(),
        members: match selectors.is_one_pair() {
            true => vec![lead.id],
            false => members,
        },
        selectors,
    })
}

/// In each family it starts from one tunnel, takes all remote subnets that go with its local one, and
/// then all local subnets that go with each of those. Returns the tunnels for these pairs, in order.
fn choose<'a>(
    lead: &Tunnel,
    tunnels: impl Iterator<Item = &'a Tunnel>,
    local: &mut Side<'_>,
    remote: &mut Side<'_>,
) -> Vec<TunnelId> {
    let pairs: BTreeMap<_, _> =
        (tunnels.map(|it| ((it.subnets.local, it.subnets.remote), it.id))).collect();
    let own = (lead.subnets.local, lead.subnets.remote);
    let other_family = pairs
        .keys()
        .find(|(net, _)| is_ipv4(net) != is_ipv4(&own.0));
    let locals: BTreeSet<_> = pairs.keys().map(|(net, _)| *net).collect();
    let mut members = Vec::new();
    for &(first_local, first_remote) in std::iter::once(&own).chain(other_family) {
        let has_room = |side: &mut Side<'_>, net| {
            side.parts(net).len() + side.selectors.len() <= limits::SELECTORS
        };
        if !(has_room(local, first_local) && has_room(remote, first_remote)) {
            continue;
        }
        let with_first = pairs.keys().filter(|(net, _)| *net == first_local);
        let remotes: Vec<_> = (std::iter::once(first_remote).chain(with_first.map(|it| it.1)))
            .filter(|net| remote.choose(*net))
            .collect();
        for near in std::iter::once(&first_local).chain(&locals) {
            let row: Option<Vec<TunnelId>> =
                (remotes.iter().map(|far| pairs.get(&(*near, *far)).copied())).collect();
            members.extend(row.filter(|_| local.choose(*near)).into_iter().flatten());
        }
    }
    members.sort_unstable();
    members
}
