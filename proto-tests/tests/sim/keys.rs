//! Wrong keys, changed keys, and the choice of algorithms.

use ikeep::crypto::*;
use ikeep::ike::*;

use crate::support::*;

fn new_key() -> Option<Secret> {
    Some(b"the key that comes next"[..].into())
}

fn ike_proposal(protection: Protection, prf: Prf, group: Group) -> Vec<IkeProposal> {
    vec![IkeProposal {
        ciphers: vec![protection.cipher()],
        integrities: protection.integrity().into_iter().collect(),
        prfs: vec![prf],
        groups: vec![group],
        kems: Vec::new(),
    }]
}

fn esp_proposal(protection: Protection, group: Option<Group>, esn: bool) -> Vec<EspProposal> {
    vec![EspProposal {
        ciphers: vec![protection.cipher()],
        integrities: protection.integrity().into_iter().collect(),
        groups: vec![group],
        esn: vec![esn],
        kems: Vec::new(),
    }]
}

#[test]
fn the_defaults_meet_every_algorithm_in_either_role() {
    for (index, protection) in samples::protections().into_iter().enumerate() {
        let (prf, group) = (Prf::ALL[index % 3], Group::ALL[index % 7]);
        let (pfs, esn) = (Group::ALL.get(index).copied(), index % 2 == 0);
        for strict in [A, B] {
            let mut world = Setup::with(Mode::OneWay, 1).build();
            edit(&mut world, strict, |it| {
                it.ike.proposals = ike_proposal(protection, prf, group);
                it.child.proposals = esp_proposal(protection, pfs, esn);
            });
            world.start_all();
            world.settle(secs(5));
            world.rekey(other(strict), &name(strict, 0), true);
            prove_alive(&mut world, secs(30));
            let child = world.child(A, AT_A);
            assert_eq!(
                child.ike_suite,
                IkeSuite {
                    protection,
                    prf,
                    group,
                    kem: None,
                }
            );
            assert_eq!(
                child.suite,
                EspSuite {
                    protection,
                    group: pfs,
                    esn,
                    kem: None,
                }
            );
        }
    }
}

#[test]
fn no_common_proposal_is_named_on_both_ends() {
    for esp in [false, true] {
        let mut world = Setup::with(Mode::OneWay, 1).build();
        for node in [A, B] {
            let protection = samples::protections()[node];
            edit(&mut world, node, |it| match esp {
                true => it.child.proposals = esp_proposal(protection, None, false),
                false => it.ike.proposals = ike_proposal(protection, Prf::Sha256, Group::Ecp256),
            });
        }
        world.start_all();
        world.run(secs(10));
        for node in [A, B] {
            let Some(Cause::NoProposal {
                by_peer,
                esp: named,
                offered,
            }) = cause(&world, node)
            else {
                panic!("node {node} says {:?}", cause(&world, node));
            };
            assert_eq!((by_peer, named), (node == A, esp));
            assert!(offered.contains("aes256gcm16"), "{offered}");
        }
    }
}

#[test]
fn a_wrong_psk_is_logged_once_and_retried_until_it_is_right() {
    let mut world = Setup::with(Mode::OneWay, 1).build();
    world.nodes[B].psk = new_key();
    world.start_all();
    world.run(minutes(10));
    for node in [A, B] {
        assert_eq!(
            cause(&world, node),
            Some(Cause::AuthenticationFailed { by_peer: node == A })
        );
        assert_eq!(
            world.nodes[node].count(|it| matches!(it, EventKind::Failed(_))),
            1
        );
        assert_eq!(world.nodes[node].kernel.sas.len(), 0);
    }
    world.set_psk(A, new_key());
    world.settle(secs(2));
}

#[test]
fn a_missing_psk_is_named_and_taken_when_it_comes() {
    for node in [A, B] {
        let mut world = Setup::with(Mode::OneWay, 1).build();
        world.nodes[node].psk = None;
        world.start_all();
        world.run(secs(10));
        assert_eq!(cause(&world, node), Some(Cause::NoPsk));
        world.set_psk(node, Some(PSK.into()));
        world.settle(secs(30));
    }
}

#[test]
fn a_rotation_replaces_the_tunnel_without_loss_once_both_ends_have_the_key() {
    for (mode, first) in [Mode::Both, Mode::Client]
        .into_iter()
        .flat_map(|it| [(it, A), (it, B)])
    {
        let mut world = Setup::with(mode, 2).established();
        let before = ike_spis(&world);
        world.set_psk(first, new_key());
        world.run(minutes(20));
        assert_eq!(ike_spis(&world), before);
        world.set_psk(other(first), new_key());
        world.run(minutes(2));
        world.settle(secs(10));
        assert_ne!(ike_spis(&world), before);
        world.traffic.idle = true;
        world.run(minutes(70));
        world.settle(secs(10));
    }
}

#[test]
fn the_old_key_is_evicted_after_an_hour_whatever_restarts_and_rekeys_come_between() {
    let mut world = pair();
    world.set_psk(B, new_key());
    world.run(minutes(30));
    world.rekey(A, AT_A, true);
    world.restart(B, secs(5), false);
    world.run(minutes(29));
    assert!(world.carries_all());
    world.traffic.lossy = true;
    world.run(secs(70));
    let kernel = &world.nodes[B].kernel;
    assert_eq!((kernel.sas.len(), kernel.policies.len()), (0, 3));
}

#[test]
fn a_key_that_is_missing_or_changed_back_evicts_nothing() {
    for interim in [None, new_key()] {
        let mut world = pair();
        let before = ike_spis(&world);
        world.set_psk(B, interim);
        world.run(minutes(5));
        world.set_psk(B, Some(PSK.into()));
        world.run(minutes(70));
        assert_eq!(ike_spis(&world), before);
    }
}
