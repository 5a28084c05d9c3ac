//! IKEv2 as a pure state machine. It does no I/O and reads no clock.
//!
//! An input changes facts (`exchange`, `engine::commands`), and `settle` then works out what those
//! facts call for: kernel changes, requests, timers. Nothing depends on how the facts came about,
//! so a resumed process only has to load them and settle.

#![deny(clippy::indexing_slicing, clippy::unwrap_used, clippy::expect_used)]
#![deny(clippy::disallowed_macros, clippy::disallowed_types)]

mod agenda;
mod api;
mod bundles;
mod children;
mod context;
mod coverage;
mod engine;
mod exchange;
mod failure;
mod handshake;
mod journaling;
pub mod limits;
mod message;
mod narrowing;
mod outbox;
mod peer;
mod proposals;
mod quirks;
mod sa;
mod saving;
mod selectors;
mod settle;
mod spd;
mod state;
mod table;
mod timers;
pub mod timing;
mod tunnel;

pub use api::*;
pub use engine::{Engine, Start};
pub use proposals::default_protections;
pub use spd::{POLICY_PRIORITIES, REQIDS, block_policies, exemption_policies};
