//! Certificates and keys from NSS databases that NSS's own tools have made. No SA is needed to judge them.

use super::{Host, NSS, monitor};
use crate::certificates::files;
use proto_tests::lab::{self, Engine, Node, Options, PATIENCE};

fn options() -> Options {
    monitor::install();
    Options::native()
}

fn import(host: &Host, stem: &str, cas: &[(&str, &str)]) {
    host.pod
        .write("/own.p12", files::read(&format!("{stem}.p12")));
    host.run(&format!("pk12util -i /own.p12 -W lab -d {NSS}"));
    for (ca, trust) in cas {
        host.pod.write("/ca.crt", files::read(&format!("{ca}.crt")));
        host.run(&format!(
            "certutil -A -n {ca} -t {trust} -i /ca.crt -d {NSS}"
        ));
    }
}

fn host(node: &Node, more: &str) -> Host {
    let host = Host::with_tools(node, Engine::Ikeep);
    let (me, other) = (node.number, 3 - node.number);
    let section = format!(
        "conn site\n left=192.0.2.{me}\n right=192.0.2.{other}\n leftcert=own\n rightid=%fromcert\n auto=add\n {more}\n"
    );
    host.write("/etc/ipsec.conf", section);
    host
}

const CHECK: &str = "ikeep check /etc/ipsec.conf";

#[test]
fn each_kind_of_key_is_read_and_nothing_is_written() {
    options().run(|lab| {
        let node = lab.node(1, 0);
        for stem in ["node1-rsa", "node1-p256", "node1-p384", "node1-p521"] {
            let host = host(&node, "");
            import(&host, stem, &[("ca", "CT,,")]);
            let files = || {
                ["cert9.db", "key4.db"]
                    .map(|it| std::fs::read(host.pod.path("/var/lib/ipsec/nss").join(it)).unwrap())
            };
            let before = files();
            assert!(host.run(CHECK).contains("ok; connections: 1"), "{stem}");
            assert!(files() == before);
        }
    });
}

#[test]
fn what_is_lacking_is_named() {
    options().run(|lab| {
        let host = host(&lab.node(1, 0), "");
        let says = |words: &str| {
            let said = host.refusal(CHECK);
            assert!(said.contains(words), "{said}");
        };
        // A CA that is only there, as one that came with a key is, is not trusted.
        import(&host, "node1-rsa", &[("ca", ",,")]);
        says("has no CA O=lab, CN=ca with the trust flag C");
        host.run(&format!("certutil -M -n ca -t CT,, -d {NSS}"));
        host.run(CHECK);
        host.pod.write("/old", "\n");
        host.pod.write("/new", "a password of the node\n");
        host.run(&format!("certutil -W -f /old -@ /new -d {NSS}"));
        says("has a password");
        host.run(&format!("certutil -D -n own -d {NSS}"));
        says("has no certificate \"own\"");
        std::fs::remove_file(host.pod.path("/var/lib/ipsec/nss/cert9.db")).unwrap();
        says("cannot be read");
    });
}

#[test]
fn peer_needs_our_own_ca_and_must_not_be_revoked() {
    options().run(|lab| {
        let (near, far) = (lab.node(1, 0), lab.node(2, 0));
        for (stem, more, revoked, verdict) in [
            ("node2-foreign", "", false, "unknown issuer"),
            ("node2-foreign", "rightca=%any", false, "IKE SA established"),
            ("node2-rsa", "", true, "revoked"),
        ] {
            let (mut ours, mut peer) = (host(&near, more), host(&far, "rightca=%any"));
            let cas = [("ca", "CT,,"), ("other-ca", "CT,,")];
            import(&ours, "node1-rsa", &cas);
            import(&peer, stem, &cas);
            if revoked {
                ours.pod.write(
                    "/list",
                    files::openssl(files::folder(), "crl -in node2-rsa.crl -outform der"),
                );
                ours.run(&format!("crlutil -I -i /list -d {NSS}"));
            }
            peer.start();
            ours.start();
            let earlier = ours.daemon().log().len();
            ours.run("ipsec up --asynchronous site");
            lab::wait_until(verdict, PATIENCE, || {
                ours.daemon().log()[earlier..].contains(verdict)
            });
            [ours, peer]
                .into_iter()
                .for_each(|it| drop(it.run("ikeep cleanup")));
        }
    });
}
