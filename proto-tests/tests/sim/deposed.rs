//! Submariner's route agent removes the policies from a node that has stopped being the gateway, and
//! also from a preferred server that restarts. Only what follows tells the two apart.

use ikeep::ike::*;

use crate::support::*;

fn remove_policies(world: &mut World, node: usize) {
    world.traffic.lossy = true;
    for id in world.nodes[node].kernel.own_policies() {
        world.nodes[node].kernel.policies.remove(&id);
        world.input(node, Input::Kernel(KernelEvent::PolicyGone(id)));
    }
}

/// The numbers of its policies, and of its blocks on the uplink.
fn tables(world: &World, node: usize) -> (usize, usize) {
    let kernel = &world.nodes[node].kernel;
    (kernel.policies.len(), kernel.uplink_blocks.len())
}

/// Node A has stalled, another node leads, and the remote gateway has deleted its cable to A.
fn deposed(role: Role) -> World {
    let mut world = Setup::default().established();
    world.start(A, role);
    world.nodes[A].polls = false;
    world.run(secs(16));
    remove_policies(&mut world, A);
    world.run(secs(2));
    assert_eq!(tables(&world, A), (3, 0));
    world.delete(B, AT_B);
    world.command(B, Command::Shutdown).unwrap();
    world.run_until(millis(100), |it| tables(it, A) == (0, 1));
    world
}

/// Node A has stalled, its peer no longer answers, and its policies have just been removed.
fn deposed_with_a_silent_peer() -> World {
    let mut world = Setup::default().established();
    world.nodes[A].polls = false;
    world.run(secs(16));
    world.network.isolated.insert(B);
    remove_policies(&mut world, A);
    world
}

#[test]
fn policies_go_with_the_last_child_and_late_polls_do_not_bring_them_back() {
    for role in [Role::Primary, Role::Standby] {
        let mut world = deposed(role);
        world.nodes[A].tamper = Some(Box::new(|actions| {
            let sets = |it: &Action| matches!(it, Action::Kernel(KernelOp::SetPolicy(_)));
            assert!(!actions.iter().any(sets));
        }));
        // It polls until its renew deadline tells it that it has lost the lease.
        for (polls, span) in [(false, 7), (true, 15), (false, 300)] {
            world.nodes[A].polls = polls;
            world.run(secs(span));
        }
        world.start(A, Role::Standby);
        world.run(secs(60));
        assert_eq!(tables(&world, A), (0, 1));
        assert_eq!(cause(&world, A), Some(Cause::Withdrawn));
    }
}

#[test]
fn a_node_that_leads_again_has_its_policies_again() {
    // It makes no call for a cable that it had added before, so only its polls or a child can tell.
    let mut world = deposed(Role::Primary);
    world.nodes[A].polls = true;
    world.run_until(secs(26), |it| tables(it, A) == (3, 0));

    let mut world = deposed(Role::Primary);
    world.add(B, connection(B, A, 0), true);
    world.run_until(secs(2), World::carries_all);
    assert_eq!(tables(&world, A), (3, 0));
}

#[test]
fn policies_go_from_a_deposed_node_whose_peer_is_silent() {
    let mut world = deposed_with_a_silent_peer();
    world.run_until(secs(4), |it| tables(it, A) == (0, 1));
}

#[test]
fn a_restarting_server_keeps_its_policies_and_its_sas() {
    for down in [1, 61] {
        let setup = Setup::with(Mode::Client, 1);
        let mut world = setup.established();
        let before = child_spi(&world);
        world.restart(B, secs(down), true);
        world.run(millis(500));
        remove_policies(&mut world, B);
        world.forbid_loss();
        world.delete(A, AT_A);
        world.run(secs(down + 5));
        assert!(world.carries(B, AT_B));
        world.add(A, setup.connection(A, B, 0), true);
        world.run(minutes(15));
        assert_eq!((child_spi(&world), tables(&world, B)), (before, (3, 0)));
    }
}

#[test]
fn policies_that_went_while_no_process_ran_return_only_if_the_peer_answers() {
    for answers in [true, false] {
        let mut world = Setup::default().established();
        world.kill(A);
        remove_policies(&mut world, A);
        if !answers {
            world.reboot(B, minutes(5));
        }
        world.start(A, Role::Standby);
        assert_eq!(tables(&world, A), (0, 1));
        world.run(millis(100));
        assert_eq!(tables(&world, A), if answers { (3, 0) } else { (0, 1) });
    }
}

#[test]
fn a_flush_on_the_gateway_is_forgotten_once_the_gateway_has_kept_polling() {
    let mut world = Setup::default().established();
    world.network.isolated.insert(B);
    world.nodes[A].kernel.sas.clear();
    remove_policies(&mut world, A);
    for polls in [true, false] {
        world.nodes[A].polls = polls;
        for _ in 0..30 {
            world.run(secs(1));
            assert_eq!(tables(&world, A), (3, 0));
        }
    }
}

#[test]
fn the_policies_of_ikeep_toml_are_never_withdrawn() {
    let mut world = Setup::with(Mode::OneWay, 1).build();
    edit(&mut world, A, |it| it.origin = Origin::Config);
    world.start_all();
    world.run(secs(1));
    world.network.isolated.insert(B);
    world.kill(A);
    remove_policies(&mut world, A);
    world.start(A, Role::Standby);
    for _ in 0..2 {
        assert_eq!(tables(&world, A), (3, 0));
        world.run(minutes(30));
    }
}

#[test]
fn one_guard_stays_while_the_kernel_refuses_the_other() {
    let mut world = deposed_with_a_silent_peer();
    for (polls, before, after) in [(false, (3, 0), (0, 1)), (true, (0, 1), (3, 0))] {
        world.nodes[A].kernel.refuses = [OpKind::SetPolicy].into();
        world.nodes[A].polls = polls;
        world.run(secs(30));
        assert_eq!(tables(&world, A), before);
        world.nodes[A].kernel.refuses.clear();
        world.run_until(secs(10), |it| tables(it, A) == after);
    }
}

#[test]
fn a_new_primary_puts_back_what_went_during_the_handover() {
    let mut world = Setup::default().established();
    world.kill(A);
    remove_policies(&mut world, A);
    world.start(A, Role::Primary);
    assert_eq!(tables(&world, A), (3, 0));
}

#[test]
fn a_delete_and_an_add_reveal_that_the_server_has_lost_its_sas() {
    let setup = Setup::with(Mode::Client, 1);
    let mut world = setup.established();
    world.traffic.lossy = true;
    world.reboot(B, millis(100));
    world.run(secs(1));
    world.delete(A, AT_A);
    world.add(A, setup.connection(A, B, 0), true);
    world.run_until(secs(7), World::carries_all);
}
