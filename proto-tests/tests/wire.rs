//! The message parser and encoder, on seeded messages of every shape.

use ikeep::wire::*;
use proto_tests::sim::peer::{esp_proposal, plaintext};
use proto_tests::sim::{Rng, samples};

fn parse(payloads: Vec<Payload>) -> Result<usize, ParseError> {
    let plain = plaintext(&payloads);
    parse_payloads(plain.first, &plain.bytes).map(|parsed| parsed.len())
}

/// A payload of a known type, with any body.
fn raw(kind: u8, body: &[u8]) -> Vec<Payload> {
    vec![Payload::Other {
        kind,
        critical: false,
        body: body.to_vec(),
    }]
}

#[test]
fn every_message_survives_a_round_trip() {
    for message in samples::messages(2000) {
        assert_eq!(Message::parse(&message.encode()), Ok(message));
    }
}

#[test]
fn a_message_cut_anywhere_is_refused_even_if_its_length_field_agrees() {
    for message in samples::messages(100) {
        let whole = message.encode();
        for len in 0..whole.len() {
            let mut cut = whole[..len].to_vec();
            assert!(Message::parse(&cut).is_err());
            if let Some(field) = cut.get_mut(HEADER_LEN - 4..HEADER_LEN) {
                field.copy_from_slice(&(len as u32).to_be_bytes());
                assert!(Message::parse(&cut).is_err(), "{message:?} cut to {len}");
            }
        }
    }
}

#[test]
fn a_damaged_message_is_refused_or_keeps_one_meaning() {
    let mut rng = Rng::new(1);
    for message in samples::messages(100) {
        let whole = message.encode();
        for at in 0..whole.len() {
            let mut damaged = whole.clone();
            damaged[at] ^= 1 << rng.below(8);
            if let Ok(parsed) = Message::parse(&damaged) {
                assert_eq!(Message::parse(&parsed.encode()), Ok(parsed));
            }
        }
    }
}

#[test]
fn lists_are_taken_up_to_their_limits_and_no_further() {
    type Build = fn(usize) -> Vec<Payload>;
    let lists: [(&str, usize, Build); 2] = [
        ("payloads", MAX_PAYLOADS, |n| {
            vec![Payload::Vendor(vec![]); n]
        }),
        ("proposals", MAX_PROPOSALS, |n| {
            vec![Payload::Sa(vec![esp_proposal(EspSpi(256)); n])]
        }),
    ];
    for (name, limit, build) in lists {
        assert!(parse(build(limit)).is_ok(), "{name}");
        assert_eq!(parse(build(limit + 1)), Err(ParseError::TooMany(name)));
    }
}

#[test]
fn counts_and_sizes_must_agree_with_the_bytes() {
    let bad: [(u8, &[u8]); 7] = [
        (42, &[3, 4, 0, 2, 1, 2, 3, 4]),
        (42, &[3, 8, 0, 1, 1, 2, 3, 4, 5, 6, 7, 8]),
        (41, &[3, 4, 0, 1, 1, 2]),
        (33, &[0, 0, 0, 3]),
        (44, &[1, 0, 0, 0, 7, 0, 0, 8, 0, 0, 0, 0]),
        (53, &[0, 0, 0, 1]),
        (53, &[0, 3, 0, 2]),
    ];
    for (kind, body) in bad {
        assert!(parse(raw(kind, body)).is_err(), "{kind}: {body:?}");
    }
}

#[test]
fn only_the_major_version_matters() {
    let mut bytes = samples::messages(1)[0].encode();
    bytes[17] = 0x2f;
    assert!(Message::parse(&bytes).is_ok());
    bytes[17] = 0x10;
    assert!(matches!(
        Message::parse(&bytes),
        Err(ParseError::Version(1, _))
    ));
}

#[test]
fn the_critical_bit_counts_only_on_unknown_types() {
    for (kind, refused) in [(37, false), (48, false), (49, true), (200, true)] {
        let payload = Payload::Other {
            kind,
            critical: true,
            body: vec![],
        };
        assert_eq!(payload.is_unsupported_critical(), refused, "{kind}");
    }
}

#[test]
fn ike_is_told_from_esp_and_keepalives_on_every_port_but_500() {
    for port in [IKE_PORT, NAT_T_PORT, 4501] {
        let datagram = Datagram::frame(port, b"message");
        assert_eq!(
            Datagram::classify(port, &datagram),
            Datagram::Ike(b"message")
        );
    }
    assert_eq!(Datagram::frame(IKE_PORT, b"message"), b"message");
    assert_eq!(Datagram::classify(4501, &KEEPALIVE), Datagram::Keepalive);
    assert_eq!(Datagram::classify(4501, &[0, 0, 1, 0, 9]), Datagram::Esp);
}
