//! The commands of the node's callers, and files that are faulty or caught half written. No peer answers.

use super::{Host, geneve_sections};
use proto_tests::lab::{self, Engine, Family, Lab, Node, Options, PATIENCE, Signal};
use regex_lite::Regex;
use std::io::Write;

const FILE: &str = "/etc/ipsec.d/ovs.conf";

fn started(lab: &Lab) -> (Host, Node) {
    let (node, peer) = (lab.node(1, 1), lab.node(2, 1));
    let mut host = Host::new(&node, Engine::Ikeep);
    host.write(FILE, sections(&host, &peer, 1));
    host.start();
    (host, peer)
}

fn sections(host: &Host, peer: &Node, version: u32) -> String {
    geneve_sections("tun", version, [&host.node, peer], Family::V4, "")
}

/// What the monitor of versions 3.5 and 4.0 takes for loaded.
fn loaded(host: &Host) -> Vec<String> {
    let status = host.run("ipsec status --ctlsocket /run/pluto/pluto.ctl");
    let found = |pattern: &str| {
        let pattern = Regex::new(pattern).unwrap();
        Vec::from_iter(
            status
                .lines()
                .filter_map(|it| Some(pattern.captures(it)?[1].to_owned())),
        )
    };
    let names = found(r#""(.*)": \d+.*(===|\.\.\.).*"#);
    assert_eq!(names, found(r#""(.*)": [0-9a-f]+.*(===|\.\.\.).*"#));
    names
}

fn leaks(lab: &Lab, host: &Host, peer: &Node) -> bool {
    let capture = lab.capture();
    super::geneve_passes(&host.node, peer, Family::V4);
    host.node.reaches(peer, &Default::default());
    capture.seen().cleartext.contains_key(&1)
}

#[test]
fn openshifts_scripts_start_and_stop_the_daemon() {
    Options::native().run(|lab| {
        let (node, peer) = (lab.node(1, 0), lab.node(2, 0));
        let host = Host::new(&node, Engine::Ikeep);
        host.write(FILE, sections(&host, &peer, 1));
        host.run("/usr/libexec/ipsec/addconn --config /etc/ipsec.conf --checkconfig");
        host.run("/usr/libexec/ipsec/pluto --leak-detective --config /etc/ipsec.conf --logfile /pluto.log");
        let id = std::fs::read_to_string(host.pod.path("/run/pluto/pluto.pid")).unwrap();
        assert_eq!(std::fs::read_to_string(format!("/proc/{}/comm", id.trim())).unwrap(), "pluto\n");
        assert_eq!(loaded(&host), ["tun-in-1", "tun-out-1"]);
        assert!(host.run("ipsec status").contains("Total IPsec connections: loaded 2, active 0"));
        assert!(host.refusal("ipsec pluto --config /etc/ipsec.conf").contains("another daemon"));

        let version = Regex::new(r"^Libreswan v?(\d+)\..*$").unwrap();
        assert_eq!(&version.captures(host.run("ipsec --version").trim()).unwrap()[1], "5");
        assert!(host.refusal("ipsec pluto --selftest").contains("not validated under FIPS"));
        let policies = node.policies();
        for line in ["ipsec stop", "ipsec --stopnflog", "ipsec restart", "ipsec restart"] {
            host.run(line);
            assert_eq!(node.policies(), policies, "{line}");
        }
        assert_eq!(loaded(&host), ["tun-in-1", "tun-out-1"]);
    });
}

#[test]
fn file_that_is_empty_or_half_written_changes_nothing() {
    Options::native().run(|lab| {
        let (mut host, peer) = started(lab);
        let (whole, policies) = (sections(&host, &peer, 1), host.node.policies());
        // Cut here, the section is sound, and is for all traffic between the two nodes.
        let first = &whole[..whole.find("    leftprotoport").unwrap()];
        let mut file = std::fs::File::create(host.pod.path(FILE)).unwrap();
        for part in ["", first] {
            file.write_all(part.as_bytes()).unwrap();
            host.run("ipsec add tun-in-1");
            host.run("ipsec restart");
            host.restart(Signal::SIGKILL);
            assert_eq!(host.node.policies(), policies);
            assert_eq!(loaded(&host), ["tun-in-1", "tun-out-1"]);
            // The new daemon has never read the file, and does not take a part for it.
            assert!(host.refusal("ipsec add tun-in-1").contains("being written"));
            file.write_all(&whole.as_bytes()[part.len()..]).unwrap();
            drop(file);
            host.run("ipsec add tun-in-1");
            file = std::fs::File::create(host.pod.path(FILE)).unwrap();
        }
        assert_eq!(host.node.policies(), policies);
    });
}

#[test]
fn faulty_section_is_refused_by_name_and_its_traffic_dropped() {
    Options::native().run(|lab| {
        let (mut host, peer) = started(lab);
        let site = "conn site-1\n left=%defaultroute\n right=192.0.2.2\n leftsubnet=10.1.0.0/24\n \
            rightsubnet=10.2.0.0/24\n authby=secret\n auto=start\n";
        assert!(leaks(lab, &host, &peer));
        host.write("/etc/ipsec.d/site.conf", format!("{site} compress=yes\n"));
        assert!(
            host.refusal("ipsec start site-1")
                .contains("site.conf:8: compress")
        );
        assert!(!leaks(lab, &host, &peer));
        assert!(host.run("ikeep status").contains("site.conf:8: compress"));

        // After a boot without an address, it is known from the last time what to protect.
        host.restart(Signal::SIGTERM);
        host.stop(Signal::SIGKILL);
        host.node.ip("xfrm policy flush");
        host.run("ikeep block");
        assert!(!leaks(lab, &host, &peer));
        host.node.ip("addr del 192.0.2.1/24 dev eth0");
        host.start();
        assert!(host.run("ikeep status").contains("an address of this node"));
        host.node
            .ip("addr add 192.0.2.1/24 dev eth0\nroute add default via 192.0.2.254");
        assert!(!leaks(lab, &host, &peer));

        host.write("/etc/ipsec.d/site.conf", site);
        lab::wait_until("all is loaded", PATIENCE, || {
            !host.run("ikeep status").contains("error")
        });
        // The monitor would delete a connection of that name if it saw it.
        assert_eq!(loaded(&host), ["tun-in-1", "tun-out-1"]);
        assert!(
            host.run("ipsec whack --status")
                .contains("\"site-1\": tunnel 10.1.0.0/24")
        );
    });
}

#[test]
fn deleted_connection_stays_protected_while_it_may_come_back() {
    Options::native().run(|lab| {
        let (host, peer) = started(lab);
        let policies = host.node.policies();
        // The first is still in the file, and the second goes on under another number.
        host.run("ipsec auto --delete tun-in-1");
        host.write(FILE, sections(&host, &peer, 1).replace("out-1", "out-2"));
        host.run("ipsec auto --delete tun-out-1");
        lab::sleep(4.0);
        assert_eq!(
            (loaded(&host), host.node.policies()),
            (vec!["tun-out-2".into()], policies.clone())
        );

        host.write(FILE, "# IPsec is turned off.\n");
        host.run("ipsec delete tun-out-2");
        lab::wait_until("its policies go", 10, || {
            host.node.policies().len() == policies.len() - 3
        });
    });
}
