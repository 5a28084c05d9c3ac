//! From exec until 1,000 tunnels are there again, and the standby's takeover and hand-back.

use super::fleet::{Fleet, Shape};
use super::meter::{Profile, median, ms, timed};
use super::report::{Value, compare, record};
use super::site::{Site, WHACK};
use super::{ENGINES, engines, tunnels};
use crate::lab::{self, Engine, Lab, PATIENCE, Pod, Process, Signal};
use ikeep::control::{PLUTO_SOCKET, STANDBY_SOCKET};
use std::time::{Duration, Instant};

const ROW: &str = "Restart with 1,000 tunnels, ms";
const ROUNDS: usize = 5;
/// Long enough for the last owner to have wiped its keys.
const PAUSE_SECONDS: f64 = 1.5;
const CAP: Duration = Duration::from_secs(40);

pub fn run(lab: &Lab) {
    for engine in engines(&ENGINES) {
        let mut fleet = Fleet::new(lab, Shape::Peers, tunnels(1000));
        fleet.cable.encapsulated = true;
        let far = fleet.far(Engine::Ikeep);
        match engine {
            Engine::Ikeep => resume(fleet.near(engine).ready(), &far),
            _ => negotiate(fleet.near(engine), far),
        }
    }
}

/// A peer keeps nothing, so its restart is a first start. The far end shares the processor, and
/// its time is not held against the peer.
fn negotiate(mut near: Site, mut far: Site) {
    let (count, start) = (near.all().len(), Instant::now());
    let (far_cpu, finished) = far.meter().during("far end", || {
        near.gateway.start();
        near.gateway.listen();
        for index in near.all().take_while(|_| start.elapsed() < CAP) {
            near.add(index..index + 1);
            near.initiate(index..index + 1);
        }
        near.spis_become(start + CAP, |spis| spis.len() == 2 * count)
    });
    let took = Value::capped(ms(start.elapsed() - far_cpu), !finished);
    compare(ROW, near.gateway.engine, took);
}

fn wait_until_listed(pod: &Pod, socket: &str, count: usize) {
    let start = Instant::now();
    let mut whack = pod.command(&format!("{WHACK} --trafficstatus --ctlsocket {socket}"));
    while whack.output().stdout.lines().count() != count {
        assert!(start.elapsed().as_secs() < PATIENCE, "not all are listed");
    }
}

/// Kills ikeep, and times the next process from its exec until it has listed every tunnel.
pub fn restart(site: &mut Site) -> Duration {
    site.gateway.stop(Signal::SIGKILL);
    let restarted = timed(|| {
        site.gateway.launch();
        wait_until_listed(&site.gateway.pod, PLUTO_SOCKET, site.all().len());
    });
    restarted.0
}

/// Returns once the primary has moved its state to the standby's directory.
pub fn start_standby(site: &Site, pod: &Pod) -> Process {
    let standby = pod.command("ikeep standby");
    let standby = standby.env("IKEEP_STATE_DIR", "/host/state");
    let standby = standby.spawn("standby");
    lab::wait_until("the state moves", PATIENCE, || {
        site.gateway.log().contains("moved the state")
    });
    standby
}

fn resume(mut near: Site, far: &Site) {
    near.connect();
    let (spis, count) = (near.spis(), near.all().len());
    let profile = Profile::of_all("restart");
    let restarts = (0..ROUNDS).map(|_| ms(restart(&mut near)));
    let restarted = Value::exact(median(restarts));
    drop(profile);
    compare(ROW, Engine::Ikeep, restarted);

    let node = near.gateway.node.clone();
    let pings = node.ping(&far.gateway.node, 20);
    let unguarded = median((0..ROUNDS).map(|_| ms(restart(&mut near))));
    drop(pings);
    let standby = Pod::new(&node, Engine::Ikeep);
    let _standby = start_standby(&near, &standby);
    let pings = node.ping(&far.gateway.node, 20);
    near.gateway.stop(Signal::SIGKILL);
    wait_until_listed(&standby, STANDBY_SOCKET, count);
    let round = |_| {
        let pod = &near.gateway.pod;
        lab::sleep(PAUSE_SECONDS);
        let (hand_back, primary) = timed(|| {
            let primary = pod.command(&near.gateway.command).spawn("primary");
            wait_until_listed(pod, PLUTO_SOCKET, count);
            primary
        });
        lab::sleep(PAUSE_SECONDS);
        let (takeover, ()) = timed(|| {
            drop(primary);
            wait_until_listed(&standby, STANDBY_SOCKET, count);
        });
        (ms(takeover), ms(hand_back))
    };
    let (takeovers, hand_backs): (Vec<_>, Vec<_>) = (0..ROUNDS).map(round).unzip();
    let loss = pings.finish();
    assert_eq!(near.spis(), spis, "the SAs changed");
    for (row, value) in [
        ("Restart with no standby, from exec, ms", unguarded),
        ("Takeover, from SIGKILL, ms", median(takeovers)),
        ("Hand-back, from exec, ms", median(hand_backs)),
        ("Pings sent", loss.sent() as f64),
        ("Pings lost", loss.lost() as f64),
    ] {
        record("standby", row, "1,000 tunnels", value);
    }
}
