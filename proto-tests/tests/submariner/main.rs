//! ikeep beside Libreswan under Submariner's own gateway and route agent. See docs/submariner.md.

mod api;
mod certificates;
mod cluster;
mod compare;
#[path = "../deploy/control_plane.rs"]
mod control_plane;
mod histories;
mod host;
mod matrix;
mod network;
mod signer;
mod turn;
mod world;
