//! The kernel's SAs, policies, xfrm interfaces and events, over netlink.
//!
//! The netlink crate's messages print their keys, so none of them leaves this module or is logged.

mod decode;
mod encode;
mod events;
mod hashing;
mod kernel;
mod links;
mod listeners;
mod socket;
mod source_routes;
mod stamp;
mod uplink;

pub use events::Events;
pub use kernel::{Kernel, Refused};
pub use listeners::{Listener, listeners};
pub use socket::{Error, open_socket};
pub use source_routes::SourceRoute;
pub use stamp::Stamp;

#[cfg(test)]
mod tests;
