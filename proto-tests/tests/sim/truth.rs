//! The status follows what the kernel has, and names each fault for just as long as it lasts.

use ikeep::crypto::{Cipher, Secret};
use ikeep::ike::*;

use crate::support::*;

fn label(world: &World, node: usize) -> Option<&'static str> {
    cause(world, node).map(|it| it.label())
}

#[test]
fn whatever_the_kernel_refuses_the_status_is_up_only_while_traffic_passes() {
    type Story = fn(&mut World);
    let stories: [Story; 4] = [
        |world| {
            world.nodes[A].kernel.policies.clear();
            world.kernel_event(A, KernelEvent::PoliciesFlushed);
        },
        |world| world.rekey(A, AT_A, false),
        |world| world.nodes[B].nat.as_mut().unwrap().shift += 1,
        |world| world.delete(A, &name(B, 1)),
    ];
    for (kind, story) in OpKind::ALL
        .into_iter()
        .flat_map(|it| stories.map(|story| (it, story)))
    {
        let mut setup = Setup::with(Mode::Natted, 2);
        setup.seed = kind as u64;
        let mut world = setup.build();
        // The node under test is the server, since only that follows a NAT's new port.
        let mirrored = |node: usize| {
            [0, 1].map(|index| {
                let mut it = setup.connection(node, other(node), index);
                it.peer.remote = if node == A {
                    Host::Any
                } else {
                    Host::Address(address(A))
                };
                (it.name.clone(), (it, node == B))
            })
        };
        (world.nodes[A].wanted, world.nodes[B].wanted) = (mirrored(A).into(), mirrored(B).into());
        world.nodes[B].nat = world.nodes[A].nat.take();
        world.start_all();
        world.settle(secs(30));
        world.traffic.lossy = true;
        world.nodes[A].kernel.refuses = [kind].into();
        story(&mut world);
        world.run(secs(5));
        for _ in 0..60 {
            let is_up = world.status(A, AT_A).state == State::Up;
            assert!(!is_up || world.carries(A, AT_A), "{kind:?}");
            world.run(millis(500));
        }
        let complaints = world.nodes[A].count(|it| matches!(it, EventKind::Failed(_)));
        assert!(complaints < 10, "{kind:?} fills the log");
        world.nodes[A].kernel.refuses.clear();
        world.add(A, mirrored(A)[1].1.0.clone(), false);
        prove_alive(&mut world, secs(45));
        assert_eq!(cause(&world, A), None);
    }
}

#[test]
fn a_policy_that_could_not_be_removed_goes_as_soon_as_it_can() {
    let mut world = pair();
    world.nodes[A].kernel.refuses = [OpKind::RemovePolicy, OpKind::RemoveSa].into();
    world.delete(A, AT_A);
    world.run(secs(60));
    world.nodes[A].kernel.refuses.clear();
    world.run(secs(3));
    world.assert_nothing_left(A);
}

#[test]
fn another_programs_policy_that_takes_the_traffic_is_named() {
    let mut world = pair();
    world.traffic.lossy = true;
    let id = PolicyId {
        interface: None,
        ports: Default::default(),
        icmp_type: None,
        source: "10.0.0.0/8".parse().unwrap(),
        destination: "0.0.0.0/0".parse().unwrap(),
        direction: Direction::Out,
    };
    for (priority, state) in [(0, State::Broken), (u32::MAX, State::Up)] {
        let (kernel, rule) = (&mut world.nodes[A].kernel, Rule::Other);
        kernel.policies.insert(id, Policy { id, priority, rule });
        world.kernel_event(A, KernelEvent::Changed);
        world.run(secs(1));
        assert_eq!(world.status(A, AT_A).state, state);
    }
}

fn without_esn() -> World {
    let mut world = Setup::with(Mode::OneWay, 1).build();
    edit(&mut world, A, |it| {
        it.child.proposals = vec![EspProposal {
            ciphers: vec![Cipher::Aes256Gcm],
            integrities: Vec::new(),
            groups: vec![None],
            esn: vec![false],
            kems: Vec::new(),
        }];
    });
    world.start_all();
    world.settle(secs(5));
    world
}

fn set_sequence(world: &mut World, sequence: u32) {
    let sas = world.nodes[A].kernel.sas.values_mut();
    sas.filter(|it| !it.sa.inbound)
        .for_each(|it| it.usage.sequence = sequence);
}

#[test]
fn a_child_is_rekeyed_by_its_sequence_number_whatever_its_packet_count() {
    let mut world = without_esn();
    let old = child_spi(&world);
    set_sequence(&mut world, 1 << 31);
    world.run_until(secs(17), |it| child_spi(it) != old);
}

#[test]
fn a_child_that_has_no_sequence_number_left_is_not_up() {
    let mut world = without_esn();
    world.traffic.lossy = true;
    world.kill(B);
    set_sequence(&mut world, u32::MAX);
    world.measure(A);
    assert_ne!(world.status(A, AT_A).state, State::Up);
    world.start(B, Role::Primary);
    prove_alive(&mut world, secs(30));
}

#[test]
fn a_child_that_cannot_be_rekeyed_ends_by_the_engines_own_clock() {
    let mut world = pair();
    let old = child_spi(&world);
    world.traffic.lossy = true;
    world.nodes[B].kernel.refuses = [OpKind::AddSa].into();
    world.run(DEFAULT_LIFETIME + minutes(32));
    assert!(world.nodes[A].kernel.sas.keys().all(|it| it.spi != old));
}

#[test]
fn a_wrong_or_withdrawn_key_is_a_fault_from_the_reload_until_it_is_put_right() {
    for interim in [Some(Secret::from(&b"a mistyped key"[..])), None] {
        let mut world = pair();
        world.set_psk(A, interim);
        for _ in 0..2 {
            let status = world.status(A, AT_A);
            assert!(status.state == State::Up && status.is_failing());
            assert_eq!(label(&world, A), Some("outdated"));
            world.run(minutes(5));
        }
        world.set_psk(A, Some(PSK.into()));
        assert_eq!((cause(&world, A), cause(&world, B)), (None, None));
    }
}

#[test]
fn a_withdrawn_key_ends_its_tunnels_within_an_hour() {
    let mut world = pair();
    world.set_psk(A, None);
    world.run(minutes(59));
    world.traffic.lossy = true;
    world.run(secs(70));
    let kernel = &world.nodes[A].kernel;
    assert_eq!((kernel.sas.len(), kernel.policies.len()), (0, 3));
}

#[test]
fn a_strangers_failure_is_shown_but_is_no_fault_of_a_tunnel_that_waits_for_anyone() {
    let mut world = Setup::with(Mode::Client, 1).build();
    world.nodes[A].psk = Some(b"a guess"[..].into());
    world.start_all();
    world.run(secs(5));
    assert_eq!(label(&world, B), Some("authentication_failed"));
    assert!(!world.status(B, AT_B).is_failing());
}

#[test]
fn an_id_that_is_not_expected_is_shown_by_whichever_end_refuses_it() {
    for node in [A, B] {
        let mut world = Setup::with(Mode::OneWay, 1).build();
        edit(&mut world, other(node), |it| {
            it.peer.local_id = "@surprise".parse().ok()
        });
        world.start_all();
        world.run(secs(5));
        let text = cause(&world, node).unwrap().to_string();
        assert!(text.contains("sent the ID @surprise"), "{text}");
    }
}

#[test]
fn a_send_that_this_host_refuses_is_not_blamed_on_the_peer() {
    for node in [A, B] {
        let mut world = Setup::with(Mode::OneWay, 1).build();
        world.nodes[node].firewalled = true;
        world.start_all();
        world.run(secs(20));
        assert_eq!(label(&world, node), Some("send_refused"));
        world.nodes[node].firewalled = false;
        world.settle(secs(10));
        assert_eq!(cause(&world, node), None);
    }
}

#[test]
fn new_routes_do_not_repeat_requests_that_went_out() {
    let mut world = Setup::with(Mode::OneWay, 1).build();
    world.start(A, Role::Primary);
    world.run(secs(10));
    let before = world.seen.len();
    (0..200).for_each(|_| world.input(A, Input::NetworkChanged));
    assert_eq!(world.seen.len(), before);
}
