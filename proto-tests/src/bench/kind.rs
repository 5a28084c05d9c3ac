//! The kinds of tunnel that are measured, and the files that each needs.

use super::fleet::far_name;
use crate::lab::{self, Connection, Engine, ML_PLUGIN, Pod};
use crate::sim::pki::{Holder, as_ca};
use rcgen::{CertificateParams, KeyPair, date_time_ymd};
use std::fs;
use std::path::PathBuf;
use std::process::Command;

/// The name in the certificate of the end that is measured.
pub const NEAR: &str = "near";
/// This many peers have a certificate. They all share one key, since RSA keys are slow to make.
const CERTIFIED_PEERS: usize = 10_000;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Psk,
    Rsa,
    Ecdsa,
    /// It has a pre-shared key too.
    MlKem,
}

impl Kind {
    pub const BEYOND_PSK: [Self; 3] = [Self::Rsa, Self::Ecdsa, Self::MlKem];

    pub fn title(self) -> &'static str {
        match self {
            Self::Psk => "PSK",
            Self::Rsa => "RSA",
            Self::Ecdsa => "ECDSA",
            Self::MlKem => "ML-KEM",
        }
    }

    pub fn has_certificates(self) -> bool {
        matches!(self, Self::Rsa | Self::Ecdsa)
    }

    pub fn works_with_strongswan(self) -> bool {
        self != Self::MlKem || std::env::var_os(ML_PLUGIN).is_some()
    }

    fn folder(self) -> PathBuf {
        lab::target().join("bench").join(self.title())
    }

    pub fn read(self, file: &str) -> Vec<u8> {
        fs::read(self.folder().join(file)).unwrap()
    }

    /// Makes the keys and certificates, unless an earlier run has. It would take long inside the lab.
    pub fn prepare() {
        let algorithms = [
            (Self::Rsa, &rcgen::PKCS_RSA_SHA256),
            (Self::Ecdsa, &rcgen::PKCS_ECDSA_P256_SHA256),
        ];
        for (kind, algorithm) in algorithms {
            if !kind.folder().join("near.p12").exists() {
                kind.make_files(|| KeyPair::generate_for(algorithm).unwrap());
            }
        }
    }

    fn make_files(self, new_key: impl Fn() -> KeyPair) {
        let valid = |it: &mut CertificateParams| it.not_before = date_time_ymd(2025, 1, 1);
        let ca = Holder::self_signed("ca", new_key(), |it| {
            as_ca(it);
            valid(it);
        });
        let (key, folder) = (new_key(), self.folder());
        let write = |file: &str, bytes: &[u8]| fs::write(folder.join(file), bytes).unwrap();
        fs::create_dir_all(&folder).unwrap();
        write("ca.crt", &ca.chain[0]);
        write("own.key", key.serialize_pem().as_bytes());
        for name in (0..CERTIFIED_PEERS).map(far_name).chain([NEAR.into()]) {
            write(&format!("{name}.crt"), &ca.certify(&name, &key, valid).1);
        }
        lab::install(&["openssl"]);
        let export =
            "pkcs12 -export -in near.crt -inkey own.key -name own -passout pass:lab -out near.p12";
        let mut openssl = Command::new("openssl");
        openssl.args(export.split(' ')).current_dir(&folder);
        assert!(openssl.status().unwrap().success());
    }

    /// Gives ikeep or strongSwan the certificates for these connections.
    pub fn install(self, pod: &Pod, connections: &[Connection]) {
        if !self.has_certificates() {
            return;
        }
        let copy = |file: &str, strongswans: &str| {
            let folder = match pod.engine {
                Engine::Ikeep => "ikeep",
                _ => strongswans,
            };
            pod.write(&format!("/etc/{folder}/{file}"), self.read(file));
        };
        copy("ca.crt", "swanctl/x509ca");
        copy("own.key", "swanctl/private");
        (connections.iter()).for_each(|it| copy(&certificate(it), "swanctl/x509"));
    }

    /// A connection in ikeep.toml, but for its traffic. It waits to be called or initiated.
    pub fn toml(self, name: &str, connection: &Connection) -> String {
        let Connection {
            local_id,
            local_host,
            remote_id,
            remote_host,
            ..
        } = connection;

        let keys = match self.has_certificates() {
            true => format!(
                "cert_file = '{}'\nkey_file = 'own.key'\nca_file = 'ca.crt'",
                certificate(connection)
            ),
            false => "psk_file = 'key'".into(),
        };
        format!(
            "[tunnels.{name}]\npeer = '{remote_host}'\nlocal_address = '{local_host}'\nlocal_id = '{local_id}'\n\
             remote_id = '{remote_id}'\ninitiate = false\ndpd_delay = '1h'\n{keys}\n"
        )
    }
}

/// The file with this end's own certificate.
fn certificate(connection: &Connection) -> String {
    connection.local_id[1..].replace(".lab", ".crt")
}
