//! From a state directory and the kernel's tables to a running engine.

use std::cmp::Reverse;
use std::os::unix::net::UnixDatagram;
use std::panic::{self, AssertUnwindSafe};

use super::handover::TakeoverLock;
use super::saver::Saver;
use super::state_dirs::StateDirs;
use super::{Error, clock};
use crate::crypto::OsRandom;
use crate::ike::{Dump, Engine, Format, Journal, JournalId, Rejected, Role, Start};
use crate::store::{Loaded, Manifest, Store, Unreadable};
use crate::submariner::Gateway;
use crate::work;
use crate::xfrm::Kernel;

/// More than are opened between looking for the state and having read it.
const DESCRIPTORS: usize = 16;
/// What resuming one journal costs, in the watchdog's pieces of work.
const WORK_PER_JOURNAL: usize = 5;

/// The current state, locked and read, and not yet changed.
pub struct Saved {
    saver: Saver,
    loaded: Loaded,
    /// Held until the stamp has changed. A fresh start needs none.
    lock: Option<TakeoverLock>,
}

pub enum Search {
    Found(Box<Saved>),
    /// No directory within reach is current.
    Nothing,
    /// Another process owns the state, or is about to.
    Locked,
    /// A later version wrote it. Only a standby gets this: a primary sets such journals aside.
    Newer,
}

/// A file that cannot be opened looks like one that is missing or damaged, so a process that is
/// short of descriptors would discard good state.
fn check_descriptors() -> Result<(), Error> {
    let spare: Result<Vec<_>, _> = (0..DESCRIPTORS).map(|_| UnixDatagram::unbound()).collect();
    spare.map(drop).map_err(|error| {
        Error(format!(
            "cannot take the state, which is left as it is: {error}"
        ))
    })
}

pub fn search(
    kernel: &mut Kernel,
    state_dirs: &mut StateDirs,
    role: Role,
) -> Result<Search, Error> {
    check_descriptors()?;
    state_dirs.look_around();
    let current = state_dirs.current(kernel.stamp()?);
    if current.is_empty() {
        return Ok(Search::Nothing);
    }
    let is_standby = role == Role::Standby;
    if is_standby && (current.iter().filter_map(|it| Manifest::read(it))).any(|it| it.is_newer()) {
        return Ok(Search::Newer);
    }
    let stores: Result<Option<Vec<_>>, _> = current.iter().map(Store::lock).collect();
    let Some(stores) = stores? else {
        return Ok(Search::Locked);
    };
    // The locks do not keep out a process that can reach only another copy.
    let Some(lock) = TakeoverLock::take()? else {
        return Ok(Search::Locked);
    };
    // The last owner may have changed the stamp and the manifests just before it let go.
    let stamp = kernel.stamp()?;
    let mut copies = Vec::new();
    for mut store in stores {
        if let Some(manifest) = stamp.and_then(|it| Manifest::current(store.directory(), it)) {
            copies.push((store.load()?, store, manifest));
        }
    }
    // Any copy will do, but one may have been damaged.
    copies.sort_by_key(|(loaded, ..)| (Reverse(loaded.journals.len()), loaded.failure.is_some()));
    let mut copies = copies.into_iter();
    let Some((loaded, store, manifest)) = copies.next() else {
        return Ok(Search::Locked);
    };
    if is_standby && (loaded.unreadable.iter()).any(|(_, why)| *why == Unreadable::Newer) {
        return Ok(Search::Newer);
    }
    // The others stay current throughout, in case this process is about to die. One that is left
    // out here is outdated by the next stamp, and then written anew.
    let mut stores = vec![store];
    for (own, mut store, _) in copies {
        let is_sound = own.failure.is_none() && own.unreadable.is_empty();
        if is_sound
            && loaded.unreadable.is_empty()
            && store.align(&own.journals, &loaded.journals).is_ok()
        {
            stores.push(store);
        }
    }
    Ok(Search::Found(Box::new(Saved {
        saver: Saver::new(stores, manifest, stamp),
        loaded,
        lock: Some(lock),
    })))
}

pub fn fresh(kernel: &mut Kernel, state_dirs: &mut StateDirs) -> Result<Box<Saved>, Error> {
    state_dirs.tidy(|_| false);
    if let Some(home) = state_dirs.home().filter(|it| Manifest::exists(it)) {
        tracing::warn!(
            "discarding the state in {}: it is damaged, outdated, or from another boot or \
             network namespace",
            home.label()
        );
    }
    let mut saver = Saver::new(Vec::new(), Manifest::default(), None);
    saver.relocate(kernel, state_dirs, None)?;
    Ok(Box::new(Saved {
        saver,
        loaded: Loaded::default(),
        lock: None,
    }))
}

impl Saved {
    pub fn resume(self, kernel: &mut Kernel, role: Role) -> Result<(Engine, Saver), Error> {
        let Self {
            mut saver,
            mut loaded,
            lock,
        } = self;
        let manifest = &mut saver.manifest;
        match role {
            Role::Primary => {
                manifest.generation = manifest.generation.saturating_add(1);
                manifest.orphaned = None;
                manifest.primary_reads = Format::LATEST;
            }
            Role::Standby => {
                manifest.takeovers += 1;
                manifest.orphaned.get_or_insert(clock::now());
            }
        }
        let source = saver.labels();
        saver.restamp(kernel)?;
        drop(lock);
        // The failure is that of the first copy, from which the journals were loaded.
        saver.write(kernel, |_, _| loaded.failure.take().map_or(Ok(()), Err))?;

        let mut journals = loaded.journals;
        let panicking = saver.manifest.keeps_panicking();
        let mut rejected: Vec<_> = (loaded.unreadable.iter())
            .map(|(id, why)| (*id, why.to_string()))
            .collect();
        let poisoned = journals.extract_if(.., |journal| panicking.contains(&journal.id));
        rejected.extend(poisoned.map(|it| (it.id, "ikeep keeps crashing on it".into())));

        let count = journals.len();

        let dump = kernel.dump()?;
        work::announce(count * WORK_PER_JOURNAL + dump.policies.len());
        kernel.tune(&dump.policies);
        let Ok((engine, undecodable)) = start(role, &saver.manifest, journals, dump) else {
            blame(kernel, &mut saver, role)?;
            return Err(Error::bug());
        };
        if count > undecodable.len() {
            let peers = count - undecodable.len();
            tracing::info!("resumed the state of {peers} peer(s) from {source}");
        }
        rejected.extend((undecodable.into_iter()).map(|(id, why)| (id, why.to_string())));
        for (id, why) in rejected {
            match role {
                Role::Primary => saver.set_aside(kernel, id, &why)?,
                Role::Standby => tracing::warn!("leaving journal {:016x} alone, since {why}", id.0),
            }
        }
        Ok((engine, saver))
    }
}

fn start(
    role: Role,
    manifest: &Manifest,
    journals: Vec<Journal>,
    kernel: Dump,
) -> std::thread::Result<(Engine, Vec<(JournalId, Rejected)>)> {
    let start = Start {
        role,
        generation: manifest.generation,
        format: manifest.format(),
        journals,
        kernel,
        random: Box::new(OsRandom),
        controller: Box::new(Gateway::default()),
    };
    panic::catch_unwind(AssertUnwindSafe(|| Engine::resume(clock::now(), start)))
}

/// Resuming is pure, so each journal can be tried alone. If none fails alone, all are to blame.
fn blame(kernel: &mut Kernel, saver: &mut Saver, role: Role) -> Result<(), Error> {
    let loaded = saver.stores().next().map(Store::load).transpose()?;
    let journals = loaded.unwrap_or_default().journals;
    let all: Vec<_> = journals.iter().map(|journal| journal.id).collect();
    let alone: Vec<_> = (all.iter().copied().zip(journals))
        .filter_map(|(id, it)| {
            start(role, &saver.manifest, vec![it], Dump::default())
                .err()
                .map(|_| id)
        })
        .collect();
    let blamed = if alone.is_empty() { all } else { alone };
    saver.manifest.note_panic(&blamed, clock::now());
    saver.save_manifest(kernel)
}
