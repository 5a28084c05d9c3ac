//! Mistakes in ikeep.toml and its keys, and the time before the network is up.
