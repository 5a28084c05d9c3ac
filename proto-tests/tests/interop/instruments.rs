//! The lab itself, between the peers alone: its instruments must notice what the other tests rule out.

use proto_tests::lab::{self, Cable, Engine, Exchange, Family, Gateway, Mode, PATIENCE, Signal};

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
