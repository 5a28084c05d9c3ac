//! The package that stands in for Libreswan, on a machine with systemd: the way there, and the way back.

use super::Host;
use super::site::site_conf;
use crate::config::systemd::Machine;
use proto_tests::lab::{self, Cable, Engine, Options, PATIENCE};
use std::path::PathBuf;
use std::process::Command;

fn image() -> PathBuf {
    lab::debian_root(
        "systemd-libreswan",
        "trixie",
        &[
            "systemd",
            "systemd-sysv",
            "kmod",
            "libreswan",
            "dpkg-repack",
        ],
    )
}

/// The commands of one block in the manual.
fn steps(heading: &str) -> String {
    let page = std::fs::read_to_string(lab::checkout().join("docs/node.md")).unwrap();
    let section = page.split_once(heading).unwrap().1;
    section
        .split_once("```sh\n")
        .unwrap()
        .1
        .split_once("```")
        .unwrap()
        .0
        .into()
}

#[test]
#[ignore = "for `make soak`"]
fn it_replaces_libreswan_without_loss_and_gives_way_again() {
    image();
    Options::alone().limit(1200).run(|lab| {
        let (near, far, cable) = (lab.node(1, 2), lab.node(2, 2), Cable::default());
        crate::overtakers::load_modules(&near);
        let mut peer = Host::new(&far, Engine::Libreswan5);
        peer.write("/etc/ipsec.conf", site_conf().replace("auto=start", "auto=add"));
        peer.start();
        let mut machine = Machine::without_ikeep(&near, &image());
        machine.write("/etc/ipsec.conf", &site_conf());
        machine.write("/etc/ipsec.secrets", &format!(": PSK \"{}\"\n", lab::PSK));
        machine.write(
            "/etc/systemd/network/eth0.network",
            "[Match]\nName=eth0\n[Network]\nAddress=192.0.2.1/24\nGateway=192.0.2.254\nLinkLocalAddressing=no\n",
        );
        machine.offline("systemctl enable ipsec");
        let mut build = Command::new(lab::checkout().join("deploy/ipsec/build"));
        build.arg(lab::ikeep_binary()).arg(machine.path("/ikeep-ipsec.deb"));
        assert!(build.env("DPKG_DEB_COMPRESSOR_TYPE", "none").status().unwrap().success());
        machine.boot(&["eth0"]);
        let shell = |machine: &Machine, script: &str| machine.command("sh -ec").arg(script).ok();
        near.wait_for_cable(&far, &cable, 5 * PATIENCE);
        let old = near.wait_for_children(&far, 2);
        shell(&machine, "cd /; DPKG_DEB_COMPRESSOR_TYPE=none dpkg-repack libreswan; mv libreswan_*.deb libreswan.deb");

        let (pings, capture) = (near.ping(&far, 50), lab.capture());
        // The machine has no apt, which removes the one package before it installs the other.
        let with_dpkg = |steps: String| {
            steps
                .replace("apt install ./", "dpkg -r libreswan; dpkg -i /")
                .replace("apt install libreswan", "dpkg -r ikeep-ipsec; dpkg -i /libreswan.deb")
        };
        shell(&machine, &with_dpkg(steps("### The way there")));
        lab::wait_until("Pluto's SAs are replaced", PATIENCE, || near.spis().is_disjoint(&old));
        // The peer keeps the dead Pluto's SAs too.
        let spis = near.spis();
        assert_eq!(spis.len(), 4);
        shell(&machine, "ipsec restart; systemctl restart ipsec; dpkg -i /ikeep-ipsec.deb; systemctl is-active ipsec; pgrep -x pluto");
        assert_eq!(near.spis(), spis);
        assert!(shell(&machine, "ikeep status").contains("A standby guards"));
        pings.finish().assert_none_lost();
        capture.seen().assert_no_cleartext();

        machine.boot(&["eth0"]);
        near.wait_for_cable(&far, &cable, 5 * PATIENCE);
        assert_eq!(capture.seen().cleartext.get(&1), None);

        shell(&machine, &with_dpkg(steps("### The way back")));
        lab::wait_until("Libreswan has its tunnels again", 2 * PATIENCE, || {
            machine.command("ipsec trafficstatus").output().stdout.lines().count() == 2
        });
        near.wait_for_cable(&far, &cable, PATIENCE);
        assert!(!machine.path("/usr/bin/ikeep").exists());
    });
}
