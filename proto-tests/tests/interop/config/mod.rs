//! Mistakes in ikeep.toml and its keys, and the time before the network is up.

mod boot;
mod check;
mod mistakes;
mod sizes;
pub mod systemd;
mod withdrawal;

use crate::operator::{CONFIG, configured};
use proto_tests::lab::{self, Gateway, Node, PATIENCE};

/// A tunnel from node `me` to node `other`, between their subnets number `subnet`. Node 1 calls.
fn tunnel(name: &str, me: u8, other: u8, subnet: u8) -> String {
    format!(
        "[tunnels.{name}]\npeer = '192.0.2.{other}'\nlocal_id = '@{name}{me}'\n\
         remote_id = '@{name}{other}'\nlocal_subnets = ['10.{me}.{subnet}.0/24']\n\
         remote_subnets = ['10.{other}.{subnet}.0/24']\npsk_file = '{name}.psk'\ninitiate = {}\n",
        me == 1
    )
}

/// A plain host, not yet started, whose /etc/ikeep, data and state outlast its daemon.
pub fn host(node: &Node, toml: &str, keys: &[&str]) -> Gateway {
    let mut gateway = configured(node, toml);
    for (name, value) in [
        ("IKEEP_CONFIG", "/host/etc/ikeep.toml"),
        ("IKEEP_DATA_DIR", "/host/data"),
        ("IKEEP_STATE_DIR", "/host/state"),
    ] {
        gateway.env.push((name.into(), value.into()));
    }
    std::fs::remove_file(gateway.pod.path(CONFIG)).unwrap();
    write(&gateway, "ikeep.toml", toml);
    for name in keys {
        write(&gateway, &format!("{name}.psk"), lab::PSK);
    }
    gateway
}

pub fn write(host: &Gateway, name: &str, text: &str) {
    host.pod.write(&format!("/host/etc/{name}"), text);
}

fn delete(host: &Gateway, name: &str) {
    std::fs::remove_file(host.pod.path(&format!("/host/etc/{name}"))).unwrap();
}

#[track_caller]
pub fn start(host: &mut Gateway) {
    host.launch();
    lab::wait_until("ikeep answers", PATIENCE, || {
        assert!(host.daemon().is_running(), "the daemon has ended");
        host.pod.command("ikeep status").output().status.success()
    });
}
