//! Three subnets a side, in whichever form the peer has them.

use self::Form::{Nine, OneChild, OurNarrower, PeersNarrower};
use super::plan::{self, Plan};
use super::rekeying::{self, PEER_CALLS, WE_CALL, options};
use super::{causes, kill_and_start, subnets_of};
use crate::support::{Kind, cases};
use proto_tests::lab::Engine::{Ikeep, Libreswan5, Openiked, Strongswan, Strongswan5};
use proto_tests::lab::{self, Cable, Engine, Family, Gateway, Lab, Options, PATIENCE, Pings};

#[derive(Clone, Copy, PartialEq)]
enum Form {
    OneChild,
    Nine,
    /// ikeep has a /16 on each side.
    PeersNarrower,
    /// The peer has a /16 on each side.
    OurNarrower,
}

fn nothing_is_lost_in_rekeys_and_a_kill(lab: &Lab, engine: Engine, form: Form, calls: bool) {
    let (near, far) = (lab.node(1, 3), lab.node(2, 3));
    let narrow = Plan::between(&near, &far).subnets(&subnets_of(&near, 3), &subnets_of(&far, 3));
    let narrow = Plan {
        calls,
        child_per_pair: form == Nine,
        ..narrow
    };
    let wide = narrow.clone().subnets(&["10.1.0.0/16"], &["10.2.0.0/16"]);
    let own = if form == PeersNarrower {
        &wide
    } else {
        &narrow
    };
    let theirs = if form == OurNarrower { &wide } else { &narrow }.reversed();
    let theirs = match engine {
        Libreswan5 if matches!(form, PeersNarrower | OurNarrower) => theirs.more("narrowing=yes"),
        Openiked => theirs.more("ikelifetime 45 lifetime 25"),
        _ => theirs,
    };
    let capture = lab.capture();
    let (mut ours, peer) = plan::both((&near, own.clone()), (&far, theirs.clone()), engine);
    let pairs: Vec<_> = (0..9).map(|it| (it / 3, it % 3)).collect();
    let children = theirs.children().len();
    let patience = rekeying::time_to_start(engine);
    near.wait_for_cable(&far, &Cable::default().pairs(&pairs), patience);
    near.wait_for_children(&far, children);

    let ping = |&(from, to): &(u8, u8)| {
        Pings::between(
            (&near, near.inner(from, Family::V4)),
            (&far, far.inner(to, Family::V4)),
            100,
        )
    };
    let earlier = rekeying::dropped_for_their_spi(&far);
    let pings: Vec<_> = pairs.iter().map(ping).collect();
    let rekey =
        |ours: &Gateway, end: &Gateway, kind| rekeying::rekey([ours, &peer], end, &theirs, kind);
    rekey(&ours, &peer, Kind::Child);
    let spis = rekey(&ours, &ours, Kind::Child);
    kill_and_start(&mut ours);
    assert_eq!(near.spis(), spis);
    rekey(&ours, &peer, Kind::Ike);
    rekey(&ours, &ours, Kind::Ike);
    rekey(&ours, &peer, Kind::Child);
    rekey(&ours, &ours, Kind::Child);

    rekeying::assert_no_loss(pings, &peer, earlier, &capture);
    if form == PeersNarrower {
        assert_eq!(causes(&ours), ["narrowed"]);
        let status = ours.run("ikeep status");
        assert!(
            status.contains("10.2.2.0/24") && status.contains("is dropped"),
            "{status}"
        );
    } else {
        assert_eq!(causes(&ours), [""; 0]);
    }
}

cases! { nothing_is_lost_in_rekeys_and_a_kill, options(Options::default());
    strongswan_one_child_peer_calls(Strongswan, OneChild, PEER_CALLS);
    soak:
    libreswan5_nine_we_call(Libreswan5, Nine, WE_CALL),
    strongswan_peers_narrower_we_call(Strongswan, PeersNarrower, WE_CALL),
    openiked_one_child_we_call(Openiked, OneChild, WE_CALL),
    strongswan_one_child_we_call(Strongswan, OneChild, WE_CALL),
    strongswan_nine_we_call(Strongswan, Nine, WE_CALL),
    strongswan_nine_peer_calls(Strongswan, Nine, PEER_CALLS),
    strongswan_peers_narrower_peer_calls(Strongswan, PeersNarrower, PEER_CALLS),
    strongswan_our_narrower_we_call(Strongswan, OurNarrower, WE_CALL),
    strongswan_our_narrower_peer_calls(Strongswan, OurNarrower, PEER_CALLS),
    strongswan5_one_child_we_call(Strongswan5, OneChild, WE_CALL),
    strongswan5_one_child_peer_calls(Strongswan5, OneChild, PEER_CALLS),
    strongswan5_nine_we_call(Strongswan5, Nine, WE_CALL),
    strongswan5_nine_peer_calls(Strongswan5, Nine, PEER_CALLS),
    strongswan5_peers_narrower_we_call(Strongswan5, PeersNarrower, WE_CALL),
    strongswan5_peers_narrower_peer_calls(Strongswan5, PeersNarrower, PEER_CALLS),
    strongswan5_our_narrower_we_call(Strongswan5, OurNarrower, WE_CALL),
    strongswan5_our_narrower_peer_calls(Strongswan5, OurNarrower, PEER_CALLS),
    libreswan5_one_child_we_call(Libreswan5, OneChild, WE_CALL),
    libreswan5_one_child_peer_calls(Libreswan5, OneChild, PEER_CALLS),
    libreswan5_nine_peer_calls(Libreswan5, Nine, PEER_CALLS),
    libreswan5_peers_narrower_we_call(Libreswan5, PeersNarrower, WE_CALL),
    libreswan5_peers_narrower_peer_calls(Libreswan5, PeersNarrower, PEER_CALLS),
    libreswan5_our_narrower_we_call(Libreswan5, OurNarrower, WE_CALL),
    libreswan5_our_narrower_peer_calls(Libreswan5, OurNarrower, PEER_CALLS),
    openiked_one_child_peer_calls(Openiked, OneChild, PEER_CALLS),
    openiked_peers_narrower_we_call(Openiked, PeersNarrower, WE_CALL),
    openiked_peers_narrower_peer_calls(Openiked, PeersNarrower, PEER_CALLS),
    openiked_our_narrower_we_call(Openiked, OurNarrower, WE_CALL),
    openiked_our_narrower_peer_calls(Openiked, OurNarrower, PEER_CALLS),
    ikeep_peers_narrower_we_call(Ikeep, PeersNarrower, WE_CALL),
}

/// OpenIKED cannot have nine children: it answers every request with its last policy.
#[test]
#[ignore = "for `make soak`"]
fn openiked_with_a_policy_for_each_pair_serves_one_and_status_names_the_others() {
    options(Options::default()).run(|lab| {
        let (near, far) = (lab.node(1, 3), lab.node(2, 3));
        let plan = Plan::between(&near, &far).subnets(&subnets_of(&near, 3), &subnets_of(&far, 3));
        let theirs = Plan {
            child_per_pair: true,
            ..plan.reversed()
        };
        let (ours, _peer) = plan::both((&near, plan), (&far, theirs), Openiked);
        lab::wait_until("eight pairs are refused", PATIENCE, || {
            causes(&ours) == ["subnets_refused"; 8]
        });
        near.wait_for_cable(&far, &Cable::default().pairs(&[(2, 2)]), PATIENCE);
    });
}
