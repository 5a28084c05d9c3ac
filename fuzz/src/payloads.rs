//! What an encrypted payload holds. The first byte picks the protection, the second is the type of
//! the first payload.

use ikeep::crypto::{Ivs, Plaintext};
use ikeep::ike::Identity;
use ikeep::wire::{Encrypted, Message, Payload, encode_payloads, parse_payloads};
use proto_tests::sim::{Rng, samples};

pub fn run(data: &[u8]) {
    let [choice, first, bytes @ ..] = data else {
        return;
    };
    let mut rng = Rng::new(0);
    let protections = samples::protections();
    let protection = protections[usize::from(*choice) % protections.len()];
    let keys = samples::keys(protection, &mut rng);
    let plain = Plaintext {
        first: *first,
        fragment: None,
        bytes: bytes.to_vec(),
    };

    let forged = Encrypted {
        first: *first,
        fragment: None,
        body: bytes.to_vec(),
    };
    assert_eq!(protection.open(&keys, data, &forged), None);

    let iv = Ivs::new(&mut rng).next(protection, &mut rng);
    let sealed = protection.seal(&keys, &iv, samples::header(&mut rng), &plain);
    let sealed = sealed.expect("the keys fit the protection");
    let outer = Message::parse(&sealed).expect("a sealed message parses");
    let [Payload::Encrypted(encrypted)] = outer.payloads.as_slice() else {
        panic!("a sealed message has one encrypted payload");
    };
    assert_eq!(protection.open(&keys, &sealed, encrypted), Some(plain));

    let Ok(payloads) = parse_payloads(*first, bytes) else {
        return;
    };
    for payload in &payloads {
        if let Payload::IdI(id) | Payload::IdR(id) = payload
            && let Some(identity) = Identity::from_wire(id)
        {
            assert!(identity.to_string().bytes().all(|b| b.is_ascii_graphic()));
            assert_eq!(Identity::from_wire(&identity.to_wire()), Some(identity));
        }
    }
    let mut encoded = Vec::new();
    let first = encode_payloads(&payloads, &mut encoded);
    assert_eq!(parse_payloads(first, &encoded), Ok(payloads));
}

pub fn seeds() -> Vec<Vec<u8>> {
    let seed = |(message, choice): (Message, u8)| {
        let mut bytes = Vec::new();
        let first = encode_payloads(&message.payloads, &mut bytes);
        [&[choice, first], bytes.as_slice()].concat()
    };
    (samples::messages(64).into_iter().zip(0..))
        .map(seed)
        .collect()
}
