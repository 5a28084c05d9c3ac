use crate::standby::Witness;
use crate::support::wait_for_log;
use crate::support::{cases, one_sided, wait_until_clean};
use proto_tests::lab::Engine::{Ikeep, Libreswan4};
use proto_tests::lab::Signal::SIGKILL;
use proto_tests::lab::{Exchange, Gateway, Lab, Node, Options, PATIENCE};
use std::fs;

#[derive(Clone, Copy)]
enum Fault {
    Full,
    ReadOnly,
}

impl Fault {
    fn set(self, node: &Node, on: bool) {
        let volume = node.host_path().join("volume");
        let remount = |how| node.command("mount -o").arg(how).arg(&volume).ok();
        match (self, on) {
            (Self::Full, true) => assert!(fs::write(volume.join("filler"), [1; 1 << 18]).is_err()),
            (Self::Full, false) => fs::remove_file(volume.join("filler")).unwrap(),
            (Self::ReadOnly, true) => drop(remount("remount,ro")),
            (Self::ReadOnly, false) => drop(remount("remount,rw")),
        }
    }

    /// Until a save fails. On a full volume that takes a new page, and the daemon then deletes its
    /// outdated files, which frees a little.
    fn provoke(self, ours: &Gateway, peer: &Gateway, witness: &mut Witness) {
        let failures = || ours.log().matches("cannot save the state").count();
        let before = failures();
        self.set(&ours.node, true);
        for _ in 0..8 {
            if failures() == before {
                witness.rekey(peer);
            }
        }
        assert!(failures() > before);
    }
}

fn tunnel_on_a_volume(lab: &Lab) -> (Gateway, Gateway) {
    let (cable, node) = (one_sided(), lab.node(1, 2));
    let volume = node.host_path().join("volume");
    node.command("mount --mkdir -t tmpfs -o size=128k tmpfs")
        .arg(volume)
        .ok();
    let (mut ours, mut peer) = (Gateway::new(&node, Ikeep), lab.gateway(2, Libreswan4));
    (ours.env).push(("IKEEP_STATE_DIR".into(), "/host/volume/state".into()));
    ours.start();
    ours.connect_both(&mut peer, &cable);
    wait_until_clean(&ours, &peer, &cable);
    (ours, peer)
}

fn the_tunnel_carries_on_and_saving_catches_up(lab: &Lab, fault: Fault) {
    let (mut ours, peer) = tunnel_on_a_volume(lab);
    let mut witness = Witness::new(lab, &ours, &peer);
    fault.provoke(&ours, &peer, &mut witness);
    if matches!(fault, Fault::ReadOnly) {
        assert!(ours.run("ikeep status").contains("Read-only file system"));
    }
    fault.set(&ours.node, false);
    wait_for_log(&ours, "the state is saved again");
    assert!(!ours.run("ikeep status").contains("cannot save"));
    ours.restart(SIGKILL);
    witness.rekey(&peer);
    witness.saw_nothing();
}

cases! { the_tunnel_carries_on_and_saving_catches_up, Options::light();
    full(Fault::Full);
    soak:
    read_only(Fault::ReadOnly),
}

#[test]
fn what_a_read_only_directory_still_holds_is_never_resumed() {
    Options::light().run(|lab| {
        let (mut ours, peer) = tunnel_on_a_volume(lab);
        let mut witness = Witness::new(lab, &ours, &peer);
        Fault::ReadOnly.provoke(&ours, &peer, &mut witness);
        witness.saw_nothing();
        ours.stop(SIGKILL);
        assert_eq!(
            super::journals(&ours.pod.path("/host/volume/state")).len(),
            1
        );

        let capture = lab.capture();
        ours.start();
        assert!(ours.traffic().is_empty());
        ours.reconnect();
        capture.wait_for("a new IKE SA", PATIENCE, |it| {
            it.is_response(Exchange::Auth)
        });
        ours.node.wait_for_cable(&peer.node, &one_sided(), PATIENCE);
    });
}
