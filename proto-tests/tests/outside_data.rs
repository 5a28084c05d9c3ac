//! Vectors and captures made by others, from the folder that `IKEEP_TEST_DATA` names.

use std::collections::BTreeMap;
use std::path::Path;
use std::{env, fs};

use etherparse::{SlicedPacket, TransportSlice};
use ikeep::crypto::{Pair, Prf, Secret};
use ikeep::wire::{Datagram, Message, Payload};
use pcap_file::pcap::PcapReader;
use pcap_file::pcapng::PcapNgReader;

fn read(name: &str) -> Vec<u8> {
    let folder = env::var_os("IKEEP_TEST_DATA").expect("IKEEP_TEST_DATA names the data's folder");
    fs::read(Path::new(&folder).join(name)).unwrap_or_else(|error| panic!("{name}: {error}"))
}

fn check_derivations(prf: Prf, case: &BTreeMap<&str, Vec<u8>>) {
    let secret = |name| Secret::from(case[name].as_slice());
    let check = |name, derived: Secret| assert_eq!(derived.expose(), case[name], "{prf} {name}");
    let spi = |name| u64::from_be_bytes(case[name].as_slice().try_into().unwrap());
    let nonces = Pair::from_ours(true, case["Ni"].as_slice(), case["Nr"].as_slice());
    let spis = Pair::from_ours(true, spi("SPIi"), spi("SPIr"));
    let (sk_d, fresh) = (case["DKM"][..prf.output_len()].into(), secret("g^ir (new)"));

    check("SKEYSEED", prf.skeyseed(&nonces, &secret("g^ir")));
    check(
        "DKM",
        prf.ike_material(&secret("SKEYSEED"), &nonces, &spis, case["DKM"].len()),
    );
    for (name, shared) in [("DKM(Child SA)", None), ("DKM(Child SA D-H)", Some(&fresh))] {
        check(
            name,
            prf.child_material(&sk_d, &nonces, shared.cloned().as_slice(), case[name].len()),
        );
    }
    check(
        "SKEYSEED(Rekey)",
        prf.rekeyed_skeyseed(&sk_d, &nonces, &[fresh]),
    );
}

#[test]
#[ignore = "needs IKEEP_TEST_DATA"]
fn key_derivation_matches_nist() {
    let text = String::from_utf8(read("nist-ikev2-kdf.fax")).unwrap();
    let (mut prf, mut case, mut checked) = (None, BTreeMap::new(), 0);
    for line in text.lines().map(str::trim) {
        match (line, line.split_once(" = ")) {
            ("[SHA-1]", _) => prf = None,
            ("[SHA-256]", _) => prf = Some(Prf::Sha256),
            ("[SHA-384]", _) => prf = Some(Prf::Sha384),
            ("[SHA-512]", _) => prf = Some(Prf::Sha512),
            (_, Some((name, value))) if name != "COUNT" && !name.starts_with(['[', '#']) => {
                case.insert(name, hex::decode(value).unwrap());
                if let (Some(prf), "SKEYSEED(Rekey)") = (prf, name) {
                    check_derivations(prf, &std::mem::take(&mut case));
                    checked += 1;
                }
            }
            _ => {}
        }
    }
    assert_eq!(checked, 600);
}

/// Exchange type, flags, message ID and payloads, in the numbers that tshark 4.0 shows. An SA
/// payload is followed by each proposal's count of transforms, and a notification by its type.
fn summary(packet: SlicedPacket<'_>) -> String {
    let Some(TransportSlice::Udp(udp)) = packet.transport else {
        panic!("the captures hold only UDP");
    };
    let bytes = match Datagram::classify(udp.destination_port(), udp.payload()) {
        Datagram::Ike(bytes) => bytes,
        other => return format!("{other:?}"),
    };
    let Message { header, payloads } = Message::parse(bytes).unwrap();
    let flags = u8::from(header.from_initiator) * 0x08 + u8::from(header.response) * 0x20;
    let mut text = format!("{} {flags:02x} {}:", header.exchange.0, header.id.0);
    for payload in payloads {
        text += &format!(" {}", payload.kind());
        match payload {
            Payload::Sa(proposals) => {
                text.extend(
                    proposals
                        .iter()
                        .map(|it| format!("/{}", it.transforms.len())),
                );
            }
            Payload::Notify(notify) => text += &format!("/{}", notify.kind.0),
            _ => {}
        }
    }
    text
}

#[test]
#[ignore = "needs IKEEP_TEST_DATA"]
fn a_capture_with_a_cookie_round_parses_as_in_tshark() {
    const LOOPBACK_HEADER: usize = 4;
    let file = read("ikev2four.pcap");
    let mut reader = PcapReader::new(file.as_slice()).unwrap();
    let mut found = Vec::new();
    while let Some(packet) = reader.next_packet() {
        let frame = packet.unwrap().into_data();
        found.push(summary(
            SlicedPacket::from_ip(&frame[LOOPBACK_HEADER..]).unwrap(),
        ));
    }
    let expected = [
        "34 08 0: 33/12 34 40 41/16388 41/16389",
        "34 20 0: 41/16390",
        "34 08 0: 41/16390 33/12 34 40 41/16388 41/16389",
        "34 20 0: 33/4 34 40 41/16388 41/16389",
        "35 08 1: 46",
        "35 20 1: 46",
        "36 08 2: 46",
        "36 08 3: 46",
        "36 20 2: 46",
        "36 20 3: 46",
        "36 08 4: 46",
        "36 08 5: 46",
        "36 20 4: 46",
        "36 20 5: 46",
        "36 08 6: 46",
        "36 08 7: 46",
        "36 20 6: 46",
        "36 20 7: 46",
        "36 08 8: 46",
        "36 20 8: 46",
        "37 08 0: 46",
    ];
    assert_eq!(found, expected);
}

#[test]
#[ignore = "needs IKEEP_TEST_DATA"]
fn a_capture_over_nat_t_parses_as_in_tshark() {
    let file = read("ikev2_nat_t.pcapng");
    let mut reader = PcapNgReader::new(file.as_slice()).unwrap();
    let mut found = Vec::new();
    while let Some(block) = reader.next_block() {
        if let Some(packet) = block.unwrap().0.into_enhanced_packet() {
            found.push(summary(SlicedPacket::from_ethernet(&packet.data).unwrap()));
        }
    }
    let session = |transforms| {
        let start = format!("33/{transforms} 34 40");
        let request = format!("34 08 0: {start} 43 43 43 43 41/16430 41/16406 41/16431");
        let response = format!("34 20 0: {start} 38 43 43 43 43 41/16430 41/16431 41/16404");
        let mut lines = vec![&*request, &*response, "35 08 1: 46", "35 20 1: 46"];
        lines.extend(["Esp"; 8]);
        lines.extend(["37 08 2: 46", "37 20 2: 46", "37 00 0: 46"]);
        lines.extend(["37 28 0: 46", "37 08 3: 46", "37 20 3: 46"]);
        lines.into_iter().map(String::from).collect::<Vec<_>>()
    };
    assert_eq!(found, [3, 4, 4].map(session).concat());
}

#[test]
#[ignore = "needs IKEEP_TEST_DATA"]
fn another_implementations_init_messages_encode_to_the_same_bytes() {
    for name in ["ike-sa-init-req.bin", "ike-sa-init-resp.bin"] {
        let bytes = read(name);
        assert_eq!(Message::parse(&bytes).unwrap().encode(), bytes, "{name}");
    }
}
