//! Exemptions and interfaces, which the kernel must have whatever becomes of the process.

use std::net::IpAddr;

use super::*;

fn hosts(local: &str, remote: &str) -> (IpAddr, IpAddr) {
    (local.parse().unwrap(), remote.parse().unwrap())
}

/// A sends everything to B, but for its own network and one more.
fn full_tunnel(setup: &Setup) -> World {
    let mut world = setup.build();
    let all = "0.0.0.0/0".parse().unwrap();
    edit(&mut world, A, |it| {
        (it.subnets.remote, it.routing.exempt) = (all, ["192.168.7.0/24".parse().unwrap()].into());
    });
    edit(&mut world, B, |it| it.subnets.local = all);
    // The simulator's traffic would go to the broadcast address, which is exempt.
    world.traffic.idle = true;
    world
}

#[track_caller]
fn assert_keeps_its_lan(world: &World) {
    let kernel = &world.nodes[A].kernel;
    for exempt in ["10.0.0.9", "192.168.7.1", "224.0.0.18"] {
        assert!(kernel.passes(hosts("10.0.0.1", exempt)), "{exempt}");
    }
    for protected in ["10.0.1.9", "192.168.8.1", "224.0.1.1"] {
        assert!(!kernel.passes(hosts("10.0.0.1", protected)), "{protected}");
    }
}

fn start_without_gateway(world: &mut World) -> Connection {
    let (connection, _) = world.nodes[A].wanted.pop_first().unwrap().1;
    world.start_all();
    configure(world, &connection);
    connection
}

fn configure(world: &mut World, connection: &Connection) {
    let (connections, faulty) = (vec![(connection.clone(), true)], Vec::new());
    world
        .command(
            A,
            Command::Configure(Configuration {
                connections,
                faulty,
            }),
        )
        .unwrap();
}

#[test]
fn exemptions_are_there_after_a_crash_at_every_point() {
    let setup = Setup::site(Mode::OneWay, 1);
    let connection = start_without_gateway(&mut full_tunnel(&setup));
    let story = |world: &mut World| {
        start_without_gateway(world);
        world.run(secs(2));
    };
    at_every_crash_point(seeded(&setup, full_tunnel), story, |world| {
        configure(world, &connection);
        world.run(secs(60));
        assert_keeps_its_lan(world);
    });
}

#[test]
fn a_standby_puts_exemptions_back_and_a_reload_takes_one_away() {
    let mut world = full_tunnel(&Setup::site(Mode::OneWay, 1));
    let mut connection = start_without_gateway(&mut world);
    world.start(A, Role::Standby);
    world.nodes[A].kernel.policies.clear();
    world.input(A, Input::Kernel(KernelEvent::PoliciesFlushed));
    assert_keeps_its_lan(&world);

    world.start(A, Role::Primary);
    connection.routing.exempt = Box::default();
    configure(&mut world, &connection);
    assert!(
        !world.nodes[A]
            .kernel
            .passes(hosts("10.0.0.1", "192.168.7.1"))
    );
    world.command(A, Command::Cleanup).unwrap();
    world.run(secs(20));
    world.assert_nothing_left(A);
}

#[test]
fn an_exemption_that_was_dropped_while_the_state_was_lost_goes_at_once() {
    let mut world = full_tunnel(&Setup::site(Mode::OneWay, 1));
    let mut connection = start_without_gateway(&mut world);
    world.nodes[A].store = Store::default();
    world.start(A, Role::Primary);
    connection.routing.exempt = Box::default();
    configure(&mut world, &connection);
    assert!(
        !world.nodes[A]
            .kernel
            .passes(hosts("10.0.0.1", "192.168.7.1"))
    );
    assert!(world.nodes[A].kernel.passes(hosts("10.0.0.1", "10.0.0.9")));
}

#[test]
fn a_tunnel_for_an_exempt_pair_has_the_place_for_as_long_as_it_lasts() {
    let mut world = full_tunnel(&Setup::site(Mode::OneWay, 1));
    start_without_gateway(&mut world);
    let mut other = connection(A, 2, 0);
    other.subnets.remote = "192.168.7.0/24".parse().unwrap();
    world.add(A, other.clone(), true);
    world.run(minutes(2));
    assert!(
        !world.nodes[A]
            .kernel
            .passes(hosts("10.0.0.1", "192.168.7.1"))
    );
    world.delete(A, &other.name);
    world.run(minutes(2));
    assert_keeps_its_lan(&world);
}

#[test]
fn an_interface_is_fitted_made_again_and_reported_when_down() {
    let setup = Setup {
        route_based: true,
        ..Setup::site(Mode::OneWay, 1)
    };
    let (mut world, id) = (setup.established(), InterfaceId::of("ipsec1"));
    let (_, Some(Mtu::Fitted(wrapping))) = world.nodes[A].kernel.interfaces[&id] else {
        panic!("the MTU was not set");
    };
    assert_eq!(wrapping.room_in(1500), 1446);

    world.traffic.lossy = true;
    world.start(A, Role::Standby);
    let change = |world: &mut World, up: Option<bool>| {
        let interfaces = &mut world.nodes[A].kernel.interfaces;
        *interfaces = up.map(|up| (id, (up, None))).into_iter().collect();
        world.kernel_event(A, KernelEvent::LinksChanged);
        world.run(secs(1));
    };
    change(&mut world, None);
    assert!(world.carries(A, FIRST));
    change(&mut world, Some(false));
    let status = world.status(A, FIRST);
    assert_eq!(
        (status.state, status.cause.unwrap().label()),
        (State::Broken, "interface_down")
    );
    change(&mut world, Some(true));
    assert!(!world.status(A, FIRST).is_failing());
}
