//! The policies of all pairs of subnets. Tunnels to different peers may claim the same pair, as when
//! a remote gateway fails over: they share the policies and the reqid.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, BTreeSet};

use ipnet::IpNet;
use rustc_hash::FxHashMap;

use super::exemptions::{Exemptions, exemption_policies};
use super::pair::{Claim, PairPolicies};
use super::rules::priority;
use super::{Leftovers, REQIDS};
use crate::crypto::Random;
use crate::ike::outbox::Outbox;
use crate::ike::timers::Wake;
use crate::ike::{
    Cause, Controller, Direction, EventKind, JournalId, Policy, PolicyId, Reqid, Selectors,
    Subnets, Time, TunnelId, TunnelRef,
};

pub struct Policies {
    /// Its hash has no random seed, and its keys come from this host alone.
    pairs: FxHashMap<Subnets, Box<PairPolicies>>,
    /// A bundle's reqid is listed with its first pair.
    reqids: BTreeMap<Reqid, Subnets>,
    /// With the number of peers that have such a bundle.
    bundles: BTreeMap<(Selectors, Reqid), usize>,
    exemptions: Exemptions,
    controller: Box<dyn Controller>,
    /// The subnets whose policies depend on the controller's calls.
    in_doubt: BTreeSet<Subnets>,
}

impl Policies {
    pub fn new(controller: Box<dyn Controller>) -> Self {
        Self {
            pairs: FxHashMap::default(),
            reqids: BTreeMap::new(),
            bundles: BTreeMap::new(),
            exemptions: Exemptions::default(),
            controller,
            in_doubt: BTreeSet::new(),
        }
    }

    pub fn controller(&self) -> &dyn Controller {
        &*self.controller
    }

    pub fn reqid(&self, subnets: Subnets) -> Option<Reqid> {
        self.pairs.get(&subnets).map(|pair| pair.reqid)
    }

    pub fn subnets(&self, reqid: Reqid) -> Option<Subnets> {
        self.reqids.get(&reqid).copied()
    }

    /// What the tunnels for these subnets want, the one that gets the traffic first.
    pub fn claims(&self, subnets: Subnets) -> &[Claim] {
        self.pairs.get(&subnets).map_or(&[], |it| it.claims())
    }

    /// The tunnels of [`Self::claims`].
    pub fn claimants(&self, subnets: Subnets) -> impl Iterator<Item = TunnelRef> {
        self.claims(subnets).iter().map(|claim| claim.place)
    }

    /// The peer's tunnel for these subnets.
    pub fn tunnel_of(&self, peer: JournalId, subnets: Subnets) -> Option<TunnelId> {
        self.claimants(subnets)
            .find(|(it, _)| *it == peer)
            .map(|(_, tunnel)| tunnel)
    }

    /// Why no traffic can pass, if the policies are the reason.
    pub fn fault(&self, subnets: Subnets) -> Option<Cause> {
        self.pairs.get(&subnets)?.fault()
    }

    /// Since when the policies wait for a word from the peer.
    pub fn withdrawn_at(&self, subnets: Subnets) -> Option<Time> {
        self.pairs.get(&subnets)?.withdrawn_at()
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
        let pair =
            (self.pairs.entry(subnets)).or_insert_with(|| Box::new(PairPolicies::new(reqid)));
        if installed {
            pair.expect_policies();
        }
    }

    pub fn bundle_reqid(&self, selectors: &Selectors) -> Option<Reqid> {
        let ((found, reqid), _) = self.bundles.range((selectors.clone(), Reqid(0))..).next()?;
        (found == selectors).then_some(*reqid)
    }

    pub fn open_bundle(&mut self, selectors: &Selectors, reqid: Reqid) {
        self.reqids.insert(reqid, selectors.first_pair());
        *self.bundles.entry((selectors.clone(), reqid)).or_default() += 1;
    }

    pub fn close_bundle(&mut self, selectors: Selectors, reqid: Reqid) {
        if let Entry::Occupied(mut users) = self.bundles.entry((selectors, reqid)) {
            *users.get_mut() -= 1;
            if *users.get() == 0 {
                users.remove();
                self.reqids.remove(&reqid);
            }
        }
    }

    pub fn hold_exemptions(&mut self, subnets: Subnets, exempt: &[IpNet]) {
        exemption_policies(subnets, exempt).for_each(|it| self.exemptions.hold(it.id));
    }

    pub fn release_exemptions(&mut self, subnets: Subnets, exempt: &[IpNet]) {
        exemption_policies(subnets, exempt).for_each(|it| self.exemptions.release(it.id));
    }

    pub fn settle_exemptions(&mut self, leftovers: &mut Leftovers, out: &mut Outbox) {
        let is_tunnels =
            |id: PolicyId| id.icmp_type.is_none() && self.pairs.contains_key(&id.subnets());
        self.exemptions.settle(is_tunnels, leftovers, out);
    }

    /// Whether a tunnel's policies cover all of these subnets.
    pub fn covers(&self, subnets: Subnets) -> bool {
        self.pairs.keys().any(|it| it.contains(subnets))
    }

    /// Whether the policies turn away the packets on this tunnel's inbound SAs.
    pub fn turns_away(&self, subnets: Subnets, place: TunnelRef) -> bool {
        self.pairs
            .get(&subnets)
            .is_some_and(|it| it.turns_away(place))
    }

    /// Records a claim without acting on it.
    pub fn claim(&mut self, subnets: Subnets, claim: Claim) {
        if let Some(pair) = self.pairs.get_mut(&subnets) {
            pair.claim(claim);
        }
    }

    /// Brings the kernel in line with the claims, and returns what has to be said of it.
    pub fn apply(
        &mut self,
        subnets: Subnets,
        wake: &mut Wake,
        now: Time,
        out: &mut Outbox,
    ) -> Option<EventKind> {
        let pair = self.pairs.get_mut(&subnets)?;
        let event = pair.review(&*self.controller, wake, now);
        pair.apply(subnets, now, out);
        pair.drop_spare_guard(subnets, wake, out);
        match pair.is_in_doubt() {
            true => self.in_doubt.insert(subnets),
            false => self.in_doubt.remove(&subnets),
        };
        event
    }

    /// Drops a claim, and with the last one the policies.
    pub fn release(&mut self, subnets: Subnets, place: TunnelRef, now: Time, out: &mut Outbox) {
        let Some(pair) = self.pairs.get_mut(&subnets) else {
            return;
        };
        pair.release(place);
        pair.apply(subnets, now, out);
        if pair.claims().is_empty() {
            self.reqids.remove(&pair.reqid);
            self.pairs.remove(&subnets);
            self.in_doubt.remove(&subnets);
            (PolicyId::all(subnets).into_iter()).for_each(|id| self.exemptions.note_gone(id));
        }
    }

    /// Notes a call from the controller, and returns the subnets for which that may matter.
    pub fn note_call(&mut self, now: Time, defines: bool) -> Vec<Subnets> {
        let led_already = now < self.controller.leads_until();
        self.controller.note_call(now, defines);
        // Of a thousand adds in a row, only the first is news.
        match defines && led_already {
            true => Vec::new(),
            false => self.in_doubt.iter().copied().collect(),
        }
    }

    pub fn note_removed(&mut self, id: PolicyId) {
        self.exemptions.note_gone(id);
        if let Some(pair) = self.pairs.get_mut(&id.subnets()) {
            pair.note_removed(id);
        }
    }

    /// Returns all pairs of subnets.
    pub fn note_flush(&mut self) -> Vec<Subnets> {
        self.exemptions.note_flush();
        for (subnets, pair) in &mut self.pairs {
            (PolicyId::all(*subnets).into_iter()).for_each(|id| pair.note_removed(id));
        }
        self.pairs.keys().copied().collect()
    }

    pub fn note_refused(&mut self, id: PolicyId) {
        if let Some(pair) = self.pairs.get_mut(&id.subnets()) {
            pair.note_refused(id);
        }
    }

    pub fn note_block_refused(&mut self, subnets: Subnets) {
        if let Some(pair) = self.pairs.get_mut(&subnets) {
            pair.note_block_refused();
        }
    }

    /// Compares the policies with those of a dump. Returns the subnets where the kernel differs from what
    /// was believed, and the policies that are not accounted for.
    pub fn reconcile(
        &mut self,
        found: Vec<Policy>,
        now: Time,
    ) -> (Vec<Subnets>, BTreeMap<PolicyId, Policy>) {
        let mut others = BTreeMap::new();
        for policy in found {
            match self.pairs.get_mut(&policy.id.subnets()) {
                Some(pair) if policy.is_ours() && policy.id.icmp_type.is_none() => {
                    pair.note_found(policy)
                }
                _ => _ = others.insert(policy.id, policy),
            }
        }
        let changed = (self.pairs.iter_mut())
            .filter_map(|(subnets, pair)| pair.end_dump(now).then_some(*subnets));
        let changed = changed.collect();
        self.pairs.shrink_to_fit();
        self.exemptions.reconcile(&mut others);
        self.find_overridden(&others);
        (changed, others)
    }

    /// Marks the subnets whose whole outbound traffic a wider policy of another program takes.
    fn find_overridden(&mut self, others: &BTreeMap<PolicyId, Policy>) {
        let shapes: BTreeSet<_> = (others.keys())
            .filter(|id| id.direction == Direction::Out && id.icmp_type.is_none())
            .map(|id| {
                (
                    id.source.prefix_len(),
                    id.destination.prefix_len(),
                    id.ports,
                )
            })
            .collect();
        let widen = |net: IpNet, length| {
            let wider = IpNet::new(net.addr(), length).ok()?;
            (length <= net.prefix_len()).then(|| wider.trunc())
        };
        for (subnets, pair) in &mut self.pairs {
            let mut covering = shapes.iter().filter_map(|&(local, remote, ports)| {
                let wider = Subnets {
                    local: widen(subnets.local, local)?,
                    remote: widen(subnets.remote, remote)?,
                    ports,
                    ..*subnets
                };
                // One for the very same traffic is replaced by ours.
                (wider != *subnets && wider.contains(*subnets)).then_some(())?;
                others.get(&PolicyId::new(wider, Direction::Out))
            });
            pair.overridden = covering.any(|other| other.priority < priority(*subnets));
        }
    }
}
