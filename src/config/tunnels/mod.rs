//! ikeep.toml.
//!
//! The text is cut into `statements`, which `outline` sorts by tunnel. Then one tunnel at a time is
//! read into `settings`, and made a `tunnel`. So a mistake, even in the TOML itself, spoils only its
//! own tunnel, and the file is never in memory as a tree, which would take 70 times its size.

mod load;
mod outline;
mod proposal;
mod remembered;
mod settings;
mod source;
mod statements;
mod tunnel;
mod value;

pub use load::{Config, Fault, key_path, load};
pub use remembered::{Remembered, SubnetList};
pub use source::Source;
pub use tunnel::{Pair, Tunnel};

pub const DEFAULT_PATH: &str = "/etc/ikeep/ikeep.toml";
pub const DEFAULT_DATA_DIR: &str = "/var/lib/ikeep";
/// A tunnel with several pairs of subnets has connections named `TUNNEL/1-1`, `TUNNEL/1-2`...
pub const PAIR_SEPARATOR: char = '/';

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
