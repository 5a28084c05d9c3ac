//! `ikeep standby`, and moving over from Libreswan and back.

mod handover;
mod leaving;
mod outage;
mod strangers;

use crate::support::{one_sided, tunnel, wait_for_log};
use proto_tests::lab::{
    self, Cable, Capture, Engine, Family, Gateway, Lab, Node, PATIENCE, Pings, Pod, Process, Sa,
    Signal,
};
use std::collections::BTreeSet;
use std::ops::Deref;

/// The DaemonSet's pod, with its state on the node.
pub struct Standby {
    pub pod: Pod,
    pub process: Process,
}

impl Standby {
    pub fn start(node: &Node, name: &str) -> Self {
        Self::run(
            Pod::new(node, Engine::Ikeep),
            "env IKEEP_STATE_DIR=/host/state",
            name,
        )
    }

    /// Returns once it holds its ports. Each start needs a `name` of its own.
    pub fn run(pod: Pod, prefix: &str, name: &str) -> Self {
        let process = pod.command(&format!("{prefix} ikeep standby")).spawn(name);
        let standby = Self { pod, process };
        standby.wait_for("standing by", 1);
        standby
    }

    #[track_caller]
    pub fn wait_for(&self, line: &str, times: usize) {
        lab::wait_until(&format!("the standby logs {line:?}"), PATIENCE, || {
            self.log().matches(line).count() >= times
        });
    }

    #[track_caller]
    pub fn wait_for_takeover(&self, times: usize) {
        self.wait_for("resumed the state", times);
    }
}

impl Deref for Standby {
    type Target = Process;

    fn deref(&self) -> &Process {
        &self.process
    }
}

/// Runs a program as the first process of a PID namespace. The kernel keeps the watchdog's SIGKILL
/// from such a process, so it stays frozen for as long as a test needs on a slow machine.
const AS_INIT: &str = "unshare --pid --fork --kill-child";

/// Signals the program that [`AS_INIT`] has started.
fn signal_init(parent: &Process, signal: Signal) {
    let id = parent.id();
    let child = std::fs::read_to_string(format!("/proc/{id}/task/{id}/children")).unwrap();
    let child = nix::unistd::Pid::from_raw(child.trim().parse().unwrap());
    nix::sys::signal::kill(child, signal).unwrap();
}

/// [`guarded_tunnel`] with a standby that runs [`AS_INIT`].
fn freezable_tunnel(lab: &Lab, peer: Engine, cable: &Cable) -> (Gateway, Gateway, Standby) {
    let (ours, peer) = tunnel(lab, peer, cable);
    let prefix = format!("{AS_INIT} env IKEEP_STATE_DIR=/host/state");
    let standby = Standby::run(Pod::new(&ours.node, Engine::Ikeep), &prefix, "standby");
    wait_for_log(&ours, "moved the state to /host/state");
    (ours, peer, standby)
}

/// One pair of subnets to ping on, and an idle one.
pub fn cable(encapsulated: bool) -> Cable {
    let pairs = one_sided().pairs(&[(0, 0), (1, 1)]);
    pairs.encapsulated(encapsulated)
}

pub fn guarded_tunnel(lab: &Lab, peer: Engine, cable: &Cable) -> (Gateway, Gateway, Standby) {
    let (ours, peer) = tunnel(lab, peer, cable);
    let standby = Standby::start(&ours.node, "standby");
    wait_for_log(&ours, "moved the state to /host/state");
    (ours, peer, standby)
}

/// Ends the gateway's pod, whose volumes no later container sees.
pub fn delete_pod(gateway: &mut Gateway, signal: Signal) {
    gateway.stop(signal);
    gateway.new_pod();
}

/// Starts the daemon, which must list its tunnels before any other call.
#[track_caller]
pub fn resume(gateway: &mut Gateway) {
    gateway.start();
    assert_eq!(gateway.traffic().len(), gateway.connections.len());
    gateway.reconnect();
}

/// Whether any socket on the node has the IKE port.
pub fn port_is_taken(node: &Node) -> bool {
    !node.command("ss -Hnua sport = :4500").ok().is_empty()
}

/// Pings and a capture over a stretch in which the tunnel must not notice anything.
pub struct Witness {
    pings: Pings,
    pub capture: Capture,
    peer: Node,
    /// The peer's SAs after the last rekey.
    sas: Vec<Sa>,
}

impl Witness {
    pub fn new(lab: &Lab, ours: &Gateway, peer: &Gateway) -> Self {
        Self {
            sas: peer.node.sas(),
            capture: lab.capture(),
            pings: ours.node.ping(&peer.node, 20),
            peer: peer.node.clone(),
        }
    }

    /// Has the peer rekey its child and its IKE SA, which only the current state can answer.
    #[track_caller]
    pub fn rekey(&mut self, peer: &Gateway) {
        use crate::support::{Kind, rekey};
        rekey(peer, Kind::Child, &self.capture);
        rekey(peer, Kind::Ike, &self.capture);
        self.sas = peer.node.sas();
    }

    /// The peer has no new SA, and sends on the same ones. An inbound SA that a rekey has replaced
    /// lingers for some seconds, so it may have gone since.
    #[track_caller]
    pub fn assert_same_sas(&self) {
        let spis = |sas: &[Sa], outbound: bool| -> BTreeSet<u32> {
            let is_outbound = |sa: &Sa| sa.source == self.peer.address(Family::V4);
            let chosen = sas.iter().filter(|sa| is_outbound(sa) == outbound);
            chosen.map(|sa| sa.spi).collect()
        };
        let now = self.peer.sas();
        let (outbound, inbound) = (spis(&now, true), spis(&now, false));
        assert_eq!(outbound, spis(&self.sas, true));
        assert!(inbound.is_subset(&spis(&self.sas, false)));
        assert!(!outbound.is_empty() && inbound.len() >= outbound.len());
    }

    /// Returns the number of pings.
    #[track_caller]
    pub fn saw_nothing(self) -> usize {
        self.capture.seen().assert_no_new_ike_sa();
        self.lost_nothing()
    }

    /// As `saw_nothing`, but it allows an IKE_SA_INIT that leads to nothing.
    #[track_caller]
    pub fn lost_nothing(self) -> usize {
        self.assert_same_sas();
        let loss = self.pings.finish();
        loss.assert_none_lost();
        self.capture.seen().assert_not_negotiated_again();
        self.capture.seen().assert_no_cleartext();
        loss.sent()
    }
}
