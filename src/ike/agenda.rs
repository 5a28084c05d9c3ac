//! What a peer has yet to do for its tunnels, and when it wakes next.

use std::collections::BTreeSet;

use super::timers::{Timers, Wake};
use super::{JournalId, Time, TunnelId};

#[derive(Default)]
pub struct Agenda {
    /// Tunnels whose facts have changed.
    unsettled: BTreeSet<TunnelId>,
    without_ike_sa: BTreeSet<TunnelId>,
    timer: Option<Time>,
    /// Until then each request for a child names one pair of subnets.
    pub one_by_one_until: Time,
}

impl Agenda {
    pub fn unsettle(&mut self, tunnel: TunnelId) {
        self.unsettled.insert(tunnel);
    }

    pub fn next_unsettled(&mut self) -> Option<TunnelId> {
        self.unsettled.pop_first()
    }

    /// Tells whether it was unsettled.
    pub fn mark_settled(&mut self, tunnel: TunnelId) -> bool {
        self.unsettled.remove(&tunnel)
    }

    pub fn is_settled(&self) -> bool {
        self.unsettled.is_empty()
    }

    pub fn set_needs_ike_sa(&mut self, tunnel: TunnelId, needs: bool) {
        match needs {
            true => self.without_ike_sa.insert(tunnel),
            false => self.without_ike_sa.remove(&tunnel),
        };
    }

    /// The first of the tunnels that wait for an IKE SA.
    pub fn first_without_ike_sa(&self) -> Option<TunnelId> {
        self.without_ike_sa.first().copied()
    }

    /// Ends a round of settling.
    pub fn sleep(&mut self, peer: JournalId, wake: Wake, timers: &mut Timers) {
        timers.set((peer, None), &mut self.timer, wake);
        free_if_empty(&mut self.unsettled);
        free_if_empty(&mut self.without_ike_sa);
    }
}

/// A set that was emptied keeps a node of some hundred bytes until it is cleared.
pub fn free_if_empty<T>(set: &mut BTreeSet<T>) {
    if set.is_empty() {
        set.clear();
    }
}
