//! An engine as a node's own daemon, which reads ipsec.conf.

use super::{
    Engine, Node, PATIENCE, PSK, Pod, Process, Signal, note, openvswitch_root, wait_until,
};

/// As Libreswan's ipsec.service starts it.
const PLUTO: &str =
    "/usr/libexec/ipsec/pluto --leak-detective --config /etc/ipsec.conf --nofork --stderrlog";

/// A node's file system with the daemon that runs there. Unlike a gateway's container, it outlasts that.
pub struct Host {
    pub node: Node,
    pub pod: Pod,
    daemon: Option<Process>,
}

impl Host {
    pub fn new(node: &Node, engine: Engine) -> Self {
        Self::of(Pod::new(node, engine))
    }

    /// It has Open vSwitch and NSS's tools too.
    pub fn with_tools(node: &Node, engine: Engine) -> Self {
        Self::of(Pod::from_image(node, engine, openvswitch_root()))
    }

    fn of(pod: Pod) -> Self {
        pod.write("/etc/ipsec.conf", "include /etc/ipsec.d/*.conf\n");
        pod.write("/etc/ipsec.secrets", format!(": PSK \"{}\"\n", PSK));
        Self {
            node: pod.node.clone(),
            pod,
            daemon: None,
        }
    }

    fn label(&self) -> String {
        format!("node{}-{}", self.node.number, self.pod.engine.name())
    }

    /// Starts the daemon without waiting for it.
    pub fn launch(&mut self) {
        // A Pluto that was killed has left these.
        for file in ["/run/pluto/pluto.pid", "/run/pluto/pluto.ctl"] {
            let _ = std::fs::remove_file(self.pod.path(file));
        }
        let mut pluto = self.pod.command(PLUTO);
        if let Some(debug) = std::env::var_os("IKEEP_DEBUG") {
            pluto = pluto.env("IKEEP_DEBUG", debug);
        }
        self.daemon = Some(pluto.spawn(&self.label()));
    }

    pub fn daemon(&mut self) -> &mut Process {
        self.daemon.as_mut().expect("the daemon is stopped")
    }

    #[track_caller]
    pub fn start(&mut self) {
        self.launch();
        wait_until("the daemon answers", PATIENCE, || {
            assert!(self.daemon().is_running(), "it has ended");
            let listen = || {
                self.pod
                    .command("ipsec whack --listen")
                    .output()
                    .status
                    .success()
            };
            self.pod.path("/run/pluto/pluto.ctl").exists() && listen()
        });
    }

    #[track_caller]
    pub fn stop(&mut self, signal: Signal) {
        self.daemon.take().unwrap().stop(signal);
    }

    #[track_caller]
    pub fn restart(&mut self, signal: Signal) {
        self.stop(signal);
        self.start();
    }

    /// Runs a command that must succeed.
    #[track_caller]
    pub fn run(&self, line: &str) -> String {
        note(format_args!("{}: {line}", self.label()));
        self.pod.command(line).ok()
    }

    /// What a command that must fail says.
    #[track_caller]
    pub fn refusal(&self, line: &str) -> String {
        let output = self.pod.command(line).output();
        assert!(!output.status.success(), "{line}: {}", output.text());
        output.text()
    }

    /// Rewrites a file in place, as the callers do.
    pub fn write(&self, path: &str, text: impl AsRef<[u8]>) {
        std::fs::write(self.pod.path(path), text).unwrap();
    }

    /// The names of the connections that have a child SA.
    pub fn active(&self) -> Vec<String> {
        let lines = self.pod.command("ipsec whack --trafficstatus").ok();
        let mut names = Vec::from_iter(
            lines
                .lines()
                .filter_map(|it| Some(it.split('"').nth(1)?.to_owned())),
        );
        names.sort();
        names
    }
}
