//! Situations that have broken IKE daemons in the field. An IKE rekey that crosses a request for a
//! new child is in `collisions`.

use ikeep::ike::*;
use ikeep::wire::Exchange;

use crate::support::*;

#[test]
fn the_delete_of_the_old_sa_overtakes_the_response_to_its_rekey() {
    // Only in a collision without ML-KEM does a node delete an SA whose rekey it has just answered.
    for (ike, delete) in [(false, Purpose::DeleteChild), (true, Purpose::DeleteIke)] {
        for slow in [A, B] {
            let mut world = Setup::with(Mode::OneWay, 1).classic().established();
            world.seen.clear();
            let mut until = None;
            world.set_rule(move |seen| {
                let held = seen.node == slow && seen.answers(Exchange::CREATE_CHILD_SA);
                match *until.get_or_insert(seen.at + secs(2)) {
                    until if held => Fate::Delay(until.since(seen.at)),
                    _ => Fate::Pass,
                }
            });
            world.rekey(A, AT_A, ike);
            world.rekey(B, AT_B, ike);
            world.run(millis(1900));
            assert!(
                world
                    .seen
                    .iter()
                    .any(|it| it.node == slow && it.asks(delete))
            );
            prove_alive(&mut world, secs(30));
            assert_eq!(asked(&world, Purpose::Auth), 0);
        }
    }
}

#[test]
fn a_rekey_collision_loses_one_of_its_four_messages() {
    for (ike, lost, seed) in (0..64).map(|n| (n % 2 == 0, n as usize / 2 % 4, n / 8)) {
        let mut world = Setup {
            seed,
            ..Setup::with(Mode::OneWay, 1)
        }
        .established();
        let before = (child_spi(&world), ike_spis(&world));
        let mut count = 0..;
        once(&mut world, Fate::Drop, move |it| {
            it.ends_message() && count.next() == Some(lost)
        });
        world.rekey(A, AT_A, ike);
        world.rekey(B, AT_B, ike);
        world.run(secs(2));
        world.settle(secs(30));
        let kept = (child_spi(&world) == before.0, ike_spis(&world) == before.1);
        assert_eq!(kept, (ike, !ike));
    }
}

#[test]
fn the_first_child_is_refused_until_the_peers_configuration_is_corrected() {
    let mut world = Setup::with(Mode::OneWay, 1).build();
    edit(&mut world, B, |it| it.subnets.local = subnet(B, 99));
    world.start_all();
    world.run(minutes(3));
    assert!(matches!(
        cause(&world, A),
        Some(Cause::SubnetsRefused { by_peer: true, .. })
    ));
    assert!(matches!(
        cause(&world, B),
        Some(Cause::SubnetsRefused { by_peer: false, .. })
    ));
    assert_eq!(
        world.nodes[A].count(|it| matches!(it, EventKind::Failed(_))),
        1
    );

    world.add(B, connection(B, A, 0), false);
    prove_alive(&mut world, secs(70));
    assert_eq!(cause(&world, A), None);
}

#[test]
fn ten_gateways_in_a_full_mesh_start_in_the_same_second() {
    let mut world = Setup {
        nodes: 10,
        ..Setup::default()
    }
    .build();
    for node in 0..10 {
        world.start(node, Role::Primary);
        world.run(millis(node as u64 % 3 * 7));
    }
    world.run_until(secs(3), World::carries_all);
    world.settle(secs(30));
}

#[test]
fn the_remotes_load_balancer_forwards_only_minutes_after_the_add() {
    let mut world = encapsulated(Setup::with(Mode::Client, 2)).build();
    world.network.isolated.insert(B);
    world.start_all();
    world.run(minutes(20));
    assert!(matches!(cause(&world, A), Some(Cause::NoAnswer { .. })));
    assert!(world.seen.len() < 400, "it does not back off");
    world.network.isolated.clear();
    world.settle(secs(35));
}

#[test]
fn the_gateways_own_address_lies_inside_a_tunnelled_subnet() {
    let mut world = Setup::default().build();
    for node in [A, B] {
        let [local, remote] = [node, other(node)].map(|it| address(it).into());
        edit(&mut world, node, |it| {
            it.subnets = Subnets::new(local, remote)
        });
    }
    world.start_all();
    prove_alive(&mut world, secs(30));
}
