//! The working types as records of format 1. What that has no field for is left out.

use super::*;
use crate::crypto::{self, SaKeys, Secret};
use crate::ike::sa;
use crate::ike::state::Saved;
use crate::ike::tunnel::{self, Standing};

/// Whether the record would mean the same when it is read again. That an SA is a hybrid one matters
/// only until it has its keys.
pub fn can_hold(saved: Saved<'_>) -> bool {
    let has_id = |it: &ike::Identity| !matches!(it, ike::Identity::KeyId(_));
    let has_ciphers = |list: &[Cipher]| list.iter().all(|it| CIPHERS.contains(it));
    let has_scope = |it: &sa::Scope| {
        it.selectors.is_one_pair() && it.whole.interface.is_none() && it.whole.ports.is_all()
    };
    match saved {
        Saved::Peer(key, settings) => {
            !settings.signatures
                && key.local_id.iter().chain([&key.remote_id]).all(has_id)
                && settings
                    .proposals
                    .iter()
                    .all(|it| has_ciphers(&it.ciphers) && it.kems.is_empty())
        }
        Saved::Tunnel(it) => {
            !it.is_bundle()
                && it.routing.is_default()
                && it.subnets.ports.is_all()
                && it.settings.mode.is_tunnel()
                && it.names.iter().all(|name| ORIGINS.contains(&name.origin))
                && (it.settings.proposals.iter())
                    .all(|it| has_ciphers(&it.ciphers) && it.kems.is_empty())
        }
        Saved::Session(it) if it.certified.is_some() => false,
        Saved::Session(it) => it.sas.iter().all(|sa| {
            let has_purpose = |it: &sa::Purpose| {
                !matches!(it, sa::Purpose::Auth(auth) if !auth.intermediate.is_empty())
                    && it.follow_up().is_none()
                    && it.child().is_none_or(|it| has_scope(&it.scope))
            };
            has_ciphers(&[sa.suite.protection.cipher()])
                && sa.promise.is_none()
                && sa
                    .request
                    .as_ref()
                    .is_none_or(|it| has_purpose(&it.purpose))
        }),
        Saved::Child(it) => {
            it.mode.is_tunnel()
                && has_scope(&it.scope)
                && has_ciphers(&[it.suite.protection.cipher()])
        }
    }
}

pub fn encode(saved: Saved<'_>) -> Secret {
    match saved {
        Saved::Peer(key, settings) => to_bytes(&peer(key, settings)),
        Saved::Tunnel(it) => to_bytes(&tunnel(it)),
        Saved::Session(it) => to_bytes(&session(it)),
        Saved::Child(it) => to_bytes(&child(it)),
    }
}

/// Sizes the buffer first, since growing it would leave copies of keys behind.
#[expect(
    clippy::expect_used,
    reason = "no input can make plain data fail to encode"
)]
fn to_bytes(record: &impl Serialize) -> Secret {
    let len = postcard::serialized_size(record).expect("records encode");
    let mut bytes = vec![0; len];
    postcard::to_slice(record, &mut bytes).expect("the buffer fits");
    bytes.into()
}

/// What is not in the table gets a position that no reader takes.
fn position<T: PartialEq>(table: &[T], value: T) -> u8 {
    table.iter().take_while(|it| **it != value).count() as u8
}

fn positions<T: PartialEq + Copy>(table: &[T], values: &[T]) -> Vec<u8> {
    values.iter().map(|it| position(table, *it)).collect()
}

fn protection(it: crypto::Protection) -> Protection {
    (
        position(CIPHERS, it.cipher()),
        it.integrity().map(|it| position(INTEGRITIES, it)),
    )
}

fn identity(it: &ike::Identity) -> Identity<'_> {
    match it {
        ike::Identity::Address(address) => Identity::Address(*address),
        ike::Identity::Name(name) => Identity::Name(name),
        ike::Identity::Email(name) => Identity::Email(name),
        // `can_hold` keeps this from being saved.
        ike::Identity::KeyId(_) | ike::Identity::Dn(_) => Identity::Name(""),
    }
}

fn keys(it: &SaKeys) -> Keys<'_> {
    (it.cipher.expose(), it.integrity.expose())
}

fn private_key(it: &crypto::PrivateKey) -> PrivateKey<'_> {
    (position(GROUPS, it.group()), it.scalar().expose())
}

fn scope(it: &sa::Scope) -> Scope {
    [it.whole, it.selectors.first_pair()].map(|it| (it.local, it.remote))
}

fn messages(all: &[Vec<u8>]) -> Vec<&[u8]> {
    all.iter().map(Vec::as_slice).collect()
}

fn peer<'a>(key: &'a ike::PeerKey, settings: &ike::IkeSettings) -> Peer<'a> {
    let proposal = |it: &ike::IkeProposal| {
        [
            positions(CIPHERS, &it.ciphers),
            positions(INTEGRITIES, &it.integrities),
            positions(PRFS, &it.prfs),
            positions(GROUPS, &it.groups),
        ]
    };
    Peer {
        remote_id: identity(&key.remote_id),
        local_id: key.local_id.as_ref().map(identity),
        local: key.local,
        remote: match &key.remote {
            ike::Host::Any => Host::Any,
            ike::Host::Address(address) => Host::Address(*address),
            ike::Host::Name(name) => Host::Name(name),
        },
        transport: settings.transport(),
        proposals: settings.proposals.iter().map(proposal).collect(),
        lifetime: settings.lifetime,
        dpd_delay: settings.dpd_delay,
    }
}

fn tunnel(it: &tunnel::Tunnel) -> Tunnel<'_> {
    let proposal = |it: &ike::EspProposal| {
        let groups = it.groups.iter().map(|it| it.map(|it| position(GROUPS, it)));
        (
            positions(CIPHERS, &it.ciphers),
            positions(INTEGRITIES, &it.integrities),
            groups.collect(),
            it.esn.clone(),
        )
    };
    let names = it.names.iter();
    Tunnel {
        subnets: (it.subnets.local, it.subnets.remote),
        reqid: it.reqid.0,
        names: names
            .map(|it| (&*it.text, position(ORIGINS, it.origin), it.digest))
            .collect(),
        proposals: it.settings.proposals.iter().map(proposal).collect(),
        lifetime: it.settings.lifetime,
        rekey_packets: it.settings.rekey_packets,
        gateways: it.gateways.map(|it| (it.local, it.remote)),
        routed: it.routed,
        keep_up: it.keep_up,
        down: it.down,
        deleted_at: match it.standing {
            Standing::Named => None,
            Standing::Replaced => Some(NEVER),
            Standing::Deleted { until } => Some(until.0),
        },
    }
}

fn session(it: &sa::Session) -> Session<'_> {
    let (detected, outdated) = (it.detected, it.outdated);
    Session {
        id: it.id.0,
        sas: it.sas.iter().map(ike_sa).collect(),
        path: (it.path.local, it.path.remote),
        peer_is_ikeep: detected.software.is_ikeep(),
        nat: [detected.local_nat, detected.remote_nat, detected.forced],
        local_id: identity(&it.local_id),
        initiator: it.initiator,
        authenticated: it.authenticated.0,
        generation: it.generation,
        fingerprint: (it.fingerprint.salt, it.fingerprint.digest.expose()),
        transport: it.transport,
        outdated: (
            outdated.psk,
            outdated.settings,
            outdated.failing,
            outdated.since.map(|it| it.0),
        ),
        rekey_now: it.rekey_now,
        abandoned: it.abandoned.iter().map(|spi| spi.0).collect(),
        unconfirmed: it.unconfirmed.map(|spi| spi.0),
    }
}

fn ike_sa(it: &sa::IkeSa) -> IkeSa<'_> {
    let suite = it.suite;
    IkeSa {
        spis: (it.spis.initiator, it.spis.responder),
        initiator: it.initiator,
        suite: (
            protection(suite.protection),
            position(PRFS, suite.prf),
            position(GROUPS, suite.group),
        ),
        sk_d: it.sk_d.expose(),
        keys: (keys(&it.ours), keys(&it.theirs)),
        fragmentation: it.fragmentation,
        created: it.created.0,
        phase: match it.phase {
            sa::Phase::Authenticating => Phase::Authenticating,
            sa::Phase::Current => Phase::Current,
            sa::Phase::Rival => Phase::Rival,
            sa::Phase::Retiring { ours, until } => Phase::Retiring(ours, until.0),
            sa::Phase::Closed { until } => Phase::Closed(until.0),
        },
        next_id: it.next_id.0,
        request: (it.request.as_ref())
            .map(|it| (it.id.0, messages(&it.messages), purpose(&it.purpose))),
        expected_id: it.expected_id.0,
        response: messages(&it.response),
    }
}

fn purpose(it: &sa::Purpose) -> Purpose<'_> {
    match it {
        sa::Purpose::Auth(it) => {
            let signed = [
                &it.peer_init,
                it.peer_sk_p.expose(),
                &it.nonces.initiator,
                &it.nonces.responder,
            ];
            Purpose::Auth(signed, child_request(&it.child))
        }
        sa::Purpose::Child(it) => Purpose::Child(child_request(it)),
        sa::Purpose::RekeyIke(it) => {
            let rival = it.rival.as_ref().map(|it| (it.spi.0, &it.lowest_nonce[..]));
            Purpose::RekeyIke(it.spi.0, &it.nonce, private_key(&it.key), rival)
        }
        sa::Purpose::Probe => Purpose::Probe,
        sa::Purpose::DeleteChildren(spis) => {
            Purpose::DeleteChildren(spis.iter().map(|spi| spi.0).collect())
        }
        sa::Purpose::DeleteIke => Purpose::DeleteIke,
        sa::Purpose::CrossCheck(spi) => Purpose::CrossCheck(spi.0),
    }
}

fn child_request(it: &sa::ChildRequest) -> ChildRequest<'_> {
    ChildRequest {
        scope: scope(&it.scope),
        inbound_spi: it.inbound_spi.0,
        nonce: &it.nonce,
        key: it.key.as_ref().map(private_key),
        replaces: it.replaces.map(|spi| spi.0),
        rival: it.rival.as_ref().map(|it| (it.spi.0, &it.lowest_nonce[..])),
    }
}

fn esp_sa(it: &sa::EspSa) -> EspSa<'_> {
    match it {
        sa::EspSa::Held(it) => EspSa::Held(keys(it)),
        sa::EspSa::Installing(it) => EspSa::Installing(keys(it)),
        sa::EspSa::Installed => EspSa::Installed,
        sa::EspSa::Gone => EspSa::Gone,
    }
}

fn child(it: &sa::ChildSa) -> Child<'_> {
    let suite = it.suite;
    Child {
        spis: (it.inbound_spi.0, it.outbound_spi.0),
        session: it.session.0,
        scope: scope(&it.scope),
        reqid: it.reqid.0,
        suite: (
            protection(suite.protection),
            suite.group.map(|it| position(GROUPS, it)),
            suite.esn,
        ),
        path: (it.path.local, it.path.remote),
        encapsulated: it.encapsulated,
        created: it.created.0,
        lifetime: it.lifetime,
        rekey_packets: it.rekey_packets,
        inbound: esp_sa(&it.inbound),
        outbound: esp_sa(&it.outbound),
        state: match it.state {
            sa::ChildState::Active => ChildState::Active,
            sa::ChildState::Superseded { until } => ChildState::Superseded(until.0),
            sa::ChildState::Closing => ChildState::Closing,
            sa::ChildState::Closed { until } => ChildState::Closed(until.0),
        },
        confirmed: it.confirmed,
        redundant: it.redundant,
        rekey_now: it.rekey_now,
    }
}
