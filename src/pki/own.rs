//! Our own certificate, with its chain and its private key.

use std::sync::Arc;

use super::{
    Certificate, Credentials, Flaw, Hashes, MAX_CHAIN_LEN, RsaPadding, SigningKey, Trust, WallTime,
};

use crate::work;

/// What reading a private key and validating its certificate costs, in pieces of [`work`].
const WORK_PER_CHECK: usize = 40;

#[derive(Debug)]
pub struct Own {
    pub certificate: Certificate,
    /// The CAs above it that a peer may lack, from the lowest up.
    pub intermediates: Vec<Certificate>,
    key: Arc<SigningKey>,
}

/// The key goes with the certificate, so it needs no comparing.
impl PartialEq for Own {
    fn eq(&self, other: &Self) -> bool {
        self.chain().eq(other.chain())
    }
}

impl Eq for Own {}

impl Own {
    /// Finds the key's certificate in a bundle of any order, or fails if it has none. Of several, as
    /// after a renewal, it takes the valid one that lasts longest.
    pub fn new(mut bundle: Vec<Certificate>, key: Arc<SigningKey>, now: WallTime) -> Option<Self> {
        let candidates = bundle.extract_if(.., |it| key.belongs_to(it));
        let certificate = candidates.max_by_key(|it| (it.check_time(now).is_ok(), it.not_after))?;
        // A root is of no use to a peer that lacks it.
        bundle.retain(|it| it.subject != it.issuer);
        let mut intermediates: Vec<Certificate> = Vec::new();
        while intermediates.len() + 1 < MAX_CHAIN_LEN
            && let Some(issuer) = (bundle.extract_if(.., |it| {
                intermediates.last().unwrap_or(&certificate).is_below(it)
            }))
            .max_by_key(|it| it.not_after)
        {
            intermediates.push(issuer);
        }
        Some(Self {
            certificate,
            intermediates,
            key,
        })
    }

    pub fn chain(&self) -> impl Iterator<Item = &Certificate> {
        [&self.certificate].into_iter().chain(&self.intermediates)
    }

    pub fn check_time(&self, now: WallTime) -> Result<(), Flaw> {
        self.chain().try_for_each(|it| it.check_time(now))
    }

    pub fn expires(&self) -> WallTime {
        (self.intermediates.iter()).fold(self.certificate.not_after, |first, it| {
            first.min(it.not_after)
        })
    }
}

impl Credentials {
    pub fn new(own: Arc<Own>, padding: RsaPadding, trust: Trust, now: WallTime) -> Self {
        work::announce(WORK_PER_CHECK);
        let own_verdict = trust.authorities().map_or(Ok(()), |it| {
            it.validate(&own.certificate, &own.intermediates, now)
                .map(drop)
        });
        Self {
            own,
            padding,
            trust,
            own_verdict,
        }
    }

    /// Why any peer has to refuse our certificate.
    pub fn check_own(&self, now: WallTime) -> Result<(), Flaw> {
        match self.own_verdict {
            Err(Flaw::Revoked) => Err(Flaw::Revoked),
            _ => self.own.check_time(now),
        }
    }
    /// Returns the data of our AUTH payload.
    pub fn sign(&self, octets: &[u8], hashes: Hashes) -> Result<Vec<u8>, Flaw> {
        self.own.key.sign(octets, hashes, self.padding)
    }
}
