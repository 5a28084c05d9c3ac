//! Which sections of ipsec.conf are loaded.
//!
//! As under Libreswan, a section takes effect when the daemon starts or when a call names it. But to load
//! one that is unchanged costs nothing, and one that stays gone from the files is unloaded.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use super::abridged;
use crate::config::ipsec_conf::{Auto, Conf, Definition, Sound};
use crate::config::tunnels::{PAIR_SEPARATOR, Pair};
use crate::control::Host;
use crate::control::host::{named, run};
use crate::ike::{Command, Connection, Origin, State, Status, Time};

/// A monitor that restarts empties its file, and takes some seconds to write it again.
const GONE: Duration = Duration::from_secs(60);
/// Open vSwitch deletes a connection that is slow to come up, and adds it again within 15 s. Its traffic
/// must not leave in the clear meanwhile.
const WAIT_FOR_ADD: Duration = Duration::from_secs(30);
/// For a section that is not expected back.
const WAIT_BRIEFLY: Duration = Duration::from_secs(2);

#[derive(Default)]
pub(super) struct Sections {
    /// Those that should be loaded and cannot be, with the reason. They are tried again and again.
    refused: BTreeMap<String, String>,
    /// Since when each loaded one is missing from the files.
    gone: BTreeMap<String, Time>,
    /// What was protected when the daemon last ran, by section, until that section is sound.
    earlier: BTreeMap<String, Vec<Pair>>,
}

/// The name of the section to which a connection belongs.
pub(super) fn section_of(connection: &str) -> &str {
    connection.split(PAIR_SEPARATOR).next().unwrap_or_default()
}

/// All connections that are from ipsec.conf.
pub(super) fn loaded(host: &dyn Host) -> impl Iterator<Item = Status<'_>> {
    host.engine()
        .status(host.now())
        .filter(|it| it.origin.is_section())
}

fn unload_all(host: &mut dyn Host, names: Vec<String>, wait: Duration) {
    for name in names {
        let _known = host.command(Command::Unload { name, wait });
    }
}

impl Sections {
    pub fn new(earlier: impl Iterator<Item = Pair>) -> Self {
        let mut sections = Self::default();
        for pair in earlier {
            sections
                .earlier
                .entry(section_of(&pair.name).into())
                .or_default()
                .push(pair);
        }
        sections
    }

    pub fn has(&self, name: &str, host: &dyn Host) -> bool {
        self.refused.contains_key(name) || named(host, name).iter().any(|it| it.origin.is_section())
    }

    /// Whether time, or a new address, may change something although no file changes.
    pub fn is_waiting(&self) -> bool {
        !self.refused.is_empty()
    }

    pub fn errors(&self) -> Vec<String> {
        let describe =
            |(name, why)| format!("{why} (conn {name:?} is not loaded as it is written)");
        abridged(self.refused.iter().map(describe))
    }

    /// Loads what `auto` asks for, and what is loaded already once more. One that is down stays so.
    pub fn load_all(&mut self, conf: &Conf, host: &mut dyn Host) {
        for (name, definition) in &conf.definitions {
            let states = Vec::from_iter(
                named(host, name)
                    .iter()
                    .map(|it| (it.state, it.origin.is_section())),
            );
            let is_loaded = states.iter().any(|(_, is_section)| *is_section);
            if (is_loaded || definition.auto > Auto::Ignore)
                && !states.contains(&(State::Down, true))
            {
                self.load_by_itself(name, definition, host);
            }
        }
        // A file that cannot be read may have the sections that were there before.
        for (name, pairs) in std::mem::take(&mut self.earlier) {
            if !conf.is_complete || self.refused.contains_key(&name) {
                drop_traffic(&name, &pairs, host);
            }
        }
    }

    fn load_by_itself(&mut self, name: &str, definition: &Definition, host: &mut dyn Host) {
        if self.load_defined(name, definition, host).is_ok() && definition.auto == Auto::Start {
            for pair in &definition.pairs {
                let _known = host.command(Command::Initiate(pair.name.clone()));
            }
        }
    }

    /// `None` if there is no such section.
    pub fn load(
        &mut self,
        name: &str,
        conf: &Conf,
        host: &mut dyn Host,
    ) -> Option<Result<(), String>> {
        Some(self.load_defined(name, conf.definitions.get(name)?, host))
    }

    fn load_defined(
        &mut self,
        name: &str,
        definition: &Definition,
        host: &mut dyn Host,
    ) -> Result<(), String> {
        let outcome = definition
            .outcome
            .as_ref()
            .map_err(|it| it.error.to_string());
        let outcome = outcome.and_then(|sound| add(name, sound, host));
        self.gone.remove(name);
        match &outcome {
            Ok(()) => _ = self.refused.remove(name),
            Err(_) if definition.auto == Auto::Ignore && named(host, name).is_empty() => {}
            Err(why) => {
                if self.refused.insert(name.into(), why.clone()).as_ref() != Some(why) {
                    tracing::error!("conn {name:?} is not loaded: {why}");
                }
                // The engine refuses a sound one only where another daemon's policies have the traffic.
                if definition.auto >= Auto::Route && definition.outcome.is_err() {
                    let earlier = self
                        .earlier
                        .get(name)
                        .filter(|_| definition.pairs.is_empty());
                    drop_traffic(name, earlier.unwrap_or(&definition.pairs), host);
                }
            }
        }
        outcome
    }

    pub fn unload(&mut self, name: &str, conf: &Conf, host: &mut dyn Host) {
        self.refused.remove(name);
        self.gone.remove(name);
        let ours = Vec::from_iter(
            named(host, name)
                .into_iter()
                .filter(|it| it.origin.is_section()),
        );
        // A new monitor gives its connections new numbers. Such a section takes over the tunnel first.
        let traffic: BTreeSet<_> = ours.iter().map(|it| (it.peer, it.subnets)).collect();
        let continues = |(other, it): &(&String, &Definition)| {
            let mut connections = it.outcome.iter().flat_map(|it| &it.connections);
            it.auto >= Auto::Route
                && connections.any(|it| traffic.contains(&(&it.peer, it.subnets)))
                && named(host, other).is_empty()
        };
        let is_written = conf.definitions.get(name).map(|it| it.auto >= Auto::Route);
        let successors = Vec::from_iter(
            conf.definitions
                .iter()
                .filter(|it| is_written.is_none() && continues(it)),
        );
        let names = ours.iter().map(|it| it.name.into()).collect();
        for (name, definition) in successors {
            self.load_by_itself(name, definition, host);
        }
        let may_return = is_written.unwrap_or(!conf.is_complete);
        unload_all(
            host,
            names,
            if may_return {
                WAIT_FOR_ADD
            } else {
                WAIT_BRIEFLY
            },
        );
    }

    /// Follows up on files that have been read anew.
    pub fn review(&mut self, conf: &Conf, host: &mut dyn Host) {
        self.refused
            .retain(|name, _| conf.definitions.contains_key(name));
        let mut missing = BTreeMap::new();
        for connection in loaded(host).filter(|_| conf.is_complete) {
            let name = section_of(connection.name);
            let only_drops = connection.peer.is_nobody() && !self.refused.contains_key(name);
            if only_drops || !conf.definitions.contains_key(name) {
                missing.insert(
                    name.into(),
                    self.gone.get(name).copied().unwrap_or(host.now()),
                );
            }
        }
        self.gone = missing;
    }

    /// Tries the refused sections again, and unloads those that have stayed gone. Tells whether it may
    /// have changed anything.
    pub fn follow_up(&mut self, conf: &Conf, host: &mut dyn Host) -> bool {
        let (refused, now) = (Vec::from_iter(self.refused.keys().cloned()), host.now());
        for (name, definition) in refused
            .iter()
            .filter_map(|it| conf.definitions.get_key_value(it))
        {
            self.load_by_itself(name, definition, host);
        }
        let overdue = self
            .gone
            .iter()
            .filter(|(_, since)| now.since(**since) >= GONE);
        let overdue = Vec::from_iter(overdue.map(|(name, _)| name.clone()));
        for name in &overdue {
            tracing::info!("conn {name:?} has stayed gone from ipsec.conf, so it is unloaded");
            self.unload(name, conf, host);
        }
        !(refused.is_empty() && overdue.is_empty())
    }
}

fn add(name: &str, sound: &Sound, host: &mut dyn Host) -> Result<(), String> {
    let before = named(host, name);
    if before.iter().any(|it| !it.origin.is_section()) {
        return Err("ikeep.toml or whack has a connection of that name".into());
    }
    let kept: BTreeSet<_> = sound
        .connections
        .iter()
        .map(|it| it.name.as_str())
        .collect();
    let surplus = before.iter().filter(|it| !kept.contains(it.name));
    let surplus = surplus.map(|it| it.name.into()).collect();
    (sound.connections.iter()).try_for_each(|it| run(host, Command::Add(Box::new(it.clone()))))?;
    unload_all(host, surplus, WAIT_BRIEFLY);
    Ok(())
}

/// A section that is loaded already runs on as it was.
fn drop_traffic(name: &str, pairs: &[Pair], host: &mut dyn Host) {
    if !named(host, name).is_empty() {
        return;
    }
    for pair in pairs {
        let (name, origin) = (pair.name.clone(), Origin::RoutedSection);
        let connection = Connection {
            name,
            origin,
            ..Connection::dropping(pair.subnets)
        };
        if let Err(why) = run(host, Command::Add(Box::new(connection))) {
            tracing::warn!("cannot drop the traffic of {}: {why}", pair.subnets);
        }
    }
}
