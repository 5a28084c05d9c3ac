//! The files in docs/examples, as they stand, against each peer.

use super::{configured, example, start, started, tunnels, write_config};
use crate::support::cases;
use proto_tests::lab::Engine::{Ikeep, Libreswan4, Libreswan5, Strongswan};
use proto_tests::lab::{Cable, Engine, Gateway, Lab, Node, Options, PATIENCE, Signal};

#[derive(Clone, Copy, PartialEq)]
enum Hidden {
    Nobody,
    Ours,
    Peer,
}

fn peer_from_examples(node: &Node, engine: Engine) -> Gateway {
    if engine == Ikeep {
        return started(node, &example("peer-ikeep.toml"));
    }
    let mut peer = Gateway::new(node, engine);
    if engine == Strongswan {
        peer.start();
        peer.load_swanctl(&example("swanctl.conf"));
    } else {
        peer.pod.write("/etc/ipsec.conf", example("ipsec.conf"));
        peer.pod
            .write("/etc/ipsec.secrets", example("ipsec.secrets"));
        peer.start();
    }
    peer
}

fn example_connects_and_survives_a_restart(lab: &Lab, engine: Engine, hidden: Hidden) {
    let node = |number, behind_nat: bool| {
        if !behind_nat {
            return (lab.node(number, 1), None);
        }
        let (node, nat) = lab.node_behind_nat(number, 1);
        (node, Some(nat))
    };
    let (near, _our_nat) = node(1, hidden == Hidden::Ours);
    let (far, _their_nat) = node(2, hidden == Hidden::Peer);
    let _peer = peer_from_examples(&far, engine);
    let (mut ours, capture) = (configured(&near, &example("ikeep.toml")), lab.capture());
    // The container is new after a stop, where a host would keep its /run.
    ours.env
        .push(("IKEEP_STATE_DIR".into(), "/host/state".into()));
    start(&mut ours);
    if hidden != Hidden::Peer {
        assert_eq!(ours.run("ikeep up office --timeout 60"), "office: up\n");
    }
    near.wait_for_cable(&far, &Cable::default(), PATIENCE);
    near.wait_until_settled(&far);
    let (spis, seen) = (far.spis(), capture.seen());
    assert_eq!(seen.encapsulated_esp > 0, hidden != Hidden::Nobody);
    assert_eq!(seen.plain_esp > 0, hidden == Hidden::Nobody);

    let capture = lab.capture();
    let pings = near.ping(&far, 50);
    let stopped = std::time::SystemTime::now();
    ours.stop(Signal::SIGTERM);
    write_config(&ours, &example("ikeep.toml"));
    start(&mut ours);
    let outage = stopped..std::time::SystemTime::now();
    let loss = pings.finish();
    if hidden == Hidden::Nobody {
        loss.assert_none_lost();
    } else {
        // With no standby, nothing receives ESP in UDP while the daemon is down.
        loss.assert_only_inbound_lost_during(outage);
    }
    assert!(near.reaches(&far, &Cable::default()));
    assert_eq!(far.spis(), spis);
    capture.seen().assert_no_new_ike_sa();
    assert_eq!(tunnels(&ours)[0]["children"][0]["restarts_survived"], 1);
}

cases! { example_connects_and_survives_a_restart, Options::light();
    strongswan(Strongswan, Hidden::Nobody),
    ikeep(Ikeep, Hidden::Nobody),
    libreswan5_behind_a_nat(Libreswan5, Hidden::Peer);
    soak:
    libreswan5_from_behind_a_nat(Libreswan5, Hidden::Ours),
    libreswan4(Libreswan4, Hidden::Nobody),
}

#[test]
fn example_with_every_key_serves_a_named_peer_and_a_roaming_one() {
    Options::light().run(|lab| {
        let nodes = [1, 2, 3].map(|number| lab.node(number, 1));
        let mut hub = configured(&nodes[0], &example("every-key.toml"));
        hub.pod.write("/etc/hosts", "192.0.2.2 gw.example.com\n");
        for name in ["datacentre", "branch"] {
            hub.pod.write(&format!("/etc/ikeep/{name}.psk"), &hub.psk);
        }
        let spoke = example("peer-ikeep.toml");
        let named = (spoke.replace("192.0.2.2", "gw.example.com"))
            .replace("10.2.0.0/24", "10.2.0.0/24, fd00:2::/64")
            .replace("10.1.0.0/24", "10.1.0.0/24, fd00:1::/64")
            + "remote_id = 'hub.example.com'\nlocal_port = 4501\nremote_port = 4501\ninitiate = false";
        let _named = started(&nodes[1], &named);
        start(&mut hub);
        let roaming = spoke.replace("192.0.2.2", "branch.example.com").replace("10.2.", "10.3.");
        let _roaming = started(&nodes[2], &roaming);

        let said = hub.run("ikeep up datacentre --timeout 60");
        assert_eq!(said, "datacentre/1-1: up\ndatacentre/2-2: up\n");
        for spoke in &nodes[1..] {
            nodes[0].wait_for_cable(spoke, &Cable::default(), PATIENCE);
        }
        let child = &tunnels(&hub)[1]["children"][0];
        assert_eq!(child["remote"], "192.0.2.2:4501");
        assert_eq!(child["encapsulated"], true);
        assert_eq!(child["ike"]["suite"], "aes256gcm16-prfsha512-ecp256");
    });
}
