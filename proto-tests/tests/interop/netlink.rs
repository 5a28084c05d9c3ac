//! ikeep's use of xfrm, against the kernel alone.

use ikeep::ike::{Direction, KernelEvent, KernelOp, POLICY_PRIORITIES, Policy, PolicyId, Rule};
use ikeep::xfrm::{Events, Kernel};
use proto_tests::lab::{Node, Options};

fn policy(index: usize) -> Policy {
    let id = PolicyId {
        interface: None,
        ports: Default::default(),
        icmp_type: None,
        source: "10.1.0.0/16".parse().unwrap(),
        destination: format!("10.{}.{}.0/24", 100 + index / 256, index % 256)
            .parse()
            .unwrap(),
        direction: Direction::Out,
    };
    Policy {
        id,
        priority: *POLICY_PRIORITIES.start(),
        rule: Rule::Block,
    }
}

fn add(kernel: &mut Kernel, policies: &[Policy]) {
    let ops: Vec<_> = policies.iter().copied().map(KernelOp::SetPolicy).collect();
    assert!(kernel.apply(&ops).unwrap().is_empty());
}

/// Each of ikeep's own changes would otherwise cost a dump of both tables.
#[test]
fn only_another_program_s_changes_are_events() {
    Options::light().run(|lab| {
        let node = lab.node(1, 1);
        node.enter(|| {
            let runtime = tokio::runtime::Builder::new_current_thread()
                .enable_io()
                .build()
                .unwrap();
            let _inside = runtime.enter();
            let (mut ours, mut theirs) = (Kernel::open().unwrap(), Kernel::open().unwrap());
            let events = Events::open(&mut ours).unwrap();
            add(&mut ours, &[policy(0)]);
            let gcm = proto_tests::sim::peer::gcm();
            ours.probe(gcm, false, false).unwrap();
            ours.apply(&[KernelOp::RemovePolicy(policy(0).id)]).unwrap();
            assert_eq!(events.read(), (vec![], true));
            let gone = vec![KernelEvent::PolicyGone(policy(1).id), KernelEvent::Changed];
            add(&mut theirs, &[policy(1)]);
            assert_eq!(events.read(), (gone.clone(), true));
            theirs
                .apply(&[KernelOp::RemovePolicy(policy(1).id)])
                .unwrap();
            assert_eq!(events.read(), (gone, true));
            add(&mut ours, &[policy(0)]);
            node.ip("xfrm policy flush");
            let flushed = vec![KernelEvent::PoliciesFlushed, KernelEvent::Changed];
            assert_eq!(events.read(), (flushed, true));
        });
    });
}

fn thresholds(node: &Node) -> String {
    let counts = node.command("ip -s -s xfrm policy count").output().stdout;
    let line = counts
        .lines()
        .find_map(|it| it.trim().strip_prefix("SPD IPv4 thresholds:"));
    line.unwrap().trim().into()
}

#[test]
fn many_policies_are_hashed_unless_the_operator_chose_thresholds() {
    Options::light().run(|lab| {
        let node = lab.node(1, 1);
        let mut kernel = node.enter(Kernel::open).unwrap();
        let policies: Vec<_> = (0..1000).map(policy).collect();
        add(&mut kernel, &policies);
        let mut tuned_for = |policies| {
            kernel.tune(policies);
            thresholds(&node)
        };
        assert_eq!(tuned_for(&policies[1..]), "local 32 remote 32");
        assert_eq!(tuned_for(&policies), "local 16 remote 24");
        assert_eq!(node.policies().len(), policies.len());
        assert_eq!(tuned_for(&[]), "local 32 remote 32");
        node.ip("xfrm policy set hthresh4 8 8");
        assert_eq!(tuned_for(&policies), "local 8 remote 8");
    });
}
