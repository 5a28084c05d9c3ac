//! The shell that joins the engine to sockets, the kernel and the state directory.

mod options;

pub use options::Options;

/// Why the daemon could not start or go on. The text says what to do.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Error(String);

/// Runs the primary until SIGTERM or SIGINT.
pub fn run(_options: Options) -> Result<(), Error> {
    unimplemented!()
}

/// Runs a standby until SIGTERM or SIGINT.
pub fn standby(_options: Options) -> Result<(), Error> {
    unimplemented!()
}

/// `ikeep cleanup` where no daemon answers on the control socket.
pub fn cleanup(_options: Options) -> Result<(), Error> {
    unimplemented!()
}
