//! A router boots under systemd with the shipped units, while a host behind it sends all along.

use super::systemd::{self, Machine};
use super::{host, start, tunnel};
use crate::support::assert_we_leaked_nothing;
use proto_tests::lab::{self, Capture, Family, Node, Options, Pings};
use std::fs;
use std::net::{IpAddr, Ipv4Addr};

const LINKS: [&str; 2] = ["eth0", "lan"];
const SENDER: IpAddr = IpAddr::V4(Ipv4Addr::new(10, 1, 0, 2));
const BOOT_SECONDS: u64 = 180;

/// The second tunnel covers the two gateways themselves, and so IKE and ESP too.
fn toml(me: u8, other: u8) -> String {
    let gateways = tunnel("gateways", me, other, 9)
        .replace(&format!("10.{me}.9.0/24"), &format!("192.0.2.{me}"))
        .replace(&format!("10.{other}.9.0/24"), &format!("192.0.2.{other}"));
    tunnel("office", me, other, 0) + &gateways
}

fn install_router(node: &Node) -> Machine {
    let router = Machine::install(node);
    for (link, settings) in LINKS.iter().zip([
        "Address=192.0.2.1/24\nGateway=192.0.2.254",
        "Address=10.1.0.1/24",
    ]) {
        let text = format!("[Match]\nName={link}\n[Network]\nIPv4Forwarding=yes\n{settings}\n");
        router.write(&format!("/etc/systemd/network/{link}.network"), &text);
    }
    router.write("/etc/ikeep/ikeep.toml", &toml(1, 2));
    router.write("/etc/ikeep/office.psk", lab::PSK);
    router.write("/etc/ikeep/gateways.psk", lab::PSK);
    router
}

/// Makes the boot's races go the worst way: the early step is slow, and the daemon starts only once
/// the file /go exists.
fn hold_ikeep_back(router: &Machine) {
    for (unit, wait) in [
        ("ikeep-block", "sleep 5"),
        ("ikeep", "sh -c 'until test -e /go; do sleep 0.5; done'"),
    ] {
        let path = format!("/etc/systemd/system/{unit}.service.d/late.conf");
        router.write(&path, &format!("[Service]\nExecStartPre={wait}\n"));
    }
}

/// How many packets the kernel's IPsec has dropped on their way out.
fn blocked(node: &Node) -> u64 {
    let counters = node.enter(|| fs::read_to_string("/proc/thread-self/net/xfrm_stat").unwrap());
    let counts = counters.lines().filter(|line| line.starts_with("XfrmOut"));
    counts
        .map(|line| {
            line.split_whitespace()
                .nth(1)
                .unwrap()
                .parse::<u64>()
                .unwrap()
        })
        .sum()
}

/// Waits until the router is up and would be forwarding the sender's packets.
#[track_caller]
fn assert_it_drops(node: &Node, capture: &Capture) {
    let before = blocked(node);
    lab::wait_until("the router gets packets to forward", BOOT_SECONDS, || {
        assert_we_leaked_nothing(capture);
        blocked(node) > before + 10
    });
}

#[test]
fn router_forwards_nothing_in_the_clear_from_its_boot_on() {
    systemd::image();
    Options::default().limit(600).run(|lab| {
        let (node, sender) = (lab.node(1, 0), lab.node(3, 0));
        let mut peer = host(&lab.node(2, 1), &toml(2, 1), &["office", "gateways"]);
        start(&mut peer);
        node.ip(&format!(
            "link add lan type veth peer lan netns {}",
            sender.namespace_path()
        ));
        sender.ip(
            "link set lan up\naddr add 10.1.0.2/24 dev lan\nroute add 10.2.0.0/24 via 10.1.0.1",
        );
        let far = peer.node.inner(0, Family::V4);
        let pings = || Pings::between((&sender, SENDER), (&peer.node, far), 50);
        let mut router = install_router(&node);
        hold_ikeep_back(&router);

        let (capture, _all_along) = (lab.capture(), pings());
        router.boot(&LINKS);
        assert_it_drops(&node, &capture);
        router.write("/go", "");
        lab::wait_until("the tunnel works", BOOT_SECONDS, || {
            sender.probe(SENDER, &peer.node, far).lost() == 0
        });
        router.command("ikeep up gateways --timeout 60").ok();

        let (spis, counted) = (node.wait_for_children(&peer.node, 2), pings());
        for line in [
            "restart ikeep-block",
            "restart ikeep",
            "stop ikeep ikeep-standby",
            "start ikeep",
        ] {
            router.command(&format!("systemctl {line}")).ok();
        }
        counted.finish().assert_none_lost();
        assert_eq!(node.spis(), spis);
        assert_we_leaked_nothing(&capture);

        // A power cut can leave a file that was just saved full of zeros.
        router.write("/etc/ikeep/ikeep.toml", "\0\0\0\0");
        fs::remove_file(router.path("/go")).unwrap();
        router.boot(&LINKS);
        assert_it_drops(&node, &capture);
        router.write("/go", "");
        router.command("systemctl start ikeep").ok();
        let status = router.command("ikeep status").ok();
        assert!(
            status.contains("office") && status.contains("ikeep.toml:1: "),
            "{status}"
        );
        assert_it_drops(&node, &capture);

        // An operator may have the network stay down if the early step fails.
        router.offline("systemctl add-requires systemd-networkd.service ikeep-block.service");
        let broken = "[Service]\nExecStartPre=false\n";
        router.write(
            "/etc/systemd/system/ikeep-block.service.d/late.conf",
            broken,
        );
        router.boot(&LINKS);
        lab::wait_until("the boot is over", BOOT_SECONDS, || {
            router
                .command("systemctl is-system-running")
                .output()
                .stdout
                == "degraded\n"
        });
        assert_eq!(node.ip("link show dev eth0 up"), "");
        assert_we_leaked_nothing(&capture);
    });
}
