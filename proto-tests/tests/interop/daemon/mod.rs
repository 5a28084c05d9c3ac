//! The daemon's own accidents: a stalled log, a hang, a slow resolver, and files that vanish.

mod both_down;
mod deletions;
mod descriptors;
mod doctor;
mod hangs;
mod log;
mod names;

use crate::support::{one_sided, wait_for_log};
use proto_tests::lab::{Engine, Gateway, Lab};

/// A gateway with a connection whose peer never answers, which is state enough and needs no ESP.
fn lone_gateway(lab: &Lab) -> Gateway {
    let mut ours = lab.gateway(1, Engine::Ikeep);
    ours.connect(&lab.node(2, 2), &one_sided());
    ours
}

/// Starts the daemon, which must know its connection from the state alone.
#[track_caller]
fn assert_connection_is_resumed(ours: &mut Gateway) {
    ours.start();
    assert!(ours.run("ikeep status").contains(ours.name()));
    wait_for_log(ours, "resumed the state");
}
