//! The event loop, and what a primary, a standby and `ikeep cleanup` all do in it.

use std::collections::{BTreeMap, BTreeSet};
use std::future::pending;
use std::os::fd::{AsFd, OwnedFd};
use std::rc::Rc;
use std::time::Duration;

use super::clock::{self, Alarm};
use super::deletions::Deletions;
use super::handover::{LinkEvent, Links, Message, ProcessId, ProcessKind, relay};
use super::owner::{Owner, OwnerEvent};
use super::resume::Saved;
use super::signals::{Signalled, Signals};
use super::state_dirs::StateDirs;
use super::{Error, watchdog};
use crate::control::{Call, Frontend, Host, Request, Server};
use crate::ike::{Command, Engine, Format, Role, Time};
use crate::store::Directory;
use crate::sys;
use crate::xfrm::Kernel;

/// The next owner gets the processor first.
const WIPE_DELAY: Duration = Duration::from_secs(1);
/// Whatever has deleted one file is given this long to finish, before the files are made again.
const REPAIR_DELAY: Duration = Duration::from_millis(200);

/// What sets one kind of process apart.
pub trait Behaviour {
    /// Acts on the state of things, after any event on a link and when its time has come.
    fn settle(&mut self, process: &mut Process, now: Time) -> Result<Next, Error>;

    /// A message that [`Process`] has already taken note of.
    fn hear(&mut self, _: &mut Process, _: ProcessId, _: Message, _: Option<OwnedFd>) {}

    /// Requests wait in their queue while this is false.
    fn is_open(&self, process: &Process) -> bool;

    /// A request that came while this process does not own the state.
    fn serve(&mut self, process: &mut Process, call: Call);

    /// Called at least once in each period of the watchdog.
    fn tick(&mut self, _: &mut Process) {}

    fn reload(&mut self, _: &mut Process) {}

    /// This process, or the owner of the state, has removed everything.
    fn cleaned(&mut self, _: &mut Process) {}
}

pub enum Next {
    /// For an event, or until this time.
    Wait(Option<Time>),
    Exit,
}

/// What a linked process has said of itself.
#[derive(Default)]
pub struct LinkedProcess {
    pub owning: bool,
    pub yielded: bool,
    /// The latest format of saved state that it reads, once it has said so.
    pub reads: Option<Format>,
}

pub struct Process {
    /// First, so that its ports and lock are free by the time the others see this process leave.
    pub owner: Option<Owner>,
    pub links: Links,
    pub linked: BTreeMap<ProcessId, LinkedProcess>,
    pub state_dirs: StateDirs,
    pub kernel: Kernel,
    pub frontend: Rc<Frontend>,
    pub server: Server,
    /// The ports that this process tells the others to hold.
    pub ports: BTreeSet<u16>,
    /// The directories in use that they were last told of.
    shared: Vec<Rc<Directory>>,
    cleaning: bool,
    deletions: Deletions,
    /// When [`Process::inspect`] is next due.
    inspection: Time,
    /// The engine of the last ownership, and when to wipe it.
    spent: Option<(Time, Engine)>,
}

impl Process {
    pub fn new(
        kernel: Kernel,
        state_dirs: StateDirs,
        links: Links,
        frontend: Frontend,
        server: Server,
    ) -> Self {
        Self {
            owner: None,
            links,
            linked: BTreeMap::new(),
            state_dirs,
            kernel,
            frontend: Rc::new(frontend),
            server,
            ports: BTreeSet::new(),
            shared: Vec::new(),
            cleaning: false,
            deletions: Deletions::default(),
            inspection: Time(0),
            spent: None,
        }
    }

    /// Returns the signal that stopped it, or `None` if the behaviour was done.
    pub async fn run(
        &mut self,
        behaviour: &mut dyn Behaviour,
        signals: &mut Signals,
    ) -> Result<Option<Signalled>, Error> {
        watchdog::feed()?;
        let mut alarm = Alarm::new()?;
        let mut due = Some(Time(0));
        loop {
            let now = clock::now();
            if self.inspection <= now {
                self.inspect(now)?;
                behaviour.tick(self);
            }
            if self.review(behaviour)? || due.is_some_and(|due| due <= now) {
                if self.links.rescan.take(now) {
                    self.links.scan(now);
                }
                let Next::Wait(until) = behaviour.settle(self, now)? else {
                    return Ok(None);
                };
                self.tidy()?;
                let wipe = self.wipe(now);
                due = clock::earliest([until, wipe, self.links.rescan.due]);
                if self.review(behaviour)? {
                    due = Some(now);
                }
            }
            let timer = self.owner.as_mut().and_then(Owner::next_timer);
            alarm.ring_by(clock::earliest([due, timer, Some(self.inspection)]))?;
            let open = behaviour.is_open(self);
            tokio::select! {
                event = next(&mut self.owner) => {
                    self.owner.as_mut().map(|owner| owner.handle(event)).transpose()?;
                }
                rung = alarm.rung() => {
                    rung?;
                    if let Some(owner) = &mut self.owner {
                        owner.tick(clock::now(), &mut self.state_dirs)?;
                    }
                }
                call = self.server.next(), if open => {
                    if matches!(call.request, Request::Status { .. } | Request::Doctor) {
                        self.repair()?;
                    }
                    match &mut self.owner {
                        Some(owner) => {
                            let reply = self.frontend.serve(&call.request, owner);
                            owner.fatal.take().map_or(Ok(()), Err)?;
                            call.answer(reply);
                        }
                        None => {
                            behaviour.serve(self, call);
                            due = Some(Time(0));
                        }
                    }
                }
                event = self.links.next() => {
                    self.hear(behaviour, event)?;
                    due = Some(Time(0));
                }
                signal = signals.next() => match signal {
                    Signalled::Reload => behaviour.reload(self),
                    Signalled::Deletion => {
                        self.inspection = self.inspection.min(clock::now() + REPAIR_DELAY);
                    }
                    Signalled::Stop => {
                        self.stop();
                        return Ok(Some(signal));
                    }
                },
            }
        }
    }

    /// The one thing that wakes an idle process: it shows life, and looks for files that are gone.
    fn inspect(&mut self, now: Time) -> Result<(), Error> {
        watchdog::feed()?;
        self.inspection = now + watchdog::PERIOD;
        self.server.repair();
        self.deletions = Deletions::watch(&self.shared, self.server.path());
        self.repair()
    }

    /// Makes the state directory and its files again if they were deleted.
    fn repair(&mut self) -> Result<(), Error> {
        let has_new_home = self.state_dirs.follow_home();
        if let Some(owner) = &mut self.owner {
            owner.repair(&mut self.state_dirs)?;
        }
        if has_new_home {
            self.tidy()?;
            for id in self.linked.keys() {
                lend(&self.links, *id, &self.state_dirs, &self.shared);
            }
        }
        Ok(())
    }

    fn stop(&mut self) {
        let Some(mut owner) = self.owner.take() else {
            return;
        };
        let _ = owner.command(Command::Shutdown);
        tracing::info!("stopping; the tunnels stay up");
        if let Err(error) = owner.hand_over(&mut self.state_dirs) {
            tracing::error!("{error}");
        }
    }

    pub fn take_over(&mut self, saved: Saved, role: Role) -> Result<&mut Owner, Error> {
        let owner = Owner::resume(saved, role, self.frontend.clone())?;
        self.links.broadcast(&Message::owning(true), None);
        self.owner = Some(owner);
        // Before any tunnel is defined, since the format decides whether it offers ML-KEM.
        self.choose_format()?;
        self.owner.as_mut().ok_or_else(Error::bug)
    }

    pub fn hand_over(&mut self) -> Result<(), Error> {
        self.choose_format()?;
        if let Some(owner) = self.owner.take() {
            let engine = owner.hand_over(&mut self.state_dirs)?;
            self.spent = Some((clock::now() + WIPE_DELAY, engine));
            self.abandon();
        }
        Ok(())
    }

    /// Lets go of the state as a crash would.
    pub fn abandon(&mut self) {
        self.owner = None;
        self.shared.clear();
        self.cleaning = false;
        self.links.broadcast(&Message::owning(false), None);
    }

    /// False if one is under way already, or if this process is not the owner.
    pub fn start_cleanup(&mut self) -> bool {
        let Some(owner) = self.owner.as_mut().filter(|_| !self.cleaning) else {
            return false;
        };
        self.cleaning = true;
        let _ = owner.command(Command::Cleanup);
        true
    }

    /// The linked process that owns the state.
    pub fn other_owner(&self) -> Option<ProcessId> {
        let owner = self.linked.iter().find(|(_, it)| it.owning);
        owner.map(|(id, _)| *id)
    }

    pub fn standbys(&self) -> u32 {
        let standbys = self
            .linked
            .keys()
            .filter(|it| it.kind() == ProcessKind::Standby);
        standbys.count() as u32
    }

    /// Passes on what the owner's last step changed. Tells whether the behaviour has to settle.
    fn review(&mut self, behaviour: &mut dyn Behaviour) -> Result<bool, Error> {
        let Some(owner) = &mut self.owner else {
            return Ok(false);
        };
        owner.fatal.take().map_or(Ok(()), Err)?;
        let changed = owner.ports_changed()?.filter(|it| *it != self.ports);
        let relistened = changed.is_some();
        if let Some(ports) = changed {
            let hold = ports.difference(&self.ports).copied().collect();
            let free = self.ports.difference(&ports).copied().collect();
            self.links.broadcast(&Message::Hold { ports: hold }, None);
            self.links.broadcast(&Message::Free { ports: free }, None);
            self.ports = ports;
        }
        if owner.directories().ne(&self.shared) {
            self.shared = owner.directories().cloned().collect();
            self.deletions = Deletions::watch(&self.shared, self.server.path());
            for id in self.linked.keys() {
                lend(&self.links, *id, &self.state_dirs, &self.shared);
            }
        }
        if !(self.cleaning && owner.engine().is_empty()) {
            return Ok(relistened);
        }
        owner.erase()?;
        self.cleaning = false;
        tracing::info!("removed all tunnels and their state");
        self.links.broadcast(&Message::Cleaned, None);
        behaviour.cleaned(self);
        Ok(true)
    }

    /// Tells when to call again.
    fn wipe(&mut self, now: Time) -> Option<Time> {
        if self.spent.take_if(|(at, _)| *at <= now).is_some() {
            sys::trim_heap();
        }
        self.spent.as_ref().map(|(at, _)| *at)
    }

    /// Has the state saved in the latest format that every process which may resume it can read:
    /// those that are present, and the primary that ran last.
    fn choose_format(&mut self) -> Result<(), Error> {
        let Some(owner) = &mut self.owner else {
            return Ok(());
        };
        let (current, limit) = owner.formats();
        let others = (self.links.present(ProcessKind::Primary))
            .chain(self.links.present(ProcessKind::Standby));
        // One that has yet to say keeps the format from rising.
        let reads = |member| self.linked.get(&member).and_then(|it| it.reads);
        let wanted = others
            .map(|it| reads(it).unwrap_or(current))
            .fold(limit, Format::min);
        match wanted == current {
            true => Ok(()),
            false => owner.save_as(wanted),
        }
    }

    /// Brings the owner in line with who is there and what they lend.
    fn tidy(&mut self) -> Result<(), Error> {
        self.choose_format()?;
        let standbys = self.standbys();
        let Some(owner) = &mut self.owner else {
            let current = self.state_dirs.current(self.kernel.stamp()?);
            (self.state_dirs).tidy(|it| current.iter().any(|current| **current == *it));
            return Ok(());
        };
        owner.standbys = standbys;
        (self.state_dirs).tidy(|it| owner.directories().any(|current| **current == *it));
        owner.relocate(&mut self.state_dirs)
    }

    fn hear(&mut self, behaviour: &mut dyn Behaviour, event: LinkEvent) -> Result<(), Error> {
        let (from, message, mut fd) = match event {
            LinkEvent::Linked(id) => {
                self.linked.insert(id, LinkedProcess::default());
                return self.introduce(id);
            }
            LinkEvent::Unlinked(id) => {
                let now = clock::now();
                self.state_dirs.lender_left(id);
                if self.linked.remove(&id).is_none() {
                    self.links.rescan.later(now);
                    return Ok(());
                }
                self.links.rescan.reset();
                self.links.scan(now);
                return Ok(());
            }
            LinkEvent::Message(from, message, fd) => (from, message, fd),
        };
        let sender = self.linked.entry(from).or_default();
        match &message {
            Message::Directory {
                label,
                purpose,
                relayed,
            } => match fd.take().map(|fd| Directory::adopt(fd, label.clone())) {
                Some(Ok(directory)) => self.state_dirs.borrow(directory, *purpose, from, *relayed),
                Some(Err(error)) => tracing::warn!("cannot use the directory {label}: {error}"),
                None => {}
            },
            Message::Owning { owning, reads } => {
                (sender.owning, sender.reads) = (*owning, Some(*reads));
            }
            Message::Yielded => sender.yielded = true,
            Message::Ask { id, request } => {
                let reply = match &mut self.owner {
                    Some(owner) => self.frontend.serve(request, owner),
                    None => Err("the tunnels are changing hands; try again".into()),
                };
                relay::answer(&self.links, from, *id, &reply);
            }
            Message::Cleanup => _ = self.start_cleanup(),
            Message::Cleaned => behaviour.cleaned(self),
            _ => {}
        }
        behaviour.hear(self, from, message, fd);
        Ok(())
    }

    fn introduce(&mut self, to: ProcessId) -> Result<(), Error> {
        self.lend_current(to)?;
        let ports = self.ports.iter().copied().collect();
        self.links.send(to, &Message::Hold { ports }, None);
        let owning = self.owner.is_some();
        self.links.send(to, &Message::owning(owning), None);
        Ok(())
    }

    pub fn lend_current(&mut self, to: ProcessId) -> Result<(), Error> {
        let current = self.state_dirs.current(self.kernel.stamp()?);
        lend(&self.links, to, &self.state_dirs, &current);
        Ok(())
    }
}

fn lend(links: &Links, to: ProcessId, state_dirs: &StateDirs, current: &[Rc<Directory>]) {
    for dir in state_dirs.to_lend(current) {
        let message = Message::Directory {
            label: dir.directory.label().to_owned(),
            purpose: dir.purpose,
            relayed: dir.is_borrowed(),
        };
        links.send(to, &message, Some(dir.directory.as_fd()));
    }
}

async fn next(owner: &mut Option<Owner>) -> OwnerEvent {
    match owner {
        Some(owner) => owner.next().await,
        None => pending().await,
    }
}
