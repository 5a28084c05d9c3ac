//! Which software the peer runs, and where ikeep departs from RFC 7296 for its sake.
//! docs/architecture.md has the table of symptoms and tests.

use std::time::Duration;

use super::timing;
use crate::wire::{NotifyKind, Payload};

/// Two ikeeps know each other by this, so that only one of them resolves a crossing.
pub const VENDOR_ID: &[u8] = b"ikeep";
/// Libreswan sends its vendor ID only if it is told to.
const LIBRESWAN_VENDOR_ID: &[u8] = b"OE-Libreswan-";
/// With its default settings, Libreswan announces neither of these.
const NOT_FROM_LIBRESWAN: [NotifyKind; 2] = [
    NotifyKind::MULTIPLE_AUTH_SUPPORTED,
    NotifyKind::REDIRECT_SUPPORTED,
];

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Software {
    Ikeep,
    /// Nothing in its IKE_SA_INIT message rules Libreswan out. Its versions cannot be told apart, and
    /// a plain enough other peer looks the same, so every quirk has to be harmless to those.
    MaybeLibreswan,
    /// It gets what the RFC says, and nothing else.
    Other,
}

/// A way in which Libreswan departs from RFC 7296. Unless a version is named, 4.10 and 5.2 both do.
#[derive(Debug, Clone, Copy)]
pub enum Quirk {
    /// It does not compare nonces when two rekeys cross, and 4.10 aborts if it has a CREATE_CHILD_SA
    /// request and a response in hand at once.
    CannotCrossExchanges,
    /// 4.10 stops resending its own request when it takes up a CREATE_CHILD_SA of ours.
    StopsResending,
    /// 4.10 can carry out a retransmitted CREATE_CHILD_SA a second time.
    RunsRequestTwice,
    /// It does not ask again for a rekey that was answered with TEMPORARY_FAILURE.
    DropsPostponedRekey,
    /// It deletes a rekeyed child only a second later, and forgets that across an IKE rekey.
    DeletesLate,
    /// 5.2 ends the IKE SA if the answer to its Delete names no SA, as it should when two cross.
    NeedsDeleteInAnswer,
    /// It removes its policy along with its newest child, even if an older one is left.
    NewestChildOwnsPolicy,
    /// 5.2 refuses to rekey a child with several selectors unless the request covers all that it was
    /// configured with, although it has let us narrow that.
    RekeysOnlyWide,
}

impl Software {
    /// What the payloads of its IKE_SA_INIT message give away. Libreswan announces hashes only if it may
    /// use `signatures`.
    pub fn recognise(payloads: &[Payload], signatures: bool) -> Self {
        let rules_libreswan_out = |payload: &Payload| match payload {
            Payload::Vendor(_) => true,
            Payload::Notify(it) if it.kind == NotifyKind::SIGNATURE_HASH_ALGORITHMS => !signatures,
            Payload::Notify(notify) => NOT_FROM_LIBRESWAN.contains(&notify.kind),
            _ => false,
        };
        let has_vendor = |wanted: &[u8]| {
            (payloads.iter()).any(|it| matches!(it, Payload::Vendor(id) if id.starts_with(wanted)))
        };
        if has_vendor(VENDOR_ID) {
            Self::Ikeep
        } else if payloads.iter().any(rules_libreswan_out) && !has_vendor(LIBRESWAN_VENDOR_ID) {
            Self::Other
        } else {
            Self::MaybeLibreswan
        }
    }

    pub fn is_ikeep(self) -> bool {
        self == Self::Ikeep
    }

    pub fn has(self, quirk: Quirk) -> bool {
        match quirk {
            Quirk::CannotCrossExchanges
            | Quirk::StopsResending
            | Quirk::RunsRequestTwice
            | Quirk::DropsPostponedRekey
            | Quirk::DeletesLate
            | Quirk::NeedsDeleteInAnswer
            | Quirk::NewestChildOwnsPolicy
            | Quirk::RekeysOnlyWide => self == Self::MaybeLibreswan,
        }
    }

    /// How long it may take to get an answer of ours whose first copies were lost.
    pub fn time_to_get_answer(self) -> Duration {
        match self {
            Self::Ikeep => timing::CHILD_KNOWN_TO_IKEEP,
            Self::MaybeLibreswan => timing::UNCONFIRMED_CHILD,
            Self::Other => timing::CHILD_KNOWN_TO_OTHERS,
        }
    }

    /// How long its request may wait for the response to one of ours.
    pub fn longest_deferral(self) -> Duration {
        match self {
            Self::Ikeep => timing::DEFERRAL_BETWEEN_IKEEPS,
            Self::MaybeLibreswan | Self::Other => timing::DEFERRAL,
        }
    }
}
