//! Libreswan's ipsec.conf. See docs/ipsec-conf.md.
//!
//! `files` finds the text, and `syntax` cuts it into sections. `settings` gives a connection's keys, with
//! those that it inherits, and `section` makes connections of them. A mistake spoils only its own section.

mod authentication;
mod ends;
mod files;
mod other_keys;
mod proposal;
mod reader;
mod section;
mod settings;
mod syntax;
#[cfg(test)]
#[expect(clippy::unwrap_used, reason = "a test fails by a panic")]
mod tests;

pub use ends::Addresses;
pub use reader::{Conf, Reader};
pub use section::{Auto, Definition, Refusal, Sound};

pub const DEFAULT_PATH: &str = "/etc/ipsec.conf";
