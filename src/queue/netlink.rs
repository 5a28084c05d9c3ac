//! Requests to netfilter over netlink.

use std::io;

use netlink_packet_core::{
    Emitable, ErrorBuffer, NLM_F_REQUEST, NLMSG_ERROR, NetlinkBuffer, NetlinkHeader,
};
use rustix::io::Errno;
use rustix::net::{self, RecvFlags, sockopt};

use crate::net::attributes::{Attribute, bytes, emit};

/// In network byte order, as netfilter has them.
pub fn number(kind: u16, value: i32) -> Attribute {
    bytes(kind, value.to_be_bytes())
}

/// One message. `resource` is a queue's number, or the subsystem that a batch is for.
pub fn request(
    (subsystem, kind): (i32, i32),
    flags: u16,
    (family, resource): (i32, u16),
    attributes: &[Attribute],
) -> Vec<u8> {
    let [high, low] = resource.to_be_bytes();
    let body = [vec![family as u8, 0, high, low], emit(&attributes)].concat();
    let mut header = NetlinkHeader::default();
    header.length = (header.buffer_len() + body.len()) as u32;
    header.message_type = (subsystem << 8 | kind) as u16;
    header.flags = NLM_F_REQUEST | flags;
    [emit(&header), body].concat()
}

/// Closing it makes the kernel remove the tables and the queues that were made through it.
pub struct Socket(netlink_sys::Socket);

impl Socket {
    pub fn open() -> io::Result<Self> {
        let socket = netlink_sys::Socket::new(libc::NETLINK_NETFILTER)?;
        socket.set_cap_ack(true)?;
        socket.set_no_enobufs(true)?;
        // A packet is queued only if there is room here for a notice of it, which takes about 1 KiB.
        // In a user namespace the default size has to do.
        let _ = sockopt::set_socket_recv_buffer_size_force(&socket, 2 << 20);
        Ok(Self(socket))
    }

    /// The kernel carries the requests out within the send. Returns the first refusal.
    pub fn send(&self, requests: &[Vec<u8>]) -> io::Result<()> {
        // Notices of packets could leave no room for a refusal.
        self.drain()?;
        self.0.send(&requests.concat(), 0)?;
        self.drain()
    }

    /// Reads all that has come. Only refusals matter, and each has a datagram to itself.
    fn drain(&self) -> io::Result<()> {
        let (mut buffer, mut outcome) = ([0; 256], Ok(()));
        loop {
            let len = match net::recv(&self.0, &mut buffer, RecvFlags::DONTWAIT) {
                Ok((len, _)) => len,
                Err(Errno::AGAIN) => return outcome,
                Err(errno) => return Err(errno.into()),
            };
            if let Ok(message) = NetlinkBuffer::new_checked(&buffer[..len])
                && message.message_type() == NLMSG_ERROR
                && let Ok(refusal) = ErrorBuffer::new_checked(message.payload())
                && let Some(code) = refusal.code()
            {
                outcome = outcome.and(Err(io::Error::from_raw_os_error(-code.get())));
            }
        }
    }
}
