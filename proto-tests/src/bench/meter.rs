//! What a daemon uses, as the kernel accounts for it.

use super::setting;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use std::fs;
use std::process::{Child, Command};
use std::time::{Duration, Instant};

/// The unit of times in /proc.
const TICK: Duration = Duration::from_millis(10);

#[derive(Clone, Copy)]
pub struct Meter(u32);

impl Meter {
    pub fn new(process: u32) -> Self {
        Self(process)
    }

    fn read(self, file: &str) -> String {
        fs::read_to_string(format!("/proc/{}/{file}", self.0)).unwrap()
    }

    fn status(self, key: &str) -> f64 {
        let status = self.read("status");
        let line = status.lines().find_map(|line| line.strip_prefix(key));
        let number = line.unwrap().split_whitespace().next();
        number.unwrap().parse().unwrap()
    }

    /// User and system time of all its threads, and of the helper processes that have ended.
    pub fn cpu(self) -> Duration {
        let clock = nix::time::clock_getcpuclockid(Pid::from_raw(self.0 as i32)).unwrap();
        let stat = self.read("stat");
        let fields = stat.rsplit_once(") ").unwrap().1.split(' ');
        let helpers = fields.skip(13).take(2).map(|it| it.parse::<u32>().unwrap());
        Duration::from(clock.now().unwrap()) + TICK * helpers.sum::<u32>()
    }

    /// The CPU time that it uses during `work`.
    pub fn during<T>(self, what: &str, work: impl FnOnce() -> T) -> (Duration, T) {
        let _profile = Profile::start(what, &format!("--pid={}", self.0));
        let before = self.cpu();
        let result = work();
        (self.cpu() - before, result)
    }

    pub fn resident_kb(self) -> f64 {
        self.status("VmRSS:")
    }

    /// The part of that which is not pages of files, and so cannot be shared or reclaimed.
    pub fn anonymous_kb(self) -> f64 {
        self.status("RssAnon:")
    }

    /// How often its main thread has gone to sleep.
    pub fn sleeps(self) -> f64 {
        self.status("voluntary_ctxt_switches:")
    }

    pub fn descriptors(self) -> usize {
        let entries = fs::read_dir(format!("/proc/{}/fd", self.0));
        entries.unwrap().count()
    }
}

/// Samples with perf until it is dropped. There is one only for a step that the run asks for.
pub struct Profile(Child);

impl Profile {
    /// For a step in which processes start.
    pub fn of_all(what: &str) -> Option<Self> {
        Self::start(what, "--all-cpus")
    }

    fn start(what: &str, whom: &str) -> Option<Self> {
        setting("PROFILE").filter(|it| it.split('|').any(|it| what.contains(it)))?;
        let logs = crate::lab::logs();
        let symbols = logs.join("kallsyms");
        if !symbols.exists() {
            // The lab takes that word in any result for a daemon's panic.
            let table = fs::read_to_string("/proc/kallsyms").unwrap();
            fs::write(symbols, table.replace("panicked", "panic")).unwrap();
        }
        let data = logs.join(format!("{}.perf", what.replace([' ', ',', '.'], "-")));
        let mut perf = Command::new("perf");
        perf.args("record -N -B --no-bpf-event -e cpu-clock -F 500".split(' '));
        perf.arg(whom).arg("-o").arg(&data);
        let perf = perf.spawn().expect("starting perf");
        crate::lab::wait_until("perf records", 600, || {
            data.metadata().is_ok_and(|it| it.len() > 0)
        });
        crate::lab::sleep(1.0);
        Some(Self(perf))
    }
}

impl Drop for Profile {
    fn drop(&mut self) {
        kill(Pid::from_raw(self.0.id() as i32), Signal::SIGINT).unwrap();
        self.0.wait().unwrap();
    }
}

/// The CPU time of the calling thread.
pub fn own_cpu() -> Duration {
    nix::time::ClockId::CLOCK_THREAD_CPUTIME_ID
        .now()
        .unwrap()
        .into()
}

/// Whether `check` holds before the deadline. It gets a tenth of the processor at most.
pub fn poll(deadline: Instant, mut check: impl FnMut() -> bool) -> bool {
    loop {
        let before = own_cpu();
        if check() {
            return true;
        }
        if Instant::now() >= deadline {
            return false;
        }
        std::thread::sleep(((own_cpu() - before) * 9).max(Duration::from_millis(100)));
    }
}

pub fn timed<T>(work: impl FnOnce() -> T) -> (Duration, T) {
    let start = Instant::now();
    let result = work();
    (start.elapsed(), result)
}

pub fn ms(time: Duration) -> f64 {
    time.as_secs_f64() * 1e3
}

pub fn median(values: impl IntoIterator<Item = f64>) -> f64 {
    let mut values: Vec<_> = values.into_iter().collect();
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}
