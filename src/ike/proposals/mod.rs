//! Offering and choosing algorithms (RFC 7296 sections 2.7 and 3.3).

mod describe;
mod esp;
mod ike;

pub use describe::describe;
pub use esp::{EspTerms, Pfs, impossible_offer};
pub use ike::IkeTerms;

use crate::crypto::{Algorithm, Cipher, Integrity, Kem, Protection};
use crate::wire::{Proposal, Protocol, Transform, TransformKind};

const NO_INTEGRITY: Transform = Transform::new(TransformKind::INTEGRITY, 0);
const NO_GROUP: Transform = Transform::new(TransformKind::GROUP, 0);

const NO_KEM: Transform = Transform::new(TransformKind::KEM, 0);

/// What the default proposals allow, with ML-KEM and without it.
fn default_kems(hybrid: bool) -> Vec<Option<Kem>> {
    let all = Kem::ALL.iter().copied().map(Some).chain([None]);
    all.filter(|_| hybrid).collect()
}

fn allows_kem(kems: &[Option<Kem>], kem: Option<Kem>) -> bool {
    kems.contains(&kem) || (kems.is_empty() && kem.is_none())
}

/// The transforms that offer these. A proposal that has them never has "none" too: a peer that does
/// not know their type refuses it whole, so it gets a second proposal without them.
fn kem_transforms(kems: &[Option<Kem>]) -> Vec<Transform> {
    kems.iter().flatten().map(|kem| kem.transform()).collect()
}

/// CBC cannot share a proposal with a cipher that has integrity built in.
pub fn default_protections() -> [(Vec<Cipher>, Vec<Integrity>); 2] {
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
        let named = |it: &&Transform| it.id != 0 || it.kind == TransformKind::ESN;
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
        let fits = |it: &Transform| kinds.contains(&it.kind) || it.kind.is_additional_exchange();
        self.0.protocol == protocol && self.0.transforms.iter().all(fits)
    }

    /// "None" for each additional key exchange after the first that is mentioned.
    fn further_exchanges(&self) -> impl Iterator<Item = Transform> {
        let kinds = (TransformKind::KEM.0 + 1..).map(TransformKind);
        (kinds.take_while(|kind| kind.is_additional_exchange()))
            .filter(|kind| self.mentions(*kind))
            .map(|kind| Transform::new(kind, 0))
    }

    /// Our favourite among the choices for the first additional key exchange, if the others can be
    /// left out.
    fn kem(&self, ours: &[Option<Kem>]) -> Option<Option<Kem>> {
        let is_offered = |kem: &Option<Kem>| match kem {
            Some(kem) => self.has(&kem.transform()),
            None => self.allows_none(&NO_KEM),
        };
        let mut choices = ours.iter().copied().chain(ours.is_empty().then_some(None));
        (choices.find(is_offered)).filter(|_| self.further_exchanges().all(|it| self.has(&it)))
    }

    fn protection(&self, ciphers: &[Cipher], integrities: &[Integrity]) -> Option<Protection> {
        let cipher = self.pick(ciphers)?;
        (!cipher.is_aead() || self.allows_none(&NO_INTEGRITY)).then_some(())?;
        Protection::new(cipher, self.pick(integrities))
    }

    /// Answers with only the types that were offered: Libreswan 4 refuses any other.
    fn answer(&self, protection: Protection, rest: [Transform; 2], kem: Option<Kem>) -> Proposal {
        let integrity = protection
            .integrity()
            .map_or(NO_INTEGRITY, Integrity::transform);
        let chosen = [protection.cipher().transform(), integrity]
            .into_iter()
            .chain(rest)
            .chain([kem.map_or(NO_KEM, Kem::transform)])
            .chain(self.further_exchanges());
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
