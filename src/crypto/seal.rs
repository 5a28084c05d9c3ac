//! The SK and SKF payloads (RFC 7296 section 3.14, RFC 5282, RFC 7383 section 2.5).

use aes::cipher::block_padding::NoPadding;
use aes::cipher::{BlockModeDecrypt, BlockModeEncrypt, KeyIvInit};
use aes::{Aes128, Aes256};
use aes_gcm::{AeadInOut, Aes128Gcm, Aes256Gcm, KeyInit};
use subtle::ConstantTimeEq;

use super::{Cipher, Protection, Random, SaKeys};
use crate::wire::{Encrypted, Fragment, Header, Message, Payload};

/// The most that sealing adds to a plaintext: IV, padding and checksum.
pub const MAX_OVERHEAD: usize = 16 + 16 + 32;
const GCM_TAG_LEN: usize = 16;

/// The source of IVs. GCM's are a counter that each process starts at random, so that no restart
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
    fn gcm<A: AeadInOut + KeyInit>(&mut self, key: &[u8], seal: bool) -> Option<()> {
        let (key, salt) = key.split_last_chunk::<4>()?;
        let aead = A::new_from_slice(key).ok()?;
        let nonce = [salt, self.iv].concat();
        let nonce = nonce.as_slice().try_into().ok()?;
        if seal {
            let tag = aead
                .encrypt_inout_detached(nonce, self.associated, self.text.into())
                .ok()?;
            self.checksum.copy_from_slice(&tag);
            return Some(());
        }
        let tag = (&*self.checksum).try_into().ok()?;
        aead.decrypt_inout_detached(nonce, self.associated, self.text.into(), tag)
            .ok()
    }

    fn cbc<E, D>(&mut self, protection: Protection, keys: &SaKeys, seal: bool) -> Option<()>
    where
        E: BlockModeEncrypt + KeyIvInit,
        D: BlockModeDecrypt + KeyIvInit,
    {
        let (key, len) = (keys.cipher.expose(), self.text.len());
        if seal {
            E::new_from_slices(key, self.iv)
                .ok()?
                .encrypt_padded::<NoPadding>(self.text, len)
                .ok()?;
        }
        let covered = [self.associated, self.iv, self.text];
        let mac = protection
            .integrity()?
            .prf()
            .compute(keys.integrity.expose(), &covered);
        let mac = mac.expose().get(..self.checksum.len())?;
        if seal {
            self.checksum.copy_from_slice(mac);
            return Some(());
        }
        bool::from(mac.ct_eq(self.checksum)).then_some(())?;
        D::new_from_slices(key, self.iv)
            .ok()?
            .decrypt_padded::<NoPadding>(self.text)
            .ok()
            .map(drop)
    }

    fn transform(&mut self, protection: Protection, keys: &SaKeys, seal: bool) -> Option<()> {
        use cbc::{Decryptor, Encryptor};
        match protection.cipher() {
            Cipher::Aes256Gcm => self.gcm::<Aes256Gcm>(keys.cipher.expose(), seal),
            Cipher::Aes128Gcm => self.gcm::<Aes128Gcm>(keys.cipher.expose(), seal),
            Cipher::Aes256Cbc => {
                self.cbc::<Encryptor<Aes256>, Decryptor<Aes256>>(protection, keys, seal)
            }
            Cipher::Aes128Cbc => {
                self.cbc::<Encryptor<Aes128>, Decryptor<Aes128>>(protection, keys, seal)
            }
        }
    }
}

impl Protection {
    fn layout(self) -> Layout {
        match self.integrity() {
            None => Layout {
                iv: 8,
                block: 1,
                checksum: GCM_TAG_LEN,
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
