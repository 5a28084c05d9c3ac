//! Which certificates a peer may have: those under a CA, those that are pinned, or those that are both.

use std::sync::Arc;
use std::time::Duration;

use rustls_pki_types::{CertificateDer, UnixTime};
use sha1::Sha1;
use sha2::{Digest, Sha256};
use webpki::{CertRevocationList, EndEntityCert, Error, KeyPurposeId, KeyPurposeIdIter};
use webpki::{
    OwnedCertRevocationList, RevocationOptionsBuilder, UnknownStatusPolicy, VerifiedPath,
};
use x509_cert::crl::CertificateList;
use x509_cert::der::Decode;

use super::{Certificate, Flaw, WallTime, signature};

/// The peer's certificate and all that it sends with it.
pub const MAX_CHAIN_LEN: usize = 5;
pub const MAX_CHAIN_BYTES: usize = 12 * 1024;

/// The extended key usages that allow IKE: ipsecIKE and "any" (RFC 4945), the two of TLS, one of which is
/// all that Submariner's certificates have, and the older ones for IPsec.
const USAGES: [&[u8]; 8] = [
    &[43, 6, 1, 5, 5, 7, 3, 17],
    &[85, 29, 37, 0],
    &[43, 6, 1, 5, 5, 7, 3, 1],
    &[43, 6, 1, 5, 5, 7, 3, 2],
    &[43, 6, 1, 5, 5, 7, 3, 5],
    &[43, 6, 1, 5, 5, 7, 3, 6],
    &[43, 6, 1, 5, 5, 7, 3, 7],
    &[43, 6, 1, 5, 5, 8, 2, 2],
];

/// The CAs of one file, and their revocation lists.
#[derive(Debug)]
pub struct Authorities {
    roots: Vec<Certificate>,
    /// Those whose issuer is in the file too, and so can revoke them.
    intermediates: Vec<Certificate>,
    /// The newest come first, since only the first of each CA counts.
    lists: Vec<CertRevocationList<'static>>,
    /// When the first of the lists that count was to be replaced.
    pub next_update: Option<WallTime>,
    digest: [u8; 32],
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Trust {
    authorities: Option<Arc<Authorities>>,
    pinned: Vec<Certificate>,
    /// It changes whenever another verdict on a certificate is possible.
    pub digest: [u8; 32],
}

struct ForIke;

impl webpki::ExtendedKeyUsageValidator for ForIke {
    fn validate(&self, usages: KeyPurposeIdIter<'_, '_>) -> Result<(), Error> {
        let usages: Vec<_> = usages.collect::<Result<_, _>>()?;
        let allows = usages.is_empty()
            || USAGES
                .iter()
                .any(|it| usages.contains(&KeyPurposeId::new(it)));
        allows.then_some(()).ok_or(Error::EmptyEkuExtension)
    }
}

impl PartialEq for Authorities {
    fn eq(&self, other: &Self) -> bool {
        self.digest == other.digest
    }
}

impl Eq for Authorities {}

fn digest<'a>(parts: impl Iterator<Item = &'a [u8]>) -> [u8; 32] {
    parts
        .fold(Sha256::new(), Digest::chain_update)
        .finalize()
        .into()
}

impl Authorities {
    /// The error is a sentence about the file.
    pub fn new(all: Vec<Certificate>) -> Result<Self, String> {
        if let Some(leaf) = all.iter().find(|it| !it.may_issue) {
            return Err(format!(
                "{} is not a CA; to trust one gateway's certificate, name it in `peer_cert_file`",
                leaf.subject
            ));
        }
        let has_issuer = |it: &Certificate| all.iter().any(|other| it.is_below(other));
        let (intermediates, roots) = all.iter().cloned().partition(has_issuer);
        Ok(Self {
            digest: digest(all.iter().map(|it| &*it.der)),
            roots,
            intermediates,
            lists: Vec::new(),
            next_update: None,
        })
    }

    /// Adds revocation lists in DER. One that is overdue still counts. The error is a sentence about the file.
    pub fn with_lists(mut self, lists: &[impl AsRef<[u8]>]) -> Result<Self, String> {
        let lists = lists.iter().map(AsRef::as_ref);
        let read = |der: &[u8]| {
            let list = OwnedCertRevocationList::from_der(der).map_err(|error| {
                format!("a list is not a complete CRL of version 2 ({error}); OpenSSL makes one only if its CA has a `crlnumber`")
            })?;
            let whole: CertificateList = Decode::from_der(der)
                .map_err(|error| format!("a list is not well formed: {error}"))?;
            let time = |it: x509_cert::time::Time| WallTime(it.to_unix_duration().as_secs());
            let body = whole.tbs_cert_list;
            Ok((
                time(body.this_update),
                body.next_update.map(time),
                CertRevocationList::from(list),
            ))
        };
        let mut read: Vec<_> = lists.clone().map(read).collect::<Result<_, String>>()?;
        read.sort_by_key(|(made, ..)| std::cmp::Reverse(*made));
        for (_, next_update, list) in read {
            if self.lists.iter().all(|it| it.issuer() != list.issuer()) {
                self.next_update = self.next_update.into_iter().chain(next_update).min();
            }
            self.lists.push(list);
        }
        self.digest = digest([&self.digest[..]].into_iter().chain(lists));
        Ok(self)
    }

    /// Returns when the first certificate on the path expires.
    pub(super) fn validate(
        &self,
        leaf: &Certificate,
        sent: &[Certificate],
        now: WallTime,
    ) -> Result<WallTime, Flaw> {
        let issuers: Vec<_> = sent.iter().chain(&self.intermediates).collect();
        let issuers_der: Vec<_> = issuers
            .iter()
            .map(|it| CertificateDer::from(&*it.der))
            .collect();
        let roots = self
            .roots
            .iter()
            .map(|it| webpki::anchor_from_trusted_cert(&it.der));
        let roots: Vec<_> = roots.flatten().collect();
        let lists: Vec<_> = self.lists.iter().collect();
        let revocation = RevocationOptionsBuilder::new(&lists).ok();
        // webpki looks neither at a root's dates nor at an issuer's key usage.
        let above = |path: &VerifiedPath<'_>| {
            let has_key =
                |it: &&Certificate| *it.public_key == *webpki::spki_for_anchor(path.anchor());
            let roots = self.roots.iter().filter(has_key);
            let root = roots.max_by_key(|it| (it.check_time(now).is_ok(), it.not_after));
            let is_on_path = |it: &&Certificate| {
                path.intermediate_certificates()
                    .any(|on| on.der() == it.der)
            };
            Vec::from_iter(issuers.iter().copied().filter(is_on_path).chain(root))
        };
        let check_above = |path: &VerifiedPath<'_>| {
            above(path)
                .into_iter()
                .try_for_each(|it| match it.check_time(now) {
                    Err(Flaw::Expired { at, .. }) => Err(Error::CertExpired {
                        time: unix(now),
                        not_after: unix(at),
                    }),
                    Err(_) => Err(Error::CertNotValidYet {
                        time: unix(now),
                        not_before: unix(it.not_before),
                    }),
                    Ok(()) => it.may_issue.then_some(()).ok_or(Error::EndEntityUsedAsCa),
                })
        };
        let explain = |error| {
            // The highest certificate whose issuer was looked for.
            let step = |it: &&Certificate| issuers.iter().copied().find(|other| it.is_below(other));
            let top = std::iter::successors(Some(leaf), step)
                .take(MAX_CHAIN_LEN)
                .last();
            flaw(error, top.unwrap_or(leaf), now)
        };
        let end = EndEntityCert::try_from(&leaf.der).map_err(explain)?;
        let path = end.verify_for_usage(
            &signature::FOR_CERTIFICATES,
            &roots,
            &issuers_der,
            unix(now),
            ForIke,
            revocation.map(|it| it.with_status_policy(UnknownStatusPolicy::Allow).build()),
            Some(&check_above),
        );
        let above = above(&path.map_err(explain)?);
        Ok(above
            .iter()
            .fold(leaf.not_after, |first, it| first.min(it.not_after)))
    }
}

fn unix(time: WallTime) -> UnixTime {
    UnixTime::since_unix_epoch(Duration::from_secs(time.0))
}

fn flaw(error: Error, top: &Certificate, now: WallTime) -> Flaw {
    match error {
        Error::UnknownIssuer => Flaw::UnknownIssuer(top.issuer.clone()),
        Error::InvalidSignatureForPublicKey
        | Error::UnsupportedSignatureAlgorithmForPublicKeyContext(_) => {
            Flaw::NotSignedBy(top.issuer.clone())
        }
        Error::CertExpired { not_after, .. } => Flaw::Expired {
            at: WallTime(not_after.as_secs()),
            now,
        },
        Error::CertNotValidYet { not_before, .. } => Flaw::NotYetValid {
            from: WallTime(not_before.as_secs()),
            now,
        },
        Error::CertRevoked => Flaw::Revoked,
        Error::EndEntityUsedAsCa => Flaw::IssuerIsNoCa,
        // A self-signed certificate often claims to be a CA, and the issuer says more about it.
        Error::CaUsedAsEndEntity if top.subject == top.issuer => {
            Flaw::UnknownIssuer(top.issuer.clone())
        }
        Error::CaUsedAsEndEntity => Flaw::IsCa,
        Error::UnsupportedCertVersion => Flaw::Version1,
        Error::EmptyEkuExtension => Flaw::Usage,
        Error::UnsupportedSignatureAlgorithmContext(_) => Flaw::SignedWeakly,
        Error::InvalidCrlSignatureForPublicKey
        | Error::IssuerNotCrlSigner
        | Error::UnsupportedCrlSignatureAlgorithmContext(_)
        | Error::UnsupportedCrlSignatureAlgorithmForPublicKeyContext(_) => Flaw::BadRevocationList,
        other => Flaw::Other(other.to_string()),
    }
}

impl Trust {
    /// It fails if there is nothing to trust.
    pub fn new(authorities: Option<Arc<Authorities>>, pinned: Vec<Certificate>) -> Option<Self> {
        let parts = authorities.iter().map(|it| &it.digest[..]);
        let digest = digest(parts.chain(pinned.iter().map(|it| &*it.der)));
        (authorities.is_some() || !pinned.is_empty()).then_some(Self {
            authorities,
            pinned,
            digest,
        })
    }

    pub fn pinned(&self) -> &[Certificate] {
        &self.pinned
    }

    pub fn authorities(&self) -> Option<&Authorities> {
        self.authorities.as_deref()
    }

    /// The data of a CERTREQ: the SHA-1 of each CA's key, which only names it (RFC 7296 section 3.7).
    pub fn request(&self) -> Vec<u8> {
        const MOST_NAMED: usize = 32;
        let all = self
            .authorities
            .iter()
            .flat_map(|it| it.roots.iter().chain(&it.intermediates));
        all.take(MOST_NAMED)
            .flat_map(|it| Sha1::digest(&it.public_key))
            .collect()
    }

    /// Judges a peer's chain, which starts with its own certificate. Returns that one, and until when
    /// the verdict holds.
    pub fn validate(
        &self,
        chain: &[impl AsRef<[u8]>],
        now: WallTime,
    ) -> Result<(Certificate, WallTime), Flaw> {
        let bytes: usize = chain.iter().map(|it| it.as_ref().len()).sum();
        if chain.len() > MAX_CHAIN_LEN || bytes > MAX_CHAIN_BYTES {
            return Err(Flaw::TooLong);
        }
        let (leaf, sent) = chain.split_first().ok_or(Flaw::Missing)?;
        let leaf = Certificate::parse(leaf.as_ref())?;
        if !self.pinned.is_empty() && !self.pinned.contains(&leaf) {
            return Err(Flaw::NotPinned);
        }
        leaf.check_time(now)?;
        let expires = match &self.authorities {
            Some(_) if !leaf.may_sign && !leaf.may_issue => return Err(Flaw::Usage),
            Some(authorities) => {
                let sent = sent.iter().map(|it| Certificate::parse(it.as_ref()));
                authorities.validate(&leaf, &sent.collect::<Result<Vec<_>, _>>()?, now)?
            }
            None => leaf.not_after,
        };
        Ok((leaf, expires))
    }
}
