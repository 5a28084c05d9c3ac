//! Adding, changing, deleting and forgetting connections.

use ikeep::ike::*;

use crate::support::*;

/// Whatever the node does, as opposed to reports.
fn activity(world: &World) -> (usize, Store, Dump) {
    let node = &world.nodes[A];
    (world.seen.len(), node.store.clone(), node.kernel.dump())
}

#[test]
fn every_mode_carries_every_pair_of_subnets_on_one_ike_sa() {
    for mode in [Mode::Both, Mode::OneWay, Mode::Client, Mode::Natted] {
        for (ipv6, force_encapsulation) in
            [(false, false), (false, true), (true, false), (true, true)]
        {
            let mut setup = Setup {
                ipv6,
                ..Setup::with(mode, 4)
            };
            setup.ike.force_encapsulation = force_encapsulation;
            let mut world = setup.start();
            world.run_until(secs(1), World::carries_all);
            world.settle(secs(30));
            world.run(secs(3));
            world.measure(A);
            let status = world.status(A, AT_A);
            assert!(status.total_in.bytes > 0 && status.total_out.bytes > 0);
        }
    }
}

#[test]
fn crossed_initiation_settles_without_loss_at_any_offset() {
    for (seed, offset) in (0..70).step_by(3).enumerate() {
        let mut world = Setup {
            seed: seed as u64,
            ..Setup::with(Mode::Both, 3)
        }
        .build();
        world.start(seed % 2, Role::Primary);
        world.run(millis(offset));
        world.start(other(seed % 2), Role::Primary);
        world.settle(secs(30));
    }
}

#[test]
fn a_peer_is_found_by_name_from_whichever_address_leads_to_it() {
    let mut world = Setup::with(Mode::OneWay, 1).build();
    for node in [A, B] {
        edit(&mut world, node, |it| {
            it.peer.remote = Host::Name(format!("node-{}", other(node)).into());
            (it.peer.local, it.peer.local_id) = (None, None);
        });
    }
    world.start_all();
    prove_alive(&mut world, secs(30));
}

#[test]
fn repeating_the_gateways_calls_changes_nothing() {
    let mut world = pair();
    let before = activity(&world);
    world.set_psk(A, Some(PSK.into()));
    world.add(A, connection(A, B, 0), true);
    assert_eq!(activity(&world), before);
}

#[test]
fn a_routed_connection_comes_up_on_its_first_packet() {
    let mut world = Setup::default().build();
    world
        .nodes
        .iter_mut()
        .for_each(|it| it.wanted.values_mut().for_each(|call| call.1 = false));
    world.traffic.idle = true;
    world.start_all();
    world.command(A, Command::Route(AT_A.into())).unwrap();
    world.run(minutes(1));
    assert_eq!(
        (world.status(A, AT_A).state, world.seen.len()),
        (State::Waiting, 0)
    );
    world.traffic.idle = false;
    world.settle(secs(3));
}

#[test]
fn a_delete_that_the_same_add_follows_costs_nothing() {
    let mut world = pair();
    let before = (child_spi(&world), world.seen.len());
    world.delete(A, AT_A);
    assert_eq!(world.nodes[A].engine().status(world.now).count(), 0);
    world.run(millis(9900));
    world.add(A, connection(A, B, 0), true);
    world.run(secs(10));
    assert_eq!(child_spi(&world), before.0);
    let asked = world.seen[before.1..]
        .iter()
        .filter(|it| !it.header.response);
    assert_eq!(
        Vec::from_iter(asked.map(|it| it.asks(Purpose::Probe))),
        [true]
    );
}

#[test]
fn a_pending_delete_takes_effect_by_time_at_shutdown_or_after_a_crash() {
    type Ending = fn(&mut World);
    let endings: [Ending; 3] = [
        |world| world.run(secs(11)),
        |world| world.command(A, Command::Shutdown).unwrap(),
        |world| {
            world.restart(A, secs(11), false);
            world.run(secs(12));
        },
    ];
    for ending in endings {
        let mut world = pair();
        world.delete(A, AT_A);
        ending(&mut world);
        assert_eq!(world.nodes[A].kernel.dump(), Dump::default());
        world.kill(A);
        world.run(secs(7));
        assert_eq!(world.nodes[B].kernel.sas.len(), 0);
        assert_eq!(world.nodes[B].kernel.policies.len(), 3);
    }
}

#[test]
fn shutdown_sends_nothing_and_removes_nothing() {
    let mut world = pair();
    let before = activity(&world);
    world.command(A, Command::Shutdown).unwrap();
    assert_eq!(activity(&world), before);
}

#[test]
fn two_names_for_one_pair_of_subnets_share_their_policies() {
    let mut world = pair();
    let name = "twin".into();
    world.add(
        A,
        Connection {
            name,
            ..connection(A, B, 0)
        },
        true,
    );
    world.run(secs(10));
    world.delete(A, AT_A);
    prove_alive(&mut world, secs(30));
}

#[test]
fn a_different_definition_replaces_the_connection() {
    let mut world = pair();
    for node in [B, A] {
        let name = name(other(node), 0);
        world.add(
            node,
            Connection {
                name,
                ..connection(node, other(node), 5)
            },
            node == A,
        );
    }
    prove_alive(&mut world, secs(30));
}

#[test]
fn a_peer_that_moves_to_another_host_is_never_sent_cleartext() {
    let mut world = Setup::with(Mode::OneWay, 1).established();
    world.traffic.lossy = true;
    let mut moved = connection(A, B, 0);
    moved.peer.remote = Host::Address(address(9));
    world.add(A, moved, true);
    world.run(secs(30));
    world.add(A, connection(A, B, 0), true);
    prove_alive(&mut world, secs(60));
}

#[test]
fn down_refuses_children_until_the_next_initiate() {
    let mut world = Setup::default().established();
    world.traffic.lossy = true;
    world.command(A, Command::Down(AT_A.into())).unwrap();
    world.run(minutes(5));
    let kernel = &world.nodes[A].kernel;
    assert_eq!((kernel.sas.len(), kernel.policies.len()), (0, 3));
    assert_eq!(world.status(A, AT_A).state, State::Down);
    world.command(A, Command::Initiate(AT_A.into())).unwrap();
    world.settle(secs(10));
}

#[test]
fn a_resumed_connection_expires_unless_it_is_added_again() {
    let mut world = Setup::with(Mode::OneWay, 2).established();
    world.nodes[A].wanted.remove(&name(B, 1));
    world.start(A, Role::Primary);
    world.run(secs(30));
    assert_eq!(world.nodes[A].kernel.sas.len(), 4);
    world.run(minutes(16));
    let kernel = &world.nodes[A].kernel;
    assert_eq!((kernel.sas.len(), kernel.policies.len()), (2, 3));
}

#[test]
fn cleanup_removes_everything_whether_or_not_the_peer_answers() {
    for answers in [true, false] {
        let mut world = Setup::with(Mode::Both, 2).established();
        world.network.loss = if answers { 0 } else { 100 };
        world.nodes[A].wanted.clear();
        world.command(A, Command::Cleanup).unwrap();
        world.run(secs(10));
        world.assert_nothing_left(A);
        assert_eq!(world.nodes[B].kernel.sas.is_empty(), answers);
    }
}

#[test]
fn a_bad_call_is_refused_and_changes_nothing() {
    type Flaw = fn(&mut Connection);
    let flaws: [Flaw; 5] = [
        |it| it.name = "quo\"te".into(),
        |it| it.name = "x".repeat(256),
        |it| it.subnets.local = "fd00::/64".parse().unwrap(),
        |it| it.peer.local = Some("2001:db8::1".parse().unwrap()),
        |it| it.child.lifetime = secs(0),
    ];
    let mut world = Setup::with(Mode::Client, 1).established();
    let before = activity(&world);
    for flaw in flaws {
        let mut bad = connection(A, B, 0);
        flaw(&mut bad);
        let result = world.command(A, Command::Add(bad.clone().into()));
        assert!(
            matches!(result, Err(CommandError::Invalid { .. })),
            "{bad:?}"
        );
    }
    for call in [Command::Route, Command::Initiate, Command::Down] {
        let result = world.command(A, call("other".into()));
        assert_eq!(result, Err(CommandError::Unknown("other".into())));
    }
    assert_eq!(activity(&world), before);
}

#[test]
fn two_peers_that_go_in_one_step_leave_no_policy_of_the_subnets_that_they_shared() {
    for seed in 0..8 {
        let mut world = Setup {
            seed,
            ..Setup::with(Mode::OneWay, 1)
        }
        .established();
        let mut twin = connection(A, 2, 0);
        twin.subnets = connection(A, B, 0).subnets;
        world.add(A, twin, true);
        world.nodes[A].wanted.clear();
        world.command(A, Command::Cleanup).unwrap();
        world.run(secs(10));
        world.assert_nothing_left(A);
    }
}
