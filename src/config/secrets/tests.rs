#![allow(clippy::unwrap_used)]

use std::fs;
use std::path::Path;

use super::*;
use crate::ike::Time;

fn find(secrets: &Secrets, local: &str, remote: &str) -> Option<String> {
    let key = secrets.find(&local.parse().unwrap(), &remote.parse().unwrap())?;
    Some(String::from_utf8_lossy(key.expose()).into())
}

fn key_for(text: &str, local: &str, remote: &str) -> Option<String> {
    let mut secrets = Secrets::default();
    for item in parse(text.as_bytes()).unwrap() {
        if let Item::Psk(record) = item {
            secrets.push(&record);
        }
    }
    find(&secrets, local, remote)
}

fn load(before: &Files, folder: &Path) -> Result<(Files, Option<String>), String> {
    load_at(before, folder, Time(0))
}

fn load_at(before: &Files, folder: &Path, now: Time) -> Result<(Files, Option<String>), String> {
    let pattern = format!("{}/*.secrets", folder.display());
    let (files, secrets) = before
        .load(&[pattern], now)
        .map_err(|error| error.to_string())?;
    Ok((files, find(&secrets, "@a", "@b")))
}

#[test]
fn every_way_to_save_a_record_gives_the_same_key() {
    for text in [
        "%any %any : PSK \"k#y 1\"\n",
        "%any %any : PSK \"k#y 1\"\r\n\r\n",
        "# old\r%ANY : psk 'k#y 1' # why\r",
        "\n  : PSK\"k#y 1\"",
        "@A\n\t@b\n# note\n\n  : PSK\n 0x6b23792031",
        "@b @a: PSK 0sayN5IDE=",
        ": RSA {\n\tModulus: 0x00\n}\nC=US : XAUTH \"no\"\n:: : PSK \"k#y 1\"",
    ] {
        assert_eq!(key_for(text, "@a", "@b").unwrap(), "k#y 1", "{text:?}");
    }
}

#[test]
fn a_quoted_key_is_never_decoded() {
    assert_eq!(key_for(": PSK \"0sYWJj\"", "@a", "@b").unwrap(), "0sYWJj");
    assert_eq!(key_for(": PSK 0tYWJj", "@a", "@b").unwrap(), "YWJj");
}

#[test]
fn an_ipv6_selector_keeps_its_colons() {
    assert_eq!(
        key_for("fd00:: fd00::1: PSK 'k'", "fd00::", "fd00::1").unwrap(),
        "k"
    );
}

#[test]
fn the_best_match_wins_and_then_the_earliest() {
    let ranked = ["@b @c @a", "@a %any", "@a", "%any6 @b", "%any"];
    for (best, expected) in ranked.iter().enumerate() {
        let mut text = String::from("@a @c : PSK 'other pair'\n@b : PSK 'remote alone'\n");
        for ids in ranked.iter().skip(best).rev() {
            text += &format!("{ids} : PSK '{ids}'\n{ids} : PSK 'later'\n");
        }
        assert_eq!(key_for(&text, "@a", "@b").unwrap(), *expected);
    }
    assert_eq!(key_for("@a @c : PSK 'x'\n@b : PSK 'y'", "@a", "@b"), None);
}

#[test]
fn an_error_names_the_line_and_never_the_key() {
    for record in [
        "10.0.0.256 : PSK \"hunter2\"",
        "host.example : PSK \"hunter2\"",
        ": PSK \"hunter2",
        ": PSK hunter2",
        ": PSK \u{201c}hunter2\u{201d}",
        ": PSK 0xhunter2",
        ": PSK 'a' hunter2",
        ": PKS 'hunter2'",
        ": hunter2",
        "hunter2",
        ": PSK ''",
    ] {
        let mistake = parse(format!("# one\r\n\r\n{record}\r\n").as_bytes()).unwrap_err();
        assert_eq!(mistake.line, 3, "{record}");
        assert!(!mistake.message.contains("hunter2"), "{mistake}");
    }
}

#[test]
fn a_file_caught_empty_or_missing_keeps_its_keys_for_a_while() {
    let folder = tempfile::tempdir().unwrap();
    let (folder, own) = (folder.path(), folder.path().join("a.secrets"));
    fs::write(&own, ": PSK 'own'").unwrap();
    fs::write(folder.join("b.secrets"), ": PSK 'fallback'").unwrap();
    let (files, _) = load(&Files::default(), folder).unwrap();

    fs::write(&own, "").unwrap();
    let (files, key) = load(&files, folder).unwrap();
    assert_eq!(key.unwrap(), "own");
    fs::remove_file(&own).unwrap();
    let (files, key) = load(&files, folder).unwrap();
    assert_eq!(key.unwrap(), "own");
    let (later, key) = load_at(&files, folder, Time(0) + GRACE).unwrap();
    assert_eq!(key.unwrap(), "fallback");
    assert!(files.any_absent() && !later.any_absent());
    fs::write(&own, "# withdrawn\n").unwrap();
    assert_eq!(load(&files, folder).unwrap().1.unwrap(), "fallback");
}

#[test]
fn includes_are_relative_may_match_nothing_and_cannot_loop() {
    let folder = tempfile::tempdir().unwrap();
    let (folder, top) = (folder.path(), folder.path().join("a.secrets"));
    fs::create_dir(folder.join("d")).unwrap();
    fs::write(
        &top,
        "include none/*\ninclude *.secrets\nINCLUDE d/*\n: PSK 'late'",
    )
    .unwrap();
    fs::write(folder.join("d/key"), ": PSK 'included'").unwrap();
    assert_eq!(
        load(&Files::default(), folder).unwrap().1.unwrap(),
        "included"
    );

    fs::write(&top, "\ninclude d/../a.secrets").unwrap();
    let error = load(&Files::default(), folder).err().unwrap();
    assert!(
        error.ends_with("a.secrets:2: includes are nested more than 8 deep"),
        "{error}"
    );
}
