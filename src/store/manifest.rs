//! What a state directory says about itself.

use std::collections::BTreeSet;
use std::io::{self, Read};
use std::time::Duration;

use rustix::fs::OFlags;
use serde::{Deserialize, Serialize};

use super::Directory;
use super::format::FORMAT;
use crate::ike::{Format, JournalId, Time};

pub(super) const NAME: &str = "manifest";
const MAX_LEN: u64 = 4 << 20;
/// A journal is set aside after this many panics within [`PANIC_MEMORY`].
const PANIC_LIMIT: usize = 3;
const PANIC_MEMORY: Duration = Duration::from_secs(3600);

/// JSON, so that every version can read the fields that it knows. It holds no secret.
#[derive(Debug, Default, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Manifest {
    /// The version of the journals' framing, and the latest format that their records may have.
    formats: (u16, Format),
    /// The latest format that the last primary reads. A version that knows only the first drops this.
    pub primary_reads: Format,
    /// The directory is current while the kernel has one of these. There are two because the
    /// manifest and the kernel cannot change in one step.
    pub stamps: Vec<u64>,
    /// How many primaries have started on this state.
    pub generation: u32,
    /// How often a standby has stood in.
    pub takeovers: u64,
    /// Since when no primary has run.
    pub orphaned: Option<Time>,
    /// The ports that take encapsulated ESP.
    pub ports: BTreeSet<u16>,
    panics: Vec<(JournalId, Time)>,
}

impl Manifest {
    pub fn exists(directory: &Directory) -> bool {
        directory.file(NAME, OFlags::RDONLY).is_ok()
    }

    /// `None` if it is missing or damaged.
    pub fn read(directory: &Directory) -> Option<Self> {
        let mut text = String::new();
        let file = directory.file(NAME, OFlags::RDONLY).ok()?;
        file.take(MAX_LEN).read_to_string(&mut text).ok()?;
        let (json, checksum) = text.split_once('\n')?;
        (checksum == Self::checksum(json)).then(|| serde_json::from_str(json).ok())?
    }

    /// The directory's manifest, if it bears the kernel's stamp.
    pub fn current(directory: &Directory, stamp: u64) -> Option<Self> {
        Self::read(directory).filter(|manifest| manifest.stamps.contains(&stamp))
    }

    pub(super) fn write(&self, directory: &Directory) -> io::Result<()> {
        let json = serde_json::to_string(&Self {
            formats: (FORMAT, self.format()),
            ..self.clone()
        })?;
        let text = format!("{json}\n{}", Self::checksum(&json));
        directory.replace(NAME, text.as_bytes()).map(drop)
    }

    fn checksum(json: &str) -> String {
        format!("{:08x}\n", crc32fast::hash(json.as_bytes()))
    }

    /// A later version of ikeep wrote the journals.
    pub fn is_newer(&self) -> bool {
        self.formats.0 > FORMAT || self.formats.1 > Format::LATEST
    }

    /// Forgets all but the formats, which the running engine goes on using.
    pub fn reset(&mut self) {
        *self = Self {
            formats: self.formats,
            primary_reads: self.primary_reads,
            ..Self::default()
        };
    }

    pub fn format(&self) -> Format {
        self.formats.1.min(Format::LATEST)
    }

    pub fn set_format(&mut self, format: Format) {
        self.formats.1 = format;
    }

    pub fn note_panic(&mut self, journals: &[JournalId], now: Time) {
        self.panics.retain(|(_, at)| now.since(*at) < PANIC_MEMORY);
        self.panics.extend(journals.iter().map(|id| (*id, now)));
    }

    pub fn keeps_panicking(&self) -> BTreeSet<JournalId> {
        let mut ids: Vec<_> = self.panics.iter().map(|(id, _)| id.0).collect();
        ids.sort_unstable();
        (ids.chunk_by(u64::eq).filter(|run| run.len() >= PANIC_LIMIT))
            .map(|run| JournalId(run[0]))
            .collect()
    }
}
