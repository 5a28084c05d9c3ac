//! The SK and SKF payloads (RFC 7296 section 3.14, RFC 5282, RFC 7383 section 2.5).

use aws_lc_rs::aead::{self, Aad, LessSafeKey, Nonce, UnboundKey};
use aws_lc_rs::cipher::{
    self, DecryptingKey, DecryptionContext, EncryptingKey, EncryptionContext, UnboundCipherKey,
};
use subtle::ConstantTimeEq;

use super::{Cipher, Integrity, Protection, Random, SaKeys};
use crate::wire::{Encrypted, Fragment, Header, Message, Payload};

/// The most that sealing adds to a plaintext: IV, padding and checksum.
pub const MAX_OVERHEAD: usize = 16 + 16 + 32;
const TAG_LEN: usize = 16;

/// The source of IVs. But for CBC they are a counter that each process starts at random, so that no restart
/// can repeat one under a saved key.
pub struct Ivs(u64);

impl Ivs {
    pub fn new(random: &mut dyn Random) -> Self {
        Self(random.u64())
    }

    pub fn next(&mut self, protection: Protection, random: &mut dyn Random) -> Vec<u8> {
        if protection.cipher().is_aead() {
            self.0 = self.0.wrapping_add(1);
            self.0.to_be_bytes().to_vec()
        } else {
            random.bytes(protection.layout().iv)
        }
    }
}

/// Payloads, or one fragment of them, before sealing or after opening.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Plaintext {
    /// The type of the first payload.
    pub first: u8,
    pub fragment: Option<Fragment>,
    pub bytes: Vec<u8>,
}

impl Plaintext {
    pub fn of(payloads: &[Payload]) -> Self {
        let mut bytes = Vec::with_capacity(512);
        Self {
            first: crate::wire::encode_payloads(payloads, &mut bytes),
            fragment: None,
            bytes,
        }
    }
}

struct Layout {
    iv: usize,
    block: usize,
    checksum: usize,
}

/// A message cut at the edges of its encrypted payload's parts.
struct Parts<'a> {
    associated: &'a [u8],
    iv: &'a [u8],
    text: &'a mut [u8],
    checksum: &'a mut [u8],
}

impl Layout {
    fn cut<'a>(&self, message: &'a mut [u8], body_len: usize) -> Option<Parts<'a>> {
        let (associated, body) =
            message.split_at_mut_checked(message.len().checked_sub(body_len)?)?;
        let (iv, rest) = body.split_at_mut_checked(self.iv)?;
        let (text, checksum) = rest.split_at_mut_checked(rest.len().checked_sub(self.checksum)?)?;
        Some(Parts {
            associated,
            iv,
            text,
            checksum,
        })
    }
}

impl Parts<'_> {
    fn aead(
        &mut self,
        algorithm: &'static aead::Algorithm,
        keys: &SaKeys,
        seal: bool,
    ) -> Option<()> {
        let (key, salt) = keys.cipher.expose().split_last_chunk::<4>()?;
        let key = LessSafeKey::new(UnboundKey::new(algorithm, key).ok()?);
        let nonce = Nonce::try_assume_unique_for_key(&[salt, self.iv].concat()).ok()?;
        let associated = Aad::from(self.associated);
        if seal {
            let tag = key
                .seal_in_place_separate_tag(nonce, associated, self.text)
                .ok()?;
            self.checksum.copy_from_slice(tag.as_ref());
            return Some(());
        }
        key.open_in_place_separate_tag(nonce, associated, self.checksum, self.text)
            .ok()
            .map(drop)
    }

    fn cbc(
        &mut self,
        aes: &'static cipher::Algorithm,
        integrity: Integrity,
        keys: &SaKeys,
        seal: bool,
    ) -> Option<()> {
        let key = || UnboundCipherKey::new(aes, keys.cipher.expose()).ok();
        let iv = || self.iv.try_into().ok();
        if seal {
            EncryptingKey::cbc(key()?)
                .ok()?
                .less_safe_encrypt(self.text, EncryptionContext::Iv128(iv()?))
                .ok()?;
        }
        let mac = integrity.prf().compute(
            keys.integrity.expose(),
            &[self.associated, self.iv, self.text],
        );
        let mac = mac.expose().get(..self.checksum.len())?;
        if seal {
            self.checksum.copy_from_slice(mac);
            return Some(());
        }
        bool::from(mac.ct_eq(self.checksum)).then_some(())?;
        DecryptingKey::cbc(key()?)
            .ok()?
            .decrypt(self.text, DecryptionContext::Iv128(iv()?))
            .ok()
            .map(drop)
    }

    fn transform(&mut self, protection: Protection, keys: &SaKeys, seal: bool) -> Option<()> {
        match protection.cipher() {
            Cipher::Aes256Gcm => self.aead(&aead::AES_256_GCM, keys, seal),
            Cipher::Aes128Gcm => self.aead(&aead::AES_128_GCM, keys, seal),
            Cipher::ChaCha20Poly1305 => self.aead(&aead::CHACHA20_POLY1305, keys, seal),
            Cipher::Aes256Cbc => self.cbc(&cipher::AES_256, protection.integrity()?, keys, seal),
            Cipher::Aes128Cbc => self.cbc(&cipher::AES_128, protection.integrity()?, keys, seal),
        }
    }
}

impl Protection {
    fn layout(self) -> Layout {
        match self.integrity() {
            None => Layout {
                iv: 8,
                block: 1,
                checksum: TAG_LEN,
            },
            Some(integrity) => Layout {
                iv: 16,
                block: 16,
                checksum: integrity.checksum_len(),
            },
        }
    }

    /// The whole message. `None` if the keys or the IV are not of this protection's lengths.
    pub fn seal(
        self,
        keys: &SaKeys,
        iv: &[u8],
        header: Header,
        plain: &Plaintext,
    ) -> Option<Vec<u8>> {
        let layout = self.layout();
        (iv.len() == layout.iv).then_some(())?;
        let padding =
            (plain.bytes.len() + 1).next_multiple_of(layout.block) - plain.bytes.len() - 1;
        let mut body = [iv, &plain.bytes].concat();
        body.resize(body.len() + padding, 0);
        body.push(padding as u8);
        body.resize(body.len() + layout.checksum, 0);
        let body_len = body.len();
        let payload = Payload::Encrypted(Encrypted {
            first: plain.first,
            fragment: plain.fragment,
            body,
        });
        let mut message = Message {
            header,
            payloads: vec![payload],
        }
        .encode();
        layout
            .cut(&mut message, body_len)?
            .transform(self, keys, true)?;
        message.shrink_to_fit();
        Some(message)
    }

    /// Verifies and decrypts `payload`, which is the last one of `message`.
    pub fn open(self, keys: &SaKeys, message: &[u8], payload: &Encrypted) -> Option<Plaintext> {
        let mut message = message.to_vec();
        let mut parts = self.layout().cut(&mut message, payload.body.len())?;
        parts.transform(self, keys, false)?;
        let (padding, padded) = parts.text.split_last()?;
        let bytes = padded
            .get(..padded.len().checked_sub(usize::from(*padding))?)?
            .to_vec();
        Some(Plaintext {
            first: payload.first,
            fragment: payload.fragment,
            bytes,
        })
    }
}
