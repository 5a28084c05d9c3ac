//! Deletes and probes (RFC 7296 sections 1.4, 2.4 and 2.25).

use std::time::Duration;

use ikeep::ike::SaId;
use ikeep::wire::*;

use super::children::Child;
use super::jobs::Job;
use super::window::Asked;
use super::{Foreign, Quirk, Serial};
use crate::sim::peer::{delete, deleted};
use crate::sim::{Kernel, secs};

const DPD_DELAY: Duration = secs(30);
const LIVENESS_CHECK: Duration = secs(5);

impl Foreign {
    pub(super) fn is_deleting(&self, child: EspSpi) -> bool {
        let mut asked = self.ike_sas.values().filter_map(|sa| sa.asked());
        asked.any(|it| matches!(it, Asked::DeleteChild(spi) if *spi == child))
    }

    pub(super) fn answer_child_deletes(
        &mut self,
        ike: Serial,
        request: &[Payload],
    ) -> Vec<Payload> {
        let named = |it: &&Child| it.ike == ike && deleted(request).contains(&it.outbound);
        let doomed = self.children.iter().filter(named).map(|it| it.inbound);
        let mut spis: Vec<_> = doomed.collect();
        for spi in &spis {
            self.remove_child(*spi, None);
        }
        spis.retain(|spi| self.has(Quirk::IgnoresCollisions) || !self.is_deleting(*spi));
        Vec::from_iter((!spis.is_empty()).then(|| delete(&spis)))
    }

    pub(super) fn on_delete_response(&mut self, ike: Serial, child: EspSpi, response: &[Payload]) {
        let has_delete = response.iter().any(|it| matches!(it, Payload::Delete(_)));
        if self.has(Quirk::NeedsDeleteInAnswer) && !has_delete && self.child(child).is_some() {
            self.end_ike_sa(ike, "the answer to a Delete has no Delete payload", None);
        }
        self.remove_child(child, None);
    }

    pub(super) fn answer_ike_delete(&mut self, serial: Serial) -> Vec<Payload> {
        // The other end has finished its rekey without noticing ours (section 2.8.2).
        if let Some(Asked::RekeyIke(ours)) = self.ike_sas[&serial].asked()
            && let Some((rival, _)) = ours.rival
            && self.ike_sas.contains_key(&rival)
        {
            self.replace_ike_sa(serial, rival);
        }
        self.end_ike_sa(serial, "the other end deleted it", None);
        Vec::new()
    }

    pub(super) fn check_liveness(&mut self, kernel: &Kernel) {
        let now = self.now;
        self.next_liveness_check = now + LIVENESS_CHECK;
        for child in &mut self.children {
            let id = SaId {
                spi: child.inbound,
                destination: self.ike_sas[&child.ike].path.local.ip(),
            };
            let packets = kernel.sas.get(&id).map_or(0, |sa| sa.usage.packets);
            if packets != child.life.0 {
                child.life = (packets, now);
            }
        }
        let is_idle = |child: &Child| now.since(child.life.1) >= DPD_DELAY;
        let is_owner = |child: &&Child| {
            (self.tunnels.values()).any(|tunnel| tunnel.owner == Some(child.inbound))
        };
        for (&serial, sa) in &self.ike_sas {
            let mut children = self.children.iter().filter(|it| it.ike == serial);
            let idle = match self.has(Quirk::ProbesPerChild) {
                true => children.filter(is_owner).any(is_idle),
                false => children.all(is_idle),
            };
            if idle && sa.request.is_none() && now.since(sa.heard) >= DPD_DELAY {
                self.jobs.push((now, Job::Probe(serial)));
            }
        }
    }
}
