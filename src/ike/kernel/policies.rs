//! The in, forward and out policies of each pair of subnets. Tunnels to different peers may claim
//! the same pair, as when a remote gateway fails over: they share the policies and the reqid.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, HashMap};

use super::{POLICY_PRIORITIES, REQIDS};
use crate::crypto::Random;
use crate::ike::context::{Outbox, Stage};
use crate::ike::tunnel::Gateways;
use crate::ike::{
    Direction, JournalId, KernelOp, Policy, PolicyId, Reqid, Rule, Subnets, Time, timing,
};

/// Inbound first, so that nothing is sent whose answer would be taken in the clear.
const DIRECTIONS: [Direction; 3] = [Direction::In, Direction::Forward, Direction::Out];

/// What one tunnel wants of the policies.
#[derive(Debug, Clone, Copy)]
pub struct Claim {
    pub peer: JournalId,
    pub guarded: bool,
    pub gateways: Option<Gateways>,
    pub sending: bool,
    pub deleted: bool,
    /// From ikeep.toml, whose policies are always repaired.
    pub configured: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Slot {
    NotYet,
    Ours(Rule),
    /// Someone removed it, or put their own in its place.
    Disturbed,
}

struct Route {
    reqid: Reqid,
    /// The first decides where traffic goes.
    claims: Vec<Claim>,
    slots: [Slot; 3],
    /// It has had more than one claim.
    shared: bool,
}

#[derive(Default)]
pub struct Policies {
    routes: BTreeMap<Subnets, Box<Route>>,
    reqids: BTreeMap<Reqid, Subnets>,
    /// Those that await a call from the gateway before they are repaired.
    disturbed: BTreeSet<Subnets>,
    polled: Option<Time>,
}

impl PolicyId {
    pub(in crate::ike) fn new(subnets: Subnets, direction: Direction) -> Self {
        let Subnets { local, remote } = subnets;
        let (source, destination) = if direction == Direction::Out {
            (local, remote)
        } else {
            (remote, local)
        };
        Self {
            source,
            destination,
            direction,
        }
    }

    pub(in crate::ike) fn subnets(self) -> Subnets {
        let Self {
            source,
            destination,
            direction,
        } = self;
        let (local, remote) = if direction == Direction::Out {
            (source, destination)
        } else {
            (destination, source)
        };
        Subnets { local, remote }
    }

    pub(super) fn all(subnets: Subnets) -> [Self; 3] {
        DIRECTIONS.map(|direction| Self::new(subnets, direction))
    }
}

fn rule(direction: Direction, reqid: Reqid, gateways: Option<Gateways>) -> Rule {
    match (direction, gateways) {
        (Direction::Out, None) => Rule::Block,
        (Direction::Out, Some(it)) => Rule::Protect {
            reqid,
            tunnel: Some((it.local, it.remote)),
        },
        // Naming no gateway lets SAs from the peer's old and new address both deliver. A reqid
        // that another program chose may be in use elsewhere, so it alone is not trusted.
        _ => Rule::Protect {
            reqid,
            tunnel: gateways
                .filter(|_| !reqid.is_ours())
                .map(|it| (it.remote, it.local)),
        },
    }
}

impl Policies {
    pub fn reqid(&self, subnets: Subnets) -> Option<Reqid> {
        self.routes.get(&subnets).map(|route| route.reqid)
    }

    pub fn subnets(&self, reqid: Reqid) -> Option<Subnets> {
        self.reqids.get(&reqid).copied()
    }

    /// The peers with a tunnel for these subnets, the one that gets the traffic first.
    pub fn claimants(&self, subnets: Subnets) -> impl Iterator<Item = JournalId> {
        self.routes
            .get(&subnets)
            .into_iter()
            .flat_map(|route| route.claims.iter().map(|claim| claim.peer))
    }

    pub fn unused_reqid(&self, random: &mut dyn Random, taken: impl Fn(Reqid) -> bool) -> Reqid {
        loop {
            let reqid =
                Reqid(REQIDS.start() | (random.u64() as u32 & (REQIDS.end() - REQIDS.start())));
            if !self.reqids.contains_key(&reqid) && !taken(reqid) {
                return reqid;
            }
        }
    }

    /// Makes room for claims. `installed`: saved state says that the policies were there.
    pub fn open(&mut self, subnets: Subnets, reqid: Reqid, installed: bool) {
        self.reqids.insert(reqid, subnets);
        let route = || {
            Box::new(Route {
                reqid,
                claims: Vec::with_capacity(1),
                slots: [Slot::NotYet; 3],
                shared: false,
            })
        };
        let route = self.routes.entry(subnets).or_insert_with(route);
        if installed {
            route.slots = [Slot::Disturbed; 3];
        }
    }

    /// Records a claim without acting on it.
    pub fn claim(&mut self, subnets: Subnets, claim: Claim) {
        let Some(route) = self.routes.get_mut(&subnets) else {
            return;
        };
        match route.claims.iter_mut().find(|old| old.peer == claim.peer) {
            Some(old) => *old = claim,
            None => route.claims.push(claim),
        }
        route.shared |= route.claims.len() > 1;
    }

    /// Brings the kernel in line with the claims. Returns whether that was a repair.
    pub fn apply(&mut self, subnets: Subnets, now: Time, out: &mut Outbox) -> bool {
        let Some(route) = self.routes.get_mut(&subnets) else {
            return false;
        };
        // The sort is stable, so no tunnel takes the traffic from an equal one.
        route.claims.sort_by_key(|it| {
            Reverse((
                it.sending && !it.deleted,
                it.sending,
                !it.deleted,
                it.guarded,
            ))
        });
        let Some(owner) = route.claims.first() else {
            return false;
        };
        if route.slots == [Slot::NotYet; 3] && !route.claims.iter().any(|claim| claim.guarded) {
            return false;
        }
        // On a node that has stopped being the gateway, Submariner removes the policies on purpose.
        let polled = self
            .polled
            .is_some_and(|at| now.since(at) <= timing::POLL_FRESH);
        let may_repair = polled || route.claims.iter().any(|claim| claim.configured);
        let priority = POLICY_PRIORITIES.end() - subnets.prefix_bits();
        let mut repaired = false;
        for (slot, id) in route.slots.iter_mut().zip(PolicyId::all(subnets)) {
            let rule = rule(id.direction, route.reqid, owner.gateways);
            let stage = match *slot {
                Slot::Ours(old) if old == rule => continue,
                Slot::Ours(_) => Stage::Switch,
                Slot::Disturbed if !may_repair => {
                    self.disturbed.insert(subnets);
                    continue;
                }
                Slot::Disturbed | Slot::NotYet => Stage::Guard,
            };
            repaired |= *slot == Slot::Disturbed;
            *slot = Slot::Ours(rule);
            out.kernel(stage, KernelOp::SetPolicy(Policy { id, priority, rule }));
        }
        repaired
    }

    /// Drops a claim, and with the last one the policies.
    pub fn release(&mut self, subnets: Subnets, peer: JournalId, now: Time, out: &mut Outbox) {
        let Some(route) = self.routes.get_mut(&subnets) else {
            return;
        };
        route.claims.retain(|claim| claim.peer != peer);
        if !route.claims.is_empty() {
            self.apply(subnets, now, out);
            return;
        }
        for (slot, id) in route.slots.iter().zip(PolicyId::all(subnets)).rev() {
            if matches!(slot, Slot::Ours(_)) {
                out.kernel(Stage::Guard, KernelOp::RemovePolicy(id));
                // Another claim's end in this same input may have switched it, at a later stage.
                if route.shared {
                    out.kernel(Stage::Break, KernelOp::RemovePolicy(id));
                }
            }
        }
        self.reqids.remove(&route.reqid);
        self.routes.remove(&subnets);
        self.disturbed.remove(&subnets);
    }

    /// Notes a call from the gateway, and returns the subnets that can now be repaired.
    pub fn polled(&mut self, now: Time) -> BTreeSet<Subnets> {
        self.polled = Some(now);
        std::mem::take(&mut self.disturbed)
    }

    /// Takes our policies out of `found`, and returns the subnets where the kernel differs from
    /// what was believed.
    pub fn reconcile(&mut self, found: &mut HashMap<PolicyId, Policy>) -> Vec<Subnets> {
        let mut changed = Vec::new();
        for (subnets, route) in &mut self.routes {
            let before = route.slots;
            for (slot, id) in route.slots.iter_mut().zip(PolicyId::all(*subnets)) {
                *slot = match found.remove(&id) {
                    Some(policy) if policy.is_ours() => Slot::Ours(policy.rule),
                    _ if *slot == Slot::NotYet => Slot::NotYet,
                    _ => Slot::Disturbed,
                };
            }
            changed.extend((route.slots != before).then_some(*subnets));
        }
        changed
    }
}
