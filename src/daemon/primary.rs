//! The daemon proper: it gets the state from whoever has it, and keeps it until it stops.

use std::time::Duration;

use super::clock::{self, Retry};
use super::handover::{Links, ProcessKind};
use super::process::{Behaviour, Next, Process};
use super::resume::{self, Saved, Search};
use super::signals::{Signalled, Signals};
use super::state_dirs::StateDirs;
use super::{Error, Options, watchdog};
use crate::control::{Call, Frontend, Host, Server};
use crate::crypto::{Cipher, OsRandom, Protection, Random};
use crate::ike::{Role, Time};
use crate::net::HeldPorts;
use crate::xfrm::Kernel;

/// A standby that is silent for longer is not waited for, unless it may have the state.
const YIELD_TIMEOUT: Duration = Duration::from_millis(500);
/// After this long the wait is logged, and requests are refused with its cause.
const LONG_WAIT: Duration = Duration::from_secs(2);

const BEHIND_PRIMARY: &str = "waiting for another ikeep daemon in this network namespace to stop; \
    the tunnels are left as they are";
const BEHIND_OWNER: &str = "waiting for the ikeep process that has the state, which does not \
    answer; the tunnels are left as they are; continue or kill that process";

pub async fn run(options: Options, frontend: Frontend) -> Result<(), Error> {
    let mut signals = Signals::new()?;
    let mut kernel = Kernel::open()?;
    let mut state_dirs = StateDirs::new(&options, Role::Primary)?;
    // Encapsulated traffic flows from here on, before the journals are even read.
    let mut held = HeldPorts::default();
    (state_dirs.saved_ports(kernel.stamp()?).into_iter()).for_each(|port| held.hold(port));
    let mut server = Server::default();
    server.listen(&options.control_socket)?;
    if let Some(address) = options.metrics {
        server.listen_http(address)?;
    }
    super::confine(Role::Primary)?;
    let Some(links) = join(&mut signals, &mut server).await? else {
        return Ok(());
    };
    let mut process = Process::new(kernel, state_dirs, links, frontend, server);
    let claim = Claim::new();
    let mut primary = Primary { claim, held };
    process.run(&mut primary, &mut signals).await.map(drop)
}

/// Waits until no other primary is present. `None` if a signal ends the wait.
async fn join(signals: &mut Signals, server: &mut Server) -> Result<Option<Links>, Error> {
    let mut wait = Wait::new(BEHIND_PRIMARY);
    loop {
        if let Some(links) = Links::join(ProcessKind::Primary)? {
            return Ok(Some(links));
        }
        watchdog::feed()?;
        wait.go_on(clock::now());
        // Random, so that two that started together do not keep each other out.
        let pause = Duration::from_millis(10 + OsRandom.u64() % 200);
        tokio::select! {
            () = tokio::time::sleep(pause) => {}
            call = server.next(), if wait.is_long => call.answer(Err(BEHIND_PRIMARY.into())),
            Signalled::Stop = signals.next() => return Ok(None),
        }
    }
}

struct Wait {
    cause: &'static str,
    since: Time,
    is_long: bool,
}

impl Wait {
    fn new(cause: &'static str) -> Self {
        Self {
            cause,
            since: clock::now(),
            is_long: false,
        }
    }

    fn go_on(&mut self, now: Time) {
        if !self.is_long && now.since(self.since) >= LONG_WAIT {
            self.is_long = true;
            tracing::warn!("{}", self.cause);
        }
    }
}

/// The way to the state for a process that joined as the primary. Standbys yield to it on sight.
pub struct Claim {
    wait: Wait,
    pub retry: Retry,
}

impl Claim {
    pub fn new() -> Self {
        Self {
            wait: Wait::new(BEHIND_OWNER),
            retry: Retry::new(Duration::from_millis(2), Duration::from_millis(250)),
        }
    }

    /// `None`: try again at `retry`, or after an event on a link.
    pub fn attempt(
        &mut self,
        process: &mut Process,
        now: Time,
    ) -> Result<Option<Box<Saved>>, Error> {
        self.retry.take(now);
        self.retry.later(now);
        let has_yielded = |it| process.linked.get(&it).is_some_and(|it| it.yielded);
        let all_yielded = process.links.present(ProcessKind::Standby).all(has_yielded);
        if !all_yielded && now.since(self.wait.since) < YIELD_TIMEOUT {
            return Ok(None);
        }
        let Process {
            kernel, state_dirs, ..
        } = process;
        match resume::search(kernel, state_dirs, Role::Primary)? {
            Search::Found(saved) => return Ok(Some(saved)),
            // A silent standby may have a current directory that only it can reach.
            Search::Nothing if all_yielded || kernel.stamp()?.is_none() => {
                return resume::fresh(kernel, state_dirs).map(Some);
            }
            _ => self.wait.go_on(now),
        }
        Ok(None)
    }
}

struct Primary {
    claim: Claim,
    /// Until the engine has its own sockets.
    held: HeldPorts,
}

impl Behaviour for Primary {
    fn settle(&mut self, process: &mut Process, now: Time) -> Result<Next, Error> {
        if process.owner.is_some() {
            return Ok(Next::Wait(None));
        }
        let Some(saved) = self.claim.attempt(process, now)? else {
            return Ok(Next::Wait(self.claim.retry.due));
        };
        let frontend = process.frontend.clone();
        let owner = process.take_over(*saved, Role::Primary)?;
        self.held.free_all();
        let first = owner.node().generation == 1;
        frontend.start(owner);
        if first {
            // The first SA since the boot makes the kernel load modules, which takes long on a busy
            // node. Ending the process would not help that, and it has no tunnel to hand over yet.
            let _ = super::watchdog::pause();
            check_esp(&mut process.kernel);
            let _ = super::watchdog::feed();
        }
        Ok(Next::Wait(None))
    }

    fn is_open(&self, process: &Process) -> bool {
        process.owner.is_some() || self.claim.wait.is_long
    }

    fn serve(&mut self, _: &mut Process, call: Call) {
        call.answer(Err(BEHIND_OWNER.into()));
    }

    fn tick(&mut self, process: &mut Process) {
        if let Some(owner) = &mut process.owner {
            process.frontend.tick(owner);
        }
    }

    fn reload(&mut self, process: &mut Process) {
        if let Some(owner) = &mut process.owner {
            process.frontend.reload(owner);
        }
    }
}

/// Not fatal: the module can be loaded while the daemon runs.
fn check_esp(kernel: &mut Kernel) {
    let probed = Protection::new(Cipher::Aes256Gcm, None).map(|it| kernel.probe(it, false, false));
    if let Some(Err(error)) = probed {
        tracing::error!(
            "this kernel does not take an ESP SA, so no tunnel can come up: {error}; \
             `ikeep doctor` lists what it lacks"
        );
    }
}
