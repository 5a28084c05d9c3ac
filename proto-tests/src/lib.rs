//! Test tools for ikeep.

pub mod lab;
