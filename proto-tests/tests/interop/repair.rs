//! Others change the kernel under ikeep: SAs, policies and addresses.

use crate::support::{assert_we_leaked_nothing, cases, one_sided, tunnel, wait_until_clean};
use proto_tests::lab::Engine::{Ikeep, Libreswan5};
use proto_tests::lab::{self, Family, Lab, Options, PATIENCE, Signal};

#[derive(PartialEq)]
enum While {
    Running,
    Down,
}

fn removed_sa_is_negotiated_again(lab: &Lab, selector: &str, when: While) {
    let (mut ours, peer) = tunnel(lab, Libreswan5, &one_sided());
    let (spis, policies, capture) = (ours.node.spis(), ours.node.policies(), lab.capture());
    let _pings = ours.node.ping(&peer.node, 100);
    if when == While::Down {
        ours.stop(Signal::SIGKILL);
    }
    ours.node.ip(&format!("xfrm state deleteall {selector}"));
    if when == While::Down {
        ours.start();
        ours.reconnect();
    }
    let took = ours.node.wait_for_cable(&peer.node, &one_sided(), PATIENCE);
    lab::figure(format!("SA with {selector} removed: back in {took:.1?}"));
    // Putting the old one back would use its sequence numbers twice.
    assert!(wait_until_clean(&ours, &peer, &one_sided()).is_disjoint(&spis));
    assert_eq!(ours.node.policies(), policies);
    assert_we_leaked_nothing(&capture);
}

cases! { removed_sa_is_negotiated_again, Options::light();
    inbound("dst 192.0.2.1", While::Running),
    outbound("src 192.0.2.1", While::Running),
    both_while_down("proto esp", While::Down),
}

#[test]
fn removed_policies_return_only_while_the_gateway_polls() {
    Options::light().run(|lab| {
        let (ours, peer) = tunnel(lab, Ikeep, &one_sided());
        let (spis, policies) = (ours.node.spis(), ours.node.policies());
        let are_back = || ours.node.policies() == policies;
        let remove = "xfrm policy delete src 10.1.0.0/24 dst 10.2.0.0/24 dir out";
        ours.traffic();
        ours.node.ip(remove);
        lab::wait_until("the policy is back", PATIENCE, are_back);

        // A node that no longer leads has its policies removed on purpose.
        lab::sleep(16.0);
        ours.node.ip(remove);
        lab::sleep(5.0);
        assert!(!are_back());
        ours.traffic();
        lab::wait_until("the policy is back", PATIENCE, are_back);
        assert_eq!(wait_until_clean(&ours, &peer, &one_sided()), spis);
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
        crate::support::rekey(&peer, crate::support::Kind::Child, &lab.capture());
    });
}
