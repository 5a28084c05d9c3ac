//! What ikeep reads of one certificate.

use std::fmt;
use std::net::IpAddr;
use std::time::{Duration, SystemTime};

use rustls_pki_types::CertificateDer;
use x509_cert::der::asn1::UintRef;
use x509_cert::der::oid::db::{rfc5912, rfc8410};
use x509_cert::der::{DateTime, Decode, Encode};
use x509_cert::ext::pkix::name::GeneralName;
use x509_cert::ext::pkix::{BasicConstraints, KeyUsage, SubjectAltName};
use x509_cert::spki::SubjectPublicKeyInfoOwned;
use x509_cert::{TbsCertificate, Version};

use super::{Flaw, name};

/// Alternative names beyond these are ignored.
const MAX_NAMES: usize = 128;

/// Seconds since 1970.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct WallTime(pub u64);

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum AltName {
    Dns(String),
    Email(String),
    Address(IpAddr),
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Certificate {
    pub der: CertificateDer<'static>,
    /// Both names are in the spelling of [`name`].
    pub subject: Box<str>,
    pub issuer: Box<str>,
    pub subject_der: Vec<u8>,
    pub alt_names: Vec<AltName>,
    pub not_before: WallTime,
    pub not_after: WallTime,
    /// The SubjectPublicKeyInfo.
    pub(super) public_key: Vec<u8>,
    pub(super) may_sign: bool,
    pub may_issue: bool,
}

impl WallTime {
    pub fn of(time: SystemTime) -> Self {
        Self(
            time.duration_since(SystemTime::UNIX_EPOCH)
                .unwrap_or_default()
                .as_secs(),
        )
    }

    /// Zero if `earlier` is not.
    pub fn since(self, earlier: Self) -> Duration {
        Duration::from_secs(self.0.saturating_sub(earlier.0))
    }
}

impl fmt::Display for WallTime {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match DateTime::from_unix_duration(Duration::from_secs(self.0)) {
            Ok(time) => time.fmt(f),
            Err(_) => f.write_str("a time after the year 9999"),
        }
    }
}

fn check_key(key: &SubjectPublicKeyInfoOwned) -> Result<(), Flaw> {
    let curve = (key.algorithm.parameters.as_ref()).and_then(|it| it.decode_as().ok());
    match (key.algorithm.oid, curve) {
        (rfc8410::ID_ED_25519, _) => Ok(()),
        (
            rfc5912::ID_EC_PUBLIC_KEY,
            Some(rfc5912::SECP_256_R_1 | rfc5912::SECP_384_R_1 | rfc5912::SECP_521_R_1),
        ) => Ok(()),
        (rfc5912::RSA_ENCRYPTION, _) => {
            let numbers = Vec::<UintRef>::from_der(key.subject_public_key.raw_bytes());
            let modulus = numbers
                .ok()
                .and_then(|it| it.first().copied())
                .ok_or(Flaw::Malformed)?
                .as_bytes();
            let unused = modulus
                .first()
                .map_or(0, |top| top.leading_zeros() as usize);
            match modulus.len() * 8 - unused {
                2048..=8192 => Ok(()),
                bits => Err(Flaw::KeySize(bits)),
            }
        }
        _ => Err(Flaw::KeyKind),
    }
}

fn alt_name(name: GeneralName) -> Option<AltName> {
    Some(match name {
        GeneralName::DnsName(name) => AltName::Dns(name.to_string()),
        GeneralName::Rfc822Name(name) => AltName::Email(name.to_string()),
        GeneralName::IpAddress(bytes) => {
            AltName::Address(crate::wire::from_octets(bytes.as_bytes())?)
        }
        _ => return None,
    })
}

impl Certificate {
    /// It refuses a certificate whose key is too weak to use, wherever in a chain that stands.
    pub fn parse(der: &[u8]) -> Result<Self, Flaw> {
        let whole = x509_cert::Certificate::from_der(der).or(Err(Flaw::Malformed))?;
        check_key(whole.tbs_certificate().subject_public_key_info())?;
        Self::read(der, whole.tbs_certificate()).ok_or(Flaw::Malformed)
    }

    fn read(der: &[u8], body: &TbsCertificate) -> Option<Self> {
        let usage = body.get_extension::<KeyUsage>().ok()?.map(|(_, it)| it);
        let is_ca = match body.get_extension::<BasicConstraints>().ok()? {
            Some((_, constraints)) => constraints.ca,
            // Old roots have no extensions at all.
            None => body.version() == Version::V1 && body.subject() == body.issuer(),
        };
        let alt_names = body.get_extension::<SubjectAltName>().ok()?;
        let alt_names = alt_names.into_iter().flat_map(|(_, names)| names.0);
        let [not_before, not_after] = [body.validity().not_before, body.validity().not_after]
            .map(|it| WallTime(it.to_unix_duration().as_secs()));
        Some(Self {
            der: der.to_vec().into(),
            subject: name::of(body.subject())?,
            issuer: name::of(body.issuer())?,
            subject_der: body.subject().to_der().ok()?,
            alt_names: alt_names.filter_map(alt_name).take(MAX_NAMES).collect(),
            not_before,
            not_after,
            public_key: body.subject_public_key_info().to_der().ok()?,
            may_sign: usage.is_none_or(|it| it.digital_signature() || it.non_repudiation()),
            may_issue: is_ca && usage.is_none_or(|it| it.key_cert_sign()),
        })
    }

    pub fn check_time(&self, now: WallTime) -> Result<(), Flaw> {
        match (self.not_before, self.not_after) {
            (from, _) if now < from => Err(Flaw::NotYetValid { from, now }),
            (_, at) if now > at => Err(Flaw::Expired { at, now }),
            _ => Ok(()),
        }
    }

    /// Whether `other` is another certificate, and has the name of this one's issuer.
    pub fn is_below(&self, other: &Self) -> bool {
        self.issuer == other.subject && self.issuer != self.subject
    }
}
