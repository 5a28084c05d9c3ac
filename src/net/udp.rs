//! How every one of ikeep's UDP sockets is set up.

use std::io;
use std::net::SocketAddr;

use netlink_packet_core::Emitable;
use netlink_packet_xfrm::constants::{
    AF_INET, AF_INET6, UDP_ENCAP_ESPINUDP, XFRM_POLICY_IN, XFRM_POLICY_OUT,
};
use netlink_packet_xfrm::{UserPolicyInfo, XFRM_USER_POLICY_INFO_LEN};
use socket2::{Domain, Socket, Type};

use crate::sys::set_option;
use crate::wire::IKE_PORT;

const UDP_ENCAP: libc::c_int = 100;

/// A socket that no xfrm policy applies to: a tunnelled subnet may contain either gateway.
pub(super) fn bypassing(like: SocketAddr) -> io::Result<Socket> {
    let socket = Socket::new(Domain::for_address(like), Type::DGRAM.nonblocking(), None)?;
    let (family, level, name) = match like {
        SocketAddr::V4(_) => (AF_INET, libc::IPPROTO_IP, libc::IP_XFRM_POLICY),
        SocketAddr::V6(_) => (AF_INET6, libc::IPPROTO_IPV6, libc::IPV6_XFRM_POLICY),
    };
    for direction in [XFRM_POLICY_IN, XFRM_POLICY_OUT] {
        let mut policy = UserPolicyInfo::default();
        policy.selector.family = family;
        policy.direction = direction;
        let mut bytes = [0; XFRM_USER_POLICY_INFO_LEN];
        policy.emit(&mut bytes);
        set_option(&socket, level, name, &bytes)?;
    }
    Ok(socket)
}

/// Shares the port with the same user's sockets only. SO_REUSEADDR would let in any user's.
pub(super) fn bind(address: SocketAddr) -> io::Result<Socket> {
    let socket = bypassing(address)?;
    socket.set_reuse_port(true)?;
    if address.is_ipv6() {
        socket.set_only_v6(true)?;
    }
    // Before the bind, or ESP that arrives in between would be lost.
    if address.port() != IKE_PORT {
        let kind = libc::c_int::from(UDP_ENCAP_ESPINUDP).to_ne_bytes();
        set_option(&socket, libc::IPPROTO_UDP, UDP_ENCAP, &kind)?;
    }
    socket.bind(&address.into())?;
    Ok(socket)
}

pub(super) fn explain(address: SocketAddr, error: &io::Error) -> String {
    let advice = match error.kind() {
        io::ErrorKind::AddrInUse => {
            "the port is taken; stop the program that has it (`ss -ulnp` names it)"
        }
        io::ErrorKind::AddrNotAvailable => "this host does not have that address yet",
        io::ErrorKind::PermissionDenied => "ikeep needs CAP_NET_ADMIN and CAP_NET_BIND_SERVICE",
        _ => return format!("cannot listen on {address}: {error}"),
    };
    format!("cannot listen on {address}: {advice}")
}
