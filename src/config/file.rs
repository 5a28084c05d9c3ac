//! Reading a file that may hold keys.

use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use encoding_rs::Encoding;
use zeroize::Zeroizing;

/// The limit for ikeep.toml and for each secrets file.
pub(super) const MAX_KIB: u64 = 16 << 10;

/// A file that starts with a byte order mark is given as UTF-8, without the mark. Any other is
/// given as it is, because a key need not be valid text.
pub(super) fn read(path: &Path, max_kib: u64) -> io::Result<Zeroizing<Vec<u8>>> {
    let max_len = max_kib << 10;
    let too_large = || match max_kib {
        ..1024 => io::Error::other(format!("the file is larger than {max_kib} KiB")),
        _ => io::Error::other(format!("the file is larger than {} MiB", max_kib >> 10)),
    };
    // A FIFO in the file's place must not stop the daemon.
    let file = File::options()
        .read(true)
        .custom_flags(libc::O_NONBLOCK)
        .open(path)?;
    let len = file.metadata()?.len();
    if len > max_len {
        return Err(too_large());
    }
    // With room to spare the buffer never moves, which would leave an unwiped copy.
    let mut bytes = Zeroizing::new(Vec::with_capacity(len as usize + 64));
    if file.take(max_len + 1).read_to_end(&mut bytes)? as u64 > max_len {
        return Err(too_large());
    }
    Ok(match Encoding::for_bom(&bytes) {
        Some((encoding, _)) => Zeroizing::new(encoding.decode(&bytes).0.into_owned().into()),
        None => bytes,
    })
}
