//! The least that any daemon has to do for one end of an exchange: its cryptography, its datagrams and
//! its SAs. One thread does it here, so there is no wake-up, and nothing is parsed, logged or saved.

use super::bare::{self, REQUEST_BYTES};
use super::fleet::new_node;
use super::meter::{ms, own_cpu};
use super::report::record;
use crate::lab::{Family, Lab};
use crate::sim::{Rng, samples};
use ikeep::crypto::{Cipher, EspSuite, Group, IkeSuite, Prf, Protection};
use ikeep::ike::{EspMode, KernelOp, Reqid, Sa, SaId};
use ikeep::wire::EspSpi;
use ikeep::xfrm::Kernel;
use std::net::UdpSocket;

const ROUNDS: u32 = 100;

pub fn run(lab: &Lab) {
    let nodes = [new_node(lab), new_node(lab)];
    let addresses = nodes.each_ref().map(|it| it.address(Family::V4));
    let sockets =
        [0, 1].map(|it| nodes[it].enter(|| UdpSocket::bind((addresses[it], 500)).unwrap()));
    let mut kernel = nodes[0].enter(|| Kernel::open().unwrap());
    let protection = Protection::new(Cipher::Aes256Gcm, None).unwrap();
    let suite = IkeSuite {
        protection,
        prf: Prf::Sha512,
        group: Group::Ecp256,
        kem: None,
    };

    // Each exchange has a second one after it, and each end sends and receives once in both.
    let mut message = [0; REQUEST_BYTES];
    let datagrams = time(|_| {
        for (from, to) in [(0, 1), (1, 0)] {
            sockets[from]
                .send_to(&message, (addresses[to], 500))
                .unwrap();
            sockets[to].recv(&mut message).unwrap();
        }
    });
    let id = |round: u32, end: usize| SaId {
        spi: EspSpi(0x1000 + round),
        destination: addresses[end],
    };
    let keys = samples::keys(protection, &mut Rng::new(0));
    let add = |round, end| {
        let sa = Sa {
            id: id(round, end),
            source: addresses[1 - end],
            inbound: end == 0,
            reqid: Reqid(1 + round),
            suite: EspSuite {
                protection,
                group: None,
                kem: None,
                esn: true,
            },
            mode: EspMode::Tunnel,
            encapsulation: None,
            selector: None,
            interface: None,
            soft_packets: None,
        };
        KernelOp::AddSa(Box::new((sa, keys.clone())))
    };
    let mut apply = |ops: [KernelOp; 2]| assert!(kernel.apply(&ops).unwrap().is_empty());
    let added = time(|round| apply([0, 1].map(|end| add(round, end))));
    let removed = time(|round| apply([0, 1].map(|end| KernelOp::RemoveSa(id(round, end)))));
    for (row, both_ends, sas) in [
        (
            "A tunnel",
            time(|_| bare::handshake(suite, &message)),
            added,
        ),
        (
            "A child rekey",
            time(|_| bare::rekey(suite, false)),
            added + removed,
        ),
        ("An IKE rekey", time(|_| bare::rekey(suite, true)), 0.0),
    ] {
        record("floor", row, "Cryptography, ms", both_ends / 2.0);
        record("floor", row, "Datagrams and SAs, ms", datagrams + sas);
        record("floor", row, "Both, ms", both_ends / 2.0 + datagrams + sas);
    }
}

/// The CPU time of one round, in milliseconds. The first is not counted.
fn time(mut work: impl FnMut(u32)) -> f64 {
    work(0);
    let before = own_cpu();
    (1..=ROUNDS).for_each(work);
    ms(own_cpu() - before) / f64::from(ROUNDS)
}
