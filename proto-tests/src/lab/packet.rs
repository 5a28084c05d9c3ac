//! Tells apart the Ethernet frames that cross the bridge.

use std::net::{IpAddr, SocketAddr};
use std::time::SystemTime;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Exchange {
    Init,
    Intermediate,
    Auth,
    /// A new child, or a rekey of either kind.
    CreateChild,
    FollowUp,
    Informational,
}

impl Exchange {
    /// An initiator may drop its handshake after these, with nothing made.
    pub fn is_before_auth(self) -> bool {
        matches!(self, Self::Init | Self::Intermediate)
    }
}

/// What can be seen of an IKEv2 message without its keys.
#[derive(Clone, Debug)]
pub struct Ike {
    /// The number of the node that sent it.
    pub node: u8,
    /// When it reached the bridge.
    pub at: SystemTime,
    pub source: SocketAddr,
    pub destination: SocketAddr,
    pub spis: (u64, u64),
    pub exchange: Exchange,
    pub response: bool,
    pub id: u32,
    /// Whether it is one fragment of a message (RFC 7383).
    pub fragment: bool,
    /// The types of its unencrypted notifications.
    pub notifies: Vec<u16>,
    /// The group of its unencrypted KE payload.
    pub group: Option<u16>,
    /// The message, from its header on.
    pub bytes: Vec<u8>,
    pub(super) frame: Vec<u8>,
}

impl Ike {
    pub fn is_request(&self, exchange: Exchange) -> bool {
        self.exchange == exchange && !self.response
    }

    pub fn is_response(&self, exchange: Exchange) -> bool {
        self.exchange == exchange && self.response
    }
}

impl std::fmt::Display for Ike {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Self {
            source,
            destination,
            spis,
            exchange,
            id,
            notifies,
            ..
        } = self;
        let kind = if self.response { "response" } else { "request" };
        write!(
            f,
            "{source} > {destination} {:016x}/{:016x} ",
            spis.0, spis.1
        )?;
        write!(
            f,
            "{exchange:?} {kind} {id}, {} bytes {notifies:?}",
            self.bytes.len()
        )
    }
}

pub(super) enum Packet {
    /// To or from an inner address, or of an overlay network, and unencrypted.
    Cleartext,
    Esp {
        spi: u32,
        encapsulated: bool,
    },
    Keepalive,
    Ike(Ike),
}

const UDP: u8 = 17;
const GRE: u8 = 47;
const ESP: u8 = 50;
const GENEVE: u16 = 6081;
const VXLAN: u16 = 4789;

fn array<const N: usize>(bytes: &[u8], at: usize) -> Option<[u8; N]> {
    bytes.get(at..)?.first_chunk().copied()
}

fn short(bytes: &[u8], at: usize) -> Option<u16> {
    array(bytes, at).map(u16::from_be_bytes)
}

fn is_inner(address: IpAddr) -> bool {
    match address {
        IpAddr::V4(address) => address.octets()[0] == 10,
        IpAddr::V6(address) => address.segments()[0] == 0xfd00,
    }
}

pub(super) fn classify(node: u8, at: SystemTime, frame: &[u8]) -> Option<Packet> {
    let ip = frame.get(14..)?;
    let (source, destination, protocol, body): (IpAddr, IpAddr, _, _) = match short(frame, 12)? {
        0x0800 => {
            let body = ip.get(usize::from(ip.first()? & 15) * 4..)?;
            (
                array::<4>(ip, 12)?.into(),
                array::<4>(ip, 16)?.into(),
                ip[9],
                body,
            )
        }
        0x86dd => (
            array::<16>(ip, 8)?.into(),
            array::<16>(ip, 24)?.into(),
            ip[6],
            ip.get(40..)?,
        ),
        _ => return None,
    };
    // IPv6 neighbour discovery may borrow an inner source address, but never goes to one.
    // A gateway may be told to call its peer at an inner address, and IKE is no cleartext.
    let is_ike = protocol == UDP && !is_inner(source) && matches!(short(body, 2), Some(500 | 4500));
    let is_overlay = |at| matches!(short(body, at), Some(GENEVE | VXLAN));
    let is_overlay = protocol == GRE || (protocol == UDP && (is_overlay(0) || is_overlay(2)));
    if is_overlay || (is_inner(destination) && !is_ike) || (is_inner(source) && protocol == UDP) {
        return Some(Packet::Cleartext);
    }
    let esp = |packet, encapsulated| {
        let spi = u32::from_be_bytes(array(packet, 0)?);
        Some(Packet::Esp { spi, encapsulated })
    };
    match protocol {
        ESP => esp(body, false),
        UDP => {
            let source = SocketAddr::new(source, short(body, 0)?);
            let destination = SocketAddr::new(destination, short(body, 2)?);
            let message = match body.get(8..)? {
                [0xff] => return Some(Packet::Keepalive),
                [0, 0, 0, 0, message @ ..] => message,
                message if source.port() == 500 || destination.port() == 500 => message,
                packet => return esp(packet, true),
            };
            ike(node, at, source, destination, message, frame).map(Packet::Ike)
        }
        _ => None,
    }
}

fn ike(
    node: u8,
    at: SystemTime,
    source: SocketAddr,
    destination: SocketAddr,
    bytes: &[u8],
    frame: &[u8],
) -> Option<Ike> {
    const KE: u8 = 34;
    const NOTIFY: u8 = 41;
    const ENCRYPTED: u8 = 46;
    const FRAGMENT: u8 = 53;
    let [mut payload, _version, exchange, flags] = array(bytes, 16)?;
    let mut ike = Ike {
        node,
        at,
        source,
        destination,
        spis: (
            u64::from_be_bytes(array(bytes, 0)?),
            u64::from_be_bytes(array(bytes, 8)?),
        ),
        exchange: match exchange {
            34 => Exchange::Init,
            35 => Exchange::Auth,
            36 => Exchange::CreateChild,
            37 => Exchange::Informational,
            43 => Exchange::Intermediate,
            44 => Exchange::FollowUp,
            _ => return None,
        },
        response: flags & 0x20 != 0,
        id: u32::from_be_bytes(array(bytes, 20)?),
        fragment: payload == FRAGMENT,
        notifies: Vec::new(),
        group: None,
        bytes: bytes.to_vec(),
        frame: frame.to_vec(),
    };
    let mut rest = bytes.get(28..)?;
    while ![0, ENCRYPTED, FRAGMENT].contains(&payload) {
        match payload {
            KE => ike.group = short(rest, 4),
            NOTIFY => ike.notifies.extend(short(rest, 6)),
            _ => {}
        }
        payload = *rest.first()?;
        rest = rest.get(usize::from(short(rest, 2)?).max(4)..)?;
    }
    Some(ike)
}
