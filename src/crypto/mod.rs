//! The algorithms of IKEv2, over library primitives.

#![deny(clippy::indexing_slicing, clippy::unwrap_used)]

mod algorithm;
mod derive;
mod exchange;
mod kem;
mod modp;
mod seal;
mod secret;

pub use algorithm::{
    Algorithm, Cipher, EspSuite, Group, IkeSuite, Integrity, Kem, Prf, Protection,
};
pub use derive::{IkeKeys, Pair, SaKeys, nat_hash};
pub use exchange::{Agreed, Agreement, PrivateKey};
pub use kem::KemKey;
pub use seal::{Ivs, MAX_OVERHEAD, Plaintext};
pub use secret::{OsRandom, Random, Secret, wipe};
