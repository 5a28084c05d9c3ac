//! Finding and reading files that may hold keys.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::{self, ErrorKind, Read};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use encoding_rs::Encoding;
use glob::{MatchOptions, Pattern};
use zeroize::Zeroizing;

use crate::{sys, work};

/// The limit for ikeep.toml, and for each secrets file and each file of ipsec.conf.
pub(super) const MAX_KIB: u64 = 16 << 10;
/// How many files may be read by way of `include`, and how deeply.
pub(super) const MAX_FILES: usize = 65_536;
pub(super) const MAX_DEPTH: usize = 8;
/// A file that has not changed for this long is whole, even if it is empty or open for writing.
const REWRITING_TIME: Duration = Duration::from_secs(10);
/// As a shell matches, so an editor's hidden files are passed over.
const AS_A_SHELL: MatchOptions = MatchOptions {
    case_sensitive: true,
    require_literal_separator: true,
    require_literal_leading_dot: true,
};

/// Making sense of this many bytes of a file counts as one piece of [`work`].
const BYTES_PER_PIECE: usize = 256;

type Bytes = Zeroizing<Vec<u8>>;

/// A file that starts with a byte order mark is given as UTF-8, without the mark. Any other is
/// given as it is, because a key need not be valid text.
pub(super) fn read(path: &Path, max_kib: u64) -> io::Result<Bytes> {
    read_open(&open(path)?, max_kib)
}

/// The same for a file that other programs rewrite in place. It gives `None` while one is at work.
pub(super) fn read_whole(path: &Path) -> io::Result<Option<Bytes>> {
    let file = open(path)?;
    let has_writer =
        sys::hold_off_writers(&file).is_err_and(|it| it.kind() == ErrorKind::WouldBlock);
    let bytes = read_open(&file, MAX_KIB)?;
    let is_fresh = || {
        let changed = file.metadata().and_then(|it| it.modified());
        changed.is_ok_and(|it| it.elapsed().is_ok_and(|age| age < REWRITING_TIME))
    };
    Ok((!((has_writer || bytes.is_empty()) && is_fresh())).then_some(bytes))
}

fn open(path: &Path) -> io::Result<File> {
    // A FIFO in the file's place must not stop the daemon.
    File::options()
        .read(true)
        .custom_flags(libc::O_NONBLOCK)
        .open(path)
}

fn read_open(file: &File, max_kib: u64) -> io::Result<Bytes> {
    let max_len = max_kib << 10;
    let too_large = || match max_kib {
        ..1024 => io::Error::other(format!("the file is larger than {max_kib} KiB")),
        _ => io::Error::other(format!("the file is larger than {} MiB", max_kib >> 10)),
    };
    let len = file.metadata()?.len();
    if len > max_len {
        return Err(too_large());
    }
    // With room to spare the buffer never moves, which would leave an unwiped copy.
    let mut bytes = Zeroizing::new(Vec::with_capacity(len as usize + 64));
    if file.take(max_len + 1).read_to_end(&mut bytes)? as u64 > max_len {
        return Err(too_large());
    }
    work::announce(1 + bytes.len() / BYTES_PER_PIECE);
    Ok(match Encoding::for_bom(&bytes) {
        Some((encoding, _)) => Zeroizing::new(encoding.decode(&bytes).0.into_owned().into()),
        None => bytes,
    })
}

/// The files that match a pattern now, and those of the `known` ones that do, in order.
pub(super) fn matching<'a>(
    pattern: &str,
    known: impl Iterator<Item = &'a PathBuf>,
) -> Result<BTreeSet<PathBuf>, String> {
    if !pattern.contains(['*', '?', '[']) {
        return Ok([pattern.into()].into());
    }
    let bad = |error| format!("bad file pattern: {error}");
    let matcher = Pattern::new(pattern).map_err(bad)?;
    let known = known.filter(|path| matcher.matches_path_with(path, AS_A_SHELL));
    glob::glob_with(pattern, AS_A_SHELL)
        .map_err(bad)?
        .map(|found| found.map_err(|error| error.to_string()))
        .chain(known.cloned().map(Ok))
        .collect()
}

/// A pattern that stands in `file`. If it is relative, it starts from that file's folder.
pub(super) fn beside(file: &Path, pattern: &str) -> String {
    let folder = file.parent().unwrap_or(file).to_string_lossy();
    let joined = Path::new(&Pattern::escape(&folder)).join(pattern);
    joined.to_string_lossy().into()
}
