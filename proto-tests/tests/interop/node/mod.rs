//! ikeep as a node's daemon, in the place of Pluto: transport mode, ipsec.conf and its callers.

mod calls;
mod database;
mod gateway;
mod mesh;
mod monitor;
mod openvswitch;
mod package;
mod site;
mod transport;

use proto_tests::lab::{self, Engine, Node, PATIENCE, Pod, Process, Signal};

const GENEVE: u16 = 6081;
const NSS: &str = "sql:/var/lib/ipsec/nss";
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
    fn with_tools(node: &Node, engine: Engine) -> Self {
        Self::of(Pod::from_image(node, engine, lab::openvswitch_root()))
    }

    fn of(pod: Pod) -> Self {
        pod.write("/etc/ipsec.conf", "include /etc/ipsec.d/*.conf\n");
        pod.write("/etc/ipsec.secrets", format!(": PSK \"{}\"\n", lab::PSK));
        Self {
            node: pod.node.clone(),
            pod,
            daemon: None,
        }
    }

    fn label(&self) -> String {
        format!("node{}-{}", self.node.number, self.pod.engine.name())
    }

    fn launch(&mut self) {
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

    #[track_caller]
    pub fn start(&mut self) {
        self.launch();
        lab::wait_until("the daemon answers", PATIENCE, || {
            assert!(self.daemon.as_mut().unwrap().is_running(), "it has ended");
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
    fn stop(&mut self, signal: Signal) {
        self.daemon.take().unwrap().stop(signal);
    }

    #[track_caller]
    fn restart(&mut self, signal: Signal) {
        self.stop(signal);
        self.start();
    }

    /// Runs a command that must succeed.
    #[track_caller]
    fn run(&self, line: &str) -> String {
        lab::note(format_args!("{}: {line}", self.label()));
        self.pod.command(line).ok()
    }

    /// What a command that must fail says.
    #[track_caller]
    fn refusal(&self, line: &str) -> String {
        let output = self.pod.command(line).output();
        assert!(!output.status.success(), "{line}: {}", output.text());
        output.text()
    }

    /// Rewrites a file in place, as the callers do.
    fn write(&self, path: &str, text: impl AsRef<[u8]>) {
        std::fs::write(self.pod.path(path), text).unwrap();
    }

    /// The names of the connections that have a child SA.
    fn active(&self) -> Vec<String> {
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

/// The two sections for a Geneve port, as Open vSwitch's monitor writes them.
fn geneve_sections(
    port: &str,
    version: u32,
    ends: [&Node; 2],
    family: lab::Family,
    more: &str,
) -> String {
    let [left, right] = [ends[0].address(family), ends[1].public(family)];
    let section = |way, [near, far]: [&str; 2]| {
        format!(
            "conn {port}-{way}-{version}\n    type=transport\n    auto=route\n    authby=secret\n    left={left}\n    \
             right={right}\n    leftprotoport={near}\n    rightprotoport={far}\n{more}\n"
        )
    };
    section("in", ["udp/6081", "udp"]) + &section("out", ["udp", "udp/6081"])
}

/// Whether a datagram to the Geneve port, and its answer, pass in each direction.
fn geneve_passes(one: &Node, other: &Node, family: lab::Family) -> bool {
    [(one, other), (other, one)].into_iter().all(|(from, to)| {
        from.probe_port(
            from.address(family),
            to,
            (to.address(family), GENEVE).into(),
        )
        .lost()
            == 0
    })
}
