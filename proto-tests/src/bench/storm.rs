//! How long a probe and whack wait while another node asks for more group 16 key exchanges than
//! the processor can do.

use super::fleet::new_node;
use super::meter::{median, ms, timed};
use super::pure::Core;
use super::report::record;
use crate::lab::{self, Cable, Engine, Family, Gateway, Lab, PSK, Starter};
use ikeep::control::{Request, whack};
use ikeep::crypto::{Cipher, Group, Prf};
use ikeep::ike::{Command, IkeProposal, Input};
use ikeep::wire::{Datagram, IkeSpi, Message, NAT_T_PORT, NotifyKind, Payload};
use std::net::{SocketAddr, UdpSocket};
use std::time::Duration;

const SAMPLES: usize = 40;
const REQUESTS: u64 = 1000;
const REQUESTS_A_SECOND: f64 = 100.0;

/// An engine in this process that speaks from a node, so that its exchanges can be timed.
struct Caller {
    core: Core,
    socket: UdpSocket,
}

impl Caller {
    /// Its first request is ready to send.
    fn new(lab: &Lab, gateway: &mut Gateway, group: Group) -> Self {
        let (node, cable) = (new_node(lab), Cable::default().starter(Starter::Remote));
        gateway.connect(&node, &cable);
        let call = cable.connections(&node, &gateway.node)[0].add_call(Engine::Ikeep);
        let words: Vec<_> = call.split_whitespace().collect();
        let Request::Add(mut connection) = whack::parse(&words).unwrap().requests.remove(0) else {
            panic!("{call} is no add");
        };
        connection.ike.proposals = vec![IkeProposal {
            ciphers: vec![Cipher::Aes256Gcm],
            integrities: Vec::new(),
            prfs: vec![Prf::Sha512],
            groups: vec![group],
            kems: Vec::new(),
        }];
        let initiate = Command::Initiate(connection.name.clone());
        let mut core = Core::new(PSK, [*connection]);
        core.command(initiate);
        let address = SocketAddr::new(node.address(Family::V4), NAT_T_PORT);
        let socket = node.enter(|| UdpSocket::bind(address)).unwrap();
        socket.connect(core.sent[0].0.remote).unwrap();
        let patience = Duration::from_secs(lab::PATIENCE);
        socket.set_read_timeout(Some(patience)).unwrap();
        Self { core, socket }
    }

    /// Sends its next request, and returns how long the answer took.
    fn exchange(&mut self) -> f64 {
        self.core.idle();
        let (path, request) = self.core.sent.remove(0);
        let mut answer = [0; 2048];
        let (took, len) = timed(|| {
            self.socket.send(&request).unwrap();
            self.socket.recv(&mut answer).unwrap()
        });
        let bytes = &answer[..len];
        self.core.input(Input::Datagram { path, bytes });
        ms(took)
    }
}

fn parse(datagram: &[u8]) -> Message {
    Message::parse(&datagram[ikeep::wire::NON_ESP_MARKER.len()..]).unwrap()
}

/// Repeats one request under ever new SPIs, and returns each cookie. Counts the key exchanges.
fn storm(socket: &UdpSocket, request: &Message) -> usize {
    let send = |spi, cookie: Option<Payload>| {
        let mut request = request.clone();
        request.header.initiator_spi = spi;
        request.payloads.splice(..0, cookie);
        let datagram = Datagram::frame(NAT_T_PORT, &request.encode());
        socket.send(&datagram).unwrap();
    };
    socket.set_nonblocking(true).unwrap();
    let (mut buffer, mut answered) = ([0; 2048], 0);
    for spi in 1..=REQUESTS {
        send(IkeSpi(spi), None);
        lab::sleep(1.0 / REQUESTS_A_SECOND);
        while let Ok(len) = socket.recv(&mut buffer) {
            let mut answer = parse(&buffer[..len]);
            match answer.payloads.remove(0) {
                Payload::Notify(notify) => {
                    assert_eq!(notify.kind, NotifyKind::COOKIE);
                    send(answer.header.initiator_spi, Some(Payload::Notify(notify)));
                }
                _ => answered += 1,
            }
        }
    }
    answered
}

fn sample(column: &str, gateway: &Gateway, prober: &mut Caller) {
    let one = |_| {
        lab::sleep(0.08);
        let probe = prober.exchange();
        lab::sleep(0.08);
        (probe, ms(timed(|| gateway.whack("--trafficstatus")).0))
    };
    let (probes, whacks): (Vec<_>, Vec<_>) = (0..SAMPLES).map(one).unzip();
    for (what, times) in [("Probe", probes), ("`--trafficstatus`", whacks)] {
        let worst = times.iter().copied().fold(0.0, f64::max);
        for (which, value) in [("median", median(times)), ("worst", worst)] {
            record("storm", &format!("{what}, {which}, ms"), column, value);
        }
    }
}

pub fn run(lab: &Lab) {
    let mut gateway = Gateway::started(&new_node(lab), Engine::Ikeep);
    let mut prober = Caller::new(lab, &mut gateway, Group::Ecp256);
    let stormer = Caller::new(lab, &mut gateway, Group::Modp4096);
    // IKE_SA_INIT, IKE_AUTH and a first probe.
    (0..3).for_each(|_| _ = prober.exchange());
    assert_eq!(gateway.traffic().len(), 1);
    sample("Calm", &gateway, &mut prober);

    let (socket, request) = (&stormer.socket, parse(&stormer.core.sent[0].1));
    let answered = std::thread::scope(|scope| {
        let storm = scope.spawn(|| storm(socket, &request));
        lab::sleep(1.0);
        sample("Storm", &gateway, &mut prober);
        assert!(!storm.is_finished(), "the storm ended before the samples");
        storm.join().unwrap()
    });
    record("storm", "Key exchanges asked", "Storm", REQUESTS as f64);
    record("storm", "Key exchanges done", "Storm", answered as f64);
}
