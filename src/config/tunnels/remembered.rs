//! The subnets that were last configured, kept on disk so that their traffic can be dropped after a
//! boot at which ikeep.toml is broken or gone. The list holds no secret.

use std::fs::{self, DirBuilder, File};
use std::io::{self, ErrorKind, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use ipnet::IpNet;
use rustix::fs::{CWD, renameat};
use serde::{Deserialize, Serialize};

use super::{KeyFile, Pair};
use crate::config::certificates;
use crate::config::psk::Encoding;
use crate::ike::{Interface, Ports, Routing, Subnets};

/// One line of the list, in JSON.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Remembered {
    name: String,
    local: IpNet,
    remote: IpNet,
    #[serde(default, skip_serializing_if = "Ports::is_all")]
    ports: Ports,
    #[serde(default, skip_serializing_if = "Routing::is_default")]
    routing: Routing,
    /// The file from which the pair's key was last read, as ikeep.toml named it.
    psk_file: Option<String>,
    #[serde(default)]
    psk_encoding: Encoding,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    certificates: Option<Box<certificates::Files>>,
}

impl Remembered {
    pub fn new(pair: &Pair, key_file: Option<&KeyFile>) -> Self {
        let (psk_file, psk_encoding, certificates) = match key_file.cloned() {
            Some(KeyFile::Psk(path, encoding)) => (Some(path), encoding, None),
            Some(KeyFile::Certificates(files)) => (None, Encoding::default(), Some(files)),
            None => Default::default(),
        };
        Self {
            name: pair.name.clone(),
            local: pair.subnets.local,
            remote: pair.subnets.remote,
            ports: pair.subnets.ports,
            routing: pair.routing.clone(),
            psk_file,
            psk_encoding,
            certificates,
        }
    }

    pub fn key_file(&self) -> Option<KeyFile> {
        let psk = (self.psk_file.clone()).map(|path| KeyFile::Psk(path, self.psk_encoding));
        psk.or(self.certificates.clone().map(KeyFile::Certificates))
    }

    pub fn pair(&self) -> Pair {
        Pair {
            name: self.name.clone(),
            subnets: Subnets {
                local: self.local.trunc(),
                remote: self.remote.trunc(),
                interface: self.routing.interface_id(),
                ports: self.ports,
            },
            routing: self.routing.clone(),
        }
    }

    fn is_valid(&self) -> bool {
        self.ports.is_valid()
            && self.local.addr().is_ipv4() == self.remote.addr().is_ipv4()
            && (self.routing.interface.iter()).all(|it| Interface::check_name(&it.name).is_ok())
    }
}

/// The file that holds the list for one ikeep.toml.
#[derive(Debug, Clone)]
pub struct SubnetList(PathBuf);

impl SubnetList {
    /// The name depends on the configuration's path, so that daemons in different network
    /// namespaces can share the directory.
    pub fn new(data_dir: &Path, config: &Path) -> Self {
        let config = std::path::absolute(config).unwrap_or(config.into());
        let checksum = crc32fast::hash(config.as_os_str().as_bytes());
        Self(data_dir.join(format!("subnets-{checksum:08x}.jsonl")))
    }

    fn at_path(&self, error: io::Error) -> io::Error {
        io::Error::new(error.kind(), format!("{}: {error}", self.0.display()))
    }

    fn bytes(&self) -> io::Result<Vec<u8>> {
        match fs::read(&self.0) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(Vec::new()),
            read => read.map_err(|error| self.at_path(error)),
        }
    }

    /// A damaged line does not cost the others.
    pub fn read(&self) -> io::Result<Vec<Remembered>> {
        let bytes = self.bytes()?;
        let lines = bytes.split(|&byte| byte == b'\n');
        let entries = lines.filter_map(|line| serde_json::from_slice(line).ok());
        Ok(entries.filter(Remembered::is_valid).collect())
    }

    /// Touches the disk only if the list has changed. A power cut leaves the old list or the new.
    pub fn write(&self, entries: &[Remembered]) -> io::Result<()> {
        let mut bytes = Vec::new();
        for entry in entries {
            serde_json::to_writer(&mut bytes, entry)?;
            bytes.push(b'\n');
        }
        if self.bytes().is_ok_and(|old| old == bytes) {
            return Ok(());
        }
        self.replace(&bytes).map_err(|error| self.at_path(error))
    }

    fn replace(&self, bytes: &[u8]) -> io::Result<()> {
        let (folder, new) = (
            self.0.parent().unwrap_or(&self.0),
            self.0.with_extension("new"),
        );
        DirBuilder::new()
            .recursive(true)
            .mode(0o700)
            .create(folder)?;
        let mut file = File::create(&new)?;
        file.write_all(bytes)?;
        file.sync_all()?;
        // The standard library's `rename` makes a system call that the sandbox does not allow.
        renameat(CWD, &new, CWD, &self.0)?;
        File::open(folder)?.sync_all()
    }
}
