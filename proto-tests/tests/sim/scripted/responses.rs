//! The engine asks, and the peer refuses or answers amiss.

use ikeep::crypto::{Algorithm, Cipher, Group};

use super::*;

fn unprotected(request: &Message, kind: NotifyKind, data: &[u8]) -> Vec<u8> {
    let (header, payloads) = (request.header.reply(), vec![Payload::notify(kind, data)]);
    Message { header, payloads }.encode()
}

#[test]
fn a_cookie_and_another_group_are_both_taken_up() {
    let (mut world, mut peer) = calling();
    peer.suite.group = Group::Curve25519;
    for (kind, data) in [
        (NotifyKind::COOKIE, &b"biscuit"[..]),
        (NotifyKind::INVALID_KE_PAYLOAD, &[0, 31]),
    ] {
        let request = expect(&mut world, &mut peer, Purpose::Init);
        peer.forge(&mut world, &unprotected(&request, kind, data));
    }
    assert_eq!(
        peer.requests[0].payloads[0],
        Payload::notify(NotifyKind::COOKIE, b"biscuit")
    );
    let request = peer.accept_init(&mut world).unwrap();
    peer.answer(&mut world, &request);
    assert_eq!(world.child(A, AT_A).ike_suite.group, Group::Curve25519);
}

#[test]
fn a_forged_refusal_does_not_stop_the_real_answer() {
    let forgeries = [
        (NotifyKind::NO_PROPOSAL_CHOSEN, &[][..]),
        (NotifyKind::INVALID_KE_PAYLOAD, &[0, 2]),
    ];
    for (kind, data) in forgeries {
        let (mut world, mut peer) = calling();
        let request = expect(&mut world, &mut peer, Purpose::Init);
        peer.forge(&mut world, &unprotected(&request, kind, data));
        peer.requests.push_front(request);
        let request = peer.accept_init(&mut world).unwrap();
        peer.answer(&mut world, &request);
        assert_eq!(sas(&world), 2);
    }
}

#[test]
fn a_child_that_was_not_offered_is_not_installed_and_is_deleted() {
    let mut weak = esp_proposal(EspSpi(0x7000));
    weak.transforms = vec![Cipher::Aes128Cbc.transform()];
    let flaws = [
        Payload::Sa(vec![weak]),
        Payload::TsR(vec![selector(subnet(9, 0))]),
        Payload::Nonce(vec![]),
        unknown(true),
    ];
    for flaw in flaws {
        let (mut world, mut peer, request) = rekeying(false);
        let (mut answer, _) = peer.response(&request);
        replace(&mut answer, flaw.clone());
        peer.respond(&mut world, &request, &answer);
        let offered = esp_spi(&request.payloads).unwrap();
        assert!(
            world.nodes[A].kernel.sas.keys().all(|id| id.spi != offered),
            "{flaw:?}"
        );
        let next = peer.next_request(&mut world, secs(1)).unwrap();
        assert!(
            next.payloads.contains(&delete(&[offered])) || next.payloads.contains(&delete(&[])),
            "{flaw:?}"
        );
    }
}

#[test]
fn a_refused_rekey_keeps_the_old_sa_and_is_tried_again_with_a_back_off() {
    let kinds = [
        NotifyKind::TEMPORARY_FAILURE,
        NotifyKind::NO_PROPOSAL_CHOSEN,
    ];
    for (kind, ike) in kinds.into_iter().flat_map(|it| [(it, false), (it, true)]) {
        let (mut world, mut peer, mut request) = rekeying(ike);
        let (before, start) = ((child_spi(&world), ike_spis(&world)), world.now);
        for _ in 0..4 {
            peer.respond(&mut world, &request, &[Payload::notify(kind, &[])]);
            request = expect(&mut world, &mut peer, rekey_of(ike));
        }
        assert!(world.now.since(start) > secs(5));
        assert_eq!((child_spi(&world), ike_spis(&world)), before);
        peer.answer(&mut world, &request);
        assert_ne!((child_spi(&world), ike_spis(&world)), before);
    }
}

#[test]
fn a_child_that_the_peer_does_not_know_is_made_anew() {
    let (mut world, mut peer, request) = rekeying(false);
    peer.respond(
        &mut world,
        &request,
        &[Payload::notify(NotifyKind::CHILD_SA_NOT_FOUND, &[])],
    );
    for purpose in [Purpose::DeleteChild, Purpose::NewChild] {
        let request = expect(&mut world, &mut peer, purpose);
        peer.answer(&mut world, &request);
    }
    world.run(secs(10));
    assert_eq!((child_spi(&world), sas(&world)), (peer.children[0].1, 2));
}

#[test]
fn an_ike_sa_that_cannot_be_rekeyed_is_replaced_from_scratch() {
    let (mut world, mut peer, mut request) = rekeying(true);
    let start = world.now;
    while request.header.exchange != Exchange::IKE_SA_INIT {
        assert!(world.now.since(start) < minutes(15) && sas(&world) == 2);
        let refusal = Payload::notify(NotifyKind::NO_ADDITIONAL_SAS, &[]);
        let answer = Vec::from_iter((request.header.exchange == CREATE).then_some(refusal));
        peer.respond(&mut world, &request, &answer);
        request = peer.next_request(&mut world, secs(60)).unwrap();
    }
}

#[test]
fn a_malformed_answer_to_an_ike_rekey_makes_no_ike_sa() {
    let flaws = [
        Payload::Nonce(vec![1]),
        Payload::Ke(KeyShare {
            group: 19,
            public: vec![0; 64],
        }),
        Payload::Sa(vec![]),
    ];
    for flaw in flaws {
        let (mut world, mut peer, request) = rekeying(true);
        let (mut answer, _) = peer.response(&request);
        replace(&mut answer, flaw);
        peer.respond(&mut world, &request, &answer);
        assert_eq!(
            world.nodes[A].count(|it| matches!(it, EventKind::IkeRekeyed { .. })),
            0
        );
        let text = cause(&world, A).unwrap().to_string();
        assert!(text.contains("does not fit the request"), "{text}");
    }
}

#[test]
fn a_peer_that_deletes_the_tunnel_is_called_again() {
    for (spis, purpose) in [(1, Purpose::NewChild), (0, Purpose::Init)] {
        let (mut world, mut peer) = calling();
        let request = peer.accept_init(&mut world).unwrap();
        peer.answer(&mut world, &request);
        let request = [delete(&[peer.children[0].0][..spis])];
        peer.request(&mut world, INFORM, &request);
        expect(&mut world, &mut peer, purpose);
        assert_eq!(world.nodes[A].kernel.policies.len(), 3);
    }
}

#[test]
fn a_late_answer_to_ike_auth_is_still_taken() {
    for delay in [12, 50] {
        let (mut world, mut peer) = calling();
        let request = peer.accept_init(&mut world).unwrap();
        world.run(secs(delay));
        assert!(matches!(cause(&world, A), Some(Cause::NoAnswer { .. })));
        peer.answer(&mut world, &request);
        assert_eq!((sas(&world), cause(&world, A)), (2, None));
        world.seen.clear();
        world.run(secs(10));
        assert_eq!(asked(&world, Purpose::Init), 0);
    }
}

#[test]
fn a_crossing_rekey_from_another_daemon_waits_for_ours_and_makes_no_second_successor() {
    for (ours_ike, theirs_ike) in [(false, false), (false, true), (true, false), (true, true)] {
        let (mut world, mut peer, request) = rekeying(ours_ike);
        let crossing = match theirs_ike {
            true => peer.ike_rekey_request().1,
            false => peer.rekey_request(peer.children[0].0),
        };
        assert_eq!(peer.request(&mut world, CREATE, &crossing), None);
        peer.requests.clear();
        let (repeat, (answer, key)) = (peer.last.clone(), peer.response(&request));
        peer.respond(&mut world, &request, &answer);
        let late = peer.send(&mut world, &repeat).unwrap().payloads;
        let expected = (ours_ike || !theirs_ike).then_some(NotifyKind::TEMPORARY_FAILURE);
        assert_eq!(error(&late), expected);

        // The child that the peer wanted rekeyed is rekeyed by us, after a pause.
        if let (Some(key), false) = (key, theirs_ike) {
            expect(&mut world, &mut peer, Purpose::DeleteIke);
            assert_eq!(asked(&world, Purpose::RekeyChild), 0);
            peer.session = peer.successor(&key, &answer, &request.payloads, false);
            let check = expect(&mut world, &mut peer, Purpose::CrossCheck);
            peer.answer(&mut world, &check);
            expect(&mut world, &mut peer, Purpose::RekeyChild);
        }
    }
}

#[test]
fn a_peer_that_keeps_asking_for_another_group_is_not_asked_in_a_tight_loop() {
    let (mut world, mut peer, mut request) = rekeying(true);
    let start = world.now;
    for group in [31, 19, 31, 19] {
        peer.respond(
            &mut world,
            &request,
            &[Payload::notify(NotifyKind::INVALID_KE_PAYLOAD, &[0, group])],
        );
        request = expect(&mut world, &mut peer, Purpose::RekeyIke);
    }
    assert!(world.now.since(start) > secs(1));
}

#[test]
fn an_ike_sa_that_is_granted_after_a_cleanup_is_forgotten_with_the_rest() {
    let (mut world, mut peer, request) = rekeying(true);
    world.nodes[A].wanted.clear();
    world.command(A, Command::Cleanup).unwrap();
    world.run(secs(3));
    peer.answer(&mut world, &request);
    assert_eq!(asked(&world, Purpose::DeleteIke), 2);
    world.run(secs(11));
    world.assert_nothing_left(A);
}
