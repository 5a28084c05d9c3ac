//! What `ikeep check` and the log say of keys, and files as Windows saves them.

use super::{host, start, tunnel, write};
use crate::support::wait_for_log;
use proto_tests::lab::{self, Engine, Gateway, Options};
use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;

const CHECK: &str = "ikeep check /host/etc/ikeep.toml";

fn chmod(host: &Gateway, path: &str, mode: u32) {
    fs::set_permissions(host.pod.path(path), Permissions::from_mode(mode)).unwrap();
}

#[test]
fn short_quoted_and_world_readable_keys_are_warned_of() {
    Options::native().run(|lab| {
        let mut ours = host(&lab.node(1, 1), &tunnel("a", 1, 2, 0), &[]);
        let quoted = format!("\"{}\"", lab::PSK);
        for (key, mode, expected) in [
            (lab::PSK, 0o640, ""),
            ("k3y", 0o600, "too short"),
            (&quoted, 0o600, "quoted"),
            (lab::PSK, 0o644, "world-readable"),
        ] {
            write(&ours, "a.psk", key);
            write(&ours, "a.secrets", &format!("\n: PSK '{key}'"));
            for (file, line, place) in [
                ("a.psk", CHECK, "ikeep.toml:7: psk_file: "),
                ("a.secrets", "ikeep check /host/etc/a.secrets", "a.secrets:"),
            ] {
                chmod(&ours, &format!("/host/etc/{file}"), mode);
                let output = ours.pod.command(line).output();
                let said = &output.stderr;
                assert!(output.status.success() && !said.contains(key), "{said}");
                assert_eq!(
                    said.lines().count(),
                    usize::from(!expected.is_empty()),
                    "{line}: {expected}"
                );
                assert!(
                    said.lines()
                        .all(|it| it.contains(place) && it.contains(expected)),
                    "{said}"
                );
            }
        }
        chmod(&ours, "/host/etc", 0o700);
        assert_eq!(ours.pod.command(CHECK).output().stderr, "");

        write(&ours, "a.psk", "k3y");
        start(&mut ours);
        wait_for_log(&ours, "ikeep.toml:7: psk_file: the key is too short");
    });
}

#[test]
fn libreswans_gcm_is_answered_with_ours() {
    Options::native().run(|lab| {
        let toml = tunnel("a", 1, 2, 0) + "esp_proposals = 'aes_gcm256'";
        let said = host(&lab.node(1, 1), &toml, &["a"])
            .pod
            .command(CHECK)
            .output()
            .stderr;
        assert!(
            said.contains("ikeep.toml:9: ") && said.contains("`aes256gcm16`?"),
            "{said}"
        );
    });
}

#[test]
fn files_in_utf16_are_read() {
    Options::native().run(|lab| {
        let toml = tunnel("a", 1, 2, 0)
            + &tunnel("a", 1, 2, 1)
                .replace("s.a]", "s.b]")
                .replace("a.psk", "b.psk");
        // The two tunnels share a peer, so the check fails unless both files give the same key.
        let ours = host(&lab.node(1, 1), &toml, &["a", "b"]);
        let expected = ours.run(CHECK);
        for order in [u16::to_le_bytes, u16::to_be_bytes] {
            let save = |name: &str, text: &str| {
                let text = format!("\u{feff}{text}\n").replace('\n', "\r\n");
                let bytes: Vec<_> = text.encode_utf16().flat_map(order).collect();
                ours.pod.write(&format!("/host/etc/{name}"), bytes);
            };
            save("ikeep.toml", &toml);
            save("b.psk", lab::PSK);
            save("a.secrets", &format!("%any : PSK \"{}\"", lab::PSK));
            assert_eq!(ours.run(CHECK), expected);
            assert_eq!(
                ours.run("ikeep check /host/etc/a.secrets"),
                "ok; pre-shared keys: 1\n"
            );
        }
    });
}

#[test]
fn whack_honours_the_socket_option() {
    Options::native().run(|lab| {
        let mut ours = Gateway::new(&lab.node(1, 1), Engine::Ikeep);
        ours.command = "ikeep run --socket /run/other.ctl".into();
        ours.launch();
        wait_for_log(&ours, "is ready");
        for line in [
            "ikeep --socket /run/other.ctl whack --listen",
            "ikeep whack --socket /run/other.ctl --listen",
            "ikeep --socket /run/none.ctl whack --ctlsocket=/run/other.ctl --listen",
        ] {
            assert!(ours.run(line).contains("listening"));
        }
        assert!(
            ours.run("ikeep --socket /run/other.ctl whack --help")
                .contains("--route")
        );
    });
}
