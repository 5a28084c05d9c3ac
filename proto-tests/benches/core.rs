//! The pure core at native speed: no socket, file or netlink.

use aws_lc_rs::signature::{self, VerificationAlgorithm};
use criterion::{BatchSize, Criterion};
use ikeep::ike::{Command, Connection, Identity, Input, Time};
use ikeep::wire::{Message, NON_ESP_MARKER};
use proto_tests::bench::bare;
use proto_tests::bench::pure::{self, Core};
use proto_tests::lab::PSK;
use proto_tests::sim::{self, A, B, OneKey, Setup, pki};
use std::hint::black_box;
use std::time::Duration;

const PEERS: usize = 1000;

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

/// Times the first handshake of two engines, and then its cryptography alone.
fn compare(
    criterion: &mut Criterion,
    kind: &str,
    engines: impl Fn() -> (Core, Core),
    cryptography: impl Fn(),
) {
    criterion.bench_function(&format!("Handshake with {kind}"), |b| {
        b.iter_batched_ref(&engines, |it| handshake(it, 0), BatchSize::PerIteration);
    });
    criterion.bench_function(&format!("Cryptography with {kind}"), |b| {
        b.iter(&cryptography)
    });
}

fn main() {
    let mut criterion = Criterion::default()
        .warm_up_time(Duration::from_millis(500))
        .measurement_time(Duration::from_secs(2))
        .sample_size(40)
        .nresamples(2000)
        .configure_from_args();

    let mut many = pair_as(&Setup::default(), PEERS);
    (0..PEERS).for_each(|index| handshake(&mut many, index));
    let (core, _) = many;
    let suite = core.engine.status(Time(1)).next().unwrap().children[0].ike_suite;

    let (mut near, _) = pair(1);
    near.command(Command::Initiate(sim::name(B, 0)));
    let init = &near.sent[0].1[NON_ESP_MARKER.len()..];
    criterion.bench_function("Parse an IKE_SA_INIT request", |b| {
        b.iter(|| Message::parse(black_box(init)));
    });
    let with_psk = || bare::handshake(suite, init);
    compare(&mut criterion, "a PSK", || pair(1), with_psk);
    compare(
        &mut criterion,
        "ML-KEM-768",
        || pair_as(&Setup::default(), 1),
        || {
            with_psk();
            bare::ml_kem(suite);
        },
    );
    let kinds: [(_, _, &dyn VerificationAlgorithm); _] = [
        (
            "RSA-2048",
            &rcgen::PKCS_RSA_SHA256,
            &signature::RSA_PKCS1_2048_8192_SHA256,
        ),
        (
            "ECDSA P-256",
            &rcgen::PKCS_ECDSA_P256_SHA256,
            &signature::ECDSA_P256_SHA256_ASN1,
        ),
    ];
    for (name, kind, verifier) in kinds {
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
        compare(&mut criterion, name, certified, || {
            with_psk();
            bare::signatures(&root.key, verifier, init);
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
