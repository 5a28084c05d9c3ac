//! What the lab needs of the machine, and where it keeps things.

use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

/// The root of this source tree.
pub fn checkout() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap()
}

fn path_from(variable: &str, default: PathBuf) -> PathBuf {
    std::path::absolute(env::var_os(variable).map_or(default, PathBuf::from)).unwrap()
}

/// Cargo's target directory.
pub fn target() -> PathBuf {
    checkout().join(env::var_os("CARGO_TARGET_DIR").unwrap_or("target".into()))
}

/// The binary under test.
pub fn ikeep_binary() -> PathBuf {
    path_from("IKEEP_BIN", target().join("release/ikeep"))
}

/// The peers' roots, the guest's kernel and the machine-wide locks.
pub(super) fn cache() -> PathBuf {
    path_from("IKEEP_LAB_CACHE", "/var/cache/ikeep-lab".into())
}

/// Whether this run is on the oldest kernel that ikeep supports, which takes a guest.
pub fn on_oldest_kernel() -> bool {
    let Some(choice) = env::var_os("IKEEP_LAB_KERNEL") else {
        return false;
    };
    assert_eq!(choice, "oldest", "IKEEP_LAB_KERNEL takes no other value");
    true
}

/// The Debian release whose kernel the guests boot: Linux 5.10 or 6.12. A guest serves only the
/// process that started it, so runs on different kernels never share one.
fn kernel_suite() -> &'static str {
    match on_oldest_kernel() {
        true => "bullseye",
        false => "trixie",
    }
}

/// The directory with the guest's kernel and its modules.
pub(super) fn kernel() -> PathBuf {
    cache().join(format!("kernel-{}", kernel_suite()))
}

/// The initramfs that goes with [`kernel`].
pub(super) fn initramfs() -> PathBuf {
    cache().join(format!("initramfs-{}/image", kernel_suite()))
}

/// Where each scenario finds a tmpfs of its own.
pub(super) fn scratch() -> PathBuf {
    cache().join("scratch")
}

/// Holds one directory of logs per scenario.
pub(super) fn results() -> PathBuf {
    target().join("lab")
}

pub(super) fn script(name: &str) -> PathBuf {
    checkout().join("proto-tests/lab").join(name)
}

fn set_up(arguments: &[&str]) -> Result<(), String> {
    let mut setup = Command::new(script("setup"));
    match setup.arg(cache()).args(arguments).status() {
        Ok(status) if status.success() => Ok(()),
        outcome => Err(format!("{setup:?} failed: {outcome:?}")),
    }
}

/// Installs something that only some tests need. A test calls this before it enters the lab, and so
/// once more inside it, where the work is done already.
fn add(arguments: &[&str]) {
    if env::var_os(super::runner::INSIDE).is_none() {
        set_up(arguments).unwrap_or_else(|cause| panic!("the lab cannot run: {cause}"));
    }
}

/// Installs Debian packages on this machine, whose files the guests see too.
pub fn install(packages: &[&str]) {
    add(&[&["packages"], packages].concat());
}

/// Builds a Debian root with these packages, unless it exists, and tells where it is.
pub fn debian_root(name: &str, suite: &str, packages: &[&str]) -> PathBuf {
    add(&["root", name, suite, &packages.join(",")]);
    cache().join(name)
}

/// The same for a root with Open vSwitch and Libreswan 5.2. The monitor lies under /opt/monitor.
pub fn openvswitch_root() -> PathBuf {
    add(&["openvswitch"]);
    cache().join("openvswitch")
}

/// Whether the calling scenario runs in a guest, and not on this machine's own kernel.
pub fn in_guest() -> bool {
    let results = env::var_os(super::runner::INSIDE).unwrap_or_default();
    Path::new(&results).starts_with(super::guest::RESULTS)
}

fn has_esp() -> bool {
    const ADD: &str = "--net ip xfrm state add src 192.0.2.1 dst 192.0.2.2 proto esp spi 256 \
        mode tunnel aead rfc4106(gcm(aes)) 0x0000000000000000000000000000000000000000 128";
    let added = Command::new("unshare").args(ADD.split(' ')).output();
    added.is_ok_and(|output| output.status.success())
}

/// Installs whatever is missing, and tells whether scenarios must run in a guest.
pub(super) fn needs_guest() -> bool {
    static READY: LazyLock<Result<bool, String>> = LazyLock::new(|| {
        if !nix::unistd::geteuid().is_root() {
            return Err("it needs root".into());
        }
        set_up(&[])?;
        let guest =
            on_oldest_kernel() || env::var_os("IKEEP_LAB_FORCE_GUEST").is_some() || !has_esp();
        if guest {
            set_up(&["guest", kernel_suite()])?;
        }
        Ok(guest)
    });
    match &*READY {
        Ok(guest) => *guest,
        Err(cause) => panic!("the lab cannot run: {cause}"),
    }
}
