//! X.509 certificates and signatures as IKEv2 uses them (RFC 4945, RFC 7427). It does no I/O and reads
//! no clock. x509-cert parses, webpki validates paths, and aws-lc signs and verifies.

#![deny(clippy::indexing_slicing, clippy::unwrap_used, clippy::expect_used)]

mod certificate;
mod flaw;
pub mod name;
mod own;
mod signature;
mod trust;

use std::sync::Arc;

pub use certificate::{AltName, Certificate, WallTime};
pub use flaw::Flaw;
pub use own::Own;
pub use signature::{Hashes, RsaPadding, SigningKey};
pub use trust::{Authorities, MAX_CHAIN_BYTES, MAX_CHAIN_LEN, Trust};

/// All that a tunnel with certificates needs in place of a pre-shared key.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Credentials {
    pub own: Arc<Own>,
    pub padding: RsaPadding,
    pub trust: Trust,
    /// What the CAs that we trust say of our own certificate. The peer may have other CAs.
    pub own_verdict: Result<(), Flaw>,
}
