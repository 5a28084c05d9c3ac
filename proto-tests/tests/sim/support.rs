//! What the stories share.

use std::time::Duration;

use ikeep::ike::*;
use ikeep::wire::{EspSpi, IkeSpi};
pub use proto_tests::sim::*;

/// What each node calls the first connection to the other.
pub const AT_A: &str = "cable-1-0";
pub const AT_B: &str = "cable-0-0";

pub fn soaking() -> bool {
    std::env::var_os("IKEEP_SOAK").is_some()
}

pub fn other(node: usize) -> usize {
    1 - node
}

/// One tunnel, which A started.
pub fn pair() -> World {
    Setup::with(Mode::OneWay, 1).established()
}

pub fn encapsulated(mut setup: Setup) -> Setup {
    setup.ike.force_encapsulation = true;
    setup
}

/// How many such requests were sent, retransmissions included.
pub fn asked(world: &World, purpose: Purpose) -> usize {
    world.seen.iter().filter(|it| it.asks(purpose)).count()
}

/// The first node that runs ikeep.
pub fn ikeep(world: &World) -> usize {
    (world.nodes.iter().position(|node| node.foreign.is_none())).unwrap()
}

fn first_child(world: &World) -> ChildStatus {
    let node = ikeep(world);
    world.child(node, &name(other(node), 0))
}

pub fn child_spi(world: &World) -> EspSpi {
    first_child(world).inbound_spi
}

pub fn ike_spis(world: &World) -> (IkeSpi, IkeSpi) {
    first_child(world).ike_spis
}

pub fn cause(world: &World, node: usize) -> Option<Cause> {
    world.status(node, &name(other(node), 0)).cause
}

/// Gives the next message that matches this fate.
pub fn once(world: &mut World, fate: Fate, mut matches: impl FnMut(&Seen) -> bool + 'static) {
    let mut fate = Some(fate);
    world.set_rule(move |seen| fate.take_if(|_| matches(seen)).unwrap_or(Fate::Pass));
}

/// Gives this fate to the message that has `before` others before it.
pub fn nth(world: &mut World, before: usize, fate: Fate) {
    let mut count = 0..;
    once(world, fate, move |_| count.next() == Some(before));
}

/// Edits what a gateway will add, before its daemon starts.
pub fn edit(world: &mut World, node: usize, change: impl Fn(&mut Connection)) {
    let wanted = world.nodes[node].wanted.values_mut();
    wanted.for_each(|(connection, _)| change(connection));
}

/// Both ends agree within `limit`, and their IKE SAs really work: each rekeys a child.
#[track_caller]
pub fn prove_alive(world: &mut World, limit: Duration) {
    world.settle(limit);
    for node in 0..world.nodes.len() {
        let Some(name) = world.nodes[node].wanted.keys().next().cloned() else {
            continue;
        };
        if world.nodes[node].foreign.is_some() {
            prove_foreign_alive(world, node, &name, limit);
            continue;
        }
        let old = world.child(node, &name).inbound_spi;
        world.rekey(node, &name, false);
        world.run_until(limit, |world| {
            (world.status(node, &name).children.iter()).all(|it| it.inbound_spi != old)
        });
        world.settle(limit);
    }
}

/// Its rekey may cross one of ikeep's and be dropped, so it is told again now and then.
fn prove_foreign_alive(world: &mut World, node: usize, name: &str, limit: Duration) {
    let ours = other(node);
    let subnets = world.nodes[node].wanted[name].0.subnets;
    let mirrors =
        |it: &&Connection| (it.subnets.remote, it.subnets.local) == (subnets.local, subnets.remote);
    let mut wanted = world.nodes[ours].wanted.values().map(|it| &it.0);
    let mirror = wanted.find(mirrors).unwrap().name.clone();
    let (old, start) = (world.child(ours, &mirror).inbound_spi, world.now);
    while world.child(ours, &mirror).inbound_spi == old {
        assert!(world.now < start + limit, "the other daemon cannot rekey");
        world.free_stuck_peer(world.now.since(start));
        world.rekey(node, name, false);
        world.run(secs(2));
        world.settle(limit);
    }
}

/// What ikeep owes a peer that follows the RFC, in a run in which it does not crash.
#[track_caller]
pub fn assert_no_workaround(world: &World) {
    /// An answer may wait for the response to a request that has to be sent a few times.
    const LONGEST_WAIT: Duration = secs(4);
    assert_eq!(asked(world, Purpose::CrossCheck), 0);
    let node = ikeep(world);
    let requests = world.arrivals.iter().map(|it| (it.at, it.header));
    let requests = Vec::from_iter(requests.filter(|(_, header)| !header.response));
    let answers = world.seen.iter().filter(|it| it.node == node);
    for answer in answers.clone().filter(|it| it.header.response) {
        let slot = Slot::of(&answer.header);
        let asked = Vec::from_iter(requests.iter().filter(|it| Slot::of(&it.1) == slot));
        let mut copies = answers.clone().filter(|it| it.bytes == answer.bytes);
        if let Some((first_asked, _)) = asked.first() {
            assert!(
                copies.clone().count() <= asked.len(),
                "{answer} is repeated"
            );
            let wait = copies.next().unwrap().at.since(*first_asked);
            assert!(wait <= LONGEST_WAIT, "{answer} was withheld for {wait:?}");
        }
    }
}

/// Makes a module of tests, which call `$play` with each profile of another daemon.
macro_rules! against_each_profile {
    ($name:ident, $play:expr) => {
        mod $name {
            use super::*;

            #[test]
            fn against_libreswan4() {
                $play(Profile::Libreswan4);
            }

            #[test]
            fn against_libreswan5() {
                $play(Profile::Libreswan5);
            }

            #[test]
            fn against_a_strict_peer() {
                $play(Profile::Strict);
            }
        }
    };
}
pub(crate) use against_each_profile;

/// Plays `story` once for each point at which a node that runs ikeep can crash in it, and for each kind of
/// outage. `verify` judges the outcome, once the primary is back.
pub fn at_every_crash_point(
    prepare: impl Fn(u64) -> World,
    story: impl Fn(&mut World),
    verify: impl Fn(&mut World),
) {
    at_every_crash_point_of(&[A, B], prepare, story, verify);
}

pub fn at_every_crash_point_of(
    crashing: &[usize],
    prepare: impl Fn(u64) -> World,
    story: impl Fn(&mut World),
    verify: impl Fn(&mut World),
) {
    // At once; for longer than any patience; and as long, behind a standby.
    let outages = [(millis(0), false), (secs(8), false), (secs(8), true)];
    for seed in 0..if soaking() { 8 } else { 1 } {
        let nodes = prepare(seed).nodes;
        let engines = crashing
            .iter()
            .copied()
            .filter(|it| nodes[*it].foreign.is_none());
        for (node, (down, standby)) in engines.flat_map(|it| outages.map(|o| (it, o))) {
            let crashes_at = |after| {
                let crash = Crash {
                    after,
                    down,
                    standby,
                };
                let play = || {
                    let mut world = prepare(seed);
                    world.nodes[node].crash = Some(crash);
                    story(&mut world);
                    let crashed = world.nodes[node].crash.take().is_none();
                    world.run_until(down + secs(1), |world| world.nodes[node].is_primary());
                    verify(&mut world);
                    crashed
                };
                replayable(|| format!("seed {seed}, node {node}, {crash:?}"), play)
            };
            let points = (0..).take_while(|after| crashes_at(*after)).count();
            assert!(points > 1, "node {node} takes no part in the story");
        }
    }
}
