//! INITIAL_CONTACT.

use ikeep::wire::NotifyKind;

use super::*;

fn first_contacts(world: &World) -> usize {
    let sent = world
        .seen
        .iter()
        .filter(|it| it.notifies(NotifyKind::INITIAL_CONTACT));
    sent.count()
}

#[test]
fn it_is_sent_only_when_nothing_of_an_earlier_life_is_left() {
    assert_eq!(
        first_contacts(&pair()),
        0,
        "a gateway's ID may be another's too"
    );
    let mut world = Setup::site(Mode::OneWay, 1).established();
    assert_eq!(first_contacts(&world), 1);

    for node in [A, B] {
        world.set_psk(node, Some(b"the key that comes next"[..].into()));
    }
    world.run(secs(30));
    world.nodes[A].store = Store::default();
    world.start(A, Role::Primary);
    world.settle(minutes(1));
    assert_eq!(first_contacts(&world), 1);

    world.traffic.lossy = true;
    world.reboot(A, secs(1));
    world.run(secs(2));
    assert_eq!(first_contacts(&world), 2);
}

#[test]
fn a_rebooted_peer_gets_its_traffic_at_once_and_through_any_crash() {
    let setup = Setup::site(Mode::OneWay, 2);
    let reboot = |world: &mut World| {
        (world.traffic.lossy, world.traffic.idle) = (true, true);
        world.reboot(A, secs(1));
        world.run(millis(1100));
    };
    let mut world = setup.established();
    reboot(&mut world);
    assert!(world.carries_all());
    at_every_crash_point_of(&[B], seeded(&setup, Setup::established), reboot, |it| {
        prove_alive(it, secs(90))
    });
}
