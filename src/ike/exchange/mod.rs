//! The exchanges of RFC 7296. A handler checks everything before it changes anything.

mod auth;
mod call;
mod child;
mod child_answer;
mod child_request;
mod contents;
mod cross_check;
mod deferral;
mod dispatch;
mod half_open;
mod handshake;
mod informational;
mod init;
mod rekey_ike;

pub use auth::Caller;
pub use call::Attempt;
pub use contents::Contents;
pub use dispatch::Incoming;
pub use half_open::HalfOpens;
pub use init::{Door, Doors};

use super::{Cause, Identity, Path};
use crate::crypto::Group;
use crate::wire::{Id, NotifyKind, Payload};

/// The error notification with which a request is turned down.
#[derive(Debug)]
struct Refusal(NotifyKind, Vec<u8>);

impl Refusal {
    const LATER: Self = Self::of(NotifyKind::TEMPORARY_FAILURE);
    const NO_PROPOSAL: Self = Self::of(NotifyKind::NO_PROPOSAL_CHOSEN);
    const SYNTAX: Self = Self::of(NotifyKind::INVALID_SYNTAX);

    const fn of(kind: NotifyKind) -> Self {
        Self(kind, Vec::new())
    }

    fn use_group(group: Group) -> Self {
        Self(
            NotifyKind::INVALID_KE_PAYLOAD,
            group.id().to_be_bytes().to_vec(),
        )
    }

    fn payloads(&self) -> Vec<Payload> {
        vec![Payload::notify(self.0, &self.1)]
    }
}

impl Cause {
    fn refused(what: &str, kind: NotifyKind) -> Self {
        Self::Protocol {
            detail: format!("the peer refused {what} with {kind}"),
        }
    }

    pub(super) fn wrong_id(id: Option<&Id>, path: Path) -> Self {
        match id {
            Some(id) => Self::WrongId {
                sent: Identity::describe(id),
                remote: path.remote,
            },
            None => Self::AuthenticationFailed { by_peer: false },
        }
    }

    fn nonsense(what: &str) -> Self {
        Self::Protocol {
            detail: format!("the peer's answer about {what} does not fit the request"),
        }
    }
}
