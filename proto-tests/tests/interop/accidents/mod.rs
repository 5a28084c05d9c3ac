//! A seeded run of random operating accidents. `IKEEP_SEED` deals the same accidents again.
//!
//! Each round starts from a healthy site. Something goes wrong and stays wrong, a few blows fall
//! meanwhile, and then the cause is put right. Throughout, nothing may leave in the clear but just
//! after a flush of the policies, and status must tell the truth. Afterwards the site must recover.

mod auditor;
mod catalogue;
mod service;
mod site;
mod watch;

use crate::support::overtakers::{Delays, assert_only_overtakers_lost};
use crate::support::{cases, one_sided};
use catalogue::{Blow, Condition};
use proto_tests::lab::{self, Engine, Lab, Options, PATIENCE, Signal};
use site::{Layout, Role, Site};
use std::time::{Duration, Instant};
use watch::{PING_MS, RECOVERY, WINDOW, Watch};

/// Deals every card once before it deals any again, so that a short run misses none.
struct Deck<T> {
    all: Vec<T>,
    left: Vec<T>,
}

impl<T: Clone> Deck<T> {
    fn new(all: Vec<T>) -> Self {
        let left = Vec::new();
        Self { all, left }
    }

    fn deal(&mut self, dice: &mut fastrand::Rng) -> T {
        if self.left.is_empty() {
            self.left = self.all.clone();
            dice.shuffle(&mut self.left);
        }
        self.left.pop().unwrap()
    }
}

fn seed() -> u64 {
    match std::env::var("IKEEP_SEED") {
        Ok(text) => text.parse().expect("IKEEP_SEED is one number here"),
        Err(_) => lab::scale(1, fastrand::u64(..1_000_000)),
    }
}

fn site_outlives_random_accidents(lab: &Lab, layout: Layout, peer: Engine, encapsulated: bool) {
    let (seed, rounds) = (seed(), lab::scale(7, 24));
    println!("IKEEP_SEED={seed}");
    let cable = one_sided().pairs(&[(0, 0), (1, 1)]);
    let cable = cable.encapsulated(encapsulated);
    // The peer never calls, so each recovery is ikeep's doing.
    let (node, mut peer) = (lab.node(1, 2), lab.gateway(2, peer));
    peer.connect(&node, &cable.reversed());
    let (site, threads) = Site::start(&node, &peer.node, layout, &cable);
    let mut watch = Watch::start(lab, &site);

    let mut dice = fastrand::Rng::with_seed(seed);
    let (mut conditions, mut blows) = (Deck::new(Condition::all()), Deck::new(Blow::all()));
    let (mut struck, mut flushes, mut widest, mut slowest) = (0, 0, 0, Duration::ZERO);
    for round in 1..=rounds {
        let condition = conditions.deal(&mut dice);
        let count = lab::scale(2, dice.usize(1..=3));
        let mut hand: Vec<_> = (0..count).map(|_| blows.deal(&mut dice)).collect();
        // Only a process that runs can repair a flush, so flushes come before any kill.
        hand.sort_by_key(|blow| blow.flushes() == 0);
        println!("round {round}: {hand:?} while {condition:?}");
        lab::note(format_args!("round {round}: {condition:?}"));
        condition.begin(&site);
        for blow in hand {
            lab::note(format_args!("{blow:?}"));
            watch.check();
            blow.strike(&site, &mut dice.fork());
            struck += 1;
            if blow.flushes() > 0 {
                flushes += 1;
                widest = widest.max(watch.excuse(blow.flushes()));
            }
            lab::sleep(dice.f64().powi(2) * lab::scale(0.5, 3.0));
        }
        // An untruth has to be able to outlast the tolerance. While all passes there can be none.
        let dwell = dice.f64();
        match node.reaches(&peer.node, &cable) {
            true => lab::sleep(dwell * lab::scale(0.5, 8.0)),
            false => wait_while_nothing_passes(&site),
        }
        lab::note("the cause is put right");
        condition.end(&site);
        let put_right = Instant::now();
        if condition.is_in_a_file() {
            lab::wait_until("the reload is accepted", RECOVERY, || site.reload());
        }
        watch.wait_for_health(&site);
        let took = put_right.elapsed();
        println!("  recovered in {took:.1?}");
        slowest = slowest.max(took);
    }
    assert_state_can_be_resumed(lab, &site, &watch);

    assert!(threads.iter().all(|thread| !thread.is_finished()));
    let findings = watch.auditor.findings();
    assert!(findings.looks > rounds);
    lab::figure(format_args!(
        "seed {seed}, {layout:?} against {}: {rounds} rounds with {struck} blows; {} packets in the \
         clear after {flushes} flushes, at most {widest} after one; {} looks at status, wrongly up \
         for at most {:.1?}; slowest recovery {slowest:.1?}",
        peer.engine.name(),
        watch.excused,
        findings.looks,
        findings.longest_untruth,
    ));
}

/// Waits for a little more than the auditor's tolerance at most.
fn wait_while_nothing_passes(site: &Site) {
    let start = Instant::now();
    while start.elapsed().as_secs() < 7 && !site.node.reaches(&site.peer, &site.cable) {
        lab::sleep(0.3);
    }
}

/// A recovery is whole only if the next crash is free again.
fn assert_state_can_be_resumed(lab: &Lab, site: &Site, watch: &Watch) {
    let starts = site.service(Role::Primary).starts;
    let pings = site.node.ping(&site.peer, PING_MS);
    let capture = lab.capture();
    site.with_process(Role::Primary, |process| process.signal(Signal::SIGKILL));
    lab::wait_until("it is started again", PATIENCE, || {
        site.service(Role::Primary).starts > starts
    });
    watch.wait_for_health(site);
    capture.seen().assert_not_negotiated_again();
    assert_only_overtakers_lost(&pings.finish(), &capture, &Delays::default());
}

/// The long form steps the clock, so it shares its guest with no other scenario.
fn options() -> Options {
    lab::scale(Options::default(), Options::alone())
}

cases! { site_outlives_random_accidents, options();
    pod_libreswan4_encapsulated(Layout::Pod, Engine::Libreswan4, true);
    soak:
    host_libreswan5(Layout::Host, Engine::Libreswan5, false),
}

#[test]
#[ignore = "for `make soak`"]
fn host_outlives_random_accidents_against_strongswan() {
    options()
        .run(|lab| site_outlives_random_accidents(lab, Layout::Host, Engine::Strongswan, true));
}

#[test]
fn the_watch_notices_an_untruth_and_a_leak() {
    Options::light().run(|lab| {
        let (node, mut peer) = (lab.node(1, 1), lab.gateway(2, Engine::Ikeep));
        peer.connect(&node, &one_sided().reversed());
        let (site, _threads) = Site::start(&node, &peer.node, Layout::Host, &one_sided());
        let watch = Watch::start(lab, &site);
        // ikeep cannot know what the peer does with a packet once it has decrypted it.
        peer.node.nft(
            "table ip deaf { chain it { type filter hook input priority 0; ip saddr 10.1.0.1 drop; }; }",
        );
        lab::wait_until("the auditor objects", PATIENCE, || {
            watch.auditor.findings().fault.is_some()
        });
        assert_eq!(watch.leaked(), 0);
        site.with_process(Role::Primary, |process| process.signal(Signal::SIGSTOP));
        node.ip("xfrm policy flush");
        lab::wait_until("the leak is seen", PATIENCE, || watch.leaked() > WINDOW);
    });
}
