//! Records of format 2 as the working types. What is not saved starts from its default.

use std::time::Duration;

use ipnet::IpNet;
use minicbor::bytes::ByteSlice;

use super::addresses::{Packed, Prefix};
use super::algorithms::{read_esp_proposal, read_esp_suite, read_ike_proposal, read_ike_suite};
use super::records as r;
use crate::crypto::{Algorithm, Group, Kem, KemKey, Pair, PrivateKey, SaKeys, Secret};
use crate::ike::message::Contents;
use crate::ike::quirks::Software;
use crate::ike::sa::{
    AuthRequest, ChildRequest, ChildSa, ChildState, Detected, EspSa, Fingerprint, FollowUp,
    IkeRekeyRequest, IkeSa, Outdated, Phase, Promise, Purpose, Request, Rival, Scope, Session,
    SessionId,
};
use crate::ike::timers::Resend;
use crate::ike::tunnel::{Bundle, Name, Standing, Tunnel};
use crate::ike::{
    Certified, ChildSettings, EspMode, Gateways, Host, Identity, IkeSettings, Interface,
    InterfaceId, Origin, Path, PeerKey, Ports, Rejected, Reqid, Routing, Selectors, Subnets, Time,
    TunnelId,
};
use crate::pki::{Flaw, WallTime};
use crate::wire::{self, EspSpi, IkeSpi, MessageId};

type Read<T> = Result<T, Rejected>;

fn all<R, T>(records: &[R], read: impl Fn(&R) -> Read<T>) -> Read<Vec<T>> {
    // Not by `collect`, which would reserve room for four.
    let mut all = Vec::with_capacity(records.len());
    for record in records {
        all.push(read(record)?);
    }
    Ok(all)
}

fn secret(it: &ByteSlice) -> Secret {
    Secret::from(&it[..])
}

fn messages(all: &[&ByteSlice]) -> Vec<Vec<u8>> {
    all.iter().map(|it| it.to_vec()).collect()
}

fn identity(it: r::Identity<'_>) -> Identity {
    match it {
        r::Identity::Address(address) => Identity::Address(address.0),
        r::Identity::Name(name) => Identity::Name(name.into()),
        r::Identity::Email(name) => Identity::Email(name.into()),
        r::Identity::Dn(name) => Identity::Dn(name.into()),
        r::Identity::KeyId(id) => Identity::KeyId(id[..].into()),
    }
}

fn path((local, remote): r::Path) -> Path {
    Path {
        local: local.into(),
        remote: remote.into(),
    }
}

fn prefix(&Packed(address, [length]): &Prefix) -> Read<IpNet> {
    IpNet::new(address, length).map_err(|_| Rejected::Malformed)
}

fn prefixes(it: &[Prefix]) -> Read<Vec<IpNet>> {
    it.iter().map(prefix).collect()
}

fn selectors(it: &r::Selectors) -> Read<Selectors> {
    let first = |list: &[Prefix]| prefix(list.first().ok_or(Rejected::Malformed)?);
    let (protocol, local, remote) = it.ports.unwrap_or_default();
    let pair = Subnets {
        local: first(&it.local)?,
        remote: first(&it.remote)?,
        interface: it.interface.map(InterfaceId),
        ports: Ports {
            protocol,
            local,
            remote,
        },
    };
    match (&*it.local, &*it.remote) {
        _ if !pair.ports.is_valid() => Err(Rejected::Malformed),
        ([_], [_]) => Ok(pair.into()),
        _ => Selectors::new(prefixes(&it.local)?, prefixes(&it.remote)?, pair)
            .ok_or(Rejected::Malformed),
    }
}

fn mode(transport: Option<bool>) -> EspMode {
    match transport {
        Some(true) => EspMode::Transport,
        _ => EspMode::Tunnel,
    }
}

fn scope(it: &r::Scope) -> Read<Scope> {
    let own = selectors(&it.selectors)?;
    let whole = it.narrowed_from.as_ref().map(selectors).transpose()?;
    Ok(Scope {
        tunnel: TunnelId(it.tunnel),
        whole: whole.as_ref().unwrap_or(&own).first_pair(),
        selectors: own,
    })
}

fn keys(it: &r::Keys<'_>) -> SaKeys {
    SaKeys {
        cipher: secret(it.cipher),
        integrity: secret(it.integrity),
    }
}

fn private_key((group, scalar): r::PrivateKey<'_>) -> Read<PrivateKey> {
    let group = Group::from_id(group).ok_or(Rejected::Malformed)?;
    Ok(PrivateKey::from_scalar(group, secret(scalar)))
}

fn payloads((first, bytes): &r::Payloads) -> Read<Contents> {
    (wire::parse_payloads(*first, bytes).map(Contents)).or(Err(Rejected::Malformed))
}

fn follow_up((response, (kem, private)): &r::FollowUp<'_>) -> Read<Box<FollowUp>> {
    Ok(Box::new(FollowUp {
        response: payloads(response)?,
        key: KemKey {
            kem: Kem::from_id(*kem).ok_or(Rejected::Malformed)?,
            private: secret(private),
        },
    }))
}

fn promise(it: &r::Promise<'_>) -> Read<Box<Promise>> {
    Ok(Box::new(Promise {
        request: payloads(&it.request)?,
        answer: payloads(&it.answer)?,
        kem: Kem::from_id(it.kem).ok_or(Rejected::Malformed)?,
        shared: secret(it.shared),
        since: Time(it.since),
    }))
}

fn rival<Number, Spi>(
    it: Option<(Number, &ByteSlice)>,
    spi: fn(Number) -> Spi,
) -> Option<Rival<Spi>> {
    it.map(|(number, nonce)| Rival {
        spi: spi(number),
        lowest_nonce: nonce.to_vec(),
    })
}

pub fn peer(it: r::Peer<'_>) -> Read<(PeerKey, IkeSettings)> {
    let by_name = it.remote_name.map(|name| Host::Name(name.into()));
    let key = PeerKey {
        remote_id: identity(it.remote_id),
        local_id: it.local_id.map(identity),
        local: it.local_address.map(|it| it.0),
        remote: it
            .remote_address
            .map(|it| Host::Address(it.0))
            .or(by_name)
            .unwrap_or(Host::Any),
    };
    let settings = IkeSettings {
        local_port: it.transport.local_port,
        remote_port: it.transport.remote_port,
        force_encapsulation: it.transport.force_encapsulation,
        proposals: all(&it.proposals, read_ike_proposal)?,
        lifetime: Duration::from_millis(it.lifetime),
        dpd_delay: Duration::from_millis(it.dpd_delay),
        signatures: it.signatures.unwrap_or_default(),
    };
    Ok((key, settings))
}

fn name(it: &r::Name<'_>) -> Name {
    Name {
        text: it.text.into(),
        origin: match it.origin {
            r::Origin::Whack => Origin::Whack,
            r::Origin::Config => Origin::Config,
            r::Origin::Section => Origin::Section,
            r::Origin::RoutedSection => Origin::RoutedSection,
        },
        digest: it.digest,
        added: false,
    }
}

pub fn tunnel(it: r::Tunnel<'_>) -> Read<Box<Tunnel>> {
    let (covered, mtu) = (selectors(&it.selectors)?, it.mtu);
    let routing = Routing {
        interface: it.interface.map(|name| {
            Box::new(Interface {
                name: name.into(),
                mtu,
            })
        }),
        exempt: it
            .exempt
            .as_deref()
            .map(prefixes)
            .transpose()?
            .unwrap_or_default()
            .into(),
        priority: it.priority.unwrap_or_default(),
    };
    let subnets = covered.first_pair();
    let is_sound = match it.members {
        Some(_) => it.names.is_empty(),
        None => covered.is_one_pair() && subnets.interface == routing.interface_id(),
    };
    is_sound.then_some(()).ok_or(Rejected::Malformed)?;
    Ok(Box::new(Tunnel {
        id: TunnelId(it.id),
        subnets,
        routing,
        bundle: (it.members)
            .map(|ids| Bundle::new(covered, ids.into_iter().map(TunnelId).collect())),
        reqid: Reqid(it.reqid),
        names: it.names.iter().map(name).collect(),
        settings: ChildSettings {
            proposals: all(&it.proposals, read_esp_proposal)?,
            lifetime: Duration::from_millis(it.lifetime),
            rekey_packets: it.rekey_packets,
            mode: mode(it.transport_mode),
        },
        gateways: it.gateways.map(|(local, remote)| Gateways {
            local: local.0,
            remote: remote.0,
        }),
        routed: it.routed,
        keep_up: it.keep_up,
        down: it.down,
        standing: match it.standing {
            r::Standing::Named => Standing::Named,
            r::Standing::Replaced => Standing::Replaced,
            r::Standing::Deleted { until } => Standing::Deleted { until: Time(until) },
        },
        unsaved: Default::default(),
    }))
}

pub fn session(it: r::Session<'_>) -> Read<Box<Session>> {
    let transport = it.transport;
    Ok(Box::new(Session {
        id: SessionId(it.id),
        sas: all(&it.ike_sas, ike_sa)?,
        path: path(it.path),
        detected: Detected {
            software: match (it.peer_is_ikeep, it.needs_no_quirks) {
                (true, _) => Software::Ikeep,
                (false, Some(true)) => Software::Other,
                (false, _) => Software::MaybeLibreswan,
            },
            local_nat: it.local_nat,
            remote_nat: it.remote_nat,
            forced: it.feigned_nat,
        },
        local_id: identity(it.local_id),
        initiator: it.initiator,
        authenticated: Time(it.authenticated),
        generation: it.generation,
        fingerprint: Fingerprint {
            salt: it.psk_salt,
            digest: secret(it.psk_digest),
        },
        transport: (
            transport.local_port,
            transport.remote_port,
            transport.force_encapsulation,
        ),
        outdated: Outdated {
            psk: it.outdated.psk,
            certificate: it.certified.as_ref().is_some_and(|it| it.distrusted),
            settings: it.outdated.settings,
            failing: it.outdated.failing,
            since: it.outdated.since.map(Time),
        },
        rekey_now: it.rekey_now,
        abandoned: it.abandoned_children.into_iter().map(EspSpi).collect(),
        unconfirmed: it.unconfirmed_child.map(EspSpi),
        certified: it.certified.map(|it| {
            Box::new(Certified {
                id: identity(it.id),
                chain: messages(&it.chain),
                expires: WallTime(it.expires),
                flaw: it.distrusted.then_some(Flaw::Distrusted),
            })
        }),
        liveness: Default::default(),
        pending: Default::default(),
    }))
}

fn ike_sa(it: &r::IkeSa<'_>) -> Read<IkeSa> {
    Ok(IkeSa {
        spis: Pair {
            initiator: it.initiator_spi,
            responder: it.responder_spi,
        },
        initiator: it.initiator,
        suite: read_ike_suite(&it.suite)?,
        sk_d: secret(it.sk_d),
        ours: keys(&it.our_keys),
        theirs: keys(&it.their_keys),
        fragmentation: it.fragmentation,
        created: Time(it.created),
        phase: match it.phase {
            r::Phase::Authenticating => Phase::Authenticating,
            r::Phase::Current => Phase::Current,
            r::Phase::Rival => Phase::Rival,
            r::Phase::Retiring { ours, until } => Phase::Retiring {
                ours,
                until: Time(until),
            },
            r::Phase::Closed { until } => Phase::Closed { until: Time(until) },
        },
        next_id: MessageId(it.next_id),
        request: it.request.as_ref().map(request).transpose()?.map(Box::new),
        expected_id: MessageId(it.expected_id),
        response: messages(&it.response),
        promise: it.promise.as_deref().map(promise).transpose()?,
        pieces: Default::default(),
    })
}

fn request(it: &r::Request<'_>) -> Read<Request> {
    let purpose = match &it.purpose {
        r::Purpose::Auth(auth, child) => Purpose::Auth(Box::new(AuthRequest {
            peer_init: auth.peer_init.to_vec(),
            peer_sk_p: secret(auth.peer_sk_p),
            nonces: Pair {
                initiator: auth.initiator_nonce.to_vec(),
                responder: auth.responder_nonce.to_vec(),
            },
            intermediate: auth.intermediate.map(|it| it.to_vec()).unwrap_or_default(),
            child: child_request(child)?,
        })),
        r::Purpose::Child(it) => Purpose::Child(Box::new(child_request(it)?)),
        r::Purpose::RekeyIke(it) => Purpose::RekeyIke(Box::new(IkeRekeyRequest {
            spi: IkeSpi(it.spi),
            nonce: it.nonce.to_vec(),
            key: private_key(it.key)?,
            rival: rival(it.rival, IkeSpi),
            follow_up: it.follow_up.as_deref().map(follow_up).transpose()?,
        })),
        r::Purpose::Probe => Purpose::Probe,
        r::Purpose::DeleteChildren(spis) => {
            Purpose::DeleteChildren(spis.iter().copied().map(EspSpi).collect())
        }
        r::Purpose::DeleteIke => Purpose::DeleteIke,
        r::Purpose::CrossCheck(spi) => Purpose::CrossCheck(EspSpi(*spi)),
    };
    Ok(Request {
        id: MessageId(it.id),
        messages: messages(&it.messages),
        purpose,
        resend: Resend::resumed(),
    })
}

fn child_request(it: &r::ChildRequest<'_>) -> Read<ChildRequest> {
    Ok(ChildRequest {
        scope: scope(&it.scope)?,
        inbound_spi: EspSpi(it.inbound_spi),
        nonce: it.nonce.to_vec(),
        key: it.key.map(private_key).transpose()?,
        replaces: it.replaces.map(EspSpi),
        conclusive: false,
        rival: rival(it.rival, EspSpi),
        follow_up: it.follow_up.as_deref().map(follow_up).transpose()?,
    })
}

fn esp_sa(it: r::EspSa<'_>) -> EspSa {
    match it {
        r::EspSa::Held(it) => EspSa::Held(keys(&it)),
        r::EspSa::Installing(it) => EspSa::Installing(keys(&it)),
        r::EspSa::Installed => EspSa::Installed,
        r::EspSa::Gone => EspSa::Gone,
    }
}

pub fn child(it: r::Child<'_>) -> Read<Box<ChildSa>> {
    Ok(Box::new(ChildSa {
        inbound_spi: EspSpi(it.inbound_spi),
        outbound_spi: EspSpi(it.outbound_spi),
        session: SessionId(it.session),
        scope: scope(&it.scope)?,
        reqid: Reqid(it.reqid),
        suite: read_esp_suite(&it.suite)?,
        mode: mode(it.transport_mode),
        path: path(it.path),
        encapsulated: it.encapsulated,
        created: Time(it.created),
        lifetime: Duration::from_millis(it.lifetime),
        rekey_packets: it.rekey_packets,
        inbound: esp_sa(it.inbound),
        outbound: esp_sa(it.outbound),
        state: match it.state {
            r::ChildState::Active => ChildState::Active,
            r::ChildState::Superseded { until } => ChildState::Superseded { until: Time(until) },
            r::ChildState::Closing => ChildState::Closing,
            r::ChildState::Closed { until } => ChildState::Closed { until: Time(until) },
        },
        confirmed: it.confirmed,
        redundant: it.redundant,
        rekey_now: it.rekey_now,
        meter: Default::default(),
    }))
}
