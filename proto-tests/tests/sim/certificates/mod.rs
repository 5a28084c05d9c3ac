//! Tunnels with certificates: who is let in, who is refused, and when trust ends.

mod lifetime;
mod names;
mod refusals;

use std::sync::Arc;

use ikeep::ike::*;
use ikeep::pki::{Credentials, Flaw};

use crate::support::*;

/// Two nodes that have not started, of which A calls.
fn certified() -> World {
    Setup::with(Mode::OneWay, 1).certified().build()
}

/// The same once they have tried to connect, with these credentials for one of them.
fn tried_with(node: usize, credentials: Arc<Credentials>) -> World {
    let mut world = certified();
    world.nodes[node].certificates = Some(credentials);
    world.start_all();
    world.run(secs(3));
    world
}

/// What a node's status has against its peer's certificate.
fn flaw(world: &World, node: usize) -> Option<Flaw> {
    match cause(world, node)? {
        Cause::PeerCertificate { flaw, .. } => Some(flaw),
        other => panic!("the cause is: {other}"),
    }
}

fn is_up(world: &World, node: usize) -> bool {
    world.status(node, &name(other(node), 0)).state == State::Up
}
