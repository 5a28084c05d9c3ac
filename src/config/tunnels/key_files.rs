//! The files with which a tunnel authenticates: which ones its settings name, and what they hold.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use super::settings::{FileName, Settings};
use super::tunnel::{Conflict, conflict};
use super::value::Is;
use crate::config::psk::{self, Encoding};
use crate::config::{Credential, certificates};

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub enum KeyFile {
    /// The path is as it is written.
    Psk(String, Encoding),
    Certificates(Box<certificates::Files>),
}

/// What is wrong with the file that a setting names.
#[derive(Debug, Clone)]
pub struct Remark {
    pub setting: &'static str,
    pub message: String,
    /// The file was deleted, and its SAs are to end.
    pub withdraws: bool,
}

/// Each file is read, and remarked on, once.
pub struct KeyReader {
    folder: PathBuf,
    certificates: certificates::Reader,
    known: HashMap<KeyFile, Result<Credential, Remark>>,
    pub(super) doubts: Vec<Remark>,
    /// Our own certificates that are expired, not valid yet, or revoked.
    pub(super) lapses: Vec<Remark>,
}

impl From<certificates::Unusable> for Remark {
    fn from(error: certificates::Unusable) -> Self {
        Self {
            setting: error.setting,
            message: error.to_string(),
            withdraws: error.withdraws_trust(),
        }
    }
}

impl KeyFile {
    pub(super) fn new(settings: &Settings) -> Result<Self, Conflict> {
        let path = |it: &Option<Is<FileName>>| it.as_ref().map(|Is(name)| name.0.clone());
        let for_certificates = [
            ("cert_file", settings.cert_file.is_some()),
            ("key_file", settings.key_file.is_some()),
            ("ca_file", settings.ca_file.is_some()),
            ("crl_file", settings.crl_file.is_some()),
            ("peer_cert_file", settings.peer_cert_file.is_some()),
            ("rsa_padding", settings.rsa_padding.is_some()),
        ];
        let first = for_certificates.iter().find(|(_, is_set)| *is_set);
        match (path(&settings.psk_file), first, path(&settings.cert_file)) {
            (Some(_), Some((key, _)), _) => {
                conflict(key, "a tunnel has either a `psk_file` or certificates")
            }
            (Some(path), None, _) => Ok(Self::Psk(
                path,
                settings
                    .psk_encoding
                    .as_ref()
                    .map(|Is(it)| *it)
                    .unwrap_or_default(),
            )),
            (None, None, _) => conflict(
                "psk_file",
                "this setting is required without `cert_file`, and is missing",
            ),
            (None, Some((key, _)), None) => {
                conflict(key, "it goes with `cert_file`, which is missing")
            }
            _ if settings.psk_encoding.is_some() => {
                conflict("psk_encoding", "it goes with `psk_file`, which is missing")
            }
            _ if settings.crl_file.is_some() && settings.ca_file.is_none() => {
                conflict("crl_file", "it goes with `ca_file`, which is missing")
            }
            (None, _, Some(cert_file)) => Ok(Self::Certificates(Box::new(certificates::Files {
                key_file: path(&settings.key_file).unwrap_or_else(|| cert_file.clone()),
                cert_file,
                ca_file: path(&settings.ca_file),
                crl_file: path(&settings.crl_file),
                peer_cert_file: path(&settings.peer_cert_file),
                rsa_padding: settings
                    .rsa_padding
                    .as_ref()
                    .map(|Is(it)| *it)
                    .unwrap_or_default(),
            }))),
        }
    }

    /// The setting to blame for the files as a whole.
    pub(super) fn setting(&self) -> &'static str {
        match self {
            Self::Psk(..) => "psk_file",
            Self::Certificates(_) => "cert_file",
        }
    }
}

impl KeyReader {
    /// Relative paths start from the folder of `config`.
    pub fn new(config: &Path) -> Self {
        let folder = config.parent().unwrap_or(config);
        Self {
            folder: folder.into(),
            certificates: certificates::Reader::new(folder),
            known: HashMap::new(),
            doubts: Vec::new(),
            lapses: Vec::new(),
        }
    }

    pub fn read(&mut self, file: &KeyFile) -> Result<Credential, Remark> {
        if let Some(known) = self.known.get(file) {
            return known.clone();
        }
        let read = match file {
            KeyFile::Psk(path, encoding) => self.read_psk(&self.folder.join(path), *encoding),
            KeyFile::Certificates(files) => self.read_certificates(files),
        };
        self.known.insert(file.clone(), read.clone());
        read
    }

    fn read_psk(&mut self, path: &Path, encoding: Encoding) -> Result<Credential, Remark> {
        let remark = |why: &str, withdraws| Remark {
            setting: "psk_file",
            message: format!("psk_file: {why}"),
            withdraws,
        };
        let key = psk::read(path, encoding)
            .map_err(|why| remark(&why.to_string(), matches!(why, psk::Unusable::Missing)))?;
        let doubts = psk::doubts(&key).chain(psk::exposure(path));
        self.doubts.extend(doubts.map(|why| remark(why, false)));
        Ok(Credential::Psk(key))
    }

    fn read_certificates(&mut self, files: &certificates::Files) -> Result<Credential, Remark> {
        let credentials = self.certificates.read(files)?;
        let doubts = self.certificates.doubts(files, &credentials);
        self.doubts.extend(doubts.into_iter().map(Remark::from));
        self.lapses
            .extend(self.certificates.lapse(&credentials).map(Remark::from));
        Ok(Credential::Certificates(credentials))
    }
}
