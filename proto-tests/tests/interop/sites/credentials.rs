//! KEY_ID identities, keys that are not text, and ChaCha20-Poly1305.

use super::kill_and_start;
use super::plan::{self, Plan};
use crate::config;
use crate::operator::tunnels;
use crate::support::cases;
use proto_tests::lab::Engine::{Libreswan5, Strongswan};
use proto_tests::lab::{self, Cable, Engine, Gateway, Lab, Options, PATIENCE, PSK};

/// One key in two spellings. It has a zero byte, a line end, and bytes that are no UTF-8.
const HEX: &str = "00ff0a0d80c3280102030405060708090a0b";
const BASE64: &str = "AP8KDYDDKAECAwQFBgcICQoL";

fn key_ids_binary_key_and_chacha_connect(lab: &Lab, engine: Engine, encoding: &str, key: &str) {
    let (near, far) = (lab.node(1, 1), lab.node(2, 1));
    let plan = Plan::between(&near, &far);
    let mut peer = Gateway::new(&far, engine);
    if engine == Strongswan {
        let theirs = (plan.reversed())
            .more("proposals = chacha20poly1305-prfsha256-curve25519")
            .more("local {\nid = \"@#beef02\"\n}\nremote {\nid = \"@#beef01\"\n}")
            .more_for_child("esp_proposals = chacha20poly1305");
        peer.start();
        peer.load_swanctl(
            &plan::swanctl_conf(&[theirs]).replace(&format!("{PSK:?}"), &format!("0x{HEX}")),
        );
    } else {
        let theirs = plan.reversed().more("leftid=\"@#beef02\"\nrightid=\"@#beef01\"\nike=chacha20_poly1305-sha2_256-dh19\nesp=chacha20_poly1305");
        peer.pod
            .write("/etc/ipsec.secrets", format!(": PSK 0s{BASE64}\n"));
        plan::start(&mut peer, &[theirs]);
    }
    let own = plan.more(&format!(
        "local_id = '@#BEEF01'\nremote_id = '@#beef02'\npsk_encoding = '{encoding}'"
    ));
    let mut ours = config::host(&near, &own.toml(), &[]);
    config::write(&ours, "site.psk", &format!("{key}\r\n"));
    crate::overtakers::load_modules(&near);
    config::start(&mut ours);
    near.wait_for_cable(&far, &Cable::default(), PATIENCE);

    let (spis, pings) = (near.spis(), near.ping(&far, 50));
    kill_and_start(&mut ours);
    ours.run("ikeep rekey site --ike");
    ours.run("ikeep rekey site");
    lab::wait_until("the child is rekeyed", PATIENCE, || {
        near.spis().is_disjoint(&spis)
    });
    pings.finish().assert_none_lost();
    let child = &tunnels(&ours)[0]["children"][0];
    for suite in [&child["suite"], &child["ike"]["suite"]] {
        assert!(
            suite.as_str().unwrap().starts_with("chacha20poly1305"),
            "{suite}"
        );
    }
}

cases! { key_ids_binary_key_and_chacha_connect, Options::light();
    libreswan5(Libreswan5, "hex", HEX);
    soak:
    strongswan(Strongswan, "base64", BASE64),
}
