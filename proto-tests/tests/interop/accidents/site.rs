//! ikeep and its standby on node 1, looked after only by what looks after them in production.

use super::service::Service;
use proto_tests::lab::{self, Cable, Connection, Engine, Node, Pod, Process};
use serde_json::Value;
use std::io::{Read, Write};
use std::net::TcpStream;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard};
use std::thread::JoinHandle;

pub const CONFIG: &str = "/etc/ikeep/ikeep.toml";
const METRICS: &str = "127.0.0.1:9876";

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Layout {
    /// `ikeep run` with an ikeep.toml, and the standby on the same file system.
    Host,
    /// `pluto` under Submariner's gateway, and the standby in a pod of its own.
    Pod,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Role {
    Primary,
    Standby,
}

pub const ROLES: [Role; 2] = [Role::Primary, Role::Standby];

pub struct Site {
    pub node: Node,
    pub peer: Node,
    pub layout: Layout,
    pub cable: Cable,
    services: [Mutex<Service>; 2],
}

impl Site {
    /// Also returns the threads that stand for the supervisor and the gateway, which never end.
    pub fn start(
        node: &Node,
        peer: &Node,
        layout: Layout,
        cable: &Cable,
    ) -> (Arc<Self>, Vec<JoinHandle<()>>) {
        let pod = Pod::new(node, Engine::Ikeep);
        let standby = &format!("ikeep standby --metrics {METRICS}");
        let services = match layout {
            Layout::Host => [
                Service::new("primary", "ikeep run", pod.clone(), false),
                Service::new("standby", standby, pod, false),
            ],
            Layout::Pod => {
                let standby = &format!("env IKEEP_STATE_DIR=/host/state {standby}");
                [
                    Service::new("primary", "pluto --stderrlog", pod, true),
                    Service::new("standby", standby, Pod::new(node, Engine::Ikeep), true),
                ]
            }
        };
        let site = Arc::new(Self {
            node: node.clone(),
            peer: peer.clone(),
            layout,
            cable: cable.clone(),
            services: services.map(Mutex::new),
        });
        site.write_sound_files();
        let (supervised, called) = (site.clone(), site.clone());
        let mut threads = vec![std::thread::spawn(move || supervised.supervise())];
        if layout == Layout::Pod {
            threads.push(std::thread::spawn(move || called.play_gateway()));
        }
        (site, threads)
    }

    pub fn service(&self, role: Role) -> MutexGuard<'_, Service> {
        self.services[role as usize].lock().unwrap()
    }

    pub fn pod(&self, role: Role) -> Pod {
        self.service(role).pod.clone()
    }

    /// Does nothing between a process's end and the next start.
    pub fn with_process(&self, role: Role, act: impl FnOnce(&Process)) {
        let process = &mut self.service(role).process;
        if process.as_mut().is_some_and(Process::is_running) {
            act(process.as_ref().unwrap());
        }
    }

    pub fn is_stopped(&self, role: Role) -> bool {
        let mut status = String::new();
        self.with_process(role, |process| {
            status = std::fs::read_to_string(format!("/proc/{}/status", process.id())).unwrap();
        });
        status.contains("(stopped)")
    }

    pub fn has_watchdog(&self, role: Role) -> bool {
        let mut found = false;
        self.with_process(role, |process| {
            let threads = std::fs::read_dir(format!("/proc/{}/task", process.id())).unwrap();
            let mut names =
                (threads.flatten()).flat_map(|it| std::fs::read(it.path().join("comm")));
            found = names.any(|name| name == b"watchdog\n");
        });
        found
    }

    fn supervise(&self) {
        loop {
            for role in [Role::Standby, Role::Primary] {
                self.service(role).supervise();
            }
            lab::sleep(0.1);
        }
    }

    /// Makes the gateway's calls once for each start of the daemon, and polls as the gateway does.
    fn play_gateway(&self) {
        let connections = self.cable.connections(&self.node, &self.peer);
        let calls_for = |connection @ Connection { name, .. }: &Connection| {
            [
                connection.add_call(Engine::Ikeep),
                format!("--route --name {name}"),
                format!("--initiate --asynchronous --name {name}"),
            ]
        };
        let mut calls = vec!["--listen".to_owned()];
        calls.extend(connections.iter().flat_map(calls_for));
        let mut served = 0;
        loop {
            let starts = self.service(Role::Primary).starts;
            let pod = self.pod(Role::Primary);
            let whack = |call: &str| succeeds(&pod, &format!("ipsec whack {call}"));
            if starts == served {
                whack("--trafficstatus");
            } else if calls.iter().all(|call| whack(call)) {
                served = starts;
            }
            lab::sleep(1.0);
        }
    }

    /// Each holds a copy of the state.
    pub fn state_directories(&self) -> Vec<PathBuf> {
        let pod = self.pod(Role::Primary);
        match self.layout {
            Layout::Host => vec![pod.path("/run/ikeep")],
            Layout::Pod => vec![pod.path("/host/state"), pod.path("/dev/shm/ikeep")],
        }
    }

    pub fn key_file(&self) -> &'static str {
        match self.layout {
            Layout::Host => "/etc/ikeep/site.psk",
            Layout::Pod => "/etc/ipsec.d/submariner.secrets",
        }
    }

    pub fn write_key(&self, key: &str) {
        let text = match self.layout {
            Layout::Host => format!("{key}\n"),
            Layout::Pod => format!("%any %any : PSK \"{key}\"\n"),
        };
        self.write_privately(self.key_file(), &text);
    }

    /// A daemon that starts meanwhile finds the old file or the new one.
    pub fn write_privately(&self, path: &str, text: &str) {
        use std::os::unix::fs::PermissionsExt;
        let (pod, draft) = (self.pod(Role::Primary), format!("{path}.new"));
        pod.write(&draft, text);
        std::fs::set_permissions(pod.path(&draft), PermissionsExt::from_mode(0o600)).unwrap();
        std::fs::rename(pod.path(&draft), pod.path(path)).unwrap();
    }

    /// A tunnel for each of the cable's pairs, and one for a peer that never calls.
    pub fn config(&self) -> String {
        let tunnel = |(near, far): &(u8, u8)| {
            format!(
                r#"[tunnels.pair{near}]
                peer = "192.0.2.2"
                local_port = 4500
                force_encapsulation = {}
                local_subnets = ["10.1.{near}.0/24"]
                remote_subnets = ["10.2.{far}.0/24"]
                psk_file = "site.psk"
                "#,
                self.cable.encapsulated
            )
        };
        let roamer = r#"[tunnels.roamer]
            peer = "any"
            remote_id = "@roamer"
            local_port = 4500
            local_subnets = ["10.1.9.0/24"]
            remote_subnets = ["10.9.0.0/24"]
            psk_file = "roamer.psk""#;
        self.cable.pairs.iter().map(tunnel).collect::<String>() + roamer
    }

    pub fn write_sound_files(&self) {
        self.write_key(lab::PSK);
        if self.layout == Layout::Host {
            self.write_privately("/etc/ikeep/roamer.psk", &lab::PSK.to_lowercase());
            self.write_privately(CONFIG, &self.config());
        }
    }

    /// Whether the daemon read its files and found nothing wrong.
    pub fn reload(&self) -> bool {
        let command = match self.layout {
            Layout::Host => "ikeep reload",
            Layout::Pod => "ipsec whack --listen",
        };
        succeeds(&self.pod(Role::Primary), command)
    }

    /// What `ikeep status` says in that process's container, if it answers.
    pub fn status(&self, role: Role) -> Option<Value> {
        let output = self.pod(role).command("ikeep status --json").output();
        serde_json::from_str(&output.stdout).ok()
    }

    /// The standby's answer to /healthz.
    pub fn healthz(&self) -> std::io::Result<String> {
        let mut stream = self.node.enter(|| TcpStream::connect(METRICS))?;
        stream.write_all(b"GET /healthz HTTP/1.1\r\nHost: node\r\n\r\n")?;
        let mut answer = String::new();
        stream.read_to_string(&mut answer).map(|_| answer)
    }

    /// Whether a status calls the tunnel of this pair of subnets up.
    pub fn is_up(&self, status: &Value, (near, _): (u8, u8)) -> bool {
        let subnet = self.node.subnet(near, self.cable.inner);
        let mut tunnels = status["tunnels"].as_array().unwrap().iter();
        tunnels.any(|tunnel| tunnel["local_subnet"] == *subnet && tunnel["state"] == "up")
    }

    pub fn passes(&self, pair: (u8, u8)) -> bool {
        (self.node).reaches(&self.peer, &self.cable.clone().pairs(&[pair]))
    }
}

fn succeeds(pod: &Pod, line: &str) -> bool {
    pod.command(line).output().status.success()
}
