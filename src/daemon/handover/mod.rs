//! How the ikeep processes of one network namespace find each other, and the messages by which they
//! hand over the state and the ports.

mod link;
mod listing;
pub mod relay;

use std::collections::{BTreeMap, BTreeSet};
use std::future::poll_fn;
use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::task::{Context, Poll};
use std::time::Duration;

use rustix::io::Errno;
use rustix::net::netlink::SocketAddrNetlink;
use rustix::net::{self, RecvFlags, SendFlags};
use serde::{Deserialize, Serialize};
use tokio::io::unix::AsyncFd;

use self::link::{Handshake, Invitation, Link, Received};
pub use self::listing::{ProcessId, ProcessKind, TakeoverLock, is_listing_visible};
use super::clock::{self, Retry};
use super::state_dirs::Purpose;
use crate::control::Request;
use crate::ike::{Format, Time};
use crate::sys;

/// In JSON, with unknown messages and fields ignored, since the two sides may be of any versions.
#[derive(Debug, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum Message {
    /// With a state directory's descriptor.
    Directory {
        label: String,
        #[serde(flatten)]
        purpose: Purpose,
        /// The sender has it from another process, and not in its own file system.
        #[serde(default)]
        relayed: bool,
    },
    Hold {
        ports: Vec<u16>,
    },
    Free {
        ports: Vec<u16>,
    },
    /// Ends the introduction, and comes again with each change.
    Owning {
        owning: bool,
        /// The latest format of saved state that the sender reads.
        #[serde(default)]
        reads: Format,
    },
    /// A standby's answer to a primary's introduction: it does not own the state, and will not.
    Yielded,
    /// To the owner.
    Ask {
        id: u64,
        request: Request,
    },
    /// With a file that has the text.
    Answer {
        id: u64,
        success: bool,
    },
    /// To the owner.
    Cleanup,
    /// From the owner: nothing is left.
    Cleaned,
    /// To a standby: close every port.
    Release,
    Released,
}

pub enum LinkEvent {
    Linked(ProcessId),
    Message(ProcessId, Message, Option<OwnedFd>),
    /// The link ended. The process may still be present.
    Unlinked(ProcessId),
}

enum LinkState {
    Listed,
    Invited(Invitation),
    Linked(Link),
}

/// This process's entry in the kernel's list, and its link to each other process there.
pub struct Links {
    me: ProcessId,
    socket: AsyncFd<OwnedFd>,
    others: BTreeMap<ProcessId, LinkState>,
    /// Only a link tells of its process's end, so the list is read again while one is missing.
    pub rescan: Retry,
}

impl Links {
    /// `None` for a primary while another is present.
    pub fn join(kind: ProcessKind) -> io::Result<Option<Self>> {
        // Of two that start at once, at least one sees the other, as each registers before it looks.
        let (me, socket) = listing::register(kind)?;
        let processes = listing::processes()?;
        let is_rival = |it: &ProcessId| *it != me && it.kind() == ProcessKind::Primary;
        if kind == ProcessKind::Primary && processes.iter().any(is_rival) {
            return Ok(None);
        }
        let mut links = Self {
            me,
            socket: sys::watch(socket)?,
            others: BTreeMap::new(),
            rescan: Retry::new(Duration::from_millis(1), Duration::from_millis(500)),
        };
        links.invite_all(processes, clock::now());
        Ok(Some(links))
    }

    /// If the list cannot be read, as when descriptors are short, the last reading stands meanwhile.
    pub fn scan(&mut self, now: Time) {
        match listing::processes() {
            Ok(processes) => self.invite_all(processes, now),
            Err(_) => self.rescan.later(now),
        }
    }

    fn invite_all(&mut self, processes: BTreeSet<ProcessId>, now: Time) {
        (self.others).retain(|id, state| processes.contains(id) || is_proven(state));
        for id in processes {
            let known = self.others.get(&id);
            if id == self.me || matches!(known, Some(LinkState::Invited(_) | LinkState::Linked(_)))
            {
                continue;
            }
            let state = match Invitation::new() {
                Ok((invitation, handshake)) if self.post(id, &handshake) => {
                    LinkState::Invited(invitation)
                }
                _ => LinkState::Listed,
            };
            self.others.insert(id, state);
        }
        if self.others.values().all(is_proven) {
            self.rescan.reset();
        } else {
            self.rescan.later(now);
        }
    }

    /// Those that live, whether they answer or not.
    pub fn present(&self, kind: ProcessKind) -> impl Iterator<Item = ProcessId> {
        (self.others.keys().copied()).filter(move |id| id.kind() == kind)
    }

    pub fn send(&self, to: ProcessId, message: &Message, fd: Option<BorrowedFd<'_>>) {
        if let Some(LinkState::Linked(link)) = self.others.get(&to) {
            link.send(message, fd);
        }
    }

    pub fn broadcast(&self, message: &Message, fd: Option<BorrowedFd<'_>>) {
        (self.others.keys()).for_each(|id| self.send(*id, message, fd));
    }

    /// Cancelling loses nothing.
    pub async fn next(&mut self) -> LinkEvent {
        poll_fn(|cx| self.poll(cx)).await
    }

    fn poll(&mut self, cx: &mut Context<'_>) -> Poll<LinkEvent> {
        while let Some((from, handshake)) = self.poll_handshake(cx) {
            if let Some(event) = self.on_handshake(from, handshake) {
                return Poll::Ready(event);
            }
        }
        for (&id, state) in &mut self.others {
            let LinkState::Linked(link) = state else {
                continue;
            };
            return Poll::Ready(match link.poll(cx) {
                Poll::Pending => continue,
                Poll::Ready(Received::Proven) => LinkEvent::Linked(id),
                Poll::Ready(Received::Message(message, fd)) => LinkEvent::Message(id, message, fd),
                Poll::Ready(Received::Closed) => {
                    *state = LinkState::Listed;
                    LinkEvent::Unlinked(id)
                }
            });
        }
        Poll::Pending
    }

    fn poll_handshake(&self, cx: &mut Context<'_>) -> Option<(ProcessId, Handshake)> {
        while let Poll::Ready(Ok(mut ready)) = self.socket.poll_read_ready(cx) {
            let mut bytes = [0; 64];
            match net::recvfrom(&self.socket, &mut bytes, RecvFlags::DONTWAIT) {
                Ok((len, _, Some(from))) => {
                    let from = SocketAddrNetlink::try_from(from).ok();
                    let from = from.and_then(|it| ProcessId::at(it.pid()));
                    if let incoming @ Some(_) = from.zip(postcard::from_bytes(&bytes[..len]).ok()) {
                        return incoming;
                    }
                }
                Err(Errno::AGAIN) => ready.clear_ready(),
                _ => {}
            }
        }
        None
    }

    fn on_handshake(&mut self, from: ProcessId, handshake: Handshake) -> Option<LinkEvent> {
        let before = self.others.remove(&from).unwrap_or(LinkState::Listed);
        let (after, event) = match (before, handshake) {
            // Each invited the other, and the lower one's invitation stands.
            (ours @ LinkState::Invited(_), Handshake::Invitation { .. }) if self.me < from => {
                (ours, None)
            }
            (before, Handshake::Invitation { name, secret }) => {
                let (link, answer) = Link::visit(name, secret);
                self.post(from, &answer);
                let event = is_proven(&before).then_some(LinkEvent::Unlinked(from));
                (link.map_or(LinkState::Listed, LinkState::Linked), event)
            }
            (LinkState::Invited(ours), Handshake::Answer { secret }) => match ours.admit(&secret) {
                Some(link) => (LinkState::Linked(link), Some(LinkEvent::Linked(from))),
                None => (LinkState::Listed, Some(LinkEvent::Unlinked(from))),
            },
            (before, Handshake::Answer { .. }) => (before, None),
        };
        let lost = matches!(after, LinkState::Listed).then_some(LinkEvent::Unlinked(from));
        self.others.insert(from, after);
        event.or(lost)
    }

    fn post(&self, to: ProcessId, handshake: &Handshake) -> bool {
        let bytes = postcard::to_vec(handshake).expect("a handshake always encodes");
        let to = SocketAddrNetlink::new(to.0, 0);
        net::sendto(&self.socket, &bytes, SendFlags::DONTWAIT, &to).is_ok()
    }
}

fn is_proven(state: &LinkState) -> bool {
    matches!(state, LinkState::Linked(link) if link.is_proven())
}

impl Message {
    pub fn owning(owning: bool) -> Self {
        let reads = Format::LATEST;
        Self::Owning { owning, reads }
    }
}
