//! The status lines that Libreswan's callers look for. Their patterns are greedy, so the connection's
//! name is all that a line has in quotes.

use std::fmt::Write;

use crate::ike::{Identity, Ports, Status};
use crate::metrics::state_word;

/// The protocols and ports of GRE, Geneve, VXLAN and STT.
const OVERLAYS: [(u8, u16); 4] = [(47, 0), (17, 6081), (17, 4789), (6, 7471)];

/// Open vSwitch's monitor deletes each connection that it sees and does not want, if the name has a dash
/// and a digit. So it must not see such a one that cannot be its own.
fn is_kept_from_monitor(tunnel: &Status<'_>) -> bool {
    let Ports {
        protocol,
        local,
        remote,
    } = tunnel.subnets.ports;
    let may_be_its_own =
        !tunnel.mode.is_tunnel() && OVERLAYS.contains(&(protocol, local.max(remote)));
    let mut after_dashes = tunnel.name.split('-').skip(1);
    !may_be_its_own && after_dashes.any(|it| it.starts_with(|c: char| c.is_ascii_digit()))
}

fn id(id: Option<&Identity>) -> String {
    id.map_or_else(String::new, |it| format!("[{it}]").replace('"', "'"))
}

fn write_states(tunnel: &Status<'_>, text: &mut String) {
    for child in &tunnel.children {
        let (local, remote) = (child.path.local, child.path.remote);
        let _ = writeln!(
            text,
            "#{}: \"{}\":{} ESTABLISHED_CHILD_SA (established Child SA); esp.{:x}@{} esp.{:x}@{} Traffic: ESPin={}B ESPout={}B",
            child.inbound_spi.0,
            tunnel.name,
            remote.port(),
            child.outbound_spi.0,
            remote.ip(),
            child.inbound_spi.0,
            local.ip(),
            child.inbound.bytes,
            child.outbound.bytes,
        );
    }
}

/// A line for each child SA.
pub fn states(tunnels: &[Status<'_>]) -> String {
    let mut text = String::new();
    tunnels.iter().for_each(|it| write_states(it, &mut text));
    text
}

/// A line for each connection and each child SA, with no blank one between.
pub fn connections(tunnels: &[Status<'_>]) -> String {
    let mut text = String::new();
    for tunnel in tunnels {
        let (name, subnets, peer, state) = (
            tunnel.name,
            tunnel.subnets,
            tunnel.peer,
            state_word(tunnel.state),
        );
        if is_kept_from_monitor(tunnel) {
            let _ = writeln!(
                text,
                "\"{name}\": {} {subnets}; {state};",
                tunnel.mode.word()
            );
            continue;
        }
        let [near, far] = subnets.ports.suffixes();
        let _ = writeln!(
            text,
            "\"{name}\": {}{near}==={}{}...{}{}==={}{far}; {state};",
            subnets.local,
            peer.local
                .map_or_else(|| "%defaultroute".into(), |it| it.to_string()),
            id(peer.local_id.as_ref()),
            peer.remote,
            id(Some(&peer.remote_id)),
            subnets.remote,
        );
        write_states(tunnel, &mut text);
    }
    let (loaded, active) = (
        tunnels.len(),
        tunnels.iter().filter(|it| !it.children.is_empty()).count(),
    );
    text + &format!("Total IPsec connections: loaded {loaded}, active {active}\n")
}
