//! A directory that is known by its descriptor, since it may belong to another container.

use std::fs::{DirBuilder, File};
use std::io::{self, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::DirBuilderExt;
use std::path::Path;

use rustix::fs::{self, AtFlags, Dir, FlockOperation, Mode, OFlags};
use rustix::io::Errno;

/// Where a file is written before it gets its name.
pub(super) const DRAFT: &str = "draft";
const AS_DIRECTORY: OFlags = OFlags::DIRECTORY.union(OFlags::CLOEXEC);

#[derive(Debug)]
pub struct Directory {
    fd: OwnedFd,
    /// Device and inode.
    identity: (u64, u64),
    label: String,
    in_memory: bool,
}

/// The time of a directory's last change, and its size.
pub(super) type Version = (i64, u64, i64);

/// Ownership of a directory, until this is dropped or the process dies.
pub struct Lock(#[expect(dead_code, reason = "closing it unlocks")] OwnedFd);

impl Directory {
    pub fn create(path: &Path) -> io::Result<Self> {
        DirBuilder::new().recursive(true).mode(0o700).create(path)?;
        let directory = Self::open(path)?;
        // As a volume comes. The mode of a directory that has other uses is not ours to change.
        if directory.names()?.is_empty() {
            let _ = fs::fchmod(&directory.fd, Mode::RWXU);
        }
        Ok(directory)
    }

    pub fn open(path: &Path) -> io::Result<Self> {
        let fd = fs::open(path, AS_DIRECTORY | OFlags::NOFOLLOW, Mode::empty());
        if fd.is_err() && path.is_symlink() {
            return Err(refusal("it is a symbolic link; name the directory itself"));
        }
        Self::adopt(fd?, path.display().to_string())
    }

    /// `label` is what logs call it.
    pub fn adopt(fd: OwnedFd, label: String) -> io::Result<Self> {
        let stat = fs::fstat(&fd)?;
        if stat.st_uid != rustix::process::geteuid().as_raw() || stat.st_mode & 0o022 != 0 {
            return Err(refusal(
                "another user can write to it; give it to ikeep's user, with mode 0700",
            ));
        }
        Ok(Self {
            in_memory: fs::fstatfs(&fd).is_ok_and(|it| it.f_type == libc::TMPFS_MAGIC),
            fd,
            identity: (stat.st_dev, stat.st_ino),
            label,
        })
    }

    pub fn label(&self) -> &str {
        &self.label
    }

    pub fn identity(&self) -> (u64, u64) {
        self.identity
    }

    pub fn is_in_memory(&self) -> bool {
        self.in_memory
    }

    pub fn is_deleted(&self) -> bool {
        fs::fstat(&self.fd).is_ok_and(|stat| stat.st_nlink == 0)
    }

    /// It changes when a file comes or goes. The time is too coarse for that by itself, so only a
    /// tmpfs has one: there the size counts the files.
    pub(super) fn version(&self) -> Option<Version> {
        let stat = fs::fstat(&self.fd).ok().filter(|_| self.in_memory)?;
        Some((stat.st_ctime, stat.st_ctime_nsec, stat.st_size))
    }

    /// `None` if another process has it. The lock is on the directory itself, so it works where
    /// no file can be made, and on a descriptor of its own, since a passed one shares its locks.
    pub fn try_lock(&self) -> io::Result<Option<Lock>> {
        let fd = fs::openat(&self.fd, ".", AS_DIRECTORY, Mode::empty())?;
        match fs::flock(&fd, FlockOperation::NonBlockingLockExclusive) {
            Ok(()) => Ok(Some(Lock(fd))),
            Err(Errno::WOULDBLOCK) => Ok(None),
            Err(errno) => Err(errno.into()),
        }
    }

    pub(super) fn names(&self) -> io::Result<Vec<String>> {
        let mut names = Vec::new();
        for entry in Dir::read_from(&self.fd)? {
            match entry?.file_name().to_str() {
                Ok("." | "..") | Err(_) => {}
                Ok(name) => names.push(name.to_owned()),
            }
        }
        Ok(names)
    }

    /// Follows no link, and does not wait for a FIFO.
    pub(super) fn file(&self, name: &str, access: OFlags) -> io::Result<File> {
        let flags = access | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
        Ok(fs::openat(&self.fd, name, flags, Mode::RUSR | Mode::WUSR)?.into())
    }

    /// Gives `name` these contents in one step.
    pub(super) fn replace(&self, name: &str, contents: &[u8]) -> io::Result<File> {
        let create = || self.file(DRAFT, OFlags::RDWR | OFlags::CREATE | OFlags::EXCL);
        let mut file = create().or_else(|_| self.remove(DRAFT).and_then(|()| create()))?;
        let written = file.write_all(contents);
        if let Err(error) = written.and_then(|()| self.rename(DRAFT, name)) {
            let _ = self.remove(DRAFT);
            return Err(error);
        }
        Ok(file)
    }

    pub(super) fn rename(&self, from: &str, to: &str) -> io::Result<()> {
        Ok(fs::renameat(&self.fd, from, &self.fd, to)?)
    }

    /// A file that is already gone is no error.
    pub(super) fn remove(&self, name: &str) -> io::Result<()> {
        match fs::unlinkat(&self.fd, name, AtFlags::empty()) {
            Ok(()) | Err(Errno::NOENT) => Ok(()),
            Err(errno) => Err(errno.into()),
        }
    }
}

fn refusal(why: &str) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidInput, why)
}

impl PartialEq for Directory {
    fn eq(&self, other: &Self) -> bool {
        self.identity == other.identity
    }
}

impl AsFd for Directory {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}
