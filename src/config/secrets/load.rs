//! Reads the secrets files and those that they include.

use std::collections::{BTreeMap, BTreeSet};
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use glob::{MatchOptions, Pattern};

use super::{Item, Secrets, parse};
use crate::config::{Error, Mistake, file};

const MAX_DEPTH: usize = 8;
const MAX_FILES: usize = 65_536;
/// As a shell matches, so an editor's hidden files are passed over.
const AS_A_SHELL: MatchOptions = MatchOptions {
    case_sensitive: true,
    require_literal_separator: true,
    require_literal_leading_dot: true,
};

/// What each file held when it was last read. The gateway truncates its file before it writes
/// it, so a file that is missing or empty counts as unchanged.
#[derive(Default)]
pub struct Files(BTreeMap<PathBuf, Rc<[Item]>>);

struct Walk<'a> {
    before: &'a Files,
    files: Files,
    secrets: Secrets,
}

impl Files {
    pub fn load(&self, patterns: &[String]) -> Result<(Self, Secrets), Error> {
        let mut walk = Walk {
            before: self,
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

    /// The files that match now or did before, in order.
    fn expand(&self, pattern: &str) -> Result<BTreeSet<PathBuf>, String> {
        if !pattern.contains(['*', '?', '[']) {
            return Ok([pattern.into()].into());
        }
        let bad = |error| format!("bad file pattern: {error}");
        let matcher = Pattern::new(pattern).map_err(bad)?;
        let known = (self.0.keys()).filter(|path| matcher.matches_path_with(path, AS_A_SHELL));
        glob::glob_with(pattern, AS_A_SHELL)
            .map_err(bad)?
            .map(|found| found.map_err(|error| error.to_string()))
            .chain(known.cloned().map(Ok))
            .collect()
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
        let Some(items) = self.read(&path)? else {
            return Ok(());
        };
        self.files.0.insert(path.clone(), items.clone());
        for item in &*items {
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

    fn read(&self, path: &Path) -> Result<Option<Rc<[Item]>>, Error> {
        match file::read(path) {
            Ok(bytes) if !bytes.is_empty() => match parse(&bytes) {
                Ok(items) => Ok(Some(items.into())),
                Err(mistake) => Err(mistake.in_file(path)),
            },
            Err(error) if error.kind() != ErrorKind::NotFound => Err(Error::new(path, error)),
            _ => {
                let before = self.before.0.get(path).cloned();
                if before.is_some() {
                    tracing::info!("{} is missing or empty; its keys are kept", path.display());
                }
                Ok(before)
            }
        }
    }
}

fn beside(file: &Path, pattern: &str) -> String {
    let folder = file.parent().unwrap_or(file).to_string_lossy();
    let joined = Path::new(&Pattern::escape(&folder)).join(pattern);
    joined.to_string_lossy().into()
}
