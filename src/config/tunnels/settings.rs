//! The keys of a tunnel, and how their values are spelled.
//!
//! To add a key, add a field to [`Settings`] and use it in `tunnel.rs`. A new type of value also
//! needs a line in `spellings!`.

use std::net::IpAddr;
use std::num::NonZeroU64;
use std::sync::LazyLock;
use std::time::Duration;

use ipnet::IpNet;
use serde::Deserialize;
use serde::de::value::MapDeserializer;

use super::outline::Draft;
use super::value::{Error, Is, Spelled, Written};
use super::{Flaw, proposal};
use crate::config::psk::Encoding;
use crate::config::values::{self, Service};
use crate::ike::{EspMode, EspProposal, Host, Identity, IkeProposal, Interface};
use crate::pki::RsaPadding;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Settings {
    pub peer: Is<Host>,
    #[serde(default)]
    pub local_subnets: Vec<Is<IpNet>>,
    #[serde(default)]
    pub remote_subnets: Vec<Is<IpNet>>,
    pub mode: Option<Is<EspMode>>,
    pub local_service: Option<Is<Service>>,
    pub remote_service: Option<Is<Service>>,
    pub psk_file: Option<Is<FileName>>,
    pub psk_encoding: Option<Is<Encoding>>,
    pub cert_file: Option<Is<FileName>>,
    pub key_file: Option<Is<FileName>>,
    pub ca_file: Option<Is<FileName>>,
    pub crl_file: Option<Is<FileName>>,
    pub peer_cert_file: Option<Is<FileName>>,
    pub rsa_padding: Option<Is<RsaPadding>>,
    #[serde(default)]
    pub exempt: Vec<Is<IpNet>>,
    pub interface: Option<Is<InterfaceName>>,
    pub mtu: Option<Is<Mtu>>,
    pub priority: Option<Is<u8>>,
    pub local_address: Option<Is<IpAddr>>,
    pub local_id: Option<Is<Identity>>,
    pub remote_id: Option<Is<Identity>>,
    pub initiate: Option<Is<bool>>,
    pub force_encapsulation: Option<Is<bool>>,
    pub local_port: Option<Is<Port>>,
    pub remote_port: Option<Is<Port>>,
    #[serde(default)]
    pub ike_proposals: Vec<Is<IkeProposal>>,
    #[serde(default)]
    pub esp_proposals: Vec<Is<EspProposal>>,
    pub ike_lifetime: Option<Is<Lifetime>>,
    pub esp_lifetime: Option<Is<Lifetime>>,
    pub rekey_packets: Option<Is<NonZeroU64>>,
    pub dpd_delay: Option<Is<DpdDelay>>,
}

pub(super) struct FileName(pub String);
pub(super) struct InterfaceName(pub Box<str>);
pub(super) struct Mtu(pub u16);
pub(super) struct Port(pub u16);
pub(super) struct Lifetime(pub Duration);
pub(super) struct DpdDelay(pub Duration);

macro_rules! spellings {
    ($($type:ty => $read:expr,)*) => {$(
        impl Spelled for $type {
            fn read(text: &str) -> Result<Self, String> {
                $read(text)
            }
        }
    )*};
}

spellings! {
    Host => values::host,
    IpAddr => values::address,
    IpNet => subnet,
    Identity => identity,
    FileName => file_name,
    Encoding => encoding,
    RsaPadding => rsa_padding,
    InterfaceName => interface_name,
    Mtu => mtu,
    u8 => priority,
    bool => values::flag,
    EspMode => values::mode,
    Service => values::service,
    NonZeroU64 => count,
    IkeProposal => proposal::ike,
    EspProposal => proposal::esp,
    Port => |text| values::port(text).map(Port),
    Lifetime => |text| values::lifetime(text).map(Lifetime),
    DpdDelay => |text| values::dpd_delay(text).map(DpdDelay),
}

/// The fields of [`Settings`], which serde lists when it is given a key that is none of them.
static KEYS: LazyLock<&[&str]> =
    LazyLock::new(
        || match Settings::deserialize(MapDeserializer::new([("", ())].into_iter())) {
            Err(Error::Unknown(keys)) => keys,
            _ => unreachable!("`Settings` denies unknown fields"),
        },
    );

/// From ipsec.conf and swanctl.conf, and first guesses.
const OTHER_NAMES: [(&str, &str); 35] = [
    ("type", "mode"),
    ("leftprotoport", "local_service"),
    ("rightprotoport", "remote_service"),
    ("right", "peer"),
    ("remote", "peer"),
    ("remote_address", "peer"),
    ("remote_addrs", "peer"),
    ("left", "local_address"),
    ("leftid", "local_id"),
    ("rightid", "remote_id"),
    ("peer_id", "remote_id"),
    ("leftsubnet", "local_subnets"),
    ("leftsubnets", "local_subnets"),
    ("rightsubnet", "remote_subnets"),
    ("rightsubnets", "remote_subnets"),
    ("local_ts", "local_subnets"),
    ("remote_ts", "remote_subnets"),
    ("psk", "psk_file"),
    ("secret", "psk_file"),
    ("leftcert", "cert_file"),
    ("certs", "cert_file"),
    ("rightcert", "peer_cert_file"),
    ("rightca", "ca_file"),
    ("cacerts", "ca_file"),
    ("ca", "ca_file"),
    ("ike", "ike_proposals"),
    ("proposals", "ike_proposals"),
    ("esp", "esp_proposals"),
    ("encap", "force_encapsulation"),
    ("encapsulation", "force_encapsulation"),
    ("auto", "initiate"),
    ("ipsec_interface", "interface"),
    ("if_id", "interface"),
    ("bypass", "exempt"),
    ("passthrough", "exempt"),
];

impl Settings {
    pub(super) fn read(draft: &Draft, text: &str) -> Result<Self, Flaw> {
        let values = draft.values.iter().map(|&(key, ref span)| {
            let (at, toml) = (span.start, text.get(span.clone()).unwrap_or_default());
            (key, Written { key, at, toml })
        });
        Self::deserialize(MapDeserializer::new(values)).map_err(|error| match error {
            Error::Invalid {
                at: Some(at),
                message,
            } => Flaw { at, message },
            _ => Flaw::new(draft.start, error.to_string()),
        })
    }
}

/// Keys match in any letter case, and with `-` for `_`.
fn normal(written: &str) -> String {
    let plain = |c: char| {
        if c == '-' {
            '_'
        } else {
            c.to_ascii_lowercase()
        }
    };
    written.chars().take(64).map(plain).collect()
}

pub(super) fn key(written: &str) -> Option<&'static str> {
    let word = normal(written);
    KEYS.iter().copied().find(|key| *key == word)
}

/// The key that an unknown one may have been meant to be, and the words that tell the user so.
pub(super) fn guess(written: &str) -> (Option<&'static str>, String) {
    let word = normal(written);
    let other = OTHER_NAMES.iter().find(|(other, _)| *other == word);
    let meant = other.map(|(_, key)| *key).or_else(|| {
        let likenesses = KEYS
            .iter()
            .map(|key| (strsim::jaro_winkler(&word, key), *key));
        let (likeness, key) = likenesses.max_by(|a, b| a.0.total_cmp(&b.0))?;
        (likeness > 0.8).then_some(key)
    });
    (meant, values::hint(meant, &KEYS))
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

/// As strongSwan has it, a DNS name needs no `@`. Nor does a pattern for one.
fn identity(text: &str) -> Result<Identity, String> {
    text.parse().or_else(|error| match values::host(text) {
        Ok(Host::Name(name)) => Ok(Identity::Name(name)),
        _ if text.contains('*') && !text.contains('=') => {
            format!("@{text}").parse().or(Err(format!("{error}")))
        }
        _ => Err(format!("{error}")),
    })
}

fn file_name(text: &str) -> Result<FileName, String> {
    match text {
        "" => Err("the path is empty".into()),
        _ => Ok(FileName(text.into())),
    }
}

fn count(text: &str) -> Result<NonZeroU64, String> {
    (text.parse()).map_err(|_| format!("{text:?} is not a whole number above zero"))
}

fn encoding(text: &str) -> Result<Encoding, String> {
    match text.to_ascii_lowercase().as_str() {
        "text" => Ok(Encoding::Text),
        "hex" => Ok(Encoding::Hex),
        "base64" => Ok(Encoding::Base64),
        _ => Err("expected text, hex or base64".into()),
    }
}

fn rsa_padding(text: &str) -> Result<RsaPadding, String> {
    match text.to_ascii_lowercase().as_str() {
        "pss" => Ok(RsaPadding::Pss),
        "pkcs1" => Ok(RsaPadding::Pkcs1),
        _ => Err("expected pss or pkcs1".into()),
    }
}

fn interface_name(text: &str) -> Result<InterfaceName, String> {
    Interface::check_name(text)?;
    Ok(InterfaceName(text.into()))
}

fn mtu(text: &str) -> Result<Mtu, String> {
    let mtu = text.parse().ok().filter(|it| *it >= 576).map(Mtu);
    mtu.ok_or_else(|| format!("{text:?} is not a length from 576 to 65535"))
}

fn priority(text: &str) -> Result<u8, String> {
    (text.parse()).map_err(|_| format!("{text:?} is not a number from 0 to 255"))
}
