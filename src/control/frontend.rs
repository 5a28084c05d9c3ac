//! What the daemon does for each request.

use std::cell::RefCell;
use std::collections::BTreeSet;

use super::files::{Files, Sources};
use super::host::{named, run};
use super::status::{self, Report};
use super::{Host, Node, Reply, Request, notify_ready};

use crate::ike::{Command, CommandError, Event, Role, Status};
use crate::log;
use crate::metrics::{self, Counters};

const NO_PRIMARY: &str = "the primary is not running, and a standby changes nothing";

/// Every method takes `&self`, so that a host may report an event while it is being served.
/// The default reads no file, as a standby needs.
#[derive(Default)]
pub struct Frontend {
    files: RefCell<Files>,
    counters: RefCell<Counters>,
    events: RefCell<log::Events>,
}

impl Frontend {
    pub fn new(sources: Sources) -> Self {
        Self {
            files: Files::new(sources).into(),
            ..Self::default()
        }
    }

    /// Gives a resumed engine its keys and ikeep.toml's tunnels. Call it before the first datagram.
    pub fn start(&self, host: &mut dyn Host) {
        self.files.borrow_mut().start(host);
        tracing::info!("ikeep {} is ready", env!("CARGO_PKG_VERSION"));
        notify_ready();
    }

    /// Follows up on files that change with no call to say so. Call it every few seconds.
    pub fn tick(&self, host: &mut dyn Host) {
        self.files.borrow_mut().tick(host);
    }

    /// For SIGHUP, which has nobody to tell but the log.
    pub fn reload(&self, host: &mut dyn Host) {
        let _logged = self.serve(&Request::Reload, host);
    }

    pub fn report(&self, event: Event) {
        self.counters.borrow_mut().count(&event.kind);
        self.events.borrow_mut().log(&event);
    }

    pub fn serve(&self, request: &Request, host: &mut dyn Host) -> Reply {
        match request {
            Request::Metrics
            | Request::Status { .. }
            | Request::TrafficStatus(_)
            | Request::PlutoStatus
            | Request::PlutoStates => {
                host.refresh_usage();
                self.look(request, host)
            }
            Request::Health | Request::Doctor | Request::IsUp(_) => self.look(request, host),
            _ if host.node().role == Role::Standby => Err(NO_PRIMARY.into()),
            // A section's refusal is logged where it is noted, and only once however often it is asked for.
            Request::Load { .. } => self.change(request, host),
            _ => self
                .change(request, host)
                .inspect_err(|why| tracing::warn!("{why}")),
        }
    }

    /// For a standby that neither owns the state nor can relay to its owner.
    pub fn serve_idle(&self, request: &Request, node: &Node) -> Reply {
        self.describe(request, Vec::new(), node)
    }

    fn look(&self, request: &Request, host: &mut dyn Host) -> Reply {
        let name = match request {
            Request::TrafficStatus(name) => {
                run(host, Command::Polled)?;
                return Ok(match name {
                    Some(name) => status::traffic(select(host, Some(name))?),
                    None => status::traffic(host.engine().status_of_served(host.now())),
                });
            }
            Request::Status { name, .. } => name.as_deref(),
            Request::IsUp(name) => Some(name.as_str()),
            _ => None,
        };
        self.describe(request, select(host, name)?, &host.node())
    }

    fn describe(&self, request: &Request, tunnels: Vec<Status<'_>>, node: &Node) -> Reply {
        let report = Report {
            tunnels,
            node,
            file_errors: self.files.borrow().errors().collect(),
        };
        match request {
            Request::Metrics => Ok(metrics::render(
                report.facts(),
                &report.tunnels,
                &self.counters.borrow(),
            )),
            Request::PlutoStatus => {
                Ok(status::pluto::connections(&report.tunnels) + "\n" + &report.text(false))
            }
            Request::PlutoStates => Ok(status::pluto::states(&report.tunnels)),
            Request::Health => report.health(),
            Request::Doctor => Ok(report.findings()),
            Request::IsUp(_) => report.all_up(),
            Request::Status { json: true, .. } => Ok(report.json()),
            Request::Status { name, .. } => Ok(report.text(name.is_some())),
            _ => Err(NO_PRIMARY.into()),
        }
    }

    fn change(&self, request: &Request, host: &mut dyn Host) -> Reply {
        let mut said = String::new();
        match request {
            Request::Add(connection) => {
                run(host, Command::Add(connection.clone()))?;
                self.files.borrow_mut().note_add(host);
                said = format!("002 \"{}\": added IKEv2 connection\n", connection.name);
            }
            Request::Load { name, file } => {
                self.files
                    .borrow_mut()
                    .load_section(name, file.as_deref(), host)?;
                said = format!("\"{name}\": added IKEv2 connection\n");
            }
            Request::Delete(name) if self.files.borrow_mut().unload_section(name, host) => {}
            Request::Route(name) => each(host, name, Command::Route)?,
            Request::Initiate(name) => each(host, name, Command::Initiate)?,
            Request::Down(name) => each(host, name, Command::Down)?,
            Request::Delete(name) => match host.command(Command::Delete(name.clone())) {
                // The gateway repeats its calls.
                Ok(()) | Err(CommandError::Unknown(_)) => {}
                Err(error) => return Err(error.to_string()),
            },
            Request::Rekey { name, ike } => rekey(host, name, *ike)?,
            Request::Listen => {
                self.files.borrow_mut().reload_certificates(host);
                self.files.borrow_mut().reload_secrets(host)?;
                said = "002 listening for IKE messages\n".into();
            }
            Request::Reload => {
                said = self.reload_files(host)?;
                tracing::info!("{said}");
                said.push('\n');
            }
            Request::Debug(on) => log::set_debug(*on),
            _ => return self.look(request, host),
        }
        Ok(said)
    }

    fn reload_files(&self, host: &mut dyn Host) -> Reply {
        let mut files = self.files.borrow_mut();
        let counts = [files.reload_sections(host), files.reload_config(host)];
        let connections = counts
            .into_iter()
            .flatten()
            .reduce(|one, other| one + other);
        let keys = files.reload_secrets(host);
        let errors: Vec<_> = files.errors().collect();
        match connections {
            _ if !errors.is_empty() => Err(errors.join("\n")),
            Some(connections) => Ok(format!("reloaded; connections: {connections}")),
            None => Ok(format!("reloaded; no ikeep.toml; keys: {}", keys?)),
        }
    }
}

/// All connections, or the one of that name, or all pairs of the tunnel of that name.
fn select<'a>(host: &'a dyn Host, name: Option<&str>) -> Result<Vec<Status<'a>>, String> {
    let Some(name) = name else {
        return Ok(host.engine().status(host.now()).collect());
    };
    match named(host, name) {
        none if none.is_empty() => Err(CommandError::Unknown(name.into()).to_string()),
        pairs => Ok(pairs),
    }
}

fn each(host: &mut dyn Host, name: &str, command: fn(String) -> Command) -> Result<(), String> {
    let selected = select(host, Some(name))?;
    let names: Vec<String> = selected.into_iter().map(|it| it.name.into()).collect();
    names
        .into_iter()
        .try_for_each(|name| run(host, command(name)))
}

/// Pairs that are not up are passed over, and an IKE SA that several share is rekeyed once.
fn rekey(host: &mut dyn Host, name: &str, ike: bool) -> Result<(), String> {
    let mut peers = BTreeSet::new();
    let names: Vec<String> = (select(host, Some(name))?.into_iter())
        .filter(|it| !it.children.is_empty() && (!ike || peers.insert(it.peer)))
        .map(|it| it.name.into())
        .collect();
    if names.is_empty() {
        return Err(CommandError::NotUp(name.into()).to_string());
    }
    names
        .into_iter()
        .try_for_each(|name| run(host, Command::Rekey { name, ike }))
}
