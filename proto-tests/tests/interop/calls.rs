//! What each of the gateway's calls does to a real tunnel.

use crate::support::{
    against_all, assert_we_leaked_nothing, cases, one_sided, tunnel, wait_until_clean,
};
use proto_tests::lab::Engine::{Ikeep, Libreswan4, Libreswan5};
use proto_tests::lab::{self, Cable, Engine, Exchange, Lab, Options, PATIENCE, Signal};

#[test]
fn traffic_alone_starts_a_routed_connection() {
    lab::run(|lab| {
        let cable = one_sided();
        let (ours, mut peer) = (lab.gateway(1, Ikeep), lab.gateway(2, Libreswan5));
        peer.connect(&ours.node, &cable.reversed());
        let (connection, capture) = (
            cable.connections(&ours.node, &peer.node).remove(0),
            lab.capture(),
        );
        ours.listen();
        let added = ours.whack(&connection.add_call(Ikeep));
        assert_eq!(
            added.trim(),
            format!("002 \"{}\": added IKEv2 connection", connection.name)
        );
        ours.whack(&format!("--route --name {}", connection.name));
        lab::sleep(2.0);
        capture.seen().assert_no_new_ike_sa();
        assert!(ours.traffic().is_empty());

        wait_until_clean(&ours, &peer, &cable);
        assert_we_leaked_nothing(&capture);
    });
}

#[test]
fn repeated_and_refused_calls_change_nothing() {
    lab::run(|lab| {
        let (ours, peer) = tunnel(lab, Ikeep, &one_sided());
        let (spis, policies) = (ours.node.spis(), ours.node.policies());
        let (pings, capture) = (ours.node.ping(&peer.node, 20), lab.capture());
        ours.reconnect();
        for flag in ["--no-such-flag", "--ikev1", "--rsasig", "--compress"] {
            let mut changed = ours.connections[0].clone();
            changed.cable.flags = flag.into();
            let refusal = ours.try_whack(&changed.add_call(Ikeep));
            assert!(
                !refusal.status.success() && refusal.text().contains(flag),
                "{refusal:?}"
            );
        }
        assert!(
            !ours
                .try_whack("--initiate --asynchronous --name unheard-of")
                .status
                .success()
        );
        for status in [
            "ipsec status",
            "ipsec --trafficstatus",
            "/usr/libexec/ipsec/whack --trafficstatus",
        ] {
            assert!(ours.run(status).contains(ours.name()), "{status}");
        }
        // `subctl diagnose` does this.
        let socket = peer
            .node
            .enter(|| std::net::UdpSocket::bind("0.0.0.0:0"))
            .unwrap();
        socket
            .send_to(b"not IKE, nor ESP", "192.0.2.1:4500")
            .unwrap();
        lab::sleep(1.0);

        pings.finish().assert_none_lost();
        assert_eq!((ours.node.spis(), ours.node.policies()), (spis, policies));
        assert!(capture.seen().ike.is_empty());
    });
}

#[test]
fn different_add_replaces_the_connection() {
    lab::run(|lab| {
        let (mut ours, mut peer) = tunnel(lab, Libreswan4, &one_sided());
        let other = one_sided().pairs(&[(1, 1)]);
        peer.connect(&ours.node, &other.reversed());
        let mut changed = other.connections(&ours.node, &peer.node);
        changed[0].name = ours.name().into();
        ours.add(&changed);

        wait_until_clean(&ours, &peer, &other);
        assert!(
            ours.node
                .policies()
                .iter()
                .all(|policy| policy.source != "10.1.0.0/24")
        );
        assert_eq!(ours.traffic().len(), 1);
    });
}

fn delete_tells_the_peer_and_removes_all(lab: &Lab, peer: Engine) {
    let (ours, peer) = tunnel(lab, peer, &one_sided().pairs(&[(0, 0), (1, 1)]));
    let (kept, capture) = (one_sided(), lab.capture());
    let pings = ours.node.ping(&peer.node, 20);
    ours.whack(&format!("--delete --name {}", ours.connections[1].name));
    assert_eq!(
        ours.traffic().into_keys().collect::<Vec<_>>(),
        [ours.name()]
    );
    wait_until_clean(&ours, &peer, &kept);
    pings.finish().assert_none_lost();

    ours.whack(&format!("--delete --name {}", ours.name()));
    ours.node.wait_for_children(&peer.node, 0);
    wait_until_no_policy(&ours);
    assert!(capture.seen().answered(1, Exchange::Informational) >= 2);
}

against_all!(
    delete_tells_the_peer_and_removes_all,
    Options::light(),
    costly
);

fn wait_until_no_policy(ours: &lab::Gateway) {
    lab::wait_until("its policies are gone", PATIENCE, || {
        ours.node
            .policies()
            .iter()
            .all(|policy| policy.reqid.is_none())
    });
}

fn peers_delete_keeps_the_policies(lab: &Lab, peer: Engine) {
    let (ours, peer) = tunnel(lab, peer, &one_sided());
    let (policies, capture) = (ours.node.policies(), lab.capture());
    let _pings = ours.node.ping(&peer.node, 20);
    peer.whack(&format!("--delete --name {}", peer.name()));
    ours.node.wait_for_children(&peer.node, 0);
    assert!(ours.traffic().is_empty());
    assert_eq!(ours.node.policies(), policies);

    peer.reconnect();
    wait_until_clean(&ours, &peer, &one_sided());
    assert_we_leaked_nothing(&capture);
}

cases! { peers_delete_keeps_the_policies, Options::light();
    libreswan5(Libreswan5);
    soak:
    libreswan4(Libreswan4),
}

#[test]
fn same_add_right_after_a_delete_costs_nothing() {
    Options::default().run(|lab| {
        let (ours, peer) = tunnel(lab, Ikeep, &Cable::default());
        let (spis, pings) = (peer.node.spis(), ours.node.ping(&peer.node, 10));
        ours.whack(&format!("--delete --name {}", ours.name()));
        assert!(ours.traffic().is_empty());
        ours.reconnect();
        lab::sleep(11.0);
        pings.finish().assert_none_lost();
        assert_eq!(peer.node.spis(), spis);
        assert!(ours.traffic().contains_key(ours.name()));
    });
}

fn pending_delete_is_completed(lab: &Lab, signal: Signal) {
    let (mut ours, peer) = tunnel(lab, Libreswan5, &one_sided());
    ours.whack(&format!("--delete --name {}", ours.name()));
    ours.stop(signal);
    if signal == Signal::SIGKILL {
        ours.start();
        assert!(ours.traffic().is_empty());
    }
    ours.node.wait_for_children(&peer.node, 0);
    wait_until_no_policy(&ours);
}

cases! { pending_delete_is_completed, Options::default();
    after_a_crash(Signal::SIGKILL);
    soak:
    before_sigterm(Signal::SIGTERM),
}
