//! What both roles of IKE_SA_INIT have in common: NAT detection and the first keys.

use std::net::SocketAddr;

use crate::crypto::{self, IkeSuite, Pair, Random, Secret};
use crate::ike::message::Contents;
use crate::ike::quirks::Software;
use crate::ike::sa::{Detected, IkeSa, Phase};
use crate::ike::{Path, Time};
use crate::pki::Hashes;
use crate::wire::{Id, NotifyKind, Payload};

/// A finished IKE_SA_INIT, with what IKE_AUTH signs.
pub struct Handshake {
    pub sa: IkeSa,
    pub detected: Detected,
    pub hashes: Hashes,
    pub sk_p: Pair<Secret>,
    pub nonces: Pair<Vec<u8>>,
    pub messages: Pair<Vec<u8>>,
    /// What AUTH covers of IKE_INTERMEDIATE. It is empty until that exchange has ended.
    pub intermediate: Vec<u8>,
    /// A responder's SA as it was before that exchange, to answer a retransmission.
    pub(super) earlier: Option<Box<IkeSa>>,
}

/// What the peer's IKE_SA_INIT message announces.
#[derive(Clone, Copy)]
pub struct Announced {
    pub detected: Detected,
    pub nat_detection: bool,
    pub fragmentation: bool,
    /// It is set if we may use signatures on this path.
    pub hashes: Option<Hashes>,
}

impl Announced {
    /// `spis` are those in the message's header.
    pub fn read(
        contents: &Contents,
        spis: &Pair<u64>,
        path: Path,
        force: bool,
        signatures: bool,
    ) -> Self {
        let nat_detection = contents
            .notification(NotifyKind::NAT_DETECTION_SOURCE_IP)
            .is_some();
        let translated = |kind, endpoint: SocketAddr| {
            let hash = crypto::nat_hash(spis, endpoint);
            nat_detection
                && !contents
                    .notifications(kind)
                    .any(|notify| notify.data == hash)
        };
        let detected = Detected {
            software: Software::recognise(&contents.0, signatures),
            local_nat: translated(NotifyKind::NAT_DETECTION_DESTINATION_IP, path.local),
            remote_nat: translated(NotifyKind::NAT_DETECTION_SOURCE_IP, path.remote),
            forced: force && nat_detection,
        };
        let fragmentation = contents
            .notification(NotifyKind::FRAGMENTATION_SUPPORTED)
            .is_some();
        let hashes = contents.notification(NotifyKind::SIGNATURE_HASH_ALGORITHMS);
        let hashes =
            signatures.then(|| hashes.map(|it| Hashes::read(&it.data)).unwrap_or_default());
        Self {
            detected,
            nat_detection,
            fragmentation,
            hashes,
        }
    }
}

/// To force encapsulation, the source hash is one that cannot match (section 2.23).
pub fn nat_detection(
    spis: &Pair<u64>,
    path: Path,
    force: bool,
    random: &mut dyn Random,
) -> [Payload; 2] {
    let mut source = crypto::nat_hash(spis, path.local);
    if force {
        random.fill(&mut source);
    }
    [
        Payload::notify(NotifyKind::NAT_DETECTION_SOURCE_IP, &source),
        Payload::notify(
            NotifyKind::NAT_DETECTION_DESTINATION_IP,
            &crypto::nat_hash(spis, path.remote),
        ),
    ]
}

pub fn signature_hashes() -> Payload {
    Payload::notify(
        NotifyKind::SIGNATURE_HASH_ALGORITHMS,
        &Hashes::announcement(),
    )
}

/// The results of IKE_SA_INIT.
pub struct Exchanged {
    pub suite: IkeSuite,
    pub spis: Pair<u64>,
    pub shared: Secret,
    pub nonces: Pair<Vec<u8>>,
    pub messages: Pair<Vec<u8>>,
    pub announced: Announced,
}

impl Handshake {
    pub fn new(exchanged: Exchanged, initiator: bool, now: Time) -> Self {
        let Exchanged {
            suite,
            spis,
            shared,
            nonces,
            messages,
            announced,
        } = exchanged;
        let both = nonces.borrowed();
        let skeyseed = suite.prf.skeyseed(&both, &shared);
        let (mut sa, sk_p) = IkeSa::new(
            suite,
            spis,
            initiator,
            &skeyseed,
            &both,
            Phase::Authenticating,
            now,
        );
        sa.fragmentation = announced.fragmentation;
        Self {
            sa,
            detected: announced.detected,
            hashes: announced.hashes.unwrap_or_default(),
            sk_p,
            nonces,
            messages,
            intermediate: Vec::new(),
            earlier: None,
        }
    }

    /// What the AUTH of the initiator or of the responder covers.
    pub fn signed_octets(&self, of_initiator: bool, id: &Id) -> Vec<u8> {
        let (message, nonce, sk_p) = match of_initiator {
            true => (
                &self.messages.initiator,
                &self.nonces.responder,
                &self.sk_p.initiator,
            ),
            false => (
                &self.messages.responder,
                &self.nonces.initiator,
                &self.sk_p.responder,
            ),
        };
        (self.sa.suite.prf).signed_octets(message, nonce, sk_p, &id.body(), &self.intermediate)
    }
}
