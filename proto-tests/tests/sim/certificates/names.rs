//! The keys, chains and IDs with which a peer is let in.

use ikeep::pki::RsaPadding;
use pki::{Holder, ROOT};
use rcgen::KeyPair;

use super::*;

#[test]
fn every_kind_of_key_works_in_both_roles_for_a_gateway_and_for_a_ca() {
    let kinds = [
        (&rcgen::PKCS_RSA_SHA256, RsaPadding::Pss),
        (&rcgen::PKCS_RSA_SHA512, RsaPadding::Pkcs1),
        (&rcgen::PKCS_ECDSA_P256_SHA256, RsaPadding::Pss),
        (&rcgen::PKCS_ECDSA_P384_SHA384, RsaPadding::Pss),
        (&rcgen::PKCS_ECDSA_P521_SHA512, RsaPadding::Pss),
    ];
    for (kind, padding) in kinds {
        let key = || KeyPair::generate_for(kind).unwrap();
        let (root, mut world) = (Holder::root("root", key()), certified());
        for node in [A, B] {
            let own = root.issue("gateway", key(), pki::as_node(node));
            let credentials = Credentials::clone(&own.credentials(pki::trust(&[&root], &[], &[])));
            world.nodes[node].certificates = Some(
                Credentials {
                    padding,
                    ..credentials
                }
                .into(),
            );
        }
        world.start_all();
        prove_alive(&mut world, secs(15));
    }
}

#[test]
fn an_intermediate_ca_may_come_from_the_peer_or_from_our_file() {
    let intermediate = ROOT.issue_ca("upper").issue_ca("lower");
    for node in [A, B] {
        prove_alive(
            &mut tried_with(node, intermediate.issue_node(node).usual()),
            secs(15),
        );

        let (upper, mut world) = (ROOT.issue_ca("upper"), certified());
        let mut alone = upper.issue_node(node);
        alone.chain.truncate(1);
        world.nodes[node].certificates = Some(alone.usual());
        let trust = pki::trust(&[&upper, &ROOT], &[], &[]);
        world.nodes[other(node)].certificates =
            Some(ROOT.issue_node(other(node)).credentials(trust));
        world.start_all();
        prove_alive(&mut world, secs(15));
    }
}

#[test]
fn pinned_certificates_need_no_ca() {
    let own = [A, B]
        .map(|node| Holder::self_signed("gateway", pki::key(&name(node, 0)), pki::as_node(node)));
    let mut world = certified();
    for node in [A, B] {
        let trust = pki::trust(&[], &[], &[&own[other(node)]]);
        world.nodes[node].certificates = Some(own[node].credentials(trust));
    }
    world.start_all();
    prove_alive(&mut world, secs(15));
}

#[test]
fn a_peer_is_known_by_any_name_in_its_certificate_or_by_a_pattern() {
    let fitting = [
        "CN=NODE, O=Lab",
        "/O=lab/CN=NODE",
        "O=Lab, CN=node-*",
        "@NODE.lab",
        "@*.lab",
        "ike@NODE.lab",
        "*@*.lab",
    ];
    let others = [
        "CN=NODE",
        "O=*",
        "O=Lab, OU=*, CN=*",
        "O=Other, CN=*",
        "@*.NODE.lab",
        "@*.example",
        "ike@*",
        "192.0.2.9",
    ];
    for (text, judge) in (fitting.iter().chain(&others)).flat_map(|it| [(it, A), (it, B)]) {
        for sent in ["O=Lab, CN=NODE", "@NODE"] {
            let id = |text: &str| {
                text.replace("NODE", &format!("node-{}", other(judge)))
                    .parse::<Identity>()
                    .unwrap()
            };
            let mut world = certified();
            edit(&mut world, judge, |it| it.peer.remote_id = id(text));
            edit(&mut world, other(judge), |it| {
                it.peer.local_id = Some(id(sent))
            });
            world.start_all();
            world.run(secs(3));
            assert_eq!(
                is_up(&world, judge),
                fitting.contains(text),
                "{text} at node {judge}"
            );
            let proved = world
                .status(judge, &name(other(judge), 0))
                .certificates
                .remote;
            assert_eq!(
                proved.map(|it| it.0.clone()),
                fitting.contains(text).then(|| id(sent))
            );
        }
    }
}

#[test]
fn two_ikeeps_that_know_each_other_by_patterns_still_clear_their_duplicates_away() {
    let mut world = Setup::with(Mode::Both, 2).certified().build();
    for node in [A, B] {
        edit(&mut world, node, |it| {
            it.peer.remote_id = "@*.lab".parse().unwrap()
        });
    }
    world.network.jitter = 800;
    world.start_all();
    prove_alive(&mut world, secs(60));
}

#[test]
fn a_certificate_gives_no_right_to_another_peers_subnets() {
    let setup = Setup {
        nodes: 3,
        ..Setup::with(Mode::OneWay, 1).certified()
    };
    let mut world = setup.build();
    world.traffic.lossy = true;
    // Node 2 is under the same CA as B, and asks for B's subnet.
    edit(&mut world, 2, |it| it.subnets.local = subnet(B, 0));
    world.nodes[2].wanted.remove(&name(B, 0));
    world.start_all();
    world.command(2, Command::Initiate(name(A, 0))).unwrap();
    world.run(secs(10));
    assert!(matches!(
        world.status(2, &name(A, 0)).cause,
        Some(Cause::SubnetsRefused { .. })
    ));
    assert_eq!(world.child(A, AT_A).path.remote.ip(), address(B));
}

#[test]
fn a_tunnel_moves_from_a_psk_to_certificates_without_loss() {
    let mut world = pair();
    let setup = Setup::with(Mode::OneWay, 1).certified();
    for node in [A, B] {
        world.set_certificates(node, ROOT.issue_node(node).usual());
        world.add(node, setup.connection(node, other(node), 0), node == A);
        world.run(minutes(1));
    }
    prove_alive(&mut world, secs(60));
    assert!(world.status(A, AT_A).certificates.remote.is_some());
}

#[test]
fn the_private_key_is_never_saved() {
    let world = tried_with(A, ROOT.issue_node(A).usual());
    let key = pki::key("node-0").serialize_der();
    assert!(is_up(&world, A) && !world.nodes[A].store.holds(&key[key.len() - 32..]));
}
