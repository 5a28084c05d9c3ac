//! Libreswan starts an exchange while it computes its answer to ours. Version 4.10 then carries our
//! request out without answering, and once more when it is repeated.

use crate::support::Kind::{self, Child, Ike};
use crate::support::overtakers::{Delays, assert_only_overtakers_lost};
use crate::support::{cases, no_request_is_open, one_sided, rekey, start_rekey, wait_until_clean};
use crate::support::{request_of, response_of, wait_for_log};
use proto_tests::lab::Exchange::Auth;
use proto_tests::lab::{self, Cable, Engine, Gateway, Lab, Options, PATIENCE};

/// Each of its computations takes a second, which makes the instant long enough to aim at.
fn tunnel_to_slow_peer(lab: &Lab, engine: Engine, cable: &Cable) -> (Gateway, Gateway) {
    let (mut ours, mut peer) = (
        lab.gateway(1, Engine::Ikeep),
        Gateway::new(&lab.node(2, 2), engine),
    );
    peer.command += " --nhelpers 1";
    // Version 4.10 reads the variable, and 5.2 takes the option.
    (peer.env).push(("PLUTO_CRYPTO_HELPER_DELAY".into(), "1".into()));
    peer.start();
    ours.connect_both(&mut peer, cable);
    wait_until_clean(&ours, &peer, cable);
    if engine == Engine::Libreswan5 {
        peer.whack("--impair helper_thread_delay:1");
    }
    (ours, peer)
}

/// `arrives`: its request reaches us. It does not if it comes while ikeep restarts.
fn tunnels_outlive_a_busy_peers_request(
    lab: &Lab,
    engine: Engine,
    [our_kind, its_kind]: [Kind; 2],
    arrives: bool,
) {
    let cable = one_sided().pairs(&[(0, 0), (1, 1)]);
    let (ours, peer) = tunnel_to_slow_peer(lab, engine, &cable);
    let (capture, pings) = (lab.capture(), ours.node.ping(&peer.node, 50));

    let intercept = lab.intercept();
    start_rekey(&ours, our_kind);
    let request = request_of(&intercept, 1);
    let its_rekey = peer.rekey_command(&peer.connections[1].name, its_kind == Ike);
    let _command = peer.pod.command(&its_rekey).spawn("rekey-command");
    wait_for_log(&peer, "initiating rekey");
    intercept.deliver(&request);
    let its_request = request_of(&intercept, 2);
    if arrives {
        intercept.deliver(&its_request);
    }
    wait_for_log(&peer, "responder rekeyed");
    intercept.deliver(&request);
    let response = response_of(&intercept, 2);
    intercept.release(&[&response]);

    // It may keep SAs on an IKE SA that it never told us of.
    lab::wait_until("the ends agree on the children", PATIENCE, || {
        let spis = ours.node.spis();
        lab::sleep(2.0);
        spis == ours.node.spis()
            && spis.len() == 4
            && spis.is_subset(&peer.node.spis())
            && no_request_is_open(&capture.seen().ike)
    });
    assert!(ours.node.reaches(&peer.node, &cable));
    rekey(&peer, Child, &capture);
    assert!(ours.node.reaches(&peer.node, &cable));

    let (loss, seen) = (pings.finish(), capture.seen());
    lab::figure(format!(
        "{}, {our_kind:?} and {its_kind:?}: {loss}",
        engine.name()
    ));
    // Version 4.10 sends on a child that it never tells of, until we have found that out and replaced
    // it: the cross-check, IKE_SA_INIT twice since it wants another group, and IKE_AUTH.
    let delays = Delays {
        further_exchanges: if engine == Engine::Libreswan4 { 4 } else { 0 },
        ..Delays::default()
    };
    assert_only_overtakers_lost(&loss, &capture, &delays);
    seen.assert_no_cleartext();
    assert_eq!(seen.count(Auth) > 0, engine == Engine::Libreswan4);
}

cases! { tunnels_outlive_a_busy_peers_request, Options::alone();
    libreswan4_child_and_child(Engine::Libreswan4, [Child, Child], true);
    soak:
    libreswan4_ike_and_lost_child(Engine::Libreswan4, [Ike, Child], false),
    libreswan4_ike_and_ike(Engine::Libreswan4, [Ike, Ike], true),
    libreswan4_child_and_lost_child(Engine::Libreswan4, [Child, Child], false),
    libreswan4_child_and_ike(Engine::Libreswan4, [Child, Ike], true),
    libreswan5_ike_and_lost_child(Engine::Libreswan5, [Ike, Child], false),
    libreswan5_child_and_child(Engine::Libreswan5, [Child, Child], true),
}
