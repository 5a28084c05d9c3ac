//! Each bound in `ike::limits`: up to it all works, and beyond it nothing grows.

use std::net::SocketAddr;

use ikeep::crypto::Group;
use ikeep::ike::limits::*;
use proto_tests::bench::pure::Core;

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
fn at_the_limit_of_connections_one_can_be_changed_but_none_added() {
    let setup = Setup {
        ipv6: true,
        ..Setup::default()
    };
    let nth = |index| setup.connection(A, B, index);
    let mut core = Core::new("key", (0..CONNECTIONS).map(nth));
    let mut add = |it: Connection| core.engine.command(Time(1), Command::Add(it.into()));
    let refusal = add(nth(CONNECTIONS)).unwrap_err().to_string();
    assert!(refusal.contains("limit of 65,536"), "{refusal}");
    let mut changed = nth(0);
    changed.child.lifetime = secs(60);
    assert_eq!(add(changed), Ok(()));
}

#[test]
fn an_address_that_no_connection_names_gets_no_answer() {
    let (mut world, mut peer) = waiting();
    assert_eq!(flood(&mut world, requests(&mut peer, 5, 5)).len(), 0);
    assert_eq!(dropped(&world, Dropped::UnknownPeer), 5);
}

#[test]
fn messages_are_taken_up_to_their_size_limits() {
    for over in [0, 1] {
        let (mut world, mut peer) = Peer::connected();
        let padding = |len| Payload::Vendor(vec![0; len - 4 + over]);
        let (_, mut init) = peer.init_request();
        init.payloads
            .push(padding(INIT_MESSAGE_BYTES - init.encode().len()));
        assert_eq!(peer.send(&mut world, &init.encode()).is_some(), over == 0);

        let header = peer.header(INFORM);
        let overhead = peer.seal(header, &[]).len();
        let answer = peer.request(&mut world, INFORM, &[padding(MESSAGE_BYTES - overhead)]);
        assert_eq!(answer.is_some(), over == 0);

        for (len, total) in [(MESSAGE_BYTES, 20), (500, FRAGMENTS + over as u16)] {
            let header = peer.header(INFORM);
            let pieces = peer.fragments(header, &[padding(len)], total);
            let answers = pieces
                .iter()
                .filter_map(|it| peer.send(&mut world, it))
                .count();
            assert_eq!(answers, 1 - over);
            peer.session().next_id += answers as u32;
        }
    }
}

#[test]
fn endless_cookies_do_not_keep_an_initiator_spinning() {
    let (mut world, mut peer) = calling();
    for round in 0..15 {
        peer.listen(&mut world, ROUND_TRIP);
        if let Some(request) = peer.requests.pop_front() {
            let payloads = vec![Payload::notify(NotifyKind::COOKIE, &[round; 8])];
            let cookie = Message {
                header: request.header.reply(),
                payloads,
            };
            world.deliver(
                peer.reverse(),
                &Datagram::frame(NAT_T_PORT, &cookie.encode()),
                true,
            );
        }
    }
    assert_eq!(asked(&world, Purpose::Init), usize::from(INIT_RESTARTS) + 1);
}

#[test]
fn a_connection_has_a_bounded_number_of_children() {
    let (mut world, mut peer) = Peer::connected();
    for count in 1..CHILDREN_PER_CONNECTION + 3 {
        let request = peer.child_request(peer.subnets);
        let refused = refusal(&mut world, &mut peer, CREATE, &request).is_some();
        assert_eq!(refused, count >= CHILDREN_PER_CONNECTION);
    }
}

#[test]
fn children_that_are_made_and_deleted_in_a_rush_do_not_pile_up() {
    let (mut world, mut peer) = Peer::connected();
    for _ in 0..LINGERING_CHILDREN + 40 {
        let (old, _) = peer.children.pop().unwrap();
        let request = peer.rekey_request(old);
        assert_eq!(refusal(&mut world, &mut peer, CREATE, &request), None);
        peer.request(&mut world, INFORM, &[delete(&[old])]);
    }
    assert!(
        sas(&world) <= LINGERING_CHILDREN + 2 * 2 + 2,
        "{}",
        sas(&world)
    );
}

#[test]
fn a_peer_has_a_bounded_number_of_ike_sas_and_its_newest_works() {
    let (mut world, mut peer) = waiting();
    for _ in 0..3 * IKE_SAS_PER_PEER {
        assert_eq!(error(&peer.connect(&mut world).unwrap()), None);
    }
    assert!(answers_probe(&mut world, &mut peer));
    assert!(sas(&world) <= 2 * IKE_SAS_PER_PEER);
    assert!(world.nodes[A].store.records().count() <= 3 + 4 * IKE_SAS_PER_PEER);
}

#[test]
fn rekeyed_ike_sas_that_are_never_deleted_do_not_pile_up() {
    let (mut world, mut peer) = Peer::connected();
    let mut sizes = Vec::new();
    for _ in 0..4 * RETIRED_IKE_SAS {
        let (key, request) = peer.ike_rekey_request();
        let answer = peer.request(&mut world, CREATE, &request).unwrap();
        peer.session = peer.successor(&key, &request, &answer, true);
        sizes.push(
            world.nodes[A]
                .store
                .records()
                .map(<[u8]>::len)
                .sum::<usize>(),
        );
    }
    assert!(
        sizes[sizes.len() - 1] < sizes[RETIRED_IKE_SAS] + 100,
        "{sizes:?}"
    );
    assert!(answers_probe(&mut world, &mut peer));
}

#[test]
fn many_deletes_are_sent_in_bounded_messages() {
    let count = 2 * DELETES_PER_MESSAGE;
    let mut world = Setup::with(Mode::OneWay, count + 1).build();
    (world.traffic.lossy, world.traffic.idle) = (true, true);
    world.start_all();
    world.run(secs(20));
    (0..count).for_each(|index| world.delete(A, &name(B, index)));
    world.run(secs(10));
    assert_eq!(world.nodes[B].kernel.sas.len(), 2);
    assert!(
        world
            .seen
            .iter()
            .all(|it| deleted(&it.payloads).len() <= DELETES_PER_MESSAGE)
    );
}

#[test]
fn a_connection_has_a_bounded_number_of_proposals() {
    let (mut world, _) = waiting();
    let proposal = EspProposal {
        ciphers: vec![gcm().cipher()],
        integrities: vec![],
        groups: vec![None],
        esn: vec![true],
    };
    for count in [CONFIGURED_PROPOSALS, CONFIGURED_PROPOSALS + 1] {
        let mut connection = connection(A, B, 0);
        connection.child.proposals = vec![proposal.clone(); count];
        let result = world.command(A, Command::Add(connection.into()));
        assert_eq!(result.is_ok(), count == CONFIGURED_PROPOSALS);
    }
}

#[test]
fn an_oversized_answer_to_ike_sa_init_is_dropped() {
    let (mut world, mut peer) = calling();
    let request = expect(&mut world, &mut peer, Purpose::Init);
    let (_, mut response) = peer.init_response(&request).unwrap();
    response
        .payloads
        .push(Payload::Vendor(vec![0; INIT_MESSAGE_BYTES]));
    peer.forge(&mut world, &response.encode());
    assert_eq!(
        (
            dropped(&world, Dropped::OverLimit),
            asked(&world, Purpose::Auth)
        ),
        (1, 0)
    );
}
