//! The gateway and the DaemonSet are down at the same time, and either comes back first.

use crate::standby::{Standby, Witness, cable, delete_pod, guarded_tunnel, resume};
use crate::state::journals;
use crate::support::{tunnel, wait_for_log, wait_until_clean};
use proto_tests::lab::Engine::{Ikeep, Libreswan5};
use proto_tests::lab::Signal::{SIGKILL, SIGTERM};
use proto_tests::lab::{self, Gateway, Lab, Options, PATIENCE, Pod};
use rustix::net::netlink::SocketAddrNetlink;
use rustix::net::{self, AddressFamily, SocketType};
use std::fs;

/// The peer's rekeys succeed only with the current state.
fn assert_resumes(lab: &Lab, ours: &mut Gateway, peer: &Gateway) {
    let mut witness = Witness::new(lab, ours, peer);
    witness.rekey(peer);
    resume(ours);
    witness.rekey(peer);
    witness.saw_nothing();
}

/// The standby that the image's entrypoint starts.
fn in_container(ours: &Gateway, name: &str) -> Standby {
    Standby::run(ours.pod.clone(), "", name)
}

#[test]
#[ignore = "for `make soak`"]
fn the_gateways_container_is_back_first() {
    Options::light().run(|lab| {
        let (mut ours, peer, daemon_set) = guarded_tunnel(lab, Libreswan5, &cable(true));
        ours.stop(SIGKILL);
        daemon_set.wait_for_takeover(1);
        let mut witness = Witness::new(lab, &ours, &peer);
        witness.rekey(&peer);
        witness.saw_nothing();
        drop(daemon_set);

        let standby = in_container(&ours, "container");
        assert!(ours.node.reaches(&peer.node, &cable(true)));
        standby.wait_for_takeover(1);
        assert_resumes(lab, &mut ours, &peer);
    });
}

#[test]
fn the_gateways_pod_is_replaced_and_the_daemon_set_is_back_first() {
    Options::light().run(|lab| {
        let (mut ours, peer, daemon_set) = guarded_tunnel(lab, Libreswan5, &cable(true));
        drop(daemon_set);
        let dying = in_container(&ours, "container");
        delete_pod(&mut ours, SIGTERM);
        dying.wait_for_takeover(1);
        let mut witness = Witness::new(lab, &ours, &peer);
        witness.rekey(&peer);
        witness.saw_nothing();
        drop(dying);

        let daemon_set = Standby::start(&ours.node, "returned");
        assert!(ours.node.reaches(&peer.node, &cable(true)));
        daemon_set.wait_for_takeover(1);
        assert_resumes(lab, &mut ours, &peer);
    });
}

#[test]
fn two_standbys_with_a_copy_each_never_both_take_the_state() {
    Options::default().run(|lab| {
        let (mut ours, peer, daemon_set) = guarded_tunnel(lab, Ikeep, &cable(false));
        drop(daemon_set);
        for round in 0..lab::scale(3, 50) {
            ours.stop(SIGKILL);
            let pod = Pod::new(&ours.node, Ikeep);
            let both = std::thread::scope(|scope| {
                let prefix = "env IKEEP_STATE_DIR=/host/state";
                let other = scope.spawn(|| Standby::run(pod, prefix, &format!("node{round}")));
                let own = in_container(&ours, &format!("container{round}"));
                [own, other.join().unwrap()]
            });
            let logs = || both[0].log() + &both[1].log();
            lab::wait_until("one takes over", PATIENCE, || logs().contains("resumed"));
            resume(&mut ours);
            assert_eq!(logs().matches("resumed").count(), 1, "{}", logs());
        }
        let mut witness = Witness::new(lab, &ours, &peer);
        witness.rekey(&peer);
        witness.saw_nothing();
    });
}

#[test]
fn a_copy_that_is_out_of_date_still_keeps_the_old_sas_forwarding() {
    Options::light().run(|lab| {
        let (mut ours, peer, daemon_set) = guarded_tunnel(lab, Ikeep, &cable(true));
        drop(daemon_set);
        ours.stop(SIGKILL);
        // It has never met the gateway's pod, and so cannot keep that copy current.
        Standby::start(&ours.node, "returned").wait_for_takeover(1);
        let _standby = in_container(&ours, "container");
        assert!(ours.node.reaches(&peer.node, &cable(true)));
    });
}

#[test]
fn a_damaged_copy_is_mended_from_the_other() {
    Options::light().run(|lab| {
        let (mut ours, peer, mut daemon_set) = guarded_tunnel(lab, Ikeep, &cable(false));
        let mut witness = Witness::new(lab, &ours, &peer);
        for (round, copy) in ["/dev/shm/ikeep", "/host/state"].into_iter().enumerate() {
            let journal = journals(&ours.pod.path(copy)).remove(0);
            fs::write(journal, "damaged").unwrap();
            ours.stop(SIGKILL);
            daemon_set.wait_for_takeover(1);
            resume(&mut ours);
            drop(daemon_set);
            daemon_set = Standby::start(&ours.node, &format!("standby{round}"));
        }
        witness.rekey(&peer);
        witness.saw_nothing();
    });
}

#[test]
fn without_the_daemon_set_no_key_is_written_to_the_pods_disk() {
    Options::light().run(|lab| {
        let (mut ours, peer) = tunnel(lab, Ikeep, &cable(false));
        ours.stop(SIGKILL);
        let standby = in_container(&ours, "container");
        standby.wait_for_takeover(1);
        assert_eq!(ours.run("find /etc/ipsec.d /run -name *.journal"), "");
        assert_eq!(journals(&ours.pod.path("/dev/shm/ikeep")).len(), 1);
        assert_resumes(lab, &mut ours, &peer);
    });
}

#[test]
fn state_on_the_pods_disk_is_resumed_and_moves_to_memory() {
    Options::light().run(|lab| {
        let (cable, node) = (cable(false), lab.node(1, 2));
        let (mut ours, mut peer) = (Gateway::new(&node, Ikeep), lab.gateway(2, Ikeep));
        (ours.env).push(("IKEEP_STATE_DIR".into(), "/etc/ipsec.d/ikeep".into()));
        ours.start();
        ours.connect_both(&mut peer, &cable);
        wait_until_clean(&ours, &peer, &cable);
        let mut witness = Witness::new(lab, &ours, &peer);
        ours.stop(SIGKILL);
        ours.env.pop();
        resume(&mut ours);
        assert_eq!(ours.run("ls /etc/ipsec.d/ikeep"), "");
        ours.stop(SIGKILL);
        resume(&mut ours);
        witness.rekey(&peer);
        witness.saw_nothing();
    });
}

#[test]
fn nobody_takes_the_state_while_another_process_is_taking_its_copy() {
    Options::native().run(|lab| {
        let mut ours = super::lone_gateway(lab);
        ours.stop(SIGKILL);
        // How such a process is listed: see docs/standby.md.
        let rival = ours.node.enter(|| {
            let xfrm = Some(net::netlink::XFRM);
            let socket = net::socket(AddressFamily::NETLINK, SocketType::RAW, xfrm).unwrap();
            rustix::io::fcntl_setfd(&socket, rustix::io::FdFlags::CLOEXEC).unwrap();
            net::bind(&socket, &SocketAddrNetlink::new(0x6c00_0001, 32)).unwrap();
            socket
        });
        let standby = in_container(&ours, "container");
        ours.start();
        wait_for_log(&ours, "waiting for the ikeep process that has the state");
        assert!(!(standby.log() + &ours.log()).contains("resumed"));
        drop(rival);
        wait_for_log(&ours, "resumed the state");
    });
}
