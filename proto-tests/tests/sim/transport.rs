//! Transport mode, and connections that are limited to a protocol and ports.

use ikeep::ike::*;

use crate::support::*;

const UDP: u8 = 17;

/// Gives a node a further connection like its first one, for these ports.
fn also(world: &mut World, node: usize, name: &str, ports: Ports, initiates: bool) {
    let mut connection = world.nodes[node].wanted.values().next().unwrap().0.clone();
    (connection.name, connection.subnets.ports) = (name.into(), ports);
    world.nodes[node]
        .wanted
        .insert(name.into(), (connection, initiates));
}

/// The simulator's packets have no ports, so these stories judge by the status alone.
fn run(mut world: World) -> World {
    world.traffic.lossy = true;
    world.traffic.idle = true;
    world.start_all();
    world.run(secs(20));
    world
}

#[test]
fn an_hour_of_rekeys_and_a_restart_lose_nothing() {
    let mut setup = Setup::transport(Mode::Both);
    (setup.ike.lifetime, setup.child.lifetime) = (secs(500), secs(300));
    let mut world = setup.established();
    world.seen.clear();
    world.restart(A, millis(0), false);
    world.run(minutes(60));
    prove_alive(&mut world, secs(30));
    assert_eq!(asked(&world, Purpose::Auth), 0);
    let kernel = &world.nodes[A].kernel;
    assert!(
        kernel
            .sas
            .values()
            .all(|it| it.sa.mode == EspMode::Transport)
    );
}

#[test]
fn two_connections_between_the_same_hosts_are_told_apart_by_their_ports() {
    let mut world = Setup::transport(Mode::OneWay).build();
    let inward = Ports {
        protocol: UDP,
        local: 6081,
        remote: 0,
    };
    also(&mut world, A, "other", inward, false);
    also(&mut world, B, "other", inward.mirrored(), true);
    let world = run(world);
    for [at_a, at_b] in [[AT_A, AT_B], ["other", "other"]] {
        assert_eq!(world.status(A, at_a).children.len(), 1);
        assert_eq!(
            world.child(A, at_a).inbound_spi,
            world.child(B, at_b).outbound_spi
        );
    }
    assert_eq!(world.nodes[A].kernel.sas.len(), 4);
}

#[test]
fn responder_narrows_to_its_ports_and_never_grants_more_than_was_asked_for() {
    let mut world = Setup::transport(Mode::OneWay).build();
    edit(&mut world, A, |it| it.subnets.ports = Ports::default());
    // A child for one port is of no use to a connection for all.
    let world = run(world);
    assert_eq!(world.status(A, AT_A).children, []);
    assert!(matches!(cause(&world, A), Some(Cause::Protocol { .. })));

    let mut world = Setup::transport(Mode::OneWay).build();
    edit(&mut world, B, |it| it.subnets.ports = Ports::default());
    let world = run(world);
    assert!(matches!(
        cause(&world, A),
        Some(Cause::SubnetsRefused { by_peer: true, .. })
    ));
}

#[test]
fn ends_of_different_modes_get_no_child_and_the_one_in_transport_mode_says_why() {
    for in_transport in [A, B] {
        let mut world = Setup::transport(Mode::OneWay).build();
        edit(&mut world, other(in_transport), |it| {
            it.child.mode = EspMode::Tunnel
        });
        let world = run(world);
        assert_eq!(world.status(A, AT_A).children, []);
        let ours = EspMode::Transport;
        assert_eq!(cause(&world, in_transport), Some(Cause::OtherMode { ours }));
    }
}

#[test]
fn change_of_mode_at_both_ends_brings_a_child_of_the_new_one() {
    let mut world = Setup::transport(Mode::OneWay).established();
    world.traffic.lossy = true;
    for (node, name) in [(B, AT_B), (A, AT_A)] {
        let (mut connection, initiates) = world.nodes[node].wanted[name].clone();
        connection.child.mode = EspMode::Tunnel;
        world.add(node, connection, initiates);
    }
    prove_alive(&mut world, secs(60));
    assert!(
        world.nodes[A]
            .kernel
            .sas
            .values()
            .all(|it| it.sa.mode.is_tunnel())
    );
}
