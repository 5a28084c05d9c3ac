//! Reads ikeep.toml and the key files that it names, and sorts the tunnels into sound and faulty.

use std::collections::{HashMap, HashSet};
use std::path::Path;

use super::key_files::Remark;
use super::others::Others;
use super::outline::{self, Draft};
use super::own_networks::{self, OwnAddresses};
use super::settings::Settings;
use super::tunnel::{self, Conflict, Room};
use super::{Flaw, KeyFile, KeyReader, PAIR_SEPARATOR, Pair, Tunnel};
use crate::config::{Credential, Error, file, values};
use crate::ike::{EspMode, Routing, limits};
use ipnet::IpNet;

#[derive(Debug, Default)]
pub struct Config {
    /// The sound tunnels, each with its key.
    pub tunnels: Vec<(Tunnel, Credential)>,
    pub faults: Vec<Fault>,
    /// What works, but is probably not what its owner wants.
    pub warnings: Vec<Error>,
    /// Our own certificates that no peer can take just now. Their tunnels are sound all the same, so that
    /// they work as soon as a clock that is off has been set.
    pub lapses: Vec<Error>,
}

/// A tunnel that cannot be used, or a mistake that belongs to no tunnel.
#[derive(Debug)]
pub struct Fault {
    pub tunnel: Option<String>,
    pub error: Error,
    /// As far as they can be made out.
    pub pairs: Vec<Pair>,
}

pub fn load(path: &Path) -> Config {
    let bytes = match file::read(path, file::MAX_KIB) {
        Ok(bytes) => bytes,
        Err(error) => return Config::failed(Error::new(path, error)),
    };
    // Caught between truncation and writing, the file would take every policy away.
    if bytes.trim_ascii().is_empty() {
        let message = "the file is empty; to have no tunnels, leave a comment in it";
        return Config::failed(Error::new(path, message));
    }
    let text = String::from_utf8_lossy(&bytes);
    let mut reader = Reader::new(path, &text);
    match outline::drafts(&text) {
        Ok(drafts) => drafts.into_iter().for_each(|draft| reader.add(draft)),
        Err(flaw) => return Config::failed(reader.error(flaw)),
    }
    own_networks::exempt_each_other(&mut reader.config);
    reader.config
}

impl Config {
    fn failed(error: Error) -> Self {
        let (tunnel, pairs) = (None, Vec::new());
        Self {
            faults: vec![Fault {
                tunnel,
                error,
                pairs,
            }],
            ..Self::default()
        }
    }

    pub fn sound_pairs(&self) -> impl Iterator<Item = &Pair> {
        self.tunnels.iter().flat_map(|(tunnel, _)| &tunnel.pairs)
    }

    /// The pairs that must stay protected although no sound tunnel has them, each with the mistake
    /// to blame. Any mistake may hide a tunnel, so only a file without one lets an `earlier` pair go.
    pub fn held_pairs(&self, earlier: impl Iterator<Item = Pair>) -> Vec<(Pair, &Error)> {
        let Some(first) = self.faults.first() else {
            return Vec::new();
        };
        let by_tunnel: HashMap<_, _> = (self.faults.iter())
            .filter_map(|fault| Some((fault.tunnel.as_deref()?, fault)))
            .collect();
        let mut subnets: HashSet<_> = self.sound_pairs().map(|it| it.subnets).collect();
        let (sound, mut seen) = (subnets.clone(), HashSet::new());
        // A faulty tunnel is held even if a sound one has its subnets too, since it may be a spare.
        let earlier = earlier.filter_map(|pair| {
            let fault = by_tunnel.get(pair.name.split(PAIR_SEPARATOR).next().unwrap_or_default());
            let is_held = (fault.is_some() || !sound.contains(&pair.subnets))
                && seen.insert((pair.name.clone(), pair.subnets));
            is_held.then(|| (pair, &fault.unwrap_or(&first).error))
        });
        let mut held: Vec<_> = earlier.collect();
        subnets.extend(held.iter().map(|(pair, _)| pair.subnets));
        for fault in &self.faults {
            let found = fault
                .pairs
                .iter()
                .filter(|pair| subnets.insert(pair.subnets));
            held.extend(found.map(|pair| (pair.clone(), &fault.error)));
        }
        held.truncate(limits::CONNECTIONS);
        held
    }
}

/// Lines are counted once for each stretch of this many bytes.
const STRETCH: usize = 512;

struct Reader<'a> {
    path: &'a Path,
    text: &'a str,
    /// The number of lines that end before each stretch.
    lines: Vec<usize>,
    config: Config,
    others: Others,
    own_addresses: OwnAddresses,
    exemptions_left: usize,
    keys: KeyReader,
    /// The number of pairs in `config.faults`.
    salvaged: usize,
}

fn count_lines(bytes: &[u8]) -> usize {
    bytes.iter().filter(|&&byte| byte == b'\n').count()
}

impl<'a> Reader<'a> {
    fn new(path: &'a Path, text: &'a str) -> Self {
        let counts = text.as_bytes().chunks(STRETCH).map(count_lines);
        let sums = counts.scan(0, |sum, count| {
            *sum += count;
            Some(*sum)
        });
        Self {
            path,
            text,
            lines: [0].into_iter().chain(sums).collect(),
            config: Config::default(),
            others: Others::default(),
            own_addresses: own_networks::own_addresses(),
            exemptions_left: limits::EXEMPTIONS,
            keys: KeyReader::new(path),
            salvaged: 0,
        }
    }

    fn error(&self, Flaw { at, message }: Flaw) -> Error {
        let before = self.lines.get(at / STRETCH).copied().unwrap_or_default();
        let within = self.text.as_bytes().get(at - at % STRETCH..at);
        Error {
            path: self.path.into(),
            line: Some(1 + before + within.map_or(0, count_lines)),
            message,
        }
    }

    fn add(&mut self, mut draft: Draft) {
        let read = draft.flaw.take().map_or_else(|| self.read(&draft), Err);
        match read {
            Ok((tunnel, key)) => {
                self.others.add(&tunnel, self.config.tunnels.len());
                self.config.tunnels.push((tunnel, key));
            }
            Err(flaw) => {
                let error = self.error(flaw);
                let line = format!("line {}", error.line.unwrap_or_default());
                let pairs = self.salvage(&draft, draft.name.as_ref().unwrap_or(&line));
                self.salvaged += pairs.len();
                let tunnel = draft.name;
                self.config.faults.push(Fault {
                    tunnel,
                    error,
                    pairs,
                });
            }
        }
    }

    /// The pairs of a faulty tunnel whose traffic can be dropped without cutting this machine off.
    fn salvage(&self, draft: &Draft, name: &str) -> Vec<Pair> {
        let Ok(interface) = draft.salvage_interface(self.text) else {
            return Vec::new();
        };
        let word = |key| draft.salvage_word(self.text, key);
        let keys = match word("mode").map(values::mode) {
            Some(Ok(EspMode::Transport)) => ["local_address", "peer"],
            _ => ["local_subnets", "remote_subnets"],
        };
        let [locals, remotes] = keys.map(|key| {
            let mut list = draft.salvage(self.text, key);
            list.extend((list.is_empty() && interface.is_some()).then(IpNet::default));
            list
        });
        // Where it is unclear which ports were meant, all are dropped.
        let [near, far] = ["local_service", "remote_service"].map(|key| {
            word(key)
                .and_then(|it| values::service(it).ok())
                .unwrap_or_default()
        });
        let ports = values::ports(near, far).unwrap_or_default();
        let routing = Routing {
            interface,
            ..Routing::default()
        };
        let room = limits::CONNECTIONS - self.salvaged;
        let mut pairs = tunnel::pairs(name, [&locals, &remotes], ports, &routing, room);
        pairs.retain(|pair| own_networks::lock_out(pair, &self.own_addresses).is_none());
        pairs
    }

    fn read(&mut self, draft: &Draft) -> Result<(Tunnel, Credential), Flaw> {
        let flaw = |Conflict(key, why)| match key {
            Some(key) => Flaw::new(draft.place_of(key), format!("{key}: {why}")),
            None => Flaw::new(draft.start, why),
        };
        let settings = Settings::read(draft, self.text)?;
        let name = draft.name.as_deref().unwrap_or_default();
        let mut room = Room {
            pairs: limits::CONNECTIONS.saturating_sub(self.others.pairs() + self.salvaged),
            exemptions: self.exemptions_left,
        };
        let key_file = KeyFile::new(&settings).map_err(flaw)?;
        let key = self.key(&key_file, draft);
        // A mistake in the settings is named before one in a key file, unless they depend on that.
        let credentials = match (&key, &key_file) {
            (Ok(Credential::Certificates(credentials)), _) => Some(&**credentials),
            (Err(flaw), KeyFile::Certificates(_)) => return Err(flaw.clone()),
            _ => None,
        };
        let tunnel =
            Tunnel::new(name, settings, (key_file, credentials), &mut room).map_err(flaw)?;
        if let Some(why) =
            (tunnel.pairs.iter()).find_map(|it| own_networks::lock_out(it, &self.own_addresses))
        {
            return Err(flaw(Conflict(Some("remote_subnets"), why)));
        }
        let key = key?;
        (self.others.check(&tunnel, &key, &self.config.tunnels)).map_err(flaw)?;
        self.exemptions_left = room.exemptions;
        Ok((tunnel, key))
    }

    fn key(&mut self, file: &KeyFile, draft: &Draft) -> Result<Credential, Flaw> {
        let flaw = |it: Remark| Flaw::new(draft.place_of(it.setting), it.message);
        let read = self.keys.read(file).map_err(flaw);
        for doubt in std::mem::take(&mut self.keys.doubts) {
            self.config.warnings.push(self.error(flaw(doubt)));
        }
        for lapse in std::mem::take(&mut self.keys.lapses) {
            self.config.lapses.push(self.error(flaw(lapse)));
        }
        read
    }
}
