//! Which of `left` and `right` is this node, and the traffic between the two.

use std::collections::BTreeSet;
use std::net::IpAddr;

use ipnet::IpNet;

use super::settings::Draft;
use crate::config::tunnels::{self, Pair};
use crate::config::{Error, values};
use crate::ike::{Host, Routing, is_ipv4};
use crate::net;

/// This node's addresses.
#[derive(Clone)]
pub struct Addresses {
    pub own: BTreeSet<IpAddr>,
    /// The one from which a host is reached.
    pub towards: fn(IpAddr) -> Result<IpAddr, String>,
}

pub(super) struct Ends {
    /// The word with which the keys of this end start, and that of the peer's.
    pub sides: [&'static str; 2],
    pub local: Option<IpAddr>,
    pub remote: Host,
    pub pairs: Vec<Pair>,
}

impl Addresses {
    pub fn of_this_node() -> Self {
        let all = if_addrs::get_if_addrs().unwrap_or_default();
        Self {
            own: all.iter().map(if_addrs::Interface::ip).collect(),
            towards: |host| net::route(&[host], None).map(|(local, _)| local),
        }
    }
}

/// `None` stands for `%defaultroute`.
fn host(text: &str) -> Result<Option<Host>, String> {
    match text.to_ascii_lowercase().as_str() {
        "%defaultroute" | "%defaultroute4" | "%defaultroute6" => Ok(None),
        "%any4" | "0.0.0.0" | "::" => Ok(Some(Host::Any)),
        _ => values::host(text).map(Some),
    }
}

/// A list with commas or spaces, perhaps in braces.
fn subnets(text: &str) -> Result<Vec<IpNet>, String> {
    let words = text
        .split([',', ' ', '\t', '{', '}'])
        .filter(|it| !it.is_empty());
    words.map(|it| Ok(values::subnet(it)?.trunc())).collect()
}

impl Ends {
    /// The connection may have `room` pairs of subnets.
    pub fn read(
        name: &str,
        draft: &mut Draft<'_>,
        node: &Addresses,
        room: usize,
    ) -> Result<Self, Error> {
        let mut end = |side| {
            draft
                .take(side, host)?
                .ok_or_else(|| draft.error(side, "this setting is required, and is missing"))
        };
        let (left, right) = (end("left")?, end("right")?);
        let is_local = |end: &Option<Host>| {
            end.as_ref()
                .is_none_or(|it| it.address().is_some_and(|ip| node.own.contains(&ip)))
        };
        let (sides @ [near, far], ours, remote) =
            match (is_local(&left), is_local(&right), left, right) {
                (true, false, ours, Some(remote)) => (["left", "right"], ours, remote),
                (false, true, Some(remote), ours) => (["right", "left"], ours, remote),
                (true, ..) => return Err(draft.error("right", "both ends are this node")),
                _ => {
                    return Err(draft.error(
                        "left",
                        "neither it nor `right` is %defaultroute or an address of this node",
                    ));
                }
            };
        let mut list = |side| {
            draft
                .take(&format!("{side}subnet"), subnets)
                .map(Option::unwrap_or_default)
        };
        let (mut locals, mut remotes) = (list(near)?, list(far)?);
        let local = match (ours, remote.address()) {
            (Some(ours), _) => ours.address(),
            (None, Some(peer)) if locals.is_empty() => Some(
                (node.towards)(peer)
                    .map_err(|why| draft.error(near, format!("no route leads to {why}")))?,
            ),
            (None, _) => None,
        };
        for (side, list, host) in [
            (near, &mut locals, local),
            (far, &mut remotes, remote.address()),
        ] {
            if list.is_empty() {
                let why = "it is required where that end has no fixed address";
                list.push(
                    host.ok_or_else(|| draft.error(&format!("{side}subnet"), why))?
                        .into(),
                );
            }
        }
        let mut service = |side| {
            draft
                .take(&format!("{side}protoport"), values::service)
                .map(Option::unwrap_or_default)
        };
        let ports = values::ports(service(near)?, service(far)?)
            .map_err(|why| draft.error("leftprotoport", why))?;
        let count = |v4| {
            [&locals, &remotes]
                .map(|list| list.iter().filter(|it| is_ipv4(it) == v4).count())
                .iter()
                .product::<usize>()
        };
        match count(true) + count(false) {
            0 => Err(draft.error(
                "leftsubnet",
                "one end has only IPv4, and the other only IPv6",
            )),
            pairs if pairs > room => {
                Err(draft.error("leftsubnet", "there are more than 65,536 pairs of subnets"))
            }
            _ => {
                let pairs =
                    tunnels::pairs(name, [&locals, &remotes], ports, &Routing::default(), room);
                Ok(Self {
                    sides,
                    local,
                    remote,
                    pairs,
                })
            }
        }
    }
}
