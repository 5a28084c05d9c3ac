//! Waiting for things to happen.

use std::time::{Duration, Instant};

/// Seconds to allow for something that should be prompt, on a busy emulated processor.
pub const PATIENCE: u64 = 60;

pub fn sleep(seconds: f64) {
    std::thread::sleep(Duration::from_secs_f64(seconds));
}

/// Polls until `check` yields a value, and panics if that takes more than `seconds`.
#[track_caller]
pub fn wait_for<T>(what: &str, seconds: u64, mut check: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        let asked = Instant::now();
        if let Some(value) = check() {
            return value;
        }
        let late = asked - start >= Duration::from_secs(seconds);
        assert!(!late, "not within {seconds} s: {what}");
        // Leave most of the processor to whatever is awaited.
        sleep((asked.elapsed().as_secs_f64() * 3.0).clamp(0.02, 1.0));
    }
}

/// Polls until `check` holds, and returns how long that took.
#[track_caller]
pub fn wait_until(what: &str, seconds: u64, mut check: impl FnMut() -> bool) -> Duration {
    let start = Instant::now();
    wait_for(what, seconds, || check().then(|| start.elapsed()))
}
