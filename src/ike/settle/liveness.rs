//! Dead peer detection with hold, and following a peer that moves.

use std::net::SocketAddr;
use std::time::Duration;

use crate::ike::Checked;
use crate::ike::context::Context;
use crate::ike::outbox::Stage;
use crate::ike::peer::Peer;
use crate::ike::sa::{Health, Liveness, Session, SessionId, Side};
use crate::ike::timers::Wake;
use crate::ike::{Action, EventKind, IkeSettings, Path, Time, timing};

fn dpd_delay(settings: &IkeSettings) -> Duration {
    Some(settings.dpd_delay)
        .filter(|delay| !delay.is_zero())
        .unwrap_or(timing::PROBE_ANYWAY)
}

impl Liveness {
    /// The counters have shown no life for the DPD delay.
    pub fn is_quiet(&self, settings: &IkeSettings) -> bool {
        self.measured >= self.life + dpd_delay(settings)
    }
}

impl Session {
    /// Whether its children count as carrying traffic.
    pub fn is_listed(&self, now: Time) -> bool {
        self.is_answering() || now.since(self.liveness.life) < timing::LISTED
    }
}

impl Peer {
    /// A new, authentic message has come. `answers`: it is the response that liveness waits for.
    pub fn on_heard(
        &mut self,
        id: SessionId,
        path: Path,
        answers: bool,
        cx: &mut Context,
    ) -> Checked {
        let session = self.sessions.edit_unsaved(id)?;
        (session.liveness.heard, session.liveness.life) = (cx.now, cx.now);
        let newcomer = std::mem::take(&mut session.liveness.unproven);
        let ends_doubt = newcomer || (answers && session.liveness.challenge.is_some());
        let was_silent = session.liveness.health != Health::Answering;
        let moved = session.follows_peer()
            && path.local == session.path.local
            && path.remote != session.path.remote;
        if answers {
            (
                session.liveness.health,
                session.liveness.challenge,
                session.liveness.candidate,
            ) = (Health::Answering, None, None);
            session.liveness.disowned = false;
        } else if was_silent {
            session.resend_now();
        }
        if moved && session.is_established() {
            self.follow(id, path.remote, cx)?;
        }
        if ends_doubt {
            // Duplicates were left alone until now.
            self.unsettle_all();
        }
        if answers && was_silent {
            // The time for which the peer was away says nothing about what it has lost.
            for other in self
                .sessions
                .edit_all_unsaved()
                .filter(|other| other.is_ignored())
            {
                other.liveness.health = Health::Ignored { since: cx.now };
                other.resend_now();
            }
            self.failures.on_ike_sa_working();
            self.unsettle_all();
            self.report(EventKind::PeerAnswers, cx);
        }
        let doubted = |other: &&mut Session| {
            other.id != id && (newcomer || other.liveness.health == Health::Silent)
        };
        self.sessions
            .edit_all_unsaved()
            .filter(doubted)
            .for_each(|other| other.challenge(cx));
        Ok(())
    }

    /// The peer may get our last answer only now, and that answer may have made the IKE SA that it
    /// seemed to ignore. A repeat can be a replay, so it does not count as life.
    pub fn on_answer_repeated(&mut self, id: SessionId, now: Time) -> Checked {
        let session = self.sessions.edit_unsaved(id)?;
        session.pending.answered = now;
        if session.is_ignored() {
            session.liveness.health = Health::Ignored { since: now };
        }
        Ok(())
    }

    /// A new port is set in place. For a new address the children are rekeyed, because the kernel
    /// could only move an SA that is in use by cloning it, which might repeat an IV.
    fn follow(&mut self, id: SessionId, to: SocketAddr, cx: &mut Context) -> Checked {
        let session = self.sessions.edit(id)?;
        session.path.remote = to;
        session.resend_now();
        let same_host = self
            .children
            .of_session(id)
            .filter(|child| child.path.remote.ip() == to.ip());
        for spi in same_host.map(|child| child.inbound_spi).collect::<Vec<_>>() {
            let child = self.children.edit(spi)?;
            child.path.remote = to;
            Side::BOTH
                .into_iter()
                .for_each(|side| child.update_ports(side, cx));
        }
        self.unsettle_all();
        self.report(EventKind::PeerMoved { to }, cx);
        Ok(())
    }

    /// ESP has come from elsewhere. It may be a late packet, so only an answer from there counts.
    pub fn on_esp_moved(&mut self, id: SessionId, from: SocketAddr) {
        // A closed child can outlast its session.
        if let Ok(session) = self.sessions.edit_unsaved(id)
            && session.follows_peer()
            && session.path.remote != from
            && session.liveness.candidate.replace(from) != Some(from)
        {
            session.liveness.probe_wanted = true;
            session.resend_now();
        }
    }

    pub(super) fn check_liveness(
        &mut self,
        id: SessionId,
        wake: &mut Wake,
        cx: &mut Context,
    ) -> Checked {
        let watched = self.sessions.row(id)?;
        let has_stand_in = (self.sessions.iter())
            .any(|it| it.id != id && it.is_answering() && self.is_same_host(watched, it));
        let session = self.sessions.edit_unsaved(id)?;
        let asked = session
            .request()
            .map(|request| request.resend.since(cx.now));
        let remote = session.path.remote;
        let authenticating = session.is_authenticating();
        if authenticating && asked.is_some_and(|at| wake.due(at + timing::AUTH_HOLD)) {
            return self.give_up(id, "no answer", cx);
        }
        if !authenticating && !session.is_established() {
            return Ok(());
        }
        let patience = if authenticating {
            timing::AUTH_PATIENCE
        } else {
            timing::SILENCE
        };
        let liveness = &mut session.liveness;
        let quiet_since = asked.unwrap_or(cx.now).max(liveness.life);
        match liveness.health {
            _ if liveness.challenge.is_some_and(|by| wake.due(by)) => {
                (liveness.health, liveness.challenge) = (Health::Ignored { since: cx.now }, None);
                liveness.next_measure = liveness.next_measure.min(cx.now + timing::MEASURE_CLOSELY);
                // If the peer has died meanwhile, no other session may count as a stand-in.
                self.probe_all();
                self.unsettle_all();
            }
            Health::Answering if asked.is_some_and(|at| wake.due(at + patience)) => {
                liveness.health = Health::Silent;
                // Their answers would show that the peer is up.
                self.probe_all();
                self.unsettle_all();
                if !has_stand_in {
                    self.fail(self.failures.silence(remote, cx.now), cx);
                }
            }
            Health::Answering => {}
            _ if authenticating => {}
            Health::Ignored { since }
                if has_stand_in && wake.due(since.max(liveness.life) + timing::IGNORED) =>
            {
                self.give_up(id, "the peer has lost it", cx)?;
            }
            // It has only seconds left, so neither a lost message nor the peer's death may decide.
            Health::Ignored { .. } if has_stand_in && wake.due(liveness.next_measure) => {
                session.resend_now();
                self.probe_all();
            }
            _ if wake.due(quiet_since + timing::HOLD) => {
                self.give_up(id, "the peer stayed silent", cx)?
            }
            _ => {}
        }
        self.measure(id, wake, cx)
    }

    fn give_up(&mut self, id: SessionId, why: &'static str, cx: &mut Context) -> Checked {
        self.doubt_unanswered(id)?;
        self.end_session(id, false, why, cx);
        Ok(())
    }

    pub fn probe_all(&mut self) {
        self.sessions
            .edit_all_unsaved()
            .for_each(|it| it.liveness.probe_wanted = true);
    }

    /// Reads the counters now and then, and wants a probe if they show no life for the DPD delay.
    fn measure(&mut self, id: SessionId, wake: &mut Wake, cx: &mut Context) -> Checked {
        let session = self.sessions.edit_unsaved(id)?;
        if !session.is_established() {
            return Ok(());
        }
        let interval = if session.is_ignored() {
            timing::MEASURE_WHILE_IGNORED
        } else {
            timing::MEASURE.min(dpd_delay(&self.settings) / 2)
        };
        let until_quiet = (session.liveness.life + dpd_delay(&self.settings)).since(cx.now);
        let interval = match session.liveness.has_spare && session.is_answering() {
            true => interval.min(until_quiet.max(timing::MEASURE_FOR_SPARE)),
            false => interval,
        };
        let due = wake.tick(
            &mut session.liveness.next_measure,
            (cx.now + interval).coarse(),
        );
        let ids: Vec<_> = self
            .children
            .of_session(id)
            .take_while(|_| due)
            .flat_map(|child| child.kernel_ids())
            .collect();
        let liveness = &mut self.sessions.edit_unsaved(id)?.liveness;
        if !ids.is_empty() {
            liveness.measuring = true;
            cx.out.push(Stage::Report, Action::Measure(ids));
        } else if due {
            liveness.measured = cx.now;
        }
        liveness.probe_wanted |= liveness.is_quiet(&self.settings)
            || wake.due((liveness.heard + timing::PROBE_ANYWAY).coarse());
        Ok(())
    }
}
