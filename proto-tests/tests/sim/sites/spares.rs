//! Two peers for the same subnets. B is preferred, and C is the spare.

use std::net::IpAddr;

use super::*;

const C: usize = 2;
const DPD_DELAY: u64 = 30;

fn with_spare(seed: u64, side: usize) -> World {
    let setup = Setup {
        seed,
        ..Setup::site(Mode::OneWay, side)
    };
    let mut world = World::new(seed, [A, B, C].map(|it| Node::new(address(it))).into());
    world.traffic.lossy = true;
    for (peer, index) in [B, C]
        .into_iter()
        .flat_map(|peer| (0..side * side).map(move |it| (peer, it)))
    {
        let (mut ours, mut theirs) = (
            setup.connection(A, peer, index),
            setup.connection(peer, A, index),
        );
        ours.subnets = setup.connection(A, B, index).subnets;
        (theirs.subnets, ours.routing.priority) = (ours.subnets.mirrored(), peer as u8);
        world.nodes[A]
            .wanted
            .insert(ours.name.clone(), (ours, true));
        world.nodes[peer]
            .wanted
            .insert(theirs.name.clone(), (theirs, false));
    }
    world.start_all();
    world.run(secs(5));
    world
}

fn sends_to(world: &World) -> IpAddr {
    let mut outbound = world.nodes[A].kernel.policies.values();
    let found = outbound
        .find(|it| it.id.direction == Direction::Out)
        .map(|it| it.rule);
    let Some(Rule::Protect {
        tunnel: Some((_, peer)),
        ..
    }) = found
    else {
        panic!("no outbound policy");
    };
    peer
}

/// Runs until the traffic is back at B, and checks each millisecond that it gets through.
#[track_caller]
fn moves_back_without_loss(world: &mut World) {
    for _ in 0..60_000 {
        assert!(world.carries(A, FIRST));
        if sends_to(world) == address(B) {
            return;
        }
        world.run(millis(1));
    }
    panic!("the traffic stays with the spare");
}

#[test]
fn traffic_goes_to_the_preferred_peer_and_is_taken_from_both() {
    for side in [1, 2] {
        let world = with_spare(0, side);
        assert_eq!(sends_to(&world), address(B));
        assert!(world.carries_all());
        let spare = world.status(A, "site-2/0");
        assert!(!spare.is_failing() && spare.cause == Some(Cause::SubnetsShared));
    }
}

#[test]
fn traffic_moves_within_five_seconds_past_the_delay_and_back_without_loss() {
    for seed in 0..40 {
        let mut world = with_spare(seed, 1 + seed as usize % 2);
        world.traffic.idle = seed % 3 == 0;
        world.run(millis(seed * 1370));
        if seed % 5 == 0 {
            world.start(A, Role::Standby);
        }
        world.network.isolated.insert(B);
        while sends_to(&world) == address(B) {
            world.run(millis(10));
        }
        world.network.isolated.clear();
        moves_back_without_loss(&mut world);

        world.run(millis(seed * 710));
        world.network.isolated.insert(B);
        world.run(secs(DPD_DELAY + 5));
        assert_eq!(sends_to(&world), address(C), "seed {seed}");
    }
}

#[test]
fn traffic_moves_back_without_loss_to_a_peer_that_has_rebooted_whoever_calls() {
    for calls in [false, true] {
        let mut world = with_spare(0, 2);
        world.nodes[B]
            .wanted
            .values_mut()
            .for_each(|it| it.1 = calls);
        world.reboot(B, secs(60));
        world.run(secs(59));
        moves_back_without_loss(&mut world);
    }
}

#[test]
fn no_crash_gives_the_traffic_back_to_a_dead_peer() {
    let prepare = |seed| {
        let mut world = with_spare(seed, 1);
        world.network.isolated.insert(B);
        world.run(secs(DPD_DELAY + 5));
        world
    };
    let story = |world: &mut World| {
        for _ in 0..120 {
            world.run(millis(100));
            assert_eq!(sends_to(world), address(C));
        }
    };
    at_every_crash_point_of(&[A], prepare, story, |world| {
        story(world);
        world.network.isolated.clear();
        moves_back_without_loss(world);
    });
}
