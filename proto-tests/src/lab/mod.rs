//! Real ESP against real peers, in namespaces of this kernel or of a guest's.
//!
//! ```no_run
//! use proto_tests::lab::{self, Cable, Engine, Signal};
//!
//! lab::run(|lab| {
//!     let cable = Cable::default();
//!     let (mut ours, peer) = lab.pair(Engine::Ikeep, Engine::Libreswan5, &cable);
//!     let pings = ours.node.ping(&peer.node, 20);
//!     ours.restart(Signal::SIGKILL);
//!     pings.finish().assert_none_lost();
//! });
//! ```
//!
//! Everything here panics on failure: its callers are tests.

mod cable;
mod capture;
mod gateway;
mod guest;
mod host;
mod intercept;
mod kernel;
mod nat;
mod node;
mod node_daemon;
mod packet;
mod pings;
mod pod;
mod polling;
mod process;
mod release;
mod runner;
mod seats;
mod swanctl;
pub mod uplink;
mod wait;

pub use cable::{Cable, Connection, Mode, Starter};
pub use capture::{Capture, Esp, Seen, Timeline};
pub use gateway::{Gateway, ML_PLUGIN, PSK, Traffic};
pub use guest::COUNT_INSTRUCTIONS;
pub use host::{
    checkout, debian_root, ikeep_binary, in_guest, install, on_oldest_kernel, openvswitch_root,
    target,
};
pub use intercept::Intercept;
pub use kernel::{Policy, Sa};
pub use nat::Nat;
pub use nix::sys::signal::Signal;
pub use node::{Family, Node};
pub use node_daemon::Host;
pub use packet::{Exchange, Ike};
pub use pings::{Flow, Loss, Pings};
pub use pod::{Engine, Pod};
pub use process::{Output, Process, Run, logs, note};
pub use release::Release;
pub use runner::{Options, run};
pub use wait::{PATIENCE, sleep, wait_for, wait_until};

/// A bridge with nothing on it yet. It lives in the scenario's own network namespace.
pub struct Lab {
    nodes: std::sync::Mutex<Vec<Node>>,
}

impl Lab {
    fn new() -> Self {
        node::build_bridge();
        Self {
            nodes: Default::default(),
        }
    }

    fn keep(&self, node: Node) -> Node {
        self.nodes.lock().unwrap().push(node.clone());
        node
    }

    /// Node `number` (1 to 99) on the bridge, with that many inner subnets of each family.
    pub fn node(&self, number: u8, subnets: u8) -> Node {
        self.keep(Node::on_bridge(number, subnets))
    }

    /// The same behind a NAT of its own.
    pub fn node_behind_nat(&self, number: u8, subnets: u8) -> (Node, Nat) {
        let (node, nat) = Nat::with_node(number, subnets);
        (self.keep(node), nat)
    }

    /// A new node with two subnets, on which `engine` is running.
    pub fn gateway(&self, number: u8, engine: Engine) -> Gateway {
        Gateway::started(&self.node(number, 2), engine)
    }

    /// Gateways 1 and 2, once `cable` between them carries traffic and has come to rest.
    pub fn pair(&self, first: Engine, second: Engine, cable: &Cable) -> (Gateway, Gateway) {
        let (mut first, mut second) = (self.gateway(1, first), self.gateway(2, second));
        first.join(&mut second, cable);
        (first, second)
    }

    /// Starts to record what the nodes send to the bridge.
    pub fn capture(&self) -> Capture {
        Capture::start()
    }

    /// Stops IKE over IPv4 at the bridge, for the test to pass on, hold back or lose.
    pub fn intercept(&self) -> Intercept {
        Intercept::start()
    }
}

impl Drop for Lab {
    fn drop(&mut self) {
        if std::thread::panicking() {
            self.nodes
                .lock()
                .unwrap()
                .iter()
                .for_each(Node::save_tables);
        }
    }
}

/// Picks a count or a duration: `full` under `IKEEP_SOAK=1`, else `quick`.
pub fn scale<T>(quick: T, full: T) -> T {
    if std::env::var_os("IKEEP_SOAK").is_some_and(|value| value == "1") {
        full
    } else {
        quick
    }
}

/// Prints a measurement, which is also kept in `figures.txt` beside the scenario's logs.
pub fn figure(text: impl std::fmt::Display) {
    use std::io::Write;
    println!("{text}");
    writeln!(process::log_file("figures.txt"), "{text}").unwrap();
}
