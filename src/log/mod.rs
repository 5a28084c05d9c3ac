//! One line on standard error for each event, as text or JSON, at a bounded rate.

mod budget;
mod events;
mod line;

use std::io::Write;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, PoisonError};
use std::time::{Instant, SystemTime};

use tracing::span::{Attributes, Id, Record};
use tracing::subscriber::Interest;
use tracing::{Event, Level, Metadata, Subscriber};

use budget::Budget;
pub use events::Events;
pub use line::Format;
use line::Line;

/// The target of lines that anyone on the network can cause.
const STRANGER: &str = "stranger";

static DEBUG: AtomicBool = AtomicBool::new(false);

pub fn set_debug(on: bool) {
    DEBUG.store(on, Ordering::Relaxed);
}

pub fn init(format: Format, debug: bool) {
    set_debug(debug);
    let budget = |burst, per_second| Mutex::new(Budget::new(burst, per_second, Instant::now()));
    let logger = Logger {
        format,
        // Enough for 10,000 tunnels to come up at once.
        events: budget(30_000, 100),
        strangers: budget(20, 1),
        debug: budget(5_000, 200),
    };
    tracing::subscriber::set_global_default(logger).expect("logging is set up once");
}

/// Each kind of line has a budget of its own, so that a flood of one hides none of another.
struct Logger {
    format: Format,
    events: Mutex<Budget>,
    strangers: Mutex<Budget>,
    debug: Mutex<Budget>,
}

impl Logger {
    fn write(&self, level: Level, line: &Line) {
        let text = line.render(self.format, SystemTime::now(), level);
        // Losing the log must not stop the tunnels.
        let _ = std::io::stderr().write_all(text.as_bytes());
    }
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
        self.write(level, &line);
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
