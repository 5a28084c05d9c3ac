//! Children, which of them send, and the kernel objects that follow from that.

use std::collections::BTreeMap;
use std::time::Duration;

use ikeep::crypto::{EspSuite, SaKeys};
use ikeep::ike::*;
use ikeep::wire::EspSpi;

use super::{Foreign, Output, Quirk, Serial};
use crate::sim::excuses::Excuse;
use crate::sim::peer::gcm;
use crate::sim::secs;

/// How long a rekeyed child takes packets after its Delete.
const LINGER: Duration = secs(5);

pub(super) struct Child {
    pub ike: Serial,
    pub subnets: Subnets,
    pub inbound: EspSpi,
    pub outbound: EspSpi,
    /// For sending, then for receiving.
    pub keys: (SaKeys, SaKeys),
    /// It may be sent on. The responder of a rekey waits until the old child is deleted.
    pub usable: bool,
    /// Its connection was deleted.
    pub disowned: bool,
    /// The inbound SPI of the child that a rekey has made in its place.
    pub successor: Option<EspSpi>,
    /// Its inbound packets so far, and when they last grew.
    pub life: (u64, Time),
}

impl Foreign {
    pub(super) fn child(&mut self, inbound: EspSpi) -> Option<&mut Child> {
        self.children.iter_mut().find(|it| it.inbound == inbound)
    }

    pub(super) fn add_child(&mut self, child: Child) {
        if let Some(tunnel) = self.tunnels.get_mut(&child.subnets)
            && child.usable
        {
            (tunnel.owner, tunnel.create_at) = (Some(child.inbound), None);
        }
        self.children.push(child);
    }

    /// `excuse` is for the traffic that this costs, if it was the child that its tunnel sent on.
    pub(super) fn remove_child(&mut self, inbound: EspSpi, excuse: Option<Excuse>) -> Option<()> {
        let position = self.children.iter().position(|it| it.inbound == inbound)?;
        let child = self.children.remove(position);
        if let Some(successor) = child.successor.and_then(|spi| self.child(spi)) {
            successor.usable = true;
        }
        let mut others = self.children.iter().rev();
        let next = (others.find(|it| it.subnets == child.subnets && it.usable))
            .filter(|_| !self.has(Quirk::NewestOwnsPolicy))
            .map(|it| it.inbound);
        if let Some(tunnel) = self.tunnels.get_mut(&child.subnets) {
            if tunnel.owner == Some(inbound) || next.is_some() {
                tunnel.owner = next;
            }
            if tunnel.owner.is_none() && tunnel.keep_up {
                tunnel.create_at.get_or_insert(self.now);
            }
        }
        if let Some(excuse) = excuse {
            self.out.push(Output::Outage(child.subnets, excuse));
            self.out.push(Output::Excuse(inbound, excuse));
        } else if child.successor.is_some() && !self.has(Quirk::RemovesAtOnce) {
            self.lingering.push((self.now + LINGER, child));
        } else {
            (self.out).push(Output::Excuse(inbound, Excuse::OvertakenByDelete));
        }
        Some(())
    }

    pub(super) fn end_ike_sa(&mut self, serial: Serial, why: &str, excuse: Option<Excuse>) {
        self.log(format!("ends an IKE SA: {why}"));
        let doomed = self.children.iter().filter(|it| it.ike == serial);
        for spi in doomed.map(|it| it.inbound).collect::<Vec<_>>() {
            self.remove_child(spi, excuse);
        }
        self.ike_sas.remove(&serial);
        for (_, child) in self.lingering.extract_if(.., |it| it.1.ike == serial) {
            (self.out).push(Output::Excuse(child.inbound, Excuse::OvertakenByDelete));
        }
    }

    fn esp_sa(&self, child: &Child, reqid: Reqid, inbound: bool) -> (Sa, SaKeys) {
        let ike = &self.ike_sas[&child.ike];
        let Path { local, remote } = ike.path;
        let (spi, source, destination, keys) = match inbound {
            true => (child.inbound, remote, local, &child.keys.1),
            false => (child.outbound, local, remote, &child.keys.0),
        };
        let sa = Sa {
            id: SaId {
                spi,
                destination: destination.ip(),
            },
            source: source.ip(),
            inbound,
            reqid,
            suite: EspSuite {
                protection: gcm(),
                group: None,
                esn: self.profile.esn(),
                kem: None,
            },
            encapsulation: ike.encapsulated.then_some(Encapsulation {
                source_port: source.port(),
                destination_port: destination.port(),
            }),
            mode: Default::default(),
            selector: None,
            interface: None,
            soft_packets: None,
        };
        (sa, keys.clone())
    }

    /// Linux sends on the newest outbound SA, so the others are left out.
    pub(super) fn esp_sas(&self) -> BTreeMap<SaId, (Sa, SaKeys)> {
        let lingering = self.lingering.iter().map(|(_, child)| child);
        let mut sas = Vec::new();
        for child in self.children.iter().chain(lingering) {
            if let Some(tunnel) = self.tunnels.get(&child.subnets) {
                sas.push(self.esp_sa(child, tunnel.reqid, true));
                if tunnel.owner == Some(child.inbound) {
                    sas.push(self.esp_sa(child, tunnel.reqid, false));
                }
            }
        }
        sas.into_iter().map(|it| (it.0.id, it)).collect()
    }

    /// A tunnel without an owner has only the outbound policy, which reports its traffic.
    pub(super) fn policies(&self) -> BTreeMap<PolicyId, Policy> {
        let mut policies = BTreeMap::new();
        for (subnets, tunnel) in &self.tunnels {
            let mut add = |direction, ends| {
                let id = PolicyId::new(*subnets, direction);
                let rule = Rule::Protect {
                    reqid: tunnel.reqid,
                    tunnel: ends,
                };
                let priority = 1;
                policies.insert(id, Policy { id, priority, rule });
            };
            let owner = (self.children.iter()).find(|it| Some(it.inbound) == tunnel.owner);
            let path = owner.map(|child| self.ike_sas[&child.ike].path);
            let ends = path.map(|it| (it.local.ip(), it.remote.ip()));
            add(Direction::Out, ends);
            if owner.is_some() || !self.has(Quirk::NewestOwnsPolicy) {
                add(Direction::In, None);
                add(Direction::Forward, None);
            }
        }
        policies
    }
}
