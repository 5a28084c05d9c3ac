//! Keeps a site's own networks out of a tunnel whose remote subnets cover them, and refuses subnets that
//! would cut this machine off.

use std::cell::LazyCell;
use std::collections::{BTreeSet, HashMap};
use std::net::IpAddr;

use ipnet::IpNet;

use super::tunnel::{Conflict, Room, conflict};
use super::{Config, Pair};

/// This machine's addresses, which are read if a pair of subnets makes them matter.
pub(super) type OwnAddresses = LazyCell<Vec<IpAddr>>;

pub(super) fn own_addresses() -> OwnAddresses {
    LazyCell::new(|| {
        let all = if_addrs::get_if_addrs().unwrap_or_default();
        all.iter()
            .map(|it| it.ip())
            .filter(|it| !it.is_loopback())
            .collect()
    })
}

fn locals(pairs: &[Pair]) -> BTreeSet<IpNet> {
    pairs.iter().map(|it| it.subnets.local).collect()
}

/// Those that lie in `outer` and are not all of it.
fn inside(nets: &BTreeSet<IpNet>, outer: IpNet) -> impl Iterator<Item = IpNet> {
    let from = nets.range(outer..).skip_while(move |it| **it == outer);
    from.copied().take_while(move |it| outer.contains(it))
}

/// Gives each pair its share of the `exempt` setting, and takes room for [`exempt_each_other`] too.
pub(super) fn exempt_listed(
    pairs: &mut [Pair],
    exempt: &[IpNet],
    room: &mut Room,
) -> Result<(), Conflict> {
    let (listed, locals) = (BTreeSet::from_iter(exempt.iter().copied()), locals(pairs));
    let (mut unused, mut left) = (listed.clone(), room.exemptions);
    for pair in pairs.iter_mut().filter(|it| it.routing.interface.is_none()) {
        let remote = pair.subnets.remote;
        pair.routing.exempt = inside(&listed, remote).collect();
        pair.routing
            .exempt
            .iter()
            .for_each(|it| _ = unused.remove(it));
        let Some(rest) =
            left.checked_sub(pair.routing.exempt.len() + inside(&locals, remote).count())
        else {
            let why = "the file needs more than 65,536 exemptions, one for each local subnet with each \
                local or exempt one that a remote subnet covers; join some, or use an `interface`";
            return conflict("local_subnets", why);
        };
        left = rest;
    }
    if let Some(net) = unused.first() {
        return conflict(
            "exempt",
            format!("{net} is not a part of one of the remote subnets"),
        );
    }
    room.exemptions = left;
    Ok(())
}

/// Lets the local subnets of a tunnel reach each other. A subnet that another tunnel has on its far side
/// only is left out: this site forwards for it, and its traffic must not leave in the clear.
pub(super) fn exempt_each_other(config: &mut Config) {
    let is_wide = |pairs: &[Pair]| {
        let locals = locals(pairs);
        locals.len() > 1
            && pairs
                .iter()
                .any(|it| inside(&locals, it.subnets.remote).next().is_some())
    };
    if !config.tunnels.iter().any(|(it, _)| is_wide(&it.pairs)) {
        return;
    }
    let all = (config.tunnels.iter().map(|(it, _)| &it.pairs))
        .chain(config.faults.iter().map(|it| &it.pairs));
    let (mut locals_of, mut by_remote) = (Vec::new(), HashMap::<_, BTreeSet<_>>::new());
    for (index, pairs) in all.enumerate() {
        locals_of.push(locals(pairs));
        for pair in pairs.iter().filter(|it| it.routing.interface.is_none()) {
            by_remote
                .entry(pair.subnets.remote)
                .or_default()
                .insert(index);
        }
    }
    let around = |net: IpNet| std::iter::successors(Some(net), IpNet::supernet);
    let mut verdicts = HashMap::new();
    let mut is_here = |net: IpNet| {
        *verdicts.entry(net).or_insert_with(|| {
            let covering = around(net).filter_map(|it| by_remote.get(&it)).flatten();
            (covering.filter_map(|index| locals_of.get(*index)))
                .all(|theirs| around(net).any(|it| theirs.contains(&it)))
        })
    };
    for ((tunnel, _), locals) in config.tunnels.iter_mut().zip(&locals_of) {
        for Pair {
            subnets, routing, ..
        } in tunnel
            .pairs
            .iter_mut()
            .filter(|it| it.routing.interface.is_none())
        {
            // The engine exempts a pair's own local subnet by itself.
            let others =
                inside(locals, subnets.remote).filter(|it| *it != subnets.local && is_here(*it));
            let all: BTreeSet<_> = others.chain(routing.exempt.iter().copied()).collect();
            routing.exempt = all.into_iter().collect();
        }
    }
}

/// Why the pair's policies would take this machine's own traffic with its neighbours, if they would.
pub(super) fn lock_out(pair: &Pair, own: &OwnAddresses) -> Option<String> {
    let (subnets, exempt) = (pair.subnets, &pair.routing.exempt);
    if pair.routing.interface.is_some() || !subnets.local.contains(&subnets.remote) {
        return None;
    }
    let is_caught =
        |it: &&IpAddr| subnets.remote.contains(*it) && !exempt.iter().any(|net| net.contains(*it));
    let what = match own.iter().find(is_caught) {
        _ if subnets.remote.prefix_len() <= 1 && exempt.is_empty() => "takes all traffic".into(),
        Some(address) => format!("has this machine's own address {address} on the far side"),
        None => return None,
    };
    Some(format!(
        "{subnets} {what}, which would lock this machine out; set `interface` and route the traffic \
         there, swap or narrow the subnets, or list this machine's networks in `exempt`"
    ))
}
