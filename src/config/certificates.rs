//! The files of a tunnel with certificates. Each may be PEM, with any text around its blocks, or DER.

use std::collections::{HashMap, HashSet};
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustls_pki_types::pem::{PemObject, SectionKind};
use serde::{Deserialize, Serialize};
use zeroize::Zeroizing;

use super::{file, psk};
use crate::pki::{
    Authorities, Certificate, Credentials, Own, RsaPadding, SigningKey, Trust, WallTime,
};

const MAX_FILE_KIB: u64 = 1024;
const KEYS: &[SectionKind] = &[
    SectionKind::PrivateKey,
    SectionKind::RsaPrivateKey,
    SectionKind::EcPrivateKey,
];

/// The paths are as ikeep.toml has them.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Files {
    pub cert_file: String,
    pub key_file: String,
    pub ca_file: Option<String>,
    pub crl_file: Option<String>,
    pub peer_cert_file: Option<String>,
    pub rsa_padding: RsaPadding,
}

/// No message has a path or a line of the file, in case that is the key itself.
#[derive(Debug, Clone, thiserror::Error)]
#[error("{setting}: {why}")]
pub struct Unusable {
    pub setting: &'static str,
    why: String,
    is_missing: bool,
}

type Read<T> = Result<T, Unusable>;

/// Reads each set of files once, however many tunnels name it.
pub struct Reader {
    folder: PathBuf,
    now: WallTime,
    keys: HashMap<String, Read<Arc<SigningKey>>>,
    own: HashMap<(String, String), Read<Arc<Own>>>,
    authorities: HashMap<(String, Option<String>), Read<Arc<Authorities>>>,
    /// The doubts that were raised, each with the path of its file.
    doubted: HashSet<(String, String)>,
}

impl Unusable {
    fn new(setting: &'static str, why: impl ToString) -> Self {
        Self {
            setting,
            why: why.to_string(),
            is_missing: false,
        }
    }

    /// Whether the file that said which peers to trust has been deleted.
    pub fn withdraws_trust(&self) -> bool {
        self.is_missing && matches!(self.setting, "ca_file" | "peer_cert_file")
    }
}

/// The blocks of these kinds in a PEM file, or the whole of a file in DER.
pub fn blocks(
    bytes: &[u8],
    kinds: &[SectionKind],
) -> Result<Vec<Zeroizing<Vec<u8>>>, &'static str> {
    const SEQUENCE: u8 = 0x30;
    let has = |text: &[u8]| bytes.windows(text.len()).any(|it| it == text);
    if bytes.first() == Some(&SEQUENCE) && !has(b"-----BEGIN ") {
        return Ok(vec![Zeroizing::new(bytes.to_vec())]);
    }
    if kinds == KEYS && (has(b"BEGIN ENCRYPTED PRIVATE KEY") || has(b"Proc-Type: 4,ENCRYPTED")) {
        return Err("the key has a passphrase; remove it with `openssl pkey`");
    }
    let mut found = Vec::new();
    for block in <(SectionKind, Vec<u8>)>::pem_slice_iter(bytes) {
        let (kind, der) = block.or(Err("a PEM block is damaged or cut short"))?;
        let der = Zeroizing::new(der);
        found.extend(kinds.contains(&kind).then_some(der));
    }
    Ok(found)
}

impl Reader {
    /// Relative paths start from this folder.
    pub fn new(folder: &Path) -> Self {
        Self {
            folder: folder.into(),
            now: WallTime::of(std::time::SystemTime::now()),
            keys: HashMap::new(),
            own: HashMap::new(),
            authorities: HashMap::new(),
            doubted: HashSet::new(),
        }
    }

    pub fn read(&mut self, files: &Files) -> Read<Arc<Credentials>> {
        let authorities = (files.ca_file.clone()).map(|ca| {
            let paths = (ca, files.crl_file.clone());
            let known = self.authorities.get(&paths).cloned();
            let read = known.unwrap_or_else(|| self.read_authorities(&paths.0, paths.1.as_deref()));
            self.authorities.entry(paths).or_insert(read).clone()
        });
        let pinned =
            (files.peer_cert_file.as_ref()).map(|path| self.certificates("peer_cert_file", path));
        let trust = Trust::new(
            authorities.transpose()?,
            pinned.transpose()?.unwrap_or_default(),
        );
        let trust = trust.ok_or_else(|| {
            Unusable::new(
                "ca_file",
                "this setting or `peer_cert_file` is required with `cert_file`",
            )
        })?;

        let paths = (files.cert_file.clone(), files.key_file.clone());
        let known = self.own.get(&paths).cloned();
        let read = known.unwrap_or_else(|| self.read_own(files));
        let own = self.own.entry(paths).or_insert(read).clone()?;
        Ok(Arc::new(Credentials::new(
            own,
            files.rsa_padding,
            trust,
            self.now,
        )))
    }

    /// Why every peer would refuse our certificate just now. That is no fault of the file, since it may
    /// be the clock that is off.
    pub fn lapse(&self, credentials: &Credentials) -> Option<Unusable> {
        let flaw = credentials.check_own(self.now).err()?;
        Some(Unusable::new(
            "cert_file",
            format!("the certificate {flaw}; {}", flaw.advice()),
        ))
    }

    /// What works, but may not be what its owner wants. Each doubt about a file is raised once.
    pub fn doubts(&mut self, files: &Files, credentials: &Credentials) -> Vec<Unusable> {
        let verdict =
            (credentials.own_verdict.as_ref().err()).filter(|_| self.lapse(credentials).is_none());
        let verdict = verdict.map(|flaw| {
            format!("a peer with the same `ca_file` would refuse the certificate, which {flaw}")
        });
        let due = credentials
            .trust
            .authorities()
            .and_then(|it| it.next_update);
        let overdue = due
            .filter(|due| *due < self.now)
            .map(|due| format!("a list was to be replaced by {due}, and is still used"));
        let exposed = psk::exposure(&self.folder.join(&files.key_file)).map(String::from);
        let all = [
            ("cert_file", Some(&files.cert_file), verdict),
            ("crl_file", files.crl_file.as_ref(), overdue),
            ("key_file", Some(&files.key_file), exposed),
        ];
        let if_new = |(setting, path, why): (_, Option<&String>, Option<String>)| {
            let (path, why) = (path?.clone(), why?);
            self.doubted
                .insert((path, why.clone()))
                .then(|| Unusable::new(setting, why))
        };
        all.into_iter().filter_map(if_new).collect()
    }

    /// It returns at least one block.
    fn blocks(
        &self,
        setting: &'static str,
        path: &str,
        kinds: &[SectionKind],
        what: &str,
    ) -> Read<Vec<Zeroizing<Vec<u8>>>> {
        let bytes =
            file::read(&self.folder.join(path), MAX_FILE_KIB).map_err(|error| Unusable {
                is_missing: error.kind() == ErrorKind::NotFound,
                ..Unusable::new(setting, format!("cannot read the file: {error}"))
            })?;
        let found = blocks(&bytes, kinds).map_err(|why| Unusable::new(setting, why))?;
        (Some(found).filter(|it| !it.is_empty()))
            .ok_or_else(|| Unusable::new(setting, format!("the file has no {what} in PEM or DER")))
    }

    fn certificates(&self, setting: &'static str, path: &str) -> Read<Vec<Certificate>> {
        let all = self.blocks(setting, path, &[SectionKind::Certificate], "certificate")?;
        let parse = |(number, der): (usize, &Zeroizing<Vec<u8>>)| {
            Certificate::parse(der).map_err(|flaw| {
                Unusable::new(setting, format!("certificate {number} in the file {flaw}"))
            })
        };
        (1..).zip(&all).map(parse).collect()
    }

    fn read_own(&mut self, files: &Files) -> Read<Arc<Own>> {
        let bundle = self.certificates("cert_file", &files.cert_file)?;
        let known = self.keys.get(&files.key_file).cloned();
        let read = known.unwrap_or_else(|| self.read_key(&files.key_file));
        let key = self
            .keys
            .entry(files.key_file.clone())
            .or_insert(read)
            .clone()?;
        let why = "the key does not match any certificate in `cert_file`";
        (Own::new(bundle, key, self.now).map(Arc::new))
            .ok_or_else(|| Unusable::new("key_file", why))
    }

    fn read_key(&self, path: &str) -> Read<Arc<SigningKey>> {
        let keys = self.blocks("key_file", path, KEYS, "private key")?;
        let key = keys.iter().find_map(|der| SigningKey::from_der(der));
        let why = "the key is not RSA of 2048 to 8192 bits, P-256, P-384, P-521 or Ed25519";
        key.map(Arc::new)
            .ok_or_else(|| Unusable::new("key_file", why))
    }

    fn read_authorities(&self, ca_file: &str, crl_file: Option<&str>) -> Read<Arc<Authorities>> {
        let all = self.certificates("ca_file", ca_file)?;
        let authorities = Authorities::new(all).map_err(|why| Unusable::new("ca_file", why))?;
        let lists = crl_file
            .map(|path| self.blocks("crl_file", path, &[SectionKind::Crl], "revocation list"));
        let lists = lists.transpose()?.unwrap_or_default();
        let authorities = authorities
            .with_lists(&lists)
            .map_err(|why| Unusable::new("crl_file", why))?;
        Ok(Arc::new(authorities))
    }
}
