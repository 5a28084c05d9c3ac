use std::collections::BTreeMap;
use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::PathBuf;
use std::rc::Rc;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use tempfile::TempDir;

use super::format::{HEADER_LEN, MAX_LEN};
use super::*;
use crate::ike::{Commit, JournalId, RecordKey, Time};

const ID: JournalId = JournalId(1);
const OLD: &[u8] = b"the superseded key";
const NEW: &[u8] = b"the current key";

type Records = BTreeMap<(u64, u64), Vec<u8>>;

struct Fixture(TempDir);

impl Fixture {
    fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    fn directory(&self) -> Rc<Directory> {
        Rc::new(Directory::create(self.0.path()).unwrap())
    }

    fn load(&self) -> (Store, Loaded) {
        let mut store = Store::lock(&self.directory()).unwrap().unwrap();
        let loaded = store.load().unwrap();
        (store, loaded)
    }

    fn path(&self) -> PathBuf {
        self.0.path().join("0000000000000001.journal")
    }

    fn bytes(&self) -> Vec<u8> {
        fs::read(self.path()).unwrap()
    }

    fn files(&self) -> usize {
        fs::read_dir(self.0.path()).unwrap().count()
    }

    /// Journal 1 with a history, beside journal 2.
    fn with_history() -> (Self, Records) {
        let fixture = Self::new();
        let (mut store, _) = fixture.load();
        save(&mut store, 2, &[(1, Some(b"a bystander"))]);
        save(&mut store, 1, &[(1, Some(OLD)), (2, Some(b"soon gone"))]);
        save(&mut store, 1, &[(1, Some(NEW)), (3, Some(b""))]);
        save(&mut store, 1, &[(2, None)]);
        drop(store);
        let whole = records(&fixture.load().1);
        assert_eq!(whole.len(), 3);
        (fixture, whole)
    }
}

fn commit(id: u64, changes: &[(u64, Option<&[u8]>)]) -> Commit {
    let changes = changes.iter();
    Commit {
        journal: JournalId(id),
        format: crate::ike::Format::LATEST,
        changes: (changes.map(|(key, value)| (RecordKey(*key), value.map(Into::into)))).collect(),
    }
}

fn save(store: &mut Store, id: u64, changes: &[(u64, Option<&[u8]>)]) {
    store.commit(&commit(id, changes)).unwrap();
}

fn records(loaded: &Loaded) -> Records {
    let mut records = Records::new();
    for journal in &loaded.journals {
        for (key, value) in &journal.records {
            records.insert((journal.id.0, key.0), value.expose().to_vec());
        }
    }
    records
}

fn contains(bytes: &[u8], part: &[u8]) -> bool {
    bytes.windows(part.len()).any(|window| window == part)
}

fn assert_only_journal_1_is_lost(loaded: &Loaded) {
    assert!(matches!(loaded.unreadable[..], [(ID, _)]));
    assert_eq!(records(loaded), [((2, 1), b"a bystander".to_vec())].into());
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 32, rng_seed: RngSeed::Fixed(1), ..Default::default() })]

    #[test]
    fn any_commits_and_restarts_leave_the_last_value_of_each_record(
        steps in prop::collection::vec(
            (0..3u64, prop::collection::vec((0..4u64, prop::option::of(0..3000usize)), 0..4), any::<bool>()),
            0..60,
        )
    ) {
        let fixture = Fixture::new();
        let (mut store, _) = fixture.load();
        let mut model = Records::new();
        for (fill, (id, changes, restart)) in (1..).zip(steps) {
            let bytes = [fill; 3000];
            let changes: Vec<_> = (changes.iter())
                .map(|(key, len)| (*key, len.map(|len| &bytes[..len])))
                .collect();
            save(&mut store, id, &changes);
            for (key, value) in changes {
                match value {
                    Some(value) => model.insert((id, key), value.to_vec()),
                    None => model.remove(&(id, key)),
                };
            }
            if restart {
                drop(store);
                let loaded;
                (store, loaded) = fixture.load();
                prop_assert_eq!(&records(&loaded), &model);
                prop_assert_eq!(loaded.journals.len(), fixture.files());
            }
        }
    }
}

#[test]
fn a_journal_cut_at_any_length_is_damaged() {
    let (fixture, _) = Fixture::with_history();
    let bytes = fixture.bytes();
    for len in 0..bytes.len() {
        fs::write(fixture.path(), &bytes[..len]).unwrap();
        assert_only_journal_1_is_lost(&fixture.load().1);
    }
}

#[test]
fn any_flipped_bit_is_damage_or_changes_nothing() {
    let (fixture, whole) = Fixture::with_history();
    let bytes = fixture.bytes();
    for bit in 0..bytes.len() * 8 {
        let mut flipped = bytes.clone();
        flipped[bit / 8] ^= 1 << (bit % 8);
        fs::write(fixture.path(), flipped).unwrap();
        let (_, loaded) = fixture.load();
        if loaded.unreadable.is_empty() {
            assert_eq!(records(&loaded), whole);
        } else {
            assert_only_journal_1_is_lost(&loaded);
        }
    }
}

#[test]
fn a_commit_killed_at_any_byte_is_whole_or_absent_and_leaves_one_key() {
    let fixture = Fixture::new();
    let (mut store, _) = fixture.load();
    save(&mut store, 1, &[(1, Some(OLD))]);
    let before = fixture.bytes();
    save(&mut store, 1, &[(1, Some(NEW)), (2, Some(b"with it"))]);
    let after = fixture.bytes();
    drop(store);
    assert!(!contains(&after, OLD));

    let appended = &after[before.len()..];
    for len in 0..=appended.len() {
        fs::write(fixture.path(), [&before, &appended[..len]].concat()).unwrap();
        assert_eq!(records(&fixture.load().1), [((1, 1), OLD.to_vec())].into());
        assert_eq!(fixture.bytes(), before);
    }
    let unerased = [&after[..HEADER_LEN], &before[HEADER_LEN..], appended].concat();
    fs::write(fixture.path(), unerased).unwrap();
    assert_eq!(records(&fixture.load().1).len(), 2);
    assert_eq!(fixture.bytes(), after);
}

#[test]
fn a_removed_record_is_erased_and_an_empty_journal_deleted() {
    let fixture = Fixture::new();
    let (mut store, _) = fixture.load();
    save(&mut store, 1, &[(1, Some(OLD)), (2, Some(NEW))]);
    save(&mut store, 1, &[(1, None)]);
    assert!(!contains(&fixture.bytes(), OLD));
    save(&mut store, 1, &[(2, None)]);
    assert_eq!(fixture.files(), 0);
}

#[test]
fn a_busy_journal_stays_small() {
    let fixture = Fixture::new();
    let (mut store, _) = fixture.load();
    for key in 0..500 {
        save(&mut store, 1, &[(key, None), (key + 1, Some(&[7; 600]))]);
        assert!(fixture.bytes().len() <= 8 << 10);
    }
}

#[test]
fn a_later_format_is_told_from_damage() {
    let (fixture, _) = Fixture::with_history();
    for version in [8, 10] {
        let mut bytes = fixture.bytes();
        bytes[version] += 1;
        let checksum = crc32fast::hash(&bytes[..HEADER_LEN - 4]).to_le_bytes();
        bytes[HEADER_LEN - 4..HEADER_LEN].copy_from_slice(&checksum);
        assert_eq!(read_journal(&bytes), Err(Unreadable::Newer));
    }
}

#[test]
fn a_link_a_renamed_journal_or_a_huge_file_is_not_read() {
    let (fixture, _) = Fixture::with_history();
    let elsewhere = tempfile::NamedTempFile::new().unwrap();
    fs::copy(fixture.path(), &elsewhere).unwrap();
    let file = fs::File::options().write(true).open(fixture.path());
    file.unwrap().set_len(MAX_LEN as u64 + 1).unwrap();
    assert_only_journal_1_is_lost(&fixture.load().1);

    let other = fixture.0.path().join("0000000000000002.journal");
    fs::copy(other, fixture.path()).unwrap();
    assert_only_journal_1_is_lost(&fixture.load().1);

    fs::remove_file(fixture.path()).unwrap();
    symlink(&elsewhere, fixture.path()).unwrap();
    assert_only_journal_1_is_lost(&fixture.load().1);
}

#[test]
fn a_planted_link_is_not_written_through() {
    let fixture = Fixture::new();
    let (mut store, _) = fixture.load();
    let target = tempfile::NamedTempFile::new().unwrap();
    symlink(&target, fixture.0.path().join("draft")).unwrap();
    symlink(&target, fixture.path()).unwrap();
    save(&mut store, 1, &[(1, Some(NEW))]);
    assert_eq!(fs::read(&target).unwrap(), b"");
    assert_eq!(
        fs::metadata(fixture.path()).unwrap().permissions().mode() & 0o777,
        0o600
    );
}

#[test]
fn a_directory_that_others_can_write_or_a_link_to_one_is_refused() {
    let fixture = Fixture::new();
    let link = fixture.0.path().join("link");
    symlink(".", &link).unwrap();
    assert!(
        Directory::create(&link)
            .unwrap_err()
            .to_string()
            .contains("symbolic link")
    );
    for mode in [0o720, 0o702, 0o1777] {
        fs::set_permissions(&fixture.0, Permissions::from_mode(mode)).unwrap();
        let error = Directory::create(fixture.0.path()).unwrap_err();
        assert!(error.to_string().contains("another user can write"));
    }
}

#[test]
fn one_descriptor_gives_one_owner_at_a_time() {
    let fixture = Fixture::new();
    let directory = fixture.directory();
    let first = Store::lock(&directory).unwrap();
    assert!(first.is_some() && Store::lock(&directory).unwrap().is_none());
    drop(first);
    assert!(Store::lock(&directory).unwrap().is_some());
}

#[test]
fn a_journal_that_was_set_aside_goes_after_an_hour_across_restarts() {
    let (fixture, _) = Fixture::with_history();
    fixture.load().0.set_aside(ID, Time(5)).unwrap();
    let (mut store, loaded) = fixture.load();
    assert_eq!((loaded.journals.len(), loaded.unreadable.len()), (1, 0));
    assert_eq!(store.expire(Time(3_600_004)), Some(Time(3_600_005)));
    assert_eq!(fixture.files(), 2);
    assert_eq!(store.expire(Time(3_600_005)), None);
    assert_eq!(fixture.files(), 1);
}

#[test]
fn a_copy_that_a_crash_left_behind_is_brought_in_line() {
    let [ahead, behind] = [Fixture::new(), Fixture::new()];
    let [mut first, mut second] = [ahead.load().0, behind.load().0];
    save(&mut first, 1, &[(1, Some(NEW))]);
    save(&mut first, 2, &[(1, Some(NEW))]);
    save(&mut second, 1, &[(1, Some(OLD))]);
    save(&mut second, 3, &[(1, Some(OLD))]);
    let (wanted, own) = (first.load().unwrap(), second.load().unwrap());
    second.align(&own.journals, &wanted.journals).unwrap();
    for store in [&mut first, &mut second] {
        save(store, 1, &[(2, Some(NEW))]);
    }
    drop((first, second));
    assert_eq!(records(&behind.load().1), records(&ahead.load().1));
}

#[test]
fn deleted_files_are_noticed_and_foreign_ones_kept() {
    let (fixture, _) = Fixture::with_history();
    fs::write(fixture.0.path().join("notes.journal"), "").unwrap();
    let (mut store, _) = fixture.load();
    store.write_manifest(&Manifest::default()).unwrap();
    assert!(!store.lacks_files());
    fs::remove_file(fixture.path()).unwrap();
    assert!(store.lacks_files());
    assert!(store.commit(&commit(1, &[(1, Some(NEW))])).is_err());
    store.clear().unwrap();
    assert_eq!(fixture.files(), 1);
}

#[test]
fn a_manifest_is_current_only_when_whole_and_stamped() {
    let fixture = Fixture::new();
    let (directory, path) = (fixture.directory(), fixture.0.path().join("manifest"));
    let mut manifest = Manifest::default();
    manifest.stamps = vec![7, u64::MAX];
    fixture.load().0.write_manifest(&manifest).unwrap();
    assert!(Manifest::current(&directory, u64::MAX).is_some_and(|it| !it.is_newer()));
    assert_eq!(Manifest::current(&directory, 8), None);
    let bytes = fs::read(&path).unwrap();
    for position in 0..bytes.len() {
        let mut flipped = bytes.clone();
        flipped[position] ^= 1;
        for damaged in [&bytes[..position], &flipped] {
            fs::write(&path, damaged).unwrap();
            assert_eq!(Manifest::read(&directory), None);
        }
    }
}

#[test]
fn three_panics_within_an_hour_condemn_a_journal() {
    let mut manifest = Manifest::default();
    for minute in [0, 30, 61] {
        manifest.note_panic(&[ID], Time(minute * 60_000));
    }
    assert!(manifest.keeps_panicking().is_empty());
    manifest.note_panic(&[JournalId(2), ID], Time(62 * 60_000));
    assert_eq!(manifest.keeps_panicking(), [ID].into());
}
