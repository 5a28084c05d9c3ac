//! `ikeep block`: drops the traffic of every configured pair of subnets until the daemon takes it
//! over. It runs before the network is up, and so needs no state, no socket and no key.

use std::collections::HashSet;

use super::{Outcome, print};
use crate::config::tunnels::{Remembered, Source};
use crate::ike::{KernelOp, Subnets};
use crate::xfrm::Kernel;

pub(super) fn run(source: &Source) -> Outcome {
    // What can be blocked is, even if the list cannot be read.
    let remembered = source.list.read();
    let earlier = remembered.as_deref().unwrap_or_default();
    let config = source.load(!earlier.is_empty()).unwrap_or_default();
    let held = config.held_pairs(earlier.iter().map(Remembered::pair));
    let pairs = config
        .sound_pairs()
        .chain(held.iter().map(|(pair, _)| pair));
    let subnets: Vec<_> = pairs.map(|pair| pair.subnets).collect();
    if !subnets.is_empty() {
        block(&subnets).map_err(|why| format!("cannot block the tunnels' traffic: {why}"))?;
    }
    if let Some(fault) = config.faults.first() {
        print(format!("{}\n", fault.error))?;
    }
    print(format!("protected pairs of subnets: {}\n", subnets.len()))?;
    match remembered {
        Err(error) if !config.faults.is_empty() => {
            Err(format!("cannot read the list of subnets: {error}"))
        }
        _ => Ok(()),
    }
}

/// A policy that exists is left alone, since it may be carrying a tunnel's traffic.
fn block(pairs: &[Subnets]) -> Result<(), String> {
    let mut kernel = Kernel::open().map_err(|error| error.to_string())?;
    let dump = kernel.dump().map_err(|error| error.to_string())?;
    let present: HashSet<_> = dump.policies.iter().map(|policy| policy.id).collect();
    let missing: Vec<_> = (pairs
        .iter()
        .flat_map(|&subnets| crate::ike::block_policies(subnets)))
    .filter(|policy| !present.contains(&policy.id))
    .map(KernelOp::SetPolicy)
    .collect();
    let refused = kernel.apply(&missing).map_err(|error| error.to_string())?;
    refused
        .first()
        .map_or(Ok(()), |it| Err(it.error.to_string()))
}
