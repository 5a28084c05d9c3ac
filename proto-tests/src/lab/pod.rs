//! Containers as Submariner runs them: the node's network, a private root, an empty /run, and an
//! /etc/ipsec.d and a /dev/shm that live as long as the pod.

use super::process::{Place, Run};
use super::{Node, host};
use nix::mount::{MntFlags, MsFlags, mount, umount2};
use nix::sched::{CloneFlags, unshare};
use std::fs;
use std::os::unix::fs::{chroot, symlink};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Engine {
    Ikeep,
    /// Libreswan 4.10.
    Libreswan4,
    /// Libreswan 5.2.
    Libreswan5,
    /// strongSwan 6.0.
    Strongswan,
    /// strongSwan 5.9. It needs [`Engine::install`].
    Strongswan5,
    /// OpenIKED 7.4, which only reads its own file. It needs [`Engine::install`].
    Openiked,
}

impl Engine {
    pub fn name(self) -> &'static str {
        match self {
            Self::Ikeep => "ikeep",
            Self::Libreswan4 => "libreswan4",
            Self::Libreswan5 => "libreswan5",
            Self::Strongswan => "strongswan6",
            Self::Strongswan5 => "strongswan5",
            Self::Openiked => "openiked",
        }
    }

    pub fn is_strongswan(self) -> bool {
        matches!(self, Self::Strongswan | Self::Strongswan5)
    }

    /// Builds the root of a peer that only some tests need. A test calls this before it enters the lab.
    pub fn install(self) {
        const STRONGSWAN: [&str; 3] = [
            "strongswan-charon",
            "strongswan-swanctl",
            "libstrongswan-standard-plugins",
        ];
        match self {
            Self::Strongswan5 => drop(host::debian_root(self.name(), "bookworm", &STRONGSWAN)),
            Self::Openiked => drop(host::debian_root(self.name(), "trixie", &["openiked"])),
            _ => {}
        }
    }

    fn image(self) -> PathBuf {
        match self {
            Self::Ikeep => "/".into(),
            peer => host::cache().join(peer.name()),
        }
    }
}

/// A handle on a pod's current container. Clones and processes keep the container alive.
///
/// An ikeep pod holds this machine's root file system, with `ikeep`, `pluto` and `ipsec` on its path.
#[derive(Clone)]
pub struct Pod {
    pub node: Node,
    pub engine: Engine,
    image: PathBuf,
    empty_dir: PathBuf,
    root: Arc<Root>,
}

struct Root(PathBuf);

impl Drop for Root {
    fn drop(&mut self) {
        let _ = umount2(&self.0, MntFlags::MNT_DETACH);
    }
}

fn new_directory() -> PathBuf {
    static COUNT: AtomicU32 = AtomicU32::new(0);
    let path = host::scratch().join(COUNT.fetch_add(1, Ordering::Relaxed).to_string());
    fs::create_dir(&path).unwrap();
    path
}

fn mount_new(kind: &str, target: &Path, options: &str) {
    mount(
        Some(kind),
        target,
        Some(kind),
        MsFlags::empty(),
        Some(options),
    )
    .unwrap_or_else(|error| panic!("mounting {kind} with {options}: {error}"));
}

impl Pod {
    pub fn new(node: &Node, engine: Engine) -> Self {
        Self::from_image(node, engine, engine.image())
    }

    /// A pod with another root. If the engine is ikeep, it takes the place of any Libreswan there.
    pub fn from_image(node: &Node, engine: Engine, image: PathBuf) -> Self {
        Self::container(node, engine, image, new_directory())
    }

    /// The next container of the same pod: only /etc/ipsec.d, /dev/shm and /host carry over.
    pub fn restarted(&self) -> Self {
        Self::container(
            &self.node,
            self.engine,
            self.image.clone(),
            self.empty_dir.clone(),
        )
    }

    fn container(node: &Node, engine: Engine, image: PathBuf, empty_dir: PathBuf) -> Self {
        let (root, upper, work) = (new_directory(), new_directory(), new_directory());
        let layers = format!(
            "lowerdir={},upperdir={},workdir={}",
            image.display(),
            upper.display(),
            work.display()
        );
        mount_new("overlay", &root, &layers);
        let pod = Self {
            node: node.clone(),
            engine,
            image,
            empty_dir,
            root: Arc::new(Root(root)),
        };
        mount_new("tmpfs", &pod.path("/run"), "mode=755");
        fs::create_dir(pod.path("/run/pluto")).unwrap();
        pod.bind("/proc", "/proc");
        pod.bind("/dev", "/dev");
        let shared_memory = pod.empty_dir.with_extension("shm");
        fs::create_dir_all(&shared_memory).unwrap();
        pod.bind(shared_memory, "/dev/shm");
        pod.bind(&pod.empty_dir, "/etc/ipsec.d");
        pod.bind(node.host_path(), "/host");
        if engine == Engine::Ikeep {
            pod.install_ikeep();
        }
        pod
    }

    fn install_ikeep(&self) {
        const PATH: &str = "/usr/local/bin/ikeep";
        let binary = host::ikeep_binary();
        assert!(
            binary.exists(),
            "no {binary:?}: run `cargo build --release`"
        );
        self.write(PATH, "");
        self.bind(binary, PATH);
        self.write("/etc/ipsec.secrets", "include /etc/ipsec.d/*.secrets\n");
        for name in [
            "/usr/local/bin/pluto",
            "/usr/sbin/ipsec",
            "/usr/libexec/ipsec/whack",
            "/usr/libexec/ipsec/pluto",
            "/usr/libexec/ipsec/addconn",
        ] {
            symlink(PATH, self.vacate(name)).unwrap();
        }
    }

    /// Where the scenario finds a file of this container.
    pub fn path(&self, inside: &str) -> PathBuf {
        self.root.0.join(inside.trim_start_matches('/'))
    }

    fn vacate(&self, inside: &str) -> PathBuf {
        let path = self.path(inside);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        let _ = fs::remove_file(&path);
        path
    }

    /// Puts a new file there, making its directories.
    pub fn write(&self, inside: &str, content: impl AsRef<[u8]>) {
        fs::write(self.vacate(inside), content).unwrap();
    }

    /// Mounts a directory or file of the scenario in this container, like a hostPath.
    pub fn bind(&self, outside: impl AsRef<Path>, inside: &str) {
        let (target, none) = (self.path(inside), None::<&str>);
        if !target.exists() {
            fs::create_dir_all(&target).unwrap();
        }
        let flags = MsFlags::MS_BIND | MsFlags::MS_REC;
        mount(Some(outside.as_ref()), &target, none, flags, none)
            .unwrap_or_else(|error| panic!("mounting {inside}: {error}"));
    }

    /// Runs `work` with this container's root and network.
    pub fn enter<T: Send>(&self, work: impl FnOnce() -> T + Send) -> T {
        self.node.enter(|| {
            unshare(CloneFlags::CLONE_FS).unwrap();
            chroot(&self.root.0).unwrap();
            std::env::set_current_dir("/").unwrap();
            work()
        })
    }

    /// A program in this container, such as `ikeep standby`.
    pub fn command(&self, line: &str) -> Run {
        Run::new(Place::Pod(self.clone()), line)
    }
}
