//! `ikeep status --json`. Scripts rely on these names.

use serde_json::{Value, json};

use super::Report;
use crate::ike::{ChildStatus, Origin, Role, Status};
use crate::metrics::state_word;

impl Report<'_> {
    /// A line for each tunnel, so that only one is ever held as a tree.
    pub fn json(&self) -> String {
        let notes: Vec<_> = (self.notes().iter())
            .map(|(level, message)| json!({ "level": level.word(), "message": message }))
            .collect();
        let node = json!({
            "version": env!("CARGO_PKG_VERSION"),
            "primary": self.node.role == Role::Primary,
            "standbys": self.node.standbys,
            "takeovers": self.node.takeovers,
            "state_dir": self.node.state_dir.to_string_lossy(),
            "state_on_tmpfs": self.node.state_on_tmpfs,
            "save_error": self.node.save_error,
            "notes": notes,
        });
        let mut text = format!("{{\"node\":{node},\"tunnels\":[");
        for (position, tunnel) in self.tunnels.iter().enumerate() {
            text.push_str(if position == 0 { "\n" } else { ",\n" });
            text.push_str(&self.tunnel(tunnel).to_string());
        }
        text + "\n]}\n"
    }

    fn tunnel(&self, tunnel: &Status<'_>) -> Value {
        json!({
            "name": tunnel.name,
            "origin": match tunnel.origin {
                Origin::Whack => "whack",
                Origin::Config => "config",
                Origin::Section | Origin::RoutedSection => "ipsec.conf",
            },
            "state": state_word(tunnel.state),
            "peer": tunnel.peer.remote.to_string(),
            "local_id": tunnel.peer.local_id.as_ref().map(ToString::to_string),
            "remote_id": tunnel.peer.remote_id.to_string(),
            "local_subnet": tunnel.subnets.local,
            "remote_subnet": tunnel.subnets.remote,
            "mode": tunnel.mode.word(),
            "ports": tunnel.subnets.ports,
            "exempt": tunnel.routing.exempt,
            "interface": tunnel.routing.interface.as_ref().map(|it| &it.name),
            "priority": tunnel.routing.priority,
            "in": tunnel.total_in,
            "out": tunnel.total_out,
            "certified_id": tunnel.certificates.remote.map(|(id, _)| id.to_string()),
            "certificate_seconds_left": (tunnel.certificates.time_left())
                .map(|(word, left)| (word, left.as_secs()))
                .collect::<Value>(),
            "problem": self.problem(tunnel),
            "children": tunnel.children.iter().map(child).collect::<Value>(),
        })
    }
}

fn child(child: &ChildStatus) -> Value {
    json!({
        "spi_in": child.inbound_spi.to_string(),
        "spi_out": child.outbound_spi.to_string(),
        "local_subnets": child.covers.local(),
        "remote_subnets": child.covers.remote(),
        "connections": child.connections,
        "suite": child.suite.to_string(),
        "local": child.path.local,
        "remote": child.path.remote,
        "encapsulated": child.encapsulated,
        "in": child.inbound,
        "out": child.outbound,
        "age_seconds": child.age.as_secs(),
        "rekey_in_seconds": child.rekey_in.as_secs(),
        "restarts_survived": child.restarts_survived,
        "ike": {
            "spi_initiator": child.ike_spis.0.to_string(),
            "spi_responder": child.ike_spis.1.to_string(),
            "suite": child.ike_suite.to_string(),
            "age_seconds": child.ike_age.as_secs(),
            "rekey_in_seconds": child.ike_rekey_in.as_secs(),
        },
    })
}
