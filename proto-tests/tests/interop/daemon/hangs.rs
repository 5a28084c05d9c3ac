//! The owner of the state hangs while Libreswan probes it.

use crate::standby::{Standby, Witness, cable};
use crate::support::{cases, wait_for_log, wait_until_clean};
use proto_tests::lab::Engine::{Ikeep, Libreswan5};
use proto_tests::lab::Signal::{SIGKILL, SIGSTOP};
use proto_tests::lab::{self, Exchange, Gateway, Lab, Node, Options, PATIENCE, Process};
use std::fs;
use std::path::PathBuf;

/// Libreswan 5.4 sends a probe for the last time this long after the first.
const LAST_PROBE_SECONDS: u64 = 16;

#[derive(Clone, Copy, PartialEq)]
enum Hang {
    Stopped,
    Frozen,
    /// Only the event loop stands still, as it does in a read that never returns.
    StuckThread,
}

struct Freezer(PathBuf);

impl Freezer {
    fn freeze(node: &Node, id: u32, only_main_thread: bool) -> Self {
        let root = node.host_path().join("cgroups");
        node.command("mount --mkdir -t cgroup2 none")
            .arg(&root)
            .ok();
        let freezer = Self(root.join(format!("ikeep-lab-{}", fastrand::u64(..))));
        let mut group = freezer.0.clone();
        fs::create_dir(&group).unwrap();
        fs::write(group.join("cgroup.procs"), id.to_string()).unwrap();
        if only_main_thread {
            group.push("thread");
            fs::create_dir(&group).unwrap();
            fs::write(group.join("cgroup.type"), "threaded").unwrap();
            fs::write(group.join("cgroup.threads"), id.to_string()).unwrap();
        }
        fs::write(group.join("cgroup.freeze"), "1").unwrap();
        freezer
    }
}

impl Drop for Freezer {
    fn drop(&mut self) {
        let _ = fs::remove_dir(self.0.join("thread"));
        let _ = fs::remove_dir(&self.0);
    }
}

fn hang_until_it_ends(node: &Node, process: &mut Process, hang: Hang) {
    let _freezer = match hang {
        Hang::Stopped => {
            process.signal(SIGSTOP);
            None
        }
        _ => Some(Freezer::freeze(
            node,
            process.id(),
            hang == Hang::StuckThread,
        )),
    };
    let took = lab::wait_until("the process ends", LAST_PROBE_SECONDS, || {
        !process.is_running()
    });
    lab::figure(format_args!("it ended after {took:.1?}"));
    assert!(!process.wait().success());
    if hang == Hang::StuckThread {
        assert!(process.log().contains("this process hangs"));
    }
}

fn probed_tunnel(lab: &Lab) -> (Gateway, Gateway, Standby) {
    let (cable, node) = (cable(true), lab.node(1, 2));
    let standby = Standby::start(&node, "standby");
    let (mut ours, mut peer) = (Gateway::started(&node, Ikeep), lab.gateway(2, Libreswan5));
    peer.connect(&node, &cable.reversed().dpd_delay(2));
    ours.connect(&peer.node, &cable);
    wait_until_clean(&ours, &peer, &cable);
    (ours, peer, standby)
}

fn assert_probes_are_answered(witness: &Witness) {
    let answered = || witness.capture.seen().answered(2, Exchange::Informational);
    let before = answered();
    lab::wait_until("a probe is answered", PATIENCE, || answered() > before);
}

fn a_primary_ends_and_the_standby_answers(lab: &Lab, hang: Hang) {
    let (mut ours, peer, standby) = probed_tunnel(lab);
    let witness = Witness::new(lab, &ours, &peer);
    hang_until_it_ends(&ours.node.clone(), ours.daemon(), hang);
    standby.wait_for_takeover(1);
    assert_probes_are_answered(&witness);
    witness.saw_nothing();
}

cases! { a_primary_ends_and_the_standby_answers, Options::light();
    frozen(Hang::Frozen),
    stuck_thread(Hang::StuckThread);
    soak:
    stopped(Hang::Stopped),
}

#[test]
fn a_standby_ends_and_the_waiting_primary_answers() {
    Options::light().run(|lab| {
        let (mut ours, peer, mut standby) = probed_tunnel(lab);
        let witness = Witness::new(lab, &ours, &peer);
        ours.stop(SIGKILL);
        standby.wait_for_takeover(1);
        standby.signal(SIGSTOP);
        ours.launch();
        hang_until_it_ends(&ours.node, &mut standby.process, Hang::Stopped);
        wait_for_log(&ours, "resumed the state");
        assert_probes_are_answered(&witness);
        witness.saw_nothing();
    });
}

#[test]
#[ignore = "for `make soak`"]
fn long_work_on_many_tunnels_is_no_hang() {
    Options::alone().limit(1800).run(|lab| {
        let mut ours = Gateway::new(&lab.node(1, 1), Ikeep);
        let peer = |it: usize| format!("198.18.{}.{}", it / 200, 1 + it % 200);
        let tunnels = (0..10_000).map(|it| super::names::tunnel(it, &peer(it)));
        (ours.pod).write("/etc/ikeep/ikeep.toml", tunnels.collect::<String>());
        ours.pod.write("/etc/ikeep/key", lab::PSK);
        ours.command = "ikeep run".into();
        for starts in 1..=2 {
            ours.start();
            let took = lab::wait_until("it is ready", 600, || {
                assert!(ours.daemon().is_running());
                ours.log().matches("is ready").count() == starts
            });
            lab::figure(format_args!("start {starts} took {took:.1?}"));
            // Long enough for the watchdog to have judged the calls that follow.
            lab::sleep(20.0);
            ours.stop(SIGKILL);
        }
    });
}
