#![allow(clippy::unwrap_used, clippy::indexing_slicing)]

use std::fs;
use std::time::Duration;

use super::*;
use crate::crypto::{Cipher, Group, Integrity, Prf};

const OFFICE: &str = r#"[tunnels.office]
peer = "203.0.113.7"
local_subnets = ["10.1.0.0/24"]
remote_subnets = ["10.2.0.0/24"]
psk_file = "office.psk"
"#;

fn one(text: &str) -> Tunnel {
    parse(text.as_bytes()).unwrap().remove(0)
}

fn mistake(text: &str) -> String {
    parse(text.as_bytes()).unwrap_err().to_string()
}

#[test]
fn a_file_as_people_save_it_reads_like_a_clean_one() {
    for text in [
        format!("\u{feff}{}", OFFICE.replace('\n', "\r\n")),
        OFFICE
            .replace("tunnels", "Tunnels")
            .replace("local_subnets", "LOCAL-SUBNETS"),
        OFFICE.replace("[\"", "\" ").replace("\"]", "\" # one"),
    ] {
        assert_eq!(one(&text), one(OFFICE), "{text}");
    }
}

#[test]
fn lists_pair_up_within_each_family() {
    let text = OFFICE
        .replace("10.1.0.0/24", "10.1.0.0/24, fd01::/64")
        .replace("10.2.0.0/24", "fd02::/64\", \"10.2.0.0/24\", \"10.3.0.1");
    let pairs: Vec<_> = (one(&text).connections.iter())
        .map(|it| format!("{} {}", it.name, it.subnets))
        .collect();
    let expected = [
        "office/1-2 10.1.0.0/24 <-> 10.2.0.0/24",
        "office/1-3 10.1.0.0/24 <-> 10.3.0.1/32",
        "office/2-1 fd01::/64 <-> fd02::/64",
    ];
    assert_eq!(pairs, expected);
}

#[test]
fn a_named_peer_is_its_own_id_and_any_peer_is_waited_for() {
    let named = one(&OFFICE.replace("203.0.113.7", "GW.example.com"));
    assert_eq!(named.peer.remote_id.to_string(), "@gw.example.com");
    assert!(named.initiate);
    let any = OFFICE.replace("203.0.113.7", "any");
    assert!(mistake(&any).starts_with("line 1: remote_id:"));
    assert!(!one(&(any + "remote_id = 'branch'")).initiate);
}

#[test]
fn proposals_and_times_have_the_usual_spelling() {
    let tunnel = one(&format!(
        "{OFFICE}ike_proposals = 'aes128-sha384-modp3072, AES256GCM16-sha512-x25519'
         esp_proposals = 'aes256gcm16-ecp256-none-noesn'
         ike_lifetime = '1H 30M'\nesp_lifetime = 3_600"
    ));
    let (ike, child) = (&tunnel.connections[0].ike, &tunnel.connections[0].child);
    assert_eq!(ike.proposals[0].integrities, [Integrity::Sha384]);
    assert_eq!(ike.proposals[0].prfs, [Prf::Sha384]);
    assert_eq!(ike.proposals[1].ciphers, [Cipher::Aes256Gcm]);
    assert_eq!(ike.proposals[1].integrities, []);
    assert_eq!(ike.proposals[1].prfs, [Prf::Sha512]);
    assert_eq!(ike.proposals[1].groups, [Group::Curve25519]);
    assert_eq!(child.proposals[0].groups, [Some(Group::Ecp256), None]);
    assert_eq!(child.proposals[0].esn, [false]);
    assert_eq!(ike.lifetime, Duration::from_secs(5400));
    assert_eq!(child.lifetime, Duration::from_secs(3600));
}

#[test]
fn a_mistake_is_named_with_its_line() {
    for (extra, expected) in [
        ("dpd_dealy = 5", "did you mean `dpd_delay`?"),
        ("leftid = 'a'", "did you mean `local_id`?"),
        ("psk = 'hunter2'", "did you mean `psk_file`?"),
        ("local_id = 'a b'", "local_id: an ID is"),
        ("local_address = 'fd00::1'", "another IP version"),
        ("local_port = 70000", "is not a port"),
        ("dpd_delay = 0", "is not a time from 1s to 1d"),
        ("ike_proposals = '3des-sha1'", "no algorithm \"3des\""),
        ("ike_proposals = []", "the list is empty"),
        ("esp_proposals = 'aes256-aes256gcm16'", "separate proposals"),
        ("initiate = 1", "is not true or false"),
        ("peer = 'twice'", "duplicate key"),
        ("[tunnel.b]", "[tunnels.NAME]"),
        ("[tunnels.'a\"b']", "no control character"),
    ] {
        let found = mistake(&format!("{OFFICE}{extra}\n"));
        assert!(
            found.starts_with("line 6: ") && found.contains(expected),
            "{found}"
        );
        assert!(!found.contains("hunter2"));
    }
    for (from, to, expected) in [
        ("203.0.113.7", "203.0.113.256", "line 2: peer:"),
        ("203.0.113.7", "any.", "line 2: peer:"),
        ("peer = ", "peer =\u{a0}", "U+00A0"),
        ("office.psk", "", "line 5: psk_file: the path is empty"),
        (
            "10.1.0.0/24",
            "10.1.0.5/24",
            "write 10.1.0.0/24 or 10.1.0.5/32",
        ),
        ("10.1.0.0/24", "010.1.0.0/24", "line 3: local_subnets:"),
        ("10.1.0.0/24", "fd01::/64", "no IPv4 subnet"),
    ] {
        let found = mistake(&OFFICE.replace(from, to));
        assert!(found.contains(expected), "{found}");
    }
}

#[test]
fn tunnels_that_contradict_each_other_are_refused() {
    let second = OFFICE.replace("office]", "b]");
    assert!(mistake(&format!("{OFFICE}{second}")).contains("already in tunnel \"office\""));
    let second = second.replace("10.2.", "10.3.");
    assert!(mistake(&format!("{OFFICE}{second}dpd_delay = 5")).contains("share an IKE SA"));
}

#[test]
fn too_many_pairs_are_refused_before_they_are_made() {
    let many: Vec<_> = (0..50_000).map(|n| format!("fd00::{n:x}")).collect();
    let text =
        (OFFICE.replace("10.1.0.0/24", &many.join(","))).replace("10.2.0.0/24", &many.join(","));
    assert!(mistake(&text).contains("more than 65,536 pairs"));
}

#[test]
fn the_key_file_is_found_beside_the_configuration_and_trimmed() {
    let folder = tempfile::tempdir().unwrap();
    let (path, psk) = (
        folder.path().join("ikeep.toml"),
        folder.path().join("office.psk"),
    );
    fs::write(&path, OFFICE).unwrap();
    assert_eq!(load(&path).unwrap_err().line, Some(5));
    fs::write(&psk, "\u{feff}the key\r\n\r\n").unwrap();
    assert!(
        load(&path)
            .unwrap()
            .keys
            .values()
            .all(|key| key.matches(b"the key"))
    );
    fs::write(&psk, "two\nlines\n").unwrap();
    assert_eq!(load(&path).unwrap_err().line, Some(5));
    fs::write(&path, "").unwrap();
    assert!(load(&path).unwrap_err().message.contains("empty"));
}
