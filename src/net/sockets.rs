//! The sockets on which the owner of the state speaks IKE.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::future::poll_fn;
use std::io;
use std::mem::MaybeUninit;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::sync::{Arc, Weak};
use std::task::{Context, Poll, ready};

use rustix::io::{Errno, fcntl_dupfd_cloexec};
use rustix::net::{RecvFlags, recvfrom, sockopt};
use socket2::SockRef;
use tokio::io::unix::AsyncFd;
use tokio::sync::mpsc;
use tokio::task::AbortHandle;

use super::udp;
use crate::ike::{Listener, Path};
use crate::sys;
use crate::wire::IKE_PORT;

/// Room in the kernel for a burst from a few thousand peers.
const BUFFER: usize = 1 << 20;
/// Datagrams read ahead. Sockets take turns to add one, so a flood on one starves no other.
const QUEUE: usize = 16;
/// However many addresses the host has, this many are left for saving the state and for clients.
const SPARE_DESCRIPTORS: RawFd = 16;

thread_local! {
    /// Not on the stack, where each call would touch all of its pages.
    static SPACE: RefCell<Box<[MaybeUninit<u8>]>> = Box::new_uninit_slice(u16::MAX.into()).into();
}

pub struct Received {
    pub path: Path,
    pub bytes: Vec<u8>,
}

/// Each is bound to one address, so that it outranks a standby's wildcard socket. None is
/// connected or asks for errors, so ICMP changes nothing.
pub struct Sockets {
    wanted: BTreeSet<Listener>,
    /// This host's addresses, if a listener has needed them since they last changed.
    addresses: Option<BTreeSet<IpAddr>>,
    /// Why they could not be listed, while that lasts.
    listing_error: Option<String>,
    open: BTreeMap<SocketAddr, Open>,
    failed: BTreeMap<SocketAddr, String>,
    sender: mpsc::Sender<Received>,
    receiver: mpsc::Receiver<Received>,
}

/// Holds the only strong reference, so the port is free as soon as this is dropped.
struct Open {
    socket: Arc<AsyncFd<OwnedFd>>,
    reader: AbortHandle,
}

impl Drop for Open {
    fn drop(&mut self) {
        self.reader.abort();
    }
}

impl Default for Sockets {
    fn default() -> Self {
        let (sender, receiver) = mpsc::channel(QUEUE);
        Self {
            wanted: BTreeSet::new(),
            addresses: None,
            listing_error: None,
            open: BTreeMap::new(),
            failed: BTreeMap::new(),
            sender,
            receiver,
        }
    }
}

impl Sockets {
    pub fn listen(&mut self, listener: Listener) {
        self.wanted.insert(listener);
        for address in self.addresses_of(listener) {
            self.bind(address);
        }
    }

    pub fn unlisten(&mut self, listener: Listener) {
        self.wanted.remove(&listener);
        match listener.address {
            Some(ip) if !self.wants(None, listener.port) => {
                let address = SocketAddr::new(ip, listener.port);
                self.open.remove(&address);
                self.failed.remove(&address);
            }
            _ => self.refresh(),
        }
    }

    /// Follows this host's addresses, and tries again what failed.
    pub fn refresh(&mut self) {
        self.addresses = None;
        let needed: BTreeSet<_> = (self.wanted.clone().into_iter())
            .flat_map(|listener| self.addresses_of(listener))
            .collect();
        self.open.retain(|address, _| needed.contains(address));
        // A failure of the listing stands under the wildcard address, for each port that needs it.
        let is_unlisted = |address: &SocketAddr| {
            let listener = Listener {
                address: None,
                port: address.port(),
            };
            self.listing_error.is_some()
                && address.ip().is_unspecified()
                && self.wanted.contains(&listener)
        };
        (self.failed).retain(|address, _| needed.contains(address) || is_unlisted(address));
        needed.into_iter().for_each(|address| self.bind(address));
    }

    /// Tries again what failed, and tells whether that opened a socket.
    pub fn retry(&mut self) -> bool {
        let failed: Vec<_> = self.failed.keys().copied().collect();
        match self.listing_error {
            Some(_) => self.refresh(),
            None => failed.iter().for_each(|address| self.bind(*address)),
        }
        self.failed.len() < failed.len()
    }

    /// The addresses that are needed and not bound, each with the cause and what to do.
    pub fn failures(&self) -> &BTreeMap<SocketAddr, String> {
        &self.failed
    }

    /// Never waits: what the kernel has no room for is lost, as it might be on the way.
    pub fn send(&self, path: Path, bytes: &[u8]) -> io::Result<()> {
        let closed = || io::Error::other(format!("no socket is open on {}", path.local));
        let open = self.open.get(&path.local).ok_or_else(closed)?;
        match SockRef::from(&*open.socket).send_to(bytes, &path.remote.into()) {
            Err(error) if error.kind() != io::ErrorKind::WouldBlock => Err(error),
            _ => Ok(()),
        }
    }

    /// Cancelling loses nothing.
    pub async fn next(&mut self) -> Option<Received> {
        self.receiver.recv().await
    }

    pub fn encapsulating_ports(&self) -> BTreeSet<u16> {
        let ports = self.wanted.iter().map(|listener| listener.port);
        ports.filter(|port| *port != IKE_PORT).collect()
    }

    pub fn wants(&self, address: Option<IpAddr>, port: u16) -> bool {
        self.wanted.contains(&Listener { address, port })
    }

    fn addresses_of(&mut self, listener: Listener) -> Vec<SocketAddr> {
        let at = |ip: &IpAddr| SocketAddr::new(*ip, listener.port);
        if let Some(ip) = &listener.address {
            return vec![at(ip)];
        }
        if self.addresses.is_none() {
            self.list_addresses();
        }
        if let Some(why) = &self.listing_error {
            (self.failed).insert(at(&Ipv4Addr::UNSPECIFIED.into()), why.clone());
        }
        self.addresses.iter().flatten().map(at).collect()
    }

    /// If that fails, as when descriptors are short, the sockets that are open stay open.
    fn list_addresses(&mut self) {
        let listed = local_addresses();
        let error = listed.as_ref().err();
        let error = error.map(|it| format!("cannot list this host's addresses: {it}"));
        match &error {
            Some(why) if self.listing_error.is_none() => tracing::error!("{why}"),
            Some(_) => {}
            None => self.failed.retain(|it, _| !it.ip().is_unspecified()),
        }
        self.listing_error = error;
        let in_use = || self.open.keys().map(SocketAddr::ip).collect();
        self.addresses = Some(listed.unwrap_or_else(|_| in_use()));
    }

    fn bind(&mut self, address: SocketAddr) {
        if self.open.contains_key(&address) {
            return;
        }
        match open(address, self.sender.clone()) {
            Ok(open) => {
                if self.failed.remove(&address).is_some() {
                    tracing::info!("now listening on {address}");
                }
                self.open.insert(address, open);
            }
            // A new IPv6 address is listed before it can be used. The kernel says when it can.
            Err(error)
                if error.kind() == io::ErrorKind::AddrNotAvailable
                    && !self.wants(Some(address.ip()), address.port()) => {}
            Err(error) => {
                let text = udp::explain(address, &error);
                if self.failed.get(&address) != Some(&text) {
                    tracing::error!("{text}");
                    self.failed.insert(address, text);
                }
            }
        }
    }
}

/// Without link-local IPv6 addresses, which mean nothing apart from their interface.
fn local_addresses() -> io::Result<BTreeSet<IpAddr>> {
    let interfaces = if_addrs::get_if_addrs()?;
    let all = interfaces.iter().map(if_addrs::Interface::ip);
    Ok((all.filter(|ip| !matches!(ip, IpAddr::V6(ip) if ip.is_unicast_link_local()))).collect())
}

fn open(local: SocketAddr, sender: mpsc::Sender<Received>) -> io::Result<Open> {
    let socket = udp::bind(local)?;
    // A new descriptor gets the lowest free number, so this fails when few are left.
    fcntl_dupfd_cloexec(&socket, socket.as_raw_fd() + SPARE_DESCRIPTORS).or(Err(Errno::MFILE))?;
    // In a user namespace the default sizes have to do.
    let _ = sockopt::set_socket_recv_buffer_size_force(&socket, BUFFER);
    let _ = sockopt::set_socket_send_buffer_size_force(&socket, BUFFER);
    // Not as tokio's UdpSocket, which wakes after each send too.
    let socket = Arc::new(sys::watch(socket.into())?);
    let weak = Arc::downgrade(&socket);
    let reader = tokio::spawn(async move {
        while let Some(received) = poll_fn(|cx| poll_receive(&weak, local, cx)).await {
            let _ = sender.send(received).await;
        }
    });
    Ok(Open {
        socket,
        reader: reader.abort_handle(),
    })
}

fn poll_receive(
    socket: &Weak<AsyncFd<OwnedFd>>,
    local: SocketAddr,
    cx: &mut Context<'_>,
) -> Poll<Option<Received>> {
    let Some(socket) = socket.upgrade() else {
        return Poll::Ready(None);
    };
    loop {
        let Ok(mut ready) = ready!(socket.poll_read_ready(cx)) else {
            return Poll::Ready(None);
        };
        match SPACE.with_borrow_mut(|space| receive(socket.get_ref(), local, space)) {
            Ok(received) => return Poll::Ready(Some(received)),
            Err(Errno::AGAIN) => ready.clear_ready(),
            Err(_) => {}
        }
    }
}

fn receive(
    socket: &OwnedFd,
    local: SocketAddr,
    space: &mut [MaybeUninit<u8>],
) -> rustix::io::Result<Received> {
    let ((bytes, _), _, from) = recvfrom(socket, space, RecvFlags::DONTWAIT)?;
    let remote = from.ok_or(Errno::BADMSG)?.try_into()?;
    Ok(Received {
        path: Path { local, remote },
        bytes: bytes.to_vec(),
    })
}
