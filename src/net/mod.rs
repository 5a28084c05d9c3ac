//! UDP sockets, and this host's addresses and routes.

mod held;
mod locate;
pub mod probe;
mod sockets;
mod udp;
mod watch;

pub use held::HeldPorts;
pub use locate::{resolve, route};
pub use sockets::{Received, Sockets};
pub use watch::{Change, Watch};
