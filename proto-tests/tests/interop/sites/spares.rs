//! Two peers for the same subnets.

use super::plan::{self, Plan};
use super::{causes, kill_and_start, wait_until_up};
use crate::support::{assert_we_leaked_nothing, cases};
use proto_tests::lab::Engine::{Ikeep, Libreswan5, Strongswan};
use proto_tests::lab::{self, Cable, Engine, Family, Lab, Node, Options, PATIENCE};
use std::net::{SocketAddr, UdpSocket};
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

const DPD_DELAY: Duration = Duration::from_secs(2);
const PERIOD: Duration = Duration::from_millis(20);

fn socket(node: &Node, address: SocketAddr) -> UdpSocket {
    let socket = node.enter(|| UdpSocket::bind(address)).unwrap();
    socket.set_nonblocking(true).unwrap();
    socket
}

fn traffic_moves_to_the_spare_and_back(lab: &Lab, engine: Engine) {
    let [near, first, spare] = [1, 2, 3].map(|number| lab.node(number, 1));
    let target = SocketAddr::new(first.inner(0, Family::V4), 7000);
    spare.ip(&format!("addr add {} dev lo", target.ip()));
    let to_first =
        Plan::between(&near, &first).more(&format!("dpd_delay = {}", DPD_DELAY.as_secs()));
    let to_spare = Plan {
        name: "spare".into(),
        peer: spare.address(Family::V4),
        ..to_first.clone()
    }
    .more("priority = 1");
    let _peers = [(&first, &to_first), (&spare, &to_spare)]
        .map(|(node, plan)| plan::started(node, engine, &[plan.reversed()]));
    let capture = lab.capture();
    let mut ours = plan::started(&near, Ikeep, &[to_spare, to_first]);
    wait_until_up(&ours);
    near.wait_for_cable(&first, &Cable::default(), PATIENCE);
    assert_eq!(
        near.probe(near.inner(0, Family::V4), &spare, target.ip())
            .inbound
            .lost,
        [0; 0]
    );

    let sender = socket(&near, SocketAddr::new(near.inner(0, Family::V4), 0));
    let receivers = [&first, &spare].map(|node| (node.number, socket(node, target)));
    // For each ping, the node that it has reached.
    let (reached, done) = (Mutex::new(Vec::<Option<u8>>::new()), AtomicBool::new(false));
    let sent = || reached.lock().unwrap().len();
    let receive = || {
        let mut number = 0usize.to_be_bytes();
        for (node, socket) in &receivers {
            while socket.recv(&mut number).is_ok() {
                reached.lock().unwrap()[usize::from_be_bytes(number)] = Some(*node);
            }
        }
    };
    let wait_for_pings_at = |node: &Node| {
        let from = sent();
        lab::wait_until(
            &format!("pings reach node {}", node.number),
            PATIENCE,
            || reached.lock().unwrap()[from..].contains(&Some(node.number)),
        );
    };
    let start = std::time::Instant::now();
    let failed = std::thread::scope(|scope| {
        scope.spawn(|| {
            while !done.load(Ordering::Relaxed) && start.elapsed().as_secs() < 3 * PATIENCE {
                let number = sent();
                reached.lock().unwrap().push(None);
                let _ = sender.send_to(&number.to_be_bytes(), target);
                std::thread::sleep(PERIOD);
                receive();
            }
        });
        wait_for_pings_at(&first);
        let failed = sent();
        first.unplug();
        wait_for_pings_at(&spare);
        assert!(
            causes(&ours).contains(&"no_answer".into()),
            "{:?}",
            causes(&ours)
        );
        kill_and_start(&mut ours);
        wait_for_pings_at(&spare);
        first.plug();
        wait_for_pings_at(&first);
        kill_and_start(&mut ours);
        wait_for_pings_at(&first);
        done.store(true, Ordering::Relaxed);
        failed
    });
    lab::sleep(0.5);
    receive();

    let reached = reached.into_inner().unwrap();
    let runs: Vec<_> = reached
        .chunk_by(|a, b| a == b)
        .map(|it| (it[0], it.len()))
        .collect();
    let [(Some(2), before), (None, lost), (Some(3), _), (Some(2), _)] = runs[..] else {
        panic!("the pings went to {runs:?}");
    };
    let outage = PERIOD * lost as u32;
    lab::figure(format!(
        "the spare had the traffic after {outage:?}, at a dpd_delay of {DPD_DELAY:?}"
    ));
    assert!(before + 1 >= failed && outage <= DPD_DELAY + Duration::from_secs(5));
    assert_we_leaked_nothing(&capture);
}

cases! { traffic_moves_to_the_spare_and_back, Options::default();
    strongswan(Strongswan);
    soak:
    libreswan5(Libreswan5),
    ikeep(Ikeep),
}
