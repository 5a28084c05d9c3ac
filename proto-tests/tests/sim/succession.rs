//! A connection that the gateway has moved on from gives way to the one that it wants, and not before.

use ikeep::ike::*;

use crate::support::*;

const C: usize = 2;

/// Node A's connection to node C, which has taken over node B's subnets, and C's mirror of it.
fn moved_cable() -> [Connection; 2] {
    let (mut ours, mut theirs) = (connection(A, C, 0), connection(C, A, 0));
    (ours.subnets.remote, theirs.subnets.local) = (subnet(B, 0), subnet(B, 0));
    [ours, theirs]
}

/// A and B have a tunnel, and C has nothing to do yet.
fn with_spare_gateway() -> World {
    let mut world = Setup::with(Mode::Both, 1).build();
    world.nodes.push(Node::new(address(C)));
    world.start_all();
    world.run(secs(30));
    world
}

fn leads_to(world: &World) -> std::net::IpAddr {
    let outbound = |it: &&Policy| it.id.direction == Direction::Out;
    match world.nodes[A].kernel.policies.values().find(outbound) {
        Some(Policy {
            rule:
                Rule::Protect {
                    tunnel: Some((_, remote)),
                    ..
                },
            ..
        }) => *remote,
        other => panic!("the outbound policy is {other:?}"),
    }
}

#[test]
fn a_resumed_cable_gives_way_to_its_replacement_for_good() {
    for old_gateway_answers in [true, false] {
        let mut world = with_spare_gateway();
        let [ours, theirs] = moved_cable();
        world.kill(A);
        world.traffic.lossy = true;
        if !old_gateway_answers {
            world.network.isolated.insert(B);
        }
        world.add(C, theirs, true);
        world.nodes[A].wanted = [(ours.name.clone(), (ours, true))].into();
        world.start(A, Role::Primary);
        world.run_until(secs(3), |it| !it.status(A, &name(C, 0)).children.is_empty());
        for _ in 0..20 {
            assert_eq!(leads_to(&world), address(C));
            assert_eq!(world.nodes[A].engine().status(world.now).count(), 1);
            world.run(secs(7));
            assert!(world.carries(A, &name(C, 0)));
            world.start(A, Role::Primary);
        }
    }
}

#[test]
fn a_deleted_cable_carries_the_traffic_until_its_replacement_does() {
    let mut world = with_spare_gateway();
    let [ours, theirs] = moved_cable();
    world.traffic.lossy = true;
    world.delete(A, AT_A);
    world.add(A, ours, true);
    world.run(secs(5));
    assert!(world.carries(A, &name(C, 0)) && leads_to(&world) == address(B));
    world.add(C, theirs, true);
    world.run_until(secs(2), |it| leads_to(it) == address(C));
    // The old gateway hears of it at once, and so can tell that it has been deposed.
    world.run_until(millis(100), |it| it.status(B, AT_B).children.is_empty());
}

#[test]
fn a_cable_that_is_added_again_after_a_servers_restart_keeps_its_sas() {
    for pause in [1, 6, 65] {
        let setup = Setup::with(Mode::Client, 1);
        let mut world = setup.established();
        let before = (child_spi(&world), ike_spis(&world));
        world.delete(A, AT_A);
        world.run(secs(pause));
        assert!(world.carries(B, AT_B));
        world.add(A, setup.connection(A, B, 0), true);
        world.run(minutes(2));
        assert_eq!((child_spi(&world), ike_spis(&world)), before);
    }
}

/// What the gateway adds once its NAT discovery has been answered through the tunnel.
fn unreachable_definition() -> Connection {
    let mut definition = connection(A, B, 0);
    definition.peer.remote = Host::Address(subnet(B, 0).hosts().next().unwrap());
    definition
}

#[test]
fn a_definition_that_cannot_work_leaves_the_working_tunnel_alone() {
    for deleted_first in [false, true] {
        let mut world = Setup::default().established();
        if deleted_first {
            world.delete(A, AT_A);
            world.run(secs(3));
        }
        world.add(A, unreachable_definition(), true);
        for ike in [false, true] {
            world.run(minutes(70));
            world.rekey(A, AT_A, ike);
            prove_alive(&mut world, secs(30));
            world.restart(A, secs(20), true);
            world.run(secs(30));
        }
        let status = world.status(A, AT_A);
        assert_eq!(status.cause.as_ref().unwrap().label(), "earlier_definition");
        assert!(!status.is_failing());

        world.traffic.lossy = true;
        world.nodes[B].wanted.get_mut(AT_B).unwrap().1 = false;
        world.reboot(B, secs(10));
        world.run(secs(11));
        world.run_until(secs(45), World::carries_all);

        world.delete(A, AT_A);
        world.run(secs(30));
        world.assert_nothing_left(A);
    }
}

#[test]
fn no_crash_in_a_redefinition_costs_a_packet() {
    at_every_crash_point(
        |seed| {
            Setup {
                seed,
                ..Setup::default()
            }
            .established()
        },
        |world| {
            world.add(A, unreachable_definition(), true);
            world.rekey(B, AT_B, false);
            world.run(secs(2));
        },
        |world| {
            world.run(minutes(11));
            prove_alive(world, secs(30));
        },
    );
}

#[test]
fn a_redefinition_that_works_takes_over_at_once() {
    let by_name: fn(&mut Connection) = |it| it.peer.remote = Host::Name("node-1".into());
    let wider: fn(&mut Connection) = |it| it.subnets.remote = it.subnets.remote.supernet().unwrap();
    for (change, lossy) in [(by_name, false), (wider, true)] {
        let mut world = pair();
        // Other subnets have other policies, so the packets that are on their way at the switch are lost.
        world.traffic.lossy = lossy;
        let (old, mut definition) = (child_spi(&world), connection(A, B, 0));
        change(&mut definition);
        world.command(A, Command::Add(definition.into())).unwrap();
        world.run(millis(200));
        assert!(world.carries_all());
        world.run(secs(30));
        assert_ne!(child_spi(&world), old);
        let kernel = &world.nodes[A].kernel;
        assert_eq!((kernel.sas.len(), kernel.policies.len()), (2, 3));
        // The peer still has the smaller subnet.
        assert_eq!(
            cause(&world, A).map(|it| it.label()),
            lossy.then_some("narrowed")
        );
    }
}

#[test]
fn the_tunnel_to_a_party_that_is_no_longer_named_ends_within_an_hour() {
    let mut world = pair();
    let mut definition = connection(A, C, 0);
    (definition.name, definition.subnets) = (AT_A.into(), connection(A, B, 0).subnets);
    world.add(A, definition, true);
    world.run(minutes(59));
    assert!(world.carries_all() && world.status(A, AT_A).is_failing());
    world.traffic.lossy = true;
    world.run(minutes(2));
    let kernel = &world.nodes[A].kernel;
    assert_eq!((kernel.sas.len(), kernel.policies.len()), (0, 3));
}

/// A server, and two clients that have the same private IP and so the same ID.
fn twin_clients(server_id: &str) -> World {
    let setup = Setup::with(Mode::Client, 1);
    let mut world = setup.build();
    world.nodes.push(Node::new(address(C)));
    let (mut client, mut server) = (setup.connection(A, B, 0), setup.connection(B, A, 0));
    (client.peer.local, client.subnets.local) = (Some(address(C)), subnet(C, 0));
    (server.name, server.subnets.remote) = (name(C, 0), subnet(C, 0));
    world.nodes[C]
        .wanted
        .insert(client.name.clone(), (client, true));
    world.nodes[B]
        .wanted
        .insert(server.name.clone(), (server, false));
    let id = Identity::Name(server_id.into());
    for node in [A, C] {
        edit(&mut world, node, |it| it.peer.remote_id = id.clone());
    }
    edit(&mut world, B, |it| it.peer.local_id = Some(id.clone()));
    world.start_all();
    world
}

#[test]
fn two_clients_with_one_id_do_not_disturb_each_other() {
    // The server clears duplicates away only if its ID is the lower, so both orders are tried.
    for server_id in ["a-server", "the-server"] {
        let mut world = twin_clients(server_id);
        world.run(secs(30));
        let spis = |world: &World| [A, C].map(|it| world.child(it, AT_A).inbound_spi);
        let before = spis(&world);
        world.traffic.idle = true;
        world.restart(A, minutes(4), false);
        world.run(minutes(6));
        assert_eq!(spis(&world), before);
        let refused =
            |it: &EventKind| matches!(it, EventKind::Failed(Cause::SubnetsRefused { .. }));
        assert!(world.nodes.iter().all(|it| it.count(refused) == 0));
    }
}

#[test]
fn duplicates_clear_between_two_ends_with_the_same_id() {
    for seed in 0..8 {
        let mut world = Setup {
            seed,
            ..Setup::with(Mode::Both, 2)
        }
        .build();
        for node in [A, B] {
            // Each end's own address is the higher of the two that it sees.
            let public = |node| std::net::IpAddr::from([100, 64, 0, node as u8 + 1]);
            world.nodes[node].nat = Some(Nat::new(public(node), 0));
            world.nodes[node].nat.as_mut().unwrap().open.insert(4500);
            edit(&mut world, node, |it| {
                let id = Identity::Address(address(50));
                (it.peer.local_id, it.peer.remote_id) = (Some(id.clone()), id);
                it.peer.remote = Host::Address(public(other(node)));
            });
        }
        world.start_all();
        prove_alive(&mut world, secs(60));
    }
}
