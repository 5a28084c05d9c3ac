//! Requests to the kernel, many in one system call, and their replies.

use std::io;

use std::os::fd::OwnedFd;

use netlink_packet_core::{
    DoneBuffer, ErrorBuffer, NLM_F_DUMP, NLM_F_REQUEST, NLMSG_DONE, NLMSG_ERROR, NetlinkBuffer,
    NetlinkHeader, NetlinkMessage, NetlinkPayload, NlasIterator,
};
use netlink_packet_xfrm::{XfrmAttrs, XfrmMessage};
use netlink_sys::Socket;
use rustix::io::Errno;
use rustix::net::{self, AddressFamily, RecvFlags, SocketFlags, SocketType, sockopt};
use zeroize::Zeroize;

use crate::crypto::{Secret, wipe};

/// The most that the kernel puts in one datagram of a dump.
pub(super) const DATAGRAM: usize = 32 * 1024;
/// Requests in one send. Their replies all fit in the socket's buffer.
pub(super) const BATCH: usize = 64;
const HEADER_LEN: usize = 16;
const NLMSGERR_ATTR_MSG: u16 = 1;

#[derive(Debug, Clone, thiserror::Error)]
#[error("{errno}{}{}", self.detail.as_ref().map(|it| format!(": {it}")).unwrap_or_default(), self.advice())]
pub struct Error {
    pub(super) errno: Errno,
    /// The kernel's own words.
    detail: Option<String>,
}

impl Error {
    pub(super) fn new(errno: Errno, detail: String) -> Self {
        let detail = Some(detail);
        Self { errno, detail }
    }

    /// The kernel lacks ESP, the address family or an algorithm.
    pub fn is_unsupported(&self) -> bool {
        use Errno as E;
        [E::PROTONOSUPPORT, E::NOSYS, E::NOENT, E::AFNOSUPPORT].contains(&self.errno)
    }

    fn advice(&self) -> &'static str {
        match self.errno {
            Errno::PERM | Errno::ACCESS => "; run ikeep as root, with CAP_NET_ADMIN",
            Errno::PROTONOSUPPORT => "; load the kernel modules xfrm_user, esp4 and esp6",
            _ => "",
        }
    }

    fn from_reply(payload: &[u8]) -> Self {
        let Ok(reply) = ErrorBuffer::new_checked(&payload) else {
            return Errno::BADMSG.into();
        };
        let detail = NlasIterator::new(reply.payload().get(HEADER_LEN..).unwrap_or_default())
            .map_while(Result::ok)
            .find(|nla| nla.kind() == NLMSGERR_ATTR_MSG)
            .map(|nla| {
                let text = String::from_utf8_lossy(nla.value());
                text.trim_end_matches('\0').to_owned()
            });
        let code = reply.code().map_or(libc::EBADMSG, |code| -code.get());
        Self {
            errno: Errno::from_raw_os_error(code),
            detail,
        }
    }
}

impl From<Errno> for Error {
    fn from(errno: Errno) -> Self {
        Self {
            errno,
            detail: None,
        }
    }
}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        Errno::from_io_error(&error).unwrap_or(Errno::IO).into()
    }
}

/// A non-blocking xfrm socket. Port 0 lets the kernel choose; bit N of `groups` joins group N + 1.
pub fn open_socket(port: u32, groups: u32) -> rustix::io::Result<OwnedFd> {
    let socket = net::socket_with(
        AddressFamily::NETLINK,
        SocketType::RAW,
        SocketFlags::CLOEXEC | SocketFlags::NONBLOCK,
        Some(net::netlink::XFRM),
    )?;
    net::bind(&socket, &net::netlink::SocketAddrNetlink::new(port, groups))?;
    Ok(socket)
}

/// The messages of one datagram.
pub(super) fn messages(mut rest: &[u8]) -> impl Iterator<Item = NetlinkBuffer<&[u8]>> {
    std::iter::from_fn(move || {
        let message = NetlinkBuffer::new_checked(rest).ok()?;
        let len = (message.length() as usize).next_multiple_of(4);
        rest = rest.get(len..).unwrap_or_default();
        Some(message)
    })
}

pub(super) struct Requests {
    socket: Socket,
    pub port: u32,
}

impl Requests {
    /// For any family but xfrm, the requests are `XfrmMessage::Other`.
    pub fn open(family: i32) -> Result<Self, Error> {
        let socket = Socket::new(family)?;
        let port = socket.bind_auto()?.port_number();
        // Otherwise an error echoes the request, keys included.
        socket.set_cap_ack(true)?;
        socket.set_ext_ack(true)?;
        // In a user namespace the default size has to do.
        let _ = sockopt::set_socket_recv_buffer_size_force(&socket, 1 << 20);
        Ok(Self { socket, port })
    }

    /// Sends up to [`BATCH`] requests. `reply` gets each answer or refusal with its request's
    /// position; a change that succeeds has none.
    pub fn exchange(
        &mut self,
        requests: impl IntoIterator<Item = XfrmMessage>,
        reply: impl FnMut(usize, Result<&[u8], Error>),
    ) -> Result<(), Error> {
        self.send(requests, NLM_F_REQUEST)?;
        self.read_replies(reply)
    }

    fn read_replies(
        &mut self,
        mut reply: impl FnMut(usize, Result<&[u8], Error>),
    ) -> Result<(), Error> {
        // The kernel handles requests within the send, so all replies are queued by now.
        loop {
            let received = self.receive(|message| {
                let position = message.sequence_number() as usize;
                match message.message_type() {
                    NLMSG_ERROR => reply(position, Err(Error::from_reply(message.payload()))),
                    _ => reply(position, Ok(message.payload())),
                }
            });
            match received {
                Ok(()) => {}
                Err(Errno::AGAIN) => return Ok(()),
                Err(errno) => return Err(errno.into()),
            }
        }
    }

    /// One request, with its answer if it has one. The answer must hold no key.
    pub fn ask(&mut self, request: XfrmMessage) -> Result<Vec<u8>, Error> {
        self.ask_with(0, request)
    }

    pub fn ask_with(&mut self, flags: u16, request: XfrmMessage) -> Result<Vec<u8>, Error> {
        let mut answer = Ok(Vec::new());
        self.send([request], NLM_F_REQUEST | flags)?;
        self.read_replies(|_, reply| answer = reply.map(<[u8]>::to_vec))?;
        answer
    }

    pub fn dump(&mut self, kind: u16, entry: impl FnMut(&[u8])) -> Result<(), Error> {
        self.dump_by(XfrmMessage::Other((kind, Vec::new())), entry)
    }

    pub fn dump_by(
        &mut self,
        request: XfrmMessage,
        mut entry: impl FnMut(&[u8]),
    ) -> Result<(), Error> {
        self.send([request], NLM_F_REQUEST | NLM_F_DUMP)?;
        let mut end = None;
        loop {
            self.receive(|message| match message.message_type() {
                NLMSG_DONE => {
                    let code = DoneBuffer::new_checked(message.payload()).map(|it| it.code());
                    end = Some(match code {
                        Ok(code @ ..0) => Err(Errno::from_raw_os_error(-code).into()),
                        _ => Ok(()),
                    });
                }
                NLMSG_ERROR => end = Some(Err(Error::from_reply(message.payload()))),
                _ => entry(message.payload()),
            })?;
            if let Some(end) = end {
                return end;
            }
        }
    }

    fn send(
        &mut self,
        requests: impl IntoIterator<Item = XfrmMessage>,
        flags: u16,
    ) -> Result<(), Error> {
        let message = |(position, request)| {
            let mut header = NetlinkHeader::default();
            header.flags = flags;
            header.sequence_number = position;
            // The kernel copies this into the events that follow, which is how ours are known.
            header.port_number = self.port;
            let mut message = NetlinkMessage::new(header, NetlinkPayload::InnerMessage(request));
            message.finalize();
            message
        };
        let messages = Vec::from_iter((0..).zip(requests).map(message));
        // The kernel refuses an empty datagram.
        if messages.is_empty() {
            return Ok(());
        }
        let room = |it: &NetlinkMessage<_>| (it.header.length as usize).next_multiple_of(4);
        let mut bytes = Secret::from(vec![0; messages.iter().map(room).sum()]);
        let mut start = 0;
        for message in messages {
            message.serialize(&mut bytes.expose_mut()[start..][..message.header.length as usize]);
            start += room(&message);
            wipe_keys(message.payload);
        }
        self.socket.send(bytes.expose(), 0)?;
        Ok(())
    }

    fn receive(&mut self, each: impl FnMut(NetlinkBuffer<&[u8]>)) -> rustix::io::Result<()> {
        // The heap gives its pages back after a dump, and the stack would keep them.
        let mut space = Box::new_uninit_slice(DATAGRAM);
        let ((bytes, _), _) = net::recv(&self.socket, &mut *space, RecvFlags::DONTWAIT)?;
        messages(bytes).for_each(each);
        // SAs come with their keys.
        wipe(bytes);
        Ok(())
    }
}

fn wipe_keys(payload: NetlinkPayload<XfrmMessage>) {
    let NetlinkPayload::InnerMessage(XfrmMessage::AddSa(mut sa)) = payload else {
        return;
    };
    for attribute in &mut sa.nlas {
        match attribute {
            XfrmAttrs::EncryptionAlgAead(it) => it.alg_key.zeroize(),
            XfrmAttrs::EncryptionAlg(it) => it.alg_key.zeroize(),
            XfrmAttrs::AuthenticationAlgTrunc(it) => it.alg_key.zeroize(),
            _ => {}
        }
    }
}
