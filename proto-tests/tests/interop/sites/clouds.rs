//! The examples for cloud VPNs, against a strongSwan that has the settings from each cloud's manual.

use super::plan::{self, Plan};
use super::routed::with_interface;
use super::{kill_and_start, wait_until_up};
use crate::config;
use crate::support::cases;
use proto_tests::lab::Engine::Strongswan;
use proto_tests::lab::{self, Cable, Lab, Options, PATIENCE};

/// The cloud's end answers, and is behind no NAT unless `encap` pretends so.
fn example_connects(lab: &Lab, cloud: &str, ike: &str, esp: &str, encap: &str) {
    let path = lab::checkout().join(format!("docs/examples/{cloud}.toml"));
    let toml = std::fs::read_to_string(path).unwrap();
    let near = lab.node(1, 1);
    let start_router = |link: u8| {
        let far = lab.node(2 + link, 1);
        let plan = with_interface(
            Plan::between(&near, &far).reversed(),
            &far,
            Strongswan,
            link,
        )
        .more(&format!("proposals = {ike}\nencap = {encap}\nmobike = no"))
        .more_for_child(&format!("esp_proposals = {esp}"));
        far.ip(&format!("route add 10.1.0.0/16 dev ipsec{link}"));
        plan::started(&far, Strongswan, &[plan])
    };
    let routers = [0, 1].map(start_router);
    let mut ours = config::host(&near, &toml, &[&format!("{cloud}1"), &format!("{cloud}2")]);
    crate::overtakers::load_modules(&near);
    config::start(&mut ours);
    near.ip("route add 10.2.0.0/16 dev ipsec0\nroute add 10.3.0.0/16 dev ipsec1");
    wait_until_up(&ours);

    kill_and_start(&mut ours);
    for (router, name) in routers.iter().zip([1, 2]) {
        let far = &router.node;
        near.wait_for_cable(far, &Cable::default(), PATIENCE);
        let pings = near.ping(far, 50);
        for rekey in [&|| router.run("swanctl --rekey --child site0"), &|| {
            ours.run(&format!("ikeep rekey {cloud}{name}"))
        }] as [&dyn Fn() -> String; 2]
        {
            let spis = far.spis();
            rekey();
            lab::wait_until("the child is rekeyed", PATIENCE, || {
                far.spis().is_disjoint(&spis)
            });
        }
        pings.finish().assert_none_lost();
    }
}

cases! { example_connects, Options::light();
    aws("aws", "aes128-aes256-sha1-sha256-modp1024-modp2048,aes128gcm16-aes256gcm16-prfsha1-prfsha256-modp1024-modp2048-ecp256", "aes128-aes256-sha1-sha256-modp1024-modp2048,aes128gcm16-aes256gcm16-modp1024-modp2048-ecp256", "yes");
    soak:
    azure("azure", "aes256-sha384-ecp384", "aes256gcm16-ecp384", "no"),
    google("google", "aes256gcm16-prfsha256-modp2048", "aes256gcm16-modp2048", "no"),
}
