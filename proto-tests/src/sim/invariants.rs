//! The invariants of `docs/architecture.md`, judged by an engine's actions alone. The losses that
//! break the fourth are found in `traffic`, and the seventh is in `shell`.

use std::collections::{BTreeMap, BTreeSet};

use ikeep::ike::{Connection, KernelOp, PAIR_SEPARATOR, PolicyId};
use ikeep::wire::{Exchange, MessageId, NotifyKind};

use super::kernel::Inner;
use super::traffic::hosts;
use super::wiretap::{Channel, channel};
use super::{Seen, Store, World};

/// The longest message that holds one notification and nothing else.
const BARE_REFUSAL: usize = 100;
/// Beyond it, encoding the whole state after each step would take too long.
const RECORDS_COMPARED: usize = 50;
const GCM_IV_LEN: usize = 8;

/// A place in an exchange: the channel, whether it is a response, the ID, and the fragment.
type Slot = (Channel, bool, MessageId, Option<(u16, u16)>);

#[derive(Default)]
pub(super) struct Checks {
    messages: BTreeMap<Slot, Vec<u8>>,
    ivs: BTreeMap<(Vec<u8>, Vec<u8>), Slot>,
    /// By node, the keys that it has given its kernel.
    esp_keys: BTreeSet<(usize, Vec<u8>)>,
    /// Those of the current step, which may not be in the store when it ends.
    just_installed: Vec<(usize, Vec<u8>)>,
}

impl Checks {
    /// An SA that is still saved as "installing" may be installed by the next process.
    pub fn resumed(&mut self, node: usize, store: &Store) {
        self.just_installed.retain(|(owner, _)| *owner != node);
        (self.esp_keys).retain(|(owner, key)| *owner != node || !store.holds(key));
    }
}

impl World {
    pub(super) fn check_send(&mut self, seen: &Seen) {
        let Some(encrypted) = &seen.encrypted else {
            return assert_eq!(seen.header.exchange, Exchange::IKE_SA_INIT, "not encrypted");
        };
        let fragment = encrypted.fragment.map(|it| (it.number, it.total));
        let slot = (
            channel(&seen.header),
            seen.header.response,
            seen.header.id,
            fragment,
        );
        let keys = self.wiretap.keys(&seen.header);
        if let Some((protection, keys)) = keys
            && protection.cipher().is_aead()
        {
            let nonce = (
                keys.cipher.expose().into(),
                encrypted.body[..GCM_IV_LEN].into(),
            );
            let first = *self.checks.ivs.entry(nonce).or_insert(slot);
            assert!(first == slot, "invariant 3: {seen} repeats an IV");
        }

        let earlier = self.checks.messages.get(&slot);
        assert!(
            earlier.is_none_or(|bytes| *bytes == seen.bytes),
            "invariant 2: {seen} went out with other bytes before"
        );
        let to_stranger = seen.header.exchange == Exchange::IKE_INTERMEDIATE
            || (seen.answers(Exchange::IKE_AUTH) && seen.bytes.len() <= BARE_REFUSAL);
        let store = &self.nodes[seen.node].store;
        // The answer to a Delete or to a malformed request may be the last of an IKE SA, whose
        // keys are then gone too.
        let key_saved = || keys.is_some_and(|(_, keys)| store.holds(keys.cipher.expose()));
        let saved = || match key_saved() {
            true => store.holds(&seen.bytes),
            false => {
                seen.answers(Exchange::INFORMATIONAL) || seen.notifies(NotifyKind::INVALID_SYNTAX)
            }
        };
        assert!(
            earlier.is_some() || to_stranger || saved(),
            "invariant 1: {seen} is not saved"
        );
        self.checks.messages.insert(slot, seen.bytes.clone());
    }

    pub(super) fn check_op(&mut self, node: usize, op: &KernelOp) {
        let host = &self.nodes[node];
        let kernel = &host.kernel;
        let foreign = match op {
            KernelOp::AddSa(_) | KernelOp::SetUplinkBlock(_) | KernelOp::RemoveUplinkBlock(_) => {
                false
            }
            KernelOp::SetInterface(_) | KernelOp::RemoveInterface(_) => false,
            KernelOp::MoveSa(sa) => kernel.foreign_sas.contains(&sa.id),
            KernelOp::RemoveSa(id) => kernel.foreign_sas.contains(id),
            KernelOp::SetPolicy(policy) => kernel.foreign_policies.contains(&policy.id),
            KernelOp::RemovePolicy(id) => kernel.foreign_policies.contains(id),
        };
        assert!(
            !foreign,
            "invariant 6: {op:?} is on another program's object"
        );

        if let KernelOp::AddSa(add) = op {
            let key = (node, add.1.cipher.expose().to_vec());
            self.checks.just_installed.push(key.clone());
            let fresh = self.checks.esp_keys.insert(key);
            assert!(
                fresh,
                "invariant 3: the key of {:?} is installed again",
                add.0.id
            );
        }
        // Pairs of ikeep.toml move between their own reqid and a bundle's, which only the probes can judge.
        if let KernelOp::SetPolicy(policy) = op
            && !self.traffic.lossy
            && !self.has_sites()
            && let Some(old) = kernel
                .policies
                .get(&policy.id)
                .and_then(|it| it.rule.reqid())
            && let Some(new) = policy.rule.reqid()
        {
            let in_use = kernel.sas.values().any(|it| it.sa.reqid == old);
            assert!(
                old == new || !in_use,
                "invariant 4: {policy:?} changes its reqid"
            );
        }
    }

    fn has_sites(&self) -> bool {
        (self.nodes.iter().flat_map(|it| it.wanted.keys()))
            .any(|name| name.contains(PAIR_SEPARATOR))
    }

    /// The wanted traffic that the node's policies keep from going in the clear. A connection that is
    /// neither routed nor up has no claim to another's wider policy.
    pub(super) fn covered(&self, node: usize) -> Vec<Inner> {
        let host = &self.nodes[node];
        let has_policy = |it: &Connection| {
            let is_within = |id: &PolicyId| {
                it.subnets.local.contains(&id.source) && it.subnets.remote.contains(&id.destination)
            };
            host.kernel.policies.keys().any(is_within)
        };
        (host.wanted.values())
            .filter(|(connection, _)| host.added.contains(&connection.name))
            .filter(|(connection, initiates)| {
                *initiates || !host.kernel.uplink_blocks.is_empty() || has_policy(connection)
            })
            .map(|(connection, _)| hosts(connection.subnets))
            .filter(|inner| host.kernel.covers(*inner))
            .collect()
    }

    pub(super) fn check_still_covered(&self, node: usize, before: &[Inner]) {
        for inner in before {
            let covered = self.nodes[node].kernel.covers(*inner);
            assert!(covered, "invariant 5: {inner:?} goes in the clear");
        }
    }

    pub(super) fn check_covered(&self, node: usize, name: &str) {
        let host = &self.nodes[node];
        // In a lossy story, policies may have gone without the engine knowing yet.
        if let Some((connection, _)) = host.wanted.get(name)
            && host.is_primary()
            && !self.traffic.lossy
        {
            self.check_still_covered(node, &[hosts(connection.subnets)]);
        }
    }

    /// After any step, the engine has nothing that it should have saved and has not.
    pub(super) fn check_saved(&self, node: usize) {
        let host = &self.nodes[node];
        if let Some(engine) = &host.engine
            && host.store.records().count() <= RECORDS_COMPARED
        {
            let mut whole = Store::default();
            engine.snapshot().for_each(|commit| whole.commit(commit));
            assert!(
                whole == host.store,
                "invariant 1: node {node} has unsaved state"
            );
        }
    }

    /// After the last action of a step that changed something.
    pub(super) fn check_step(&mut self, node: usize) {
        let host = &self.nodes[node];
        let installed = &mut self.checks.just_installed;
        let keys: Vec<_> = installed.extract_if(.., |it| it.0 == node).collect();
        let Some(engine) = &host.engine else {
            return;
        };
        let psk = host.psk.as_ref().map(|psk| psk.expose());
        assert!(
            !psk.is_some_and(|psk| host.store.holds(psk)),
            "the PSK is saved"
        );
        for (_, key) in &keys {
            assert!(
                !host.store.holds(key),
                "invariant 3: an installed ESP key stays saved"
            );
        }
        if !keys.is_empty() {
            let has_new_sa = |spi| {
                let new = |key: &[u8]| keys.iter().any(|it| it.1 == key);
                (host.kernel.sas.values())
                    .any(|it| it.sa.id.spi == spi && new(it.keys.cipher.expose()))
            };
            for status in engine.status(self.now) {
                let first = matches!(&status.children[..], [only] if has_new_sa(only.inbound_spi));
                if first {
                    self.check_covered(node, status.name);
                }
            }
        }
    }
}
