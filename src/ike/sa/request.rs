//! A request of ours that awaits its response, with all that handling the response takes.

use super::{FollowUp, Scope};
use crate::crypto::{Pair, PrivateKey, Secret};

use crate::ike::timers::Resend;
use crate::wire::{EspSpi, Exchange, IkeSpi, MessageId};

#[derive(Debug)]
pub struct Request {
    pub id: MessageId,
    /// The exact bytes: one message, or its fragments.
    pub messages: Vec<Vec<u8>>,
    pub purpose: Purpose,
    pub resend: Resend,
}

#[derive(Debug)]
pub enum Purpose {
    Auth(Box<AuthRequest>),
    Child(Box<ChildRequest>),
    RekeyIke(Box<IkeRekeyRequest>),
    Probe,
    /// By our inbound SPIs.
    DeleteChildren(Vec<EspSpi>),
    DeleteIke,
    /// Whether the peer has this child, by our inbound SPI.
    CrossCheck(EspSpi),
}

#[derive(Debug)]
pub struct AuthRequest {
    /// The responder's IKE_SA_INIT message and SK_p, to check its AUTH.
    pub peer_init: Vec<u8>,
    pub peer_sk_p: Secret,
    pub nonces: Pair<Vec<u8>>,
    /// What AUTH covers of IKE_INTERMEDIATE. It is empty if there was none.
    pub intermediate: Vec<u8>,
    pub child: ChildRequest,
}

#[derive(Debug)]
pub struct ChildRequest {
    pub scope: Scope,
    pub inbound_spi: EspSpi,
    pub nonce: Vec<u8>,
    pub key: Option<PrivateKey>,
    pub replaces: Option<EspSpi>,
    /// When we asked, the peer had that child or could no longer learn of it. This is not saved, so
    /// a resumed request that gets CHILD_SA_NOT_FOUND is followed by a fresh one.
    pub conclusive: bool,
    pub rival: Option<Rival<EspSpi>>,
    pub follow_up: Option<Box<FollowUp>>,
}

#[derive(Debug)]
pub struct IkeRekeyRequest {
    pub spi: IkeSpi,
    pub nonce: Vec<u8>,
    pub key: PrivateKey,
    pub rival: Option<Rival<IkeSpi>>,
    pub follow_up: Option<Box<FollowUp>>,
}

/// The SA that the peer made by rekeying the same one at the same time.
#[derive(Debug)]
pub struct Rival<Spi> {
    pub spi: Spi,
    pub lowest_nonce: Vec<u8>,
}

impl<Spi> Rival<Spi> {
    pub fn new(spi: Spi, nonces: &Pair<&[u8]>) -> Self {
        Self {
            spi,
            lowest_nonce: nonces.initiator.min(nonces.responder).to_vec(),
        }
    }

    /// The exchange with the lowest of the four nonces loses (sections 2.8.1 and 2.8.2).
    pub fn beats(&self, ours: &Pair<&[u8]>) -> bool {
        ours.initiator.min(ours.responder) < self.lowest_nonce.as_slice()
    }
}

impl Purpose {
    pub fn exchange(&self) -> Exchange {
        match self {
            _ if self.follow_up().is_some() => Exchange::IKE_FOLLOWUP_KE,
            Self::Auth(_) => Exchange::IKE_AUTH,
            Self::Child(_) | Self::RekeyIke(_) | Self::CrossCheck(_) => Exchange::CREATE_CHILD_SA,
            Self::Probe | Self::DeleteChildren(_) | Self::DeleteIke => Exchange::INFORMATIONAL,
        }
    }

    /// It is set once the request has gone on to its second exchange.
    pub fn follow_up(&self) -> Option<&FollowUp> {
        match self {
            Self::Child(request) => request.follow_up.as_deref(),
            Self::RekeyIke(request) => request.follow_up.as_deref(),
            _ => None,
        }
    }

    pub fn child(&self) -> Option<&ChildRequest> {
        match self {
            Self::Auth(auth) => Some(&auth.child),
            Self::Child(child) => Some(child),
            _ => None,
        }
    }
}
