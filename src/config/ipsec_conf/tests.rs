use std::time::Duration;

use super::{Addresses, Auto, Conf, Reader};
use crate::config::nss::Database;
use crate::crypto::{Cipher, Group, Integrity, Prf};
use crate::ike::{Connection, EspMode, Origin};

const SITE: &str = "conn site\n left=192.0.2.1\n right=192.0.2.2\n leftsubnet=10.1.0.0/24\n \
    rightsubnet=10.2.0.0/24\n authby=secret\n auto=start\n";

fn read(text: &str) -> Conf {
    let node = Addresses {
        own: [[192, 0, 2, 1].into()].into(),
        towards: |_| Ok([192, 0, 2, 1].into()),
    };
    Conf::of_text(text, &node, &mut Database::new("/nowhere".as_ref())).unwrap()
}

fn connections(text: &str) -> Vec<Connection> {
    let conf = read(text);
    let sound = conf.definitions.values().flat_map(|it| &it.outcome);
    sound.flat_map(|it| it.connections.clone()).collect()
}

#[track_caller]
fn site(more: &str) -> Connection {
    let outcome = read(&format!("{SITE} {more}\n"))
        .definitions
        .remove("site")
        .unwrap()
        .outcome;
    outcome.unwrap().connections.remove(0)
}

#[test]
fn text_as_people_save_it_reads_like_the_clean_one() {
    let clean = connections(SITE);
    assert_eq!(clean.len(), 1);
    for text in [
        SITE.replace('\n', "\r\n"),
        SITE.replace('\n', "\r"),
        SITE.replace("\n ", "\n\n\t"),
        SITE.replace("\n ", "\n"),
        SITE.replace('=', " = ").replace('\n', "  # a comment\n"),
        SITE.to_uppercase().replace("SITE", "site"),
        SITE.replace("secret", "\"secret\"").trim_end().into(),
        format!("version 2.0\nconfig setup\n plutodebug=none\n{SITE}"),
        SITE.replace("left", "other")
            .replace("right", "left")
            .replace("other", "right"),
    ] {
        assert_eq!(connections(&text), clean, "{text}");
    }
}

#[test]
fn own_settings_count_more_than_also_and_that_more_than_defaults() {
    let text = format!(
        "conn %default\n ikelifetime=1h\n salifetime=1h\n dpddelay=1h\n encapsulation=yes\n\
         {SITE} keylife=3h\n also=base\n encapsulation=\nconn base\n also=site\n ikelifetime=2h\n salifetime=2h\n"
    );
    let found = connections(&text).pop().unwrap();
    let hours = [
        found.ike.dpd_delay,
        found.ike.lifetime,
        found.child.lifetime,
    ];
    assert_eq!(hours, [1, 2, 3].map(Duration::from_hours));
    assert!(!found.ike.force_encapsulation);
}

#[test]
fn monitors_sections_are_two_connections_in_transport_mode() {
    let section = |name, near, far| {
        format!(
            "conn {name}\n left=%defaultroute\n right=192.0.2.2\n authby=secret\n leftprotoport={near}\n rightprotoport={far}\n"
        )
    };
    let text = "conn %default\n keyingtries=%forever\n type=transport\n auto=route\n ikev2=insist\n"
        .to_owned()
        + &section("a-in-1", "udp/6081", "udp")
        + &section("a-out-1", "udp", "udp/6081");
    let found = connections(&text);
    let traffic = Vec::from_iter(found.iter().map(|it| it.subnets.to_string()));
    assert_eq!(
        traffic,
        [
            "192.0.2.1/32[udp/6081] <-> 192.0.2.2/32[udp]",
            "192.0.2.1/32[udp] <-> 192.0.2.2/32[udp/6081]"
        ]
    );
    assert!(
        found
            .iter()
            .all(|it| (it.child.mode, it.origin) == (EspMode::Transport, Origin::RoutedSection))
    );
}

#[test]
fn weak_algorithms_are_left_out_of_a_list_and_pfs_is_required() {
    let found = site(
        "ike=3des-sha2_256,aes256-sha1+sha2_512;dh2+dh19,aes_gcm-sha1\n esp=aes_gcm_c128+aes-sha2_256",
    );
    let [ike] = &found.ike.proposals[..] else {
        panic!("{:?}", found.ike.proposals);
    };
    assert_eq!(
        (&ike.ciphers[..], &ike.integrities[..]),
        (&[Cipher::Aes256Cbc][..], &[Integrity::Sha512][..])
    );
    assert_eq!(
        (&ike.prfs[..], &ike.groups[..]),
        (&[Prf::Sha512][..], &[Group::Ecp256][..])
    );
    let ciphers = Vec::from_iter(found.child.proposals.iter().map(|it| it.ciphers.clone()));
    assert_eq!(
        ciphers,
        [
            vec![Cipher::Aes128Gcm],
            vec![Cipher::Aes256Cbc, Cipher::Aes128Cbc]
        ]
    );
    let may_lack_pfs = |more| {
        site(more)
            .child
            .proposals
            .iter()
            .any(|it| it.groups.contains(&None))
    };
    assert_eq!([may_lack_pfs(""), may_lack_pfs("pfs=no")], [false, true]);
}

#[test]
fn what_would_change_security_or_traffic_spoils_its_own_section_only() {
    for (line, said) in [
        ("compress=yes", "8: compress: \"yes\" is not supported"),
        ("ikev2=no", "8: ikev2"),
        ("type=drop", "8: type"),
        ("leftupdown=/bin/script", "8: leftupdown"),
        (
            "vti-interface=vti0",
            "8: \"vti-interface\" is unknown or not supported",
        ),
        ("authby=null", "8: authby"),
        ("authby=rsasig", "1: leftcert"),
        ("ike=aes-sha1", "8: ike: ikeep has no suite"),
        ("esp=aes_gmc256", "8: esp: ikeep knows no algorithm"),
        ("also=nothing", "8: also: there is no `conn`"),
        ("leftid \"@a", "8: expected KEY=VALUE"),
        ("leftid=\"@a", "8: the quote is not closed"),
        ("auto=strat", "8: auto"),
        ("type=transport", "1: transport mode is between two hosts"),
    ] {
        let other = SITE.replace("site", "other").replace("10.2", "10.3");
        let conf = read(&format!("{SITE} {line}\n{other}"));
        let [faulty, sound] = ["site", "other"].map(|it| conf.definitions.get(it).unwrap());
        let error = faulty.outcome.as_ref().unwrap_err().error.to_string();
        assert!(error.contains(said), "{error}");
        assert!(faulty.auto >= Auto::Route && faulty.pairs.len() == 1 && sound.outcome.is_ok());
    }
}

#[test]
fn traffic_that_a_refused_section_was_not_to_encrypt_is_not_dropped() {
    for line in ["type=passthrough", "mark=1/1"] {
        let site = read(&format!("{SITE} {line}\n"))
            .definitions
            .remove("site")
            .unwrap();
        assert!(site.outcome.is_err() && site.pairs.is_empty());
    }
}

#[test]
fn mistyped_heading_lends_its_settings_to_no_section_and_may_hide_one() {
    let conf = read(&format!("{SITE}con other\n rightsubnet=0.0.0.0/0\n"));
    assert_eq!(
        conf.definitions
            .get("site")
            .unwrap()
            .outcome
            .as_ref()
            .unwrap()
            .connections,
        connections(SITE)
    );
    assert!(!conf.is_complete && conf.errors.len() == 1);
}

#[test]
fn includes_are_followed_once_and_an_unreadable_file_counts_as_it_was() {
    let folder = tempfile::tempdir().unwrap();
    let path = |name: &str| folder.path().join(name);
    std::fs::write(path("ipsec.conf"), "include *.conf\ninclude missing\n").unwrap();
    std::fs::write(
        path("site.conf"),
        format!("\u{feff}{SITE}include ipsec.conf\n"),
    )
    .unwrap();
    let mut reader = Reader::new(&path("ipsec.conf"), None);
    assert!(reader.refresh(false) && !reader.refresh(false));
    assert!(reader.conf.is_complete && reader.conf.definitions.len() == 1);

    std::fs::remove_file(path("ipsec.conf")).unwrap();
    assert!(reader.refresh(false));
    assert!(!reader.conf.is_complete && reader.conf.definitions.len() == 1);
}
