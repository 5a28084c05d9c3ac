//! The kernel's policy hash thresholds.
//!
//! By default it hashes only host-to-host policies. The rest are in trees that it walks whole at
//! each removal, so with many tunnels the thresholds are lowered to their usual prefix lengths.

use std::collections::{BTreeMap, HashMap};

use ipnet::IpNet;
use netlink_packet_core::Parseable;
use netlink_packet_xfrm::XfrmMessage;
use netlink_packet_xfrm::policy::{GetSpdInfoMessage, NewSpdInfoMessage, SpdHThresh, SpdInfoAttrs};

use super::{Error, Kernel};
use crate::ike::{Direction, POLICY_PRIORITIES, Policy, PolicyId};

/// Fewer tunnels of one shape are not worth changing a setting that the whole node shares.
const MANY: usize = 1000;
/// Each packet is compared with all policies that hash alike.
const LONGEST_CHAIN: usize = 16;

/// How many bits of the local and of the remote subnet are hashed.
pub(super) type Thresholds = (u8, u8);

fn default(ipv4: bool) -> Thresholds {
    if ipv4 { (32, 32) } else { (128, 128) }
}

pub(super) fn best(policies: &[Policy], ipv4: bool) -> Thresholds {
    let outbound = || {
        let fits = |id: PolicyId| {
            id.direction == Direction::Out
                && id.interface.is_none()
                && id.source.addr().is_ipv4() == ipv4
        };
        policies.iter().filter(move |it| fits(it.id))
    };
    let mut shapes = BTreeMap::<Thresholds, usize>::new();
    for Policy { id, .. } in outbound().filter(|it| POLICY_PRIORITIES.contains(&it.priority)) {
        let shape = (id.source.prefix_len(), id.destination.prefix_len());
        *shapes.entry(shape).or_default() += 1;
    }
    let spreads = |&(local, remote): &Thresholds| {
        let hashed = |net: IpNet, bits| {
            let prefix = IpNet::new(net.addr(), bits).ok()?;
            (bits <= net.prefix_len()).then(|| prefix.network())
        };
        let mut chains = HashMap::<_, usize>::new();
        outbound()
            .filter_map(|it| hashed(it.id.source, local).zip(hashed(it.id.destination, remote)))
            .for_each(|key| *chains.entry(key).or_default() += 1);
        chains.values().all(|length| *length <= LONGEST_CHAIN)
    };
    (shapes.into_iter().max_by_key(|(_, count)| *count))
        .and_then(|(shape, count)| (count >= MANY).then_some(shape))
        .filter(spreads)
        .unwrap_or(default(ipv4))
}

impl Kernel {
    /// Suits the thresholds to these policies, unless someone else has chosen them. They change
    /// only how fast a policy is found, so a failure is no error.
    pub fn tune(&mut self, policies: &[Policy]) {
        if let Err(error) = self.try_tune(policies) {
            tracing::debug!("cannot set the policy hash thresholds: {error}");
        }
    }

    fn try_tune(&mut self, policies: &[Policy]) -> Result<(), Error> {
        let request = XfrmMessage::GetSpdInfo(GetSpdInfoMessage::default());
        let info = NewSpdInfoMessage::parse(&self.requests.ask(request)?[..]);
        for attribute in info.unwrap_or_default().nlas {
            let (ipv4, found, wrap): (_, _, fn(_) -> _) = match attribute {
                SpdInfoAttrs::SpdIpv4HThresh(it) => (true, it, SpdInfoAttrs::SpdIpv4HThresh),
                SpdInfoAttrs::SpdIpv6HThresh(it) => (false, it, SpdInfoAttrs::SpdIpv6HThresh),
                _ => continue,
            };
            let (found, wanted @ (lbits, rbits)) =
                ((found.lbits, found.rbits), best(policies, ipv4));
            let before = self.thresholds[usize::from(ipv4)].replace(wanted);
            if found != wanted && (found == default(ipv4) || Some(found) == before) {
                let nlas = vec![wrap(SpdHThresh { lbits, rbits })];
                let request = XfrmMessage::NewSpdInfo(NewSpdInfoMessage { flags: 0, nlas });
                self.requests.ask(request)?;
                let family = if ipv4 { "IPv4" } else { "IPv6" };
                tracing::info!(
                    "set the kernel's {family} policy hash thresholds to /{lbits} and /{rbits}"
                );
            }
        }
        Ok(())
    }
}
