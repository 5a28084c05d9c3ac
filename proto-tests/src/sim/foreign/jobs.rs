//! The model's timers, and which request goes out next.

use std::time::Duration;

use ikeep::ike::{PolicyId, Subnets, Time};
use ikeep::wire::EspSpi;

use super::window::{Asked, IkeSa, Stage};
use super::{Foreign, Quirk, Serial};
use crate::sim::peer::delete;
use crate::sim::{Kernel, millis, secs};

/// How long a responder waits for IKE_AUTH.
const HALF_OPEN: Duration = secs(60);

#[derive(Clone, Copy)]
pub(super) enum Job {
    RekeyChild(EspSpi),
    RekeyIke(Serial),
    DeleteChild(EspSpi),
    DeleteIke(Serial),
    Probe(Serial),
}

impl IkeSa {
    fn is_opening(&self) -> bool {
        matches!(self.stage, Stage::Opening(_))
    }
}

impl Foreign {
    pub(in crate::sim) fn next_timer(&self) -> Option<Time> {
        self.running.then_some(())?;
        if self.commanded {
            return Some(self.now);
        }
        let of_ike_sas = self.ike_sas.values().flat_map(|sa| {
            let request = sa.request.as_ref();
            let resend = request.and_then(|it| Some(it.retransmission.as_ref()?.due));
            [resend, sa.computation.as_ref().map(|it| it.done)]
        });
        let others = (self.jobs.iter().map(|(at, _)| *at))
            .chain(self.lingering.iter().map(|(until, _)| *until))
            .chain(self.tunnels.values().filter_map(|it| it.create_at))
            .chain(self.call.as_ref().map(|it| it.retransmission.due))
            .chain([self.next_liveness_check]);
        // What is due already waits for a response, which brings a step of its own.
        let all = of_ike_sas.flatten().chain(others);
        all.filter(|at| *at > self.now).min()
    }

    /// Does all that is due. It follows every input.
    pub(super) fn proceed(&mut self, kernel: &Kernel) {
        let now = self.now;
        self.commanded = false;
        self.lingering.retain(|(until, _)| now < *until);
        (self.ike_sas).retain(|_, sa| {
            !(sa.is_opening() && sa.request.is_none() && now.since(sa.heard) > HALF_OPEN)
        });
        if self.next_liveness_check <= now {
            self.check_liveness(kernel);
        }
        self.repeat_call();
        for serial in Vec::from_iter(self.ike_sas.keys().copied()) {
            if let Some(done) = self.sa(serial).computation.take_if(|it| it.done <= now) {
                self.answer(serial, done);
            }
            self.retransmit(serial);
        }
        for (at, job) in std::mem::take(&mut self.jobs) {
            match self.ike_sa_for(job) {
                Some(serial) if self.tunnels.is_empty() && self.has(Quirk::LeavesAtOnce) => {
                    self.start(serial, job);
                    self.end_ike_sa(serial, "no connection is left", None);
                }
                Some(serial) if at <= now && self.sa(serial).request.is_none() => {
                    self.start(serial, job);
                }
                Some(_) => self.jobs.push((at, job)),
                None => {}
            }
        }
        for subnets in Vec::from_iter(self.tunnels.keys().copied()) {
            self.create(subnets);
        }
    }

    /// `None` if there is nothing left for the job to do.
    fn ike_sa_for(&mut self, job: Job) -> Option<Serial> {
        match job {
            Job::RekeyChild(spi) => {
                (self.child(spi).filter(|it| it.successor.is_none())).map(|child| child.ike)
            }
            Job::DeleteChild(spi) => self.child(spi).map(|child| child.ike),
            Job::RekeyIke(serial) | Job::Probe(serial) => {
                (self.ike_sas.get(&serial)?.is_established()).then_some(serial)
            }
            Job::DeleteIke(serial) => self.ike_sas.get(&serial).map(|_| serial),
        }
    }

    fn start(&mut self, serial: Serial, job: Job) {
        match job {
            Job::RekeyChild(old) => {
                let subnets = self.child(old).expect("the job has a child").subnets;
                let (request, payloads) = self.child_request(subnets, Some(old), false);
                self.ask(serial, Asked::Child(request), payloads);
            }
            Job::RekeyIke(_) => self.ask_ike_rekey(serial),
            Job::DeleteChild(spi) => {
                self.ask(serial, Asked::DeleteChild(spi), vec![delete(&[spi])])
            }
            Job::DeleteIke(_) => self.ask(serial, Asked::DeleteIke, vec![delete(&[])]),
            Job::Probe(_) => self.ask(serial, Asked::Probe, Vec::new()),
        }
    }

    /// Asks for a tunnel's child on the newest IKE SA, or for an IKE SA if there is none.
    fn create(&mut self, subnets: Subnets) -> Option<()> {
        let tunnel = &self.tunnels[&subnets];
        (tunnel.owner.is_none() && tunnel.create_at? <= self.now).then_some(())?;
        let under_way = |asked: &Asked| match asked {
            Asked::Auth(_) => true,
            Asked::Child(request) => request.subnets == subnets,
            _ => false,
        };
        let in_use = (self.ike_sas.values()).filter(|sa| sa.is_opening() || sa.is_established());
        let mut asked = in_use.filter_map(IkeSa::asked);
        (self.call.is_none() && !asked.any(under_way)).then_some(())?;
        match self.ike_sas.iter().rfind(|(_, sa)| sa.is_established()) {
            Some((_, sa)) if sa.request.is_some() => {}
            Some((&serial, _)) => {
                let (request, payloads) = self.child_request(subnets, None, false);
                self.ask(serial, Asked::Child(request), payloads);
            }
            None => self.place_call(subnets)?,
        }
        Some(())
    }

    /// When it asks again for what was refused.
    pub(super) fn retry_time(&mut self) -> Time {
        self.now + millis(self.rng.within(5_000..15_000))
    }

    pub(super) fn create_later(&mut self) {
        let at = self.retry_time();
        let waiting = (self.tunnels.values_mut()).filter_map(|it| it.create_at.as_mut());
        waiting.for_each(|create_at| *create_at = at);
    }

    pub(super) fn after_rekey(&mut self, delete: Job) {
        let delay = secs(self.has(Quirk::DeletesLate).into());
        self.jobs.push((self.now + delay, delete));
    }

    /// A packet has met this policy and found no SA.
    pub(super) fn on_acquire(&mut self, policy: PolicyId) {
        let (local, remote) = (policy.source, policy.destination);
        if let Some(tunnel) = self.tunnels.get_mut(&Subnets::new(local, remote))
            && tunnel.keep_up
        {
            tunnel.create_at.get_or_insert(self.now);
        }
    }

    /// Whether it has stopped resending a request, and so can send no other on that IKE SA.
    pub fn is_stuck(&self) -> bool {
        let sas = self.ike_sas.values().filter(|sa| sa.is_established());
        (sas.filter_map(|sa| sa.request.as_ref())).any(|it| it.retransmission.is_none())
    }

    /// Whether a tunnel lacks a child, because of a Delete that it no longer tries to deliver.
    pub(super) fn has_forgotten_delete(&self) -> bool {
        self.children.iter().any(|child| {
            child.disowned
                && !self.is_deleting(child.inbound)
                && (self.tunnels.get(&child.subnets)).is_some_and(|it| it.owner.is_none())
        })
    }
}
