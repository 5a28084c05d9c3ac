//! Transport mode from ikeep.toml, with two connections that only their ports tell apart.

use super::{GENEVE, Host, geneve_passes, geneve_sections};
use crate::config;
use crate::operator::tunnels;
use crate::standby::Standby;
use crate::support::cases;
use proto_tests::lab::Engine::{Ikeep, Libreswan4, Libreswan5, Strongswan};
use proto_tests::lab::Family::{V4, V6};
use proto_tests::lab::{
    self, Engine, Family, Gateway, Lab, Node, Options, PATIENCE, PSK, Pings, Signal,
};
use std::net::UdpSocket;
use std::time::Duration;

/// Each end calls for the connection to the other's port.
fn toml([me, peer]: [&Node; 2], family: Family, more: &str) -> String {
    let (local, remote) = (me.address(family), peer.public(family));
    let tunnel = |name, service| {
        format!(
            "[tunnels.{name}]\nmode = 'transport'\npeer = '{remote}'\nlocal_address = '{local}'\n\
             {service}_service = 'udp/6081'\npsk_file = 'a.psk'\ninitiate = {}\n{more}\n",
            name == "out"
        )
    };
    tunnel("in", "local") + &tunnel("out", "remote")
}

fn ikeep(ends: [&Node; 2], family: Family, more: &str) -> Gateway {
    let mut host = config::host(ends[0], &toml(ends, family, more), &["a"]);
    config::start(&mut host);
    host
}

fn strongswan([me, peer]: [&Node; 2], family: Family, ids: &str, start: &str) -> Gateway {
    let (local, remote) = (me.address(family), peer.public(family));
    let child = |name, near, far, start| {
        format!(
            "{name} {{\nmode = transport\nlocal_ts = dynamic[{near}]\nremote_ts = dynamic[{far}]\nstart_action = {start}\n}}\n"
        )
    };
    let children = child("in", "17/6081", "17", "trap") + &child("out", "17", "17/6081", start);
    let gateway = Gateway::started(me, Strongswan);
    gateway.load_swanctl(&format!(
        "connections {{\nnode {{\nlocal_addrs = {local}\nremote_addrs = {remote}\nlocal {{\nauth = psk\n}}\n\
         remote {{\nauth = psk\n}}\n{ids}children {{\n{children}}}\n}}\n}}\nsecrets {{\nike {{\nsecret = \"{PSK}\"\n}}\n}}\n"
    ));
    gateway
}

fn two_connections_outlive_a_kill_and_rekeys(
    lab: &Lab,
    engine: Engine,
    family: Family,
    in_udp: bool,
) {
    let (near, far) = (lab.node(1, 0), lab.node(2, 0));
    crate::overtakers::load_modules(&near);
    let _standby = in_udp.then(|| Standby::start(&near, "standby"));
    let mut ours = ikeep(
        [&near, &far],
        family,
        &format!("force_encapsulation = {in_udp}"),
    );
    let (mut gateway, mut pluto) = (None, None);
    match engine {
        Ikeep => gateway = Some(ikeep([&far, &near], family, "")),
        Strongswan => gateway = Some(strongswan([&far, &near], family, "", "start")),
        _ => {
            let peer = pluto.insert(Host::new(&far, engine));
            peer.write(
                "/etc/ipsec.conf",
                geneve_sections("a", 1, [&far, &near], family, "    leftupdown=%disabled\n"),
            );
            peer.start();
            lab::wait_until("ikeep's call is answered", PATIENCE, || {
                peer.active() == ["a-in-1"]
            });
            peer.run("ipsec whack --name a-out-1 --initiate --asynchronous");
        }
    }
    near.wait_for_children(&far, 2);
    near.wait_until_settled(&far);
    let capture = lab.capture();
    assert!(geneve_passes(&near, &far, family));
    assert!(
        near.sas()
            .iter()
            .all(|it| it.text.contains("mode transport") && it.encapsulation.is_some() == in_udp)
    );

    let ping = |from: &Node, to: &Node| {
        Pings::to_port(
            (from, from.address(family)),
            (to, to.address(family)),
            GENEVE,
            50,
        )
    };
    let (pings, spis) = ([ping(&near, &far), ping(&far, &near)], near.spis());
    ours.stop(Signal::SIGKILL);
    config::start(&mut ours);
    assert_eq!(near.spis(), spis);
    for line in ["ikeep rekey out", "ikeep rekey in"] {
        let before = near.spis();
        ours.run(line);
        lab::wait_until("it is rekeyed", PATIENCE, || {
            before.difference(&near.spis()).count() == 2
        });
    }
    let spis = far.spis();
    match (&gateway, &pluto) {
        (Some(peer), _) if engine == Ikeep => peer.run("ikeep rekey out"),
        (Some(peer), _) => peer.run("swanctl --rekey --child out"),
        (_, peer) if engine == Libreswan4 => peer
            .as_ref()
            .unwrap()
            .run("ipsec whack --rekey-ipsec --asynchronous --name a-out-1"),
        (_, peer) => peer
            .as_ref()
            .unwrap()
            .run("ipsec whack --rekey-child --asynchronous --name a-out-1"),
    };
    lab::wait_until("the peer has rekeyed", PATIENCE, || {
        far.spis().difference(&spis).count() == 2
    });
    near.wait_for_children(&far, 2);
    pings
        .into_iter()
        .for_each(|it| it.finish().assert_none_lost());
    let seen = capture.seen();
    seen.assert_no_cleartext();
    seen.assert_not_negotiated_again();
    assert!(
        tunnels(&ours)
            .iter()
            .all(|it| it["state"] == "up" && it["mode"] == "transport")
    );

    // Other ports are none of its business.
    let esp = |capture: &lab::Capture| capture.timeline().esp.len();
    let before = esp(&capture);
    near.probe(near.address(family), &far, far.address(family))
        .assert_none_lost();
    assert_eq!(esp(&capture), before);
}

cases! { two_connections_outlive_a_kill_and_rekeys, Options::light();
    libreswan5_in_udp(Libreswan5, V4, true);
    soak:
    strongswan_ipv6(Strongswan, V6, false),
    ikeep(Ikeep, V4, false),
    ikeep_ipv6_in_udp(Ikeep, V6, true),
    strongswan_in_udp(Strongswan, V4, true),
    libreswan4(Libreswan4, V4, false),
    libreswan5(Libreswan5, V4, false),
    libreswan5_ipv6(Libreswan5, V6, false),
}

/// The ends know different addresses of the host behind the NAT.
fn host_behind_a_nat_is_served(lab: &Lab, engine: Engine, we_are_behind: bool) {
    let ((hidden, _nat), public) = (lab.node_behind_nat(1, 0), lab.node(2, 0));
    let start = |engine, ends @ [me, peer]: [&Node; 2]| {
        let (ours, theirs) = (format!("node{}", me.number), format!("node{}", peer.number));
        match engine {
            Ikeep => ikeep(
                ends,
                V4,
                &format!("local_id = '{ours}'\nremote_id = '{theirs}'"),
            ),
            _ => {
                let ids = format!("local {{\nid = {ours}\n}}\nremote {{\nid = {theirs}\n}}\n");
                strongswan(
                    ends,
                    V4,
                    &ids,
                    if me.number == 1 { "start" } else { "trap" },
                )
            }
        }
    };
    let (behind, ahead) = if we_are_behind {
        (Ikeep, engine)
    } else {
        (engine, Ikeep)
    };
    let _both = (
        start(ahead, [&public, &hidden]),
        start(behind, [&hidden, &public]),
    );
    let capture = lab.capture();
    let server = public
        .enter(|| UdpSocket::bind((public.address(V4), GENEVE)))
        .unwrap();
    let client = hidden
        .enter(|| UdpSocket::bind((hidden.address(V4), 0)))
        .unwrap();
    [&server, &client].iter().for_each(|it| {
        it.set_read_timeout(Some(Duration::from_millis(500)))
            .unwrap()
    });
    lab::wait_until("a datagram is answered", PATIENCE, || {
        let _ = client.send_to(b"ask", server.local_addr().unwrap());
        let answered = server
            .recv_from(&mut [0; 8])
            .and_then(|(_, from)| server.send_to(b"answer", from));
        answered.is_ok() && client.recv(&mut [0; 8]).is_ok()
    });
    assert!(capture.seen().encapsulated_esp >= 2);
    assert_eq!(
        capture
            .seen()
            .cleartext
            .get(&if we_are_behind { 1 } else { 2 }),
        None
    );
}

cases! { host_behind_a_nat_is_served, Options::light();
    by_ikeep(Strongswan, false);
    soak:
    by_strongswan(Strongswan, true),
    between_ikeeps(Ikeep, true),
}
