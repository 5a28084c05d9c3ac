//! Offering and choosing algorithms (RFC 7296 sections 2.7 and 3.3).

mod describe;
mod esp;
mod ike;

pub use describe::describe;
pub use esp::{EspTerms, Pfs, impossible_offer};
pub use ike::IkeTerms;

use crate::crypto::{Algorithm, Cipher, Integrity, Protection};
use crate::wire::{Proposal, Protocol, Transform, TransformKind};

const NO_INTEGRITY: Transform = Transform::new(TransformKind::INTEGRITY, 0);
const NO_GROUP: Transform = Transform::new(TransformKind::GROUP, 0);

/// CBC cannot share a proposal with a cipher that has integrity built in.
fn default_protections() -> [(Vec<Cipher>, Vec<Integrity>); 2] {
    let (gcm, cbc) = Cipher::ALL.iter().partition(|cipher| cipher.is_aead());
    [(gcm, Vec::new()), (cbc, Integrity::ALL.to_vec())]
}

/// A suite, the peer's SPI, and the proposal that answers with it.
pub struct Choice<Suite, Spi> {
    pub suite: Suite,
    pub spi: Spi,
    answer: Proposal,
}

impl<Suite, Spi> Choice<Suite, Spi> {
    pub fn answer(&self, our_spi: &[u8]) -> Vec<Proposal> {
        vec![Proposal {
            spi: our_spi.to_vec(),
            ..self.answer.clone()
        }]
    }

    /// A response must name one suite and nothing besides.
    fn is_all_of(&self, response: &[Proposal]) -> bool {
        let named = |it: &&Transform| **it != NO_GROUP && **it != NO_INTEGRITY;
        matches!(response, [only] if only.transforms.iter().filter(named).all(|it| self.answer.transforms.contains(it)))
    }
}

fn transforms<A: Algorithm>(algorithms: &[A]) -> impl Iterator<Item = Transform> {
    algorithms.iter().map(|algorithm| algorithm.transform())
}

fn numbered(
    protocol: Protocol,
    spi: &[u8],
    lists: impl Iterator<Item = Vec<Transform>>,
) -> Vec<Proposal> {
    let proposal = |(number, transforms)| Proposal {
        number,
        protocol,
        spi: spi.to_vec(),
        transforms,
    };
    (1..=u8::MAX).zip(lists).map(proposal).collect()
}

/// One of the peer's proposals.
struct Offer<'a>(&'a Proposal);

impl Offer<'_> {
    fn mentions(&self, kind: TransformKind) -> bool {
        self.0
            .transforms
            .iter()
            .any(|transform| transform.kind == kind)
    }

    fn has(&self, transform: &Transform) -> bool {
        self.0.transforms.contains(transform)
    }

    /// Leaving a type out is as good as offering "none" for it.
    fn allows_none(&self, none: &Transform) -> bool {
        self.has(none) || !self.mentions(none.kind)
    }

    fn pick<A: Algorithm>(&self, ours: &[A]) -> Option<A> {
        ours.iter()
            .copied()
            .find(|algorithm| self.has(&algorithm.transform()))
    }

    /// A proposal with a transform type that is out of place is refused whole (section 3.3.6).
    fn is_for(&self, protocol: Protocol, own_kind: TransformKind) -> bool {
        let kinds = [
            TransformKind::CIPHER,
            TransformKind::INTEGRITY,
            TransformKind::GROUP,
            own_kind,
        ];
        self.0.protocol == protocol && self.0.transforms.iter().all(|it| kinds.contains(&it.kind))
    }

    fn protection(&self, ciphers: &[Cipher], integrities: &[Integrity]) -> Option<Protection> {
        let cipher = self.pick(ciphers)?;
        (!cipher.is_aead() || self.allows_none(&NO_INTEGRITY)).then_some(())?;
        Protection::new(cipher, self.pick(integrities))
    }

    /// Answers with only the types that were offered: Libreswan 4 refuses any other.
    fn answer(&self, protection: Protection, rest: [Transform; 2]) -> Proposal {
        let integrity = protection
            .integrity()
            .map_or(NO_INTEGRITY, Integrity::transform);
        let chosen = [protection.cipher().transform(), integrity]
            .into_iter()
            .chain(rest);
        let transforms = chosen.filter(|transform| self.has(transform)).collect();
        Proposal {
            number: self.0.number,
            protocol: self.0.protocol,
            spi: Vec::new(),
            transforms,
        }
    }
}

fn lists(ciphers: &[Cipher], integrities: &[Integrity], protection: Protection) -> bool {
    ciphers.contains(&protection.cipher())
        && protection
            .integrity()
            .is_none_or(|it| integrities.contains(&it))
}
