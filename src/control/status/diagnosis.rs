//! What is wrong with a tunnel or with the node, and what to do next.

use std::fmt;

use super::Report;
use crate::ike::{Role, State, Status};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Level {
    Ok,
    Warning,
    Error,
}

impl Level {
    pub fn word(self) -> &'static str {
        match self {
            Self::Ok => "ok",
            Self::Warning => "warning",
            Self::Error => "error",
        }
    }

    pub fn line(self, text: &str) -> String {
        format!("{}: {text}\n", self.word())
    }
}

#[derive(serde::Serialize)]
pub(super) struct Problem {
    cause: &'static str,
    message: String,
    advice: &'static str,
}

impl fmt::Display for Problem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}; {}", self.message, self.advice)
    }
}

impl Report<'_> {
    pub(super) fn problem(&self, tunnel: &Status<'_>) -> Option<Problem> {
        let problem = |cause, message, advice| {
            Some(Problem {
                cause,
                message,
                advice,
            })
        };
        let mut bind_errors = self.node.bind_errors.iter();
        // Without its port a tunnel hears no answer, which is not the peer's fault.
        if let Some((listener, _)) =
            bind_errors.find(|(it, _)| tunnel.listeners.contains(&Some(*it)))
            && tunnel.state != State::Up
        {
            let message = format!("UDP port {} is taken or cannot be opened", listener.port);
            return problem(
                "port_taken",
                message,
                "`ss -ulpn` shows who has it; stop that program",
            );
        }
        if let Some(cause) = &tunnel.cause {
            return problem(cause.label(), cause.to_string(), cause.advice());
        }
        let child = tunnel.children.last().filter(|child| child.one_way)?;
        let advice = if child.encapsulated {
            "check the routes and firewalls behind the peer"
        } else {
            "a firewall may drop ESP (IP protocol 50); force UDP encapsulation"
        };
        problem("one_way", "ESP goes out and none comes back".into(), advice)
    }

    pub(super) fn notes(&self) -> Vec<(Level, String)> {
        let node = self.node;
        let mut errors = self.file_errors.clone();
        errors.extend(node.bind_errors.iter().map(|(_, why)| why.clone()));
        if node.role == Role::Standby {
            errors.push("the primary is not running, so no new IKE SA can be made".into());
        }
        if let Some(why) = &node.save_error {
            errors.push(format!(
                "the state is not being saved, so the next restart negotiates every tunnel \
                 again and may cost traffic: {why}"
            ));
        }

        let mut warnings = Vec::new();
        if node.role == Role::Primary && node.standbys == 0 {
            let mut children = self.tunnels.iter().flat_map(|tunnel| &tunnel.children);
            warnings.push(String::from(if children.any(|child| child.encapsulated) {
                "the next restart would cost traffic: ESP in UDP is received only while an ikeep \
                 runs, and there is no standby; run `ikeep standby`"
            } else {
                "there is no standby, so an outage that outlasts the peer's liveness probes \
                 would cost traffic; run `ikeep standby`"
            }));
        }
        if node.log_lines_dropped > 0 {
            warnings.push(format!(
                "{} log lines were dropped, because standard error does not take them; check the \
                 program or the disk that receives the log",
                node.log_lines_dropped
            ));
        }
        if let Some(why) = &node.copy_error {
            warnings.push(format!(
                "a copy of the state is missing, so the tunnels may be negotiated again if the \
                 primary and the standby are both down: {why}"
            ));
        }
        if !node.state_on_tmpfs && !node.state_dir.as_os_str().is_empty() {
            warnings.push(format!(
                "the state in {} holds keys and is not on tmpfs; set IKEEP_STATE_DIR to a \
                 directory that is",
                node.state_dir.display()
            ));
        }
        let errors = errors.into_iter().map(|text| (Level::Error, text));
        errors
            .chain(warnings.into_iter().map(|text| (Level::Warning, text)))
            .collect()
    }
}
