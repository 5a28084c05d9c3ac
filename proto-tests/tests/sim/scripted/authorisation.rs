//! A peer gets what its identity entitles it to, though every peer has the same key.

use super::*;

const C: usize = 2;

/// B and C, each with its tunnel up.
fn two_peers() -> (World, Peer, Peer) {
    let (mut world, first) = Peer::connected();
    let mut second = Peer::new(C);
    world.add(A, connection(A, C, 0), false);
    second.connect(&mut world);
    assert_eq!(sas(&world), 4);
    (world, first, second)
}

#[test]
fn a_peer_gets_no_other_peers_subnets() {
    let (mut world, victim, mut peer) = two_peers();
    let request = peer.child_request(victim.subnets);
    assert_eq!(
        refusal(&mut world, &mut peer, CREATE, &request),
        Some(NotifyKind::TS_UNACCEPTABLE)
    );

    peer.subnets = victim.subnets;
    let request = peer.rekey_request(peer.children[0].0);
    assert!(refusal(&mut world, &mut peer, CREATE, &request).is_some());
    assert_eq!(
        error(&peer.connect(&mut world).unwrap()),
        Some(NotifyKind::TS_UNACCEPTABLE)
    );
    assert_eq!(sas(&world), 4);
}

#[test]
fn a_peer_that_asks_for_everything_gets_only_its_own() {
    let (mut world, _, mut peer) = two_peers();
    let all = "0.0.0.0/0".parse().unwrap();
    let request = peer.child_request(Subnets::new(all, all));
    let answer = peer.request(&mut world, CREATE, &request).unwrap();
    assert!(answer.contains(&Payload::TsI(vec![selector(subnet(C, 0))])));
    assert!(answer.contains(&Payload::TsR(vec![selector(subnet(A, 0))])));
}

#[test]
fn a_peer_can_neither_rekey_nor_delete_another_peers_child() {
    let (mut world, victim, mut peer) = two_peers();
    let before = world.nodes[A].kernel.dump();
    for spi in <[_; 2]>::from(victim.children[0]) {
        let request = peer.rekey_request(spi);
        assert_eq!(
            refusal(&mut world, &mut peer, CREATE, &request),
            Some(NotifyKind::CHILD_SA_NOT_FOUND)
        );
        assert_eq!(
            deleted(&peer.request(&mut world, INFORM, &[delete(&[spi])]).unwrap()),
            []
        );
    }
    assert_eq!(world.nodes[A].kernel.dump(), before);
}

#[test]
fn initial_contact_removes_the_senders_old_sas_and_nobody_elses() {
    let (mut world, mut victim, mut peer) = two_peers();
    let old = peer.children[0].1;
    peer.init(&mut world).unwrap();
    let mut request = peer.auth_request();
    request.push(Payload::notify(NotifyKind::INITIAL_CONTACT, &[]));
    assert_eq!(
        refusal(&mut world, &mut peer, Exchange::IKE_AUTH, &request),
        None
    );
    peer.serve(&mut world, secs(20));
    assert!(world.nodes[A].kernel.sas.keys().all(|id| id.spi != old));
    assert_eq!(sas(&world), 4);
    assert!(answers_probe(&mut world, &mut victim));
}

#[test]
fn a_peer_behind_the_same_nat_cannot_displace_an_sa_by_choosing_its_spi() {
    let mut world = Peer::waiting_engine(1, |it| it.peer.remote = Host::Any);
    let mut other = connection(A, C, 0);
    other.peer.remote = Host::Any;
    world.add(A, other, false);
    let (mut victim, mut peer) = (Peer::new(B), Peer::new(C));
    peer.path.local = (address(B), 4501).into();
    victim.connect(&mut world);
    world.traffic.idle = true;
    let before = world.nodes[A].kernel.dump().sas;

    peer.init(&mut world).unwrap();
    let mut request = peer.auth_request();
    replace(
        &mut request,
        Payload::Sa(vec![esp_proposal(victim.children[0].0)]),
    );
    peer.request(&mut world, Exchange::IKE_AUTH, &request);
    peer.request(&mut world, INFORM, &[delete(&[])]);
    world.run(secs(10));
    assert_eq!(world.nodes[A].kernel.dump().sas, before);
}

#[test]
fn a_wrong_key_identity_or_address_gets_nothing_and_saves_nothing() {
    let flaws: [fn(&mut Peer); 4] = [
        |peer| peer.psk = b"another key"[..].into(),
        |peer| peer.id = "@stranger".parse().unwrap(),
        |peer| peer.id = Identity::Address(address(C)),
        |peer| peer.id = Identity::Address(address(A)),
    ];
    for flaw in flaws {
        let (mut world, _, _) = two_peers();
        let (before, mut peer) = (world.nodes[A].store.clone(), Peer::new(B));
        peer.rng = Rng::new(99);
        flaw(&mut peer);
        assert_eq!(
            error(&peer.connect(&mut world).unwrap()),
            Some(NotifyKind::AUTHENTICATION_FAILED)
        );
        assert!(!answers_probe(&mut world, &mut peer));
        assert_eq!((&world.nodes[A].store, sas(&world)), (&before, 4));
    }
}

#[test]
fn an_auth_request_that_lacks_its_proof_gets_nothing() {
    let flaws: [fn(&mut Vec<Payload>); 4] = [
        |payloads| drop(payloads.remove(0)),
        |payloads| drop(payloads.remove(1)),
        |payloads| {
            replace(
                payloads,
                Payload::Auth(Auth {
                    method: Auth::SHARED_KEY,
                    data: vec![],
                }),
            )
        },
        |payloads| {
            if let Payload::Auth(auth) = &mut payloads[1] {
                auth.method = 1;
            }
        },
    ];
    for flaw in flaws {
        let (mut world, mut peer) = waiting();
        peer.init(&mut world).unwrap();
        let mut request = peer.auth_request();
        flaw(&mut request);
        assert!(refusal(&mut world, &mut peer, Exchange::IKE_AUTH, &request).is_some());
        assert_eq!(sas(&world), 0);
    }
}

#[test]
fn no_exchange_is_served_before_authentication() {
    for exchange in [CREATE, INFORM] {
        let (mut world, mut peer) = waiting();
        peer.init(&mut world).unwrap();
        let (header, request) = (peer.header(exchange), peer.auth_request());
        let message = peer.seal(header, &request);
        assert_eq!(peer.forge(&mut world, &message), None);
    }
}

#[test]
fn a_responder_with_a_wrong_key_or_identity_gets_no_sa() {
    let wrong_key: fn(&mut Peer) = |peer| peer.psk = b"another key"[..].into();
    let wrong_id: fn(&mut Peer) = |peer| peer.id = Identity::Address(address(C));
    for (flaw, label) in [(wrong_key, "authentication_failed"), (wrong_id, "wrong_id")] {
        let (mut world, mut peer) = calling();
        flaw(&mut peer);
        let request = peer.accept_init(&mut world).unwrap();
        let early = peer.child_request(peer.subnets);
        assert_eq!(peer.request(&mut world, CREATE, &early), None);
        peer.answer(&mut world, &request);
        assert_eq!(sas(&world), 0);
        assert_eq!(cause(&world, A).unwrap().label(), label);
    }
}

#[test]
fn a_suite_that_only_another_peer_may_use_is_refused() {
    let mut world = Peer::waiting_engine(1, |it| {
        it.ike.proposals = vec![IkeProposal {
            ciphers: vec![gcm().cipher()],
            integrities: vec![],
            prfs: vec![ikeep::crypto::Prf::Sha512],
            groups: vec![ikeep::crypto::Group::Ecp256],
            kems: Vec::new(),
        }];
    });
    let mut lax = connection(A, C, 0);
    lax.peer.remote = Host::Any;
    world.add(A, lax, false);
    assert!(error(&Peer::new(B).connect(&mut world).unwrap()).is_some());
    assert!(matches!(
        cause(&world, A),
        Some(Cause::NoProposal { esp: false, .. })
    ));
    assert_eq!(sas(&world), 0);
}

#[test]
fn an_initiator_that_does_not_believe_our_proof_ends_the_ike_sa() {
    let (mut world, mut peer) = Peer::connected();
    peer.request(
        &mut world,
        INFORM,
        &[Payload::notify(NotifyKind::AUTHENTICATION_FAILED, &[])],
    );
    assert_eq!(
        cause(&world, A),
        Some(Cause::AuthenticationFailed { by_peer: true })
    );
    assert_eq!(sas(&world), 0);
}
