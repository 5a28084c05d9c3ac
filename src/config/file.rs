//! Reading a file that may hold keys.

use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use zeroize::Zeroizing;

const MAX_LEN: u64 = 16 << 20;

pub(super) fn read(path: &Path) -> io::Result<Zeroizing<Vec<u8>>> {
    let too_large = || io::Error::other("the file is larger than 16 MiB");
    // A FIFO in the file's place must not stop the daemon.
    let file = File::options()
        .read(true)
        .custom_flags(libc::O_NONBLOCK)
        .open(path)?;
    let len = file.metadata()?.len();
    if len > MAX_LEN {
        return Err(too_large());
    }
    // With room to spare the buffer never moves, which would leave an unwiped copy.
    let mut bytes = Zeroizing::new(Vec::with_capacity(len as usize + 64));
    if file.take(MAX_LEN + 1).read_to_end(&mut bytes)? as u64 > MAX_LEN {
        return Err(too_large());
    }
    Ok(bytes)
}

pub(super) fn without_bom(bytes: &[u8]) -> &[u8] {
    bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes)
}
