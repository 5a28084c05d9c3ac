//! ML-KEM with real ESP. Every other test between two ikeeps has it too, since it is the default.

use crate::operator::tunnels;
use crate::sites::plan::{self, Plan};
use crate::sites::rekeying::{
    PEER_CALLS, WE_CALL, options, outlives_rekeys_and_outages, start_rekey, time_to_start,
};
use crate::support::{Kind, cases, request_of};
use ikeep::wire::NotifyKind;
use proto_tests::lab::Engine::{Ikeep, Libreswan4, Libreswan5, Openiked, Strongswan, Strongswan5};
use proto_tests::lab::{Cable, Engine, Exchange, Lab, ML_PLUGIN, Options, PATIENCE};
use std::collections::BTreeSet;

/// The suites for IKE and for ESP.
fn suites(kem: &str) -> [String; 2] {
    ["aes256gcm16-prfsha384-ecp256", "aes256gcm16-ecp256"].map(|it| format!("{it}-{kem}"))
}

/// The other end of our plan, which insists on those suites.
fn insisting(own: &Plan, engine: Engine, kem: &str) -> Plan {
    let ([ike, esp], theirs) = (suites(kem), own.reversed());
    match engine {
        Ikeep => theirs.more(&format!("ike_proposals = '{ike}'\nesp_proposals = '{esp}'")),
        _ => (theirs.more(&format!("proposals = {ike}")))
            .more_for_child(&format!("esp_proposals = {esp}")),
    }
}

fn outlives_rekeys_and_outages_with(lab: &Lab, engine: Engine, kem: &str, calls: bool) {
    let (near, far) = (lab.node(1, 1), lab.node(2, 1));
    let own = Plan {
        calls,
        ..Plan::between(&near, &far)
    };
    let (theirs, [ike, esp]) = (insisting(&own, engine, kem), suites(kem));
    let (ours, capture) =
        outlives_rekeys_and_outages(lab, (&near, own), (&far, theirs), engine, |_| {});
    let child = &tunnels(&ours)[0]["children"][0];
    assert_eq!(child["ike"]["suite"], ike);
    assert!(
        child["suite"].as_str().unwrap().starts_with(&esp),
        "{child}"
    );
    assert!(
        [1, 2]
            .iter()
            .all(|node| capture.seen().answered(*node, Exchange::FollowUp) >= 2)
    );
}

cases! { outlives_rekeys_and_outages_with, options(Options::light().limit(900));
    ikeep_1024(Ikeep, "ke1_mlkem1024", WE_CALL),
}

/// Debian builds strongSwan without its plugin for ML-KEM. `make test-ml-kem` runs these with one.
mod strongswan_with_its_plugin {
    use super::*;

    fn with_plugin() -> Options {
        let has_plugin = std::env::var_os(ML_PLUGIN).is_some();
        assert!(has_plugin, "this test cannot run: {} is not set", ML_PLUGIN);
        options(Options::light().limit(900))
    }

    fn play(kem: &str, calls: bool) {
        with_plugin().run(|lab| outlives_rekeys_and_outages_with(lab, Strongswan, kem, calls));
    }

    /// The nonces decide who wins, so it takes several rounds to see both outcomes.
    #[test]
    #[ignore = "for `make test-ml-kem`"]
    fn rekeys_that_cross_leave_one_sa() {
        with_plugin().run(|lab| {
            let (near, far) = (lab.node(1, 1), lab.node(2, 1));
            let own = Plan::between(&near, &far);
            let theirs = insisting(&own, Strongswan, "ke1_mlkem768");
            // The bridge can only hold back IKE that shares its port with ESP.
            let own = own.more("force_encapsulation = true");
            let (ours, peer) = plan::both((&near, own), (&far, theirs.clone()), Strongswan);
            near.wait_for_cable(&far, &Cable::default(), PATIENCE);
            let (capture, pings) = (lab.capture(), near.ping(&far, 100));
            for kind in [Kind::Ike, Kind::Child] {
                let mut winners = BTreeSet::new();
                for _ in 0..24 {
                    let (intercept, seen) = (lab.intercept(), capture.seen().ike.len());
                    [&peer, &ours]
                        .iter()
                        .for_each(|end| start_rekey(end, &theirs, kind));
                    let requests = [1, 2].map(|node| request_of(&intercept, node));
                    intercept.release(&[&requests[0], &requests[1]]);
                    near.wait_until_settled(&far);
                    near.wait_for_children(&far, 1);
                    let follow_ups = capture
                        .seen()
                        .ike
                        .split_off(seen)
                        .into_iter()
                        .filter(|it| it.is_request(Exchange::FollowUp));
                    let senders = BTreeSet::from_iter(follow_ups.map(|it| it.node));
                    assert_eq!(senders.len(), 1, "only the winner follows up");
                    winners.extend(senders);
                    if winners.len() == 2 {
                        break;
                    }
                }
                assert_eq!(winners.len(), 2, "one end won every {kind:?} rekey");
            }
            pings.finish().assert_none_lost();
            capture.seen().assert_no_new_ike_sa();
        });
    }

    #[test]
    #[ignore = "for `make test-ml-kem`"]
    fn mlkem768_we_call() {
        play("ke1_mlkem768", WE_CALL);
    }

    #[test]
    #[ignore = "for `make test-ml-kem`"]
    fn mlkem768_peer_calls() {
        play("ke1_mlkem768", PEER_CALLS);
    }

    #[test]
    #[ignore = "for `make test-ml-kem`"]
    fn mlkem1024_we_call() {
        play("ke1_mlkem1024", WE_CALL);
    }

    #[test]
    #[ignore = "for `make test-ml-kem`"]
    fn mlkem1024_peer_calls() {
        play("ke1_mlkem1024", PEER_CALLS);
    }
}

fn peer_without_it_connects_at_the_first_try(lab: &Lab, engine: Engine) {
    let (near, far, capture) = (lab.node(1, 1), lab.node(2, 1), lab.capture());
    let own = Plan::between(&near, &far);
    let (ours, _peer) = plan::both((&near, own.clone()), (&far, own.reversed()), engine);
    near.wait_for_cable(&far, &Cable::default(), time_to_start(engine));
    let seen = capture.seen();
    // Every request has offered ML-KEM, and no response has refused it. One may ask for another group.
    let intermediate = NotifyKind::INTERMEDIATE_EXCHANGE_SUPPORTED.0;
    for ike in seen.ike.iter().filter(|it| it.exchange == Exchange::Init) {
        assert!(
            ike.response || ike.notifies.contains(&intermediate),
            "{ike}"
        );
        let wants_group = ike.notifies == [NotifyKind::INVALID_KE_PAYLOAD.0];
        assert!(ike.group.is_some() || wants_group, "{ike}");
    }
    assert_eq!(seen.count(Exchange::Intermediate), 0);
    assert!(!ours.log().contains("no common proposal"));
}

cases! { peer_without_it_connects_at_the_first_try, options(Options::light());
    libreswan4(Libreswan4);
    soak:
    libreswan5(Libreswan5),
    strongswan(Strongswan),
    strongswan5(Strongswan5),
    openiked(Openiked),
}
