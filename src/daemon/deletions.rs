//! Prompt notice that a file was deleted from the state directory or beside the control socket.
//!
//! This uses dnotify and not inotify. It takes a descriptor, which is all that there is of another
//! container's directory. It has no limit per user, which a busy node would have used up. And a
//! process that ends does not wait for its watches to be freed, which would delay a takeover.

use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;
use std::rc::Rc;

use rustix::fs::{CWD, Mode, OFlags, openat};

use crate::store::Directory;
use crate::sys;

/// SIGIO comes once, for the first file that leaves any of the directories.
#[derive(Default)]
pub struct Deletions(#[expect(dead_code, reason = "closing them ends the watch")] Vec<OwnedFd>);

impl Deletions {
    /// What cannot be watched is still inspected with each period of the watchdog.
    pub fn watch(directories: &[Rc<Directory>], socket: Option<&Path>) -> Self {
        let flags = OFlags::DIRECTORY | OFlags::CLOEXEC;
        let open = |at, path: &Path| openat(at, Path::new(".").join(path), flags, Mode::empty());
        let state = directories.iter().map(|it| open(it.as_fd(), ".".as_ref()));
        let control = socket.and_then(Path::parent).map(|it| open(CWD, it));
        let opened = state.chain(control).flatten();
        Self(
            opened
                .filter(|it| sys::signal_deletion(it).is_ok())
                .collect(),
        )
    }
}
