//! Peers that reboot, fall silent or are not there yet.

use crate::support::{against_all, assert_we_leaked_nothing, one_sided, tunnel, wait_until_clean};
use proto_tests::lab::{self, Cable, Engine, Gateway, Lab, Mode, Options, Signal};

fn silently_rebooted_peer_is_reached_again(lab: &Lab, peer: Engine) {
    // After its reboot the peer only waits, so it is for us to notice.
    let cable = one_sided().dpd_delay(lab::scale(10, 30));
    let (ours, mut peer) = tunnel(lab, peer, &cable);
    let (_pings, capture) = (ours.node.ping(&peer.node, 20), lab.capture());
    let crash = std::time::Instant::now();
    peer.stop(Signal::SIGKILL);
    peer.node.ip("xfrm state flush\nxfrm policy flush");
    peer.new_pod();
    peer.start();
    peer.reconnect();

    ours.node
        .wait_for_cable(&peer.node, &cable, 2 * lab::PATIENCE);
    let (took, delay) = (crash.elapsed().as_secs_f64(), cable.dpd_delay);
    lab::figure(format!(
        "{} rebooted, dpddelay {delay}: back in {took:.1} s",
        peer.engine.name()
    ));
    assert!(took <= f64::from(delay) + 15.0);
    assert_we_leaked_nothing(&capture);
    wait_until_clean(&ours, &peer, &cable);
}

against_all!(
    silently_rebooted_peer_is_reached_again,
    Options::default(),
    costly
);

/// A tunnel on which only our end is quick to probe.
fn impatient_tunnel(lab: &Lab) -> (Gateway, Gateway) {
    let (mut ours, mut peer) = (
        lab.gateway(1, Engine::Ikeep),
        lab.gateway(2, Engine::Libreswan5),
    );
    peer.connect(&ours.node, &one_sided().reversed().dpd_delay(3600));
    ours.connect(&peer.node, &one_sided().dpd_delay(3));
    wait_until_clean(&ours, &peer, &one_sided());
    (ours, peer)
}

#[test]
fn partition_is_waited_out_on_the_same_sas() {
    Options::light().run(|lab| {
        let (ours, peer) = impatient_tunnel(lab);
        let (spis, capture) = (ours.node.spis(), lab.capture());
        let _pings = ours.node.ping(&peer.node, 200);
        peer.node.unplug();
        lab::sleep(45.0);
        assert!(ours.traffic().contains_key(ours.name()));
        lab::wait_until("it leaves the status", lab::PATIENCE, || {
            ours.traffic().is_empty()
        });
        assert_eq!(ours.node.spis(), spis);

        peer.node.plug();
        lab::wait_until("it is listed again", lab::PATIENCE, || {
            !ours.traffic().is_empty()
        });
        lab::sleep(5.0);
        assert_eq!(wait_until_clean(&ours, &peer, &one_sided()), spis);
        capture.seen().assert_no_cleartext();
    });
}

#[test]
#[ignore = "takes seven minutes: `make soak` runs it"]
fn long_silence_removes_the_sas_but_not_the_policies() {
    Options::light().limit(900).run(|lab| {
        let (ours, peer) = impatient_tunnel(lab);
        let (policies, capture) = (ours.node.policies(), lab.capture());
        let _pings = ours.node.ping(&peer.node, 200);
        peer.node.unplug();
        lab::sleep(340.0);
        assert_eq!(ours.node.sas().len(), 2);
        lab::wait_until("the SAs go", lab::PATIENCE, || ours.node.sas().is_empty());
        assert_eq!(ours.node.policies(), policies);

        peer.node.plug();
        ours.node
            .wait_for_cable(&peer.node, &one_sided(), 2 * lab::PATIENCE);
        assert_we_leaked_nothing(&capture);
    });
}

#[test]
#[ignore = "for `make soak`"]
fn load_balancer_that_forwards_late_is_waited_for() {
    Options::light().run(|lab| {
        let cable = Cable::default().mode(Mode::Client).encapsulated(true);
        let (node, mut balancer) = lab.node_behind_nat(2, 1);
        let mut ours = lab.gateway(1, Engine::Ikeep);
        let mut peer = Gateway::started(&node, Engine::Libreswan5);
        let capture = lab.capture();
        ours.connect_both(&mut peer, &cable);
        let _pings = ours.node.ping(&node, 500);
        // Even the short wait outlasts the retransmissions of one request.
        let wait = lab::scale(70.0, 300.0);
        lab::sleep(wait);
        assert!(ours.traffic().is_empty());

        balancer.forward(4500, 4500);
        let took = ours.node.wait_for_cable(&node, &cable, lab::PATIENCE);
        lab::figure(format!(
            "forwarding began after {wait} s: up {took:.1?} later"
        ));
        assert_we_leaked_nothing(&capture);
    });
}
