//! The state directory. `docs/state-format.md` describes its files.
//!
//! Nothing is synced to disk: state is of use only as long as the kernel that has the SAs runs.

mod directory;
mod format;
mod journals;
mod manifest;

pub use directory::{Directory, Lock};
pub use format::{Unreadable, read_journal};
pub use journals::{Loaded, Store};
pub use manifest::Manifest;

#[cfg(test)]
mod tests;
