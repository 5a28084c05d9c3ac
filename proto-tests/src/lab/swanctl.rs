//! The gateway's connections in strongSwan's words.

use super::Connection;

pub(super) fn strongswan_conf(settings: &str) -> String {
    format!(
        "charon {{
           load_modular = yes
           install_routes = no
           plugins {{
             include /etc/strongswan.d/charon/*.conf
           }}
           filelog {{
             stderr {{
               default = 1
               time_format = %T
               time_precision = ms
             }}
           }}
           {settings}
         }}
         swanctl {{
           load = pem
         }}\n"
    )
}

/// Connections with the same IDs share an IKE SA, which is named after the first of them.
pub(super) fn ike_name<'a>(all: &'a [Connection], name: &'a str) -> &'a str {
    let named = all.iter().find(|connection| connection.name == name);
    let first = named.and_then(|named| all.iter().find(|other| same_ike(named, other)));
    first.map_or(name, |first| &first.name)
}

fn same_ike(one: &Connection, other: &Connection) -> bool {
    one.local_id == other.local_id && one.remote_id == other.remote_id
}

pub(super) fn swanctl_conf(all: &[Connection], psk: &str) -> String {
    let connections: String = all
        .iter()
        .filter(|first| ike_name(all, &first.name) == first.name)
        .map(|first| {
            let children = all.iter().filter(|other| same_ike(first, other));
            ike(first, &children.map(child).collect::<String>())
        })
        .collect();
    format!("connections {{\n{connections}}}\nsecrets {{\nike {{\nsecret = \"{psk}\"\n}}\n}}\n")
}

fn ike(connection: &Connection, children: &str) -> String {
    let Connection {
        name,
        cable,
        local_id,
        local_host,
        remote_id,
        remote_host,
        ..
    } = connection;
    let auth = cable.auth;
    format!(
        "{name} {{
           version = 2
           local_addrs = {local_host}
           remote_addrs = {remote_host}
           local_port = {}
           remote_port = {}
           encap = {}
           mobike = no
           keyingtries = 0
           dpd_delay = {}
           proposals = {}
           local {{
             auth = {auth}
             id = {local_id}
           }}
           remote {{
             auth = {auth}
             id = {remote_id}
           }}
           children {{
             {children}
           }}
         }}\n",
        cable.local_port,
        cable.remote_port,
        if cable.encapsulated { "yes" } else { "no" },
        cable.dpd_delay,
        cable.proposals.0,
    )
}

fn child(connection: &Connection) -> String {
    let Connection {
        name,
        cable,
        local_subnet,
        remote_subnet,
        ..
    } = connection;
    format!(
        "{name} {{
           local_ts = {local_subnet}
           remote_ts = {remote_subnet}
           esp_proposals = {}
           {}
         }}\n",
        cable.proposals.1, cable.flags,
    )
}
