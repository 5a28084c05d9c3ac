//! The control socket: its protocol, both of its ends, and what the daemon answers.

pub mod client;
mod files;
mod frontend;
mod host;
mod http;
mod notify;
mod protocol;
mod server;
pub mod status;
#[cfg(test)]
mod tests;
pub mod whack;

pub use files::{ConfSource, Sources};
pub use frontend::Frontend;
pub use host::{Host, Node};
pub use notify::notify_ready;
pub use protocol::{Reply, Request};
pub use server::{Call, Server};

/// Where the gateway looks for its engine.
pub const PLUTO_SOCKET: &str = "/run/pluto/pluto.ctl";
pub const PRIMARY_SOCKET: &str = "/run/ikeep.ctl";
pub const STANDBY_SOCKET: &str = "/run/ikeep-standby.ctl";
