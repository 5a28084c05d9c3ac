//! The state directory: a commit is saved whole or not at all.

use std::collections::BTreeMap;

use ikeep::crypto::Secret;
use ikeep::ike::{Commit, Journal, JournalId, RecordKey};

#[derive(Debug, Default, Clone, PartialEq)]
pub struct Store(pub BTreeMap<JournalId, BTreeMap<RecordKey, Secret>>);

impl Store {
    pub fn commit(&mut self, commit: Commit) {
        let records = self.0.entry(commit.journal).or_default();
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
        let journal = |(id, records): (&JournalId, &BTreeMap<_, _>)| Journal {
            id: *id,
            records: records.clone().into_iter().collect(),
        };
        self.0.iter().map(journal).collect()
    }

    pub fn records(&self) -> impl Iterator<Item = &[u8]> {
        (self.0.values().flat_map(BTreeMap::values)).map(Secret::expose)
    }

    pub fn holds(&self, bytes: &[u8]) -> bool {
        let finder = memchr::memmem::Finder::new(bytes);
        self.records().any(|record| finder.find(record).is_some())
    }
}
