//! A way from scenarios to one TCP port on this machine's loopback, for a server that is too slow
//! under emulation. Guests have no network device unless a port is offered, and then reach only that.

use super::host;
use super::node::on_thread;
use nix::sched::{CloneFlags, setns};
use std::fs::File;
use std::net::TcpStream;
use std::sync::OnceLock;

/// Tells a scenario the address to connect to.
const ADDRESS: &str = "IKEEP_LAB_UPLINK";
/// The descriptor under which a scenario inherits the network namespace that it was started from.
const OUTER_NETWORK: u8 = 9;
/// Where the port appears in a guest, on QEMU's own 10.0.2.0/24.
const SEEN_IN_GUEST: &str = "10.0.2.100";

static PORT: OnceLock<u16> = OnceLock::new();

/// Offers a port to all of this program's scenarios. Call it before the first of them starts.
/// `start` runs once, and only outside the lab: it starts the server and returns its port.
pub fn offer(start: impl FnOnce() -> u16) {
    if std::env::var_os(super::runner::INSIDE).is_none() {
        PORT.get_or_init(start);
    }
}

/// Connects a scenario to the offered port.
pub fn connect() -> std::io::Result<TcpStream> {
    let address = std::env::var(ADDRESS).expect("no port was offered");
    let outer = File::open(format!("/proc/self/fd/{OUTER_NETWORK}"))?;
    on_thread(|| {
        setns(outer, CloneFlags::CLONE_NEWNET)?;
        TcpStream::connect(address)
    })
}

pub(super) fn qemu_options() -> Vec<String> {
    let Some(port) = PORT.get() else {
        return vec!["-nic".into(), "none".into()];
    };
    // QEMU's own forwarder takes a single connection, so it starts a program for each instead.
    let busybox = host::kernel().join("usr/bin/busybox");
    let network = format!(
        "user,id=uplink,restrict=on,ipv6=off,guestfwd=tcp:{SEEN_IN_GUEST}:{port}-cmd:'{}' nc 127.0.0.1 {port}",
        busybox.display().to_string().replace(',', ",,")
    );
    let device = "virtio-net-pci,netdev=uplink,romfile=";
    vec!["-netdev".into(), network, "-device".into(), device.into()]
}

/// The shell commands that run before a scenario gets its own namespaces.
pub(super) fn preamble(in_guest: bool) -> String {
    let Some(port) = PORT.get() else {
        return String::new();
    };
    let (host, link) = match in_guest {
        true => (
            SEEN_IN_GUEST,
            "modprobe virtio_net; ip link set eth0 up; ip addr replace 10.0.2.15/24 dev eth0; ",
        ),
        false => ("127.0.0.1", ""),
    };
    format!("{link}export {ADDRESS}={host}:{port}; exec {OUTER_NETWORK}</proc/self/ns/net; ")
}
