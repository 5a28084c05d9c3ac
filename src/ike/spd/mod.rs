//! The engine's picture of the kernel: the policies that it wants, and what else it found there.

mod exemptions;
mod interfaces;
mod leftovers;
mod pair;
mod policies;
mod rules;

use std::ops::RangeInclusive;

pub use exemptions::exemption_policies;
pub use interfaces::Interfaces;
pub use leftovers::{Existing, Leftovers};
pub use pair::{Claim, Demand};
pub use policies::Policies;
pub use rules::block_policies;

/// A policy is ikeep's if its priority lies here: one step for each bit of its two prefixes, 0x200 for
/// its protocol and for each port, and one more for neighbour discovery.
pub const POLICY_PRIORITIES: RangeInclusive<u32> = 0x69_64ff..=0x69_6c00;
/// The reqids that ikeep makes up. A tunnel that it takes over keeps the one it had.
pub const REQIDS: RangeInclusive<u32> = 0x6b00_0000..=0x6bff_ffff;

impl super::Policy {
    fn is_ours(&self) -> bool {
        POLICY_PRIORITIES.contains(&self.priority)
    }
}

impl super::Reqid {
    fn is_ours(self) -> bool {
        REQIDS.contains(&self.0)
    }
}
