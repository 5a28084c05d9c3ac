//! Feeds the engine from ikeep.toml and the secrets files. A bad file changes nothing.

use std::path::PathBuf;
use std::rc::Rc;

use super::Host;
use crate::config::tunnels::{self, Config};
use crate::config::{self, Keys, secrets};
use crate::ike::{Command, Configuration, Input};

#[derive(Debug, Clone, Default)]
pub struct Sources {
    pub config: Option<PathBuf>,
    /// The daemon may start without `config`, which is then first read by a reload.
    pub config_optional: bool,
    pub secrets: Vec<String>,
}

#[derive(Default)]
pub(super) struct Files {
    sources: Sources,
    secrets: secrets::Files,
    keys: Keys,
    config_error: Option<String>,
    secrets_error: Option<String>,
}

impl Files {
    pub(super) fn new(sources: Sources) -> Self {
        Self {
            sources,
            ..Self::default()
        }
    }

    /// A bad ikeep.toml stops the daemon only if it has resumed nothing: tunnels that are up need
    /// their rekeys and probe answers while the file is mended.
    pub(super) fn start(&mut self, host: &mut dyn Host) -> Result<(), String> {
        self.secrets_error = self.read_secrets().err();
        let config = self.read_config();
        if let Some(Ok(config)) = &config {
            self.keys.tunnels = Rc::new(config.keys.clone());
        }
        self.give_keys(host);
        if let Err(error) = self.apply_config(config, host)
            && host.engine().is_empty()
        {
            return Err(error);
        }
        self.errors().for_each(|error| tracing::error!("{error}"));
        Ok(())
    }

    pub(super) fn reload_secrets(&mut self, host: &mut dyn Host) -> Result<usize, String> {
        let changed = self.read_secrets();
        self.secrets_error = changed.clone().err();
        if changed? {
            self.give_keys(host);
        }
        Ok(self.keys.secrets.count())
    }

    /// The number of connections, or `None` if this daemon has no ikeep.toml.
    pub(super) fn reload_config(&mut self, host: &mut dyn Host) -> Result<Option<usize>, String> {
        self.apply_config(self.read_config(), host)
    }

    /// Why files are not in effect as they were last read.
    pub(super) fn errors(&self) -> impl Iterator<Item = String> {
        let errors = [&self.config_error, &self.secrets_error]
            .into_iter()
            .flatten();
        errors.map(|error| format!("{error} (the file is not in effect)"))
    }

    fn read_config(&self) -> Option<Result<Config, config::Error>> {
        let wanted = |path: &&PathBuf| !self.sources.config_optional || path.exists();
        let path = self.sources.config.as_ref().filter(wanted)?;
        Some(tunnels::load(path))
    }

    fn apply_config(
        &mut self,
        read: Option<Result<Config, config::Error>>,
        host: &mut dyn Host,
    ) -> Result<Option<usize>, String> {
        let apply = |config: Result<Config, config::Error>| {
            self.configure(config.map_err(|error| error.to_string())?, host)
        };
        let count = read.map(apply).transpose();
        self.config_error = count.clone().err();
        count
    }

    fn read_secrets(&mut self) -> Result<bool, String> {
        let loaded = self.secrets.load(&self.sources.secrets);
        let (files, secrets) = loaded.map_err(|error| error.to_string())?;
        self.secrets = files;
        let changed = secrets != *self.keys.secrets;
        if changed {
            self.keys.secrets = Rc::new(secrets);
        }
        Ok(changed)
    }

    fn configure(&mut self, config: Config, host: &mut dyn Host) -> Result<usize, String> {
        // A new peer needs its key from the first moment, while a changed key must wait until the
        // engine has accepted the connections.
        let before = self.keys.tunnels.clone();
        let mut both = config.keys.clone();
        both.extend((*before).clone());
        self.set_tunnel_keys(Rc::new(both), host);

        let count = config.connections.len();
        if let Err(error) = host.command(Command::Configure(Configuration {
            connections: config.connections,
            faulty: Vec::new(),
        })) {
            self.set_tunnel_keys(before, host);
            let path = self.sources.config.clone().unwrap_or_default();
            return Err(format!("{}: {error}", path.display()));
        }
        self.set_tunnel_keys(Rc::new(config.keys), host);
        self.sources.config_optional = false;
        Ok(count)
    }

    fn set_tunnel_keys(&mut self, keys: Rc<tunnels::PeerKeys>, host: &mut dyn Host) {
        if keys != self.keys.tunnels {
            self.keys.tunnels = keys;
            self.give_keys(host);
        }
    }

    fn give_keys(&self, host: &mut dyn Host) {
        host.input(Input::Keys(Box::new(self.keys.clone())));
    }
}
