//! The gateway's calls, a process each, at native speed. strongSwan has no whack.

use super::fleet::{Fleet, Shape};
use super::meter::{median, ms, timed};
use super::report::{Value, compare};
use super::site::{WHACK, process};
use super::{engines, tunnels};
use crate::lab::{Engine, Lab, Signal};

const ROUNDS: usize = 5;
const POLLS: usize = 100;

pub fn run(lab: &Lab) {
    let ways = [
        ("/usr/sbin/ipsec whack", "`ipsec whack`"),
        (WHACK, "bare `whack`"),
    ];
    let engines = engines(&[Engine::Ikeep, Engine::Libreswan5]);
    for ((program, way), &engine) in ways
        .iter()
        .flat_map(|way| engines.iter().map(move |it| (way, it)))
    {
        let (adds, polls): (Vec<_>, Vec<_>) =
            (0..ROUNDS).map(|_| round(lab, engine, program)).unzip();
        let (adds, polls) = (Value::exact(median(adds)), Value::exact(median(polls)));
        compare(&format!("1,000 adds by {way}, ms"), engine, adds);
        compare(
            &format!("One `--trafficstatus` by {way}, ms"),
            engine,
            polls,
        );
    }
}

fn round(lab: &Lab, engine: Engine, program: &str) -> (f64, f64) {
    let mut site = Fleet::new(lab, Shape::Peers, tunnels(1000)).near(engine);
    let gateway = &mut site.gateway;
    gateway.start();
    gateway.listen();
    let calls = gateway.connections.iter().map(|it| it.add_call(engine));
    let calls: Vec<_> = calls.collect();
    let times = gateway.pod.enter(|| {
        let (adds, ()) = timed(|| calls.iter().for_each(|call| drop(process(program, call))));
        let poll = |_| ms(timed(|| process(program, "--trafficstatus")).0);
        (ms(adds), median((0..POLLS).map(poll)))
    });
    gateway.stop(Signal::SIGKILL);
    times
}
