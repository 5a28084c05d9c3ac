//! Tunnels with certificates that OpenSSL has made.

mod check;
pub mod files;
mod flood;
mod many;
mod peers;
mod trust;

use crate::sites::plan::Plan;
use crate::sites::rekeying;
use proto_tests::lab::{Node, Options};

fn options() -> Options {
    files::folder();
    rekeying::options(Options::light().limit(900))
}

/// The calling end, with this kind of key at both ends.
fn plan(near: &Node, far: &Node, key: &'static str) -> Plan {
    Plan {
        key: Some(key),
        ..Plan::between(near, far)
    }
}
