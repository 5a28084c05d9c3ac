//! Rekeys that nobody asks for.

use std::collections::BTreeSet;

use ikeep::ike::*;

use crate::support::*;

#[test]
fn by_default_both_sas_are_rekeyed_between_libreswans_rekey_and_its_expiry() {
    let mut world = pair();
    world.traffic.idle = true;
    let before = (child_spi(&world), ike_spis(&world));
    world.run(minutes(7 * 60 + 56));
    assert_eq!((child_spi(&world), ike_spis(&world)), before);
    world.run(minutes(4));
    assert!(child_spi(&world) != before.0 && ike_spis(&world) != before.1);
}

#[test]
fn an_hour_of_short_lifetimes_loses_nothing_and_leaves_nothing() {
    let mut setup = Setup::with(Mode::Both, 2);
    (setup.ike.lifetime, setup.child.lifetime) = (secs(90), secs(60));
    let mut world = setup.established();
    let saved = |world: &World| world.nodes[A].store.records().count();
    world.seen.clear();
    world.run(minutes(20));
    let early = saved(&world);
    world.run(minutes(40));
    world.settle(secs(30));
    assert!(asked(&world, Purpose::RekeyChild) >= 120 && asked(&world, Purpose::RekeyIke) >= 40);
    assert_eq!(asked(&world, Purpose::Init), 0);
    assert!(saved(&world) <= early + 4, "records pile up");
}

fn rekeys_by_packet_count(event_loss: u64) {
    let mut setup = Setup::with(Mode::OneWay, 1);
    setup.child.rekey_packets = Some(100);
    let mut world = setup.established();
    world
        .nodes
        .iter_mut()
        .for_each(|it| it.kernel.event_loss = event_loss);
    let before = child_spi(&world);
    world.run(secs(90));
    assert_eq!(child_spi(&world), before);
    world.run(secs(if event_loss == 0 { 20 } else { 60 }));
    assert_ne!(child_spi(&world), before);
    world.settle(secs(30));
}

#[test]
fn a_child_is_rekeyed_by_packet_count() {
    rekeys_by_packet_count(0);
}

#[test]
fn a_child_is_rekeyed_by_packet_count_though_the_kernels_event_is_lost() {
    rekeys_by_packet_count(100);
}

#[test]
fn without_esn_the_sequence_number_cannot_run_out() {
    let mut setup = Setup::with(Mode::OneWay, 1);
    setup.child.proposals = vec![EspProposal {
        ciphers: vec![ikeep::crypto::Cipher::Aes128Gcm],
        integrities: vec![],
        groups: vec![None],
        esn: vec![false],
        kems: Vec::new(),
    }];
    let world = setup.established();
    let outbound = world.nodes[A].kernel.sas.values().find(|it| !it.sa.inbound);
    assert!(
        outbound
            .unwrap()
            .sa
            .soft_packets
            .is_some_and(|limit| limit <= 1 << 31)
    );
}

#[test]
fn a_rekey_that_fell_due_while_down_runs_on_resume() {
    let mut world = Setup::with(Mode::OneWay, 1).build();
    edit(&mut world, A, |it| {
        (it.ike.lifetime, it.child.lifetime) = (secs(100), secs(100))
    });
    world.start_all();
    world.settle(secs(10));
    let before = (child_spi(&world), ike_spis(&world));
    world.restart(A, secs(120), false);
    world.run(secs(125));
    assert!(child_spi(&world) != before.0 && ike_spis(&world) != before.1);
    world.settle(secs(30));
}

#[test]
fn the_rekeys_of_children_made_together_are_spread_out() {
    let mut world = Setup::with(Mode::OneWay, 20).established();
    world.settle(secs(5));
    let due = |index| world.child(A, &name(B, index)).rekey_in.as_secs();
    assert!((0..20).map(due).collect::<BTreeSet<_>>().len() > 10);
}

#[test]
fn a_tunnel_that_is_down_has_nothing_to_rekey() {
    let mut world = Setup::default().build();
    world.start(A, Role::Primary);
    for ike in [false, true] {
        let rekey = Command::Rekey {
            name: AT_A.into(),
            ike,
        };
        assert_eq!(
            world.command(A, rekey),
            Err(CommandError::NotUp(AT_A.into()))
        );
    }
}
