//! The state changes hands, and has one owner at a time.

use super::{AS_INIT, Standby, Witness, cable, delete_pod, freezable_tunnel, guarded_tunnel};
use super::{resume, signal_init, wait_for_log};
use crate::support::{Kind, cases, rekey, tunnel, wait_until_clean};
use proto_tests::lab::Engine::{Ikeep, Libreswan4, Libreswan5};
use proto_tests::lab::Signal::{SIGCONT, SIGKILL, SIGSTOP, SIGTERM};
use proto_tests::lab::{self, Engine, Exchange, Gateway, Lab, Options, Pod};
use std::fs;

fn crash_loop_and_upgrades(lab: &Lab, peer: Engine, encapsulated: bool) {
    let (mut ours, peer, mut standby) = guarded_tunnel(lab, peer, &cable(encapsulated));
    let mut witness = Witness::new(lab, &ours, &peer);
    let mut random = fastrand::Rng::with_seed(1);
    delete_pod(&mut ours, SIGKILL);
    for _ in 0..50 {
        ours.start();
        // From before the standby has yielded until after the resume.
        lab::sleep(random.f64().powi(2) * 0.2);
        delete_pod(&mut ours, SIGKILL);
    }
    resume(&mut ours);

    // The standby restarts alone.
    standby.process.stop(SIGKILL);
    standby = Standby::start(&ours.node, "restarted");
    // Both are upgraded, and the standby's rolling update falls into the gateway's outage.
    delete_pod(&mut ours, SIGTERM);
    standby.wait_for_takeover(1);
    let upgraded = Standby::start(&ours.node, "upgraded");
    assert!(
        upgraded
            .pod
            .command("ikeep status")
            .ok()
            .contains(ours.name())
    );
    assert!(!upgraded.log().contains("standing in"));
    assert!(standby.process.stop(SIGTERM).success());
    upgraded.wait_for_takeover(1);
    witness.rekey(&peer);
    resume(&mut ours);
    witness.saw_nothing();
}

cases! { crash_loop_and_upgrades, Options::default();
    libreswan5_plain(Libreswan5, false);
    soak:
    libreswan4_encapsulated(Libreswan4, true),
}

fn a_frozen_owner_is_waited_for(lab: &Lab, peer: Engine, encapsulated: bool) {
    let (mut ours, peer, standby) = freezable_tunnel(lab, peer, &cable(encapsulated));
    let mut witness = Witness::new(lab, &ours, &peer);
    delete_pod(&mut ours, SIGKILL);
    standby.wait_for_takeover(1);
    signal_init(&standby, SIGSTOP);
    ours.command = format!("{AS_INIT} {}", ours.command);
    ours.start();
    wait_for_log(&ours, "waiting for the ikeep process that has the state");
    assert!(ours.try_whack("--listen").text().contains("waiting for"));
    signal_init(&standby, SIGCONT);
    wait_for_log(&ours, "resumed the state");
    ours.reconnect();

    // Now the primary is the one that freezes, and the next pod's primary starts beside it.
    signal_init(ours.daemon(), SIGSTOP);
    let next = Pod::new(&ours.node, Ikeep).command("pluto").spawn("next");
    lab::wait_until("the next primary says why it waits", lab::PATIENCE, || {
        next.log().contains("waiting for another ikeep daemon")
    });
    signal_init(ours.daemon(), SIGCONT);
    witness.rekey(&peer);
    assert!(!next.log().contains("resumed"));
    assert_eq!(standby.log().matches("standing in").count(), 1);
    signal_init(ours.daemon(), SIGTERM);
    lab::wait_until("the next primary resumes", lab::PATIENCE, || {
        next.log().contains("resumed the state")
    });
    witness.saw_nothing();
}

cases! { a_frozen_owner_is_waited_for, Options::light();
    libreswan5_encapsulated(Libreswan5, true);
    soak:
    libreswan4_plain(Libreswan4, false),
}

#[test]
fn a_standby_in_the_gateways_container_covers_leader_election() {
    Options::light().run(|lab| {
        let (mut ours, peer) = tunnel(lab, Ikeep, &cable(true));
        ours.stop(SIGKILL);
        let first = Standby::run(ours.pod.clone(), "", "first");
        first.wait_for_takeover(1);
        let mut witness = Witness::new(lab, &ours, &peer);
        witness.rekey(&peer);
        resume(&mut ours);
        // It takes over for a moment when the gateway dies, and then dies with the container.
        ours.stop(SIGKILL);
        first.wait_for_takeover(2);
        witness.saw_nothing();
        drop(first);
        resume(&mut ours);
    });
}

#[test]
fn a_standby_with_no_volume_rescues_the_state_of_a_deleted_pod() {
    Options::light().run(|lab| {
        let (mut ours, peer) = tunnel(lab, Ikeep, &cable(true));
        let standby = Standby::run(Pod::new(&ours.node, Ikeep), "", "standby");
        let mut witness = Witness::new(lab, &ours, &peer);
        ours.stop(SIGKILL);
        standby.wait_for_takeover(1);
        fs::remove_dir_all(ours.pod.path("/dev/shm/ikeep")).unwrap();
        ours.new_pod();
        resume(&mut ours);
        witness.rekey(&peer);
        witness.saw_nothing();
    });
}

#[test]
fn a_directory_that_was_left_is_never_resumed() {
    Options::light().run(|lab| {
        let cable = cable(false);
        let (mut ours, peer) = tunnel(lab, Libreswan5, &cable);
        ours.run("cp -a /dev/shm/ikeep /etc/ipsec.d/copy");
        let standby = Standby::start(&ours.node, "standby");
        wait_for_log(&ours, "moved the state");
        let capture = lab.capture();
        rekey(&peer, Kind::Child, &capture);
        let old = capture.seen().ike[0].spis;
        drop(standby);
        ours.stop(SIGKILL);

        ours.run("cp -aT /etc/ipsec.d/copy /dev/shm/ikeep");
        let capture = lab.capture();
        ours.start();
        assert!(ours.traffic().is_empty());
        wait_for_log(&ours, "discarding the state in /dev/shm/ikeep");
        ours.reconnect();
        capture.wait_for("a new IKE SA", lab::PATIENCE, |it| {
            it.is_response(Exchange::Auth)
        });
        ours.node.wait_for_cable(&peer.node, &cable, lab::PATIENCE);
        assert!((capture.seen().ike.iter()).all(|it| it.node != 1 || it.spis != old));
    });
}

#[test]
fn state_of_a_later_version_is_left_alone_and_its_ports_are_held() {
    Options::light().run(|lab| {
        let (cable, node) = (cable(true), lab.node(1, 2));
        let (mut ours, mut peer) = (Gateway::new(&node, Ikeep), lab.gateway(2, Ikeep));
        ours.env
            .push(("IKEEP_STATE_DIR".into(), "/host/state".into()));
        ours.start();
        ours.connect_both(&mut peer, &cable);
        wait_until_clean(&ours, &peer, &cable);
        ours.stop(SIGKILL);
        let path = node.host_path().join("state/manifest");
        let text = fs::read_to_string(&path).unwrap();
        let json = text
            .lines()
            .next()
            .unwrap()
            .replace(r#""formats":[1,"#, r#""formats":[2,"#);
        let checksum = crc32fast::hash(json.as_bytes());
        fs::write(path, format!("{json}\n{checksum:08x}\n")).unwrap();

        let listing = || ours.pod.command("sh -c").arg("cksum /host/state/*").ok();
        let before = listing();
        let standby = Standby::start(&node, "standby");
        standby.wait_for("only its ports are held", 1);
        assert!(node.reaches(&peer.node, &cable));
        assert_eq!(listing(), before);
    });
}
