//! No mistake in ikeep.toml stops the daemon or lets traffic out in the clear.

use super::{delete, host, start, tunnel, write};
use crate::operator::{get, refusal};
use crate::support::{assert_we_leaked_nothing, wait_for_log};
use proto_tests::lab::{self, Family, Gateway, Lab, Node, Options, PATIENCE, Signal};
use std::collections::BTreeSet;

fn toml(me: u8, other: u8) -> String {
    (0..)
        .zip(["a", "b", "c"])
        .map(|(n, name)| tunnel(name, me, other, n))
        .collect()
}

/// Sends a ping each way on a pair of subnets, and tells whether both arrived.
fn passes(ours: &Node, peer: &Node, subnet: u8) -> bool {
    let (near, far) = (
        ours.inner(subnet, Family::V4),
        peer.inner(subnet, Family::V4),
    );
    ours.probe(near, peer, far).lost() == 0
}

/// The subnets, by number, from which node 1 sends in the clear.
fn leaking(lab: &Lab, ours: &Node, peer: &Node) -> Vec<u8> {
    let leaks = |&subnet: &u8| {
        let capture = lab.capture();
        passes(ours, peer, subnet);
        capture.seen().cleartext.contains_key(&1)
    };
    (0..3).filter(leaks).collect()
}

/// Leaves the files on disk, and nothing else.
fn power_cycle(host: &mut Gateway) {
    host.stop(Signal::SIGKILL);
    std::fs::remove_dir_all(host.pod.path("/host/state")).unwrap();
    host.node.ip("xfrm policy flush");
}

fn run_with_env(host: &Gateway, line: &str) -> String {
    let run = host.pod.command(line);
    (host
        .env
        .iter()
        .fold(run, |run, (name, value)| run.env(name, value)))
    .ok()
}

#[test]
fn sound_tunnels_run_beside_faulty_ones_which_are_dropped_and_reported() {
    Options::light().run(|lab| {
        let mut peer = host(&lab.node(2, 3), &toml(2, 1), &["a", "b", "c"]);
        start(&mut peer);
        let faulty = toml(1, 2).replacen("remote_subnets", "remote_subnet", 1);
        let mut ours = host(&lab.node(1, 3), &faulty, &["a", "c"]);
        ours.command += " --metrics 127.0.0.1:9876";
        let (node, capture) = (ours.node.clone(), lab.capture());
        start(&mut ours);
        lab::wait_until("the sound tunnel works", PATIENCE, || {
            passes(&node, &peer.node, 2)
        });
        assert!(!passes(&node, &peer.node, 0) && !passes(&node, &peer.node, 1));
        for mistake in ["ikeep.toml:6: unknown key", "ikeep.toml:15: psk_file"] {
            wait_for_log(&ours, mistake);
            assert!(ours.run("ikeep status").contains(mistake));
            assert!(refusal(&ours, "ikeep doctor").contains(mistake));
        }
        assert_eq!(get(&node, "/healthz").unwrap().0, 503);
        let metrics = get(&node, "/metrics").unwrap().1;
        for line in [
            "ikeep_tunnel_up{name=\"b\"} 0",
            "ikeep_tunnel_up{name=\"c\"} 1",
        ] {
            assert!(metrics.contains(line), "{metrics}");
        }

        // One is mended while the other stays faulty, and then the running ones are spoilt.
        write(&ours, "b.psk", lab::PSK);
        assert!(!refusal(&ours, "ikeep reload").contains("psk_file"));
        lab::wait_until("the mended tunnel works", PATIENCE, || {
            passes(&node, &peer.node, 1)
        });
        let spis: BTreeSet<_> = node.spis();
        write(
            &ours,
            "ikeep.toml",
            &faulty.replace("b.psk", "bb.psk").replace("s.c]", "s.c"),
        );
        refusal(&ours, "ikeep reload");
        ours.stop(Signal::SIGKILL);
        start(&mut ours);
        assert_eq!(
            [0, 1, 2].map(|n| passes(&node, &peer.node, n)),
            [false, true, true]
        );
        assert_eq!(node.spis(), spis);

        write(&ours, "ikeep.toml", &toml(1, 2));
        ours.run("ikeep reload");
        lab::wait_until("the last tunnel works", PATIENCE, || {
            passes(&node, &peer.node, 0)
        });
        lab::wait_until("it is healthy", PATIENCE, || {
            get(&node, "/healthz").unwrap().0 == 200
        });
        assert!(node.spis().is_superset(&spis));
        assert_we_leaked_nothing(&capture);
    });
}

#[test]
fn subnets_stay_protected_after_a_boot_with_a_broken_blank_or_missing_file() {
    Options::native().run(|lab| {
        let (node, peer) = (lab.node(1, 3), lab.node(2, 3));
        let two = tunnel("a", 1, 2, 0) + &tunnel("b", 1, 2, 1);
        let mut ours = host(&node, &two, &["a", "b"]);
        start(&mut ours);
        assert_eq!(leaking(lab, &node, &peer), [2]);

        for (text, said) in [
            (Some("\0\0\0\0"), "not valid TOML"),
            (
                Some(&two[..two.find("tunnels.b").unwrap()]),
                "not valid TOML",
            ),
            (Some("\r\n"), "the file is empty"),
            (None, "No such file"),
        ] {
            power_cycle(&mut ours);
            match text {
                Some(text) => write(&ours, "ikeep.toml", text),
                None => delete(&ours, "ikeep.toml"),
            }
            start(&mut ours);
            assert_eq!(leaking(lab, &node, &peer), [2], "{said}");
            assert!(ours.run("ikeep status").contains(said), "{said}");
        }
        power_cycle(&mut ours);
        run_with_env(&ours, "ikeep block");
        assert_eq!(leaking(lab, &node, &peer), [2]);

        // Its owner removes a tunnel with a sound file, and the last one with `cleanup`.
        start(&mut ours);
        write(&ours, "ikeep.toml", &tunnel("a", 1, 2, 0));
        ours.run("ikeep reload");
        lab::wait_until("b is let go", PATIENCE, || {
            leaking(lab, &node, &peer) == [1, 2]
        });
        delete(&ours, "ikeep.toml");
        run_with_env(&ours, "ikeep cleanup");
        run_with_env(&ours, "ikeep block");
        assert_eq!(leaking(lab, &node, &peer), [0, 1, 2]);
    });
}

#[test]
fn deleting_the_default_file_does_not_remove_its_tunnels() {
    Options::native().run(|lab| {
        let (node, peer) = (lab.node(1, 3), lab.node(2, 3));
        let mut ours = host(&node, "", &[]);
        ours.env.retain(|(name, _)| name != "IKEEP_CONFIG");
        ours.pod
            .write("/etc/ikeep/ikeep.toml", tunnel("office", 1, 2, 0));
        start(&mut ours);
        // The next container has no /etc/ikeep.
        power_cycle(&mut ours);
        start(&mut ours);
        assert_eq!(leaking(lab, &node, &peer), [1, 2]);
        assert!(
            ours.run("ikeep status")
                .contains("ikeep.toml: No such file")
        );
    });
}

#[test]
fn block_spares_the_hosts_own_traffic_and_the_policies_of_a_running_daemon() {
    Options::native().run(|lab| {
        let (node, peer) = (lab.node(1, 3), lab.node(2, 3));
        let everything = tunnel("a", 1, 2, 0).replace("10.2.0.0/24", "0.0.0.0/0");
        let mut ours = host(&node, &everything, &["a"]);
        run_with_env(&ours, "ikeep block");
        assert_eq!(leaking(lab, &node, &peer), [1, 2]);
        // A query to a name server leaves from this address, although the remote subnet covers the server.
        let own = node.probe(node.address(Family::V4), &peer, peer.address(Family::V4));
        own.assert_none_lost();

        start(&mut ours);
        let policies = node.policies();
        assert!(policies.iter().any(|it| it.reqid.is_some()));
        ours.daemon().signal(Signal::SIGSTOP);
        run_with_env(&ours, "ikeep block");
        assert_eq!(node.policies(), policies);
    });
}
