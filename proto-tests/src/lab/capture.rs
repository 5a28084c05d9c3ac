//! Records what the nodes send to the bridge.

use super::packet::{Packet, classify};
use super::process::note;
use super::{Exchange, Ike, sleep, wait_for};
use nix::net::if_::if_indextoname;
use nix::sys::socket::{AddressFamily, LinkAddr, MsgFlags, SockFlag, SockProtocol, SockType};
use nix::sys::socket::{ControlMessageOwned, recvmsg, setsockopt, socket, sockopt};
use std::collections::{BTreeMap, HashMap};
use std::io::IoSliceMut;
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, SystemTime};

/// What a capture has seen so far. Counts are keyed by the sending node's number.
#[derive(Clone, Debug, Default)]
pub struct Seen {
    /// Unencrypted packets between inner addresses, or of Geneve, VXLAN or GRE.
    pub cleartext: BTreeMap<u8, usize>,
    pub plain_esp: usize,
    pub encapsulated_esp: usize,
    pub keepalives: BTreeMap<u8, usize>,
    pub ike: Vec<Ike>,
}

impl Seen {
    /// How many messages of an exchange went by, requests and responses alike.
    pub fn count(&self, exchange: Exchange) -> usize {
        self.ike
            .iter()
            .filter(|ike| ike.exchange == exchange)
            .count()
    }

    /// How many different requests of `node` were answered.
    pub fn answered(&self, node: u8, exchange: Exchange) -> usize {
        let responses = self
            .ike
            .iter()
            .filter(|ike| ike.is_response(exchange) && ike.node != node);
        let requests: std::collections::BTreeSet<_> =
            responses.map(|ike| (ike.spis, ike.id)).collect();
        requests.len()
    }

    #[track_caller]
    pub fn assert_no_cleartext(&self) {
        assert!(
            self.cleartext.is_empty(),
            "cleartext by node: {:?}",
            self.cleartext
        );
    }

    /// Allows an IKE_SA_INIT, which ikeep sends to a peer that is slow to answer, but nothing after it.
    #[track_caller]
    pub fn assert_not_negotiated_again(&self) {
        assert_eq!(self.count(Exchange::Auth), 0, "IKE_AUTH was sent");
    }

    #[track_caller]
    pub fn assert_no_new_ike_sa(&self) {
        assert_eq!(self.count(Exchange::Init), 0, "IKE_SA_INIT was sent");
    }
}

/// One ESP packet that a node sent.
#[derive(Clone, Copy, Debug)]
pub struct Esp {
    pub node: u8,
    pub at: SystemTime,
    pub spi: u32,
}

/// Each packet with the kernel's time for it, to tell what caused what.
#[derive(Clone, Debug, Default)]
pub struct Timeline {
    pub esp: Vec<Esp>,
    pub ike: Vec<Ike>,
    /// The IKE messages that the bridge passed on. Their `node` is the one that got them.
    pub delivered: Vec<Ike>,
}

/// A packet socket that sees every interface of the bridge's namespace.
pub(super) fn packet_socket() -> OwnedFd {
    let flags = SockFlag::SOCK_CLOEXEC | SockFlag::SOCK_NONBLOCK;
    socket(
        AddressFamily::Packet,
        SockType::Raw,
        flags,
        SockProtocol::EthAll,
    )
    .unwrap()
}

struct Tap {
    socket: OwnedFd,
    ports: HashMap<usize, Option<u8>>,
    seen: Seen,
    timeline: Timeline,
    overflowed: bool,
}

impl Tap {
    fn drain(&mut self) {
        const OUTGOING: u8 = 4;
        let mut frame = [0; 2048];
        let mut control = nix::cmsg_space!(u32, nix::sys::time::TimeSpec);
        loop {
            let buffers = &mut [IoSliceMut::new(&mut frame)];
            let socket = self.socket.as_raw_fd();
            let Ok(message) =
                recvmsg::<LinkAddr>(socket, buffers, Some(&mut control), MsgFlags::empty())
            else {
                return;
            };
            let mut at = SystemTime::UNIX_EPOCH;
            for control in message.cmsgs().unwrap() {
                match control {
                    ControlMessageOwned::RxqOvfl(1..) => self.overflowed = true,
                    ControlMessageOwned::ScmTimestampns(time) => at += Duration::from(time),
                    _ => {}
                }
            }
            let (length, link) = (message.bytes, message.address.unwrap());
            let node = *self.ports.entry(link.ifindex()).or_insert_with(|| {
                let name = if_indextoname(link.ifindex() as u32).ok()?;
                name.to_str().ok()?.strip_prefix("port")?.parse().ok()
            });
            let Some(node) = node else { continue };
            match (classify(node, at, &frame[..length]), link.pkttype()) {
                (Some(Packet::Ike(ike)), OUTGOING) => self.timeline.delivered.push(ike),
                (None, _) | (_, OUTGOING) => {}
                (Some(packet), _) => self.record(node, at, packet),
            }
        }
    }

    fn record(&mut self, node: u8, at: SystemTime, packet: Packet) {
        let Self { seen, timeline, .. } = self;
        match packet {
            Packet::Cleartext => *seen.cleartext.entry(node).or_default() += 1,
            Packet::Esp { spi, encapsulated } => {
                match encapsulated {
                    true => seen.encapsulated_esp += 1,
                    false => seen.plain_esp += 1,
                }
                timeline.esp.push(Esp { node, at, spi });
            }
            Packet::Keepalive => *seen.keepalives.entry(node).or_default() += 1,
            Packet::Ike(ike) => {
                note(&ike);
                timeline.ike.push(ike.clone());
                seen.ike.push(ike);
            }
        }
    }
}

/// A capture under way, until it is dropped. IKE messages also go to the scenario's lab.log.
pub struct Capture(Arc<Mutex<Tap>>);

impl Capture {
    pub(super) fn start() -> Self {
        let socket = packet_socket();
        setsockopt(&socket, sockopt::RcvBufForce, &(64 << 20)).unwrap();
        setsockopt(&socket, sockopt::RxqOvfl, &1).unwrap();
        setsockopt(&socket, sockopt::ReceiveTimestampns, &true).unwrap();
        let tap = Arc::new(Mutex::new(Tap {
            socket,
            ports: HashMap::new(),
            seen: Seen::default(),
            timeline: Timeline::default(),
            overflowed: false,
        }));
        let watched = Arc::downgrade(&tap);
        std::thread::spawn(move || {
            while watched
                .upgrade()
                .map(|tap| tap.lock().unwrap().drain())
                .is_some()
            {
                sleep(0.1);
            }
        });
        Self(tap)
    }

    fn drained(&self) -> MutexGuard<'_, Tap> {
        let mut tap = self.0.lock().unwrap();
        tap.drain();
        assert!(!tap.overflowed, "the capture missed packets");
        tap
    }

    /// Everything up to this instant.
    pub fn seen(&self) -> Seen {
        self.drained().seen.clone()
    }

    /// The same, packet by packet.
    pub fn timeline(&self) -> Timeline {
        self.drained().timeline.clone()
    }

    /// Waits for the first IKE message of this capture that is `wanted`.
    #[track_caller]
    pub fn wait_for(&self, what: &str, seconds: u64, wanted: impl Fn(&Ike) -> bool) -> Ike {
        wait_for(what, seconds, || self.seen().ike.into_iter().find(&wanted))
    }
}
