//! IKE_SA_INIT as responder (RFC 7296 section 1.2). Who calls is not known yet, so a request is
//! judged by the settings of all peers that could be at its address.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use super::half_open::{Agreeing, HalfOpen, Progress};
use super::handshake::{self, Announced, Exchanged, Handshake};
use super::{Contents, Refusal};
use crate::crypto::{Agreed, Agreement, Pair, PrivateKey};
use crate::ike::context::{Context, Stage};
use crate::ike::proposals::{self, IkeTerms};
use crate::ike::quirks::VENDOR_ID;
use crate::ike::{Action, Cause, Dropped, IkeProposal, JournalId, Listener, Path, limits};
use crate::wire::{Exchange, Header, IkeSpi, KeyShare, Message, MessageId, NotifyKind, Payload};

/// What of a peer's settings matters to IKE_SA_INIT. Many peers share one.
#[derive(Debug, Default, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Door {
    pub listeners: [Option<Listener>; 2],
    pub proposals: Vec<IkeProposal>,
    pub force_encapsulation: bool,
}

/// By the peers' address, with `None` for those that may call from anywhere.
#[derive(Default)]
pub struct Doors(BTreeMap<(Option<IpAddr>, Door), BTreeSet<JournalId>>);

impl Refusal {
    fn send_in_clear(&self, path: Path, request: Header, cx: &mut Context) {
        let (header, payloads) = (request.reply(), self.payloads());
        cx.out.send(path, &Message { header, payloads }.encode());
    }
}

impl Door {
    pub fn admits(&self, path: Path) -> bool {
        let fits = |it: &Listener| {
            it.port == path.local.port() && it.address.is_none_or(|ip| ip == path.local.ip())
        };
        self.listeners.iter().flatten().any(fits)
    }
}

impl Doors {
    pub fn open(&mut self, remote: Option<IpAddr>, door: Door, peer: JournalId) {
        self.0.entry((remote, door)).or_default().insert(peer);
    }

    pub fn close(&mut self, remote: Option<IpAddr>, door: Door, peer: JournalId) {
        if let Entry::Occupied(mut peers) = self.0.entry((remote, door))
            && peers.get_mut().remove(&peer)
            && peers.get().is_empty()
        {
            peers.remove();
        }
    }

    fn at(&self, remote: Option<IpAddr>) -> impl Iterator<Item = (&Door, &BTreeSet<JournalId>)> {
        (self.0.range((remote, Door::default())..))
            .map_while(move |((at, door), peers)| (*at == remote).then_some((door, peers)))
    }

    /// Those for the caller's very address if there are any, and then those for any address.
    fn on(&self, path: Path) -> impl Iterator<Item = (&Door, &BTreeSet<JournalId>)> {
        let doors = self.at(Some(path.remote.ip())).chain(self.at(None));
        doors.filter(move |(door, _)| door.admits(path))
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

    /// Takes one reply on this path from the budget. Tells whether a peer has that very address.
    fn spend_reply(&self, path: Path, cx: &mut Context) -> Result<bool, Dropped> {
        self.on(path).next().ok_or(Dropped::UnknownPeer)?;
        let configured = self.at(Some(path.remote.ip())).next().is_some();
        let allowed = cx.half_open.may_reply(configured, cx.now);
        allowed.then_some(configured).ok_or(Dropped::OverLimit)
    }

    /// Tells a caller of a later version of IKE to use this one (section 2.5).
    pub fn refuse_version(
        &self,
        path: Path,
        header: Header,
        cx: &mut Context,
    ) -> Result<(), Dropped> {
        self.spend_reply(path, cx)?;
        Refusal::of(NotifyKind::INVALID_MAJOR_VERSION).send_in_clear(path, header, cx);
        Err(Dropped::NotIke)
    }

    /// Handles a request. Returns the cause if it was refused for want of a common proposal.
    pub fn knock(
        &self,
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
        if let Some(earlier) = cx.half_open.find(origin) {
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
        if cx.half_open.needs_cookie()
            && !cookie.is_some_and(|it| cx.half_open.is_cookie(&it.data, origin, nonce, cx.now))
        {
            refuse(
                Refusal(
                    NotifyKind::COOKIE,
                    cx.half_open.cookie(origin, nonce, cx.now, 0),
                ),
                cx,
            );
            return Err(Dropped::Cookie);
        }
        contents.trace("received", header);

        let choices = self.on(path).filter_map(|(door, _)| {
            IkeTerms::new(&door.proposals).choose::<0>(offers, share.group)
        });
        let Some(choice) = choices.min_by_key(|choice| choice.suite.group.id() != share.group)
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
        let agreement = Agreement {
            key: PrivateKey::generate(suite.group, cx.random.as_mut()),
            peer: share.public.clone(),
        };
        if !cx
            .half_open
            .has_room(origin.0, configured, agreement.is_slow())
        {
            return Err(Dropped::OverLimit);
        }

        let force = self.on(path).any(|(door, _)| door.force_encapsulation);
        let announced = Announced::read(
            &contents,
            &Pair {
                initiator: header.initiator_spi.0,
                responder: 0,
            },
            path,
            force,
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
        cx.half_open.insert(
            ticket,
            HalfOpen {
                origin,
                since: cx.now,
                progress,
            },
        );
        cx.half_open
            .slow
            .extend(agreement.is_slow().then_some(ticket));
        cx.out
            .push(Stage::Send, Action::Agree { ticket, agreement });
        Ok(None)
    }
}

impl Context {
    /// Answers a request whose key exchange is done, or forgets it if the peer's value was bad.
    pub fn finish_init(&mut self, spi: IkeSpi, agreed: Option<Agreed>) -> Option<()> {
        self.half_open.slow.remove(&spi);
        let HalfOpen {
            origin,
            since,
            progress: Progress::Agreeing(agreeing),
        } = self.half_open.remove(spi)?
        else {
            return None;
        };
        let Agreeing {
            path,
            suite,
            answer,
            announced,
            nonce: peer_nonce,
            request,
        } = *agreeing;
        let Agreed { public, shared } = agreed?;
        let (spis, nonce) = (
            Pair {
                initiator: origin.1.0,
                responder: spi.0,
            },
            self.nonce(),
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
            payloads.extend(handshake::nat_detection(
                &spis,
                path,
                announced.traits.forced,
                self.random.as_mut(),
            ));
        }
        payloads.extend(
            announced
                .fragmentation
                .then(|| Payload::notify(NotifyKind::FRAGMENTATION_SUPPORTED, &[])),
        );
        payloads.extend(
            announced
                .traits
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
        self.out.send(path, &response);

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
            self.now,
        );
        self.half_open.insert(
            spi,
            HalfOpen {
                origin,
                since,
                progress: Progress::Answered(Box::new(handshake)),
            },
        );
        Some(())
    }
}
