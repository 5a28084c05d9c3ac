//! A PSK that changes under a running tunnel.

use crate::support::overtakers::{Delays, assert_only_overtakers_lost};
use crate::support::{against_all, assert_we_leaked_nothing, one_sided, skip_ahead};
use crate::support::{tunnel, wait_until_clean};
use proto_tests::lab::{self, Engine, Exchange, Gateway, Lab, Options, PATIENCE, Signal};

fn rotate(gateway: &mut Gateway) {
    gateway.psk = "YSBzZWNvbmQga2V5LCB0byB3aGljaCBib3RoIGVuZHMgbW92ZSwgb25lIGJ5IG9uZQ==".into();
    gateway.write_secrets();
    gateway.listen();
}

fn tunnel_is_replaced_once_both_ends_have_the_new_key(lab: &Lab, peer: Engine) {
    let (mut ours, mut peer) = tunnel(lab, peer, &one_sided());
    let (spis, capture) = (ours.node.spis(), lab.capture());
    let pings = ours.node.ping(&peer.node, 20);
    rotate(&mut ours);
    ours.restart(Signal::SIGKILL);
    capture.wait_for("the new key is tried", PATIENCE, |ike| {
        ike.is_response(Exchange::Auth)
    });
    lab::sleep(2.0);
    pings.finish().assert_none_lost();
    assert_eq!(peer.node.spis(), spis);

    let pings = ours.node.ping(&peer.node, 20);
    rotate(&mut peer);
    lab::wait_until("the old SAs are gone", 2 * PATIENCE, || {
        ours.node.spis().is_disjoint(&spis)
    });
    wait_until_clean(&ours, &peer, &one_sided());
    let loss = pings.finish();
    lab::figure(format!(
        "PSK rotation against {}: {loss}",
        peer.engine.name()
    ));
    // Every other daemon sends on the child of an IKE_AUTH ahead of its answer.
    match peer.engine {
        Engine::Ikeep => loss.assert_none_lost(),
        _ => assert_only_overtakers_lost(&loss, &capture, &Delays::default()),
    }
    capture.seen().assert_no_cleartext();
}

against_all!(
    tunnel_is_replaced_once_both_ends_have_the_new_key,
    Options::light(),
    costly
);

#[test]
fn peer_that_keeps_the_old_key_is_evicted_after_an_hour() {
    Options::light().run(|lab| {
        let (mut ours, peer) = tunnel(lab, Engine::Libreswan5, &one_sided());
        let (spis, policies, capture) = (ours.node.spis(), ours.node.policies(), lab.capture());
        let _pings = ours.node.ping(&peer.node, 100);
        rotate(&mut ours);

        let pluto = ours.command.clone();
        skip_ahead(&mut ours, 55 * 60);
        ours.restart(Signal::SIGKILL);
        lab::sleep(2.0);
        assert_eq!(ours.node.spis(), spis);

        ours.command = pluto;
        skip_ahead(&mut ours, 60 * 60);
        ours.restart(Signal::SIGKILL);
        ours.node.wait_for_children(&peer.node, 0);
        assert_eq!(ours.node.policies(), policies);
        assert_we_leaked_nothing(&capture);
    });
}

#[test]
fn secrets_file_caught_empty_is_no_change() {
    Options::light().run(|lab| {
        let (ours, peer) = tunnel(lab, Engine::Ikeep, &one_sided());
        let capture = lab.capture();
        ours.pod.write("/etc/ipsec.d/submariner.secrets", "");
        ours.listen();
        lab::sleep(2.0);
        ours.write_secrets();
        ours.listen();
        lab::sleep(2.0);
        assert!(capture.seen().ike.is_empty());
        assert!(ours.node.reaches(&peer.node, &one_sided()));
    });
}
