//! The operator's part in certificate mode: it signs the requests that gateways leave with the broker.

use crate::api;
use crate::control_plane::ControlPlane;
use base64::prelude::{BASE64_STANDARD, Engine};
use proto_tests::lab;
use serde_json::{Value, json};
use std::fs;

/// The annotation of a request that has been served.
pub const SIGNED: &str = "submariner.io/csr-request-signed";

fn openssl(server: &ControlPlane, arguments: &str) -> Vec<u8> {
    let output = server
        .command(&format!("openssl {arguments}"))
        .output()
        .unwrap();
    assert!(output.status.success(), "{output:?}");
    output.stdout
}

fn sign(server: &ControlPlane, broker: &str, secret: &Value, days: u32) {
    let request = BASE64_STANDARD
        .decode(secret["data"]["csr.pem"].as_str().unwrap())
        .unwrap();
    server.write("request.pem", String::from_utf8(request).unwrap());
    server.write("usages", "keyUsage=critical,digitalSignature,keyEncipherment,dataEncipherment\nextendedKeyUsage=clientAuth\n");
    let by_ca = format!(
        "-CA {broker}.crt -CAkey {broker}.key -days {days} -copy_extensions copy -extfile usages"
    );
    let certificate = openssl(server, &format!("x509 -req -in request.pem {by_ca}"));
    let ca = fs::read(api::home().join(format!("{broker}.crt"))).unwrap();
    let data = json!({"tls.crt": BASE64_STANDARD.encode(certificate), "ca.crt": BASE64_STANDARD.encode(ca)});
    let patch = json!({"metadata": {"annotations": {SIGNED: "true"}}, "data": data});
    let name = secret["metadata"]["name"].as_str().unwrap();
    server.kubectl(&format!(
        "-n {broker} patch secret {name} --type=merge -p {patch}"
    ));
}

/// Serves one broker until the program ends. A first certificate lasts 100 days, and a renewed one 365.
/// Inside the lab it does nothing.
pub fn start(broker: String) {
    let make_ca = format!(
        "req -x509 -newkey rsa:2048 -nodes -keyout {broker}.key -out {broker}.crt -days 3650 -subj /O=submariner.io/CN=submariner-ca"
    );
    if api::with_server(|server| openssl(server, &make_ca)).is_none() {
        return;
    }
    let serve = move |server: &ControlPlane| {
        let secrets: Value =
            serde_json::from_str(&server.kubectl(&format!("-n {broker} get secrets -o json")))
                .unwrap();
        for secret in secrets["items"].as_array().unwrap() {
            if secret["metadata"]["annotations"][SIGNED].is_null() {
                let days = if secret["data"]["tls.crt"].is_null() {
                    100
                } else {
                    365
                };
                sign(server, &broker, secret, days);
            }
        }
    };
    std::thread::spawn(move || {
        while api::with_server(&serve).is_some() {
            lab::sleep(2.0);
        }
    });
}
