//! Open vSwitch's own monitor drives the daemon.

use super::Host;
use super::monitor::{self, Keys, Switch, overlay, wait_for_overlay};
use crate::standby::Standby;
use crate::support::cases;
use proto_tests::lab::Engine::{Ikeep, Libreswan5};
use proto_tests::lab::Signal::{SIGKILL, SIGTERM};
use proto_tests::lab::{self, Engine, Lab, Options, PATIENCE, Pings};

fn options() -> Options {
    monitor::install();
    Options::default().limit(900)
}

/// Both monitors start at the same moment.
fn two_nodes(lab: &Lab, engines: [Engine; 2], kind: &str, keys: Keys) -> ([Host; 2], [Switch; 2]) {
    let nodes = [lab.node(1, 0), lab.node(2, 0)];
    let mut hosts = [0, 1].map(|it| Host::with_tools(&nodes[it], engines[it]));
    hosts.iter_mut().for_each(Host::start);
    let mut switches = [0, 1].map(|it| Switch::new(&hosts[it], &nodes[1 - it], kind, keys));
    (switches.iter_mut().zip(&hosts)).for_each(|(switch, host)| switch.start_monitor(host));
    wait_for_overlay(hosts.each_ref(), if kind == "gre" { 1 } else { 2 });
    (hosts, switches)
}

fn ping(hosts: &[Host; 2]) -> Pings {
    let [near, far] = hosts.each_ref().map(|it| (&it.node, overlay(&it.node)));
    Pings::between(near, far, 50)
}

fn nothing_is_noticed(lab: &Lab, peer: Engine, kind: &str, keys: Keys) {
    let (mut hosts, [mut switch, _other]) = two_nodes(lab, [Ikeep, peer], kind, keys);
    let (pings, capture, spis) = (ping(&hosts), lab.capture(), hosts[1].node.spis());
    let ours = &mut hosts[0];
    let numbered =
        |ours: &Host, version: &str| ours.active().iter().all(|it| it.ends_with(version));
    ours.restart(SIGTERM);
    ours.restart(SIGKILL);
    ours.run("ipsec restart");

    // An upgrade is a restart of the daemon under a standby, and then of that.
    let mut standby = Standby::run(ours.pod.clone(), "", "standby");
    ours.stop(SIGTERM);
    standby.wait_for_takeover(1);
    ours.start();
    standby.process.stop(SIGTERM);

    // Any change to a port gives its connections the next number, and a new monitor the first again.
    switch.refresh_after(|_| {
        drop(ours.run("ovs-vsctl set Interface tun options:ipsec_x-note=changed"))
    });
    lab::wait_until("the connections have new names", PATIENCE, || {
        numbered(ours, "-2")
    });
    switch.restart_monitor(ours);
    lab::wait_until("they have the old ones", PATIENCE, || numbered(ours, "-1"));
    // By then a tunnel whose last name was deleted would have ended.
    lab::sleep(lab::scale(3.0, 80.0));

    let loss = pings.finish();
    loss.assert_none_lost();
    assert_eq!(
        (ours.node.spis(), hosts[1].node.spis()),
        (spis.clone(), spis)
    );
    capture.seen().assert_no_cleartext();
    capture.seen().assert_not_negotiated_again();
    lab::figure(format_args!(
        "{peer:?}, {kind}, {keys:?}: 0 of {} pings lost",
        loss.sent()
    ));
    hosts[0].run("ikeep doctor");
}

cases! { nothing_is_noticed, options();
    libreswan5_geneve_ca(Libreswan5, "geneve", Keys::Ca);
    soak:
    libreswan5_geneve_psk(Libreswan5, "geneve", Keys::Psk),
    libreswan5_geneve_self_signed(Libreswan5, "geneve", Keys::SelfSigned),
    libreswan5_vxlan_psk(Libreswan5, "vxlan", Keys::Psk),
    libreswan5_gre_psk(Libreswan5, "gre", Keys::Psk),
    ikeep_geneve_psk(Ikeep, "geneve", Keys::Psk),
    ikeep_geneve_ca(Ikeep, "geneve", Keys::Ca),
    ikeep_geneve_self_signed(Ikeep, "geneve", Keys::SelfSigned),
}

#[test]
#[ignore = "for `make soak`"]
fn libreswan_in_its_place_loses_pings_and_leaks() {
    options().run(|lab| {
        let (mut hosts, _switches) = two_nodes(lab, [Libreswan5; 2], "geneve", Keys::Ca);
        let mut harm = 0;
        for signal in [SIGTERM, SIGKILL] {
            let (pings, capture, old) = (ping(&hosts), lab.capture(), hosts[0].node.spis());
            hosts[0].restart(signal);
            let [near, far] = hosts.each_ref().map(|it| &it.node);
            lab::wait_until("new SAs carry traffic", 5 * PATIENCE, || {
                near.spis().difference(&old).count() >= 4
                    && near.probe(overlay(near), far, overlay(far)).lost() == 0
            });
            let (loss, leaked) = (
                pings.finish(),
                capture.seen().cleartext.values().sum::<usize>(),
            );
            lab::figure(format_args!(
                "{signal}: {} of {} pings lost, {leaked} packets in the clear",
                loss.lost(),
                loss.sent()
            ));
            harm += loss.lost() + leaked;
        }
        assert_ne!(harm, 0, "the instruments see nothing");
    });
}
