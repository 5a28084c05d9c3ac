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

/// Node A has another program's policy for its subnets, which leads to a third gateway.
fn with_policy_to_another_gateway(other_daemon: bool) -> (World, PolicyId) {
    let mut world = Setup::default().build();
    let id = PolicyId {
        interface: None,
        ports: Default::default(),
        icmp_type: None,
        source: subnet(A, 0),
        destination: subnet(B, 0),
        direction: Direction::Out,
    };
    let rule = Rule::Protect {
        reqid: Reqid(7),
        tunnel: Some((address(A), address(77))),
    };
    let (kernel, priority) = (&mut world.nodes[A].kernel, 1);
    kernel.policies.insert(id, Policy { id, priority, rule });
    kernel.other_daemon = other_daemon;
    (world, id)
}

#[test]
fn a_running_daemons_policy_to_another_gateway_is_not_taken() {
    let (mut world, id) = with_policy_to_another_gateway(true);
    world.nodes[A].kernel.foreign_policies.insert(id);
    world.nodes[A].wanted.clear();
    world.start_all();
    let result = world.command(A, Command::Add(connection(A, B, 0).into()));
    assert!(matches!(result, Err(CommandError::PolicyTaken { .. })));

    // In ikeep.toml it is one tunnel's mistake, and the others run.
    let connections = [0, 1].map(|it| (connection(A, B, it), true)).into();
    let faulty = Vec::new();
    (world.command(
        A,
        Command::Configure(Configuration {
            connections,
            faulty,
        }),
    ))
    .unwrap();
    world.run(minutes(20));
    assert_eq!(world.status(A, AT_A).state, State::Broken);
    assert_eq!(world.nodes[A].kernel.own_policies().len(), 3);
}

#[test]
fn a_dead_daemons_policy_to_another_gateway_is_taken_over() {
    let (mut world, _) = with_policy_to_another_gateway(false);
    world.start_all();
    world.run_until(secs(2), World::carries_all);
    prove_alive(&mut world, secs(30));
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
fn a_removed_policy_is_put_back_on_the_event_itself() {
    for role in [Role::Primary, Role::Standby] {
        let mut world = Setup::with(Mode::OneWay, 2).established();
        world.start(A, role);
        world.traffic.lossy = true;
        let before = world.nodes[A].kernel.policies.clone();
        for id in before.keys() {
            world.nodes[A].kernel.policies.remove(id);
            world.input(A, Input::Kernel(KernelEvent::PolicyGone(*id)));
            assert_eq!(world.nodes[A].kernel.policies, before);
        }
        for event in [KernelEvent::PoliciesFlushed, KernelEvent::Lost] {
            world.nodes[A].kernel.policies.clear();
            world.input(A, Input::Kernel(event));
            assert_eq!(world.nodes[A].kernel.policies, before);
        }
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
        world.nodes[node].kernel.refuses = [OpKind::AddSa].into();
        world.start_all();
        world.run(minutes(5));
        assert!(matches!(
            cause(&world, node),
            Some(Cause::KernelRefused {
                unsupported: true,
                ..
            })
        ));
        let messages = world.seen.iter().filter(|it| it.ends_message());
        assert!(
            messages.filter(|it| !it.asks(Purpose::FollowUp)).count() < 300,
            "it does not back off"
        );
        world.nodes[node].kernel.refuses.clear();
        prove_alive(&mut world, secs(70));
    }
}

#[test]
fn a_rekey_that_the_kernel_refuses_is_made_up_for_later() {
    for (asker, node) in [(A, A), (A, B)] {
        let mut world = pair();
        (world.traffic.lossy, world.nodes[node].kernel.refuses) = (true, [OpKind::AddSa].into());
        world.rekey(asker, AT_A, false);
        world.run(secs(20));
        world.nodes[node].kernel.refuses.clear();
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
