//! NAT detection, keepalives, and a NAT that changes its mind.

use ikeep::ike::*;

use crate::support::*;

fn natted() -> World {
    let mut world = Setup::with(Mode::Natted, 2).established();
    world.seen.clear();
    world
}

#[test]
fn esp_is_encapsulated_only_at_a_nat_or_when_one_end_forces_it() {
    assert!(!pair().child(A, AT_A).encapsulated);
    assert!(natted().child(B, AT_B).encapsulated);
    for (node, ike) in [A, B]
        .into_iter()
        .flat_map(|it| [(it, Setup::default().ike), (it, IkeSettings::default())])
    {
        let mut world = Setup {
            ike,
            ..Setup::with(Mode::OneWay, 1)
        }
        .build();
        edit(&mut world, node, |it| it.ike.force_encapsulation = true);
        world.start_all();
        world.settle(secs(5));
        assert!(world.child(A, AT_A).encapsulated);
    }
}

#[test]
fn without_ports_ike_stays_on_500_unless_it_meets_a_nat() {
    for (mode, port) in [(Mode::Client, 500), (Mode::Natted, 4500)] {
        let ike = IkeSettings::default();
        let world = Setup {
            ike,
            ..Setup::with(mode, 1)
        }
        .established();
        assert_eq!(world.seen[0].path.remote.port(), 500);
        assert_eq!(world.child(A, AT_A).path.remote.port(), port);
    }
}

#[test]
fn keepalives_go_out_from_both_ends_but_only_with_encapsulation() {
    for (mut world, expected) in [(pair(), 0..=0), (natted(), 18..=22)] {
        (world.traffic.idle, world.keepalives) = (true, 0);
        world.run(secs(200));
        assert!(expected.contains(&world.keepalives), "{}", world.keepalives);
    }
}

fn follows(nat: Nat, idle: bool, limit: u64) -> World {
    let mut world = natted();
    (world.traffic.lossy, world.traffic.idle) = (true, idle);
    world.nodes[A].nat = Some(nat);
    world.run_until(secs(limit), World::carries_all);
    world.settle(secs(30));
    world.forbid_loss();
    assert_eq!(asked(&world, Purpose::Auth), 0);
    world
}

#[test]
fn a_new_port_is_followed_on_the_same_sas() {
    let before = child_spi(&natted());
    for (idle, limit) in [(false, 3), (true, 40)] {
        let mut world = follows(Nat::new(address(100), 20_000), idle, limit);
        assert_eq!(child_spi(&world), before);
        prove_alive(&mut world, secs(30));
    }
}

#[test]
fn a_new_address_is_followed_by_a_rekey() {
    for (idle, limit) in [(false, 3), (true, 40)] {
        let mut world = follows(Nat::new(address(101), 10_000), idle, limit);
        assert_ne!(asked(&world, Purpose::RekeyChild), 0);
        prove_alive(&mut world, secs(30));
    }
}

#[test]
fn a_move_is_followed_though_the_kernels_event_is_lost() {
    let mut world = natted();
    (world.traffic.lossy, world.nodes[B].kernel.event_loss) = (true, 100);
    world.nodes[A].nat = Some(Nat::new(address(100), 20_000));
    world.run_until(secs(70), World::carries_all);
}

#[test]
fn a_replay_from_elsewhere_moves_nothing() {
    let mut world = natted();
    world.rekey(A, AT_A, false);
    world.run(secs(10));
    for seen in world.seen.clone().iter().filter(|it| it.node == A) {
        let path = Path {
            local: seen.path.remote,
            remote: (address(66), 4500).into(),
        };
        world.deliver(path, &[&[0; 4], &seen.bytes[..]].concat(), true);
    }
    world.run(secs(5));
    assert_eq!(world.child(B, AT_B).path.remote.ip(), address(100));
}
