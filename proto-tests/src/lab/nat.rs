//! A home router in front of one node: IPv4 only, and no way through for plain ESP.

use super::Node;
use super::process::note;

pub struct Nat {
    router: Node,
    host: u8,
    port: u16,
    forwarded: Option<(u16, u16)>,
}

impl Nat {
    pub(super) fn with_node(number: u8, subnets: u8) -> (Node, Self) {
        let router = Node::on_bridge(number, 0);
        let node = Node::detached(number, true);
        router.enter(|| std::fs::write("/proc/sys/net/ipv4/ip_forward", "1").unwrap());
        router.ip(&format!(
            "link add lan up type veth peer eth0 netns {}
             addr add 172.16.{number}.1/24 dev lan",
            node.namespace_path()
        ));
        node.ip(&format!(
            "{}
             addr add 172.16.{number}.2/24 dev eth0
             route add default via 172.16.{number}.1",
            node.inner_setup(subnets)
        ));
        let nat = Self {
            router,
            host: number,
            port: 40_000,
            forwarded: None,
        };
        nat.apply();
        (node, nat)
    }

    /// Replaces the rules and forgets every mapping.
    fn apply(&self) {
        let (number, host, first, last) =
            (self.router.number, self.host, self.port, self.port + 99);
        let forward = self.forwarded.map_or(String::new(), |(outside, inside)| {
            format!("iifname eth0 udp dport {outside} dnat to 172.16.{number}.2:{inside};")
        });
        note(format_args!(
            "NAT {number} maps to 192.0.2.{host}:{first}-{last} {forward}"
        ));
        self.router.nft(&format!(
            "flush ruleset
             table ip router {{
               chain inward {{ type nat hook prerouting priority dstnat; {forward} }}
               chain outward {{ type nat hook postrouting priority srcnat;
                 oifname eth0 ip protocol udp snat to 192.0.2.{host}:{first}-{last}; }}
               chain through {{ type filter hook forward priority filter; ip protocol esp drop; }}
               chain local {{ type filter hook input priority filter; drop; }}
             }}"
        ));
        self.router.command("conntrack -F").ok();
    }

    /// Drops all mappings, and makes new ones on other ports.
    pub fn change_port(&mut self) {
        self.port += 100;
        self.apply();
    }

    /// Drops all mappings, and makes new ones on 192.0.2.`host`.
    pub fn change_address(&mut self, host: u8) {
        self.router
            .ip(&format!("addr add 192.0.2.{host}/24 dev eth0"));
        self.host = host;
        self.apply();
    }

    /// Forwards a UDP port to the node, as a load balancer does.
    pub fn forward(&mut self, outside: u16, inside: u16) {
        self.forwarded = Some((outside, inside));
        self.apply();
    }
}
