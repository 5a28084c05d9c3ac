//! ML-KEM. Two ikeeps use it by default, so the sweeps in `crashes` and `collisions` cover it too.

use ikeep::crypto::*;
use ikeep::ike::*;
use ikeep::wire::*;
use proto_tests::sim::peer::{self, Peer};

use crate::support::*;

/// The key exchanges of the IKE SA and of the child.
fn kems(world: &World) -> (Option<Kem>, Option<Kem>) {
    let node = ikeep(world);
    let child = world.child(node, &name(other(node), 0));
    (child.ike_suite.kem, child.suite.kem)
}

fn insist(kem: Kem) -> impl Fn(&mut Connection) {
    move |it| {
        let (ciphers, kems) = (vec![Cipher::Aes256Gcm], vec![Some(kem)]);
        it.ike.proposals = vec![IkeProposal {
            ciphers: ciphers.clone(),
            integrities: Vec::new(),
            prfs: Prf::ALL.to_vec(),
            groups: Group::ALL.to_vec(),
            kems: kems.clone(),
        }];
        it.child.proposals = vec![EspProposal {
            ciphers,
            integrities: Vec::new(),
            groups: vec![Some(Group::Ecp256)],
            kems,
            esn: vec![true],
        }];
    }
}

fn hybrid_peer() -> (World, Peer) {
    let (world, mut peer) = (Peer::waiting_engine(2, |_| {}), Peer::new(B));
    peer.suite.kem = Some(Kem::MlKem768);
    (world, peer)
}

fn error(response: Option<Vec<Payload>>) -> Option<NotifyKind> {
    response?.iter().find_map(|payload| match payload {
        Payload::Notify(it) if it.kind.is_error() => Some(it.kind),
        _ => None,
    })
}

#[test]
fn it_is_in_the_handshake_and_in_every_rekey_by_default_or_by_demand() {
    for (demand, strict) in [
        (None, A),
        (Some(Kem::MlKem1024), A),
        (Some(Kem::MlKem1024), B),
    ] {
        let mut world = Setup::with(Mode::OneWay, 1).build();
        demand.inspect(|kem| edit(&mut world, strict, insist(*kem)));
        world.start_all();
        world.settle(secs(5));
        let kem = demand.or(Some(Kem::MlKem768));
        assert_eq!(
            (kems(&world), asked(&world, Purpose::Intermediate)),
            ((kem, None), 1)
        );
        for (node, ike) in [(A, true), (B, true), (A, false), (B, false)] {
            let before = asked(&world, Purpose::FollowUp);
            world.rekey(node, &name(other(node), 0), ike);
            world.run(secs(8));
            assert_eq!(asked(&world, Purpose::FollowUp), before + 1);
        }
        world.settle(secs(5));
        assert_eq!(kems(&world), (kem, kem));
    }
}

against_each_profile!(a_peer_without_it_connects_at_the_first_try, |profile| {
    for node in [A, B] {
        let foreign = Some((node, profile));
        let mut world = Setup {
            foreign,
            ..Setup::with(Mode::OneWay, 1)
        }
        .established();
        assert_eq!(asked(&world, Purpose::Auth), 1);
        prove_alive(&mut world, secs(60));
        assert_eq!(kems(&world), (None, None));
    }
});

#[test]
fn a_tunnel_that_insists_refuses_a_peer_without_it_and_says_why() {
    for strict in [A, B] {
        let mut world = Setup::with(Mode::OneWay, 1).classic().build();
        edit(&mut world, strict, insist(Kem::MlKem768));
        world.start_all();
        world.run(secs(10));
        assert!(matches!(
            cause(&world, strict),
            Some(Cause::NoProposal { .. })
        ));
        assert_eq!(asked(&world, Purpose::Auth), 0);
    }
}

#[test]
fn it_waits_until_no_earlier_version_has_to_resume_the_state() {
    for old in [A, B] {
        let mut world = Setup::with(Mode::OneWay, 1).build();
        world.nodes[old].format = Format::FIRST;
        world.start_all();
        prove_alive(&mut world, secs(30));
        assert_eq!(kems(&world), (None, None));
        world.input(old, Input::Format(Format::LATEST));
        world.rekey(A, AT_A, true);
        world.run(secs(2));
        prove_alive(&mut world, secs(30));
        assert_eq!(kems(&world), (Some(Kem::MlKem768), Some(Kem::MlKem768)));
        assert_eq!(asked(&world, Purpose::Auth), 1);
    }
}

#[test]
fn each_follow_up_survives_a_crash_at_every_point() {
    for ike in [false, true] {
        let story = |world: &mut World| {
            world.seen.clear();
            world.rekey(A, AT_A, ike);
            world.run(secs(10));
        };
        let prepare = |seed| {
            Setup {
                seed,
                ..Setup::with(Mode::OneWay, 1)
            }
            .established()
        };
        at_every_crash_point(prepare, story, |world| {
            prove_alive(world, secs(60));
            assert_eq!(
                (kems(world).1, asked(world, Purpose::Auth)),
                (Some(Kem::MlKem768), 0)
            );
        });
    }
}

#[test]
fn auth_covers_both_messages_of_ike_intermediate() {
    // The peer's digest of the request, that of the response, and the ID of IKE_AUTH.
    for spoiled in [None, Some(0), Some(32), Some(67)] {
        let (mut world, mut peer) = hybrid_peer();
        peer.init(&mut world).unwrap();
        peer.intermediate(&mut world).unwrap();
        spoiled.inspect(|at: &usize| peer.intermediate[*at] ^= 1);
        let request = peer.auth_request();
        let refusal = error(peer.request(&mut world, Exchange::IKE_AUTH, &request));
        assert_eq!(refusal, spoiled.map(|_| NotifyKind::AUTHENTICATION_FAILED));
        assert_eq!(peer.children.len(), usize::from(spoiled.is_none()));
    }
}

#[test]
fn as_the_initiator_we_check_that_too() {
    for is_spoiled in [false, true] {
        let (mut world, mut peer) = hybrid_peer();
        world.command(A, Command::Initiate(AT_A.into())).unwrap();
        let request = peer.accept_init(&mut world).unwrap();
        peer.answer(&mut world, &request);
        peer.intermediate[40] ^= u8::from(is_spoiled);
        peer.serve(&mut world, millis(400));
        assert_eq!(world.status(A, AT_A).state == State::Up, !is_spoiled);
    }
}

#[test]
fn an_exchange_that_was_agreed_cannot_be_skipped_and_one_that_was_not_cannot_be_added() {
    let (mut world, mut peer) = hybrid_peer();
    peer.init(&mut world).unwrap();
    for id in [1, 2] {
        peer.session().next_id = id;
        let request = peer.auth_request();
        assert_eq!(peer.request(&mut world, Exchange::IKE_AUTH, &request), None);
    }
    peer.suite.kem = None;
    peer.init(&mut world).unwrap();
    assert_eq!(peer.intermediate(&mut world), None);
}

#[test]
fn a_key_that_is_not_valid_ends_the_handshake() {
    for public in [vec![0xff; 1184], vec![0; 100]] {
        let (mut world, mut peer) = hybrid_peer();
        peer.init(&mut world).unwrap();
        let request = [Payload::key_share(Kem::MlKem768.id(), public)];
        let refusal = error(peer.request(&mut world, Exchange::IKE_INTERMEDIATE, &request));
        assert_eq!(refusal, Some(NotifyKind::INVALID_SYNTAX));
        let request = peer.auth_request();
        assert_eq!(peer.request(&mut world, Exchange::IKE_AUTH, &request), None);
    }
}

#[test]
fn a_follow_up_that_is_late_or_names_another_link_finds_no_state_and_costs_nothing() {
    for (pause, link) in [(1, None), (25, None), (1, Some(peer::link(b"another")))] {
        let (mut world, mut peer) = hybrid_peer();
        peer.connect(&mut world).unwrap();
        let before = world.child(A, AT_A);
        let (key, ours) = peer.ike_rekey_request();
        let theirs = peer
            .request(&mut world, Exchange::CREATE_CHILD_SA, &ours)
            .unwrap();
        peer.serve(&mut world, secs(pause));
        assert_eq!(world.child(A, AT_A).ike_spis, before.ike_spis);

        let is_sound = pause == 1 && link.is_none();
        let mut request = peer.follow_up_request(&theirs).unwrap();
        request[1] = link.unwrap_or(request[1].clone());
        let refusal = error(peer.request(&mut world, Exchange::IKE_FOLLOWUP_KE, &request));
        assert_eq!(refusal, (!is_sound).then_some(NotifyKind::STATE_NOT_FOUND));
        if is_sound {
            peer.session = peer.successor(&key, &ours, &theirs, true);
        }
        assert!(
            peer.request(&mut world, Exchange::INFORMATIONAL, &[])
                .is_some()
        );
        let after = world.child(A, AT_A);
        assert_eq!(
            (after.ike_spis != before.ike_spis, after.inbound_spi),
            (is_sound, before.inbound_spi)
        );
    }
}

#[test]
fn a_delete_does_not_wait_for_a_follow_up_that_never_comes() {
    let (mut world, mut peer) = hybrid_peer();
    peer.connect(&mut world).unwrap();
    let (_, request) = peer.ike_rekey_request();
    (peer.request(&mut world, Exchange::CREATE_CHILD_SA, &request)).unwrap();
    world.nodes[A].wanted.clear();
    world.command(A, Command::Cleanup).unwrap();
    peer.serve(&mut world, secs(10));
    world.assert_nothing_left(A);
}
