//! The engine's interface.
#![allow(unused_variables)]

use super::*;
use crate::crypto::Random;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Role {
    Primary,
    /// Keeps SAs alive, but makes no new IKE SA and lets no connection expire.
    Standby,
}

/// All that a process starts from.
pub struct Start {
    pub role: Role,
    /// How many primaries have started on this state, this one included.
    pub generation: u32,
    pub journals: Vec<Journal>,
    pub kernel: Dump,
    pub random: Box<dyn Random>,
}

pub struct Engine;

impl Engine {
    /// Also returns the journals that do not decode, which the caller sets aside.
    pub fn resume(now: Time, start: Start) -> (Self, Vec<JournalId>) {
        unimplemented!()
    }

    /// Take all actions with `poll_action` before the next input or command. (Taking them after
    /// several inputs is allowed too, and lets the caller batch system calls.)
    pub fn handle(&mut self, now: Time, input: Input<'_>) {
        unimplemented!()
    }

    pub fn command(&mut self, now: Time, command: Command) -> Result<(), CommandError> {
        unimplemented!()
    }

    pub fn poll_action(&mut self) -> Option<Action> {
        unimplemented!()
    }

    pub fn next_timer(&self) -> Option<Time> {
        unimplemented!()
    }

    /// Every connection that is not deleted, by name.
    pub fn status(&self, now: Time) -> impl Iterator<Item = Status<'_>> {
        std::iter::empty()
    }

    /// The connections from `first` on, by name: for one name, or those that share a prefix.
    pub fn status_from(&self, now: Time, first: &str) -> impl Iterator<Item = Status<'_>> {
        std::iter::empty()
    }

    /// The whole state, a commit for each journal, for a directory that starts empty.
    pub fn snapshot(&self) -> impl Iterator<Item = Commit> {
        std::iter::empty()
    }

    /// No connection, SA or journal is left.
    pub fn is_empty(&self) -> bool {
        unimplemented!()
    }

    /// After a panic in `handle` or `command`: the journal that was being worked on.
    pub fn suspect(&self) -> Option<JournalId> {
        unimplemented!()
    }
}
