//! What an honest peer would send, for a test to send as it is or to spoil first.

use ikeep::crypto::*;
use ikeep::ike::Subnets;
use ikeep::pki::Hashes;
use ikeep::wire::*;

use super::*;
use crate::sim::{Purpose, secs};

impl Peer {
    fn key_and_nonce(&mut self) -> (PrivateKey, [Payload; 2]) {
        let key = PrivateKey::generate(self.suite.group, &mut self.rng);
        let payloads = [key_share(&key), Payload::Nonce(self.rng.bytes(32))];
        (key, payloads)
    }

    fn init_payloads(&mut self, header: Header, sa: Payload) -> (PrivateKey, Message) {
        let (key, shares) = self.key_and_nonce();
        let spis = Pair::from_ours(true, header.initiator_spi.0, header.responder_spi.0);
        let hash = |kind, endpoint| Payload::notify(kind, &nat_hash(&spis, endpoint));
        let mut payloads = vec![sa];
        payloads.extend(shares);
        payloads.extend([
            hash(NotifyKind::NAT_DETECTION_SOURCE_IP, self.path.local),
            hash(NotifyKind::NAT_DETECTION_DESTINATION_IP, self.path.remote),
            Payload::notify(NotifyKind::FRAGMENTATION_SUPPORTED, &[]),
        ]);
        let hashes = || {
            Payload::notify(
                NotifyKind::SIGNATURE_HASH_ALGORITHMS,
                &Hashes::announcement(),
            )
        };
        payloads.extend(self.certificates.is_some().then(hashes));
        let hybrid = self.suite.kem.is_some();
        payloads.extend(
            hybrid.then(|| Payload::notify(NotifyKind::INTERMEDIATE_EXCHANGE_SUPPORTED, &[])),
        );
        (key, Message { header, payloads })
    }

    pub fn init_request(&mut self) -> (PrivateKey, Message) {
        let header = Header {
            initiator_spi: IkeSpi(self.rng.u64()),
            responder_spi: IkeSpi::UNSET,
            exchange: Exchange::IKE_SA_INIT,
            from_initiator: true,
            response: false,
            id: MessageId(0),
        };
        self.init_payloads(header, Payload::Sa(vec![ike_proposal(self.suite, &[])]))
    }

    pub fn init_response(&mut self, request: &Message) -> Option<(PrivateKey, Message)> {
        let mut wanted = ike_proposal(self.suite, &[]);
        let header = Header {
            responder_spi: IkeSpi(self.rng.u64()),
            ..request.header.reply()
        };
        wanted.transforms.sort_by_key(|it| it.kind.0);
        Some(self.init_payloads(header, choose(&request.payloads, wanted)?))
    }

    /// Derives the keys, once both messages of IKE_SA_INIT are known.
    pub fn finish_init(
        &mut self,
        key: &PrivateKey,
        ours: &Message,
        theirs: &Message,
    ) -> Option<()> {
        let initiator = !ours.header.response;
        let header = if initiator {
            theirs.header
        } else {
            ours.header
        };
        let shared = key.agree(public(&theirs.payloads)?)?;
        let nonces = Pair::from_ours(initiator, nonce(&ours.payloads)?, nonce(&theirs.payloads)?);
        let seed = self.suite.prf.skeyseed(&nonces, &shared);
        let spis = Pair::from_ours(true, header.initiator_spi.0, header.responder_spi.0);
        self.session = Some(Session::derive(self.suite, &seed, &nonces, spis, initiator));
        self.session().next_id = initiator.into();
        self.intermediate.clear();
        self.init = Pair::from_ours(initiator, ours.encode(), theirs.encode());
        Some(())
    }

    /// IKE_SA_INIT as the initiator, with a cookie if one is asked for.
    pub fn init(&mut self, world: &mut World) -> Option<()> {
        let (key, mut request) = self.init_request();
        let mut response = self.send(world, &request.encode())?;
        if let Some(cookie) = notify(&response.payloads, NotifyKind::COOKIE) {
            request.payloads.insert(0, Payload::Notify(cookie.clone()));
            response = self.send(world, &request.encode())?;
        }
        self.finish_init(&key, &request, &response)
    }

    /// The ID, CERT and AUTH payloads.
    pub fn proof(&mut self) -> Vec<Payload> {
        let Session {
            initiator, sk_p, ..
        } = self.session().clone();
        let (ours, theirs) = self.init.clone().into_ours(initiator);
        let theirs = Message::parse(&theirs).expect("it was parsed before");
        let nonce = nonce(&theirs.payloads).unwrap_or_default();
        let (id, sk_p) = (self.id.to_wire(), sk_p.into_ours(initiator).0);
        let prf = self.suite.prf;
        let octets = prf.signed_octets(&ours, nonce, &sk_p, &id.body(), &self.intermediate);
        let (method, data) = match &self.certificates {
            Some(it) => (
                Auth::SIGNATURE,
                it.sign(&octets, Hashes::read(&Hashes::announcement()))
                    .unwrap(),
            ),
            None => (
                Auth::SHARED_KEY,
                prf.psk_auth(&self.psk, &octets).expose().to_vec(),
            ),
        };
        let chain = self.certificates.iter().flat_map(|it| it.own.chain());
        let chain = chain.map(|it| Payload::Cert(Cert::x509(&it.der)));
        let id = if initiator {
            Payload::IdI(id)
        } else {
            Payload::IdR(id)
        };
        [id].into_iter()
            .chain(chain)
            .chain([Payload::Auth(Auth { method, data })])
            .collect()
    }

    fn new_proposal(&mut self) -> Proposal {
        esp_proposal(EspSpi(self.rng.within(0x1000..1 << 32) as u32))
    }

    fn child_offer(&mut self, subnets: Subnets) -> Vec<Payload> {
        vec![
            Payload::Sa(vec![self.new_proposal()]),
            Payload::TsI(vec![selector(subnets.local)]),
            Payload::TsR(vec![selector(subnets.remote)]),
        ]
    }

    pub fn auth_request(&mut self) -> Vec<Payload> {
        [self.proof(), self.child_offer(self.subnets)].concat()
    }

    /// `subnets` are from the peer's side.
    pub fn child_request(&mut self, subnets: Subnets) -> Vec<Payload> {
        let mut payloads = self.child_offer(subnets);
        payloads.insert(1, Payload::Nonce(self.rng.bytes(32)));
        payloads
    }

    pub fn rekey_request(&mut self, spi: EspSpi) -> Vec<Payload> {
        [vec![rekey_sa(spi)], self.child_request(self.subnets)].concat()
    }

    /// Gives a request for a child a key exchange of its own.
    pub fn add_pfs(&mut self, payloads: &mut Vec<Payload>, group: Group) {
        let mut offer = proposals(payloads).to_vec();
        offer.iter_mut().for_each(|it| {
            it.transforms.extend(
                [group.transform()]
                    .into_iter()
                    .chain(self.suite.kem.map(Kem::transform)),
            )
        });
        replace(payloads, Payload::Sa(offer));
        payloads.push(key_share(&PrivateKey::generate(group, &mut self.rng)));
    }

    /// The whole handshake as the initiator. Returns the response to IKE_AUTH.
    pub fn connect(&mut self, world: &mut World) -> Option<Vec<Payload>> {
        self.init(world)?;
        if self.suite.kem.is_some() {
            self.intermediate(world)?;
        }
        let payloads = self.auth_request();
        self.request(world, Exchange::IKE_AUTH, &payloads)
    }

    /// Answers the engine's IKE_SA_INIT, and returns its IKE_AUTH request.
    pub fn accept_init(&mut self, world: &mut World) -> Option<Message> {
        let request = self.next_request(world, secs(5))?;
        let (key, response) = self.init_response(&request)?;
        self.finish_init(&key, &response, &request)?;
        self.send(world, &response.encode());
        self.next_request(world, secs(5))
    }

    pub fn ike_rekey_request(&mut self) -> (PrivateKey, Vec<Payload>) {
        let (key, shares) = self.key_and_nonce();
        let sa = Payload::Sa(vec![ike_proposal(self.suite, &self.rng.bytes(8))]);
        (key, [&[sa], &shares[..]].concat())
    }

    /// The IKE SA that a rekey makes. `initiator`: the peer asked for it.
    pub fn successor(
        &mut self,
        key: &PrivateKey,
        ours: &[Payload],
        theirs: &[Payload],
        initiator: bool,
    ) -> Option<Session> {
        let (suite, added) = (self.suite, self.added.take());
        self.session()
            .successor(suite, (key, added), ours, theirs, initiator)
    }

    /// The answer to any encrypted request, and the private key if it rekeys the IKE SA.
    pub fn response(&mut self, request: &Message) -> (Vec<Payload>, Option<PrivateKey>) {
        let asked = request.payloads.as_slice();
        let refusal = || Payload::notify(NotifyKind::NO_PROPOSAL_CHOSEN, &[]);
        let mut payloads = match Purpose::of(request.header.exchange, asked) {
            Purpose::Auth => self.proof(),
            Purpose::NewChild | Purpose::RekeyChild => vec![Payload::Nonce(self.rng.bytes(32))],
            Purpose::CrossCheck => {
                let named = notify(asked, NotifyKind::REKEY_SA).map(|it| it.spi.as_slice());
                let known = self
                    .children
                    .iter()
                    .any(|it| Some(&it.1.0.to_be_bytes()[..]) == named);
                let unknown = Payload::notify(NotifyKind::CHILD_SA_NOT_FOUND, &[]);
                return (vec![if known { refusal() } else { unknown }], None);
            }
            Purpose::RekeyIke => {
                let (key, mut payloads) = self.ike_rekey_request();
                let sa = choose(asked, proposals(&payloads)[0].clone());
                payloads[0] = sa.unwrap_or_else(refusal);
                payloads.extend(self.suite.kem.map(|_| link(b"rekey")));
                return (payloads, Some(key));
            }
            Purpose::DeleteChild => {
                let gone = self
                    .children
                    .extract_if(.., |it| deleted(asked).contains(&it.1));
                let spis: Vec<_> = gone.map(|it| it.0).collect();
                return (
                    (!spis.is_empty())
                        .then(|| delete(&spis))
                        .into_iter()
                        .collect(),
                    None,
                );
            }
            Purpose::Intermediate | Purpose::FollowUp => return (self.encapsulate(asked), None),
            Purpose::Init | Purpose::DeleteIke | Purpose::Probe => return (Vec::new(), None),
        };
        if !proposals(asked).is_empty() {
            payloads.push(Payload::Sa(vec![self.new_proposal()]));
            if self.suite.kem.is_some() && public(asked).is_some() {
                self.add_pfs(&mut payloads, self.suite.group);
                payloads.push(link(b"child"));
            }
            let mut wanted = proposals(&payloads)[0].clone();
            // Only the offers that have a group mention ESN with it.
            wanted
                .transforms
                .extend(public(&payloads).map(|_| Transform::new(TransformKind::ESN, 0)));
            payloads.retain(|it| !matches!(it, Payload::Sa(_)));
            payloads.push(choose(asked, wanted).unwrap_or_else(refusal));
            let is_selector = |it: &&Payload| matches!(it, Payload::TsI(_) | Payload::TsR(_));
            payloads.extend(asked.iter().filter(is_selector).cloned());
        }
        (payloads, None)
    }

    /// Answers every request for a while.
    pub fn serve(&mut self, world: &mut World, span: Duration) {
        let end = world.now + span;
        while world.now < end {
            if let Some(request) = self.next_request(world, span.min(secs(1))) {
                self.answer(world, &request);
            }
        }
    }

    /// Answers honestly, and stays on the same IKE SA.
    pub fn answer(&mut self, world: &mut World, request: &Message) {
        let (payloads, _) = self.response(request);
        self.respond(world, request, &payloads);
    }
}
