//! The directories in which the state may be found or kept.
//!
//! A primary and a standby may share no file system, and either may be the first to come back after
//! both were down. So the state is kept where each of the two will look for it.

use std::collections::BTreeSet;
use std::fs;
use std::io::{self, ErrorKind};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use rustix::fs::{AtFlags, CWD, StatxAttributes, StatxFlags, statx};
use serde::{Deserialize, Serialize};

use super::handover::ProcessId;
use super::{Error, Options};
use crate::ike::Role;
use crate::store::{Directory, Manifest};
use crate::xfrm::Stamp;

const DEFAULT: &str = "/run/ikeep";
const PLUTO_MOUNT: &str = "/run/pluto";
const IN_PLUTO_MOUNT: &str = "/run/pluto/ikeep";
/// containerd and CRI-O give each pod a tmpfs here, which outlives the pod's containers.
const IN_POD_MEMORY: &str = "/dev/shm/ikeep";
/// Version 0.1.0 kept a gateway's state here, on the node's disk.
const BESIDE_THE_PSK: &str = "/etc/ipsec.d/ikeep";

/// Who will look for the state in a directory. One that serves nobody is a spare.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Purpose {
    /// An operator chose it, and so it is taken to outlive the gateway's pod.
    pub lasting: bool,
    /// The next primary can open it without the help of another process.
    pub primary: bool,
}

/// How this process knows of a directory.
#[derive(Clone, Copy, PartialEq)]
enum Source {
    Home,
    /// From a process that runs, and that has the directory in its own file system.
    Lent(ProcessId),
    /// A default path that is not this process's home.
    Found,
    /// From a process that runs, and that was lent the directory itself.
    Relayed(ProcessId),
    /// From a process that has ended.
    Left,
}

impl Source {
    /// Of two directories with one purpose, the one with the lower number is preferred.
    fn preference(self) -> u8 {
        match self {
            Self::Home => 0,
            Self::Lent(_) => 1,
            Self::Found => 2,
            Self::Relayed(_) | Self::Left => 3,
        }
    }
}

/// A directory has an entry for each way by which it is known.
#[derive(Clone)]
pub struct StateDir {
    pub directory: Rc<Directory>,
    pub purpose: Purpose,
    source: Source,
}

impl StateDir {
    pub fn is_borrowed(&self) -> bool {
        !matches!(self.source, Source::Home | Source::Found)
    }
}

pub struct StateDirs {
    role: Role,
    home: PathBuf,
    home_purpose: Purpose,
    /// Why the home directory could not be made.
    home_error: Option<String>,
    /// In order of preference, and among equals the latest first.
    known: Vec<StateDir>,
}

impl StateDirs {
    /// A home that is full or read-only is no error: tunnels work unsaved.
    pub fn new(options: &Options, role: Role) -> Result<Self, Error> {
        let (home, lasting) = match &options.state_dir {
            Some(named) => (named.clone(), true),
            None if options.pluto && is_mount(PLUTO_MOUNT) => (IN_PLUTO_MOUNT.into(), false),
            None if options.pluto => (IN_POD_MEMORY.into(), false),
            None => (DEFAULT.into(), role == Role::Standby && is_mount(DEFAULT)),
        };
        let primary = role == Role::Primary;
        let mut state_dirs = Self {
            role,
            home,
            home_purpose: Purpose { lasting, primary },
            home_error: None,
            known: Vec::new(),
        };
        use ErrorKind::{QuotaExceeded, ReadOnlyFilesystem, StorageFull};
        match state_dirs.open_home().map_err(|error| error.kind()) {
            Ok(()) | Err(ReadOnlyFilesystem | StorageFull | QuotaExceeded) => Ok(state_dirs),
            Err(_) => Err(Error(state_dirs.home_error.unwrap_or_default())),
        }
    }

    pub fn home_path(&self) -> &Path {
        &self.home
    }

    pub fn home(&self) -> Option<&Rc<Directory>> {
        let home = self.known.iter().find(|it| it.source == Source::Home)?;
        Some(&home.directory)
    }

    pub fn home_error(&self) -> Option<&str> {
        self.home_error.as_deref()
    }

    /// Makes it again if it was deleted.
    pub fn open_home(&mut self) -> io::Result<()> {
        // One that a running process still looks in stays, so that its loss is reported.
        (self.known)
            .retain(|it| matches!(it.source, Source::Lent(_)) || !it.directory.is_deleted());
        let opened = Directory::create(&self.home);
        self.home_error = opened.as_ref().err().map(|error| {
            let home = self.home.display();
            format!("cannot use the state directory {home}: {error}")
        });
        let directory = opened?;
        self.known.retain(|dir| dir.source != Source::Home);
        self.add(directory, self.home_purpose, Source::Home);
        Ok(())
    }

    /// Opens the home again if its path no longer leads to it, and tells whether it is another now.
    pub fn follow_home(&mut self) -> bool {
        let before = self.home().map(|it| it.identity());
        let found = fs::symlink_metadata(&self.home).map(|it| (it.dev(), it.ino()));
        if before.is_some() && before == found.ok() && self.home_error.is_none() {
            return false;
        }
        self.open_home().is_ok() && self.home().map(|it| it.identity()) != before
    }

    /// Opens the default directories that hold state. A standby in the gateway's own container finds
    /// the last container's state there, and must keep it where the next primary will look.
    pub fn look_around(&mut self) {
        let _ = self.open_home();
        for path in [BESIDE_THE_PSK, DEFAULT, IN_POD_MEMORY, IN_PLUTO_MOUNT] {
            let Some(directory) = Directory::open(path.as_ref()).ok().filter(Manifest::exists)
            else {
                continue;
            };
            let is_chosen = self.home_purpose.lasting && self.home == Path::new(path);
            let purpose = Purpose {
                lasting: false,
                primary: self.role == Role::Standby && path != BESIDE_THE_PSK && !is_chosen,
            };
            self.add(directory, purpose, Source::Found);
        }
    }

    pub fn borrow(
        &mut self,
        directory: Directory,
        purpose: Purpose,
        from: ProcessId,
        relayed: bool,
    ) {
        let source = match relayed {
            true => Source::Relayed(from),
            false => Source::Lent(from),
        };
        self.add(directory, purpose, source);
    }

    fn add(&mut self, directory: Directory, purpose: Purpose, source: Source) {
        (self.known)
            .retain(|it| (&*it.directory, it.purpose, it.source) != (&directory, purpose, source));
        (self.known).retain(|it| it.source != source || !it.directory.is_deleted());
        let dir = StateDir {
            directory: Rc::new(directory),
            purpose,
            source,
        };
        self.known.insert(0, dir);
        self.known.sort_by_key(|dir| dir.source.preference());
    }

    pub fn lender_left(&mut self, lender: ProcessId) {
        for dir in &mut self.known {
            if [Source::Lent(lender), Source::Relayed(lender)].contains(&dir.source) {
                dir.source = Source::Left;
            }
        }
        self.known.sort_by_key(|dir| dir.source.preference());
    }

    /// Lets go of what is neither current nor of use any more, since a descriptor keeps a dead
    /// container's mount alive. The best directory for each purpose stays, however long its process
    /// is away.
    pub fn tidy(&mut self, is_current: impl Fn(&Directory) -> bool) {
        let mut served = Purpose::default();
        let mut kept = Vec::new();
        self.known.retain(|dir| {
            let before = served;
            served.lasting |= dir.purpose.lasting;
            served.primary |= dir.purpose.primary;
            let keep = !matches!(dir.source, Source::Found | Source::Left)
                || served != before
                || (!kept.contains(&dir.directory) && is_current(&dir.directory));
            if keep && dir.source == Source::Left {
                kept.push(dir.directory.clone());
            }
            keep
        });
    }

    /// The directories that the kernel's stamp names, in an order on which all processes agree.
    pub fn current(&self, stamp: Option<Stamp>) -> Vec<Rc<Directory>> {
        let mut current = self.directories(|_| true);
        current.retain(|it| stamp.is_some_and(|stamp| Manifest::current(it, stamp).is_some()));
        current.sort_by_key(|it| it.identity());
        current
    }

    /// The ports on which the kernel's SAs take ESP in UDP. If the current state is out of reach, the
    /// gateway's outdated copy still tells them, and the SAs forward until they are replaced.
    pub fn saved_ports(&mut self, stamp: Option<Stamp>) -> BTreeSet<u16> {
        self.look_around();
        let outdated = self.directories(|it| stamp.is_some() && it.purpose.primary);
        let mut directories = self.current(stamp).into_iter().chain(outdated);
        let manifest = directories.find_map(|it| Manifest::read(&it));
        manifest.unwrap_or_default().ports
    }

    /// For each purpose, the directories that serve it, best first.
    pub fn wanted(&self) -> [Vec<Rc<Directory>>; 2] {
        [
            self.directories(|it| it.purpose.lasting),
            self.directories(|it| it.purpose.primary),
        ]
    }

    /// Where the state may go if none of the wanted directories works. Nobody chose these, so they
    /// must not put keys on a disk.
    pub fn spares(&self) -> Vec<Rc<Directory>> {
        self.directories(|it| it.purpose == Purpose::default() && it.directory.is_in_memory())
    }

    /// What another process needs to carry on: this one's home, the best directory for each purpose,
    /// and those that are `current`.
    pub fn to_lend(&self, current: &[Rc<Directory>]) -> Vec<StateDir> {
        let mut served = Purpose::default();
        let mut state_dirs: Vec<StateDir> = Vec::new();
        for dir in &self.known {
            let purpose = Purpose {
                lasting: dir.purpose.lasting && !served.lasting,
                primary: dir.purpose.primary && !served.primary,
            };
            served.lasting |= purpose.lasting;
            served.primary |= purpose.primary;
            let is_new = state_dirs.iter().all(|it| it.directory != dir.directory);
            let is_needed = dir.source == Source::Home || current.contains(&dir.directory);
            if purpose != Purpose::default() || (is_new && is_needed) {
                state_dirs.push(StateDir {
                    purpose,
                    ..dir.clone()
                });
            }
        }
        state_dirs
    }

    fn directories(&self, matches: impl Fn(&StateDir) -> bool) -> Vec<Rc<Directory>> {
        let mut directories = Vec::new();
        for dir in self.known.iter().filter(|it| matches(it)) {
            if !directories.contains(&dir.directory) {
                directories.push(dir.directory.clone());
            }
        }
        directories
    }
}

fn is_mount(path: &str) -> bool {
    statx(CWD, path, AtFlags::empty(), StatxFlags::empty())
        .is_ok_and(|it| it.stx_attributes.contains(StatxAttributes::MOUNT_ROOT))
}
