//! What can be wrong with a certificate or a signature, in words for an operator.

use super::WallTime;

/// Each message reads on from "the certificate". Names in it have been made safe to print.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum Flaw {
    #[error("was not sent")]
    Missing,
    #[error("is not a well-formed X.509 certificate")]
    Malformed,
    #[error("comes in a chain of more than 5 certificates or 12 KiB")]
    TooLong,
    #[error("has an unknown issuer, {0}")]
    UnknownIssuer(Box<str>),
    #[error("was not signed by the CA that it names, {0}")]
    NotSignedBy(Box<str>),
    #[error("has an issuer that is not a CA")]
    IssuerIsNoCa,
    #[error("is a CA's, and not a gateway's")]
    IsCa,
    #[error("is of X.509 version 1, which can only be pinned")]
    Version1,
    #[error("expired at {at}, or one above it did; the clock here says {now}")]
    Expired { at: WallTime, now: WallTime },
    #[error("is not valid until {from}, or one above it is not; the clock here says {now}")]
    NotYetValid { from: WallTime, now: WallTime },
    #[error("is revoked, or one above it is")]
    Revoked,
    #[error("is no longer trusted")]
    Distrusted,
    #[error("cannot be checked, because its CA's list in `crl_file` is not signed by that CA")]
    BadRevocationList,
    #[error("is not one of those in `peer_cert_file`")]
    NotPinned,
    #[error("does not have the name {wanted}, but only {has}")]
    WrongName { wanted: String, has: String },
    #[error("has a key usage that does not allow IKE")]
    Usage,
    #[error("has an RSA key of {0} bits, and 2048 to 8192 are needed")]
    KeySize(usize),
    #[error("has a key that is not RSA, P-256, P-384, P-521 or Ed25519")]
    KeyKind,
    #[error("is signed with SHA-1 or another algorithm that ikeep refuses")]
    SignedWeakly,
    #[error(
        "is used with a signature that is not one of RFC 7427 over SHA-2, such as one over SHA-1"
    )]
    UsedWeakly,
    #[error("does not match the signature, which another key has made")]
    BadSignature,
    #[error("was not used, because the peer tried a pre-shared key")]
    Unused,
    #[error("has a kind of key for which the peer has announced no hash (RFC 7427)")]
    NoHash,
    #[error("or its ID was refused by the peer")]
    Refused,
    #[error("breaks a rule of its chain: {0}")]
    Other(String),
}

impl Flaw {
    pub fn advice(&self) -> &'static str {
        match self {
            Self::Missing => "have the peer send it always, or pin it with `peer_cert_file`",
            Self::UnknownIssuer(_) | Self::NotSignedBy(_) => {
                "put that CA into `ca_file`, and any intermediate CA after the certificate"
            }
            Self::Expired { .. } => "renew it and reload, or set the clock",
            Self::NotYetValid { .. } => "check the clock here and at the CA",
            Self::Distrusted => "have the peer use one that `ca_file` or `peer_cert_file` allows",
            Self::BadRevocationList => "fetch the CA's list again, and reload",
            Self::NotPinned => "add it to that file if it is the right one, and reload",
            Self::WrongName { .. } => "use one of its names as the ID",
            Self::UsedWeakly | Self::NoHash | Self::Unused => {
                "allow signatures of RFC 7427 with this kind of key and SHA-2 on the peer"
            }
            Self::BadSignature => "check that the peer's key belongs to its certificate",
            Self::Refused => {
                "see the peer's log, and check its CA, its clock and the ID that it expects"
            }
            _ => "have a new certificate issued",
        }
    }
}
