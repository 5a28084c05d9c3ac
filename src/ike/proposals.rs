//! Offering and choosing algorithms (RFC 7296 sections 2.7 and 3.3).

use std::sync::LazyLock;

use super::{ChildSettings, EspProposal, IkeProposal};
use crate::crypto::{Algorithm, Cipher, EspSuite, Group, IkeSuite, Integrity, Prf, Protection};
use crate::wire::{Attributes, EspSpi, Proposal, Protocol, Transform, TransformKind};

const NO_INTEGRITY: Transform = Transform::new(TransformKind::INTEGRITY, 0);
const NO_GROUP: Transform = Transform::new(TransformKind::GROUP, 0);
/// How much of an offer a log line or a status shows.
const DESCRIBED: usize = 4;

/// GCM and CBC cannot share a proposal.
fn default_protections() -> [(Vec<Cipher>, Vec<Integrity>); 2] {
    let (gcm, cbc) = Cipher::ALL.iter().partition(|cipher| cipher.is_aead());
    [(gcm, Vec::new()), (cbc, Integrity::ALL.to_vec())]
}

static DEFAULT_IKE: LazyLock<[IkeProposal; 2]> = LazyLock::new(|| {
    default_protections().map(|(ciphers, integrities)| IkeProposal {
        ciphers,
        integrities,
        prfs: Prf::ALL.to_vec(),
        groups: Group::ALL.to_vec(),
    })
});

static DEFAULT_ESP: LazyLock<[EspProposal; 2]> = LazyLock::new(|| {
    default_protections().map(|(ciphers, integrities)| {
        let groups = Group::ALL.iter().copied().map(Some).chain([None]).collect();
        EspProposal {
            ciphers,
            integrities,
            groups,
            esn: vec![true, false],
        }
    })
});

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

fn esn(on: bool) -> Transform {
    Transform::new(TransformKind::ESN, on.into())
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

/// What a connection allows for IKE.
#[derive(Clone, Copy)]
pub struct IkeTerms<'a>(&'a [IkeProposal]);

impl<'a> IkeTerms<'a> {
    pub fn new(configured: &'a [IkeProposal]) -> Self {
        Self(if configured.is_empty() {
            &*DEFAULT_IKE
        } else {
            configured
        })
    }

    pub fn groups(self) -> impl Iterator<Item = Group> {
        self.0
            .iter()
            .flat_map(|proposal| proposal.groups.iter().copied())
    }

    /// `wish` if it is allowed, and else our favourite.
    pub fn group(self, wish: Option<Group>) -> Option<Group> {
        self.groups()
            .find(|group| Some(*group) == wish)
            .or(self.groups().next())
    }

    pub fn offer(self, spi: &[u8]) -> Vec<Proposal> {
        let lists = self.0.iter().map(|it| {
            let protection = transforms(&it.ciphers).chain(transforms(&it.integrities));
            protection
                .chain(transforms(&it.prfs))
                .chain(transforms(&it.groups))
                .collect()
        });
        numbered(Protocol::IKE, spi, lists)
    }

    /// Prefers the group of the peer's KE payload, which saves a round trip. `SPI` is 0 bytes in
    /// IKE_SA_INIT and 8 in a rekey.
    pub fn choose<const SPI: usize>(
        self,
        offers: &[Proposal],
        ke: u16,
    ) -> Option<Choice<IkeSuite, [u8; SPI]>> {
        let find = |exact: bool| {
            let offers = offers
                .iter()
                .map(Offer)
                .filter(|it| it.is_for(Protocol::IKE, TransformKind::PRF));
            offers.into_iter().find_map(|offer| {
                self.0.iter().find_map(|ours| {
                    let wanted = |group: &Group| {
                        offer.has(&group.transform()) && (!exact || group.id() == ke)
                    };
                    let suite = IkeSuite {
                        protection: offer.protection(&ours.ciphers, &ours.integrities)?,
                        prf: offer.pick(&ours.prfs)?,
                        group: ours.groups.iter().copied().find(wanted)?,
                    };
                    let answer = offer.answer(
                        suite.protection,
                        [suite.prf.transform(), suite.group.transform()],
                    );
                    Some(Choice {
                        suite,
                        spi: offer.0.spi.as_slice().try_into().ok()?,
                        answer,
                    })
                })
            })
        };
        find(true).or_else(|| find(false))
    }

    pub fn accept<const SPI: usize>(
        self,
        response: &[Proposal],
        group: Group,
    ) -> Option<Choice<IkeSuite, [u8; SPI]>> {
        self.choose(response, group.id())
            .filter(|it| it.suite.group == group && it.is_all_of(response))
    }

    pub fn allows(self, suite: IkeSuite) -> bool {
        self.0.iter().any(|ours| {
            lists(&ours.ciphers, &ours.integrities, suite.protection)
                && ours.prfs.contains(&suite.prf)
                && ours.groups.contains(&suite.group)
        })
    }
}

fn lists(ciphers: &[Cipher], integrities: &[Integrity], protection: Protection) -> bool {
    ciphers.contains(&protection.cipher())
        && protection
            .integrity()
            .is_none_or(|it| integrities.contains(&it))
}

/// The key exchange of the message in which a child is negotiated.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Pfs {
    /// IKE_AUTH has none of its own, and groups do not count there (section 1.2).
    NotInAuth,
    Without,
    Group(u16),
}

/// What a connection allows for ESP.
#[derive(Clone, Copy)]
pub struct EspTerms<'a>(&'a [EspProposal]);

impl<'a> EspTerms<'a> {
    pub fn new(settings: &'a ChildSettings) -> Self {
        Self(if settings.proposals.is_empty() {
            &*DEFAULT_ESP
        } else {
            &settings.proposals
        })
    }

    /// `wish` if it is allowed, else our favourite, and `None` if no proposal has PFS.
    pub fn group(self, wish: Group) -> Option<Group> {
        let groups = || {
            self.0
                .iter()
                .flat_map(|proposal| proposal.groups.iter().flatten().copied())
        };
        groups().find(|group| *group == wish).or(groups().next())
    }

    /// Each proposal goes out in up to three ways: with groups and ESN, with ESN alone, and with
    /// neither, since Libreswan 4 refuses one that mentions ESN at all.
    pub fn offer(self, spi: EspSpi, pfs: Pfs) -> Vec<Proposal> {
        let ways = [(true, true), (false, true), (false, false)].into_iter();
        let lists = ways.flat_map(|(with_groups, with_esn)| {
            self.0.iter().filter_map(move |ours| {
                let mut groups: Vec<_> = ours
                    .groups
                    .iter()
                    .flatten()
                    .copied()
                    .filter(|_| with_groups)
                    .collect();
                groups.sort_by_key(|group| Pfs::Group(group.id()) != pfs);
                let possible = match with_groups {
                    true => matches!(pfs, Pfs::Group(_)) && !groups.is_empty(),
                    false => pfs == Pfs::NotInAuth || ours.groups.contains(&None),
                };
                (possible && (with_esn || ours.esn.contains(&false))).then(|| {
                    let protection = transforms(&ours.ciphers).chain(transforms(&ours.integrities));
                    let esn = ours.esn.iter().copied().filter(|_| with_esn).map(esn);
                    protection.chain(transforms(&groups)).chain(esn).collect()
                })
            })
        });
        numbered(Protocol::ESP, &spi.0.to_be_bytes(), lists)
    }

    /// The suite's group may differ from `pfs`, which calls for INVALID_KE_PAYLOAD.
    pub fn choose(self, offers: &[Proposal], pfs: Pfs) -> Option<Choice<EspSuite, EspSpi>> {
        let find = |exact: bool| {
            let offers = offers
                .iter()
                .map(Offer)
                .filter(|it| it.is_for(Protocol::ESP, TransformKind::ESN));
            offers.into_iter().find_map(|offer| {
                self.0
                    .iter()
                    .find_map(|ours| choose_esp(ours, &offer, pfs, exact))
            })
        };
        find(true).or_else(|| find(false))
    }

    pub fn accept(self, response: &[Proposal], pfs: Pfs) -> Option<Choice<EspSuite, EspSpi>> {
        let ours = |group: Group| Pfs::Group(group.id()) == pfs;
        self.choose(response, pfs)
            .filter(|it| it.suite.group.is_none_or(ours) && it.is_all_of(response))
    }

    /// Groups are left out, since the first child of an IKE SA never has one.
    pub fn allows(self, suite: EspSuite) -> bool {
        self.0.iter().any(|ours| {
            lists(&ours.ciphers, &ours.integrities, suite.protection)
                && ours.esn.contains(&suite.esn)
        })
    }
}

fn choose_esp(
    ours: &EspProposal,
    offer: &Offer<'_>,
    pfs: Pfs,
    exact: bool,
) -> Option<Choice<EspSuite, EspSpi>> {
    let wanted = |group: &Option<Group>| match group {
        Some(group) => offer.has(&group.transform()) && (!exact || pfs == Pfs::Group(group.id())),
        None => offer.allows_none(&NO_GROUP) && (!exact || pfs == Pfs::Without),
    };
    let suite = EspSuite {
        protection: offer.protection(&ours.ciphers, &ours.integrities)?,
        group: if pfs == Pfs::NotInAuth {
            None
        } else {
            ours.groups.iter().copied().find(wanted)?
        },
        esn: ours.esn.iter().copied().find(|on| {
            if *on {
                offer.has(&esn(true))
            } else {
                offer.allows_none(&esn(false))
            }
        })?,
    };
    let spi = u32::from_be_bytes(offer.0.spi.as_slice().try_into().ok()?);
    let answer = offer.answer(
        suite.protection,
        [
            suite.group.map_or(NO_GROUP, Group::transform),
            esn(suite.esn),
        ],
    );
    (spi != 0).then_some(Choice {
        suite,
        spi: EspSpi(spi),
        answer,
    })
}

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
        .or(Group::from_transform(transform).map(Group::name));
    let name = known.or(match (transform.kind, transform.id) {
        (TransformKind::CIPHER, 3) => Some("3des"),
        (TransformKind::CIPHER, 28) => Some("chacha20poly1305"),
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
        _ => "transform",
    };
    match (name, &transform.attributes) {
        (Some(name), _) => name.to_owned(),
        (None, Attributes::KeyBits(bits)) => format!("{kind}{}/{bits}", transform.id),
        (None, _) => format!("{kind}{}", transform.id),
    }
}
