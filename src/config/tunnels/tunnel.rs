//! From a tunnel's settings to its connections.

use std::net::IpAddr;

use ipnet::IpNet;

use super::settings::Settings;
use super::value::Is;
use super::{KeyFile, PAIR_SEPARATOR, own_networks};
use crate::config::values;
use crate::ike::{
    ChildSettings, Connection, DEFAULT_DPD_DELAY, DEFAULT_LIFETIME, EspMode, Host, Identity,
    IkeSettings, Interface, Origin, PeerKey, Ports, Routing, Subnets,
};
use crate::pki::Credentials;

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Tunnel {
    pub name: String,
    pub peer: PeerKey,
    pub ike: IkeSettings,
    pub child: ChildSettings,
    pub pairs: Vec<Pair>,
    pub initiate: bool,
    pub key_file: KeyFile,
}

/// A connection's name, and the traffic that it is for.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Pair {
    pub name: String,
    pub subnets: Subnets,
    pub routing: Routing,
}

/// Settings that do not go together: the key to blame, if it is one alone, and why.
pub(super) struct Conflict(pub Option<&'static str>, pub String);

/// What the file may still have.
pub(super) struct Room {
    pub pairs: usize,
    pub exemptions: usize,
}

pub(super) fn conflict<T>(key: &'static str, why: impl Into<String>) -> Result<T, Conflict> {
    Err(Conflict(Some(key), why.into()))
}

impl Tunnel {
    /// The `credentials` give the IDs that the settings leave out.
    pub(super) fn new(
        name: &str,
        settings: Settings,
        (key_file, credentials): (KeyFile, Option<&Credentials>),
        room: &mut Room,
    ) -> Result<Self, Conflict> {
        let peer = peer(&settings, credentials)?;
        let can_call = peer.remote != Host::Any;
        let initiate = settings.initiate.as_ref().map_or(can_call, |Is(it)| *it);
        if initiate && !can_call {
            return conflict("initiate", "a peer of \"any\" has no address to call");
        }
        let routing = routing(&settings)?;
        let mode = settings.mode.as_ref().map(|Is(it)| *it).unwrap_or_default();
        let subnets = |key, list, (host_key, host): (_, Option<IpAddr>)| match (
            all(list),
            mode,
            &routing.interface,
        ) {
            (list, EspMode::Transport, _) if !list.is_empty() => conflict(
                key,
                "transport mode is between the two hosts, and has no subnets",
            ),
            (_, EspMode::Transport, _) => match host {
                Some(host) => Ok(vec![host.into()]),
                None => conflict(host_key, "transport mode requires an IP address here"),
            },
            (list, ..) if !list.is_empty() => Ok(list),
            (.., Some(_)) => Ok(vec![IpNet::default()]),
            (.., None) => conflict(
                key,
                "this setting is required without `interface`, and is missing",
            ),
        };
        let locals = subnets(
            "local_subnets",
            settings.local_subnets,
            ("local_address", peer.local),
        )?;
        let remotes = subnets(
            "remote_subnets",
            settings.remote_subnets,
            ("peer", peer.remote.address()),
        )?;
        let services = [settings.local_service, settings.remote_service];
        let [near, far] = services.map(|it| it.map(|Is(it)| it).unwrap_or_default());
        let ports = values::ports(near, far).map_err(|why| Conflict(None, why))?;
        check_lists(&locals, &remotes, room.pairs)?;
        let mut pairs = pairs(name, [&locals, &remotes], ports, &routing, room.pairs);
        let exempt = all(settings.exempt);
        own_networks::exempt_listed(&mut pairs, &exempt, room)?;
        let tunnel = Self {
            name: name.into(),
            peer,
            ike: IkeSettings {
                local_port: settings.local_port.map(|Is(it)| it.0),
                remote_port: settings.remote_port.map(|Is(it)| it.0),
                force_encapsulation: settings.force_encapsulation.is_some_and(|Is(it)| it),
                proposals: all(settings.ike_proposals),
                lifetime: settings
                    .ike_lifetime
                    .map_or(DEFAULT_LIFETIME, |Is(it)| it.0),
                dpd_delay: settings.dpd_delay.map_or(DEFAULT_DPD_DELAY, |Is(it)| it.0),
                signatures: credentials.is_some(),
            },
            child: ChildSettings {
                proposals: all(settings.esp_proposals),
                lifetime: settings
                    .esp_lifetime
                    .map_or(DEFAULT_LIFETIME, |Is(it)| it.0),
                rekey_packets: settings.rekey_packets.map(|Is(it)| it.get()),
                mode,
            },
            pairs,
            initiate,
            key_file,
        };
        // The engine's own check has the last word, so that the two never disagree.
        let checked = tunnel.connections().try_for_each(|it| it.check());
        checked.map_err(|why| Conflict(None, why.into()))?;
        Ok(tunnel)
    }

    pub fn connections(&self) -> impl Iterator<Item = Connection> {
        self.pairs.iter().map(|pair| Connection {
            name: pair.name.clone(),
            origin: Origin::Config,
            peer: self.peer.clone(),
            ike: self.ike.clone(),
            subnets: pair.subnets,
            child: self.child.clone(),
            routing: pair.routing.clone(),
        })
    }
}

fn all<T>(list: Vec<Is<T>>) -> Vec<T> {
    let mut list: Vec<_> = list.into_iter().map(|Is(it)| it).collect();
    list.shrink_to_fit();
    list
}

/// What all of the tunnel's pairs have in common.
fn routing(settings: &Settings) -> Result<Routing, Conflict> {
    let mtu = settings.mtu.as_ref().map(|Is(it)| it.0);
    let interface = (settings.interface.as_ref()).map(|Is(it)| {
        Box::new(Interface {
            name: it.0.clone(),
            mtu,
        })
    });
    match &interface {
        None if mtu.is_some() => conflict("mtu", "only a tunnel with an `interface` has one"),
        Some(_) if !settings.exempt.is_empty() => conflict(
            "exempt",
            "with an `interface`, the routes decide what stays out of the tunnel",
        ),
        _ => Ok(Routing {
            interface,
            exempt: Box::default(),
            priority: settings.priority.as_ref().map_or(0, |Is(it)| *it),
        }),
    }
}

/// Our ID must be one of our certificate's names, and is the first of them unless it is set.
fn local_id(
    settings: &Settings,
    credentials: Option<&Credentials>,
) -> Result<Option<Identity>, Conflict> {
    let id = settings.local_id.as_ref().map(|Is(id)| id.clone());
    let Some(own) = credentials.map(|it| &it.own.certificate) else {
        return Ok(id);
    };
    match id.or_else(|| Identity::all_in(own).next()) {
        None => conflict("cert_file", "the certificate has no name"),
        Some(id) if id.is_pattern() => conflict("local_id", "only `remote_id` can be a pattern"),
        Some(id) => match id.check_in(own) {
            Ok(()) => Ok(Some(id)),
            Err(flaw) => conflict("local_id", format!("the certificate {flaw}")),
        },
    }
}

fn peer(settings: &Settings, credentials: Option<&Credentials>) -> Result<PeerKey, Conflict> {
    let remote = settings.peer.0.clone();
    let local = settings.local_address.as_ref().map(|Is(it)| *it);
    if let (Some(local), Host::Address(remote)) = (local, &remote)
        && local.is_ipv4() != remote.is_ipv4()
    {
        return conflict("local_address", "it is of another IP version than the peer");
    }
    let pinned = credentials.map_or(&[][..], |it| it.trust.pinned());
    let remote_id = match (&settings.remote_id, &remote) {
        (Some(Is(id)), _) => id.clone(),
        (None, _) if let Some(id) = pinned.iter().flat_map(Identity::all_in).next() => id,
        (None, Host::Address(ip)) => Identity::Address(*ip),
        (None, Host::Name(name)) => Identity::Name(name.trim_end_matches('.').into()),
        (None, Host::Any) => return conflict("remote_id", "a peer of \"any\" requires it"),
    };
    if let Some(Err(flaw)) = pinned
        .iter()
        .map(|it| remote_id.check_in(it))
        .min_by_key(Result::is_err)
    {
        return conflict(
            "remote_id",
            format!("the certificate in `peer_cert_file` {flaw}"),
        );
    }
    Ok(PeerKey {
        remote_id,
        local_id: local_id(settings, credentials)?,
        local,
        remote,
    })
}

/// The subnets of one IP version, each with its place in the list.
fn of_version(list: &[IpNet], v4: bool) -> Vec<(usize, IpNet)> {
    let numbered = (1..).zip(list.iter().copied());
    numbered
        .filter(|(_, net)| net.addr().is_ipv4() == v4)
        .collect()
}

fn check_lists(locals: &[IpNet], remotes: &[IpNet], room: usize) -> Result<(), Conflict> {
    let mut count = 0;
    for (version, v4) in [("IPv4", true), ("IPv6", false)] {
        let why = || format!("there is no {version} subnet to pair with the other end's");
        match (of_version(locals, v4).len(), of_version(remotes, v4).len()) {
            (0, 1..) => return conflict("local_subnets", why()),
            (1.., 0) => return conflict("remote_subnets", why()),
            (locals, remotes) => count += locals * remotes,
        }
    }
    if count > room {
        return conflict(
            "remote_subnets",
            "the file has more than 65,536 pairs of subnets",
        );
    }
    Ok(())
}

/// Each local subnet with each remote one of its IP version, up to `room` pairs.
pub(in crate::config) fn pairs(
    name: &str,
    [locals, remotes]: [&[IpNet]; 2],
    ports: Ports,
    routing: &Routing,
    room: usize,
) -> Vec<Pair> {
    let interface = routing.interface_id();
    let lists = [true, false].map(|v4| (of_version(locals, v4), of_version(remotes, v4)));
    let crossed = lists.iter().flat_map(|(locals, remotes)| {
        locals.iter().flat_map(move |&(i, local)| {
            remotes.iter().map(move |&(j, remote)| Pair {
                name: format!("{name}{PAIR_SEPARATOR}{i}-{j}"),
                subnets: Subnets {
                    local,
                    remote,
                    interface,
                    ports,
                },
                routing: routing.clone(),
            })
        })
    });
    let mut pairs: Vec<_> = crossed.take(room).collect();
    if let [only] = &mut *pairs {
        only.name = name.into();
    }
    pairs.shrink_to_fit();
    pairs
}
