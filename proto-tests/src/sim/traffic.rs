//! Packets through the tunnels. Real ones count and raise kernel events. Probes leave no mark, and
//! ask after each change of a kernel whether any packet could be lost.

use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::time::Duration;

use ikeep::ike::{Encapsulation, Subnets};

use super::excuses::Excuses;
use super::kernel::{Esp, Inner};
use super::world::Due;
use super::{World, millis, secs};

/// How long a slow packet is on its way. A fast one takes no time, and so overtakes IKE.
const STRAGGLER: Duration = millis(900);

#[derive(Default)]
pub struct Traffic {
    /// No real packets are sent.
    pub idle: bool,
    /// Set by a story in which packets may be lost. Otherwise, once a pair of subnets has carried
    /// traffic both ways, the loss of one packet is a violation.
    pub lossy: bool,
    pub(super) excuses: Excuses,
    proven: BTreeSet<Inner>,
}

impl Traffic {
    pub(super) const INTERVAL: Duration = secs(1);

    /// Packets between these hosts may be lost, until they have passed both ways again.
    pub(super) fn forget(&mut self, (one, other): Inner) {
        (self.proven).retain(|it| *it != (one, other) && *it != (other, one));
    }
}

pub(super) struct Packet {
    from: usize,
    esp: Esp,
    real: bool,
}

/// A host in each subnet.
pub(super) fn hosts(subnets: Subnets) -> Inner {
    (subnets.local.broadcast(), subnets.remote.broadcast())
}

impl World {
    /// Forgets past losses: from now on, there must be none.
    pub fn forbid_loss(&mut self) {
        self.traffic.lossy = true;
        self.run(STRAGGLER);
        self.traffic.lossy = false;
        self.traffic.proven.clear();
        self.probe();
    }

    /// Whether every connection that a gateway wants carries traffic.
    pub fn carries_all(&self) -> bool {
        (self.flows()).all(|(node, inner)| self.passage(node, inner).is_ok())
    }

    /// Whether a packet of this connection would reach the other side.
    pub fn carries(&self, node: usize, name: &str) -> bool {
        let subnets = self.nodes[node].wanted[name].0.subnets;
        self.passage(node, hosts(subnets)).is_ok()
    }

    fn flows(&self) -> impl Iterator<Item = (usize, Inner)> {
        self.nodes.iter().enumerate().flat_map(|(index, node)| {
            (node.wanted.values()).map(move |(connection, _)| (index, hosts(connection.subnets)))
        })
    }

    pub(super) fn passage(&self, node: usize, inner: Inner) -> Result<(), &'static str> {
        self.passage_except(node, inner, |_| false)
    }

    fn passage_except(
        &self,
        node: usize,
        inner: Inner,
        excused: impl Fn(&Esp) -> bool,
    ) -> Result<(), &'static str> {
        let forms = self.nodes[node].kernel.encrypt(inner);
        if forms.is_empty() {
            return Err("no outbound SA takes it");
        }
        (forms.into_iter().filter(|esp| !excused(esp)))
            .try_for_each(|esp| self.receiver(node, esp).map(drop))
    }

    /// The node that accepts the packet, and the packet as it arrives there.
    fn receiver(&self, from: usize, mut esp: Esp) -> Result<(usize, Esp), &'static str> {
        let ports = esp.encapsulation;
        let [source, destination] = [
            SocketAddr::new(esp.source, ports.map_or(0, |it| it.source_port)),
            SocketAddr::new(
                esp.id.destination,
                ports.map_or(0, |it| it.destination_port),
            ),
        ];
        let (to, destination) = (self.inside(destination))
            .filter(|_| self.online(from) && (ports.is_some() || self.nodes[from].nat.is_none()))
            .ok_or("the network does not deliver it")?;
        if ports.is_some() && !self.nodes[to].listens(destination) {
            return Err("no socket is open on its port");
        }
        let source = self.outside(from, source);
        (esp.source, esp.id.destination) = (source.ip(), destination.ip());
        esp.encapsulation = ports.map(|_| Encapsulation {
            source_port: source.port(),
            destination_port: destination.port(),
        });
        self.nodes[to].kernel.decrypt(&esp).map(|()| (to, esp))
    }

    fn lost(&self, inner @ (source, destination): Inner, why: &str) {
        let wanted = |inner| self.flows().any(|(_, flow)| flow == inner);
        assert!(
            !(self.traffic.proven.contains(&inner)
                && wanted(inner)
                && wanted((destination, source))),
            "invariant 4: a packet from {source} to {destination} is lost: {why}"
        );
    }

    pub(super) fn probe(&mut self) {
        if self.traffic.lossy {
            return self.traffic.proven.clear();
        }
        let passing: BTreeSet<Inner> = (self.flows())
            .filter(|&(node, inner)| {
                // An excused loss does not end the watch over these hosts, and does not begin it.
                let proven = self.traffic.proven.contains(&inner);
                let excused = |esp: &Esp| proven && self.traffic.excuses.cover(esp.id.spi, false);
                let passage = self.passage_except(node, inner, excused);
                passage.map_err(|why| self.lost(inner, why)).is_ok()
            })
            .map(|(_, inner)| inner)
            .collect();
        let both_ways = |&(from, to): &Inner| passing.contains(&(to, from));
        self.traffic.proven = passing.iter().copied().filter(both_ways).collect();
    }

    /// Sends slow probes in every form that the node's kernel has just now.
    pub(super) fn launch_stragglers(&mut self, from: usize) {
        let proven = self.traffic.proven.iter();
        let kernel = &self.nodes[from].kernel;
        for esp in proven
            .flat_map(|inner| kernel.encrypt(*inner))
            .collect::<Vec<_>>()
        {
            let real = false;
            self.schedule(STRAGGLER, Due::Packet(Box::new(Packet { from, esp, real })));
        }
    }

    pub(super) fn send_traffic(&mut self) {
        if self.traffic.idle {
            return;
        }
        for (from, inner) in self.flows().collect::<Vec<_>>() {
            let node = &mut self.nodes[from];
            let mut forms = node.kernel.encrypt(inner);
            let event = if forms.is_empty() {
                node.kernel.acquire(self.now, inner)
            } else {
                let esp = forms.swap_remove(self.rng.below(forms.len()));
                if let (Some(nat), Some(ports)) = (&mut node.nat, esp.encapsulation) {
                    nat.open.insert(ports.source_port);
                }
                let event = node.kernel.count(esp.id);
                let real = true;
                self.schedule(
                    Self::LATENCY,
                    Due::Packet(Box::new(Packet { from, esp, real })),
                );
                event
            };
            event.into_iter().for_each(|it| self.kernel_event(from, it));
        }
    }

    pub(super) fn arrive(&mut self, packet: &Packet) {
        match self.receiver(packet.from, packet.esp.clone()) {
            Ok((to, esp)) if packet.real => {
                let kernel = &mut self.nodes[to].kernel;
                for event in [kernel.count(esp.id), kernel.mapping(&esp)]
                    .into_iter()
                    .flatten()
                {
                    self.kernel_event(to, event);
                }
            }
            Err(_) if self.traffic.excuses.cover(packet.esp.id.spi, true) => {}
            Err(why) if !packet.real && !self.traffic.lossy => {
                self.lost(packet.esp.inner, &format!("when it arrives, {why}"));
            }
            _ => {}
        }
    }
}
