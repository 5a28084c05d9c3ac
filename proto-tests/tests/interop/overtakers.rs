//! ESP that a peer sends on a new child ahead of its response waits in the kernel for the SA.

use crate::standby::{delete_pod, guarded_tunnel};
use crate::support::{Kind, cases, one_sided, request_of, response_of, start_rekey};
use crate::support::{switches_early, tunnel, wait_for_log, wait_until_clean};
use proto_tests::lab::Engine::{Ikeep, Libreswan4, Libreswan5, Strongswan};
use proto_tests::lab::Signal::SIGKILL;
use proto_tests::lab::{self, Cable, Engine, Exchange, Family, Gateway, Ike, Intercept, Lab};
use proto_tests::lab::{Mode, Node, Options, PATIENCE, Pings};
use std::net::UdpSocket;
use std::time::{Duration, SystemTime};

const LATE: Duration = Duration::from_secs(1);

/// How many packets wait in each of the node's netfilter queues.
fn queues(node: &Node) -> Vec<usize> {
    let path = "/proc/thread-self/net/netfilter/nfnetlink_queue";
    let list = node.enter(|| std::fs::read_to_string(path).unwrap_or_default());
    let length = |line: &str| line.split_whitespace().nth(2).unwrap().parse().unwrap();
    list.lines().map(length).collect()
}

fn waiting(node: &Node) -> usize {
    queues(node).iter().sum()
}

#[track_caller]
fn wait_for_overtakers(node: &Node) {
    lab::wait_until("packets are waiting", PATIENCE, || waiting(node) >= 10);
}

fn ruleset(node: &Node) -> String {
    node.command("nft list ruleset").ok()
}

#[track_caller]
fn wait_until_nothing_is_left(node: &Node) {
    lab::wait_until("the table and the queues are gone", PATIENCE, || {
        queues(node).is_empty() && !ruleset(node).contains("ikeep")
    });
}

/// Loads the modules that ikeep would, which under emulation takes longer than it waits for.
pub fn load_modules(node: &Node) {
    (node.command("modprobe -a nft_queue nfnetlink_queue")).output();
}

/// Calls `start`, and passes IKE until `done`, with each response that can make a child [`LATE`].
/// Returns the most packets that waited at node 1.
fn with_late_responses(
    lab: &Lab,
    node: &Node,
    intercept: Intercept,
    start: impl FnOnce() + Send,
    mut done: impl FnMut() -> bool + Send,
) -> usize {
    let capture = lab.capture();
    let is_due = |ike: &mut Ike| {
        let late = ike.is_response(Exchange::Auth) || ike.is_response(Exchange::CreateChild);
        !late || ike.at + LATE <= SystemTime::now()
    };
    let (mut pending, mut taken, mut most) = (Vec::new(), 0, 0);
    std::thread::scope(|scope| {
        let work = scope.spawn(move || {
            start();
            lab::wait_until("the new children are up", 2 * PATIENCE, &mut done);
        });
        while !work.is_finished() {
            let new = capture.seen().ike.split_off(taken);
            taken += new.len();
            pending.extend(new);
            for ike in pending.extract_if(.., is_due) {
                most = most.max(waiting(node));
                intercept.deliver(&ike);
            }
            lab::sleep(0.02);
        }
    });
    most
}

/// Pings on each of the cable's pairs of subnets.
fn ping_all(ours: &Node, peer: &Node, cable: &Cable) -> Vec<Pings> {
    let ping = |&(near, far): &(u8, u8)| {
        let (near, far) = (ours.inner(near, cable.inner), peer.inner(far, cable.inner));
        Pings::between((ours, near), (peer, far), 20 * cable.pairs.len() as u64)
    };
    cable.pairs.iter().map(ping).collect()
}

#[track_caller]
fn assert_none_lost(pings: Vec<Pings>, waited: usize) {
    let losses: Vec<_> = pings.into_iter().map(Pings::finish).collect();
    let lost: usize = losses.iter().map(|it| it.lost()).sum();
    let sent: usize = losses.iter().map(|it| it.sent()).sum();
    lab::figure(format!(
        "{lost} of {sent} pings lost; up to {waited} waited"
    ));
    losses.iter().for_each(|it| it.assert_none_lost());
}

fn takeover_loses_nothing(lab: &Lab, version: Engine, cable: Cable) {
    let (mut pluto, peer) = lab.pair(version, version, &cable);
    let (node, capture) = (pluto.node.clone(), lab.capture());
    let old = node.spis();
    load_modules(&node);
    let mut pings = ping_all(&node, &peer.node, &cable);
    pluto.stop(SIGKILL);
    let (mut ours, intercept) = (Gateway::started(&node, Ikeep), lab.intercept());
    // ESP in UDP needs an open port, and there is none from Pluto's end until the first add.
    if cable.encapsulated {
        ours.connect(&peer.node, &cable);
        pings = ping_all(&node, &peer.node, &cable);
    }
    let waited = with_late_responses(
        lab,
        &node,
        intercept,
        || ours.connect(&peer.node, &cable),
        || {
            lab::sleep(0.5);
            node.spis().is_disjoint(&old)
        },
    );
    assert_none_lost(pings, waited);
    assert!(waited > 0, "nothing overtook");
    assert!(node.reaches(&peer.node, &cable));
    capture.seen().assert_no_cleartext();
    wait_until_nothing_is_left(&node);
}

// The default cable has both ends start, and Libreswan run its updown script.
cases! { takeover_loses_nothing, Options::default();
    libreswan4_encapsulated(Libreswan4, one_sided().encapsulated(true));
    soak:
    libreswan5(Libreswan5, Cable::default().two_by_two()),
    libreswan4(Libreswan4, Cable::default().two_by_two()),
    libreswan5_as_client(Libreswan5, one_sided().mode(Mode::Client)),
}

fn change_key(gateway: &mut Gateway, key: &str) {
    gateway.psk = format!("{}{key}", lab::PSK);
    gateway.write_secrets();
    gateway.listen();
}

fn rekey_and_rotation_lose_nothing(lab: &Lab, peer: Engine, cable: Cable) {
    let (mut ours, mut peer) = tunnel(lab, peer, &cable);
    let node = ours.node.clone();
    load_modules(&node);
    let pings = ping_all(&node, &peer.node, &cable);
    let replace_child = |start: &mut (dyn FnMut() + Send)| {
        let old = node.spis();
        with_late_responses(lab, &node, lab.intercept(), start, || {
            lab::sleep(0.5);
            node.spis().is_disjoint(&old)
        })
    };
    let in_rekey = replace_child(&mut || start_rekey(&ours, Kind::Child));
    change_key(&mut peer, "second");
    let in_rotation = replace_child(&mut || change_key(&mut ours, "second"));

    assert_none_lost(pings, in_rekey.max(in_rotation));
    assert_eq!(in_rekey > 0, switches_early(peer.engine));
    assert!(in_rotation > 0, "nothing overtook");
    wait_until_nothing_is_left(&node);
}

cases! { rekey_and_rotation_lose_nothing, Options::light();
    libreswan5(Libreswan5, one_sided().encapsulated(true));
    soak:
    strongswan(Strongswan, one_sided()),
    libreswan4(Libreswan4, one_sided()),
}

/// `Intercept` is for IPv4, so here the node's firewall keeps the response out until it is repeated.
fn rekey_over_ipv6_loses_nothing(lab: &Lab, encapsulated: bool) {
    let cable = (one_sided().families(Family::V6, Family::V6)).encapsulated(encapsulated);
    let (ours, peer) = tunnel(lab, Libreswan5, &cable);
    load_modules(&ours.node);
    let pings = ping_all(&ours.node, &peer.node, &cable);
    ours.node.nft(
        "table inet deaf { chain ike {
           type filter hook input priority filter; udp dport 4500 @th,64,32 0 drop; }; }",
    );
    start_rekey(&ours, Kind::Child);
    wait_for_overtakers(&ours.node);
    let waited = waiting(&ours.node);
    // Deleting the table would remove its hook, at which Linux empties all queues.
    ours.node.nft("flush table inet deaf");
    wait_until_nothing_is_left(&ours.node);
    assert_none_lost(pings, waited);
}

cases! { rekey_over_ipv6_loses_nothing, Options::light();
    encapsulated(true);
    soak:
    plain(false),
}

#[test]
fn standby_holds_packets_for_a_request_that_it_resumes() {
    Options::light().run(|lab| {
        let (mut ours, peer, standby) = guarded_tunnel(lab, Libreswan5, &one_sided());
        let (node, old) = (ours.node.clone(), ours.node.spis());
        load_modules(&node);
        let (pings, intercept) = (ping_all(&node, &peer.node, &one_sided()), lab.intercept());
        start_rekey(&ours, Kind::Child);
        request_of(&intercept, 1);
        delete_pod(&mut ours, SIGKILL);
        standby.wait_for_takeover(1);
        let is_rekeyed = || node.spis().is_disjoint(&old);
        let waited = with_late_responses(lab, &node, intercept, || (), is_rekeyed);
        assert_none_lost(pings, waited);
        assert!(waited > 0, "nothing overtook");
    });
}

/// Has ikeep rekey its child, and returns the response undelivered.
fn rekey_up_to_the_response(lab: &Lab, ours: &Gateway) -> (Intercept, Ike) {
    load_modules(&ours.node);
    let intercept = lab.intercept();
    start_rekey(ours, Kind::Child);
    intercept.deliver(&request_of(&intercept, 1));
    let response = response_of(&intercept, 2);
    (intercept, response)
}

#[test]
fn responder_that_fails_to_authenticate_gets_no_packet_through() {
    Options::light().run(|lab| {
        let (mut ours, mut peer) = tunnel(lab, Libreswan5, &one_sided());
        load_modules(&ours.node);
        let (spis, intercept) = (ours.node.spis(), lab.intercept());
        change_key(&mut peer, "second");
        change_key(&mut ours, "second");
        intercept.pass("a request", |ike| ike.is_request(Exchange::Init));
        intercept.pass("its response", |ike| ike.is_response(Exchange::Init));
        intercept.pass("a request", |ike| ike.is_request(Exchange::Auth));
        let response = intercept.catch("its response", |ike| ike.is_response(Exchange::Auth));
        // From here on the peer sends on the new child, and its proof is of a key that we do not have.
        let pings = ours.node.ping(&peer.node, 20);
        wait_for_overtakers(&ours.node);
        change_key(&mut ours, "third");
        intercept.deliver(&response);
        wait_for_log(&ours, "authentication failed");

        wait_until_nothing_is_left(&ours.node);
        let inbound = pings.finish().inbound;
        assert_eq!(inbound.lost.len(), inbound.sent);
        assert_eq!(ours.node.spis(), spis);
    });
}

#[test]
fn crash_while_packets_wait_leaves_nothing_behind() {
    Options::light().run(|lab| {
        let (mut ours, peer) = tunnel(lab, Libreswan5, &one_sided());
        assert_eq!(ruleset(&ours.node), "");
        let _pings = ours.node.ping(&peer.node, 20);
        let (intercept, _) = rekey_up_to_the_response(lab, &ours);
        wait_for_overtakers(&ours.node);
        ours.stop(SIGKILL);
        assert_eq!(ruleset(&ours.node), "");
        assert!(queues(&ours.node).is_empty());

        drop(intercept);
        ours.start();
        ours.reconnect();
        wait_until_clean(&ours, &peer, &one_sided());
    });
}

#[test]
fn firewall_that_drops_esp_still_drops_it() {
    Options::light().run(|lab| {
        let (ours, peer) = tunnel(lab, Libreswan5, &one_sided());
        ours.node.nft(
            "table inet firewall { chain late {
               type filter hook input priority 1000000; meta l4proto esp drop; }; }",
        );
        let (intercept, response) = rekey_up_to_the_response(lab, &ours);
        let (pings, capture) = (ours.node.ping(&peer.node, 20), lab.capture());
        lab::wait_until("the peer sends on the new child", PATIENCE, || {
            let esp = capture.timeline().esp;
            esp.iter().filter(|it| it.node == 2).count() >= 10
        });
        assert_eq!(queues(&ours.node), [0]);
        intercept.release(&[&response]);
        wait_until_nothing_is_left(&ours.node);
        let inbound = pings.finish().inbound;
        assert_eq!(inbound.lost.len(), inbound.sent);
    });
}

#[test]
fn ruleset_that_is_saved_and_flushed_in_the_wait_does_no_harm() {
    Options::light().run(|lab| {
        let (ours, peer) = tunnel(lab, Libreswan5, &one_sided());
        let pings = ours.node.ping(&peer.node, 20);
        let (intercept, response) = rekey_up_to_the_response(lab, &ours);
        wait_for_overtakers(&ours.node);
        let saved = ruleset(&ours.node);
        assert!(saved.contains("ikeep"), "{saved}");
        ours.node.nft("flush ruleset");
        intercept.release(&[&response]);
        wait_until_nothing_is_left(&ours.node);
        pings.finish().assert_none_lost();

        ours.node.nft(&format!("flush ruleset\n{saved}"));
        assert_eq!(ruleset(&ours.node), "");
    });
}

#[test]
fn forged_packets_fill_only_a_bounded_queue() {
    // The flood has to be over before the hold is, which is after 10 s.
    Options::alone().run(|lab| {
        let (ours, peer) = tunnel(lab, Libreswan5, &one_sided());
        let (pings, capture) = (ours.node.ping(&peer.node, 20), lab.capture());
        let (intercept, response) = rekey_up_to_the_response(lab, &ours);
        wait_for_overtakers(&ours.node);
        drop(pings);
        let mut esp = capture.timeline().esp.into_iter();
        let spi = esp.rfind(|it| it.node == 2).unwrap().spi;
        drop(capture);

        let socket = peer.node.enter(|| UdpSocket::bind("0.0.0.0:0")).unwrap();
        let forged = [&spi.to_be_bytes()[..], &[0xff; 60]].concat();
        for _ in 0..1500 {
            socket.send_to(&forged, "192.0.2.1:4500").unwrap();
        }
        assert_eq!(queues(&ours.node), [1024]);
        intercept.release(&[&response]);
        assert!(wait_until_clean(&ours, &peer, &one_sided()).contains(&spi));
    });
}

fn nothing_is_held_where_nothing_can_be_lost(lab: &Lab, peer: Engine) {
    let (mut ours, mut peer) = (lab.gateway(1, Ikeep), lab.gateway(2, peer));
    load_modules(&ours.node);
    peer.connect(&ours.node, &one_sided().reversed());
    let (node, intercept) = (ours.node.clone(), lab.intercept());
    let connect = || ours.connect(&peer.node, &one_sided());
    with_late_responses(lab, &node, intercept, connect, || {
        assert!(queues(&node).is_empty(), "held in a first connection");
        node.spis().len() == 2
    });
    let intercept = lab.intercept();
    start_rekey(&ours, Kind::Child);
    // A hold is in place before its request goes out.
    request_of(&intercept, 1);
    assert_eq!(queues(&node).is_empty(), peer.engine == Ikeep);
}

cases! { nothing_is_held_where_nothing_can_be_lost, Options::light();
    libreswan5(Libreswan5);
    soak:
    ikeep(Ikeep),
}
