//! A peer that sends whatever a test tells it to. It shares no code with the engine.

mod build;
mod exchanges;
mod hybrid;

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use ikeep::crypto::*;
use ikeep::ike::{Connection, Identity, Path, Subnets};
use ikeep::pki::Credentials;
use ikeep::wire::*;

pub use build::*;
pub use hybrid::link;

use super::wiretap::Joiner;
use super::{A, B, Node, PSK, Rng, World, address, connection, millis};

/// Long enough for an answer to come back, and too short for anything to be sent again.
pub const ROUND_TRIP: Duration = millis(20);

#[derive(Clone)]
pub struct Session {
    pub spis: Pair<u64>,
    pub initiator: bool,
    pub next_id: u32,
    pub sk_d: Secret,
    pub sk_p: Pair<Secret>,
    pub traffic: Pair<SaKeys>,
}

pub struct Peer {
    /// From the peer's side.
    pub path: Path,
    pub subnets: Subnets,
    pub id: Identity,
    pub psk: Secret,
    /// If it has these, it does not use its PSK.
    pub certificates: Option<Arc<Credentials>>,
    pub suite: IkeSuite,
    pub rng: Rng,
    pub session: Option<Session>,
    /// The SPIs of each child: the peer's, then the engine's.
    pub children: Vec<(EspSpi, EspSpi)>,
    /// The engine's requests that have not been taken yet.
    pub requests: VecDeque<Message>,
    /// The datagram that was sent last.
    pub last: Vec<u8>,
    /// Each end's IKE_SA_INIT message.
    init: Pair<Vec<u8>>,
    /// What AUTH covers of IKE_INTERMEDIATE.
    pub intermediate: Vec<u8>,
    /// The key of its last request for ML-KEM, and the secret of the last such exchange.
    kem_key: Option<KemKey>,
    added: Option<Secret>,
    joiner: Joiner,
    ivs: Ivs,
}

impl Session {
    pub(super) fn derive(
        suite: IkeSuite,
        seed: &Secret,
        nonces: &Pair<&[u8]>,
        spis: Pair<u64>,
        initiator: bool,
    ) -> Self {
        let IkeKeys {
            sk_d,
            traffic,
            sk_p,
        } = IkeKeys::derive(suite, seed, nonces, &spis);
        Self {
            spis,
            initiator,
            next_id: 0,
            sk_d,
            sk_p,
            traffic,
        }
    }

    /// The IKE SA that a rekey makes. `initiator`: this end asked for it.
    pub(super) fn successor(
        &self,
        suite: IkeSuite,
        (key, added): (&PrivateKey, Option<Secret>),
        ours: &[Payload],
        theirs: &[Payload],
        initiator: bool,
    ) -> Option<Self> {
        let shared = Vec::from_iter([key.agree(public(theirs)?)?].into_iter().chain(added));
        let nonces = Pair::from_ours(initiator, nonce(ours)?, nonce(theirs)?);
        let spis = Pair::from_ours(initiator, ike_spi(ours)?, ike_spi(theirs)?);
        let seed = (suite.prf).rekeyed_skeyseed(&self.sk_d, &nonces, &shared);
        Some(Self::derive(suite, &seed, &nonces, spis, initiator))
    }

    /// The header of the next request.
    pub(super) fn header(&self, exchange: Exchange) -> Header {
        Header {
            initiator_spi: IkeSpi(self.spis.initiator),
            responder_spi: IkeSpi(self.spis.responder),
            exchange,
            from_initiator: self.initiator,
            response: false,
            id: MessageId(self.next_id),
        }
    }

    pub(super) fn keys(&self, of_initiator: bool) -> &SaKeys {
        match of_initiator {
            true => &self.traffic.initiator,
            false => &self.traffic.responder,
        }
    }
}

impl Peer {
    /// Stands where this node of the default setup would, and speaks to A.
    pub fn new(node: usize) -> Self {
        let mut rng = Rng::new(node as u64);
        Self {
            path: Path {
                local: SocketAddr::new(address(node), NAT_T_PORT),
                remote: SocketAddr::new(address(A), NAT_T_PORT),
            },
            subnets: connection(node, A, 0).subnets,
            id: Identity::Address(address(node)),
            psk: PSK.into(),
            certificates: None,
            suite: IkeSuite {
                protection: gcm(),
                prf: Prf::Sha256,
                group: Group::Ecp256,
                kem: None,
            },
            ivs: Ivs::new(&mut rng),
            rng,
            session: None,
            children: Vec::new(),
            requests: VecDeque::new(),
            last: Vec::new(),
            init: Pair::from_ours(true, Vec::new(), Vec::new()),
            intermediate: Vec::new(),
            kem_key: None,
            added: None,
            joiner: Joiner::default(),
        }
    }

    /// A world of A alone, which waits for the peers that its connections name.
    pub fn waiting_engine(subnets: usize, edit: impl Fn(&mut Connection)) -> World {
        let mut world = World::new(0, vec![Node::new(address(A))]);
        world.traffic.lossy = true;
        world.start_all();
        for mut connection in (0..subnets).map(|index| connection(A, B, index)) {
            edit(&mut connection);
            world.add(A, connection, false);
        }
        world
    }

    /// B, with an IKE SA and the first of two children.
    pub fn connected() -> (World, Self) {
        let (mut world, mut peer) = (Self::waiting_engine(2, |_| {}), Self::new(B));
        peer.connect(&mut world);
        assert_eq!(peer.children.len(), 1, "the handshake failed");
        (world, peer)
    }

    pub fn session(&mut self) -> &mut Session {
        self.session.as_mut().expect("IKE_SA_INIT is done")
    }

    /// The header of the next request.
    pub fn header(&mut self, exchange: Exchange) -> Header {
        self.session().header(exchange)
    }

    pub fn seal_plain(&mut self, header: Header, plain: &Plaintext) -> Vec<u8> {
        let protection = self.suite.protection;
        let iv = self.ivs.next(protection, &mut self.rng);
        let session = self.session();
        let sealed = protection.seal(session.keys(session.initiator), &iv, header, plain);
        sealed.expect("the keys fit the protection")
    }

    pub fn seal(&mut self, header: Header, payloads: &[Payload]) -> Vec<u8> {
        self.seal_plain(header, &plaintext(payloads))
    }

    /// One message as `total` fragments.
    pub fn fragments(&mut self, header: Header, payloads: &[Payload], total: u16) -> Vec<Vec<u8>> {
        let whole = plaintext(payloads);
        let edge = |number| whole.bytes.len() * usize::from(number) / usize::from(total);
        let fragment = |number| Plaintext {
            first: if number == 1 { whole.first } else { 0 },
            fragment: Some(Fragment { number, total }),
            bytes: whole.bytes[edge(number - 1)..edge(number)].to_vec(),
        };
        (1..=total)
            .map(|number| self.seal_plain(header, &fragment(number)))
            .collect()
    }

    /// The path as the engine sees it.
    pub fn reverse(&self) -> Path {
        Path {
            local: self.path.remote,
            remote: self.path.local,
        }
    }

    /// Sends a message, and returns the response that comes back, if any.
    pub fn send(&mut self, world: &mut World, message: &[u8]) -> Option<Message> {
        self.post(world, message, false)
    }

    /// As `send`, for a message that must change nothing.
    pub fn forge(&mut self, world: &mut World, message: &[u8]) -> Option<Message> {
        self.post(world, message, true)
    }

    fn post(&mut self, world: &mut World, message: &[u8], forged: bool) -> Option<Message> {
        self.last = message.to_vec();
        let datagram = Datagram::frame(self.path.remote.port(), message);
        world.deliver(self.reverse(), &datagram, forged);
        self.listen(world, ROUND_TRIP)
    }

    /// Lets time pass. Keeps the requests that come, and returns the last response.
    pub fn listen(&mut self, world: &mut World, span: Duration) -> Option<Message> {
        world.run(span);
        let (local, mut response) = (self.path.local, None);
        for (_, datagram) in world
            .network
            .stray
            .extract_if(.., |(path, _)| path.local == local)
        {
            let Datagram::Ike(bytes) = Datagram::classify(local.port(), &datagram) else {
                continue;
            };
            match self.open(bytes) {
                Some(message) if message.header.response => response = Some(message),
                Some(message) if !self.requests.contains(&message) => {
                    self.requests.push_back(message)
                }
                _ => {}
            }
        }
        response
    }

    /// Returns a message once it is whole.
    pub fn open(&mut self, bytes: &[u8]) -> Option<Message> {
        let Message { header, payloads } = Message::parse(bytes).ok()?;
        let Some(Payload::Encrypted(encrypted)) = payloads.last() else {
            return Some(Message { header, payloads });
        };
        let keys = self.session.as_ref()?.keys(header.from_initiator);
        let plain = self.suite.protection.open(keys, bytes, encrypted)?;
        let payloads = self.joiner.add(plain)?;
        Some(Message { header, payloads })
    }

    /// Sends the next request. Its message ID is used up only if it is answered.
    pub fn request(
        &mut self,
        world: &mut World,
        exchange: Exchange,
        payloads: &[Payload],
    ) -> Option<Vec<Payload>> {
        let header = self.header(exchange);
        self.request_as(world, header, payloads)
    }

    pub fn request_as(
        &mut self,
        world: &mut World,
        header: Header,
        payloads: &[Payload],
    ) -> Option<Vec<Payload>> {
        let message = self.seal(header, payloads);
        let response = self.send(world, &message)?;
        self.session().next_id += 1;
        self.learn_child(payloads, &response.payloads);
        self.learn_secret(header, payloads, &response.payloads);
        Some(response.payloads)
    }

    pub fn respond(&mut self, world: &mut World, request: &Message, payloads: &[Payload]) {
        let message = self.seal(request.header.reply(), payloads);
        self.learn_child(payloads, &request.payloads);
        self.learn_secret(request.header, &request.payloads, payloads);
        self.send(world, &message);
    }

    /// Waits for the engine's next request.
    pub fn next_request(&mut self, world: &mut World, limit: Duration) -> Option<Message> {
        let end = world.now + limit;
        while self.requests.is_empty() && world.now < end {
            self.listen(world, (limit / 64).max(ROUND_TRIP));
        }
        self.requests.pop_front()
    }

    fn learn_child(&mut self, ours: &[Payload], theirs: &[Payload]) {
        self.children.extend(esp_spi(ours).zip(esp_spi(theirs)));
    }
}
