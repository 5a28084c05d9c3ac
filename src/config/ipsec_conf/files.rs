//! Reads ipsec.conf and the files that it includes. Its callers rewrite them in place, so a file that is
//! caught empty or half written counts as it was before.

use std::collections::BTreeMap;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use super::syntax::{self, Item, MAX_SECTIONS, Section};
use crate::config::{Error, Mistake, file};

/// A file's bytes are kept, so that it is parsed only when they change.
struct Parsed {
    bytes: Vec<u8>,
    items: Vec<Item>,
}

#[derive(Default)]
pub(super) struct Reading {
    files: BTreeMap<PathBuf, Rc<Parsed>>,
    /// In the order in which they count.
    pub sections: Vec<Rc<Section>>,
    /// The files that could not be read.
    pub errors: Vec<Error>,
    /// A file is being written, and has never been read.
    pub is_partial: bool,
}

impl Reading {
    /// Reads all files again.
    pub fn next(&self, root: &Path) -> Self {
        let mut next = Self::default();
        next.visit(root.into(), 0, self);
        next
    }

    pub fn is_same_as(&self, other: &Self) -> bool {
        let addresses = |it: &Self| Vec::from_iter(it.sections.iter().map(Rc::as_ptr));
        (addresses(self), &self.errors, self.is_partial)
            == (addresses(other), &other.errors, other.is_partial)
    }

    fn visit(&mut self, path: PathBuf, depth: usize, before: &Self) {
        if self.files.contains_key(&path) {
            return;
        }
        let known = before.files.get(&path);
        let parsed = self.read(&path, depth, known).unwrap_or_else(|error| {
            self.errors.push(error);
            known.cloned()
        });
        let Some(parsed) = parsed else {
            return;
        };
        self.files.insert(path.clone(), parsed.clone());
        for item in &parsed.items {
            match item {
                Item::Section(section) => self.sections.push(section.clone()),
                &Item::Include { ref pattern, line } => {
                    let found = match depth < file::MAX_DEPTH {
                        true => file::matching(&file::beside(&path, pattern), std::iter::empty()),
                        false => Err("includes are nested more than 8 deep".into()),
                    };
                    match found {
                        Ok(paths) => paths
                            .into_iter()
                            .for_each(|it| self.visit(it, depth + 1, before)),
                        Err(message) => self.errors.push(Mistake { line, message }.in_file(&path)),
                    }
                }
            }
        }
    }

    fn read(
        &mut self,
        path: &Path,
        depth: usize,
        known: Option<&Rc<Parsed>>,
    ) -> Result<Option<Rc<Parsed>>, Error> {
        if self.files.len() >= file::MAX_FILES || self.sections.len() > MAX_SECTIONS {
            return Err(Error::new(
                path,
                "more than 65,536 files or 131,072 sections come before it",
            ));
        }
        match file::read_whole(path) {
            Ok(Some(bytes)) if known.is_some_and(|it| it.bytes == *bytes) => Ok(known.cloned()),
            Ok(Some(mut bytes)) => {
                let items = syntax::parse(path, &String::from_utf8_lossy(&bytes))?;
                let bytes = std::mem::take(&mut *bytes);
                Ok(Some(Rc::new(Parsed { bytes, items })))
            }
            Ok(None) => {
                self.is_partial |= known.is_none();
                Ok(known.cloned())
            }
            // Submariner's gateway deletes its file when it has no section left.
            Err(error) if error.kind() == ErrorKind::NotFound && depth > 0 => Ok(None),
            Err(error) => Err(Error::new(path, error)),
        }
    }
}
