//! IKE_SA_INIT and IKE_AUTH in both roles, with NAT detection (RFC 7296 sections 1.2 and 2.23).

use std::net::SocketAddr;

use ikeep::crypto::*;
use ikeep::ike::{Path, Subnets};
use ikeep::wire::*;

use super::child_exchanges::ChildRequest;
use super::window::{Asked, IkeSa, Retransmission, Stage};
use super::{Foreign, Output, Profile, Quirk, Serial};
use crate::sim::excuses::Excuse;
use crate::sim::peer::*;

const SIGNATURE_HASH_ALGORITHMS: NotifyKind = NotifyKind(16431);
const SHA2_256: u16 = 2;

/// Our IKE_SA_INIT request, until it is answered.
pub(super) struct Call {
    pub retransmission: Retransmission,
    path: Path,
    key: PrivateKey,
    request: Message,
    /// Those of the child that IKE_AUTH will ask for.
    subnets: Subnets,
}

/// What IKE_AUTH needs of IKE_SA_INIT.
pub(super) struct Opening {
    messages: Pair<Vec<u8>>,
    nonces: Pair<Vec<u8>>,
}

fn nat_digest(header: &Header, endpoint: SocketAddr) -> Vec<u8> {
    let spis = Pair::from_ours(true, header.initiator_spi.0, header.responder_spi.0);
    nat_hash(&spis, endpoint).to_vec()
}

impl Foreign {
    fn send_plain(&mut self, path: Path, message: &Message) {
        let payloads = message.payloads.clone();
        (self.out).push(Output::Send(path, message.encode(), payloads));
    }

    fn forces_encapsulation(&self) -> bool {
        (self.settings()).is_some_and(|it| it.ike.force_encapsulation)
    }

    fn init_message(&mut self, header: Header, path: Path, sa: Payload) -> (PrivateKey, Message) {
        let key = PrivateKey::generate(self.profile.suite().group, &mut self.rng);
        let source = match self.forces_encapsulation() {
            true => self.rng.bytes(20),
            false => nat_digest(&header, path.local),
        };
        let destination = nat_digest(&header, path.remote);
        let mut payloads = vec![
            sa,
            key_share(&key),
            Payload::Nonce(self.rng.bytes(32)),
            Payload::notify(NotifyKind::NAT_DETECTION_SOURCE_IP, &source),
            Payload::notify(NotifyKind::NAT_DETECTION_DESTINATION_IP, &destination),
        ];
        if self.profile != Profile::Libreswan4 {
            payloads.push(Payload::notify(NotifyKind::FRAGMENTATION_SUPPORTED, &[]));
        }
        if self.profile == Profile::Strict {
            let hashes = SHA2_256.to_be_bytes();
            payloads.push(Payload::notify(SIGNATURE_HASH_ALGORITHMS, &hashes));
        }
        (key, Message { header, payloads })
    }

    /// Does nothing if it does not know the other end's address.
    pub(super) fn place_call(&mut self, subnets: Subnets) -> Option<()> {
        let settings = self.settings()?;
        let (ike, peer) = (&settings.ike, &settings.peer);
        let path = Path {
            local: (peer.local?, ike.local_port.unwrap_or(IKE_PORT)).into(),
            remote: (peer.remote.address()?, ike.remote_port.unwrap_or(IKE_PORT)).into(),
        };
        let header = Header {
            initiator_spi: IkeSpi(self.rng.u64()),
            responder_spi: IkeSpi::UNSET,
            exchange: Exchange::IKE_SA_INIT,
            from_initiator: true,
            response: false,
            id: MessageId(0),
        };
        let offer = Payload::Sa(vec![ike_proposal(self.profile.suite(), &[])]);
        let (key, request) = self.init_message(header, path, offer);
        self.send_plain(path, &request);
        self.call = Some(Call {
            retransmission: Retransmission::new(self.profile, self.now),
            path,
            key,
            request,
            subnets,
        });
        Some(())
    }

    pub(super) fn abandons_handshakes(&self) -> bool {
        self.has(Quirk::AbandonsCrossedHandshake)
            && self.ike_sas.values().any(IkeSa::is_established)
    }

    pub(super) fn repeat_call(&mut self) {
        if let Some(mut call) = self.call.take_if(|it| it.retransmission.due <= self.now)
            && !self.abandons_handshakes()
            && call.retransmission.advance(self.profile, self.now)
        {
            self.send_plain(call.path, &call.request);
            self.call = Some(call);
        }
    }

    pub(super) fn on_init(&mut self, path: Path, message: Message, bytes: &[u8]) -> Option<()> {
        (message.header.exchange == Exchange::IKE_SA_INIT).then_some(())?;
        match message.header.response {
            true => self.on_init_response(&message, bytes),
            false => self.answer_init(path, &message, bytes),
        }
    }

    fn answer_init(&mut self, path: Path, request: &Message, bytes: &[u8]) -> Option<()> {
        self.settings()?;
        let spi = request.header.initiator_spi.0;
        if let Some(sa) = (self.ike_sas.values()).find(|sa| sa.session.spis.initiator == spi) {
            if let Stage::Opening(opening) = &sa.stage
                && opening.messages.initiator == bytes
            {
                let response = Message::parse(&opening.messages.responder).ok()?;
                self.send_plain(path, &response);
            }
            return None;
        }
        let (suite, mut header) = (self.profile.suite(), request.header.reply());
        let choice = choose(&request.payloads, ike_proposal(suite, &[]))?;
        if let Err(refusal) = their_share(&request.payloads, suite.group) {
            let payloads = vec![refusal];
            self.send_plain(path, &Message { header, payloads });
            return None;
        }
        header.responder_spi = IkeSpi(self.rng.u64());
        let (key, response) = self.init_message(header, path, choice);
        self.send_plain(path, &response);
        self.open(path, &key, &response, request, bytes).map(drop)
    }

    fn on_init_response(&mut self, response: &Message, bytes: &[u8]) -> Option<()> {
        let spi = response.header.initiator_spi;
        let is_usable = error(&response.payloads).is_none();
        let mut call =
            (self.call).take_if(|it| it.request.header.initiator_spi == spi && is_usable)?;
        if let Some(cookie) = notify(&response.payloads, NotifyKind::COOKIE) {
            let payloads = &mut call.request.payloads;
            payloads.retain(|it| !matches!(it, Payload::Notify(it) if it.kind == cookie.kind));
            payloads.insert(0, Payload::Notify(cookie.clone()));
            self.send_plain(call.path, &call.request);
            self.call = Some(call);
            return None;
        }
        let serial = self.open(call.path, &call.key, &call.request, response, bytes)?;
        let sa = self.sa(serial);
        if sa.encapsulated && sa.path.local.port() == IKE_PORT {
            sa.path.local.set_port(NAT_T_PORT);
            sa.path.remote.set_port(NAT_T_PORT);
        }
        let (child, offer) = self.child_request(call.subnets, None, true);
        let payloads = [self.proof(serial, true)?, offer].concat();
        self.ask(serial, Asked::Auth(child), payloads);
        Some(())
    }

    /// Makes the IKE SA, once both messages of IKE_SA_INIT are known.
    fn open(
        &mut self,
        path: Path,
        key: &PrivateKey,
        ours: &Message,
        theirs: &Message,
        their_bytes: &[u8],
    ) -> Option<Serial> {
        let (suite, initiator) = (self.profile.suite(), theirs.header.response);
        let header = if initiator { theirs } else { ours }.header;
        let shared = key.agree(public(&theirs.payloads)?)?;
        let (our_nonce, their_nonce) = (nonce(&ours.payloads)?, nonce(&theirs.payloads)?);
        let nonces = Pair::from_ours(initiator, our_nonce, their_nonce);
        let spis = Pair::from_ours(true, header.initiator_spi.0, header.responder_spi.0);
        let seed = suite.prf.skeyseed(&nonces, &shared);
        let session = Session::derive(suite, &seed, &nonces, spis, initiator);
        let opening = Opening {
            messages: Pair::from_ours(initiator, ours.encode(), their_bytes.to_vec()),
            nonces: Pair::from_ours(initiator, our_nonce.to_vec(), their_nonce.to_vec()),
        };
        let differs = |kind, endpoint| {
            notify(&theirs.payloads, kind)
                .is_some_and(|it| it.data != nat_digest(&theirs.header, endpoint))
        };
        let local_nat = differs(NotifyKind::NAT_DETECTION_DESTINATION_IP, path.local);
        let remote_nat = differs(NotifyKind::NAT_DETECTION_SOURCE_IP, path.remote);
        let mut sa = IkeSa::new(session, Stage::Opening(Box::new(opening)), path, self.now);
        sa.encapsulated = local_nat || remote_nat || self.forces_encapsulation();
        sa.follows = remote_nat && !local_nat;
        Some(self.add_ike_sa(sa))
    }

    /// The ID and AUTH payloads of this end, or those that the other end must send.
    fn proof(&self, serial: Serial, ours: bool) -> Option<Vec<Payload>> {
        let (sa, peer) = (&self.ike_sas[&serial], &self.settings()?.peer);
        let Stage::Opening(opening) = &sa.stage else {
            return None;
        };
        let initiator = sa.session.initiator == ours;
        let id = match ours {
            true => peer.local_id.as_ref()?.to_wire(),
            false => peer.remote_id.to_wire(),
        };
        let message = opening.messages.clone().into_ours(initiator).0;
        let nonce = opening.nonces.clone().into_ours(initiator).1;
        let sk_p = sa.session.sk_p.clone().into_ours(initiator).0;
        let (prf, psk) = (self.profile.suite().prf, self.psk.as_ref()?);
        let mac = prf.psk_auth(
            psk,
            &prf.signed_octets(&message, &nonce, &sk_p, &id.body(), &[]),
        );
        let auth = Payload::Auth(Auth {
            method: Auth::SHARED_KEY,
            data: mac.expose().to_vec(),
        });
        let id = match initiator {
            true => Payload::IdI(id),
            false => Payload::IdR(id),
        };
        Some(vec![id, auth])
    }

    /// Establishes the IKE SA and returns its nonces, or ends it.
    fn authenticate(&mut self, serial: Serial, payloads: &[Payload]) -> Option<Pair<Vec<u8>>> {
        let expected = self.proof(serial, false);
        if !expected.is_some_and(|proof| proof.iter().all(|it| payloads.contains(it))) {
            self.end_ike_sa(serial, "authentication failed", None);
            return None;
        }
        match std::mem::replace(&mut self.sa(serial).stage, Stage::Established) {
            Stage::Opening(opening) => Some(opening.nonces),
            _ => None,
        }
    }

    pub(super) fn answer_auth(
        &mut self,
        serial: Serial,
        request: &[Payload],
        excuse: Excuse,
    ) -> Vec<Payload> {
        match (self.proof(serial, true), self.authenticate(serial, request)) {
            (Some(proof), Some(nonces)) => {
                let child = self.answer_child(serial, request, Some(nonces), excuse);
                [proof, child].concat()
            }
            _ => refusal(NotifyKind::AUTHENTICATION_FAILED),
        }
    }

    pub(super) fn on_auth_response(
        &mut self,
        serial: Serial,
        child: ChildRequest,
        response: &[Payload],
    ) {
        match self.authenticate(serial, response) {
            Some(nonces) => self.on_child_response(serial, child, response, Some(nonces)),
            None => self.create_later(),
        }
    }
}
