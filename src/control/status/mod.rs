//! What the daemon says about itself: a table, JSON, the gateway's traffic lines, and health.

mod diagnosis;
mod json;
pub(super) mod pluto;
mod table;
#[cfg(test)]
mod tests;

use std::fmt::Write;
use std::time::SystemTime;

use super::{Node, Reply};
use crate::ike::{Role, State, Status};
use crate::metrics::{Facts, state_word};
pub use diagnosis::Level;

pub(super) struct Report<'a> {
    pub tunnels: Vec<Status<'a>>,
    pub node: &'a Node,
    pub file_errors: Vec<String>,
}

impl Report<'_> {
    pub fn facts(&self) -> Facts {
        Facts {
            primary: self.node.role == Role::Primary,
            standbys: self.node.standbys,
            takeovers: self.node.takeovers,
            resumes: self.node.generation.saturating_sub(1),
            saving: self.node.save_error.is_none(),
            files_in_effect: self.file_errors.is_empty(),
            ports_failed: self.node.bind_errors.len(),
        }
    }

    /// Anyone may ask for this, so it counts problems and leaves the details to `ikeep status`.
    pub fn health(&self) -> Reply {
        let tunnels = self.tunnels.iter().filter(|it| it.is_failing()).count();
        let notes = self.notes();
        let errors = notes
            .iter()
            .filter(|(level, _)| *level == Level::Error)
            .count();
        match (tunnels, errors) {
            (0, 0) => Ok("ok\n".into()),
            _ => Err(format!(
                "failing tunnels: {tunnels}; errors: {errors}; see `ikeep status`"
            )),
        }
    }

    pub fn all_up(&self) -> Reply {
        match self.tunnels.iter().find(|it| it.state != State::Up) {
            None => Ok(self
                .tunnels
                .iter()
                .map(|it| format!("{}: up\n", it.name))
                .collect()),
            Some(tunnel) => Err(match self.problem(tunnel) {
                Some(problem) => format!("{}: {problem}", tunnel.name),
                None => format!("{}: {}", tunnel.name, state_word(tunnel.state)),
            }),
        }
    }

    /// The daemon's lines of `ikeep doctor`.
    pub fn findings(&self) -> String {
        let node = self.node;
        let mut good = Vec::new();
        if node.role == Role::Primary {
            good.push("the primary is running".into());
        }
        if node.bind_errors.is_empty() {
            good.push("every UDP port that a tunnel needs is open".into());
        }
        if node.state_on_tmpfs && node.save_error.is_none() {
            good.push(format!(
                "the state is on tmpfs, in {}",
                node.state_dir.display()
            ));
        }
        if node.standbys > 0 {
            good.push("a standby guards the tunnels".into());
        }
        let good = good.into_iter().map(|text| (Level::Ok, text));
        good.chain(self.notes())
            .map(|(level, text)| level.line(&text))
            .collect()
    }
}

/// A line for each child, in the form that the gateway matches.
pub(super) fn traffic<'a>(tunnels: impl IntoIterator<Item = Status<'a>>) -> String {
    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
    let mut text = String::new();
    for tunnel in tunnels {
        for child in &tunnel.children {
            let _ = writeln!(
                text,
                "006 #{}: \"{}\", type=ESP, add_time={}, inBytes={}, outBytes={}, maxBytes=2^63B, id='{}'",
                child.inbound_spi.0,
                tunnel.name,
                now.saturating_sub(child.age).as_secs(),
                child.inbound.bytes,
                child.outbound.bytes,
                tunnel
                    .certificates
                    .remote
                    .map_or(&tunnel.peer.remote_id, |(id, _)| id),
            );
        }
    }
    text
}
