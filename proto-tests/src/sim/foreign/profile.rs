//! The daemons that the model can play, and each way in which they differ, by name.

use std::time::Duration;

use ikeep::crypto::{Group, IkeSuite, Prf};
use ikeep::wire::{Transform, TransformKind};

use crate::sim::peer::gcm;
use crate::sim::{millis, secs};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Profile {
    Libreswan4,
    Libreswan5,
    /// Follows sections 2.8.1, 2.8.2 and 2.25 of RFC 7296, with strongSwan's timers.
    Strict,
}

/// A behaviour of Libreswan that the strict profile does not have.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Quirk {
    /// As the responder of a rekey, it sends on the new child before its answer is out.
    SendsBeforeAnswering,
    /// It compares no nonces, never answers TEMPORARY_FAILURE, and names crossed Deletes in its answer.
    IgnoresCollisions,
    /// It does not ask again for a rekey that was refused.
    DropsRefusedRekey,
    /// It sends the Delete that ends a rekey a second after the response.
    DeletesLate,
    /// A rekeyed child takes no more packets once it is deleted.
    RemovesAtOnce,
    /// A connection's policies go with its newest child, whichever others it has.
    NewestOwnsPolicy,
    /// It probes when a connection's newest child is idle, however busy the others are.
    ProbesPerChild,
    /// It drops its own handshake, in place of resending, once the other end's is complete.
    AbandonsCrossedHandshake,
    /// When its last connection is deleted it sends one Delete, whatever its window, and leaves.
    LeavesAtOnce,
    /// It asks again for a refused child only when there is traffic for it.
    WaitsForTraffic,
    /// It never resends its open request once it has taken up a CREATE_CHILD_SA.
    StopsResending,
    /// If it starts an exchange while it computes an answer, it makes the SA but sends no answer,
    /// carries out the retransmission too, and ignores the answer to its own request.
    MixesUpExchanges,
    /// It ends the IKE SA if the answer to its Delete of a child has no Delete payload.
    NeedsDeleteInAnswer,
}

impl Profile {
    pub const ALL: [Self; 3] = [Self::Libreswan4, Self::Libreswan5, Self::Strict];

    pub fn has(self, quirk: Quirk) -> bool {
        match quirk {
            Quirk::WaitsForTraffic | Quirk::StopsResending | Quirk::MixesUpExchanges => {
                self == Self::Libreswan4
            }
            Quirk::NeedsDeleteInAnswer => self == Self::Libreswan5,
            _ => self != Self::Strict,
        }
    }

    /// Version 4.10 insists on MODP2048, which is not ikeep's first choice. Curve25519 is not
    /// either, and stands in for it because it is far quicker to compute.
    pub(super) fn suite(self) -> IkeSuite {
        let (prf, group) = match self {
            Self::Libreswan4 => (Prf::Sha512, Group::Curve25519),
            Self::Libreswan5 => (Prf::Sha512, Group::Ecp256),
            Self::Strict => (Prf::Sha256, Group::Ecp256),
        };
        let protection = gcm();
        IkeSuite {
            protection,
            prf,
            group,
            kem: None,
        }
    }

    /// The group of a child's own key exchange.
    pub(super) fn pfs(self) -> Option<Group> {
        (self == Self::Libreswan5).then(|| self.suite().group)
    }

    pub(super) fn esn(self) -> bool {
        self == Self::Libreswan5
    }

    /// Version 4.10 sends none, and refuses a proposal that has one.
    pub(super) fn esn_transform(self) -> Option<Transform> {
        (self != Self::Libreswan4).then(|| Transform::new(TransformKind::ESN, self.esn().into()))
    }

    /// The first wait for an answer, the factor by which the waits grow, and when it gives up.
    pub(super) fn retransmission(self) -> (Duration, f64, Duration) {
        match self {
            Self::Strict => (secs(4), 1.8, secs(165)),
            _ => (millis(500), 2.0, secs(60)),
        }
    }
}
