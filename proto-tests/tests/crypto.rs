//! Every group and every protection, on seeded keys.

use std::collections::BTreeSet;

use ikeep::crypto::*;
use ikeep::wire::{Fragment, Message, Payload};
use proto_tests::sim::{Rng, samples};

fn open(protection: Protection, keys: &SaKeys, bytes: &[u8]) -> Option<Plaintext> {
    match Message::parse(bytes).ok()?.payloads.last()? {
        Payload::Encrypted(encrypted) => protection.open(keys, bytes, encrypted),
        _ => None,
    }
}

fn seal(protection: Protection, keys: &SaKeys, len: usize, rng: &mut Rng) -> (Plaintext, Vec<u8>) {
    let fragment = Fragment {
        number: 2,
        total: 3,
    };
    let plain = Plaintext {
        first: 41,
        fragment: (len % 2 == 1).then_some(fragment),
        bytes: rng.bytes(len),
    };
    let iv = Ivs::new(rng).next(protection, rng);
    let sealed = protection.seal(keys, &iv, samples::header(rng), &plain);
    (plain, sealed.unwrap())
}

#[test]
fn both_ends_of_every_group_agree_on_values_of_the_standard_length() {
    let lengths = [
        (14, 256, 256),
        (15, 384, 384),
        (16, 512, 512),
        (19, 64, 32),
        (20, 96, 48),
        (21, 132, 66),
        (31, 32, 32),
    ];
    assert_eq!(lengths.len(), Group::ALL.len());
    let mut rng = Rng::new(1);
    for (id, public_len, shared_len) in lengths {
        let group = Group::from_id(id).unwrap();
        let [ours, key] = [(); 2].map(|()| PrivateKey::generate(group, &mut rng));
        let peer = ours.public().unwrap();
        let Agreed { public, shared } = Agreement { key, peer }.run().unwrap();
        assert_eq!(
            (public.len(), shared.expose().len()),
            (public_len, shared_len)
        );
        assert_ne!(shared.expose(), public);
        assert_eq!(ours.agree(&public), Some(shared), "{group}");
    }
}

#[test]
fn every_group_refuses_bad_public_values() {
    let mut rng = Rng::new(2);
    for &group in Group::ALL {
        let key = PrivateKey::generate(group, &mut rng);
        let good = key.public().unwrap();
        let mut one = vec![0; good.len()];
        one[if group == Group::Curve25519 {
            0
        } else {
            good.len() - 1
        }] = 1;
        let mut bad = vec![
            vec![],
            good[1..].into(),
            [&good[..], &[0]].concat(),
            vec![0; good.len()],
            one,
        ];
        if group != Group::Curve25519 {
            bad.push(vec![0xff; good.len()]);
        }
        if matches!(group, Group::Ecp256 | Group::Ecp384 | Group::Ecp521) {
            let mut off_the_curve = good.clone();
            off_the_curve[good.len() - 1] ^= 1;
            bad.push(off_the_curve);
        }
        for value in bad {
            assert_eq!(key.agree(&value), None, "{group} took {value:x?}");
        }
    }
}

#[test]
fn every_protection_opens_what_it_sealed_within_the_stated_overhead() {
    let mut rng = Rng::new(3);
    assert_eq!(samples::protections().len(), 9);
    for protection in samples::protections() {
        let keys = samples::keys(protection, &mut rng);
        for len in (0..34).chain([1400]) {
            let (plain, sealed) = seal(protection, &keys, len, &mut rng);
            let headers = 28 + 4 + 4;
            assert!(sealed.len() <= headers + len + MAX_OVERHEAD);
            assert!(len < 8 || !sealed.windows(8).any(|it| it == &plain.bytes[..8]));
            assert_eq!(
                open(protection, &keys, &sealed),
                Some(plain),
                "{protection}"
            );
        }
    }
}

#[test]
fn every_protection_refuses_a_flipped_bit_and_another_key() {
    let mut rng = Rng::new(4);
    for protection in samples::protections() {
        let [keys, other] = [(); 2].map(|()| samples::keys(protection, &mut rng));
        let (_, sealed) = seal(protection, &keys, 21, &mut rng);
        assert_eq!(open(protection, &other, &sealed), None);
        for bit in 0..sealed.len() * 8 {
            let mut damaged = sealed.clone();
            damaged[bit / 8] ^= 1 << (bit % 8);
            assert_eq!(
                open(protection, &keys, &damaged),
                None,
                "{protection}, bit {bit}"
            );
        }
    }
}

#[test]
fn ivs_repeat_neither_in_a_process_nor_across_processes() {
    let mut rng = Rng::new(5);
    for protection in samples::protections() {
        let mut seen = BTreeSet::new();
        for _ in 0..20 {
            let mut ivs = Ivs::new(&mut rng);
            assert!((0..20).all(|_| seen.insert(ivs.next(protection, &mut rng))));
        }
    }
}

#[test]
fn keys_print_nothing() {
    let mut rng = Rng::new(6);
    let keys = samples::keys(samples::protections()[0], &mut rng);
    let private = PrivateKey::generate(Group::Ecp256, &mut rng);
    let printed = format!("{keys:?} {private:?}").replace("Ecp256", "");
    assert!(!printed.contains(|c: char| c.is_ascii_digit()), "{printed}");
}
