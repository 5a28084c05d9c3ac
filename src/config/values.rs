//! The values that ikeep.toml, ipsec.conf and whack all spell. An error says what was expected.

use std::net::IpAddr;
use std::ops::RangeInclusive;
use std::time::Duration;

use ipnet::IpNet;

use crate::ike::{Connection, EspMode, Host, PROTOCOLS, Ports};

const DAY: u64 = 24 * 3600;
const MAX_DNS_NAME: usize = 254;

/// For an error. What a file has may be of any length, and a message may not.
pub(super) fn quoted(text: &str) -> String {
    format!("{:?}", text.chars().take(64).collect::<String>())
}

pub fn address(text: &str) -> Result<IpAddr, String> {
    text.parse()
        .ok()
        .filter(|ip: &IpAddr| !ip.is_unspecified() && !ip.is_multicast())
        .ok_or_else(|| format!("{text:?} is not a host's IP address"))
}

pub fn host(text: &str) -> Result<Host, String> {
    let name = text.to_ascii_lowercase();
    let label = |label: &str| {
        let legal = |byte: u8| byte.is_ascii_alphanumeric() || matches!(byte, b'-' | b'_');
        (1..=63).contains(&label.len()) && label.bytes().all(legal)
    };
    let labels = name.strip_suffix('.').unwrap_or(&name);
    // A mistyped address, such as 10.0.0.256, must not pass for a name.
    let numeric = |last: &str| last.bytes().all(|byte| byte.is_ascii_digit());
    if matches!(name.as_str(), "any" | "%any" | "%any6") {
        Ok(Host::Any)
    } else if let Ok(ip) = address(text) {
        Ok(Host::Address(ip))
    } else if name.len() <= MAX_DNS_NAME
        && labels != "any"
        && labels.split('.').all(label)
        && !labels.rsplit('.').next().is_some_and(numeric)
    {
        Ok(Host::Name(name.into()))
    } else {
        Err(format!(
            "{text:?} is not an IP address, a DNS name or \"any\""
        ))
    }
}

/// An address alone stands for that one host. Host bits are left as they were written.
pub fn subnet(text: &str) -> Result<IpNet, String> {
    // `IpNet` reads 010 as ten where other tools read eight. `IpAddr` refuses it.
    let (ip, prefix) = text
        .split_once('/')
        .map_or((text, None), |(ip, len)| (ip, Some(len)));
    let net = ip.parse::<IpAddr>().ok().and_then(|ip| match prefix {
        Some(len) => IpNet::new(ip, len.parse().ok()?).ok(),
        None => Some(ip.into()),
    });
    net.ok_or_else(|| format!("{text:?} is not a subnet such as 10.1.0.0/24"))
}

pub fn port(text: &str) -> Result<u16, String> {
    match text.parse() {
        Ok(500) => Err("port 500 cannot carry ESP in UDP; leave the ports out to use it".into()),
        Ok(port @ 1..) => Ok(port),
        _ => Err(format!("{text:?} is not a port from 1 to 65535")),
    }
}

pub fn flag(text: &str) -> Result<bool, String> {
    match text.to_ascii_lowercase().as_str() {
        "true" | "yes" => Ok(true),
        "false" | "no" => Ok(false),
        _ => Err(format!("{text:?} is not true or false")),
    }
}

pub fn mode(text: &str) -> Result<EspMode, String> {
    let mut modes = [EspMode::Tunnel, EspMode::Transport].into_iter();
    (modes.find(|it| it.word().eq_ignore_ascii_case(text)))
        .ok_or_else(|| "expected tunnel or transport".into())
}

/// One end's protocol and port, such as `udp/6081`, `gre` or `17/%any`. Zero stands for any.
#[derive(Debug, Default, Clone, Copy)]
pub struct Service(u8, u16);

pub fn service(text: &str) -> Result<Service, String> {
    let lower = text.to_ascii_lowercase();
    let (protocol, port) = lower.split_once('/').unwrap_or((&lower, "0"));
    let named = PROTOCOLS.iter().find(|(name, _)| *name == protocol);
    let protocol = named.map(|it| it.1).or(protocol.parse().ok());
    let port = if port == "%any" {
        Some(0)
    } else {
        port.parse().ok()
    };
    (protocol
        .zip(port)
        .map(|(protocol, port)| Service(protocol, port)))
    .ok_or_else(|| format!("{text:?} is not a protocol and a port number, such as udp/6081 or gre"))
}

/// An end that names no protocol has any port of the other end's.
pub fn ports(
    Service(one, local): Service,
    Service(other, remote): Service,
) -> Result<Ports, String> {
    let protocol = one.max(other);
    let ports = Ports {
        protocol,
        local,
        remote,
    };
    match one.min(other) {
        lower if lower != 0 && lower != protocol => {
            Err("the two ends name different protocols".into())
        }
        _ if !ports.is_valid() => Err("only tcp, udp, sctp and udplite have ports".into()),
        _ => Ok(ports),
    }
}

pub fn lifetime(text: &str) -> Result<Duration, String> {
    duration(text, 1..=30 * DAY, "1s to 30d")
}

pub fn dpd_delay(text: &str) -> Result<Duration, String> {
    duration(text, 1..=DAY, "1s to 1d")
}

fn duration(text: &str, seconds: RangeInclusive<u64>, range: &str) -> Result<Duration, String> {
    let with_units = || {
        let span: jiff::Span = text.to_ascii_lowercase().parse().ok()?;
        let span = span.to_duration(jiff::SpanRelativeTo::days_are_24_hours());
        span.ok()?.try_into().ok()
    };
    (text.parse().map(Duration::from_secs).ok())
        .or_else(with_units)
        .filter(|span| seconds.contains(&span.as_secs()))
        .ok_or_else(|| format!("{text:?} is not a time from {range}, such as 30s, 90m or 8h"))
}

pub fn name(text: &str) -> Result<String, String> {
    Connection::check_name(text)?;
    Ok(text.into())
}

/// The end of a message about a word that is not one of `known`.
pub fn hint(meant: Option<&str>, known: &[&str]) -> String {
    match meant {
        Some(meant) => format!("did you mean `{meant}`?"),
        None => format!("there are: {}", known.join(", ")),
    }
}

#[cfg(test)]
#[test]
fn a_time_has_any_of_the_usual_units() {
    let seconds = |text| duration(text, 0..=u64::MAX, "any").map(|it| it.as_secs());
    for text in [
        "86400", "86400s", "1440m", "1440 min", "24H", "23h 60m", "23h60m", "1d", "1 day",
    ] {
        assert_eq!(seconds(text), Ok(86_400), "{text}");
    }
    assert!(
        ["-1h", "1h ago", "h", ""]
            .into_iter()
            .all(|it| seconds(it).is_err())
    );
}
