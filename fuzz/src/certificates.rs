//! Any bytes, as a peer's certificate, name or signature, and as each of an operator's files.

use std::sync::LazyLock;

use ikeep::config::certificates::blocks;
use ikeep::ike::{Identity, Time};
use ikeep::pki::{Authorities, Certificate, Hashes, SigningKey, Trust, name};
use proto_tests::sim::pki::{self, Holder, ROOT};
use rustls_pki_types::pem::SectionKind;

const OCTETS: &[u8] = b"what AUTH covers";

struct Fixture {
    ca: Holder,
    peer: Holder,
    trust: Trust,
}

static FIXTURE: LazyLock<Fixture> = LazyLock::new(|| {
    let ca = ROOT.issue_ca("ca");
    Fixture {
        peer: ca.issue_node(1),
        trust: pki::trust(&[&ROOT], &[ca.revoke(&[&ca.issue_node(2)])], &[]),
        ca,
    }
});

#[track_caller]
fn assert_is_one_plain_line(text: &str) {
    assert!(text.bytes().all(|it| matches!(it, b' '..=b'~')), "{text:?}");
}

/// Only the very certificates that the CAs signed may pass.
fn as_chain(data: &[u8]) {
    let Fixture { ca, peer, trust } = &*FIXTURE;
    for chain in [[data, &ca.chain[0]], [&peer.chain[0], data]] {
        match trust.validate(&chain, pki::wall_time(Time(0))) {
            Ok(_) => assert_eq!(chain[..], peer.chain),
            Err(flaw) => assert_is_one_plain_line(&flaw.to_string()),
        }
    }
    for id in Certificate::parse(data).iter().flat_map(Identity::all_in) {
        assert_is_one_plain_line(&id.to_string());
        assert!(id.fits(&id) && !id.is_pattern());
    }
}

fn as_name(data: &[u8]) {
    let spelled = str::from_utf8(data).ok().and_then(name::parse);
    for name in name::from_der(data).into_iter().chain(spelled) {
        assert_is_one_plain_line(&name);
        assert!(!name.contains(['"', '\'']));
        assert!(
            name::parse(&name)
                .is_none_or(|again| again.split(',').count() == name.split(',').count())
        );
    }
}

fn signature() -> Vec<u8> {
    FIXTURE
        .peer
        .usual()
        .sign(OCTETS, Hashes::read(&Hashes::announcement()))
        .unwrap()
}

pub fn run(data: &[u8]) {
    static SIGNED: LazyLock<(Certificate, Vec<u8>)> =
        LazyLock::new(|| (FIXTURE.peer.certificate(), signature()));
    let Some((use_as, data)) = data.split_first() else {
        return;
    };
    match use_as % 6 {
        0 => as_chain(data),
        1 => as_name(data),
        2 => {
            let (certificate, real) = &*SIGNED;
            assert!(
                certificate.verify(OCTETS, data).is_err()
                    || data.ends_with(&real[real.len() - 64..])
            );
        }
        3 => drop(
            Authorities::new(vec![ROOT.certificate()])
                .unwrap()
                .with_lists(&[data]),
        ),
        4 => drop(SigningKey::from_der(data)),
        _ => drop(blocks(
            data,
            &[SectionKind::Certificate, SectionKind::PrivateKey],
        )),
    }
}

pub fn seeds() -> Vec<Vec<u8>> {
    let Fixture { ca, peer, .. } = &*FIXTURE;
    let kinds = [&rcgen::PKCS_RSA_SHA256, &rcgen::PKCS_ECDSA_P256_SHA256];
    let others = kinds.map(|it| {
        ROOT.issue_ca("another").issue(
            "other",
            rcgen::KeyPair::generate_for(it).unwrap(),
            pki::as_node(3),
        )
    });
    let mut seeds = vec![
        (0, ca.chain[0].clone()),
        (
            1,
            b"C=CH, O=\"Example, Inc.\", CN=gateway-*, 1.2.3.4=a\\2cb".into(),
        ),
        (1, b"/O=Example/emailAddress=ike@example.com".into()),
        (3, ca.revoke(&[peer])),
    ];
    for holder in others.iter().chain([peer]) {
        let auth = holder
            .usual()
            .sign(OCTETS, Hashes::read(&Hashes::announcement()));
        seeds.extend([
            (0, holder.chain[0].clone()),
            (1, holder.certificate().subject_der),
            (2, auth.unwrap()),
            (4, holder.key.serialize_der()),
            (5, holder.key.serialize_pem().into()),
        ]);
    }
    (seeds
        .into_iter()
        .map(|(use_as, data)| [vec![use_as], data].concat()))
    .collect()
}
