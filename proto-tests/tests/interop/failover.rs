//! The gateway moves on while ikeep outlives it: failovers at either end, a lost lease, a preferred
//! server's restart, and a NAT discovery that is answered through the tunnel.

use crate::standby::{Standby, Witness};
use crate::support::{Kind, assert_we_leaked_nothing, cases, one_sided, rekey, tunnel};
use crate::support::{wait_for_log, wait_until_clean};
use proto_tests::lab::Engine::{Ikeep, Libreswan4, Libreswan5};
use proto_tests::lab::Signal::{SIGKILL, SIGTERM};
use proto_tests::lab::{self, Cable, Connection, Engine, Family, Gateway, Lab, Mode, Node};
use proto_tests::lab::{Options, PATIENCE, Pings};

/// Node 3, as the new gateway of node 2's cluster, with its calls made. Returns it, and node 1's
/// connections to it.
fn successor_of(lab: &Lab, old: &Node, ours: &Node, engine: Engine) -> (Gateway, Vec<Connection>) {
    let mut new = lab.gateway(3, engine);
    let (subnet, address) = (old.subnet(0, Family::V4), old.inner(0, Family::V4));
    new.node.ip(&format!("addr add {address} dev lo"));
    let mut theirs = one_sided().reversed().connections(&new.node, ours);
    let mut to_it = one_sided().connections(ours, &new.node);
    (theirs[0].local_subnet, to_it[0].remote_subnet) = (subnet.clone(), subnet);
    new.add(&theirs);
    (new, to_it)
}

/// Whether a ping passes between node 1's first subnet and node 2's, with the latter on `far`.
fn passes(near: &Node, far: &Node) -> bool {
    near.probe([10, 1, 0, 1].into(), far, [10, 2, 0, 1].into())
        .lost()
        == 0
}

fn resumed_cable_gives_way_to_its_replacement(lab: &Lab, engine: Engine) {
    let (mut ours, old) = tunnel(lab, engine, &one_sided());
    ours.stop(SIGTERM);
    let (new, to_it) = successor_of(lab, &old.node, &ours.node, engine);
    ours.start();
    ours.connections.clear();
    ours.add(&to_it);
    // The policy turns in the very step that makes the child, so the first ping after it passes.
    lab::wait_until("the new cable is listed", PATIENCE, || {
        ours.traffic().contains_key(&to_it[0].name)
    });
    assert!(passes(&ours.node, &new.node));
    assert_eq!(ours.traffic().len(), 1);
    lab::wait_until("the old gateway is told", PATIENCE, || {
        old.node.spis().is_empty()
    });

    let pings = Pings::between(
        (&ours.node, [10, 1, 0, 1].into()),
        (&new.node, [10, 2, 0, 1].into()),
        20,
    );
    ours.restart(SIGKILL);
    pings.finish().assert_none_lost();
}

cases! { resumed_cable_gives_way_to_its_replacement, Options::default();
    libreswan5(Libreswan5),
    ikeep(Ikeep),
}

fn cable_to_a_private_address_leaves_the_working_tunnel_alone(lab: &Lab, engine: Engine) {
    let cable = one_sided().encapsulated(true).dpd_delay(3);
    let (mut ours, mut peer) = tunnel(lab, engine, &cable);
    let _standby = Standby::start(&ours.node, "standby");
    wait_for_log(&ours, "moved the state");
    let mut witness = Witness::new(lab, &ours, &peer);
    let discovered = &mut ours.connections[0];
    discovered.remote_host = peer.node.inner(0, Family::V4).to_string();
    discovered.cable.encapsulated = false;
    for _ in 0..2 {
        ours.restart(SIGTERM);
        lab::sleep(3.0);
        witness.rekey(&peer);
    }
    witness.lost_nothing();
    assert!(ours.traffic().contains_key(ours.name()));
    assert!(ours.run("ikeep status").contains("earlier definition"));

    // The peer reboots, and then only waits.
    peer.stop(SIGKILL);
    peer.node.ip("xfrm state flush\nxfrm policy flush");
    peer.new_pod();
    peer.start();
    peer.reconnect();
    ours.node.wait_for_cable(&peer.node, &cable, PATIENCE);
}

cases! { cable_to_a_private_address_leaves_the_working_tunnel_alone, Options::default();
    libreswan5(Libreswan5);
    soak:
    ikeep(Ikeep),
}

fn plutos_policies_to_another_gateway_are_taken_only_once_it_is_dead(lab: &Lab, version: Engine) {
    let (mut pluto, old) = lab.pair(version, version, &one_sided());
    let (new, to_it) = successor_of(lab, &old.node, &pluto.node, Ikeep);
    let mut ours = Gateway::started(&pluto.node, Ikeep);
    let add = to_it[0].add_call(Ikeep);
    assert!(
        ours.try_whack(&add)
            .text()
            .contains("another IKE daemon is running")
    );
    assert!(passes(&ours.node, &old.node));

    pluto.stop(SIGKILL);
    let capture = lab.capture();
    // The gateway tries each call three times.
    assert!((0..3).any(|_| ours.try_whack(&add).status.success()));
    ours.add(&to_it);
    lab::wait_until("the new cable works", PATIENCE, || {
        passes(&ours.node, &new.node)
    });
    ours.node.wait_for_children(&new.node, 1);
    assert_we_leaked_nothing(&capture);
}

cases! { plutos_policies_to_another_gateway_are_taken_only_once_it_is_dead, Options::default();
    libreswan4(Libreswan4),
}

fn deposed_gateway_lets_its_pods_go_by_the_new_one(lab: &Lab, engine: Engine) {
    let (mut ours, mut peer) = tunnel(lab, engine, &one_sided());
    let (standby, capture) = (Standby::start(&ours.node, "standby"), lab.capture());
    wait_for_log(&ours, "moved the state");
    ours.stop_leading();
    lab::sleep(9.0);
    ours.clean_up_as_route_agent();
    peer.disconnect();
    wait_for_log(&ours, "are left out");
    // It polls a few times more, until it notices that it has lost the lease.
    assert!(ours.traffic().is_empty());
    assert!(!passes(&ours.node, &peer.node));
    assert_we_leaked_nothing(&capture);

    // The route agent now leads the remote subnets over another device, to the new gateway.
    let leader = ours.node.attach("172.20.0");
    leader.ip("addr add 10.2.0.1 dev eth0");
    ours.node.ip("route add 10.2.0.0/24 via 172.20.0.2");
    assert!(passes(&ours.node, &leader));
    ours.stop(SIGTERM);
    standby.wait_for_takeover(1);
    assert!(passes(&ours.node, &leader));

    standby.pod.command("ikeep cleanup").ok();
    assert_eq!(ours.node.policies(), []);
}

cases! { deposed_gateway_lets_its_pods_go_by_the_new_one, Options::light();
    libreswan5(Libreswan5);
    soak:
    ikeep(Ikeep),
}

fn preferred_servers_restart_keeps_the_sas(lab: &Lab, discovery_seconds: f64) {
    let cable = one_sided().mode(Mode::Client);
    let (mut client, mut server) = tunnel(lab, Ikeep, &cable);
    let standby = Standby::start(&server.node, "standby");
    wait_for_log(&server, "moved the state");
    let (spis, policies) = (server.node.spis(), server.node.policies());
    server.stop(SIGTERM);
    standby.wait_for_takeover(1);
    server.clean_up_as_route_agent();
    lab::wait_until("the policies are back", PATIENCE, || {
        server.node.policies() == policies
    });

    let witness = Witness::new(lab, &server, &client);
    let deleted = client.disconnect();
    lab::sleep(discovery_seconds);
    server.start();
    server.reconnect();
    client.add(&deleted);
    lab::sleep(3.0);
    witness.saw_nothing();
    assert_eq!(server.node.spis(), spis);
}

cases! { preferred_servers_restart_keeps_the_sas, Options::light();
    after_discovery(lab::scale(6.0, 61.0)),
}

fn two_clients_with_one_private_ip_share_a_server(lab: &Lab, second: Engine) {
    let cable = one_sided().mode(Mode::Client);
    let mut server = lab.gateway(1, Ikeep);
    let clients = [(2, Ikeep), (3, second)].map(|(number, engine)| {
        let mut client = lab.gateway(number, engine);
        let mut calls = cable.connections(&client.node, &server.node);
        let mut waits = cable.reversed().connections(&server.node, &client.node);
        calls[0].local_id = "@203.0.113.9-0-0".into();
        waits[0].remote_id = calls[0].local_id.clone();
        server.add(&waits);
        client.add(&calls);
        client.node.wait_for_cable(&server.node, &cable, PATIENCE);
        client
    });
    let capture = lab.capture();
    lab::sleep(4.0);
    for client in &clients {
        rekey(client, Kind::Child, &capture);
        assert!(client.node.reaches(&server.node, &cable));
    }
    assert!(
        !server.log().contains("subnets refused"),
        "{}",
        server.log()
    );
}

cases! { two_clients_with_one_private_ip_share_a_server, Options::default();
    libreswan5(Libreswan5),
    ikeep(Ikeep),
}

#[test]
fn duplicates_clear_between_two_ends_with_one_private_ip() {
    Options::light().run(|lab| {
        let cable = Cable::default();
        let [(mut first, _nat), (mut second, _other_nat)] = [1, 2].map(|number| {
            let (node, mut nat) = lab.node_behind_nat(number, 1);
            nat.forward(4500, 4500);
            (Gateway::started(&node, Ikeep), nat)
        });
        let calls = |local: &Node, remote: &Node| {
            let mut calls = cable.connections(local, remote);
            (calls[0].local_id, calls[0].remote_id) = ("172.16.9.9".into(), "172.16.9.9".into());
            calls
        };
        let (ours, theirs) = (
            calls(&first.node, &second.node),
            calls(&second.node, &first.node),
        );
        // Each end's IKE_SA_INIT is lost until both have sent one, so that they cross.
        first.node.unplug();
        first.add(&ours);
        second.add(&theirs);
        first.node.plug();
        wait_until_clean(&first, &second, &cable);
    });
}
