//! ikeep.toml and its key files, and Libreswan's ipsec.conf, ipsec.secrets and NSS database.

#![deny(clippy::indexing_slicing, clippy::unwrap_used)]

pub mod certificates;
mod file;
pub mod ipsec_conf;
mod keys;
pub mod nss;
pub mod psk;
pub mod secrets;
pub mod tunnels;
pub mod values;

use std::fmt;
use std::path::{Path, PathBuf};

pub use keys::{Credential, Key, Keys};

/// A mistake in a text. The message never holds a secret.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("line {line}: {message}")]
pub struct Mistake {
    pub line: usize,
    pub message: String,
}

/// What is wrong in a file, and where.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub struct Error {
    pub path: PathBuf,
    pub line: Option<usize>,
    pub message: String,
}

impl Mistake {
    fn in_file(self, path: &Path) -> Error {
        Error {
            line: Some(self.line),
            ..Error::new(path, self.message)
        }
    }
}

impl Error {
    fn new(path: &Path, message: impl ToString) -> Self {
        Self {
            path: path.into(),
            line: None,
            message: message.to_string(),
        }
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.path.display())?;
        self.line.map_or(Ok(()), |line| write!(f, ":{line}"))?;
        write!(f, ": {}", self.message)
    }
}
