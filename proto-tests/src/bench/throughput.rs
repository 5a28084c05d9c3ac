//! TCP through one tunnel, with the same engine at both ends, so that both SAs have its settings.

use super::fleet::{Fleet, Shape};
use super::meter::median;
use super::report::{Value, compare};
use super::site::Site;
use super::{ENGINES, engines};
use crate::lab::{self, Engine, Family, Lab, PATIENCE, Process};
use regex_lite::Regex;

const ROUNDS: usize = 5;

struct Link {
    near: Site,
    far: Site,
    _server: Process,
}

pub fn run(lab: &Lab) {
    let link = |engine| Link::new(lab, engine);
    let links: Vec<_> = engines(&ENGINES).into_iter().map(link).collect();
    // The engines take turns, so that a slow spell of the machine falls on all of them.
    let round = |_| links.iter().map(Link::megabits).collect::<Vec<_>>();
    let rounds: Vec<_> = (0..ROUNDS).map(round).collect();
    for (index, link) in links.iter().enumerate() {
        let rate = Value::exact(median(rounds.iter().map(|round| round[index])));
        compare("ESP throughput, Mbit/s", link.near.gateway.engine, rate);
    }
}

impl Link {
    fn new(lab: &Lab, engine: Engine) -> Self {
        let fleet = Fleet::new(lab, Shape::Subnets, 1);
        let (near, far) = (fleet.near(engine).ready(), fleet.far(engine));
        near.connect();
        let node = &far.gateway.node;
        (near.gateway.node).wait_for_cable(node, &fleet.cable, PATIENCE);
        let same_suite = |sa: &lab::Sa| sa.esn && sa.text.contains("rfc4106(gcm(aes))");
        assert!(node.sas().iter().all(same_suite), "{:?}", node.sas());
        let server = node.command("iperf3 --server --forceflush");
        let server = server.spawn(&format!("iperf-{}", engine.name()));
        lab::wait_until("iperf3 listens", PATIENCE, || {
            server.log().contains("listening")
        });
        Self {
            near,
            far,
            _server: server,
        }
    }

    fn megabits(&self) -> f64 {
        let node = &self.near.gateway.node;
        let from = node.inner(0, Family::V4);
        let to = self.far.gateway.node.inner(0, Family::V4);
        let client = format!("iperf3 --client {to} --bind {from} --time 1 --format k");
        let output = node.command(&client).ok();
        let received = Regex::new(r"(\d+) Kbits/sec +receiver").unwrap();
        let kilobits: f64 = received.captures(&output).unwrap()[1].parse().unwrap();
        kilobits / 1e3
    }
}
