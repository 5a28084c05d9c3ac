//! ikeep.toml.
//!
//! The text is cut into `statements`, which `outline` sorts by tunnel. Then one tunnel at a time is
//! read into `settings`, and made a `tunnel`. So a mistake, even in the TOML itself, spoils only its
//! own tunnel, and the file is never in memory as a tree, which would take 70 times its size.

mod key_files;
mod load;
mod others;
mod outline;
mod own_networks;
mod proposal;
mod remembered;
mod settings;
mod source;
mod statements;
mod tunnel;
mod value;

pub use key_files::{KeyFile, KeyReader};
pub use load::{Config, Fault, load};
pub use remembered::{Remembered, SubnetList};
pub use source::Source;
pub(super) use tunnel::pairs;
pub use tunnel::{Pair, Tunnel};

pub use crate::ike::PAIR_SEPARATOR;

pub const DEFAULT_PATH: &str = "/etc/ikeep/ikeep.toml";
pub const DEFAULT_DATA_DIR: &str = "/var/lib/ikeep";
/// A mistake, at an offset in the text.
#[derive(Debug, Clone)]
struct Flaw {
    at: usize,
    message: String,
}

impl Flaw {
    fn new(at: usize, message: impl Into<String>) -> Self {
        let message = message.into();
        Self { at, message }
    }
}

#[cfg(test)]
mod tests;
