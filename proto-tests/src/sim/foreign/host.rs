//! The model's place in the world: its inputs, its datagrams, and its node's kernel.

use std::time::Duration;

use ikeep::ike::*;
use ikeep::wire::{Datagram, IKE_PORT, IkeSpi, Message, NAT_T_PORT, Payload};

use super::{Foreign, Output};
use crate::sim::agreement::ChildSpis;
use crate::sim::trace::describe_op;
use crate::sim::{Fate, Seen, World, minutes};

impl World {
    #[track_caller]
    pub fn foreign(&mut self, node: usize) -> &mut Foreign {
        let foreign = self.nodes[node].foreign.as_mut();
        foreign.expect("the node runs another daemon")
    }

    /// Nothing tells ikeep that Libreswan has stopped resending a request, or has dropped a child
    /// and forgotten its Delete. ikeep's next rekey mends either, and this brings that rekey forward
    /// by some hours. If ikeep has lost the IKE SA, only a restart of the stuck peer helps.
    pub fn free_stuck_peer(&mut self, waited: Duration) {
        let Some(peer) = self.nodes.iter().position(|node| node.foreign.is_some()) else {
            return;
        };
        let (node, ike) = (1 - peer, self.foreign(peer).is_stuck());
        if ike && waited > minutes(7) {
            self.restart(peer, Duration::ZERO, false);
        } else if ike || self.foreign(peer).has_forgotten_delete() {
            for name in Vec::from_iter(self.nodes[node].wanted.keys().cloned()) {
                // The connection may have no SA just now.
                self.command(node, Command::Rekey { name, ike }).ok();
            }
        }
    }

    /// Such a daemon keeps nothing when it stops, and flushes the kernel.
    pub(in crate::sim) fn reset_foreign(&mut self, node: usize, running: bool) {
        let (rng, now) = (self.rng.fork(), self.now);
        let foreign = self.foreign(node);
        *foreign = Foreign {
            computing: foreign.computing,
            running,
            now,
            ..Foreign::with_rng(foreign.profile, rng)
        };
        let ports = [IKE_PORT, NAT_T_PORT].into_iter().filter(|_| running);
        let address = None;
        self.nodes[node].listeners = ports.map(|port| Listener { address, port }).collect();
        self.install_foreign(node);
    }

    pub(in crate::sim) fn command_foreign(&mut self, node: usize, command: Command) {
        if self.foreign(node).running && !matches!(command, Command::Polled) {
            self.note(node, || match &command {
                Command::Add(connection) => format!("Add({})", connection.name),
                other => format!("{other:?}"),
            });
            self.foreign(node).now = self.now;
            self.foreign(node).command(command);
        }
    }

    pub(in crate::sim) fn step_foreign(&mut self, node: usize, input: Input<'_>) {
        let host = &mut self.nodes[node];
        let Some(foreign) = host.foreign.as_mut().filter(|it| it.running) else {
            return;
        };
        foreign.now = self.now;
        foreign.psk.clone_from(&host.psk);
        match input {
            Input::Datagram { path, bytes } => {
                if let Datagram::Ike(message) = Datagram::classify(path.local.port(), bytes) {
                    foreign.receive(path, message);
                }
            }
            Input::Kernel(KernelEvent::Acquire { policy, .. }) => foreign.on_acquire(policy),
            _ => {}
        }
        foreign.proceed(&host.kernel);
        let mut messages = Vec::new();
        for output in std::mem::take(&mut foreign.out) {
            match output {
                Output::Send(path, bytes, payloads) => messages.push((path, bytes, payloads)),
                Output::Excuse(spi, excuse) => self.excuse(spi, excuse),
                Output::Outage(subnets, excuse) => self.excuse_outage(subnets, excuse),
                Output::Log(text) => self.note(node, || text),
            }
        }
        self.install_foreign(node);
        for (path, bytes, payloads) in messages {
            self.send_foreign(node, path, bytes, payloads);
        }
    }

    /// Brings the kernel into line with the model, in one instant.
    fn install_foreign(&mut self, node: usize) {
        let (mut sas, policies) = (self.foreign(node).esp_sas(), self.foreign(node).policies());
        let kernel = &self.nodes[node].kernel;
        let mut ops = Vec::new();
        for (id, installed) in &kernel.sas {
            match sas.get(id) {
                Some((sa, _)) if *sa == installed.sa => drop(sas.remove(id)),
                _ => ops.push(KernelOp::RemoveSa(*id)),
            }
        }
        ops.extend(sas.into_values().map(Box::new).map(KernelOp::AddSa));
        if ops.is_empty() && kernel.policies == policies {
            return;
        }
        self.launch_stragglers(node);
        for op in ops {
            self.note(node, || describe_op(&op));
            (self.nodes[node].kernel.apply(op)).expect("the kernel takes it");
        }
        self.nodes[node].kernel.policies = policies;
        self.probe();
    }

    fn send_foreign(&mut self, node: usize, path: Path, bytes: Vec<u8>, payloads: Vec<Payload>) {
        let mut message = Message::parse(&bytes).expect("what the model sends parses");
        let datagram = Datagram::frame(path.local.port(), &bytes);
        let seen = Seen {
            at: self.now,
            node,
            path,
            bytes,
            header: message.header,
            encrypted: match message.payloads.pop() {
                Some(Payload::Encrypted(encrypted)) => Some(encrypted),
                _ => None,
            },
            payloads,
        };
        self.note(node, || format!("sends {seen} to {}", path.remote));
        let fate = (self.network.rule.as_mut()).map_or(Fate::Pass, |rule| rule(&seen));
        self.seen.push(seen);
        self.transmit(node, path, &datagram, fate);
    }
}

impl Foreign {
    /// The child that each connection sends on. It may have others, which only take packets: those
    /// of a lost IKE SA, or whose Delete it has missed, stay until their lifetime ends.
    pub(in crate::sim) fn agreed_children(&self) -> Result<Vec<(Subnets, ChildSpis)>, String> {
        let mut found = Vec::new();
        for (subnets, tunnel) in &self.tunnels {
            let owner = (self.children.iter()).find(|it| Some(it.inbound) == tunnel.owner);
            found.push(owner.ok_or_else(|| format!("{subnets} has no child"))?);
        }
        let describe = |child: &super::Child| {
            let ike = &self.ike_sas[&child.ike].session.spis;
            let ike = (IkeSpi(ike.initiator), IkeSpi(ike.responder));
            (child.subnets, (child.inbound, child.outbound, ike))
        };
        Ok(found.into_iter().map(describe).collect())
    }
}
