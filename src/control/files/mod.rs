//! Feeds the engine from ikeep.toml, ipsec.conf and the secrets. No mistake in them stops the daemon.

mod ipsec_conf;
mod secrets;
mod sections;
mod tunnels;

use std::path::Path;

use super::Host;
use crate::config::tunnels::Source;
use crate::config::{Error, Keys};
use crate::ike::{Command, Input};
pub use ipsec_conf::ConfSource;
use ipsec_conf::IpsecConf;
use secrets::SecretsFiles;
use tunnels::TunnelsFile;

/// How many mistakes, and how many warnings, are listed for one reading.
const LISTED: usize = 20;

#[derive(Debug, Clone, Default)]
pub struct Sources {
    pub config: Option<Source>,
    pub ipsec_conf: Option<ConfSource>,
    pub secrets: Vec<String>,
}

#[derive(Default)]
pub(super) struct Files {
    tunnels: Option<TunnelsFile>,
    ipsec_conf: Option<IpsecConf>,
    secrets: SecretsFiles,
    keys: Keys,
}

impl Files {
    pub(super) fn new(sources: Sources) -> Self {
        Self {
            tunnels: sources.config.map(TunnelsFile::new),
            ipsec_conf: sources.ipsec_conf.map(IpsecConf::new),
            secrets: SecretsFiles::new(sources.secrets),
            keys: Keys::default(),
        }
    }

    pub(super) fn start(&mut self, host: &mut dyn Host) {
        if let Some(conf) = &mut self.ipsec_conf {
            conf.read(true, &mut self.keys, host);
            conf.secrets_file()
                .into_iter()
                .for_each(|it| self.secrets.replace_default(it));
            conf.load_all(host);
        }
        // The engine must not see the secrets before the keys of ikeep.toml: it would look up
        // those peers there too, and take what it found for a new key.
        let _listed = self.secrets.read(&mut self.keys, host.now());
        if self.reload_config(host).is_none() {
            give_keys(&self.keys, host);
            // Like any ikeep.toml, this ends the blocks from the boot that nothing has taken over.
            if self.ipsec_conf.is_some() {
                let _sound = host.command(Command::Configure(Default::default()));
            }
        }
        self.errors().for_each(|error| tracing::error!("{error}"));
    }

    /// The number of keys.
    pub(super) fn reload_secrets(&mut self, host: &mut dyn Host) -> Result<usize, String> {
        self.secrets.note_call(host.now());
        if self.secrets.read(&mut self.keys, host.now())? {
            give_keys(&self.keys, host);
        }
        Ok(self.keys.secrets.count())
    }

    /// The number of sound connections, or `None` if this daemon has no ikeep.toml.
    pub(super) fn reload_config(&mut self, host: &mut dyn Host) -> Option<usize> {
        self.tunnels.as_mut()?.apply(&mut self.keys, host)
    }

    /// Reads ipsec.conf and the NSS database, if this daemon has them. `anyway` is asked whether to look
    /// at the node's addresses again too.
    fn read_ipsec_conf(
        &mut self,
        anyway: impl Fn(&IpsecConf) -> bool,
        host: &mut dyn Host,
    ) -> Option<&mut IpsecConf> {
        let conf = self.ipsec_conf.as_mut()?;
        if conf.read(anyway(conf), &mut self.keys, host) {
            give_keys(&self.keys, host);
        }
        Some(conf)
    }

    pub(super) fn reload_certificates(&mut self, host: &mut dyn Host) {
        self.read_ipsec_conf(|_| false, host);
    }

    /// The number of connections from ipsec.conf, or `None` if this daemon has none.
    pub(super) fn reload_sections(&mut self, host: &mut dyn Host) -> Option<usize> {
        Some(self.read_ipsec_conf(|_| true, host)?.load_all(host))
    }

    pub(super) fn load_section(
        &mut self,
        name: &str,
        asked: Option<&Path>,
        host: &mut dyn Host,
    ) -> Result<(), String> {
        const NOT_READ: &str =
            "this daemon reads no ipsec.conf; that takes the node's `pluto --config FILE`";
        self.note_add(host);
        let conf = self.read_ipsec_conf(|it| it.lacks(name), host);
        conf.ok_or(NOT_READ)?.load(name, asked, host)
    }

    /// Tells whether the name is that of a section.
    pub(super) fn unload_section(&mut self, name: &str, host: &mut dyn Host) -> bool {
        (self.read_ipsec_conf(|_| false, host)).is_some_and(|it| it.unload(name, host))
    }

    /// A connection has been added, so whoever writes the secrets has started.
    pub(super) fn note_add(&mut self, host: &dyn Host) {
        self.secrets.note_call(host.now());
    }

    pub(super) fn tick(&mut self, host: &mut dyn Host) {
        if let Some(conf) = self.read_ipsec_conf(IpsecConf::is_waiting, host) {
            conf.tick(host);
        }
        if !self.secrets.is_due(&self.keys, host.now()) {
            return;
        }
        let logged = self.secrets.error.clone();
        match self.secrets.read(&mut self.keys, host.now()) {
            Ok(true) => give_keys(&self.keys, host),
            Err(error) if logged.as_ref() != Some(&error) => tracing::error!("{error}"),
            Ok(false) | Err(_) => {}
        }
    }

    /// What is not in effect as it was last read, and why.
    pub(super) fn errors(&self) -> impl Iterator<Item = String> {
        let tunnels = self.tunnels.iter().flat_map(|it| it.errors.iter().cloned());
        let secrets = self.secrets.error.iter();
        let sections = self.ipsec_conf.iter().flat_map(IpsecConf::errors);
        tunnels
            .chain(sections)
            .chain(secrets.map(|error| format!("{error} (the file is not in effect)")))
    }
}

fn give_keys(keys: &Keys, host: &mut dyn Host) {
    host.input(Input::Keys(Box::new(keys.clone())));
}

/// The first lines, and one that counts the rest.
fn abridged(lines: impl ExactSizeIterator<Item = String>) -> Vec<String> {
    let rest = lines.len().saturating_sub(LISTED);
    let rest =
        (rest > 0).then(|| format!("and {rest} more; `ikeep check` lists all that it can see"));
    lines.take(LISTED).chain(rest).collect()
}

/// Logs the warnings that the last reading did not have.
fn warn(warnings: &[Error], logged: &mut Vec<String>) {
    let lines = abridged(warnings.iter().map(Error::to_string));
    for line in lines.iter().filter(|line| !logged.contains(line)) {
        tracing::warn!("{line}");
    }
    *logged = lines;
}
