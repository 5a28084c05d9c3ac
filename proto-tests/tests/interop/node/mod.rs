//! ikeep as a node's daemon, in the place of Pluto: transport mode, ipsec.conf and its callers.

mod calls;
mod database;
mod gateway;
mod mesh;
mod monitor;
mod openvswitch;
mod package;
mod site;
mod transport;

use proto_tests::lab::{self, Host, Node};

const GENEVE: u16 = 6081;
const NSS: &str = "sql:/var/lib/ipsec/nss";

/// The two sections for a Geneve port, as Open vSwitch's monitor writes them.
fn geneve_sections(
    port: &str,
    version: u32,
    ends: [&Node; 2],
    family: lab::Family,
    more: &str,
) -> String {
    let [left, right] = [ends[0].address(family), ends[1].public(family)];
    let section = |way, [near, far]: [&str; 2]| {
        format!(
            "conn {port}-{way}-{version}\n    type=transport\n    auto=route\n    authby=secret\n    left={left}\n    \
             right={right}\n    leftprotoport={near}\n    rightprotoport={far}\n{more}\n"
        )
    };
    section("in", ["udp/6081", "udp"]) + &section("out", ["udp", "udp/6081"])
}

/// Whether a datagram to the Geneve port, and its answer, pass in each direction.
fn geneve_passes(one: &Node, other: &Node, family: lab::Family) -> bool {
    [(one, other), (other, one)].into_iter().all(|(from, to)| {
        from.probe_port(
            from.address(family),
            to,
            (to.address(family), GENEVE).into(),
        )
        .lost()
            == 0
    })
}
