//! The state directory of a running tunnel: damaged, full, read-only, and what it gives away.

mod damage;
mod keys;
mod unwritable;

use std::fs;
use std::path::{Path, PathBuf};

pub fn journals(directory: &Path) -> Vec<PathBuf> {
    let paths = fs::read_dir(directory)
        .unwrap()
        .map(|it| it.unwrap().path());
    (paths.filter(|path| path.extension().is_some_and(|it| it == "journal"))).collect()
}

fn contains(bytes: &[u8], part: &[u8]) -> bool {
    memchr::memmem::find(bytes, part).is_some()
}
