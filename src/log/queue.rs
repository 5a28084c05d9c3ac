//! The way from the threads that log to standard error, which may stall for any length of time.
//!
//! Only a thread of its own is safe from that. Standard error may be a file on a dead mount, and
//! making it non-blocking would also change it for the programs that share it.

use std::collections::VecDeque;
use std::io::{self, Write};
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::Duration;

/// Bytes that may wait for the reader. Lines that do not fit are dropped.
const CAPACITY: usize = 1 << 20;
/// How long a process that is ending waits for the reader.
const FLUSH_TIME: Duration = Duration::from_secs(1);

#[derive(Default)]
struct State {
    lines: VecDeque<String>,
    /// The length of the lines, with the one that is being written.
    bytes: usize,
    /// Lines that were lost since the log last said so.
    dropped: u64,
    has_writer: bool,
    /// Whether anyone waits for `added`, and for `drained`. Each notice costs a system call.
    writer_waits: bool,
    flushed: bool,
}

pub(super) struct Queue {
    state: Mutex<State>,
    added: Condvar,
    drained: Condvar,
    /// Makes the line that says how many were dropped.
    notice: Box<dyn Fn(u64) -> String + Send + Sync>,
}

impl Queue {
    pub fn new(notice: impl Fn(u64) -> String + Send + Sync + 'static) -> Self {
        Self {
            state: Mutex::default(),
            added: Condvar::new(),
            drained: Condvar::new(),
            notice: Box::new(notice),
        }
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn push(&self, line: String) {
        let mut state = self.lock();
        if state.bytes + line.len() > CAPACITY {
            state.dropped += 1;
            return;
        }
        state.bytes += line.len();
        state.lines.push_back(line);
        let waits = std::mem::take(&mut state.writer_waits);
        drop(state);
        if waits {
            self.added.notify_one();
        }
    }

    pub fn dropped(&self) -> u64 {
        self.lock().dropped
    }

    /// Lines only collect until this is called.
    pub fn start(&'static self) -> io::Result<()> {
        let mut state = self.lock();
        if !state.has_writer {
            let writer = thread::Builder::new().name("log".into());
            writer.spawn(|| self.write_for_ever())?;
            state.has_writer = true;
        }
        Ok(())
    }

    pub fn flush(&'static self) {
        if self.start().is_ok() {
            let mut state = self.lock();
            state.flushed = true;
            drop((self.drained).wait_timeout_while(state, FLUSH_TIME, |it| it.bytes > 0));
        }
    }

    fn write_for_ever(&self) {
        // One write for each line, so that the lines of programs that share a pipe do not mix.
        let write = |line: &str| io::stderr().write_all(line.as_bytes()).is_ok();
        loop {
            let state = self.added.wait_while(self.lock(), |it| {
                it.writer_waits = it.lines.is_empty();
                it.writer_waits
            });
            let line = state
                .unwrap_or_else(PoisonError::into_inner)
                .lines
                .pop_front();
            let line = line.unwrap_or_default();
            let written = write(&line);

            let mut state = self.lock();
            state.dropped += u64::from(!written);
            let dropped = state.dropped;
            if written && dropped > 0 && state.lines.is_empty() {
                drop(state);
                let said = write(&(self.notice)(dropped));
                state = self.lock();
                state.dropped -= if said { dropped } else { 0 };
            }
            state.bytes -= line.len();
            if state.bytes == 0 {
                state.lines.shrink_to(16);
                if state.flushed {
                    self.drained.notify_all();
                }
            }
        }
    }
}
