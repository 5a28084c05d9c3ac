//! The AUTH value of the method "Digital Signature": an algorithm's identifier, then a signature (RFC 7427).

use std::fmt;

use aws_lc_rs::encoding::AsDer;
use aws_lc_rs::rand::SystemRandom;
use aws_lc_rs::signature::{self as lc, EcdsaKeyPair, Ed25519KeyPair, KeyPair, RsaKeyPair};
use rustls_pki_types::{AlgorithmIdentifier, SignatureVerificationAlgorithm, alg_id};
use serde::{Deserialize, Serialize};
use webpki::aws_lc_rs as verifiers;
use x509_cert::der::asn1::{AnyRef, ContextSpecific};
use x509_cert::der::oid::ObjectIdentifier;
use x509_cert::der::oid::db::{rfc5912, rfc8410};
use x509_cert::der::{Decode, Encode, Tag};
use x509_cert::spki::AlgorithmIdentifierRef;

use super::{Certificate, Flaw};

// IANA's numbers of the hashes. Ed25519 hashes by itself, which counts as "Identity" (RFC 8420).
const SHA256: u16 = 2;
const SHA384: u16 = 3;
const SHA512: u16 = 4;
const IDENTITY: u16 = 5;
const HASHES: [u16; 4] = [SHA256, SHA384, SHA512, IDENTITY];

/// The hashes that an end has announced in SIGNATURE_HASH_ALGORITHMS, among those that ikeep has.
#[derive(Debug, Default, Clone, Copy)]
pub struct Hashes(u8);

#[derive(Debug, Default, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum RsaPadding {
    #[default]
    Pss,
    Pkcs1,
}

pub enum SigningKey {
    Rsa(RsaKeyPair),
    /// With the hash that goes with its curve.
    Ecdsa(EcdsaKeyPair, u16),
    Ed25519(Ed25519KeyPair),
}

impl Hashes {
    /// The data of our own notification.
    pub fn announcement() -> Vec<u8> {
        HASHES.iter().flat_map(|it| it.to_be_bytes()).collect()
    }

    pub fn read(data: &[u8]) -> Self {
        let numbers = data.as_chunks().0.iter().copied().map(u16::from_be_bytes);
        Self((numbers.filter(|it| HASHES.contains(it))).fold(0, |bits, it| bits | 1 << it))
    }

    fn has(self, hash: u16) -> bool {
        self.0 & 1 << hash != 0
    }
}

impl fmt::Debug for SigningKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("<private key>")
    }
}

impl SigningKey {
    /// Reads PKCS#8, PKCS#1 or SEC1. A file in DER does not say which it is.
    pub fn from_der(der: &[u8]) -> Option<Self> {
        let curves = [
            (&lc::ECDSA_P256_SHA256_ASN1_SIGNING, SHA256),
            (&lc::ECDSA_P384_SHA384_ASN1_SIGNING, SHA384),
            (&lc::ECDSA_P521_SHA512_ASN1_SIGNING, SHA512),
        ];
        let on_curve = |(curve, hash)| {
            Some(Self::Ecdsa(
                EcdsaKeyPair::from_private_key_der(curve, der).ok()?,
                hash,
            ))
        };
        let rsa = RsaKeyPair::from_pkcs8(der).or_else(|_| RsaKeyPair::from_der(der));
        (rsa.ok().map(Self::Rsa))
            .or_else(|| curves.into_iter().find_map(on_curve))
            .or_else(|| Ed25519KeyPair::from_pkcs8(der).ok().map(Self::Ed25519))
    }

    pub(super) fn belongs_to(&self, certificate: &Certificate) -> bool {
        let public: Result<aws_lc_rs::encoding::PublicKeyX509Der, _> = match self {
            Self::Rsa(key) => key.public_key().as_der(),
            Self::Ecdsa(key, _) => key.public_key().as_der(),
            Self::Ed25519(key) => key.public_key().as_der(),
        };
        public.is_ok_and(|it| *it.as_ref() == certificate.public_key)
    }

    /// Returns the data of the AUTH payload.
    pub(super) fn sign(
        &self,
        octets: &[u8],
        hashes: Hashes,
        padding: RsaPadding,
    ) -> Result<Vec<u8>, Flaw> {
        let is_usable = |hash: &u16| {
            hashes.has(*hash)
                && match self {
                    Self::Rsa(_) => *hash != IDENTITY,
                    Self::Ecdsa(_, own) => hash == own,
                    Self::Ed25519(_) => *hash == IDENTITY,
                }
        };
        let hash = HASHES.into_iter().find(is_usable).ok_or(Flaw::NoHash)?;
        let auth = self
            .sign_with(octets, hash, padding)
            .and_then(|(algorithm, signature)| {
                let algorithm = AnyRef::new(Tag::Sequence, &algorithm).ok()?.to_der().ok()?;
                Some(
                    [
                        &[algorithm.len().try_into().ok()?],
                        &algorithm[..],
                        &signature,
                    ]
                    .concat(),
                )
            });
        auth.ok_or_else(|| Flaw::Other("its key fails to sign".into()))
    }

    fn sign_with(
        &self,
        octets: &[u8],
        hash: u16,
        padding: RsaPadding,
    ) -> Option<(AlgorithmIdentifier, Vec<u8>)> {
        let random = SystemRandom::new();
        Some(match self {
            Self::Rsa(key) => {
                let (algorithm, encoding): (_, &dyn lc::RsaEncoding) = match (padding, hash) {
                    (RsaPadding::Pss, SHA256) => (alg_id::RSA_PSS_SHA256, &lc::RSA_PSS_SHA256),
                    (RsaPadding::Pss, SHA384) => (alg_id::RSA_PSS_SHA384, &lc::RSA_PSS_SHA384),
                    (RsaPadding::Pss, _) => (alg_id::RSA_PSS_SHA512, &lc::RSA_PSS_SHA512),
                    (RsaPadding::Pkcs1, SHA256) => {
                        (alg_id::RSA_PKCS1_SHA256, &lc::RSA_PKCS1_SHA256)
                    }
                    (RsaPadding::Pkcs1, SHA384) => {
                        (alg_id::RSA_PKCS1_SHA384, &lc::RSA_PKCS1_SHA384)
                    }
                    (RsaPadding::Pkcs1, _) => (alg_id::RSA_PKCS1_SHA512, &lc::RSA_PKCS1_SHA512),
                };
                let mut signature = vec![0; key.public_modulus_len()];
                key.sign(encoding, &random, octets, &mut signature).ok()?;
                (algorithm, signature)
            }
            Self::Ecdsa(key, _) => {
                let algorithm = match hash {
                    SHA256 => alg_id::ECDSA_SHA256,
                    SHA384 => alg_id::ECDSA_SHA384,
                    _ => alg_id::ECDSA_SHA512,
                };
                (algorithm, key.sign(&random, octets).ok()?.as_ref().to_vec())
            }
            Self::Ed25519(key) => (
                alg_id::ED25519,
                key.try_sign(octets).ok()?.as_ref().to_vec(),
            ),
        })
    }
}

type Verifier = &'static dyn SignatureVerificationAlgorithm;

/// Every algorithm that may sign a certificate or a revocation list. None has SHA-1.
pub(super) static FOR_CERTIFICATES: [Verifier; 19] = [
    verifiers::ECDSA_P256_SHA256,
    verifiers::ECDSA_P256_SHA384,
    verifiers::ECDSA_P256_SHA512,
    verifiers::ECDSA_P384_SHA256,
    verifiers::ECDSA_P384_SHA384,
    verifiers::ECDSA_P384_SHA512,
    verifiers::ECDSA_P521_SHA256,
    verifiers::ECDSA_P521_SHA384,
    verifiers::ECDSA_P521_SHA512,
    verifiers::ED25519,
    verifiers::RSA_PKCS1_2048_8192_SHA256,
    verifiers::RSA_PKCS1_2048_8192_SHA384,
    verifiers::RSA_PKCS1_2048_8192_SHA512,
    verifiers::RSA_PKCS1_2048_8192_SHA256_ABSENT_PARAMS,
    verifiers::RSA_PKCS1_2048_8192_SHA384_ABSENT_PARAMS,
    verifiers::RSA_PKCS1_2048_8192_SHA512_ABSENT_PARAMS,
    verifiers::RSA_PSS_2048_8192_SHA256_LEGACY_KEY,
    verifiers::RSA_PSS_2048_8192_SHA384_LEGACY_KEY,
    verifiers::RSA_PSS_2048_8192_SHA512_LEGACY_KEY,
];

/// The hash is the first of PSS's parameters. The others can be spelled in several ways, and a
/// signature fails anyway unless it has the same hash for its mask and a salt as long as that.
fn pss_hash(algorithm: AlgorithmIdentifierRef<'_>) -> Option<ObjectIdentifier> {
    let parameters: Vec<ContextSpecific<AnyRef>> = algorithm.parameters?.decode_as().ok()?;
    let hash = parameters.iter().find(|it| it.tag_number.0 == 0)?;
    Some(hash.value.decode_as::<AlgorithmIdentifierRef>().ok()?.oid)
}

/// The usual spelling of an identifier, if it is that of an algorithm that ikeep takes.
fn usual_form(algorithm: &[u8]) -> Option<AlgorithmIdentifier> {
    let algorithm = AlgorithmIdentifierRef::from_der(algorithm).ok()?;
    Some(match (algorithm.oid, pss_hash(algorithm)) {
        (rfc5912::ID_RSASSA_PSS, Some(rfc5912::ID_SHA_256)) => alg_id::RSA_PSS_SHA256,
        (rfc5912::ID_RSASSA_PSS, Some(rfc5912::ID_SHA_384)) => alg_id::RSA_PSS_SHA384,
        (rfc5912::ID_RSASSA_PSS, Some(rfc5912::ID_SHA_512)) => alg_id::RSA_PSS_SHA512,
        (rfc5912::SHA_256_WITH_RSA_ENCRYPTION, _) => alg_id::RSA_PKCS1_SHA256,
        (rfc5912::SHA_384_WITH_RSA_ENCRYPTION, _) => alg_id::RSA_PKCS1_SHA384,
        (rfc5912::SHA_512_WITH_RSA_ENCRYPTION, _) => alg_id::RSA_PKCS1_SHA512,
        (rfc5912::ECDSA_WITH_SHA_256, _) => alg_id::ECDSA_SHA256,
        (rfc5912::ECDSA_WITH_SHA_384, _) => alg_id::ECDSA_SHA384,
        (rfc5912::ECDSA_WITH_SHA_512, _) => alg_id::ECDSA_SHA512,
        (rfc8410::ID_ED_25519, _) => alg_id::ED25519,
        _ => return None,
    })
}

impl Certificate {
    /// Checks the data of an AUTH payload against this certificate's key.
    pub fn verify(&self, octets: &[u8], auth: &[u8]) -> Result<(), Flaw> {
        let (len, rest) = auth.split_first().ok_or(Flaw::BadSignature)?;
        let (algorithm, signature) = rest
            .split_at_checked((*len).into())
            .ok_or(Flaw::BadSignature)?;
        let algorithm = usual_form(algorithm).ok_or(Flaw::UsedWeakly)?;
        let key = self.public_key.as_slice().into();
        let key = webpki::RawPublicKeyEntity::try_from(&key).or(Err(Flaw::Malformed))?;
        let mut verifiers = FOR_CERTIFICATES
            .iter()
            .filter(|it| it.signature_alg_id() == algorithm);
        let is_good = verifiers.any(|it| key.verify_signature(*it, octets, signature).is_ok());
        is_good.then_some(()).ok_or(Flaw::BadSignature)
    }
}
