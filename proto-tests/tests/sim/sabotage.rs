//! Each invariant broken on purpose, by rewriting an engine's actions, to show that it is checked.

use ikeep::ike::*;

use crate::support::*;

const MESSAGE_ID_END: usize = 4 + 24;

/// A rekey by A, whose actions pass through `tamper`.
fn rekey_with(mut world: World, tamper: impl FnMut(&mut Vec<Action>) + 'static) {
    world.nodes[A].tamper = Some(Box::new(tamper));
    world.rekey(A, AT_A, false);
    world.run(secs(10));
    world.settle(secs(10));
}

fn with_op(world: World, op: KernelOp) {
    let mut op = Some(Action::Kernel(op));
    rekey_with(world, move |actions| actions.extend(op.take()));
}

fn is_send(action: &Action) -> bool {
    matches!(action, Action::Send { .. })
}

fn inbound_sa(world: &World) -> SaId {
    let mut sas = world.nodes[A].kernel.sas.values();
    sas.find(|it| it.sa.inbound).unwrap().sa.id
}

#[test]
fn an_untouched_run_passes() {
    rekey_with(pair(), |_| {});
}

#[test]
#[should_panic = "invariant 1"]
fn sending_before_saving_is_noticed() {
    rekey_with(pair(), |actions| actions.sort_by_key(|it| !is_send(it)));
}

#[test]
#[should_panic = "invariant 2"]
fn a_message_id_with_other_bytes_is_noticed() {
    // A process that resumes from stale state does just that.
    let mut world = pair();
    let stale = world.nodes[A].store.clone();
    world.network.loss = 100;
    world.rekey(A, AT_A, true);
    world.nodes[A].store = stale;
    world.start(A, Role::Primary);
    world.rekey(A, AT_A, true);
}

#[test]
#[should_panic = "invariant 3"]
fn a_repeated_iv_is_noticed() {
    rekey_with(pair(), |actions| {
        if let Some(Action::Send { path, bytes }) = actions.iter().find(|it| is_send(it)) {
            let (path, mut bytes) = (*path, bytes.clone());
            bytes[MESSAGE_ID_END - 1] += 1;
            actions.push(Action::Send { path, bytes });
        }
    });
}

#[test]
#[should_panic = "invariant 3"]
fn a_reinstalled_esp_sa_is_noticed() {
    let mut world = pair();
    world.traffic.lossy = true;
    let (_, entry) = world.nodes[A].kernel.sas.pop_first().unwrap();
    with_op(world, KernelOp::AddSa((entry.sa, entry.keys).into()));
}

#[test]
#[should_panic = "invariant 4"]
fn break_before_make_is_noticed() {
    let is_removal = |it: &Action| matches!(it, Action::Kernel(KernelOp::RemoveSa(_)));
    rekey_with(pair(), move |actions| {
        actions.sort_by_key(|it| !is_removal(it))
    });
}

#[test]
#[should_panic = "invariant 4"]
fn an_inbound_sa_that_goes_before_the_last_packet_is_noticed() {
    let mut world = pair();
    let old = inbound_sa(&world);
    world.rekey(A, AT_A, false);
    world.run(millis(100));
    assert_eq!(
        world.nodes[B]
            .kernel
            .sas
            .values()
            .filter(|it| !it.sa.inbound)
            .count(),
        1
    );
    with_op(world, KernelOp::RemoveSa(old));
}

#[test]
#[should_panic = "invariant 5"]
fn a_removed_policy_is_noticed() {
    let world = pair();
    let id = *world.nodes[A].kernel.policies.keys().next().unwrap();
    with_op(world, KernelOp::RemovePolicy(id));
}

#[test]
#[should_panic = "invariant 6"]
fn touching_another_programs_sa_is_noticed() {
    let mut world = pair();
    crate::kernel::add_foreign_tunnel(&mut world, A, true);
    let id = *world.nodes[A].kernel.foreign_sas.first().unwrap();
    with_op(world, KernelOp::RemoveSa(id));
}

#[test]
#[should_panic = "invariant 7"]
fn a_change_on_a_forged_packet_is_noticed() {
    let mut world = pair();
    let commit = world.nodes[A].engine().snapshot().next().unwrap();
    world.nodes[A].tamper = Some(Box::new(move |actions| {
        actions.push(Action::Save(commit.clone()))
    }));
    world.deliver(world.child(A, AT_A).path, &[0; 60], true);
}

#[test]
#[should_panic = "no agreement"]
fn a_leftover_sa_is_noticed() {
    let world = pair();
    let old = inbound_sa(&world);
    let removes_old =
        move |it: &Action| matches!(it, Action::Kernel(KernelOp::RemoveSa(id)) if *id == old);
    rekey_with(world, move |actions| actions.retain(|it| !removes_old(it)));
}
