//! What each fuzz target does with an input, and the inputs that it starts from.

pub mod certificates;
pub mod engine;
pub mod fragments;
pub mod ipsec_conf;
pub mod message;
pub mod payloads;
pub mod secrets;
pub mod state;
pub mod whack;
