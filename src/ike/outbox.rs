//! The actions that one input leads to, in the order that makes a crash between any two safe.

use std::collections::VecDeque;

use super::{Action, Event, EventKind, KernelOp, Path};
use crate::wire::Datagram;

/// The actions of one input come out in this order, whatever order the code asked for them in.
/// It is what makes a crash between any two of them safe.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Stage {
    /// Outbound policies that were removed come back before all else, since traffic is leaving in
    /// the clear meanwhile.
    StopLeaks,
    /// Policies come and go before the record that says so. After a crash in between, new ones
    /// are taken over like any leftovers, and a tunnel that is saved as deleted finishes the removal.
    Policies,
    Save,
    Make,
    /// Inbound policies take a new SA before any packet goes out on it, which invites the peer to use it.
    Admit,
    /// An outbound policy turns to another gateway once the SA for it is there.
    Switch,
    Break,
    Send,
    /// The second save, which drops the keys of the SAs that are now installed.
    Confirm,
    Report,
}

#[derive(Default)]
pub struct Outbox {
    staged: Vec<(Stage, Action)>,
    ready: VecDeque<Action>,
}

impl Outbox {
    pub fn push(&mut self, stage: Stage, action: Action) {
        self.staged.push((stage, action));
    }

    pub fn kernel(&mut self, stage: Stage, op: KernelOp) {
        self.push(stage, Action::Kernel(op));
    }

    pub fn send(&mut self, path: Path, message: &[u8]) {
        let bytes = Datagram::frame(path.local.port(), message);
        self.push(Stage::Send, Action::Send { path, bytes });
    }

    pub fn send_all(&mut self, path: Path, messages: &[Vec<u8>]) {
        messages.iter().for_each(|message| self.send(path, message));
    }

    pub fn report(&mut self, connection: Option<&str>, kind: EventKind) {
        let connection = connection.map(str::to_owned);
        self.push(Stage::Report, Action::Report(Event { connection, kind }));
    }

    /// Ends an input.
    pub fn release(&mut self) {
        let mut staged = std::mem::take(&mut self.staged);
        staged.sort_by_key(|(stage, _)| *stage);
        self.ready
            .extend(staged.into_iter().map(|(_, action)| action));
    }

    pub fn pop(&mut self) -> Option<Action> {
        let action = self.ready.pop_front();
        if action.is_none() {
            // A resume or a cleanup can have queued an action for every tunnel.
            self.ready.shrink_to(32);
        }
        action
    }
}
