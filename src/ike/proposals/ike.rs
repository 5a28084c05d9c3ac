//! Proposals for an IKE SA.

use std::sync::LazyLock;

use super::{Choice, Offer, default_protections, lists, numbered, transforms};
use crate::crypto::{Algorithm, Group, IkeSuite, Prf};
use crate::ike::IkeProposal;
use crate::wire::{Proposal, Protocol, TransformKind};

static DEFAULT_IKE: LazyLock<[IkeProposal; 2]> = LazyLock::new(|| {
    default_protections().map(|(ciphers, integrities)| IkeProposal {
        ciphers,
        integrities,
        prfs: Prf::ALL.to_vec(),
        groups: Group::ALL.to_vec(),
    })
});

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
