//! Puts ipsec.conf into effect: its sections, their certificates, and what else goes with them.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::rc::Rc;

use super::abridged;
use super::sections::{Sections, loaded, section_of};
use crate::config::ipsec_conf::{Definition, Reader};
use crate::config::tunnels::{Pair, Remembered, SubnetList};
use crate::config::{Credential, Key, Keys};
use crate::control::Host;
use crate::ike::Origin;
use crate::xfrm::SourceRoute;

#[derive(Debug, Clone)]
pub struct ConfSource {
    pub path: PathBuf,
    pub nss_folder: Option<PathBuf>,
    pub list: SubnetList,
}

pub(super) struct IpsecConf {
    reader: Reader,
    sections: Sections,
    /// The traffic that is to be protected from the next boot on.
    list: SubnetList,
    /// Each is set again at every tick, since it goes when its interface does.
    routes: BTreeSet<SourceRoute>,
    route_errors: Vec<String>,
    /// What is loaded may have changed since the list and the routes were worked out.
    is_untidy: bool,
    /// All sections have been loaded from a reading that lacked no file.
    has_started: bool,
}

impl IpsecConf {
    pub fn new(
        ConfSource {
            path,
            nss_folder,
            list,
        }: ConfSource,
    ) -> Self {
        let earlier = list
            .read()
            .inspect_err(|error| tracing::warn!("cannot read the list of subnets: {error}"));
        Self {
            reader: Reader::new(&path, nss_folder),
            sections: Sections::new(earlier.unwrap_or_default().iter().map(Remembered::pair)),
            list,
            routes: BTreeSet::new(),
            route_errors: Vec::new(),
            is_untidy: true,
            has_started: false,
        }
    }

    pub fn secrets_file(&self) -> Option<&str> {
        self.reader.conf.secrets_file.as_deref()
    }

    pub fn errors(&self) -> impl Iterator<Item = String> {
        let of_files = abridged(self.reader.conf.errors.iter().map(ToString::to_string));
        (of_files.into_iter().chain(self.sections.errors()))
            .chain(self.route_errors.iter().cloned())
    }

    /// Reads the files, and tells whether that has changed `keys`. With `anyway` it also looks at the
    /// node's addresses again.
    pub fn read(&mut self, anyway: bool, keys: &mut Keys, host: &mut dyn Host) -> bool {
        if !self.reader.refresh(anyway) {
            return false;
        }
        let conf = &self.reader.conf;
        self.sections.review(conf, host);
        let sound = conf.definitions.values().flat_map(|it| &it.outcome);
        let known = sound.filter_map(|it| {
            let key = Key::Known(Credential::Certificates(it.credentials.clone()?));
            Some((it.connections.first()?.peer.clone(), key))
        });
        let mut new: BTreeMap<_, _> = known.collect();
        // A connection whose section is gone or faulty keeps what it had, unless its trust was removed.
        for connection in loaded(host) {
            let before = keys.sections.get(connection.peer).cloned();
            let before = before.or(connection.certificates.remote.map(|_| Key::Unknown));
            let kept = match conf.definitions.get(section_of(connection.name)) {
                Some(Definition {
                    outcome: Err(refusal),
                    ..
                }) if refusal.withdraws => Some(Key::Withdrawn),
                _ => before,
            };
            if let Some(key) = kept {
                new.entry(connection.peer.clone()).or_insert(key);
            }
        }
        let changed = new != *keys.sections;
        keys.sections = Rc::new(new);
        changed
    }

    /// Whether a section can be had only from a reading with `anyway`, if at all.
    pub fn lacks(&self, name: &str) -> bool {
        self.reader
            .conf
            .definitions
            .get(name)
            .is_none_or(|it| it.outcome.is_err())
    }

    pub fn is_waiting(&self) -> bool {
        self.sections.is_waiting()
    }

    /// Returns the number of connections that it has.
    pub fn load_all(&mut self, host: &mut dyn Host) -> usize {
        let conf = &self.reader.conf;
        self.sections.load_all(conf, host);
        self.sections.review(conf, host);
        (self.has_started, self.is_untidy) = (conf.is_complete, true);
        self.tidy(host);
        loaded(host).count()
    }

    /// `asked` is the file in which the caller expects the section.
    pub fn load(
        &mut self,
        name: &str,
        asked: Option<&Path>,
        host: &mut dyn Host,
    ) -> Result<(), String> {
        let Some(outcome) = self.sections.load(name, &self.reader.conf, host) else {
            let path = self.reader.path();
            let hint = match asked.filter(|it| *it != path) {
                _ if !self.reader.conf.is_complete => {
                    Some("; a file has a mistake, or is being written".into())
                }
                other => other.map(|it| format!("; make sure that it includes {}", it.display())),
            };
            return Err(format!(
                "there is no `conn` named {name:?} in {}, which the daemon reads{}",
                path.display(),
                hint.unwrap_or_default()
            ));
        };
        self.is_untidy = true;
        let definition = self.reader.conf.definitions.get(name);
        if definition
            .into_iter()
            .flat_map(|it| &it.outcome)
            .any(|it| !it.source_routes.is_empty())
        {
            self.tidy(host);
        }
        outcome
    }

    /// Tells whether the name is that of one of its sections.
    pub fn unload(&mut self, name: &str, host: &mut dyn Host) -> bool {
        let is_ours = self.sections.has(name, host);
        if is_ours {
            self.sections.unload(name, &self.reader.conf, host);
            self.is_untidy = true;
        }
        is_ours
    }

    pub fn tick(&mut self, host: &mut dyn Host) {
        if !self.has_started && self.reader.conf.is_complete {
            self.load_all(host);
        }
        self.is_untidy |= self.sections.follow_up(&self.reader.conf, host);
        self.tidy(host);
    }

    fn tidy(&mut self, host: &dyn Host) {
        if std::mem::take(&mut self.is_untidy) {
            self.write_list(host);
            self.choose_routes(host);
        }
        let failed = self.routes.iter().filter_map(|route| {
            let (SourceRoute { to, source }, error) = (route, route.set().err()?);
            Some(format!(
                "cannot add the route to {to} from {source}, which `sourceip` asks for: {error}"
            ))
        });
        self.route_errors = abridged(Vec::from_iter(failed).into_iter());
    }

    fn write_list(&self, host: &dyn Host) {
        let routed = loaded(host).filter(|it| it.origin == Origin::RoutedSection);
        let pairs = routed.map(|it| Pair {
            name: it.name.into(),
            subnets: it.subnets,
            routing: it.routing.clone(),
        });
        if let Err(error) = self
            .list
            .write(&Vec::from_iter(pairs.map(|it| Remembered::new(&it, None))))
        {
            tracing::warn!(
                "cannot save the list of subnets, which protects them early in a boot: {error}"
            );
        }
    }

    fn choose_routes(&mut self, host: &dyn Host) {
        let (mut wanted, mut remotes) = (BTreeSet::new(), BTreeSet::new());
        let names: BTreeSet<_> = loaded(host)
            .map(|it| (section_of(it.name), it.subnets.remote))
            .collect();
        for (name, remote) in names {
            match self.reader.conf.definitions.get(name).map(|it| &it.outcome) {
                Some(Ok(sound)) => {
                    wanted.extend(sound.source_routes.iter().filter(|it| it.to == remote))
                }
                // It runs on as it was.
                _ => _ = remotes.insert(remote),
            }
        }
        wanted.extend(self.routes.iter().filter(|it| remotes.contains(&it.to)));
        for route in self.routes.difference(&wanted) {
            if let Err(error) = route.remove() {
                tracing::warn!("cannot remove the route to {}: {error}", route.to);
            }
        }
        self.routes = wanted;
    }
}
