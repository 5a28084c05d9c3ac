//! The gateway's three modes, with two subnets a side.

use crate::support::{cases, tunnel};
use proto_tests::lab::Engine::{Ikeep, Libreswan4, Libreswan5, Strongswan};
use proto_tests::lab::Family::{V4, V6};
use proto_tests::lab::Mode::{Bidirectional, Client, Server};
use proto_tests::lab::{Cable, Engine, Family, Lab, Mode, Options};

const PLAIN: bool = false;
const UDP: bool = true;

fn carries(lab: &Lab, peer: Engine, cable: Cable) {
    let (ours, peer) = tunnel(lab, peer, &cable);
    let (before, capture) = (ours.traffic(), lab.capture());
    assert!(ours.node.reaches(&peer.node, &cable));

    let after = ours.traffic();
    assert_eq!(after.len(), cable.pairs.len(), "{after:?}");
    for connection in &ours.connections {
        let (old, new) = (before[&connection.name], after[&connection.name]);
        assert!(
            new.received > old.received && new.sent > old.sent,
            "{old:?}, then {new:?}"
        );
    }
    let seen = capture.seen();
    seen.assert_no_cleartext();
    let kinds = (seen.encapsulated_esp > 0, seen.plain_esp > 0);
    assert_eq!(kinds, (cable.encapsulated, !cable.encapsulated));
}

fn every_pair_carries_traffic(lab: &Lab, peer: Engine, mode: Mode, udp: bool, family: Family) {
    let cable = Cable::default().two_by_two().families(family, family);
    carries(lab, peer, cable.mode(mode).encapsulated(udp));
}

cases! { every_pair_carries_traffic, Options::default();
    libreswan4_client_udp(Libreswan4, Client, UDP, V4),
    libreswan5_bidirectional_udp(Libreswan5, Bidirectional, UDP, V4),
    libreswan5_server_udp(Libreswan5, Server, UDP, V4),
    libreswan5_ipv6_client_udp(Libreswan5, Client, UDP, V6),
    ikeep_bidirectional(Ikeep, Bidirectional, PLAIN, V4),
    ikeep_client_udp(Ikeep, Client, UDP, V4),
    ikeep_server(Ikeep, Server, PLAIN, V4),
    ikeep_ipv6_bidirectional_udp(Ikeep, Bidirectional, UDP, V6),
    ikeep_ipv6_server(Ikeep, Server, PLAIN, V6),
    strongswan_bidirectional(Strongswan, Bidirectional, PLAIN, V4);
    soak:
    libreswan4_bidirectional(Libreswan4, Bidirectional, PLAIN, V4),
    libreswan4_server(Libreswan4, Server, PLAIN, V4),
    libreswan4_ipv6_bidirectional(Libreswan4, Bidirectional, PLAIN, V6),
    libreswan4_ipv6_server_udp(Libreswan4, Server, UDP, V6),
    libreswan5_client(Libreswan5, Client, PLAIN, V4),
    libreswan5_ipv6_bidirectional(Libreswan5, Bidirectional, PLAIN, V6),
    libreswan4_bidirectional_udp(Libreswan4, Bidirectional, UDP, V4),
    libreswan4_client(Libreswan4, Client, PLAIN, V4),
    libreswan4_server_udp(Libreswan4, Server, UDP, V4),
    libreswan5_bidirectional(Libreswan5, Bidirectional, PLAIN, V4),
    libreswan5_client_udp(Libreswan5, Client, UDP, V4),
    libreswan5_server(Libreswan5, Server, PLAIN, V4),
    ikeep_bidirectional_udp(Ikeep, Bidirectional, UDP, V4),
    ikeep_client(Ikeep, Client, PLAIN, V4),
    ikeep_server_udp(Ikeep, Server, UDP, V4),
}

fn families_mix(lab: &Lab, peer: Engine, outer: Family, inner: Family, udp: bool) {
    carries(
        lab,
        peer,
        Cable::default().families(outer, inner).encapsulated(udp),
    );
}

cases! { families_mix, Options::default();
    libreswan5_ipv6_in_ipv4(Libreswan5, V4, V6, PLAIN),
    libreswan5_ipv4_in_ipv6(Libreswan5, V6, V4, PLAIN),
    strongswan_ipv6_in_ipv4_udp(Strongswan, V4, V6, UDP),
    ikeep_ipv4_in_ipv6_udp(Ikeep, V6, V4, UDP),
}

fn any_ports_work(lab: &Lab, peer: Engine, mode: Mode, udp: bool) {
    let cable = Cable::default().ports(4501, 14_500);
    carries(lab, peer, cable.mode(mode).encapsulated(udp));
}

cases! { any_ports_work, Options::default();
    libreswan4_bidirectional_udp(Libreswan4, Bidirectional, UDP),
    libreswan5_server_udp(Libreswan5, Server, UDP),
    ikeep_client_udp(Ikeep, Client, UDP);
    soak:
    libreswan5_bidirectional(Libreswan5, Bidirectional, PLAIN),
}
