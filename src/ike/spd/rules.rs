//! The three policies of a pair of subnets: what names them, and what they say.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use super::POLICY_PRIORITIES;
use crate::ike::Gateways;
use crate::ike::{Direction, EspMode, Policy, PolicyId, Reqid, Rule, Subnets};

/// Inbound first, so that nothing is sent whose answer would be taken in the clear.
pub(super) const DIRECTIONS: [Direction; 3] = [Direction::In, Direction::Forward, Direction::Out];

impl PolicyId {
    pub fn new(subnets: Subnets, direction: Direction) -> Self {
        let Subnets {
            local,
            remote,
            interface,
            ports,
        } = subnets;
        let (source, destination) = match direction {
            Direction::Out => (local, remote),
            Direction::In | Direction::Forward => (remote, local),
        };
        Self {
            source,
            destination,
            direction,
            interface,
            ports,
            icmp_type: None,
        }
    }

    pub(in crate::ike) fn subnets(self) -> Subnets {
        let (local, remote) = match self.direction {
            Direction::Out => (self.source, self.destination),
            Direction::In | Direction::Forward => (self.destination, self.source),
        };
        Subnets {
            local,
            remote,
            interface: self.interface,
            ports: self.ports,
        }
    }

    pub(super) fn all(subnets: Subnets) -> [Self; 3] {
        DIRECTIONS.map(|direction| Self::new(subnets, direction))
    }

    pub(super) fn with_rule(self, rule: Rule) -> Policy {
        Policy {
            id: self,
            priority: match self.icmp_type {
                Some(_) => *POLICY_PRIORITIES.start(),
                None => priority(self.subnets()),
            },
            rule,
        }
    }
}

/// As in Libreswan, a protocol and each port count for more than any prefix.
pub(super) fn priority(subnets: Subnets) -> u32 {
    POLICY_PRIORITIES.end() - 0x200 * subnets.ports.narrowness() - subnets.prefix_bits()
}

/// Policies that drop all traffic between the subnets. A connection takes them over without a gap.
pub fn block_policies(subnets: Subnets) -> [Policy; 3] {
    PolicyId::all(subnets).map(|id| id.with_rule(Rule::Block))
}

pub(super) fn rule(id: PolicyId, mode: EspMode, reqid: Reqid, gateways: Option<Gateways>) -> Rule {
    if mode == EspMode::Transport {
        return Rule::Transport { reqid };
    }
    let tunnel = match (id.direction, gateways) {
        (Direction::Out, Some(it)) => Some((it.local, it.remote)),
        // Only a policy that leads somewhere makes the kernel report the traffic that it holds.
        (Direction::Out, None) => {
            let nowhere: IpAddr = match id.source.addr() {
                IpAddr::V4(_) => Ipv4Addr::LOCALHOST.into(),
                IpAddr::V6(_) => Ipv6Addr::LOCALHOST.into(),
            };
            Some((nowhere, nowhere))
        }
        // Naming no gateway lets SAs from the peer's old and new address both deliver. A reqid
        // that another program chose may be in use elsewhere, so it alone is not trusted.
        _ => (gateways.filter(|_| !reqid.is_ours())).map(|it| (it.remote, it.local)),
    };
    Rule::Protect { reqid, tunnel }
}

impl Policy {
    /// The reqid and the gateways of an outbound policy, unless it only holds or drops traffic.
    pub(super) fn outbound_tunnel(&self) -> Option<(Reqid, Gateways)> {
        match (self.id.direction, self.rule) {
            (
                Direction::Out,
                Rule::Protect {
                    reqid,
                    tunnel: Some((local, remote)),
                },
            ) if reqid.0 != 0 && local != remote => Some((reqid, Gateways { local, remote })),
            (Direction::Out, Rule::Transport { reqid }) if reqid.0 != 0 => {
                let (local, remote) = (self.id.source.addr(), self.id.destination.addr());
                Some((reqid, Gateways { local, remote }))
            }
            _ => None,
        }
    }
}
