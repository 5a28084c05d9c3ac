//! The rows of cert9.db and key4.db. Each is a PKCS#11 object, whose attributes are the columns.

use std::collections::{HashMap, HashSet};
use std::path::Path;
use std::time::Duration;

use rusqlite::{Connection, OpenFlags};

use crate::pki::{Certificate, Flaw};

pub(super) const FILES: [&str; 2] = ["cert9.db", "key4.db"];
/// The daemon waits this long for a tool that is writing, and otherwise tries again later.
const BUSY_TIME: Duration = Duration::from_millis(200);
const MAX_ROWS: usize = 1 << 18;

// A column's name is `a` and the attribute's number in hex.
const CLASS: &str = "a0";
const LABEL: &str = "a3";
pub(super) const VALUE: &str = "a11";
const ISSUER: &str = "a81";
const SERIAL: &str = "a82";
const KEY_ID: &str = "a102";

const CERTIFICATE: u32 = 1;
const PRIVATE_KEY: u32 = 3;
const REVOCATION_LIST: u32 = 0xce53_4351;
/// How a CA is marked with `C`: the class of the row, and a column with its value. The second form is
/// that of PKCS#11 3.2, which newer versions of NSS write.
const TRUSTED_CA: [(u32, &str, u32); 2] =
    [(0xce53_4353, "ace536358", 0xce53_4352), (0x0b, "a62c", 2)];

/// The columns that have a value.
pub(super) struct Row(HashMap<String, Vec<u8>>);

pub(super) struct Entry {
    pub nickname: String,
    pub certificate: Result<Certificate, Flaw>,
    pub key_id: Vec<u8>,
    pub is_trusted_ca: bool,
}

#[derive(Default)]
pub(super) struct Tables {
    pub certificates: Vec<Entry>,
    pub revocation_lists: Vec<Vec<u8>>,
    /// By the ID that their certificates have too. They are still encrypted.
    pub keys: HashMap<Vec<u8>, Row>,
    /// The salt of all keys, and a known text that is encrypted as they are.
    pub password: Option<Row>,
}

impl Row {
    pub fn get(&self, column: &str) -> Option<&[u8]> {
        self.0.get(column).map(Vec::as_slice)
    }

    pub fn number(&self, column: &str) -> Option<u32> {
        self.get(column)?.try_into().ok().map(u32::from_be_bytes)
    }

    fn is(&self, class: u32) -> bool {
        self.number(CLASS) == Some(class)
    }

    /// What ties a certificate to its trust.
    fn issuer_and_serial(&self) -> Option<(&[u8], &[u8])> {
        self.get(ISSUER).zip(self.get(SERIAL))
    }
}

fn open(path: &Path) -> rusqlite::Result<Connection> {
    let flags = OpenFlags::SQLITE_OPEN_READ_ONLY | OpenFlags::SQLITE_OPEN_NO_MUTEX;
    let file = Connection::open_with_flags(path, flags)?;
    file.busy_timeout(BUSY_TIME)?;
    Ok(file)
}

/// All columns are asked for, since each version of NSS has other ones.
fn rows(file: &Connection, from: &str) -> rusqlite::Result<Vec<Row>> {
    let mut query = file.prepare(&format!("SELECT * FROM {from} LIMIT {MAX_ROWS}"))?;
    let names = Vec::from_iter(query.column_names().map(String::from));
    let read = |row: &rusqlite::Row<'_>| {
        let value = |(index, name): (usize, &String)| {
            let bytes = row.get_ref(index).ok()?.as_bytes().ok()?;
            Some((name.clone(), bytes.to_vec()))
        };
        Ok(Row(names.iter().enumerate().filter_map(value).collect()))
    };
    query.query_map([], read)?.collect()
}

impl Tables {
    pub fn read(folder: &Path) -> rusqlite::Result<Self> {
        let [public, private] = FILES.map(|name| open(&folder.join(name)));
        let (public, private) = (rows(&public?, "nssPublic")?, private?);
        let marks_ca = |row: &&Row| {
            (TRUSTED_CA.iter())
                .any(|&(class, column, value)| row.is(class) && row.number(column) == Some(value))
        };
        let trusted: HashSet<_> = public
            .iter()
            .filter(marks_ca)
            .filter_map(Row::issuer_and_serial)
            .collect();
        let entry = |row: &Row| {
            let nickname = String::from_utf8_lossy(row.get(LABEL).unwrap_or_default());
            Some(Entry {
                nickname: nickname.trim_end_matches('\0').into(),
                certificate: Certificate::parse(row.get(VALUE)?),
                key_id: row.get(KEY_ID).unwrap_or_default().into(),
                is_trusted_ca: row
                    .issuer_and_serial()
                    .is_some_and(|it| trusted.contains(&it)),
            })
        };
        let of_class = |class| public.iter().filter(move |row| row.is(class));
        let keys = rows(&private, "nssPrivate")?
            .into_iter()
            .filter(|row| row.is(PRIVATE_KEY));
        Ok(Self {
            certificates: of_class(CERTIFICATE).filter_map(entry).collect(),
            revocation_lists: of_class(REVOCATION_LIST)
                .filter_map(|row| Some(row.get(VALUE)?.into()))
                .collect(),
            keys: keys
                .filter_map(|row| Some((row.get(KEY_ID)?.into(), row)))
                .collect(),
            password: rows(&private, "metaData WHERE id = 'password'")?.pop(),
        })
    }
}
