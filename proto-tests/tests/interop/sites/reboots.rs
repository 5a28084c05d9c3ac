//! One end loses everything, and the other still has the old SAs.

use super::plan::{self, Plan};
use super::wait_until_up;
use crate::support::cases;
use proto_tests::lab::Engine::{Ikeep, Libreswan5, Strongswan};
use proto_tests::lab::{self, Cable, Engine, Exchange, Gateway, Lab, Options, PATIENCE, Signal};

fn power_off(gateway: &mut Gateway) {
    gateway.stop(Signal::SIGKILL);
    gateway.node.ip("xfrm state flush\nxfrm policy flush");
    let _ = std::fs::remove_dir_all(gateway.node.host_path().join("state"));
    gateway.new_pod();
}

fn peer_drops_the_old_sas_when_our_node_has_rebooted(lab: &Lab, engine: Engine, we_call: bool) {
    let (near, far) = (lab.node(1, 1), lab.node(2, 1));
    let waiting = Plan {
        calls: false,
        ..Plan::between(&near, &far)
    };
    let theirs = match engine {
        Strongswan => waiting
            .reversed()
            .more("dpd_delay = 3s")
            .more_for_child("close_action = start\ndpd_action = restart"),
        _ => waiting.reversed(),
    };
    let (mut ours, _peer) = plan::both((&near, waiting.clone()), (&far, theirs), engine);
    let old = near.wait_for_children(&far, 1);

    power_off(&mut ours);
    plan::start(
        &mut ours,
        &[Plan {
            calls: we_call,
            ..waiting
        }],
    );
    near.wait_for_cable(&far, &Cable::default(), PATIENCE);
    assert!(near.wait_for_children(&far, 1).is_disjoint(&old));
    let (capture, pings) = (lab.capture(), near.ping(&far, 50));
    lab::sleep(lab::scale(10.0, 200.0));
    pings.finish().assert_none_lost();
    let seen = capture.seen();
    assert_eq!(
        seen.count(Exchange::CreateChild) + seen.count(Exchange::Auth),
        0
    );
}

cases! { peer_drops_the_old_sas_when_our_node_has_rebooted, Options::light();
    strongswan(Strongswan, true);
    soak:
    strongswan_and_only_traffic_calls(Strongswan, false),
    libreswan5(Libreswan5, true),
    ikeep(Ikeep, true),
}

fn rebooted_peer_gets_traffic_with_its_new_child(lab: &Lab, engine: Engine) {
    let (near, far) = (lab.node(1, 1), lab.node(2, 1));
    let waiting = Plan {
        calls: false,
        ..Plan::between(&near, &far)
    };
    let theirs = match engine {
        Libreswan5 => waiting.reversed().more("initial-contact=yes"),
        _ => waiting.reversed(),
    };
    let (ours, mut peer) = plan::both((&near, waiting), (&far, theirs.clone()), engine);
    near.wait_for_cable(&far, &Cable::default(), PATIENCE);

    let (capture, pings) = (lab.capture(), near.ping(&far, 20));
    power_off(&mut peer);
    plan::start(&mut peer, &[theirs]);
    near.wait_for_cable(&far, &Cable::default(), PATIENCE);
    wait_until_up(&ours);
    let answer = capture.wait_for("our IKE_AUTH", PATIENCE, |it| {
        it.node == 1 && it.is_response(Exchange::Auth)
    });
    let outbound = pings.finish().outbound;
    let last_lost = outbound.lost.last().unwrap();
    let late = outbound.period * (last_lost + 1).saturating_sub(outbound.sent_by(answer.at)) as u32;
    lab::figure(format!("our pings arrived from {late:?} after our answer"));
    assert!(late.as_secs() < 2);
    near.wait_for_children(&far, 1);
}

cases! { rebooted_peer_gets_traffic_with_its_new_child, Options::default();
    strongswan(Strongswan);
    soak:
    libreswan5(Libreswan5),
    ikeep(Ikeep),
}
