//! IKEv2 as a pure state machine. It does no I/O and reads no clock.

mod api;
mod engine;

pub use api::*;
pub use engine::{Engine, Role, Start};

/// The version of the records' encoding. A journal of a later version must not be given to
/// [`Engine::resume`].
pub const RECORD_FORMAT: u16 = 1;
