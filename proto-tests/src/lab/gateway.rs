//! Plays Submariner's gateway: starts an engine in a pod and makes the gateway's calls to it.

use super::Starter;
use super::polling::Polling;
use super::process::{note, read_log};
use super::{Cable, Connection, Engine, Node, Output, PATIENCE, Pod, Process, Signal};
use super::{swanctl, wait_until};
use regex_lite::Regex;
use std::collections::BTreeMap;
use std::process::ExitStatus;
use std::sync::{LazyLock, Mutex};

/// The key that gateways start with. It looks like base64, but its characters are the key.
pub const PSK: &str = "dGhpcyBrZXkgaXMgZm9yIHRoZSBsYWIgYWxvbmUsIG5ldmVyIGRlcGxveSBpdA==";

/// The variable with the path of strongSwan 6.0's `libstrongswan-ml.so`, for it to load.
pub const ML_PLUGIN: &str = "IKEEP_STRONGSWAN_ML";

pub struct Gateway {
    pub node: Node,
    pub engine: Engine,
    pub pod: Pod,
    /// Written to the secrets at each start.
    pub psk: String,
    /// The daemon's command line, such as `ikeep run --config /etc/ipsec.d/ikeep.toml`.
    pub command: String,
    /// The daemon's environment.
    pub env: Vec<(String, String)>,
    /// Further lines for the `charon` section of strongswan.conf.
    pub charon_settings: String,
    /// What `reconnect` repeats.
    pub connections: Vec<Connection>,
    daemon: Option<Process>,
    polling: Mutex<Option<Polling>>,
}

/// One name's byte counts in `--trafficstatus`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Traffic {
    pub received: u64,
    pub sent: u64,
}

impl Gateway {
    /// A pod in which nothing runs yet.
    pub fn new(node: &Node, engine: Engine) -> Self {
        let command = match engine {
            Engine::Strongswan | Engine::Strongswan5 => "/usr/lib/ipsec/charon",
            Engine::Openiked => "/usr/sbin/iked -dv",
            _ => "/usr/local/bin/pluto --stderrlog",
        };
        Self {
            node: node.clone(),
            engine,
            pod: Pod::new(node, engine),
            psk: PSK.into(),
            command: command.into(),
            env: std::env::vars()
                .filter(|(name, _)| name == "IKEEP_DEBUG")
                .collect(),
            charon_settings: String::new(),
            connections: Vec::new(),
            daemon: None,
            polling: Mutex::default(),
        }
    }

    pub fn started(node: &Node, engine: Engine) -> Self {
        let mut gateway = Self::new(node, engine);
        gateway.start();
        gateway
    }

    fn label(&self) -> String {
        format!("node{}-{}", self.node.number, self.engine.name())
    }

    /// Rewrites the secrets in place, as the gateway does. `listen` makes the engine read them.
    pub fn write_secrets(&self) {
        let line = format!("%any %any : PSK \"{}\"\n", self.psk);
        std::fs::write(self.pod.path("/etc/ipsec.d/submariner.secrets"), line).unwrap();
    }

    /// Starts the daemon without waiting for it.
    pub fn launch(&mut self) {
        assert!(self.daemon.is_none(), "{} runs already", self.label());
        self.write_secrets();
        if self.engine.is_strongswan() {
            let settings = swanctl::strongswan_conf(&self.charon_settings);
            self.pod.write("/etc/strongswan.conf", settings);
        }
        if let (Engine::Strongswan, Some(plugin)) = (self.engine, std::env::var_os(ML_PLUGIN)) {
            let plugin = std::fs::read(plugin).unwrap();
            (self.pod).write("/usr/lib/ipsec/plugins/libstrongswan-ml.so", plugin);
            (self.pod).write("/etc/strongswan.d/charon/ml.conf", "ml {\nload = yes\n}\n");
        }
        let mut run = self.pod.command(&self.command);
        for (name, value) in &self.env {
            run = run.env(name, value);
        }
        self.daemon = Some(run.spawn(&self.label()));
    }

    /// Starts the daemon, and waits for its control socket if it runs as `pluto` or `charon`.
    #[track_caller]
    pub fn start(&mut self) {
        self.launch();
        let socket = match self.engine {
            Engine::Strongswan | Engine::Strongswan5 => "/run/charon.vici",
            Engine::Openiked => "/run/iked.sock",
            _ if self.command.contains("pluto") => "/run/pluto/pluto.ctl",
            _ => return,
        };
        let (socket, label) = (self.pod.path(socket), self.label());
        wait_until(&format!("{label} listens"), PATIENCE, || {
            assert!(self.daemon().is_running(), "{label} ended at its start");
            socket.exists()
        });
    }

    pub fn daemon(&mut self) -> &mut Process {
        self.daemon.as_mut().expect("the daemon is stopped")
    }

    /// Ends the daemon and with it the container: the next start finds a new /run.
    #[track_caller]
    pub fn stop(&mut self, signal: Signal) -> ExitStatus {
        self.stop_leading();
        let status = self.daemon().stop(signal);
        self.daemon = None;
        self.pod = self.pod.restarted();
        status
    }

    /// The gateway has stalled or lost its lease. It tears nothing down, and only stops polling.
    pub fn stop_leading(&self) {
        self.polling.lock().unwrap().take();
    }

    /// Replaces the pod of a stopped gateway: the next start finds a new /etc/ipsec.d too.
    pub fn new_pod(&mut self) {
        self.pod = Pod::new(&self.node, self.engine);
    }

    /// Stops, starts and repeats every call.
    #[track_caller]
    pub fn restart(&mut self, signal: Signal) {
        self.stop(signal);
        self.start();
        self.reconnect();
    }

    /// All that the daemon has logged, over all of its starts.
    pub fn log(&self) -> String {
        read_log(&format!("{}.log", self.label()))
    }

    /// Runs `ipsec whack ARGUMENTS`, whatever comes of it.
    pub fn try_whack(&self, arguments: &str) -> Output {
        let line = format!("/usr/sbin/ipsec whack {arguments}");
        self.pod.command(&line).output()
    }

    /// Runs `ipsec whack ARGUMENTS`, which must succeed.
    #[track_caller]
    pub fn whack(&self, arguments: &str) -> String {
        self.run(&format!("/usr/sbin/ipsec whack {arguments}"))
    }

    /// Runs a command in the pod, such as `ikeep status`, which must succeed.
    #[track_caller]
    pub fn run(&self, line: &str) -> String {
        let words: Vec<_> = line.split_whitespace().collect();
        note(format_args!("{}: {}", self.label(), words.join(" ")));
        self.pod.command(line).ok()
    }

    /// Gives strongSwan this swanctl.conf.
    #[track_caller]
    pub fn load_swanctl(&self, conf: &str) {
        self.pod.write("/etc/swanctl/swanctl.conf", conf);
        self.run("swanctl --load-all --clear");
    }

    /// Makes the engine read its secrets, and strongSwan its connections too.
    #[track_caller]
    pub fn listen(&self) {
        match self.engine {
            Engine::Strongswan | Engine::Strongswan5 => {
                self.load_swanctl(&swanctl::swanctl_conf(&self.connections, &self.psk));
            }
            _ => drop(self.whack("--listen")),
        }
    }

    #[track_caller]
    fn call(&self, connections: &[Connection]) {
        self.listen();
        // Only ikeep draws conclusions from the polls, and Libreswan's are slow under emulation.
        if self.engine == Engine::Ikeep {
            let start = || Polling::start(self.pod.clone());
            self.polling.lock().unwrap().get_or_insert_with(start);
        }
        for connection @ Connection { name, .. } in connections {
            if self.engine.is_strongswan() {
                if connection.cable.starts() {
                    self.run(&format!("swanctl --initiate --child {name} --timeout=-1"));
                }
                continue;
            }
            self.whack(&connection.add_call(self.engine));
            if connection.cable.starts() {
                self.initiate(name);
            }
        }
    }

    #[track_caller]
    fn initiate(&self, name: &str) {
        self.whack(&format!("--route --name {name}"));
        self.whack(&format!("--initiate --asynchronous --name {name}"));
    }

    fn is_libreswan(&self) -> bool {
        matches!(self.engine, Engine::Libreswan4 | Engine::Libreswan5)
    }

    /// Makes the gateway's calls for these connections, which replace any of the same names.
    #[track_caller]
    pub fn add(&mut self, connections: &[Connection]) {
        let is_replaced = |old: &mut Connection| connections.iter().any(|new| new.name == old.name);
        let replaced: Vec<_> = self.connections.extract_if(.., is_replaced).collect();
        // Libreswan refuses to redefine a connection.
        for old in replaced.iter().filter(|_| self.is_libreswan()) {
            self.whack(&format!("--delete --name {}", old.name));
        }
        self.connections.extend_from_slice(connections);
        self.call(connections);
    }

    /// Makes this end's calls for a cable to `peer`.
    #[track_caller]
    pub fn connect(&mut self, peer: &Node, cable: &Cable) {
        self.add(&cable.connections(&self.node, peer));
    }

    /// Deletes all connections, as the gateway does when the remote Endpoint goes. Returns them.
    #[track_caller]
    pub fn disconnect(&mut self) -> Vec<Connection> {
        for connection in &self.connections {
            self.whack(&format!("--delete --name {}", connection.name));
        }
        std::mem::take(&mut self.connections)
    }

    /// Does what the route agent does once when the node's Endpoint goes: it lists the IPv4
    /// policies, and then deletes them one by one.
    #[track_caller]
    pub fn clean_up_as_route_agent(&self) {
        let policies = self.node.policies().into_iter();
        let deletions = policies.filter(|it| !it.source.contains(':')).map(|it| {
            let (from, to, direction) = (it.source, it.destination, it.direction);
            format!("xfrm policy delete src {from} dst {to} dir {direction}\n")
        });
        note(format_args!("{}: the route agent cleans up", self.label()));
        self.node.ip(&deletions.collect::<String>());
    }

    /// Repeats every call so far, as the gateway does after a restart.
    #[track_caller]
    pub fn reconnect(&self) {
        self.call(&self.connections);
    }

    /// Makes both ends' calls: first those of an end that only waits, and otherwise both at once.
    #[track_caller]
    pub fn connect_both(&mut self, peer: &mut Self, cable: &Cable) {
        let (near, far, reversed) = (self.node.clone(), peer.node.clone(), cable.reversed());
        let mut ours = || self.connect(&far, cable);
        let mut theirs = || peer.connect(&near, &reversed);
        match (cable.starts(), reversed.starts()) {
            (false, _) => (ours(), theirs()),
            (_, false) => (theirs(), ours()),
            _ => std::thread::scope(|scope| (drop(scope.spawn(theirs)), ours())),
        };
    }

    /// `connect_both`, then waits until all pairs of subnets carry traffic and the SAs are steady.
    #[track_caller]
    pub fn join(&mut self, peer: &mut Self, cable: &Cable) {
        let both_start = cable.starts() && cable.reversed().starts();
        if both_start && self.is_libreswan() && peer.is_libreswan() {
            // Two Plutos whose requests cross can both get stuck, so the peer starts once all is up.
            self.join(peer, &cable.clone().starter(Starter::Local));
            for connection in &mut peer.connections {
                connection.cable.starter = Starter::Both;
            }
            (peer.connections.iter()).for_each(|it| peer.initiate(&it.name));
        } else {
            self.connect_both(peer, cable);
        }
        self.node.wait_for_cable(&peer.node, cable, PATIENCE);
        self.node.wait_until_settled(&peer.node);
    }

    /// `--trafficstatus`, read as the gateway reads it.
    #[track_caller]
    pub fn traffic(&self) -> BTreeMap<String, Traffic> {
        static LINE: LazyLock<Regex> = LazyLock::new(|| {
            Regex::new(r#".* "([^"]+)"[^,]*, .*inBytes=(\d+), outBytes=(\d+).*"#).unwrap()
        });
        let mut names = BTreeMap::<String, Traffic>::new();
        for line in LINE.captures_iter(&self.whack("--trafficstatus")) {
            let traffic = names.entry(line[1].into()).or_default();
            traffic.received += line[2].parse::<u64>().unwrap();
            traffic.sent += line[3].parse::<u64>().unwrap();
        }
        names
    }

    /// The name of the first connection.
    pub fn name(&self) -> &str {
        &self.connections[0].name
    }

    /// The command that starts a rekey of a connection's child SA, or of its IKE SA.
    pub fn rekey_command(&self, name: &str, ike: bool) -> String {
        let whack = |flag| format!("/usr/sbin/ipsec whack {flag} --asynchronous --name {name}");
        match (self.engine, ike) {
            (Engine::Ikeep, false) => format!("ikeep rekey {name}"),
            (Engine::Ikeep, true) => format!("ikeep rekey {name} --ike"),
            (Engine::Openiked, _) => panic!("OpenIKED rekeys only when a lifetime ends"),
            (Engine::Libreswan4, false) => whack("--rekey-ipsec"),
            (Engine::Libreswan5, false) => whack("--rekey-child"),
            (Engine::Libreswan4 | Engine::Libreswan5, true) => whack("--rekey-ike"),
            (Engine::Strongswan | Engine::Strongswan5, false) => {
                format!("swanctl --rekey --child {name}")
            }
            (Engine::Strongswan | Engine::Strongswan5, true) => {
                let ike = swanctl::ike_name(&self.connections, name);
                format!("swanctl --rekey --ike {ike}")
            }
        }
    }

    /// Starts a rekey of a connection's child SA. It may not have ended on return.
    #[track_caller]
    pub fn rekey_child(&self, name: &str) {
        self.run(&self.rekey_command(name, false));
    }

    /// Starts a rekey of a connection's IKE SA. It may not have ended on return.
    #[track_caller]
    pub fn rekey_ike(&self, name: &str) {
        self.run(&self.rekey_command(name, true));
    }
}
