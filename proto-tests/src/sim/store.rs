//! The state directory: a commit is saved whole or not at all.

use std::collections::BTreeMap;
use std::rc::Rc;
use std::{fs, io};

use ikeep::crypto::Secret;
use ikeep::ike::{Commit, Format, Journal, JournalId, RecordKey};
use ikeep::store::{self, Directory};

#[derive(Debug, Default, Clone, PartialEq)]
pub struct Store(pub BTreeMap<JournalId, (Format, BTreeMap<RecordKey, Secret>)>);

impl Store {
    pub fn commit(&mut self, commit: Commit) {
        let (format, records) = self.0.entry(commit.journal).or_default();
        if std::mem::replace(format, commit.format) != commit.format {
            records.clear();
        }
        for (key, record) in commit.changes {
            match record {
                Some(record) => records.insert(key, record),
                None => records.remove(&key),
            };
        }
        if records.is_empty() {
            self.0.remove(&commit.journal);
        }
    }

    pub fn journals(&self) -> Vec<Journal> {
        let journal = |(id, (format, records)): (&JournalId, &(Format, BTreeMap<_, _>))| Journal {
            id: *id,
            format: *format,
            records: records.clone().into_iter().collect(),
        };
        self.0.iter().map(journal).collect()
    }

    /// The files that the real store makes of the journals.
    pub fn files(&self) -> io::Result<Vec<Vec<u8>>> {
        let scratch = tempfile::tempdir()?;
        let path = scratch.path().join("state");
        let mut real = store::Store::lock(&Rc::new(Directory::create(&path)?))?.expect("it is new");
        for Journal {
            id,
            format,
            records,
        } in self.journals()
        {
            let changes = records.into_iter().map(|(key, it)| (key, Some(it)));
            real.commit(&Commit {
                journal: id,
                format,
                changes: changes.collect(),
            })?;
        }
        let files = fs::read_dir(&path)?.map(|entry| fs::read(entry?.path()));
        let mut files = files.collect::<io::Result<Vec<_>>>()?;
        files.retain(|file| store::read_journal(file).is_ok());
        Ok(files)
    }

    pub fn records(&self) -> impl Iterator<Item = &[u8]> {
        (self.0.values().flat_map(|(_, records)| records.values())).map(Secret::expose)
    }

    pub fn holds(&self, bytes: &[u8]) -> bool {
        let finder = memchr::memmem::Finder::new(bytes);
        self.records().any(|record| finder.find(record).is_some())
    }
}
