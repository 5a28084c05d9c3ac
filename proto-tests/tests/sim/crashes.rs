//! A crash at every point of what `collisions` does not cover, and long outages.

use ikeep::ike::*;

use crate::support::*;

fn handshake(setup: Setup) {
    let story = |world: &mut World| {
        world.start_all();
        world.run(secs(10));
    };
    let prepare = |seed| {
        Setup {
            seed,
            ..setup.clone()
        }
        .build()
    };
    // A peer whose IKE_AUTH finds its IKE SA forgotten may take minutes to give up and call again.
    let limit = secs(if setup.foreign.is_some() { 200 } else { 90 });
    at_every_crash_point(prepare, story, |world| prove_alive(world, limit));
}

/// The other daemon takes each part in turn.
fn against(profile: Profile, setup: Setup) -> [Setup; 2] {
    [A, B].map(|node| Setup {
        foreign: Some((node, profile)),
        ..setup.clone()
    })
}

fn established(mode: Mode) -> impl Fn(u64) -> World {
    established_as(Setup::with(mode, 1))
}

fn established_as(setup: Setup) -> impl Fn(u64) -> World {
    move |seed| {
        let mut world = Setup {
            seed,
            ..setup.clone()
        }
        .established();
        world.seen.clear();
        world
    }
}

fn keeps_its_ike_sa(world: &mut World) {
    prove_alive(world, secs(60));
    assert_eq!(asked(world, Purpose::Auth), 0);
}

#[test]
fn a_handshake_survives_a_crash_at_every_point() {
    handshake(Setup::with(Mode::OneWay, 2));
}

#[test]
fn handshakes_with_certificates_or_without_ml_kem_survive_a_crash_at_every_point() {
    handshake(Setup::with(Mode::OneWay, 1).certified());
    handshake(Setup::with(Mode::Both, 1).certified());
    handshake(Setup::with(Mode::OneWay, 1).classic());
}

#[test]
fn handshakes_in_transport_mode_survive_a_crash_at_every_point() {
    handshake(Setup::transport(Mode::OneWay));
    handshake(Setup::transport(Mode::Both));
}

#[test]
fn crossed_handshakes_survive_a_crash_at_every_point() {
    handshake(Setup::with(Mode::Both, 2));
}

fn floating() -> Setup {
    let ike = IkeSettings::default();
    Setup {
        ike,
        ..Setup::with(Mode::Natted, 1)
    }
}

#[test]
fn a_handshake_that_floats_to_port_4500_survives_a_crash_at_every_point() {
    handshake(floating());
}

against_each_profile!(handshakes_survive_a_crash_at_every_point, |profile| {
    let setups = [
        Setup::with(Mode::OneWay, 2),
        Setup::with(Mode::Both, 2),
        floating(),
    ];
    (setups.into_iter().flat_map(|it| against(profile, it))).for_each(handshake)
});

fn probes(setup: Setup) {
    let story = |world: &mut World| {
        world.traffic.idle = true;
        world.run(secs(75));
        assert_ne!(asked(world, Purpose::Probe), 0);
    };
    at_every_crash_point(established_as(setup), story, keeps_its_ike_sa);
}

#[test]
fn probes_survive_a_crash_at_every_point() {
    probes(Setup::with(Mode::OneWay, 1));
}

against_each_profile!(probes_survive_a_crash_at_every_point, |profile| {
    against(profile, Setup::with(Mode::OneWay, 1)).map(probes)
});

fn nat_move(setup: Setup) {
    let story = |world: &mut World| {
        world.traffic.lossy = true;
        world.nodes[A].nat = Some(Nat::new(address(101), 20_000));
        // The model does not follow ESP that comes from elsewhere, so it takes a probe to tell it.
        world.run(secs(
            if ikeep(world) == A && world.nodes[B].foreign.is_some() {
                50
            } else {
                15
            },
        ));
    };
    at_every_crash_point(established_as(setup), story, keeps_its_ike_sa);
}

#[test]
fn a_nat_move_survives_a_crash_at_every_point() {
    nat_move(Setup::with(Mode::Natted, 1));
}

against_each_profile!(a_nat_move_survives_a_crash_at_every_point, |profile| {
    against(profile, Setup::with(Mode::Natted, 1)).map(nat_move)
});

fn psk_rotation(setup: Setup) {
    let story = |world: &mut World| {
        for node in [A, B] {
            world.set_psk(node, Some(b"the key that comes next"[..].into()));
        }
        world.run(secs(15));
    };
    let verify = |world: &mut World| {
        world.traffic.idle = true;
        world.run(minutes(62));
        prove_alive(world, secs(60));
        assert_ne!(asked(world, Purpose::Auth), 0);
    };
    at_every_crash_point(established_as(setup), story, verify);
}

#[test]
fn a_psk_rotation_survives_a_crash_at_every_point() {
    psk_rotation(Setup::with(Mode::OneWay, 1));
}

against_each_profile!(a_psk_rotation_survives_a_crash_at_every_point, |profile| {
    against(profile, Setup::with(Mode::OneWay, 1)).map(psk_rotation)
});

#[test]
fn crash_after_rekey_request_resends_same_bytes() {
    let mut world = established(Mode::OneWay)(0);
    nth(&mut world, 0, Fate::Drop);
    world.rekey(A, AT_A, false);
    world.restart(A, millis(100), false);
    world.run(secs(2));
    let mut requests = world.seen.iter().filter(|it| it.asks(Purpose::RekeyChild));
    assert_eq!(
        requests.next().unwrap().bytes,
        requests.next().unwrap().bytes
    );
    keeps_its_ike_sa(&mut world);
}

#[test]
fn a_resumed_tunnel_is_listed_before_any_call_and_touches_nothing() {
    let mut world = established(Mode::Natted)(0);
    for node in [A, B] {
        let (before, kernel) = (
            world.child(node, &name(other(node), 0)),
            world.nodes[node].kernel.dump(),
        );
        world.kill(node);
        world.resume(node, Role::Primary);
        let after = world.child(node, &name(other(node), 0));
        assert_eq!(
            (after.inbound_spi, after.ike_spis),
            (before.inbound_spi, before.ike_spis)
        );
        assert_eq!(after.restarts_survived, 1);
        assert_eq!(world.nodes[node].kernel.dump(), kernel);
    }
    assert_eq!(world.seen.len(), 0);
}

#[test]
fn five_and_a_half_minutes_down_cost_no_packet() {
    for node in [A, B] {
        let mut world = established(Mode::OneWay)(0);
        let before = child_spi(&world);
        world.restart(node, secs(330), false);
        world.settle(secs(360));
        assert_eq!(child_spi(&world), before);
        keeps_its_ike_sa(&mut world);
    }
}

#[test]
fn a_standby_answers_rekeys_for_as_long_as_the_primary_is_away() {
    let mut world = encapsulated(Setup::with(Mode::OneWay, 2)).established();
    world.seen.clear();
    world.restart(A, minutes(14), true);
    world.run(secs(1));
    for ike in [false, true, false] {
        let before = (child_spi(&world), ike_spis(&world));
        world.rekey(B, AT_B, ike);
        world.run(minutes(4));
        assert_ne!((child_spi(&world), ike_spis(&world)), before);
    }
    world.run(minutes(2));
    keeps_its_ike_sa(&mut world);
    assert_eq!(asked(&world, Purpose::Init), 0);
}

#[test]
fn a_standby_makes_no_new_ike_sa() {
    let mut world = Setup::default().established();
    world.traffic.lossy = true;
    world.restart(A, minutes(10), true);
    world.reboot(B, secs(1));
    world.seen.clear();
    world.run(minutes(9));
    assert!(
        world
            .seen
            .iter()
            .all(|it| it.node == B || !it.asks(Purpose::Init))
    );
    assert!(!world.carries(A, AT_A));
    world.settle(minutes(2));
}

#[test]
fn a_record_that_is_cut_short_sets_aside_its_own_peer_only() {
    let setup = Setup {
        nodes: 3,
        ..Setup::with(Mode::OneWay, 1)
    };
    let mut world = setup.established();
    let spis = |world: &World| [1, 2].map(|peer| world.child(A, &name(peer, 0)).inbound_spi);
    let before = spis(&world);
    world.kill(A);
    let mut journal = world.nodes[A].store.0.first_entry().unwrap();
    let (id, record) = (
        *journal.key(),
        journal.get_mut().1.values_mut().last().unwrap(),
    );
    *record = record.expose()[..record.expose().len() / 2].into();
    world.start(A, Role::Primary);
    assert_eq!(world.nodes[A].set_aside, [id]);
    world.settle(minutes(8));
    let kept = spis(&world).into_iter().filter(|spi| before.contains(spi));
    assert_eq!(kept.count(), 1);
}
