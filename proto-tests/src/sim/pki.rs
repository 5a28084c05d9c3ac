//! Certificates for the simulator's nodes. They are made by rcgen, which shares no code with ikeep's parser.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use ikeep::crypto::Random;
use ikeep::ike::Time;
use ikeep::pki::{
    Authorities, Certificate, Credentials, Own, RsaPadding, SigningKey, Trust, WallTime,
};
use rcgen::{
    BasicConstraints, CertificateParams, DistinguishedName, DnType, IsCa, Issuer, KeyPair, SanType,
};
use rcgen::{CertificateRevocationListParams, KeyIdMethod, RevokedCertParams};

use super::{Rng, address};

/// The start of 2030, which is when the simulator's nodes boot.
const BOOT: u64 = 1_893_456_000;
/// What comes before an Ed25519 seed in PKCS#8.
const ED25519_PREFIX: &str = "302e020100300506032b657004220420";

/// The CA that every node trusts, unless a test changes that.
pub static ROOT: LazyLock<Holder> = LazyLock::new(|| Holder::root("root", key("root")));

/// A key and its certificate.
pub struct Holder {
    params: CertificateParams,
    pub key: KeyPair,
    /// Its own certificate, and then those of the CAs between it and the root.
    pub chain: Vec<Vec<u8>>,
    is_root: bool,
}

pub fn wall_time(at: Time) -> WallTime {
    WallTime(BOOT + at.0 / 1000)
}

fn hash(of: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    of.hash(&mut hasher);
    hasher.finish()
}

/// The same name always gives the same key, and that key the same signatures, so a run can be replayed.
pub fn key(name: &str) -> KeyPair {
    let der = [
        hex::decode(ED25519_PREFIX).unwrap(),
        Rng::new(hash(name)).bytes(32),
    ]
    .concat();
    der.try_into().unwrap()
}

/// Makes a certificate valid for this span only, in the simulator's time.
pub fn valid(from: Time, until: Time) -> impl Fn(&mut CertificateParams) {
    move |params| {
        let at = |time: Time| rcgen::date_time_ymd(2030, 1, 1) + Duration::from_secs(time.0 / 1000);
        (params.not_before, params.not_after) = (at(from), at(until));
    }
}

pub fn as_ca(params: &mut CertificateParams) {
    params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
}

/// They have the subject `O=Lab, CN=NAME` and the DNS name `NAME.lab`, and last for ten years.
fn params(name: &str, edit: impl FnOnce(&mut CertificateParams)) -> CertificateParams {
    let mut params = CertificateParams::new([format!("{name}.lab")]).unwrap();
    params.distinguished_name = DistinguishedName::new();
    params
        .distinguished_name
        .push(DnType::OrganizationName, "Lab");
    params.distinguished_name.push(DnType::CommonName, name);
    (params.not_before, params.not_after) = (
        rcgen::date_time_ymd(2029, 1, 1),
        rcgen::date_time_ymd(2040, 1, 1),
    );
    edit(&mut params);
    params.serial_number = Some(hash((name, params.not_after)).into());
    params
}

/// Gives a certificate every ID that a connection may have for this node.
pub fn as_node(node: usize) -> impl Fn(&mut CertificateParams) {
    move |params| {
        let ipv6 = [0x2001, 0xdb8, 0, 0, 0, 0, 0, node as u16 + 1];
        params.subject_alt_names.extend([
            SanType::IpAddress(address(node)),
            SanType::IpAddress(ipv6.into()),
            SanType::DnsName(format!("node-{node}").try_into().unwrap()),
            SanType::Rfc822Name(format!("ike@node-{node}.lab").try_into().unwrap()),
        ]);
    }
}

pub fn trust(cas: &[&Holder], lists: &[Vec<u8>], pinned: &[&Holder]) -> Trust {
    let all = |holders: &[&Holder]| holders.iter().map(|it| it.certificate()).collect();
    let authorities = (!cas.is_empty()).then(|| {
        Authorities::new(all(cas))
            .unwrap()
            .with_lists(lists)
            .unwrap()
    });
    Trust::new(authorities.map(Arc::new), all(pinned)).unwrap()
}

impl Holder {
    pub fn self_signed(
        name: &str,
        key: KeyPair,
        edit: impl FnOnce(&mut CertificateParams),
    ) -> Self {
        let params = params(name, edit);
        let chain = vec![params.self_signed(&key).unwrap().der().to_vec()];
        Self {
            params,
            key,
            chain,
            is_root: true,
        }
    }

    pub fn root(name: &str, key: KeyPair) -> Self {
        Self::self_signed(name, key, as_ca)
    }

    /// The certificate alone, for any public key.
    pub fn certify(
        &self,
        name: &str,
        key: &impl rcgen::PublicKeyData,
        edit: impl FnOnce(&mut CertificateParams),
    ) -> (CertificateParams, Vec<u8>) {
        let params = params(name, edit);
        let der = params
            .signed_by(key, &Issuer::from_params(&self.params, &self.key))
            .unwrap()
            .der()
            .to_vec();
        (params, der)
    }

    pub fn issue(
        &self,
        name: &str,
        key: KeyPair,
        edit: impl FnOnce(&mut CertificateParams),
    ) -> Self {
        let (params, der) = self.certify(name, &key, edit);
        let above = self.chain.iter().filter(|_| !self.is_root).cloned();
        Self {
            params,
            key,
            chain: [der].into_iter().chain(above).collect(),
            is_root: false,
        }
    }

    pub fn issue_ca(&self, name: &str) -> Self {
        self.issue(name, key(name), as_ca)
    }

    /// A node's usual certificate, with some changes.
    pub fn issue_node_with(&self, node: usize, edit: impl FnOnce(&mut CertificateParams)) -> Self {
        let name = format!("node-{node}");
        self.issue(&name, key(&name), |params| {
            as_node(node)(params);
            edit(params);
        })
    }

    pub fn issue_node(&self, node: usize) -> Self {
        self.issue_node_with(node, |_| {})
    }

    /// A revocation list in DER.
    pub fn revoke(&self, revoked: &[&Self]) -> Vec<u8> {
        let entry = |it: &&Self| RevokedCertParams {
            serial_number: it.params.serial_number.clone().unwrap(),
            revocation_time: self.params.not_before,
            reason_code: None,
            invalidity_date: None,
        };
        let list = CertificateRevocationListParams {
            this_update: self.params.not_before + Duration::from_secs(revoked.len() as u64),
            next_update: self.params.not_after,
            crl_number: (1 + revoked.len() as u64).into(),
            issuing_distribution_point: None,
            revoked_certs: revoked.iter().map(entry).collect(),
            key_identifier_method: KeyIdMethod::Sha256,
        };
        list.signed_by(&Issuer::from_params(&self.params, &self.key))
            .unwrap()
            .der()
            .to_vec()
    }

    pub fn certificate(&self) -> Certificate {
        Certificate::parse(&self.chain[0]).unwrap()
    }

    pub fn own(&self) -> Own {
        let bundle = self
            .chain
            .iter()
            .map(|it| Certificate::parse(it).unwrap())
            .collect();
        let key = SigningKey::from_der(self.key.serialized_der()).unwrap();
        Own::new(bundle, key.into(), WallTime(BOOT)).unwrap()
    }

    pub fn credentials(&self, trust: Trust) -> Arc<Credentials> {
        credentials(self.own(), trust)
    }

    /// Its credentials if it trusts [`ROOT`].
    pub fn usual(&self) -> Arc<Credentials> {
        self.credentials(trust(&[&ROOT], &[], &[]))
    }
}

pub fn credentials(own: Own, trust: Trust) -> Arc<Credentials> {
    Arc::new(Credentials::new(
        Arc::new(own),
        RsaPadding::Pss,
        trust,
        WallTime(BOOT),
    ))
}
