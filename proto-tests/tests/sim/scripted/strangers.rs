//! The bounds in `ike::limits` on callers that have not authenticated.

use std::net::SocketAddr;

use ikeep::crypto::Group;
use ikeep::ike::limits::*;

use super::*;

/// A takes calls from anywhere.
fn open_port() -> (World, Peer) {
    (
        Peer::waiting_engine(1, |it| it.peer.remote = Host::Any),
        Peer::new(B),
    )
}

/// Delivers IKE_SA_INIT requests, in the order of their SPIs, all in one instant. Returns the
/// answers, with the requests that they answer.
fn flood(
    world: &mut World,
    requests: Vec<(SocketAddr, Message)>,
) -> Vec<(SocketAddr, Message, Vec<Payload>)> {
    world.seen.clear();
    for (remote, request) in &requests {
        let path = Path {
            local: (address(A), NAT_T_PORT).into(),
            remote: *remote,
        };
        world.deliver(path, &Datagram::frame(NAT_T_PORT, &request.encode()), true);
    }
    world.run(ROUND_TRIP);
    world.network.stray.clear();
    let by_spi = |seen: Seen| {
        let at = requests
            .binary_search_by_key(&seen.header.initiator_spi, |it| it.1.header.initiator_spi);
        let (remote, request) = requests[at.unwrap()].clone();
        (remote, request, seen.payloads)
    };
    world.seen.drain(..).map(by_spi).collect()
}

/// `count` requests, spread over `sources` addresses.
fn requests(peer: &mut Peer, count: usize, sources: usize) -> Vec<(SocketAddr, Message)> {
    let (_, template) = peer.init_request();
    let request = |index: usize| {
        let mut request = template.clone();
        request.header.initiator_spi.0 = (request.header.initiator_spi.0 >> 1) + index as u64;
        let [.., high, low] = (index % sources).to_be_bytes();
        (([198, 18, high, low], NAT_T_PORT).into(), request)
    };
    (0..count).map(request).collect()
}

/// How many get a key share at once, and how many more by returning their cookies.
fn served(world: &mut World, requests: Vec<(SocketAddr, Message)>) -> (usize, usize) {
    let shares = |answers: &[(_, _, Vec<Payload>)]| {
        answers.iter().filter(|it| public(&it.2).is_some()).count()
    };
    let first = flood(world, requests);
    let with_cookie = |(remote, request, answer): &(SocketAddr, Message, Vec<Payload>)| {
        let mut request = request.clone();
        request.payloads.insert(
            0,
            Payload::Notify(notify(answer, NotifyKind::COOKIE)?.clone()),
        );
        Some((*remote, request))
    };
    let second = flood(world, first.iter().filter_map(with_cookie).collect());
    (shares(&first), shares(&second))
}

#[test]
fn under_a_flood_only_cookies_go_out_and_a_real_peer_still_connects() {
    let (mut world, mut peer) = open_port();
    let answers = flood(
        &mut world,
        requests(&mut peer, 2 * UNAUTHENTICATED_REPLIES as usize, 1000),
    );
    assert_eq!(answers.len(), UNAUTHENTICATED_REPLIES as usize);
    let cookies = answers
        .iter()
        .filter(|it| notify(&it.2, NotifyKind::COOKIE).is_some());
    assert_eq!(cookies.count(), answers.len() - COOKIE_THRESHOLD);
    world.run(secs(1));
    peer.connect(&mut world);
    assert_eq!(sas(&world), 2);

    world.run(secs(35));
    assert_eq!(served(&mut world, requests(&mut peer, 1, 1)), (1, 0));
}

#[test]
fn a_cookie_is_good_for_one_address_and_a_few_minutes() {
    let (mut world, mut peer) = open_port();
    let answers = flood(&mut world, requests(&mut peer, COOKIE_THRESHOLD + 1, 10));
    let (remote, mut request, answer) = answers
        .into_iter()
        .find(|it| public(&it.2).is_none())
        .unwrap();
    request.payloads.insert(0, answer[0].clone());
    let elsewhere = (address(66), NAT_T_PORT).into();
    assert_eq!(
        public(&flood(&mut world, vec![(elsewhere, request.clone())])[0].2),
        None
    );
    world.run(minutes(3));
    flood(&mut world, requests(&mut peer, COOKIE_THRESHOLD, 10));
    assert_eq!(
        public(&flood(&mut world, vec![(remote, request)])[0].2),
        None
    );
}

#[test]
fn one_source_gets_only_its_share_of_half_open_sas() {
    let (mut world, mut peer) = open_port();
    let counts = served(&mut world, requests(&mut peer, HALF_OPEN_PER_SOURCE + 9, 1));
    assert_eq!(
        counts,
        (COOKIE_THRESHOLD, HALF_OPEN_PER_SOURCE - COOKIE_THRESHOLD)
    );
    peer.connect(&mut world);
    assert_eq!(sas(&world), 2);
}

#[test]
fn the_oldest_half_open_sa_gives_way() {
    for (others, kept) in [(HALF_OPEN - 1, true), (HALF_OPEN, false)] {
        let (mut world, mut peer) = open_port();
        peer.init(&mut world).unwrap();
        served(&mut world, requests(&mut peer, others, 100));
        let request = peer.auth_request();
        assert_eq!(
            peer.request(&mut world, Exchange::IKE_AUTH, &request)
                .is_some(),
            kept
        );
    }
}

#[test]
fn strangers_can_queue_only_a_few_slow_key_exchanges() {
    let (mut world, mut peer) = open_port();
    peer.suite.group = Group::Ecp384;
    let counts = served(&mut world, requests(&mut peer, 100, 100));
    assert_eq!(counts, (SLOW_AGREEMENTS_COOKIE, SLOW_AGREEMENTS_STRANGERS));
}

#[test]
fn a_configured_address_can_queue_more_slow_key_exchanges() {
    let (mut world, mut peer) = open_port();
    peer.suite.group = Group::Ecp384;
    let asked = requests(&mut peer, SLOW_AGREEMENTS + 50, 2);
    for (index, (source, _)) in asked.iter().enumerate().take(2) {
        let mut connection = connection(A, B, 1 + index);
        connection.peer.remote = Host::Address(source.ip());
        world.add(A, connection, false);
    }

    let counts = served(&mut world, asked);
    assert_eq!(counts, (SLOW_AGREEMENTS_COOKIE, SLOW_AGREEMENTS));
}

#[test]
fn only_the_latest_half_open_sas_keep_their_fragments() {
    for (others, kept) in [
        (HALF_OPEN_REASSEMBLIES - 1, true),
        (HALF_OPEN_REASSEMBLIES, false),
    ] {
        let (mut world, _) = open_port();
        let mut begin = |node| {
            let mut peer = Peer::new(B);
            peer.rng = Rng::new(node as u64);
            peer.init(&mut world).unwrap();
            let (header, request) = (peer.header(Exchange::IKE_AUTH), peer.auth_request());
            let pieces = peer.fragments(header, &request, 2);
            assert_eq!(peer.send(&mut world, &pieces[0]), None);
            (peer, pieces)
        };
        let (mut peer, pieces) = begin(0);
        (1..=others).for_each(|node| drop(begin(node)));
        assert_eq!(peer.send(&mut world, &pieces[1]).is_some(), kept);
        assert!(
            peer.send(&mut world, &pieces[0]).is_some(),
            "its retransmission completes it"
        );
    }
}

/// A peer that may call from anywhere, and differs from the others in the ID that A shows it.
fn namesake(index: usize) -> Connection {
    let mut connection = connection(A, B, index);
    connection.peer.remote = Host::Any;
    connection.peer.local_id = Some(Identity::Name(format!("a{index:03}").into()));
    connection
}

#[test]
fn a_stranger_s_failure_is_not_pinned_on_a_crowd() {
    for (peers, blamed) in [(PEERS_BLAMED, PEERS_BLAMED), (PEERS_BLAMED + 1, 0)] {
        let (mut world, mut peer) = (Peer::waiting_engine(0, |_| {}), Peer::new(B));
        (0..peers).for_each(|index| world.add(A, namesake(index), false));
        peer.id = "@stranger".parse().unwrap();
        let answer = peer.connect(&mut world).unwrap();
        assert_eq!(error(&answer), Some(NotifyKind::AUTHENTICATION_FAILED));
        let tunnels = world.nodes[A].engine().status(world.now);
        assert_eq!(tunnels.filter(|it| it.cause.is_some()).count(), blamed);
    }
}

#[test]
fn only_so_many_peers_are_tried_for_one_identity() {
    for (index, found) in [(PEERS_PER_IDENTITY - 1, true), (PEERS_PER_IDENTITY, false)] {
        let (mut world, mut peer) = (Peer::waiting_engine(0, |_| {}), Peer::new(B));
        (0..=PEERS_PER_IDENTITY).for_each(|index| world.add(A, namesake(index), false));
        peer.subnets = connection(B, A, index).subnets;
        let refusal = error(&peer.connect(&mut world).unwrap());
        assert_eq!(refusal, (!found).then_some(NotifyKind::TS_UNACCEPTABLE));
    }
}

#[test]
fn namesakes_at_other_addresses_do_not_count_among_those_tried() {
    let (mut world, mut peer) = (Peer::waiting_engine(0, |_| {}), Peer::new(B));
    for index in 1..=PEERS_PER_IDENTITY {
        let mut elsewhere = connection(A, B, index);
        elsewhere.peer.remote = Host::Address([100, 64, 0, index as u8].into());
        world.add(A, elsewhere, false);
    }
    world.add(A, connection(A, B, 0), false);
    assert_eq!(error(&peer.connect(&mut world).unwrap()), None);
}

#[test]
fn an_address_that_no_connection_names_gets_no_answer() {
    let (mut world, mut peer) = waiting();
    assert_eq!(flood(&mut world, requests(&mut peer, 5, 5)).len(), 0);
    assert_eq!(dropped(&world, Dropped::UnknownPeer), 5);
}

#[test]
fn an_abandoned_call_holds_up_our_handshake_for_three_seconds_at_most() {
    let (mut world, mut peer) = waiting();
    let began = world.now;
    Peer::new(B).init(&mut world).unwrap();
    world.run(secs(2) + secs(1) / 2);
    world.command(A, Command::Initiate(AT_A.into())).unwrap();
    peer.accept_init(&mut world).unwrap();
    let waited = world.now.since(began);
    assert!(
        (secs(3)..secs(3) + secs(1) / 4).contains(&waited),
        "{waited:?}"
    );
}
