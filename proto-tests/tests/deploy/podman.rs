//! Podman in the kubelet's place: it runs the image's pods on a node of the lab.

use nix::mount::{MsFlags, mount};
use proto_tests::lab::{self, Node, Output, Process, Run};
use serde::Deserialize;
use serde_json::Value;
use std::fs;
use std::path::Path;

/// Podman takes long to start on an emulated processor.
const START_SECONDS: u64 = 180;
const PODMAN: &str =
    "podman --storage-driver vfs --cgroup-manager cgroupfs --events-backend none --runtime crun";

pub struct Podman {
    node: Node,
    image: String,
}

pub struct Container {
    name: String,
    process: Process,
}

impl Podman {
    /// Gives podman empty stores that end with the scenario, and loads the image.
    pub fn on(node: &Node) -> Self {
        let stores = [
            "/var/lib/containers",
            "/run/containers",
            "/run/libpod",
            "/run/crun",
            "/dev/shm",
        ];
        let others = [("cgroup2", "/sys/fs/cgroup"), ("devpts", "/dev/pts")];
        for (kind, path) in stores.map(|it| ("tmpfs", it)).into_iter().chain(others) {
            fs::create_dir_all(path).unwrap();
            mount(Some(kind), path, Some(kind), MsFlags::empty(), None::<&str>)
                .unwrap_or_else(|error| panic!("mounting {path}: {error}"));
        }
        let source = std::env::var("IKEEP_IMAGE").expect("`make test-image` builds the image");
        let pull = node.command(PODMAN).arg("pull").arg("--quiet");
        Self {
            node: node.clone(),
            image: pull.arg(source).ok().trim().into(),
        }
    }

    fn command(&self, line: &str) -> Run {
        self.node.command(&format!("{PODMAN} {line}"))
    }

    /// Starts a container on the node's network. An empty `command` leaves the entrypoint to run.
    pub fn run(&self, name: &str, options: &[String], command: &[&str]) -> Container {
        let run = self.command(&format!(
            "run --name {name} --network host --cgroups disabled"
        ));
        let mut run = options.iter().fold(run, Run::arg);
        if !command.is_empty() {
            run = run.arg(format!("--entrypoint={}", Value::from(command)));
        }
        Container {
            name: name.into(),
            process: run.arg(&self.image).spawn(name),
        }
    }

    /// Starts the DaemonSet's pod with no more than its manifest grants, and runs its start-up probe.
    pub fn standby(&self, name: &str) -> Container {
        let pod = standby_pod();
        let container = &pod["containers"][0];
        let security = &container["securityContext"];
        assert_eq!(pod["hostNetwork"], true);
        // Podman's default too.
        assert_eq!(security["seccompProfile"]["type"], "RuntimeDefault");
        let mut options = vec![
            format!("--user={}", security["runAsUser"]),
            format!("--privileged={}", security["privileged"] == true),
            format!("--read-only={}", security["readOnlyRootFilesystem"] == true),
            "--read-only-tmpfs=false".into(),
        ];
        if security["allowPrivilegeEscalation"] == false {
            options.push("--security-opt=no-new-privileges".into());
        }
        for change in ["drop", "add"] {
            let capabilities = words(&security["capabilities"][change]).join(",");
            options.push(format!("--cap-{change}={capabilities}"));
        }
        for variable in list(&container["env"]) {
            let (name, value) = (text(&variable["name"]), text(&variable["value"]));
            options.push(format!("--env={name}={value}"));
        }
        for mount in list(&container["volumeMounts"]) {
            let mut volumes = list(&pod["volumes"]).iter();
            let volume = volumes.find(|it| it["name"] == mount["name"]).unwrap();
            let on_node = match volume["hostPath"]["path"].as_str() {
                Some(path) => path.to_owned(),
                None => format!("/{name}/{}", text(&volume["name"])),
            };
            options.push(self.volume(&on_node, text(&mount["mountPath"])));
        }
        let mut standby = self.run(name, &options, &words(&container["command"]));
        standby.wait_for("standing by");
        let probe = words(&container["startupProbe"]["exec"]["command"]).join(" ");
        let probed = self.exec(&standby, &probe);
        assert!(probed.status.success(), "{}", probed.text());
        standby
    }

    /// Where the scenario finds a path of the node.
    pub fn on_node(&self, path: &str) -> std::path::PathBuf {
        self.node.host_path().join(path.trim_start_matches('/'))
    }

    /// The option that mounts a directory of the node, which is made if it is missing.
    pub fn volume(&self, on_node: &str, inside: &str) -> String {
        let source = self.on_node(on_node);
        fs::create_dir_all(&source).unwrap();
        format!("--volume={}:{inside}", source.display())
    }

    pub fn exec(&self, container: &Container, line: &str) -> Output {
        (self.command(&format!("exec {} {line}", container.name))).output()
    }

    /// Signals the container's first process, and waits for the container's end.
    pub fn stop(&self, mut container: Container, signal: lab::Signal) {
        (self.command(&format!("kill --signal {signal} {}", container.name))).ok();
        container.process.wait();
    }
}

impl Container {
    #[track_caller]
    pub fn wait_for(&mut self, line: &str) {
        let what = format!("{} logs {line:?}", self.name);
        lab::wait_until(&what, START_SECONDS, || {
            assert!(self.process.is_running(), "{} has ended", self.name);
            self.log().contains(line)
        });
    }

    pub fn log(&self) -> String {
        self.process.log()
    }
}

fn standby_pod() -> Value {
    let path = Path::new("deploy/kubernetes/standby.yaml");
    let yaml = fs::read_to_string(lab::checkout().join(path)).unwrap();
    let documents = serde_yaml_ng::Deserializer::from_str(&yaml);
    let mut objects = documents.map(|it| Value::deserialize(it).unwrap());
    let mut set = objects.find(|it| it["kind"] == "DaemonSet").unwrap();
    set["spec"]["template"]["spec"].take()
}

fn list(value: &Value) -> &[Value] {
    value.as_array().expect("a list")
}

fn text(value: &Value) -> &str {
    value.as_str().expect("a string")
}

fn words(value: &Value) -> Vec<&str> {
    list(value).iter().map(text).collect()
}
