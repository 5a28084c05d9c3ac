//! Subnets as the traffic selectors of a message, and back (RFC 7296 sections 2.9 and 3.13).
//!
//! A child covers prefixes, which the peer may narrow, and exactly the protocol and ports of its tunnel.

use std::net::IpAddr;
use std::ops::RangeInclusive;

use ipnet::{IpNet, IpSubnets, Ipv4Subnets, Ipv6Subnets};

use super::{EspMode, Gateways, Ports, Selectors, limits, parts_of};
use crate::wire::{NotifyKind, Payload, TrafficSelector};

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
    /// The addresses that count in place of those in the payloads.
    pub translated: Option<Gateways>,
}

/// What a message asks for or agrees to, as far as a child can cover it.
pub struct Proposed {
    pub local: Vec<IpNet>,
    pub remote: Vec<IpNet>,
    /// The traffic for which it has those subnets.
    pub ports: Ports,
    /// The initiator's first choice, which may stand for the packet that it has to send.
    pub first: Option<(IpNet, IpNet)>,
}

/// The TSi and TSr payloads for a child. A trigger comes first, so that a peer which has to narrow
/// them keeps that part.
pub fn payloads(selectors: &Selectors, trigger: Option<Trigger>, initiator: bool) -> [Payload; 2] {
    let ports = selectors.first_pair().ports;
    let list = |nets: &[IpNet], host: Option<IpAddr>, port| {
        let host = host.map(IpNet::from);
        let rest = nets.iter().copied().filter(|it| Some(*it) != host);
        let selector = |net: IpNet| TrafficSelector::Range {
            protocol: ports.protocol,
            ports: range(port),
            addresses: net.network()..=net.broadcast(),
        };
        host.into_iter().chain(rest).map(selector).collect()
    };
    let (ours, theirs) = trigger.unzip();
    let (local, remote) = (
        list(selectors.local(), ours, ports.local),
        list(selectors.remote(), theirs, ports.remote),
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
    Selectors::new(
        widen(selectors.local()),
        widen(selectors.remote()),
        selectors.first_pair(),
    )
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

fn range(port: u16) -> RangeInclusive<u16> {
    match port {
        0 => 0..=u16::MAX,
        _ => port..=port,
    }
}

/// Whether the selector has all traffic of this protocol and port.
fn covers(selector: &TrafficSelector, wanted: u8, port: u16) -> bool {
    let TrafficSelector::Range {
        protocol, ports, ..
    } = selector
    else {
        return false;
    };
    let (low, high) = range(port).into_inner();
    [0, wanted].contains(protocol) && ports.contains(&low) && ports.contains(&high)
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
            selectors.first_pair(),
        )
    }
}

impl From<&Selectors> for Proposed {
    fn from(selectors: &Selectors) -> Self {
        Self {
            local: selectors.local().to_vec(),
            remote: selectors.remote().to_vec(),
            ports: selectors.first_pair().ports,
            first: None,
        }
    }
}

impl SelectorPayloads<'_> {
    /// The protocol and ports that the sender most likely means: those of its last selectors, which are
    /// no triggering packet's.
    pub fn ports(self) -> Ports {
        let last = |list: &[TrafficSelector]| match list.last() {
            Some(TrafficSelector::Range {
                protocol, ports, ..
            }) => {
                let is_one = ports.start() == ports.end();
                (*protocol, if is_one { *ports.start() } else { 0 })
            }
            _ => (0, 0),
        };
        let ((one, local), (other, remote)) = (last(self.local), last(self.remote));
        let protocol = one.max(other);
        Ports {
            protocol,
            local,
            remote,
        }
    }

    /// Selectors that lack some of the traffic of `ports` count only as a first choice.
    pub fn proposed(self, ports: Ports) -> Proposed {
        let all = |list: &[TrafficSelector], port, host: Option<IpAddr>| {
            let covering = list.iter().filter(|it| covers(it, ports.protocol, port));
            let nets = covering.flat_map(prefixes).take(MOST_PREFIXES);
            nets.map(|net| host.map_or(net, IpNet::from)).collect()
        };
        let first = |list: &[TrafficSelector]| prefixes(list.first()?).next();
        Proposed {
            local: all(self.local, ports.local, self.translated.map(|it| it.local)),
            remote: all(
                self.remote,
                ports.remote,
                self.translated.map(|it| it.remote),
            ),
            ports,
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

impl EspMode {
    /// The notification that asks for this mode or agrees to it (section 1.3.1).
    pub(super) fn notice(self) -> Option<Payload> {
        (!self.is_tunnel()).then(|| Payload::notify(NotifyKind::USE_TRANSPORT_MODE, &[]))
    }
}
