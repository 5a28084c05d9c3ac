//! Stories against the models of other daemons, for faults that take more than one lost message.

use ikeep::ike::{Action, KernelEvent, KernelOp, SaId};
use ikeep::wire::Exchange;

use crate::support::Purpose::*;
use crate::support::*;

const LIBRESWANS: [Profile; 2] = [Profile::Libreswan4, Profile::Libreswan5];

/// A runs ikeep, and has started the tunnels to B.
fn against(profile: Profile, subnets: usize) -> World {
    let mut setup = Setup::with(Mode::OneWay, subnets);
    setup.foreign = Some((B, profile));
    let mut world = setup.established();
    world.seen.clear();
    world
}

fn drop_all(world: &mut World, matches: impl Fn(&Seen) -> bool + 'static) {
    world.set_rule(move |seen| match matches(seen) {
        true => Fate::Drop,
        false => Fate::Pass,
    });
}

/// B rekeys the first child, and none of A's answers reaches it.
fn unanswered_rekey(world: &mut World) {
    world.rekey(B, AT_B, false);
    world.run(millis(1));
    let slot = Slot::of(&world.seen[0].header);
    drop_all(world, move |it| {
        it.header.response && Slot::of(&it.header) == slot
    });
    world.run(millis(100));
}

#[test]
fn a_child_that_libreswan_forgets_across_our_ike_rekey_is_never_sent_on() {
    for profile in LIBRESWANS {
        let mut world = against(profile, 2);
        unanswered_rekey(&mut world);
        world.rekey(A, AT_A, true);
        world.run(secs(2));
        // This request would otherwise pass for proof that B has the new child.
        world.rekey(B, &name(A, 1), false);
        prove_alive(&mut world, minutes(2));
    }
}

#[test]
fn a_child_that_a_stuck_libreswan_never_got_does_not_replace_the_old_one() {
    let mut world = against(Profile::Libreswan4, 2);
    unanswered_rekey(&mut world);
    world.rekey(A, &name(B, 1), false);
    world.run(minutes(10));
    assert!(world.foreign(B).is_stuck());
    prove_alive(&mut world, minutes(2));
}

#[test]
fn a_child_stays_in_use_if_libreswan_never_got_its_successor() {
    let mut world = against(Profile::Libreswan5, 1);
    let old = child_spi(&world);
    unanswered_rekey(&mut world);
    world.rekey(A, AT_A, true);
    world.run(minutes(2));
    world.settle(secs(10));
    assert_eq!(child_spi(&world), old);
}

#[test]
fn a_child_is_deleted_again_if_the_first_delete_overtook_the_answer() {
    let mut world = against(Profile::Strict, 1);
    world.add(A, connection(A, B, 1), false);
    world.add(B, connection(B, A, 1), true);
    drop_all(&mut world, |it| {
        it.node == A && it.answers(Exchange::CREATE_CHILD_SA)
    });
    world.run(secs(1));
    world.delete(A, &name(B, 1));
    world.run_until(secs(20), |world| asked(world, DeleteChild) > 0);
    world.run(secs(1));
    world.network.rule = None;
    world.run(secs(30));
    assert_eq!(world.nodes[B].kernel.sas.len(), 2);
}

/// B starts a child rekey while it computes its answer to A's rekey.
fn mix_up(ike: bool) -> World {
    let mut world = against(Profile::Libreswan4, 2);
    world.foreign(B).computing = millis(100);
    world.rekey(A, AT_A, ike);
    world.run(millis(50));
    world.rekey(B, &name(A, 1), false);
    world.run(millis(100));
    assert_eq!(world.foreign(B).mixups, 1);
    world
}

#[test]
fn a_mixed_up_child_rekey_costs_traffic_for_two_seconds_at_most() {
    let mut world = mix_up(false);
    assert!(!world.carries(B, AT_B));
    world.run_until(secs(2), World::carries_all);
    prove_alive(&mut world, secs(60));
}

#[test]
fn a_mixed_up_ike_rekey_costs_no_child_while_the_new_ike_sa_is_slow_to_come() {
    let mut world = mix_up(true);
    drop_all(&mut world, |it| it.asks(Init));
    world.run(secs(10));
    assert!(world.carries_all());
    assert_ne!(asked(&world, CrossCheck), 0);
    world.network.rule = None;
    prove_alive(&mut world, secs(60));
}

#[test]
fn an_ike_rekey_does_not_call_off_the_fresh_start_after_a_mixup() {
    let mut world = mix_up(false);
    drop_all(&mut world, |it| it.asks(Init));
    world.run(secs(2));
    world.rekey(A, AT_A, true);
    world.run(secs(2));
    world.network.rule = None;
    world.run_until(secs(40), |world| asked(world, Auth) > 0);
    prove_alive(&mut world, secs(60));
}

#[test]
fn a_child_whose_answer_came_late_is_not_taken_for_libreswans_newest() {
    for (profile, restarts) in LIBRESWANS.into_iter().zip([false, true]) {
        let mut world = against(profile, 1);
        let (old, _) = ike_spis(&world);
        drop_all(&mut world, move |it| {
            it.node == B && it.header.initiator_spi == old
        });
        world.rekey(A, AT_A, false);
        // The old IKE SA looks lost, so a new one makes another child, which B makes last.
        world.run_until(secs(10), |world| asked(world, Auth) > 0);
        world.run(millis(1500));
        world.network.rule = None;
        if restarts {
            world.restart(A, millis(100), false);
        }
        world.run(secs(20));
        prove_alive(&mut world, secs(60));
    }
}

#[test]
fn a_child_that_libreswan_takes_up_late_is_not_deleted_as_the_older_one() {
    let mut world = against(Profile::Libreswan5, 1);
    let mut limited = connection(A, B, 1);
    limited.child.rekey_packets = Some(1000);
    drop_all(&mut world, |it| {
        it.node == A && it.answers(Exchange::CREATE_CHILD_SA)
    });
    world.add(B, connection(B, A, 1), true);
    world.add(A, limited, true);
    world.run(millis(600));
    // This makes a newer child, before B has the answer to its own request.
    let worn = SaId {
        spi: world.status(A, &name(B, 1)).children[0].outbound_spi,
        destination: address(B),
    };
    let outbound = world.nodes[A].kernel.sas.get_mut(&worn).unwrap();
    outbound.usage.packets = 1000;
    world.kernel_event(A, KernelEvent::Worn(worn));
    world.run(millis(600));
    assert_eq!(asked(&world, DeleteChild), 1);
    world.network.rule = None;
    world.run(secs(20));
    prove_alive(&mut world, secs(60));
}

#[test]
fn libreswan4_gets_a_lost_answer_to_a_crossing_request_without_asking_again() {
    let mut world = against(Profile::Libreswan4, 2);
    once(&mut world, Fate::Drop, |it| {
        it.node == A && it.answers(Exchange::CREATE_CHILD_SA)
    });
    world.rekey(A, AT_A, false);
    world.rekey(B, &name(A, 1), false);
    world.run(secs(5));
    assert!(!world.foreign(B).is_stuck());
}

against_each_profile!(
    a_peer_that_gives_up_in_an_outage_is_called_again,
    |profile| {
        let mut world = against(profile, 1);
        world.restart(A, minutes(4), false);
        world.rekey(B, AT_B, false);
        world.run(minutes(3));
        assert!(!world.carries(A, AT_A));
        prove_alive(&mut world, minutes(3));
        assert_eq!(cause(&world, A), None);
    }
);

/// Runs `story` with A's actions rewritten, and returns the message of the check that fails.
fn sabotaged(tamper: fn(&mut Vec<Action>), story: fn(&mut World)) -> String {
    let play = || {
        let mut world = against(Profile::Libreswan5, 1);
        world.nodes[A].tamper = Some(Box::new(tamper));
        story(&mut world);
    };
    quietly(play).expect_err("the loss is noticed")
}

#[test]
fn overtaking_packets_are_excused_only_if_they_are_held_and_only_until_the_answer() {
    let rekey = |world: &mut World| {
        world.rekey(A, AT_A, false);
        // The response arrives, and the Delete that follows it does not.
        world.run(millis(25));
    };
    let unheld = |actions: &mut Vec<Action>| actions.retain(|it| !matches!(it, Action::HoldEsp(_)));
    let uninstalled = |actions: &mut Vec<Action>| {
        actions.retain(|it| !matches!(it, Action::Kernel(KernelOp::AddSa(add)) if add.0.inbound))
    };
    for tamper in [unheld, uninstalled] {
        assert!(sabotaged(tamper, rekey).starts_with("invariant 4"));
    }
}

#[test]
fn a_peer_that_gives_up_is_not_excused_if_ikeep_ignored_its_request() {
    let mute = |actions: &mut Vec<Action>| actions.retain(|it| !matches!(it, Action::Send { .. }));
    let failure = sabotaged(mute, |world| {
        world.rekey(B, AT_B, true);
        world.run(secs(70));
    });
    assert!(failure.starts_with("invariant 4"), "{failure}");
}
