//! UDP sockets, and this host's addresses and routes.

pub(crate) mod attributes;
mod held;
mod locate;
pub mod probe;
mod sockets;
mod udp;
mod watch;

pub use held::HeldPorts;
pub use locate::{path_mtu, resolve, route};
pub use sockets::{Received, Sockets};
pub use watch::{Change, Watch};
