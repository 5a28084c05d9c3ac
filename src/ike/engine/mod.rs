//! The engine: it finds the peer that an input is for, and then settles it.

mod callers;
mod commands;
mod configure;
mod define;
mod definition;
mod directory;
mod inbound;
mod reconcile;
mod refusals;
mod resume;
mod status;
mod succession;

use std::collections::{BTreeMap, BTreeSet};

use self::directory::Directory;
use super::context::{Context, OrReport};

use super::exchange::Neighbours;
use super::peer::Peer;
use super::{
    Action, Checked, Commit, Controller, Dump, EventKind, Format, Input, Journal, JournalId,
    Required, Role, Time, TunnelId, timing,
};
use crate::crypto::Random;

/// All that a process starts from.
pub struct Start {
    pub role: Role,
    /// How many primaries have started on this state, this one included.
    pub generation: u32,
    /// The format in which journals are to be saved. Those of another are written anew.
    pub format: Format,
    pub journals: Vec<Journal>,
    pub kernel: Dump,
    pub random: Box<dyn Random>,
    pub controller: Box<dyn Controller>,
}

pub struct Engine {
    cx: Context,
    peers: Peers,
    directory: Directory,
    /// When resumed whack connections expire unless they have been added again.
    readd_by: Option<Time>,
    /// By connection, why its definition in ikeep.toml is not in effect.
    mistakes: BTreeMap<Box<str>, String>,
    refusals: refusals::Refusals,
    next_audit: Option<Time>,
    dump_wanted: bool,
}

#[derive(Default)]
struct Peers {
    all: BTreeMap<JournalId, Box<Peer>>,
    /// Those that this input has to settle.
    touched: BTreeSet<JournalId>,
    working_on: Option<JournalId>,
}

impl Peers {
    fn get(&self, id: JournalId) -> Option<&Peer> {
        self.all.get(&id).map(|peer| &**peer)
    }

    fn touch(&mut self, id: JournalId) -> Option<&mut Peer> {
        let peer = self.all.get_mut(&id)?;
        self.touched.insert(id);
        self.working_on = Some(id);
        Some(peer)
    }

    #[track_caller]
    fn touch_tunnel(&mut self, id: JournalId, tunnel: TunnelId) -> Checked<&mut Peer> {
        let peer = self.touch(id).required()?;
        peer.agenda.unsettle(tunnel);
        Ok(peer)
    }

    /// `visit` tells whether the peer has to be settled.
    fn visit(&mut self, mut visit: impl FnMut(&mut Peer) -> bool) {
        for (id, peer) in &mut self.all {
            self.working_on = Some(*id);
            if visit(peer) {
                self.touched.insert(*id);
            }
        }
    }
}

impl Engine {
    /// Take all actions with `poll_action` before the next input or command. (Taking them after
    /// several inputs is allowed too, and lets the caller batch system calls.)
    pub fn handle(&mut self, now: Time, input: Input<'_>) {
        self.cx.now = now;
        let cx = &mut self.cx;
        match input {
            Input::Datagram { path, bytes } => {
                if let Err(why) = self.on_datagram(path, bytes) {
                    self.cx.out.report(
                        None,
                        EventKind::Dropped {
                            from: path.remote,
                            why,
                        },
                    );
                }
            }
            Input::Timer => self.on_timer(),
            Input::WallClock(wall) => {
                cx.clocks = (now, wall);
                self.peers
                    .visit(|peer| peer.settings.signatures && peer.on_keys(cx));
            }
            Input::Computed(computed) => self.on_computed(computed),
            Input::Keys(keyring) => {
                cx.keyring = Some(keyring);
                self.peers.visit(|peer| peer.on_keys(cx));
            }
            Input::Kernel(event) => _ = self.on_kernel_event(event).or_report(&mut self.cx),
            Input::Refused {
                op,
                unsupported,
                error,
            } => self.on_refused(&op, unsupported, error),
            Input::SendFailed { path, bytes, error } => self.on_send_failed(path, &bytes, error),
            Input::Usage(readings) => readings
                .into_iter()
                .for_each(|(sa, usage)| _ = self.on_usage(sa, usage).or_report(&mut self.cx)),
            Input::Dump(dump) => self.reconcile(dump),
            Input::Located { peer, found } => {
                _ = self
                    .peers
                    .touch(peer)
                    .map(|peer| peer.on_located(found, cx))
            }
            Input::Agreed { ticket, agreed } => {
                self.directory.responder.finish_init(ticket, agreed, cx)
            }
            Input::Format(format) => {
                cx.format = format;
                self.peers.visit(|peer| peer.journaling.format() != format);
            }
            Input::NetworkChanged => self.peers.visit(|peer| peer.retry_unsent(now)),
        }
        self.settle();
    }

    pub fn poll_action(&mut self) -> Option<Action> {
        self.cx
            .out
            .pop()
            .or_else(|| std::mem::take(&mut self.dump_wanted).then_some(Action::Dump))
    }

    pub fn next_timer(&self) -> Option<Time> {
        let cx = &self.cx;
        let timers = [
            cx.timers.next(),
            self.directory.responder.next_expiry(),
            cx.leftovers.next_expiry,
            self.readd_by,
            self.next_audit,
        ];
        timers.into_iter().flatten().min()
    }

    /// The whole state, a commit for each journal, for a directory that starts empty.
    pub fn snapshot(&self) -> impl Iterator<Item = Commit> {
        self.peers.all.values().map(|peer| peer.snapshot())
    }

    /// No connection, SA or journal is left.
    pub fn is_empty(&self) -> bool {
        self.peers.all.is_empty() && !self.cx.leftovers.any_ours()
    }

    /// Whether a file has given it a connection. No absence of a primary ends those.
    pub fn has_configured_connections(&self) -> bool {
        !self
            .tunnels_where(|it| {
                it.is_named()
                    && it
                        .names
                        .iter()
                        .any(|name| name.origin != super::Origin::Whack)
            })
            .is_empty()
    }

    /// After a panic in `handle` or `command`: the journal that was being worked on.
    pub fn suspect(&self) -> Option<JournalId> {
        self.peers.working_on
    }

    fn on_timer(&mut self) {
        let now = self.cx.now;
        for (id, tunnel) in self.cx.timers.due(now) {
            if let (Some(peer), Some(tunnel)) = (self.peers.touch(id), tunnel) {
                peer.agenda.unsettle(tunnel);
            }
        }
        self.directory.responder.expire(now);
        self.expire_leftovers(now);
        if self.readd_by.take_if(|at| *at <= now).is_some() {
            self.expire_connections();
        }
        self.dump_wanted |= self.next_audit.take_if(|at| *at <= now).is_some();
    }

    fn audit_by(&mut self, deadline: Time) {
        self.next_audit = Some(self.next_audit.map_or(deadline, |at| at.min(deadline)));
    }

    fn settle_exemptions(&mut self) {
        let cx = &mut self.cx;
        cx.policies
            .settle_exemptions(&mut cx.leftovers, &mut cx.out);
    }

    /// Ends an input.
    fn settle(&mut self) {
        // New exemptions come before the policies that they are exempt from, and old ones go after them.
        self.settle_exemptions();
        while let Some(id) = self.peers.touched.pop_first() {
            self.peers.working_on = Some(id);
            let Some(peer) = self.peers.all.get_mut(&id) else {
                continue;
            };
            let Directory {
                responder, keys, ..
            } = &self.directory;
            peer.settle(Neighbours { responder, keys }, &mut self.cx);
            if peer.is_empty() {
                self.directory.leave(peer, &mut self.cx);
                self.peers.all.remove(&id);
            }
            for place in std::mem::take(&mut self.cx.settled) {
                self.end_predecessors(place).or_report(&mut self.cx);
            }
        }
        self.peers.working_on = None;
        self.settle_exemptions();
        self.cx.interfaces.settle(&mut self.cx.out);
        if !self.peers.all.is_empty() {
            self.audit_by((self.cx.now + timing::AUDIT).coarse());
        }
        self.cx.out.release();
    }
}
