//! Subnets as the traffic selectors of a message, and back (RFC 7296 sections 2.9 and 3.13).
//!
//! A child covers prefixes, for all protocols and ports.

use std::net::IpAddr;

use ipnet::{IpNet, IpSubnets, Ipv4Subnets, Ipv6Subnets};

use super::{Selectors, limits, parts_of};
use crate::wire::{Payload, TrafficSelector};

const DESCRIBED: usize = 4;
/// Prefixes that are read from one payload. Only odd ranges come to more than it has selectors.
const MOST_PREFIXES: usize = 256;

/// The local and the remote address of a packet that calls for a child.
pub type Trigger = (IpAddr, IpAddr);

/// The two payloads of a message, by whose side they describe.
#[derive(Clone, Copy)]
pub struct SelectorPayloads<'a> {
    pub local: &'a [TrafficSelector],
    pub remote: &'a [TrafficSelector],
}

/// What a message asks for or agrees to, as far as a child can cover it.
pub struct Proposed {
    pub local: Vec<IpNet>,
    pub remote: Vec<IpNet>,
    /// The initiator's first choice, which may stand for the packet that it has to send.
    pub first: Option<(IpNet, IpNet)>,
}

/// The TSi and TSr payloads for a child. A trigger comes first, so that a peer which has to narrow
/// them keeps that part.
pub fn payloads(selectors: &Selectors, trigger: Option<Trigger>, initiator: bool) -> [Payload; 2] {
    let list = |nets: &[IpNet], host: Option<IpAddr>| {
        let host = host.map(IpNet::from);
        let rest = nets.iter().copied().filter(|it| Some(*it) != host);
        let selector = |net: IpNet| TrafficSelector::Range {
            protocol: 0,
            ports: 0..=u16::MAX,
            addresses: net.network()..=net.broadcast(),
        };
        host.into_iter().chain(rest).map(selector).collect()
    };
    let (ours, theirs) = trigger.unzip();
    let (local, remote) = (
        list(selectors.local(), ours),
        list(selectors.remote(), theirs),
    );
    let (first, second) = if initiator {
        (local, remote)
    } else {
        (remote, local)
    };
    [Payload::TsI(first), Payload::TsR(second)]
}

/// The selectors, and all addresses of their families besides.
pub fn with_all_addresses(selectors: &Selectors) -> Option<Selectors> {
    let widen = |nets: &[IpNet]| {
        let all = nets
            .iter()
            .filter_map(|it| IpNet::new(it.addr(), 0).ok())
            .map(|it| it.trunc());
        nets.iter().copied().chain(all).collect()
    };
    Selectors::new(widen(selectors.local()), widen(selectors.remote()), None)
}

/// The prefixes that make up a selector's addresses.
fn prefixes(selector: &TrafficSelector) -> impl Iterator<Item = IpNet> + use<> {
    let TrafficSelector::Range { addresses, .. } = selector else {
        return None.into_iter().flatten();
    };
    let prefixes: Option<IpSubnets> = match (*addresses.start(), *addresses.end()) {
        (first, last) if first > last => None,
        (IpAddr::V4(first), IpAddr::V4(last)) => Some(Ipv4Subnets::new(first, last, 0).into()),
        (IpAddr::V6(first), IpAddr::V6(last)) => Some(Ipv6Subnets::new(first, last, 0).into()),
        _ => None,
    };
    prefixes.into_iter().flatten()
}

fn is_for_all_traffic(selector: &&TrafficSelector) -> bool {
    matches!(selector, TrafficSelector::Range { protocol: 0, ports, .. } if *ports == (0..=u16::MAX))
}

impl Proposed {
    /// The part of `selectors` that this covers.
    pub fn narrow(&self, selectors: &Selectors) -> Option<Selectors> {
        if self.local == selectors.local() && self.remote == selectors.remote() {
            return Some(selectors.clone());
        }
        let side = |ours: &[IpNet], theirs: &[IpNet]| {
            let parts = ours.iter().flat_map(|net| parts_of(*net, theirs));
            parts.take(limits::SELECTORS).collect()
        };
        Selectors::new(
            side(selectors.local(), &self.local),
            side(selectors.remote(), &self.remote),
            selectors.first_pair().interface,
        )
    }
}

impl From<&Selectors> for Proposed {
    fn from(selectors: &Selectors) -> Self {
        Self {
            local: selectors.local().to_vec(),
            remote: selectors.remote().to_vec(),
            first: None,
        }
    }
}

impl SelectorPayloads<'_> {
    /// Selectors that are limited to a protocol or to ports count only as a first choice.
    pub fn proposed(self) -> Proposed {
        let all = |list: &[TrafficSelector]| {
            let nets = list.iter().filter(is_for_all_traffic).flat_map(prefixes);
            nets.take(MOST_PREFIXES).collect()
        };
        let first = |list: &[TrafficSelector]| prefixes(list.first()?).next();
        Proposed {
            local: all(self.local),
            remote: all(self.remote),
            first: first(self.local).zip(first(self.remote)),
        }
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
    let net =
        (prefixes(selector).next()).filter(|net| (net.network(), net.broadcast()) == (first, last));
    let range = net.map_or_else(|| format!("{first}-{last}"), |net| net.to_string());
    match (protocol, ports.start(), ports.end()) {
        (0, 0, &u16::MAX) => range,
        (_, low, high) => format!("{range}[protocol {protocol}, ports {low}-{high}]"),
    }
}
