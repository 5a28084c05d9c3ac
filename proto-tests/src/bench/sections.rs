//! Open vSwitch's calls to the node's daemon, a process each, at native speed. Each names a section of a
//! large ipsec.conf.

use super::meter::{median, ms, timed};
use super::report::{Value, compare, grouped};
use super::site::process;
use super::{engines, tunnels};
use crate::lab::{self, Engine, Host, Lab, Node, PATIENCE, Signal};
use std::net::Ipv4Addr;

const CALLS: usize = 21;

pub fn run(lab: &Lab) {
    let node = lab.node(1, 0);
    for engine in engines(&[Engine::Ikeep, Engine::Libreswan5]) {
        for count in [100, 1000, 10_000].map(tunnels) {
            let row = format!("`ipsec add` from a file of {}, ms", grouped(count as f64));
            compare(&row, engine, Value::exact(one_add(&node, engine, count)));
        }
        let row = "`ipsec status` of 1,000 connections, ms";
        compare(
            row,
            engine,
            Value::exact(one_status(&node, engine, tunnels(1000))),
        );
    }
}

fn section(index: usize) -> String {
    let peer = Ipv4Addr::from_bits(Ipv4Addr::new(10, 200, 0, 1).to_bits() + index as u32);
    format!(
        "conn ovn-{index}-in-1\n    type=transport\n    auto=route\n    authby=secret\n    left=192.0.2.1\n    \
         right={peer}\n    leftprotoport=udp/6081\n    rightprotoport=udp\n    leftupdown=%disabled\n\n"
    )
}

/// The median time of the calls with these arguments. The daemon ends afterwards.
fn time(mut host: Host, calls: impl Iterator<Item = String> + Send) -> f64 {
    let one = |call: String| ms(timed(|| process("/usr/sbin/ipsec", &call)).0);
    let time = host.pod.enter(|| median(calls.take(CALLS).map(one)));
    host.stop(Signal::SIGKILL);
    host.node.ip("xfrm policy flush");
    time
}

fn one_add(node: &Node, engine: Engine, count: usize) -> f64 {
    let mut host = Host::new(node, engine);
    host.start();
    // Pluto reads its file a moment after it has started, and must not find the sections then.
    lab::sleep(2.0);
    host.write(
        "/etc/ipsec.conf",
        String::from_iter((0..count).map(section)),
    );
    time(host, (0..count).map(|it| format!("add ovn-{it}-in-1")))
}

fn one_status(node: &Node, engine: Engine, count: usize) -> f64 {
    let mut host = Host::new(node, engine);
    host.write(
        "/etc/ipsec.conf",
        String::from_iter((0..count).map(section)),
    );
    host.start();
    lab::wait_until("all have their policies", 10 * PATIENCE, || {
        node.policies()
            .iter()
            .filter(|it| it.direction == "out")
            .count()
            >= count
    });
    time(host, std::iter::repeat("status".into()))
}
