//! Reads the secrets files and those that they include.

use std::collections::{BTreeMap, BTreeSet};
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::time::Duration;

use super::{Item, Record, Secrets, parse};
use crate::config::file::{MAX_DEPTH, MAX_FILES, beside};
use crate::config::{Error, Mistake, file, psk};
use crate::ike::Time;

/// How long a file may be missing or empty before its keys count as withdrawn. The gateway truncates
/// its file before it writes it, so a file that has only just become so is taken to be unchanged.
pub const GRACE: Duration = Duration::from_secs(10);

/// What each file held when it was last read.
#[derive(Default)]
pub struct Files(BTreeMap<PathBuf, Contents>);

#[derive(Clone)]
struct Contents {
    items: Rc<[Item]>,
    /// When the file was first found missing or empty.
    absent_since: Option<Time>,
}

struct Walk<'a> {
    before: &'a Files,
    now: Time,
    files: Files,
    secrets: Secrets,
}

impl Files {
    pub fn load(&self, patterns: &[String], now: Time) -> Result<(Self, Secrets), Error> {
        let mut walk = Walk {
            before: self,
            now,
            files: Self::default(),
            secrets: Secrets::default(),
        };
        for pattern in patterns {
            let paths = self
                .expand(pattern)
                .map_err(|why| Error::new(pattern.as_ref(), why))?;
            for path in paths {
                walk.visit(path, 0)?;
            }
        }
        Ok((walk.files, walk.secrets))
    }

    /// Whether keys are being kept for a file that is missing or empty.
    pub fn any_absent(&self) -> bool {
        self.0.values().any(|it| it.absent_since.is_some())
    }

    /// What works, but is probably not what its owner wants.
    pub fn warnings(&self) -> Vec<Error> {
        let mut warnings = Vec::new();
        for (path, contents) in &self.0 {
            let mut has_keys = false;
            for item in &*contents.items {
                if let &Item::Psk(Record { ref key, line, .. }) = item {
                    has_keys = true;
                    let here = |why: &str| {
                        Mistake {
                            line,
                            message: why.into(),
                        }
                        .in_file(path)
                    };
                    warnings.extend(psk::doubts(key).map(here));
                }
            }
            let exposure = psk::exposure(path).filter(|_| has_keys);
            warnings.extend(exposure.map(|why| Error::new(path, why)));
        }
        warnings
    }

    /// The files that match now or did before, in order.
    fn expand(&self, pattern: &str) -> Result<BTreeSet<PathBuf>, String> {
        file::matching(pattern, self.0.keys())
    }
}

impl Walk<'_> {
    fn visit(&mut self, path: PathBuf, depth: usize) -> Result<(), Error> {
        // A second reading could only lose every tie with the first.
        if self.files.0.contains_key(&path) {
            return Ok(());
        }
        if self.files.0.len() >= MAX_FILES {
            return Err(Error::new(&path, "more than 65,536 secrets files"));
        }
        let Some(contents) = self.read(&path)? else {
            return Ok(());
        };
        self.files.0.insert(path.clone(), contents.clone());
        for item in &*contents.items {
            match item {
                Item::Psk(record) => self.secrets.push(record),
                &Item::Include { ref pattern, line } => {
                    let here = |message| Mistake { line, message }.in_file(&path);
                    if depth >= MAX_DEPTH {
                        return Err(here("includes are nested more than 8 deep".into()));
                    }
                    for included in self.before.expand(&beside(&path, pattern)).map_err(here)? {
                        self.visit(included, depth + 1)?;
                    }
                }
            }
        }
        Ok(())
    }

    fn read(&self, path: &Path) -> Result<Option<Contents>, Error> {
        match file::read_whole(path) {
            Ok(Some(bytes)) if !bytes.is_empty() => Ok(Some(Contents {
                items: parse(&bytes).map_err(|it| it.in_file(path))?.into(),
                absent_since: None,
            })),
            Err(error) if error.kind() != ErrorKind::NotFound => Err(Error::new(path, error)),
            _ => Ok(self.kept(path)),
        }
    }

    fn kept(&self, path: &Path) -> Option<Contents> {
        let mut before = self.before.0.get(path)?.clone();
        if self.now.since(*before.absent_since.get_or_insert(self.now)) >= GRACE {
            tracing::warn!(
                "{} stays missing or empty, so its keys are withdrawn",
                path.display()
            );
            return None;
        }
        Some(before)
    }
}
