//! Keeps each copy of the state current or else outdates it: the kernel's stamp never names stale
//! state.

use std::io;
use std::rc::Rc;
use std::time::Duration;

use super::Error;
use super::clock::{self, Retry};
use super::state_dirs::StateDirs;
use crate::crypto::{OsRandom, Random};
use crate::ike::{Commit, Engine, JournalId, Time};
use crate::store::{Directory, Manifest, Store};
use crate::work;
use crate::xfrm::{Kernel, Stamp};

pub struct Saver {
    /// The copies of the state. There is none while it cannot be saved.
    stores: Vec<Store>,
    pub manifest: Manifest,
    /// What the kernel should have. `None` after a cleanup, until there is something to save.
    stamp: Option<Stamp>,
    /// Why a directory that should have a copy has none.
    failure: Option<String>,
    /// When to try that directory again.
    pub retry: Retry,
}

impl Saver {
    /// `stores` are alike, and current by `stamp`. Without any, call [`Saver::relocate`] next.
    pub fn new(stores: Vec<Store>, manifest: Manifest, stamp: Option<Stamp>) -> Self {
        Self {
            stores,
            manifest,
            stamp,
            failure: None,
            retry: Retry::new(Duration::from_millis(500), Duration::from_secs(8)),
        }
    }

    pub fn stores(&mut self) -> impl Iterator<Item = &mut Store> {
        self.stores.iter_mut()
    }

    pub fn directories(&self) -> impl Iterator<Item = &Rc<Directory>> {
        self.stores.iter().map(Store::directory)
    }

    /// The directories in use, for a log line.
    pub fn labels(&self) -> String {
        let labels: Vec<_> = self.directories().map(|it| it.label()).collect();
        labels.join(" and ")
    }

    pub fn is_saving(&self) -> bool {
        !self.stores.is_empty()
    }

    pub fn failure(&self) -> Option<&str> {
        self.failure.as_deref()
    }

    /// Saves the manifest under a new stamp, which outdates every directory but those in use.
    pub fn restamp(&mut self, kernel: &mut Kernel) -> Result<(), Error> {
        let new = OsRandom.u64();
        self.manifest.stamps = self.stamp.into_iter().chain([new]).collect();
        let failed = self.try_each(|store, manifest| store.write_manifest(manifest));
        self.set_stamp(kernel, Some(new))?;
        clear(failed);
        if self.failure.is_some() {
            self.retry.later(clock::now());
        }
        Ok(())
    }

    pub fn save_manifest(&mut self, kernel: &mut Kernel) -> Result<(), Error> {
        match self.stamp {
            Some(_) => self.write(kernel, |store, manifest| store.write_manifest(manifest)),
            None => Ok(()),
        }
    }

    /// On return each copy has the commit, or can no longer be resumed. A crash between two copies
    /// leaves both fit to resume, since nothing that follows from the commit has been done.
    pub fn commit(&mut self, kernel: &mut Kernel, commit: &Commit) -> Result<(), Error> {
        if self.stamp.is_none() {
            self.restamp(kernel)?;
        }
        self.write(kernel, |store, _| store.commit(commit))
    }

    pub fn set_aside(
        &mut self,
        kernel: &mut Kernel,
        id: JournalId,
        why: &str,
    ) -> Result<(), Error> {
        self.write(kernel, |store, _| {
            let name = store.set_aside(id, clock::now())?;
            tracing::error!(
                "set aside {}/{name}, since {why}; its tunnel forwards on and is negotiated again",
                store.directory().label()
            );
            Ok(())
        })
    }

    /// Makes a change to each copy, and outdates those that do not take it.
    pub fn write(
        &mut self,
        kernel: &mut Kernel,
        change: impl FnMut(&mut Store, &Manifest) -> io::Result<()>,
    ) -> Result<(), Error> {
        let failed = self.try_each(change);
        if !failed.is_empty() {
            self.restamp(kernel)?;
            clear(failed);
        }
        Ok(())
    }

    /// Takes the copies that fail out of use. They stay locked, since the stamp still names them.
    fn try_each(
        &mut self,
        mut change: impl FnMut(&mut Store, &Manifest) -> io::Result<()>,
    ) -> Vec<Store> {
        let mut why = None;
        let fails = |store: &mut Store| {
            let changed = change(store, &self.manifest);
            let changed = changed.map_err(|error| why = Some(describe(store.directory(), &error)));
            changed.is_err()
        };
        let failed = self.stores.extract_if(.., fails).collect();
        if let Some(why) = why {
            self.failure = None;
            self.fail(why);
        }
        failed
    }

    fn fail(&mut self, why: String) {
        match (&self.failure, self.is_saving()) {
            (Some(_), _) => {}
            (None, true) => tracing::warn!("{why}; it is kept in {} only", self.labels()),
            (None, false) => tracing::error!(
                "{why}; the tunnels carry on, but a restart would negotiate them again"
            ),
        }
        self.failure = Some(why);
        self.retry.later(clock::now());
    }

    fn set_stamp(&mut self, kernel: &mut Kernel, stamp: Option<Stamp>) -> Result<(), Error> {
        kernel.set_stamp(stamp)?;
        self.stamp = stamp;
        Ok(())
    }

    /// Puts back a stamp that was flushed. Another stamp means that another process has the tunnels.
    pub fn guard_stamp(&mut self, kernel: &mut Kernel) -> Result<(), Error> {
        match kernel.stamp()? {
            found if found == self.stamp => Ok(()),
            None => self.set_stamp(kernel, self.stamp),
            Some(_) => Err(Error("another ikeep has taken over the tunnels".into())),
        }
    }

    /// Removes the journals that were set aside long enough ago, and tells when to call again.
    pub fn expire(&mut self, now: Time) -> Option<Time> {
        clock::earliest(self.stores().map(|store| store.expire(now)))
    }

    /// Takes a copy out of use if any of its files was deleted, and tells whether one was.
    pub fn verify(&mut self, kernel: &mut Kernel) -> Result<bool, Error> {
        let copies = self.stores.len();
        if self.stamp.is_some() {
            self.write(kernel, |store, _| match store.lacks_files() {
                false => Ok(()),
                true => Err(io::Error::other("its files were deleted")),
            })?;
        }
        Ok(self.stores.len() < copies)
    }

    /// Brings the state to the best directory that works for each purpose, and takes it out of the
    /// others. The engine must have no action queued: its snapshot would be ahead of the kernel.
    pub fn relocate(
        &mut self,
        kernel: &mut Kernel,
        state_dirs: &mut StateDirs,
        engine: Option<&Engine>,
    ) -> Result<(), Error> {
        // After a cleanup nothing is left until there is something to save.
        if engine.is_some() && self.stamp.is_none() {
            return Ok(());
        }
        if self.failure.is_some() {
            let _ = state_dirs.open_home();
        }
        let was_saving = self.is_saving();
        let mut choice = Choice {
            old: std::mem::take(&mut self.stores),
            new: Vec::new(),
            filled: false,
            failure: state_dirs.home_error().map(str::to_owned),
            engine,
        };
        for candidates in state_dirs.wanted() {
            choice.pick(&candidates);
        }
        if choice.new.is_empty() {
            std::mem::swap(&mut choice.new, &mut choice.old);
        }
        if choice.new.is_empty() {
            choice.pick(&state_dirs.spares());
        }

        self.stores = choice.new;
        let recovered = choice.failure.is_none() && self.failure.take().is_some();
        match choice.failure {
            Some(why) => self.fail(why),
            None if self.is_saving() => self.retry.reset(),
            None if engine.is_none() => {}
            None => self.fail("no directory within reach can take the state".into()),
        }
        if choice.filled || !choice.old.is_empty() || self.stamp.is_none() {
            self.restamp(kernel)?;
        }
        if self.is_saving() && engine.is_some() {
            if !was_saving || (recovered && choice.filled) {
                tracing::info!("the state is saved again, in {}", self.labels());
            } else if choice.filled {
                tracing::info!("moved the state to {}", self.labels());
            }
        }
        clear(choice.old);
        Ok(())
    }

    /// Leaves nothing in the kernel or in the directories.
    pub fn erase(&mut self, kernel: &mut Kernel) -> Result<(), Error> {
        self.set_stamp(kernel, None)?;
        self.manifest.reset();
        for store in &mut self.stores {
            if let Err(error) = store.clear() {
                tracing::warn!("cannot empty {}: {error}", store.directory().label());
            }
        }
        Ok(())
    }
}

/// The next set of copies, while it is being put together.
struct Choice<'a> {
    old: Vec<Store>,
    new: Vec<Store>,
    /// One of the new copies has just been written, and is not current until the next stamp.
    filled: bool,
    failure: Option<String>,
    engine: Option<&'a Engine>,
}

impl Choice<'_> {
    /// Adds the first of `candidates` that has the state or takes it.
    fn pick(&mut self, candidates: &[Rc<Directory>]) {
        for candidate in candidates {
            let is_there = |store: &Store| store.directory() == candidate;
            (self.new).extend(self.old.extract_if(.., |store| is_there(store)));
            if self.new.iter().any(is_there) {
                return;
            }
            match fill(candidate, self.engine) {
                Ok(store) => {
                    self.filled = true;
                    return self.new.push(store);
                }
                Err(error) => _ = self.failure.get_or_insert(describe(candidate, &error)),
            }
        }
    }
}

/// Writes the whole state, with a manifest that no stamp names yet.
fn fill(target: &Rc<Directory>, engine: Option<&Engine>) -> io::Result<Store> {
    let mut store = Store::lock(target)?
        .ok_or_else(|| io::Error::other("an ikeep in another network namespace uses it"))?;
    let commits = engine.into_iter().flat_map(Engine::snapshot);
    let mut commits = commits.inspect(|_| work::announce(1));
    let written = (store.clear())
        .and_then(|()| store.write_manifest(&Manifest::default()))
        .and_then(|()| commits.try_for_each(|commit| store.commit(&commit)));
    if let Err(error) = written {
        let _ = store.clear();
        return Err(error);
    }
    store.rest();
    Ok(store)
}

/// Outdated copies are of no use, and hold keys.
fn clear(stores: Vec<Store>) {
    for mut store in stores {
        let _ = store.clear();
    }
}

fn describe(directory: &Directory, error: &io::Error) -> String {
    format!("cannot save the state in {}: {error}", directory.label())
}
