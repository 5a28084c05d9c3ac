//! On top of the flood of IKE_SA_INIT, strangers go through ML-KEM and present a stolen certificate.

use super::{files, plan};
use crate::config;
use crate::flood::{Counts, Flood, MEMORY_KB, REFUSAL_BURST, memory_kb};
use crate::sites::plan::{self as daemons, Plan};
use ikeep::crypto::Kem;
use ikeep::ike::{Identity, limits};
use ikeep::wire::*;
use proto_tests::lab::Engine::{Ikeep, Strongswan};
use proto_tests::lab::{self, Cable, Family, Options, PATIENCE};
use proto_tests::sim::peer::{self, Peer};
use std::net::UdpSocket;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{self, TryRecvError};
use std::time::{Duration, Instant};

/// So many IKE_AUTH requests are held back and then sent at once, which is more than the queue takes.
const BURST: usize = limits::SLOW_AGREEMENTS_STRANGERS + 8;
const MOST_BURSTS: usize = 200;

/// It has node 3's certificate, and so costs the whole check of a chain, but not node 3's key.
struct Forger<'a> {
    refused: &'a AtomicUsize,
    socket: UdpSocket,
    peer: Peer,
    certificate: Vec<u8>,
}

impl Forger<'_> {
    fn send(&self, message: &[u8]) {
        let _ = self.socket.send(&Datagram::frame(NAT_T_PORT, message));
    }

    fn receive(&mut self) -> Option<Vec<u8>> {
        let mut buffer = [0; 2048];
        let len = self.socket.recv(&mut buffer).ok()?;
        let message = buffer.get(NON_ESP_MARKER.len()..len)?;
        if Header::parse(message).is_ok_and(|it| it.exchange == Exchange::IKE_AUTH) {
            self.refused.fetch_add(1, Relaxed);
        }
        Some(message.into())
    }

    fn ask(&mut self, header: Header, message: &[u8]) -> Option<Message> {
        self.send(message);
        loop {
            let bytes = self.receive()?;
            let fits = |it: &Message| {
                (it.header.initiator_spi, it.header.id) == (header.initiator_spi, header.id)
            };
            if let Some(response) = self.peer.open(&bytes).filter(fits) {
                return Some(response);
            }
        }
    }

    /// Goes as far as IKE_AUTH, and returns that request.
    fn prepare(&mut self) -> Option<Vec<u8>> {
        let (key, mut request) = self.peer.init_request();
        let mut response = self.ask(request.header, &request.encode())?;
        if let Some(cookie) = peer::notify(&response.payloads, NotifyKind::COOKIE) {
            request.payloads.insert(0, Payload::Notify(cookie.clone()));
            response = self.ask(request.header, &request.encode())?;
        }
        self.peer.finish_init(&key, &request, &response)?;
        let (header, payloads) = (
            self.peer.header(Exchange::IKE_INTERMEDIATE),
            [self.peer.kem_request()],
        );
        let request = self.peer.seal(header, &payloads);
        let response = self.ask(header, &request)?;
        self.peer.session().next_id += 1;
        self.peer
            .learn_secret(header, &payloads, &response.payloads)?;

        const SHA256_WITH_RSA: &str = "0f300d06092a864886f70d01010b0500";
        let (method, data) = (
            Auth::SIGNATURE,
            [hex::decode(SHA256_WITH_RSA).unwrap(), vec![1; 256]].concat(),
        );
        let mut payloads = self.peer.auth_request();
        peer::replace(&mut payloads, Payload::Auth(Auth { method, data }));
        payloads.push(Payload::Cert(Cert::x509(&self.certificate)));
        let header = self.peer.header(Exchange::IKE_AUTH);
        Some(self.peer.seal(header, &payloads))
    }

    fn run(&mut self, goes_on: impl Fn() -> bool) {
        for _ in (0..MOST_BURSTS).take_while(|_| goes_on()) {
            let requests: Vec<_> = (0..BURST).filter_map(|_| self.prepare()).collect();
            requests.iter().for_each(|it| self.send(it));
            while self.receive().is_some() {}
        }
    }
}

#[test]
#[ignore = "for `make soak`"]
fn tunnels_and_new_peers_get_through_it() {
    files::folder();
    Options::alone().run(|lab| {
        let (near, far, third, stranger) = (lab.node(1, 1), lab.node(2, 1), lab.node(3, 1), lab.node(9, 0));
        let (own, newcomer) = (plan(&near, &far, "rsa"), plan(&third, &near, "rsa"));
        let peer = daemons::started(&far, Strongswan, &[own.reversed()]);
        let for_anyone = Plan { name: "any".into(), ..newcomer.reversed() }.toml();
        let for_anyone = for_anyone.replace("peer = '192.0.2.3'", "peer = 'any'\nremote_id = 'node3*.lab'");
        let mut ours = config::host(&near, &(own.toml() + &for_anyone), &[]);
        files::install(&ours, "node1-rsa");
        config::start(&mut ours);
        near.wait_for_cable(&far, &Cable::default(), PATIENCE);

        let socket = stranger.enter(|| UdpSocket::bind(("0.0.0.0", 0)).unwrap());
        socket.connect((near.address(Family::V4), NAT_T_PORT)).unwrap();
        socket.set_read_timeout(Some(Duration::from_secs(1))).unwrap();
        let certificate = files::openssl(files::folder(), "x509 -outform DER -in node3-rsa.crt");
        let (counts, refused) = (Counts::default(), &AtomicUsize::new(0));
        let mut forger = Forger { refused, socket, peer: Peer::new(1), certificate };
        (forger.peer.suite.kem, forger.peer.id) = (Some(Kem::MlKem768), Identity::Name("node3.lab".into()));

        let (flood, daemon) = (Flood::new(&stranger, &near, &counts), ours.daemon().id());
        let (memory, logged) = (memory_kb(daemon, "VmRSS:"), ours.log().len());
        let (pings, start) = (near.ping(&far, 20), Instant::now());
        let (connected, newcomer) = std::thread::scope(|scope| {
            // Dropping these ends the floods, also on a panic.
            let [(_flooding, first), (_forging, second)] = [mpsc::channel::<()>(), mpsc::channel()];
            let flooder = scope.spawn(move || flood.run(|| first.try_recv() == Err(TryRecvError::Empty)));
            scope.spawn(move || forger.run( || second.try_recv() == Err(TryRecvError::Empty)));
            lab::wait_until("half-open SAs overflow, and forgeries are refused", 2 * PATIENCE, || {
                counts.half_open.load(Relaxed) > limits::HALF_OPEN && refused.load(Relaxed) > 2 * BURST
            });
            assert!(ours.log().contains("does not match the signature"));
            let (newcomer, called) = (daemons::started(&third, Ikeep, &[newcomer]), Instant::now());
            lab::wait_until("the newcomer has a child", PATIENCE, || newcomer.log().contains("child SA established"));
            let connected = called.elapsed();
            let spis = far.spis();
            peer.rekey_child("site0");
            lab::wait_until("the child is rekeyed", PATIENCE, || far.spis().is_disjoint(&spis));
            assert!(!flooder.is_finished(), "the flood ended too soon");
            (connected, newcomer)
        });

        let (seconds, loss) = (start.elapsed().as_secs() as usize + 1, pings.finish());
        let (growth, log) = (memory_kb(daemon, "VmHWM:") - memory, ours.log().split_off(logged));
        lab::figure(format_args!(
            "{} half-open SAs and {} forgeries in {seconds} s; {loss}; connected in {connected:.2?}; {growth} kB more",
            counts.half_open.load(Relaxed),
            refused.load(Relaxed),
        ));
        loss.assert_none_lost();
        assert!(newcomer.log().contains("ke1_mlkem768") && connected < Duration::from_secs(5));
        assert!(growth < MEMORY_KB && log.matches("WARN").count() <= REFUSAL_BURST + seconds, "{log}");
    });
}
