//! The shell that joins the engine to sockets, the kernel and the state directory.
//!
//! A primary, a standby and `ikeep cleanup` are one [`process::Process`] with a different
//! [`process::Behaviour`].
//! Whichever of them has the state runs an [`owner::Owner`]. See `docs/standby.md`.

mod cleanup;
mod clock;
mod deletions;
mod handover;
mod options;
mod owner;
mod primary;
mod process;
mod resolver;
mod resume;
mod sandbox;
mod saver;
mod signals;
mod standby;
mod state_dirs;
#[cfg(test)]
mod tests;
mod watchdog;
mod workers;

use std::io;
use std::pin::Pin;

use tokio::runtime::{Builder, LocalOptions};

pub use handover::is_listing_visible;
pub use options::Options;

use crate::control::Frontend;
use crate::ike::Role;
use crate::{log, xfrm};

/// Task polls between looks at timers and sockets, when there is always more to do.
const EVENT_INTERVAL: u32 = 12;

/// Why the daemon could not start or go on. The text says what to do.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Error(String);

impl Error {
    fn bug() -> Self {
        Self("a bug stopped the engine; the tunnels stay up, and are resumed from the state".into())
    }
}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        Self(error.to_string())
    }
}

impl From<xfrm::Error> for Error {
    fn from(error: xfrm::Error) -> Self {
        Self(format!("cannot use the kernel's IPsec (xfrm): {error}"))
    }
}

/// Runs the primary until SIGTERM or SIGINT.
pub fn run(options: Options, frontend: Frontend) -> Result<(), Error> {
    block_on(Box::pin(primary::run(options, frontend)))
}

/// Runs a standby until SIGTERM or SIGINT.
pub fn standby(options: Options) -> Result<(), Error> {
    block_on(Box::pin(standby::run(options)))
}

/// Tells the peers and removes all that ikeep made, whether a primary, a standby or nothing runs.
pub fn cleanup(options: Options) -> Result<(), Error> {
    block_on(Box::pin(cleanup::run(options)))
}

/// Enters the sandbox, and then starts the threads, which inherit it.
fn confine(role: Role) -> Result<(), Error> {
    sandbox::confine(role)?;
    let started = log::start().and_then(|()| watchdog::start());
    started.map_err(|error| Error(format!("cannot start its log and its watchdog: {error}")))
}

/// The future comes in a box, since each copy of it on the stack would keep pages in use for good.
fn block_on(main: Pin<Box<dyn Future<Output = Result<(), Error>>>>) -> Result<(), Error> {
    sandbox::prepare()?;
    let runtime = Builder::new_current_thread()
        .enable_all()
        .event_interval(EVENT_INTERVAL)
        .build_local(LocalOptions::default())?;
    // As a task, since waking the future that `block_on` polls costs a system call.
    let ended = runtime.block_on(runtime.spawn_local(main));
    ended.map_err(|_| Error::bug())?
}
