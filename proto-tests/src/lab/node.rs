//! Nodes: network namespaces on the lab's bridge.
//!
//! Node N is 192.0.2.N and 2001:db8::N, and has the first address of each of its inner subnets,
//! 10.N.S.0/24 and fd00:N:S::/64. Its default route leads to the bridge, which forwards nothing:
//! inner traffic arrives only through a tunnel, and what leaks in the clear can be captured.

use super::host;
use super::process::{Place, Run, note};
use nix::sched::{CloneFlags, setns, unshare};
use std::fs::{self, File};
use std::net::IpAddr;
use std::os::fd::AsRawFd;
use std::path::PathBuf;
use std::sync::Arc;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Family {
    V4,
    V6,
}

/// A handle on a node; clones name the same one.
#[derive(Clone)]
pub struct Node {
    namespace: Arc<File>,
    pub number: u8,
    behind_nat: bool,
}

/// Runs `work` on a thread of its own, whose namespaces and root can change freely.
pub(super) fn on_thread<T: Send>(work: impl FnOnce() -> T + Send) -> T {
    std::thread::scope(|scope| scope.spawn(work).join())
        .unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}

fn skip_address_detection() {
    fs::write("/proc/sys/net/ipv6/conf/default/accept_dad", "0").unwrap();
}

pub(super) fn bridge_ip(commands: &str) {
    Run::new(Place::Bridge, "ip -batch -").input(commands).ok();
}

pub(super) fn build_bridge() {
    skip_address_detection();
    // A new namespace may inherit forwarding from the host.
    fs::write("/proc/sys/net/ipv4/ip_forward", "0").unwrap();
    bridge_ip(
        "link add br0 address 02:00:00:00:00:fe up type bridge mcast_snooping 0
         addr add 192.0.2.254/24 dev br0
         addr add 2001:db8::254/64 dev br0",
    );
}

impl Node {
    /// The namespace that holds the bridge, for a scenario that makes a router of it.
    pub fn bridge() -> Self {
        Self {
            namespace: Arc::new(File::open("/proc/self/ns/net").unwrap()),
            number: 254,
            behind_nat: false,
        }
    }

    /// A namespace that hangs off this node, as a pod does: the node is `STEM.1`, and it is `STEM.2`.
    pub fn attach(&self, stem: &str) -> Self {
        self.attach_by("pod", stem)
    }

    /// The same by a link of this name, for a node with several.
    pub fn attach_by(&self, link: &str, stem: &str) -> Self {
        let attached = Self::detached(self.number, false);
        self.ip(&format!(
            "link add {link} up type veth peer eth0 netns {}
             addr add {stem}.1/24 dev {link}",
            attached.namespace_path()
        ));
        attached.ip(&format!(
            "link set eth0 up
             addr add {stem}.2/24 dev eth0
             route add default via {stem}.1"
        ));
        attached
    }

    /// A namespace with no link yet.
    pub(super) fn detached(number: u8, behind_nat: bool) -> Self {
        let namespace = on_thread(|| {
            unshare(CloneFlags::CLONE_NEWNET).unwrap();
            skip_address_detection();
            File::open("/proc/thread-self/ns/net").unwrap()
        });
        Self {
            namespace: Arc::new(namespace),
            number,
            behind_nat,
        }
    }

    pub(super) fn on_bridge(number: u8, subnets: u8) -> Self {
        let node = Self::detached(number, false);
        bridge_ip(&format!(
            "link add port{number} master br0 up type veth peer eth0 netns {}",
            node.namespace_path()
        ));
        node.ip(&format!(
            "{}
             addr add 192.0.2.{number}/24 dev eth0
             addr add 2001:db8::{number}/64 dev eth0
             route add default via 192.0.2.254
             route add default via 2001:db8::254",
            node.inner_setup(subnets)
        ));
        node
    }

    pub(super) fn inner_setup(&self, subnets: u8) -> String {
        let mut commands = "link set lo up\nlink set eth0 up\n".to_owned();
        for subnet in 0..subnets {
            for family in [Family::V4, Family::V6] {
                commands += &format!("addr add {} dev lo\n", self.inner(subnet, family));
            }
        }
        commands
    }

    /// A path that names its network namespace, for `ip` or `nsenter`.
    pub fn namespace_path(&self) -> String {
        let (process, descriptor) = (std::process::id(), self.namespace.as_raw_fd());
        format!("/proc/{process}/fd/{descriptor}")
    }

    /// Runs `work` in this node's network namespace. Sockets opened there stay there.
    pub fn enter<T: Send>(&self, work: impl FnOnce() -> T + Send) -> T {
        on_thread(|| {
            setns(&self.namespace, CloneFlags::CLONE_NEWNET).unwrap();
            work()
        })
    }

    /// One of this machine's own programs, on this node.
    pub fn command(&self, line: &str) -> Run {
        Run::new(Place::Node(self.clone()), line)
    }

    /// Runs `ip` commands, one a line.
    #[track_caller]
    pub fn ip(&self, commands: &str) -> String {
        self.command("ip -batch -").input(commands).ok()
    }

    /// Loads nftables rules.
    #[track_caller]
    pub fn nft(&self, rules: &str) {
        self.command("nft -f -").input(rules).ok();
    }

    /// The address on its own link: the gateway's "private IP".
    pub fn address(&self, family: Family) -> IpAddr {
        match family {
            Family::V4 if self.behind_nat => [172, 16, self.number, 2].into(),
            _ => self.public(family),
        }
    }

    /// The address at which other nodes reach it.
    pub fn public(&self, family: Family) -> IpAddr {
        match family {
            Family::V4 => [192, 0, 2, self.number].into(),
            Family::V6 => format!("2001:db8::{}", self.number).parse().unwrap(),
        }
    }

    /// Its address in one of its inner subnets.
    pub fn inner(&self, subnet: u8, family: Family) -> IpAddr {
        match family {
            Family::V4 => [10, self.number, subnet, 1].into(),
            Family::V6 => format!("fd00:{}:{subnet}::1", self.number).parse().unwrap(),
        }
    }

    /// One of its inner subnets, spelled as `ip` prints it.
    pub fn subnet(&self, subnet: u8, family: Family) -> String {
        let address = self.inner(subnet, family).to_string();
        let stem = address.strip_suffix('1').unwrap();
        match family {
            Family::V4 => format!("{stem}0/24"),
            Family::V6 => format!("{stem}/64"),
        }
    }

    /// A directory on tmpfs that outlives its pods, each of which sees it as /host.
    pub fn host_path(&self) -> PathBuf {
        let path = host::scratch().join(format!("node{}", self.number));
        fs::create_dir_all(&path).unwrap();
        path
    }

    /// Cuts it off in silence: its link stays up, and captures still see what it sends.
    pub fn unplug(&self) {
        note(format_args!("node {} is cut off", self.number));
        bridge_ip(&format!("link set port{} nomaster", self.number));
    }

    pub fn plug(&self) {
        note(format_args!("node {} is back", self.number));
        bridge_ip(&format!("link set port{} master br0", self.number));
    }
}
