//! The policies of one pair of subnets: which tunnel they lead to, and whether they are there.
//!
//! Policies that another program removes come back at once. But Submariner's route agent removes
//! them on purpose from a node that has stopped being the gateway, whose pods they would cut off.
//! So once whack's policies have been removed, they stay only while a child's peer answers or the
//! gateway leads. Without them, a block on the uplink keeps the traffic from leaving in the clear.
//! The kernel may refuse either of these two guards, so one goes only after the other is in place.

use std::cmp::Reverse;
use std::net::IpAddr;
use std::time::Duration;

use super::rules::{DIRECTIONS, rule};
use crate::ike::Controller;
use crate::ike::Gateways;
use crate::ike::outbox::{Outbox, Stage};
use crate::ike::timers::Wake;
use crate::ike::{
    Cause, Direction, EspMode, EventKind, KernelOp, Policy, PolicyId, Reqid, Rule, Subnets, Time,
    TunnelRef, UplinkBlock,
};

/// The route agent lists the policies and then deletes them, and fails on one that is gone by then.
const CLEANUP_TIME: Duration = Duration::from_secs(1);
/// The engine hears of a refusal before its next timer, so any wait will do to show that none came.
const REFUSAL_TIME: Duration = Duration::from_millis(10);

/// What one tunnel wants of the policies.
#[derive(Debug, Clone, Copy)]
pub struct Claim {
    pub place: TunnelRef,
    pub routed: bool,
    /// That of the SAs on which it sends: its own, or a bundle's.
    pub reqid: Reqid,
    pub mode: EspMode,
    /// That of its inbound SAs if it has any, or [`Claim::SEVERAL`].
    pub inbound: Option<Reqid>,
    pub gateways: Option<Gateways>,
    /// The address from which the tunnel is made, if that is known.
    pub local: Option<IpAddr>,
    pub sending: bool,
    /// If it sends to a peer that answers, when that peer was last heard.
    pub answered: Option<Time>,
    /// It has been seen to work, so that it can take the traffic from a tunnel that works too.
    pub proven: bool,
    pub priority: u8,
    pub demand: Demand,
    /// A file asks for it, so its policies are never withdrawn.
    pub configured: bool,
}

impl Claim {
    /// A policy cannot name two reqids, so for those it takes any SA between the two gateways.
    pub const SEVERAL: Reqid = Reqid(0);
}

/// How much a tunnel is wanted, from least to most.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Demand {
    Deleted,
    Replaced,
    /// It is in the saved state, and the gateway that runs now has not added it.
    Resumed,
    Wanted,
}

/// What is known of one policy in the kernel.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Slot {
    Empty,
    /// The saved state says that it was there, and no dump has told yet.
    Saved,
    Ours(Rule),
    /// Another program removed it, or put its own in that place.
    Removed,
    /// The kernel did not take it. It is tried again after the next dump.
    Refused,
}

/// What the dump that is being read has shown of one policy.
#[derive(Default, Clone, Copy, PartialEq, Eq)]
enum Found {
    #[default]
    Not,
    AsBelieved,
    Otherwise,
}

/// What is known of the block on the uplink.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Block {
    Set,
    /// A dump has been taken since, and each calls for setting it again.
    Stale,
    Refused,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Presence {
    Undisturbed,
    /// They were removed and have been put back, though the removal may have been meant.
    Restored {
        at: Time,
    },
    Withdrawn {
        at: Time,
    },
}

pub(super) struct PairPolicies {
    pub reqid: Reqid,
    /// The first decides where traffic goes.
    claims: Vec<Claim>,
    slots: [Slot; 3],
    found: [Found; 3],
    presence: Presence,
    /// The address by whose interface traffic is blocked.
    uplink: Option<(IpAddr, Block)>,
    /// From this time on, what was last set is known to be in the kernel or refused.
    known_from: Time,
    /// It has had more than one claim.
    shared: bool,
    pub overridden: bool,
}

impl PairPolicies {
    pub fn new(reqid: Reqid) -> Self {
        Self {
            reqid,
            claims: Vec::with_capacity(1),
            slots: [Slot::Empty; 3],
            found: Default::default(),
            presence: Presence::Undisturbed,
            uplink: None,
            known_from: Time::default(),
            shared: false,
            overridden: false,
        }
    }

    pub fn claims(&self) -> &[Claim] {
        &self.claims
    }

    pub fn expect_policies(&mut self) {
        self.slots = [Slot::Saved; 3];
    }

    pub fn claim(&mut self, claim: Claim) {
        match self.claims.iter_mut().find(|old| old.place == claim.place) {
            Some(old) => *old = claim,
            None => self.claims.push(claim),
        }
        self.shared |= self.claims.len() > 1;
    }

    pub fn release(&mut self, place: TunnelRef) {
        self.claims.retain(|claim| claim.place != place);
    }

    /// Whether the gateway's calls can change what becomes of the policies.
    pub fn is_in_doubt(&self) -> bool {
        self.presence != Presence::Undisturbed
    }

    /// Since when the policies wait for a word from the peer.
    pub fn withdrawn_at(&self) -> Option<Time> {
        match self.presence {
            Presence::Withdrawn { at } => Some(at),
            _ => None,
        }
    }

    /// Why no traffic can pass, if the policies are the reason.
    pub fn fault(&self) -> Option<Cause> {
        let withdrawn = self.withdrawn_at().map(|_| Cause::Withdrawn);
        withdrawn.or(self.overridden.then_some(Cause::Overridden))
    }

    fn slot(&mut self, id: PolicyId) -> Option<&mut Slot> {
        let mut slots = self.slots.iter_mut().zip(PolicyId::all(id.subnets()));
        slots.find(|(_, it)| *it == id).map(|(slot, _)| slot)
    }

    pub fn note_removed(&mut self, id: PolicyId) {
        if let Some(slot @ Slot::Ours(_)) = self.slot(id) {
            *slot = Slot::Removed;
        }
    }

    pub fn note_refused(&mut self, id: PolicyId) {
        if let Some(slot @ Slot::Ours(_)) = self.slot(id) {
            *slot = Slot::Refused;
        }
    }

    pub fn note_block_refused(&mut self) {
        if let Some((_, block)) = &mut self.uplink {
            *block = Block::Refused;
        }
    }

    /// The dump that is being read has this policy of ours.
    pub fn note_found(&mut self, policy: Policy) {
        let slots = self.slots.iter_mut().zip(&mut self.found).zip(DIRECTIONS);
        for ((slot, found), _) in slots.filter(|(_, it)| *it == policy.id.direction) {
            *found = match std::mem::replace(slot, Slot::Ours(policy.rule)) == *slot {
                true => Found::AsBelieved,
                false => Found::Otherwise,
            };
        }
    }

    /// Takes note of the policies that the dump lacks. Tells whether anything is to be done.
    pub fn end_dump(&mut self, now: Time) -> bool {
        let mut has_changed = false;
        for (slot, found) in self.slots.iter_mut().zip(std::mem::take(&mut self.found)) {
            has_changed |= found == Found::Otherwise;
            *slot = match *slot {
                _ if found != Found::Not => continue,
                Slot::Empty | Slot::Removed => continue,
                Slot::Refused => Slot::Empty,
                Slot::Ours(_) => Slot::Removed,
                // They may have been gone for long, so saved children do not bring them back.
                Slot::Saved => {
                    self.presence = Presence::Withdrawn { at: now };
                    Slot::Removed
                }
            };
            has_changed = true;
        }
        if let Some((_, block)) = &mut self.uplink {
            *block = Block::Stale;
        }
        has_changed || self.uplink.is_some()
    }

    fn next_presence(&self, controller: &dyn Controller, wake: &mut Wake, now: Time) -> Presence {
        let answered = self.claims.iter().filter_map(|claim| claim.answered).max();
        let removed = self.slots.contains(&Slot::Removed);
        match self.presence {
            _ if self.claims.iter().any(|claim| claim.configured) => Presence::Undisturbed,
            Presence::Withdrawn { at }
                if answered <= Some(at) && now >= controller.leads_until() =>
            {
                self.presence
            }
            Presence::Undisturbed if !removed => self.presence,
            Presence::Restored { at } if !removed && controller.has_led_since(at) => {
                Presence::Undisturbed
            }
            Presence::Restored { at } if !removed => {
                let unneeded = controller.leads_until().max(at + CLEANUP_TIME);
                match answered.is_none() && wake.due(unneeded) {
                    true => Presence::Withdrawn { at: now },
                    false => self.presence,
                }
            }
            _ => {
                wake.due(now + CLEANUP_TIME);
                Presence::Restored { at: now }
            }
        }
    }

    /// Decides whether the policies should be there, and returns what has to be said of it.
    pub fn review(
        &mut self,
        controller: &dyn Controller,
        wake: &mut Wake,
        now: Time,
    ) -> Option<EventKind> {
        let (before, removed) = (self.withdrawn_at(), self.slots.contains(&Slot::Removed));
        self.presence = self.next_presence(controller, wake, now);
        match (before, self.withdrawn_at()) {
            (None, Some(_)) => Some(EventKind::PoliciesWithdrawn),
            (Some(_), Some(_)) => removed.then_some(EventKind::PoliciesWithdrawn),
            (_, None) => (removed || before.is_some()).then_some(EventKind::PolicyRepaired),
        }
    }

    /// What the inbound policies take: the SAs of all claims if they can, and else the first one's.
    fn inbound(&self) -> Option<(Reqid, Option<Gateways>)> {
        let owner = self.claims.first()?;
        let mut receiving = self
            .claims
            .iter()
            .filter_map(|it| Some((it.inbound?, it.gateways)));
        let (first, gateways) = receiving.next().unwrap_or((owner.reqid, None));
        let is_mixed = first == Claim::SEVERAL
            || receiving.any(|other| other.0 != first && other.1 == gateways);
        Some(match gateways {
            // Without gateways, such a policy would take anyone's SAs.
            Some(_) if is_mixed => (Claim::SEVERAL, gateways),
            _ if is_mixed => (owner.reqid, owner.gateways),
            _ => (first, owner.gateways),
        })
    }

    pub fn turns_away(&self, place: TunnelRef) -> bool {
        let claim = self.claims.iter().find(|it| it.place == place);
        claim
            .zip(self.inbound())
            .is_some_and(|(claim, (reqid, gateways))| match reqid {
                Claim::SEVERAL => claim.inbound.is_some() && claim.gateways != gateways,
                _ => claim.inbound.is_some_and(|it| it != reqid),
            })
    }

    /// Brings the kernel in line with the claims, but for [`Self::drop_spare_guard`].
    pub fn apply(&mut self, subnets: Subnets, now: Time, out: &mut Outbox) {
        let [.., outbound] = self.slots;
        let outbound_id = PolicyId::new(subnets, Direction::Out);
        self.claims.sort_by_key(|it| {
            // No tunnel takes the traffic from an equal one, not even after a restart.
            let has_it = outbound == Slot::Ours(rule(outbound_id, it.mode, it.reqid, it.gateways));
            Reverse((
                it.answered.is_some(),
                it.sending,
                it.demand,
                it.proven || has_it,
                Reverse(it.priority),
                it.routed,
                has_it,
            ))
        });
        let Some(owner) = self.claims.first().copied() else {
            self.set_uplink_block(subnets, None, out);
            return self.remove_policies(subnets, out);
        };
        if self.withdrawn_at().is_some() {
            if self.set_uplink_block(subnets, owner.local, out) {
                self.known_from = now + REFUSAL_TIME;
            }
            let gone = |it: &&mut Slot| matches!(it, Slot::Removed | Slot::Saved);
            (self.slots.iter_mut().filter(gone)).for_each(|it| *it = Slot::Empty);
            return;
        }
        if self.slots == [Slot::Empty; 3] && !self.claims.iter().any(|claim| claim.routed) {
            return;
        }
        let inbound = self.inbound();
        for (slot, id) in self.slots.iter_mut().zip(PolicyId::all(subnets)) {
            let (reqid, gateways) = (inbound.filter(|_| id.direction != Direction::Out))
                .unwrap_or((owner.reqid, owner.gateways));
            let rule = rule(id, owner.mode, reqid, gateways);
            let stage = match *slot {
                Slot::Refused => continue,
                Slot::Ours(old) if old == rule => continue,
                Slot::Ours(_) if id.direction == Direction::Out => Stage::Switch,
                Slot::Ours(_) => Stage::Admit,
                Slot::Removed if id.direction == Direction::Out => Stage::StopLeaks,
                Slot::Removed | Slot::Empty | Slot::Saved => Stage::Policies,
            };
            *slot = Slot::Ours(rule);
            out.kernel(stage, KernelOp::SetPolicy(id.with_rule(rule)));
            self.known_from = now + REFUSAL_TIME;
        }
    }

    /// Removes withdrawn policies once the block is in place, or the block once the policies are back.
    pub fn drop_spare_guard(&mut self, subnets: Subnets, wake: &mut Wake, out: &mut Outbox) {
        if self.withdrawn_at().is_some() {
            let refused = matches!(self.uplink, Some((_, Block::Refused)));
            if self.slots != [Slot::Empty; 3] && !refused && wake.due(self.known_from) {
                self.remove_policies(subnets, out);
            }
        } else if self.uplink.is_some()
            && !self.slots.contains(&Slot::Refused)
            && wake.due(self.known_from)
        {
            self.set_uplink_block(subnets, None, out);
        }
    }

    fn remove_policies(&mut self, subnets: Subnets, out: &mut Outbox) {
        for (slot, id) in self.slots.iter_mut().zip(PolicyId::all(subnets)).rev() {
            if matches!(
                std::mem::replace(slot, Slot::Empty),
                Slot::Ours(_) | Slot::Refused
            ) {
                out.kernel(Stage::Policies, KernelOp::RemovePolicy(id));
                // Another claim's end in this same input may have switched it, at a later stage.
                if self.shared {
                    out.kernel(Stage::Break, KernelOp::RemovePolicy(id));
                }
            }
        }
    }

    /// Tells whether it has asked the kernel to set a block.
    fn set_uplink_block(
        &mut self,
        subnets: Subnets,
        address: Option<IpAddr>,
        out: &mut Outbox,
    ) -> bool {
        let block = |address| UplinkBlock { subnets, address };
        if let Some((old, _)) = self.uplink.take_if(|(old, _)| Some(*old) != address) {
            out.kernel(Stage::Break, KernelOp::RemoveUplinkBlock(block(old)));
        }
        let due = address.filter(|_| self.uplink.is_none_or(|(_, it)| it == Block::Stale));
        if let Some(address) = due {
            self.uplink = Some((address, Block::Set));
            out.kernel(Stage::StopLeaks, KernelOp::SetUplinkBlock(block(address)));
        }
        due.is_some()
    }
}
