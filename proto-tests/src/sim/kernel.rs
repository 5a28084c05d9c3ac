//! Linux's xfrm, as far as a tunnel's traffic depends on it.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, SocketAddr};

use ikeep::crypto::{Protection, SaKeys};
use ikeep::ike::*;

use super::secs;

#[derive(Debug, Clone)]
pub struct KernelSa {
    pub sa: Sa,
    pub keys: SaKeys,
    pub usage: Usage,
}

#[derive(Debug, Default, Clone)]
pub struct Kernel {
    pub sas: BTreeMap<SaId, KernelSa>,
    pub policies: BTreeMap<PolicyId, Policy>,
    /// The objects of other programs, which ikeep must leave alone.
    pub foreign_sas: BTreeSet<SaId>,
    pub foreign_policies: BTreeSet<PolicyId>,
    pub uplink_blocks: BTreeSet<Subnets>,
    /// With whether each is up, and its MTU if one was asked for. A packet is routed through the one
    /// that its policy names.
    pub interfaces: BTreeMap<InterfaceId, (bool, Option<Mtu>)>,
    /// Another IKE daemon runs.
    pub other_daemon: bool,
    /// The kinds of operation that it refuses.
    pub refuses: BTreeSet<OpKind>,
    /// The chance in a hundred that an event is lost without a trace.
    pub event_loss: u64,
    acquired: BTreeMap<PolicyId, Time>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum OpKind {
    AddSa,
    MoveSa,
    RemoveSa,
    SetPolicy,
    RemovePolicy,
}

impl OpKind {
    pub const ALL: [Self; 5] = [
        Self::AddSa,
        Self::MoveSa,
        Self::RemoveSa,
        Self::SetPolicy,
        Self::RemovePolicy,
    ];

    pub(super) fn of(op: &KernelOp) -> Self {
        match op {
            KernelOp::AddSa(_) => Self::AddSa,
            KernelOp::MoveSa(_) => Self::MoveSa,
            KernelOp::RemoveSa(_) => Self::RemoveSa,
            KernelOp::SetPolicy(_) | KernelOp::SetUplinkBlock(_) | KernelOp::SetInterface(_) => {
                Self::SetPolicy
            }
            KernelOp::RemovePolicy(_)
            | KernelOp::RemoveUplinkBlock(_)
            | KernelOp::RemoveInterface(_) => Self::RemovePolicy,
        }
    }
}

/// The inner source and destination of a packet.
pub type Inner = (IpAddr, IpAddr);

#[derive(Debug, Clone)]
pub(super) struct Esp {
    pub id: SaId,
    pub source: IpAddr,
    pub encapsulation: Option<Encapsulation>,
    pub inner: Inner,
    cipher: (Protection, bool, SaKeys),
}

impl KernelSa {
    fn selects(&self, (source, destination): Inner) -> bool {
        (self.sa.selector)
            .is_none_or(|(from, to)| from.contains(&source) && to.contains(&destination))
    }

    fn satisfies(&self, policy: &Policy) -> bool {
        let (reqid, tunnel) = match (policy.rule, self.sa.mode) {
            (Rule::Protect { reqid, tunnel }, EspMode::Tunnel) => (reqid, tunnel),
            (Rule::Transport { reqid }, EspMode::Transport) => (reqid, None),
            _ => return false,
        };
        (reqid == self.sa.reqid || (reqid == Reqid(0) && self.sa.inbound))
            && tunnel.is_none_or(|ends| ends == (self.sa.source, self.sa.id.destination))
            && policy.id.interface == self.sa.interface
    }

    fn cipher(&self) -> (Protection, bool, SaKeys) {
        let suite = self.sa.suite;
        (suite.protection, suite.esn, self.keys.clone())
    }
}

impl Kernel {
    pub fn apply(&mut self, op: KernelOp) -> Result<(), &'static str> {
        match op {
            _ if self.refuses.contains(&OpKind::of(&op)) => return Err("the story says so"),
            KernelOp::AddSa(add) if self.sas.contains_key(&add.0.id) => return Err("File exists"),
            KernelOp::AddSa(add) => {
                let (sa, keys) = *add;
                let entry = KernelSa {
                    sa,
                    keys,
                    usage: Usage::default(),
                };
                self.sas.insert(entry.sa.id, entry);
                self.acquired.clear();
            }
            // An update cannot add or remove encapsulation, and overwrites the limits.
            KernelOp::MoveSa(moved) => {
                if let Some(KernelSa { sa, .. }) = self.sas.get_mut(&moved.id)
                    && sa.encapsulation.is_some() == moved.encapsulation.is_some()
                {
                    sa.encapsulation = moved.encapsulation;
                    sa.soft_packets = moved.soft_packets;
                }
            }
            KernelOp::RemoveSa(id) => drop(self.sas.remove(&id)),
            KernelOp::SetPolicy(policy) => drop(self.policies.insert(policy.id, policy)),
            KernelOp::RemovePolicy(id) => drop(self.policies.remove(&id)),
            KernelOp::SetUplinkBlock(block) => drop(self.uplink_blocks.insert(block.subnets)),
            KernelOp::RemoveUplinkBlock(block) => drop(self.uplink_blocks.remove(&block.subnets)),
            KernelOp::SetInterface(new) => {
                let (_, mtu) = self
                    .interfaces
                    .entry(InterfaceId::of(&new.name))
                    .or_insert((true, None));
                *mtu = new.mtu.or(*mtu);
            }
            KernelOp::RemoveInterface(name) => _ = self.interfaces.remove(&InterfaceId::of(&name)),
        }
        Ok(())
    }

    pub fn dump(&self) -> Dump {
        let found = |KernelSa { sa, usage, .. }: &KernelSa| FoundSa {
            id: sa.id,
            source: sa.source,
            reqid: sa.reqid,
            encapsulation: sa.encapsulation,
            usage: *usage,
        };
        Dump {
            sas: self.sas.values().map(found).collect(),
            policies: self.policies.values().copied().collect(),
            interfaces: (self
                .interfaces
                .iter()
                .map(|(&id, &(up, _))| FoundInterface { id, up }))
            .collect(),
            other_daemon: self.other_daemon,
        }
    }

    pub fn own_sas(&self) -> BTreeSet<SaId> {
        let own = |id: &SaId| !self.foreign_sas.contains(id);
        self.sas.keys().copied().filter(own).collect()
    }

    pub fn own_policies(&self) -> BTreeSet<PolicyId> {
        let own = |id: &PolicyId| !self.foreign_policies.contains(id);
        self.policies.keys().copied().filter(own).collect()
    }

    /// Packets here have no ports, so of the policies for their addresses only the first counts.
    fn policy(&self, direction: Direction, (source, destination): Inner) -> Option<&Policy> {
        (self.policies.values())
            .filter(|Policy { id, .. }| id.direction == direction && id.icmp_type.is_none())
            .filter(|Policy { id, .. }| id.source.contains(&source))
            .filter(|Policy { id, .. }| id.destination.contains(&destination))
            .min_by_key(|policy| policy.priority)
    }

    /// Whether packets between these two hosts are left alone, in both directions.
    pub fn passes(&self, (local, remote): Inner) -> bool {
        self.rules((local, remote))
            .all(|it| it.is_none_or(|rule| rule == Rule::Pass))
    }

    fn rules(&self, (local, remote): Inner) -> impl Iterator<Item = Option<Rule>> {
        let ways = [
            (Direction::Out, (local, remote)),
            (Direction::In, (remote, local)),
            (Direction::Forward, (remote, local)),
        ];
        (ways.into_iter()).map(|(direction, inner)| Some(self.policy(direction, inner)?.rule))
    }

    /// Whether packets between these two hosts neither leave nor enter in the clear, or, on a node
    /// that has withdrawn its policies, at least do not leave by the uplink.
    pub(super) fn covers(&self, (local, remote): Inner) -> bool {
        let blocks = |it: &Subnets| it.local.contains(&local) && it.remote.contains(&remote);
        self.uplink_blocks.iter().any(blocks)
            || self
                .rules((local, remote))
                .all(|it| it.is_some_and(|rule| rule != Rule::Pass))
    }

    /// Every form in which the packet may leave: of two SAs that fit, Linux may take either.
    pub(super) fn encrypt(&self, inner: Inner) -> Vec<Esp> {
        let leads_out = |it: &&Policy| {
            let is_up = |id| self.interfaces.get(&id).is_some_and(|(up, _)| *up);
            matches!(
                it.rule,
                Rule::Protect {
                    tunnel: Some(_),
                    ..
                } | Rule::Transport { .. }
            ) && it.id.interface.is_none_or(is_up)
        };
        let Some(policy) = self.policy(Direction::Out, inner).filter(leads_out) else {
            return Vec::new();
        };
        (self.sas.values())
            .filter(|entry| entry.sa.suite.esn || entry.usage.sequence < u32::MAX)
            .filter(|entry| !entry.sa.inbound && entry.satisfies(policy) && entry.selects(inner))
            .map(|entry| Esp {
                id: entry.sa.id,
                source: entry.sa.source,
                encapsulation: entry.sa.encapsulation,
                inner,
                cipher: entry.cipher(),
            })
            .collect()
    }

    pub(super) fn decrypt(&self, esp: &Esp) -> Result<(), &'static str> {
        let entry = self.sas.get(&esp.id).ok_or("no inbound SA has its SPI")?;
        let allowed = |direction| {
            (self.policy(direction, esp.inner)).is_some_and(|policy| entry.satisfies(policy))
        };
        if entry.sa.encapsulation.is_some() != esp.encapsulation.is_some() {
            Err("only one end encapsulates")
        } else if !entry.sa.inbound || entry.cipher() != esp.cipher {
            Err("the two ends' keys differ")
        } else if !entry.selects(esp.inner) {
            Err("it is outside the SA's selector")
        } else if !allowed(Direction::In) || !allowed(Direction::Forward) {
            Err("no inbound policy takes its SA")
        } else {
            Ok(())
        }
    }

    /// For a packet that found no SA. The larval SA silences further ones for 30 s.
    pub(super) fn acquire(&mut self, now: Time, inner: Inner) -> Option<KernelEvent> {
        let policy = *self.policy(Direction::Out, inner)?;
        let quiet = self.acquired.get(&policy.id).is_some_and(|end| now < *end);
        (!quiet && policy.rule.reqid().is_some()).then(|| {
            self.acquired.insert(policy.id, now + secs(30));
            KernelEvent::Acquire {
                policy: policy.id,
                packet: inner,
            }
        })
    }

    pub(super) fn count(&mut self, id: SaId) -> Option<KernelEvent> {
        let KernelSa { sa, usage, .. } = self.sas.get_mut(&id)?;
        usage.sequence = usage.sequence.saturating_add(1);
        usage.packets += 1;
        usage.bytes += 84;
        (sa.soft_packets == Some(usage.packets)).then_some(KernelEvent::Worn(id))
    }

    /// For a packet that was accepted: whether it came from elsewhere than its SA says.
    pub(super) fn mapping(&self, esp: &Esp) -> Option<KernelEvent> {
        let sa = &self.sas.get(&esp.id)?.sa;
        let from = SocketAddr::new(esp.source, esp.encapsulation?.source_port);
        (from != SocketAddr::new(sa.source, sa.encapsulation?.source_port))
            .then_some(KernelEvent::Moved { sa: sa.id, from })
    }
}
