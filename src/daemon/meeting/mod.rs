//! How the ikeep processes of one network namespace find each other and talk.

mod link;
mod roster;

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

use self::link::{Heard, Invitation, Link, Note};
pub use self::roster::{Member, Part, Turn, is_listing_visible};
use super::clock::{self, Retry};
use super::places::Purpose;
use crate::control::Request;
use crate::ike::Time;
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

pub enum News {
    Linked(Member),
    Message(Member, Message, Option<OwnedFd>),
    /// The link ended. The process may still be present.
    Unlinked(Member),
}

enum Contact {
    Listed,
    Invited(Invitation),
    Linked(Link),
}

pub struct Meeting {
    me: Member,
    socket: AsyncFd<OwnedFd>,
    others: BTreeMap<Member, Contact>,
    /// Only a link tells of its process's end, so the list is read again while one is missing.
    pub rescan: Retry,
}

impl Meeting {
    /// `None` for a primary while another is present.
    pub fn join(part: Part) -> io::Result<Option<Self>> {
        // Of two that start at once, at least one sees the other, as each enrols before it looks.
        let (me, socket) = roster::enrol(part)?;
        let members = roster::members()?;
        let is_rival = |it: &Member| *it != me && it.part() == Part::Primary;
        if part == Part::Primary && members.iter().any(is_rival) {
            return Ok(None);
        }
        let mut meeting = Self {
            me,
            socket: sys::watch(socket)?,
            others: BTreeMap::new(),
            rescan: Retry::new(Duration::from_millis(1), Duration::from_millis(500)),
        };
        meeting.greet(members, clock::now());
        Ok(Some(meeting))
    }

    /// If the list cannot be read, as when descriptors are short, the last reading stands meanwhile.
    pub fn scan(&mut self, now: Time) {
        match roster::members() {
            Ok(members) => self.greet(members, now),
            Err(_) => self.rescan.later(now),
        }
    }

    fn greet(&mut self, members: BTreeSet<Member>, now: Time) {
        (self.others).retain(|member, contact| members.contains(member) || is_proven(contact));
        for member in members {
            let known = self.others.get(&member);
            if member == self.me || matches!(known, Some(Contact::Invited(_) | Contact::Linked(_)))
            {
                continue;
            }
            let contact = match Invitation::new() {
                Ok((invitation, note)) if self.post(member, &note) => Contact::Invited(invitation),
                _ => Contact::Listed,
            };
            self.others.insert(member, contact);
        }
        if self.others.values().all(is_proven) {
            self.rescan.reset();
        } else {
            self.rescan.later(now);
        }
    }

    /// Those that live, whether they answer or not.
    pub fn present(&self, part: Part) -> impl Iterator<Item = Member> {
        (self.others.keys().copied()).filter(move |member| member.part() == part)
    }

    pub fn send(&self, to: Member, message: &Message, fd: Option<BorrowedFd<'_>>) {
        if let Some(Contact::Linked(link)) = self.others.get(&to) {
            link.send(message, fd);
        }
    }

    pub fn broadcast(&self, message: &Message, fd: Option<BorrowedFd<'_>>) {
        (self.others.keys()).for_each(|member| self.send(*member, message, fd));
    }

    /// Cancelling loses nothing.
    pub async fn next(&mut self) -> News {
        poll_fn(|cx| self.poll(cx)).await
    }

    fn poll(&mut self, cx: &mut Context<'_>) -> Poll<News> {
        while let Some((from, note)) = self.poll_note(cx) {
            if let Some(news) = self.read_note(from, note) {
                return Poll::Ready(news);
            }
        }
        for (&member, contact) in &mut self.others {
            let Contact::Linked(link) = contact else {
                continue;
            };
            return Poll::Ready(match link.poll(cx) {
                Poll::Pending => continue,
                Poll::Ready(Heard::Proven) => News::Linked(member),
                Poll::Ready(Heard::Message(message, fd)) => News::Message(member, message, fd),
                Poll::Ready(Heard::Closed) => {
                    *contact = Contact::Listed;
                    News::Unlinked(member)
                }
            });
        }
        Poll::Pending
    }

    fn poll_note(&self, cx: &mut Context<'_>) -> Option<(Member, Note)> {
        while let Poll::Ready(Ok(mut ready)) = self.socket.poll_read_ready(cx) {
            let mut bytes = [0; 64];
            match net::recvfrom(&self.socket, &mut bytes, RecvFlags::DONTWAIT) {
                Ok((len, _, Some(from))) => {
                    let from = SocketAddrNetlink::try_from(from).ok();
                    let from = from.and_then(|it| Member::at(it.pid()));
                    if let heard @ Some(_) = from.zip(postcard::from_bytes(&bytes[..len]).ok()) {
                        return heard;
                    }
                }
                Err(Errno::AGAIN) => ready.clear_ready(),
                _ => {}
            }
        }
        None
    }

    fn read_note(&mut self, from: Member, note: Note) -> Option<News> {
        let before = self.others.remove(&from).unwrap_or(Contact::Listed);
        let (after, news) = match (before, note) {
            // Each invited the other, and the lower one's invitation stands.
            (ours @ Contact::Invited(_), Note::Invitation { .. }) if self.me < from => (ours, None),
            (before, Note::Invitation { name, secret }) => {
                let (link, answer) = Link::visit(name, secret);
                self.post(from, &answer);
                let news = is_proven(&before).then_some(News::Unlinked(from));
                (link.map_or(Contact::Listed, Contact::Linked), news)
            }
            (Contact::Invited(ours), Note::Answer { secret }) => match ours.admit(&secret) {
                Some(link) => (Contact::Linked(link), Some(News::Linked(from))),
                None => (Contact::Listed, Some(News::Unlinked(from))),
            },
            (before, Note::Answer { .. }) => (before, None),
        };
        let lost = matches!(after, Contact::Listed).then_some(News::Unlinked(from));
        self.others.insert(from, after);
        news.or(lost)
    }

    fn post(&self, to: Member, note: &Note) -> bool {
        let bytes = postcard::to_stdvec(note).expect("a note always encodes");
        let to = SocketAddrNetlink::new(to.0, 0);
        net::sendto(&self.socket, &bytes, SendFlags::DONTWAIT, &to).is_ok()
    }
}

fn is_proven(contact: &Contact) -> bool {
    matches!(contact, Contact::Linked(link) if link.is_proven())
}
