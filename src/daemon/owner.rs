//! The engine at work: its inputs are gathered here, and its actions carried out.

use std::collections::{BTreeSet, VecDeque};
use std::io;
use std::panic::{self, AssertUnwindSafe};
use std::rc::Rc;
use std::time::Duration;

use super::Error;
use super::clock::{self, Retry, WallClock};
use super::resume::Saved;
use super::saver::Saver;
use super::state_dirs::StateDirs;
use super::workers::{Done, Workers};
use crate::control::{Frontend, Host, Node};
use crate::ike::{
    self, Action, Command, CommandError, Engine, Format, Input, KernelEvent, KernelOp, Listener,
    Role, SaId, Time,
};
use crate::net::{self, Change, Received, Sockets, Watch};
use crate::queue::EspQueue;
use crate::store::{Directory, Store};
use crate::sys;
use crate::work;
use crate::xfrm::{Events, Kernel, Refused};

/// The heap is trimmed this long after a burst of at least [`BURST`] actions began.
const TRIM_DELAY: Duration = Duration::from_secs(2);
const BURST: usize = 256;

pub struct Owner {
    role: Role,
    engine: Engine,
    frontend: Rc<Frontend>,
    kernel: Kernel,
    events: Events,
    queue: EspQueue,
    watch: Watch,
    /// Before the saver, so that the ports are free by the time the lock is.
    sockets: Sockets,
    saver: Saver,
    workers: Workers,
    wall_clock: WallClock,
    rebind: Retry,
    /// When a journal that was set aside is to go.
    expiry: Option<Time>,
    /// Actions since the heap was last trimmed, and when it will be next.
    churn: (usize, Option<Time>),
    /// The engine asked for other listeners since [`Owner::ports_changed`] was last called.
    relistened: bool,
    /// Once set, nothing more is done: the next process resumes from what is saved.
    pub fatal: Option<Error>,
    pub standbys: u32,
}

pub enum OwnerEvent {
    Datagram(Received),
    Kernel(io::Result<Vec<KernelEvent>>),
    Network(io::Result<Change>),
    Done(Done),
}

/// Requests to the kernel that came in a row, and can share system calls. Readings go first.
#[derive(Default)]
struct Batch {
    measures: Vec<SaId>,
    ops: Vec<KernelOp>,
}

impl Batch {
    fn takes(&self, action: &Action) -> bool {
        match action {
            Action::Measure(_) => self.ops.is_empty(),
            Action::Kernel(_) => true,
            _ => false,
        }
    }
}

impl Owner {
    pub fn resume(saved: Saved, role: Role, frontend: Rc<Frontend>) -> Result<Self, Error> {
        let mut kernel = Kernel::open()?;
        // Both before the tables and addresses are read, so that no change falls in between.
        let events = Events::open(&mut kernel)?;
        let watch = Watch::open()?;
        let (engine, mut saver) = saved.resume(&mut kernel, role)?;
        let now = clock::now();
        let mut owner = Self {
            role,
            engine,
            frontend,
            kernel,
            events,
            queue: EspQueue::default(),
            watch,
            sockets: Sockets::default(),
            expiry: saver.expire(now),
            saver,
            workers: Workers::new(),
            wall_clock: WallClock::default(),
            rebind: Retry::new(Duration::from_millis(50), Duration::from_secs(1)),
            churn: (0, Some(now + TRIM_DELAY)),
            relistened: true,
            fatal: None,
            standbys: 0,
        };
        owner.step(|_| ());
        Ok(owner)
    }

    /// Cancelling loses nothing.
    pub async fn next(&mut self) -> OwnerEvent {
        tokio::select! {
            Some(received) = self.sockets.next() => OwnerEvent::Datagram(received),
            events = self.events.next() => OwnerEvent::Kernel(events),
            change = self.watch.next() => OwnerEvent::Network(change),
            Some(done) = self.workers.next() => OwnerEvent::Done(done),
        }
    }

    pub fn handle(&mut self, event: OwnerEvent) -> Result<(), Error> {
        match event {
            OwnerEvent::Datagram(Received { path, bytes }) => {
                let bytes = &bytes;
                self.input(Input::Datagram { path, bytes });
            }
            OwnerEvent::Kernel(events) => {
                for event in events? {
                    if event == KernelEvent::Changed {
                        self.saver.guard_stamp(&mut self.kernel)?;
                    }
                    self.input(Input::Kernel(event));
                }
            }
            OwnerEvent::Network(change) => {
                let change = change?;
                if change.addresses {
                    self.sockets.refresh();
                }
                if change.links {
                    self.input(Input::Kernel(KernelEvent::LinksChanged));
                }
                if change.gained {
                    self.input(Input::NetworkChanged);
                }
            }
            OwnerEvent::Done(done) => self.input(done.into_input()),
        }
        Ok(())
    }

    pub fn next_timer(&mut self) -> Option<Time> {
        if self.sockets.failures().is_empty() {
            self.rebind.reset();
        } else {
            self.rebind.later(clock::now());
        }
        let own = [
            self.rebind.due,
            self.saver.retry.due,
            self.expiry,
            self.churn.1,
        ];
        clock::earliest(own.into_iter().chain([self.engine.next_timer()]))
    }

    pub fn tick(&mut self, now: Time, state_dirs: &mut StateDirs) -> Result<(), Error> {
        if self.engine.next_timer().is_some_and(|due| due <= now) {
            self.input(Input::Timer);
        }
        if self.rebind.take(now) && self.sockets.retry() {
            self.input(Input::NetworkChanged);
        }
        if self.expiry.is_some_and(|due| due <= now) {
            self.expiry = self.saver.expire(now);
        }
        if self.churn.1.is_some_and(|due| due <= now) {
            self.churn = (0, None);
            sys::trim_heap();
        }
        if self.saver.retry.take(now) {
            self.relocate(state_dirs)?;
        }
        Ok(())
    }

    pub fn relocate(&mut self, state_dirs: &mut StateDirs) -> Result<(), Error> {
        if self.fatal.is_some() {
            return Ok(());
        }
        (self.saver).relocate(&mut self.kernel, state_dirs, Some(&self.engine))
    }

    /// Writes the state again if any of its files was deleted.
    pub fn repair(&mut self, state_dirs: &mut StateDirs) -> Result<(), Error> {
        match self.saver.verify(&mut self.kernel)? {
            true => self.relocate(state_dirs),
            false => Ok(()),
        }
    }

    /// Ends this ownership with the state saved, if any directory will take it. Returns the engine,
    /// which takes a while to wipe.
    pub fn hand_over(mut self, state_dirs: &mut StateDirs) -> Result<Engine, Error> {
        self.saver.verify(&mut self.kernel)?;
        if self.saver.failure().is_some() {
            self.relocate(state_dirs)?;
        }
        self.fatal.map_or(Ok(self.engine), Err)
    }

    /// For when `Command::Cleanup` has emptied the engine.
    pub fn erase(&mut self) -> Result<(), Error> {
        self.kernel.tune(&[]);
        self.kernel.remove_uplink_blocks()?;
        self.kernel.remove_interfaces()?;
        self.kernel.remove_source_routes()?;
        self.saver.erase(&mut self.kernel)
    }

    pub fn directories(&self) -> impl Iterator<Item = &Rc<Directory>> {
        self.saver.directories()
    }

    /// The format in which the state is saved, and the latest that the last primary reads too.
    pub fn formats(&self) -> (Format, Format) {
        let manifest = &self.saver.manifest;
        (
            manifest.format(),
            manifest.primary_reads.min(Format::LATEST),
        )
    }

    /// The manifest never names an earlier format than a journal has.
    pub fn save_as(&mut self, format: Format) -> Result<(), Error> {
        let manifest = &mut self.saver.manifest;
        if format > manifest.format() {
            manifest.set_format(format);
            self.saver.save_manifest(&mut self.kernel)?;
            self.input(Input::Format(format));
            return Ok(());
        }
        tracing::info!(
            "saving the state in format {}, for an earlier version of ikeep",
            format.0
        );
        self.input(Input::Format(format));
        self.fatal.take().map_or(Ok(()), Err)?;
        self.saver.manifest.set_format(format);
        self.saver.save_manifest(&mut self.kernel)
    }

    pub fn orphaned(&self) -> Option<Time> {
        self.saver.manifest.orphaned
    }

    /// The ports that take encapsulated ESP, if they may have changed since the last call.
    pub fn ports_changed(&mut self) -> Result<Option<BTreeSet<u16>>, Error> {
        if !std::mem::take(&mut self.relistened) {
            return Ok(None);
        }
        let ports = self.sockets.encapsulating_ports();
        if ports != self.saver.manifest.ports {
            self.saver.manifest.ports = ports.clone();
            self.saver.save_manifest(&mut self.kernel)?;
        }
        Ok(Some(ports))
    }

    /// Gives the engine something, and carries out all that follows from it.
    fn step<T>(&mut self, give: impl FnOnce(&mut Engine) -> T) -> Option<T> {
        if self.fatal.is_some() {
            return None;
        }
        let stepped = panic::catch_unwind(AssertUnwindSafe(|| {
            let now = clock::now();
            if let Some(wall) = self.wall_clock.news(now) {
                self.engine.handle(now, Input::WallClock(wall));
            }
            let result = give(&mut self.engine);
            self.drive().map(|()| result)
        }));
        let stepped = stepped.unwrap_or_else(|_| {
            let suspect = self.engine.suspect();
            (self.saver.manifest).note_panic(suspect.as_slice(), clock::now());
            let _ = self.saver.save_manifest(&mut self.kernel);
            Err(Error::bug())
        });
        stepped.map_err(|error| self.fatal = Some(error)).ok()
    }

    fn drive(&mut self) -> Result<(), Error> {
        let mut batch = Batch::default();
        // For the engine, once its queue is empty.
        let mut answers = VecDeque::new();
        loop {
            while let Some(action) = self.engine.poll_action() {
                self.churn.0 += 1;
                work::announce(1);
                if !batch.takes(&action) {
                    self.flush(&mut batch, &mut answers)?;
                }
                self.perform(action, &mut batch, &mut answers)?;
            }
            self.flush(&mut batch, &mut answers)?;
            let Some(input) = answers.pop_front() else {
                break;
            };
            self.engine.handle(clock::now(), input);
        }
        self.saver.stores().for_each(Store::rest);
        if self.churn.0 >= BURST && self.churn.1.is_none() {
            self.churn.1 = Some((clock::now() + TRIM_DELAY).coarse());
        }
        Ok(())
    }

    fn perform(
        &mut self,
        action: Action,
        batch: &mut Batch,
        answers: &mut VecDeque<Input<'static>>,
    ) -> Result<(), Error> {
        let mut answer = |input| answers.push_back(input);
        match action {
            Action::Save(commit) => self.saver.commit(&mut self.kernel, &commit)?,
            Action::Kernel(op) => batch.ops.push(op),
            Action::Send { path, bytes } => {
                if let Err(error) = self.sockets.send(path, &bytes) {
                    let error = error.to_string();
                    answer(Input::SendFailed { path, bytes, error });
                }
            }
            Action::HoldEsp(spi) => self.queue.hold(spi),
            Action::ReleaseEsp(spi) => self.queue.release(spi),
            Action::Listen(listener) => {
                self.sockets.listen(listener);
                self.relistened = true;
            }
            Action::Unlisten(listener) => {
                self.sockets.unlisten(listener);
                self.relistened = true;
            }
            Action::Measure(sas) => batch.measures.extend(sas),
            Action::Dump => {
                let dump = self.kernel.dump()?;
                self.kernel.tune(&dump.policies);
                self.engine.handle(clock::now(), Input::Dump(dump));
            }
            Action::Locate { peer, host, local } => {
                let remote = match host {
                    ike::Host::Name(name) => {
                        self.workers.locate(peer, name, local);
                        return Ok(());
                    }
                    ike::Host::Address(remote) => Some(remote),
                    ike::Host::Any => None,
                };
                let found = net::route(remote.as_slice(), local);
                answer(Input::Located { peer, found });
            }
            Action::Agree { ticket, agreement } if agreement.is_slow() => {
                self.workers.agree(ticket, agreement);
            }
            Action::Agree { ticket, agreement } => {
                let agreed = agreement.run();
                answer(Input::Agreed { ticket, agreed });
            }
            Action::Compute(job) => self.workers.compute(job),
            Action::Report(event) => self.frontend.report(event),
        }
        Ok(())
    }

    fn flush(
        &mut self,
        batch: &mut Batch,
        answers: &mut VecDeque<Input<'static>>,
    ) -> Result<(), Error> {
        let Batch { ops, measures } = std::mem::take(batch);
        if !measures.is_empty() {
            answers.push_back(Input::Usage(self.kernel.measure(&measures)?));
        }
        for Refused { op, error } in self.kernel.apply(&ops)? {
            answers.push_back(Input::Refused {
                op: op.clone(),
                unsupported: error.is_unsupported(),
                error: error.to_string(),
            });
        }
        Ok(())
    }
}

impl Host for Owner {
    fn command(&mut self, command: Command) -> Result<(), CommandError> {
        // After a fatal error the process ends without a reply.
        self.step(|engine| engine.command(clock::now(), command))
            .unwrap_or(Ok(()))
    }

    fn input(&mut self, input: Input<'_>) {
        self.step(|engine| engine.handle(clock::now(), input));
    }

    fn refresh_usage(&mut self) {
        match self.kernel.sas() {
            Ok(sas) => {
                let usage = sas.into_iter().map(|sa| (sa.id, Some(sa.usage)));
                self.input(Input::Usage(usage.collect()));
            }
            Err(error) => tracing::warn!("cannot read the SAs' counters: {error}"),
        }
    }

    fn engine(&self) -> &Engine {
        &self.engine
    }

    fn now(&self) -> Time {
        clock::now()
    }

    fn node(&self) -> Node {
        let failures = self.sockets.failures().iter();
        let bind_errors = failures.map(|(at, why)| {
            let address = self
                .sockets
                .wants(Some(at.ip()), at.port())
                .then_some(at.ip());
            let port = at.port();
            (Listener { address, port }, why.clone())
        });
        // A copy on a disk is the one to warn of.
        let directory = self.directories().min_by_key(|it| it.is_in_memory());
        let failure = || self.saver.failure().map(str::to_owned);
        Node {
            role: self.role,
            bind_errors: bind_errors.collect(),
            state_dir: directory.map(|it| it.label().into()).unwrap_or_default(),
            state_on_tmpfs: directory.is_some_and(|it| it.is_in_memory()),
            save_error: failure().filter(|_| !self.saver.is_saving()),
            copy_error: failure().filter(|_| self.saver.is_saving()),
            log_lines_dropped: crate::log::dropped(),
            standbys: self.standbys,
            takeovers: self.saver.manifest.takeovers,
            generation: self.saver.manifest.generation,
        }
    }
}
