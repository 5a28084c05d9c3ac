//! Layouts from the field: a full mesh, and gateways inside their own tunnelled subnets.

use crate::support::{Kind, cases, one_sided, rekey};
use proto_tests::lab::Engine::{Ikeep, Libreswan5, Strongswan};
use proto_tests::lab::{
    self, Cable, Engine, Family, Gateway, Lab, Options, PATIENCE, Pings, Signal,
};

/// Only one is Libreswan: two that start at once can each drop their own IKE SA for the other's.
fn ten_gateways_start_at_once(lab: &Lab, first: Engine) {
    let cable = Cable::default();
    let nodes: Vec<_> = (1..=10).map(|number| lab.node(number, 1)).collect();
    let engine = |number| if number == 1 { first } else { Ikeep };
    let mut gateways: Vec<_> = nodes
        .iter()
        .map(|node| Gateway::new(node, engine(node.number)))
        .collect();
    let start = std::time::Instant::now();
    std::thread::scope(|scope| {
        for gateway in &mut gateways {
            scope.spawn(|| {
                gateway.start();
                for peer in &nodes {
                    if peer.number != gateway.node.number {
                        gateway.connect(peer, &cable);
                    }
                }
            });
        }
    });
    let all_reach = || {
        let mut firsts = nodes.iter().enumerate();
        firsts.all(|(index, node)| nodes[..index].iter().all(|peer| node.reaches(peer, &cable)))
    };
    lab::wait_until("all 45 tunnels carry traffic", PATIENCE, all_reach);
    let took = start.elapsed();

    for gateway in gateways.iter().filter(|gateway| gateway.engine == Ikeep) {
        lab::wait_until("no duplicate is left", PATIENCE, || {
            gateway.node.sas().len() == 18
        });
        assert_eq!(gateway.traffic().len(), 9);
    }
    assert!(all_reach());
    lab::figure(format!("mesh of ten: up in {took:.1?}"));
}

cases! { ten_gateways_start_at_once, Options::alone(); with_a_libreswan(Libreswan5) }

fn own_address_may_lie_in_a_tunnelled_subnet(lab: &Lab, peer: Engine, udp: bool) {
    let cable = one_sided().encapsulated(udp);
    let (mut ours, mut peer) = (lab.gateway(1, Ikeep), lab.gateway(2, peer));
    let (near, far) = (ours.node.clone(), peer.node.clone());
    let around = |cable: Cable, local, remote, subnets: [&str; 2]| {
        let mut connections = cable.connections(local, remote);
        [connections[0].local_subnet, connections[0].remote_subnet] = subnets.map(String::from);
        connections
    };
    peer.add(&around(
        cable.reversed(),
        &far,
        &near,
        ["192.0.2.2/31", "192.0.2.0/31"],
    ));
    ours.add(&around(
        cable,
        &near,
        &far,
        ["192.0.2.0/31", "192.0.2.2/31"],
    ));
    near.wait_for_children(&far, 1);
    let (own, other) = (near.address(Family::V4), far.address(Family::V4));
    lab::wait_until("pings pass", PATIENCE, || {
        near.probe(own, &far, other).lost() == 0
    });

    ours.restart(Signal::SIGKILL);
    let (capture, pings) = (
        lab.capture(),
        Pings::between((&near, own), (&far, other), 20),
    );
    // The capture sees these only if they bypass the tunnel.
    rekey(&ours, Kind::Ike, &capture);
    rekey(&peer, Kind::Child, &capture);
    let (loss, seen) = (pings.finish(), capture.seen());
    loss.assert_none_lost();
    assert!(
        seen.plain_esp + seen.encapsulated_esp >= loss.sent(),
        "pings went in the clear"
    );
}

cases! { own_address_may_lie_in_a_tunnelled_subnet, Options::default();
    libreswan5(Libreswan5, false),
    ikeep_udp(Ikeep, true);
    soak:
    strongswan_udp(Strongswan, true),
}
