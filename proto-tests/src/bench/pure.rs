//! The engine in the thinnest shell that keeps it going, so that a timing is the engine's alone.

use crate::sim::{Kernel, OneKey, Store};
use ikeep::crypto::OsRandom;
use ikeep::ike::{Action, Command, Connection, Dump, Engine, Host, Input, Journal, Path};
use ikeep::ike::{Role, Start, Time};
use ikeep::submariner::Gateway;

pub struct Core {
    pub engine: Engine,
    pub kernel: Kernel,
    pub store: Store,
    /// Datagrams that it has sent, for the caller to deliver.
    pub sent: Vec<(Path, Vec<u8>)>,
    now: Time,
}

pub fn resume(journals: Vec<Journal>, kernel: Dump) -> Engine {
    let start = Start {
        format: ikeep::ike::Format::LATEST,
        role: Role::Primary,
        generation: 1,
        journals,
        kernel,
        random: Box::new(OsRandom),
        controller: Box::new(Gateway::default()),
    };
    let (engine, rejected) = Engine::resume(Time(1), start);
    assert_eq!(rejected, []);
    engine
}

impl Core {
    pub fn new(psk: &str, connections: impl IntoIterator<Item = Connection>) -> Self {
        let mut core = Self {
            engine: resume(Vec::new(), Dump::default()),
            kernel: Kernel::default(),
            store: Store::default(),
            sent: Vec::new(),
            now: Time(1),
        };
        core.input(Input::Keys(Box::new(OneKey(
            Some(psk.as_bytes().into()),
            None,
        ))));
        for connection in connections {
            core.command(Command::Add(Box::new(connection)));
        }
        core
    }

    pub fn command(&mut self, command: Command) {
        self.engine.command(self.now, command).unwrap();
        self.act();
    }

    pub fn input(&mut self, input: Input<'_>) {
        self.engine.handle(self.now, input);
        self.act();
    }

    /// Lets virtual time pass until it has something to send.
    pub fn idle(&mut self) {
        while self.sent.is_empty() {
            self.now = self.now.max(self.engine.next_timer().unwrap());
            self.input(Input::Timer);
        }
    }

    /// Delivers datagrams both ways until neither has more.
    pub fn converse(&mut self, other: &mut Self) {
        let sent = std::mem::take(&mut self.sent);
        for (path, bytes) in &sent {
            let (local, remote) = (path.remote, path.local);
            let path = Path { local, remote };
            other.input(Input::Datagram { path, bytes });
        }
        if !other.sent.is_empty() {
            other.converse(self);
        }
    }

    fn act(&mut self) {
        while let Some(action) = self.engine.poll_action() {
            if let Some(answer) = self.perform(action) {
                self.engine.handle(self.now, answer);
            }
        }
    }

    fn perform(&mut self, action: Action) -> Option<Input<'static>> {
        match action {
            Action::Save(commit) => self.store.commit(commit),
            Action::Kernel(op) => self.kernel.apply(op).unwrap(),
            Action::Send { path, bytes } => self.sent.push((path, bytes)),
            Action::Listen(_) | Action::Unlisten(_) | Action::Report(_) => {}
            Action::HoldEsp(_) | Action::ReleaseEsp(_) => {}
            Action::Compute(job) => return Some(Input::Computed(job.run())),
            Action::Dump => return Some(Input::Dump(self.kernel.dump())),
            Action::Measure(sas) => {
                let read = |id| (id, self.kernel.sas.get(&id).map(|sa| sa.usage));
                return Some(Input::Usage(sas.into_iter().map(read).collect()));
            }
            Action::Locate { peer, host, local } => {
                let (Host::Address(remote), Some(local)) = (host, local) else {
                    panic!("a connection here names both addresses");
                };
                let found = Ok((local, remote));
                return Some(Input::Located { peer, found });
            }
            Action::Agree { ticket, agreement } => {
                let agreed = agreement.run();
                return Some(Input::Agreed { ticket, agreed });
            }
        }
        None
    }
}
