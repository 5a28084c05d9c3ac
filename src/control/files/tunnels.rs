//! Puts ikeep.toml into effect: sound tunnels run, and the subnets of all others stay protected.

use std::collections::{BTreeMap, HashMap};
use std::rc::Rc;

use super::{abridged, give_keys, warn};

use crate::config::tunnels::{Config, Fault, KeyFile, KeyReader, Pair, Remembered, Source};
use crate::config::{Key, Keys};
use crate::control::Host;
use crate::ike::{Cause, Command, Configuration, Faulty, Origin, PeerKey, State, Subnets};

pub(super) struct TunnelsFile {
    source: Source,
    /// The list of subnets, while it cannot be written to the disk.
    unsaved: Option<Vec<Remembered>>,
    warnings: Vec<String>,
    pub errors: Vec<String>,
}

impl TunnelsFile {
    pub(super) fn new(source: Source) -> Self {
        Self {
            source,
            unsaved: None,
            warnings: Vec::new(),
            errors: Vec::new(),
        }
    }

    /// The number of sound connections, or `None` if there is no file and none is expected.
    pub(super) fn apply(&mut self, keys: &mut Keys, host: &mut dyn Host) -> Option<usize> {
        self.errors.clear();
        let earlier = Earlier::new(self.remembered(), host);
        let config = self.source.load(!earlier.pairs.is_empty())?;
        warn(
            &[&config.lapses[..], &config.warnings].concat(),
            &mut self.warnings,
        );

        let held = config.held_pairs(earlier.pairs.into_iter());
        let mut list = sound_entries(&config);
        let mut new_keys: BTreeMap<_, _> = (config.tunnels.iter())
            .map(|(tunnel, key)| (tunnel.peer.clone(), Key::Known(key.clone())))
            .collect();
        let (mut faulty, mut reader) = (
            Vec::with_capacity(held.len()),
            KeyReader::new(&self.source.path),
        );
        for (pair, error) in held {
            let named = (pair.name.clone(), pair.subnets);
            let (key_file, mut reason) = (earlier.key_files.get(&named), error.to_string());
            if let Some(peer) = earlier.running.get(&named) {
                let kept = || kept_key(&mut reader, key_file, keys.tunnels.get(peer));
                if *new_keys.entry(peer.clone()).or_insert_with(kept) == Key::Withdrawn {
                    reason += match key_file {
                        Some(KeyFile::Certificates(_)) => {
                            "; no peer is trusted any more, which ends its SAs after 6 minutes"
                        }
                        _ => "; the key is withdrawn, which ends its SAs after an hour",
                    };
                }
            }
            list.push(Remembered::new(&pair, key_file));
            let Pair {
                name,
                subnets,
                routing,
            } = pair;
            faulty.push(Faulty {
                name,
                subnets,
                routing,
                reason,
            });
        }

        let connections: Vec<_> = (config.tunnels.iter())
            .flat_map(|(tunnel, _)| tunnel.connections().map(|it| (it, tunnel.initiate)))
            .collect();
        let count = connections.len();
        self.errors = abridged(config.faults.iter().map(describe));
        match configure(
            Configuration {
                connections,
                faulty,
            },
            new_keys,
            keys,
            host,
        ) {
            Ok(()) => self.remember(list),
            Err(error) => {
                let path = self.source.path.display();
                (self.errors).push(format!("{path}: {error} (the file is not in effect)"));
            }
        }
        if self.errors.is_empty() {
            self.errors = abridged(refused(host).into_iter());
        }
        Some(count)
    }

    fn remembered(&self) -> Vec<Remembered> {
        let read = self
            .unsaved
            .clone()
            .map_or_else(|| self.source.list.read(), Ok);
        read.inspect_err(|error| tracing::warn!("cannot read the list of subnets: {error}"))
            .unwrap_or_default()
    }

    fn remember(&mut self, list: Vec<Remembered>) {
        self.unsaved = self.source.list.write(&list).err().map(|error| {
            tracing::warn!(
                "cannot save the list of subnets, which protects them after a boot at which \
                 ikeep.toml is broken: {error}"
            );
            list
        });
    }
}

/// A connection that runs on under its old definition still has its old key file, whatever the
/// faulty definition names. So a misspelt path withdraws no key, and a deleted file does.
fn kept_key(reader: &mut KeyReader, file: Option<&KeyFile>, before: Option<&Key>) -> Key {
    match file.map(|it| reader.read(it)) {
        Some(Ok(key)) => Key::Known(key),
        Some(Err(remark)) if remark.withdraws => Key::Withdrawn,
        _ => before.cloned().unwrap_or(Key::Unknown),
    }
}

/// What was configured before this reading, by the engine and by the list on disk.
#[derive(Default)]
struct Earlier {
    pairs: Vec<Pair>,
    /// The peers of the connections that can have SAs.
    running: HashMap<(String, Subnets), PeerKey>,
    key_files: HashMap<(String, Subnets), KeyFile>,
}

impl Earlier {
    fn new(remembered: Vec<Remembered>, host: &dyn Host) -> Self {
        let mut earlier = Self::default();
        for status in host.engine().status(host.now()) {
            let (name, subnets) = (status.name.into(), status.subnets);
            if status.origin != Origin::Config {
                continue;
            }
            let routing = status.routing.clone();
            earlier.pairs.push(Pair {
                name,
                subnets,
                routing,
            });
            let only_drops = status.state == State::Broken
                && matches!(status.cause, Some(Cause::Misconfigured { .. }));
            if !only_drops {
                earlier
                    .running
                    .insert((status.name.into(), subnets), status.peer.clone());
            }
        }
        for entry in remembered {
            let pair = entry.pair();
            (earlier.key_files).extend(
                entry
                    .key_file()
                    .map(|it| ((pair.name.clone(), pair.subnets), it)),
            );
            earlier.pairs.push(pair);
        }
        earlier
    }
}

/// Why the engine could not take some connections that are sound as they are written.
fn refused(host: &dyn Host) -> Vec<String> {
    let causes = host.engine().status(host.now()).map(|it| it.cause);
    let reasons = causes.filter_map(|cause| match cause? {
        Cause::Misconfigured { reason } => Some(reason),
        _ => None,
    });
    reasons.collect()
}

fn sound_entries(config: &Config) -> Vec<Remembered> {
    let entries = config.tunnels.iter().flat_map(|(tunnel, _)| {
        (tunnel.pairs.iter()).map(|pair| Remembered::new(pair, Some(&tunnel.key_file)))
    });
    entries.collect()
}

/// A new peer needs its key from the first moment, and a peer that goes must not lose its key before.
fn configure(
    configuration: Configuration,
    new_keys: BTreeMap<PeerKey, Key>,
    keys: &mut Keys,
    host: &mut dyn Host,
) -> Result<(), String> {
    let before = keys.tunnels.clone();
    let mut both = new_keys.clone();
    both.extend((*before).clone());
    keys.tunnels = Rc::new(both);
    give_keys(keys, host);

    let outcome = host.command(Command::Configure(configuration));
    let after = if outcome.is_ok() {
        Rc::new(new_keys)
    } else {
        before
    };
    if after != keys.tunnels {
        keys.tunnels = after;
        give_keys(keys, host);
    }
    outcome.map_err(|error| error.to_string())
}

fn describe(
    Fault {
        tunnel,
        error,
        pairs,
    }: &Fault,
) -> String {
    let Some(name) = tunnel else {
        return format!(
            "{error} (tunnels that ran before stay as they are, or their traffic is dropped)"
        );
    };
    match pairs.len() {
        0 => format!(
            "{error} (tunnel {name:?} is not in effect, and only subnets that it had before are protected)"
        ),
        _ => format!("{error} (tunnel {name:?} stays as it ran before, or its traffic is dropped)"),
    }
}
