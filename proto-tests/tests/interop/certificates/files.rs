//! Keys and certificates as OpenSSL makes them, and where each daemon wants them.

use proto_tests::lab::{self, Engine, Gateway};
use std::fs;
use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

/// The kinds of key, each with what `openssl genpkey` needs to make one.
pub const KEYS: [(&str, &str); 5] = [
    ("rsa", "RSA -pkeyopt rsa_keygen_bits:2048"),
    ("p256", "EC -pkeyopt ec_paramgen_curve:P-256"),
    ("p384", "EC -pkeyopt ec_paramgen_curve:P-384"),
    ("p521", "EC -pkeyopt ec_paramgen_curve:P-521"),
    ("ed25519", "ED25519"),
];

const CA_CONF: &str = "[ca]\ndefault_ca = lab\n[lab]\ndatabase = index\nnew_certs_dir = .\nrand_serial = yes\n\
    crlnumber = crlnumber\ndefault_md = sha256\ndefault_days = 3650\ndefault_crl_days = 3650\npolicy = any\n\
    unique_subject = no\ncopy_extensions = copy\n[any]\norganizationName = supplied\ncommonName = supplied\n";

/// The common name of the node with this address.
pub fn name(address: IpAddr) -> String {
    format!("node{}", address.to_string().rsplit('.').next().unwrap())
}

/// The arguments of each call to `openssl`. A certificate is `STEM.crt`, and its key `STEM.key`.
fn recipe() -> Vec<String> {
    let mut calls = Vec::new();
    for ca in ["ca", "other-ca"] {
        calls.push(format!("req -x509 -newkey rsa:2048 -nodes -keyout {ca}.key -out {ca}.crt -days 3650 -subj /O=Lab/CN={ca}"));
    }
    let mut issue = |stem: &str, key: &str, subject: &str, ca: &str, more: &str| {
        calls.extend([
            format!("genpkey -algorithm {key} -out {stem}.key"),
            format!("req -new -key {stem}.key -out {stem}.csr -subj /O=Lab/CN={subject}"),
            format!("ca -batch -config ca.cnf -cert {ca}.crt -keyfile {ca}.key -in {stem}.csr -out {stem}.crt {more}"),
            format!("pkcs12 -export -in {stem}.crt -inkey {stem}.key -name own -passout pass:lab -out {stem}.p12"),
        ]);
    };
    // Submariner's certificates have this one extended usage.
    let node = |n| {
        format!(
            "node{n} -addext subjectAltName=IP:192.0.2.{n},DNS:node{n}.lab,email:ike@node{n}.lab -addext extendedKeyUsage=clientAuth"
        )
    };
    let (rsa, p256) = (KEYS[0].1, KEYS[1].1);
    for (kind, key) in KEYS {
        issue(&format!("node1-{kind}"), key, &node(1), "ca", "");
        issue(&format!("node2-{kind}"), key, &node(2), "ca", "");
        issue(
            &format!("node1-{kind}-renewed"),
            key,
            &node(1),
            "ca",
            "-days 3000",
        );
    }
    issue("node3-rsa", rsa, &node(3), "ca", "");
    issue("node2-renewed", rsa, &node(2), "ca", "");
    issue("node2-foreign", p256, &node(2), "other-ca", "");
    issue(
        "node2-short",
        "RSA -pkeyopt rsa_keygen_bits:1024",
        &node(2),
        "ca",
        "",
    );
    issue("node2-sha1", p256, &node(2), "ca", "-md sha1");
    issue(
        "node2-expired",
        p256,
        &node(2),
        "ca",
        "-startdate 20200101000000Z -enddate 20210101000000Z",
    );
    issue(
        "node2-early",
        p256,
        &node(2),
        "ca",
        "-startdate 20900101000000Z -enddate 20910101000000Z",
    );
    issue(
        "middle",
        p256,
        "middle -addext basicConstraints=critical,CA:true",
        "ca",
        "",
    );
    issue("node2-deep", p256, &node(2), "middle", "");
    for n in [1, 2] {
        // Open vSwitch takes the common name for a DNS name. The other CA plays Submariner's.
        let switch = format!("ovs{n} -addext subjectAltName=DNS:ovs{n}");
        issue(&format!("ovs{n}"), rsa, &switch, "ca", "");
        issue(
            &format!("gateway{n}"),
            rsa,
            &node(n),
            "other-ca",
            "-days 300",
        );
    }
    for n in [1, 2] {
        calls.extend([
            format!("req -x509 -key ovs{n}.key -out ovs{n}-self.crt -days 3650 -subj /O=Lab/CN=ovs{n} -addext subjectAltName=DNS:ovs{n} -addext basicConstraints=CA:false"),
            format!("ca -batch -config ca.cnf -cert other-ca.crt -keyfile other-ca.key -in gateway{n}.csr -out gateway{n}-renewed.crt"),
        ]);
    }
    let as_ca = "ca -config ca.cnf -cert ca.crt -keyfile ca.key";
    calls.extend([
        format!("{as_ca} -gencrl -out empty.crl"),
        format!("{as_ca} -revoke node2-rsa.crt"),
        format!("{as_ca} -gencrl -out node2-rsa.crl"),
    ]);
    calls
}

#[track_caller]
pub fn openssl(folder: &Path, arguments: &str) -> Vec<u8> {
    let output = Command::new("openssl")
        .args(arguments.split_whitespace())
        .current_dir(folder)
        .output()
        .unwrap();
    assert!(
        output.status.success(),
        "openssl {arguments}: {}",
        String::from_utf8_lossy(&output.stderr)
    );
    output.stdout
}

/// Has the files made, unless an earlier run has. A test calls this before it enters the lab, where
/// making an RSA key would take long.
pub fn folder() -> &'static Path {
    static FOLDER: LazyLock<PathBuf> = LazyLock::new(|| {
        let checksum = crc32fast::hash([recipe().concat(), CA_CONF.into()].concat().as_bytes());
        let folder = lab::target().join(format!("pki-{checksum:08x}"));
        if !folder.exists() {
            lab::install(&["openssl"]);
            let draft = tempfile::tempdir_in(lab::target()).unwrap().keep();
            for (file, text) in [("ca.cnf", CA_CONF), ("index", ""), ("crlnumber", "01")] {
                fs::write(draft.join(file), text).unwrap();
            }
            recipe().iter().for_each(|call| drop(openssl(&draft, call)));
            fs::rename(draft, &folder).unwrap();
        }
        folder
    });
    &FOLDER
}

pub fn read(file: &str) -> Vec<u8> {
    fs::read(folder().join(file)).unwrap()
}

/// Gives a daemon the certificate of this stem as `own`, and the CA.
pub fn install(gateway: &Gateway, stem: &str) {
    let copy = |paths: [&str; 3]| {
        let files = [
            format!("{stem}.crt"),
            format!("{stem}.key"),
            "ca.crt".into(),
        ];
        (paths.iter().zip(files)).for_each(|(path, file)| gateway.pod.write(path, read(&file)));
    };
    match gateway.engine {
        Engine::Ikeep => copy(["/host/etc/own.crt", "/host/etc/own.key", "/host/etc/ca.crt"]),
        Engine::Strongswan | Engine::Strongswan5 => copy([
            "/etc/swanctl/x509/own.crt",
            "/etc/swanctl/private/own.key",
            "/etc/swanctl/x509ca/ca.crt",
        ]),
        Engine::Openiked => {
            copy([
                "/etc/iked/certs/own.crt",
                "/etc/iked/private/local.key",
                "/etc/iked/ca/ca.crt",
            ]);
            let public = openssl(folder(), &format!("pkey -pubout -in {stem}.key"));
            gateway.pod.write("/etc/iked/local.pub", public);
        }
        Engine::Libreswan4 | Engine::Libreswan5 => {
            gateway.pod.write("/own.p12", read(&format!("{stem}.p12")));
            gateway.pod.write("/ca.crt", read("ca.crt"));
            gateway.run("certutil -A -n ca -t CT,, -i /ca.crt -d sql:/var/lib/ipsec/nss");
            gateway.run("pk12util -i /own.p12 -W lab -d sql:/var/lib/ipsec/nss");
        }
    }
}
