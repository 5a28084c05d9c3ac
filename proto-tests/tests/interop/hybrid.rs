//! ML-KEM with real ESP. Every other test between two ikeeps has it too, since it is the default.

use crate::operator::tunnels;
use crate::sites::plan::{self, Plan};
use crate::sites::rekeying::{PEER_CALLS, WE_CALL, options, outlives_rekeys_and_outages};
use crate::support::cases;
use proto_tests::lab::Engine::{Ikeep, Libreswan4, Libreswan5, Openiked, Strongswan, Strongswan5};
use proto_tests::lab::{Cable, Engine, Exchange, Lab, PATIENCE};

fn outlives_rekeys_and_outages_with(lab: &Lab, engine: Engine, kem: &str, calls: bool) {
    let (near, far) = (lab.node(1, 1), lab.node(2, 1));
    let own = Plan {
        calls,
        ..Plan::between(&near, &far)
    };
    let (ike, esp) = (
        format!("aes256gcm16-prfsha384-ecp256-{kem}"),
        format!("aes256gcm16-ecp256-{kem}"),
    );
    let theirs = match engine {
        Ikeep => own
            .reversed()
            .more(&format!("ike_proposals = '{ike}'\nesp_proposals = '{esp}'")),
        _ => own
            .reversed()
            .more(&format!("proposals = {ike}"))
            .more_for_child(&format!("esp_proposals = {esp}")),
    };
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

cases! { outlives_rekeys_and_outages_with, options().limit(900);
    ikeep_1024(Ikeep, "ke1_mlkem1024", WE_CALL),
}

/// Debian builds strongSwan without its plugin for ML-KEM. `make test-ml-kem` runs these with one.
mod strongswan_with_its_plugin {
    use super::*;

    fn play(kem: &str, calls: bool) {
        let has_plugin = std::env::var_os(plan::ML_PLUGIN).is_some();
        assert!(
            has_plugin,
            "this test cannot run: {} is not set",
            plan::ML_PLUGIN
        );
        (options().limit(900))
            .run(|lab| outlives_rekeys_and_outages_with(lab, Strongswan, kem, calls));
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
    near.wait_for_cable(&far, &Cable::default(), PATIENCE);
    let seen = capture.seen();
    assert!(seen.ike.iter().all(|it| it.spis.0 == seen.ike[0].spis.0));
    assert_eq!(seen.count(Exchange::Intermediate), 0);
    assert!(!ours.log().contains("no common proposal"));
}

cases! { peer_without_it_connects_at_the_first_try, options();
    libreswan4(Libreswan4);
    soak:
    libreswan5(Libreswan5),
    strongswan(Strongswan),
    strongswan5(Strongswan5),
    openiked(Openiked),
}
