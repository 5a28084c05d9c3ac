//! The pure core at native speed: no socket, file or netlink.

use aws_lc_rs::agreement::{self, ECDH_P256, PrivateKey, UnparsedPublicKey};
use criterion::{BatchSize, Criterion};
use ikeep::crypto::{Group, IkeKeys, IkeSuite, Pair, Plaintext};
use ikeep::crypto::{Secret, nat_hash};
use ikeep::ike::{Command, Connection, Identity, Input, Time};
use ikeep::wire::{Message, NON_ESP_MARKER, Payload};
use proto_tests::bench::pure::{self, Core};
use proto_tests::lab::PSK;
use proto_tests::sim::{self, A, B, OneKey, Setup, pki};
use std::hint::black_box;
use std::time::Duration;

const PEERS: usize = 1000;
/// About the size of the payloads in an IKE_AUTH message.
const AUTH_BYTES: usize = 400;

/// Two engines with this many tunnels defined, each with an IKE SA of its own, without ML-KEM.
fn pair(count: usize) -> (Core, Core) {
    pair_as(&Setup::default().classic(), count)
}

fn pair_as(setup: &Setup, count: usize) -> (Core, Core) {
    let connection = |local, remote, index| -> Connection {
        let id = |node| Identity::Name(format!("node-{node}-{index}").into());
        let mut connection = setup.connection(local, remote, index);
        (connection.peer.local_id, connection.peer.remote_id) = (Some(id(local)), id(remote));
        connection
    };
    let core = |local, remote| Core::new(PSK, (0..count).map(|it| connection(local, remote, it)));
    (core(A, B), core(B, A))
}

fn handshake((near, far): &mut (Core, Core), index: usize) {
    near.command(Command::Initiate(sim::name(B, index)));
    near.converse(far);
    assert_eq!(near.kernel.sas.len(), 2 * (index + 1));
}

/// What both ends of a handshake have to compute, and nothing else.
fn bare_cryptography(suite: IkeSuite, init: &[u8], message: &Message) {
    let (prf, protection) = (suite.prf, suite.protection);
    assert_eq!(suite.group, Group::Ecp256);
    let keys = [(); 2].map(|()| PrivateKey::generate(&ECDH_P256).unwrap());
    let [one, other] = keys.each_ref().map(|it| it.compute_public_key().unwrap());
    let (psk, nonce) = (Secret::from(PSK.as_bytes()), &[1; 32][..]);
    let (nonces, spis) = (
        Pair::from_ours(true, nonce, nonce),
        Pair::from_ours(true, 1, 2),
    );
    for (key, public) in keys.iter().zip([other, one]) {
        let public = UnparsedPublicKey::new(&ECDH_P256, public);
        let shared = agreement::agree(key, public, (), |it| Ok(Secret::from(it))).unwrap();
        let ike = IkeKeys::derive(suite, &prf.skeyseed(&nonces, &shared), &nonces, &spis);
        for _ in 0..4 {
            black_box(nat_hash(&spis, (sim::address(A), 4500).into()));
        }
        for sk_p in [&ike.sk_p.initiator, &ike.sk_p.responder] {
            black_box(prf.psk_auth(
                &psk,
                &prf.signed_octets(init, nonce, sk_p, b"node-0-0", &[]),
            ));
        }
        black_box(prf.child_keys(protection, &ike.sk_d, &nonces, &[]));
        let plain = Plaintext {
            first: 0,
            fragment: None,
            bytes: vec![0; AUTH_BYTES],
        };
        let traffic = &ike.traffic.initiator;
        let sealed = protection.seal(traffic, &[0; 8], message.header, &plain);
        let sealed = sealed.unwrap();
        let [Payload::Encrypted(payload)] = &Message::parse(&sealed).unwrap().payloads[..] else {
            panic!("a sealed message has one payload");
        };
        black_box(protection.open(traffic, &sealed, payload).unwrap());
    }
}

fn main() {
    let mut criterion = Criterion::default()
        .warm_up_time(Duration::from_millis(500))
        .measurement_time(Duration::from_secs(2))
        .sample_size(40)
        .nresamples(2000)
        .configure_from_args();

    let mut many = pair(PEERS);
    (0..PEERS).for_each(|index| handshake(&mut many, index));
    let (core, _) = many;
    let suite = core.engine.status(Time(1)).next().unwrap().children[0].ike_suite;

    let (mut near, _) = pair(1);
    near.command(Command::Initiate(sim::name(B, 0)));
    let init = &near.sent[0].1[NON_ESP_MARKER.len()..];
    let message = Message::parse(init).unwrap();
    criterion.bench_function("Parse an IKE_SA_INIT request", |b| {
        b.iter(|| Message::parse(black_box(init)));
    });
    criterion.bench_function("Handshake with its saves (both ends)", |b| {
        b.iter_batched_ref(|| pair(1), |it| handshake(it, 0), BatchSize::PerIteration);
    });
    criterion.bench_function("Bare cryptography of it", |b| {
        b.iter(|| bare_cryptography(suite, init, &message));
    });

    criterion.bench_function("The same handshake with ML-KEM-768", |b| {
        b.iter_batched_ref(
            || pair_as(&Setup::default(), 1),
            |it| handshake(it, 0),
            BatchSize::PerIteration,
        );
    });
    for (name, kind) in [
        ("RSA-2048", &rcgen::PKCS_RSA_SHA256),
        ("P-256", &rcgen::PKCS_ECDSA_P256_SHA256),
    ] {
        let key = || rcgen::KeyPair::generate_for(kind).unwrap();
        let root = pki::Holder::root("root", key());
        let credentials = [A, B].map(|node| {
            let id = rcgen::SanType::DnsName(format!("node-{node}-0").try_into().unwrap());
            let own = root.issue("gateway", key(), |it| it.subject_alt_names.push(id));
            own.credentials(pki::trust(&[&root], &[], &[]))
        });
        let certified = || {
            let mut pair = pair_as(&Setup::default().classic().certified(), 1);
            for (core, credentials) in [&mut pair.0, &mut pair.1]
                .into_iter()
                .zip(credentials.clone())
            {
                core.input(Input::WallClock(pki::wall_time(Time(1))));
                core.input(Input::Keys(Box::new(OneKey(None, Some(credentials)))));
            }
            pair
        };
        criterion.bench_function(&format!("The same with certificates of {name}"), |b| {
            b.iter_batched_ref(certified, |it| handshake(it, 0), BatchSize::PerIteration);
        });
    }

    criterion.bench_function("Save 1,000 peers", |b| {
        b.iter(|| core.engine.snapshot().map(black_box).for_each(drop));
    });
    criterion.bench_function("Resume 1,000 peers", |b| {
        b.iter_batched(
            || (core.store.journals(), core.kernel.dump()),
            |(journals, kernel)| pure::resume(journals, kernel),
            BatchSize::PerIteration,
        );
    });
}
