//! ML-KEM (FIPS 203). The initiator makes a key, and the responder encapsulates a secret for it.
//!
//! aws-lc takes no seed for either step, so both draw from its own generator.

use aws_lc_rs::kem::{self, DecapsulationKey, EncapsulationKey};

use super::{Agreed, Kem, Secret};

/// The initiator's private key. It is plain bytes, so that an exchange in flight can be saved.
#[derive(Debug, Clone)]
pub struct KemKey {
    pub kem: Kem,
    pub private: Secret,
}

impl Kem {
    fn algorithm(self) -> &'static kem::Algorithm {
        match self {
            Self::MlKem768 => &kem::ML_KEM_768,
            Self::MlKem1024 => &kem::ML_KEM_1024,
        }
    }

    /// Returns a new private key and its public key.
    pub fn generate(self) -> Option<(KemKey, Vec<u8>)> {
        let key = DecapsulationKey::generate(self.algorithm()).ok()?;
        let public = key.encapsulation_key().ok()?.key_bytes().ok()?;
        let private = key.key_bytes().ok()?.as_ref().into();
        Some((KemKey { kem: self, private }, public.as_ref().to_vec()))
    }

    /// The responder's side, with the ciphertext as its public value. It fails if the key is not valid.
    pub fn encapsulate(self, public: &[u8]) -> Option<Agreed> {
        let key = EncapsulationKey::new(self.algorithm(), public).ok()?;
        let (ciphertext, shared) = key.encapsulate().ok()?;
        Some(Agreed {
            public: ciphertext.as_ref().to_vec(),
            shared: shared.as_ref().into(),
        })
    }
}

impl KemKey {
    /// It fails if the ciphertext has the wrong length. Any other damage only gives another secret.
    pub fn decapsulate(&self, ciphertext: &[u8]) -> Option<Secret> {
        let key = DecapsulationKey::new(self.kem.algorithm(), self.private.expose()).ok()?;
        Some(key.decapsulate(ciphertext.into()).ok()?.as_ref().into())
    }
}
