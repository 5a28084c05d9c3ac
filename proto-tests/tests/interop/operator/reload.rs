//! A reload changes what differs, and nothing else.

use super::{CONFIG, configured, example, refusal, start, started, tunnels, write_config};
use proto_tests::lab::{self, Gateway, Options, PATIENCE, Signal};
use std::collections::BTreeMap;

const COUNT: usize = 100;
const CHANGED: usize = 42;

/// A hundred tunnels from node `me`, each with an IKE SA of its own. `host` sets the changed one.
fn toml(me: u8, other: u8, host: u8) -> String {
    let tunnel = |n| {
        let host = if n == CHANGED { host } else { 1 };
        format!(
            "[tunnels.t{n}]\npeer = '192.0.2.{other}'\npsk_file = 'office.psk'\ninitiate = {}\n\
             local_id = '@node{me}-{n}'\nremote_id = '@node{other}-{n}'\n\
             local_subnets = '10.{me}.{n}.{host}'\nremote_subnets = '10.{other}.{n}.{host}'\n",
            me == 1
        )
    };
    (0..COUNT).map(tunnel).collect()
}

/// Each tunnel's child and IKE SPIs, once all are up.
fn spis(gateway: &Gateway) -> BTreeMap<String, String> {
    lab::wait_for("all are up", PATIENCE, || {
        let spis: BTreeMap<_, _> = (tunnels(gateway).iter())
            .filter(|it| it["state"] == "up")
            .map(|it| {
                let child = &it["children"][0];
                let spis = [
                    &child["spi_in"],
                    &child["spi_out"],
                    &child["ike"]["spi_initiator"],
                ];
                (it["name"].as_str().unwrap().to_owned(), format!("{spis:?}"))
            })
            .collect();
        (spis.len() == COUNT).then_some(spis)
    })
}

#[test]
fn changing_one_of_a_hundred_tunnels_leaves_the_others_alone() {
    Options::default().run(|lab| {
        let mut peer = started(&lab.node(2, 1), &toml(2, 1, 1));
        let ours = started(&lab.node(1, 1), &toml(1, 2, 1));
        let (mut before, kernel) = (spis(&ours), ours.node.spis());
        let pings = ours.node.ping(&peer.node, 50);

        ours.pod.write(CONFIG, toml(1, 2, 1) + "dpd_dealy = 5");
        let said = refusal(&ours, "ikeep reload");
        assert!(
            said.contains("ikeep.toml:801: ") && said.contains("`dpd_delay`"),
            "{said}"
        );
        assert!(ours.run("ikeep status").contains("ikeep.toml:801: "));
        assert_eq!(spis(&ours), before);

        write_config(&peer, &toml(2, 1, 2));
        peer.daemon().signal(Signal::SIGHUP);
        lab::wait_until("SIGHUP reloads", PATIENCE, || {
            peer.log().contains("reloaded")
        });
        write_config(&ours, &toml(1, 2, 2));
        ours.run("ikeep reload");
        let (mut after, changed) = (spis(&ours), format!("t{CHANGED}"));
        assert_ne!(after.remove(&changed), before.remove(&changed));
        assert_eq!(after, before);
        lab::wait_until("only the changed tunnel's SAs are gone", PATIENCE, || {
            kernel.difference(&ours.node.spis()).count() == 2
        });
        pings.finish().assert_none_lost();
    });
}

#[test]
fn bad_file_at_a_start_leaves_a_resumed_tunnel_as_it_is() {
    Options::light().run(|lab| {
        let (good, bad) = (
            example("ikeep.toml"),
            example("ikeep.toml") + "dpd_dealy = 5",
        );
        let peer = started(
            &lab.node(2, 1),
            &(example("peer-ikeep.toml") + "initiate = false"),
        );
        let mut ours = configured(&lab.node(1, 1), &good);
        ours.env
            .push(("IKEEP_STATE_DIR".into(), "/host/state".into()));
        start(&mut ours);
        ours.run("ikeep up office --timeout 60");
        let (spis, pings) = (peer.node.spis(), ours.node.ping(&peer.node, 50));
        ours.stop(Signal::SIGTERM);
        write_config(&ours, &bad);
        start(&mut ours);
        assert!(ours.run("ikeep status").contains("ikeep.toml:7: "));
        write_config(&ours, &good);
        ours.run("ikeep reload");
        assert!(!ours.run("ikeep status").contains("error"));
        pings.finish().assert_none_lost();
        assert_eq!(peer.node.spis(), spis);
    });
}
