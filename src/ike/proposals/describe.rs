//! A peer's offer in words.

use crate::crypto::{Algorithm, Cipher, Group, Integrity, Kem, Prf};
use crate::wire::{Attributes, Proposal, Transform, TransformKind};

/// How much of an offer a log line or a status shows.
const DESCRIBED: usize = 4;

/// The start of an offer, in the spelling of the configuration where ikeep knows the algorithm.
pub fn describe(offers: &[Proposal]) -> String {
    let proposal = |proposal: &Proposal| {
        proposal
            .transforms
            .iter()
            .take(24)
            .map(describe_transform)
            .collect::<Vec<_>>()
            .join("-")
    };
    let more = (offers.len() > DESCRIBED).then(|| format!("and {} more", offers.len() - DESCRIBED));
    offers
        .iter()
        .take(DESCRIBED)
        .map(proposal)
        .chain(more)
        .collect::<Vec<_>>()
        .join(", ")
}

fn describe_transform(transform: &Transform) -> String {
    let known = (Cipher::from_transform(transform).map(Cipher::name))
        .or(Integrity::from_transform(transform).map(Integrity::name))
        .or(Prf::from_transform(transform).map(Prf::name))
        .or(Group::from_transform(transform).map(Group::name))
        .or(Kem::from_transform(transform).map(Kem::name));
    let name = known.or(match (transform.kind, transform.id) {
        (TransformKind::CIPHER, 3) => Some("3des"),
        (TransformKind::PRF, 1) => Some("prfmd5"),
        (TransformKind::PRF, 2) => Some("prfsha1"),
        (TransformKind::INTEGRITY, 1) => Some("md5"),
        (TransformKind::INTEGRITY, 2) => Some("sha1"),
        (TransformKind::GROUP, 2) => Some("modp1024"),
        (TransformKind::GROUP, 5) => Some("modp1536"),
        (TransformKind::ESN, 0) => Some("noesn"),
        (TransformKind::ESN, 1) => Some("esn"),
        (_, 0) => Some("none"),
        _ => None,
    });
    let kind = match transform.kind {
        TransformKind::CIPHER => "cipher",
        TransformKind::PRF => "prf",
        TransformKind::INTEGRITY => "integrity",
        TransformKind::GROUP => "group",
        kind if kind.is_additional_exchange() => "ke",
        _ => "transform",
    };
    match (name, &transform.attributes) {
        (Some(name), _) => name.to_owned(),
        (None, Attributes::KeyBits(bits)) => format!("{kind}{}/{bits}", transform.id),
        (None, _) => format!("{kind}{}", transform.id),
    }
}
