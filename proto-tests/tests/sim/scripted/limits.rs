//! The bounds in `ike::limits` on connections, messages and an authenticated peer.

use ikeep::ike::limits::*;
use proto_tests::bench::pure::Core;

use super::*;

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
fn connections_with_the_same_subnets_are_limited_by_name_and_by_peer() {
    for peers in [1, 2 * CONNECTIONS_PER_SUBNETS] {
        let nth = |index: usize| Connection {
            name: index.to_string(),
            subnets: connection(A, B, 0).subnets,
            ..connection(A, B + index % peers, 0)
        };
        let mut core = Core::new("key", (0..CONNECTIONS_PER_SUBNETS).map(nth));
        let mut run = |command| core.engine.command(Time(1), command);
        let extra = || Command::Add(nth(CONNECTIONS_PER_SUBNETS).into());
        let refusal = run(extra()).unwrap_err().to_string();
        assert!(refusal.contains("64 other connections"), "{refusal}");
        assert_eq!(run(Command::Add(nth(0).into())), Ok(()));
        assert_eq!(run(Command::Delete("0".into())), Ok(()));
        assert_eq!(run(extra()), Ok(()));
    }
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
    let count = DELETES_PER_MESSAGE + 10;
    let mut world = Setup::with(Mode::OneWay, count + 1).build();
    (world.traffic.lossy, world.traffic.idle) = (true, true);
    world.start_all();
    world.run(secs(20));
    (0..count).for_each(|index| world.delete(A, &name(B, index)));
    world.run(secs(18));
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
        kems: Vec::new(),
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
