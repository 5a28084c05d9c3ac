//! The keys that ikeep does not act on, and which of them it may pass over.

use crate::config::values::quoted;

/// Whatever their value, they make no difference to what is protected, or to how well.
#[rustfmt::skip]
const IGNORED: [&str; 31] = [
    "clientaddrfamily", "connaddrfamily", "hostaddrfamily", "debug", "dpdaction", "dpdtimeout",
    "fragmentation", "ike-frag", "ikepad", "initial-contact", "initial_contact", "keyingtries", "metric",
    "narrowing", "nat-ikev1-method", "nat-keepalive", "nexthop", "nm-configured", "rekey", "rekeyfuzz",
    "rekeymargin", "replay-window", "retransmit-interval", "retransmit-timeout", "send-redirect",
    "send-vendorid", "sendca", "pfs-rekey-workaround", "cisco-unity", "intermediate", "modecfgpull",
];

/// With one of these values they ask for what ikeep does anyway.
#[rustfmt::skip]
const AS_IKEEP_DOES: [(&str, &[&str]); 27] = [
    ("ikev2", &["insist", "yes", "propose"]),
    ("keyexchange", &["ikev2", "ike"]),
    ("phase2", &["esp"]),
    ("rsasigkey", &["%cert"]),
    ("sendcert", &["always", "yes", "sendifasked", "ifasked"]),
    ("updown", &["%disabled", "ipsec _updown"]),
    ("require-id-on-certificate", &["yes"]),
    ("nic-offload", &["no", "auto"]),
    ("ppk", &["no", "never", "permit"]),
    ("failureshunt", &["none", "drop", "hold", "reject"]),
    ("negotiationshunt", &["hold", "drop"]),
    ("accept-redirect", NO), ("aggressive", NO), ("aggrmode", NO), ("compress", NO), ("enable-tcp", NO),
    ("ipsec-interface", NO), ("iptfs", NO), ("mobike", NO), ("modecfgclient", NO), ("modecfgserver", NO),
    ("ms-dh-downgrade", NO), ("overlapip", NO), ("reauth", NO), ("sha2-truncbug", NO),
    ("xauthclient", NO), ("xauthserver", NO),
];
const NO: &[&str] = &["no", "false"];

/// Why a connection cannot have this setting, which nothing has read.
pub(super) fn objection(key: &str, value: &str) -> Option<String> {
    let stem = (key.strip_prefix("left").or(key.strip_prefix("right"))).unwrap_or(key);
    // Libreswan keeps such keys for comments.
    if IGNORED.contains(&stem) || key.starts_with("x-") || key.starts_with("x_") {
        return None;
    }
    match AS_IKEEP_DOES.iter().find(|(it, _)| *it == stem) {
        Some((_, values)) if values.iter().any(|it| it.eq_ignore_ascii_case(value)) => None,
        Some((_, values)) => Some(format!(
            "{key}: {} is not supported; ikeep has {}",
            quoted(value),
            values.first()?
        )),
        None => Some(format!("{} is unknown or not supported", quoted(key))),
    }
}

/// Why a connection with certificates cannot be had under this setting of `config setup`.
pub(super) fn objection_to_setup(key: &str, value: &str) -> Option<String> {
    let fetches = [
        "ocsp-enable",
        "ocsp-strict",
        "crl-strict",
        "strictcrlpolicy",
        "crlcheckinterval",
    ];
    let is_off = ["no", "false", "0"]
        .iter()
        .any(|it| it.eq_ignore_ascii_case(value));
    (fetches.contains(&key) && !is_off).then(|| {
        format!("{key}: it is not supported; ikeep checks only the revocation lists that are in the NSS database")
    })
}
