//! ipsec.secrets, as Libreswan and the gateway write it.

mod index;
mod load;
mod syntax;

pub use index::Secrets;
pub use load::{Files, GRACE};
pub use syntax::{Item, Record, parse};

pub const DEFAULT_PATTERNS: [&str; 2] = ["/etc/ipsec.secrets", "/etc/ipsec.d/*.secrets"];

#[cfg(test)]
mod tests;
