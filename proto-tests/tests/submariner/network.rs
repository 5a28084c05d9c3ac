//! The clusters' addresses, and the router between them.
//!
//! Node N of cluster C is 172.16.C.N, and has a pod at 10.C.N.2. Behind a 1:1 NAT its public address
//! is 198.51.100.CN. All nodes are on the lab's bridge, whose namespace routes between the clusters
//! but drops the pods' own addresses, so a ping that arrives went through a tunnel.

use proto_tests::lab::{Lab, Node};
use std::fs;

/// Clusters 1 and 3 are under test, and 2 and 4 are their remotes.
pub const CLUSTERS: [u8; 4] = [1, 2, 3, 4];

/// How a scenario's clusters reach each other, and so which mode Submariner chooses.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Layout {
    /// The default: both ends initiate, with plain ESP between private addresses.
    Bidirectional,
    /// The remote is a preferred server.
    Client,
    /// The cluster under test is a preferred server.
    Server,
    /// It is a preferred server behind a load balancer, and the remote is behind a 1:1 NAT.
    Balanced,
    /// Both are behind 1:1 NATs, and their nodes' private addresses are among those of their pods.
    NatInsideSubnets,
}

impl Layout {
    pub fn has_nat(self) -> bool {
        matches!(self, Self::Balanced | Self::NatInsideSubnets)
    }

    pub fn is_server(self, cluster: u8) -> bool {
        match cluster % 2 {
            1 => matches!(self, Self::Server | Self::Balanced),
            _ => self == Self::Client,
        }
    }

    pub fn is_balanced(self, cluster: u8) -> bool {
        self == Self::Balanced && cluster % 2 == 1
    }

    /// A cluster's subnets for services and for pods. A cable has a connection for each pair, and each
    /// costs three calls, so the remote does without services.
    pub fn subnets(self, cluster: u8) -> (String, String) {
        let pods = format!("10.{cluster}.0.0/16");
        match self {
            Self::NatInsideSubnets => (String::new(), format!("172.16.{cluster}.0/24,{pods}")),
            _ if cluster.is_multiple_of(2) => (String::new(), pods),
            _ => (format!("10.10{cluster}.0.0/16"), pods),
        }
    }
}

pub fn balancer(cluster: u8) -> String {
    format!("203.0.113.{cluster}")
}

/// One of a cluster's two nodes.
#[derive(Clone, Copy)]
pub struct Place {
    pub cluster: u8,
    node: u8,
}

impl Place {
    pub fn all_in(cluster: u8) -> [Self; 2] {
        [1, 2].map(|node| Self { cluster, node })
    }

    fn number(self) -> u8 {
        10 * self.cluster + self.node
    }

    pub fn name(self) -> String {
        format!("node{}", self.number())
    }

    pub fn private(self) -> String {
        format!("172.16.{}.{}", self.cluster, self.node)
    }

    pub fn public(self) -> String {
        format!("198.51.100.{}", self.number())
    }

    /// The first three bytes of its pods' addresses.
    pub fn pods(self) -> String {
        format!("10.{}.{}", self.cluster, self.node)
    }
}

fn route_packets(node: &Node) {
    node.enter(|| {
        for (name, value) in [
            ("ip_forward", "1"),
            ("conf/all/rp_filter", "2"),
            // The clusters share a bridge, but must not find each other on it.
            ("conf/all/arp_ignore", "2"),
            ("conf/all/accept_redirects", "0"),
            ("conf/all/send_redirects", "0"),
            ("conf/default/send_redirects", "0"),
        ] {
            fs::write(format!("/proc/sys/net/ipv4/{name}"), value).unwrap();
        }
    });
}

pub fn build_router(layout: Layout) {
    let router = Node::bridge();
    route_packets(&router);
    fs::write("/proc/sys/net/ipv4/conf/br0/send_redirects", "0").unwrap();
    let addresses = CLUSTERS.map(|cluster| format!("addr add 172.16.{cluster}.254/24 dev br0"));
    router.ip(&addresses.join("\n"));

    let (mut inward, mut outward) = (String::new(), String::new());
    for place in CLUSTERS.into_iter().flat_map(Place::all_in) {
        let (private, public) = (place.private(), place.public());
        if layout.has_nat() {
            outward += &format!("ip saddr {private} snat to {public};");
        }
        if layout.has_nat() && !layout.is_balanced(place.cluster) {
            inward += &format!("ip daddr {public} dnat to {private};");
        }
    }
    let private = if layout.has_nat() { "drop" } else { "accept" };
    router.nft(&format!(
        "table ip router {{
           chain balancer1 {{ }}
           chain balancer3 {{ }}
           set blocked {{ type ipv4_addr; }}
           chain inward {{ type nat hook prerouting priority dstnat;
             jump balancer1; jump balancer3; {inward} }}
           chain outward {{ type nat hook postrouting priority srcnat; {outward} }}
           chain through {{ type filter hook forward priority filter; policy {private};
             ip saddr @blocked udp dport 4490 drop;
             ip saddr 10.0.0.0/8 drop; udp dport 4800 drop; ct status dnat accept; }}
           chain silent {{ type filter hook output priority filter; ip protocol icmp drop; }}
         }}"
    ));
}

/// Has a cluster's load balancer send everything to this node.
pub fn balance_to(place: Place) {
    let (router, cluster) = (Node::bridge(), place.cluster);
    let (front, back) = (balancer(cluster), place.private());
    router.nft(&format!(
        "flush chain ip router balancer{cluster}
         add rule ip router balancer{cluster} ip daddr {front} udp dport {{ 4490, 4500 }} dnat to {back}"
    ));
    // It fails if there was no flow to forget.
    let _ = router.command(&format!("conntrack -D -d {front}")).output();
}

/// Drops the NAT discovery of a cluster's first node, as a firewall that opens only the tunnel's port does.
pub fn block_discovery(cluster: u8, blocked: bool) {
    let verb = if blocked { "add" } else { "delete" };
    let gateway = Place::all_in(cluster)[0].private();
    Node::bridge().nft(&format!("{verb} element ip router blocked {{ {gateway} }}"));
}

/// A cluster's nodes, each with its pod. A link of their own carries the traffic between their pods.
pub fn build_cluster(lab: &Lab, cluster: u8) -> [(Place, Node, Node); 2] {
    let places = Place::all_in(cluster);
    let nodes = places.map(|place| lab.node(place.number(), 0));
    let far = nodes[1].namespace_path();
    nodes[0].ip(&format!("link add cni type veth peer cni netns {far}"));
    [0, 1].map(|index| {
        let (place, other, node) = (places[index], places[1 - index], nodes[index].clone());
        route_packets(&node);
        node.ip(&format!(
            "addr flush dev eth0
             addr add {}/24 dev eth0
             route replace default via 172.16.{cluster}.254
             link set cni up
             addr add 192.168.0.{}/24 dev cni
             route add {}.0/24 via 192.168.0.{}",
            place.private(),
            place.node,
            other.pods(),
            other.node
        ));
        let pod = node.attach(&place.pods());
        (place, node, pod)
    })
}
