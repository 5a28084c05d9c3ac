//! Proposals for an IKE SA.

use std::sync::LazyLock;

use super::{Choice, Offer, allows_kem, default_kems, default_protections, kem_transforms};
use super::{lists, numbered, transforms};
use crate::crypto::{Algorithm, Group, IkeSuite, Prf};
use crate::ike::IkeProposal;
use crate::wire::{Proposal, Protocol, TransformKind};

static HYBRID: LazyLock<[IkeProposal; 2]> = LazyLock::new(|| defaults(true));
static CLASSIC: LazyLock<[IkeProposal; 2]> = LazyLock::new(|| defaults(false));

fn defaults(hybrid: bool) -> [IkeProposal; 2] {
    default_protections().map(|(ciphers, integrities)| IkeProposal {
        ciphers,
        integrities,
        prfs: Prf::ALL.to_vec(),
        groups: Group::ALL.to_vec(),
        kems: default_kems(hybrid),
    })
}

/// What a connection allows for IKE.
#[derive(Clone, Copy)]
pub struct IkeTerms<'a>(&'a [IkeProposal]);

impl<'a> IkeTerms<'a> {
    pub fn new(configured: &'a [IkeProposal]) -> Self {
        Self::with(configured, true)
    }

    /// `hybrid` tells whether the defaults have ML-KEM. Configured proposals stay as they are.
    pub fn with(configured: &'a [IkeProposal], hybrid: bool) -> Self {
        Self(match (configured, hybrid) {
            ([], true) => &*HYBRID,
            ([], false) => &*CLASSIC,
            _ => configured,
        })
    }

    pub fn has_kem(self) -> bool {
        self.0.iter().any(|it| it.kems.iter().any(Option::is_some))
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
        let list = |it: &IkeProposal, kems: Vec<_>| {
            let protection = transforms(&it.ciphers).chain(transforms(&it.integrities));
            let exchanges = transforms(&it.groups).chain(kems);
            protection
                .chain(transforms(&it.prfs))
                .chain(exchanges)
                .collect()
        };
        let hybrid = (self.0.iter().map(|it| (it, kem_transforms(&it.kems))))
            .filter(|(_, kems)| !kems.is_empty())
            .map(|(it, kems)| list(it, kems));
        let classic = self.0.iter().filter(|it| allows_kem(&it.kems, None));
        numbered(
            Protocol::IKE,
            spi,
            hybrid.chain(classic.map(|it| list(it, Vec::new()))),
        )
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
                        kem: offer.kem(&ours.kems)?,
                    };
                    let answer = offer.answer(
                        suite.protection,
                        [suite.prf.transform(), suite.group.transform()],
                        suite.kem,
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
                && allows_kem(&ours.kems, suite.kem)
        })
    }
}
