//! Proposals for a child.

use std::sync::LazyLock;

use super::{Choice, NO_GROUP, Offer, allows_kem, default_kems, default_protections};
use super::{kem_transforms, lists, numbered, transforms};
use crate::crypto::{Algorithm, EspSuite, Group};
use crate::ike::{ChildSettings, EspProposal};
use crate::wire::{EspSpi, Proposal, Protocol, Transform, TransformKind};

static HYBRID: LazyLock<[EspProposal; 2]> = LazyLock::new(|| defaults(true));
static CLASSIC: LazyLock<[EspProposal; 2]> = LazyLock::new(|| defaults(false));

fn defaults(hybrid: bool) -> [EspProposal; 2] {
    default_protections().map(|(ciphers, integrities)| {
        let groups = Group::ALL.iter().copied().map(Some).chain([None]).collect();
        EspProposal {
            ciphers,
            integrities,
            groups,
            kems: default_kems(hybrid),
            esn: vec![true, false],
        }
    })
}

fn esn(on: bool) -> Transform {
    Transform::new(TransformKind::ESN, on.into())
}

/// An offer that no peer can take: its one cipher has the last of the private-use numbers.
pub fn impossible_offer(spi: EspSpi) -> Vec<Proposal> {
    let transforms = vec![Transform::new(TransformKind::CIPHER, u16::MAX), esn(false)];
    numbered(
        Protocol::ESP,
        &spi.0.to_be_bytes(),
        [transforms].into_iter(),
    )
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
        Self::with(settings, true)
    }

    /// `hybrid` tells whether the defaults have ML-KEM. Configured proposals stay as they are.
    pub fn with(settings: &'a ChildSettings, hybrid: bool) -> Self {
        Self(match (&settings.proposals[..], hybrid) {
            ([], true) => &*HYBRID,
            ([], false) => &*CLASSIC,
            (configured, _) => configured,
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

    /// Each proposal goes out in up to four ways: with ML-KEM, groups and ESN, with the last two, with
    /// ESN alone, and with none of them, since Libreswan 4 refuses one that mentions ESN at all.
    pub fn offer(self, spi: EspSpi, pfs: Pfs) -> Vec<Proposal> {
        let ways = [
            (true, true, true),
            (false, true, true),
            (false, false, true),
            (false, false, false),
        ];
        let lists =
            ways.into_iter()
                .flat_map(|(with_kems, with_groups, with_esn)| {
                    self.0.iter().filter_map(move |ours| {
                        let kems = match with_kems {
                            true => Some(kem_transforms(&ours.kems)).filter(|it| !it.is_empty()),
                            false => (pfs == Pfs::NotInAuth || allows_kem(&ours.kems, None))
                                .then(Vec::new),
                        }?;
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
                            let protection =
                                transforms(&ours.ciphers).chain(transforms(&ours.integrities));
                            let esn = ours.esn.iter().copied().filter(|_| with_esn).map(esn);
                            protection
                                .chain(transforms(&groups))
                                .chain(esn)
                                .chain(kems)
                                .collect()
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

    /// Key exchanges are left out, since the first child of an IKE SA never has one.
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
    let (group, kem) = match pfs {
        Pfs::NotInAuth => (None, None),
        _ => (
            ours.groups.iter().copied().find(wanted)?,
            offer.kem(&ours.kems)?,
        ),
    };
    // ML-KEM only ever adds to a group.
    (group.is_some() || kem.is_none()).then_some(())?;
    let suite = EspSuite {
        protection: offer.protection(&ours.ciphers, &ours.integrities)?,
        group,
        kem,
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
        kem,
    );
    (spi != 0).then_some(Choice {
        suite,
        spi: EspSpi(spi),
        answer,
    })
}
