//! Rekeys in both roles, under pings every 10 ms.

use crate::support::overtakers::{Delays, assert_only_overtakers_lost};
use crate::support::{Kind, against_all, cases, ike_sas, one_sided, rekey, skip_ahead};
use crate::support::{switches_early, tunnel, wait_until_clean};
use proto_tests::lab::{self, Engine, Lab, Options, PATIENCE, Signal};

fn peers_rekeys_after_crashes_lose_nothing(lab: &Lab, peer: Engine) {
    let (rounds, cable) = (lab::scale(4, 20), one_sided());
    let (mut ours, peer) = tunnel(lab, peer, &cable);
    let policies = ours.node.policies();
    let (pings, capture) = (ours.node.ping(&peer.node, 10), lab.capture());
    for _ in 0..rounds {
        for kind in [Kind::Ike, Kind::Child] {
            ours.restart(Signal::SIGKILL);
            rekey(&peer, kind, &capture);
        }
    }
    wait_until_clean(&ours, &peer, &cable);

    let loss = pings.finish();
    lab::figure(format!(
        "{rounds} child and IKE rekeys each by {}: {loss}",
        peer.engine.name()
    ));
    loss.assert_none_lost();
    capture.seen().assert_no_new_ike_sa();
    assert_eq!(ike_sas(&capture), rounds + 1);
    assert_eq!(ours.node.policies(), policies);
}

against_all!(
    peers_rekeys_after_crashes_lose_nothing,
    Options::default(),
    costly
);

fn our_rekeys_lose_no_more_than_the_peer_forces(lab: &Lab, peer: Engine) {
    let (rounds, cable) = (lab::scale(4, 20), one_sided());
    let (ours, peer) = tunnel(lab, peer, &cable);
    let capture = lab.capture();
    for kind in [Kind::Ike, Kind::Child] {
        let pings = ours.node.ping(&peer.node, 10);
        for _ in 0..rounds {
            rekey(&ours, kind, &capture);
            lab::sleep(0.3);
        }
        wait_until_clean(&ours, &peer, &cable);
        let loss = pings.finish();
        lab::figure(format!(
            "{rounds} {kind:?} rekeys against {}: {loss}",
            peer.engine.name()
        ));
        if kind == Kind::Child && switches_early(peer.engine) {
            assert_only_overtakers_lost(&loss, &capture, &Delays::default());
        } else {
            loss.assert_none_lost();
        }
    }
    capture.seen().assert_no_new_ike_sa();
    assert_eq!(ike_sas(&capture), rounds + 1);
}

against_all!(
    our_rekeys_lose_no_more_than_the_peer_forces,
    Options::default(),
    soak
);

fn encapsulated_rekeys_lose_nothing(lab: &Lab, peer: Engine) {
    let cable = one_sided().encapsulated(true);
    let (ours, peer) = tunnel(lab, peer, &cable);
    let (pings, capture) = (ours.node.ping(&peer.node, 10), lab.capture());
    rekey(&ours, Kind::Ike, &capture);
    rekey(&peer, Kind::Child, &capture);
    wait_until_clean(&ours, &peer, &cable);
    pings.finish().assert_none_lost();
    assert_eq!(capture.seen().plain_esp, 0);
}

cases! { encapsulated_rekeys_lose_nothing, Options::default();
    libreswan5(Engine::Libreswan5);
    soak:
    libreswan4(Engine::Libreswan4),
}

#[test]
fn lifetimes_start_rekeys() {
    Options::light().run(|lab| {
        let cable = one_sided().flags("--ipseclifetime 10 --ikelifetime 15");
        let (ours, peer) = tunnel(lab, Engine::Strongswan, &cable);
        let (pings, capture) = (ours.node.ping(&peer.node, 20), lab.capture());
        for _ in 0..2 {
            let spis = ours.node.spis();
            lab::wait_until("new SPIs", PATIENCE, || ours.node.spis().is_disjoint(&spis));
        }
        lab::wait_until("a new IKE SA is in use", PATIENCE, || {
            ike_sas(&capture) >= 2
        });
        pings.finish().assert_none_lost();
        capture.seen().assert_no_new_ike_sa();
    });
}

#[test]
fn rekeys_that_fell_due_while_down_run_on_resume() {
    Options::light().run(|lab| {
        let (mut ours, peer) = tunnel(lab, Engine::Strongswan, &one_sided());
        let (spis, pings, capture) = (
            ours.node.spis(),
            ours.node.ping(&peer.node, 20),
            lab.capture(),
        );
        // Past the default lifetime of eight hours, and short of the hard limit.
        skip_ahead(&mut ours, 8 * 3600 + 20 * 60);
        ours.restart(Signal::SIGKILL);
        lab::wait_until("both are rekeyed", PATIENCE, || {
            peer.log().contains("] rekeyed between") && ours.node.spis().is_disjoint(&spis)
        });
        pings.finish().assert_none_lost();
        capture.seen().assert_no_new_ike_sa();
    });
}

#[test]
fn packet_count_starts_a_rekey() {
    Options::light().run(|lab| {
        let mut peer = lab.gateway(2, Engine::Strongswan);
        let mut ours = lab::Gateway::new(&lab.node(1, 1), Engine::Ikeep);
        peer.connect(&ours.node, &one_sided().reversed());
        let config = r#"[tunnels.counted]
            peer = "192.0.2.2"
            local_subnets = ["10.1.0.0/24"]
            remote_subnets = ["10.2.0.0/24"]
            psk_file = "counted.psk"
            rekey_packets = 1000"#;
        ours.pod.write("/etc/ikeep/counted.psk", lab::PSK);
        ours.pod.write("/etc/ikeep/ikeep.toml", config);
        ours.command = "ikeep run".into();
        ours.start();
        let spis = wait_until_clean(&ours, &peer, &one_sided());

        let pings = ours.node.ping(&peer.node, 10);
        lab::wait_until("new SPIs", PATIENCE, || ours.node.spis().is_disjoint(&spis));
        let loss = pings.finish();
        loss.assert_none_lost();
        assert!(loss.outbound.sent > 500, "too early: {loss}");
    });
}
