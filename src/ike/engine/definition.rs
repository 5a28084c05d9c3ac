//! What makes a connection's definition valid.

use std::time::Duration;

use ipnet::IpNet;

use crate::crypto::{Cipher, Integrity, Prf};
use crate::ike::{CommandError, Connection, EspProposal, Identity, IkeProposal, Interface, limits};
use crate::wire::IKE_PORT;

const LIFETIMES: std::ops::RangeInclusive<Duration> =
    Duration::from_secs(1)..=Duration::from_secs(30 * 24 * 3600);

/// Of one type of algorithm. It keeps a proposal far from the 255 transforms that fit it.
const MOST_CHOICES: usize = 32;

const INTERFACE_NAMES: &str = "an interface's name has 1 to 15 letters, digits, `-`, `_` or `.`";

/// A connection that has been checked, and is in the one form in which equal ones compare equal.
pub struct Definition {
    pub connection: Connection,
    /// For one that is routed at once: whether to keep it up.
    pub start: Option<bool>,
    pub digest: u64,
}

impl Definition {
    pub fn new(mut connection: Connection, start: Option<bool>) -> Result<Self, CommandError> {
        connection
            .check()
            .map_err(|reason| connection.invalid(reason))?;
        let Connection {
            subnets,
            ike,
            routing,
            ..
        } = &mut connection;
        subnets.interface = routing.interface_id();
        routing.exempt.iter_mut().for_each(|it| *it = it.trunc());
        (subnets.local, subnets.remote) = (subnets.local.trunc(), subnets.remote.trunc());
        ike.local_port.take_if(|port| *port == IKE_PORT);
        ike.remote_port.take_if(|port| *port == IKE_PORT);
        // If a later version gets another digest, it redefines the connection in place, at no cost.
        let encoded = postcard::to_vec(&(&connection, start)).unwrap_or_default();
        let hash = Prf::Sha256.compute(&[], &[&encoded]);
        let digest = hash
            .expose()
            .first_chunk()
            .copied()
            .map_or(0, u64::from_le_bytes);
        Ok(Self {
            connection,
            start,
            digest,
        })
    }
}

impl Connection {
    /// Whether the engine takes this definition, as far as that depends on it alone.
    pub fn check(&self) -> Result<(), &'static str> {
        fault(self).map_or(Ok(()), Err)
    }

    /// A name goes between quotes in status lines and metrics, and must not be able to leave them.
    pub fn check_name(name: &str) -> Result<(), &'static str> {
        let illegal = |c: char| c.is_control() || matches!(c, '"' | '\\');
        let fits = (1..=limits::NAME_BYTES).contains(&name.len()) && !name.contains(illegal);
        fits.then_some(())
            .ok_or("a name has 1 to 255 bytes, and no control character, quote or backslash")
    }

    pub(super) fn invalid(&self, reason: &'static str) -> CommandError {
        CommandError::Invalid {
            name: self.name.chars().take(limits::NAME_BYTES).collect(),
            reason,
        }
    }
}

impl Interface {
    /// The kernel takes more, but these are safe in any message and any command.
    pub fn check_name(name: &str) -> Result<(), &'static str> {
        let is_plain = |c: char| c.is_ascii_alphanumeric() || matches!(c, '-' | '_' | '.');
        let fits = (1..=15).contains(&name.len())
            && name.chars().all(is_plain)
            && !name.starts_with(['.', '-']);
        fits.then_some(()).ok_or(INTERFACE_NAMES)
    }
}

fn fault(connection: &Connection) -> Option<&'static str> {
    let Connection {
        name,
        peer,
        ike,
        subnets,
        child,
        routing,
        ..
    } = connection;
    let hosts = [peer.local, peer.remote.address()];
    let ids = || peer.local_id.iter().chain([&peer.remote_id]);
    let ike_fits = |it: &IkeProposal| {
        protects(&it.ciphers, &it.integrities)
            && listed(&it.prfs)
            && listed(&it.groups)
            && it.kems.len() <= MOST_CHOICES
    };
    let esp_fits = |it: &EspProposal| {
        protects(&it.ciphers, &it.integrities)
            && listed(&it.groups)
            && listed(&it.esn)
            && it.kems.len() <= MOST_CHOICES
    };
    let faults = [
        (
            subnets.local.addr().is_ipv4() != subnets.remote.addr().is_ipv4(),
            "one subnet is IPv4 and the other IPv6",
        ),
        (
            matches!(hosts, [Some(a), Some(b)] if a.is_ipv4() != b.is_ipv4()),
            "one host is IPv4 and the other IPv6",
        ),
        (
            matches!(hosts, [Some(a), Some(b)] if a == b),
            "both hosts have the same address",
        ),
        (
            !subnets.ports.is_valid(),
            "only tcp, udp, sctp and udplite have ports",
        ),
        (
            !child.mode.is_tunnel()
                && (hosts.map(|it| it.map(IpNet::from))
                    != [subnets.local, subnets.remote].map(Some)
                    || routing.interface.is_some()),
            "transport mode is between two hosts of fixed addresses, with no subnets or interface",
        ),
        (
            hosts
                .iter()
                .flatten()
                .any(|it| it.is_unspecified() || it.is_multicast()),
            "a host needs a unicast address",
        ),
        (
            (routing.interface.as_ref()).is_some_and(|it| Interface::check_name(&it.name).is_err()),
            INTERFACE_NAMES,
        ),
        (
            !ike.signatures && ids().any(|it| matches!(it, Identity::Dn(_))),
            "a distinguished name is an ID only with certificates",
        ),
        (
            ike.signatures && ids().any(|it| matches!(it, Identity::KeyId(_))),
            "a certificate cannot prove a KEY_ID",
        ),
        (
            [ike.local_port, ike.remote_port].contains(&Some(0)),
            "port 0 cannot be used",
        ),
        (
            !LIFETIMES.contains(&ike.lifetime) || !LIFETIMES.contains(&child.lifetime),
            "a lifetime lies between 1 second and 30 days",
        ),
        (
            child.rekey_packets == Some(0),
            "a child cannot be rekeyed after 0 packets",
        ),
        (
            ike.proposals.len().max(child.proposals.len()) > limits::CONFIGURED_PROPOSALS,
            "there are more than 16 proposals",
        ),
        (
            !ike.proposals.iter().all(ike_fits) || !child.proposals.iter().all(esp_fits),
            "a proposal is incomplete, or mixes CBC with another kind of cipher",
        ),
    ];
    let first = faults
        .into_iter()
        .find_map(|(found, reason)| found.then_some(reason));
    Connection::check_name(name).err().or(first)
}

fn listed<T>(choices: &[T]) -> bool {
    (1..=MOST_CHOICES).contains(&choices.len())
}

fn protects(ciphers: &[Cipher], integrities: &[Integrity]) -> bool {
    let gcm = integrities.is_empty();
    listed(ciphers)
        && (gcm || listed(integrities))
        && ciphers.iter().all(|cipher| cipher.is_aead() == gcm)
}
