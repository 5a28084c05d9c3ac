//! What the two ends of an exchange in group 19 have to compute, and nothing else.

use crate::lab::PSK;
use crate::sim::{self, A};
use aws_lc_rs::agreement::{self, ECDH_P256, PrivateKey};
use aws_lc_rs::kem::{DecapsulationKey, EncapsulationKey, ML_KEM_768};
use aws_lc_rs::signature::{UnparsedPublicKey, VerificationAlgorithm};
use ikeep::crypto::{IkeKeys, IkeSuite, Pair, Plaintext, SaKeys, Secret, nat_hash};
use ikeep::wire::{Exchange, Header, IkeSpi, Message, MessageId, Payload};
use std::hint::black_box;

/// About the size of the payloads in a message that makes an SA, and in a Delete.
pub const REQUEST_BYTES: usize = 400;
const DELETE_BYTES: usize = 12;
const NONCES: Pair<&[u8]> = Pair {
    initiator: &[1; 32],
    responder: &[2; 32],
};
const SPIS: Pair<u64> = Pair {
    initiator: 1,
    responder: 2,
};
const HEADER: Header = Header {
    initiator_spi: IkeSpi(SPIS.initiator),
    responder_spi: IkeSpi(SPIS.responder),
    exchange: Exchange::IKE_AUTH,
    from_initiator: true,
    response: false,
    id: MessageId(1),
};

/// The secret, as each end computes it.
fn key_exchange() -> [Secret; 2] {
    let keys = [(); 2].map(|()| PrivateKey::generate(&ECDH_P256).unwrap());
    [0, 1].map(|end| {
        let public = keys[1 - end].compute_public_key().unwrap();
        let public = agreement::UnparsedPublicKey::new(&ECDH_P256, public);
        agreement::agree(&keys[end], public, (), |it| Ok(Secret::from(it))).unwrap()
    })
}

fn seal_and_open(suite: IkeSuite, len: usize) {
    let keys = SaKeys {
        cipher: vec![1; suite.protection.cipher().key_len()].into(),
        integrity: Secret::default(),
    };
    let plain = Plaintext {
        first: 0,
        fragment: None,
        bytes: vec![0; len],
    };
    let sealed = suite
        .protection
        .seal(&keys, &[0; 8], HEADER, &plain)
        .unwrap();
    let [Payload::Encrypted(payload)] = &Message::parse(&sealed).unwrap().payloads[..] else {
        panic!("a sealed message has one payload");
    };
    black_box(suite.protection.open(&keys, &sealed, payload).unwrap());
}

/// The keys of the IKE SA that follows one whose `SK_d` is `shared` too.
fn next_keys(suite: IkeSuite, shared: Secret) -> IkeKeys {
    let shared = [shared];
    let seed = suite.prf.rekeyed_skeyseed(&shared[0], &NONCES, &shared);
    IkeKeys::derive(suite, &seed, &NONCES, &SPIS)
}

/// IKE_SA_INIT, whose messages are like `init`, and IKE_AUTH with a PSK.
pub fn handshake(suite: IkeSuite, init: &[u8]) {
    let (prf, psk) = (suite.prf, Secret::from(PSK.as_bytes()));
    for shared in key_exchange() {
        let ike = IkeKeys::derive(suite, &prf.skeyseed(&NONCES, &shared), &NONCES, &SPIS);
        for _ in 0..4 {
            black_box(nat_hash(&SPIS, (sim::address(A), 4500).into()));
        }
        for sk_p in [&ike.sk_p.initiator, &ike.sk_p.responder] {
            let octets = prf.signed_octets(init, NONCES.responder, sk_p, b"node-0-0", &[]);
            black_box(prf.psk_auth(&psk, &octets));
        }
        black_box(prf.child_keys(suite.protection, &ike.sk_d, &NONCES, &[]));
        seal_and_open(suite, REQUEST_BYTES);
    }
}

/// CREATE_CHILD_SA for the IKE SA or for a child, and the Delete of the old one.
pub fn rekey(suite: IkeSuite, ike: bool) {
    for shared in key_exchange() {
        match ike {
            true => drop(black_box(next_keys(suite, shared))),
            false => {
                let shared = [shared];
                black_box(
                    suite
                        .prf
                        .child_keys(suite.protection, &shared[0], &NONCES, &shared),
                );
            }
        }
        seal_and_open(suite, REQUEST_BYTES);
        seal_and_open(suite, DELETE_BYTES);
    }
}

/// What ML-KEM adds to a handshake: the exchange, its two messages, and the second derivation.
pub fn ml_kem(suite: IkeSuite) {
    let private = DecapsulationKey::generate(&ML_KEM_768).unwrap();
    let public = private.encapsulation_key().unwrap().key_bytes().unwrap();
    let peer = EncapsulationKey::new(&ML_KEM_768, public.as_ref()).unwrap();
    let (ciphertext, sent) = peer.encapsulate().unwrap();
    let received = private.decapsulate(ciphertext.as_ref().into()).unwrap();
    for (shared, share) in [(sent, public.as_ref()), (received, ciphertext.as_ref())] {
        let ike = next_keys(suite, shared.as_ref().into());
        seal_and_open(suite, share.len());
        for sk_p in [&ike.sk_p.initiator, &ike.sk_p.responder] {
            black_box(suite.prf.compute(sk_p.expose(), &[share]));
        }
    }
}

/// What certificates add: each end signs, and checks the other's signature and that of its CA.
pub fn signatures(
    key: &rcgen::KeyPair,
    algorithm: &'static dyn VerificationAlgorithm,
    octets: &[u8],
) {
    let public = UnparsedPublicKey::new(algorithm, key.public_key_raw());
    for _ in 0..2 {
        let signature = rcgen::SigningKey::sign(key, octets).unwrap();
        (0..2).for_each(|_| public.verify(octets, &signature).unwrap());
    }
}
