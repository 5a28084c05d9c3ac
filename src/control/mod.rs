//! The control socket: its protocol, both of its ends, and what the daemon answers.

mod frontend;
mod host;
mod notify;
mod protocol;
mod server;

pub use frontend::Frontend;
pub use host::{Host, Node};
pub use notify::notify_ready;
pub use protocol::{Reply, Request};
pub use server::{Call, Server};
