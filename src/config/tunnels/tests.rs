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

/// Loads the text from a folder that also has a good key in office.psk.
fn read(text: impl AsRef<[u8]>) -> Config {
    let folder = tempfile::tempdir().unwrap();
    fs::write(
        folder.path().join("office.psk"),
        "\u{feff}a key of some length\r\n\r\n",
    )
    .unwrap();
    fs::write(folder.path().join("two-lines.psk"), "two\nlines\n").unwrap();
    fs::write(folder.path().join("ikeep.toml"), text).unwrap();
    load(&folder.path().join("ikeep.toml"))
}

fn one(text: &str) -> Tunnel {
    let mut config = read(text);
    assert!(config.faults.is_empty(), "{:?}", config.faults);
    config.tunnels.remove(0).0
}

fn mistake(text: &str) -> String {
    let error = &read(text).faults[0].error;
    format!("line {}: {}", error.line.unwrap_or(0), error.message)
}

/// Another tunnel like [`OFFICE`], to the subnet 10.N.0.0/24.
fn another(name: &str, n: u8) -> String {
    (OFFICE.replace("office]", &format!("{name}]"))).replace("10.2.", &format!("10.{n}."))
}

fn held(config: &Config, earlier: &[Pair]) -> Vec<String> {
    let held = config.held_pairs(earlier.iter().cloned());
    held.iter()
        .map(|(it, _)| format!("{}: {}", it.name, it.subnets.remote))
        .collect()
}

#[test]
fn a_file_as_people_save_it_reads_like_a_clean_one() {
    for text in [
        format!("\u{feff}{}", OFFICE.replace('\n', "\r\n")),
        OFFICE
            .replace("tunnels", "Tunnels")
            .replace("local_subnets", "LOCAL-SUBNETS"),
        OFFICE
            .replace("[\"", "[ # two\n\n  \"")
            .replace("\"]", "\",\n]"),
        format!(
            "[tunnels]\noffice = {{\n{}}}",
            OFFICE[17..].replace('\n', ",\n")
        ),
        OFFICE[17..]
            .lines()
            .map(|it| format!("tunnels.'office'.{it}\n"))
            .collect(),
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
    let pairs: Vec<_> = (one(&text).pairs.iter())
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
    let (ike, child) = (&tunnel.ike, &tunnel.child);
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
        ("peer = 'twice'", "`peer` is set twice"),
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

/// The first tunnel's.
fn psk(config: &Config) -> Vec<u8> {
    match &config.tunnels[0].1 {
        crate::config::Credential::Psk(key) => key.expose().to_vec(),
        other => panic!("{other:?}"),
    }
}

#[test]
fn the_key_file_is_found_beside_the_configuration_and_trimmed() {
    assert_eq!(psk(&read(OFFICE)), b"a key of some length");
    for other in ["two-lines.psk", "missing.psk", "."] {
        assert!(mistake(&OFFICE.replace("office.psk", other)).starts_with("line 5: psk_file: "));
    }
    assert!(mistake("\u{feff}\r\n").contains("empty"));
}

#[test]
fn the_limits_are_those_of_the_engine() {
    let proposals = |count| format!("{OFFICE}esp_proposals = [{}]", "'aes256',".repeat(count));
    assert_eq!(one(&proposals(16)).child.proposals.len(), 16);
    assert!(mistake(&proposals(17)).contains("more than 16 proposals"));
    assert_eq!(one(&another(&"n".repeat(255), 2)).name.len(), 255);
    assert!(mistake(&another(&"n".repeat(256), 2)).contains("255 bytes"));
    assert!(mistake(&format!("{OFFICE}local_address = '203.0.113.7'")).contains("same address"));
}

#[test]
fn only_the_same_algorithm_is_suggested() {
    for (written, expected) in [
        ("aes_gcm256", "mean `aes256gcm16`"),
        ("AES_GCM_C256", "mean `aes256gcm16`"),
        ("aes_gcm_16_128", "mean `aes128gcm16`"),
        ("aes_gcm", "mean `aes256gcm16`"),
        ("aes256gmc16", "mean `aes256gcm16`"),
        ("aes_cbc128", "mean `aes128`"),
        ("aes256-hmac_sha2_384_192", "mean `sha384`"),
        ("aes256-sha2_256;dh19", "mean `ecp256`"),
        ("aes256-sha256;modp2048", "with `-`"),
        ("aes_ctr256", "there are:"),
        ("aes256gcm8", "there are:"),
        ("aes192", "there are:"),
        ("aes256-sha1", "there are:"),
        ("aes256-modp1024", "there are:"),
    ] {
        let found = mistake(&format!("{OFFICE}esp_proposals = '{written}'"));
        assert!(found.contains(expected), "{written}: {found}");
    }
}

#[test]
fn a_mistake_spoils_only_its_own_tunnel_whose_subnets_are_still_found() {
    for (from, to) in [
        ("office.psk", "missing.psk"),
        ("peer", "pear"),
        ("remote_subnets", "remote_subnet"),
        ("local_subnets", "leftsubnet"),
        ("\"203.0.113.7\"", "203.0.113.7"),
        ("113.7\"", "113.7"),
        ("[\"10.3.0.0/24\"]", "10.3.0.0/24 # was 10.9.0.0/24"),
        ("[\"10.3.0.0/24\"]", "[\u{201c}10.3.0.0/24\u{201d}]"),
        ("remote_subnets =", "remote_subnets:"),
        ("10.1.0.0/24\"]", "10.1.0.0/24\""),
        ("10.3.0.0/24", "10.3.0.7/24"),
        ("\"office.psk\"", "{"),
        ("[tunnels.b]", "[tunnels.b"),
        ("[tunnels.b]", "[tunnel.b]"),
        ("[tunnels.b]", "[[tunnels.b]]"),
        ("[tunnels.b]", "[tunnels.office]"),
    ] {
        let config = read([OFFICE, &another("b", 3).replace(from, to), &another("c", 4)].concat());
        let sound: Vec<_> = config.tunnels.iter().map(|(it, _)| it.clone()).collect();
        assert_eq!(sound, [one(OFFICE), one(&another("c", 4))], "{to}");
        let held = held(&config, &[]);
        assert!(
            matches!(&*held, [it] if it.ends_with(": 10.3.0.0/24")),
            "{to}: {held:?}"
        );
    }
}

#[test]
fn only_a_file_without_mistakes_lets_a_pair_go() {
    let earlier = [one(OFFICE).pairs, one(&another("b", 3)).pairs].concat();
    assert!(held(&read(OFFICE), &earlier).is_empty());
    assert!(held(&read("# none"), &earlier).is_empty());
    for text in ["", "\0\0\0", "a = \"\"\"\n[tunnels.b]"] {
        assert_eq!(
            held(&read(text), &earlier),
            ["office: 10.2.0.0/24", "b: 10.3.0.0/24"]
        );
    }
    let moved = read(format!("{OFFICE}{}[oops", another("b", 4)));
    assert_eq!(held(&moved, &earlier), ["b: 10.3.0.0/24"]);
}

proptest::proptest! {
    #![proptest_config(proptest::test_runner::Config {
        rng_seed: proptest::test_runner::RngSeed::Fixed(1),
        failure_persistence: None,
        ..Default::default()
    })]

    /// The file is read in pieces, so the parser of whole documents is the judge of its syntax.
    #[test]
    fn damage_that_is_not_toml_is_noticed_and_unprotects_nothing(
        at in 0..2 * OFFICE.len() - 8,
        cut in 0..4_usize,
        junk in "[\\[\\]{}\"'=.,\n a\u{e9}]{0,3}",
    ) {
        let mut text = format!("{OFFICE}{}", another("b", 3));
        let earlier: Vec<_> = read(&text).sound_pairs().cloned().collect();
        text.replace_range(at..at + cut, &junk);
        let config = read(&text);
        assert!(toml::de::DeTable::parse(&text).is_ok() || !config.faults.is_empty());
        let held = config.held_pairs(earlier.iter().cloned());
        for pair in earlier.iter().filter(|_| !config.faults.is_empty()) {
            let mut protected = config.sound_pairs().chain(held.iter().map(|(it, _)| it));
            assert!(protected.any(|it| it.subnets == pair.subnets));
        }
    }
}

fn with_subnets(local: &str, remote: &str) -> String {
    OFFICE
        .replace("10.1.0.0/24", local)
        .replace("10.2.0.0/24", remote)
}

fn exempt(tunnel: &Tunnel) -> Vec<String> {
    let of = |pair: &Pair| format!("{:?}", pair.routing.exempt);
    tunnel.pairs.iter().map(of).collect()
}

#[test]
fn local_subnets_stay_out_of_a_wide_tunnel_unless_they_are_another_tunnels_far_side() {
    let hub = with_subnets("10.1.0.0/24, 10.3.0.0/24", "10.0.0.0/8");
    assert_eq!(exempt(&one(&hub)), ["[10.3.0.0/24]", "[10.1.0.0/24]"]);
    let listed = one(&(hub.clone() + "exempt = ['10.9.0.0/16']"));
    assert_eq!(exempt(&listed)[0], "[10.3.0.0/24, 10.9.0.0/16]");

    let spoke = another("spoke", 3)
        .replace("10.1.0.0/24", "172.16.0.0/24")
        .replace(".7", ".8");
    assert_eq!(exempt(&one(&(hub + &spoke))), ["[]", "[10.1.0.0/24]"]);
}

#[test]
fn an_interface_needs_no_subnets_and_many_tunnels_may_have_all_of_them() {
    let tunnel = |n: usize| {
        format!(
            "[tunnels.t{n}]\npeer = 'gw{n}.example.com'\npsk_file = 'office.psk'\ninterface = 'ipsec{n}'\n"
        )
    };
    let config = read((0..=4096).map(tunnel).collect::<String>());
    assert_eq!(config.tunnels.len(), 4096);
    assert_eq!(
        config.tunnels[0].0.pairs[0].subnets.remote.to_string(),
        "0.0.0.0/0"
    );
    assert!(config.faults[0].error.message.contains("4,096 interfaces"));
}

#[test]
fn a_spare_needs_another_peer_and_another_priority() {
    let spare = another("spare", 2).replace(".7", ".8");
    assert!(mistake(&format!("{OFFICE}{spare}")).contains("`priority`"));
    assert_eq!(
        read(format!("{OFFICE}{spare}priority = 1")).tunnels.len(),
        2
    );
    assert!(mistake(&format!("{OFFICE}{}priority = 1", another("spare", 2))).contains("same peer"));
}

#[test]
fn mistakes_about_a_site_name_the_key_and_the_remedy() {
    let many = |second: u8| {
        Vec::from_iter((0..=255).map(|it| format!("10.{second}.{it}.0/24"))).join("', '")
    };
    let crowded = format!(
        "{}exempt = ['{}']",
        with_subnets("LOCAL", "10.0.0.0/8"),
        many(9)
    )
    .replace("\"LOCAL\"", &format!("'{}'", many(1)));
    for (text, words) in [
        (with_subnets("0.0.0.0/0", "0.0.0.0/0"), "set `interface`"),
        (
            format!("{OFFICE}exempt = ['10.3.0.0/24']"),
            "exempt: 10.3.0.0/24 is not a part",
        ),
        (
            format!("{OFFICE}mtu = 1400"),
            "mtu: only a tunnel with an `interface`",
        ),
        (format!("{OFFICE}interface = 'a'\nmtu = 20"), "mtu"),
        (
            format!("{OFFICE}interface = 'a'\nexempt = '10.2.0.1'"),
            "the routes decide",
        ),
        (
            format!("{OFFICE}interface = 'far-too-long-a-name'"),
            "1 to 15",
        ),
        (format!("{OFFICE}interface = 'a/b'"), "1 to 15"),
        (format!("{OFFICE}priority = 256"), "priority"),
        (format!("{OFFICE}remote_id = '@#abc'"), "hex"),
        (
            format!("{OFFICE}psk_encoding = 'hex'"),
            "not in the encoding",
        ),
        (format!("{OFFICE}psk_encoding = 'rot13'"), "base64"),
        (crowded, "65,536 exemptions"),
    ] {
        let said = mistake(&text);
        assert!(said.contains(words), "{said}");
    }
}

#[test]
fn a_key_is_decoded_only_when_the_tunnel_says_so() {
    let folder = tempfile::tempdir().unwrap();
    let key = |encoding: &str, text: &str| {
        fs::write(folder.path().join("office.psk"), text).unwrap();
        fs::write(
            folder.path().join("ikeep.toml"),
            format!("{OFFICE}psk_encoding = '{encoding}'"),
        )
        .unwrap();
        psk(&load(&folder.path().join("ikeep.toml")))
    };
    for (encoding, text) in [
        ("hex", "00fF0a"),
        ("HEX", "\u{feff}0x00 ff\r\n0A\r\n"),
        ("base64", "AP8K\n"),
        ("base64", "0sAP8K"),
    ] {
        assert_eq!(key(encoding, text), [0, 255, 10], "{text}");
    }
    assert_eq!(key("base64", "0sAA"), [0xd2, 0xc0, 0]);
    assert_eq!(key("text", "0x00ff"), b"0x00ff");
}
