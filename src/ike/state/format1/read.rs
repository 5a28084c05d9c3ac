//! Records of format 1 as the working types. A function gives `None` for a record that is malformed.

use std::collections::BTreeMap;

use super::*;
use crate::crypto::{self, Pair, SaKeys};
use crate::ike::quirks::Software;
use crate::ike::state::{CHILD, Loaded, PEER, SESSION, TUNNEL, of_kind};
use crate::ike::timers::Resend;
use crate::ike::tunnel::{self, Standing};
use crate::ike::{Journal, Rejected, Reqid, Subnets, Time, TunnelId, sa};
use crate::wire::{EspSpi, IkeSpi, MessageId};

/// Format 1 names a tunnel by its subnets, so the tunnels are numbered as they are read.
type Numbers = BTreeMap<Subnets, TunnelId>;

pub fn load(journal: &Journal) -> Result<Loaded, Rejected> {
    let read = || {
        let (key, settings) = peer(records(journal, PEER)?.pop()?)?;
        let mut tunnels: Vec<Tunnel<'_>> = records(journal, TUNNEL)?;
        tunnels.sort_by_key(|it| it.subnets);
        let numbers: Numbers = (tunnels.iter().map(|it| subnets(it.subnets)))
            .zip((1..).map(TunnelId))
            .collect();
        (numbers.len() == tunnels.len()).then_some(())?;
        Some(Loaded {
            key,
            settings,
            tunnels: all(tunnels, |it| tunnel(it, &numbers).map(Box::new))?,
            sessions: all(records(journal, SESSION)?, |it| {
                session(it, &numbers).map(Box::new)
            })?,
            children: all(records(journal, CHILD)?, |it| {
                child(it, &numbers).map(Box::new)
            })?,
            unknown: Default::default(),
        })
    };
    read().ok_or(Rejected::Malformed)
}

fn records<'a, R: Deserialize<'a>>(journal: &'a Journal, kind: u64) -> Option<Vec<R>> {
    let record = |(_, bytes)| postcard::from_bytes_exact(bytes).ok();
    of_kind(journal, kind).map(record).collect()
}

fn all<R, T>(records: Vec<R>, read: impl Fn(R) -> Option<T>) -> Option<Vec<T>> {
    let mut all: Vec<T> = records.into_iter().map(read).collect::<Option<_>>()?;
    all.shrink_to_fit();
    Some(all)
}

fn at<T: Copy>(table: &[T], position: u8) -> Option<T> {
    table.get(usize::from(position)).copied()
}

fn each_at<T: Copy>(table: &[T], positions: Vec<u8>) -> Option<Vec<T>> {
    all(positions, |it| at(table, it))
}

fn optional<R, T>(record: Option<R>, read: impl FnOnce(R) -> Option<T>) -> Option<Option<T>> {
    record.map_or(Some(None), |it| read(it).map(Some))
}

fn protection((cipher, integrity): Protection) -> Option<crypto::Protection> {
    crypto::Protection::new(
        at(CIPHERS, cipher)?,
        optional(integrity, |it| at(INTEGRITIES, it))?,
    )
}

fn identity(it: Identity<'_>) -> ike::Identity {
    match it {
        Identity::Address(address) => ike::Identity::Address(address),
        Identity::Name(name) => ike::Identity::Name(name.into()),
        Identity::Email(name) => ike::Identity::Email(name.into()),
    }
}

fn subnets((local, remote): Both<IpNet>) -> Subnets {
    Subnets::new(local, remote)
}

fn path((local, remote): Both<SocketAddr>) -> ike::Path {
    ike::Path { local, remote }
}

fn keys((cipher, integrity): Keys<'_>) -> SaKeys {
    SaKeys {
        cipher: cipher.into(),
        integrity: integrity.into(),
    }
}

fn private_key((group, scalar): PrivateKey<'_>) -> Option<crypto::PrivateKey> {
    Some(crypto::PrivateKey::from_scalar(
        at(GROUPS, group)?,
        scalar.into(),
    ))
}

fn scope(it: Scope, numbers: &Numbers) -> sa::Scope {
    let [whole, subnets] = it.map(subnets);
    // A closed child or a request can outlast its tunnel. No tunnel has the number 0.
    let tunnel = numbers.get(&whole).copied().unwrap_or(TunnelId(0));
    sa::Scope {
        tunnel,
        whole,
        selectors: subnets.into(),
    }
}

fn messages(all: Vec<&[u8]>) -> Vec<Vec<u8>> {
    all.iter().map(|it| it.to_vec()).collect()
}

fn rival<Number, Spi>(
    it: Option<(Number, &[u8])>,
    spi: fn(Number) -> Spi,
) -> Option<sa::Rival<Spi>> {
    it.map(|(number, nonce)| sa::Rival {
        spi: spi(number),
        lowest_nonce: nonce.to_vec(),
    })
}

fn peer(it: Peer<'_>) -> Option<(ike::PeerKey, ike::IkeSettings)> {
    let key = ike::PeerKey {
        remote_id: identity(it.remote_id),
        local_id: it.local_id.map(identity),
        local: it.local,
        remote: match it.remote {
            Host::Any => ike::Host::Any,
            Host::Address(address) => ike::Host::Address(address),
            Host::Name(name) => ike::Host::Name(name.into()),
        },
    };
    let proposal = |[ciphers, integrities, prfs, groups]: IkeProposal| {
        Some(ike::IkeProposal {
            ciphers: each_at(CIPHERS, ciphers)?,
            integrities: each_at(INTEGRITIES, integrities)?,
            prfs: each_at(PRFS, prfs)?,
            groups: each_at(GROUPS, groups)?,
            kems: Vec::new(),
        })
    };
    let (local_port, remote_port, force_encapsulation) = it.transport;
    let settings = ike::IkeSettings {
        local_port,
        remote_port,
        force_encapsulation,
        proposals: all(it.proposals, proposal)?,
        lifetime: it.lifetime,
        dpd_delay: it.dpd_delay,
        signatures: false,
    };
    Some((key, settings))
}

fn tunnel(it: Tunnel<'_>, numbers: &Numbers) -> Option<tunnel::Tunnel> {
    let name = |(text, origin, digest): (&str, _, _)| {
        Some(tunnel::Name {
            text: text.into(),
            origin: at(ORIGINS, origin)?,
            digest,
            added: false,
        })
    };
    let proposal = |(ciphers, integrities, groups, esn): EspProposal| {
        Some(ike::EspProposal {
            ciphers: each_at(CIPHERS, ciphers)?,
            integrities: each_at(INTEGRITIES, integrities)?,
            groups: all(groups, |it| optional(it, |it| at(GROUPS, it)))?,
            esn,
            kems: Vec::new(),
        })
    };
    Some(tunnel::Tunnel {
        id: *numbers.get(&subnets(it.subnets))?,
        subnets: subnets(it.subnets),
        routing: Default::default(),
        bundle: None,
        reqid: Reqid(it.reqid),
        names: all(it.names, name)?,
        settings: ike::ChildSettings {
            proposals: all(it.proposals, proposal)?,
            lifetime: it.lifetime,
            rekey_packets: it.rekey_packets,
            mode: ike::EspMode::Tunnel,
        },
        gateways: it
            .gateways
            .map(|(local, remote)| ike::Gateways { local, remote }),
        routed: it.routed,
        keep_up: it.keep_up,
        down: it.down,
        standing: match it.deleted_at {
            None => Standing::Named,
            Some(NEVER) => Standing::Replaced,
            Some(until) => Standing::Deleted { until: Time(until) },
        },
        unsaved: Default::default(),
    })
}

fn session(it: Session<'_>, numbers: &Numbers) -> Option<sa::Session> {
    let [local_nat, remote_nat, forced] = it.nat;
    let (psk, settings, failing, since) = it.outdated;
    Some(sa::Session {
        id: sa::SessionId(it.id),
        sas: all(it.sas, |it| ike_sa(it, numbers))?,
        path: path(it.path),
        detected: sa::Detected {
            software: if it.peer_is_ikeep {
                Software::Ikeep
            } else {
                Software::MaybeLibreswan
            },
            local_nat,
            remote_nat,
            forced,
        },
        local_id: identity(it.local_id),
        initiator: it.initiator,
        authenticated: Time(it.authenticated),
        generation: it.generation,
        fingerprint: sa::Fingerprint {
            salt: it.fingerprint.0,
            digest: it.fingerprint.1.into(),
        },
        transport: it.transport,
        outdated: sa::Outdated {
            psk,
            settings,
            failing,
            since: since.map(Time),
            certificate: false,
        },
        rekey_now: it.rekey_now,
        abandoned: it.abandoned.into_iter().map(EspSpi).collect(),
        unconfirmed: it.unconfirmed.map(EspSpi),
        liveness: Default::default(),
        pending: Default::default(),
        certified: None,
    })
}

fn ike_sa(it: IkeSa<'_>, numbers: &Numbers) -> Option<sa::IkeSa> {
    let request = |(id, sent, why)| {
        Some(sa::Request {
            id: MessageId(id),
            messages: messages(sent),
            purpose: purpose(why, numbers)?,
            resend: Resend::resumed(),
        })
    };
    Some(sa::IkeSa {
        spis: Pair {
            initiator: it.spis.0,
            responder: it.spis.1,
        },
        initiator: it.initiator,
        suite: crypto::IkeSuite {
            protection: protection(it.suite.0)?,
            prf: at(PRFS, it.suite.1)?,
            group: at(GROUPS, it.suite.2)?,
            kem: None,
        },
        sk_d: it.sk_d.into(),
        ours: keys(it.keys.0),
        theirs: keys(it.keys.1),
        fragmentation: it.fragmentation,
        created: Time(it.created),
        phase: match it.phase {
            Phase::Authenticating => sa::Phase::Authenticating,
            Phase::Current => sa::Phase::Current,
            Phase::Rival => sa::Phase::Rival,
            Phase::Retiring(ours, until) => sa::Phase::Retiring {
                ours,
                until: Time(until),
            },
            Phase::Closed(until) => sa::Phase::Closed { until: Time(until) },
        },
        next_id: MessageId(it.next_id),
        request: optional(it.request, request)?.map(Box::new),
        expected_id: MessageId(it.expected_id),
        response: messages(it.response),
        pieces: Default::default(),
        promise: None,
    })
}

fn purpose(it: Purpose<'_>, numbers: &Numbers) -> Option<sa::Purpose> {
    Some(match it {
        Purpose::Auth([peer_init, peer_sk_p, initiator, responder], child) => {
            sa::Purpose::Auth(Box::new(sa::AuthRequest {
                peer_init: peer_init.to_vec(),
                peer_sk_p: peer_sk_p.into(),
                nonces: Pair {
                    initiator: initiator.to_vec(),
                    responder: responder.to_vec(),
                },
                child: child_request(child, numbers)?,
                intermediate: Vec::new(),
            }))
        }
        Purpose::Child(it) => sa::Purpose::Child(Box::new(child_request(it, numbers)?)),
        Purpose::RekeyIke(spi, nonce, key, crossed) => {
            sa::Purpose::RekeyIke(Box::new(sa::IkeRekeyRequest {
                spi: IkeSpi(spi),
                nonce: nonce.to_vec(),
                key: private_key(key)?,
                rival: rival(crossed, IkeSpi),
                follow_up: None,
            }))
        }
        Purpose::Probe => sa::Purpose::Probe,
        Purpose::DeleteChildren(spis) => {
            sa::Purpose::DeleteChildren(spis.into_iter().map(EspSpi).collect())
        }
        Purpose::DeleteIke => sa::Purpose::DeleteIke,
        Purpose::CrossCheck(spi) => sa::Purpose::CrossCheck(EspSpi(spi)),
    })
}

fn child_request(it: ChildRequest<'_>, numbers: &Numbers) -> Option<sa::ChildRequest> {
    Some(sa::ChildRequest {
        scope: scope(it.scope, numbers),
        inbound_spi: EspSpi(it.inbound_spi),
        nonce: it.nonce.to_vec(),
        key: optional(it.key, private_key)?,
        replaces: it.replaces.map(EspSpi),
        conclusive: false,
        rival: rival(it.rival, EspSpi),
        follow_up: None,
    })
}

fn esp_sa(it: EspSa<'_>) -> sa::EspSa {
    match it {
        EspSa::Held(it) => sa::EspSa::Held(keys(it)),
        EspSa::Installing(it) => sa::EspSa::Installing(keys(it)),
        EspSa::Installed => sa::EspSa::Installed,
        EspSa::Gone => sa::EspSa::Gone,
    }
}

fn child(it: Child<'_>, numbers: &Numbers) -> Option<sa::ChildSa> {
    Some(sa::ChildSa {
        inbound_spi: EspSpi(it.spis.0),
        outbound_spi: EspSpi(it.spis.1),
        session: sa::SessionId(it.session),
        scope: scope(it.scope, numbers),
        reqid: Reqid(it.reqid),
        mode: ike::EspMode::Tunnel,
        suite: crypto::EspSuite {
            protection: protection(it.suite.0)?,
            group: optional(it.suite.1, |it| at(GROUPS, it))?,
            esn: it.suite.2,
            kem: None,
        },
        path: path(it.path),
        encapsulated: it.encapsulated,
        created: Time(it.created),
        lifetime: it.lifetime,
        rekey_packets: it.rekey_packets,
        inbound: esp_sa(it.inbound),
        outbound: esp_sa(it.outbound),
        state: match it.state {
            ChildState::Active => sa::ChildState::Active,
            ChildState::Superseded(until) => sa::ChildState::Superseded { until: Time(until) },
            ChildState::Closing => sa::ChildState::Closing,
            ChildState::Closed(until) => sa::ChildState::Closed { until: Time(until) },
        },
        confirmed: it.confirmed,
        redundant: it.redundant,
        rekey_now: it.rekey_now,
        meter: Default::default(),
    })
}
