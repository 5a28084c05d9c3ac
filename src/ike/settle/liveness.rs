//! Dead peer detection with hold, and following a peer that moves.

use std::net::SocketAddr;
use std::time::Duration;

use crate::ike::context::{Context, Stage};
use crate::ike::peer::Peer;
use crate::ike::sa::{Health, Lineage, LineageId, Side, Watch};
use crate::ike::timers::Wake;
use crate::ike::{Action, EventKind, IkeSettings, Path, Time, timing};

fn dpd_delay(settings: &IkeSettings) -> Duration {
    Some(settings.dpd_delay)
        .filter(|delay| !delay.is_zero())
        .unwrap_or(timing::PROBE_ANYWAY)
}

impl Watch {
    /// The counters have shown no life for the DPD delay.
    pub fn is_quiet(&self, settings: &IkeSettings) -> bool {
        self.measured >= self.life + dpd_delay(settings)
    }
}

impl Lineage {
    /// Whether its children count as carrying traffic.
    pub fn is_listed(&self, now: Time) -> bool {
        self.is_answering() || now.since(self.watch.life) < timing::LISTED
    }
}

impl Peer {
    /// A new, authentic message has come. `answers`: it is the response that liveness waits for.
    pub fn on_heard(
        &mut self,
        id: LineageId,
        path: Path,
        answers: bool,
        cx: &mut Context,
    ) -> Option<()> {
        let lineage = self.lineages.live(id)?;
        (lineage.watch.heard, lineage.watch.life) = (cx.now, cx.now);
        let newcomer = std::mem::take(&mut lineage.watch.unproven);
        let ends_doubt = newcomer || (answers && lineage.watch.challenge.is_some());
        let was_silent = lineage.watch.health != Health::Answering;
        let moved = lineage.follows_peer()
            && path.local == lineage.path.local
            && path.remote != lineage.path.remote;
        if answers {
            (
                lineage.watch.health,
                lineage.watch.challenge,
                lineage.watch.candidate,
            ) = (Health::Answering, None, None);
        } else if was_silent {
            lineage.hurry();
        }
        if moved && lineage.is_established() {
            self.follow(id, path.remote, cx);
        }
        if ends_doubt {
            // Duplicates were left alone until now.
            self.unsettle_all();
        }
        if answers && was_silent {
            // The time for which the peer was away says nothing about what it has lost.
            for other in self.lineages.iter_live().filter(|other| other.is_ignored()) {
                other.watch.health = Health::Ignored { since: cx.now };
                other.hurry();
            }
            self.trouble.clear();
            self.unsettle_all();
            self.report(EventKind::PeerAnswers, cx);
        }
        let doubted = |other: &&mut Lineage| {
            other.id != id && (newcomer || other.watch.health == Health::Silent)
        };
        self.lineages
            .iter_live()
            .filter(doubted)
            .for_each(|other| other.challenge(cx));
        Some(())
    }

    /// A new port is set in place. For a new address the children are rekeyed, because the kernel
    /// could only move a live SA by cloning it, which might repeat an IV.
    fn follow(&mut self, id: LineageId, to: SocketAddr, cx: &mut Context) -> Option<()> {
        let lineage = self.lineages.edit(id)?;
        lineage.path.remote = to;
        lineage.hurry();
        let same_host = self
            .children_in(id)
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
        Some(())
    }

    /// ESP has come from elsewhere. It may be a late packet, so only an answer from there counts.
    pub fn on_esp_moved(&mut self, id: LineageId, from: SocketAddr) -> Option<()> {
        let lineage = self
            .lineages
            .live(id)
            .filter(|it| it.follows_peer() && it.path.remote != from)?;
        if lineage.watch.candidate.replace(from) != Some(from) {
            lineage.watch.probe_wanted = true;
            lineage.hurry();
        }
        Some(())
    }

    pub(super) fn watch_lineage(
        &mut self,
        id: LineageId,
        wake: &mut Wake,
        cx: &mut Context,
    ) -> Option<()> {
        let watched = self.lineages.get(id)?;
        let has_stand_in = (self.lineages.iter())
            .any(|it| it.id != id && it.is_answering() && self.is_same_host(watched, it));
        let lineage = self.lineages.live(id)?;
        let asked = lineage
            .request()
            .map(|request| request.resend.since(cx.now));
        let remote = lineage.path.remote;
        let authenticating = lineage.is_authenticating();
        if authenticating && wake.due(asked? + timing::AUTH_HOLD) {
            self.end_lineage(id, false, "no answer", cx);
            return None;
        }
        (authenticating || lineage.is_established()).then_some(())?;
        let patience = if authenticating {
            timing::AUTH_PATIENCE
        } else {
            timing::PATIENCE
        };
        let watch = &mut lineage.watch;
        let quiet_since = asked.unwrap_or(cx.now).max(watch.life);
        match watch.health {
            _ if watch.challenge.is_some_and(|by| wake.due(by)) => {
                (watch.health, watch.challenge) = (Health::Ignored { since: cx.now }, None);
                watch.next_measure = watch.next_measure.min(cx.now + timing::MEASURE_CLOSELY);
                // If the peer has died meanwhile, no other lineage may count as a stand-in.
                self.probe_all();
                self.unsettle_all();
            }
            Health::Answering if asked.is_some_and(|at| wake.due(at + patience)) => {
                watch.health = Health::Silent;
                // Their answers would show that the peer is up.
                self.probe_all();
                self.unsettle_all();
                if !has_stand_in {
                    self.fail(self.silence(remote, cx.now), cx);
                }
            }
            Health::Answering => {}
            _ if authenticating => {}
            Health::Ignored { since }
                if has_stand_in && wake.due(since.max(watch.life) + timing::IGNORED) =>
            {
                self.end_lineage(id, false, "the peer has lost it", cx);
            }
            // It has only seconds left, so neither a lost message nor the peer's death may decide.
            Health::Ignored { .. } if has_stand_in && wake.due(watch.next_measure) => {
                lineage.hurry();
                self.probe_all();
            }
            _ if wake.due(quiet_since + timing::HOLD) => {
                self.end_lineage(id, false, "the peer stayed silent", cx)
            }
            _ => {}
        }
        self.measure(id, wake, cx)
    }

    fn probe_all(&mut self) {
        self.lineages
            .iter_live()
            .for_each(|it| it.watch.probe_wanted = true);
    }

    /// Reads the counters now and then, and wants a probe if they show no life for the DPD delay.
    fn measure(&mut self, id: LineageId, wake: &mut Wake, cx: &mut Context) -> Option<()> {
        let lineage = self
            .lineages
            .live(id)
            .filter(|lineage| lineage.is_established())?;
        let interval = if lineage.is_ignored() {
            timing::OBSERVE
        } else {
            timing::MEASURE.min(dpd_delay(&self.settings) / 2)
        };
        let due = wake.tick(
            &mut lineage.watch.next_measure,
            (cx.now + interval).coarse(),
        );
        let ids: Vec<_> = self
            .children_in(id)
            .take_while(|_| due)
            .flat_map(|child| child.kernel_ids())
            .collect();
        let watch = &mut self.lineages.live(id)?.watch;
        if !ids.is_empty() {
            watch.measuring = true;
            cx.out.push(Stage::Tell, Action::Measure(ids));
        } else if due {
            watch.measured = cx.now;
        }
        watch.probe_wanted |= watch.is_quiet(&self.settings)
            || wake.due((watch.heard + timing::PROBE_ANYWAY).coarse());
        Some(())
    }
}
