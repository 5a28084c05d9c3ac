//! `CLOCK_BOOTTIME`, which all processes on a node share and which counts a suspension, and the wall
//! clock, which only certificates go by.

use std::io;
use std::os::fd::OwnedFd;
use std::time::{Duration, SystemTime};

use rustix::time::{
    self, ClockId, Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec,
};
use tokio::io::unix::AsyncFd;

use crate::ike::Time;
use crate::pki::WallTime;
use crate::sys;

pub fn now() -> Time {
    let now = time::clock_gettime(ClockId::Boottime);
    Time(now.tv_sec as u64 * 1000 + now.tv_nsec as u64 / 1_000_000)
}

/// Notices when the wall clock is set.
#[derive(Default)]
pub struct WallClock(Option<i64>);

impl WallClock {
    /// Its time, if it has not been read before or has moved against the other clock since.
    pub fn news(&mut self, now: Time) -> Option<WallTime> {
        let wall = WallTime::of(SystemTime::now());
        let offset = wall.0 as i64 - (now.0 / 1000) as i64;
        // The two clocks' seconds do not end together.
        let is_news = self.0.is_none_or(|known| known.abs_diff(offset) > 2);
        is_news.then(|| {
            self.0 = Some(offset);
            wall
        })
    }
}

pub fn earliest(times: impl IntoIterator<Item = Option<Time>>) -> Option<Time> {
    times.into_iter().flatten().min()
}

pub struct Alarm {
    timer: AsyncFd<OwnedFd>,
    set_for: Option<Time>,
}

impl Alarm {
    pub fn new() -> io::Result<Self> {
        let timer = time::timerfd_create(TimerfdClockId::Boottime, TimerfdFlags::CLOEXEC)?;
        Ok(Self {
            timer: sys::watch(timer)?,
            set_for: None,
        })
    }

    /// An earlier setting stands: one needless ring is cheaper than a system call per packet.
    pub fn ring_by(&mut self, due: Option<Time>) -> io::Result<()> {
        let Some(due) = due.filter(|due| self.set_for.is_none_or(|set| *due < set)) else {
            return Ok(());
        };
        let setting = Itimerspec {
            it_interval: Timespec::default(),
            it_value: Timespec {
                tv_sec: (due.0 / 1000) as i64,
                // Never all zero, which would turn the timer off.
                tv_nsec: (due.0 % 1000 * 1_000_000 + 1) as _,
            },
        };
        time::timerfd_settime(&self.timer, TimerfdTimerFlags::ABSTIME, &setting)?;
        self.set_for = Some(due);
        Ok(())
    }

    /// Cancelling loses nothing.
    pub async fn rung(&mut self) -> io::Result<()> {
        self.timer.readable().await?.clear_ready();
        self.set_for = None;
        Ok(())
    }
}

/// When to try again, with pauses that double.
pub struct Retry {
    first: Duration,
    longest: Duration,
    pause: Duration,
    pub due: Option<Time>,
}

impl Retry {
    pub fn new(first: Duration, longest: Duration) -> Self {
        Self {
            first,
            longest,
            pause: first,
            due: None,
        }
    }

    /// Plans a try, unless one is planned.
    pub fn later(&mut self, now: Time) {
        if self.due.is_none() {
            self.due = Some(now + self.pause);
            self.pause = (self.pause * 2).min(self.longest);
        }
    }

    /// True once for each planned try.
    pub fn take(&mut self, now: Time) -> bool {
        self.due.take_if(|due| *due <= now).is_some()
    }

    pub fn reset(&mut self) {
        self.pause = self.first;
        self.due = None;
    }
}
