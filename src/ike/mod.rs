//! IKEv2 as a pure state machine. It does no I/O and reads no clock.
//!
//! An input changes facts (`exchange`, `engine::commands`), and `settle` then works out what those
//! facts call for: kernel changes, requests, timers. Nothing depends on how the facts came about,
//! so a resumed process only has to load them and settle.

#![deny(clippy::indexing_slicing, clippy::unwrap_used, clippy::expect_used)]

mod api;
mod context;
mod engine;
mod exchange;
mod gateway;
mod kernel;
pub mod limits;
mod peer;
mod proposals;
mod quirks;
mod sa;
mod saving;
mod selectors;
mod settle;
mod state;
mod table;
mod timers;
pub mod timing;
mod trouble;
mod tunnel;

pub use api::*;
pub use engine::{Engine, Role, Start};
pub use kernel::{POLICY_PRIORITIES, REQIDS, block_policies};
