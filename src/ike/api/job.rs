//! Signing and verifying for an end that has not proved who it is. Any thread can do that work, so that
//! it holds up no tunnel.

use std::sync::Arc;

use super::{Identity, JournalId};
use crate::pki::{Credentials, Flaw, Hashes, WallTime};
use crate::wire::{Auth, Id, IkeSpi};

/// What a peer's IKE_AUTH message offers as proof of who it is.
#[derive(Debug)]
pub struct Evidence {
    pub id: Id,
    pub auth: Auth,
    /// Its CERT payloads.
    pub chain: Vec<Vec<u8>>,
    /// What its AUTH has to cover.
    pub octets: Vec<u8>,
}

/// What a peer has proved with a certificate.
#[derive(Debug)]
pub struct Certified {
    pub id: Identity,
    /// It is judged again whenever the CAs, the revocation lists or the pinned certificates change.
    pub chain: Vec<Vec<u8>>,
    /// When the first certificate on its path expires.
    pub expires: WallTime,
    /// Why it is no longer trusted.
    pub flaw: Option<Flaw>,
}

/// Our own AUTH, before it is signed.
#[derive(Debug)]
pub struct Unsigned {
    pub credentials: Arc<Credentials>,
    pub octets: Vec<u8>,
    pub hashes: Hashes,
}

#[derive(Debug)]
pub struct Signed {
    pub credentials: Arc<Credentials>,
    pub auth: Result<Vec<u8>, Flaw>,
}

/// A peer that a caller may turn out to be.
#[derive(Debug)]
pub struct Candidate {
    pub peer: JournalId,
    pub expected: Identity,
    pub answer: Unsigned,
}

/// Each names its handshake by our SPI.
#[derive(Debug)]
pub enum Job {
    Sign(IkeSpi, Unsigned),
    /// Finds the first candidate that the caller proves to be, and only then signs the answer.
    Check(IkeSpi, Box<Evidence>, Vec<Candidate>, WallTime),
}

#[derive(Debug)]
pub enum Computed {
    Signed(IkeSpi, Signed),
    Believed(IkeSpi, JournalId, Box<Certified>, Signed),
    /// With what each candidate has against the caller.
    Disbelieved(IkeSpi, Vec<(JournalId, Flaw)>),
}

impl Evidence {
    /// The certificate must have both the ID that was sent and the one that is `expected`. They may
    /// differ, as when a peer sends its distinguished name and is known by its address.
    pub fn check(
        &self,
        expected: &Identity,
        credentials: &Credentials,
        now: WallTime,
    ) -> Result<Certified, Flaw> {
        match self.auth.method {
            Auth::SIGNATURE => {}
            Auth::SHARED_KEY => return Err(Flaw::Unused),
            _ => return Err(Flaw::UsedWeakly),
        }
        // A peer need not send a certificate that we have.
        let pinned = credentials
            .trust
            .pinned()
            .iter()
            .filter(|_| self.chain.is_empty());
        let mut signers = pinned.filter(|it| it.verify(&self.octets, &self.auth.data).is_ok());
        let chain = signers
            .next()
            .map_or_else(|| self.chain.clone(), |it| vec![it.der.to_vec()]);
        let (certificate, expires) = credentials.trust.validate(&chain, now)?;
        let id = Identity::from_wire(&self.id).filter(|it| !it.is_pattern());
        let id = id.ok_or_else(|| {
            Flaw::Other(format!(
                "it cannot prove the ID {}",
                Identity::describe(&self.id)
            ))
        })?;
        id.check_in(&certificate)?;
        expected.check_in(&certificate)?;
        certificate.verify(&self.octets, &self.auth.data)?;
        Ok(Certified {
            id,
            chain,
            expires,
            flaw: None,
        })
    }
}

impl Unsigned {
    fn sign(self) -> Signed {
        Signed {
            auth: self.credentials.sign(&self.octets, self.hashes),
            credentials: self.credentials,
        }
    }
}

impl Job {
    pub fn run(self) -> Computed {
        let (spi, evidence, candidates, now) = match self {
            Self::Sign(spi, unsigned) => return Computed::Signed(spi, unsigned.sign()),
            Self::Check(spi, evidence, candidates, now) => (spi, evidence, candidates, now),
        };
        let mut flaws = Vec::new();
        for Candidate {
            peer,
            expected,
            answer,
        } in candidates
        {
            match evidence.check(&expected, &answer.credentials, now) {
                Ok(certified) => {
                    return Computed::Believed(spi, peer, Box::new(certified), answer.sign());
                }
                Err(flaw) => flaws.push((peer, flaw)),
            }
        }
        Computed::Disbelieved(spi, flaws)
    }
}
