//! The tunnels of real sites: several subnets in one child, exemptions, interfaces, spares and reboots.

mod bundles;
mod reboots;
mod routing;
mod spares;

use ikeep::ike::*;

use crate::support::*;

/// What A calls its first pair of subnets.
const FIRST: &str = "site-1/0";

fn sas(world: &World, node: usize) -> usize {
    world.nodes[node].kernel.sas.len()
}

/// For a sweep, which makes a new world for each point.
fn seeded(setup: &Setup, make: fn(&Setup) -> World) -> impl Fn(u64) -> World {
    move |seed| {
        make(&Setup {
            seed,
            ..setup.clone()
        })
    }
}
