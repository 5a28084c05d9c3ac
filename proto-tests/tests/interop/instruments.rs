//! The lab itself: its instruments must notice what the other tests rule out.

use crate::support::overtakers::{Delays, REACTION, unexplained};
use crate::support::{Kind, one_sided, request_of, response_of, start_rekey};
use crate::support::{tunnel, wait_until_clean};
use proto_tests::lab::{self, Cable, Engine, Exchange, Family, Gateway, Mode};
use proto_tests::lab::{Options, PATIENCE, Signal};
use std::time::SystemTime;

#[test]
fn pings_and_capture_notice_a_libreswan_restart() {
    lab::run(|lab| {
        let cable = Cable::default();
        let (mut near, far) = lab.pair(Engine::Libreswan4, Engine::Libreswan4, &cable);
        let (spis, capture) = (far.node.spis(), lab.capture());
        let quiet = near.node.ping(&far.node, 10);
        lab::sleep(1.0);
        quiet.finish().assert_none_lost();
        assert!(near.traffic()[near.name()].received > 0);
        capture.seen().assert_no_cleartext();
        assert!(capture.seen().plain_esp > 0);

        let pings = near.node.ping(&far.node, 10);
        near.restart(Signal::SIGTERM);
        near.node.wait_for_cable(&far.node, &cable, PATIENCE);
        assert!(pings.finish().lost() > 0);
        assert!(capture.seen().cleartext.contains_key(&1));
        assert!(capture.seen().count(Exchange::Init) > 0);
        assert_ne!(far.node.spis(), spis);
    });
}

#[test]
fn nat_hides_a_client_and_intercept_holds_its_rekey() {
    lab::run(|lab| {
        let (node, _nat) = lab.node_behind_nat(1, 1);
        let mut client = Gateway::started(&node, Engine::Libreswan5);
        let mut server = lab.gateway(2, Engine::Strongswan);
        let cable = Cable::default()
            .mode(Mode::Client)
            .proposals("default", "aes256gcm16-ecp256");
        client.join(&mut server, &cable);
        let sas = server.node.sas();
        let inbound = sas
            .iter()
            .find(|sa| sa.source == node.public(Family::V4))
            .unwrap();
        assert!(
            matches!(inbound.encapsulation, Some((40_000.., 4500))),
            "{inbound:?}"
        );

        let (spis, intercept) = (server.node.spis(), lab.intercept());
        client.rekey_child(client.name());
        let request = intercept.catch("the rekey", |ike| ike.is_request(Exchange::CreateChild));
        lab::sleep(1.0);
        assert_eq!(server.node.spis(), spis);
        intercept.deliver(&request);
        intercept.catch("its answer", |ike| ike.is_response(Exchange::CreateChild));
        assert_ne!(server.node.spis(), spis);
    });
}

#[test]
fn ipv6_cleartext_is_seen_and_never_delivered() {
    lab::run(|lab| {
        let (near, far, capture) = (lab.node(1, 1), lab.node(2, 1), lab.capture());
        let loss = near.probe(near.inner(0, Family::V6), &far, far.inner(0, Family::V6));
        assert_eq!(loss.lost(), 2);
        lab::wait_until("both leaks are seen", PATIENCE, || {
            capture.seen().cleartext.len() == 2
        });
    });
}

/// Waits until the machine has had this many of [`REACTION`], as pings every 20 ms count them.
fn let_pings_pass(reactions: f64) {
    for _ in 0..(REACTION.as_secs_f64() * reactions * 50.0) as u32 {
        lab::sleep(0.02);
    }
}

#[test]
fn loss_to_a_held_answer_is_explained_and_loss_to_a_slow_ikeep_is_not() {
    Options::light().run(|lab| {
        let (mut ours, peer) = tunnel(lab, Engine::Libreswan5, &one_sided());
        for frozen in [false, true] {
            let (capture, pings) = (lab.capture(), ours.node.ping(&peer.node, 20));
            // Whatever ikeep does to keep overtakers, these are lost.
            let old: Vec<_> = ours.node.spis().iter().map(u32::to_string).collect();
            ours.node.nft(&format!(
                "table ip fault {{ chain it {{
                   type filter hook prerouting priority -1000; esp spi != {{ {} }} drop; }}; }}",
                old.join(", ")
            ));
            let intercept = lab.intercept();
            start_rekey(&ours, Kind::Child);
            intercept.deliver(&request_of(&intercept, 1));
            let answer = response_of(&intercept, 2);
            let since = SystemTime::now();
            if frozen {
                ours.daemon().signal(Signal::SIGSTOP);
                intercept.deliver(&answer);
            }
            let_pings_pass(2.0);
            ours.node.nft("flush table ip fault");
            ours.daemon().signal(Signal::SIGCONT);
            let outages = Vec::from([since..SystemTime::now()]);
            intercept.release(&[&answer]);
            wait_until_clean(&ours, &peer, &one_sided());

            let (loss, timeline) = (pings.finish(), capture.timeline());
            assert!(loss.inbound.lost.len() > 50, "{loss}");
            let faults = unexplained(&loss, &timeline, &Delays::default());
            assert_eq!(!faults.is_empty(), frozen, "{faults:?}");
            assert!(faults.iter().all(|it| it.contains("awaited no answer")));

            // Further exchanges excuse no delay before they begin, but an outage does.
            let mut delays = Delays {
                further_exchanges: 4,
                ..Delays::default()
            };
            assert_eq!(!unexplained(&loss, &timeline, &delays).is_empty(), frozen);
            delays.outages = outages;
            assert_eq!(unexplained(&loss, &timeline, &delays), [""; 0]);
        }
    });
}

#[test]
fn an_open_request_explains_no_other_loss() {
    Options::light().run(|lab| {
        let (ours, peer) = tunnel(lab, Engine::Libreswan5, &one_sided());
        for (node, hook, packets, fault) in [
            (&ours.node, "input", "meta l4proto esp", "had worked before"),
            (&peer.node, "output", "ip daddr 10.1.0.1", "never left the peer"),
            (&ours.node, "output", "meta l4proto esp", "outbound pings"),
        ] {
            let (capture, pings) = (lab.capture(), ours.node.ping(&peer.node, 20));
            let intercept = lab.intercept();
            start_rekey(&ours, Kind::Child);
            let request = request_of(&intercept, 1);
            node.nft(&format!(
                "table ip fault {{ chain on_{hook} {{ type filter hook {hook} priority 0; {packets} drop; }}; }}"
            ));
            let_pings_pass(0.3);
            node.nft("flush table ip fault");
            intercept.release(&[&request]);
            lab::wait_until("the rekey is answered", PATIENCE, || {
                capture.seen().answered(1, Exchange::CreateChild) > 0
            });
            wait_until_clean(&ours, &peer, &one_sided());
            let faults = unexplained(&pings.finish(), &capture.timeline(), &Delays::default());
            assert!(faults.iter().any(|it| it.contains(fault)), "{faults:?}");
        }
    });
}

#[test]
fn scenarios_run_on_the_kernel_that_was_asked_for() {
    Options::light().run(|_| {
        let release = std::fs::read_to_string("/proc/sys/kernel/osrelease").unwrap();
        lab::figure(format_args!("Linux {}", release.trim()));
        assert!(!lab::on_oldest_kernel() || release.starts_with("5.10."));
    });
}
