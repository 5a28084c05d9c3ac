//! A kernel that others change too.

use ikeep::ike::*;
use ikeep::wire::EspSpi;

use crate::support::*;

/// Gives the node another program's tunnel, for other subnets.
pub fn add_foreign_tunnel(world: &mut World, node: usize, same_gateways: bool) {
    let kernel = &mut world.nodes[node].kernel;
    let elsewhere = |ip| if same_gateways { ip } else { address(77) };
    let reqid = Reqid(16393);
    for (index, mut entry) in kernel.sas.clone().into_values().take(2).enumerate() {
        let sa = &mut entry.sa;
        (sa.id.spi, sa.reqid) = (EspSpi(0x7000 + index as u32), reqid);
        (sa.source, sa.id.destination) = (elsewhere(sa.source), elsewhere(sa.id.destination));
        kernel.foreign_sas.insert(sa.id);
        kernel.sas.insert(sa.id, entry);
    }
    for mut policy in kernel.policies.clone().into_values().take(3) {
        (policy.id.source, policy.id.destination) = (subnet(77, 0), subnet(78, 0));
        policy.priority = 1000;
        if let Rule::Protect { reqid: id, tunnel } = &mut policy.rule {
            (*id, *tunnel) = (
                reqid,
                tunnel.map(|(from, to)| (elsewhere(from), elsewhere(to))),
            );
        }
        kernel.foreign_policies.insert(policy.id);
        kernel.policies.insert(policy.id, policy);
    }
}

#[test]
fn another_programs_tunnel_outlives_resume_lost_state_and_cleanup() {
    for same_gateways in [true, false] {
        let mut world = pair();
        add_foreign_tunnel(&mut world, A, same_gateways);
        world.start(A, Role::Primary);
        world.run(minutes(20));
        world.nodes[A].store = Store::default();
        world.start(A, Role::Primary);
        world.run(minutes(20));
        world.nodes[A].wanted.clear();
        world.command(A, Command::Cleanup).unwrap();
        world.run(secs(10));
        world.assert_nothing_left(A);
        assert_eq!(world.nodes[A].kernel.sas.len(), 2);
    }
}

#[test]
fn a_policy_that_leads_to_another_gateway_is_not_taken() {
    let mut world = Setup::default().build();
    let id = PolicyId {
        source: subnet(A, 0),
        destination: subnet(B, 0),
        direction: Direction::Out,
    };
    let rule = Rule::Protect {
        reqid: Reqid(7),
        tunnel: Some((address(A), address(77))),
    };
    let node = &mut world.nodes[A];
    node.kernel.policies.insert(
        id,
        Policy {
            id,
            priority: 1,
            rule,
        },
    );
    node.kernel.foreign_policies.insert(id);
    node.wanted.clear();
    world.start_all();
    let calls = [
        Command::Add(connection(A, B, 0).into()),
        Command::Initiate(AT_A.into()),
    ];
    let result = calls
        .into_iter()
        .try_for_each(|call| world.command(A, call));
    assert!(matches!(result, Err(CommandError::PolicyTaken { .. })));
    world.run(minutes(1));
}

#[test]
fn a_removed_sa_is_negotiated_again_and_never_reinstalled() {
    // With the event, with the event lost, and while no process runs.
    for (case, limit) in [(0, 5), (1, 70), (2, 5)] {
        for (node, inbound) in [(A, true), (A, false), (B, true), (B, false)] {
            let mut world = pair();
            world.traffic.lossy = true;
            world.nodes[node]
                .kernel
                .sas
                .retain(|_, it| it.sa.inbound != inbound);
            match case {
                0 => world.kernel_event(node, KernelEvent::Changed),
                1 => world.nodes[node].kernel.event_loss = 100,
                _ => world.start(node, Role::Primary),
            }
            world.run_until(secs(limit), World::carries_all);
            prove_alive(&mut world, secs(30));
        }
    }
}

#[test]
fn a_removed_policy_is_put_back_even_if_the_event_is_lost() {
    for (event_loss, limit) in [(0, secs(3)), (100, minutes(6))] {
        let mut world = pair();
        let before = world.nodes[A].kernel.policies.clone();
        world.run(secs(20));
        (world.traffic.lossy, world.nodes[A].kernel.event_loss) = (true, event_loss);
        world.nodes[A].kernel.policies.clear();
        world.kernel_event(A, KernelEvent::Changed);
        world.settle(limit);
        assert_eq!(world.nodes[A].kernel.policies, before);
    }
}

#[test]
fn policies_stay_removed_on_a_node_that_is_no_longer_the_gateway() {
    for (origin, expected) in [(Origin::Whack, 0), (Origin::Config, 3)] {
        let mut world = Setup::with(Mode::OneWay, 1).build();
        edit(&mut world, A, |it| it.origin = origin);
        world.start_all();
        world.nodes[A].polls = false;
        world.run(secs(20));
        world.traffic.lossy = true;
        world.nodes[A].kernel.policies.clear();
        world.kernel_event(A, KernelEvent::Changed);
        world.run(secs(20));
        assert_eq!(world.nodes[A].kernel.policies.len(), expected);
        world.nodes[A].polls = true;
        world.settle(secs(10));
    }
}

#[test]
fn sas_without_state_forward_until_new_ones_replace_them() {
    let modes = [
        (Mode::Both, A),
        (Mode::Both, B),
        (Mode::Client, A),
        (Mode::Natted, A),
    ];
    for (mode, node) in modes {
        let mut world = Setup::with(mode, 2).established();
        let old = world.nodes[node].kernel.own_sas();
        world.kill(node);
        world.nodes[node].store = Store::default();
        world.start(node, Role::Primary);
        world.run(secs(15));
        assert!(world.nodes[node].kernel.own_sas().is_disjoint(&old));
        assert_eq!(world.nodes[node].count(|it| *it == EventKind::TookOver), 2);
        prove_alive(&mut world, minutes(7));
    }
}

#[test]
fn a_server_without_state_forwards_until_its_client_calls_again() {
    let mut world = Setup::with(Mode::Client, 2).established();
    world.nodes[B].store = Store::default();
    world.start(B, Role::Primary);
    prove_alive(&mut world, minutes(7));
}

#[test]
fn a_kernel_without_the_algorithm_is_named_and_tried_again() {
    for node in [A, B] {
        let mut world = Setup::with(Mode::OneWay, 1).build();
        world.nodes[node].kernel.refuses = true;
        world.start_all();
        world.run(minutes(5));
        assert!(matches!(
            cause(&world, node),
            Some(Cause::KernelRefused {
                unsupported: true,
                ..
            })
        ));
        assert!(world.seen.len() < 300, "it does not back off");
        world.nodes[node].kernel.refuses = false;
        prove_alive(&mut world, secs(70));
    }
}

#[test]
fn a_rekey_that_the_kernel_refuses_is_made_up_for_later() {
    for (asker, node) in [(A, A), (A, B)] {
        let mut world = pair();
        (world.traffic.lossy, world.nodes[node].kernel.refuses) = (true, true);
        world.rekey(asker, AT_A, false);
        world.run(secs(20));
        world.nodes[node].kernel.refuses = false;
        prove_alive(&mut world, secs(70));
    }
}

#[test]
fn sas_that_lost_both_their_state_and_their_policies_go_within_seconds() {
    let mut world = pair();
    world.traffic.lossy = true;
    world.nodes[A].store = Store::default();
    world.nodes[A].kernel.policies.clear();
    world.start(A, Role::Primary);
    world.settle(secs(25));
}
