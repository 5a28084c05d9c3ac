//! A site whose tunnel covers its own networks.

use super::plan::{self, Plan};
use super::{forward, kill_and_start, wait_until_up};
use crate::config;
use crate::support::{assert_we_leaked_nothing, cases};
use proto_tests::lab::Engine::{Ikeep, Libreswan5, Strongswan};
use proto_tests::lab::{self, Engine, Family, Lab, Node, Options, PATIENCE, Pings};
use std::io::{Write, copy, sink};
use std::net::{IpAddr, TcpListener, TcpStream};
use std::time::Duration;

fn ip(text: &str) -> IpAddr {
    text.parse().unwrap()
}

/// Sends 10 MB over TCP, and does `meanwhile` when half of that is out.
pub fn upload(from: &Node, to: (&Node, IpAddr), meanwhile: impl FnOnce()) {
    const HALF: usize = 5_000_000;
    let patience = Duration::from_secs(PATIENCE);
    let listener = to.0.enter(|| TcpListener::bind((to.1, 0))).unwrap();
    let address = listener.local_addr().unwrap();
    let mut sender = from
        .enter(|| TcpStream::connect_timeout(&address, patience))
        .unwrap();
    let mut receiver = listener.accept().unwrap().0;
    sender.set_write_timeout(Some(patience)).unwrap();
    receiver.set_read_timeout(Some(patience)).unwrap();
    let received = std::thread::spawn(move || copy(&mut receiver, &mut sink()).unwrap());
    sender.write_all(&vec![1; HALF]).unwrap();
    meanwhile();
    sender.write_all(&vec![2; HALF]).unwrap();
    drop(sender);
    assert_eq!(received.join().unwrap(), 2 * HALF as u64);
}

fn full_tunnel_leaves_the_lan_its_gateway(lab: &Lab, engine: Engine, everything: &str) {
    let (near, far) = (lab.node(1, 0), lab.node(2, 1));
    let (host, server) = (near.attach("10.1.5"), far.attach("10.2.5"));
    let (own, gateway, target) = (ip("10.1.5.2"), ip("10.1.5.1"), ip("10.2.5.2"));
    [&near, &far].into_iter().for_each(forward);
    let plan = Plan::between(&near, &far).subnets(&["10.1.5.0/24"], &[everything]);
    let capture = lab.capture();
    let ours = plan.clone().more("exempt = ['10.1.6.0/24']");
    let lan = Pings::between((&host, own), (&near, gateway), 20);
    plan::block(&near, &ours);
    assert_eq!(host.probe(own, &server, target).outbound.lost, [0]);
    let mut ours = plan::started(&near, Ikeep, &[ours]);
    assert_eq!(host.probe(own, &server, target).outbound.lost, [0]);
    let _hub = plan::started(&far, engine, &[plan.reversed()]);
    wait_until_up(&ours);
    lab::wait_until("pings pass", PATIENCE, || {
        host.probe(own, &server, target).lost() == 0
    });
    upload(&host, (&server, target), || kill_and_start(&mut ours));
    let route = host.ip(&format!("route get {target}"));
    assert!(route.contains(" mtu 14"), "{route}");

    let (exempt, other) = (
        near.attach_by("exempt", "10.1.6"),
        near.attach_by("other", "10.1.7"),
    );
    host.probe(own, &exempt, ip("10.1.6.2")).assert_none_lost();
    assert_eq!(host.probe(own, &other, ip("10.1.7.2")).lost(), 2);
    ours.run("ikeep down site");
    assert_eq!(host.probe(own, &server, target).outbound.lost, [0]);
    lan.finish().assert_none_lost();
    assert_we_leaked_nothing(&capture);
}

cases! { full_tunnel_leaves_the_lan_its_gateway, Options::default();
    strongswan(Strongswan, "0.0.0.0/0");
    soak:
    libreswan5(Libreswan5, "0.0.0.0/0"),
    ikeep(Ikeep, "10.0.0.0/8"),
}

fn ipv6_neighbours_connect_host_to_host(lab: &Lab, engine: Engine) {
    let (near, far) = (lab.node(1, 0), lab.node(2, 0));
    let (address, peer) = (near.address(Family::V6), far.address(Family::V6));
    let hosts =
        Plan::between(&near, &far).subnets(&[format!("{address}/128")], &[format!("{peer}/128")]);
    let plan = Plan {
        address,
        peer,
        ..hosts
    };
    let theirs = match engine {
        Strongswan => plan.reversed().more(
            "children {\nneighbours {\nlocal_ts = ::/0[58/135],::/0[58/136]\n\
             remote_ts = ::/0[58]\nmode = pass\npriority = 1\nstart_action = trap\n}\n}",
        ),
        _ => plan.reversed(),
    };
    let (mut ours, _peer) = plan::both((&near, plan), (&far, theirs), engine);
    wait_until_up(&ours);
    lab::wait_until("pings pass", PATIENCE, || {
        near.probe(address, &far, peer).lost() == 0
    });

    let (capture, pings) = (
        lab.capture(),
        Pings::between((&near, address), (&far, peer), 50),
    );
    kill_and_start(&mut ours);
    for node in [&near, &far] {
        node.ip("neighbour flush dev eth0");
        lab::sleep(0.5);
    }
    let loss = pings.finish();
    loss.assert_none_lost();
    assert!(
        capture.seen().plain_esp >= loss.sent(),
        "pings went in the clear"
    );
}

cases! { ipv6_neighbours_connect_host_to_host, Options::light();
    libreswan5(Libreswan5);
    soak:
    strongswan(Strongswan),
    ikeep(Ikeep),
}

#[test]
fn subnets_that_would_lock_the_machine_out_are_refused_and_block_nothing() {
    Options::native().run(|lab| {
        let (near, far) = (lab.node(1, 1), lab.node(2, 1));
        for (local, remote) in [("0.0.0.0/0", "0.0.0.0/0"), ("192.0.0.0/16", "192.0.2.0/24")] {
            let plan = Plan::between(&near, &far).subnets(&[local], &[remote]);
            let mut ours = config::host(&near, &plan.toml(), &["site"]);
            config::start(&mut ours);
            let said = crate::operator::refusal(&ours, "ikeep check /host/etc/ikeep.toml");
            assert!(
                said.contains("lock this machine out") && said.contains("`interface`"),
                "{said}"
            );
            near.probe(near.address(Family::V4), &far, far.address(Family::V4))
                .assert_none_lost();
            ours.stop(lab::Signal::SIGTERM);
        }
    });
}
