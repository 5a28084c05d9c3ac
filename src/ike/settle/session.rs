//! When a session ends, which request takes its window next, and sending.

use super::plan::{Job, Plan};
use crate::ike::context::Context;

use crate::ike::outbox::Stage;
use crate::ike::peer::Peer;

use crate::ike::quirks::Quirk;
use crate::ike::sa::{ChildSa, ChildState, IkeSa, Outdated, Phase, Session, SessionId};
use crate::ike::timers::Wake;
use crate::ike::{Action, Path, Time, limits, timing};
use crate::ike::{Checked, Required};
use crate::wire::KEEPALIVE;

impl Peer {
    pub(super) fn settle_session(
        &mut self,
        id: SessionId,
        wake: &mut Wake,
        cx: &mut Context,
    ) -> Checked {
        self.watch_expiry(id, wake, cx)?;
        if let Some(why) = self.reason_to_end(self.sessions.row(id)?, wake) {
            self.end_session(id, true, why, cx);
        }
        let deferred = &mut self.sessions.edit_unsaved(id)?.pending.deferred;
        if let Some(overdue) = deferred.take_if(|it| wake.due(it.answer_by)) {
            self.on_request(id, *overdue, cx)?;
        }
        self.retire_sas(id, wake, cx)?;
        if self.sessions.row(id)?.sas.is_empty() {
            self.forget_session(id, cx);
            return Ok(());
        }
        self.fill_window(id, wake, cx)
    }

    fn reason_to_end(&self, session: &Session, wake: &mut Wake) -> Option<&'static str> {
        if self.tunnels.is_empty() && (session.is_established() || session.is_authenticating()) {
            // With the IKE SA the peer would drop its inbound SAs at once, and what is on its way to them.
            let deleting = |it: &ChildSa| it.state == ChildState::Closing && it.inbound.in_kernel();
            let children_first =
                session.is_answering() && self.children.of_session(session.id).any(deleting);
            return (!children_first).then_some("no connection is left");
        }
        session.current()?;
        if session.outdated.deadline().is_some_and(|it| wake.due(it)) {
            return Some(match session.outdated {
                Outdated {
                    certificate: true, ..
                } => "the peer's certificate is no longer trusted",
                Outdated { psk: true, .. } => "its PSK was replaced or withdrawn an hour ago",
                Outdated { .. } => "it has been outdated for an hour",
            });
        }
        let pending = &session.pending;
        let idle = pending.children_in_use == 0
            && pending.deletes.is_empty()
            && session.request().is_none();
        let spare = idle
            && self
                .best_session()
                .is_some_and(|best| best.id != session.id);
        let ends = spare
            && (session.is_outdated()
                || (self.clears_duplicates_on(session)
                    && wake.due(session.authenticated + timing::SPARE_IKE_SA)));
        ends.then_some("another one has taken its place")
    }

    /// Deletes and forgets the SAs that are out of use.
    fn retire_sas(&mut self, id: SessionId, wake: &mut Wake, cx: &mut Context) -> Checked {
        let (unwanted, started) = (self.tunnels.is_empty(), cx.started);
        let end = |sa: &IkeSa| match sa.phase {
            Phase::Closed { .. } if unwanted => Some(Time::default()),
            // The time for which no process ran does not count against a Delete.
            Phase::Retiring { ours: true, until } if until < started => {
                Some(started + timing::IKE_DELETE)
            }
            Phase::Retiring { until, .. } | Phase::Closed { until } => Some(until),
            _ => None,
        };
        let sas = &self.sessions.row(id)?.sas;
        let retired: Vec<_> = sas
            .iter()
            .filter_map(|sa| Some((sa.local_spi(), end(sa)?)))
            .collect();
        let excess = retired.len().saturating_sub(limits::RETIRED_IKE_SAS);
        for (index, (spi, end)) in retired.into_iter().enumerate() {
            let sa = self.sessions.edit_unsaved(id)?.sa_mut(spi)?;
            if index < excess || wake.due(end) {
                cx.ike_spis.remove(&spi);
                let sas = &mut self.sessions.edit(id)?.sas;
                sas.retain(|sa| sa.local_spi() != spi);
                sas.shrink_to_fit();
            } else if matches!(sa.phase, Phase::Retiring { ours: true, .. }) && sa.request.is_none()
            {
                let session = self.sessions.edit(id)?;
                let path = session.path;
                session.sa_mut(spi)?.ask_delete(path, cx);
            }
        }

        Ok(())
    }

    fn fill_window(&mut self, id: SessionId, wake: &mut Wake, cx: &mut Context) -> Checked {
        let session = self.sessions.edit_unsaved(id)?;
        // Any request does for a probe.
        let probe = std::mem::take(&mut session.liveness.probe_wanted)
            || session.liveness.challenge.is_some()
            || !session.is_answering();
        if session.current().is_none_or(|sa| sa.request.is_some()) {
            return Ok(());
        }
        let session = self.sessions.row(id)?;
        let mut abandoned = session.abandoned.iter();
        if !session.pending.deletes.is_empty()
            || abandoned.any(|spi| wake.due(session.overtakes_until(*spi, cx)))
        {
            return self.ask_child_deletes(id, cx);
        }
        // The peer is half way through making an SA, which a rekey or a new child of ours would spoil.
        if let Some(promise) = session.current().and_then(|sa| sa.promise.as_ref()) {
            if !wake.due(promise.since.max(cx.started) + timing::FOLLOW_UP) {
                return if probe {
                    self.ask_probe(id, cx)
                } else {
                    Ok(())
                };
            }
            self.sessions.edit(id)?.current_mut()?.promise = None;
        }
        let session = self.sessions.row(id)?;
        // The peer may be about to ask again.
        let rekeys_from = match session.has(Quirk::CannotCrossExchanges) {
            true => session.pending.creates_from,
            false => Time::default(),
        };
        let wanted = session.rekey_time(&self.settings).required()?;
        if wake.due(
            wanted
                .max(session.pending.rekey_retry.until)
                .max(rekeys_from),
        ) {
            return self.ask_ike_rekey(id, cx);
        }
        loop {
            let pending = &mut self.sessions.edit_unsaved(id)?.pending;
            let (queue, from) = match pending.rekeys.is_empty() {
                true => (&mut pending.creates, pending.creates_from),
                false => (&mut pending.rekeys, rekeys_from),
            };
            if queue.is_empty() || !wake.due(from) {
                break;
            }
            let tunnel_id = queue.pop_first().required()?;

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
                _ => self.agenda.unsettle(tunnel_id),
            }
        }
        if probe {
            self.ask_probe(id, cx)?;
        }
        Ok(())
    }
}

impl Session {
    /// Sends the requests, the repeats and the NAT keepalive that are due.
    pub(super) fn transmit(&mut self, wake: &mut Wake, cx: &mut Context) {
        let candidate = self.liveness.candidate.map(|remote| Path {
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
        let again = &mut self.pending.answer_again;
        again.take_if(|it| wake.due(it.since(cx.now) + timing::RESPONSE_REPEATS));
        if again.as_mut().is_some_and(|it| it.due(wake)) {
            self.repeat_responses(cx);
        }
        // Stateful firewalls need them as much as NATs do, so both ends send them.
        let next = (cx.now + timing::KEEPALIVE).coarse();
        if self.is_established()
            && self.is_encapsulated()
            && wake.tick(&mut self.liveness.next_keepalive, next)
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
