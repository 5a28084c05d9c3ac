//! One line on standard error for each event, as text or JSON, at a bounded rate. Logging never
//! waits for the reader.

mod budget;
mod events;
mod line;
mod queue;

use std::backtrace::{Backtrace, BacktraceStatus};
use std::io;
use std::panic::{self, PanicHookInfo};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, OnceLock, PoisonError};
use std::time::{Instant, SystemTime};

use tracing::span::{Attributes, Id, Record};
use tracing::subscriber::Interest;
use tracing::{Event, Level, Metadata, Subscriber};

use budget::Budget;
pub use events::Events;
pub use line::Format;
use line::Line;
use queue::Queue;

use crate::sys;

/// The target of lines that anyone on the network can cause.
const STRANGER: &str = "stranger";

static DEBUG: AtomicBool = AtomicBool::new(false);
static QUEUE: OnceLock<Queue> = OnceLock::new();

pub fn set_debug(on: bool) {
    DEBUG.store(on, Ordering::Relaxed);
}

/// Lines collect in memory until [`start`], or until the process ends.
pub fn init(format: Format, debug: bool) {
    set_debug(debug);
    let budget = |burst, per_second| Mutex::new(Budget::new(burst, per_second, Instant::now()));
    let notice = move |count| {
        let mut line = Line::default();
        line.message = format!("{count} lines were dropped, because the log did not take them");
        line.render(format, SystemTime::now(), Level::WARN)
    };
    let logger = Logger {
        format,
        queue: QUEUE.get_or_init(|| Queue::new(notice)),
        // Enough for 10,000 tunnels to come up at once.
        events: budget(30_000, 100),
        strangers: budget(20, 1),
        debug: budget(5_000, 200),
    };
    tracing::subscriber::set_global_default(logger).expect("logging is set up once");
    panic::set_hook(Box::new(log_panic));
    sys::at_exit(flush);
}

/// Starts the thread that writes the lines.
pub fn start() -> io::Result<()> {
    QUEUE.get().map_or(Ok(()), Queue::start)
}

/// Waits for the lines so far to be written, but not for long.
pub extern "C" fn flush() {
    QUEUE.get().into_iter().for_each(Queue::flush);
}

/// How many lines were lost since the log last said so.
pub fn dropped() -> u64 {
    QUEUE.get().map_or(0, Queue::dropped)
}

/// The default hook would wait for standard error.
fn log_panic(panic: &PanicHookInfo<'_>) {
    let trace = Backtrace::capture();
    match trace.status() {
        BacktraceStatus::Captured => tracing::error!("{panic} {trace}"),
        _ => tracing::error!("{panic}"),
    }
}

/// Each kind of line has a budget of its own, so that a flood of one hides none of another.
struct Logger {
    format: Format,
    queue: &'static Queue,
    events: Mutex<Budget>,
    strangers: Mutex<Budget>,
    debug: Mutex<Budget>,
}

impl Subscriber for Logger {
    fn register_callsite(&self, _: &'static Metadata<'static>) -> Interest {
        Interest::sometimes()
    }

    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        let level = *metadata.level();
        level <= Level::INFO || (level == Level::DEBUG && DEBUG.load(Ordering::Relaxed))
    }

    fn event(&self, event: &Event<'_>) {
        let level = *event.metadata().level();
        let (budget, kind) = match event.metadata().target() {
            _ if level == Level::DEBUG => (&self.debug, "debug lines"),
            STRANGER => (&self.strangers, "lines about refused callers"),
            _ => (&self.events, "lines"),
        };
        let spent = budget
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .spend(Instant::now());
        let Some(skipped) = spent else { return };
        let mut line = Line::default();
        event.record(&mut line);
        if skipped > 0 {
            line.message += &format!(" ({skipped} earlier {kind} were over the rate limit)");
        }
        (self.queue).push(line.render(self.format, SystemTime::now(), level));
    }

    // ikeep has no spans.
    fn new_span(&self, _: &Attributes<'_>) -> Id {
        Id::from_u64(1)
    }
    fn record(&self, _: &Id, _: &Record<'_>) {}
    fn record_follows_from(&self, _: &Id, _: &Id) {}
    fn enter(&self, _: &Id) {}
    fn exit(&self, _: &Id) {}
}

#[cfg(test)]
mod tests {
    use std::process::{Command, Stdio};

    use super::*;

    #[test]
    fn a_panic_ends_the_process_although_nobody_reads_the_log() {
        if std::env::var_os("WITH_STALLED_LOG").is_some() {
            init(Format::Text, false);
            start().unwrap();
            (0..20_000).for_each(|_| tracing::info!("a line that fills the pipe"));
            panic!("the planted bug");
        }
        let mut child = Command::new(std::env::current_exe().unwrap());
        child.args([
            "--nocapture",
            "--exact",
            std::thread::current().name().unwrap(),
        ]);
        child.env("WITH_STALLED_LOG", "1").stdout(Stdio::null());
        let mut child = child.stderr(Stdio::piped()).spawn().unwrap();
        assert_eq!(child.wait().unwrap().code(), Some(101));
    }
}
