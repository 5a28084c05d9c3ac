//! The bytes of a journal: a header, then records, of which the last with each key counts.

use std::collections::BTreeMap;
use std::ops::Range;

use crate::crypto::Secret;

use crate::ike::{Format, Journal, JournalId, RecordKey};

pub(super) const FORMAT: u16 = 1;
pub(super) const MAX_LEN: usize = 64 << 20;
pub(super) const HEADER_LEN: usize = 28;
const MAGIC: [u8; 8] = *b"ikeepjnl";
const CHECKSUM_LEN: usize = 4;
/// A record's key, the length of its value, and their checksum.
const FRAME_LEN: usize = 16;
/// In place of a length.
const REMOVED: u32 = u32::MAX;

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum Unreadable {
    #[error("it is damaged: {0}")]
    Damaged(&'static str),
    #[error("a later version of ikeep wrote it")]
    Newer,
    #[error("it cannot be read: {0}")]
    Io(std::io::ErrorKind),
}

/// Where a value and its checksum lie. Both are zeroed once the record is superseded.
pub(super) type Slot = Range<u32>;

/// Where the current records of a journal lie.
#[derive(Debug)]
pub(super) struct Layout {
    pub format: Format,
    /// Bytes past this belong to a commit that did not finish.
    pub len: usize,
    /// What `len` would be after compaction.
    pub live: usize,
    slots: BTreeMap<RecordKey, Slot>,
}

impl Layout {
    pub fn new(format: Format) -> Self {
        Self {
            format,
            len: HEADER_LEN,
            live: HEADER_LEN,
            slots: BTreeMap::new(),
        }
    }

    pub fn is_empty(&self) -> bool {
        self.slots.is_empty()
    }

    /// Accounts for one more record at the end, and returns the slot that it supersedes.
    fn push(&mut self, key: RecordKey, value_len: Option<usize>) -> Option<Slot> {
        let start = self.len + FRAME_LEN;
        self.len += record_len(value_len);
        let old = if value_len.is_some() {
            self.live += record_len(value_len);
            self.slots.insert(key, start as u32..self.len as u32)
        } else {
            self.slots.remove(&key)
        }?;
        self.live -= FRAME_LEN + old.len();
        Some(old)
    }

    /// Encodes records for the end of the journal, after `room` zeros. Also returns the slots
    /// that they supersede.
    pub fn append<'a>(
        &mut self,
        room: usize,
        changes: impl Iterator<Item = (RecordKey, Option<&'a [u8]>)> + Clone,
    ) -> (Secret, Vec<Slot>) {
        let lengths = changes.clone().map(|(_, value)| value.map(<[u8]>::len));
        // Sized first, since growing would leave copies behind.
        let len = room + lengths.map(record_len).sum::<usize>();
        let mut bytes = Vec::with_capacity(len);
        bytes.resize(room, 0);
        let mut superseded = Vec::new();
        for (key, value) in changes {
            let len = value.map_or(REMOVED, |value| value.len() as u32);
            put_checked(&mut bytes, &[&key.0.to_le_bytes(), &len.to_le_bytes()]);
            if let Some(value) = value {
                put_checked(&mut bytes, &[value]);
            }
            superseded.extend(self.push(key, value.map(<[u8]>::len)));
        }
        (bytes.into(), superseded)
    }

    /// Writing this commits what was appended.
    pub fn header(&self, id: JournalId) -> Vec<u8> {
        let mut bytes = Vec::with_capacity(HEADER_LEN);
        let fields: [&[u8]; _] = [
            &MAGIC,
            &FORMAT.to_le_bytes(),
            &self.format.0.to_le_bytes(),
            &id.0.to_le_bytes(),
            &(self.len as u32).to_le_bytes(),
        ];
        put_checked(&mut bytes, &fields);
        bytes
    }
}

fn record_len(value_len: Option<usize>) -> usize {
    FRAME_LEN + value_len.map_or(0, |len| len + CHECKSUM_LEN)
}

fn put_checked(bytes: &mut Vec<u8>, fields: &[&[u8]]) {
    let start = bytes.len();
    fields.iter().for_each(|it| bytes.extend_from_slice(it));
    let checksum = crc32fast::hash(&bytes[start..]);
    bytes.extend_from_slice(&checksum.to_le_bytes());
}

/// The bytes of `range` but for the checksum that ends them.
fn checked(bytes: &[u8], range: Range<usize>) -> Result<&[u8], Unreadable> {
    let (data, checksum) = (bytes.get(range))
        .and_then(<[u8]>::split_last_chunk)
        .ok_or(Unreadable::Damaged("it is cut short"))?;
    (crc32fast::hash(data).to_le_bytes() == *checksum)
        .then_some(data)
        .ok_or(Unreadable::Damaged("a checksum is wrong"))
}

fn take<const N: usize>(bytes: &mut &[u8]) -> Result<[u8; N], Unreadable> {
    let (field, rest) =
        (bytes.split_first_chunk()).ok_or(Unreadable::Damaged("it is cut short"))?;
    *bytes = rest;
    Ok(*field)
}

pub(super) struct Parsed {
    pub journal: Journal,
    pub layout: Layout,
    /// Superseded slots that a crash left with their contents.
    pub unerased: Vec<Slot>,
}

pub(super) fn parse(bytes: &[u8]) -> Result<Parsed, Unreadable> {
    let header = &mut checked(bytes, 0..HEADER_LEN)?;
    if take(header)? != MAGIC {
        return Err(Unreadable::Damaged("it is no journal"));
    }
    let (framing, format) = (
        u16::from_le_bytes(take(header)?),
        Format(u16::from_le_bytes(take(header)?)),
    );
    if framing > FORMAT || format > Format::LATEST {
        return Err(Unreadable::Newer);
    }
    let id = JournalId(u64::from_le_bytes(take(header)?));
    let committed = u32::from_le_bytes(take(header)?) as usize;
    let bytes = (bytes.get(..committed)).ok_or(Unreadable::Damaged("it is cut short"))?;

    let span = |slot: &Slot| slot.start as usize..slot.end as usize;
    let mut layout = Layout::new(format);
    let mut unerased = Vec::new();
    while layout.len != committed {
        let frame = &mut checked(bytes, layout.len..layout.len + FRAME_LEN)?;
        let key = RecordKey(u64::from_le_bytes(take(frame)?));
        let len = Some(u32::from_le_bytes(take(frame)?)).filter(|len| *len != REMOVED);
        unerased.extend(layout.push(key, len.map(|len| len as usize)));
    }
    unerased.retain(|slot| bytes[span(slot)].iter().fold(0, |any, byte| any | byte) != 0);
    let records = (layout.slots.iter())
        .map(|(key, slot)| Ok((*key, checked(bytes, span(slot))?.into())))
        .collect::<Result<_, _>>()?;
    Ok(Parsed {
        journal: Journal {
            id,
            format,
            records,
        },
        layout,
        unerased,
    })
}

/// The current records in the bytes of a journal's file.
pub fn read_journal(bytes: &[u8]) -> Result<Journal, Unreadable> {
    parse(bytes).map(|parsed| parsed.journal)
}
