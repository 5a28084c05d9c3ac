//! Ends this process when its event loop hangs, so that another can take the state and answer the
//! peers. Nothing outside can be relied on for that: the gateway's pod has no probes, and the
//! standby's pod cannot signal it.
//!
//! Libreswan 5.4 gives up 32 s after a probe, and sends that probe for the last time after 16 s.
//! All times here are of `CLOCK_MONOTONIC`, which stands still while the machine is suspended.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::thread;
use std::time::Duration;

use rustix::time::{self, ClockId, Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags};

use crate::sys::{self, KillTimer};
use crate::work;

/// The event loop calls [`feed`] this often.
pub const PERIOD: Duration = Duration::from_secs(5);
/// This long after the last feeding, a thread looks at what the process is doing.
const SUSPICION: Duration = Duration::from_secs(11);
const OBSERVATION: Duration = Duration::from_secs(1);
/// This long after the last feeding the kernel sends SIGKILL, which also ends a process that is
/// stopped or in a frozen cgroup.
const KILL: Duration = Duration::from_secs(14);
/// A process that computes for less than this during an observation is blocked.
const BUSY: Duration = Duration::from_millis(5);
/// The processor time that the loop may spend between two feedings, and more for each piece of
/// [`work`] that was announced. Both are ample under emulation.
const COMPUTING: Duration = Duration::from_secs(10);
const PER_PIECE: Duration = Duration::from_millis(2);
/// More pieces than this between two feedings are a loop without end.
const MAX_PIECES: u64 = 5_000_000;
/// `EX_SOFTWARE` of sysexits.h.
const EXIT_STATUS: i32 = 70;

static WATCHDOG: OnceLock<Watchdog> = OnceLock::new();

struct Watchdog {
    suspicion: OwnedFd,
    kill: KillTimer,
    /// The process's processor time at the last feeding, in milliseconds.
    computed: AtomicU64,
}

/// Once started it cannot be stopped, so it also covers the process's exit.
pub fn start() -> io::Result<()> {
    let watchdog = Watchdog {
        suspicion: time::timerfd_create(TimerfdClockId::Monotonic, TimerfdFlags::CLOEXEC)?,
        kill: KillTimer::new()?,
        computed: AtomicU64::new(0),
    };
    let watchdog = WATCHDOG.get_or_init(|| watchdog);
    (thread::Builder::new().name("watchdog".into())).spawn(|| watchdog.watch())?;
    feed()
}

/// Says that the event loop has come round.
pub fn feed() -> io::Result<()> {
    set_timers(SUSPICION, KILL)
}

/// Lets the process block for any length of time, until the next feeding.
pub fn pause() -> io::Result<()> {
    set_timers(Duration::ZERO, Duration::ZERO)
}

/// A time of zero stops a timer.
fn set_timers(suspicion: Duration, kill: Duration) -> io::Result<()> {
    let Some(watchdog) = WATCHDOG.get() else {
        return Ok(());
    };
    (watchdog.computed).store(processor_time().as_millis() as u64, Relaxed);
    work::reset();
    let setting = Itimerspec {
        it_interval: Default::default(),
        it_value: suspicion.try_into().map_err(io::Error::other)?,
    };
    time::timerfd_settime(&watchdog.suspicion, TimerfdTimerFlags::empty(), &setting)?;
    watchdog.kill.set(kill)
}

impl Watchdog {
    fn watch(&self) {
        loop {
            if rustix::io::read(&self.suspicion, &mut [0; 8]).is_ok()
                && let Some(how) = self.observe()
            {
                tracing::error!(
                    "this process hangs: it {how}; it ends now, so that another can keep the \
                     tunnels up"
                );
                crate::log::flush();
                sys::exit_at_once(EXIT_STATUS);
            }
        }
    }

    /// Waits until the loop comes round, or else tells how it hangs.
    fn observe(&self) -> Option<&'static str> {
        loop {
            let before = processor_time();
            thread::sleep(OBSERVATION);
            let now = processor_time();
            let spent = now.saturating_sub(Duration::from_millis(self.computed.load(Relaxed)));
            let verdict = judge(now - before, spent, work::announced());
            if self.is_fed() {
                return None;
            }
            if verdict.is_some() {
                return verdict;
            }
            let _ = self.kill.set(KILL);
        }
    }

    fn is_fed(&self) -> bool {
        time::timerfd_gettime(&self.suspicion).is_ok_and(|it| it.it_value != Default::default())
    }
}

/// `lately` is the processor time of one observation, and `spent` all since the last feeding.
fn judge(lately: Duration, spent: Duration, pieces: u64) -> Option<&'static str> {
    if lately < BUSY {
        Some("is blocked, perhaps on a FIFO or a dead mount")
    } else if pieces > MAX_PIECES || spent > COMPUTING + PER_PIECE * pieces as u32 {
        Some("computes without end")
    } else {
        None
    }
}

fn processor_time() -> Duration {
    (time::clock_gettime(ClockId::ProcessCPUTime).try_into()).unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use std::process::Command;
    use std::time::Instant;

    use super::*;

    /// Runs `work` under the watchdog in a process of its own, and returns its exit status.
    fn status_of(work: fn()) -> Option<i32> {
        if std::env::var_os("UNDER_WATCHDOG").is_some() {
            start().unwrap();
            work();
            sys::exit_at_once(0);
        }
        let mut child = Command::new(std::env::current_exe().unwrap());
        child.args(["--exact", thread::current().name().unwrap()]);
        child
            .env("UNDER_WATCHDOG", "1")
            .output()
            .unwrap()
            .status
            .code()
    }

    #[test]
    fn a_loop_without_end_is_ended() {
        let spin = || loop {
            std::hint::spin_loop();
        };
        assert_eq!(status_of(spin), Some(EXIT_STATUS));
    }

    #[test]
    fn long_work_that_was_allowed_for_outlasts_every_timer() {
        let work = || {
            work::announce(10_000);
            let start = Instant::now();
            while start.elapsed() < KILL + 2 * OBSERVATION {}
        };
        assert_eq!(status_of(work), Some(0));
    }

    #[test]
    fn a_pause_outlasts_every_timer() {
        let wait = || {
            pause().unwrap();
            thread::sleep(KILL + 2 * OBSERVATION);
        };
        assert_eq!(status_of(wait), Some(0));
    }

    #[test]
    fn no_allowance_excuses_a_blocked_or_a_runaway_process() {
        assert!(judge(Duration::ZERO, Duration::ZERO, 10_000).is_some());
        assert!(judge(OBSERVATION, COMPUTING, MAX_PIECES + 1).is_some());
    }
}
