//! Deadlines. No timer is ever set or cancelled by hand: settling asks [`Wake`] whether each time
//! that it cares about has come, and the earliest that has not is when to settle again.

use std::collections::BTreeSet;
use std::time::Duration;

use super::{JournalId, Time, TunnelId, timing};
use crate::crypto::Random;

pub struct Wake {
    now: Time,
    next: Option<Time>,
}

impl Wake {
    pub fn new(now: Time) -> Self {
        Self { now, next: None }
    }

    pub fn due(&mut self, at: Time) -> bool {
        if at > self.now {
            self.next = Some(self.next.map_or(at, |next| next.min(at)));
        }
        at <= self.now
    }

    /// Whether `at` has come, in which case it moves on to `then`.
    pub fn tick(&mut self, at: &mut Time, then: Time) -> bool {
        let due = self.due(*at);
        if due {
            *at = then;
            self.due(then);
        }
        due
    }
}

/// A peer, or one of its tunnels.
pub type TimerOwner = (JournalId, Option<TunnelId>);

#[derive(Default)]
pub struct Timers(BTreeSet<(Time, TimerOwner)>);

impl Timers {
    /// `slot` is where the owner remembers its own entry.
    pub fn set(&mut self, owner: TimerOwner, slot: &mut Option<Time>, wake: Wake) {
        if *slot != wake.next {
            if let Some(old) = *slot {
                self.0.remove(&(old, owner));
            }
            self.0.extend(wake.next.map(|at| (at, owner)));
            *slot = wake.next;
        }
    }

    pub fn next(&self) -> Option<Time> {
        self.0.first().map(|(at, _)| *at)
    }

    /// They stay in the table until settling them sets their next time.
    pub fn due(&self, now: Time) -> Vec<TimerOwner> {
        self.0
            .iter()
            .take_while(|(at, _)| *at <= now)
            .map(|(_, owner)| *owner)
            .collect()
    }
}

/// When a request goes out again. The default is "at once".
#[derive(Debug, Default)]
pub struct Resend {
    first: Option<Time>,
    next: Time,
    interval: Duration,
    sent: u8,
}

impl Resend {
    /// The last process may have sent it.
    pub fn resumed() -> Self {
        Self {
            sent: 1,
            ..Self::default()
        }
    }

    /// For what has just gone out.
    pub fn sent_at(now: Time) -> Self {
        let mut resend = Self::default();
        resend.due(&mut Wake::new(now));
        resend
    }

    pub fn was_repeated(&self) -> bool {
        self.sent > 1
    }

    pub fn due(&mut self, wake: &mut Wake) -> bool {
        let interval = (self.interval * 2).clamp(timing::FIRST_RETRANSMIT, timing::MAX_RETRANSMIT);
        let due = wake.tick(&mut self.next, wake.now + interval);
        if due {
            self.first.get_or_insert(wake.now);
            self.interval = interval;
            self.sent = self.sent.saturating_add(1);
        }
        due
    }

    pub fn resend_now(&mut self) {
        (self.next, self.interval) = Default::default();
    }

    /// When this process first sent it.
    pub fn since(&self, now: Time) -> Time {
        self.first.unwrap_or(now)
    }
}

/// Spaces out tries that keep being needed.
#[derive(Debug, Default)]
pub struct Backoff {
    pub until: Time,
    delay: Duration,
}

impl Backoff {
    pub fn spend(&mut self, now: Time, random: &mut dyn Random) {
        if now.since(self.until) > timing::RETRY_RESET {
            self.delay = Duration::ZERO;
        }
        self.delay = (self.delay * 2).clamp(timing::FIRST_RETRY, timing::MAX_RETRY);
        self.until = now + (self.delay - share(self.delay / 2, random.u64()));
    }
}

/// A part of `span`, from none to nearly all, chosen by `dice`.
fn share(span: Duration, dice: u64) -> Duration {
    span / 4096 * (dice % 4096) as u32
}

/// When to rekey an SA. Its SPI, being random, serves to spread rekeys out.
pub fn rekey_time(created: Time, lifetime: Duration, spi: u64) -> Time {
    created + (lifetime - share((lifetime / 10).min(timing::REKEY_SPREAD), spi))
}
