//! Strangers fill the IKE port from many addresses, all inside the lab.

use crate::support::{Kind, one_sided, start_rekey, tunnel};
use ikeep::crypto::{Group, IkeSuite};
use ikeep::ike::limits;
use ikeep::wire::{Datagram, Exchange, IkeSpi, Message, NAT_T_PORT, NotifyKind, Payload};
use nix::libc::{in_addr, in_pktinfo};
use nix::sys::socket::{ControlMessage, MsgFlags, SockaddrStorage, sendmsg};
use proto_tests::lab::{self, Cable, Engine, Family, Mode, Node, Options, PATIENCE, Starter};
use proto_tests::sim::peer::{self, Peer};
use std::io::IoSlice;
use std::net::{Ipv4Addr, SocketAddr, UdpSocket};
use std::os::fd::AsRawFd;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

/// Reserved for benchmarks (RFC 2544). Only the flooded node has a route to it.
const SOURCES: &str = "198.18.0.0/16";
const ROUND: Duration = Duration::from_millis(8);
/// The flood ends here even if the test has not.
const MOST_ROUNDS: u64 = 15_000;
/// As SECURITY.md states.
pub const MEMORY_KB: u64 = 8 * 1024;
pub const REFUSAL_BURST: usize = 20;

#[derive(Default)]
pub struct Counts {
    sent: AtomicUsize,
    cookies: AtomicUsize,
    pub half_open: AtomicUsize,
    refused: AtomicUsize,
}

pub struct Flood<'a> {
    socket: UdpSocket,
    target: SockaddrStorage,
    /// Acceptable and as large as allowed; with a slow key exchange; with nothing acceptable.
    requests: [Message; 3],
    counts: &'a Counts,
}

impl<'a> Flood<'a> {
    pub fn new(from: &Node, to: &Node, counts: &'a Counts) -> Self {
        from.ip(&format!("route add local {SOURCES} dev lo"));
        to.ip(&format!(
            "route add {SOURCES} via {}",
            from.address(Family::V4)
        ));
        let socket = from.enter(|| UdpSocket::bind(("0.0.0.0", NAT_T_PORT)).unwrap());
        socket.set_nonblocking(true).unwrap();

        let mut stranger = Peer::new(1);
        let (mut large, mut weak) = (stranger.init_request().1, stranger.init_request().1);
        // Leaves room for a cookie.
        let padding = limits::INIT_MESSAGE_BYTES - large.encode().len() - 64;
        large.payloads.push(Payload::Vendor(vec![0; padding]));
        let mut no_cipher = peer::ike_proposal(stranger.suite, &[]);
        no_cipher.transforms.remove(0);
        peer::replace(&mut weak.payloads, Payload::Sa(vec![no_cipher]));
        stranger.suite = IkeSuite {
            group: Group::Modp4096,
            ..stranger.suite
        };
        Self {
            socket,
            target: SocketAddr::new(to.address(Family::V4), NAT_T_PORT).into(),
            requests: [large, stranger.init_request().1, weak],
            counts,
        }
    }

    /// The SPI picks the source address, so that an answer tells how to go on.
    fn send(&self, spi: u64, datagram: &[u8]) {
        let source = Ipv4Addr::new(198, 18, (spi >> 8) as u8, spi as u8);
        let address = |it: Ipv4Addr| in_addr {
            s_addr: it.to_bits().to_be(),
        };
        let info = in_pktinfo {
            ipi_ifindex: 0,
            ipi_spec_dst: address(source),
            ipi_addr: address(Ipv4Addr::UNSPECIFIED),
        };
        let (data, from) = (
            [IoSlice::new(datagram)],
            [ControlMessage::Ipv4PacketInfo(&info)],
        );
        let (socket, flags) = (self.socket.as_raw_fd(), MsgFlags::empty());
        if sendmsg(socket, &data, &from, flags, Some(&self.target)).is_ok() {
            self.counts.sent.fetch_add(1, Relaxed);
        }
    }

    fn request(&self, spi: u64) -> Message {
        let kind = match spi % 16 {
            0 => 1,
            1 | 2 => 2,
            _ => 0,
        };
        let mut request = self.requests[kind].clone();
        request.header.initiator_spi = IkeSpi(spi);
        request
    }

    /// Returns every cookie, as a stranger with real addresses can.
    fn answer(&self) {
        let mut buffer = [0; 2048];
        while let Ok(len) = self.socket.recv(&mut buffer) {
            let Datagram::Ike(bytes) = Datagram::classify(NAT_T_PORT, &buffer[..len]) else {
                panic!("an answer that is not IKE");
            };
            let Message { header, payloads } = Message::parse(bytes).unwrap();
            let spi = header.initiator_spi.0;
            let count = if let Some(cookie) = peer::notify(&payloads, NotifyKind::COOKIE) {
                let mut again = self.request(spi);
                again.payloads.insert(0, Payload::Notify(cookie.clone()));
                self.send(spi, &frame(&again));
                &self.counts.cookies
            } else if peer::public(&payloads).is_some() {
                &self.counts.half_open
            } else {
                &self.counts.refused
            };
            count.fetch_add(1, Relaxed);
        }
    }

    pub fn run(&self, goes_on: impl Fn() -> bool) {
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in (0..MOST_ROUNDS).take_while(|_| goes_on()) {
            let spi = rng.u64(1..);
            self.send(spi, &frame(&self.request(spi)));

            let mut junk = vec![0; rng.usize(..300)];
            rng.fill(&mut junk);
            let mut stray = self.requests[2].clone();
            stray.header.responder_spi = IkeSpi(rng.u64(..));
            stray.header.exchange = Exchange(rng.u8(34..=37));
            let mut cut = frame(&self.requests[2]);
            cut.truncate(rng.usize(..cut.len()));
            let marked = Datagram::frame(NAT_T_PORT, &junk);
            for datagram in [junk, marked, cut, frame(&stray)] {
                self.send(rng.u64(..), &datagram);
            }
            self.answer();
            std::thread::sleep(ROUND);
        }
    }
}

fn frame(message: &Message) -> Vec<u8> {
    Datagram::frame(NAT_T_PORT, &message.encode())
}

pub fn memory_kb(process: u32, field: &str) -> u64 {
    let status = std::fs::read_to_string(format!("/proc/{process}/status")).unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix(field));
    line.unwrap().trim_end_matches("kB").trim().parse().unwrap()
}

#[test]
fn tunnels_and_new_peers_get_through_it() {
    Options::alone().run(|lab| {
        let (mut ours, peer) = tunnel(lab, Engine::Libreswan5, &one_sided().encapsulated(true));
        // With a connection for `%any`, the flood has to be read and answered.
        let client = Cable::default().mode(Mode::Client).pairs(&[(0, 1)]);
        let mut newcomer = lab.gateway(3, Engine::Libreswan5);
        ours.connect(&newcomer.node, &client.reversed());
        newcomer.connect(&ours.node, &client.clone().starter(Starter::Remote));

        let counts = Counts::default();
        let flood = Flood::new(&lab.node(9, 0), &ours.node, &counts);
        let daemon = ours.daemon().id();
        let (memory, logged) = (memory_kb(daemon, "VmRSS:"), ours.log().len());
        let (pings, start) = (ours.node.ping(&peer.node, 20), Instant::now());
        let connected = std::thread::scope(|scope| {
            // Dropping it ends the flood, also on a panic.
            let (running, watch) = std::sync::mpsc::channel::<()>();
            let flooder = scope.spawn(move || {
                flood.run(|| watch.try_recv() == Err(std::sync::mpsc::TryRecvError::Empty));
            });
            lab::wait_until("the half-open SAs overflow", 2 * PATIENCE, || {
                counts.half_open.load(Relaxed) > limits::HALF_OPEN * 3 / 2
            });
            let called = Instant::now();
            newcomer.whack(&format!(
                "--initiate --asynchronous --name {}",
                newcomer.name()
            ));
            lab::wait_until("the newcomer has a child", PATIENCE, || {
                ours.log()[logged..].contains("child SA established")
            });
            let connected = called.elapsed();
            // Refusals are put down to a connection while it is down, and only now logged each.
            let refused = counts.refused.load(Relaxed);
            newcomer.node.wait_for_cable(&ours.node, &client, PATIENCE);

            for (kind, line) in [(Kind::Child, "child SA rekeyed"), (Kind::Ike, "IKE SA rekeyed")] {
                let spis = ours.node.spis();
                start_rekey(&peer, kind);
                lab::wait_until(line, PATIENCE, || {
                    let retired = kind == Kind::Ike || peer.node.spis().is_disjoint(&spis);
                    retired && ours.log().contains(line)
                });
            }
            lab::wait_until("refusals outrun the log", PATIENCE, || {
                counts.refused.load(Relaxed) > refused + 5 * REFUSAL_BURST
            });
            assert!(!flooder.is_finished(), "the flood ended too soon");
            drop(running);
            connected
        });

        let (seconds, loss) = (start.elapsed().as_secs() as usize + 1, pings.finish());
        let growth = memory_kb(daemon, "VmHWM:") - memory;
        let log = ours.log().split_off(logged);
        let (lines, refusals) = (log.lines().count(), log.matches("WARN").count());
        let count = |it: &AtomicUsize| it.load(Relaxed);
        lab::figure(format_args!(
            "{} datagrams in {seconds} s got {} cookies, {} half-open SAs and {} refusals; \
             {} of {} pings lost; connected in {connected:.2?}; {growth} kB more; {lines} log lines",
            count(&counts.sent),
            count(&counts.cookies),
            count(&counts.half_open),
            count(&counts.refused),
            loss.lost(),
            loss.sent(),
        ));
        loss.assert_none_lost();
        assert!(connected < Duration::from_secs(5));
        assert!(growth < MEMORY_KB);
        assert!(count(&counts.cookies) > 0);
        assert!(log.contains("over the rate limit"), "{log}");
        assert!(refusals <= REFUSAL_BURST + seconds, "{log}");
        // The rekeys, the newcomer, and the summaries of drops.
        assert!(lines - refusals <= 12, "{log}");
    });
}
