//! A count of the work that grows with the input. The daemon's watchdog allows time for it, so that
//! it can tell a large job from a loop without end.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

static PIECES: AtomicU64 = AtomicU64::new(0);

/// Counts work that is about to be done. A piece is about one system call.
pub fn announce(pieces: usize) {
    PIECES.fetch_add(pieces as u64, Relaxed);
}

/// How many pieces were announced since the last [`reset`].
pub fn announced() -> u64 {
    PIECES.load(Relaxed)
}

pub fn reset() {
    PIECES.store(0, Relaxed);
}
