//! From the text of ikeep.toml to connections.

use std::collections::BTreeMap;
use std::path::PathBuf;

use ipnet::IpNet;
use toml::de::DeTable;

use super::section::{Lines, Section};
use super::{PAIR_SEPARATOR, proposal};
use crate::config::file::without_bom;
use crate::config::{Mistake, values};
use crate::ike::{
    ChildSettings, Connection, DEFAULT_DPD_DELAY, DEFAULT_LIFETIME, Host, Identity, IkeSettings,
    Origin, PeerKey, Subnets, limits,
};

const MAX_PROPOSALS: usize = 8;
const MAX_NAME: usize = 200;

const KEYS: [&str; 17] = [
    "peer",
    "local_subnets",
    "remote_subnets",
    "psk_file",
    "local_address",
    "local_id",
    "remote_id",
    "initiate",
    "force_encapsulation",
    "local_port",
    "remote_port",
    "ike_proposals",
    "esp_proposals",
    "ike_lifetime",
    "esp_lifetime",
    "rekey_packets",
    "dpd_delay",
];

/// From ipsec.conf and swanctl.conf, and first guesses.
const OTHER_NAMES: [(&str, &str); 20] = [
    ("right", "peer"),
    ("remote", "peer"),
    ("remote_address", "peer"),
    ("remote_addrs", "peer"),
    ("left", "local_address"),
    ("leftid", "local_id"),
    ("rightid", "remote_id"),
    ("peer_id", "remote_id"),
    ("leftsubnet", "local_subnets"),
    ("rightsubnet", "remote_subnets"),
    ("local_ts", "local_subnets"),
    ("remote_ts", "remote_subnets"),
    ("psk", "psk_file"),
    ("secret", "psk_file"),
    ("ike", "ike_proposals"),
    ("proposals", "ike_proposals"),
    ("esp", "esp_proposals"),
    ("encap", "force_encapsulation"),
    ("encapsulation", "force_encapsulation"),
    ("auto", "initiate"),
];

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Tunnel {
    pub peer: PeerKey,
    /// One for each pair of subnets of the same family.
    pub connections: Vec<Connection>,
    pub initiate: bool,
    pub psk_file: PathBuf,
    pub psk_line: usize,
}

/// What earlier tunnels have laid claim to.
#[derive(Default)]
struct Claims {
    subnets: BTreeMap<Subnets, String>,
    peers: BTreeMap<PeerKey, (String, IkeSettings)>,
}

pub fn parse(bytes: &[u8]) -> Result<Vec<Tunnel>, Mistake> {
    let text = String::from_utf8_lossy(without_bom(bytes));
    let lines = Lines::new(&text);
    let document = DeTable::parse(&text).map_err(|error| not_toml(&text, &lines, &error))?;

    let mut headings = BTreeMap::new();
    for (key, value) in document.get_ref() {
        if !key.get_ref().eq_ignore_ascii_case("tunnels") {
            let message = format!(
                "unknown key {:?}; settings go under a heading such as [tunnels.NAME]",
                key.get_ref()
            );
            return Err(lines.mistake(key, message));
        }
        for (name, value) in lines.table(key, value)? {
            if headings.insert(name.get_ref(), (name, value)).is_some() {
                return Err(lines.mistake(name, "another tunnel has this name".into()));
            }
        }
    }
    let mut headings: Vec<_> = headings.into_values().collect();
    headings.sort_by_key(|(name, _)| name.span().start);

    let mut claims = Claims::default();
    let read = |(heading, value)| {
        let table = lines.table(heading, value)?;
        let name = name(heading.get_ref()).map_err(|why| lines.mistake(heading, why))?;
        let line = lines.number(heading.span().start);
        let section = Section::new(&lines, line, table, &KEYS, &OTHER_NAMES)?;
        tunnel(&name, &section, &mut claims)
    };
    headings.into_iter().map(read).collect()
}

fn not_toml(text: &str, lines: &Lines, error: &toml::de::Error) -> Mistake {
    let line = lines.number(error.span().map_or(0, |span| span.start));
    let mut message = format!("not valid TOML: {}", error.message());
    // Text pasted from a web page has curly quotes and no-break spaces, which look right.
    let written = text.lines().nth(line - 1).unwrap_or_default();
    if let Some(odd) = written.chars().find(|c| !c.is_ascii()) {
        message += &format!("; the line has the character U+{:04X}", u32::from(odd));
    }
    Mistake { line, message }
}

fn tunnel(name: &str, section: &Section<'_>, claims: &mut Claims) -> Result<Tunnel, Mistake> {
    let peer = peer(section)?;
    let lifetime = |key| {
        Ok(section
            .optional(key, values::lifetime)?
            .unwrap_or(DEFAULT_LIFETIME))
    };
    let ike = IkeSettings {
        local_port: section.optional("local_port", values::port)?,
        remote_port: section.optional("remote_port", values::port)?,
        force_encapsulation: section
            .optional("force_encapsulation", flag)?
            .unwrap_or(false),
        proposals: proposals(section, "ike_proposals", proposal::ike)?,
        lifetime: lifetime("ike_lifetime")?,
        dpd_delay: (section.optional("dpd_delay", values::dpd_delay)?).unwrap_or(DEFAULT_DPD_DELAY),
    };
    let child = ChildSettings {
        proposals: proposals(section, "esp_proposals", proposal::esp)?,
        lifetime: lifetime("esp_lifetime")?,
        rekey_packets: section.optional("rekey_packets", count)?,
    };
    let can_call = peer.remote != Host::Any;
    let initiate = section.optional("initiate", flag)?.unwrap_or(can_call);
    if initiate && !can_call {
        return Err(section.mistake("initiate", "a peer of \"any\" has no address to call"));
    }

    let (other, shared) = (claims.peers.entry(peer.clone())).or_insert((name.into(), ike.clone()));
    if *shared != ike {
        let message = format!(
            "tunnel {other:?} has the same peer and IDs, so the two share an IKE SA; give them \
             the same ports, encapsulation, ike_proposals, ike_lifetime and dpd_delay"
        );
        return Err(section.mistake("peer", &message));
    }

    let pairs = pairs(
        section,
        limits::CONNECTIONS.saturating_sub(claims.subnets.len()),
    )?;
    let mut connections = Vec::with_capacity(pairs.len());
    for &(i, j, subnets) in &pairs {
        if let Some(other) = claims.subnets.insert(subnets, name.into()) {
            let message = format!("{subnets} is already in tunnel {other:?}");
            return Err(section.mistake("remote_subnets", &message));
        }
        connections.push(Connection {
            name: match pairs.len() {
                1 => name.into(),
                _ => format!("{name}{PAIR_SEPARATOR}{i}-{j}"),
            },
            origin: Origin::Config,
            peer: peer.clone(),
            ike: ike.clone(),
            subnets,
            child: child.clone(),
        });
    }
    Ok(Tunnel {
        peer,
        connections,
        initiate,
        psk_file: section.required("psk_file", path)?,
        psk_line: section.line("psk_file"),
    })
}

fn peer(section: &Section<'_>) -> Result<PeerKey, Mistake> {
    let remote = section.required("peer", values::host)?;
    let local = section.optional("local_address", values::address)?;
    if let (Some(local), Host::Address(remote)) = (local, &remote)
        && local.is_ipv4() != remote.is_ipv4()
    {
        return Err(section.mistake("local_address", "it is of another IP version than the peer"));
    }
    let remote_id = match (section.optional("remote_id", identity)?, &remote) {
        (Some(id), _) => id,
        (None, Host::Address(ip)) => Identity::Address(*ip),
        (None, Host::Name(name)) => Identity::Name(name.trim_end_matches('.').into()),
        (None, Host::Any) => return Err(section.missing("remote_id")),
    };
    Ok(PeerKey {
        remote_id,
        local_id: section.optional("local_id", identity)?,
        local,
        remote,
    })
}

/// Each pair of one family, with its subnets' places in their lists.
fn pairs(section: &Section<'_>, room: usize) -> Result<Vec<(usize, usize, Subnets)>, Mistake> {
    let list = |key| match section.list(key, subnet)? {
        list if list.is_empty() => Err(section.missing(key)),
        list => Ok(list),
    };
    let (locals, remotes) = (list("local_subnets")?, list("remote_subnets")?);
    let mut pairs = Vec::new();
    for (version, v4) in [("IPv4", true), ("IPv6", false)] {
        let of_family = |list: &[IpNet]| -> Vec<(usize, IpNet)> {
            let numbered = (1..).zip(list.iter().copied());
            numbered
                .filter(|(_, net)| net.addr().is_ipv4() == v4)
                .collect()
        };
        let (locals, remotes) = (of_family(&locals), of_family(&remotes));
        if locals.is_empty() != remotes.is_empty() {
            let key = if locals.is_empty() {
                "local_subnets"
            } else {
                "remote_subnets"
            };
            let message = format!("there is no {version} subnet to pair with the other end's");
            return Err(section.mistake(key, &message));
        }
        if locals.len().saturating_mul(remotes.len()) > room.saturating_sub(pairs.len()) {
            let message = "the file has more than 65,536 pairs of subnets";
            return Err(section.mistake("remote_subnets", message));
        }
        for &(i, local) in &locals {
            pairs.extend(
                remotes
                    .iter()
                    .map(|&(j, remote)| (i, j, Subnets { local, remote })),
            );
        }
    }
    Ok(pairs)
}

fn proposals<T>(
    section: &Section<'_>,
    key: &str,
    parse: fn(&str) -> Result<T, String>,
) -> Result<Vec<T>, Mistake> {
    match section.list(key, parse)? {
        list if list.len() > MAX_PROPOSALS => Err(section.mistake(key, "more than 8 proposals")),
        list => Ok(list),
    }
}

fn name(text: &str) -> Result<String, String> {
    if text.len() > MAX_NAME || text.contains(PAIR_SEPARATOR) {
        return Err(format!(
            "a tunnel's name has at most 200 bytes, and no {PAIR_SEPARATOR}"
        ));
    }
    values::name(text)
}

/// 10.1.0.5/24 may mean the host or its network, and the difference is what gets encrypted.
fn subnet(text: &str) -> Result<IpNet, String> {
    match values::subnet(text)? {
        net if net == net.trunc() => Ok(net),
        net => Err(format!(
            "{net} has host bits set; write {} or {}",
            net.trunc(),
            IpNet::from(net.addr())
        )),
    }
}

/// As strongSwan has it, a DNS name needs no `@`.
fn identity(text: &str) -> Result<Identity, String> {
    text.parse().or_else(|error| match values::host(text) {
        Ok(Host::Name(name)) => Ok(Identity::Name(name)),
        _ => Err(format!("{error}")),
    })
}

fn path(text: &str) -> Result<PathBuf, String> {
    match text {
        "" => Err("the path is empty".into()),
        _ => Ok(text.into()),
    }
}

fn flag(text: &str) -> Result<bool, String> {
    match text.to_ascii_lowercase().as_str() {
        "true" | "yes" => Ok(true),
        "false" | "no" => Ok(false),
        _ => Err(format!("{text:?} is not true or false")),
    }
}

fn count(text: &str) -> Result<u64, String> {
    let count = text.parse().ok().filter(|&count| count > 0);
    count.ok_or_else(|| format!("{text:?} is not a whole number above zero"))
}
