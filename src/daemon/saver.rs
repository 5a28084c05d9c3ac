//! Keeps one directory current, or else none: the kernel's stamp never names stale state.

use std::io;
use std::rc::Rc;
use std::time::Duration;

use super::Error;
use super::clock::{self, Retry};
use super::places::Places;
use crate::crypto::{OsRandom, Random};
use crate::ike::{Commit, Engine, JournalId};
use crate::store::{Directory, Manifest, Store};
use crate::xfrm::{Kernel, Stamp};

pub struct Saver {
    /// Kept after a failure too, for its lock.
    store: Option<Store>,
    pub manifest: Manifest,
    /// What the kernel should have. `None` after a cleanup, until there is something to save.
    stamp: Option<Stamp>,
    /// Why the engine's state is not what is saved.
    failure: Option<String>,
    /// For the failure, or for a better directory that could not be used.
    pub retry: Retry,
}

impl Saver {
    /// `store` is current by `stamp`. Without one, call [`Saver::relocate`] before any commit.
    pub fn new(store: Option<Store>, manifest: Manifest, stamp: Option<Stamp>) -> Self {
        Self {
            store,
            manifest,
            stamp,
            failure: None,
            retry: Retry::new(Duration::from_millis(500), Duration::from_secs(8)),
        }
    }

    pub fn store(&mut self) -> Option<&mut Store> {
        self.store.as_mut()
    }

    pub fn directory(&self) -> Option<&Rc<Directory>> {
        self.store.as_ref().map(Store::directory)
    }

    pub fn failure(&self) -> Option<&str> {
        self.failure.as_deref()
    }

    /// Saves the manifest under a new stamp, which makes every copy of the directory stale.
    pub fn restamp(&mut self, kernel: &mut Kernel) -> Result<(), Error> {
        let new = OsRandom.u64();
        self.manifest.stamps = self.stamp.into_iter().chain([new]).collect();
        self.write(kernel, |store, manifest| store.write_manifest(manifest))?;
        match self.failure {
            None => self.set_stamp(kernel, Some(new)),
            Some(_) => Ok(()),
        }
    }

    pub fn save_manifest(&mut self, kernel: &mut Kernel) -> Result<(), Error> {
        match self.stamp {
            Some(_) => self.write(kernel, |store, manifest| store.write_manifest(manifest)),
            None => Ok(()),
        }
    }

    /// On return the commit is saved, or nothing that is saved can be resumed.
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

    fn write(
        &mut self,
        kernel: &mut Kernel,
        change: impl FnOnce(&mut Store, &Manifest) -> io::Result<()>,
    ) -> Result<(), Error> {
        match (&mut self.store, &self.failure) {
            (Some(store), None) => {
                change(store, &self.manifest).or_else(|error| self.fail(kernel, &error))
            }
            _ => Ok(()),
        }
    }

    pub fn fail(&mut self, kernel: &mut Kernel, error: &io::Error) -> Result<(), Error> {
        let why = self.directory().map(|it| describe(it, error));
        self.go_unsaved(kernel, why.unwrap_or_default())
    }

    fn go_unsaved(&mut self, kernel: &mut Kernel, why: String) -> Result<(), Error> {
        if self.failure.is_none() {
            self.set_stamp(kernel, Some(OsRandom.u64()))?;
            tracing::error!(
                "{why}; the tunnels carry on, but a restart would negotiate them again"
            );
            // They are of no use now, and hold keys.
            let _ = self.store.as_mut().map(Store::clear);
        }
        self.failure = Some(why);
        self.retry.later(clock::now());
        Ok(())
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

    /// Notices files that were deleted, as a pod's volumes are.
    pub fn verify(&mut self, kernel: &mut Kernel) -> Result<(), Error> {
        if self.stamp.is_none() {
            return Ok(());
        }
        self.write(kernel, |store, _| match store.is_whole() {
            true => Ok(()),
            false => Err(io::Error::other("its files were deleted")),
        })
    }

    /// Moves the state to a better directory if there is one, or to any if it is not being saved.
    /// The engine must have no action queued: its snapshot would be ahead of the kernel.
    pub fn relocate(
        &mut self,
        kernel: &mut Kernel,
        places: &mut Places,
        engine: Option<&Engine>,
    ) -> Result<(), Error> {
        let present = self.directory().filter(|_| self.failure.is_none()).cloned();
        if present.is_none() {
            let _ = places.open_home();
        } else if self.stamp.is_none() {
            return Ok(());
        }
        let mut why = places.home_error().map(str::to_owned);
        let targets = places.better_than(present.as_deref());
        if present.is_some() && targets.is_empty() {
            self.retry.reset();
            return Ok(());
        }
        // Even after a move there may be a better one left.
        self.retry.later(clock::now());
        for target in targets {
            self.manifest.stamps = vec![OsRandom.u64()];
            match self.fill(&target, engine) {
                Ok(filled) => return self.switch_to(kernel, filled),
                Err(error) => why = why.or(Some(describe(&target, &error))),
            }
        }
        self.manifest.stamps = self.stamp.into_iter().collect();
        match present {
            Some(_) => Ok(()),
            None => self.go_unsaved(kernel, why.unwrap_or_default()),
        }
    }

    /// Writes the whole state. It is not current until the kernel has the manifest's stamp.
    fn fill(&mut self, target: &Rc<Directory>, engine: Option<&Engine>) -> io::Result<Store> {
        // Nobody else has a use for a directory that is not current, so the lock may lapse.
        self.store.take_if(|store| store.directory() == target);
        let mut store = Store::lock(target)?
            .ok_or_else(|| io::Error::other("an ikeep in another network namespace uses it"))?;
        let written = (store.clear())
            .and_then(|()| store.write_manifest(&self.manifest))
            .and_then(|()| {
                (engine.into_iter().flat_map(Engine::snapshot))
                    .try_for_each(|commit| store.commit(&commit))
            });
        if let Err(error) = written {
            let _ = store.clear();
            self.store.get_or_insert(store);
            return Err(error);
        }
        store.rest();
        Ok(store)
    }

    fn switch_to(&mut self, kernel: &mut Kernel, new: Store) -> Result<(), Error> {
        self.set_stamp(kernel, self.manifest.stamps.last().copied())?;
        let label = new.directory().label();
        if self.failure.take().is_some() {
            tracing::info!("the state is saved again, in {label}");
        } else if self.store.is_some() {
            tracing::info!("moved the state to {label}");
        }
        let _ = self.store.replace(new).as_mut().map(Store::clear);
        Ok(())
    }

    /// Leaves nothing in the kernel or in the directory.
    pub fn erase(&mut self, kernel: &mut Kernel) -> Result<(), Error> {
        self.set_stamp(kernel, None)?;
        self.manifest = Manifest::default();
        let Some(store) = &mut self.store else {
            return Ok(());
        };
        self.retry.reset();
        self.failure = None;
        if let Err(error) = store.clear() {
            tracing::warn!("cannot empty {}: {error}", store.directory().label());
        }
        Ok(())
    }
}

fn describe(directory: &Directory, error: &io::Error) -> String {
    format!("cannot save the state in {}: {error}", directory.label())
}
