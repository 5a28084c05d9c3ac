//! A Debian machine on a node, with ikeep's units installed and systemd as its first process.

use nix::mount::{MsFlags, mount};
use proto_tests::lab::{self, Node, PATIENCE, Process, Run, Signal};
use std::fs;
use std::path::{Path, PathBuf};

/// Call it before the scenario, and again inside it.
pub fn image() -> PathBuf {
    lab::debian_root("systemd", "trixie", &["systemd", "systemd-sysv", "kmod"])
}

pub struct Machine {
    node: Node,
    root: PathBuf,
    cgroup: PathBuf,
    init: Option<Process>,
}

fn mount_new(kind: &str, target: &Path, options: &str) {
    mount(
        Some(kind),
        target,
        Some(kind),
        MsFlags::empty(),
        Some(options),
    )
    .unwrap();
}

/// A cgroup's files cannot be removed, but go with their directory.
fn remove_cgroup(path: &Path) -> bool {
    for entry in fs::read_dir(path).into_iter().flatten().flatten() {
        if entry.path().is_dir() {
            remove_cgroup(&entry.path());
        }
    }
    fs::remove_dir(path).is_ok()
}

impl Machine {
    /// Its disk lasts over its boots.
    pub fn install(node: &Node) -> Self {
        let machine = Self::without_ikeep(node, &image());
        fs::copy(lab::ikeep_binary(), machine.path("/usr/bin/ikeep")).unwrap();
        for unit in fs::read_dir(lab::checkout().join("deploy/systemd"))
            .unwrap()
            .flatten()
        {
            let to = machine
                .path("/usr/lib/systemd/system")
                .join(unit.file_name());
            fs::copy(unit.path(), to).unwrap();
        }
        machine.offline("systemctl enable ikeep");
        machine
    }

    pub fn without_ikeep(node: &Node, image: &Path) -> Self {
        let [root, upper, work, cgroups] = ["root", "upper", "work", "cgroups"].map(|name| {
            let path = node.host_path().join(name);
            fs::create_dir(&path).unwrap();
            path
        });
        let [lower, upper, work] = [image, &upper, &work].map(|it| it.display());
        mount_new(
            "overlay",
            &root,
            &format!("lowerdir={lower},upperdir={upper},workdir={work}"),
        );
        mount_new("cgroup2", &cgroups, "");
        let machine = Self {
            node: node.clone(),
            root,
            cgroup: cgroups.join(format!("ikeep-lab-{}", fastrand::u64(..))),
            init: None,
        };
        machine.write("/etc/machine-id", &format!("{:032x}\n", fastrand::u128(..)));
        machine.offline("systemctl enable systemd-networkd");
        // These only cost time on an emulated processor.
        machine.offline("systemctl mask getty.target timers.target ldconfig.service systemd-journal-catalog-update.service");
        machine
    }

    pub fn path(&self, inside: &str) -> PathBuf {
        self.root.join(inside.trim_start_matches('/'))
    }

    pub fn write(&self, inside: &str, text: &str) {
        fs::create_dir_all(self.path(inside).parent().unwrap()).unwrap();
        fs::write(self.path(inside), text).unwrap();
    }

    /// Runs a command on its disk.
    pub fn offline(&self, line: &str) {
        self.node
            .command(&format!("chroot {} {line}", self.root.display()))
            .ok();
    }

    /// Resets the node's network to what a kernel starts with, and starts systemd.
    pub fn boot(&mut self, links: &[&str]) {
        self.power_off();
        for link in links {
            self.node
                .ip(&format!("link set {link} down\naddr flush dev {link}"));
        }
        self.node.ip("xfrm policy flush\nxfrm state flush");
        self.node
            .enter(|| fs::write("/proc/sys/net/ipv4/ip_forward", "0").unwrap());
        fs::create_dir(&self.cgroup).unwrap();
        let init = lab::checkout().join("proto-tests/tests/interop/config/init");
        let run = self
            .node
            .command("sh")
            .arg(init)
            .arg(&self.root)
            .arg(&self.cgroup);
        self.init = Some(run.spawn("systemd"));
    }

    fn power_off(&mut self) {
        if let Some(mut init) = self.init.take() {
            init.signal(Signal::SIGKILL);
            init.wait();
            lab::wait_until("its processes end", PATIENCE, || {
                remove_cgroup(&self.cgroup)
            });
        }
    }

    /// A command in the running machine.
    pub fn command(&self, line: &str) -> Run {
        let namespaces = format!("/proc/{}/ns", self.init.as_ref().unwrap().id());
        let enter = format!("nsenter --mount={namespaces}/mnt --pid={namespaces}/pid_for_children");
        self.node.command(&format!("{enter} {line}"))
    }
}

impl Drop for Machine {
    fn drop(&mut self) {
        if self.init.is_some() {
            let journal = self
                .command("journalctl --merge --output short-precise")
                .output();
            let _ = fs::write(lab::logs().join("journal.log"), journal.text());
        }
        self.power_off();
    }
}
