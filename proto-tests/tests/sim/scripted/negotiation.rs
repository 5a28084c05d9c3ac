//! Proposals, selectors, and the order of a rekey, as other daemons need them.

use ikeep::crypto::{Algorithm, Group, PrivateKey};

use super::*;

fn net(text: &str) -> Vec<TrafficSelector> {
    vec![selector(text.parse().unwrap())]
}

fn outbound(world: &World) -> Vec<EspSpi> {
    let sas = world.nodes[A].kernel.sas.values();
    sas.filter(|it| !it.sa.inbound)
        .map(|it| it.sa.id.spi)
        .collect()
}

#[test]
fn a_narrower_child_carries_only_what_was_agreed_and_stays_so_in_a_rekey() {
    let (mut world, mut peer) = calling();
    let request = peer.accept_init(&mut world).unwrap();
    let (mut answer, _) = peer.response(&request);
    replace(&mut answer, Payload::TsR(net("10.1.0.128/25")));
    peer.respond(&mut world, &request, &answer);
    let narrowed = "10.1.0.128/25".parse().unwrap();
    for entry in world.nodes[A].kernel.sas.values() {
        let (from, to) = entry.sa.selector.unwrap();
        assert_eq!(if entry.sa.inbound { from } else { to }, narrowed);
    }
    assert!(
        world.nodes[A]
            .kernel
            .policies
            .keys()
            .all(|id| id.source.prefix_len() == 24)
    );
    world.rekey(A, AT_A, false);
    let rekey = expect(&mut world, &mut peer, Purpose::RekeyChild);
    assert!(rekey.payloads.contains(&Payload::TsR(net("10.1.0.128/25"))));
}

#[test]
fn a_request_is_narrowed_to_the_connection() {
    let cases = [
        ("10.1.0.0/16", "10.1.0.0/24"),
        ("10.1.0.64/26", "10.1.0.64/26"),
    ];
    for (asked, granted) in cases {
        let (mut world, mut peer) = (Peer::waiting_engine(1, |_| {}), Peer::new(B));
        peer.subnets.local = asked.parse().unwrap();
        assert!(
            peer.connect(&mut world)
                .unwrap()
                .contains(&Payload::TsI(net(granted)))
        );
    }
}

#[test]
fn selectors_that_a_policy_cannot_express_are_refused_and_never_widened() {
    let range = |protocol, ports, first: [u8; 4], last: [u8; 4]| {
        vec![TrafficSelector::Range {
            protocol,
            ports,
            addresses: first.into()..=last.into(),
        }]
    };
    let (first, last) = ([10, 1, 1, 0], [10, 1, 1, 255]);
    let lists = [
        range(6, 0..=u16::MAX, first, last),
        range(0, 80..=80, first, last),
        range(0, 0..=u16::MAX, last, first),
        net("::/0"),
        vec![TrafficSelector::Other {
            lead: [10, 0],
            body: vec![1],
        }],
    ];
    let (mut world, mut peer) = Peer::connected();
    for list in lists {
        let mut request = peer.child_request(connection(B, A, 1).subnets);
        replace(&mut request, Payload::TsI(list));
        assert_eq!(
            refusal(&mut world, &mut peer, CREATE, &request),
            Some(NotifyKind::TS_UNACCEPTABLE)
        );
    }
}

#[test]
fn an_answer_has_only_the_transform_types_that_were_offered() {
    let (mut world, mut peer) = Peer::connected();
    let no_group = Transform::new(TransformKind::GROUP, 0);
    for extra in [
        None,
        Some(Transform::new(TransformKind::ESN, 1)),
        Some(no_group),
    ] {
        let mut request = peer.child_request(peer.subnets);
        let mut offer = proposals(&request)[0].clone();
        offer.transforms.extend(extra);
        replace(&mut request, Payload::Sa(vec![offer.clone()]));
        let answer = peer.request(&mut world, CREATE, &request).unwrap();
        assert_eq!(proposals(&answer)[0].transforms, offer.transforms);
    }
}

#[test]
fn nothing_weak_is_accepted() {
    let weak = [
        (TransformKind::CIPHER, 3),
        (TransformKind::CIPHER, 11),
        (TransformKind::PRF, 2),
        (TransformKind::GROUP, 5),
    ];
    let (mut world, mut peer) = Peer::connected();
    for (kind, id) in weak {
        let weaken = |payloads: &mut Vec<Payload>| {
            let mut offer = proposals(payloads)[0].clone();
            offer.transforms.retain(|it| it.kind != kind);
            offer.transforms.push(Transform::new(kind, id));
            replace(payloads, Payload::Sa(vec![offer]));
        };
        let (_, mut init) = peer.init_request();
        weaken(&mut init.payloads);
        let answer = peer.send(&mut world, &init.encode()).unwrap();
        assert_eq!(
            error(&answer.payloads),
            Some(NotifyKind::NO_PROPOSAL_CHOSEN)
        );
        for mut request in [peer.child_request(peer.subnets), peer.ike_rekey_request().1] {
            weaken(&mut request);
            assert_eq!(
                refusal(&mut world, &mut peer, CREATE, &request),
                Some(NotifyKind::NO_PROPOSAL_CHOSEN)
            );
        }
    }
}

#[test]
fn a_key_share_of_the_wrong_group_is_answered_with_the_right_group() {
    let (mut world, mut peer) = Peer::connected();
    let wrong = key_share(&PrivateKey::generate(Group::Curve25519, &mut peer.rng));
    let wanted = |answer: &[Payload]| {
        notify(answer, NotifyKind::INVALID_KE_PAYLOAD)
            .unwrap()
            .data
            .clone()
    };
    let (_, mut init) = peer.init_request();
    replace(&mut init.payloads, wrong.clone());
    assert_eq!(
        wanted(&peer.send(&mut world, &init.encode()).unwrap().payloads),
        [0, 19]
    );
    let mut child = peer.child_request(peer.subnets);
    peer.add_pfs(&mut child, Group::ALL[0]);
    for mut request in [child, peer.ike_rekey_request().1] {
        replace(&mut request, wrong.clone());
        assert_eq!(
            wanted(&peer.request(&mut world, CREATE, &request).unwrap()),
            [0, 19]
        );
    }
}

#[test]
fn a_bad_key_share_nonce_or_spi_makes_no_sa() {
    let flaws = [
        Payload::Ke(KeyShare {
            group: 19,
            public: vec![0; 64],
        }),
        Payload::Nonce(vec![7; 15]),
        Payload::Nonce(vec![7; 257]),
        Payload::Sa(vec![esp_proposal(EspSpi(0))]),
    ];
    for (flaw, ike) in flaws.iter().flat_map(|it| [(it, false), (it, true)]) {
        let (mut world, mut peer) = Peer::connected();
        let (_, mut init) = peer.init_request();
        replace(&mut init.payloads, flaw.clone());
        assert!(
            peer.send(&mut world, &init.encode())
                .is_none_or(|it| public(&it.payloads).is_none())
        );

        let mut request = peer.child_request(peer.subnets);
        peer.add_pfs(&mut request, Group::Ecp256);
        if ike {
            request = peer.ike_rekey_request().1;
        }
        replace(&mut request, flaw.clone());
        assert!(
            refusal(&mut world, &mut peer, CREATE, &request).is_some(),
            "{flaw:?}"
        );
        assert!(sas(&world) <= 2);
    }
}

#[test]
fn the_responder_of_a_rekey_sends_on_the_old_sa_until_the_delete_or_the_first_packet() {
    for by_packet in [false, true] {
        let (mut world, mut peer) = Peer::connected();
        let request = peer.rekey_request(peer.children[0].0);
        peer.request(&mut world, CREATE, &request);
        let [old, new] = peer.children[..] else {
            panic!("no second child")
        };
        world.run(millis(1500));
        assert_eq!((outbound(&world), sas(&world)), (vec![old.0], 3));
        if by_packet {
            let mut sas = world.nodes[A].kernel.sas.values_mut();
            sas.find(|it| it.sa.id.spi == new.1).unwrap().usage = Usage {
                bytes: 84,
                packets: 1,
                sequence: 1,
            };
            world.run(secs(2));
            assert_eq!(outbound(&world), [new.0]);
        }
        let answer = peer
            .request(&mut world, INFORM, &[delete(&[old.0])])
            .unwrap();
        assert_eq!(
            (deleted(&answer), outbound(&world), sas(&world)),
            (&[old.1][..], vec![new.0], 3)
        );
        world.run(secs(7));
        assert_eq!(sas(&world), 2);
    }
}

#[test]
fn a_rekeyed_sa_that_the_peer_never_deletes_goes_anyway() {
    let (mut world, mut peer) = Peer::connected();
    let request = peer.rekey_request(peer.children[0].0);
    peer.request(&mut world, CREATE, &request);
    peer.serve(&mut world, minutes(8));
    assert_eq!((peer.children.len(), sas(&world)), (1, 2));
}

#[test]
fn the_answer_to_a_crossed_delete_names_the_sa_as_libreswan_needs() {
    let (mut world, mut peer) = Peer::connected();
    world.command(A, Command::Down(AT_A.into())).unwrap();
    expect(&mut world, &mut peer, Purpose::DeleteChild);
    let (ours, theirs) = peer.children[0];
    assert_eq!(
        deleted(
            &peer
                .request(&mut world, INFORM, &[delete(&[ours])])
                .unwrap()
        ),
        [theirs]
    );
}

#[test]
fn the_newest_duplicate_stays_and_is_rekeyed_first_if_the_peer_may_see_another_order() {
    for same_ike_sa in [true, false] {
        let (mut world, mut peer) = Peer::connected();
        let mut second = Peer::new(B);
        (second.rng, second.path.local) = (Rng::new(9), (address(B), 4501).into());
        if same_ike_sa {
            let request = peer.child_request(peer.subnets);
            peer.request(&mut world, CREATE, &request);
            assert!(answers_probe(&mut world, &mut peer));
        } else {
            second.connect(&mut world);
            assert!(answers_probe(&mut world, &mut second));
        }
        // Traffic on the older child says nothing about which one owns the peer's policy.
        let older = peer.children[0].1;
        for _ in 0..50 {
            let sas = world.nodes[A].kernel.sas.values_mut();
            sas.filter(|it| it.sa.id.spi == older)
                .for_each(|it| it.usage.packets += 1);
            peer.serve(&mut world, millis(100));
            second.serve(&mut world, millis(100));
        }
        assert_eq!(asked(&world, Purpose::RekeyChild) == 0, same_ike_sa);
        let children = [peer.children, second.children].concat();
        assert!(
            matches!(children[..], [(_, kept)] if kept != older),
            "{children:?}"
        );
    }
}
