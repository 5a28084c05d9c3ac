//! A Libreswan site moves over with its files as they are.

use super::Host;
use crate::support::cases;
use proto_tests::lab::Engine::{Ikeep, Libreswan4, Libreswan5};
use proto_tests::lab::{self, Cable, Engine, Lab, Options, PATIENCE, Pings, Signal};

/// Both sites have this file, so that one is `left` and the other `right`.
pub fn site_conf() -> String {
    std::fs::read_to_string(lab::checkout().join("docs/examples/two-sites.conf")).unwrap()
}

fn moves_over_without_loss(lab: &Lab, version: Engine) {
    let (near, far) = (lab.node(1, 2), lab.node(2, 2));
    crate::overtakers::load_modules(&near);
    let (mut pluto, mut peer) = (Host::new(&near, version), Host::new(&far, version));
    // Two Plutos that call each other at once can get stuck.
    peer.write(
        "/etc/ipsec.conf",
        site_conf().replace("auto=start", "auto=add"),
    );
    pluto.write("/etc/ipsec.conf", site_conf());
    peer.start();
    pluto.start();
    let cable = Cable::default().pairs(&[(0, 0), (1, 0)]);
    let old = near.wait_for_children(&far, 2);
    near.wait_for_cable(&far, &cable, PATIENCE);

    let from_second = (&near, near.inner(1, cable.inner));
    let pings = [
        near.ping(&far, 50),
        Pings::between(from_second, (&far, far.inner(0, cable.inner)), 50),
    ];
    let (capture, mut ours) = (lab.capture(), Host::new(&near, Ikeep));
    pluto.stop(Signal::SIGKILL);
    ours.write("/etc/ipsec.conf", site_conf());
    ours.run("ikeep check /etc/ipsec.conf");
    ours.start();
    lab::wait_until("Pluto's SAs are replaced", PATIENCE, || {
        ours.active().len() == 2 && near.spis().is_disjoint(&old)
    });
    pings
        .into_iter()
        .for_each(|it| it.finish().assert_none_lost());
    capture.seen().assert_no_cleartext();

    // After a boot the route for `leftsourceip` is ikeep's to make.
    ours.stop(Signal::SIGKILL);
    near.ip("xfrm policy flush\nxfrm state flush\nroute flush 10.2.0.0/24");
    ours.start();
    near.wait_for_cable(&far, &cable, PATIENCE);
    assert!(near.ip("route get 10.2.0.1").contains("src 10.1.0.1"));
    ours.stop(Signal::SIGTERM);
    ours.run("ikeep cleanup");
    assert_eq!(near.ip("route list 10.2.0.0/24"), "");
}

cases! { moves_over_without_loss, Options::default();
    libreswan5(Libreswan5);
    soak:
    libreswan4(Libreswan4),
}
