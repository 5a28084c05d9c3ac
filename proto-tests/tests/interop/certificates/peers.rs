//! Each peer, with each kind of key that it has.

use super::{files, options, plan};
use crate::operator::tunnels;
use crate::sites::plan::{self as daemons, Plan};
use crate::sites::rekeying::{PEER_CALLS, WE_CALL, outlives_rekeys_and_outages};
use crate::support::cases;
use proto_tests::lab::Engine::{Ikeep, Libreswan4, Libreswan5, Openiked, Strongswan, Strongswan5};
use proto_tests::lab::{Cable, Engine, Gateway, Lab, PATIENCE};

fn tunnel_outlives_a_renewal_rekeys_and_outages(
    lab: &Lab,
    engine: Engine,
    key: &'static str,
    calls: bool,
) {
    let (near, far) = (lab.node(1, 1), lab.node(2, 1));
    let own = Plan {
        calls,
        ..plan(&near, &far, key)
    };
    let renew = |ours: &Gateway| {
        files::install(ours, &format!("node1-{key}-renewed"));
        ours.run("ikeep reload");
    };
    let (ours, _) = outlives_rekeys_and_outages(
        lab,
        (&near, own.clone()),
        (&far, own.reversed()),
        engine,
        renew,
    );
    let status = &tunnels(&ours)[0];
    assert!(
        status["problem"].is_null() && status["certified_id"].is_string(),
        "{status}"
    );
    let days = |end: &str| status["certificate_seconds_left"][end].as_u64().unwrap() / 86_400;
    assert!(
        days("local") <= 3000 && days("remote") > days("local"),
        "{status}"
    );
}

cases! { tunnel_outlives_a_renewal_rekeys_and_outages, options();
    libreswan5_p256_peer_calls(Libreswan5, "p256", PEER_CALLS),
    strongswan_ed25519_peer_calls(Strongswan, "ed25519", PEER_CALLS);
    soak:
    libreswan4_rsa_we_call(Libreswan4, "rsa", WE_CALL),
    libreswan4_rsa_peer_calls(Libreswan4, "rsa", PEER_CALLS),
    libreswan4_p256_we_call(Libreswan4, "p256", WE_CALL),
    libreswan4_p256_peer_calls(Libreswan4, "p256", PEER_CALLS),
    libreswan4_p384_we_call(Libreswan4, "p384", WE_CALL),
    libreswan4_p384_peer_calls(Libreswan4, "p384", PEER_CALLS),
    libreswan4_p521_we_call(Libreswan4, "p521", WE_CALL),
    libreswan4_p521_peer_calls(Libreswan4, "p521", PEER_CALLS),
    libreswan5_rsa_we_call(Libreswan5, "rsa", WE_CALL),
    libreswan5_rsa_peer_calls(Libreswan5, "rsa", PEER_CALLS),
    libreswan5_p256_we_call(Libreswan5, "p256", WE_CALL),
    libreswan5_p384_we_call(Libreswan5, "p384", WE_CALL),
    libreswan5_p384_peer_calls(Libreswan5, "p384", PEER_CALLS),
    libreswan5_p521_we_call(Libreswan5, "p521", WE_CALL),
    libreswan5_p521_peer_calls(Libreswan5, "p521", PEER_CALLS),
    strongswan_rsa_we_call(Strongswan, "rsa", WE_CALL),
    strongswan_rsa_peer_calls(Strongswan, "rsa", PEER_CALLS),
    strongswan_p256_we_call(Strongswan, "p256", WE_CALL),
    strongswan_p256_peer_calls(Strongswan, "p256", PEER_CALLS),
    strongswan_p384_we_call(Strongswan, "p384", WE_CALL),
    strongswan_p384_peer_calls(Strongswan, "p384", PEER_CALLS),
    strongswan_p521_we_call(Strongswan, "p521", WE_CALL),
    strongswan_p521_peer_calls(Strongswan, "p521", PEER_CALLS),
    strongswan_ed25519_we_call(Strongswan, "ed25519", WE_CALL),
    strongswan5_rsa_we_call(Strongswan5, "rsa", WE_CALL),
    strongswan5_rsa_peer_calls(Strongswan5, "rsa", PEER_CALLS),
    openiked_rsa_we_call(Openiked, "rsa", WE_CALL),
    openiked_rsa_peer_calls(Openiked, "rsa", PEER_CALLS),
    openiked_p256_we_call(Openiked, "p256", WE_CALL),
    openiked_p256_peer_calls(Openiked, "p256", PEER_CALLS),
    openiked_p384_we_call(Openiked, "p384", WE_CALL),
    openiked_p384_peer_calls(Openiked, "p384", PEER_CALLS),
    openiked_p521_we_call(Openiked, "p521", WE_CALL),
    openiked_p521_peer_calls(Openiked, "p521", PEER_CALLS),
    ikeep_ed25519_we_call(Ikeep, "ed25519", WE_CALL),
}

/// `id` is how each end names the other, with `#` for the node's number.
fn other_ids_and_paddings_connect(lab: &Lab, id: &str, padding: &str, their_auth: &str) {
    let (near, far) = (lab.node(1, 1), lab.node(2, 1));
    let [first, second] = ["1", "2"].map(|number| id.replace('#', number));
    let own = plan(&near, &far, "rsa");
    let theirs = own.reversed().more(&format!(
        "local {{\nid = {second}\nauth = {their_auth}\n}}\nremote {{\nid = {first}\nauth = {their_auth}\n}}"
    ));
    let own = own.more(&format!(
        "local_id = '{first}'\nremote_id = '{second}'\nrsa_padding = '{padding}'"
    ));
    let (ours, peer) = daemons::both((&near, own), (&far, theirs), Strongswan);
    near.wait_for_cable(&far, &Cable::default(), PATIENCE);
    assert!(
        tunnels(&ours)[0]["certified_id"]
            .as_str()
            .unwrap()
            .ends_with(&second)
    );
    let scheme = if padding == "pss" {
        "RSA_EMSA_PSS"
    } else {
        "RSA_EMSA_PKCS1"
    };
    assert!(
        peer.log()
            .contains(&format!("authentication of '{first}' with {scheme}"))
    );
}

cases! { other_ids_and_paddings_connect, options();
    mail_pkcs1("ike@node#.lab", "pkcs1", "ike:rsa-sha256");
    soak:
    dns_pss("node#.lab", "pss", "ike:rsa/pss-sha256"),
    address_pss("192.0.2.#", "pss", "ike:rsa/pss-sha384-sha256"),
}
