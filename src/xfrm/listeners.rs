//! Who has an xfrm socket in this network namespace.

use std::{fs, io};

const SOCKETS: &str = "/proc/thread-self/net/netlink";

/// An xfrm socket that has joined a multicast group, which takes CAP_NET_ADMIN. The kernel lists it
/// for exactly as long as its process lives, frozen or not.
pub struct Listener {
    pub port: u32,
    groups: u32,
}

impl Listener {
    pub fn has_joined(&self, group: u32) -> bool {
        self.groups & 1 << (group - 1) != 0
    }

    fn parse(line: &str) -> Option<Self> {
        let mut fields = line.split_ascii_whitespace().skip(1);
        let (protocol, port, groups) = (fields.next()?, fields.next()?, fields.next()?);
        let (port, groups) = (port.parse().ok()?, u32::from_str_radix(groups, 16).ok()?);
        (groups != 0 && protocol.parse() == Ok(libc::NETLINK_XFRM)).then_some(Self { port, groups })
    }
}

/// A socket may be in the list twice.
pub fn listeners() -> io::Result<Vec<Listener>> {
    let read = || {
        fs::read_to_string(SOCKETS)
            .map_err(|error| io::Error::new(error.kind(), format!("{SOCKETS}: {error}")))
    };
    // Twice, because a reading can skip a line when another socket closes meanwhile.
    Ok((read()? + &read()?)
        .lines()
        .filter_map(Listener::parse)
        .collect())
}
