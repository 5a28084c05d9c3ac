//! One node, and the kubelet's work on it: the pods of the route agent, the gateway and the standby.

use crate::api::{self, Link};
use crate::network::{Layout, Place};
use nix::sys::signal::kill;
use nix::unistd::Pid;
use proto_tests::lab::{self, Engine, Node, PATIENCE, Pod, Process, Run, Signal};
use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::time::{Duration, Instant};

pub const PROGRAMS: [&str; 2] = ["submariner-gateway", "submariner-route-agent"];

/// The gateway pod's `terminationGracePeriodSeconds`.
const GRACE: Duration = Duration::from_secs(1);

pub fn program(name: &str) -> PathBuf {
    let directory = std::env::var_os("IKEEP_SUBMARINER").unwrap_or_else(|| {
        panic!("these tests need Submariner: run `make test-submariner SUBMARINER=DIRECTORY`")
    });
    let path = PathBuf::from(directory).join(name);
    assert!(path.is_file(), "there is no {}", path.display());
    path
}

fn write_script(pod: &Pod, path: &str, text: &str) {
    pod.write(path, text);
    fs::set_permissions(pod.path(path), fs::Permissions::from_mode(0o755)).unwrap();
}

pub struct Host {
    pub place: Place,
    pub node: Node,
    /// The namespace of an application's pod on this node.
    pub workload: Node,
    /// What the gateway's next pod has in its image.
    pub engine: Engine,
    pub psk: &'static str,
    /// The gateway's way to the API server. The route agent has another.
    pub link: Link,
    /// The node's own file system and daemon, for the gateway's certificate mode.
    pub pluto: Option<(Pod, Process)>,
    layout: Layout,
    prefix: String,
    pod: Option<Pod>,
    gateway: Option<Process>,
    standby: Option<Process>,
    route_agent: Option<Process>,
}

impl Host {
    pub fn new(at: (Place, Node, Node), engine: Engine, layout: Layout, prefix: &str) -> Self {
        let (place, node, workload) = at;
        Self {
            link: Link::on(&node),
            place,
            node,
            workload,
            engine,
            psk: lab::PSK,
            layout,
            prefix: prefix.into(),
            pluto: None,
            pod: None,
            gateway: None,
            standby: None,
            route_agent: None,
        }
    }

    fn log_name(&self, what: &str) -> String {
        format!("{}-{what}", self.place.name())
    }

    /// All that the `gateway`, the `route-agent` or the `standby` has logged, over all of its starts.
    pub fn log(&self, what: &str) -> String {
        let path = lab::logs().join(self.log_name(what)).with_extension("log");
        let bytes = fs::read(path).unwrap_or_default();
        String::from_utf8_lossy(&bytes).into_owned()
    }

    /// A container's first process. When it ends, the kernel kills all others in the container.
    fn container(&self, pod: &Pod, line: &str) -> Run {
        let name = self.place.name();
        let script = format!("echo {name} >/proc/sys/kernel/hostname && exec {line}");
        let shell = pod.command("unshare --uts --pid --kill-child --mount-proc sh -c");
        shell.arg(script)
    }

    /// One of Submariner's programs, with the settings that the operator gives to both.
    fn submariner(&self, pod: &Pod, name: &str, link: &Link, line: &str) -> Run {
        let (inside, cluster) = (format!("/usr/local/bin/{name}"), self.place.cluster);
        let (services, pods) = self.layout.subnets(cluster);
        pod.write(&inside, "");
        pod.bind(program(name), &inside);
        pod.write("/run/kubeconfig", link.kubeconfig());
        (self.container(pod, &format!("{line} -v=2 --kubeconfig /run/kubeconfig")))
            // Collecting garbage less often spares the emulated processor.
            .env("GOGC", "400")
            .env("NODE_NAME", self.place.name())
            .env(
                "SUBMARINER_NAMESPACE",
                api::namespace(&self.prefix, cluster),
            )
            .env("SUBMARINER_CLUSTERID", format!("cluster{cluster}"))
            .env("SUBMARINER_CLUSTERCIDR", pods)
            .env("SUBMARINER_SERVICECIDR", services)
            // Its pings only feed the status, and would double the load on an emulated processor.
            .env("SUBMARINER_HEALTHCHECKENABLED", "false")
    }

    pub fn start_route_agent(&mut self) {
        // This pod's image is the machine's own root, which has iptables and ipset.
        let (pod, link) = (Pod::new(&self.node, Engine::Ikeep), Link::on(&self.node));
        let run = self.submariner(&pod, PROGRAMS[1], &link, PROGRAMS[1]);
        self.route_agent = Some(run.spawn(&self.log_name("route-agent")));
    }

    /// Starts the DaemonSet's pod, unless it runs.
    fn start_standby(&mut self) {
        if self.standby.is_some() {
            return;
        }
        let starts = || self.log("standby").matches("standing by").count();
        let (earlier, pod) = (starts(), Pod::new(&self.node, Engine::Ikeep));
        let run = self.container(&pod, "ikeep standby");
        let standby = (run.env("IKEEP_STATE_DIR", "/host/state")).spawn(&self.log_name("standby"));
        lab::wait_until("the standby is ready", PATIENCE, || starts() > earlier);
        self.standby = Some(standby);
    }

    /// Starts the node's own daemon, which the gateway then uses with certificates.
    pub fn start_pluto(&mut self) {
        let pod = match self.pluto.take() {
            Some((pod, _killed)) => pod,
            None => Pod::from_image(&self.node, self.engine, lab::openvswitch_root()),
        };
        write_script(&pod, "/usr/libexec/ipsec/_updown", "#!/bin/true\n");
        let pluto =
            pod.command("/usr/libexec/ipsec/pluto --config /etc/ipsec.conf --nofork --stderrlog");
        let pluto = pluto.spawn(&self.log_name("pluto"));
        lab::wait_until("the node's daemon answers", PATIENCE, || {
            pod.command("ipsec whack --listen")
                .output()
                .status
                .success()
        });
        self.pluto = Some((pod, pluto));
    }

    /// Starts the gateway's container, in its last pod if that is still there.
    pub fn start_gateway(&mut self) {
        assert!(self.gateway.is_none(), "the gateway runs already");
        let pod = match self.pod.take() {
            Some(last) => last.restarted(),
            None if self.pluto.is_some() => {
                Pod::from_image(&self.node, self.engine, lab::openvswitch_root())
            }
            None => Pod::new(&self.node, self.engine),
        };
        if let Some((node, _)) = &self.pluto {
            for shared in ["/etc/ipsec.d", "/var/lib/ipsec/nss", "/run/pluto"] {
                pod.bind(node.path(shared), shared);
            }
        }
        let mut entrypoint = "/usr/local/bin/submariner.sh";
        write_script(
            &pod,
            entrypoint,
            "#!/bin/sh\nexec submariner-gateway \"$@\"\n",
        );
        if self.engine == Engine::Ikeep {
            self.start_standby();
            entrypoint = "/usr/local/lib/ikeep/submariner.sh";
            write_script(&pod, entrypoint, include_str!("../../../deploy/entrypoint"));
        } else if self.pluto.is_none() {
            pod.write(
                "/etc/ipsec.conf",
                "config setup\n logfile=/proc/self/fd/2\n",
            );
            // The real script has nothing to do here, and emulated it can outlast whack's 5 s.
            write_script(&pod, "/usr/libexec/ipsec/_updown", "#!/bin/true\n");
        }

        let (place, layout) = (self.place, self.layout);
        // Without this setting the gateway would ask web sites for its address.
        let public = match layout.has_nat() {
            _ if layout.is_balanced(place.cluster) => format!("lb:{}", api::BALANCER),
            true => format!("ipv4:{}", place.public()),
            false => format!("ipv4:{}", place.private()),
        };
        pod.write("/run/authority.crt", api::authority());
        let broker = api::broker(&self.prefix, place.cluster);
        let server = layout.is_server(place.cluster);
        let run = (self.submariner(&pod, PROGRAMS[0], &self.link, entrypoint))
            .env("POD_NAME", place.name())
            .env("SUBMARINER_PUBLICIP", public)
            .env("SUBMARINER_NATENABLED", layout.has_nat().to_string())
            .env(
                "CE_IPSEC_AUTHMODE",
                if self.pluto.is_some() { "cert" } else { "psk" },
            )
            .env("CE_IPSEC_PSK", self.psk)
            .env("CE_IPSEC_PREFERREDSERVER", server.to_string())
            .env("BROKER_K8S_APISERVER", &self.link.address)
            .env("BROKER_K8S_APISERVERTOKEN", api::token())
            // Given as BROKER_K8S_CA, it would be ignored for good after one slow handshake.
            .env("SSL_CERT_FILE", "/run/authority.crt")
            .env("SSL_CERT_DIR", "/nonexistent")
            .env("BROKER_K8S_REMOTENAMESPACE", broker);
        self.gateway = Some(run.spawn(&self.log_name("gateway")));
        self.pod = Some(pod);
    }

    /// The gateway's own process, which is the first in its container.
    pub fn gateway_id(&self) -> Pid {
        let outer = self.gateway.as_ref().expect("the gateway is stopped").id();
        let first = fs::read_to_string(format!("/proc/{outer}/task/{outer}/children")).unwrap();
        Pid::from_raw(first.trim().parse().expect("the gateway ended by itself"))
    }

    /// Ends the gateway's container as the kubelet does: SIGKILL follows after the grace period.
    pub fn stop_gateway(&mut self, signal: Signal) {
        let (gateway, since) = (self.gateway_id(), Instant::now());
        let mut container = self.gateway.take().unwrap();
        kill(gateway, signal).unwrap();
        while container.is_running() && since.elapsed() < GRACE {
            lab::sleep(0.05);
        }
        // It may have ended by now.
        let _ = kill(gateway, Signal::SIGKILL);
        container.wait();
    }

    /// Ends the container before its engine can act. Otherwise it is a race how much Pluto removes.
    pub fn crash_gateway(&mut self) {
        for thread in fs::read_dir(format!("/proc/{}/task", self.gateway_id())).unwrap() {
            let children = fs::read_to_string(thread.unwrap().path().join("children"));
            for child in children.unwrap_or_default().split_whitespace() {
                let _ = kill(Pid::from_raw(child.parse().unwrap()), Signal::SIGSTOP);
            }
        }
        self.stop_gateway(Signal::SIGKILL);
    }

    pub fn has_gateway(&self) -> bool {
        self.gateway.is_some()
    }

    /// Deletes the stopped gateway's pod with its volumes.
    pub fn delete_pod(&mut self) {
        let pod = self.pod.take().expect("there is no pod");
        for volume in ["/etc/ipsec.d/ikeep", "/dev/shm/ikeep"] {
            let _ = fs::remove_dir_all(pod.path(volume));
        }
    }

    /// Loses all that IPsec would lose in a reboot. The route agent and its work stay.
    pub fn lose_ipsec(&mut self) {
        if let Some(mut standby) = self.standby.take() {
            standby.stop(Signal::SIGKILL);
        }
        self.crash_gateway();
        self.delete_pod();
        let _ = fs::remove_dir_all(self.node.host_path().join("state"));
        self.node.ip("xfrm state flush\nxfrm policy flush");
    }

    /// Runs a command in the gateway's container, which must succeed.
    #[track_caller]
    pub fn exec(&self, line: &str) -> String {
        self.pod.as_ref().unwrap().command(line).ok()
    }

    /// Whether the route agent has made this node ready to be the gateway, or to send to one.
    pub fn has_routes(&self, gateway: Place, remote: u8) -> bool {
        let read = |name| fs::read_to_string(format!("/proc/thread-self/net/{name}")).unwrap();
        let table = self.node.enter(|| read("route"));
        let vxlan: Vec<_> = (table.lines())
            .filter(|line| line.starts_with("vx-submariner"))
            .collect();
        let hex = |bytes: [u8; 4]| format!("{:08X}", u32::from_ne_bytes(bytes));
        let destination = hex([10, remote, 0, 0]);
        // A node's address on the VXLAN is its own, but for the first byte.
        let mut next_hop = gateway
            .private()
            .parse::<std::net::Ipv4Addr>()
            .unwrap()
            .octets();
        next_hop[0] = 240;
        match gateway.name() == self.place.name() {
            true => vxlan.len() == 1,
            false => {
                (vxlan.iter()).any(|it| it.contains(&format!("{destination}\t{}", hex(next_hop))))
            }
        }
    }
}
