//! One end of many tunnels, driven in bulk by whatever costs its engine least.

use super::kind::Kind;
use super::meter::{Meter, poll};
use super::vici;
use crate::lab::{Connection, Engine, Gateway, Node, PATIENCE, PSK};
use ikeep::control::{PLUTO_SOCKET, Request, client, whack};
use ikeep::ike::IkeProposal;
use ikeep::xfrm::Kernel;
use std::collections::BTreeSet;
use std::ops::Range;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

/// Not by way of Libreswan's `ipsec`, which is a shell script.
pub const WHACK: &str = "/usr/libexec/ipsec/whack";
/// The command with which ikeep reads ikeep.toml, and takes the calls that whack would make.
pub const FROM_FILE: &str =
    "env IKEEP_STATE_DIR=/host/state IKEEP_SOCKET=/run/pluto/pluto.ctl ikeep run";
/// For what has to finish, however many tunnels there are.
const LONG: Duration = Duration::from_secs(10 * PATIENCE);

pub struct Site {
    pub gateway: Gateway,
    kind: Kind,
    /// The IKE proposals that ikeep gets with each of whack's adds, which has no words for them.
    pub proposals: Vec<IkeProposal>,
}

/// Runs a program, from a thread that has entered a pod.
pub fn process(program: &str, arguments: &str) -> String {
    let mut words = program.split(' ').chain(arguments.split_whitespace());
    let mut whack = Command::new(words.next().unwrap());
    whack.args(words).env_clear().env("PATH", "/usr/bin");
    let output = whack.stderr(Stdio::null()).output().unwrap();
    assert!(output.status.success(), "whack {arguments}: {output:?}");
    String::from_utf8(output.stdout).unwrap()
}

fn ask(request: &Request) -> String {
    let reply = client::call(&[PLUTO_SOCKET.as_ref()], request);
    reply.unwrap_or_else(|error| panic!("{request:?}: {error}"))
}

impl Site {
    pub fn new(node: &Node, engine: Engine, connections: Vec<Connection>) -> Self {
        let mut gateway = Gateway::new(node, engine);
        gateway.connections = connections;
        // The other two ask for no cookie at these rates either.
        gateway.charon_settings = "dos_protection = no".into();
        Self {
            gateway,
            kind: Kind::Psk,
            proposals: Vec::new(),
        }
    }

    /// Whack defines only tunnels with a PSK, so ikeep gets the other kinds from its own file.
    pub fn of_kind(self, kind: Kind) -> Self {
        let mut site = Self { kind, ..self };
        kind.install(&site.gateway.pod, &site.gateway.connections);
        if site.reads_file() {
            site.gateway.command = FROM_FILE.into();
        }
        site
    }

    fn reads_file(&self) -> bool {
        self.gateway.engine == Engine::Ikeep && self.kind != Kind::Psk
    }

    /// Starts ikeep with this ikeep.toml, and waits until it answers. Its command must be [`FROM_FILE`].
    pub fn start_from(&mut self, toml: &str) {
        let gateway = &mut self.gateway;
        gateway.pod.write("/etc/ikeep/ikeep.toml", toml);
        gateway.pod.write("/etc/ikeep/key", PSK);
        gateway.launch();
        let answers = || {
            assert!(gateway.daemon().is_running(), "it ended at its start");
            gateway
                .pod
                .command("ikeep status --json")
                .output()
                .status
                .success()
        };
        assert!(poll(Instant::now() + LONG, answers));
    }

    fn toml(&self, it: &Connection) -> String {
        let (local, remote, (ike, _)) = (&it.local_subnet, &it.remote_subnet, &it.cable.proposals);
        self.kind.toml(&it.name, it)
            + &format!(
                "local_subnets = ['{local}']\nremote_subnets = ['{remote}']\nike_proposals = '{ike}'\n\
         local_port = {}\nremote_port = {}\n",
                it.cable.local_port, it.cable.remote_port
            )
    }

    /// Starts the daemon and defines every tunnel.
    pub fn ready(mut self) -> Self {
        if self.reads_file() {
            let toml = String::from_iter(self.gateway.connections.iter().map(|it| self.toml(it)));
            self.start_from(&toml);
            return self;
        }
        self.gateway.start();
        self.gateway.listen();
        self.add(self.all());
        self
    }

    pub fn all(&self) -> Range<usize> {
        0..self.gateway.connections.len()
    }

    pub fn meter(&mut self) -> Meter {
        Meter::new(self.gateway.daemon().id())
    }

    /// Asks ikeep.
    pub fn ask(&self, request: &Request) -> String {
        self.gateway.pod.enter(|| ask(request))
    }

    /// One whack call for each tunnel. ikeep's are made without starting a process.
    fn whack(&self, which: Range<usize>, call: impl Fn(&Connection) -> String + Sync) {
        let (engine, connections) = (self.gateway.engine, &self.gateway.connections[which]);
        self.gateway.pod.enter(|| {
            for call in connections.iter().map(&call) {
                if engine == Engine::Ikeep {
                    let words: Vec<_> = call.split_whitespace().collect();
                    for mut request in whack::parse(&words).unwrap().requests {
                        if let Request::Add(connection) = &mut request {
                            connection.ike.proposals = self.proposals.clone();
                        }
                        ask(&request);
                    }
                } else {
                    process(WHACK, &call);
                }
            }
        });
    }

    fn act(&self, which: Range<usize>, flags: &str, command: &str, key: &str) {
        if self.gateway.engine != Engine::Strongswan {
            return self.whack(which, |it| format!("{flags} --name {}", it.name));
        }
        let mut charon = vici::Client::connect(&self.gateway.pod.path("/run/charon.vici"));
        for connection in &self.gateway.connections[which] {
            charon.call(command, &[(key, &connection.name), ("timeout", "-1")]);
        }
    }

    /// strongSwan has all of its definitions from `Gateway::listen`.
    pub fn add(&self, which: Range<usize>) {
        let engine = self.gateway.engine;
        if engine != Engine::Strongswan {
            self.whack(which, |it| it.add_call(engine));
        }
    }

    pub fn initiate(&self, which: Range<usize>) {
        self.act(which, "--initiate --asynchronous", "initiate", "child");
    }

    pub fn rekey_children(&self, which: Range<usize>) {
        self.act(which, "--rekey-child --asynchronous", "rekey", "child");
    }

    pub fn rekey_ike_sas(&self, which: Range<usize>) {
        self.act(which, "--rekey-ike --asynchronous", "rekey", "ike");
    }

    pub fn delete(&self, which: Range<usize>) {
        self.whack(which, |it| format!("--delete --name {}", it.name));
    }

    /// Brings up every tunnel. ikeep starts a hundred at a time, so that no queue overflows.
    pub fn connect(&self) {
        for first in self.all().step_by(100) {
            let end = self.all().end.min(first + 100);
            self.initiate(first..end);
            if self.gateway.engine == Engine::Ikeep {
                let last = Request::IsUp(self.gateway.connections[end - 1].name.clone());
                let is_up = || client::call(&[PLUTO_SOCKET.as_ref()], &last).is_ok();
                let deadline = Instant::now() + LONG;
                assert!(self.gateway.pod.enter(|| poll(deadline, is_up)), "{last:?}");
            }
        }
        self.wait_for_children(self.all().len());
    }

    pub fn kernel(&self) -> Kernel {
        self.gateway.node.enter(|| Kernel::open().unwrap())
    }

    pub fn spis(&self) -> BTreeSet<u32> {
        let sas = self.kernel().sas().unwrap();
        sas.iter().map(|sa| sa.id.spi.0).collect()
    }

    /// Whether the kernel's SPIs come to satisfy `wanted` before the deadline.
    pub fn spis_become(&self, deadline: Instant, wanted: impl Fn(BTreeSet<u32>) -> bool) -> bool {
        poll(deadline, || wanted(self.spis()))
    }

    #[track_caller]
    pub fn wait_for_spis(&self, what: &str, wanted: impl Fn(BTreeSet<u32>) -> bool) {
        let reached = self.spis_become(Instant::now() + LONG, wanted);
        assert!(reached, "not within {LONG:?}: {what}");
    }

    #[track_caller]
    pub fn wait_for_children(&self, count: usize) {
        self.wait_for_spis("one child for each tunnel", |spis| spis.len() == 2 * count);
    }

    /// The sizes of the files in ikeep's state directory.
    pub fn state_files(&self) -> Vec<u64> {
        let files = self.gateway.pod.path("/dev/shm/ikeep").read_dir();
        let len = |file: std::fs::DirEntry| file.metadata().unwrap().len();
        files.unwrap().map(Result::unwrap).map(len).collect()
    }
}
