//! The pure core at native speed: no socket, file or netlink.

use aws_lc_rs::agreement::{self, ECDH_P256, PrivateKey, UnparsedPublicKey};
use aws_lc_rs::kem::{DecapsulationKey, EncapsulationKey, ML_KEM_768};
use aws_lc_rs::signature::{self, VerificationAlgorithm};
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
const NONCES: Pair<&[u8]> = Pair {
    initiator: &[1; 32],
    responder: &[2; 32],
};
const SPIS: Pair<u64> = Pair {
    initiator: 1,
    responder: 2,
};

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
    let psk = Secret::from(PSK.as_bytes());
    for (key, public) in keys.iter().zip([other, one]) {
        let public = UnparsedPublicKey::new(&ECDH_P256, public);
        let shared = agreement::agree(key, public, (), |it| Ok(Secret::from(it))).unwrap();
        let ike = IkeKeys::derive(suite, &prf.skeyseed(&NONCES, &shared), &NONCES, &SPIS);
        for _ in 0..4 {
            black_box(nat_hash(&SPIS, (sim::address(A), 4500).into()));
        }
        for sk_p in [&ike.sk_p.initiator, &ike.sk_p.responder] {
            black_box(prf.psk_auth(
                &psk,
                &prf.signed_octets(init, NONCES.responder, sk_p, b"node-0-0", &[]),
            ));
        }
        black_box(prf.child_keys(protection, &ike.sk_d, &NONCES, &[]));
        seal_and_open(suite, &ike, message, AUTH_BYTES);
    }
}

fn seal_and_open(suite: IkeSuite, ike: &IkeKeys, message: &Message, len: usize) {
    let protection = suite.protection;
    let plain = Plaintext {
        first: 0,
        fragment: None,
        bytes: vec![0; len],
    };
    let traffic = &ike.traffic.initiator;
    let sealed = protection.seal(traffic, &[0; 8], message.header, &plain);
    let sealed = sealed.unwrap();
    let [Payload::Encrypted(payload)] = &Message::parse(&sealed).unwrap().payloads[..] else {
        panic!("a sealed message has one payload");
    };
    black_box(protection.open(traffic, &sealed, payload).unwrap());
}

/// What ML-KEM adds at both ends: the exchange, its two messages, and the second derivation.
fn bare_ml_kem(suite: IkeSuite, message: &Message) {
    let private = DecapsulationKey::generate(&ML_KEM_768).unwrap();
    let public = private.encapsulation_key().unwrap().key_bytes().unwrap();
    let peer = EncapsulationKey::new(&ML_KEM_768, public.as_ref()).unwrap();
    let (ciphertext, sent) = peer.encapsulate().unwrap();
    let received = private.decapsulate(ciphertext.as_ref().into()).unwrap();
    for (shared, share) in [(sent, public.as_ref()), (received, ciphertext.as_ref())] {
        let shared = [Secret::from(shared.as_ref())];
        let seed = suite.prf.rekeyed_skeyseed(&shared[0], &NONCES, &shared);
        let ike = IkeKeys::derive(suite, &seed, &NONCES, &SPIS);
        seal_and_open(suite, &ike, message, share.len());
        for sk_p in [&ike.sk_p.initiator, &ike.sk_p.responder] {
            black_box(suite.prf.compute(sk_p.expose(), &[share]));
        }
    }
}

/// What certificates add: each end signs, and checks the other's signature and that of its CA.
fn bare_signatures(
    key: &rcgen::KeyPair,
    algorithm: &'static dyn VerificationAlgorithm,
    octets: &[u8],
) {
    let public = signature::UnparsedPublicKey::new(algorithm, key.public_key_raw());
    for _ in 0..2 {
        let signature = rcgen::SigningKey::sign(key, octets).unwrap();
        (0..2).for_each(|_| public.verify(octets, &signature).unwrap());
    }
}

/// Times the first handshake of two engines, and then its cryptography alone.
fn compare(
    criterion: &mut Criterion,
    kind: &str,
    engines: impl Fn() -> (Core, Core),
    bare: impl Fn(),
) {
    criterion.bench_function(&format!("Handshake with {kind}"), |b| {
        b.iter_batched_ref(&engines, |it| handshake(it, 0), BatchSize::PerIteration);
    });
    criterion.bench_function(&format!("Cryptography with {kind}"), |b| b.iter(&bare));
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
    let message = Message::parse(init).unwrap();
    criterion.bench_function("Parse an IKE_SA_INIT request", |b| {
        b.iter(|| Message::parse(black_box(init)));
    });
    let with_psk = || bare_cryptography(suite, init, &message);
    compare(&mut criterion, "a PSK", || pair(1), with_psk);
    compare(
        &mut criterion,
        "ML-KEM-768",
        || pair_as(&Setup::default(), 1),
        || {
            with_psk();
            bare_ml_kem(suite, &message);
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
            bare_signatures(&root.key, verifier, init);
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
