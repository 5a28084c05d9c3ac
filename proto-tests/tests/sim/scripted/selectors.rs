//! Several selectors in one message, narrowing, and peers that limit or misstate what they have.

use super::*;

fn list(nets: &[&str]) -> Vec<TrafficSelector> {
    nets.iter()
        .map(|it| selector(it.parse().unwrap()))
        .collect()
}

/// A has 10.1.0.0/16 on the peer's side, and calls. The peer answers with `granted` of it.
fn narrowed_to(granted: &[&str]) -> (World, Peer) {
    let mut world =
        Peer::waiting_engine(1, |it| it.subnets.remote = "10.1.0.0/16".parse().unwrap());
    let mut peer = Peer::new(B);
    world.traffic.idle = true;
    world.command(A, Command::Initiate(AT_A.into())).unwrap();
    let request = peer.accept_init(&mut world).unwrap();
    let (mut answer, _) = peer.response(&request);
    replace(&mut answer, Payload::TsR(list(granted)));
    peer.respond(&mut world, &request, &answer);
    (world, peer)
}

#[test]
fn an_answer_with_two_parts_keeps_both_and_the_status_names_the_rest() {
    let (mut world, mut peer) = narrowed_to(&["10.1.0.0/18", "10.1.128.0/17"]);
    let status = world.status(A, AT_A);
    assert!(status.state == State::Up && status.is_failing());
    assert_eq!(
        status.cause.unwrap().to_string(),
        "the peer has agreed to 10.0.0.0/24 <-> 10.1.0.0/18,10.1.128.0/17 only, so \
         10.0.0.0/24 <-> 10.1.64.0/18 is dropped"
    );
    world.start(A, Role::Primary);
    world.rekey(A, AT_A, false);
    let rekey = expect(&mut world, &mut peer, Purpose::RekeyChild);
    assert!(
        rekey
            .payloads
            .contains(&Payload::TsR(list(&["10.1.0.0/18", "10.1.128.0/17"])))
    );
}

#[test]
fn a_packet_outside_a_narrowed_child_asks_for_its_part_and_comes_first() {
    let (mut world, mut peer) = narrowed_to(&["10.1.0.0/17"]);
    world.run(secs(2));
    let policy = PolicyId::new(world.status(A, AT_A).subnets, Direction::Out);
    let packet = ([10, 0, 0, 7].into(), [10, 1, 200, 9].into());
    world.kernel_event(A, KernelEvent::Acquire { policy, packet });
    let request = expect(&mut world, &mut peer, Purpose::NewChild);
    assert!(
        request
            .payloads
            .contains(&Payload::TsI(list(&["10.0.0.7/32", "10.0.0.0/24"])))
    );
    assert!(
        request
            .payloads
            .contains(&Payload::TsR(list(&["10.1.200.9/32", "10.1.128.0/17"])))
    );
    peer.answer(&mut world, &request);
    peer.serve(&mut world, secs(10));
    assert_eq!((sas(&world), cause(&world, A)), (4, None));
}

#[test]
fn the_triggering_packet_decides_between_pairs_that_cannot_share_a_child() {
    let (mut world, mut peer) = waiting();
    let packet = |host: [u8; 4]| TrafficSelector::Range {
        protocol: 6,
        ports: 443..=443,
        addresses: host.into()..=host.into(),
    };
    peer.init(&mut world).unwrap();
    let mut request = peer.auth_request();
    let with = |host, nets| [vec![packet(host)], list(nets)].concat();
    replace(
        &mut request,
        Payload::TsI(with([10, 1, 1, 5], &["10.1.0.0/24", "10.1.1.0/24"])),
    );
    replace(
        &mut request,
        Payload::TsR(with([10, 0, 1, 5], &["10.0.0.0/24", "10.0.1.0/24"])),
    );
    let answer = peer
        .request(&mut world, Exchange::IKE_AUTH, &request)
        .unwrap();
    assert!(answer.contains(&Payload::TsI(list(&["10.1.1.0/24"]))));
    assert!(answer.contains(&Payload::TsR(list(&["10.0.1.0/24"]))));

    // The peer wanted the other pair too.
    let request = expect(&mut world, &mut peer, Purpose::NewChild);
    assert!(
        request
            .payloads
            .contains(&Payload::TsR(list(&["10.1.0.0/24"])))
    );
}

#[test]
fn more_selectors_than_a_child_takes_are_narrowed_and_the_ike_sa_stays() {
    let mut world =
        Peer::waiting_engine(1, |it| it.subnets.remote = "10.1.0.0/16".parse().unwrap());
    let mut peer = Peer::new(B);
    peer.init(&mut world).unwrap();
    let mut request = peer.auth_request();
    replace(
        &mut request,
        Payload::TsI((0..255).map(|it| selector(subnet(B, it))).collect()),
    );
    peer.request(&mut world, Exchange::IKE_AUTH, &request)
        .unwrap();
    assert_eq!(
        world.child(A, AT_A).covers.remote().len(),
        ikeep::ike::limits::SELECTORS
    );
    assert_eq!(cause(&world, A).unwrap().label(), "narrowed");
}

#[test]
fn a_peer_that_takes_no_further_child_gets_another_ike_sa_for_it() {
    for rekey in [false, true] {
        let (mut world, mut peer) = calling();
        let request = peer.accept_init(&mut world).unwrap();
        peer.answer(&mut world, &request);
        let (name, purpose) = match rekey {
            true => (name(B, 0), Purpose::RekeyChild),
            false => (name(B, 1), Purpose::NewChild),
        };
        let command = if rekey {
            Command::Rekey {
                name: name.clone(),
                ike: false,
            }
        } else {
            Command::Initiate(name.clone())
        };
        world.command(A, command).unwrap();
        let request = expect(&mut world, &mut peer, purpose);
        peer.respond(
            &mut world,
            &request,
            &proto_tests::sim::peer::refusal(NotifyKind::NO_ADDITIONAL_SAS),
        );

        let first = world.child(A, AT_A).ike_spis;
        let request = peer.accept_init(&mut world).unwrap();
        peer.answer(&mut world, &request);
        assert_ne!(world.child(A, &name).ike_spis, first);
        assert_eq!(sas(&world), 4);
    }
}

#[test]
fn initial_contact_from_a_peer_that_still_has_its_other_ike_sa_costs_nothing() {
    let (mut world, mut peer) = Peer::connected();
    world.run(secs(1));
    let mut second = Peer::new(B);
    (second.rng, second.path.local) = (Rng::new(9), (address(B), 4501).into());
    second.subnets = connection(B, A, 1).subnets;
    second.init(&mut world).unwrap();
    let mut request = second.auth_request();
    request.push(Payload::notify(NotifyKind::INITIAL_CONTACT, &[]));
    second
        .request(&mut world, Exchange::IKE_AUTH, &request)
        .unwrap();
    let before: Vec<_> = world.nodes[A].kernel.own_sas().into_iter().collect();
    for _ in 0..200 {
        peer.serve(&mut world, millis(50));
        second.serve(&mut world, millis(50));
    }
    assert_eq!(
        (
            before.len(),
            Vec::from_iter(world.nodes[A].kernel.own_sas())
        ),
        (4, before)
    );
}
