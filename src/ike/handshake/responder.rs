//! IKE_SA_INIT as responder (RFC 7296 section 1.2). Who calls is not known yet, so a request is
//! judged by the settings of all peers that could be at its address.

use std::borrow::Cow;
use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use super::half_open::{Agreeing, HalfOpen, HalfOpens, Progress};
use super::keys::{self, Announced, Exchanged, Handshake};
use crate::crypto::{Agreed, Agreement, Algorithm, Pair, PrivateKey, Random};
use crate::ike::context::Context;
use crate::ike::message::{Contents, Refusal};
use crate::ike::outbox::Stage;
use crate::ike::proposals::{self, IkeTerms};
use crate::ike::quirks::VENDOR_ID;
use crate::ike::{Action, Cause, Dropped, IkeProposal, JournalId, Listener, Path, Time, limits};
use crate::wire::{
    Cert, Exchange, Header, IkeSpi, KeyShare, Message, MessageId, NotifyKind, Payload, Proposal,
};

/// What of a peer's settings matters to IKE_SA_INIT. Many peers share one.
#[derive(Debug, Default, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct InitTerms {
    pub listeners: [Option<Listener>; 2],
    pub proposals: Vec<IkeProposal>,
    pub force_encapsulation: bool,
    pub signatures: bool,
}

/// Answers callers on behalf of all peers, until they have said who they are.
pub struct Responder {
    /// The peers by their address, with `None` for those that may call from anywhere.
    peers: BTreeMap<(Option<IpAddr>, InitTerms), BTreeSet<JournalId>>,
    pub(super) half_open: HalfOpens,
}

impl Refusal {
    fn send_in_clear(&self, path: Path, request: Header, cx: &mut Context) {
        let (header, payloads) = (request.reply(), self.payloads());
        cx.out.send(path, &Message { header, payloads }.encode());
    }
}

impl InitTerms {
    pub fn admits(&self, path: Path) -> bool {
        let fits = |it: &Listener| {
            it.port == path.local.port() && it.address.is_none_or(|ip| ip == path.local.ip())
        };
        self.listeners.iter().flatten().any(fits)
    }
}

impl Responder {
    pub fn new(random: &mut dyn Random) -> Self {
        Self {
            peers: BTreeMap::new(),
            half_open: HalfOpens::new(random),
        }
    }

    pub fn next_expiry(&self) -> Option<Time> {
        self.half_open.next_expiry()
    }

    pub fn expire(&mut self, now: Time) {
        self.half_open.expire(now);
    }

    /// When the latest unfinished handshake from there began.
    pub fn last_call(&self, source: IpAddr) -> Option<Time> {
        self.half_open.last_call(source)
    }

    pub fn add_peer(&mut self, remote: Option<IpAddr>, terms: InitTerms, peer: JournalId) {
        self.peers.entry((remote, terms)).or_default().insert(peer);
    }

    pub fn remove_peer(&mut self, remote: Option<IpAddr>, terms: InitTerms, peer: JournalId) {
        if let Entry::Occupied(mut peers) = self.peers.entry((remote, terms))
            && peers.get_mut().remove(&peer)
            && peers.get().is_empty()
        {
            peers.remove();
        }
    }

    fn at(
        &self,
        remote: Option<IpAddr>,
    ) -> impl Iterator<Item = (&InitTerms, &BTreeSet<JournalId>)> {
        (self.peers.range((remote, InitTerms::default())..))
            .map_while(move |((at, terms), peers)| (*at == remote).then_some((terms, peers)))
    }

    /// Those for the caller's very address if there are any, and then those for any address.
    fn on(&self, path: Path) -> impl Iterator<Item = (&InitTerms, &BTreeSet<JournalId>)> {
        let all = self.at(Some(path.remote.ip())).chain(self.at(None));
        all.filter(move |(terms, _)| terms.admits(path))
    }

    /// The peers that a failure on this path may concern, or none if they are too many to tell.
    pub fn suspects(&self, path: Path) -> Vec<JournalId> {
        let peers: Vec<_> = self
            .on(path)
            .flat_map(|(_, peers)| peers)
            .take(limits::PEERS_BLAMED + 1)
            .copied()
            .collect();
        if peers.len() > limits::PEERS_BLAMED {
            Vec::new()
        } else {
            peers
        }
    }

    /// Whether a peer has the caller's very address.
    pub(super) fn is_configured(&self, path: Path) -> bool {
        self.at(Some(path.remote.ip())).next().is_some()
    }

    /// Takes one reply on this path from the budget. Tells whether a peer has that very address.
    fn spend_reply(&mut self, path: Path, cx: &mut Context) -> Result<bool, Dropped> {
        self.on(path).next().ok_or(Dropped::UnknownPeer)?;
        let configured = self.is_configured(path);
        let allowed = self.half_open.may_reply(configured, cx.now);
        allowed.then_some(configured).ok_or(Dropped::OverLimit)
    }

    /// Tells a caller of a later version of IKE to use this one (section 2.5).
    pub fn refuse_version(
        &mut self,
        path: Path,
        header: Header,
        cx: &mut Context,
    ) -> Result<(), Dropped> {
        self.spend_reply(path, cx)?;
        Refusal::of(NotifyKind::INVALID_MAJOR_VERSION).send_in_clear(path, header, cx);
        Err(Dropped::NotIke)
    }

    /// Handles a request. Returns the cause if it was refused for want of a common proposal.
    pub fn answer_init(
        &mut self,
        path: Path,
        header: Header,
        bytes: &[u8],
        cx: &mut Context,
    ) -> Result<Option<Cause>, Dropped> {
        if !header.opens() {
            return Err(Dropped::Malformed);
        }
        if bytes.len() > limits::INIT_MESSAGE_BYTES {
            return Err(Dropped::OverLimit);
        }
        let configured = self.spend_reply(path, cx)?;
        let origin = (
            path.remote.ip(),
            header.initiator_spi,
            crc32fast::hash(bytes),
        );
        if let Some(earlier) = self.half_open.find(origin) {
            if let Progress::Answered(handshake) = &earlier.progress {
                cx.out.send(path, &handshake.messages.responder);
            }
            return Ok(None);
        }
        let refuse = |refusal: Refusal, cx: &mut Context| refusal.send_in_clear(path, header, cx);
        let message = Message::parse(bytes).map_err(|_| Dropped::Malformed)?;
        let contents = Contents(message.payloads).understood().map_err(|refusal| {
            refuse(refusal, cx);
            Dropped::Malformed
        })?;
        let (Some(offers), Some(share), Some(nonce)) =
            (contents.proposals(), contents.key_share(), contents.nonce())
        else {
            return Err(Dropped::Malformed);
        };
        let cookie = contents.notification(NotifyKind::COOKIE);
        if self.half_open.needs_cookie()
            && !cookie.is_some_and(|it| self.half_open.is_cookie(&it.data, origin, nonce, cx.now))
        {
            refuse(
                Refusal(
                    NotifyKind::COOKIE,
                    self.half_open.cookie(origin, nonce, cx.now, 0),
                ),
                cx,
            );
            return Err(Dropped::Cookie);
        }
        contents.trace("received", header);

        // Without IKE_INTERMEDIATE, an additional key exchange is a type that we do not know.
        let has_intermediate =
            (contents.notification(NotifyKind::INTERMEDIATE_EXCHANGE_SUPPORTED)).is_some();
        let is_classic = |it: &Proposal| {
            it.transforms
                .iter()
                .all(|it| !it.kind.is_additional_exchange())
        };
        let usable: Cow<[_]> = match has_intermediate {
            true => offers.into(),
            false => offers.iter().filter(|it| is_classic(it)).cloned().collect(),
        };
        let choices = self.on(path).filter_map(|(terms, _)| {
            IkeTerms::with(&terms.proposals, cx.allows_hybrid()).choose::<0>(&usable, share.group)
        });
        let Some(choice) =
            choices.min_by_key(|it| (it.suite.kem.is_none(), it.suite.group.id() != share.group))
        else {
            refuse(Refusal::NO_PROPOSAL, cx);
            return Ok(Some(Cause::NoProposal {
                by_peer: false,
                esp: false,
                offered: proposals::describe(offers),
            }));
        };
        let suite = choice.suite;
        if suite.group.id() != share.group {
            refuse(Refusal::use_group(suite.group), cx);
            return Ok(None);
        }
        if !self.half_open.has_room(origin.0)
            || (suite.group.is_slow() && !self.half_open.slow_agreements.has_room(configured))
        {
            return Err(Dropped::OverLimit);
        }
        let agreement = Agreement {
            key: PrivateKey::generate(suite.group, cx.random.as_mut()),
            peer: share.public.clone(),
        };

        let force = self.on(path).any(|(terms, _)| terms.force_encapsulation);
        let announced = Announced::read(
            &contents,
            &Pair {
                initiator: header.initiator_spi.0,
                responder: 0,
            },
            path,
            force,
            self.on(path).any(|(terms, _)| terms.signatures),
        );
        let (answer, nonce, request) = (choice.answer(&[]), nonce.to_vec(), bytes.to_vec());
        let progress = Progress::Agreeing(Box::new(Agreeing {
            path,
            suite,
            answer,
            announced,
            nonce,
            request,
        }));
        let ticket = cx.new_ike_spi();
        self.half_open.insert(
            ticket,
            HalfOpen {
                origin,
                since: cx.now,
                progress,
            },
        );
        self.half_open
            .slow_agreements
            .0
            .extend(agreement.is_slow().then_some(ticket));
        cx.out
            .push(Stage::Send, Action::Agree { ticket, agreement });
        Ok(None)
    }

    /// Answers a request whose key exchange is done, or forgets it if the peer's value was bad.
    pub fn finish_init(&mut self, spi: IkeSpi, agreed: Option<Agreed>, cx: &mut Context) {
        self.half_open.slow_agreements.0.remove(&spi);
        let Some(HalfOpen {
            origin,
            since,
            progress: Progress::Agreeing(agreeing),
        }) = self.half_open.remove(spi)
        else {
            return;
        };
        let Agreeing {
            path,
            suite,
            answer,
            announced,
            nonce: peer_nonce,
            request,
        } = *agreeing;
        let Some(Agreed { public, shared }) = agreed else {
            return;
        };
        let (spis, nonce) = (
            Pair {
                initiator: origin.1.0,
                responder: spi.0,
            },
            cx.nonce(),
        );

        let share = KeyShare {
            group: suite.group.id(),
            public,
        };
        let mut payloads = vec![
            Payload::Sa(answer),
            Payload::Ke(share),
            Payload::Nonce(nonce.clone()),
        ];
        if announced.nat_detection {
            payloads.extend(keys::nat_detection(
                &spis,
                path,
                announced.detected.forced,
                cx.random.as_mut(),
            ));
        }
        payloads.extend(
            announced
                .fragmentation
                .then(|| Payload::notify(NotifyKind::FRAGMENTATION_SUPPORTED, &[])),
        );
        if announced.hashes.is_some() {
            // Some peers send their certificate only if asked. Which CA we want depends on who they are.
            payloads.extend([Payload::CertReq(Cert::x509(&[])), keys::signature_hashes()]);
        }
        payloads.extend(
            (suite.kem).map(|_| Payload::notify(NotifyKind::INTERMEDIATE_EXCHANGE_SUPPORTED, &[])),
        );
        payloads.extend(
            announced
                .detected
                .software
                .is_ikeep()
                .then(|| Payload::Vendor(VENDOR_ID.to_vec())),
        );
        let header = Header {
            initiator_spi: origin.1,
            responder_spi: spi,
            exchange: Exchange::IKE_SA_INIT,
            from_initiator: false,
            response: true,
            id: MessageId(0),
        };
        let response = Message { header, payloads }.encode();
        cx.out.send(path, &response);

        let nonces = Pair {
            initiator: peer_nonce,
            responder: nonce,
        };
        let messages = Pair {
            initiator: request,
            responder: response,
        };
        let handshake = Handshake::new(
            Exchanged {
                suite,
                spis,
                shared,
                nonces,
                messages,
                announced,
            },
            false,
            cx.now,
        );
        self.half_open.insert(
            spi,
            HalfOpen {
                origin,
                since,
                progress: Progress::Answered(Box::new(handshake)),
            },
        );
    }
}
