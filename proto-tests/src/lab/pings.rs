//! Numbered datagrams both ways between two inner addresses.
//!
//! Loss is counted by number after a drain, never by a timeout, so a stalled machine loses nothing.

use super::process::note;
use super::{Cable, Family, Node, sleep, wait_until};
use nix::sys::socket::{setsockopt, sockopt};
use std::fmt;
use std::net::{IpAddr, SocketAddr, UdpSocket};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::JoinHandle;
use std::time::{Duration, SystemTime};

/// What became of one direction's pings.
#[derive(Clone, Debug, Default)]
pub struct Flow {
    pub sent: usize,
    /// The numbers of those that never arrived.
    pub lost: Vec<usize>,
    /// The instant before each was sent.
    pub times: Vec<SystemTime>,
    /// The time between two, unless the machine stalls.
    pub period: Duration,
}

#[derive(Clone, Debug)]
pub struct Loss {
    /// From the node that started the pings.
    pub outbound: Flow,
    pub inbound: Flow,
}

impl Loss {
    pub fn sent(&self) -> usize {
        self.outbound.sent + self.inbound.sent
    }

    pub fn lost(&self) -> usize {
        self.outbound.lost.len() + self.inbound.lost.len()
    }

    #[track_caller]
    pub fn assert_none_lost(&self) {
        assert!(self.sent() > 0 && self.lost() == 0, "{self}");
    }

    /// The last ping before the span counts too, since it may have been on its way.
    #[track_caller]
    pub fn assert_only_inbound_lost_during(&self, span: std::ops::Range<SystemTime>) {
        let Self { outbound, inbound } = self;
        let excused = inbound.sent_by(span.start).saturating_sub(1)..inbound.sent_by(span.end);
        let explained = inbound.lost.iter().all(|ping| excused.contains(ping));
        assert!(
            explained && outbound.lost.is_empty(),
            "{self}; excused: {excused:?}"
        );
    }
}

impl Flow {
    /// How many pings had been sent by then: a clock that stands still while the machine does.
    pub fn sent_by(&self, time: SystemTime) -> usize {
        self.times.partition_point(|sent| *sent <= time)
    }

    /// The runs of consecutive lost pings.
    pub fn gaps(&self) -> impl Iterator<Item = &[usize]> {
        self.lost.chunk_by(|a, b| a + 1 == *b)
    }
}

impl fmt::Display for Flow {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} of {}", self.lost.len(), self.sent)?;
        for run in self.gaps().take(10) {
            write!(f, " [{}..={}]", run[0], run[run.len() - 1])?;
        }
        Ok(())
    }
}

impl fmt::Display for Loss {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "lost {} outbound and {} inbound",
            self.outbound, self.inbound
        )
    }
}

struct End {
    socket: UdpSocket,
    address: SocketAddr,
    arrived: Vec<bool>,
    times: Vec<SystemTime>,
}

impl End {
    fn open(node: &Node, address: SocketAddr) -> Self {
        let socket = node.enter(|| UdpSocket::bind(address)).unwrap();
        socket.set_nonblocking(true).unwrap();
        setsockopt(&socket, sockopt::RcvBufForce, &(4 << 20)).unwrap();
        Self {
            address: socket.local_addr().unwrap(),
            socket,
            arrived: Vec::new(),
            times: Vec::new(),
        }
    }

    fn send_to(&self, other: &mut Self) {
        let number = other.arrived.len().to_be_bytes();
        other.arrived.push(false);
        other.times.push(SystemTime::now());
        // A ping that the kernel refuses is a ping lost.
        let _ = self.socket.send_to(&number, other.address);
    }

    fn receive(&mut self) {
        let mut number = 0usize.to_be_bytes();
        while self.socket.recv(&mut number).is_ok() {
            // A late ping to the port's previous owner may carry any number.
            if let Some(arrived) = self.arrived.get_mut(usize::from_be_bytes(number)) {
                *arrived = true;
            }
        }
    }

    fn flow(&self) -> Flow {
        let sent = self.arrived.len();
        let lost = (0..sent).filter(|&number| !self.arrived[number]).collect();
        Flow {
            sent,
            lost,
            times: self.times.clone(),
            period: Duration::ZERO,
        }
    }
}

struct Path([End; 2]);

impl Path {
    fn to_port(near: (&Node, IpAddr), far: (&Node, IpAddr), port: u16) -> Self {
        Self([
            End::open(near.0, (near.1, 0).into()),
            End::open(far.0, (far.1, port).into()),
        ])
    }

    fn send(&mut self) {
        let [near, far] = &mut self.0;
        near.send_to(far);
        far.send_to(near);
    }

    fn loss(&mut self) -> Loss {
        self.0.iter_mut().for_each(End::receive);
        Loss {
            outbound: self.0[1].flow(),
            inbound: self.0[0].flow(),
        }
    }

    /// Counts rounds rather than seconds, so that the kernel gets its turns however slow it is.
    fn drain(&mut self, rounds: u32) -> Loss {
        for _ in 0..rounds {
            if self.loss().lost() == 0 {
                break;
            }
            sleep(0.02);
        }
        self.loss()
    }
}

/// Pings under way. Dropping them stops them.
pub struct Pings {
    stop: Arc<AtomicBool>,
    thread: Option<JoinHandle<Loss>>,
}

impl Pings {
    /// Starts pings both ways between any two addresses of two nodes.
    pub fn between(near: (&Node, IpAddr), far: (&Node, IpAddr), every_ms: u64) -> Self {
        Self::to_port(near, far, 0, every_ms)
    }

    /// The same with this UDP port at the far end.
    pub fn to_port(near: (&Node, IpAddr), far: (&Node, IpAddr), port: u16, every_ms: u64) -> Self {
        let mut path = Path::to_port(near, far, port);
        note(format_args!("pings start between {} and {}", near.1, far.1));
        path.send();
        let stop = Arc::new(AtomicBool::new(false));
        let stopped = stop.clone();
        let thread = std::thread::spawn(move || {
            let period = Duration::from_millis(every_ms);
            let mut due = std::time::Instant::now();
            for round in 1.. {
                // After a stall, carry on from now rather than in a burst.
                let now = std::time::Instant::now();
                due = (due + period).max(now);
                std::thread::sleep(due - now);
                path.send();
                if round % 64 == 0 {
                    path.0.iter_mut().for_each(End::receive);
                }
                if stopped.load(Ordering::Relaxed) {
                    break;
                }
            }
            let mut loss = path.drain(50);
            (loss.outbound.period, loss.inbound.period) = (period, period);
            loss
        });
        let thread = Some(thread);
        Self { stop, thread }
    }

    pub fn finish(mut self) -> Loss {
        self.stop.store(true, Ordering::Relaxed);
        let loss = self.thread.take().unwrap().join().unwrap();
        note(format_args!("pings end: {loss}"));
        loss
    }
}

impl Drop for Pings {
    fn drop(&mut self) {
        self.stop.store(true, Ordering::Relaxed);
    }
}

impl Node {
    /// Starts pings both ways between the two nodes' first IPv4 subnets.
    pub fn ping(&self, peer: &Node, every_ms: u64) -> Pings {
        let (near, far) = (self.inner(0, Family::V4), peer.inner(0, Family::V4));
        Pings::between((self, near), (peer, far), every_ms)
    }

    /// Sends one ping each way between two addresses.
    pub fn probe(&self, near: IpAddr, peer: &Node, far: IpAddr) -> Loss {
        self.probe_port(near, peer, (far, 0).into())
    }

    /// The same with a UDP port at the far end.
    pub fn probe_port(&self, near: IpAddr, peer: &Node, far: SocketAddr) -> Loss {
        let mut path = Path::to_port((self, near), (peer, far.ip()), far.port());
        path.send();
        path.drain(5)
    }

    /// Whether a ping passes both ways on each of the cable's pairs of subnets.
    pub fn reaches(&self, peer: &Node, cable: &Cable) -> bool {
        cable.pairs.iter().all(|&(near, far)| {
            let (near, far) = (self.inner(near, cable.inner), peer.inner(far, cable.inner));
            self.probe(near, peer, far).lost() == 0
        })
    }

    /// Waits until `reaches` holds, and returns how long that took.
    #[track_caller]
    pub fn wait_for_cable(&self, peer: &Node, cable: &Cable, seconds: u64) -> Duration {
        let what = format!(
            "pings pass between nodes {} and {}",
            self.number, peer.number
        );
        let took = wait_until(&what, seconds, || self.reaches(peer, cable));
        note(what);
        took
    }
}
