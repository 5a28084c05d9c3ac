//! The detours of a handshake: cookies, another group, fragments and narrowing.

use crate::support::{Kind, assert_we_leaked_nothing, cases, one_sided, rekey, wait_until_clean};
use proto_tests::lab::Engine::{Ikeep, Libreswan4, Libreswan5, Strongswan};
use proto_tests::lab::{self, Cable, Capture, Engine, Exchange, Family, Lab, Mode, Options};
use proto_tests::lab::{Gateway, PATIENCE, Starter};
use std::net::UdpSocket;

const INVALID_KE_PAYLOAD: u16 = 17;
const COOKIE: u16 = 16_390;

/// Whether node `from` has sent node `to` that notification.
fn notified(capture: &Capture, from: u8, to: u8, notify: u16) -> bool {
    capture.seen().ike.iter().any(|ike| {
        let addressed = ike.destination.ip() == std::net::IpAddr::from([192, 0, 2, to]);
        ike.node == from && addressed && ike.notifies.contains(&notify)
    })
}

fn we_return_a_cookie(lab: &Lab, peer: Engine) {
    let (mut ours, mut peer, capture) =
        (lab.gateway(1, Ikeep), lab.gateway(2, peer), lab.capture());
    peer.whack("--ddos-busy");
    ours.connect_both(&mut peer, &one_sided());
    wait_until_clean(&ours, &peer, &one_sided());
    assert!(notified(&capture, 2, 1, COOKIE));
}

cases! { we_return_a_cookie, Options::default(); libreswan4(Libreswan4), libreswan5(Libreswan5) }

fn peer_returns_our_cookie(lab: &Lab, peer: Engine) {
    let cable = Cable::default().mode(Mode::Server);
    let (mut ours, mut peer, capture) =
        (lab.gateway(1, Ikeep), lab.gateway(2, peer), lab.capture());
    ours.connect(&peer.node, &cable);

    // The peer's own first request, sent again under other SPIs, leaves half-open SAs behind.
    ours.node.nft("table ip deaf { chain to { type filter hook input priority 0; ip saddr 192.0.2.2 drop; }; }");
    peer.connect(&ours.node, &cable.reversed());
    let request = capture.wait_for("its request", PATIENCE, |ike| {
        ike.is_request(Exchange::Init)
    });
    let crowd = lab.node(3, 0);
    let addresses = (100..200).map(|host| format!("addr add 192.0.2.{host}/24 dev eth0\n"));
    crowd.ip(&addresses.collect::<String>());
    let busy = (1..=2000u64).any(|spi| {
        let source = format!("192.0.2.{}:0", 100 + spi % 100);
        let socket = crowd.enter(|| UdpSocket::bind(source)).unwrap();
        let datagram = [&[0; 4], &spi.to_be_bytes()[..], &request.bytes[8..]].concat();
        socket.send_to(&datagram, request.destination).unwrap();
        lab::sleep(0.005);
        capture
            .seen()
            .ike
            .iter()
            .any(|ike| ike.notifies.contains(&COOKIE))
    });
    assert!(busy, "no cookie was ever asked for");

    ours.node.nft("delete table ip deaf");
    wait_until_clean(&ours, &peer, &cable);
    assert!(notified(&capture, 1, 2, COOKIE));
}

cases! { peer_returns_our_cookie, Options::alone();
    libreswan5(Libreswan5);
    soak:
    strongswan(Strongswan),
}

fn wrong_first_group_is_corrected(lab: &Lab, starter: Starter, groups: &str) {
    let (ike, esp) = (
        format!("aes128gcm16-prfsha256-{groups}"),
        format!("aes128gcm16-{groups}"),
    );
    let cable = Cable::default().starter(starter).proposals(&ike, &esp);
    let (mut ours, mut peer) = (lab.gateway(1, Ikeep), lab.gateway(2, Strongswan));
    let capture = lab.capture();
    ours.connect_both(&mut peer, &cable);
    wait_until_clean(&ours, &peer, &cable);

    let (initiator, responder) = if cable.starts() {
        (&ours, 2)
    } else {
        (&peer, 1)
    };
    assert!(notified(
        &capture,
        responder,
        initiator.node.number,
        INVALID_KE_PAYLOAD
    ));
    let answer = capture.wait_for("the answer", 0, |ike| ike.response && ike.group.is_some());
    assert_eq!(answer.group, Some(20));
    rekey(initiator, Kind::Child, &capture);
    wait_until_clean(&ours, &peer, &cable);
}

cases! { wrong_first_group_is_corrected, Options::default();
    ours(Starter::Local, "ecp384"),
    the_peers(Starter::Remote, "modp1024-ecp384"),
}

fn large_messages_go_in_fragments_both_ways(lab: &Lab, peer: Engine) {
    let cable = one_sided()
        .reversed()
        .proposals("aes256-sha512-modp4096", "aes256-sha512-modp4096");
    let (mut ours, mut peer) = (lab.gateway(1, Ikeep), Gateway::new(&lab.node(2, 1), peer));
    peer.charon_settings = "fragment_size = 300".into();
    peer.start();
    // Long IDs make the peer's IKE_AUTH request large. Our rekey request is large anyway.
    let id = |end: &str| format!("@{}", [end; 4].map(|label| label.repeat(60)).join("."));
    let mut our_end = cable.connections(&ours.node, &peer.node);
    let mut their_end = cable.reversed().connections(&peer.node, &ours.node);
    (our_end[0].local_id, our_end[0].remote_id) = (id("a"), id("b"));
    (their_end[0].local_id, their_end[0].remote_id) = (id("b"), id("a"));

    let capture = lab.capture();
    ours.add(&our_end);
    peer.add(&their_end);
    wait_until_clean(&ours, &peer, &cable);
    for starter in [&ours, &peer] {
        rekey(starter, Kind::Child, &capture);
        wait_until_clean(&ours, &peer, &cable);
    }
    for node in [1, 2] {
        capture.wait_for("a fragment", 0, |ike| ike.node == node && ike.fragment);
    }
}

cases! { large_messages_go_in_fragments_both_ways, Options::default();
    libreswan5(Libreswan5);
    soak:
    strongswan(Strongswan),
}

fn wide_subnets_are_narrowed(lab: &Lab, starter: Starter) {
    let cable = Cable::default().starter(starter);
    let (mut ours, mut peer) = (lab.gateway(1, Ikeep), lab.gateway(2, Strongswan));
    let (near, far) = (ours.node.clone(), peer.node.clone());
    let (initiator, responder, view) = match cable.starts() {
        true => (&mut ours, &mut peer, cable.clone()),
        false => (&mut peer, &mut ours, cable.reversed()),
    };
    responder.connect(&initiator.node, &view.reversed());
    let mut wide = view.connections(&initiator.node, &responder.node);
    wide[0].local_subnet = wide[0].local_subnet.replace("/24", "/16");
    wide[0].remote_subnet = wide[0].remote_subnet.replace("/24", "/16");
    initiator.add(&wide);
    near.wait_for_cable(&far, &cable, PATIENCE);

    let capture = lab.capture();
    let outside = near.probe(near.inner(1, Family::V4), &far, far.inner(1, Family::V4));
    assert_eq!(outside.lost(), 2);
    if cable.starts() {
        // What the peer cut off is still part of our connection.
        assert_we_leaked_nothing(&capture);
    }
    rekey(initiator, Kind::Child, &capture);
    assert!(near.reaches(&far, &cable));
}

cases! { wide_subnets_are_narrowed, Options::default();
    by_the_peer(Starter::Local),
    by_us(Starter::Remote),
}
