//! A private key from its row. NSS encrypts each secret number by itself, even without a password.

use std::num::NonZeroU32;

use aws_lc_rs::cipher::{AES_256, DecryptionContext, PaddedBlockDecryptingKey, UnboundCipherKey};
use aws_lc_rs::iv::FixedLength;
use aws_lc_rs::pbkdf2;
use sha1::{Digest, Sha1};
use x509_cert::der::asn1::{AnyRef, UintRef};
use x509_cert::der::oid::ObjectIdentifier;
use x509_cert::der::{Decode, Encode, Tag, TagNumber};
use zeroize::Zeroizing;

use super::tables::{Row, VALUE};
use crate::pki::SigningKey;

const PBES2: ObjectIdentifier = ObjectIdentifier::new_unwrap("1.2.840.113549.1.5.13");
/// NSS uses one round without a password, and 10,000 with one.
const MAX_ROUNDS: u32 = 100_000;

const KEY_TYPE: &str = "a100";
const RSA: u32 = 0;
const EC: u32 = 3;
const CURVE: &str = "a180";
/// The columns of an RSA key, in the order of PKCS#1.
const RSA_PUBLIC: [&str; 2] = ["a120", "a122"];
const RSA_SECRET: [&str; 6] = ["a123", "a124", "a125", "a126", "a127", "a128"];

type Bytes = Zeroizing<Vec<u8>>;

/// A value that is encrypted by PBES2, with PBKDF2-HMAC-SHA256 and AES-256-CBC (RFC 8018).
struct Sealed<'a> {
    salt: &'a [u8],
    rounds: NonZeroU32,
    iv: &'a [u8],
    data: &'a [u8],
}

/// The first elements of a DER sequence.
fn elements<const N: usize>(sequence: AnyRef<'_>) -> Option<[AnyRef<'_>; N]> {
    sequence.decode_as::<Vec<_>>().ok()?.first_chunk().copied()
}

impl<'a> Sealed<'a> {
    fn parse(der: &'a [u8]) -> Option<Self> {
        let [algorithm, data] = elements(AnyRef::from_der(der).ok()?)?;
        let [scheme, parameters] = elements(algorithm)?;
        (scheme.decode_as() == Ok(PBES2)).then_some(())?;
        let [derivation, cipher] = elements(parameters)?;
        let ([_, derivation], [_, iv]) = (elements(derivation)?, elements(cipher)?);
        let [salt, rounds] = elements(derivation)?;
        Some(Self {
            salt: salt.value(),
            rounds: NonZeroU32::new(rounds.decode_as().ok().filter(|it| *it <= MAX_ROUNDS)?)?,
            iv: iv.value(),
            data: data.value(),
        })
    }

    fn open(&self, secret: &[u8]) -> Option<Bytes> {
        let mut key = Zeroizing::new([0; 32]);
        pbkdf2::derive(
            pbkdf2::PBKDF2_HMAC_SHA256,
            self.rounds,
            self.salt,
            secret,
            &mut *key,
        );
        // NSS stores 14 bytes, and takes the two of their DER header for the rest of the IV.
        let iv = [&[4, 14], self.iv].concat();
        let iv = DecryptionContext::Iv128(FixedLength::from(iv.last_chunk()?));
        let cipher =
            UnboundCipherKey::new(&AES_256, &*key).and_then(PaddedBlockDecryptingKey::cbc_pkcs7);
        let mut bytes = Zeroizing::new(self.data.to_vec());
        let len = cipher.ok()?.decrypt(&mut bytes, iv).ok()?.len();
        bytes.truncate(len);
        Some(bytes)
    }
}

/// The error is a sentence about the database.
pub(super) fn read(key: &Row, password: Option<&Row>) -> Result<SigningKey, &'static str> {
    const TOO_OLD: &str = "has keys under 3DES, as older versions of NSS wrote them; export them with \
        `pk12util -o`, and import them into a new database";
    let password = password.and_then(|row| row.get("item1").zip(row.get("item2")));
    let (salt, check) =
        password.ok_or("has not been set up with `certutil -N --empty-password`")?;
    // The password would follow the salt.
    let secret = Sha1::digest(salt);
    let check = Sealed::parse(check).ok_or(TOO_OLD)?.open(&secret);
    if check.is_none_or(|it| *it != b"password-check") {
        return Err("has a password, which ikeep does not support; remove it with `certutil -W`");
    }
    let open = |column| Sealed::parse(key.get(column)?)?.open(&secret);
    let der = match key.number(KEY_TYPE) {
        Some(RSA) => RSA_SECRET
            .into_iter()
            .map(open)
            .collect::<Option<Vec<_>>>()
            .map(|it| pkcs1(key, &it)),
        Some(EC) => open(VALUE).map(|it| sec1(key, &it)),
        _ => Some(None),
    };
    (der.ok_or(TOO_OLD)?.and_then(|it| SigningKey::from_der(&it)))
        .ok_or("has a key for it that is not RSA of 2048 to 8192 bits, P-256, P-384 or P-521")
}

fn pkcs1(key: &Row, secret: &[Bytes]) -> Option<Bytes> {
    let version: &[u8] = &[0];
    let public = RSA_PUBLIC.map(|column| key.get(column));
    let numbers = [Some(version)]
        .into_iter()
        .chain(public)
        .chain(secret.iter().map(|it| Some(&it[..])));
    let numbers: Option<Vec<_>> = numbers.map(|it| UintRef::new(it?).ok()).collect();
    numbers?.to_der().ok().map(Zeroizing::new)
}

fn sec1(key: &Row, scalar: &[u8]) -> Option<Bytes> {
    let parameters = Tag::ContextSpecific {
        constructed: true,
        number: TagNumber(0),
    };
    let fields = [
        (Tag::Integer, &[1][..]),
        (Tag::OctetString, scalar),
        (parameters, key.get(CURVE)?),
    ];
    let fields: Result<Vec<_>, _> = fields
        .into_iter()
        .map(|(tag, value)| AnyRef::new(tag, value))
        .collect();
    fields.ok()?.to_der().ok().map(Zeroizing::new)
}
