//! The algorithms that ikeep has. Each is an enum that the implementations match in full, so none
//! can be negotiated and then be missing.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::wire::{Attributes, Transform, TransformKind};

pub trait Algorithm: Copy + Eq + 'static {
    /// Every one, in ikeep's order of preference.
    const ALL: &[Self];
    const KIND: TransformKind;

    /// Its spelling in a proposal such as `aes256gcm16-prfsha512-ecp256`.
    fn name(self) -> &'static str;

    fn transform(self) -> Transform;

    /// IANA's number.
    fn id(self) -> u16 {
        self.transform().id
    }

    /// It finds only algorithms that have no key length.
    fn from_id(id: u16) -> Option<Self> {
        Self::from_transform(&Transform::new(Self::KIND, id))
    }

    fn from_name(name: &str) -> Option<Self> {
        Self::ALL
            .iter()
            .copied()
            .find(|it| it.name().eq_ignore_ascii_case(name))
    }

    fn from_transform(transform: &Transform) -> Option<Self> {
        Self::ALL
            .iter()
            .copied()
            .find(|it| it.transform() == *transform)
    }
}

macro_rules! algorithms {
    ($type:ident, $kind:ident: $($variant:ident = ($name:literal, $id:literal, $attributes:expr),)*) => {
        #[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
        pub enum $type {
            $($variant,)*
        }

        impl Algorithm for $type {
            const ALL: &[Self] = &[$(Self::$variant,)*];
            const KIND: TransformKind = TransformKind::$kind;

            fn name(self) -> &'static str {
                match self {
                    $(Self::$variant => $name,)*
                }
            }

            fn transform(self) -> Transform {
                let (id, attributes) = match self {
                    $(Self::$variant => ($id, $attributes),)*
                };
                Transform { kind: Self::KIND, id, attributes }
            }
        }

        impl fmt::Display for $type {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str(self.name())
            }
        }
    };
}

algorithms! { Cipher, CIPHER:
    Aes256Gcm = ("aes256gcm16", 20, Attributes::KeyBits(256)),
    Aes128Gcm = ("aes128gcm16", 20, Attributes::KeyBits(128)),
    Aes256Cbc = ("aes256", 12, Attributes::KeyBits(256)),
    Aes128Cbc = ("aes128", 12, Attributes::KeyBits(128)),
    ChaCha20Poly1305 = ("chacha20poly1305", 28, Attributes::None),
}

algorithms! { Integrity, INTEGRITY:
    Sha512 = ("sha512", 14, Attributes::None),
    Sha384 = ("sha384", 13, Attributes::None),
    Sha256 = ("sha256", 12, Attributes::None),
}

algorithms! { Prf, PRF:
    Sha256 = ("prfsha256", 5, Attributes::None),
    Sha512 = ("prfsha512", 7, Attributes::None),
    Sha384 = ("prfsha384", 6, Attributes::None),
}

algorithms! { Group, GROUP:
    Ecp256 = ("ecp256", 19, Attributes::None),
    Curve25519 = ("curve25519", 31, Attributes::None),
    Ecp384 = ("ecp384", 20, Attributes::None),
    Ecp521 = ("ecp521", 21, Attributes::None),
    Modp2048 = ("modp2048", 14, Attributes::None),
    Modp3072 = ("modp3072", 15, Attributes::None),
    Modp4096 = ("modp4096", 16, Attributes::None),
}

algorithms! { Kem, KEM:
    MlKem768 = ("ke1_mlkem768", 36, Attributes::None),
    MlKem1024 = ("ke1_mlkem1024", 37, Attributes::None),
}

impl Cipher {
    pub fn is_aead(self) -> bool {
        !matches!(self, Self::Aes256Cbc | Self::Aes128Cbc)
    }

    /// Bytes of key material, which but for CBC end in four of salt (RFC 4106, RFC 5282, RFC 7634).
    pub fn key_len(self) -> usize {
        match self {
            Self::Aes256Gcm | Self::ChaCha20Poly1305 => 36,
            Self::Aes128Gcm => 20,
            Self::Aes256Cbc => 32,
            Self::Aes128Cbc => 16,
        }
    }
}

impl Integrity {
    /// The PRF of the same hash. The checksum is its output cut in half (RFC 4868).
    pub fn prf(self) -> Prf {
        match self {
            Self::Sha256 => Prf::Sha256,
            Self::Sha384 => Prf::Sha384,
            Self::Sha512 => Prf::Sha512,
        }
    }

    pub fn key_len(self) -> usize {
        self.prf().output_len()
    }

    pub fn checksum_len(self) -> usize {
        self.key_len() / 2
    }
}

impl Prf {
    pub fn output_len(self) -> usize {
        match self {
            Self::Sha256 => 32,
            Self::Sha384 => 48,
            Self::Sha512 => 64,
        }
    }
}

/// A cipher with the integrity algorithm that it needs: one for CBC, and none for the others.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Protection {
    cipher: Cipher,
    integrity: Option<Integrity>,
}

impl Protection {
    pub fn new(cipher: Cipher, integrity: Option<Integrity>) -> Option<Self> {
        (cipher.is_aead() == integrity.is_none()).then_some(Self { cipher, integrity })
    }

    pub fn cipher(self) -> Cipher {
        self.cipher
    }

    pub fn integrity(self) -> Option<Integrity> {
        self.integrity
    }

    pub fn integrity_key_len(self) -> usize {
        self.integrity.map_or(0, Integrity::key_len)
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct IkeSuite {
    pub protection: Protection,
    pub prf: Prf,
    pub group: Group,
    /// The key exchange that followed the group's, which makes the SA a hybrid one (RFC 9370).
    pub kem: Option<Kem>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct EspSuite {
    pub protection: Protection,
    /// The group of the child's own key exchange (PFS), if it had one.
    pub group: Option<Group>,
    pub kem: Option<Kem>,
    pub esn: bool,
}

impl fmt::Display for Protection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.cipher)?;
        self.integrity
            .map_or(Ok(()), |integrity| write!(f, "-{integrity}"))
    }
}

impl fmt::Display for IkeSuite {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}-{}-{}", self.protection, self.prf, self.group)?;
        self.kem.map_or(Ok(()), |kem| write!(f, "-{kem}"))
    }
}

impl fmt::Display for EspSuite {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.protection)?;
        self.group.map_or(Ok(()), |group| write!(f, "-{group}"))?;
        self.kem.map_or(Ok(()), |kem| write!(f, "-{kem}"))?;
        f.write_str(if self.esn { "-esn" } else { "" })
    }
}
