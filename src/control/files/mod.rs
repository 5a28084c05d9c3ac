//! Feeds the engine from ikeep.toml and the secrets files. No mistake in them stops the daemon.

mod secrets;
mod tunnels;

use super::Host;
use crate::config::tunnels::Source;
use crate::config::{Error, Keys};
use crate::ike::Input;
use secrets::SecretsFiles;
use tunnels::TunnelsFile;

/// How many mistakes, and how many warnings, are listed for one reading.
const LISTED: usize = 20;

#[derive(Debug, Clone, Default)]
pub struct Sources {
    pub config: Option<Source>,
    pub secrets: Vec<String>,
}

#[derive(Default)]
pub(super) struct Files {
    tunnels: Option<TunnelsFile>,
    secrets: SecretsFiles,
    keys: Keys,
}

impl Files {
    pub(super) fn new(sources: Sources) -> Self {
        Self {
            tunnels: sources.config.map(TunnelsFile::new),
            secrets: SecretsFiles::new(sources.secrets),
            keys: Keys::default(),
        }
    }

    pub(super) fn start(&mut self, host: &mut dyn Host) {
        // The engine must not see the secrets before the keys of ikeep.toml: it would look up
        // those peers there too, and take what it found for a new key.
        let _listed = self.secrets.read(&mut self.keys, host.now());
        if self.reload_config(host).is_none() {
            give_keys(&self.keys, host);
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

    /// A connection has been added, so whoever writes the secrets has started.
    pub(super) fn note_add(&mut self, host: &dyn Host) {
        self.secrets.note_call(host.now());
    }

    pub(super) fn tick(&mut self, host: &mut dyn Host) {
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
        tunnels.chain(secrets.map(|error| format!("{error} (the file is not in effect)")))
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
