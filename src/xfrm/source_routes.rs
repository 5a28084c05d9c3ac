//! Routes that give this host's own packets a source address within a tunnel's subnets.

use std::net::IpAddr;

use ipnet::IpNet;
use libc::{RTA_DST, RTA_GATEWAY, RTA_OIF, RTA_PREFSRC, RTM_DELROUTE, RTM_GETROUTE, RTM_NEWROUTE};
use netlink_packet_core::{NLM_F_CREATE, NLM_F_EXCL};
use netlink_packet_xfrm::XfrmMessage;
use rustix::io::Errno;

use super::socket::Requests;
use super::{Error, Kernel};
use crate::net::attributes::{Attribute, bytes, emit, find};
use crate::wire::{from_octets, octets};

/// The number by which `ip route` shows who made a route. It marks ikeep's.
const PROTOCOL: u8 = 107;
/// The length of `rtmsg`, and where in it the prefix length and the protocol are.
const HEADER_LEN: usize = 12;
const PREFIX_AT: usize = 1;
const PROTOCOL_AT: usize = 5;

/// It takes the way that its packets would take without it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct SourceRoute {
    pub to: IpNet,
    pub source: IpAddr,
}

fn request(kind: u16, to: IpNet, mut attributes: Vec<Attribute>) -> XfrmMessage {
    let family = if to.addr().is_ipv4() {
        libc::AF_INET
    } else {
        libc::AF_INET6
    };
    let (table, scope) = (libc::RT_TABLE_MAIN, libc::RT_SCOPE_UNIVERSE);
    let header = [
        family as u8,
        to.prefix_len(),
        0,
        0,
        table,
        PROTOCOL,
        scope,
        libc::RTN_UNICAST,
        0,
        0,
        0,
        0,
    ];
    attributes.push(bytes(RTA_DST, octets(to.addr())));
    XfrmMessage::Other((kind, [&header[..], &emit(&&attributes[..])].concat()))
}

fn remove(routes: &mut Requests, to: IpNet) -> Result<(), Error> {
    match routes.ask(request(RTM_DELROUTE, to, Vec::new())) {
        Err(error) if error.errno != Errno::SRCH => Err(error),
        _ => Ok(()),
    }
}

impl SourceRoute {
    /// It changes nothing if the packets have that source already, and never replaces another's route.
    pub fn set(self) -> Result<(), Error> {
        let mut routes = Requests::open(libc::NETLINK_ROUTE)?;
        let source = octets(self.source);
        let look_up = |routes: &mut Requests| {
            let reply = routes.ask(request(RTM_GETROUTE, self.to.addr().into(), Vec::new()))?;
            Ok::<_, Error>(reply.get(HEADER_LEN..).unwrap_or_default().to_vec())
        };
        if find(&look_up(&mut routes)?, RTA_PREFSRC) == Some(&source) {
            return Ok(());
        }
        remove(&mut routes, self.to)?;
        let found = look_up(&mut routes)?;
        let way = [RTA_GATEWAY, RTA_OIF].map(|kind| Some(bytes(kind, find(&found, kind)?)));
        let attributes = way
            .into_iter()
            .flatten()
            .chain([bytes(RTA_PREFSRC, source)]);
        let add = request(RTM_NEWROUTE, self.to, attributes.collect());
        routes.ask_with(NLM_F_CREATE | NLM_F_EXCL, add).map(drop)
    }

    pub fn remove(self) -> Result<(), Error> {
        remove(&mut Requests::open(libc::NETLINK_ROUTE)?, self.to)
    }
}

impl Kernel {
    /// Removes all such routes, also those that an earlier process left behind.
    pub fn remove_source_routes(&mut self) -> Result<(), Error> {
        let (mut routes, mut found) = (Requests::open(libc::NETLINK_ROUTE)?, Vec::new());
        let ours = |entry: &[u8]| {
            let (header, attributes) = entry.split_first_chunk::<HEADER_LEN>()?;
            let to = from_octets(
                find(attributes, RTA_DST).filter(|_| header[PROTOCOL_AT] == PROTOCOL)?,
            )?;
            IpNet::new(to, header[PREFIX_AT]).ok()
        };
        let all = XfrmMessage::Other((RTM_GETROUTE, vec![0; HEADER_LEN]));
        routes.dump_by(all, |entry| found.extend(ours(entry)))?;
        found.into_iter().try_for_each(|to| remove(&mut routes, to))
    }
}
