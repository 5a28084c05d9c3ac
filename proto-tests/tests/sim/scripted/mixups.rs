//! The peer carries out a request twice, or loses track of its own, as Libreswan can.

use super::*;

/// The engine's rekey, granted or refused after `meanwhile`. The peer has the child in any case.
fn rekeyed(ike: bool, meanwhile: impl Fn(&mut World)) -> (World, Peer) {
    let (mut world, mut peer, request) = rekeying(ike);
    meanwhile(&mut world);
    let (answer, key) = peer.response(&request);
    if let Some(key) = key {
        peer.respond(&mut world, &request, &answer);
        peer.session = peer.successor(&key, &answer, &request.payloads, false);
    } else {
        let made = esp_spi(&answer).zip(esp_spi(&request.payloads));
        peer.children.extend(made);
        let refusal = Payload::notify(NotifyKind::TS_UNACCEPTABLE, &[]);
        peer.respond(&mut world, &request, &[refusal]);
    }
    peer.requests.clear();
    (world, peer)
}

fn retransmit(world: &mut World) {
    world.run(secs(1));
}

fn restart(world: &mut World) {
    world.kill(A);
    world.start(A, Role::Primary);
}

#[test]
fn a_request_that_went_out_once_is_not_doubted() {
    for ike in [false, true] {
        let (mut world, mut peer) = rekeyed(ike, |_| {});
        peer.serve(&mut world, secs(2));
        assert_eq!(asked(&world, Purpose::CrossCheck), 0);
    }
}

#[test]
fn a_repeated_request_leads_to_a_fresh_start_only_if_the_ends_disagree() {
    for meanwhile in [retransmit, restart] {
        for (ike, peer_has_it) in [(true, true), (true, false), (false, true), (false, false)] {
            let (mut world, mut peer) = rekeyed(ike, meanwhile);
            if !peer_has_it {
                peer.children.pop();
            }
            // The doubt outlasts the process.
            restart(&mut world);
            let check = expect(&mut world, &mut peer, Purpose::CrossCheck);
            let (calls, installed) = (asked(&world, Purpose::Init), sas(&world));
            peer.answer(&mut world, &check);
            world.run(secs(2));
            let called_again = asked(&world, Purpose::Init) > calls;
            assert_eq!(called_again, ike != peer_has_it, "{ike} {peer_has_it}");
            assert_eq!(sas(&world), installed);
        }
    }
}

#[test]
fn granting_the_impossible_leads_to_a_fresh_start() {
    let (mut world, mut peer) = rekeyed(true, retransmit);
    let check = expect(&mut world, &mut peer, Purpose::CrossCheck);
    peer.respond(&mut world, &check, &check.payloads[1..]);
    expect(&mut world, &mut peer, Purpose::Init);
}

#[test]
fn the_answer_to_a_crossing_request_is_sent_three_times() {
    for exchange in [CREATE, INFORM] {
        let (mut world, mut peer, request) = rekeying(false);
        let crossing = match exchange {
            CREATE => peer.child_request(connection(B, A, 1).subnets),
            _ => Vec::new(),
        };
        peer.request(&mut world, exchange, &crossing);
        peer.answer(&mut world, &request);
        peer.serve(&mut world, secs(10));
        let answers = world.seen.iter().filter(|it| it.answers(exchange));
        assert_eq!(answers.count(), 3);
    }
}

#[test]
fn our_rekey_waits_a_while_for_the_delete_that_ends_the_peers() {
    for deletes in [true, false] {
        let (mut world, mut peer) = Peer::connected();
        let old = peer.children[0].0;
        let request = peer.rekey_request(old);
        peer.request(&mut world, CREATE, &request).unwrap();
        world.rekey(A, AT_A, false);
        assert_eq!(peer.next_request(&mut world, secs(2)), None);
        if deletes {
            peer.request(&mut world, INFORM, &[delete(&[old])]).unwrap();
        }
        assert_eq!(asked(&world, Purpose::RekeyChild), usize::from(deletes));
        expect(&mut world, &mut peer, Purpose::RekeyChild);
    }
}

#[test]
fn the_request_that_caused_the_mixup_makes_no_sa() {
    let (mut world, mut peer) = rekeyed(false, retransmit);
    let check = expect(&mut world, &mut peer, Purpose::CrossCheck);
    let (before, crossing) = (ike_spis(&world), peer.ike_rekey_request().1);
    assert_eq!(peer.request(&mut world, CREATE, &crossing), None);
    peer.answer(&mut world, &check);
    assert_eq!(ike_spis(&world), before);
    assert!(asked(&world, Purpose::Init) > 1);
}

#[test]
fn a_rekeyed_child_that_the_peer_forgets_goes_soon_only_if_it_has_the_new_one() {
    for has_it in [true, false] {
        let (mut world, mut peer) = Peer::connected();
        let request = peer.rekey_request(peer.children[0].0);
        peer.request(&mut world, CREATE, &request).unwrap();
        assert!(!has_it || answers_probe(&mut world, &mut peer));
        peer.serve(&mut world, secs(9));
        assert_eq!(asked(&world, Purpose::DeleteChild), 0);
        peer.serve(&mut world, secs(2));
        assert_eq!(asked(&world, Purpose::DeleteChild), usize::from(has_it));
    }
}
