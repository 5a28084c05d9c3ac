//! What this host has refused to do: a change to the kernel's tables, or sending a datagram.

use std::collections::BTreeMap;

use super::Engine;
use crate::ike::context::OrReport;
use crate::ike::sa::{ChildState, EspSa};
use crate::ike::spd::exemption_policies;
use crate::ike::tunnel::Tunnel;
use crate::ike::{Cause, EventKind, InterfaceId, KernelOp, Path, SaId, Subnets, timing};
use crate::ike::{Checked, Required};
use crate::wire::{Datagram, Header};

/// What a refusal concerns.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Subject {
    /// Their traffic may not pass.
    Subnets(Subnets),
    Interface(InterfaceId),
    /// It is left in the kernel, and does no harm there.
    Sa(SaId),
}

/// What is not as it should be in the kernel. Each dump leads to another try, so a refusal counts
/// until the next dump.
#[derive(Default)]
pub struct Refusals {
    current: BTreeMap<Subject, Cause>,
    /// Those before the last dump, which have been logged already.
    earlier: BTreeMap<Subject, Cause>,
}

impl Refusals {
    /// What keeps the tunnel's policies, exemptions or interface from being as they should.
    pub fn of(&self, tunnel: &Tunnel) -> Option<&Cause> {
        let subnets = (!self.current.is_empty()).then_some(tunnel.subnets)?;
        let exempt = exemption_policies(subnets, &tunnel.routing.exempt).map(|it| it.id.subnets());
        let mut subjects = ([subnets].into_iter().chain(exempt).map(Subject::Subnets))
            .chain(subnets.interface.map(Subject::Interface));
        subjects.find_map(|it| self.current.get(&it))
    }

    pub fn try_again(&mut self) {
        self.earlier = std::mem::take(&mut self.current);
    }

    /// Tells whether this is news.
    fn note(&mut self, subject: Subject, cause: Cause) -> bool {
        self.current.insert(subject, cause).is_none() && !self.earlier.contains_key(&subject)
    }
}

impl Engine {
    pub(super) fn on_refused(&mut self, op: &KernelOp, unsupported: bool, detail: String) {
        let of_sa = |id, subnets: Option<_>| subnets.map_or(Subject::Sa(id), Subject::Subnets);
        let (what, subject) = match op {
            KernelOp::AddSa(new) => {
                self.on_sa_refused(new.0.id, unsupported, detail)
                    .or_report(&mut self.cx);
                return;
            }
            KernelOp::MoveSa(sa) => (
                "change an SA's ports",
                of_sa(sa.id, self.cx.policies.subnets(sa.reqid)),
            ),
            KernelOp::RemoveSa(id) => ("remove an SA", of_sa(*id, self.subnets_sent_on(*id))),
            KernelOp::SetPolicy(policy) => {
                self.cx.policies.note_refused(policy.id);
                ("set a policy", Subject::Subnets(policy.id.subnets()))
            }
            KernelOp::RemovePolicy(id) => ("remove a policy", Subject::Subnets(id.subnets())),
            KernelOp::SetUplinkBlock(it) => {
                self.cx.policies.note_block_refused(it.subnets);
                ("set a policy", Subject::Subnets(it.subnets))
            }
            KernelOp::SetInterface(it) => {
                let id = InterfaceId::of(&it.name);
                self.cx.interfaces.note_refused(id);
                ("set up the interface", Subject::Interface(id))
            }
            KernelOp::RemoveInterface(name) => (
                "remove an interface",
                Subject::Interface(InterfaceId::of(name)),
            ),
            // It is behind the tunnel's policies, and ends by itself.
            KernelOp::RemoveUplinkBlock(_) => return,
        };
        self.cx.leftovers.note_refused(op);
        self.audit_by(self.cx.now + timing::AUDIT_AFTER_REFUSAL);
        let cause = Cause::KernelRefusedChange { what, detail };
        if self.refusals.note(subject, cause.clone()) {
            let name = self.name_of(subject).map(str::to_owned);
            (self.cx.out).report(name.as_deref(), EventKind::Failed(cause));
        }
    }

    fn name_of(&self, subject: Subject) -> Option<&str> {
        let Subject::Subnets(subnets) = subject else {
            return None;
        };
        let owner = self.cx.policies.claimants(subnets).next()?;
        self.tunnel(owner)?.1.name()
    }

    /// The subnets whose traffic the kernel may put on this SA for as long as it exists.
    fn subnets_sent_on(&self, sa: SaId) -> Option<Subnets> {
        let of_child = || {
            let (id, spi) = *self.cx.sa_owners.get(&sa)?;
            Some(self.peers.get(id)?.children.get(spi)?.reqid)
        };
        let reqid = of_child().or(self.cx.leftovers.just_removed(sa).map(|it| it.reqid))?;
        let subnets = self.cx.policies.subnets(reqid)?;
        let gateways = self.cx.policies.claims(subnets).first()?.gateways?;
        (gateways.remote == sa.destination).then_some(subnets)
    }

    fn on_sa_refused(&mut self, sa: SaId, unsupported: bool, detail: String) -> Checked {
        let Some(&(id, spi)) = self.cx.sa_owners.get(&sa) else {
            return Ok(());
        };
        let (cx, peer) = (&mut self.cx, self.peers.touch(id).required()?);
        let child = peer.children.edit(spi)?;
        // If it failed because that SA exists, the SA is not ours to remove.
        *child.esp_sa_mut(child.side_of(sa)) = EspSa::Gone;
        let (tunnel, suite, in_use) = (child.scope.tunnel, child.suite, child.is_in_use());
        if in_use {
            peer.close_child(spi, ChildState::Closing, None, cx);
        }
        let Ok(tunnel) = peer.tunnels.edit_unsaved(tunnel) else {
            return Ok(());
        };
        tunnel.unsaved.rekey_retry.spend(cx.now, cx.random.as_mut());
        tunnel.fail(
            Cause::KernelRefused {
                unsupported,
                suite,
                detail,
            },
            cx,
        );
        Ok(())
    }

    pub(super) fn on_send_failed(&mut self, path: Path, bytes: &[u8], detail: String) {
        let Datagram::Ike(message) = Datagram::classify(path.local.port(), bytes) else {
            return;
        };
        let Ok(header) = Header::parse(message) else {
            return;
        };
        let own_spi = match header.from_initiator {
            true => header.initiator_spi,
            false => header.responder_spi,
        };
        let remote = path.remote;
        let cause = Cause::SendRefused { remote, detail };
        match (self.cx.ike_spis.get(&own_spi)).and_then(|id| self.peers.all.get_mut(id)) {
            Some(peer) => peer.failures.note_unsent(cause, self.cx.now),
            None => self.blame(self.directory.responder.suspects(path), cause),
        }
    }
}
