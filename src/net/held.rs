//! Sockets that are open only so that the kernel goes on decapsulating ESP.

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use socket2::Socket;

use super::udp;

const WILDCARDS: [IpAddr; 2] = [
    IpAddr::V4(Ipv4Addr::UNSPECIFIED),
    IpAddr::V6(Ipv6Addr::UNSPECIFIED),
];

/// They are bound to the wildcard, so a socket on a specific address gets all IKE. They are never
/// read: the kernel takes ESP out before it queues anything.
#[derive(Default)]
pub struct HeldPorts(BTreeMap<SocketAddr, Option<Socket>>);

impl HeldPorts {
    pub fn hold(&mut self, port: u16) {
        for address in WILDCARDS.map(|ip| SocketAddr::new(ip, port)) {
            if self.0.contains_key(&address) {
                continue;
            }
            match open(address) {
                Err(error) if error.raw_os_error() == Some(libc::EAFNOSUPPORT) => {}
                opened => {
                    let opened = opened.inspect_err(|error| {
                        tracing::warn!("{}", udp::explain(address, error));
                    });
                    self.0.insert(address, opened.ok());
                }
            }
        }
    }

    pub fn free(&mut self, port: u16) {
        self.0.retain(|address, _| address.port() != port);
    }

    pub fn free_all(&mut self) {
        self.0.clear();
    }

    pub fn is_complete(&self) -> bool {
        self.0.values().all(Option::is_some)
    }

    pub fn retry(&mut self) {
        for (address, socket) in self.0.iter_mut().filter(|(_, it)| it.is_none()) {
            *socket = open(*address).ok();
        }
    }
}

fn open(address: SocketAddr) -> std::io::Result<Socket> {
    let socket = udp::bind(address)?;
    socket.set_recv_buffer_size(0)?;
    Ok(socket)
}
