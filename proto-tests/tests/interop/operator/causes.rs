//! `ikeep status` names each cause of a failure within ten seconds.

use super::{configured, example, refusal, start, started, tunnels, write_config};
use crate::support::has_a_kernel_of_its_own;
use proto_tests::lab::{self, Cable, Gateway, Lab, Options, PATIENCE};
use std::net::UdpSocket;
use std::path::Path;

const PROMPTLY: u64 = 10;

#[track_caller]
pub(super) fn assert_names(ours: &Gateway, cause: &str, words: &str) {
    let named = || tunnels(ours)[0]["problem"]["cause"] == cause;
    let took = lab::wait_until(&format!("the cause is {cause}"), PROMPTLY, named);
    lab::figure(format_args!("{cause}: named after {took:.1?}"));
    for command in ["ikeep status", "ipsec status"] {
        let status = ours.run(command);
        assert!(status.contains(&format!("office: {words}")), "{status}");
    }
}

pub(super) fn waiting_peer(lab: &Lab, extra: &str) -> Gateway {
    let toml = example("peer-ikeep.toml") + "initiate = false\n" + extra;
    started(&lab.node(2, 1), &toml)
}

#[test]
fn taken_port_is_named_and_then_the_silent_peer() {
    Options::light().run(|lab| {
        let node = lab.node(1, 1);
        let squatter = node.enter(|| UdpSocket::bind("0.0.0.0:500").unwrap());
        let ours = started(&node, &example("ikeep.toml"));
        assert_names(&ours, "port_taken", "UDP port 500 is taken");
        assert!(refusal(&ours, "ikeep doctor").contains("500"));

        drop(squatter);
        let opened = || tunnels(&ours)[0]["problem"]["cause"] != "port_taken";
        lab::wait_until("the port is opened", PATIENCE, opened);
        assert_names(&ours, "no_answer", "no answer from 192.0.2.2:500");
    });
}

#[test]
fn silent_peer_is_named() {
    Options::light().run(|lab| {
        let ours = started(&lab.node(1, 1), &example("ikeep.toml"));
        assert_names(&ours, "no_answer", "no answer from 192.0.2.2:500");
        assert!(refusal(&ours, "ikeep up office --timeout 0").contains("no answer from"));
    });
}

#[test]
fn each_disagreement_is_named_until_it_is_corrected() {
    lab::run(|lab| {
        let peer = waiting_peer(lab, "ike_proposals = 'aes256gcm16'");
        let toml = example("ikeep.toml");
        let mut ours = configured(&lab.node(1, 1), &format!("{toml}ike_proposals = 'aes128'"));
        start(&mut ours);
        assert_names(
            &ours,
            "no_proposal",
            "no common proposal for IKE: we offered aes128",
        );
        let said = peer.run("ikeep status");
        assert!(said.contains("the peer offered aes128"), "{said}");

        ours.psk = "not the key that the peer has".into();
        write_config(&ours, &toml);
        ours.run("ikeep reload");
        assert_names(&ours, "authentication_failed", "authentication failed");

        ours.psk = lab::PSK.into();
        write_config(&ours, &toml.replace("10.2.0.0", "10.9.0.0"));
        ours.run("ikeep reload");
        assert_names(&ours, "subnets_refused", "subnets refused");

        write_config(&ours, &toml);
        ours.run("ikeep reload");
        ours.run("ikeep up office");
        assert!(tunnels(&ours)[0]["problem"].is_null());
    });
}

#[test]
fn blocked_esp_is_noticed_and_the_advice_works() {
    Options::light().run(|lab| {
        let peer = waiting_peer(lab, "");
        peer.node.nft(
            "table ip firewall {
               chain inward { type filter hook input priority 0; ip protocol esp drop; }
               chain outward { type filter hook output priority 0; ip protocol esp drop; }
             }",
        );
        let ours = started(&lab.node(1, 1), &example("ikeep.toml"));
        ours.run("ikeep up office --timeout 60");
        let pings = ours.node.ping(&peer.node, 200);
        assert_names(&ours, "one_way", "ESP goes out and none comes back");
        drop(pings);

        write_config(
            &ours,
            &(example("ikeep.toml") + "force_encapsulation = true"),
        );
        ours.run("ikeep reload");
        ours.node
            .wait_for_cable(&peer.node, &Cable::default(), PATIENCE);
    });
}

/// Takes from the guest's kernel the module that CBC needs and GCM does not, until dropped.
struct WithoutCbc;

impl WithoutCbc {
    const RULE: &str = "/run/modprobe.d/without-cbc.conf";

    fn new(ours: &Gateway) -> Self {
        std::fs::create_dir_all("/run/modprobe.d").unwrap();
        std::fs::write(Self::RULE, "install echainiv /bin/false\n").unwrap();
        lab::wait_until("echainiv is unloaded", PATIENCE, || {
            ours.node.command("rmmod echainiv").output();
            !Path::new("/sys/module/echainiv").exists()
        });
        Self
    }
}

impl Drop for WithoutCbc {
    fn drop(&mut self) {
        std::fs::remove_file(Self::RULE).unwrap();
    }
}

#[test]
fn algorithm_that_the_kernel_lacks_is_named() {
    Options::alone().run(|lab| {
        if !has_a_kernel_of_its_own("it unloads a module") {
            return;
        }
        let toml = example("ikeep.toml") + "esp_proposals = 'aes256-sha256'";
        let (_peer, mut ours) = (waiting_peer(lab, ""), configured(&lab.node(1, 1), &toml));
        let _kernel = WithoutCbc::new(&ours);
        start(&mut ours);
        assert_names(
            &ours,
            "kernel_refused",
            "the kernel lacks an algorithm for aes256-sha256",
        );
        let doctor = ours.pod.command("ikeep doctor").output().text();
        assert!(
            doctor.contains("the kernel lacks aes256-sha256"),
            "{doctor}"
        );
    });
}
