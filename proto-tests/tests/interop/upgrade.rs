//! Upgrades from each released version and roll-backs to it, with that version's own binary.

use self::Step::{Format, Primary};
use self::Version::{Current, Released};
use crate::standby::{Standby, Witness};
use crate::support::{one_sided, wait_for_log, wait_until_clean};
use proto_tests::lab::Engine::{Ikeep, Libreswan5};
use proto_tests::lab::Signal::{SIGKILL, SIGTERM};
use proto_tests::lab::{self, Gateway, Lab, Node, Pod, Release};
use std::path::Path;

const BINARY: &str = "/usr/local/bin/ikeep";

/// A gateway node whose two pods can each be of either version.
struct Site<'a> {
    released: &'a Path,
    gateway: Gateway,
    standby: Standby,
    standbys: u32,
}

#[derive(Clone, Copy, PartialEq)]
enum Version {
    Released,
    Current,
}

fn pod(node: &Node, version: Version, released: &Path) -> Pod {
    let pod = Pod::new(node, Ikeep);
    if version == Version::Released {
        pod.bind(released, BINARY);
    }
    pod
}

fn standby(pod: Pod, number: u32) -> Standby {
    Standby::run(
        pod,
        "env IKEEP_STATE_DIR=/host/state",
        &format!("standby{number}"),
    )
}

impl Site<'_> {
    /// The new pod starts beside the old one, as in a rolling update.
    fn replace_standby(&mut self, version: Version) {
        self.standbys += 1;
        let new = standby(
            pod(&self.gateway.node, version, self.released),
            self.standbys,
        );
        std::mem::replace(&mut self.standby, new)
            .process
            .stop(SIGTERM);
    }

    /// The peer rekeys both SAs with the standby, and again with the new primary.
    fn replace_primary(&mut self, version: Version, witness: &mut Witness, peer: &Gateway) {
        let takeovers = self.standby.log().matches("resumed the state").count();
        self.gateway.stop(SIGKILL);
        self.standby.wait_for_takeover(takeovers + 1);
        witness.rekey(peer);
        self.gateway.pod = pod(&self.gateway.node, version, self.released);
        self.gateway.start();
        self.gateway.reconnect();
        witness.rekey(peer);
    }

    #[track_caller]
    fn wait_for_format(&self, format: u16) {
        let manifest = self.gateway.node.host_path().join("state/manifest");
        lab::wait_until(
            &format!("the state has format {format}"),
            lab::PATIENCE,
            || {
                let text = std::fs::read_to_string(&manifest).unwrap_or_default();
                text.contains(&format!(r#""formats":[1,{format}]"#))
            },
        );
    }
}

#[derive(Clone, Copy)]
enum Step {
    Standby(Version),
    Primary(Version),
    /// What the state must then be saved as.
    Format(u16),
}

fn no_ping_is_lost(lab: &Lab, released: &Path, steps: &[Step]) {
    let node = lab.node(1, 2);
    let (cable, mut peer) = (one_sided().encapsulated(true), lab.gateway(2, Libreswan5));
    let mut gateway = Gateway::new(&node, Ikeep);
    gateway.pod = pod(&node, Version::Released, released);
    gateway.start();
    gateway.connect_both(&mut peer, &cable);
    wait_until_clean(&gateway, &peer, &cable);
    let standby = standby(pod(&node, Version::Released, released), 0);
    wait_for_log(&gateway, "moved the state");
    let mut witness = Witness::new(lab, &gateway, &peer);
    let mut site = Site {
        released,
        gateway,
        standby,
        standbys: 0,
    };
    for step in steps {
        match *step {
            Step::Standby(version) => site.replace_standby(version),
            Step::Primary(version) => site.replace_primary(version, &mut witness, &peer),
            Step::Format(format) => site.wait_for_format(format),
        }
    }
    lab::figure(format!("0 of {} pings lost", witness.saw_nothing()));
}

/// The released primary comes back once beside the new standby, and later the new one beside the old.
const STANDBY_FIRST: &[Step] = &[
    Step::Standby(Current),
    Primary(Released),
    Format(1),
    Primary(Current),
    Format(2),
    Step::Standby(Released),
    Format(1),
    Primary(Released),
];

const PRIMARY_FIRST: &[Step] = &[
    Primary(Current),
    Primary(Current),
    Format(1),
    Step::Standby(Current),
    Format(2),
    Primary(Released),
    Format(1),
];

#[test]
fn standby_goes_first_both_ways() {
    let released = Release::FIRST.binary();
    lab::run(|lab| no_ping_is_lost(lab, &released, STANDBY_FIRST));
}

#[test]
fn primary_goes_first_both_ways() {
    let released = Release::FIRST.binary();
    lab::run(|lab| no_ping_is_lost(lab, &released, PRIMARY_FIRST));
}
