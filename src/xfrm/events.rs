//! What the kernel announces by itself.

use std::io;
use std::os::fd::OwnedFd;

use netlink_packet_xfrm::constants::*;
use rustix::io::Errno;
use rustix::net::netlink::SocketAddrNetlink;
use rustix::net::{RecvFlags, getsockname, recv, sockopt};
use socket2::{SockFilter, SockRef};
use tokio::io::unix::AsyncFd;
use tokio::task::coop::cooperative;

use super::socket::{self, Error};
use super::{Kernel, decode};
use crate::ike::KernelEvent;
use crate::sys;

/// Datagrams read at a time, so that a storm of events starves nothing else.
const BURST: usize = 256;
/// An event that is longer is about an SA, and loses only attributes that are not read.
const EVENT_LEN: usize = 4096;

pub struct Events(AsyncFd<OwnedFd>);

impl Events {
    /// Changes that are made through `kernel` are left out.
    pub fn open(kernel: &mut Kernel) -> Result<Self, Error> {
        let groups = [
            XFRMNLGRP_ACQUIRE,
            XFRMNLGRP_EXPIRE,
            XFRMNLGRP_SA,
            XFRMNLGRP_POLICY,
            XFRMNLGRP_MAPPING,
        ];
        let socket = socket::open_socket(0, groups.iter().map(|it| 1 << (it - 1)).sum())?;
        kernel.events_port = SocketAddrNetlink::try_from(getsockname(&socket)?)?.pid();
        SockRef::from(&socket).attach_filter(&unless_from(kernel.requests.port))?;
        // In a user namespace the default size has to do.
        let _ = sockopt::set_socket_recv_buffer_size_force(&socket, 1 << 20);
        Ok(Self(sys::watch(socket)?))
    }

    /// If another program has changed anything, the last event is `Changed`. Cancelling loses nothing.
    pub async fn next(&self) -> io::Result<Vec<KernelEvent>> {
        let mut ready = cooperative(self.0.ready(sys::INPUT)).await?;
        let (events, drained) = self.read();
        if drained {
            ready.clear_ready();
        }
        Ok(events)
    }

    /// What has come, without waiting, and whether that is all.
    pub fn read(&self) -> (Vec<KernelEvent>, bool) {
        let mut buffer = [0; EVENT_LEN];
        let mut events = Vec::new();
        let (mut changed, mut drained) = (false, false);
        for _ in 0..BURST {
            let event = match recv(&self.0, &mut buffer, RecvFlags::empty()) {
                Ok((len, _)) => match socket::messages(&buffer[..len]).next() {
                    Some(message) => decode::event(message.message_type(), message.payload()),
                    None => Some(KernelEvent::Changed),
                },
                Err(Errno::AGAIN) => {
                    drained = true;
                    break;
                }
                // ENOBUFS: events were lost.
                Err(_) => Some(KernelEvent::Lost),
            };
            changed |= matches!(
                event,
                Some(
                    KernelEvent::Changed
                        | KernelEvent::PolicyGone(_)
                        | KernelEvent::PoliciesFlushed
                        | KernelEvent::Lost
                )
            );
            events.extend(event.filter(|it| *it != KernelEvent::Changed));
        }
        // Another program's new SA comes with its keys.
        crate::crypto::wipe(&mut buffer);
        events.extend(changed.then_some(KernelEvent::Changed));
        (events, drained)
    }
}

/// A socket filter that drops the events which requests from `port` cause.
fn unless_from(port: u32) -> [SockFilter; 4] {
    use libc::{BPF_ABS, BPF_JEQ, BPF_JMP, BPF_K, BPF_LD, BPF_RET, BPF_W};
    let sender = std::mem::offset_of!(libc::nlmsghdr, nlmsg_pid) as u32;
    [
        SockFilter::new((BPF_LD | BPF_W | BPF_ABS) as u16, 0, 0, sender),
        // The load reads big-endian.
        SockFilter::new((BPF_JMP | BPF_JEQ | BPF_K) as u16, 0, 1, port.to_be()),
        SockFilter::new((BPF_RET | BPF_K) as u16, 0, 0, 0),
        SockFilter::new((BPF_RET | BPF_K) as u16, 0, 0, u32::MAX),
    ]
}
