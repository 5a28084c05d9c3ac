//! Subnets as traffic selectors, and narrowing (RFC 7296 section 2.9).
//!
//! A child covers one pair of prefixes, for all protocols and ports.

use std::net::IpAddr;

use ipnet::{IpNet, Ipv4Subnets, Ipv6Subnets};

use super::Subnets;
use crate::wire::{Payload, TrafficSelector};

const DESCRIBED: usize = 4;

/// The two lists of a message, by whose side they describe.
#[derive(Clone, Copy)]
pub struct Selectors<'a> {
    pub local: &'a [TrafficSelector],
    pub remote: &'a [TrafficSelector],
}

/// The TSi and TSr payloads for a child.
pub fn payloads(subnets: Subnets, initiator: bool) -> [Payload; 2] {
    let list = |net: IpNet| {
        let addresses = net.network()..=net.broadcast();
        vec![TrafficSelector::Range {
            protocol: 0,
            ports: 0..=u16::MAX,
            addresses,
        }]
    };
    let (local, remote) = (list(subnets.local), list(subnets.remote));
    let (first, second) = if initiator {
        (local, remote)
    } else {
        (remote, local)
    };
    [Payload::TsI(first), Payload::TsR(second)]
}

/// The ranges that are not limited to a protocol or to ports.
fn ranges(selectors: &[TrafficSelector]) -> impl Iterator<Item = (IpAddr, IpAddr)> {
    selectors.iter().filter_map(|selector| match selector {
        TrafficSelector::Range {
            protocol: 0,
            ports,
            addresses,
        } if *ports == (0..=u16::MAX) => Some((*addresses.start(), *addresses.end())),
        _ => None,
    })
}

fn widest_prefix((first, last): (IpAddr, IpAddr)) -> Option<IpNet> {
    match (first, last) {
        _ if first > last => None,
        (IpAddr::V4(first), IpAddr::V4(last)) => Ipv4Subnets::new(first, last, 0)
            .min_by_key(|net| net.prefix_len())
            .map(IpNet::V4),
        (IpAddr::V6(first), IpAddr::V6(last)) => Ipv6Subnets::new(first, last, 0)
            .min_by_key(|net| net.prefix_len())
            .map(IpNet::V6),
        _ => None,
    }
}

fn narrow(selectors: &[TrafficSelector], net: IpNet) -> Option<IpNet> {
    // All of IPv4 sorts before IPv6, so ranges of the other family come out empty.
    let within =
        |(first, last): (IpAddr, IpAddr)| (first.max(net.network()), last.min(net.broadcast()));
    ranges(selectors)
        .map(within)
        .filter_map(widest_prefix)
        .min_by_key(IpNet::prefix_len)
}

impl Selectors<'_> {
    /// The widest part of `subnets` that the selectors cover.
    pub fn narrow(self, subnets: Subnets) -> Option<Subnets> {
        Some(Subnets {
            local: narrow(self.local, subnets.local)?,
            remote: narrow(self.remote, subnets.remote)?,
        })
    }

    /// The pairs of subnets that the selectors name outright.
    pub fn pairs(self) -> impl Iterator<Item = Subnets> {
        let remotes: Vec<_> = ranges(self.remote).filter_map(widest_prefix).collect();
        let locals = ranges(self.local).filter_map(widest_prefix);
        locals.flat_map(move |local| {
            remotes
                .clone()
                .into_iter()
                .map(move |remote| Subnets { local, remote })
        })
    }

    pub fn describe(self) -> String {
        let side = |selectors: &[TrafficSelector]| {
            selectors
                .iter()
                .take(DESCRIBED)
                .map(describe)
                .collect::<Vec<_>>()
                .join(",")
        };
        format!("{} <-> {}", side(self.local), side(self.remote))
    }
}

fn describe(selector: &TrafficSelector) -> String {
    let TrafficSelector::Range {
        protocol,
        ports,
        addresses,
    } = selector
    else {
        return "an unknown kind of selector".into();
    };
    let (first, last) = (*addresses.start(), *addresses.end());
    let net = widest_prefix((first, last))
        .filter(|net| (net.network(), net.broadcast()) == (first, last));
    let range = net.map_or_else(|| format!("{first}-{last}"), |net| net.to_string());
    match (protocol, ports.start(), ports.end()) {
        (0, 0, &u16::MAX) => range,
        (_, low, high) => format!("{range}[protocol {protocol}, ports {low}-{high}]"),
    }
}

impl Subnets {
    pub(super) fn overlaps(self, other: Self) -> bool {
        let meet = |a: IpNet, b: IpNet| a.contains(&b) || b.contains(&a);
        meet(self.local, other.local) && meet(self.remote, other.remote)
    }

    pub(super) fn contains(self, other: Self) -> bool {
        self.local.contains(&other.local) && self.remote.contains(&other.remote)
    }

    /// The higher, the more specific.
    pub(super) fn prefix_bits(self) -> u32 {
        u32::from(self.local.prefix_len()) + u32::from(self.remote.prefix_len())
    }
}
