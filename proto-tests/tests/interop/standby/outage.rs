//! The gateway is down for longer than the peer waits for an answer.

use super::{Standby, Witness, cable, delete_pod, resume};
use crate::support::{cases, wait_until_clean};
use proto_tests::lab::Engine::{Ikeep, Libreswan4, Libreswan5};
use proto_tests::lab::Signal::{SIGKILL, SIGTERM};
use proto_tests::lab::{self, Engine, Exchange, Gateway, Lab, Options, Signal};
use std::time::Instant;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Esp {
    Plain,
    InUdp,
}

fn outage(lab: &Lab, engine: Engine, esp: Esp, signal: Signal, rekeys: bool) {
    // Libreswan gives up a minute after a probe, so either outage outlasts its patience.
    let (dpd_delay, seconds) = lab::scale((2, 72.0), (30, 330.0));
    let cable = cable(esp == Esp::InUdp);
    let node = lab.node(1, 2);
    let standby = Standby::start(&node, "standby");
    let (mut ours, mut peer) = (Gateway::started(&node, Ikeep), lab.gateway(2, engine));
    peer.connect(&node, &cable.reversed().dpd_delay(dpd_delay));
    ours.connect(&peer.node, &cable);
    wait_until_clean(&ours, &peer, &cable);

    let mut witness = Witness::new(lab, &ours, &peer);
    delete_pod(&mut ours, signal);
    let stopped = Instant::now();
    standby.wait_for_takeover(1);
    if rekeys {
        witness.rekey(&peer);
    }
    lab::sleep((seconds - stopped.elapsed().as_secs_f64()).max(0.0));
    let answered = witness.capture.seen().answered(2, Exchange::Informational);
    assert!(answered > 2, "the standby answered {answered} probes");
    resume(&mut ours);
    witness.assert_same_sas();
    witness.rekey(&peer);
    assert!(node.reaches(&peer.node, &cable));
    let pings = witness.saw_nothing();
    lab::figure(format_args!(
        "{engine:?}, {esp:?}, {signal}, {seconds} s down, rekeys {rekeys}: 0 of {pings} pings lost"
    ));
}

cases! { outage, Options::light().limit(600);
    libreswan4_encapsulated_sigkill_rekeys(Libreswan4, Esp::InUdp, SIGKILL, true);
    soak:
    libreswan5_plain_sigkill_rekeys(Libreswan5, Esp::Plain, SIGKILL, true),
    libreswan4_plain_sigterm(Libreswan4, Esp::Plain, SIGTERM, false),
    libreswan5_encapsulated_sigterm(Libreswan5, Esp::InUdp, SIGTERM, false),
    libreswan4_plain_sigterm_rekeys(Libreswan4, Esp::Plain, SIGTERM, true),
    libreswan4_encapsulated_sigkill(Libreswan4, Esp::InUdp, SIGKILL, false),
    libreswan5_plain_sigkill(Libreswan5, Esp::Plain, SIGKILL, false),
    libreswan5_encapsulated_sigterm_rekeys(Libreswan5, Esp::InUdp, SIGTERM, true),
}
