//! Every algorithm, against a strongSwan that allows one suite per tunnel.

use crate::support::cases;
use proto_tests::lab::{self, Cable, Connection, Engine, Gateway, Lab, Mode, Options};

const PROTECTIONS: [&str; 8] = [
    "aes128gcm16",
    "aes256gcm16",
    "aes128-sha256",
    "aes128-sha384",
    "aes128-sha512",
    "aes256-sha256",
    "aes256-sha384",
    "aes256-sha512",
];
const PRFS: [&str; 3] = ["prfsha256", "prfsha384", "prfsha512"];
const GROUPS: [&str; 7] = [
    "modp2048",
    "modp3072",
    "modp4096",
    "ecp256",
    "ecp384",
    "ecp521",
    "curve25519",
];

/// The list lengths share no factor, so 8 steps meet each algorithm and 168 each IKE suite.
fn suite(step: usize) -> (String, String) {
    let (ike, prf, group) = (PROTECTIONS[step % 8], PRFS[step % 3], GROUPS[step % 7]);
    let esp = PROTECTIONS[(step + step / 8 + 1) % 8];
    let pfs = if step % 8 == 7 {
        String::new()
    } else {
        format!("-{group}")
    };
    let esn = if step.is_multiple_of(2) {
        "esn"
    } else {
        "noesn"
    };
    (format!("{ike}-{prf}-{group}"), format!("{esp}{pfs}-{esn}"))
}

/// strongSwan picks its proposals by address, so each suite gets an address of its own there.
fn address(subnet: u8) -> String {
    format!("192.0.2.{}", 100 + subnet)
}

fn every_suite_connects_and_rekeys(lab: &Lab, mode: Mode) {
    let (near, far) = (lab.node(1, 8), lab.node(2, 8));
    let addresses = (0..8).map(|subnet| format!("addr add {}/24 dev eth0\n", address(subnet)));
    far.ip(&addresses.collect::<String>());

    for first in (0..lab::scale(8, 168)).step_by(8) {
        let mut ours = Gateway::started(&near, Engine::Ikeep);
        let mut peer = Gateway::started(&far, Engine::Strongswan);
        let (mut our_ends, mut their_ends) = (Vec::new(), Vec::new());
        for subnet in 0..8 {
            let (ike, esp) = suite(first + usize::from(subnet));
            println!("subnet {subnet}: {ike}, {esp}");
            let cable = Cable::default()
                .mode(mode)
                .pairs(&[(subnet, subnet)])
                .proposals(&ike, &esp);
            let mut our_end = cable.connections(&near, &far).remove(0);
            if mode == Mode::Client {
                our_end.remote_host = address(subnet);
            }
            let mut their_end = cable.reversed().connections(&far, &near).remove(0);
            their_end.local_host = address(subnet);
            our_ends.push(our_end);
            their_ends.push(their_end);
        }
        if mode == Mode::Client {
            peer.add(&their_ends);
            ours.add(&our_ends);
            check(&ours, &peer);
        } else {
            ours.add(&our_ends);
            peer.add(&their_ends);
            check(&peer, &ours);
        }
        ours.run("ikeep cleanup");
        peer.stop(lab::Signal::SIGTERM);
    }
}

/// The child made by IKE_AUTH has no PFS, so rekey it, under an IKE SA that is rekeyed too.
fn check(initiator: &Gateway, responder: &Gateway) {
    let (near, far) = (&initiator.node, &responder.node);
    let pairs: Vec<_> = (0..8).map(|subnet| (subnet, subnet)).collect();
    let all = Cable::default().pairs(&pairs);
    near.wait_for_cable(far, &all, 2 * lab::PATIENCE);
    let first = near.wait_for_children(far, 8);

    let names = || {
        initiator
            .connections
            .iter()
            .map(|Connection { name, .. }| name)
    };
    let mut ends = [initiator, responder].into_iter();
    let strongswan = ends.find(|end| end.engine == Engine::Strongswan).unwrap();
    let logged = |text: &str| strongswan.log().matches(text).count();
    let (earlier, established) = (logged("] rekeyed between"), logged("] established between"));
    names().for_each(|name| initiator.rekey_ike(name));
    lab::wait_until("8 IKE rekeys", lab::PATIENCE, || {
        logged("] rekeyed between") == earlier + 8
    });
    names().for_each(|name| initiator.rekey_child(name));
    lab::wait_until("8 child rekeys", lab::PATIENCE, || {
        near.spis().is_disjoint(&first)
    });

    assert!(near.reaches(far, &all));
    assert_eq!(
        logged("] established between"),
        established,
        "negotiated anew"
    );
    near.wait_for_children(far, 8);
    assert_eq!(near.sas().iter().filter(|sa| sa.esn).count(), 8);
}

cases! { every_suite_connects_and_rekeys, Options::alone();
    as_initiator(Mode::Client);
    soak:
    as_responder(Mode::Server),
}
