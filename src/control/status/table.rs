//! `ikeep status`, for people.

use std::fmt::Write;
use std::time::Duration;

use super::Report;
use crate::ike::{Role, Status};
use crate::metrics::state_word;

const HEADINGS: [&str; 10] = [
    "NAME", "PEER", "STATE", "SUITE", "ENCAP", "IN", "OUT", "AGE", "REKEY", "RESTARTS",
];
type Row = [String; HEADINGS.len()];

impl Report<'_> {
    pub fn text(&self, details: bool) -> String {
        let mut text = table(&self.tunnels);
        for tunnel in self.tunnels.iter().filter(|_| details) {
            describe(tunnel, &mut text);
        }
        text.push('\n');
        for tunnel in &self.tunnels {
            if let Some(problem) = self.problem(tunnel) {
                let _ = writeln!(text, "{}: {problem}", tunnel.name);
            }
        }
        if self.node.role == Role::Primary && self.node.standbys > 0 {
            text.push_str("A standby guards the tunnels.\n");
        }
        text.extend(self.notes().iter().map(|(level, note)| level.line(note)));
        text
    }
}

fn table(tunnels: &[Status<'_>]) -> String {
    if tunnels.is_empty() {
        return "No tunnels.\n".into();
    }
    let mut rows = vec![HEADINGS.map(String::from)];
    rows.extend(tunnels.iter().map(row));
    let mut widths = [0; HEADINGS.len()];
    for row in &rows {
        for (width, cell) in widths.iter_mut().zip(row) {
            *width = cell.chars().count().max(*width);
        }
    }
    let mut text = String::new();
    for row in &rows {
        for (width, cell) in widths.iter().zip(row) {
            let _ = write!(text, "{cell:width$}  ");
        }
        text.truncate(text.trim_end().len());
        text.push('\n');
    }
    text
}

fn row(tunnel: &Status<'_>) -> Row {
    let (name, state) = (tunnel.name.into(), state_word(tunnel.state).into());
    let Some(child) = tunnel.children.last() else {
        let mut given = [name, tunnel.peer.remote.to_string(), state].into_iter();
        return std::array::from_fn(|_| given.next().unwrap_or_else(|| "-".into()));
    };
    // A child of several connections counts for the first of them.
    let total = |count| {
        if count == 0 && child.connections > 1 {
            "-".into()
        } else {
            bytes(count)
        }
    };
    [
        name,
        child.path.remote.to_string(),
        state,
        child.suite.to_string(),
        if child.encapsulated { "udp" } else { "none" }.into(),
        total(tunnel.total_in.bytes),
        total(tunnel.total_out.bytes),
        span(child.ike_age),
        span(child.rekey_in),
        child.restarts_survived.to_string(),
    ]
}

fn describe(tunnel: &Status<'_>, text: &mut String) {
    let peer = tunnel.peer;
    let local_id = peer
        .local_id
        .as_ref()
        .map_or("our address".into(), ToString::to_string);
    let _ = writeln!(text, "\n{}\n  subnets   {}", tunnel.name, tunnel.subnets);
    if !tunnel.mode.is_tunnel() {
        let _ = writeln!(text, "  mode      {}", tunnel.mode.word());
    }
    if let Some(interface) = &tunnel.routing.interface {
        let _ = writeln!(text, "  interface {}", interface.name);
    }
    for net in &tunnel.routing.exempt {
        let _ = writeln!(text, "  exempt    {net}");
    }
    let _ = writeln!(text, "  IDs       {local_id} <-> {}", peer.remote_id);
    if let Some((id, _)) = tunnel.certificates.remote {
        let _ = writeln!(text, "  proved    {id}");
    }
    for (word, left) in tunnel.certificates.time_left() {
        let what = if word == "crl" {
            "the revocation list".into()
        } else {
            format!("the {word} certificate")
        };
        let _ = writeln!(text, "  expiry    {what} has {} left", span(left));
    }
    for child in &tunnel.children {
        let _ = writeln!(
            text,
            "  IKE SA    {}/{}, {} <-> {}, {}, rekey in {}\n  \
             child SA  in {} ({} packets), out {} ({} packets), {}, made {} ago",
            child.ike_spis.0,
            child.ike_spis.1,
            child.path.local,
            child.path.remote,
            child.ike_suite,
            span(child.ike_rekey_in),
            child.inbound_spi,
            child.inbound.packets,
            child.outbound_spi,
            child.outbound.packets,
            child.suite,
            span(child.age),
        );
        let _ = match child.connections {
            1 if child.covers == tunnel.subnets.into() => Ok(()),
            1 => writeln!(text, "  covers    {}", child.covers),
            count => writeln!(
                text,
                "  covers    {}, as one of {count} connections",
                child.covers
            ),
        };
    }
}

pub(super) fn bytes(count: u64) -> String {
    if count < 1000 {
        return format!("{count}B");
    }
    let mut value = count as f64 / 1000.0;
    for unit in ["kB", "MB", "GB", "TB"] {
        if value < 999.95 {
            return format!("{value:.1}{unit}");
        }
        value /= 1000.0;
    }
    format!("{value:.1}PB")
}

pub(super) fn span(span: Duration) -> String {
    match span.as_secs() {
        s @ ..60 => format!("{s}s"),
        s @ ..3600 => format!("{}m{}s", s / 60, s % 60),
        s @ ..86_400 => format!("{}h{}m", s / 3600, s / 60 % 60),
        s => format!("{}d{}h", s / 86_400, s / 3600 % 24),
    }
}
