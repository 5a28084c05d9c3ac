//! The status, /healthz and the metrics follow the kernel, and ikeep.toml's traffic stays protected.

use super::causes::{assert_names, waiting_peer};
use super::commands::{get, wait_for_metrics};
use super::{configured, example, start, started, tunnels, write_config};
use crate::standby::Standby;
use crate::support::assert_repair_was_prompt;
use crate::support::{assert_we_leaked_nothing, cases, wait_for_log};
use proto_tests::lab::{self, Cable, Engine, Exchange, Family, Gateway, Lab, Node, Options};
use proto_tests::lab::{PATIENCE, Pod, Signal};

fn with_metrics(node: &Node, toml: &str) -> Gateway {
    let mut gateway = configured(node, toml);
    gateway.command += " --metrics 127.0.0.1:9876";
    start(&mut gateway);
    gateway
}

#[track_caller]
fn wait_for_health(node: &Node, code: u16) {
    let is_so = || get(node, "/healthz").is_some_and(|it| it.0 == code);
    lab::wait_until(&format!("/healthz gives {code}"), PATIENCE, is_so);
}

#[test]
fn reloaded_wrong_key_is_a_fault_until_it_is_put_right() {
    Options::light().run(|lab| {
        let (_peer, toml) = (waiting_peer(lab, ""), example("ikeep.toml"));
        let mut ours = with_metrics(&lab.node(1, 1), &toml);
        ours.run("ikeep up office --timeout 60");
        ours.psk = "a key that the peer does not have".into();
        write_config(&ours, &toml);
        ours.run("ikeep reload");
        assert_names(&ours, "outdated", "the key was changed or withdrawn");
        let at_risk = r#"ikeep_tunnel_state{name="office",state="up",cause="outdated"} 1"#;
        wait_for_metrics(&ours.node, &[at_risk]);
        wait_for_health(&ours.node, 503);
        let refused = || ours.run("ikeep status").contains("authentication failed");
        lab::wait_until("the peer refuses the key", PATIENCE, refused);

        ours.psk = lab::PSK.into();
        write_config(&ours, &toml);
        ours.run("ikeep reload");
        assert!(tunnels(&ours)[0]["problem"].is_null());
        wait_for_health(&ours.node, 200);
    });
}

#[test]
fn policy_that_overrides_the_tunnel_is_not_up() {
    Options::light().run(|lab| {
        let _peer = waiting_peer(lab, "");
        let ours = with_metrics(&lab.node(1, 1), &example("ikeep.toml"));
        ours.run("ikeep up office --timeout 60");
        let policy = "src 10.0.0.0/8 dst 10.0.0.0/8 dir out";
        ours.node.ip(&format!("xfrm policy add {policy}"));
        assert_names(&ours, "policy_overridden", "another program's xfrm policy");
        assert_eq!(tunnels(&ours)[0]["state"], "broken");
        wait_for_health(&ours.node, 503);
        ours.node.ip(&format!("xfrm policy delete {policy}"));
        wait_for_health(&ours.node, 200);
    });
}

#[test]
fn strangers_proposal_raises_no_alarm_and_a_wrong_id_is_shown() {
    Options::native().run(|lab| {
        let any = example("ikeep.toml").replace("peer = \"192.0.2.2\"", "peer = 'any'");
        let toml = any + "remote_id = '@branch'\nike_proposals = 'aes256gcm16'";
        let ours = with_metrics(&lab.node(1, 1), &toml);
        let theirs = example("peer-ikeep.toml");
        let stranger = started(
            &lab.node(2, 1),
            &format!("{theirs}ike_proposals = 'aes128'"),
        );
        assert_names(&ours, "no_proposal", "the last caller was refused");
        let no_alarm = r#"ikeep_tunnel_state{name="office",state="waiting",cause="none"} 1"#;
        wait_for_metrics(&ours.node, &[no_alarm]);
        assert_eq!(get(&ours.node, "/healthz").unwrap().0, 200);

        write_config(&stranger, &theirs);
        stranger.run("ikeep reload");
        assert_names(&ours, "wrong_id", "the last caller was refused");
        assert!(ours.run("ikeep status").contains("sent the ID 192.0.2.2"));
    });
}

#[test]
fn send_that_the_local_firewall_refuses_is_named() {
    Options::native().run(|lab| {
        let node = lab.node(1, 1);
        node.nft("table ip firewall { chain outward { type filter hook output priority 0; udp dport 500 drop; }; }");
        let ours = started(&node, &example("ikeep.toml"));
        assert_names(&ours, "send_refused", "this host refuses to send to 192.0.2.2:500");
    });
}

#[test]
fn new_routes_repeat_no_request() {
    Options::native().run(|lab| {
        let (_silent, ours) = (
            lab.node(2, 1),
            started(&lab.node(1, 1), &example("ikeep.toml")),
        );
        assert_names(&ours, "no_answer", "no answer");
        let (capture, start) = (lab.capture(), std::time::Instant::now());
        for route in 0..50 {
            ours.node
                .ip(&format!("route add 198.51.100.{route} dev eth0"));
        }
        // By their own schedule, requests are half a second apart or more.
        let scheduled = 1 + start.elapsed().as_millis() as usize / 500;
        assert!(capture.seen().count(Exchange::Init) <= scheduled);
    });
}

fn first_packet_starts_a_tunnel_with_no_local_address(lab: &Lab, inner: Family) {
    let in_family = |toml: String| match inner {
        Family::V4 => toml,
        Family::V6 => toml
            .replace("10.1.0.0/24", "fd00:1::/64")
            .replace("10.2.0.0/24", "fd00:2::/64"),
    };
    let waiting = |name| in_family(example(name) + "initiate = false");
    let peer = started(&lab.node(2, 1), &waiting("peer-ikeep.toml"));
    let (ours, capture) = (
        started(&lab.node(1, 1), &waiting("ikeep.toml")),
        lab.capture(),
    );
    assert_eq!(tunnels(&ours)[0]["state"], "waiting");
    let cable = Cable::default().families(Family::V4, inner);
    ours.node.wait_for_cable(&peer.node, &cable, PATIENCE);
    capture.seen().assert_no_cleartext();
}

cases! { first_packet_starts_a_tunnel_with_no_local_address, Options::light();
    ipv4(Family::V4),
    ipv6(Family::V6),
}

#[test]
fn standby_keeps_the_policies_of_ikeep_toml_for_good() {
    Options::native().run(|lab| {
        let (node, far) = (lab.node(1, 1), lab.node(2, 1));
        let standby = Standby::start(&node, "standby");
        let mut ours = started(&node, &example("ikeep.toml"));
        let policies = node.policies();
        ours.stop(Signal::SIGTERM);
        standby.wait_for_takeover(1);
        drop(standby);

        let a_day_later = "unshare --time --boottime 86400 env IKEEP_STATE_DIR=/host/state";
        let standby = Standby::run(Pod::new(&node, Engine::Ikeep), a_day_later, "later");
        standby.wait_for_takeover(1);
        let (capture, pings) = (lab.capture(), node.ping(&far, 20));
        lab::sleep(3.0);
        pings.finish();
        assert_eq!(node.policies(), policies);
        assert_we_leaked_nothing(&capture);
    });
}

#[test]
fn pluto_that_shuts_down_beside_ikeep_leaves_its_tunnel_protected() {
    lab::run(|lab| {
        let peer = waiting_peer(lab, "local_port = 4600\nremote_port = 4600");
        let node = lab.node(1, 1);
        let mut pluto = Gateway::started(&node, Engine::Libreswan5);
        pluto.listen();
        let ours = started(
            &node,
            &(example("ikeep.toml") + "local_port = 4600\nremote_port = 4600"),
        );
        node.wait_for_cable(&peer.node, &Cable::default(), PATIENCE);
        let (capture, pings) = (lab.capture(), node.ping(&peer.node, 1));
        pluto.stop(Signal::SIGTERM);
        wait_for_log(&ours, "put back a policy");
        node.wait_for_cable(&peer.node, &Cable::default(), PATIENCE);
        let (loss, leaked) = (pings.finish(), capture.seen().cleartext);
        lab::figure(format!(
            "with a ping each ms: {loss}; in the clear: {leaked:?}"
        ));
        assert_repair_was_prompt(&leaked);
        assert_eq!(tunnels(&ours)[0]["state"], "up");
    });
}
