//! SIGKILL at random instants, aimed at rekeys that either end has just started.

use crate::support::overtakers::{Delays, assert_only_overtakers_lost};
use crate::support::{
    Kind, against_all, no_request_is_open, one_sided, rekey, rekey_commands, switches_early, tunnel,
};
use proto_tests::lab::{
    self, Cable, Engine, Exchange, Gateway, Lab, Options, PATIENCE, Sa, Signal,
};
use std::hash::{BuildHasher, RandomState};
use std::time::SystemTime;

/// We hold exactly the SAs in use. So does the peer, except that strongSwan forgets an old inbound
/// SA, until it expires, if its IKE SA is rekeyed while its own rekey of that SA is unanswered.
fn wait_until_tidy(ours: &Gateway, peer: &Gateway, cable: &Cable) {
    let may_linger = |sa: &Sa| {
        peer.engine == Engine::Strongswan && sa.destination == peer.node.address(cable.outer)
    };
    lab::wait_until("only the SAs in use are left", PATIENCE, || {
        let (spis, theirs) = (ours.node.spis(), peer.node.sas());
        let (shared, others): (Vec<_>, Vec<_>) =
            theirs.iter().partition(|sa| spis.contains(&sa.spi));
        spis.len() == 2 * cable.pairs.len()
            && shared.len() == spis.len()
            && others.into_iter().all(may_linger)
    });
    assert!(ours.node.reaches(&peer.node, cable));
}

fn crashes_among_rekeys_never_cost_the_tunnel(lab: &Lab, peer: Engine) {
    let (kills, cable) = (lab::scale(25, 200), one_sided().pairs(&[(0, 0), (1, 1)]));
    let (mut ours, peer) = tunnel(lab, peer, &cable);
    let policies = ours.node.policies();
    let (pings, capture) = (ours.node.ping(&peer.node, 20), lab.capture());
    // Scheduling decides where a kill lands, so a seed would not replay it: lab.log has the times.
    let random = RandomState::new();
    let mut delays = Delays::default();
    for kill in 0..kills {
        let dice = random.hash_one(kill);
        let kind = if dice & 1 == 0 {
            Kind::Child
        } else {
            Kind::Ike
        };
        let starter = if dice & 2 == 0 { &ours } else { &peer };
        if peer.engine == Engine::Strongswan
            && starter.engine == Engine::Ikeep
            && kind == Kind::Child
        {
            // Two rekeys of a child while its own waits to be resent leave it with no outbound SA.
            lab::wait_until("its requests are answered", PATIENCE, || {
                no_request_is_open(&capture.seen().ike)
            });
        }
        if peer.engine == Engine::Libreswan4 {
            // It cannot have a rekey of its own and one of ours under way at once: see mixups.rs.
            lab::wait_until("the last rekey is over", PATIENCE, || {
                peer.node.sas().len() == 2 * cable.pairs.len()
                    && no_request_is_open(&capture.seen().ike)
            });
        }
        // It may be refused while an earlier one is under way.
        let before = capture.seen().ike.len();
        let commands: Vec<_> = (rekey_commands(starter, kind).iter())
            .map(|line| starter.pod.command(line).spawn("rekey-commands"))
            .collect();
        for _ in 0..200 {
            if capture.seen().ike.len() > before {
                break;
            }
            lab::sleep(0.005);
        }
        lab::sleep(((dice >> 8) % 100).pow(2) as f64 / 100_000.0);
        let killed = SystemTime::now();
        ours.stop(Signal::SIGKILL);
        drop(commands);
        ours.start();
        delays.outages.push(killed..SystemTime::now());
        ours.reconnect();
        lab::sleep(((dice >> 16) % 1500) as f64 / 1000.0);
    }
    ours.node.wait_until_settled(&peer.node);
    wait_until_tidy(&ours, &peer, &cable);
    rekey(&peer, Kind::Child, &capture);
    wait_until_tidy(&ours, &peer, &cable);

    let (loss, seen) = (pings.finish(), capture.seen());
    let rekeys = seen.answered(1, Exchange::CreateChild) + seen.answered(2, Exchange::CreateChild);
    lab::figure(format!(
        "{kills} kills, {rekeys} rekeys, {}: {loss}",
        peer.engine.name()
    ));
    assert!(rekeys >= kills / 4, "too few rekeys ran");
    seen.assert_not_negotiated_again();
    seen.assert_no_cleartext();
    assert_eq!(ours.node.policies(), policies);
    if switches_early(peer.engine) {
        assert_only_overtakers_lost(&loss, &capture, &delays);
    } else {
        loss.assert_none_lost();
    }
}

against_all!(
    crashes_among_rekeys_never_cost_the_tunnel,
    Options::default(),
    costly
);
