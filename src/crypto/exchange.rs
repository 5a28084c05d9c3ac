//! Diffie-Hellman over the seven groups. A private key is plain bytes, so that an exchange in
//! flight can be saved; that is why the NIST curves come from aws-lc-rs and not from ring.

use std::sync::{Arc, OnceLock};

use aws_lc_rs::agreement as ecdh;
use aws_lc_rs::encoding::{AsBigEndian, EcPrivateKeyBin};
use x25519_dalek as x25519;
use zeroize::Zeroizing;

use super::{Group, Random, Secret, modp};

const UNCOMPRESSED_POINT: u8 = 4;

#[derive(Debug, Clone)]
pub struct PrivateKey {
    group: Group,
    scalar: Secret,
    /// A NIST curve's key is loaded once, since that costs two multiplications.
    ecp: OnceLock<Option<Arc<ecdh::PrivateKey>>>,
}

/// A responder's whole key exchange, as a job that any thread can run.
#[derive(Debug)]
pub struct Agreement {
    pub key: PrivateKey,
    pub peer: Vec<u8>,
}

#[derive(Debug)]
pub struct Agreed {
    pub public: Vec<u8>,
    pub shared: Secret,
}

impl Group {
    /// Whether an exchange takes long enough to delay other work: a millisecond or more.
    pub fn is_slow(self) -> bool {
        !matches!(self, Self::Ecp256 | Self::Curve25519)
    }
}

impl Agreement {
    pub fn is_slow(&self) -> bool {
        self.key.group.is_slow()
    }

    /// `None` if the peer's value is not valid for the group (RFC 6989).
    pub fn run(&self) -> Option<Agreed> {
        let key = self.key.load()?;
        Some(Agreed {
            shared: key.agree(&self.peer)?,
            public: key.public()?,
        })
    }
}

impl PrivateKey {
    /// The key that was saved as this group and [`Self::scalar`].
    pub fn from_scalar(group: Group, scalar: Secret) -> Self {
        Self {
            group,
            scalar,
            ecp: OnceLock::new(),
        }
    }

    pub fn scalar(&self) -> &Secret {
        &self.scalar
    }

    /// This takes one multiplication, where loading a scalar takes two.
    fn generate_ecp256() -> Option<Self> {
        let key = ecdh::PrivateKey::generate(&ecdh::ECDH_P256).ok()?;
        let scalar: EcPrivateKeyBin = key.as_be_bytes().ok()?;
        Some(Self {
            group: Group::Ecp256,
            scalar: scalar.as_ref().into(),
            ecp: Some(Arc::new(key)).into(),
        })
    }

    pub fn generate(group: Group, random: &mut dyn Random) -> Self {
        if group == Group::Ecp256
            && !random.is_seeded()
            && let Some(key) = Self::generate_ecp256()
        {
            return key;
        }
        // MODP exponents have twice the bits of the group's strength or more (RFC 3526 section 8).
        let len = match group {
            Group::Ecp256 | Group::Curve25519 => 32,
            Group::Modp2048 => 40,
            Group::Ecp384 => 48,
            Group::Modp3072 => 56,
            Group::Modp4096 => 64,
            Group::Ecp521 => 66,
        };
        loop {
            let mut scalar = Zeroizing::new(random.bytes(len));
            if let (Group::Ecp521, Some(top)) = (group, scalar.first_mut()) {
                *top &= 1;
            }
            // Each curve's order starts with at least 32 one bits. Drawing again when the scalar
            // does too keeps it in range, and happens once in 2^32.
            if !matches!(
                scalar.as_slice(),
                [0xff, 0xff, 0xff, 0xff, ..] | [1, 0xff, 0xff, 0xff, 0xff, ..]
            ) {
                return Self {
                    group,
                    scalar: scalar.as_slice().into(),
                    ecp: OnceLock::new(),
                };
            }
        }
    }

    pub fn group(&self) -> Group {
        self.group
    }

    pub fn public(&self) -> Option<Vec<u8>> {
        self.load()?.public()
    }

    /// `None` if the peer's value is not valid for the group (RFC 6989).
    pub fn agree(&self, peer: &[u8]) -> Option<Secret> {
        self.load()?.agree(peer)
    }

    fn load(&self) -> Option<Loaded<'_>> {
        let scalar = self.scalar.expose();
        let curve = |curve| {
            let load = || ecdh::PrivateKey::from_private_key(curve, scalar).ok();
            let key = self.ecp.get_or_init(|| load().map(Arc::new));
            key.as_deref().map(Loaded::Ecp)
        };
        match self.group {
            Group::Ecp256 => curve(&ecdh::ECDH_P256),
            Group::Ecp384 => curve(&ecdh::ECDH_P384),
            Group::Ecp521 => curve(&ecdh::ECDH_P521),
            Group::Curve25519 => Some(Loaded::X25519(<[u8; 32]>::try_from(scalar).ok()?.into())),
            Group::Modp2048 => Some(Loaded::Modp(modp::power_2048, scalar)),
            Group::Modp3072 => Some(Loaded::Modp(modp::power_3072, scalar)),
            Group::Modp4096 => Some(Loaded::Modp(modp::power_4096, scalar)),
        }
    }
}

enum Loaded<'a> {
    Ecp(&'a ecdh::PrivateKey),
    X25519(x25519::StaticSecret),
    Modp(modp::Power, &'a [u8]),
}

impl Loaded<'_> {
    fn public(&self) -> Option<Vec<u8>> {
        match self {
            // IKE sends the two coordinates without SEC 1's leading byte (RFC 5903 section 7).
            Self::Ecp(key) => Some(key.compute_public_key().ok()?.as_ref().get(1..)?.to_vec()),
            Self::X25519(key) => Some(x25519::PublicKey::from(key).as_bytes().to_vec()),
            Self::Modp(power, exponent) => power(None, exponent).map(|it| it.expose().to_vec()),
        }
    }

    fn agree(&self, peer: &[u8]) -> Option<Secret> {
        match self {
            Self::Ecp(key) => {
                let point = [&[UNCOMPRESSED_POINT], peer].concat();
                let point = ecdh::UnparsedPublicKey::new(key.algorithm(), point);
                ecdh::agree(key, point, (), |shared| Ok(shared.into())).ok()
            }
            Self::X25519(key) => {
                let shared = key.diffie_hellman(&<[u8; 32]>::try_from(peer).ok()?.into());
                shared
                    .was_contributory()
                    .then(|| shared.as_bytes().as_slice().into())
            }
            Self::Modp(power, exponent) => power(Some(peer), exponent),
        }
    }
}

#[cfg(test)]
#[test]
fn a_key_that_the_library_has_made_is_the_same_once_it_is_saved() {
    // Among this many, some scalars start with a zero byte.
    for _ in 0..2000 {
        let key = PrivateKey::generate(Group::Ecp256, &mut super::OsRandom);
        let saved = PrivateKey::from_scalar(Group::Ecp256, key.scalar().clone());
        assert!(key.public().is_some() && saved.public() == key.public());
    }
}
