//! Files as people have them, and what `ikeep check` says of those that are wrong.

use super::files::{self, read};
use std::fs;
use std::process::Command;

const TUNNEL: &str = "[tunnels.site]\npeer = '192.0.2.1'\nlocal_subnets = ['10.2.0.0/24']\nremote_subnets = ['10.1.0.0/24']\n";
const USUAL: &str = "cert_file = 'crt'\nkey_file = 'key'\nca_file = 'ca'\n";

fn openssl(arguments: &str) -> Vec<u8> {
    files::openssl(files::folder(), arguments)
}

/// Checks the files of this stem, with some of them replaced. Returns whether they pass, and what is said.
fn check(stem: &str, settings: &str, replaced: &[(&str, Vec<u8>)]) -> (bool, String) {
    // Only its owner can enter it, so no key is world-readable.
    let folder = tempfile::Builder::new()
        .permissions(std::os::unix::fs::PermissionsExt::from_mode(0o700))
        .tempdir()
        .unwrap();
    let usual = [
        ("crt", read(&format!("{stem}.crt"))),
        ("key", read(&format!("{stem}.key"))),
        ("ca", read("ca.crt")),
        ("ikeep.toml", [TUNNEL, settings].concat().into()),
    ];
    for (name, content) in usual.iter().chain(replaced) {
        fs::write(folder.path().join(name), content).unwrap();
    }
    let mut command = Command::new(proto_tests::lab::ikeep_binary());
    let output = command
        .arg("check")
        .arg(folder.path().join("ikeep.toml"))
        .output()
        .unwrap();
    (
        output.status.success(),
        String::from_utf8(output.stderr).unwrap(),
    )
}

#[test]
fn every_form_of_key_and_certificate_is_read() {
    let fine = (true, String::new());
    for (kind, _) in files::KEYS {
        let stem = format!("node2-{kind}");
        let mut forms = vec![
            "pkey -outform DER",
            "pkey -text",
            "pkcs8 -topk8 -nocrypt -outform DER",
        ];
        forms.extend((kind != "ed25519").then_some("pkey -traditional"));
        for form in forms {
            let key = openssl(&format!("{form} -in {stem}.key"));
            assert_eq!(check(&stem, USUAL, &[("key", key)]), fine, "{kind}: {form}");
        }
    }
    let stem = "node2-deep";
    let [crt, key, middle, ca] =
        ["node2-deep.crt", "node2-deep.key", "middle.crt", "ca.crt"].map(read);
    let from_windows = |bytes: &[u8]| {
        format!(
            "\u{feff}{}",
            str::from_utf8(bytes).unwrap().replace('\n', "\r\n")
        )
        .into_bytes()
    };
    let bare = |file| openssl(&format!("x509 -in {file}"));
    let sec1 = [
        openssl("ecparam -name prime256v1"),
        openssl("ec -in node2-deep.key"),
    ]
    .concat();
    let cases = [
        vec![("crt", [&ca[..], &middle, &crt].concat())],
        vec![
            ("crt", [&middle[..], b"\n\n", &crt].concat()),
            ("key", sec1),
        ],
        vec![
            ("crt", openssl("x509 -outform DER -in node2-deep.crt")),
            ("ca", [&middle[..], &ca].concat()),
        ],
        vec![
            ("crt", [&crt[..], &middle].concat()),
            ("ca", openssl("x509 -outform DER -in ca.crt")),
        ],
        vec![
            (
                "crt",
                from_windows(&[bare("node2-deep.crt"), bare("middle.crt")].concat()),
            ),
            ("key", from_windows(&key)),
            ("ca", from_windows(&ca)),
        ],
    ];
    for (index, replaced) in cases.iter().enumerate() {
        assert_eq!(check(stem, USUAL, replaced), fine, "case {index}");
    }
    let all_in_one = openssl("pkcs12 -nodes -passin pass:lab -in node2-rsa.p12");
    let settings = "cert_file = 'crt'\nca_file = 'ca'\ncrl_file = 'crl'";
    let list = openssl("crl -outform DER -in empty.crl");
    assert_eq!(
        check("node2-rsa", settings, &[("crt", all_in_one), ("crl", list)]),
        fine
    );
}

#[test]
fn each_fault_is_named_with_its_setting_and_no_key_is_shown() {
    let rsa = read("node2-rsa.key");
    let file = |name, content| vec![(name, content)];
    let cases = [
        (
            "rsa",
            "",
            file("key", read("node1-rsa.key")),
            "6: key_file: the key does not match",
        ),
        (
            "rsa",
            "",
            file("key", rsa[..rsa.len() / 2].to_vec()),
            "key_file: a PEM block is damaged",
        ),
        (
            "rsa",
            "",
            file(
                "key",
                openssl("pkey -aes256 -passout pass:secret -in node2-rsa.key"),
            ),
            "has a passphrase",
        ),
        (
            "rsa",
            "",
            file("key", read("ca.crt")),
            "the file has no private key",
        ),
        (
            "rsa",
            "",
            file("crt", rsa.clone()),
            "cert_file: the file has no certificate",
        ),
        (
            "rsa",
            "",
            file("crt", read("node2-rsa.p12")),
            "is not a well-formed X.509",
        ),
        (
            "rsa",
            "",
            file("ca", Vec::new()),
            "ca_file: the file has no certificate",
        ),
        (
            "rsa",
            "",
            file("ca", read("node1-rsa.crt")),
            "O=lab, CN=node1 is not a CA",
        ),
        (
            "rsa",
            "",
            file("ca", vec![b'#'; 2 << 20]),
            "larger than 1 MiB",
        ),
        (
            "rsa",
            "crl_file = 'crl'",
            file("crl", read("node2-rsa.crl")),
            "the certificate is revoked",
        ),
        (
            "rsa",
            "crl_file = 'crl'",
            file("crl", read("ca.crt")),
            "the file has no revocation list",
        ),
        (
            "rsa",
            "local_id = 'node1.lab'",
            vec![],
            "local_id: the certificate does not have the name @node1.lab",
        ),
        (
            "rsa",
            "peer_cert_file = 'pin'\nremote_id = 'CN=x'",
            file("pin", read("node1-rsa.crt")),
            "does not have the name CN=x",
        ),
        (
            "rsa",
            "psk_file = 'key'",
            vec![],
            "either a `psk_file` or certificates",
        ),
        ("short", "", vec![], "RSA key of 1024 bits"),
        ("expired", "", vec![], "expired at 2021-01-01T00:00:00Z"),
        ("early", "", vec![], "check the clock"),
    ];
    let a_line_of_the_key = str::from_utf8(&rsa).unwrap().lines().nth(5).unwrap();
    for (kind, more, replaced, expected) in cases {
        let (passes, said) = check(&format!("node2-{kind}"), &[USUAL, more].concat(), &replaced);
        assert!(
            !passes && said.contains(expected) && !said.contains(a_line_of_the_key),
            "{expected}: {said}"
        );
    }
    for (kind, expected) in [
        ("foreign", "unknown issuer, O=lab, CN=other-ca"),
        ("sha1", "signed with SHA-1"),
    ] {
        let (passes, said) = check(&format!("node2-{kind}"), USUAL, &[]);
        assert!(
            passes && said.starts_with("warning") && said.contains(expected),
            "{said}"
        );
    }
}
