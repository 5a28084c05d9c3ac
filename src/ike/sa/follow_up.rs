//! What each end keeps between a CREATE_CHILD_SA that chose ML-KEM and its IKE_FOLLOWUP_KE (RFC 9370
//! section 2.2.4). No SA exists until the second exchange has ended.

use crate::crypto::{Kem, KemKey, Secret};
use crate::ike::Time;
use crate::ike::message::Contents;

/// The initiator's part.
#[derive(Debug)]
pub struct FollowUp {
    /// The response to CREATE_CHILD_SA, which is acted on once the last secret is known.
    pub response: Contents,
    pub key: KemKey,
}

/// The responder's part.
#[derive(Debug)]
pub struct Promise {
    /// The CREATE_CHILD_SA request, which is judged again when the SA is made.
    pub request: Contents,
    /// What we answered. The link that the peer has to quote is our nonce.
    pub answer: Contents,
    pub kem: Kem,
    /// The secret of the group's key exchange.
    pub shared: Secret,
    pub since: Time,
}
