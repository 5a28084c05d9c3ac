//! Debian's Open vSwitch on a host: its database, its switch, and the monitor that drives the IKE daemon.

use super::Host;
use crate::certificates::files;
use proto_tests::lab::{self, Engine, Family, Node, PATIENCE, Process, Signal};
use std::net::IpAddr;

const MONITOR: &str = "python3 /opt/monitor/usr/share/openvswitch/scripts/ovs-monitor-ipsec \
    unix:/run/openvswitch/db.sock --ike-daemon=libreswan -vconsole:info -vsyslog:off";
/// As OpenShift runs it.
const BESIDE_OTHERS: &str = "--no-restart-ike-daemon --ipsec-conf /etc/ipsec.d/openshift.conf \
    --root-ipsec-conf /etc/ipsec.conf --ipsec-d /var/lib/ipsec/nss";

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Keys {
    Psk,
    Ca,
    SelfSigned,
}

pub struct Switch {
    flags: &'static str,
    monitor: Option<Process>,
    _servers: [Process; 2],
}

/// The node's address on the overlay network.
pub fn overlay(node: &Node) -> IpAddr {
    [10, 99, 0, node.number].into()
}

/// Call it before the scenario.
pub fn install() {
    lab::openvswitch_root();
    files::folder();
}

impl Switch {
    /// A bridge with one port, `tun`, of this kind towards `peer`. The monitor is not started yet.
    pub fn new(host: &Host, peer: &Node, kind: &str, keys: Keys) -> Self {
        let (me, other) = (host.node.number, peer.number);
        std::fs::create_dir_all(host.pod.path("/run/openvswitch")).unwrap();
        host.run("ovsdb-tool create /run/openvswitch/conf.db");
        let server = |line: &str| {
            host.pod
                .command(&format!("{line} -vconsole:warn -vsyslog:off"))
                .spawn(&format!("node{me}-switch"))
        };
        let database =
            server("ovsdb-server /run/openvswitch/conf.db --remote=punix:/run/openvswitch/db.sock");
        host.run("ovs-vsctl --retry --no-wait init");
        let switch = server("ovs-vswitchd");

        let suffix = if keys == Keys::SelfSigned {
            "-self"
        } else {
            ""
        };
        for (name, file) in [
            ("own.crt", format!("ovs{me}{suffix}.crt")),
            ("own.key", format!("ovs{me}.key")),
            ("peer.crt", format!("ovs{other}{suffix}.crt")),
            ("ca.crt", "ca.crt".into()),
        ] {
            host.pod.write(&format!("/keys/{name}"), files::read(&file));
        }
        let own = "-- set Open_vSwitch . other_config:certificate=/keys/own.crt other_config:private_key=/keys/own.key";
        let authentication = match keys {
            Keys::Psk => format!("options:psk={}", lab::PSK.trim_end_matches('=')),
            Keys::Ca => {
                format!("options:remote_name=ovs{other} {own} other_config:ca_cert=/keys/ca.crt")
            }
            Keys::SelfSigned => format!("options:remote_cert=/keys/peer.crt {own}"),
        };
        let (local, remote) = (host.node.address(Family::V4), peer.address(Family::V4));
        // Libreswan's script takes seconds under emulation, and has nothing to do here.
        host.run(&format!(
            "ovs-vsctl add-br overlay -- add-port overlay tun -- set Interface tun type={kind} \
             options:local_ip={local} options:remote_ip={remote} options:ipsec_leftupdown=%disabled {authentication}"
        ));
        // Libreswan's `ipsec restart` takes systemd.
        let flags = if host.pod.engine == Engine::Ikeep {
            ""
        } else {
            "--no-restart-ike-daemon"
        };
        Self {
            flags,
            monitor: None,
            _servers: [database, switch],
        }
    }

    /// Has the monitor leave ipsec.conf to other callers.
    pub fn beside_others(self) -> Self {
        Self {
            flags: BESIDE_OTHERS,
            ..self
        }
    }

    pub fn start_monitor(&mut self, host: &Host) {
        let monitor = host.pod.command(&format!("{MONITOR} {}", self.flags));
        self.monitor = Some(monitor.spawn(&format!("node{}-monitor", host.node.number)));
    }

    pub fn log(&self) -> String {
        self.monitor.as_ref().unwrap().log()
    }

    /// Does `work`, and waits until the monitor has gone through all its connections once more.
    pub fn refresh_after(&mut self, work: impl FnOnce(&mut Self)) {
        let count = |it: &Self| it.log().matches("Refreshing is done").count();
        let before = count(self);
        work(self);
        lab::wait_until("the monitor has refreshed", 3 * PATIENCE, || {
            count(self) > before
        });
    }

    pub fn stop_monitor(&mut self) {
        self.monitor.take().unwrap().stop(Signal::SIGKILL);
    }

    pub fn restart_monitor(&mut self, host: &Host) {
        self.refresh_after(|it| {
            it.stop_monitor();
            it.start_monitor(host);
        });
    }
}

/// Waits until both daemons have a child for each connection, and then gives the bridges their addresses.
pub fn wait_for_overlay(hosts: [&Host; 2], connections: usize) {
    let of_port = |host: &Host| {
        host.active()
            .iter()
            .filter(|it| it.starts_with("tun-"))
            .count()
    };
    lab::wait_until("the connections are active", 3 * PATIENCE, || {
        hosts.iter().all(|it| of_port(it) == connections)
    });
    let [near, far] = hosts.map(|it| &it.node);
    near.wait_until_settled(far);
    for node in [near, far] {
        node.ip(&format!(
            "addr add {}/24 dev overlay\nlink set overlay up",
            overlay(node)
        ));
    }
    lab::wait_until("the overlay carries traffic", PATIENCE, || {
        near.probe(overlay(near), far, overlay(far)).lost() == 0
    });
}
