//! Kernel objects that no saved state accounts for: other programs', Pluto's, or ours from state
//! that was lost. They are left alone unless they bear our marks or a tunnel takes them over.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, Ipv4Addr};

use crate::ike::Gateways;
use crate::ike::outbox::{Outbox, Stage};
use crate::ike::{
    Direction, FoundSa, Host, KernelOp, PeerKey, Policy, PolicyId, Reqid, Role, Rule, SaId,
    Subnets, Time, timing,
};
use crate::wire::EspSpi;

/// With the time at which we remove it, if it is ours to remove.
type Leftover<T> = (T, Option<Time>);

#[derive(Default)]
pub struct Leftovers {
    sas: BTreeMap<SaId, Leftover<FoundSa>>,
    by_reqid: BTreeSet<(Reqid, SaId)>,
    policies: BTreeMap<PolicyId, Leftover<Policy>>,
    /// Another IKE daemon runs, which may be using what is not ours.
    pub other_daemon: bool,
    /// The SAs that we have asked the kernel to remove since the last dump.
    removed: BTreeMap<SaId, FoundSa>,
    /// What the kernel has refused to remove since the last dump.
    refused_sas: BTreeSet<SaId>,
    refused_policies: BTreeSet<PolicyId>,
    /// No later than the earliest removal.
    pub next_expiry: Option<Time>,
}

/// What a new tunnel finds in the place of its policies.
pub enum Existing {
    Free,
    /// With the reqid and gateways of the outbound policy, unless it only holds or drops traffic.
    Inherited(Option<(Reqid, Gateways)>),
    /// A running daemon's tunnel to another gateway.
    Taken,
}

impl Leftovers {
    pub fn has_sa(&self, id: SaId) -> bool {
        self.sas.contains_key(&id)
    }

    /// Whether something is left that we will remove.
    pub fn any_ours(&self) -> bool {
        self.sas.values().any(|(_, at)| at.is_some())
            || self.policies.values().any(|(_, at)| at.is_some())
            || !(self.refused_sas.is_empty() && self.refused_policies.is_empty())
    }

    pub fn just_removed(&self, id: SaId) -> Option<&FoundSa> {
        self.removed.get(&id)
    }

    /// Has the next dump find the object of a failed removal due at once.
    pub fn note_refused(&mut self, op: &KernelOp) {
        match op {
            KernelOp::RemoveSa(id) => self.refused_sas.insert(*id),
            KernelOp::RemovePolicy(id) => self.refused_policies.insert(*id),
            _ => false,
        };
    }

    /// Takes over from the last dump. Deadlines stay as they were. Only a primary, which has read
    /// ikeep.toml, can tell that nobody wants a policy, so a standby keeps them all.
    pub fn replace(
        &mut self,
        sas: impl Iterator<Item = (SaId, FoundSa)>,
        policies: BTreeMap<PolicyId, Policy>,
        role: Role,
        now: Time,
    ) {
        let old = std::mem::take(self);
        let deadline = |ours: bool| ours.then_some(now + timing::LEFTOVER);
        for (id, policy) in policies {
            let refused = old.refused_policies.contains(&id).then_some(now);
            let kept = old.policies.get(&id).and_then(|(_, at)| *at);
            let at = refused.or(kept).or(deadline(role == Role::Primary));
            (self.policies).insert(id, (policy, at.filter(|_| policy.is_ours())));
        }
        for (id, sa) in sas {
            let refused = old.refused_sas.contains(&id).then_some(now);
            let kept = refused.or(old.sas.get(&id).and_then(|(_, at)| *at));
            self.sas
                .insert(id, (sa, kept.or(deadline(sa.reqid.is_ours()))));
            self.by_reqid.insert((sa.reqid, id));
        }
        // SAs that we once took over have another program's reqid, but a policy of ours.
        let inherited: Vec<_> = (self
            .policies
            .values()
            .filter(|(policy, _)| policy.is_ours()))
        .filter_map(|(policy, at)| Some((policy.outbound_tunnel()?, at.or(deadline(true))?)))
        .collect();
        for ((reqid, gateways), at) in inherited {
            self.of_tunnel(reqid, Some(gateways), false)
                .iter()
                .for_each(|sa| self.expire_by(sa.id, at));
        }
        self.find_next_expiry();
    }

    /// Hastens the end of our SAs that no policy leads to, since they carry nothing.
    pub fn expire_unused(&mut self, claimed: impl Fn(Reqid) -> bool, now: Time) {
        let named: BTreeSet<_> = self
            .policies
            .values()
            .filter_map(|(it, _)| it.rule.reqid())
            .collect();
        let unused = |(reqid, _): &&(Reqid, SaId)| {
            reqid.is_ours() && !named.contains(reqid) && !claimed(*reqid)
        };
        for (_, id) in self
            .by_reqid
            .iter()
            .filter(unused)
            .copied()
            .collect::<Vec<_>>()
        {
            self.expire_by(id, now + timing::LEFTOVER_LINGER);
        }
    }

    pub fn reqids(&self) -> impl Iterator<Item = Reqid> {
        self.by_reqid.iter().map(|(reqid, _)| *reqid)
    }

    pub fn with_reqid(&self, reqid: Reqid) -> impl Iterator<Item = &FoundSa> {
        let lowest = SaId {
            spi: EspSpi(0),
            destination: Ipv4Addr::UNSPECIFIED.into(),
        };
        let ids = self
            .by_reqid
            .range((reqid, lowest)..)
            .take_while(move |(it, _)| *it == reqid);
        ids.filter_map(|(_, id)| self.sas.get(id)).map(|(sa, _)| sa)
    }

    /// The SAs of a tunnel. If it is the `sole` user of a reqid of ours, the reqid says enough.
    pub fn of_tunnel(&self, reqid: Reqid, gateways: Option<Gateways>, sole: bool) -> Vec<FoundSa> {
        let between = |sa: &FoundSa, Gateways { local, remote }| {
            [(local, remote), (remote, local)].contains(&(sa.source, sa.id.destination))
        };
        let ours =
            |sa: &&FoundSa| (sole && reqid.is_ours()) || gateways.is_some_and(|it| between(sa, it));
        self.with_reqid(reqid).filter(ours).copied().collect()
    }

    pub fn existing(&self, subnets: Subnets, peer: &PeerKey) -> Existing {
        let fits = |local: IpAddr, remote: IpAddr| {
            peer.local.is_none_or(|ours| ours == local)
                && !matches!(peer.remote, Host::Address(theirs) if theirs != remote)
        };
        let mut existing = Existing::Free;
        for (policy, _) in PolicyId::all(subnets)
            .iter()
            .filter_map(|id| self.policies.get(id))
        {
            let fits = match policy.rule {
                Rule::Protect {
                    tunnel: Some((from, to)),
                    ..
                } if policy.id.direction == Direction::Out => fits(from, to),
                Rule::Protect {
                    tunnel: Some((from, to)),
                    ..
                } => fits(to, from),
                _ => true,
            };
            if !fits && !policy.is_ours() && self.other_daemon {
                return Existing::Taken;
            }
            existing = Existing::Inherited(policy.outbound_tunnel());
        }
        existing
    }

    /// A tunnel has taken these subnets, so our old policies for them no longer expire.
    pub fn forget_own_policies(&mut self, subnets: Subnets) {
        for id in PolicyId::all(subnets) {
            if self.policies.get(&id).is_some_and(|(it, _)| it.is_ours()) {
                self.policies.remove(&id);
            }
        }
    }

    /// Tells whether an exemption may have this place, which it may unless another program's policy has it.
    pub fn give_way(&mut self, id: PolicyId) -> bool {
        let is_foreign = self.policies.get(&id).is_some_and(|(it, _)| !it.is_ours());
        if !is_foreign {
            self.policies.remove(&id);
        }
        !is_foreign
    }

    /// Now that ikeep.toml is in effect, removes at once those of our policies that it has no use for and
    /// that do harm: blocks from the boot, and exemptions that `leak` traffic which a tunnel should get.
    pub fn end_harmful(&mut self, leaks: impl Fn(Subnets) -> bool, out: &mut Outbox) {
        let ends = |id: &PolicyId, (policy, _): &mut Leftover<Policy>| {
            let leaks = || id.icmp_type.is_none() && leaks(id.subnets());
            policy.is_ours()
                && (policy.rule == Rule::Block || (policy.rule == Rule::Pass && leaks()))
        };
        for (id, _) in self.policies.extract_if(.., ends) {
            out.kernel(Stage::Policies, KernelOp::RemovePolicy(id));
        }
    }

    /// Whether an SA leads to this gateway.
    pub fn lead_to(&self, gateway: IpAddr) -> bool {
        self.sas.keys().any(|id| id.destination == gateway)
    }

    pub fn expire_by(&mut self, id: SaId, deadline: Time) {
        if let Some((_, at)) = self.sas.get_mut(&id) {
            *at = Some(at.map_or(deadline, |at| at.min(deadline)));
            self.next_expiry = self.next_expiry.into_iter().chain(*at).min();
        }
    }

    pub fn remove_sa(&mut self, id: SaId, stage: Stage, out: &mut Outbox) {
        if let Some((sa, _)) = self.sas.remove(&id) {
            self.by_reqid.remove(&(sa.reqid, id));
            self.removed.insert(id, sa);
            out.kernel(stage, KernelOp::RemoveSa(id));
        }
    }

    /// Makes all that is ours due at `now`.
    pub fn give_up(&mut self, now: Time) {
        let policies = self.policies.values_mut().filter(|(it, _)| it.is_ours());
        policies.for_each(|(_, at)| *at = Some(now));
        self.sas
            .values_mut()
            .for_each(|(_, at)| *at = at.and(Some(now)));
        self.find_next_expiry();
    }

    /// Removes what is due by `time`, and returns the reqids that lost an SA.
    pub fn expire(&mut self, time: Time, out: &mut Outbox) -> Vec<Reqid> {
        let due = |at: &Option<Time>| at.is_some_and(|at| at <= time);
        if !due(&self.next_expiry) {
            return Vec::new();
        }
        let sas: Vec<_> = self
            .sas
            .values()
            .filter(|(_, at)| due(at))
            .map(|(sa, _)| *sa)
            .collect();
        sas.iter()
            .for_each(|sa| self.remove_sa(sa.id, Stage::Break, out));
        for (id, _) in self.policies.extract_if(.., |_, (_, at)| due(at)) {
            out.kernel(Stage::Break, KernelOp::RemovePolicy(id));
        }
        self.find_next_expiry();
        sas.iter().map(|sa| sa.reqid).collect()
    }

    fn find_next_expiry(&mut self) {
        let policies = self.policies.values().filter_map(|(_, at)| *at);
        self.next_expiry = self
            .sas
            .values()
            .filter_map(|(_, at)| *at)
            .chain(policies)
            .min();
    }
}
