//! A file whose tunnels have many different certificates and keys.

use super::files;
use crate::config;
use proto_tests::lab::{self, Options};
use std::fs::Permissions;
use std::os::unix::fs::PermissionsExt;
use std::process::Command;

/// Under emulation, reading these takes several times as long as the watchdog allows by default.
const TUNNELS: usize = 2000;

fn tunnel(number: usize, key_file: &str) -> String {
    let (high, low) = (number / 250, 1 + number % 250);
    format!(
        "[tunnels.t{number}]\npeer = '198.18.{high}.{low}'\nremote_id = 'far{number}.lab'\ninitiate = false\n\
         local_subnets = ['10.1.0.0/24']\nremote_subnets = ['10.{}.{low}.0/24']\n\
         cert_file = 'crt{number}'\nkey_file = '{key_file}'\nca_file = 'ca.crt'\n",
        100 + high
    )
}

#[test]
#[ignore = "for `make soak`"]
fn reading_them_is_no_hang() {
    files::folder();
    Options::alone().run(|lab| {
        let tunnels = (0..TUNNELS).map(|it| tunnel(it, &format!("key{it}")));
        let mut ours = config::host(&lab.node(1, 1), &String::from_iter(tunnels), &[]);
        files::install(&ours, "node1-rsa");
        for (name, file) in [("crt", "node1-rsa.crt"), ("key", "node1-rsa.key")] {
            let content = files::read(file);
            (0..TUNNELS).for_each(|it| ours.pod.write(&format!("/host/etc/{name}{it}"), &content));
        }
        ours.start();
        let took = lab::wait_until("it is ready", 240, || {
            assert!(ours.daemon().is_running());
            ours.log().contains("is ready")
        });
        lab::figure(format_args!("the start took {took:.1?}"));
        assert!(!ours.log().contains("ERROR"), "{}", ours.log());
    });
}

#[test]
fn a_key_that_they_share_is_warned_of_once() {
    let folder = tempfile::tempdir().unwrap();
    let write =
        |name: &str, content: &[u8]| std::fs::write(folder.path().join(name), content).unwrap();
    let tunnels = String::from_iter((0..3).map(|it| tunnel(it, "key")));
    write("ikeep.toml", tunnels.as_bytes());
    write("key", &files::read("node1-rsa.key"));
    write("ca.crt", &files::read("ca.crt"));
    (0..3).for_each(|it| write(&format!("crt{it}"), &files::read("node1-rsa.crt")));
    for path in [folder.path(), &folder.path().join("key")] {
        std::fs::set_permissions(path, Permissions::from_mode(0o755)).unwrap();
    }

    let mut check = Command::new(lab::ikeep_binary());
    let output = check
        .arg("check")
        .arg(folder.path().join("ikeep.toml"))
        .output()
        .unwrap();
    let said = String::from_utf8(output.stderr).unwrap();
    assert!(output.status.success(), "{said}");
    assert_eq!(said.matches("world-readable").count(), 1, "{said}");
}
