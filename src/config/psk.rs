//! A file that holds one pre-shared key, and what makes any key doubtful.

use std::io::ErrorKind;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use base64::Engine as _;
use base64::engine::general_purpose::STANDARD as BASE64;
use serde::{Deserialize, Serialize};
use zeroize::Zeroizing;

use super::file;
use crate::crypto::Secret;

const MAX_BYTES: usize = 4096;
const MAX_FILE_KIB: u64 = 64;
/// Whoever answers one call in the peer's place can try guesses at the key offline.
const MIN_ADVISED_BYTES: usize = 16;
const QUOTES: [(&str, &str); 4] = [("\"", "\""), ("'", "'"), ("“", "”"), ("‘", "’")];

/// How a file spells its key.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Encoding {
    #[default]
    Text,
    Hex,
    Base64,
}

/// No message has the path, in case the key itself was pasted in its place.
#[derive(Debug, Clone, thiserror::Error)]
pub enum Unusable {
    #[error("the file does not exist; `ikeep genpsk` makes a key")]
    Missing,
    #[error("cannot read the file: {0}")]
    Unreadable(String),
    #[error("the file is empty; `ikeep genpsk` makes a key")]
    Empty,
    #[error("the file must hold the key alone, as one line of at most 4,096 bytes")]
    NotOneLine,
    #[error(
        "the file is not in the encoding that `psk_encoding` names, or holds more than 4,096 bytes"
    )]
    Undecodable,
}

pub fn read(path: &Path, encoding: Encoding) -> Result<Secret, Unusable> {
    let bytes = file::read(path, MAX_FILE_KIB).map_err(|error| match error.kind() {
        ErrorKind::NotFound => Unusable::Missing,
        _ => Unusable::Unreadable(error.to_string()),
    })?;
    let breaks_line = |byte: &u8| matches!(byte, b'\n' | b'\r' | 0);
    match bytes.trim_ascii() {
        [] => Err(Unusable::Empty),
        text if encoding != Encoding::Text => decode(text, encoding).ok_or(Unusable::Undecodable),
        key if key.len() > MAX_BYTES || key.iter().any(breaks_line) => Err(Unusable::NotOneLine),
        key => Ok(key.into()),
    }
}

/// Other daemons' prefixes are allowed, and so are the line breaks that encoders put in.
fn decode(text: &[u8], encoding: Encoding) -> Option<Secret> {
    let mut digits = Zeroizing::new(text.to_vec());
    digits.retain(|byte| !byte.is_ascii_whitespace());
    let decoded = match encoding {
        Encoding::Hex => hex::decode(digits.strip_prefix(b"0x").unwrap_or(&digits)).ok(),
        // Base64 can start with those two characters by chance, but never has two to spare.
        _ => {
            let rest = digits.strip_prefix(b"0s").filter(|_| digits.len() % 4 == 2);
            BASE64.decode(rest.unwrap_or(&digits)).ok()
        }
    };
    decoded
        .map(Secret::from)
        .filter(|key| (1..=MAX_BYTES).contains(&key.expose().len()))
}

/// Reasons to change a key that works.
pub(super) fn doubts(key: &Secret) -> impl Iterator<Item = &'static str> {
    const SHORT: &str = "the key is too short: under 16 bytes it can be guessed; `ikeep genpsk` \
        makes a strong one";
    const QUOTED: &str = "the key is quoted, and the quotes count as part of it; remove them \
        unless the peer's key has them too";
    const ENCODED: &str = "the key starts with 0x or 0s, and is taken as text; if the peer decodes it, \
        set `psk_encoding`";
    let key = key.expose();
    let quoted = QUOTES.iter().any(|(open, close)| {
        let rest = key.strip_prefix(open.as_bytes());
        rest.is_some_and(|rest| rest.ends_with(close.as_bytes()))
    });
    let short = key.len() < MIN_ADVISED_BYTES;
    let encoded = key
        .strip_prefix(b"0x")
        .is_some_and(|rest| rest.iter().all(u8::is_ascii_hexdigit))
        || (key.starts_with(b"0s") && key.len() % 4 == 2);
    short
        .then_some(SHORT)
        .into_iter()
        .chain(quoted.then_some(QUOTED))
        .chain(encoded.then_some(ENCODED))
}

/// Says so if every user can both reach the file and read it.
pub(super) fn exposure(path: &Path) -> Option<&'static str> {
    let allows = |path: &Path, bit| {
        path.metadata()
            .is_ok_and(|it| it.permissions().mode() & bit != 0)
    };
    let path = path.canonicalize().ok()?;
    let exposed = allows(&path, 0o004) && path.ancestors().skip(1).all(|it| allows(it, 0o001));
    exposed.then_some("the file is world-readable, so every user has the key; `chmod 600` it")
}
