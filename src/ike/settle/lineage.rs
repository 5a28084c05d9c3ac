//! When a lineage ends, which request takes its window next, and sending.

use super::plan::{Job, Plan};
use crate::ike::context::{Context, Stage};
use crate::ike::peer::Peer;
use crate::ike::proposals::IkeTerms;
use crate::ike::quirks::Quirk;
use crate::ike::sa::{ChildSa, ChildState, IkeSa, Lineage, LineageId, Phase};
use crate::ike::timers::Wake;
use crate::ike::{Action, EventKind, Path, Time, limits, timing};
use crate::wire::KEEPALIVE;

impl Peer {
    /// Compares the lineages with the PSK and the settings of today.
    pub fn review_lineages(&mut self, cx: &mut Context) {
        let terms = IkeTerms::new(&self.settings.proposals);
        let reviewed = self.lineages.iter().filter_map(|lineage| {
            let mut outdated = lineage.outdated;
            outdated.settings = lineage.transport != self.settings.transport()
                || !terms.allows(lineage.current()?.suite);
            if let Some(psk) = cx.psk(&lineage.local_id, &self.key) {
                outdated.psk = !lineage.fingerprint.matches(psk);
            } else if let Some(keyring) = &cx.keyring {
                outdated.psk |= keyring.is_withdrawn(&lineage.local_id, &self.key);
            }
            let any = outdated.psk || outdated.settings || outdated.failing;
            outdated.since = any.then(|| outdated.since.unwrap_or(cx.now));
            (outdated != lineage.outdated).then_some((lineage.id, outdated))
        });
        for (id, outdated) in reviewed.collect::<Vec<_>>() {
            let Some(lineage) = self.lineages.edit(id) else {
                continue;
            };
            if !std::mem::replace(&mut lineage.outdated, outdated).psk && outdated.psk {
                self.report(EventKind::PskChanged, cx);
            }
            self.attempt_retry = Default::default();
            self.unsettle_all();
        }
    }

    pub(super) fn settle_lineage(
        &mut self,
        id: LineageId,
        wake: &mut Wake,
        cx: &mut Context,
    ) -> Option<()> {
        if let Some(why) = self.reason_to_end(self.lineages.get(id)?, wake) {
            self.end_lineage(id, true, why, cx);
        }
        let deferred = &mut self.lineages.live(id)?.work.deferred;
        if let Some(overdue) = deferred.take_if(|it| wake.due(it.answer_by)) {
            self.on_request(id, *overdue, cx);
        }
        self.retire_sas(id, wake, cx)?;
        self.fill_window(id, wake, cx)
    }

    fn reason_to_end(&self, lineage: &Lineage, wake: &mut Wake) -> Option<&'static str> {
        if self.tunnels.is_empty() && (lineage.is_established() || lineage.is_authenticating()) {
            // With the IKE SA the peer would drop its inbound SAs at once, and what is on its way to them.
            let deleting = |it: &ChildSa| it.state == ChildState::Closing && it.inbound.in_kernel();
            let children_first =
                lineage.is_answering() && self.children_in(lineage.id).any(deleting);
            return (!children_first).then_some("no connection is left");
        }
        lineage.current()?;
        if lineage
            .outdated
            .since
            .is_some_and(|since| wake.due(since + timing::EVICTION))
        {
            return Some(if lineage.outdated.psk {
                "its PSK was replaced or withdrawn an hour ago"
            } else {
                "it has been outdated for an hour"
            });
        }
        let work = &lineage.work;
        let idle =
            work.live_children == 0 && work.deletes.is_empty() && lineage.request().is_none();
        let spare = idle
            && self
                .best_lineage()
                .is_some_and(|best| best.id != lineage.id);
        let ends = spare
            && (lineage.is_outdated()
                || (self.tidies(lineage) && wake.due(lineage.born + timing::FAREWELL)));
        ends.then_some("another one has taken its place")
    }

    /// Deletes and forgets the SAs that are out of use, and with the last one the lineage.
    fn retire_sas(&mut self, id: LineageId, wake: &mut Wake, cx: &mut Context) -> Option<()> {
        let (unwanted, started) = (self.tunnels.is_empty(), cx.started);
        let end = |sa: &IkeSa| match sa.phase {
            Phase::Closed { .. } if unwanted => Some(Time::default()),
            // The time for which no process ran does not count against a Delete.
            Phase::Retiring { ours: true, until } if until < started => {
                Some(started + timing::FAREWELL)
            }
            Phase::Retiring { until, .. } | Phase::Closed { until } => Some(until),
            _ => None,
        };
        let sas = &self.lineages.get(id)?.sas;
        let retired: Vec<_> = sas
            .iter()
            .filter_map(|sa| Some((sa.local_spi(), end(sa)?)))
            .collect();
        let excess = retired.len().saturating_sub(limits::RETIRED_IKE_SAS);
        for (index, (spi, end)) in retired.into_iter().enumerate() {
            let sa = self.lineages.live(id)?.sa_mut(spi)?;
            if index < excess || wake.due(end) {
                cx.ike_spis.remove(&spi);
                let sas = &mut self.lineages.edit(id)?.sas;
                sas.retain(|sa| sa.local_spi() != spi);
                sas.shrink_to_fit();
            } else if matches!(sa.phase, Phase::Retiring { ours: true, .. }) && sa.request.is_none()
            {
                let lineage = self.lineages.edit(id)?;
                let path = lineage.path;
                lineage.sa_mut(spi)?.ask_delete(path, cx);
            }
        }
        if self.lineages.get(id)?.sas.is_empty() {
            self.forget_lineage(id, cx);
        }
        Some(())
    }

    fn fill_window(&mut self, id: LineageId, wake: &mut Wake, cx: &mut Context) -> Option<()> {
        let lineage = self.lineages.live(id)?;
        // Any request does for a probe.
        let probe = std::mem::take(&mut lineage.watch.probe_wanted)
            || lineage.watch.challenge.is_some()
            || !lineage.is_answering();
        if lineage.current()?.request.is_some() {
            return None;
        }
        if !lineage.work.deletes.is_empty() || !lineage.abandoned.is_empty() {
            return self.ask_child_deletes(id, cx);
        }
        // The peer may be about to ask again.
        let rekeys_from = match lineage.has(Quirk::CannotCrossExchanges) {
            true => lineage.work.creates_from,
            false => Time::default(),
        };
        let wanted = lineage.rekey_time(&self.settings)?;
        if wake.due(wanted.max(lineage.work.rekey_retry.until).max(rekeys_from)) {
            return self.ask_ike_rekey(id, cx);
        }
        loop {
            let work = &mut self.lineages.live(id)?.work;
            let (queue, from) = match work.rekeys.is_empty() {
                true => (&mut work.creates, work.creates_from),
                false => (&mut work.rekeys, rekeys_from),
            };
            if queue.is_empty() || !wake.due(from) {
                break;
            }
            let tunnel_id = queue.pop_first()?;

            // It may have been queued a while ago.
            match self
                .tunnels
                .get(tunnel_id)
                .map(|tunnel| self.plan(tunnel, &mut Wake::new(cx.now), cx))
            {
                Some(Plan::Run(on, Job::Create)) if on == id => {
                    return self.ask_child(id, tunnel_id, None, cx);
                }
                Some(Plan::Run(on, Job::Rekey(old))) if on == id => {
                    return self.ask_child(id, tunnel_id, Some(old), cx);
                }
                _ => _ = self.unsettled.insert(tunnel_id),
            }
        }
        probe.then(|| self.ask_probe(id, cx))?
    }
}

impl Lineage {
    /// Sends the requests, the repeats and the NAT keepalive that are due.
    pub(super) fn transmit(&mut self, wake: &mut Wake, cx: &mut Context) {
        let candidate = self.watch.candidate.map(|remote| Path {
            remote,
            ..self.path
        });
        for request in self.sas.iter_mut().filter_map(|sa| sa.request.as_mut()) {
            if request.resend.due(wake) {
                candidate
                    .into_iter()
                    .chain([self.path])
                    .for_each(|path| cx.out.send_all(path, &request.messages));
            }
        }
        let again = &mut self.work.answer_again;
        again.take_if(|it| wake.due(it.since(cx.now) + timing::PATIENCE));
        if again.as_mut().is_some_and(|it| it.due(wake)) {
            self.repeat_responses(cx);
        }
        // Stateful firewalls need them as much as NATs do, so both ends send them.
        let next = (cx.now + timing::KEEPALIVE).coarse();
        if self.is_established()
            && self.is_encapsulated()
            && wake.tick(&mut self.watch.next_keepalive, next)
        {
            cx.out.push(
                Stage::Send,
                Action::Send {
                    path: self.path,
                    bytes: KEEPALIVE.to_vec(),
                },
            );
        }
    }
}
