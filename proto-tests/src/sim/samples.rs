//! Well-formed values of every shape, for property tests and as the fuzzers' seeds.

use std::net::IpAddr;

use ikeep::crypto::{Algorithm, Cipher, Integrity, Protection, Random, SaKeys, Secret};
use ikeep::wire::*;

use super::Rng;

pub fn protections() -> Vec<Protection> {
    let integrities = || Integrity::ALL.iter().copied().map(Some).chain([None]);
    (Cipher::ALL.iter())
        .flat_map(|&cipher| integrities().filter_map(move |it| Protection::new(cipher, it)))
        .collect()
}

pub fn keys(protection: Protection, rng: &mut Rng) -> SaKeys {
    SaKeys {
        cipher: Secret::random(rng, protection.cipher().key_len()),
        integrity: Secret::random(rng, protection.integrity_key_len()),
    }
}

pub fn messages(count: u64) -> Vec<Message> {
    (0..count)
        .map(|seed| message(&mut Rng::new(seed)))
        .collect()
}

pub fn header(rng: &mut Rng) -> Header {
    Header {
        initiator_spi: IkeSpi(rng.u64()),
        responder_spi: IkeSpi(rng.u64()),
        exchange: Exchange(rng.within(33..39) as u8),
        from_initiator: rng.percent(50),
        response: rng.percent(50),
        id: MessageId(rng.u64() as u32),
    }
}

fn message(rng: &mut Rng) -> Message {
    let mut payloads = rng.list(8, payload);
    if rng.percent(25) {
        let total = rng.within(1..40);
        let fragment = Fragment {
            number: rng.within(1..total + 1) as u16,
            total: total as u16,
        };
        payloads.push(Payload::Encrypted(Encrypted {
            first: rng.u64() as u8,
            fragment: rng.percent(50).then_some(fragment),
            body: blob(rng),
        }));
    }
    Message {
        header: header(rng),
        payloads,
    }
}

fn blob(rng: &mut Rng) -> Vec<u8> {
    let len = rng.pick(&[0, 1, 4, 8, 16, 33]);
    rng.bytes(len)
}

/// Any payload but an encrypted one.
pub fn payload(rng: &mut Rng) -> Payload {
    let id = |rng: &mut Rng| Id {
        kind: rng.below(7) as u8,
        reserved: rng.array(),
        data: blob(rng),
    };
    match rng.below(15) {
        0 => Payload::Sa(rng.list(4, proposal)),
        1 => Payload::Ke(KeyShare {
            group: rng.below(32) as u16,
            public: blob(rng),
        }),
        2 => Payload::IdI(id(rng)),
        3 => Payload::IdR(id(rng)),
        4 => Payload::Auth(Auth {
            method: rng.below(4) as u8,
            data: blob(rng),
        }),
        5 => Payload::Nonce(blob(rng)),
        6 => Payload::Notify(Notify {
            kind: NotifyKind(rng.pick(&[0, 16384]) + rng.below(48) as u16),
            protocol: Protocol(rng.below(4) as u8),
            spi: blob(rng),
            data: blob(rng),
        }),
        7 => Payload::Delete(Delete {
            protocol: Protocol::IKE,
            spis: Vec::new(),
        }),
        8 => Payload::Delete(Delete {
            protocol: Protocol::ESP,
            spis: rng.list(4, |rng| EspSpi(rng.u64() as u32)),
        }),
        9 => Payload::Vendor(blob(rng)),
        10 => Payload::TsI(rng.list(4, selector)),
        11 => Payload::TsR(rng.list(4, selector)),
        12 => Payload::Cert(Cert::x509(&blob(rng))),
        13 => Payload::CertReq(Cert::x509(&blob(rng))),
        _ => Payload::Other {
            kind: rng.pick(&[1, 47, 48, 49, 200]),
            critical: rng.percent(50),
            body: blob(rng),
        },
    }
}

fn proposal(rng: &mut Rng) -> Proposal {
    let transform = |rng: &mut Rng| Transform {
        kind: TransformKind(rng.below(7) as u8),
        id: rng.below(32) as u16,
        attributes: rng.pick(&[
            Attributes::None,
            Attributes::KeyBits(256),
            Attributes::Other(vec![0, 9, 0, 1, 7]),
        ]),
    };
    Proposal {
        number: rng.below(4) as u8,
        protocol: Protocol(rng.below(4) as u8),
        spi: blob(rng),
        transforms: rng.list(6, transform),
    }
}

fn selector(rng: &mut Rng) -> TrafficSelector {
    let addresses = match rng.below(3) {
        0 => IpAddr::from(rng.array::<4>())..=IpAddr::from(rng.array::<4>()),
        1 => IpAddr::from(rng.array::<16>())..=IpAddr::from(rng.array::<16>()),
        _ => {
            return TrafficSelector::Other {
                lead: [10, 0],
                body: blob(rng),
            };
        }
    };
    TrafficSelector::Range {
        protocol: rng.pick(&[0, 6, 17]),
        ports: rng.u64() as u16..=rng.u64() as u16,
        addresses,
    }
}
