//! Ends that do not agree: one clear line in the log, no cleartext, and a tunnel once they do.

use crate::support::{assert_we_leaked_nothing, cases, one_sided, wait_until_clean};
use proto_tests::lab::Engine::{Ikeep, Libreswan4, Libreswan5, Strongswan};
use proto_tests::lab::{self, Cable, Capture, Engine, Exchange, Gateway, Lab, Options, PATIENCE};

/// Lets the attempt fail and be repeated under traffic, and checks what that leaves in the log.
#[track_caller]
fn assert_said_once(ours: &Gateway, peer: &Gateway, capture: &Capture, cause: &str) {
    let pings = ours.node.ping(&peer.node, 100);
    lab::wait_until(&format!("it logs {cause:?}"), PATIENCE, || {
        ours.log().contains(cause)
    });
    let requests = || {
        let mut requests = capture.seen().ike;
        requests.retain(|ike| !ike.response && ike.exchange != Exchange::Informational);
        requests.len()
    };
    let so_far = requests();
    lab::wait_until("another attempt", PATIENCE, || requests() > so_far);
    lab::sleep(3.0);

    let log = ours.log();
    let lines: Vec<_> = log.lines().filter(|line| line.contains(cause)).collect();
    assert!(
        matches!(lines[..], [line] if line.contains(ours.name())),
        "{lines:#?}"
    );
    let loss = pings.finish();
    assert_eq!(loss.lost(), loss.sent());
    assert!(ours.traffic().is_empty());
    assert_we_leaked_nothing(capture);
}

fn wrong_psk(lab: &Lab, peer: Engine, cable: Cable) {
    let (mut ours, mut peer, capture) =
        (lab.gateway(1, Ikeep), lab.gateway(2, peer), lab.capture());
    peer.psk = "the other cluster was given a different key than this one was, by mistake".into();
    peer.write_secrets();
    ours.connect_both(&mut peer, &cable);
    assert_said_once(&ours, &peer, &capture, "authentication failed");

    peer.psk = lab::PSK.into();
    peer.write_secrets();
    peer.listen();
    wait_until_clean(&ours, &peer, &cable);
}

cases! { wrong_psk, Options::light();
    libreswan5(Libreswan5, one_sided());
    soak:
    libreswan4_both_initiate(Libreswan4, Cable::default()),
}

fn no_common_proposal(lab: &Lab, ike: &str, esp: &str) {
    let (mut ours, mut peer) = (lab.gateway(1, Ikeep), lab.gateway(2, Strongswan));
    let capture = lab.capture();
    ours.connect_both(&mut peer, &one_sided().proposals(ike, esp));
    assert_said_once(&ours, &peer, &capture, "no common proposal");
}

cases! { no_common_proposal, Options::light();
    for_ike("aes128-sha1-modp1024", "aes128gcm16"),
    for_esp("aes128gcm16-prfsha256-ecp256", "aes128-sha1"),
}

#[test]
fn weak_offer_is_refused() {
    Options::light().run(|lab| {
        let (mut ours, mut peer) = (lab.gateway(1, Ikeep), lab.gateway(2, Strongswan));
        let weak = "3des-sha256-modp2048,aes128-sha1-modp2048,aes128-sha256-modp1536";
        peer.connect_both(&mut ours, &one_sided().proposals(weak, "aes128gcm16"));
        lab::wait_until("both ends say so", PATIENCE, || {
            ours.log().contains("no common proposal") && peer.log().contains("NO_PROPOSAL_CHOSEN")
        });
        assert!(ours.node.sas().is_empty());
    });
}

fn first_child_is_refused_until_the_peers_subnets_are_corrected(lab: &Lab, peer: Engine) {
    let cable = one_sided();
    let (mut ours, mut peer, capture) =
        (lab.gateway(1, Ikeep), lab.gateway(2, peer), lab.capture());
    let mut mistaken = cable.reversed().connections(&peer.node, &ours.node);
    mistaken[0].remote_subnet = "10.99.0.0/24".into();
    peer.add(&mistaken);
    ours.connect(&peer.node, &cable);
    assert_said_once(&ours, &peer, &capture, "subnets refused");

    peer.connect(&ours.node, &cable.reversed());
    wait_until_clean(&ours, &peer, &cable);
    assert_we_leaked_nothing(&capture);
}

crate::support::against_all!(
    first_child_is_refused_until_the_peers_subnets_are_corrected,
    Options::light(),
    costly
);
