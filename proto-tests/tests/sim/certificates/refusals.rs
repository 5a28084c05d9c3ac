//! What must not get in, whether it calls or is called. Status names each reason.

use ikeep::pki::{Certificate, Own};
use ikeep::wire::*;
use pki::{Holder, ROOT};
use proto_tests::sim::peer::{self, Peer};
use rcgen::{CertificateParams, ExtendedKeyUsagePurpose, KeyPair, KeyUsagePurpose};

use super::*;

/// In each role, a node presents what `forge` makes for it. Its peer makes no SA, for the reason expected.
#[track_caller]
fn refused(forge: impl Fn(usize) -> Own, expected: &str) {
    for node in [A, B] {
        let world = tried_with(
            node,
            pki::credentials(forge(node), pki::trust(&[&ROOT], &[], &[])),
        );
        let judge = &world.nodes[other(node)];
        assert_eq!(
            judge.count(|it| matches!(it, EventKind::IkeEstablished { .. })),
            0
        );
        assert_eq!(judge.kernel.own_sas(), [].into());
        let said = cause(&world, other(node)).unwrap().to_string();
        assert!(said.contains(expected), "node {}: {said}", other(node));
    }
}

/// A node's usual key, with a certificate that ikeep would not load as its own.
fn presenting(node: usize, der: Vec<u8>) -> Own {
    let mut own = ROOT.issue_node(node).own();
    own.certificate.der = der.into();
    own
}

#[test]
fn a_wrong_ca() {
    refused(
        |node| {
            Holder::root("other", pki::key("other"))
                .issue_node(node)
                .own()
        },
        "unknown issuer, O=lab, CN=other",
    );
}

#[test]
fn a_wrong_ca_with_the_right_name() {
    refused(
        |node| {
            Holder::root("root", pki::key("other"))
                .issue_node(node)
                .own()
        },
        "was not signed by the CA",
    );
}

#[test]
fn a_self_signed_certificate_with_the_right_name() {
    for claim in [pki::as_ca, |_: &mut CertificateParams| {}] {
        let forge = |node| {
            let edit = |params: &mut _| (pki::as_node(node)(params), claim(params)).0;
            Holder::self_signed(&format!("node-{node}"), pki::key("own"), edit).own()
        };
        refused(forge, "unknown issuer, O=lab, CN=node-");
    }
}

#[test]
fn an_expired_certificate_or_one_from_the_future() {
    let during = |from, until| {
        move |node| {
            ROOT.issue_node_with(node, pki::valid(Time(from), Time(until)))
                .own()
        }
    };
    refused(during(0, 900_000), "expired at 2030-01-01T00:15:00Z");
    refused(
        during(3_600_000, 7_200_000),
        "not valid until 2030-01-01T01:00:00Z",
    );
}

#[test]
fn a_certificate_under_an_expired_ca() {
    let lapsed = |params: &mut _| {
        (
            pki::as_ca(params),
            pki::valid(Time(0), Time(900_000))(params),
        )
            .0
    };
    refused(
        |node| {
            ROOT.issue("ca", pki::key("ca"), lapsed)
                .issue_node(node)
                .own()
        },
        "expired at",
    );

    let root = Holder::self_signed("root", pki::key("root"), lapsed);
    let world = tried_with(
        B,
        ROOT.issue_node(B)
            .credentials(pki::trust(&[&root], &[], &[])),
    );
    assert!(matches!(flaw(&world, B), Some(Flaw::Expired { .. })));
}

#[test]
fn a_leaf_that_is_used_as_a_ca() {
    refused(
        |node| ROOT.issue_node(7).issue_node(node).own(),
        "has an issuer that is not a CA",
    );
    let only_signs = |params: &mut CertificateParams| {
        pki::as_ca(params);
        params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
    };
    refused(
        |node| {
            ROOT.issue("ca", pki::key("ca"), only_signs)
                .issue_node(node)
                .own()
        },
        "has an issuer that is not a CA",
    );
}

#[test]
fn a_valid_certificate_with_anothers_id() {
    refused(
        |_| ROOT.issue_node(7).own(),
        "does not have the name 192.0.2.",
    );
}

#[test]
fn a_wildcard_in_a_certificate() {
    for judge in [A, B] {
        let mut world = certified();
        world.nodes[other(judge)].certificates =
            Some(ROOT.issue("*", pki::key("any"), |_| {}).usual());
        let star = || "@*.lab".parse::<Identity>().unwrap();
        edit(&mut world, judge, |it| it.peer.remote_id = star());
        edit(&mut world, other(judge), |it| {
            it.peer.local_id = Some(star())
        });
        world.start_all();
        world.run(secs(3));
        assert!(!is_up(&world, judge) && flaw(&world, judge).is_some());
    }
}

#[test]
fn a_signature_by_another_key() {
    let forge = |node| {
        let mut own = ROOT.issue("thief", pki::key("thief"), |_| {}).own();
        own.certificate = ROOT.issue_node(node).certificate();
        own
    };
    refused(forge, "does not match the signature");
}

#[test]
fn a_certificate_for_another_use() {
    let for_mail = |it: &mut CertificateParams| {
        it.extended_key_usages = vec![ExtendedKeyUsagePurpose::EmailProtection]
    };
    let for_encryption =
        |it: &mut CertificateParams| it.key_usages = vec![KeyUsagePurpose::KeyEncipherment];
    for edit in [for_mail, for_encryption] {
        refused(|node| ROOT.issue_node_with(node, edit).own(), "key usage");
    }
}

#[test]
fn rsa_below_2048_bits() {
    struct Short(Vec<u8>);
    impl rcgen::PublicKeyData for Short {
        fn der_bytes(&self) -> &[u8] {
            &self.0
        }
        fn algorithm(&self) -> &'static rcgen::SignatureAlgorithm {
            &rcgen::PKCS_RSA_SHA256
        }
    }
    // A modulus of 1,024 bits, and the exponent 65,537.
    let key = Short(
        [
            &[0x30, 0x81, 0x89, 2, 0x81, 0x81, 0][..],
            &[0xab; 128],
            &[2, 3, 1, 0, 1],
        ]
        .concat(),
    );
    refused(
        |node| presenting(node, ROOT.certify("short", &key, pki::as_node(node)).1),
        "RSA key of 1024 bits",
    );
}

#[test]
fn a_certificate_that_is_signed_with_sha1() {
    const SHA256_WITH_RSA: [u8; 9] = [42, 134, 72, 134, 247, 13, 1, 1, 11];
    let root = Holder::root(
        "root",
        KeyPair::generate_for(&rcgen::PKCS_RSA_SHA256).unwrap(),
    );
    let mut der = root.issue_node(B).chain.remove(0);
    while let Some(at) = memchr::memmem::find(&der, &SHA256_WITH_RSA) {
        der[at + 8] = 5;
    }
    let verdict = pki::trust(&[&root], &[], &[]).validate(&[der], pki::wall_time(Time(0)));
    assert_eq!(verdict.err(), Some(Flaw::SignedWeakly));
}

#[test]
fn a_signature_over_sha1_or_a_missing_certificate() {
    const SHA1_WITH_RSA: &str = "0f300d06092a864886f70d0101050500";
    let auth = |method, start| {
        let data = [hex::decode(start).unwrap(), vec![1; 256]].concat();
        Some(Payload::Auth(Auth { method, data }))
    };
    let cases = [
        (auth(1, ""), Flaw::UsedWeakly),
        (auth(14, SHA1_WITH_RSA), Flaw::UsedWeakly),
        (None, Flaw::Missing),
    ];
    for (auth, expected) in cases {
        let (mut world, mut peer) = (
            Peer::waiting_engine(1, |it| it.ike.signatures = true),
            Peer::new(B),
        );
        world.set_certificates(A, ROOT.issue_node(A).usual());
        peer.certificates = Some(ROOT.issue_node(B).usual());
        peer.init(&mut world).unwrap();
        let mut request = peer.auth_request();
        match auth {
            Some(auth) => peer::replace(&mut request, auth),
            None => request.retain(|it| !matches!(it, Payload::Cert(_))),
        }
        let response = peer
            .request(&mut world, Exchange::IKE_AUTH, &request)
            .unwrap();
        assert_eq!(
            response,
            [Payload::notify(NotifyKind::AUTHENTICATION_FAILED, &[])]
        );
        assert_eq!(flaw(&world, A), Some(expected));
    }
}

#[test]
fn a_chain_past_the_depth_or_the_size() {
    let below = |depth| {
        (1..depth).fold(ROOT.issue_ca("ca-0"), |ca, it| {
            ca.issue_ca(&format!("ca-{it}"))
        })
    };
    prove_alive(&mut tried_with(A, below(4).issue_node(A).usual()), secs(15));
    let too_deep = |node| {
        let holder = below(5).issue_node(node);
        let mut own = holder.own();
        own.intermediates
            .push(Certificate::parse(&holder.chain[5]).unwrap());
        own
    };
    refused(too_deep, "more than 5 certificates or 12 KiB");
    let padded = |it: &mut CertificateParams| {
        it.custom_extensions
            .push(rcgen::CustomExtension::from_oid_content(
                &[1, 2, 3, 4],
                vec![0; 12 * 1024],
            ));
    };
    refused(
        |node| ROOT.issue_node_with(node, padded).own(),
        "more than 5 certificates or 12 KiB",
    );
}

#[test]
fn a_revoked_certificate_or_one_under_a_revoked_ca_or_one_that_is_not_pinned() {
    let ca = ROOT.issue_ca("ca");
    for judge in [A, B] {
        let theirs = ca.issue_node(other(judge));
        let cases = [
            (
                pki::trust(&[&ROOT], &[ca.revoke(&[]), ca.revoke(&[&theirs])], &[]),
                Some(Flaw::Revoked),
            ),
            (
                pki::trust(&[&ROOT, &ca], &[ROOT.revoke(&[&ca])], &[]),
                Some(Flaw::Revoked),
            ),
            (
                pki::trust(&[&ROOT], &[], &[&ROOT.issue_node(other(judge))]),
                Some(Flaw::NotPinned),
            ),
            (
                pki::trust(
                    &[&ROOT],
                    &[Holder::root("root", pki::key("other")).revoke(&[])],
                    &[],
                ),
                Some(Flaw::BadRevocationList),
            ),
            (
                pki::trust(&[&ROOT], &[ca.revoke(&[&ca.issue_node(7)])], &[&theirs]),
                None,
            ),
        ];
        for (trust, expected) in cases {
            let mut world = certified();
            world.nodes[judge].certificates = Some(ROOT.issue_node(judge).credentials(trust));
            world.nodes[other(judge)].certificates = Some(theirs.usual());
            world.start_all();
            world.run(secs(3));
            assert_eq!(
                (is_up(&world, judge), flaw(&world, judge)),
                (expected.is_none(), expected)
            );
        }
    }
}

#[test]
fn a_psk_in_place_of_a_certificate_even_if_the_secrets_have_it() {
    for has_certificates in [true, false] {
        let (mut world, mut peer) = (
            Peer::waiting_engine(1, |it| it.ike.signatures = true),
            Peer::new(B),
        );
        if has_certificates {
            world.set_certificates(A, ROOT.issue_node(A).usual());
        }
        peer.connect(&mut world);
        assert_eq!(
            (is_up(&world, A), flaw(&world, A)),
            (false, Some(Flaw::Unused))
        );
    }
}
