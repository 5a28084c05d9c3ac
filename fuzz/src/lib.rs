//! What each fuzz target does with an input, and the inputs that it starts from.

pub mod message;
pub mod payloads;
