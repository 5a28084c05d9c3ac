//! Several pairs of subnets in one child.

use super::*;

#[test]
fn nine_pairs_share_one_child_whoever_starts() {
    for mode in [Mode::OneWay, Mode::Both, Mode::Natted] {
        let mut world = Setup::site(mode, 3).established();
        prove_alive(&mut world, secs(30));
        assert_eq!((sas(&world, A), world.child(A, FIRST).connections), (2, 9));
    }
}

#[test]
fn a_shared_childs_traffic_is_counted_once() {
    let mut world = Setup::site(Mode::OneWay, 2).established();
    world.run(secs(5));
    world.measure(A);
    let counted = world.nodes[A]
        .engine()
        .status(world.now)
        .map(|it| it.total_out.packets);
    let sent = world.child(A, FIRST).outbound.packets;
    assert!(sent > 0 && counted.sum::<u64>() == sent);
}

#[test]
fn a_bundle_is_made_and_rekeyed_through_a_crash_at_every_point() {
    for (mode, route_based) in [(Mode::OneWay, true), (Mode::Both, false)] {
        let setup = Setup {
            route_based,
            ..Setup::site(mode, 2)
        };
        let start = |world: &mut World| {
            world.start_all();
            world.run(secs(10));
        };
        at_every_crash_point(seeded(&setup, Setup::build), start, |it| {
            prove_alive(it, secs(90))
        });
    }
    let rekey = |world: &mut World| {
        world.rekey(A, FIRST, false);
        world.run(secs(8));
    };
    let setup = Setup::site(Mode::OneWay, 2);
    at_every_crash_point(seeded(&setup, Setup::established), rekey, |it| {
        prove_alive(it, secs(60))
    });
}

against_each_profile!(
    a_peer_with_a_child_for_each_pair_gets_them_through_any_crash,
    |profile| {
        for node in [A, B] {
            let setup = Setup {
                foreign: Some((node, profile)),
                ..Setup::site(Mode::OneWay, 2)
            };
            let start = |world: &mut World| {
                world.start_all();
                world.run(secs(10));
            };
            at_every_crash_point(seeded(&setup, Setup::build), start, |it| {
                prove_alive(it, secs(200))
            });
        }
    }
);

#[test]
fn the_other_pairs_lose_nothing_when_one_goes_or_comes_even_through_a_crash() {
    let setup = Setup::site(Mode::OneWay, 2);
    let remove = |world: &mut World| {
        world.delete(A, &setup.name(B, 3));
        world.delete(B, &setup.name(A, 3));
        world.run(secs(15));
    };
    let add = |world: &mut World| {
        for index in [4, 5] {
            world.add(B, setup.connection(B, A, index), false);
            world.add(A, setup.connection(A, B, index), true);
        }
        world.run(secs(5));
    };
    for story in [&remove as &dyn Fn(&mut World), &add] {
        at_every_crash_point(seeded(&setup, Setup::established), story, |it| {
            prove_alive(it, secs(90))
        });
    }
}

#[test]
fn a_pair_that_is_taken_down_stops_at_both_ends_and_the_rest_go_on() {
    let setup = Setup::site(Mode::OneWay, 2);
    let mut world = setup.established();
    let (ours, theirs) = (setup.name(B, 3), setup.name(A, 3));
    let down = world.nodes[A].wanted.remove(&ours).unwrap();
    world.command(A, Command::Down(ours.clone())).unwrap();
    assert!(!world.carries(B, &theirs));
    world.run(secs(10));
    assert_eq!(world.status(B, &theirs).children, []);

    world.add(A, down.0, true);
    prove_alive(&mut world, secs(30));
}

#[test]
fn children_for_single_pairs_give_way_to_a_wider_one_without_loss() {
    let setup = Setup::site(Mode::OneWay, 2);
    let mut world = setup.build();
    let all = std::mem::take(&mut world.nodes[A].wanted);
    world.start_all();
    for (connection, initiate) in all.into_values() {
        world.add(A, connection, initiate);
        world.run(secs(1));
    }
    assert_eq!(sas(&world, A), 8);
    for node in [A, B] {
        world.set_psk(node, Some(b"the key that comes next"[..].into()));
    }
    world.run(secs(30));
    assert_eq!((sas(&world, A), sas(&world, B)), (2, 2));
    let takes_any = |it: &Policy| {
        matches!(
            it.rule,
            Rule::Protect {
                reqid: Reqid(0),
                ..
            }
        )
    };
    assert!(!world.nodes[A].kernel.policies.values().any(takes_any));
}

#[test]
fn pairs_that_the_peer_lacks_have_a_cause_and_the_others_work() {
    let setup = Setup::site(Mode::OneWay, 2);
    let mut world = setup.build();
    world.nodes[B].wanted.remove(&setup.name(A, 3));
    world.start_all();
    world.run(secs(40));
    for index in 0..3 {
        assert!(world.carries(A, &setup.name(B, index)));
    }
    let lacking = world.status(A, &setup.name(B, 3));
    assert_eq!(lacking.cause.unwrap().label(), "subnets_refused");
}

#[test]
fn a_journal_that_format_1_cannot_hold_stays_in_format_2() {
    let mut world = Setup::site(Mode::OneWay, 2).established();
    world.nodes[A].format = Format::FIRST;
    let spi = world.child(A, FIRST).inbound_spi;
    world.start(A, Role::Primary);
    world.start(A, Role::Standby);
    assert!(
        world.nodes[A]
            .store
            .journals()
            .iter()
            .all(|it| it.format == Format::LATEST)
    );
    assert_eq!(world.child(A, FIRST).inbound_spi, spi);
}

#[test]
fn a_cleanup_leaves_nothing_of_a_bundle() {
    let setup = Setup {
        route_based: true,
        ipv6: true,
        ..Setup::site(Mode::OneWay, 2)
    };
    let mut world = setup.established();
    world.nodes[A].wanted.clear();
    world.command(A, Command::Cleanup).unwrap();
    world.run(secs(20));
    world.assert_nothing_left(A);
}
