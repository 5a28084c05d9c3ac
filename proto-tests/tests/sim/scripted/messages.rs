//! Replays, reflections, unknown payloads and fragments.

use ikeep::crypto::Plaintext;

use super::*;

#[test]
fn an_unknown_payload_is_refused_only_if_it_is_critical() {
    for critical in [false, true] {
        let expected = critical.then(|| vec![200]);
        let named = |answer: &[Payload]| {
            notify(answer, NotifyKind::UNSUPPORTED_CRITICAL_PAYLOAD).map(|it| it.data.clone())
        };
        let (mut world, mut peer) = waiting();
        let (_, mut init) = peer.init_request();
        init.payloads.push(unknown(critical));
        assert_eq!(
            named(&peer.send(&mut world, &init.encode()).unwrap().payloads),
            expected
        );

        peer.init(&mut world).unwrap();
        let request = [peer.auth_request(), vec![unknown(critical)]].concat();
        assert_eq!(
            named(
                &peer
                    .request(&mut world, Exchange::IKE_AUTH, &request)
                    .unwrap()
            ),
            expected
        );
        assert_eq!(sas(&world), if critical { 0 } else { 2 });

        let (mut world, mut peer) = Peer::connected();
        let request = [delete(&[]), unknown(critical)];
        assert_eq!(
            named(&peer.request(&mut world, INFORM, &request).unwrap()),
            expected
        );
        assert_eq!(answers_probe(&mut world, &mut peer), critical);
    }
}

#[test]
fn a_repeated_request_gets_the_same_bytes_and_changes_nothing() {
    let (mut world, mut peer) = waiting();
    let steps: [fn(&mut World, &mut Peer) -> bool; 4] = [
        |world, peer| peer.init(world).is_some(),
        |world, peer| {
            let request = peer.auth_request();
            peer.request(world, Exchange::IKE_AUTH, &request).is_some()
        },
        |world, peer| {
            let request = peer.rekey_request(peer.children[0].0);
            peer.request(world, CREATE, &request).is_some()
        },
        |world, peer| peer.request(world, INFORM, &[delete(&[])]).is_some(),
    ];
    for step in steps {
        assert!(step(&mut world, &mut peer));
        let first = world.seen.pop().unwrap();
        assert!(peer.forge(&mut world, &peer.last.clone()).is_some());
        assert_eq!(world.seen.pop().unwrap().bytes, first.bytes);
    }
}

#[test]
fn a_request_outside_the_window_is_ignored() {
    let (mut world, mut peer) = Peer::connected();
    assert!(answers_probe(&mut world, &mut peer));
    for id in [0, 1, 4, u32::MAX] {
        let header = Header {
            id: MessageId(id),
            ..peer.header(INFORM)
        };
        let message = peer.seal(header, &[delete(&[])]);
        assert_eq!(peer.forge(&mut world, &message), None);
    }
    assert!(answers_probe(&mut world, &mut peer));
}

#[test]
fn the_engines_own_messages_do_nothing_when_reflected() {
    let (mut world, mut peer) = Peer::connected();
    world.rekey(A, AT_A, false);
    for seen in world.seen.clone() {
        for flags in [0, 0x08, 0x20, 0x28] {
            let mut message = seen.bytes.clone();
            message[19] ^= flags;
            let answer = peer.forge(&mut world, &message);
            assert_eq!(answer, None, "{seen} with flags {flags:#x}");
        }
    }
}

#[test]
fn an_unencrypted_or_damaged_message_changes_nothing() {
    let (mut world, mut peer) = Peer::connected();
    world.rekey(A, AT_A, false);
    let request = expect(&mut world, &mut peer, Purpose::RekeyChild);
    for header in [peer.header(INFORM), request.header.reply()] {
        let payloads = vec![
            delete(&[]),
            Payload::notify(NotifyKind::INVALID_SYNTAX, &[]),
        ];
        let sealed = peer.seal(header, &payloads);
        for at in 0..sealed.len() {
            let mut damaged = sealed.clone();
            damaged[at] ^= 1;
            world.deliver(peer.reverse(), &Datagram::frame(NAT_T_PORT, &damaged), true);
        }
        assert_eq!(
            peer.forge(&mut world, &Message { header, payloads }.encode()),
            None
        );
    }
    peer.answer(&mut world, &request);
    assert_eq!(world.child(A, AT_A).inbound_spi, peer.children[1].1);
}

#[test]
fn what_is_not_ikev2_is_dropped() {
    let (mut world, mut peer) = waiting();
    for junk in [&b""[..], b"hello", &KEEPALIVE, &[0; 20]] {
        world.deliver(peer.reverse(), junk, true);
    }
    let mut init = peer.init_request().1.encode();
    init[17] = 0x10;
    assert_eq!(peer.forge(&mut world, &init), None);
    assert_eq!(dropped(&world, Dropped::NotIke), 4);
}

#[test]
fn only_a_known_address_s_request_in_a_later_version_is_told_to_use_this_one() {
    for (node, response, told) in [(B, false, true), (B, true, false), (9, false, false)] {
        let (mut world, mut peer) = (waiting().0, Peer::new(node));
        let (_, mut request) = peer.init_request();
        request.header.response = response;
        let mut bytes = request.encode();
        bytes[17] = 0x30;
        let expected = told.then(|| Message {
            header: request.header.reply(),
            payloads: vec![Payload::notify(NotifyKind::INVALID_MAJOR_VERSION, &[])],
        });
        assert_eq!(peer.forge(&mut world, &bytes), expected);
    }
}

#[test]
fn an_authentic_request_that_does_not_parse_gets_invalid_syntax() {
    let (mut world, mut peer) = Peer::connected();
    let plain = Plaintext {
        first: 33,
        fragment: None,
        bytes: vec![0, 0, 0, 99],
    };
    let header = peer.header(CREATE);
    let message = peer.seal_plain(header, &plain);
    assert_eq!(
        error(&peer.send(&mut world, &message).unwrap().payloads),
        Some(NotifyKind::INVALID_SYNTAX)
    );
}

#[test]
fn a_malformed_request_on_an_ike_sa_that_is_being_deleted_ends_it() {
    let (mut world, mut peer) = Peer::connected();
    world.nodes[A].wanted.clear();
    world.command(A, Command::Cleanup).unwrap();
    let answer = peer.request(&mut world, Exchange::IKE_AUTH, &[]).unwrap();
    assert_eq!(error(&answer), Some(NotifyKind::INVALID_SYNTAX));
    world.assert_nothing_left(A);
}

#[test]
fn a_second_ike_auth_makes_no_child() {
    let (mut world, mut peer) = Peer::connected();
    let request = peer.auth_request();
    peer.request(&mut world, Exchange::IKE_AUTH, &request);
    assert!(peer.children.len() == 1 && sas(&world) <= 2);
}

#[test]
fn fragments_are_joined_in_any_order_and_repeats_get_one_answer() {
    let (mut world, mut peer) = waiting();
    peer.init(&mut world).unwrap();
    let (header, request) = (peer.header(Exchange::IKE_AUTH), peer.auth_request());
    let pieces = peer.fragments(header, &request, 4);
    for index in [3, 1, 1, 0] {
        assert_eq!(peer.forge(&mut world, &pieces[index]), None);
    }
    assert!(esp_spi(&peer.send(&mut world, &pieces[2]).unwrap().payloads).is_some());
    assert_eq!(
        pieces
            .iter()
            .filter_map(|it| peer.forge(&mut world, it))
            .count(),
        1
    );
}

#[test]
fn smaller_fragments_replace_larger_ones_and_never_the_reverse() {
    let (mut world, mut peer) = Peer::connected();
    let (header, request) = (peer.header(CREATE), peer.child_request(peer.subnets));
    let [large, small] = [2, 3].map(|total| peer.fragments(header, &request, total));
    for piece in [&large[0], &small[0], &large[1], &large[0], &small[1]] {
        assert_eq!(peer.send(&mut world, piece), None);
    }
    assert!(esp_spi(&peer.send(&mut world, &small[2]).unwrap().payloads).is_some());
}

#[test]
fn a_long_message_is_fragmented_only_for_a_peer_that_can_join_it() {
    use ikeep::crypto::Group;
    for supported in [true, false] {
        let (mut world, mut peer) = waiting();
        let (key, mut init) = peer.init_request();
        init.payloads.pop_if(|_| !supported);
        let response = peer.send(&mut world, &init.encode()).unwrap();
        peer.finish_init(&key, &init, &response).unwrap();
        let request = peer.auth_request();
        peer.request(&mut world, Exchange::IKE_AUTH, &request);
        let mut request = peer.rekey_request(peer.children[0].0);
        peer.add_pfs(&mut request, Group::Modp4096);
        world.seen.clear();
        assert_eq!(refusal(&mut world, &mut peer, CREATE, &request), None);
        assert_eq!(
            world.seen.iter().all(|it| it.bytes.len() + 32 <= 576),
            supported
        );
    }
}
