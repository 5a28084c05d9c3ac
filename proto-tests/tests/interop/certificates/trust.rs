//! Real peers that are refused, pinned, known by a pattern, or revoked.

use super::{files, options, plan};
use crate::config;
use crate::operator::{get, tunnels};
use crate::sites::causes;
use crate::sites::plan::{self as daemons, Plan};
use crate::support::{assert_we_leaked_nothing, cases, skip_ahead};
use proto_tests::lab::Engine::{Ikeep, Strongswan};
use proto_tests::lab::{self, Cable, Gateway, Lab, PATIENCE, Signal};

fn problem(ours: &Gateway) -> String {
    tunnels(ours)[0]["problem"]["message"].to_string()
}

/// strongSwan calls with the certificate of this stem, and these settings of its daemon.
fn peer_is_refused_by_name(lab: &Lab, key: &'static str, settings: &str, expected: &str) {
    let (near, far) = (lab.node(1, 1), lab.node(2, 1));
    let theirs = plan(&far, &near, key);
    let ours = daemons::started(
        &near,
        Ikeep,
        &[Plan {
            key: Some("rsa"),
            ..theirs.reversed()
        }],
    );
    let mut peer = Gateway::new(&far, Strongswan);
    peer.charon_settings = settings.into();
    daemons::start(&mut peer, &[theirs]);
    lab::wait_until(expected, PATIENCE, || problem(&ours).contains(expected));
    assert_eq!(
        (causes(&ours), near.spis().len()),
        (vec!["peer_certificate".into()], 0)
    );
}

cases! { peer_is_refused_by_name, options();
    signature_over_sha1("rsa", "signature_authentication = no", "such as one over SHA-1");
    soak:
    certificate_signed_with_sha1("sha1", "", "signed with SHA-1"),
    wrong_ca("foreign", "", "unknown issuer, O=lab, CN=other-ca"),
    expired("expired", "", "expired at 2021-01-01"),
    rsa_1024("short", "", "RSA key of 1024 bits"),
}

/// `replacements` are made in our ikeep.toml, and `more` is for strongSwan, which calls.
fn peer_is_let_in(lab: &Lab, key: &'static str, replacements: &[(&str, &str)], more: &str) {
    let (near, far) = (lab.node(1, 1), lab.node(2, 1));
    let theirs = plan(&far, &near, key).more(more);
    let toml = replacements
        .iter()
        .fold(theirs.reversed().toml(), |toml, (old, new)| {
            toml.replace(old, new)
        });
    let mut ours = config::host(&near, &toml, &[]);
    files::install(&ours, "node1-rsa");
    ours.pod.write(
        "/host/etc/peer.crt",
        files::read(&format!("node2-{key}.crt")),
    );
    config::start(&mut ours);
    let mut peer = Gateway::new(&far, Strongswan);
    peer.pod
        .write("/etc/swanctl/x509ca/middle.crt", files::read("middle.crt"));
    daemons::start(&mut peer, &[theirs]);
    near.wait_for_cable(&far, &Cable::default(), PATIENCE);
    assert_eq!(tunnels(&ours)[0]["certified_id"], "O=lab, CN=node2");
}

cases! { peer_is_let_in, options();
    by_a_pattern_under_an_intermediate("deep", &[("peer = '192.0.2.2'", "peer = 'any'\nremote_id = '*.lab'")], "");
    soak:
    by_a_pin_alone("foreign", &[("ca_file = 'ca.crt'", "peer_cert_file = 'peer.crt'")], "send_cert = never"),
}

#[test]
fn revoked_peer_authenticates_again_without_loss_or_else_is_cut_off_across_a_restart() {
    options().run(|lab| {
        let (near, far) = (lab.node(1, 1), lab.node(2, 1));
        let own = plan(&near, &far, "rsa");
        let peer = daemons::started(&far, Ikeep, &[own.reversed()]);
        let mut ours = daemons::started(&near, Ikeep, std::slice::from_ref(&own));
        near.wait_for_cable(&far, &Cable::default(), PATIENCE);
        let (capture, pings, spis) = (lab.capture(), near.ping(&far, 50), near.spis());
        let reload_with = |ours: &Gateway, file: &str, content: &str| {
            ours.pod
                .write(&format!("/host/etc/{file}"), files::read(content));
            ours.run("ikeep reload");
        };

        config::write(&ours, "ikeep.toml", &own.more("crl_file = 'ca.crl'").toml());
        reload_with(&ours, "ca.crl", "empty.crl");
        assert_eq!(causes(&ours), [""; 0]);
        reload_with(&ours, "ca.crl", "node2-rsa.crl");
        assert!(
            problem(&ours).contains("is revoked, or one above it is, so the tunnel ends in 6 min")
        );
        files::install(&peer, "node2-renewed");
        peer.run("ikeep reload");
        lab::wait_until("the tunnel is made anew", PATIENCE, || {
            causes(&ours).is_empty() && near.spis().is_disjoint(&spis)
        });
        pings.finish().assert_none_lost();
        ours.stop(Signal::SIGTERM);
        ours.command += " --metrics 127.0.0.1:9876";
        config::start(&mut ours);
        let metrics = get(&near, "/metrics").unwrap().1;
        for of in ["local", "remote", "crl"] {
            assert!(
                metrics.contains(&format!(
                    "ikeep_certificate_days_left{{name=\"site\",of=\"{of}\"}}"
                )),
                "{metrics}"
            );
        }

        let _pings = near.ping(&far, 50);
        reload_with(&ours, "ca.crt", "other-ca.crt");
        ours.stop(Signal::SIGKILL);
        skip_ahead(&mut ours, 6 * 60);
        config::start(&mut ours);
        lab::wait_until("the tunnel ends", PATIENCE, || {
            near.spis().is_empty() && problem(&ours).contains("unknown issuer")
        });
        assert_we_leaked_nothing(&capture);
    });
}
