//! Test tools for ikeep.

pub mod lab;
pub mod sim;
