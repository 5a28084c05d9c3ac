//! From a state directory and the kernel's tables to a running engine.

use std::panic::{self, AssertUnwindSafe};

use super::places::Places;
use super::saver::Saver;
use super::{Error, clock};
use crate::crypto::OsRandom;
use crate::ike::{Dump, Engine, Journal, JournalId, Role, Start};
use crate::store::{Loaded, Manifest, Store, Unreadable};
use crate::xfrm::Kernel;

/// The current state, locked and read, and not yet changed.
pub struct Saved {
    saver: Saver,
    loaded: Loaded,
}

pub enum Search {
    Found(Box<Saved>),
    /// No directory within reach is current.
    Nothing,
    /// Another process owns the current directory.
    Locked,
    /// A later version wrote it. Only a standby gets this: a primary sets such journals aside.
    Newer,
}

pub fn search(kernel: &mut Kernel, places: &mut Places, role: Role) -> Result<Search, Error> {
    places.look_around();
    let Some((directory, manifest)) = places.current(kernel.stamp()?) else {
        return Ok(Search::Nothing);
    };
    let timid = role == Role::Standby;
    if timid && manifest.is_newer() {
        return Ok(Search::Newer);
    }
    let Some(mut store) = Store::lock(&directory)? else {
        return Ok(Search::Locked);
    };
    // The last owner may have changed both just before it let go.
    let stamp = kernel.stamp()?;
    let Some(manifest) = stamp.and_then(|it| Manifest::current(&directory, it)) else {
        return Ok(Search::Locked);
    };
    let loaded = store.load()?;
    if timid && (loaded.unreadable.iter()).any(|(_, why)| *why == Unreadable::Newer) {
        return Ok(Search::Newer);
    }
    let saver = Saver::new(Some(store), manifest, stamp);
    Ok(Search::Found(Box::new(Saved { saver, loaded })))
}

pub fn fresh(kernel: &mut Kernel, places: &mut Places) -> Result<Box<Saved>, Error> {
    places.tidy(clock::now(), |_| false);
    if let Some((home, _)) = places.offer().filter(|(it, _)| Manifest::exists(it)) {
        tracing::warn!(
            "discarding the state in {}: it is damaged, outdated, or from another boot or \
             network namespace",
            home.label()
        );
    }
    let mut saver = Saver::new(None, Manifest::default(), None);
    saver.relocate(kernel, places, None)?;
    let loaded = Loaded::default();
    Ok(Box::new(Saved { saver, loaded }))
}

impl Saved {
    pub fn resume(self, kernel: &mut Kernel, role: Role) -> Result<(Engine, Saver), Error> {
        let Self { mut saver, loaded } = self;
        let manifest = &mut saver.manifest;
        match role {
            Role::Primary => {
                manifest.generation = manifest.generation.saturating_add(1);
                manifest.orphaned = None;
            }
            Role::Standby => {
                manifest.takeovers += 1;
                manifest.orphaned.get_or_insert(clock::now());
            }
        }
        saver.restamp(kernel)?;
        if let Some(error) = &loaded.failure {
            saver.fail(kernel, error)?;
        }

        let mut journals = loaded.journals;
        let panicking = saver.manifest.keeps_panicking();
        let mut rejected: Vec<_> = (loaded.unreadable.iter())
            .map(|(id, why)| (*id, why.to_string()))
            .collect();
        let poisoned = journals.extract_if(.., |journal| panicking.contains(&journal.id));
        rejected.extend(poisoned.map(|it| (it.id, "ikeep keeps crashing on it".into())));

        let count = journals.len();
        let generation = saver.manifest.generation;
        let dump = kernel.dump()?;
        kernel.tune(&dump.policies);
        let Ok((engine, undecodable)) = start(role, generation, journals, dump) else {
            blame(kernel, &mut saver, role)?;
            return Err(Error::bug());
        };
        if let Some(directory) = saver.directory().filter(|_| count > undecodable.len()) {
            let (peers, label) = (count - undecodable.len(), directory.label());
            tracing::info!("resumed the state of {peers} peer(s) from {label}");
        }
        rejected.extend((undecodable.into_iter()).map(|id| (id, "it does not decode".into())));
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
    generation: u32,
    journals: Vec<Journal>,
    kernel: Dump,
) -> std::thread::Result<(Engine, Vec<JournalId>)> {
    let start = Start {
        role,
        generation,
        journals,
        kernel,
        random: Box::new(OsRandom),
    };
    panic::catch_unwind(AssertUnwindSafe(|| Engine::resume(clock::now(), start)))
}

/// Resuming is pure, so each journal can be tried alone. If none fails alone, all are to blame.
fn blame(kernel: &mut Kernel, saver: &mut Saver, role: Role) -> Result<(), Error> {
    let loaded = saver.store().map(Store::load).transpose()?;
    let journals = loaded.unwrap_or_default().journals;
    let all: Vec<_> = journals.iter().map(|journal| journal.id).collect();
    let alone: Vec<_> = (all.iter().copied().zip(journals))
        .filter_map(|(id, it)| start(role, 0, vec![it], Dump::default()).err().map(|_| id))
        .collect();
    let blamed = if alone.is_empty() { all } else { alone };
    saver.manifest.note_panic(&blamed, clock::now());
    saver.save_manifest(kernel)
}
