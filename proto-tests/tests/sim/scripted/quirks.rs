//! Only a peer that may be Libreswan gets its workarounds, and no answer is held back for ever.

use super::*;

/// The peer has made a tunnel, with this among the payloads of its IKE_SA_INIT. The engine has
/// restarted since, and has just asked to rekey the child.
fn rekeying_with(announced: Option<Payload>) -> (World, Peer, Message) {
    let (mut world, mut peer) = waiting();
    let (key, mut init) = peer.init_request();
    init.payloads.extend(announced);
    let answer = peer.send(&mut world, &init.encode()).unwrap();
    peer.finish_init(&key, &init, &answer).unwrap();
    let auth = peer.auth_request();
    let answer = peer.request(&mut world, Exchange::IKE_AUTH, &auth).unwrap();
    peer.children.extend(esp_spi(&auth).zip(esp_spi(&answer)));
    world.start(A, Role::Primary);
    world.rekey(A, AT_A, false);
    let request = expect(&mut world, &mut peer, Purpose::RekeyChild);
    (world, peer, request)
}

fn signs_of_other_software() -> [Payload; 4] {
    [
        Payload::notify(NotifyKind::SIGNATURE_HASH_ALGORITHMS, &[0, 2]),
        Payload::notify(NotifyKind::MULTIPLE_AUTH_SUPPORTED, &[]),
        Payload::notify(NotifyKind::REDIRECT_SUPPORTED, &[]),
        Payload::Vendor(b"an appliance".into()),
    ]
}

#[test]
fn another_peers_crossing_request_is_answered_at_once_and_only_once() {
    for sign in signs_of_other_software() {
        let (mut world, mut peer, request) = rekeying_with(Some(sign));
        let crossing = peer.child_request(connection(B, A, 1).subnets);
        assert_eq!(refusal(&mut world, &mut peer, CREATE, &crossing), None);
        let crossing = peer.ike_rekey_request().1;
        let refused = refusal(&mut world, &mut peer, CREATE, &crossing);
        assert_eq!(refused, Some(NotifyKind::TEMPORARY_FAILURE));

        // Our request has gone out twice when it is refused, which would make Libreswan suspect.
        world.run(secs(1));
        let refusal = Payload::notify(NotifyKind::TS_UNACCEPTABLE, &[]);
        peer.respond(&mut world, &request, &[refusal]);
        world.run(secs(3));
        assert_eq!(world.seen.iter().filter(|it| it.answers(CREATE)).count(), 2);
        assert_eq!(asked(&world, Purpose::CrossCheck), 0);
    }
}

#[test]
fn a_request_that_waits_for_the_response_to_ours_is_answered_in_time_without_it() {
    let libreswan = Payload::Vendor(b"OE-Libreswan-5.2".into());
    for (announced, exchange) in [(None, CREATE), (Some(libreswan), CREATE), (None, INFORM)] {
        let (mut world, mut peer, _) = rekeying_with(announced);
        let crossing = match exchange {
            CREATE => peer.child_request(connection(B, A, 1).subnets),
            _ => vec![delete(&[peer.children[0].0])],
        };
        assert_eq!(peer.request(&mut world, exchange, &crossing), None);
        world.run(secs(20));
        // A retransmission does not start the wait afresh.
        assert_eq!(peer.send(&mut world, &peer.last.clone()), None);
        let answer = peer.listen(&mut world, secs(6)).expect("an answer");
        let expected = (exchange == CREATE).then_some(NotifyKind::TEMPORARY_FAILURE);
        assert_eq!(error(&answer.payloads), expected);
    }
}

#[test]
fn the_answer_to_a_crossed_delete_names_the_sa_only_for_libreswan() {
    let [other, ..] = signs_of_other_software();
    for (announced, named) in [(None, 1), (Some(other), 0)] {
        let (mut world, mut peer, request) = rekeying_with(announced);
        let old = peer.children[0].0;
        peer.answer(&mut world, &request);
        expect(&mut world, &mut peer, Purpose::DeleteChild);
        let answer = peer.request(&mut world, INFORM, &[delete(&[old])]).unwrap();
        assert_eq!(deleted(&answer).len(), named);
    }
}
