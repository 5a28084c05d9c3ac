//! A connection between two processes, and the proof that comes before it.
//!
//! Only a process with CAP_NET_ADMIN can send to another's xfrm netlink socket. The host sends the
//! name of an abstract unix socket and a secret that way, and the guest answers with a secret of
//! its own. Each then shows the other's side of the unix connection what it sent.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::task::{Context, Poll, ready};

use rustix::io::Errno;
use rustix::net::{
    self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags,
    SendAncillaryBuffer, SendAncillaryMessage, SendFlags, SocketAddrUnix, SocketFlags, SocketType,
};
use serde::{Deserialize, Serialize};
use subtle::ConstantTimeEq;
use tokio::io::unix::AsyncFd;

use super::Message;
use crate::crypto::{OsRandom, Random};
use crate::sys;

const BACKLOG: i32 = 128;
const MAX_MESSAGE: usize = 32 << 10;
const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);

type Secret = [u8; 16];

/// What travels over netlink, in postcard's encoding.
#[derive(Serialize, Deserialize)]
pub(super) enum Handshake {
    Invitation { name: u64, secret: Secret },
    Answer { secret: Secret },
}

fn secret() -> Secret {
    let mut secret = Secret::default();
    OsRandom.fill(&mut secret);
    secret
}

fn socket() -> io::Result<OwnedFd> {
    Ok(net::socket_with(
        AddressFamily::UNIX,
        SocketType::SEQPACKET,
        FLAGS,
        None,
    )?)
}

fn address(name: u64) -> io::Result<SocketAddrUnix> {
    let name = format!("ikeep/{name:016x}");
    Ok(SocketAddrUnix::new_abstract_name(name.as_bytes())?)
}

/// Whether the next packet is the secret. It never waits.
fn shows(socket: &OwnedFd, secret: &Secret) -> rustix::io::Result<bool> {
    let mut shown = Secret::default();
    let (len, _) = net::recv(socket, &mut shown, RecvFlags::DONTWAIT)?;
    Ok(shown[..len].ct_eq(secret).into())
}

/// The host's side. The name is random and used once, so nobody can take it first.
pub(super) struct Invitation {
    listener: OwnedFd,
    secret: Secret,
}

impl Invitation {
    pub fn new() -> io::Result<(Self, Handshake)> {
        let (name, secret) = (OsRandom.u64(), secret());
        let listener = socket()?;
        net::bind(&listener, &address(name)?)?;
        net::listen(&listener, BACKLOG)?;
        Ok((
            Self { listener, secret },
            Handshake::Invitation { name, secret },
        ))
    }

    /// The guest connected and showed its secret before it answered, so nobody is waited for.
    pub fn admit(self, guests: &Secret) -> Option<Link> {
        let socket = (0..=BACKLOG)
            .map_while(|_| net::accept_with(&self.listener, FLAGS).ok())
            .find(|socket| shows(socket, guests) == Ok(true))?;
        net::send(&socket, &self.secret, SendFlags::NOSIGNAL).ok()?;
        Link::new(socket, None).ok()
    }
}

pub(super) struct Link {
    socket: AsyncFd<OwnedFd>,
    /// What the host has yet to show. It may have died, and a stranger may have its name.
    awaited: Option<Secret>,
}

pub(super) enum Received {
    Proven,
    Message(Message, Option<OwnedFd>),
    Closed,
}

impl Link {
    /// The guest's side. The answer is due even if connecting failed, so that the host tries anew.
    pub fn visit(name: u64, hosts: Secret) -> (Option<Self>, Handshake) {
        let secret = secret();
        let link = socket().and_then(|socket| {
            net::connect(&socket, &address(name)?)?;
            net::send(&socket, &secret, SendFlags::NOSIGNAL)?;
            Self::new(socket, Some(hosts))
        });
        (link.ok(), Handshake::Answer { secret })
    }

    fn new(socket: OwnedFd, awaited: Option<Secret>) -> io::Result<Self> {
        let socket = sys::watch(socket)?;
        Ok(Self { socket, awaited })
    }

    pub fn is_proven(&self) -> bool {
        self.awaited.is_none()
    }

    /// Never waits. If the other side is too far behind the link ends, and the next starts afresh.
    pub fn send(&self, message: &Message, fd: Option<BorrowedFd<'_>>) {
        if !self.is_proven() {
            return;
        }
        let bytes = serde_json::to_vec(message).expect("a message always encodes");
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        if fd.is_some() {
            control.push(SendAncillaryMessage::ScmRights(fd.as_slice()));
        }
        let data = [IoSlice::new(&bytes)];
        if net::sendmsg(&self.socket, &data, &mut control, SendFlags::NOSIGNAL).is_err() {
            let _ = net::shutdown(&self.socket, net::Shutdown::Both);
        }
    }

    pub fn poll(&mut self, cx: &mut Context<'_>) -> Poll<Received> {
        loop {
            let Ok(mut ready) = ready!(self.socket.poll_read_ready(cx)) else {
                return Poll::Ready(Received::Closed);
            };
            let incoming = match &self.awaited {
                Some(secret) => shows(ready.get_inner(), secret).map(|shown| {
                    Some(if shown {
                        Received::Proven
                    } else {
                        Received::Closed
                    })
                }),
                None => receive(ready.get_inner()),
            };
            match incoming {
                Ok(Some(incoming)) => {
                    if matches!(incoming, Received::Proven) {
                        self.awaited = None;
                    }
                    return Poll::Ready(incoming);
                }
                Ok(None) => {}
                Err(Errno::AGAIN) => ready.clear_ready(),
                Err(_) => return Poll::Ready(Received::Closed),
            }
        }
    }
}

/// `None` for a message that only a later version knows.
fn receive(socket: &OwnedFd) -> rustix::io::Result<Option<Received>> {
    let mut bytes = vec![0; MAX_MESSAGE];
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let data = &mut [IoSliceMut::new(&mut bytes)];
    let received = net::recvmsg(socket, data, &mut control, RecvFlags::CMSG_CLOEXEC)?;
    let len = received.bytes;
    // A descriptor for which there was no room is lost. The next link's introduction has it again.
    if len == 0 || received.flags.contains(ReturnFlags::CTRUNC) {
        return Ok(Some(Received::Closed));
    }
    let fd = control.drain().find_map(|message| match message {
        RecvAncillaryMessage::ScmRights(mut fds) => fds.next(),
        _ => None,
    });
    let message = serde_json::from_slice(&bytes[..len]).ok();
    Ok(message.map(|message| Received::Message(message, fd)))
}

#[cfg(test)]
mod tests {
    use std::future::poll_fn;

    use super::*;

    fn invite() -> (Invitation, u64, Secret) {
        match Invitation::new().unwrap() {
            (invitation, Handshake::Invitation { name, secret }) => (invitation, name, secret),
            _ => panic!("not an invitation"),
        }
    }

    fn visit(name: u64, hosts: Secret) -> (Link, Secret) {
        match Link::visit(name, hosts) {
            (Some(link), Handshake::Answer { secret }) => (link, secret),
            _ => panic!("no connection"),
        }
    }

    async fn hear(link: &mut Link) -> Received {
        poll_fn(|cx| link.poll(cx)).await
    }

    #[tokio::test]
    async fn only_the_guest_that_answered_is_admitted() {
        let (invitation, name, hosts) = invite();
        let (mut stranger, _) = visit(name, hosts);
        let (mut guest, guests) = visit(name, hosts);
        let host = invitation.admit(&guests).unwrap();
        assert!(matches!(hear(&mut stranger).await, Received::Closed));
        assert!(matches!(hear(&mut guest).await, Received::Proven));

        net::send(
            &host.socket,
            br#"{"kind":"from_the_future"}"#,
            SendFlags::empty(),
        )
        .unwrap();
        host.send(&Message::Yielded, None);
        let incoming = hear(&mut guest).await;
        assert!(matches!(
            incoming,
            Received::Message(Message::Yielded, None)
        ));
    }

    #[tokio::test]
    async fn a_host_without_the_secret_is_told_nothing() {
        let (squatter, name, _) = invite();
        let (mut guest, guests) = visit(name, secret());
        let mut host = squatter.admit(&guests).unwrap();
        guest.send(&Message::Yielded, None);
        assert!(matches!(hear(&mut guest).await, Received::Closed));
        drop(guest);
        assert!(matches!(hear(&mut host).await, Received::Closed));
    }
}
