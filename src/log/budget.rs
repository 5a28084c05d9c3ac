//! A token bucket that remembers how much it refused.

use std::time::{Duration, Instant};

pub(super) struct Budget {
    cost: Duration,
    depth: Duration,
    /// When the bucket will be full again.
    full_at: Instant,
    refused: u64,
}

impl Budget {
    pub(super) fn new(burst: u32, per_second: u32, now: Instant) -> Self {
        let cost = Duration::from_secs(1) / per_second;
        Self {
            cost,
            depth: cost * burst,
            full_at: now,
            refused: 0,
        }
    }

    /// `None` if there is nothing left, and otherwise the refusals since the last success.
    pub(super) fn spend(&mut self, now: Instant) -> Option<u64> {
        let full_at = self.full_at.max(now) + self.cost;
        if full_at > now + self.depth {
            self.refused += 1;
            return None;
        }
        self.full_at = full_at;
        Some(std::mem::take(&mut self.refused))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flood_gets_the_burst_and_then_the_rate() {
        let start = Instant::now();
        let mut budget = Budget::new(20, 1, start);
        let passed: Vec<_> = (0..=10_000)
            .filter_map(|ms| budget.spend(start + Duration::from_millis(ms)))
            .collect();
        assert_eq!(passed.len(), 30);
        assert_eq!(passed.iter().sum::<u64>(), 10_001 - 30);
    }
}
