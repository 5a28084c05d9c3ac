//! The node's NSS database, in which Libreswan's callers keep certificates and keys. It is only read.

mod credentials;
mod private_key;
mod tables;

pub use credentials::{Database, Issuer, Lacking, Wanted};

pub const DEFAULT_FOLDER: &str = "/var/lib/ipsec/nss";
