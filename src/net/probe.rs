//! Trials, on loopback, of what a standby needs of the kernel's UDP.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};
use std::time::Duration;

use super::udp;

/// It starts with the marker that tells IKE from ESP.
const IKE: [u8; 32] = [0; 32];
const NAT_KEEPALIVE: [u8; 1] = [0xff];
/// A kernel that chose between two sockets by a hash of the sender would fail with this many.
const SENDERS: usize = 16;
/// Loopback delivers at once, so this much passes only when a trial fails.
const PATIENCE: Duration = Duration::from_secs(2);

/// Whether the owner's socket gets IKE although a standby has since bound the wildcard address.
/// Linux before 5.0 gave it to the newest socket.
pub fn specific_address_wins() -> io::Result<bool> {
    let owner = open(Ipv4Addr::LOCALHOST.into(), 0)?;
    let address = owner.local_addr()?;
    let standby = open(Ipv4Addr::UNSPECIFIED.into(), address.port())?;
    standby.set_nonblocking(true)?;
    for _ in 0..SENDERS {
        open(address.ip(), 0)?.send_to(&IKE, address)?;
        if let Err(error) = owner.recv(&mut [0; IKE.len()]) {
            return standby
                .recv(&mut [0; IKE.len()])
                .map(|_| false)
                .or(Err(error));
        }
    }
    Ok(true)
}

/// Whether the kernel takes ESP out of UDP over IPv6, as Linux does from 5.8 on. An older one
/// accepts the socket option too, but only this one swallows a NAT keepalive.
pub fn decapsulates_ipv6() -> io::Result<bool> {
    swallows_keepalives(&open(Ipv6Addr::LOCALHOST.into(), 0)?)
}

fn swallows_keepalives(socket: &UdpSocket) -> io::Result<bool> {
    let address = socket.local_addr()?;
    socket.send_to(&NAT_KEEPALIVE, address)?;
    socket.send_to(&IKE, address)?;
    Ok(socket.recv(&mut [0; IKE.len()])? == IKE.len())
}

fn open(address: IpAddr, port: u16) -> io::Result<UdpSocket> {
    let socket = UdpSocket::from(udp::bind(SocketAddr::new(address, port))?);
    socket.set_nonblocking(false)?;
    socket.set_read_timeout(Some(PATIENCE))?;
    Ok(socket)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_socket_that_does_not_decapsulate_fails_the_trial() {
        let socket = UdpSocket::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
        assert!(!swallows_keepalives(&socket).unwrap());
    }
}
