//! Finds the best record for a pair of IDs without a scan.

use std::collections::BTreeMap;

use super::Record;
use crate::crypto::Secret;
use crate::ike::Identity;

/// Records are known by their position, and the earliest wins a tie.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Secrets {
    keys: Vec<Secret>,
    by_id: BTreeMap<Identity, Mentions>,
    for_anyone: Option<usize>,
}

#[derive(Debug, Default, PartialEq, Eq)]
struct Mentions {
    /// Ascending.
    all: Vec<usize>,
    with_wildcard: Option<usize>,
    alone: Option<usize>,
}

impl Secrets {
    pub fn push(&mut self, record: &Record) {
        let position = self.keys.len();
        self.keys.push(record.key.clone());
        if record.ids.is_empty() {
            self.for_anyone.get_or_insert(position);
        }
        for id in &record.ids {
            let mentions = self.by_id.entry(id.clone()).or_default();
            mentions.all.push(position);
            if record.wildcard {
                mentions.with_wildcard.get_or_insert(position);
            } else if record.ids.len() == 1 {
                mentions.alone.get_or_insert(position);
            }
        }
    }

    pub fn find(&self, local: &Identity, remote: &Identity) -> Option<&Secret> {
        let (local, remote) = (self.by_id.get(local), self.by_id.get(remote));
        let best = (local.zip(remote))
            .and_then(|(local, remote)| first_common(&local.all, &remote.all))
            .or_else(|| local?.with_wildcard)
            .or_else(|| local?.alone)
            .or_else(|| remote?.with_wildcard)
            .or(self.for_anyone);
        self.keys.get(best?)
    }

    pub fn count(&self) -> usize {
        self.keys.len()
    }
}

/// A hub's own ID is in every record, so the walk is over the shorter list.
fn first_common(a: &[usize], b: &[usize]) -> Option<usize> {
    let (short, long) = if a.len() < b.len() { (a, b) } else { (b, a) };
    short
        .iter()
        .copied()
        .find(|it| long.binary_search(it).is_ok())
}
