//! The xfrm interfaces of route-based tunnels, over rtnetlink. One is ikeep's if its ID is that of its name.

use std::ffi::CStr;

use libc::{
    IFF_UP, IFLA_GROUP, IFLA_IFNAME, IFLA_INFO_DATA, IFLA_INFO_KIND, IFLA_LINKINFO, IFLA_MTU,
};
use libc::{RTM_DELLINK, RTM_GETLINK, RTM_NEWLINK};
use netlink_packet_core::{NLM_F_CREATE, NLM_F_EXCL};
use netlink_packet_xfrm::XfrmMessage;
use rustix::io::Errno;

use super::socket::Requests;
use super::{Error, Kernel};
use crate::crypto::{OsRandom, Random};
use crate::ike::{FoundInterface, InterfaceId, InterfaceSetting, Mtu};
use crate::net::attributes::{Attribute, bytes, emit, find, nested, text};
use crate::net::path_mtu;

/// From linux/if_link.h, where the libc crate lacks it.
const IFLA_XFRM_IF_ID: u16 = 2;
const KIND: &str = "xfrm";
/// The length of `ifinfomsg`, and where in it the flags are.
const HEADER_LEN: usize = 16;
const FLAGS_AT: usize = 8;
/// Until a child shows how much ESP adds, this fits any suite into an Ethernet frame over IPv4.
const CAUTIOUS_MTU: u32 = 1400;
/// Below this the kernel takes IPv6 off an interface.
const LEAST_MTU: u32 = 1280;

struct Link {
    name: String,
    mtu: u32,
    found: FoundInterface,
}

fn word(bytes: &[u8]) -> Option<u32> {
    bytes.first_chunk().copied().map(u32::from_ne_bytes)
}

fn string(bytes: &[u8]) -> Option<&str> {
    CStr::from_bytes_until_nul(bytes).ok()?.to_str().ok()
}

/// `None` for another program's interface.
fn decode(message: &[u8]) -> Option<Link> {
    let (header, attributes) = message.split_at_checked(HEADER_LEN)?;
    let (name, info) = (
        string(find(attributes, IFLA_IFNAME)?)?,
        find(attributes, IFLA_LINKINFO)?,
    );
    let id = InterfaceId::of(name);
    let is_ours = string(find(info, IFLA_INFO_KIND)?)? == KIND
        && word(find(find(info, IFLA_INFO_DATA)?, IFLA_XFRM_IF_ID)?)? == id.0.get();
    let up = word(header.get(FLAGS_AT..)?)? & IFF_UP as u32 != 0;
    is_ours.then_some(Link {
        name: name.into(),
        mtu: word(find(attributes, IFLA_MTU)?)?,
        found: FoundInterface { id, up },
    })
}

/// `flags` are switched on, and the others stay as they are.
fn request(kind: u16, flags: u32, attributes: &[Attribute]) -> XfrmMessage {
    let header = [0, 0, flags, flags].map(u32::to_ne_bytes).concat();
    XfrmMessage::Other((kind, [header, emit(&attributes)].concat()))
}

fn number(kind: u16, value: u32) -> Attribute {
    bytes(kind, value.to_ne_bytes())
}

/// With no route to the peer there is nothing to fit yet.
fn mtu_of(mtu: Mtu) -> Option<u32> {
    match mtu {
        Mtu::Fixed(mtu) => Some(mtu.into()),
        Mtu::Fitted(wrapping) => {
            let outer = path_mtu(wrapping.gateways.remote).ok()?;
            Some(wrapping.room_in(outer).max(LEAST_MTU))
        }
    }
}

pub(super) struct Links(Requests);

impl Links {
    pub fn open() -> Result<Self, Error> {
        Requests::open(libc::NETLINK_ROUTE).map(Self)
    }

    fn all(&mut self) -> Result<Vec<Link>, Error> {
        let (mut links, only_xfrm) = (
            Vec::new(),
            nested(IFLA_LINKINFO, &[text(IFLA_INFO_KIND, KIND)]),
        );
        let request = request(RTM_GETLINK, 0, &[only_xfrm]);
        self.0
            .dump_by(request, |entry| links.extend(decode(entry)))?;
        Ok(links)
    }

    pub fn list(&mut self) -> Result<Vec<FoundInterface>, Error> {
        Ok(self.all()?.iter().map(|it| it.found).collect())
    }

    /// It is an error if the interface of that name is another program's.
    fn get(&mut self, name: &str) -> Result<Option<Link>, Error> {
        let foreign = || {
            Error::new(
                Errno::EXIST,
                format!("another program has an interface named {name}"),
            )
        };
        match self
            .0
            .ask(request(RTM_GETLINK, 0, &[text(IFLA_IFNAME, name)]))
        {
            Ok(reply) => decode(&reply).ok_or_else(foreign).map(Some),
            Err(error) if error.errno == Errno::NODEV => Ok(None),
            Err(error) => Err(error),
        }
    }

    pub fn set(&mut self, InterfaceSetting { name, mtu }: &InterfaceSetting) -> Result<(), Error> {
        let (named, mtu) = (text(IFLA_IFNAME, name), mtu.and_then(mtu_of));
        let Some(link) = self.get(name)? else {
            let id = number(IFLA_XFRM_IF_ID, InterfaceId::of(name).0.get());
            let info = nested(
                IFLA_LINKINFO,
                &[text(IFLA_INFO_KIND, KIND), nested(IFLA_INFO_DATA, &[id])],
            );
            let attributes = [named, number(IFLA_MTU, mtu.unwrap_or(CAUTIOUS_MTU)), info];
            let request = request(RTM_NEWLINK, IFF_UP as u32, &attributes);
            return self
                .0
                .ask_with(NLM_F_CREATE | NLM_F_EXCL, request)
                .map(drop);
        };
        if let Some(mtu) = mtu.filter(|it| *it != link.mtu) {
            self.0
                .ask(request(RTM_NEWLINK, 0, &[named, number(IFLA_MTU, mtu)]))?;
        }
        Ok(())
    }

    /// The kernel waits for some hundredths of a second after each removal, so they go as one group.
    pub fn remove<'a>(&mut self, names: impl Iterator<Item = &'a str>) -> Result<(), Error> {
        let (group, mut any) = (
            number(IFLA_GROUP, OsRandom.u64() as u32 >> 2 | 1 << 30),
            false,
        );
        for name in names {
            match self.get(name) {
                Ok(Some(_)) => {
                    self.0.ask(request(
                        RTM_NEWLINK,
                        0,
                        &[text(IFLA_IFNAME, name), group.clone()],
                    ))?;
                    any = true;
                }
                Err(error) if error.errno != Errno::EXIST => return Err(error),
                Ok(None) | Err(_) => {}
            }
        }
        if any {
            self.0.ask(request(RTM_DELLINK, 0, &[group]))?;
        }
        Ok(())
    }
}

impl Kernel {
    /// Removes all of ikeep's interfaces, also those that an earlier process left behind.
    pub fn remove_interfaces(&mut self) -> Result<(), Error> {
        let mut links = Links::open()?;
        let all = links.all()?;
        links.remove(all.iter().map(|it| it.name.as_str()))
    }
}
