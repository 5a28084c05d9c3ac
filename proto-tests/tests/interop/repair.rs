//! Others change the kernel under ikeep: SAs, policies and addresses.

use crate::support::{Kind, assert_repair_was_prompt, has_a_kernel_of_its_own, rekey};
use crate::support::{assert_we_leaked_nothing, cases, one_sided, tunnel, wait_until_clean};
use nix::sys::time::TimeSpec;
use nix::time::{ClockId, clock_gettime, clock_settime};
use proto_tests::lab::Engine::{Ikeep, Libreswan4, Libreswan5};
use proto_tests::lab::{self, Family, Lab, Options, PATIENCE, Signal};
use std::net::IpAddr;

#[derive(PartialEq)]
enum While {
    Running,
    Down,
}

fn removed_sa_is_negotiated_again(lab: &Lab, senders: &[u8], when: While) {
    let (mut ours, peer) = tunnel(lab, Libreswan5, &one_sided());
    let (spis, policies, capture) = (ours.node.spis(), ours.node.policies(), lab.capture());
    let _pings = ours.node.ping(&peer.node, 100);
    if when == While::Down {
        ours.stop(Signal::SIGKILL);
    }
    // Each is named, because `deleteall` goes on until it finds nothing. It would then fail on the
    // placeholder that a ping makes the kernel add, or remove the new SA too.
    let is_chosen = |sa: &lab::Sa| {
        let outbound = sa.source == ours.node.address(Family::V4);
        senders.contains(if outbound { &1 } else { &2 })
    };
    for sa in ours.node.sas().into_iter().filter(is_chosen) {
        let (source, destination, spi) = (sa.source, sa.destination, sa.spi);
        ours.node.ip(&format!(
            "xfrm state delete src {source} dst {destination} proto esp spi {spi}"
        ));
    }
    if when == While::Down {
        ours.start();
        ours.reconnect();
    }
    let took = ours.node.wait_for_cable(&peer.node, &one_sided(), PATIENCE);
    lab::figure(format!(
        "the SAs from the nodes {senders:?} removed: back in {took:.1?}"
    ));
    // Putting the old one back would use its sequence numbers twice.
    assert!(wait_until_clean(&ours, &peer, &one_sided()).is_disjoint(&spis));
    assert_eq!(ours.node.policies(), policies);
    assert_we_leaked_nothing(&capture);
}

cases! { removed_sa_is_negotiated_again, Options::light();
    inbound(&[2], While::Running),
    both_while_down(&[1, 2], While::Down);
    soak:
    outbound(&[1], While::Running),
}

#[test]
fn removed_policies_return_whether_or_not_the_gateway_polls() {
    Options::light().run(|lab| {
        let (ours, peer) = tunnel(lab, Ikeep, &one_sided());
        let (spis, policies) = (ours.node.spis(), ours.node.policies());
        ours.stop_leading();
        lab::sleep(16.0);
        for damage in [
            "xfrm policy delete src 10.1.0.0/24 dst 10.2.0.0/24 dir out",
            "xfrm policy update src 10.1.0.0/24 dst 10.2.0.0/24 dir out",
            "xfrm policy flush",
        ] {
            let (capture, pings) = (lab.capture(), ours.node.ping(&peer.node, 1));
            ours.node.ip(damage);
            lab::wait_until("the policies are back", PATIENCE, || {
                ours.node.policies() == policies
            });
            let (loss, leaked) = (pings.finish(), capture.seen().cleartext);
            lab::figure(format!(
                "{damage}, with a ping each ms: {loss}; in the clear: {leaked:?}"
            ));
            assert_repair_was_prompt(&leaked);
        }
        assert_eq!(wait_until_clean(&ours, &peer, &one_sided()), spis);
    });
}

#[test]
fn child_is_rekeyed_before_its_sequence_numbers_run_out() {
    Options::light().run(|lab| {
        // Libreswan 4.10 has no extended sequence numbers.
        let (ours, peer) = tunnel(lab, Libreswan4, &one_sided());
        for sequence in [1 << 31, u32::MAX] {
            let mut sas = ours.node.sas().into_iter();
            let outbound = sas
                .find(|it| it.source == ours.node.address(Family::V4))
                .unwrap();
            ours.node.enter(|| set_sequence(&outbound, sequence));
            lab::wait_until("the child is replaced", PATIENCE, || {
                !ours.node.spis().contains(&outbound.spi)
            });
            wait_until_clean(&ours, &peer, &one_sided());
        }
    });
}

/// Moves an outbound SA's sequence number and not its packet count, as segmentation offload does.
fn set_sequence(sa: &lab::Sa, sequence: u32) {
    const XFRM_MSG_NEWAE: u16 = 0x1e;
    const REQUEST_AND_REPLACE: u16 = 0x101;
    const XFRMA_REPLAY_VAL: u16 = 10;
    let IpAddr::V4(destination) = sa.destination else {
        panic!("the SA is for IPv6");
    };
    let message = [
        // The netlink header.
        &80u32.to_ne_bytes()[..],
        &XFRM_MSG_NEWAE.to_ne_bytes(),
        &REQUEST_AND_REPLACE.to_ne_bytes(),
        &[0; 8],
        // The SA's destination, SPI, family and protocol, and fields that are not read.
        &destination.octets(),
        &[0; 12],
        &sa.spi.to_be_bytes(),
        &2u16.to_ne_bytes(),
        &[50, 0],
        &[0; 24],
        // The attribute, with the outbound number first.
        &16u16.to_ne_bytes(),
        &XFRMA_REPLAY_VAL.to_ne_bytes(),
        &sequence.to_ne_bytes(),
        &[0; 8],
    ];
    let socket = ikeep::xfrm::open_socket(0, 0).unwrap();
    rustix::io::write(socket, &message.concat()).unwrap();
}

#[test]
fn step_of_the_wall_clock_removes_no_sa() {
    Options::alone().run(|lab| {
        if !has_a_kernel_of_its_own("it steps the clock") {
            return;
        }
        let (ours, peer) = tunnel(lab, Ikeep, &one_sided());
        let capture = lab.capture();
        // The kernel first looks at an SA's age a second after it was added.
        rekey(&ours, Kind::Child, &capture);
        let step = |by: i64| {
            let now = clock_gettime(ClockId::CLOCK_REALTIME).unwrap();
            clock_settime(ClockId::CLOCK_REALTIME, now + TimeSpec::new(by, 0)).unwrap();
        };
        step(30 * 24 * 3600);
        let (spis, pings) = (ours.node.spis(), ours.node.ping(&peer.node, 20));
        lab::sleep(3.0);
        let (loss, limits) = (pings.finish(), ours.node.command("ip -s xfrm state").ok());
        step(-30 * 24 * 3600);
        loss.assert_none_lost();
        assert!(ours.node.spis().is_subset(&spis));
        let mut by_age = limits.lines().filter(|it| it.contains("expire add"));
        assert!(by_age.all(|it| it.contains("hard 0(sec)")), "{limits}");
    });
}

#[test]
fn tunnel_is_made_anew_after_a_policy_flush_while_down() {
    lab::run(|lab| {
        let (mut ours, peer) = tunnel(lab, Ikeep, &one_sided());
        let selectors = |node: &lab::Node| -> Vec<_> {
            let policies = node.policies().into_iter();
            policies
                .map(|policy| (policy.source, policy.destination, policy.direction))
                .collect()
        };
        let (spis, policies) = (ours.node.spis(), selectors(&ours.node));
        ours.stop(Signal::SIGKILL);
        // This takes the stamp too, without which the saved state may be stale.
        ours.node.ip("xfrm policy flush");
        ours.start();
        ours.reconnect();
        assert!(wait_until_clean(&ours, &peer, &one_sided()).is_disjoint(&spis));
        assert_eq!(selectors(&ours.node), policies);
    });
}

#[test]
fn local_address_may_come_late_and_go() {
    Options::light().run(|lab| {
        let cable = one_sided().encapsulated(true);
        let (near, mut peer) = (lab.node(1, 1), lab.gateway(2, Libreswan5));
        let address = format!("{}/24 dev eth0", near.address(Family::V4));
        let add = format!("addr add {address}\nroute add default via 192.0.2.254");
        near.ip(&format!("addr del {address}"));
        let mut ours = lab::Gateway::started(&near, Ikeep);
        ours.connect_both(&mut peer, &cable);
        lab::sleep(3.0);
        near.ip(&add);
        let took = near.wait_for_cable(&peer.node, &cable, PATIENCE);
        lab::figure(format!("up {took:.1?} after the local address came"));

        let spis = near.wait_for_children(&peer.node, 1);
        near.ip(&format!("addr del {address}"));
        ours.restart(Signal::SIGKILL);
        lab::sleep(3.0);
        near.ip(&add);
        assert_eq!(wait_until_clean(&ours, &peer, &cable), spis);
        rekey(&peer, Kind::Child, &lab.capture());
    });
}
