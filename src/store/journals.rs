//! Loading and saving journals, in a directory that this process owns.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::rc::Rc;
use std::time::Duration;

use rustix::fs::OFlags;
use zeroize::Zeroizing;

use super::directory::{DRAFT, Version};
use super::format::{self, HEADER_LEN, Layout, MAX_LEN, Parsed, Slot};
use super::{Directory, Lock, Manifest, Unreadable, manifest};
use crate::crypto::Secret;
use crate::ike::{Commit, Format, Journal, JournalId, RecordKey, Time};

/// A shorter journal is not worth compacting.
const COMPACT_FROM: usize = 8 << 10;
/// Long enough to take a copy for a bug report. The file holds keys.
const KEEP_ASIDE: Duration = Duration::from_secs(3600);

/// After any error it no longer matches its files, and is good only for [`Store::clear`].
pub struct Store {
    directory: Rc<Directory>,
    _lock: Lock,
    layouts: BTreeMap<JournalId, Layout>,
    /// The file of the last commit, since a handshake makes several in a row.
    recent: Option<(JournalId, File)>,
    /// The journals that were set aside, by when they are to go.
    aside: Vec<(Time, String)>,
    /// The version of the directory in which no file was last found missing.
    whole_at: Option<Version>,
}

#[derive(Default)]
pub struct Loaded {
    pub journals: Vec<Journal>,
    pub unreadable: Vec<(JournalId, Unreadable)>,
    /// Why what a crash left behind could not be erased. The journals are good even so.
    pub failure: Option<io::Error>,
}

enum Name {
    Journal(JournalId),
    Aside(Time),
}

fn name(id: JournalId) -> String {
    format!("{:016x}.journal", id.0)
}

fn classify(file: &str) -> Option<Name> {
    let (id, rest) = file.split_once('.')?;
    let id = JournalId(u64::from_str_radix(id, 16).ok()?);
    match rest.strip_prefix("aside-") {
        Some(until) => Some(Name::Aside(Time(until.parse().ok()?))),
        None => (file == name(id)).then_some(Name::Journal(id)),
    }
}

impl Store {
    /// `None` while another process owns the directory.
    pub fn lock(directory: &Rc<Directory>) -> io::Result<Option<Self>> {
        Ok(directory.try_lock()?.map(|lock| Self {
            directory: directory.clone(),
            _lock: lock,
            layouts: BTreeMap::new(),
            recent: None,
            aside: Vec::new(),
            whole_at: None,
        }))
    }

    pub fn directory(&self) -> &Rc<Directory> {
        &self.directory
    }

    /// Also erases what an interrupted commit left behind.
    pub fn load(&mut self) -> io::Result<Loaded> {
        let mut loaded = Loaded::default();
        let mut buffer = Zeroizing::new(vec![0; 2 * COMPACT_FROM]);
        self.aside.clear();
        for file in self.directory.names()? {
            let mut erased = Ok(());
            match classify(&file) {
                Some(Name::Journal(id)) => match self.read(id, &mut buffer) {
                    Ok((parsed, len)) => {
                        erased = self.repair(&parsed, len);
                        self.layouts.insert(id, parsed.layout);
                        loaded.journals.push(parsed.journal);
                    }
                    Err(why) => loaded.unreadable.push((id, why)),
                },
                Some(Name::Aside(until)) => self.aside.push((until, file)),
                None if file == DRAFT => erased = self.directory.remove(DRAFT),
                None => {}
            }
            loaded.failure = erased.err().or(loaded.failure);
        }
        Ok(loaded)
    }

    /// Also returns the file's length.
    fn read(
        &self,
        id: JournalId,
        buffer: &mut Zeroizing<Vec<u8>>,
    ) -> Result<(Parsed, usize), Unreadable> {
        let failed = |error: io::Error| Unreadable::Io(error.kind());
        let file = (self.directory.file(&name(id), OFlags::RDONLY)).map_err(failed)?;
        // Most fit the buffer, and then one system call is enough.
        let mut len = file.read_at(buffer, 0).map_err(failed)?;
        if len == buffer.len() {
            len = file.metadata().map_err(failed)?.len() as usize;
            if len > MAX_LEN {
                return Err(Unreadable::Damaged("it is over the size limit"));
            }
            *buffer = Zeroizing::new(vec![0; len + 1]);
            file.read_exact_at(&mut buffer[..len], 0).map_err(failed)?;
        }
        let parsed = format::parse(&buffer[..len])?;
        if parsed.journal.id != id {
            return Err(Unreadable::Damaged("it has another journal's name"));
        }
        Ok((parsed, len))
    }

    fn repair(&self, parsed: &Parsed, len: usize) -> io::Result<()> {
        if parsed.unerased.is_empty() && len == parsed.layout.len {
            return Ok(());
        }
        let file = (self.directory).file(&name(parsed.journal.id), OFlags::WRONLY)?;
        file.set_len(parsed.layout.len as u64)?;
        erase(&file, &parsed.unerased)
    }

    /// Saves all of the changes or, if the process dies, possibly none.
    pub fn commit(&mut self, commit: &Commit) -> io::Result<()> {
        let (id, format) = (commit.journal, commit.format);
        let changes = (commit.changes.iter())
            .map(|(key, value)| (*key, value.as_ref().map(|it| it.expose())));
        let recent = self.recent.take().filter(|(it, _)| *it == id);
        let Some(layout) = self.layouts.get_mut(&id).filter(|it| it.format == format) else {
            return self.write(id, format, changes);
        };
        let end = layout.len;
        let (bytes, superseded) = layout.append(0, changes);
        if layout.is_empty() {
            self.layouts.remove(&id);
            return self.directory.remove(&name(id));
        }
        within_limit(layout)?;
        let file = match recent {
            Some((_, file)) => file,
            None => self.directory.file(&name(id), OFlags::WRONLY)?,
        };
        file.write_all_at(bytes.expose(), end as u64)?;
        // It lies within one page, so no signal can split this write.
        file.write_all_at(&layout.header(id), 0)?;
        if layout.len > COMPACT_FROM.max(2 * layout.live) {
            let mut buffer = Zeroizing::new(vec![0; layout.len + 1]);
            let (parsed, _) = self.read(id, &mut buffer).map_err(io::Error::other)?;
            let records = parsed.journal.records.iter();
            return self.write(
                id,
                format,
                records.map(|(key, value)| (*key, Some(value.expose()))),
            );
        }
        erase(&file, &superseded)?;
        self.recent = Some((id, file));
        Ok(())
    }

    fn write<'a>(
        &mut self,
        id: JournalId,
        format: Format,
        records: impl Iterator<Item = (RecordKey, Option<&'a [u8]>)> + Clone,
    ) -> io::Result<()> {
        let mut layout = Layout::new(format);
        let (mut bytes, superseded) = layout.append(HEADER_LEN, records);
        if layout.is_empty() {
            return Ok(());
        }
        within_limit(&layout)?;
        bytes.expose_mut()[..HEADER_LEN].copy_from_slice(&layout.header(id));
        let file = self.directory.replace(&name(id), bytes.expose())?;
        erase(&file, &superseded)?;
        self.layouts.insert(id, layout);
        self.recent = Some((id, file));
        Ok(())
    }

    /// Makes this copy of the state, from which `own` was loaded, the same as another. A journal
    /// changes in one step, so the copy can be resumed at any moment.
    pub fn align(&mut self, own: &[Journal], other: &[Journal]) -> io::Result<()> {
        let mut own: BTreeMap<_, _> = own.iter().map(|it| (it.id, it)).collect();
        for journal in other {
            if !own
                .remove(&journal.id)
                .is_some_and(|it| are_alike(it, journal))
            {
                let records = journal.records.iter();
                let records = records.map(|(key, value)| (*key, Some(value.expose())));
                self.write(journal.id, journal.format, records)?;
            }
        }
        own.into_keys().try_for_each(|id| {
            self.layouts.remove(&id);
            self.directory.remove(&name(id))
        })
    }

    /// Closes the last commit's file, so that the next commit notices if it was deleted.
    pub fn rest(&mut self) {
        self.recent = None;
    }

    pub fn write_manifest(&self, manifest: &Manifest) -> io::Result<()> {
        manifest.write(&self.directory)
    }

    /// Whether the manifest or a journal was deleted. The names are read only after a change, and a
    /// failure to read them, as when descriptors are short, proves nothing.
    pub fn lacks_files(&mut self) -> bool {
        if self.directory.is_deleted() {
            return true;
        }
        let version = self.directory.version();
        if version.is_some() && version == self.whole_at {
            return false;
        }
        let Ok(names) = self.directory.names() else {
            return false;
        };
        let journals = names.iter().filter(
            |it| matches!(classify(it), Some(Name::Journal(id)) if self.layouts.contains_key(&id)),
        );
        let is_whole =
            journals.count() == self.layouts.len() && names.iter().any(|it| it == manifest::NAME);
        self.whole_at = version.filter(|_| is_whole);
        !is_whole
    }

    /// Takes a journal out of use, and returns the name under which it stays for an hour.
    pub fn set_aside(&mut self, id: JournalId, now: Time) -> io::Result<String> {
        self.layouts.remove(&id);
        let until = now + KEEP_ASIDE;
        let aside = format!("{:016x}.aside-{}", id.0, until.0);
        self.directory.rename(&name(id), &aside)?;
        self.aside.push((until, aside.clone()));
        Ok(aside)
    }

    /// Removes what was set aside long enough ago, and tells when to call again.
    pub fn expire(&mut self, now: Time) -> Option<Time> {
        for (_, file) in self.aside.extract_if(.., |(until, _)| *until <= now) {
            let _ = self.directory.remove(&file);
        }
        self.aside.iter().map(|(until, _)| *until).min()
    }

    /// Removes every file that ikeep made, the manifest first, and no other.
    pub fn clear(&mut self) -> io::Result<()> {
        self.layouts.clear();
        self.recent = None;
        self.aside.clear();
        self.directory.remove(manifest::NAME)?;
        (self.directory.names()?.iter())
            .filter(|file| *file == DRAFT || classify(file).is_some())
            .try_for_each(|file| self.directory.remove(file))
    }
}

/// Not in constant time, which is slow. Both are our own, so there is nobody to learn from that.
fn are_alike(one: &Journal, other: &Journal) -> bool {
    fn plain((key, value): &(RecordKey, Secret)) -> (RecordKey, &[u8]) {
        (*key, value.expose())
    }
    one.format == other.format
        && one
            .records
            .iter()
            .map(plain)
            .eq(other.records.iter().map(plain))
}

fn within_limit(layout: &Layout) -> io::Result<()> {
    (layout.len <= MAX_LEN)
        .then_some(())
        .ok_or(io::ErrorKind::FileTooLarge.into())
}

fn erase(file: &File, slots: &[Slot]) -> io::Result<()> {
    (slots.iter()).try_for_each(|slot| file.write_all_at(&vec![0; slot.len()], slot.start.into()))
}
