//! Engines in virtual time. Besides what a test asserts, the simulator checks the invariants at
//! every step and fails on any lost packet, unless the test sets `traffic.lossy`.

mod certificates;
mod collisions;
mod configuration;
mod connections;
mod crashes;
mod deposed;
mod field;
mod foreign;
mod format;
mod hold;
mod hybrid;
mod kernel;
mod keys;
mod nat;
mod random;
mod rekeys;
mod sabotage;
mod scripted;
mod sites;
mod succession;
mod support;
mod transport;
mod truth;
