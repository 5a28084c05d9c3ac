//! Proposals for a child.

use std::sync::LazyLock;

use super::{Choice, NO_GROUP, Offer, default_protections, lists, numbered, transforms};
use crate::crypto::{Algorithm, EspSuite, Group};
use crate::ike::{ChildSettings, EspProposal};
use crate::wire::{EspSpi, Proposal, Protocol, Transform, TransformKind};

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
