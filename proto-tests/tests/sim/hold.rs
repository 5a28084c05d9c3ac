//! Peers that are silent, and peers that have forgotten.

use ikeep::ike::*;

use crate::support::*;

#[test]
fn inbound_esp_spares_all_probes_but_one_in_five_minutes() {
    let mut world = pair();
    world.run(secs(290));
    assert_eq!(asked(&world, Purpose::Probe), 0);
    world.run(secs(45));
    assert!((1..=2).contains(&asked(&world, Purpose::Probe)));
}

#[test]
fn a_peer_that_reboots_in_silence_is_back_within_dpddelay_and_15_seconds() {
    for phase in (0..35).step_by(5) {
        let mut world = Setup::with(Mode::Client, 2).established();
        world.run(secs(phase));
        world.traffic.lossy = true;
        world.reboot(B, secs(1));
        world.run_until(DEFAULT_DPD_DELAY + secs(15), World::carries_all);
        world.forbid_loss();
        prove_alive(&mut world, secs(30));
    }
}

#[test]
fn a_peer_that_reboots_and_calls_first_carries_traffic_at_once() {
    for (mode, node) in [(Mode::Both, A), (Mode::Both, B), (Mode::Natted, A)] {
        let mut world = Setup::with(mode, 2).established();
        let nat = world.nodes[node].nat.clone();
        world.traffic.lossy = true;
        world.reboot(node, secs(1));
        world.nodes[node].nat = nat;
        world.run_until(secs(4), World::carries_all);
        world.forbid_loss();
        prove_alive(&mut world, minutes(7));
    }
}

#[test]
fn a_silent_peers_sas_are_held_for_six_minutes_and_its_policies_for_ever() {
    let mut world = pair();
    world.traffic.lossy = true;
    world.network.isolated.insert(B);
    world.run(secs(100));
    let status = world.status(A, AT_A);
    assert_eq!((status.state, status.children.len()), (State::Silent, 0));
    world.run(secs(250));
    assert_eq!(world.nodes[A].kernel.sas.len(), 2);
    world.run(secs(90));
    assert_eq!(world.nodes[A].kernel.sas.len(), 0);
    world.run(minutes(120));
    assert_eq!(world.nodes[A].kernel.policies.len(), 3);
    world.network.isolated.clear();
    prove_alive(&mut world, secs(35));
}

#[test]
fn a_partition_that_heals_in_time_costs_no_sa() {
    for span in [40, 100, 300] {
        let mut world = Setup::default().established();
        let before = (child_spi(&world), ike_spis(&world));
        world.traffic.lossy = true;
        world.network.isolated.insert(B);
        world.run(secs(span));
        world.network.isolated.clear();
        assert!(world.carries_all());
        world.forbid_loss();
        world.run(secs(60));
        world.settle(secs(5));
        assert_eq!((child_spi(&world), ike_spis(&world)), before);
    }
}

#[test]
fn esp_that_is_filtered_one_way_shows_in_the_status() {
    let mut world = pair();
    world.run(secs(10));
    assert!(!world.child(A, AT_A).one_way);
    // B's gateway sends nothing, which looks the same from A.
    world.nodes[B].wanted.clear();
    for _ in 0..4 {
        world.run(secs(5));
        world.measure(A);
    }
    assert!(world.child(A, AT_A).one_way);
}

#[test]
fn an_address_that_comes_late_is_used_at_once() {
    for local in [Some(address(A)), None] {
        let mut world = Setup::with(Mode::OneWay, 1).build();
        edit(&mut world, A, |it| it.peer.local = local);
        world.nodes[A].has_address = false;
        world.start_all();
        world.run(minutes(5));
        assert!(cause(&world, A).is_some());
        world.nodes[A].has_address = true;
        world.input(A, Input::NetworkChanged);
        world.settle(secs(2));
    }
}

#[test]
fn an_address_that_goes_for_a_while_costs_no_sa() {
    let mut world = pair();
    let before = child_spi(&world);
    (world.traffic.lossy, world.nodes[A].has_address) = (true, false);
    world.run(minutes(3));
    world.nodes[A].has_address = true;
    world.input(A, Input::NetworkChanged);
    world.settle(secs(3));
    assert_eq!(child_spi(&world), before);
}
