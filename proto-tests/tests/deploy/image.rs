//! The image, as the gateway's pod and the standby's, against Libreswan.

use crate::podman::{Container, Podman};
use proto_tests::lab::Engine::{Ikeep, Libreswan4, Libreswan5};
use proto_tests::lab::Signal::{SIGKILL, SIGTERM};
use proto_tests::lab::{
    self, Cable, Engine, Exchange, Gateway, Lab, Node, Options, PATIENCE, PSK, Signal, Starter,
};
use std::fs;
use std::time::Instant;

/// Libreswan gives up a minute after a probe, and here it probes every 2 s.
const OUTAGE_SECONDS: f64 = 72.0;
/// What operators before 0.19 put in the pod. Later ones leave it to the image.
const OLD_COMMAND: &[&str] = &["submariner.sh"];

/// A node with the image on it, and the far end of its cable.
struct Site {
    node: Node,
    podman: Podman,
    peer: Gateway,
    cable: Cable,
}

impl Site {
    fn new(lab: &Lab, engine: Engine, encapsulated: bool) -> Self {
        let cable = Cable::default().starter(Starter::Local);
        let cable = cable.pairs(&[(0, 0), (1, 1)]).encapsulated(encapsulated);
        let (node, mut peer) = (lab.node(1, 2), lab.gateway(2, engine));
        peer.connect(&node, &cable.reversed().dpd_delay(2));
        Self {
            podman: Podman::on(&node),
            node,
            peer,
            cable,
        }
    }

    /// A container of the gateway's pod, as the operator defines it. It does not lead yet.
    fn gateway(&self, pod: &str, name: &str, command: &[&str]) -> Container {
        let mut calls = vec!["--listen".to_owned()];
        for connection in self.cable.connections(&self.node, &self.peer.node) {
            calls.extend([
                connection.add_call(Ikeep),
                format!("--route --name {}", connection.name),
                format!("--initiate --asynchronous --name {}", connection.name),
            ]);
        }
        let options = [
            "--privileged".into(),
            self.podman.volume(pod, "/etc/ipsec.d"),
            self.podman.volume(&format!("{pod}/shm"), "/dev/shm"),
            format!("--env=CE_IPSEC_PSK={PSK}"),
            format!("--env=WHACK_CALLS={}", calls.join("\n")),
        ];
        let mut container = self.podman.run(name, &options, command);
        container.wait_for("standing by");
        container
    }

    /// Lets it win the election. Returns how many tunnels its first status listed.
    fn lead(&self, pod: &str, container: &mut Container) -> usize {
        fs::write(self.podman.on_node(pod).join("lead"), "").unwrap();
        container.wait_for("the gateway has made its calls");
        (self.node).wait_for_cable(&self.peer.node, &self.cable, PATIENCE);
        container.log().matches("inBytes=").count()
    }
}

fn outage(lab: &Lab, engine: Engine, encapsulated: bool, signal: Signal) {
    let site = Site::new(lab, engine, encapsulated);
    let (podman, far) = (&site.podman, &site.peer.node);
    let mut old_standby = podman.standby("standby-1");
    let mut gateway = site.gateway("pod-1", "gateway-1", &[]);
    site.lead("pod-1", &mut gateway);
    let spis = site.node.wait_for_children(far, 2);

    let (pings, capture) = (site.node.ping(far, 20), lab.capture());
    podman.stop(gateway, signal);
    let stopped = Instant::now();
    fs::remove_dir_all(podman.on_node("pod-1")).unwrap();
    old_standby.wait_for("resumed the state");
    // A rolling update, at the worst of times.
    let mut standby = podman.standby("standby-2");
    podman.stop(old_standby, SIGTERM);
    standby.wait_for("resumed the state");
    lab::sleep((OUTAGE_SECONDS - stopped.elapsed().as_secs_f64()).max(0.0));
    assert!(capture.seen().answered(2, Exchange::Informational) > 2);

    let mut gateway = site.gateway("pod-2", "gateway-2", &[]);
    let down = stopped.elapsed().as_secs();
    assert_eq!(site.lead("pod-2", &mut gateway), 2);
    let loss = pings.finish();
    loss.assert_none_lost();
    assert_eq!(far.spis(), spis);
    capture.seen().assert_no_new_ike_sa();
    capture.seen().assert_no_cleartext();
    lab::figure(format_args!(
        "{engine:?}, encapsulated {encapsulated}, {signal}, {down} s down: 0 of {} pings lost",
        loss.sent()
    ));

    // The first steps of rolling back.
    podman.stop(gateway, SIGTERM);
    let cleanup = podman.exec(&standby, "ikeep cleanup");
    assert!(cleanup.status.success(), "{}", cleanup.text());
    assert_eq!(site.node.ip("xfrm state\nxfrm policy list nosock"), "");
    assert_eq!(site.node.command("ss -Hnua").ok(), "");
}

fn run(scenario: impl FnOnce(&Lab)) {
    Options::default().limit(900).run(scenario);
}

#[test]
fn outage_with_libreswan4_plain() {
    run(|lab| outage(lab, Libreswan4, false, SIGTERM));
}

#[test]
fn outage_with_libreswan4_encapsulated() {
    run(|lab| outage(lab, Libreswan4, true, SIGKILL));
}

#[test]
fn outage_with_libreswan5_plain() {
    run(|lab| outage(lab, Libreswan5, false, SIGKILL));
}

#[test]
fn outage_with_libreswan5_encapsulated() {
    run(|lab| outage(lab, Libreswan5, true, SIGTERM));
}

#[test]
fn without_the_daemon_set_the_entrypoint_covers_the_election() {
    run(|lab| {
        let site = Site::new(lab, Libreswan5, true);
        let far = &site.peer.node;
        let mut gateway = site.gateway("pod", "gateway-1", OLD_COMMAND);
        site.lead("pod", &mut gateway);
        let spis = site.node.wait_for_children(far, 2);
        site.podman.stop(gateway, SIGKILL);

        let mut gateway = site.gateway("pod", "gateway-2", OLD_COMMAND);
        let (pings, capture) = (site.node.ping(far, 20), lab.capture());
        site.peer.rekey_ike(site.peer.name());
        lab::wait_until("the standby answers the rekey", PATIENCE, || {
            capture.seen().answered(2, Exchange::CreateChild) > 0
        });
        assert_eq!(site.lead("pod", &mut gateway), 2);
        pings.finish().assert_none_lost();
        assert_eq!(far.spis(), spis);
        capture.seen().assert_no_new_ike_sa();
    });
}
