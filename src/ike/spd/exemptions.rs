//! Policies that keep traffic out of a tunnel although its subnets cover it: that of the site's own
//! networks, of the link itself, and IPv6 neighbour discovery.
//!
//! They rank as tunnels do, by the length of their prefixes. Where a tunnel is for the very same pair of
//! subnets, that tunnel has the place.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use ipnet::IpNet;

use super::Leftovers;
use crate::ike::outbox::{Outbox, Stage};
use crate::ike::{Direction, KernelOp, Policy, PolicyId, Rule, Subnets, is_ipv4};

/// Neighbour solicitation and advertisement (RFC 4861), without which no peer on the link is reached.
const NEIGHBOUR_DISCOVERY: [u8; 2] = [135, 136];
/// Destinations that no router forwards, as DHCP, VRRP and router advertisements use them.
const LINK_SCOPE: [IpNet; 4] = [
    IpNet::new_assert(IpAddr::V4(Ipv4Addr::new(224, 0, 0, 0)), 24),
    IpNet::new_assert(IpAddr::V4(Ipv4Addr::BROADCAST), 32),
    IpNet::new_assert(IpAddr::V6(Ipv6Addr::new(0xfe80, 0, 0, 0, 0, 0, 0, 0)), 10),
    IpNet::new_assert(IpAddr::V6(Ipv6Addr::new(0xff02, 0, 0, 0, 0, 0, 0, 0)), 16),
];

/// The exemptions of a pair of subnets, with those that are configured for it. A tunnel with an
/// interface needs none, since its routes leave that traffic out.
pub fn exemption_policies(subnets: Subnets, exempt: &[IpNet]) -> impl Iterator<Item = Policy> {
    let Subnets {
        local,
        remote,
        interface,
        ..
    } = subnets;
    let own = Some(local).filter(|it| it.prefix_len() < it.max_prefix_len());
    let nets = (own
        .into_iter()
        .chain(LINK_SCOPE)
        .chain(exempt.iter().copied()))
    .filter(move |net| remote.contains(net) && remote != *net);
    let everywhere = IpNet::new_assert(Ipv6Addr::UNSPECIFIED.into(), 0);
    let discovery = (NEIGHBOUR_DISCOVERY
        .into_iter()
        .filter(move |_| !is_ipv4(&local)))
    .flat_map(move |kind| {
        [Direction::In, Direction::Out].map(|direction| PolicyId {
            icmp_type: Some(kind),
            ..PolicyId::new(Subnets::new(everywhere, everywhere), direction)
        })
    });
    (nets.flat_map(move |net| {
        PolicyId::all(Subnets {
            remote: net,
            ..subnets
        })
    }))
    .chain(discovery)
    .filter(move |_| interface.is_none())
    .map(|id| id.with_rule(Rule::Pass))
}

#[derive(Default)]
struct Exemption {
    /// How many tunnels call for it.
    users: usize,
    in_kernel: bool,
}

#[derive(Default)]
pub(super) struct Exemptions {
    all: BTreeMap<PolicyId, Exemption>,
    /// Those that the kernel may not have as it should.
    unsettled: BTreeSet<PolicyId>,
}

impl Exemptions {
    pub fn hold(&mut self, id: PolicyId) {
        self.all.entry(id).or_default().users += 1;
        self.unsettled.insert(id);
    }

    pub fn release(&mut self, id: PolicyId) {
        if let Some(exemption) = self.all.get_mut(&id) {
            exemption.users = exemption.users.saturating_sub(1);
            self.unsettled.insert(id);
        }
    }

    /// The kernel has something else in that place, or nothing.
    pub fn note_gone(&mut self, id: PolicyId) {
        if let Some(exemption) = self.all.get_mut(&id) {
            exemption.in_kernel = false;
            self.unsettled.insert(id);
        }
    }

    pub fn note_flush(&mut self) {
        self.reconcile(&mut BTreeMap::new());
    }

    /// Takes ours out of `found`.
    pub fn reconcile(&mut self, found: &mut BTreeMap<PolicyId, Policy>) {
        for (id, exemption) in &mut self.all {
            exemption.in_kernel = found.get(id) == Some(&id.with_rule(Rule::Pass));
            match exemption.in_kernel {
                true => drop(found.remove(id)),
                false => drop(self.unsettled.insert(*id)),
            }
        }
    }

    /// Brings the kernel in line, but for the places that `is_tunnels` or another program has. One that
    /// the kernel refuses is tried again after the next dump.
    pub fn settle(
        &mut self,
        is_tunnels: impl Fn(PolicyId) -> bool,
        leftovers: &mut Leftovers,
        out: &mut Outbox,
    ) {
        for id in std::mem::take(&mut self.unsettled) {
            let Some(exemption) = self.all.get_mut(&id) else {
                continue;
            };
            let is_free = !is_tunnels(id);
            let wanted = exemption.users > 0 && is_free && leftovers.give_way(id);
            match (std::mem::replace(&mut exemption.in_kernel, wanted), wanted) {
                (false, true) => out.kernel(
                    Stage::Policies,
                    KernelOp::SetPolicy(id.with_rule(Rule::Pass)),
                ),
                (true, false) if is_free => out.kernel(Stage::Policies, KernelOp::RemovePolicy(id)),
                _ => {}
            }
            if exemption.users == 0 {
                self.all.remove(&id);
            }
        }
    }
}
