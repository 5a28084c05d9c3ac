//! `ikeep block`: drops the traffic of every configured pair of subnets until the daemon takes it
//! over. It runs before the network is up, and so needs no state, no socket and no key.

use std::collections::HashSet;

use super::{Outcome, print};
use crate::config::tunnels::{Pair, Remembered, Source, SubnetList};
use crate::ike::{InterfaceSetting, KernelOp, Mtu, block_policies, exemption_policies};
use crate::xfrm::Kernel;

pub(super) fn run(of_ipsec_conf: &SubnetList, source: &Source) -> Outcome {
    // What can be blocked is, even if the list cannot be read.
    let remembered = source.list.read();
    let earlier = remembered.as_deref().unwrap_or_default();
    let config = source.load(!earlier.is_empty()).unwrap_or_default();
    let held = config.held_pairs(earlier.iter().map(Remembered::pair));
    let pairs = config
        .sound_pairs()
        .chain(held.iter().map(|(pair, _)| pair));
    // ipsec.conf cannot be read yet, since it takes the node's addresses to tell its two ends apart.
    let sections = of_ipsec_conf
        .read()
        .map_err(|error| format!("cannot read the list of subnets: {error}"));
    let of_sections = Vec::from_iter(sections.iter().flatten().map(Remembered::pair));
    let pairs: Vec<_> = pairs.chain(&of_sections).collect();
    if !pairs.is_empty() {
        block(&pairs).map_err(|why| format!("cannot block the tunnels' traffic: {why}"))?;
    }
    if let Some(fault) = config.faults.first() {
        print(format!("{}\n", fault.error))?;
    }
    print(format!("protected pairs of subnets: {}\n", pairs.len()))?;
    match remembered {
        Err(error) if !config.faults.is_empty() => {
            Err(format!("cannot read the list of subnets: {error}"))
        }
        _ => sections.map(drop),
    }
}

/// A policy that exists is left alone, since it may be carrying a tunnel's traffic.
fn block(pairs: &[&Pair]) -> Result<(), String> {
    let mut kernel = Kernel::open().map_err(|error| error.to_string())?;
    let dump = kernel.dump().map_err(|error| error.to_string())?;
    let mut present: HashSet<_> = dump.policies.iter().map(|policy| policy.id).collect();
    let blocks = pairs.iter().flat_map(|it| block_policies(it.subnets));
    let exemptions =
        (pairs.iter()).flat_map(|it| exemption_policies(it.subnets, &it.routing.exempt));
    let policies = blocks.chain(exemptions).filter(|it| present.insert(it.id));
    // With its interface there, a tunnel's routes can be set before anything is sent.
    let interfaces = pairs
        .iter()
        .filter_map(|it| it.routing.interface.as_ref())
        .map(|it| {
            let (name, mtu) = (it.name.clone(), it.mtu.map(Mtu::Fixed));
            KernelOp::SetInterface(Box::new(InterfaceSetting { name, mtu }))
        });
    let missing: Vec<_> = policies
        .map(KernelOp::SetPolicy)
        .chain(interfaces)
        .collect();
    let refused = kernel.apply(&missing).map_err(|error| error.to_string())?;
    refused
        .first()
        .map_or(Ok(()), |it| Err(it.error.to_string()))
}
