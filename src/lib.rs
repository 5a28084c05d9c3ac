//! An IKEv2 daemon that survives its own restart. See `docs/architecture.md` for the map.

pub mod cli;
pub mod config;
pub mod control;
pub mod crypto;
pub mod daemon;
pub mod ike;
pub mod log;
pub mod metrics;
pub mod net;
pub mod pki;
pub mod queue;
pub mod store;
pub mod submariner;
mod sys;
pub mod wire;
mod work;
pub mod xfrm;

#[cfg(not(panic = "unwind"))]
compile_error!("ikeep outlives a panic of its engine, which takes `panic = \"unwind\"`");
