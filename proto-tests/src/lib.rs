//! Test tools for ikeep.

pub mod bench;
pub mod lab;
pub mod sim;
