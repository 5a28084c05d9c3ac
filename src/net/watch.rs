//! Notice of changes to this host's interfaces, addresses and routes.

use std::io;
use std::os::fd::OwnedFd;

use netlink_packet_core::NetlinkBuffer;
use rustix::io::Errno;
use rustix::net::netlink::SocketAddrNetlink;
use rustix::net::{self, AddressFamily, RecvFlags, SocketType, recv};
use tokio::io::unix::AsyncFd;

use crate::sys;

/// Notices read at a time. The socket holds about as many, and then reports that it overflowed.
const BURST: usize = 512;

pub struct Watch(AsyncFd<OwnedFd>);

#[derive(Debug, Default, Clone, Copy, PartialEq, Eq)]
pub struct Change {
    /// An address came or went.
    pub addresses: bool,
    /// An address or a route came.
    pub gained: bool,
    /// An interface came, went or changed.
    pub links: bool,
}

impl Watch {
    pub fn open() -> io::Result<Self> {
        let groups = libc::RTMGRP_LINK
            | libc::RTMGRP_IPV4_IFADDR
            | libc::RTMGRP_IPV6_IFADDR
            | libc::RTMGRP_IPV4_ROUTE
            | libc::RTMGRP_IPV6_ROUTE;
        let socket = net::socket(AddressFamily::NETLINK, SocketType::RAW, None)?;
        net::bind(&socket, &SocketAddrNetlink::new(0, groups as u32))?;
        sys::watch(socket).map(Self)
    }

    /// All that changed since the last call. Cancelling loses nothing.
    pub async fn next(&self) -> io::Result<Change> {
        let mut ready = self.0.ready(sys::INPUT).await?;
        let mut change = Change::default();
        // Only the header matters, and the kernel drops what does not fit.
        let mut header = [0; size_of::<libc::nlmsghdr>()];
        for _ in 0..BURST {
            let kind = match recv(&self.0, &mut header, RecvFlags::DONTWAIT) {
                Ok(_) => NetlinkBuffer::new(&header).message_type(),
                Err(Errno::AGAIN) => {
                    ready.clear_ready();
                    break;
                }
                // ENOBUFS: assume the most.
                Err(_) => {
                    change.links = true;
                    libc::RTM_NEWADDR
                }
            };
            change.addresses |= matches!(kind, libc::RTM_NEWADDR | libc::RTM_DELADDR);
            change.links |= matches!(kind, libc::RTM_NEWLINK | libc::RTM_DELLINK);
            change.gained |= matches!(kind, libc::RTM_NEWADDR | libc::RTM_NEWROUTE);
        }
        Ok(change)
    }
}
