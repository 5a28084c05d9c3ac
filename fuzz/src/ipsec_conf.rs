//! ipsec.conf: any text gives connections that the engine takes, or errors that are one line of text.

use ikeep::config::ipsec_conf::{Addresses, Conf};
use ikeep::config::nss::Database;

pub fn run(data: &[u8]) {
    let node = Addresses {
        own: [
            [192, 0, 2, 1].into(),
            [0x2001, 0xdb8, 0, 0, 0, 0, 0, 1].into(),
        ]
        .into(),
        towards: |_| Ok([192, 0, 2, 1].into()),
    };
    let mut nss = Database::new("/nonexistent".as_ref());
    let Ok(conf) = Conf::of_text(&String::from_utf8_lossy(data), &node, &mut nss) else {
        return;
    };
    let mut errors = conf.errors;
    for definition in conf.definitions.into_values() {
        match definition.outcome {
            Err(refusal) => errors.push(refusal.error),
            Ok(sound) => {
                let traffic = sound.connections.iter().map(|it| it.subnets);
                assert!(traffic.eq(definition.pairs.iter().map(|it| it.subnets)));
                assert!(sound.connections.iter().all(|it| it.check().is_ok()));
            }
        }
    }
    for error in errors {
        assert!(!error.message.contains(char::is_control), "{error:?}");
    }
}

pub fn seeds() -> Vec<Vec<u8>> {
    let monitor = "conn %default\n type=transport\n auto=route\n ike=aes_gcm256-sha2_256\n esp=aes_gcm256\n\
        conn a-in-1\n left=%defaultroute\n right=192.0.2.2\n authby=secret\n leftprotoport=udp/6081\n \
        rightprotoport=udp\n encapsulation=yes\n";
    let gateway = "config setup\n nssdir=/x\n ocsp-enable=no\nconn cable\n left=2001:db8::1\n right=%any\n \
        leftid=%fromcert\n rightid=\"O=a, CN=*\"\n rightca=%same\n leftcert=own\n leftrsasigkey=%cert\n \
        leftsubnets={10.1.0.0/24, fd00::/64}\n rightsubnet=10.2.0.0/24\n pfs=no\n esn=either\n leftikeport=4501\n";
    [
        monitor,
        gateway,
        include_str!("../../docs/examples/two-sites.conf"),
    ]
    .map(Vec::from)
    .into()
}
