//! ikeep.toml.

mod load;
mod proposal;
mod section;
mod syntax;

pub use load::{Config, PeerKeys, load};
pub use syntax::{Tunnel, parse};

pub const DEFAULT_PATH: &str = "/etc/ikeep/ikeep.toml";
/// A tunnel with several pairs of subnets has connections named `TUNNEL/1-1`, `TUNNEL/1-2`...
pub const PAIR_SEPARATOR: char = '/';

#[cfg(test)]
mod tests;
