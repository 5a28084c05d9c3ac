//! The types that cross the engine's boundary. They are plain data.

mod cause;
mod command;
mod connection;
mod controller;
mod event;
mod identity;
mod inconsistency;
mod io;
mod job;
mod kernel;
mod ports;
mod status;
mod subnets;
mod time;

pub use cause::*;
pub use command::*;
pub use connection::*;
pub use controller::*;
pub use event::*;
pub use identity::*;
pub use inconsistency::Inconsistency;
pub(super) use inconsistency::{Checked, Required};
pub use io::*;
pub use job::*;
pub use kernel::*;
pub use ports::*;
pub use status::*;
pub use subnets::*;
pub use time::*;
