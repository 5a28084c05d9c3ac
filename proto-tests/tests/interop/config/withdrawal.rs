//! A key that is withdrawn ends its tunnels, and one that is only out of reach does not.

use super::{delete, host, start, tunnel, write};
use crate::operator::{refusal, tunnels};
use crate::support::{self, assert_we_leaked_nothing, one_sided, skip_ahead};
use proto_tests::lab::{self, Engine, Family, Gateway, Lab, Options, PATIENCE, Signal};
use std::fs;

const SECRETS: &str = "/etc/ipsec.d/submariner.secrets";

/// The connections whose status says that their key is withdrawn.
fn withdrawn(gateway: &Gateway) -> Vec<String> {
    let all = tunnels(gateway).into_iter();
    all.filter(|it| it["problem"].to_string().contains("withdrawn"))
        .map(|it| it["name"].as_str().unwrap().into())
        .collect()
}

#[test]
fn deleted_key_file_ends_its_tunnel_and_a_misspelt_or_empty_one_does_not() {
    Options::light().run(|lab| {
        const NAMES: [&str; 3] = ["deleted", "misspelt", "emptied"];
        let toml = |me, other| -> String {
            (0..)
                .zip(NAMES)
                .map(|(n, name)| tunnel(name, me, other, n))
                .collect()
        };
        let mut peer = host(&lab.node(2, 3), &toml(2, 1), &NAMES);
        let mut ours = host(&lab.node(1, 3), &toml(1, 2), &NAMES);
        // A secrets file with a key for anyone must not stand in: the lab writes one at each start.
        start(&mut peer);
        start(&mut ours);
        let spis = ours.node.wait_for_children(&peer.node, 3);
        let capture = lab.capture();

        delete(&ours, "deleted.psk");
        write(&ours, "emptied.psk", "");
        write(
            &ours,
            "ikeep.toml",
            &toml(1, 2).replace("misspelt.psk", "mispelt.psk"),
        );
        refusal(&ours, "ikeep reload");
        assert_eq!(ours.node.spis(), spis);
        let at_once = withdrawn(&ours);

        skip_ahead(&mut ours, 60 * 60);
        ours.stop(Signal::SIGKILL);
        start(&mut ours);
        assert!(ours.node.wait_for_children(&peer.node, 2).is_subset(&spis));
        let passes = |n| {
            let (near, far) = (
                ours.node.inner(n, Family::V4),
                peer.node.inner(n, Family::V4),
            );
            ours.node.probe(near, &peer.node, far).lost() == 0
        };
        assert_eq!([0, 1, 2].map(passes), [false, true, true]);
        assert_eq!(at_once, ["deleted"]);
        assert_we_leaked_nothing(&capture);
    });
}

fn cable(lab: &Lab) -> (Gateway, Gateway) {
    support::tunnel(lab, Engine::Libreswan5, &one_sided())
}

/// Ends the daemon. Its next start does not read the file that the lab's gateway then writes.
fn stop_and_move_the_secrets(ours: &mut Gateway) {
    ours.stop(Signal::SIGKILL);
    ours.command += " --secrets /host/*.secrets";
}

#[test]
fn removed_record_ends_its_tunnel() {
    Options::light().run(|lab| {
        let (mut ours, peer) = cable(lab);
        let (policies, capture) = (ours.node.policies(), lab.capture());
        let _pings = ours.node.ping(&peer.node, 100);
        ours.pod.write(SECRETS, "# withdrawn\n");
        ours.listen();
        lab::wait_until("status says so", PATIENCE, || {
            withdrawn(&ours) == [ours.name()]
        });

        stop_and_move_the_secrets(&mut ours);
        ours.pod.write("/host/new.secrets", "# withdrawn\n");
        skip_ahead(&mut ours, 60 * 60);
        ours.start();
        ours.reconnect();
        ours.node.wait_for_children(&peer.node, 0);
        assert_eq!(ours.node.policies(), policies);
        assert_we_leaked_nothing(&capture);
    });
}

#[test]
fn secrets_file_that_stays_deleted_is_withdrawn_until_it_is_back() {
    Options::light().run(|lab| {
        let (ours, peer) = cable(lab);
        let spis = ours.node.spis();
        fs::remove_file(ours.pod.path(SECRETS)).unwrap();
        ours.listen();
        lab::wait_until("status says so", PATIENCE, || {
            withdrawn(&ours) == [ours.name()]
        });
        ours.write_secrets();
        ours.listen();
        assert!(withdrawn(&ours).is_empty());
        assert_eq!(ours.node.spis(), spis);
        assert!(ours.node.reaches(&peer.node, &one_sided()));
    });
}

#[test]
fn key_that_is_not_yet_written_or_is_being_rewritten_is_not_withdrawn() {
    Options::light().run(|lab| {
        let (mut ours, peer) = cable(lab);
        let (spis, record) = (ours.node.spis(), format!(": PSK '{}'", ours.psk));
        stop_and_move_the_secrets(&mut ours);
        ours.start();
        // Longer than the grace for a missing file, and the wait for the daemon's next look at it.
        lab::sleep(16.0);
        assert!(withdrawn(&ours).is_empty());
        ours.pod.write("/host/new.secrets", &record);
        ours.reconnect();

        // The gateway calls nobody after it has rewritten the file, so the daemon must look again.
        ours.pod.write("/host/new.secrets", "");
        ours.listen();
        ours.pod.write("/host/new.secrets", &record);
        lab::sleep(16.0);
        assert!(!ours.log().contains("withdrawn"), "{}", ours.log());
        assert_eq!(ours.node.spis(), spis);
        assert!(ours.node.reaches(&peer.node, &one_sided()));
    });
}

#[test]
fn passing_error_in_reading_the_secrets_clears_by_itself() {
    Options::native().run(|lab| {
        let ours = lab.gateway(1, Engine::Ikeep);
        let has_error = || ours.run("ikeep status").contains("not in effect");
        ours.pod.write(SECRETS, ": PSK 'half of a");
        assert!(!ours.try_whack("--listen").status.success() && has_error());
        ours.write_secrets();
        lab::wait_until("the error is gone", PATIENCE, || !has_error());
    });
}
