//! What a tunnel's children leave uncovered when the peer has narrowed them.

use ipnet::IpNet;

use super::peer::Peer;
use super::selectors::Trigger;
use super::tunnel::Tunnel;
use super::{Cause, Selectors, Subnets, common, parts_of};

/// How many pieces of what is covered, and of what is not, a message names.
const SHOWN: usize = 3;

/// The two prefixes that make up one. A single address has none.
fn halves(net: IpNet) -> impl Iterator<Item = IpNet> {
    net.subnets(net.prefix_len() + 1).into_iter().flatten()
}

/// The addresses of `net` that are in none of `taken`.
fn without(net: IpNet, taken: &[IpNet]) -> Vec<IpNet> {
    match &parts_of(net, taken)[..] {
        [] => vec![net],
        [all] if *all == net => Vec::new(),
        parts => halves(net).flat_map(|half| without(half, parts)).collect(),
    }
}

/// What is left of `piece` without `taken`, as at most two pieces.
fn subtract(piece: &Selectors, taken: &Selectors) -> impl Iterator<Item = Selectors> + use<> {
    let each = |list: &[IpNet], other: &[IpNet], part: fn(IpNet, &[IpNet]) -> Vec<IpNet>| {
        list.iter().flat_map(|net| part(*net, other)).collect()
    };
    let from_other_sources = (
        each(piece.local(), taken.local(), without),
        piece.remote().to_vec(),
    );
    let to_other_destinations = (
        each(piece.local(), taken.local(), parts_of),
        each(piece.remote(), taken.remote(), without),
    );
    let like = piece.first_pair();
    ([from_other_sources, to_other_destinations].into_iter())
        .filter_map(move |(local, remote)| Selectors::new(local, remote, like))
}

fn list(pieces: &[Selectors]) -> String {
    let shown: Vec<_> = pieces
        .iter()
        .take(SHOWN)
        .map(Selectors::to_string)
        .collect();
    let more = if pieces.len() > SHOWN {
        " and more"
    } else {
        ""
    };
    shown.join(" and ") + more
}

impl Peer {
    /// Says what is dropped of a tunnel whose traffic goes to the children of `carrier`, if anything is.
    pub fn narrowing(&self, tunnel: &Tunnel, carrier: &Tunnel) -> Option<Cause> {
        const MOST_PIECES: usize = 64;
        let scopes = || {
            self.children_of(carrier)
                .map(|(child, _)| &child.scope.selectors)
        };
        let whole = Selectors::from(tunnel.subnets);
        if scopes().any(|it| it.within(tunnel.subnets).as_ref() == Some(&whole)) {
            return None;
        }
        // A child that lies in a gap of another's lists may have its packets put on that one.
        let is_shadowed = |ours: &Selectors| {
            scopes().any(|other| {
                !other.contains(ours)
                    && !ours.contains(other)
                    && !other.is_one_pair()
                    && other.hull().is_some_and(|hull| ours.overlaps(&hull.into()))
            })
        };
        let mut covered: Vec<_> = (scopes().filter(|it| !is_shadowed(it)))
            .filter_map(|it| it.within(tunnel.subnets))
            .collect();
        covered.sort_unstable();
        covered.dedup();
        let missing = covered.iter().fold(vec![whole], |pieces, taken| {
            let rest = pieces.iter().flat_map(|piece| subtract(piece, taken));
            rest.take(MOST_PIECES).collect()
        });
        (!missing.is_empty() && scopes().next().is_some()).then(|| Cause::Narrowed {
            covered: list(&covered),
            missing: list(&missing),
            wanted: tunnel.keep_up,
        })
    }

    /// The widest part of a narrowed tunnel that has this packet and overlaps none of its children. To
    /// ask for more might only get a duplicate.
    pub fn gap(&self, tunnel: &Tunnel, (source, destination): Trigger) -> Option<Subnets> {
        let mut gap = tunnel.subnets;
        // A child of its own could not be sent on beside a bundle.
        if tunnel.unsaved.children.is_empty() || !tunnel.unsaved.bundles.is_empty() {
            return None;
        }
        for (child, _) in self.children_of(tunnel) {
            let taken = child.scope.selectors.hull()?;
            while common(gap.local, taken.local)
                .and(common(gap.remote, taken.remote))
                .is_some()
            {
                let (side, host) = match taken.remote.contains(&destination) {
                    false => (&mut gap.remote, destination),
                    true if taken.local.contains(&source) => return None,
                    true => (&mut gap.local, source),
                };
                *side = halves(*side).find(|half| half.contains(&host))?;
            }
        }
        Some(gap)
    }
}
