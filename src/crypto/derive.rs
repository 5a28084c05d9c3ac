//! The PRF, and all that is derived with it (RFC 7296 sections 2.13 to 2.18).

use hmac::{Hmac, KeyInit, Mac};
use sha1::{Digest, Sha1};
use sha2::{Sha256, Sha384, Sha512};
use zeroize::Zeroize;

use super::{IkeSuite, Prf, Protection, Secret};

/// The keys that protect one direction of an IKE or ESP SA.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct SaKeys {
    /// For GCM, the key and then four bytes of salt.
    pub cipher: Secret,
    /// Empty for GCM.
    pub integrity: Secret,
}

/// Something that each end of an exchange has one of.
#[derive(Debug, Clone)]
pub struct Pair<T> {
    pub initiator: T,
    pub responder: T,
}

impl<T> Pair<T> {
    pub fn from_ours(initiator: bool, ours: T, theirs: T) -> Self {
        let (initiator, responder) = if initiator {
            (ours, theirs)
        } else {
            (theirs, ours)
        };
        Self {
            initiator,
            responder,
        }
    }

    /// Ours, then theirs.
    pub fn into_ours(self, initiator: bool) -> (T, T) {
        let Self {
            initiator: first,
            responder: second,
        } = self;
        if initiator {
            (first, second)
        } else {
            (second, first)
        }
    }
}

impl Pair<Vec<u8>> {
    pub fn borrowed(&self) -> Pair<&[u8]> {
        Pair {
            initiator: &self.initiator,
            responder: &self.responder,
        }
    }
}

pub struct IkeKeys {
    pub sk_d: Secret,
    /// By sender.
    pub traffic: Pair<SaKeys>,
    pub sk_p: Pair<Secret>,
}

/// Chains HMAC blocks until there are `len` bytes. With `counted` it is prf+.
fn expand<M: Mac + KeyInit + Clone>(
    key: &[u8],
    parts: &[&[u8]],
    len: usize,
    counted: bool,
) -> Secret {
    let keyed = <M as KeyInit>::new_from_slice(key).expect("HMAC takes a key of any length");
    // Room for the last block whole: growing would leave a copy behind.
    let mut out = Vec::with_capacity(len + M::output_size());
    for counter in (1..=u8::MAX).take(len.div_ceil(M::output_size())) {
        let mut mac = keyed.clone();
        mac.update(out.rchunks(M::output_size()).next().unwrap_or_default());
        parts.iter().for_each(|part| mac.update(part));
        if counted {
            mac.update(&[counter]);
        }
        let mut block = mac.finalize().into_bytes();
        out.extend_from_slice(&block);
        block.as_mut_slice().zeroize();
    }
    out.truncate(len);
    out.into()
}

/// Hands out consecutive keys from a run of key material.
fn cutter(material: &Secret) -> impl FnMut(usize) -> Secret {
    let mut rest = material.expose();
    move |len| rest.split_off(..len).unwrap_or_default().into()
}

/// The secret of the first key exchange, the nonces, and the secrets of any further ones (RFC 9370
/// section 2.2.4).
fn seed<'a>(nonces: &Pair<&'a [u8]>, shared: &'a [Secret]) -> Vec<&'a [u8]> {
    let mut secrets = shared.iter().map(Secret::expose);
    let start = [
        secrets.next().unwrap_or_default(),
        nonces.initiator,
        nonces.responder,
    ];
    start.into_iter().chain(secrets).collect()
}

impl Prf {
    fn expand(self, key: &[u8], parts: &[&[u8]], len: usize, counted: bool) -> Secret {
        match self {
            Self::Sha256 => expand::<Hmac<Sha256>>(key, parts, len, counted),
            Self::Sha384 => expand::<Hmac<Sha384>>(key, parts, len, counted),
            Self::Sha512 => expand::<Hmac<Sha512>>(key, parts, len, counted),
        }
    }

    /// prf(key, the parts joined).
    pub fn compute(self, key: &[u8], parts: &[&[u8]]) -> Secret {
        self.expand(key, parts, self.output_len(), false)
    }

    /// The first `len` bytes of prf+(key, the parts joined).
    pub fn plus(self, key: &[u8], parts: &[&[u8]], len: usize) -> Secret {
        self.expand(key, parts, len, true)
    }

    pub fn skeyseed(self, nonces: &Pair<&[u8]>, shared: &Secret) -> Secret {
        self.compute(
            &[nonces.initiator, nonces.responder].concat(),
            &[shared.expose()],
        )
    }

    /// `self` is the old IKE SA's PRF (section 2.18).
    pub fn rekeyed_skeyseed(
        self,
        sk_d: &Secret,
        nonces: &Pair<&[u8]>,
        shared: &[Secret],
    ) -> Secret {
        self.compute(sk_d.expose(), &seed(nonces, shared))
    }

    /// The key material of an IKE SA (section 2.14).
    pub fn ike_material(
        self,
        skeyseed: &Secret,
        nonces: &Pair<&[u8]>,
        spis: &Pair<u64>,
        len: usize,
    ) -> Secret {
        let (spi_i, spi_r) = (spis.initiator.to_be_bytes(), spis.responder.to_be_bytes());
        self.plus(
            skeyseed.expose(),
            &[nonces.initiator, nonces.responder, &spi_i, &spi_r],
            len,
        )
    }

    /// KEYMAT, with the secrets of the child's own key exchanges (section 2.17).
    pub fn child_material(
        self,
        sk_d: &Secret,
        nonces: &Pair<&[u8]>,
        shared: &[Secret],
        len: usize,
    ) -> Secret {
        self.plus(sk_d.expose(), &seed(nonces, shared), len)
    }

    /// A child's keys, by sender.
    pub fn child_keys(
        self,
        protection: Protection,
        sk_d: &Secret,
        nonces: &Pair<&[u8]>,
        shared: &[Secret],
    ) -> Pair<SaKeys> {
        let (cipher, integrity) = (
            protection.cipher().key_len(),
            protection.integrity_key_len(),
        );
        let material = self.child_material(sk_d, nonces, shared, 2 * (cipher + integrity));
        let mut next = cutter(&material);
        let mut keys = || SaKeys {
            cipher: next(cipher),
            integrity: next(integrity),
        };
        Pair {
            initiator: keys(),
            responder: keys(),
        }
    }

    /// What one end's AUTH covers (section 2.15): its IKE_SA_INIT message, the other end's nonce, and
    /// the body of its ID payload under its SK_p. RFC 9242 adds the `intermediate` exchange.
    pub fn signed_octets(
        self,
        init: &[u8],
        nonce: &[u8],
        sk_p: &Secret,
        id: &[u8],
        intermediate: &[u8],
    ) -> Vec<u8> {
        let id = self.compute(sk_p.expose(), &[id]);
        [init, nonce, id.expose(), intermediate].concat()
    }

    pub fn psk_auth(self, psk: &Secret, signed_octets: &[u8]) -> Secret {
        let key = self.compute(psk.expose(), &[b"Key Pad for IKEv2"]);
        self.compute(key.expose(), &[signed_octets])
    }
}

impl IkeKeys {
    pub fn derive(
        suite: IkeSuite,
        skeyseed: &Secret,
        nonces: &Pair<&[u8]>,
        spis: &Pair<u64>,
    ) -> Self {
        let prf = suite.prf.output_len();
        let cipher = suite.protection.cipher().key_len();
        let integrity = suite.protection.integrity_key_len();
        let material =
            suite
                .prf
                .ike_material(skeyseed, nonces, spis, 3 * prf + 2 * (cipher + integrity));
        let mut next = cutter(&material);
        let (sk_d, sk_ai, sk_ar) = (next(prf), next(integrity), next(integrity));
        let traffic = Pair {
            initiator: SaKeys {
                cipher: next(cipher),
                integrity: sk_ai,
            },
            responder: SaKeys {
                cipher: next(cipher),
                integrity: sk_ar,
            },
        };
        Self {
            sk_d,
            traffic,
            sk_p: Pair {
                initiator: next(prf),
                responder: next(prf),
            },
        }
    }
}

/// The hash in a NAT detection notification (section 2.23). It protects nothing.
pub fn nat_hash(spis: &Pair<u64>, endpoint: std::net::SocketAddr) -> [u8; 20] {
    Sha1::new()
        .chain_update(spis.initiator.to_be_bytes())
        .chain_update(spis.responder.to_be_bytes())
        .chain_update(crate::wire::octets(endpoint.ip()))
        .chain_update(endpoint.port().to_be_bytes())
        .finalize()
        .into()
}
