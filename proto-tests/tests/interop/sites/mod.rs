//! The tunnels of real sites: many subnets, a LAN of their own, interfaces, spare peers and clouds.

mod branch;
mod clouds;
mod credentials;
pub mod plan;
mod reboots;
pub mod rekeying;
mod routed;
mod spares;
mod subnets;

use crate::operator::tunnels;
use proto_tests::lab::{self, Family, Gateway, Node, PATIENCE, Signal};

/// The first `count` inner IPv4 subnets of a node.
fn subnets_of(node: &Node, count: u8) -> Vec<String> {
    (0..count).map(|it| node.subnet(it, Family::V4)).collect()
}

/// Kills a daemon that reads its own files, and starts it again.
fn kill_and_start(host: &mut Gateway) {
    host.stop(Signal::SIGKILL);
    crate::config::start(host);
}

/// The cause that status gives for each connection that has one.
pub fn causes(ours: &Gateway) -> Vec<String> {
    let all = tunnels(ours).into_iter();
    all.filter_map(|it| Some(it["problem"]["cause"].as_str()?.into()))
        .collect()
}

#[track_caller]
fn wait_until_up(ours: &Gateway) {
    lab::wait_until("all connections are up", PATIENCE, || {
        tunnels(ours).iter().all(|it| it["state"] == "up")
    });
}

/// Has a node forward for the hosts behind it.
fn forward(node: &Node) {
    node.enter(|| std::fs::write("/proc/sys/net/ipv4/ip_forward", "1"))
        .unwrap();
}
