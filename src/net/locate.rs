//! Finding a peer, and the address from which it is reached.

use std::io;
use std::net::{IpAddr, SocketAddr, ToSocketAddrs, UdpSocket};

use rustix::net::sockopt;

use super::udp;
use crate::wire::NAT_T_PORT;

/// May block for as long as DNS takes.
pub fn resolve(name: &str) -> Result<Vec<IpAddr>, String> {
    crate::sys::use_hosts_file_and_dns();
    let found = (name, 0).to_socket_addrs();
    let found = found.map_err(|error| format!("{name}: {error}"))?;
    Ok(found.map(|address| address.ip()).collect())
}

/// The local and the remote address, for the first of `remotes` that can be reached.
pub fn route(remotes: &[IpAddr], local: Option<IpAddr>) -> Result<(IpAddr, IpAddr), String> {
    let mut failure = "it has no address of the local address's family".to_owned();
    for &remote in remotes {
        match local.map_or_else(|| source(remote), Ok) {
            Ok(local) if local.is_ipv4() == remote.is_ipv4() => return Ok((local, remote)),
            Ok(_) => {}
            Err(error) => failure = format!("{remote}: {error}"),
        }
    }
    Err(failure)
}

/// Connecting a UDP socket looks up the route, and sends nothing.
fn connected(remote: IpAddr) -> io::Result<UdpSocket> {
    let remote = SocketAddr::new(remote, NAT_T_PORT);
    let socket = udp::bypassing(remote)?;
    socket.connect(&remote.into())?;
    Ok(socket.into())
}

fn source(remote: IpAddr) -> io::Result<IpAddr> {
    Ok(connected(remote)?.local_addr()?.ip())
}

/// The longest packet that the route to this host takes.
pub fn path_mtu(remote: IpAddr) -> io::Result<u32> {
    let socket = connected(remote)?;
    Ok(match remote {
        IpAddr::V4(_) => sockopt::ip_mtu(socket)?,
        IpAddr::V6(_) => sockopt::ipv6_mtu(socket)?,
    })
}
