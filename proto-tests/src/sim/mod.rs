//! Engines in virtual time, on a model of the kernel, the store and the network. See
//! `docs/simulator.md`.

mod agreement;
mod excuses;
mod foreign;
mod invariants;
mod kernel;
mod network;
mod node;
pub mod peer;
pub mod pki;
mod rng;
pub mod samples;
mod shell;
mod store;
mod topology;
mod trace;
mod traffic;
mod wiretap;
mod world;

pub use excuses::{Arrival, Slot};
pub use foreign::{Foreign, Profile, Quirk};
pub use kernel::{Kernel, KernelSa, OpKind};
pub use network::{Fate, Nat, Network};
pub use node::{Crash, Node, OneKey, PSK};
pub use rng::Rng;
pub use store::Store;
pub use topology::{A, B, Mode, Setup, address, connection, name, subnet};
pub use trace::{quietly, replayable};
pub use wiretap::{Purpose, Seen};
pub use world::{World, millis, minutes, secs};
