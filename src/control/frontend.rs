//! Answers requests, and feeds the engine from the configuration files.
#![allow(unused_variables)]

use super::{Host, Node, Reply, Request};
use crate::ike::Event;

/// Every method takes `&self`, so that a host may hold an `Rc` of it and report while it serves.
/// The default reads no file, as a standby needs.
#[derive(Default)]
pub struct Frontend {}

impl Frontend {
    /// Gives a resumed engine its keys and ikeep.toml's tunnels. Call it before the first datagram.
    pub fn start(&self, host: &mut dyn Host) {}

    /// Reads the files again and logs the outcome, for SIGHUP.
    pub fn reload(&self, host: &mut dyn Host) {}

    pub fn serve(&self, request: &Request, host: &mut dyn Host) -> Reply {
        unimplemented!()
    }

    /// For a standby that neither owns the state nor can relay to its owner.
    pub fn serve_idle(&self, request: &Request, node: &Node) -> Reply {
        unimplemented!()
    }

    /// Logs and counts the event.
    pub fn report(&self, event: Event) {}
}
