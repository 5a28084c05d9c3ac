//! Real NATs, in front of either end, that change their mappings.

use crate::support::{Kind, cases, rekey, wait_until_clean};
use proto_tests::lab::Engine::{Ikeep, Libreswan4, Libreswan5, Strongswan};
use proto_tests::lab::{self, Cable, Engine, Gateway, Lab, Mode, Nat, Options, PATIENCE, Signal};

/// Gateway 1 is a client behind a NAT and gateway 2 its server. Neither forces encapsulation.
fn through_nat(
    lab: &Lab,
    client: Engine,
    server: Engine,
    dpd_delay: u32,
) -> (Gateway, Gateway, Nat, Cable) {
    let cable = Cable::default()
        .mode(Mode::Client)
        .updown(false)
        .dpd_delay(dpd_delay);
    let (node, nat) = lab.node_behind_nat(1, 1);
    let (mut client, mut server) = (Gateway::started(&node, client), lab.gateway(2, server));
    // Without the flag, Libreswan 4.10's whack turns encapsulation off.
    let detecting = |cable: Cable, engine| match engine {
        Libreswan4 => cable.flags("--encaps=auto"),
        _ => cable,
    };
    server.connect(&node, &detecting(cable.reversed(), server.engine));
    client.connect(&server.node, &detecting(cable.clone(), client.engine));
    wait_until_clean(&client, &server, &cable);
    assert!(
        client
            .node
            .sas()
            .iter()
            .all(|sa| sa.encapsulation.is_some())
    );
    (client, server, nat, cable)
}

fn behind_a_nat_we_keep_the_mapping_alive(lab: &Lab, server: Engine) {
    let (mut ours, peer, _nat, cable) = through_nat(lab, Ikeep, server, 300);
    let (spis, capture) = (peer.node.spis(), lab.capture());
    ours.restart(Signal::SIGKILL);
    lab::wait_until("a keepalive", 30, || {
        capture.seen().keepalives.contains_key(&1)
    });
    assert_eq!(wait_until_clean(&ours, &peer, &cable), spis);
    // The server's request comes in through the mapping.
    rekey(&peer, Kind::Child, &capture);
    wait_until_clean(&ours, &peer, &cable);
}

cases! { behind_a_nat_we_keep_the_mapping_alive, Options::light();
    libreswan5(Libreswan5);
    soak:
    libreswan4(Libreswan4),
}

fn tunnel_follows_a_moving_nat(lab: &Lab, client: Engine, server: Engine) {
    let (client, server, mut nat, cable) = through_nat(lab, client, server, 5);
    let (_pings, capture) = (client.node.ping(&server.node, 100), lab.capture());
    let names = format!(
        "{} behind it, {} outside",
        client.engine.name(),
        server.engine.name()
    );

    nat.change_port();
    let took = client.node.wait_for_cable(&server.node, &cable, PATIENCE);
    lab::figure(format!("new NAT port, {names}: back in {took:.1?}"));
    nat.change_address(101);
    let took = client.node.wait_for_cable(&server.node, &cable, PATIENCE);
    lab::figure(format!("new NAT address, {names}: back in {took:.1?}"));

    wait_until_clean(&client, &server, &cable);
    if server.engine == Ikeep {
        capture.seen().assert_no_new_ike_sa();
    }
    let we = if server.engine == Ikeep { 2 } else { 1 };
    assert_eq!(capture.seen().cleartext.get(&we), None);
}

cases! { tunnel_follows_a_moving_nat, Options::light();
    libreswan5_client(Libreswan5, Ikeep),
    strongswan_client(Strongswan, Ikeep),
    strongswan_server(Ikeep, Strongswan),
    ikeep(Ikeep, Ikeep);
    soak:
    libreswan4_client(Libreswan4, Ikeep),
}

#[test]
fn replay_from_elsewhere_does_not_move_the_tunnel() {
    lab::run(|lab| {
        let (client, ours, _nat, cable) = through_nat(lab, Libreswan5, Ikeep, 300);
        let capture = lab.capture();
        rekey(&client, Kind::Child, &capture);
        let spis = wait_until_clean(&ours, &client, &cable.reversed());
        let pings = ours.node.ping(&client.node, 20);

        let elsewhere = lab
            .node(3, 0)
            .enter(|| std::net::UdpSocket::bind("0.0.0.0:0"))
            .unwrap();
        for ike in capture.seen().ike.iter().filter(|ike| ike.node == 1) {
            elsewhere
                .send_to(&[&[0; 4], &ike.bytes[..]].concat(), ike.destination)
                .unwrap();
        }
        elsewhere.send_to(&[0xff], "192.0.2.2:4500").unwrap();
        lab::sleep(2.0);
        pings.finish().assert_none_lost();
        assert_eq!(ours.node.spis(), spis);
        rekey(&ours, Kind::Ike, &capture);
    });
}
