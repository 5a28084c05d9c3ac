//! The working types as records of format 2. `read` is its mirror.

use std::time::Duration;

use minicbor::bytes::ByteSlice;

use super::algorithms::{write_esp_proposal, write_esp_suite, write_ike_proposal, write_ike_suite};
use super::few::Few;
use super::records as r;
use crate::crypto::{Algorithm, Plaintext, PrivateKey, SaKeys};
use crate::ike::message::Contents;
use crate::ike::quirks::Software;
use crate::ike::sa::{
    ChildRequest, ChildSa, ChildState, EspSa, FollowUp, IkeSa, Phase, Purpose, Scope, Session,
};
use crate::ike::tunnel::{Name, Standing, Tunnel};
use crate::ike::{Host, Identity, IkeSettings, Origin, Path, PeerKey, Selectors};

fn bytes(it: &[u8]) -> &ByteSlice {
    it.into()
}

fn messages(all: &[Vec<u8>]) -> Few<&ByteSlice> {
    Few::of(all, |it| bytes(it))
}

fn millis(span: Duration) -> u64 {
    span.as_millis().try_into().unwrap_or(u64::MAX)
}

fn identity(it: &Identity) -> r::Identity<'_> {
    match it {
        Identity::Address(address) => r::Identity::Address((*address).into()),
        Identity::Name(name) => r::Identity::Name(name),
        Identity::Email(name) => r::Identity::Email(name),
        Identity::Dn(name) => r::Identity::Dn(name),
        Identity::KeyId(id) => r::Identity::KeyId(bytes(id)),
    }
}

fn transport(
    (local_port, remote_port, force_encapsulation): (Option<u16>, Option<u16>, bool),
) -> r::Transport {
    r::Transport {
        local_port,
        remote_port,
        force_encapsulation,
    }
}

fn path(it: Path) -> r::Path {
    (it.local.into(), it.remote.into())
}

fn selectors(it: &Selectors) -> r::Selectors {
    let ports = it.first_pair().ports;
    r::Selectors {
        ports: (!ports.is_all()).then_some((ports.protocol, ports.local, ports.remote)),
        local: Few::of(it.local(), Into::into),
        remote: Few::of(it.remote(), Into::into),
        interface: it.first_pair().interface.map(|it| it.0),
    }
}

fn scope(it: &Scope) -> r::Scope {
    r::Scope {
        tunnel: it.tunnel.0,
        selectors: selectors(&it.selectors),
        narrowed_from: (!it.is_whole()).then(|| selectors(&it.whole.into())),
    }
}

fn keys(it: &SaKeys) -> r::Keys<'_> {
    r::Keys {
        cipher: bytes(it.cipher.expose()),
        integrity: bytes(it.integrity.expose()),
    }
}

fn private_key(it: &PrivateKey) -> r::PrivateKey<'_> {
    (it.group().id(), bytes(it.scalar().expose()))
}

fn payloads(it: &Contents) -> r::Payloads {
    let Plaintext { first, bytes, .. } = Plaintext::of(&it.0);
    (first, bytes.into())
}

fn follow_up(it: &FollowUp) -> Box<r::FollowUp<'_>> {
    let key = (it.key.kem.id(), bytes(it.key.private.expose()));
    Box::new((payloads(&it.response), key))
}

pub fn peer<'a>(key: &'a PeerKey, settings: &IkeSettings) -> r::Peer<'a> {
    r::Peer {
        remote_id: identity(&key.remote_id),
        local_id: key.local_id.as_ref().map(identity),
        local_address: key.local.map(Into::into),
        remote_address: key.remote.address().map(Into::into),
        remote_name: match &key.remote {
            Host::Name(name) => Some(name),
            Host::Any | Host::Address(_) => None,
        },
        transport: transport(settings.transport()),
        proposals: settings.proposals.iter().map(write_ike_proposal).collect(),
        lifetime: millis(settings.lifetime),
        dpd_delay: millis(settings.dpd_delay),
        signatures: settings.signatures.then_some(true),
    }
}

fn name(it: &Name) -> r::Name<'_> {
    r::Name {
        text: &it.text,
        origin: match it.origin {
            Origin::Whack => r::Origin::Whack,
            Origin::Config => r::Origin::Config,
            Origin::Section => r::Origin::Section,
            Origin::RoutedSection => r::Origin::RoutedSection,
        },
        digest: it.digest,
    }
}

pub fn tunnel(it: &Tunnel) -> r::Tunnel<'_> {
    let (routing, interface) = (&it.routing, it.routing.interface.as_deref());
    r::Tunnel {
        id: it.id.0,
        selectors: selectors(&it.scope().selectors),
        members: (it.bundle.as_ref()).map(|it| it.members.iter().map(|id| id.0).collect()),
        interface: interface.map(|it| &*it.name),
        mtu: interface.and_then(|it| it.mtu),
        exempt: (!routing.exempt.is_empty()).then(|| Few::of(&routing.exempt, Into::into)),
        priority: Some(routing.priority).filter(|it| *it != 0),
        reqid: it.reqid.0,
        names: Few::of(&it.names, name),
        proposals: it
            .settings
            .proposals
            .iter()
            .map(write_esp_proposal)
            .collect(),
        lifetime: millis(it.settings.lifetime),
        rekey_packets: it.settings.rekey_packets,
        transport_mode: (!it.settings.mode.is_tunnel()).then_some(true),
        gateways: it.gateways.map(|it| (it.local.into(), it.remote.into())),
        routed: it.routed,
        keep_up: it.keep_up,
        down: it.down,
        standing: match it.standing {
            Standing::Named => r::Standing::Named,
            Standing::Replaced => r::Standing::Replaced,
            Standing::Deleted { until } => r::Standing::Deleted { until: until.0 },
        },
    }
}

pub fn session(it: &Session) -> r::Session<'_> {
    r::Session {
        id: it.id.0,
        ike_sas: Few::of(&it.sas, ike_sa),
        path: path(it.path),
        peer_is_ikeep: it.detected.software.is_ikeep(),
        local_nat: it.detected.local_nat,
        remote_nat: it.detected.remote_nat,
        feigned_nat: it.detected.forced,
        local_id: identity(&it.local_id),
        initiator: it.initiator,
        authenticated: it.authenticated.0,
        generation: it.generation,
        psk_salt: it.fingerprint.salt,
        psk_digest: bytes(it.fingerprint.digest.expose()),
        transport: transport(it.transport),
        outdated: r::Outdated {
            psk: it.outdated.psk,
            settings: it.outdated.settings,
            failing: it.outdated.failing,
            since: it.outdated.since.map(|since| since.0),
        },
        rekey_now: it.rekey_now,
        abandoned_children: it.abandoned.iter().map(|spi| spi.0).collect(),
        unconfirmed_child: it.unconfirmed.map(|spi| spi.0),
        needs_no_quirks: (it.detected.software == Software::Other).then_some(true),
        certified: it.certified.as_ref().map(|certified| r::Certified {
            id: identity(&certified.id),
            chain: messages(&certified.chain),
            expires: certified.expires.0,
            distrusted: it.outdated.certificate,
        }),
    }
}

fn ike_sa(it: &IkeSa) -> r::IkeSa<'_> {
    r::IkeSa {
        initiator_spi: it.spis.initiator,
        responder_spi: it.spis.responder,
        initiator: it.initiator,
        suite: write_ike_suite(it.suite),
        sk_d: bytes(it.sk_d.expose()),
        our_keys: keys(&it.ours),
        their_keys: keys(&it.theirs),
        fragmentation: it.fragmentation,
        created: it.created.0,
        phase: match it.phase {
            Phase::Authenticating => r::Phase::Authenticating,
            Phase::Current => r::Phase::Current,
            Phase::Rival => r::Phase::Rival,
            Phase::Retiring { ours, until } => r::Phase::Retiring {
                ours,
                until: until.0,
            },
            Phase::Closed { until } => r::Phase::Closed { until: until.0 },
        },
        next_id: it.next_id.0,
        request: it.request.as_ref().map(|request| r::Request {
            id: request.id.0,
            messages: messages(&request.messages),
            purpose: purpose(&request.purpose),
        }),
        expected_id: it.expected_id.0,
        response: messages(&it.response),
        promise: it.promise.as_ref().map(|it| {
            Box::new(r::Promise {
                request: payloads(&it.request),
                answer: payloads(&it.answer),
                kem: it.kem.id(),
                shared: bytes(it.shared.expose()),
                since: it.since.0,
            })
        }),
    }
}

fn purpose(it: &Purpose) -> r::Purpose<'_> {
    match it {
        Purpose::Auth(it) => {
            let auth = r::AuthRequest {
                peer_init: bytes(&it.peer_init),
                peer_sk_p: bytes(it.peer_sk_p.expose()),
                initiator_nonce: bytes(&it.nonces.initiator),
                responder_nonce: bytes(&it.nonces.responder),
                intermediate: (!it.intermediate.is_empty()).then(|| bytes(&it.intermediate)),
            };
            r::Purpose::Auth(auth, child_request(&it.child))
        }
        Purpose::Child(it) => r::Purpose::Child(child_request(it)),
        Purpose::RekeyIke(it) => r::Purpose::RekeyIke(r::IkeRekeyRequest {
            spi: it.spi.0,
            nonce: bytes(&it.nonce),
            key: private_key(&it.key),
            rival: it
                .rival
                .as_ref()
                .map(|it| (it.spi.0, bytes(&it.lowest_nonce))),
            follow_up: it.follow_up.as_deref().map(follow_up),
        }),
        Purpose::Probe => r::Purpose::Probe,
        Purpose::DeleteChildren(spis) => {
            r::Purpose::DeleteChildren(spis.iter().map(|spi| spi.0).collect())
        }
        Purpose::DeleteIke => r::Purpose::DeleteIke,
        Purpose::CrossCheck(spi) => r::Purpose::CrossCheck(spi.0),
    }
}

fn child_request(it: &ChildRequest) -> r::ChildRequest<'_> {
    r::ChildRequest {
        scope: scope(&it.scope),
        inbound_spi: it.inbound_spi.0,
        nonce: bytes(&it.nonce),
        key: it.key.as_ref().map(private_key),
        replaces: it.replaces.map(|spi| spi.0),
        rival: it
            .rival
            .as_ref()
            .map(|it| (it.spi.0, bytes(&it.lowest_nonce))),
        follow_up: it.follow_up.as_deref().map(follow_up),
    }
}

fn esp_sa(it: &EspSa) -> r::EspSa<'_> {
    match it {
        EspSa::Held(it) => r::EspSa::Held(keys(it)),
        EspSa::Installing(it) => r::EspSa::Installing(keys(it)),
        EspSa::Installed => r::EspSa::Installed,
        EspSa::Gone => r::EspSa::Gone,
    }
}

pub fn child(it: &ChildSa) -> r::Child<'_> {
    r::Child {
        inbound_spi: it.inbound_spi.0,
        outbound_spi: it.outbound_spi.0,
        session: it.session.0,
        scope: scope(&it.scope),
        reqid: it.reqid.0,
        suite: write_esp_suite(it.suite),
        transport_mode: (!it.mode.is_tunnel()).then_some(true),
        path: path(it.path),
        encapsulated: it.encapsulated,
        created: it.created.0,
        lifetime: millis(it.lifetime),
        rekey_packets: it.rekey_packets,
        inbound: esp_sa(&it.inbound),
        outbound: esp_sa(&it.outbound),
        state: match it.state {
            ChildState::Active => r::ChildState::Active,
            ChildState::Superseded { until } => r::ChildState::Superseded { until: until.0 },
            ChildState::Closing => r::ChildState::Closing,
            ChildState::Closed { until } => r::ChildState::Closed { until: until.0 },
        },
        confirmed: it.confirmed,
        redundant: it.redundant,
        rekey_now: it.rekey_now,
    }
}
