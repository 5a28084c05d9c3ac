//! What the command line tells the daemon.

use std::net::SocketAddr;
use std::path::PathBuf;

#[derive(Debug, Clone)]
pub struct Options {
    /// Called as `pluto`, in a container whose /run dies with it.
    pub pluto: bool,
    /// `None`: the standby's directory, or else the default.
    pub state_dir: Option<PathBuf>,
    pub control_socket: PathBuf,
    pub metrics: Option<SocketAddr>,
}
