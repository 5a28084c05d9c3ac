//! A full mesh whose nodes all start at once. The calls are the monitor's, made without its processes.

use super::{Host, geneve_passes, geneve_sections};
use ikeep::control::{PLUTO_SOCKET, Request, client};
use proto_tests::lab::{self, Engine, Family, Node, Options, PATIENCE, Signal};
use std::collections::BTreeSet;
use std::sync::Barrier;

fn others<'a>(nodes: &'a [Node], me: &'a Node) -> impl Iterator<Item = &'a Node> {
    nodes.iter().filter(|it| it.number != me.number)
}

fn call_as_the_monitor(host: &Host, nodes: &[Node], go: &Barrier) {
    let sections = |peer: &Node| {
        geneve_sections(
            &format!("ovn-{}", peer.number),
            1,
            [&host.node, peer],
            Family::V4,
            "",
        )
    };
    host.write(
        "/etc/ipsec.conf",
        String::from_iter(others(nodes, &host.node).map(sections)),
    );
    host.pod.enter(|| {
        let call = |request| client::call(&[PLUTO_SOCKET.as_ref()], &request).unwrap();
        go.wait();
        call(Request::Listen);
        for peer in others(nodes, &host.node) {
            let name = |way| format!("ovn-{}-{way}-1", peer.number);
            for way in ["in", "out"] {
                call(Request::Load {
                    name: name(way),
                    file: None,
                });
            }
            call(Request::Initiate(name("out")));
        }
    });
}

/// Whether each pair has just the four SAs of its two connections, and the same at both ends.
fn all_agree(nodes: &[Node]) -> bool {
    let of = |node: &Node| {
        BTreeSet::from_iter(
            node.sas()
                .iter()
                .map(|it| (it.source, it.destination, it.spi)),
        )
    };
    let tables = Vec::from_iter(nodes.iter().map(of));
    let all: BTreeSet<_> = tables.iter().flatten().collect();
    let per_node = 4 * (nodes.len() - 1);
    tables.iter().all(|it| it.len() == per_node) && 2 * all.len() == per_node * nodes.len()
}

#[test]
fn every_pair_agrees_and_passes_traffic() {
    let (count, rounds) = lab::scale((4, 1), (20, 20));
    lab::scale(Options::default(), Options::alone()).run(|lab| {
        let nodes = Vec::from_iter((1..=count).map(|it| lab.node(it, 0)));
        for round in 1..=rounds {
            let mut hosts = Vec::from_iter(nodes.iter().map(|it| Host::new(it, Engine::Ikeep)));
            hosts.iter_mut().for_each(Host::start);
            let (go, start) = (Barrier::new(hosts.len()), std::time::Instant::now());
            std::thread::scope(|scope| {
                for host in &hosts {
                    scope.spawn(|| call_as_the_monitor(host, &nodes, &go));
                }
            });
            lab::wait_until("both ends of each pair agree", 2 * PATIENCE, || {
                all_agree(&nodes)
            });
            let (took, capture) = (start.elapsed(), lab.capture());
            for (index, one) in nodes.iter().enumerate() {
                for other in &nodes[..index] {
                    assert!(
                        geneve_passes(one, other, Family::V4),
                        "nodes {} and {}",
                        one.number,
                        other.number
                    );
                }
            }
            capture.seen().assert_no_cleartext();
            lab::figure(format_args!(
                "round {round}: {count} nodes agree after {took:.1?}"
            ));
            for host in &mut hosts {
                host.stop(Signal::SIGKILL);
                host.node.ip("xfrm policy flush\nxfrm state flush");
            }
        }
    });
}
