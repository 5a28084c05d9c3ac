//! Open vSwitch's calls to the node's daemon, a process each, at native speed. Each names a section of a
//! large ipsec.conf.

use super::meter::{median, ms, timed};
use super::report::{grouped, record};
use super::site::process;
use super::{engines, title, tunnels};
use crate::lab::{self, Engine, Lab, Node, PATIENCE, Pod, Signal};
use std::net::Ipv4Addr;

const CALLS: usize = 21;
const PLUTO: &str = "/usr/libexec/ipsec/pluto --config /etc/ipsec.conf --nofork --stderrlog";

pub fn run(lab: &Lab) {
    let node = lab.node(1, 0);
    for count in [100, 1000, 10_000].map(tunnels) {
        let size = grouped(count as f64);
        for engine in engines(&[Engine::Ikeep, Engine::Libreswan5]) {
            let row = format!("{size} connections, ms");
            record(
                "sections",
                &row,
                title(engine),
                one_add(&node, engine, count),
            );
        }
    }
}

fn section(index: usize) -> String {
    let peer = Ipv4Addr::from_bits(Ipv4Addr::new(10, 200, 0, 1).to_bits() + index as u32);
    format!(
        "conn ovn-{index}-in-1\n    type=transport\n    auto=route\n    authby=secret\n    left=192.0.2.1\n    \
         right={peer}\n    leftprotoport=udp/6081\n    rightprotoport=udp\n\n"
    )
}

fn one_add(node: &Node, engine: Engine, count: usize) -> f64 {
    let pod = Pod::new(node, engine);
    pod.write("/etc/ipsec.conf", "config setup\n");
    pod.write("/etc/ipsec.secrets", format!(": PSK \"{}\"\n", lab::PSK));
    let mut daemon = pod.command(PLUTO).spawn(engine.name());
    lab::wait_until("the daemon answers", PATIENCE, || {
        let mut listen = pod.command("ipsec whack --listen");
        pod.path("/run/pluto/pluto.ctl").exists() && listen.output().status.success()
    });
    // Pluto reads its file a moment after it has started, and must not find the sections then.
    lab::sleep(2.0);
    pod.write(
        "/etc/ipsec.conf",
        String::from_iter((0..count).map(section)),
    );
    let add = |index| process("/usr/sbin/ipsec add", &format!("ovn-{index}-in-1"));
    let time = pod.enter(|| median((0..CALLS.min(count)).map(|it| ms(timed(|| add(it)).0))));
    daemon.stop(Signal::SIGKILL);
    node.ip("xfrm policy flush");
    time
}
