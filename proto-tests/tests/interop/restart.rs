//! The promise: ikeep stops and starts, and the same SAs carry on.

use crate::support::{cases, ike_sas, one_sided, tunnel, wait_until_clean};
use proto_tests::lab::Engine::{Ikeep, Libreswan4, Libreswan5, Strongswan};
use proto_tests::lab::Signal::{SIGKILL, SIGTERM};
use proto_tests::lab::{self, Cable, Engine, Exchange, Lab, Mode, Options, PATIENCE, Signal};

fn plain_esp_loses_nothing(lab: &Lab, peer: Engine, signal: Signal) {
    // Both ends initiate, as gateways do. Only the peer is quick to probe.
    let cable = Cable::default();
    let (mut ours, mut peer) = (lab.gateway(1, Ikeep), lab.gateway(2, peer));
    let (near, far) = (ours.node.clone(), peer.node.clone());
    std::thread::scope(|scope| {
        scope.spawn(|| peer.connect(&near, &cable.reversed().dpd_delay(5)));
        ours.connect(&far, &cable);
    });
    let spis = wait_until_clean(&ours, &peer, &cable);
    let policies = near.policies();

    let (pings, capture) = (near.ping(&far, 20), lab.capture());
    ours.stop(signal);
    lab::sleep(10.0);
    ours.start();
    assert!(
        ours.traffic().contains_key(ours.name()),
        "the first status lists it"
    );
    ours.reconnect();
    lab::sleep(2.0);
    pings.finish().assert_none_lost();
    assert_eq!(
        (far.spis(), near.spis(), near.policies()),
        (spis.clone(), spis.clone(), policies)
    );

    // A spare IKE SA from the crossed start may have lasted until the resume, but no longer.
    let since_resume = lab.capture();
    let answered = capture.seen().answered(2, Exchange::Informational);
    lab::wait_until("the peer's probe is answered", PATIENCE, || {
        capture.seen().answered(2, Exchange::Informational) > answered
    });
    let another = one_sided().pairs(&[(1, 1)]);
    ours.connect_both(&mut peer, &another);
    assert!(near.wait_for_children(&far, 2).is_superset(&spis));
    near.wait_for_cable(&far, &another, PATIENCE);
    capture.seen().assert_no_new_ike_sa();
    capture.seen().assert_no_cleartext();
    assert_eq!(ike_sas(&since_resume), 1);
}

cases! { plain_esp_loses_nothing, Options::light();
    libreswan5_sigterm(Libreswan5, SIGTERM),
    strongswan_sigkill(Strongswan, SIGKILL);
    soak:
    libreswan4_sigkill(Libreswan4, SIGKILL),
    ikeep_sigkill(Ikeep, SIGKILL),
    libreswan4_sigterm(Libreswan4, SIGTERM),
    libreswan5_sigkill(Libreswan5, SIGKILL),
    ikeep_sigterm(Ikeep, SIGTERM),
}

fn encapsulated_esp_flows_before_any_call(lab: &Lab, peer: Engine, signal: Signal, mode: Mode) {
    let cable = Cable::default().mode(mode).encapsulated(true);
    let (mut ours, peer) = tunnel(lab, peer, &cable);
    let (spis, capture) = (peer.node.spis(), lab.capture());
    let through_the_gap = ours.node.ping(&peer.node, 20);
    ours.stop(signal);
    lab::sleep(10.0);
    ours.start();
    // The control socket is there: from here on nothing may be lost.
    let pings = ours.node.ping(&peer.node, 20);
    lab::sleep(1.0);
    ours.reconnect();
    lab::sleep(1.0);

    pings.finish().assert_none_lost();
    assert!(
        through_the_gap.finish().outbound.lost.is_empty(),
        "sending needs no daemon"
    );
    assert_eq!(peer.node.spis(), spis);
    capture.seen().assert_no_new_ike_sa();
    capture.seen().assert_no_cleartext();
}

cases! { encapsulated_esp_flows_before_any_call, Options::light();
    libreswan4_sigkill_server(Libreswan4, SIGKILL, Mode::Server),
    libreswan5_sigterm_client(Libreswan5, SIGTERM, Mode::Client),
    ikeep_sigkill(Ikeep, SIGKILL, Mode::Bidirectional);
    soak:
    libreswan4_sigterm(Libreswan4, SIGTERM, Mode::Bidirectional),
    libreswan5_sigkill(Libreswan5, SIGKILL, Mode::Bidirectional),
}

#[test]
fn sigterm_ends_it_at_once_and_in_silence() {
    lab::run(|lab| {
        let (mut ours, peer) = tunnel(lab, Ikeep, &one_sided());
        let (spis, policies, capture) = (ours.node.spis(), ours.node.policies(), lab.capture());
        assert!(ours.stop(SIGTERM).success());
        assert_eq!((ours.node.spis(), ours.node.policies()), (spis, policies));
        assert!(ours.node.reaches(&peer.node, &one_sided()));
        assert!(capture.seen().ike.is_empty());
    });
}
