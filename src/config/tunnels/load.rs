//! Reads ikeep.toml and the key files that it names, and sorts the tunnels into sound and faulty.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::path::{Path, PathBuf};

use super::outline::{self, Draft};
use super::settings::Settings;
use super::tunnel::{self, Conflict};
use super::{Flaw, PAIR_SEPARATOR, Pair, Tunnel};
use crate::config::{Error, file, psk};
use crate::crypto::Secret;
use crate::ike::{PeerKey, Subnets, limits};

#[derive(Debug, Default)]
pub struct Config {
    /// The sound tunnels, each with its key.
    pub tunnels: Vec<(Tunnel, Secret)>,
    pub faults: Vec<Fault>,
    /// What works, but is probably not what its owner wants.
    pub warnings: Vec<Error>,
}

/// A tunnel that cannot be used, or a mistake that belongs to no tunnel.
#[derive(Debug)]
pub struct Fault {
    pub tunnel: Option<String>,
    pub error: Error,
    /// As far as they can be made out.
    pub pairs: Vec<Pair>,
}

/// Where the key file that `config` calls `psk_file` is.
pub fn key_path(config: &Path, psk_file: &str) -> PathBuf {
    config.parent().unwrap_or(config).join(psk_file)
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
        let earlier = earlier.map(|pair| {
            let tunnel = pair.name.split(PAIR_SEPARATOR).next().unwrap_or_default();
            let error = &by_tunnel.get(tunnel).unwrap_or(&first).error;
            (pair, error)
        });
        let found = (self.faults.iter())
            .flat_map(|fault| fault.pairs.iter().map(|pair| (pair.clone(), &fault.error)));

        let mut subnets: HashSet<_> = self.sound_pairs().map(|it| it.subnets).collect();
        let held = earlier
            .chain(found)
            .filter(|(pair, _)| subnets.insert(pair.subnets));
        held.take(limits::CONNECTIONS).collect()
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
    /// Which sound tunnel has each pair of subnets, and which was the first with each peer.
    subnets: HashMap<Subnets, usize>,
    peers: BTreeMap<PeerKey, usize>,
    key_files: HashMap<String, Result<Secret, psk::Unusable>>,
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
            subnets: HashMap::new(),
            peers: BTreeMap::new(),
            key_files: HashMap::new(),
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
                let index = self.config.tunnels.len();
                (self.subnets).extend(tunnel.pairs.iter().map(|pair| (pair.subnets, index)));
                self.peers.entry(tunnel.peer.clone()).or_insert(index);
                self.config.tunnels.push((tunnel, key));
            }
            Err(flaw) => {
                let error = self.error(flaw);
                let line = format!("line {}", error.line.unwrap_or_default());
                let pairs = tunnel::pairs(
                    draft.name.as_ref().unwrap_or(&line),
                    &draft.salvage(self.text, "local_subnets"),
                    &draft.salvage(self.text, "remote_subnets"),
                    limits::CONNECTIONS - self.salvaged,
                );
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

    fn read(&mut self, draft: &Draft) -> Result<(Tunnel, Secret), Flaw> {
        let flaw = |Conflict(key, why)| match key {
            Some(key) => Flaw::new(draft.place_of(key), format!("{key}: {why}")),
            None => Flaw::new(draft.start, why),
        };
        let settings = Settings::read(draft, self.text)?;
        let name = draft.name.as_deref().unwrap_or_default();
        let room = limits::CONNECTIONS.saturating_sub(self.subnets.len() + self.salvaged);
        let tunnel = Tunnel::new(name, settings, room).map_err(flaw)?;
        let key = self.key(&tunnel.psk_file, draft.place_of("psk_file"))?;
        self.check_against_others(&tunnel, &key).map_err(flaw)?;
        Ok((tunnel, key))
    }

    /// Each file is read, and warned of, once.
    fn key(&mut self, psk_file: &str, at: usize) -> Result<Secret, Flaw> {
        let flaw = |why: &str| Flaw::new(at, format!("psk_file: {why}"));
        let read = self.key_files.get(psk_file).cloned().unwrap_or_else(|| {
            let path = key_path(self.path, psk_file);
            let read = psk::read(&path);
            if let Ok(key) = &read {
                for why in psk::doubts(key).chain(psk::exposure(&path)) {
                    self.config.warnings.push(self.error(flaw(why)));
                }
            }
            self.key_files.insert(psk_file.into(), read.clone());
            read
        });
        read.map_err(|why| flaw(&why.to_string()))
    }

    fn check_against_others(&self, tunnel: &Tunnel, key: &Secret) -> Result<(), Conflict> {
        let sound = |index: Option<&usize>| self.config.tunnels.get(*index?);
        if let Some((other, other_key)) = sound(self.peers.get(&tunnel.peer)) {
            let shared = format!(
                "tunnel {:?} has the same peer and IDs, so the two share an IKE SA; give them the same",
                other.name
            );
            if other.ike != tunnel.ike {
                let what = "ports, encapsulation, ike_proposals, ike_lifetime and dpd_delay";
                return Err(Conflict(Some("peer"), format!("{shared} {what}")));
            }
            if other_key != key {
                return Err(Conflict(Some("psk_file"), format!("{shared} key")));
            }
        }
        let mut own = HashSet::new();
        for &Pair { subnets, .. } in &tunnel.pairs {
            let other = sound(self.subnets.get(&subnets)).map(|(other, _)| other);
            if let Some(other) = other.or((!own.insert(subnets)).then_some(tunnel)) {
                let why = format!("{subnets} is already in tunnel {:?}", other.name);
                return Err(Conflict(Some("remote_subnets"), why));
            }
        }
        Ok(())
    }
}
