//! The directories in which the state may be found or kept.

use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::time::Duration;

use rustix::fs::{AtFlags, CWD, StatxAttributes, StatxFlags, statx};

use super::meeting::Member;
use super::{Error, Options};
use crate::ike::{Role, Time};
use crate::store::{Directory, Manifest};
use crate::xfrm::Stamp;

const DEFAULT: &str = "/run/ikeep";
const PLUTO_MOUNT: &str = "/run/pluto";
const IN_PLUTO_MOUNT: &str = "/run/pluto/ikeep";
const BESIDE_THE_PSK: &str = "/etc/ipsec.d/ikeep";
/// How long a lasting directory keeps its rank after its process left, which may only be restarting.
const GRACE: Duration = Duration::from_secs(60);

/// The owner keeps the state in the directory of the highest rank that works.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Rank {
    /// This process's successor might not find it.
    Borrowed,
    Default,
    /// Another process vouches that it outlives a pod.
    Lasting,
    /// By this process's operator.
    Named,
}

#[derive(Clone, Copy, PartialEq)]
enum Source {
    Home,
    /// A default path that is not this process's home.
    Found,
    Lent(Member),
    /// By a member that left at this time.
    Left(Time),
}

/// A directory has an entry for each way by which it is known.
struct Place {
    directory: Rc<Directory>,
    rank: Rank,
    source: Source,
}

pub struct Places {
    role: Role,
    home: PathBuf,
    home_rank: Rank,
    /// Why the home directory could not be made.
    home_error: Option<String>,
    known: Vec<Place>,
}

impl Places {
    /// A home that is full or read-only is no error: tunnels work unsaved.
    pub fn new(options: &Options, role: Role) -> Result<Self, Error> {
        let (home, home_rank) = match &options.state_dir {
            Some(named) => (named.clone(), Rank::Named),
            None if options.pluto && is_mount(PLUTO_MOUNT) => {
                (IN_PLUTO_MOUNT.into(), Rank::Default)
            }
            None if options.pluto => (BESIDE_THE_PSK.into(), Rank::Default),
            None if role == Role::Standby && is_mount(DEFAULT) => (DEFAULT.into(), Rank::Named),
            None => (DEFAULT.into(), Rank::Default),
        };
        let mut places = Self {
            role,
            home,
            home_rank,
            home_error: None,
            known: Vec::new(),
        };
        use ErrorKind::{QuotaExceeded, ReadOnlyFilesystem, StorageFull};
        match places.open_home().map_err(|error| error.kind()) {
            Ok(()) | Err(ReadOnlyFilesystem | StorageFull | QuotaExceeded) => Ok(places),
            Err(_) => Err(Error(places.home_error.unwrap_or_default())),
        }
    }

    pub fn home(&self) -> &Path {
        &self.home
    }

    pub fn home_error(&self) -> Option<&str> {
        self.home_error.as_deref()
    }

    /// Makes it again if it was deleted.
    pub fn open_home(&mut self) -> io::Result<()> {
        self.known.retain(|place| !place.directory.is_deleted());
        let opened = Directory::create(&self.home);
        self.home_error = opened.as_ref().err().map(|error| {
            let home = self.home.display();
            format!("cannot use the state directory {home}: {error}")
        });
        let directory = opened?;
        self.known.retain(|place| place.source != Source::Home);
        self.add(directory, self.home_rank, Source::Home);
        Ok(())
    }

    /// Opens the default directories that exist. A standby in the gateway's own container finds
    /// the last container's state there, and must leave it where the next one will look.
    pub fn look_around(&mut self) {
        let _ = self.open_home();
        let rank = match self.role {
            Role::Primary => Rank::Borrowed,
            Role::Standby => Rank::Default,
        };
        for path in [DEFAULT, IN_PLUTO_MOUNT, BESIDE_THE_PSK] {
            if let Ok(directory) = Directory::open(Path::new(path)) {
                self.add(directory, rank, Source::Found);
            }
        }
    }

    pub fn borrow(&mut self, directory: Directory, lender: Member, lasting: bool) {
        let rank = if lasting {
            Rank::Lasting
        } else {
            Rank::Borrowed
        };
        self.add(directory, rank, Source::Lent(lender));
    }

    fn add(&mut self, directory: Directory, rank: Rank, source: Source) {
        let same = |place: &Place| *place.directory == directory && place.source == source;
        if !self.known.iter().any(|it| same(it) && it.rank >= rank) {
            self.known.push(Place {
                directory: Rc::new(directory),
                rank,
                source,
            });
        }
    }

    pub fn lender_left(&mut self, lender: Member, now: Time) {
        for place in &mut self.known {
            if place.source == Source::Lent(lender) {
                place.source = Source::Left(now);
            }
        }
    }

    /// Lets go of what is neither current nor of use any more, since a descriptor keeps a dead
    /// container's mount alive. Tells when to call again.
    pub fn tidy(&mut self, now: Time, is_current: impl Fn(&Directory) -> bool) -> Option<Time> {
        let mut next = None;
        let mut kept: Vec<Rc<Directory>> = Vec::new();
        // The latest first, so that a crash loop leaves one entry for a directory.
        self.known.reverse();
        self.known.retain_mut(|place| match place.source {
            Source::Home | Source::Lent(_) => true,
            Source::Found if place.rank == Rank::Default => true,
            _ if kept.contains(&place.directory) => false,
            Source::Left(at) if place.rank == Rank::Lasting && now < at + GRACE => {
                next = super::clock::earliest([next, Some(at + GRACE)]);
                kept.push(place.directory.clone());
                true
            }
            Source::Found | Source::Left(_) => {
                place.rank = Rank::Borrowed;
                kept.push(place.directory.clone());
                is_current(&place.directory)
            }
        });
        self.known.reverse();
        next
    }

    /// The directory that the kernel's stamp names.
    pub fn current(&self, stamp: Option<Stamp>) -> Option<(Rc<Directory>, Manifest)> {
        let stamp = stamp?;
        self.known.iter().find_map(|place| {
            let manifest = Manifest::current(&place.directory, stamp)?;
            Some((place.directory.clone(), manifest))
        })
    }

    pub fn saved_ports(&mut self, stamp: Option<Stamp>) -> BTreeSet<u16> {
        self.look_around();
        self.current(stamp)
            .map(|(_, it)| it.ports)
            .unwrap_or_default()
    }

    /// Those that outrank `present`, or all of them, best first.
    pub fn better_than(&self, present: Option<&Directory>) -> Vec<Rc<Directory>> {
        let is_present = |place: &&Place| Some(&*place.directory) == present;
        let rank = self.known.iter().filter(is_present).map(|it| it.rank).max();
        let mut better: Vec<_> = (self.known.iter())
            .filter(|place| Some(place.rank) > rank)
            .collect();
        better.sort_by_key(|place| (Reverse(place.rank), place.source != Source::Home));
        let mut directories = Vec::new();
        for place in better {
            if !directories.contains(&place.directory) {
                directories.push(place.directory.clone());
            }
        }
        directories
    }

    /// The home directory, and whether it outlives a pod.
    pub fn offer(&self) -> Option<(&Directory, bool)> {
        let home = self.known.iter().find(|it| it.source == Source::Home)?;
        Some((&home.directory, home.rank == Rank::Named))
    }
}

fn is_mount(path: &str) -> bool {
    statx(CWD, path, AtFlags::empty(), StatxFlags::empty())
        .is_ok_and(|it| it.stx_attributes.contains(StatxAttributes::MOUNT_ROOT))
}
