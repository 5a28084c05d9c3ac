//! The connections of ikeep.toml: reloads, mistakes, and how long they are protected.

use ikeep::ike::*;

use crate::support::*;

fn configure(world: &mut World, sound: &[usize], faulty: &[usize]) -> Result<(), CommandError> {
    let fault = |&index| Faulty {
        name: name(B, index),
        subnets: connection(A, B, index).subnets,
        routing: Routing::default(),
        reason: "a key is misspelt".into(),
    };
    let configuration = Configuration {
        connections: sound
            .iter()
            .map(|it| (connection(A, B, *it), true))
            .collect(),
        faulty: faulty.iter().map(fault).collect(),
    };
    world.command(A, Command::Configure(configuration))
}

/// Node A has no gateway, and node B would take any of three tunnels.
fn unconfigured() -> World {
    let mut world = Setup::with(Mode::OneWay, 3).build();
    world.nodes[A].wanted.clear();
    world.nodes[A].polls = false;
    world.start_all();
    world
}

fn states(world: &World) -> Vec<State> {
    let statuses = world.nodes[A].engine().status(world.now);
    statuses.map(|it| it.state).collect()
}

#[test]
fn a_new_configuration_changes_only_what_differs_and_a_bad_one_nothing() {
    let mut world = unconfigured();
    configure(&mut world, &[0, 1], &[]).unwrap();
    world.run(secs(1));
    let (spi, saved) = (child_spi(&world), world.nodes[A].store.clone());

    assert!(configure(&mut world, &[2, 2], &[]).is_err());
    assert_eq!(world.nodes[A].store, saved);

    configure(&mut world, &[0, 2], &[]).unwrap();
    world.run(secs(10));
    let statuses = world.nodes[A].engine().status(world.now);
    let listed: Vec<_> = statuses.map(|it| (it.name.to_owned(), it.state)).collect();
    assert_eq!(listed, [0, 2].map(|index| (name(B, index), State::Up)));
    assert_eq!(child_spi(&world), spi);
}

#[test]
fn a_faulty_tunnel_drops_its_traffic_through_restarts_until_it_is_mended() {
    let mut world = unconfigured();
    configure(&mut world, &[1], &[0]).unwrap();
    for role in [Role::Primary, Role::Standby, Role::Primary] {
        world.run(minutes(20));
        assert_eq!(states(&world), [State::Broken, State::Up]);
        assert_eq!(cause(&world, A).unwrap().label(), "misconfigured");
        let kernel = &world.nodes[A].kernel;
        assert_eq!((kernel.policies.len(), kernel.sas.len()), (6, 2));
        world.start(A, role);
    }

    world.nodes[A].tamper = Some(Box::new(|actions| {
        let removes = |it: &Action| matches!(it, Action::Kernel(KernelOp::RemovePolicy(_)));
        assert!(!actions.iter().any(removes));
    }));
    configure(&mut world, &[0, 1], &[]).unwrap();
    world.run(secs(10));
    assert_eq!(
        (states(&world), cause(&world, A)),
        (vec![State::Up; 2], None)
    );
}

#[test]
fn a_running_tunnel_stays_as_it_is_while_its_definition_is_faulty() {
    let mut world = unconfigured();
    configure(&mut world, &[0], &[]).unwrap();
    world.run(secs(1));
    let spi = child_spi(&world);
    configure(&mut world, &[], &[0]).unwrap();
    world.run(minutes(20));
    assert!(world.status(A, AT_A).is_failing());
    configure(&mut world, &[0], &[]).unwrap();
    assert!(!world.status(A, AT_A).is_failing());
    assert_eq!(child_spi(&world), spi);
}

#[test]
fn the_policies_of_an_early_block_outlast_a_standby_and_become_the_tunnels() {
    let mut world = unconfigured();
    configure(&mut world, &[1], &[]).unwrap();
    let blocks = block_policies(connection(A, B, 0).subnets);
    (world.nodes[A].kernel.policies).extend(blocks.map(|it| (it.id, it)));
    world.start(A, Role::Standby);
    world.run(minutes(60));
    assert_eq!(world.nodes[A].kernel.policies.len(), 6);
    world.start(A, Role::Primary);
    configure(&mut world, &[0, 1], &[]).unwrap();
    world.run(minutes(20));
    assert_eq!(states(&world), [State::Up; 2]);
    assert_eq!(world.nodes[A].kernel.policies.len(), 6);
}

#[test]
fn the_gateways_absence_ends_only_the_gateways_connections() {
    let mut world = unconfigured();
    configure(&mut world, &[0], &[]).unwrap();
    world.add(A, connection(A, B, 1), true);
    world.run(secs(1));
    world.nodes[A].wanted.clear();
    world.command(A, Command::DeleteWhackConnections).unwrap();
    assert_eq!(states(&world), [State::Up]);
    assert_eq!(world.nodes[A].kernel.policies.len(), 3);
}

#[test]
fn the_first_packet_starts_a_tunnel_whose_addresses_are_not_known_yet() {
    for remote in [Host::Address(address(B)), Host::Name("node-1".into())] {
        let mut world = Setup::with(Mode::OneWay, 1).build();
        let (call, initiate) = world.nodes[A].wanted.get_mut(AT_A).unwrap();
        (call.peer.local, call.peer.remote, *initiate) = (None, remote, false);
        world.start_all();
        world.command(A, Command::Route(AT_A.into())).unwrap();
        world.settle(secs(3));
    }
}
