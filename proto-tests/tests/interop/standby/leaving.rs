//! Coming from Libreswan, going back to it, and leaving the node as it was found.

use super::{Standby, cable, delete_pod, guarded_tunnel, port_is_taken, resume};
use crate::support::overtakers::{Delays, assert_only_overtakers_lost};
use crate::support::{cases, clock_ahead, wait_until_clean};
use proto_tests::lab::Engine::{Ikeep, Libreswan4, Libreswan5};
use proto_tests::lab::Signal::{SIGKILL, SIGTERM};
use proto_tests::lab::{self, Engine, Gateway, Lab, Node, Options, PATIENCE, Pod};
use std::fs;

fn tables(node: &Node) -> Vec<String> {
    let text = node.ip("xfrm state\nxfrm policy list nosock");
    let mut lines: Vec<_> = text.lines().map(str::to_owned).collect();
    lines.sort();
    lines
}

/// Both ends start out with one version, since 4.10 and 5.2 cannot agree on a child.
fn takes_over_from_pluto(lab: &Lab, version: Engine) {
    let cable = cable(false);
    let (mut pluto, peer) = lab.pair(version, version, &cable);
    let (old, capture) = (pluto.node.spis(), lab.capture());
    let pings = pluto.node.ping(&peer.node, 20);
    pluto.stop(SIGKILL);
    let mut ours = Gateway::started(&pluto.node, Ikeep);
    ours.connect(&peer.node, &cable);
    lab::wait_until("ikeep's own SAs are up", PATIENCE, || {
        ours.traffic().len() == 2
    });
    lab::wait_until("Pluto's SAs are gone", 15, || {
        ours.node.spis().is_disjoint(&old)
    });
    assert!(ours.node.reaches(&peer.node, &cable));

    // The peer sends on the new SA before its answer is out, and nothing can receive that.
    let loss = pings.finish();
    lab::figure(format_args!(
        "{} of {} pings lost",
        loss.lost(),
        loss.sent()
    ));
    assert_only_overtakers_lost(&loss, &capture, &Delays::default());
    capture.seen().assert_no_cleartext();
}

cases! { takes_over_from_pluto, Options::default();
    libreswan5(Libreswan5);
    soak:
    libreswan4(Libreswan4),
}

#[test]
fn libreswan_can_come_back_beside_the_standby() {
    Options::light().run(|lab| {
        let cable = cable(true);
        let (mut ours, peer, mut standby) = guarded_tunnel(lab, Libreswan5, &cable);
        delete_pod(&mut ours, SIGTERM);
        standby.pod.command("ikeep cleanup").ok();
        assert!(!port_is_taken(&ours.node));
        let mut pluto = Gateway::started(&ours.node, Libreswan5);
        pluto.connect(&peer.node, &cable);
        wait_until_clean(&pluto, &peer, &cable);

        let before = (pluto.node.spis(), pluto.node.policies());
        standby.process.stop(SIGTERM);
        let standby = Standby::start(&ours.node, "restarted");
        standby.pod.command("ikeep cleanup").ok();
        assert_eq!((pluto.node.spis(), pluto.node.policies()), before);
        assert!(pluto.node.reaches(&peer.node, &cable));
    });
}

#[derive(Clone, Copy, PartialEq)]
enum Running {
    Both,
    Standby,
    Nothing,
}

fn cleanup_removes_only_its_own(lab: &Lab, running: Running) {
    let (cable, node) = (cable(true), lab.node(1, 2));
    // Another program's tunnel, with the same far gateway, and its marked twin of ours.
    let ends = "src 192.0.2.1 dst 192.0.2.2 proto esp";
    let cipher = format!(
        "mode tunnel aead rfc4106(gcm(aes)) 0x{} 128",
        "ab".repeat(20)
    );
    node.ip(&format!(
        "xfrm state add src 192.0.2.1 dst 192.0.2.9 proto esp spi 0x1001 reqid 7 {cipher}
         xfrm state add {ends} spi 0x1002 reqid 8 {cipher}
         xfrm state add {ends} spi 0x1003 reqid 9 mark 5 {cipher}
         xfrm policy add src 172.16.0.0/24 dst 172.17.0.0/24 dir out tmpl {ends} reqid 8 mode tunnel
         xfrm policy add src 10.1.0.0/24 dst 10.2.0.0/24 dir out mark 5 tmpl {ends} reqid 9 mode tunnel
         xfrm policy add src 172.18.0.0/24 dst 172.19.0.0/24 dir in action block"
    ));
    let foreign = tables(&node);
    let mut standby = Standby::start(&node, "standby");
    let (mut ours, mut peer) = (Gateway::started(&node, Ikeep), lab.gateway(2, Ikeep));
    ours.connect_both(&mut peer, &cable);
    node.wait_for_cable(&peer.node, &cable, PATIENCE);
    delete_pod(&mut ours, SIGKILL);
    resume(&mut ours);

    if running == Running::Nothing {
        standby.process.stop(SIGTERM);
    }
    if running != Running::Both {
        delete_pod(&mut ours, SIGTERM);
    }
    let mut cleanup = Pod::new(&node, Ikeep).command("ikeep cleanup");
    if running == Running::Nothing {
        cleanup = cleanup.env("IKEEP_STATE_DIR", "/host/state");
    }
    cleanup.ok();
    assert_eq!(tables(&node), foreign);
    assert!(!port_is_taken(&node));
    assert_eq!(
        fs::read_dir(node.host_path().join("state"))
            .unwrap()
            .count(),
        0
    );
    lab::wait_until("the peer was told", PATIENCE, || {
        peer.node.spis().is_empty()
    });

    if running == Running::Both {
        ours.reconnect();
        node.wait_for_cable(&peer.node, &cable, PATIENCE);
        delete_pod(&mut ours, SIGKILL);
        resume(&mut ours);
    }
}

cases! { cleanup_removes_only_its_own, Options::light();
    with_a_primary(Running::Both),
    with_only_a_standby(Running::Standby),
    with_nothing_running(Running::Nothing),
}

#[test]
fn after_15_minutes_without_a_primary_the_standby_leaves() {
    Options::light().run(|lab| {
        let cable = cable(true);
        let (mut ours, peer, standby) = guarded_tunnel(lab, Ikeep, &cable);
        delete_pod(&mut ours, SIGKILL);
        standby.wait_for_takeover(1);
        drop(standby);
        let later = |minutes: u32| {
            let prefix = clock_ahead(minutes * 60) + " env IKEEP_STATE_DIR=/host/state";
            Standby::run(
                Pod::new(&ours.node, Ikeep),
                &prefix,
                &format!("minute{minutes}"),
            )
        };
        let standby = later(13);
        standby.wait_for_takeover(1);
        assert!(ours.node.reaches(&peer.node, &cable));
        drop(standby);

        let standby = later(15);
        standby.wait_for("removed all tunnels", 1);
        lab::wait_until("the port is free", PATIENCE, || !port_is_taken(&ours.node));
        assert_eq!(tables(&ours.node), [""; 0]);
    });
}
