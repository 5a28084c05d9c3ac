//! Submariner's certificate mode, by the calls that its gateway makes. The daemon is the node's, and Open
//! vSwitch's monitor uses it too.

use super::monitor::{self, Keys, Switch, overlay, wait_for_overlay};
use super::{Host, NSS};
use crate::certificates::files;
use crate::standby::Standby;
use crate::support::cases;
use proto_tests::lab::Engine::{Ikeep, Libreswan5};
use proto_tests::lab::{self, Cable, Engine, Family, Lab, Node, Options, PATIENCE, Pings, Signal};

const FILE: &str = "/etc/ipsec.d/submariner.conf";

fn options() -> Options {
    monitor::install();
    Options::default().limit(900)
}

/// The gateway's container, which shares three directories with its node.
struct Container {
    inside: Host,
    name: String,
    section: String,
    /// ikeep's image starts one.
    _standby: Option<Standby>,
}

impl Container {
    fn start(host: &Host, peer: &Node, life: &str) -> Self {
        let (node, engine) = (&host.node, host.pod.engine);
        let inside = Host::with_tools(node, engine);
        for shared in ["/etc/ipsec.d", "/var/lib/ipsec/nss", "/run/pluto"] {
            inside.pod.bind(host.pod.path(shared), shared);
        }
        let name = format!(
            "submariner-cable-cluster{0}-192-0-2-{0}-v4-0-0",
            peer.number
        );
        let end = |side, node: &Node| {
            let (address, subnet) = (node.address(Family::V4), node.subnet(0, Family::V4));
            format!("    {side}={address}\n    {side}id=%fromcert\n    {side}subnet={subnet}\n")
        };
        let section = format!(
            "conn {name}\n{}    leftcert=subm-client-cert\n    leftrsasigkey=%cert\n    leftmodecfgclient=false\n{}    \
             auto=add\n    ikev2=insist\n    authby=rsasig\n    type=tunnel\n",
            end("left", node),
            end("right", peer),
        );
        let standby = || {
            Standby::run(
                inside.pod.clone(),
                "",
                &format!("node{}-{life}", node.number),
            )
        };
        Self {
            _standby: (engine == Ikeep).then(standby),
            inside,
            name,
            section,
        }
    }

    fn import(&self, suffix: &str) {
        let (inside, stem) = (&self.inside, format!("gateway{}", self.inside.node.number));
        inside
            .pod
            .write("/own.crt", files::read(&format!("{stem}{suffix}.crt")));
        inside
            .pod
            .write("/own.key", files::read(&format!("{stem}.key")));
        let ca = String::from_utf8(files::read("other-ca.crt")).unwrap();
        inside
            .pod
            .command(&format!("certutil -A -n subm-ca-cert -t CT, -a -d {NSS}"))
            .input(ca)
            .ok();
        inside.run("openssl pkcs12 -export -in /own.crt -inkey /own.key -out /own.p12 -name subm-client-cert -passout pass:");
        inside
            .pod
            .command(&format!("pk12util -i /own.p12 -d {NSS} -W"))
            .arg("")
            .ok();
    }

    fn add(&self) {
        self.inside.write(FILE, &self.section);
        self.inside.run(&format!("ipsec auto --add {}", self.name));
    }

    fn initiate(&self) {
        self.inside
            .run(&format!("ipsec whack --name {} --initiate", self.name));
    }

    /// By the gateway's own pattern.
    fn is_loaded(&self) -> bool {
        let start = format!("\"{}\":", self.name);
        self.inside
            .run("ipsec whack --status")
            .lines()
            .any(|it| it.starts_with(&start))
    }
}

fn restart_and_renewal_cost_nothing(lab: &Lab, engine: Engine, with_monitor: bool) {
    let (near, far) = (lab.node(1, 1), lab.node(2, 1));
    let mut hosts = [
        Host::with_tools(&near, Ikeep),
        Host::with_tools(&far, engine),
    ];
    hosts.iter_mut().for_each(Host::start);
    // Libreswan keeps for minutes the CAs that it first reads, and so would miss one that comes after the monitor's.
    let theirs = Container::start(&hosts[1], &near, "first");
    theirs.import("");
    let mut switches = Vec::new();
    if with_monitor {
        for (host, peer) in hosts.iter().zip([&far, &near]) {
            let mut switch = Switch::new(host, peer, "geneve", Keys::Ca).beside_others();
            switch.start_monitor(host);
            switches.push(switch);
        }
        wait_for_overlay(hosts.each_ref(), 2);
        // Beside Libreswan the monitor would delete the gateway's connection.
        if engine != Ikeep {
            switches[1].stop_monitor();
        }
    }

    let ours = Container::start(&hosts[0], &far, "first");
    // The gateway does not wait for its certificate, and never repeats a call that has failed.
    std::thread::scope(|scope| {
        scope.spawn(|| ours.add());
        ours.import("");
    });
    ours.initiate();
    theirs.add();
    near.wait_for_cable(&far, &Cable::default(), PATIENCE);
    near.wait_until_settled(&far);

    let of_overlay =
        with_monitor.then(|| Pings::between((&near, overlay(&near)), (&far, overlay(&far)), 50));
    let (pings, capture, spis) = (near.ping(&far, 50), lab.capture(), near.spis());
    drop(ours);
    let ours = Container::start(&hosts[0], &far, "second");
    ours.import("");
    ours.add();
    ours.initiate();
    ours.import("-renewed");
    lab::wait_until("the daemon has the new certificate", PATIENCE, || {
        let status: serde_json::Value =
            serde_json::from_str(&hosts[0].run(&format!("ikeep status --json {}", ours.name)))
                .unwrap();
        status["tunnels"][0]["certificate_seconds_left"]["local"].as_u64() > Some(400 * 86_400)
    });
    hosts[0].restart(Signal::SIGKILL);
    switches
        .iter_mut()
        .take(1)
        .for_each(|it| it.restart_monitor(&hosts[0]));
    assert!(ours.is_loaded() && ours.inside.active().contains(&ours.name));
    pings.finish().assert_none_lost();
    assert_eq!(near.spis(), spis);
    capture.seen().assert_no_cleartext();
    capture.seen().assert_not_negotiated_again();

    // This is all that the gateway does to disconnect.
    std::fs::remove_file(ours.inside.pod.path(FILE)).unwrap();
    let took = lab::wait_until("the tunnel ends", 2 * PATIENCE, || {
        near.spis().len() == spis.len() - 2
    });
    assert!(took.as_secs() >= 55 && !ours.is_loaded(), "{took:?}");
    of_overlay
        .into_iter()
        .for_each(|it| it.finish().assert_none_lost());
}

cases! { restart_and_renewal_cost_nothing, options();
    ikeep(Ikeep, false);
    soak:
    ikeep_beside_the_monitor(Ikeep, true),
    libreswan5_beside_the_monitor(Libreswan5, true),
}
