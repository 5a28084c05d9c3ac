//! Holds the ports at all times, and the state while no primary does.

use std::collections::BTreeSet;
use std::io;
use std::os::fd::OwnedFd;
use std::time::Duration;

use super::clock::{self, Retry};
use super::handover::relay::Relay;
use super::handover::{Links, Message, ProcessId, ProcessKind};
use super::owner::Owner;
use super::process::{Behaviour, Next, Process};
use super::resume::{self, Search};
use super::signals::{Signalled, Signals};
use super::state_dirs::StateDirs;
use super::{Error, Options};
use crate::control::{self, Call, Frontend, Host, Node, Server};
use crate::ike::{Command, Format, Role, Time};
use crate::net::HeldPorts;
use crate::xfrm::Kernel;

/// With no primary for this long, the gateway has moved to another node.
const NO_PRIMARY_LIMIT: Duration = Duration::from_secs(15 * 60);
/// How long a silent process delays the notice of readiness.
const INTRODUCTION_TIMEOUT: Duration = Duration::from_secs(2);
const PAUSE_AFTER_ERROR: Duration = Duration::from_secs(1);

struct Standby {
    options: Options,
    held: HeldPorts,
    relay: Relay,
    /// The primaries that have introduced themselves and wait for the state.
    claimants: Vec<ProcessId>,
    /// Since when no process has owned the state.
    vacant: Option<Time>,
    state_is_newer: bool,
    /// The gateway's tunnels are gone, and those of ikeep.toml are kept for good.
    past_deadline: bool,
    /// Until when readiness may wait for the others to tell their ports.
    starting: Option<Time>,
    introduced: Vec<ProcessId>,
    /// A standby that this one replaces has the control socket.
    awaits_control_socket: bool,
    /// For the lock, which a dying owner lets go of a moment after its links.
    relock: Retry,
    rebind: Retry,
}

pub async fn run(options: Options) -> Result<(), Error> {
    let mut signals = Signals::new()?;
    let kernel = Kernel::open()?;
    let state_dirs = StateDirs::new(&options, Role::Standby)?;
    let mut server = Server::default();
    if let Some(address) = options.metrics {
        server.listen_http(address)?;
    }
    let listening = server.listen(&options.control_socket);
    let awaits_control_socket = is_taken(listening.inspect_err(|it| tracing::warn!("{it}")));
    super::confine(Role::Standby)?;
    let links = Links::join(ProcessKind::Standby)?.expect("only a primary is ever turned away");
    let mut process = Process::new(kernel, state_dirs, links, Frontend::default(), server);
    let mut standby = Standby {
        options,
        held: HeldPorts::default(),
        relay: Relay::default(),
        claimants: Vec::new(),
        vacant: None,
        state_is_newer: false,
        past_deadline: false,
        starting: Some(clock::now() + INTRODUCTION_TIMEOUT),
        introduced: Vec::new(),
        awaits_control_socket,
        relock: Retry::new(Duration::from_millis(1), Duration::from_millis(500)),
        rebind: Retry::new(Duration::from_millis(100), Duration::from_secs(1)),
    };
    process.ports = process.state_dirs.saved_ports(process.kernel.stamp()?);
    standby.hold(&process.ports);
    // Exiting would close the ports, so whatever went wrong it starts over instead.
    while let Err(error) = process.run(&mut standby, &mut signals).await {
        tracing::error!("{error}");
        process.abandon();
        tokio::select! {
            () = tokio::time::sleep(PAUSE_AFTER_ERROR) => {}
            Signalled::Stop = signals.next() => break,
        }
    }
    Ok(())
}

fn is_taken(listening: io::Result<()>) -> bool {
    listening.is_err_and(|error| error.kind() == io::ErrorKind::AddrInUse)
}

impl Standby {
    fn hold(&mut self, ports: &BTreeSet<u16>) {
        ports.iter().for_each(|port| self.held.hold(*port));
    }

    fn try_take_over(&mut self, process: &mut Process, now: Time) -> Result<(), Error> {
        let Process {
            kernel, state_dirs, ..
        } = process;
        let found = resume::search(kernel, state_dirs, Role::Standby)?;
        let newer = matches!(found, Search::Newer);
        if newer && !self.state_is_newer {
            tracing::warn!("a later version of ikeep wrote the state, so only its ports are held");
        }
        self.state_is_newer = newer;
        match found {
            Search::Found(saved) => {
                self.relock.reset();
                tracing::info!("no primary runs; standing in for it");
                process.take_over(*saved, Role::Standby)?;
            }
            Search::Locked => self.relock.later(now),
            Search::Nothing | Search::Newer => self.relock.reset(),
        }
        Ok(())
    }

    /// Gives up the gateway's tunnels at the deadline, and otherwise tells when that is.
    fn watch_deadline(&mut self, process: &mut Process, now: Time) -> Option<Time> {
        let since = match &process.owner {
            Some(owner) => owner.orphaned(),
            None => self.vacant.filter(|_| !self.state_is_newer),
        };
        let deadline = since? + NO_PRIMARY_LIMIT;
        if now < deadline {
            self.past_deadline = false;
            return Some(deadline);
        }
        if self.past_deadline {
            return None;
        }
        let configured = |it: &&mut Owner| it.engine().has_configured_connections();
        if let Some(owner) = process.owner.as_mut().filter(configured) {
            self.past_deadline = true;
            let _ = owner.command(Command::DeleteWhackConnections);
        } else if process.owner.is_none() {
            self.held.free_all();
            process.ports.clear();
        } else if process.start_cleanup() {
            tracing::warn!("no primary for 15 minutes; removing the tunnels and freeing the ports");
        }
        None
    }

    fn reopen(&mut self, process: &mut Process, now: Time) {
        if self.rebind.take(now) {
            self.held.retry();
            self.awaits_control_socket = self.awaits_control_socket
                && is_taken(process.server.listen(&self.options.control_socket));
        }
        if self.held.is_complete() && !self.awaits_control_socket {
            self.rebind.reset();
        } else {
            self.rebind.later(now);
        }
    }

    fn announce_readiness(&mut self, process: &Process, now: Time) {
        let links = &process.links;
        let mut others =
            (links.present(ProcessKind::Primary)).chain(links.present(ProcessKind::Standby));
        let informed =
            |due: &mut Time| *due <= now || others.all(|it| self.introduced.contains(&it));
        if self.starting.take_if(informed).is_some() {
            self.introduced = Vec::new();
            tracing::info!("standing by");
            control::notify_ready();
        }
    }
}

impl Behaviour for Standby {
    fn settle(&mut self, process: &mut Process, now: Time) -> Result<Next, Error> {
        // A primary of an earlier version needs the state in its own format, which takes an owner.
        let is_earlier = |it| process.linked.get(it).and_then(|it| it.reads) < Some(Format::LATEST);
        if self.claimants.iter().any(is_earlier)
            && process.owner.is_none()
            && process.other_owner().is_none()
        {
            self.try_take_over(process, now)?;
        }
        let is_spent = (process.owner.as_ref()).is_some_and(|owner| owner.orphaned().is_none());
        if is_spent || !self.claimants.is_empty() {
            if process.owner.is_some() && !is_spent {
                tracing::info!("handing the tunnels to the primary");
            }
            process.hand_over()?;
        }
        for primary in std::mem::take(&mut self.claimants) {
            process.lend_current(primary)?;
            process.links.send(primary, &Message::Yielded, None);
        }

        self.relock.take(now);
        let no_primary = process.links.present(ProcessKind::Primary).next().is_none();
        if no_primary && process.owner.is_none() && process.other_owner().is_none() {
            self.vacant.get_or_insert(now);
            self.try_take_over(process, now)?;
        } else {
            self.vacant = None;
            self.relock.reset();
        }
        let deadline = self.watch_deadline(process, now);
        self.hold(&process.ports);
        self.reopen(process, now);
        self.announce_readiness(process, now);
        self.relay.tick(now);
        Ok(Next::Wait(clock::earliest([
            deadline,
            self.starting,
            self.relock.due,
            self.rebind.due,
            self.relay.next_timer(),
        ])))
    }

    fn hear(
        &mut self,
        process: &mut Process,
        from: ProcessId,
        message: Message,
        fd: Option<OwnedFd>,
    ) {
        match message {
            Message::Hold { ports } => process.ports.extend(ports),
            Message::Free { ports } => {
                for port in ports {
                    process.ports.remove(&port);
                    self.held.free(port);
                }
            }
            Message::Owning { owning, .. } => {
                if from.kind() == ProcessKind::Primary && !owning {
                    self.claimants.push(from);
                }
                self.introduced.extend(self.starting.map(|_| from));
            }
            Message::Answer { id, success } => self.relay.answered(id, success, fd),
            Message::Release => {
                self.cleaned(process);
                process.links.send(from, &Message::Released, None);
            }
            _ => {}
        }
    }

    fn is_open(&self, _: &Process) -> bool {
        self.starting.is_none()
    }

    fn serve(&mut self, process: &mut Process, call: Call) {
        if let Some(owner) = process.other_owner() {
            return self.relay.ask(&process.links, owner, call, clock::now());
        }
        let home = process.state_dirs.home();
        let node = Node {
            role: Role::Standby,
            bind_errors: Vec::new(),
            state_dir: process.state_dirs.home_path().into(),
            state_on_tmpfs: home.is_some_and(|home| home.is_in_memory()),
            save_error: process.state_dirs.home_error().map(str::to_owned),
            copy_error: None,
            log_lines_dropped: crate::log::dropped(),
            standbys: process.standbys() + 1,
            takeovers: 0,
            generation: 0,
        };
        let reply = process.frontend.serve_idle(&call.request, &node);
        call.answer(reply);
    }

    fn cleaned(&mut self, process: &mut Process) {
        process.ports.clear();
        self.held.free_all();
    }
}
