//! The kept journals of each format, and what becomes of a later version's additions.

use std::fs;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use minicbor::Encoder;

use crate::crypto::Secret;
use crate::ike::peer::Peer;
use crate::ike::{Commit, Format, Journal, RecordKey, Rejected};
use crate::store::{self, Directory, Store};

fn folder(format: Format) -> PathBuf {
    let samples = Path::new(env!("CARGO_MANIFEST_DIR")).join("proto-tests/tests/sim");
    samples.join(format!("format-{}", format.0))
}

/// Each folder has the same moments under the same names.
fn samples(format: Format) -> Vec<(PathBuf, Journal)> {
    let names = fs::read_dir(folder(Format::FIRST))
        .unwrap()
        .map(|it| PathBuf::from(it.unwrap().file_name()));
    let read = |name: PathBuf| {
        let bytes = fs::read(folder(format).join(&name)).unwrap();
        (name, store::read_journal(&bytes).unwrap())
    };
    let mut all: Vec<_> = names
        .filter(|it| it.extension().is_some_and(|end| end == "journal"))
        .map(read)
        .collect();
    all.sort_by(|a, b| a.0.cmp(&b.0));
    assert!(all.len() > 10);
    all
}

fn saved_as(journal: &Journal, format: Format) -> Commit {
    let mut peer = Peer::load(journal).unwrap();
    peer.journaling.convert_to(format);
    peer.snapshot()
}

fn rewritten(journal: &Journal, format: Format) -> Vec<(RecordKey, Secret)> {
    let changes = saved_as(journal, format).changes.into_iter();
    let mut records: Vec<_> = changes.map(|(key, bytes)| (key, bytes.unwrap())).collect();
    records.sort_by_key(|(key, _)| *key);
    records
}

/// Two fields that change places in one format, for its reader and its writer alike, fail here.
#[test]
fn every_format_holds_the_same_state_and_format_1_is_written_as_it_was_released() {
    for format in Format::ALL {
        for ((name, sample), (_, first)) in samples(format).iter().zip(samples(Format::FIRST)) {
            assert!(
                rewritten(sample, Format::FIRST) == first.records,
                "{name:?} of {format:?}"
            );
            let latest = |it| rewritten(it, Format::LATEST);
            assert!(latest(sample) == latest(&first), "{name:?} of {format:?}");
        }
    }
}

/// The record with one more field.
fn extended(record: &Secret, number: u64, value: impl minicbor::Encode<()>) -> Secret {
    let mut bytes = record.expose().to_vec();
    // The head of a map of fewer than 24 fields is one byte, which ends in their number.
    *bytes.first_mut().unwrap() += 1;
    Encoder::new(&mut bytes)
        .u64(number)
        .unwrap()
        .encode(value)
        .unwrap();
    bytes.into()
}

#[test]
fn fields_and_records_of_a_later_version_are_written_back() {
    for (name, mut journal) in samples(Format::LATEST) {
        journal.records = rewritten(&journal, Format::LATEST);
        journal
            .records
            .push((RecordKey(9 << 32), vec![0xa0].into()));
        for (key, record) in &mut journal.records {
            *record = extended(&extended(record, 99, key.0), 100, ["some", "text"]);
        }
        assert!(
            rewritten(&journal, Format::LATEST) == journal.records,
            "{name:?}"
        );
    }
}

#[test]
fn a_journal_that_needs_a_later_feature_is_refused_by_its_name() {
    let (_, mut journal) = samples(Format::LATEST).remove(0);
    journal
        .records
        .push((RecordKey(9 << 32), vec![0xa0].into()));
    for position in 0..journal.records.len() {
        let mut journal = journal.clone();
        let (_, record) = journal.records.get_mut(position).unwrap();
        *record = extended(record, 0, ["teleportation"]);
        assert_eq!(
            Peer::load(&journal).err(),
            Some(Rejected::Needs("teleportation".into()))
        );
    }
}

/// Once a format is released its files must stay as they are.
#[test]
#[ignore = "overwrites the journals"]
fn write_the_journals_of_the_latest_format() {
    fs::create_dir_all(folder(Format::LATEST)).unwrap();
    for (name, journal) in samples(Format::FIRST) {
        let scratch = tempfile::tempdir().unwrap();
        let directory = Rc::new(Directory::create(&scratch.path().join("state")).unwrap());
        let mut store = Store::lock(&directory).unwrap().unwrap();
        store.commit(&saved_as(&journal, Format::LATEST)).unwrap();
        let file = scratch
            .path()
            .join(format!("state/{:016x}.journal", journal.id.0));
        fs::copy(file, folder(Format::LATEST).join(name)).unwrap();
    }
}
