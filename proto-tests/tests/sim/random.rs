//! Random runs. `IKEEP_SOAK=1` makes them 100,000, and `IKEEP_SEED` picks one (`7`) or some (`7-99`).

use std::num::NonZero;
use std::thread;

use ikeep::crypto::Random;
use ikeep::ike::*;
use ikeep::pki::Credentials;
use ikeep::wire::{Datagram, Exchange};

use crate::support::*;

const RUNS_IN_CI: u64 = 2000;
const RUNS_IN_CI_FOR_EACH_PROFILE: u64 = 400;
const RUNS_IN_SOAK: u64 = 100_000;

struct Run {
    setup: Setup,
    world: World,
    rng: Rng,
    /// Faults that no daemon can hide are allowed too, and so is the loss of packets.
    harsh: bool,
    /// How often each node has got a new certificate.
    renewals: [u64; 3],
}

impl Run {
    /// With a PSK and without ML-KEM, which is what the seeds that are kept below need.
    fn new(seed: u64, profile: Option<Profile>) -> Self {
        Self::laid_out(seed, profile, false, Setup::classic)
    }

    /// The seed picks how two ikeeps authenticate, and whether they have ML-KEM.
    fn varied(seed: u64, profile: Option<Profile>, site: bool) -> Self {
        Self::laid_out(seed, profile, site, |setup| match (profile, seed % 4) {
            (None, 0) => setup.classic(),
            (None, 1) => setup.certified(),
            _ => setup,
        })
    }

    /// `site`: the subnets are those of one tunnel in ikeep.toml, and so may share a child.
    fn laid_out(
        seed: u64,
        profile: Option<Profile>,
        site: bool,
        vary: impl Fn(Setup) -> Setup,
    ) -> Self {
        let mut rng = Rng::new(seed);
        let mode = rng.pick(&[
            Mode::Both,
            Mode::Both,
            Mode::OneWay,
            Mode::Client,
            Mode::Natted,
        ]);
        let mut setup = Setup::with(mode, rng.pick(&[1, 1, 2, 3]));
        (setup.seed, setup.ipv6) = (rng.u64(), rng.percent(10));
        if mode == Mode::Both && rng.percent(10) && profile.is_none() {
            (setup.nodes, setup.subnets) = (3, 1);
        }
        if rng.percent(20) {
            setup.ike = IkeSettings::default();
        }
        setup.ike.force_encapsulation = rng.percent(25);
        if rng.percent(20) {
            setup.ike.lifetime = secs(rng.within(60..200));
            setup.child.lifetime = secs(rng.within(60..200));
        }
        setup.child.rekey_packets = rng.percent(10).then_some(60);
        setup.foreign = profile.map(|profile| (rng.pick(&[A, B]), profile));
        if site {
            (setup.nodes, setup.subnets) = (2, rng.pick(&[2, 3, 4, 4]));
            (setup.site, setup.route_based) = (Some(2), rng.percent(30));
        }
        let setup = vary(setup);
        let (mut world, harsh) = (setup.build(), rng.percent(50));
        if let Some((node, _)) = setup.foreign {
            world.foreign(node).computing = millis(rng.pick(&[2, 2, 20, 300]));
        }
        world.traffic.lossy = harsh;
        Self {
            setup,
            world,
            rng,
            harsh,
            renewals: [0; 3],
        }
    }

    /// `node` if it runs ikeep, and otherwise `remote`, which then does.
    fn engine(&self, node: usize, remote: usize) -> usize {
        match self.world.nodes[node].foreign {
            Some(_) => remote,
            None => node,
        }
    }

    fn weather(&mut self) {
        let (network, rng) = (&mut self.world.network, &mut self.rng);
        network.loss = rng.pick(&[0, 0, 10, if self.harsh { 60 } else { 25 }]);
        network.duplication = rng.pick(&[0, 0, 30]);
        network.jitter = rng.pick(&[0, 30, 800]);
        self.world.traffic.idle = rng.percent(30);
    }

    /// Something that must cost no packet.
    fn disturb(&mut self, node: usize, remote: usize) {
        let engine = self.engine(node, remote);
        let (world, rng) = (&mut self.world, &mut self.rng);
        let index = rng.below(self.setup.subnets);
        let rekey = |world: &mut World, node, remote, ike| {
            let name = self.setup.name(remote, index);
            // It may not be up just now.
            world.command(node, Command::Rekey { name, ike }).ok();
        };
        match rng.below(10) {
            0 | 1 => rekey(world, node, remote, rng.percent(40)),
            2 | 3 => {
                rekey(world, node, remote, rng.percent(40));
                world.run(millis(rng.pick(&[0, 0, 15, 25])));
                rekey(world, remote, node, rng.percent(40));
            }
            4..=6 => {
                world.nodes[engine].crash = Some(Crash {
                    after: rng.below(12),
                    down: millis(rng.pick(&[0, 5, 700, 4000, 20_000])),
                    standby: rng.percent(40),
                });
            }
            7 => {
                let connection = self.setup.connection(node, remote, self.setup.subnets);
                let mirror = self.setup.connection(remote, node, self.setup.subnets);
                world.add(node, connection, self.setup.initiates(node, remote));
                world.add(remote, mirror, self.setup.initiates(remote, node));
            }
            8 => self.forge(),
            _ => self.weather(),
        }
    }

    /// Damages a message, or reflects it to its sender.
    fn forge(&mut self) {
        let (world, rng) = (&mut self.world, &mut self.rng);
        let recent = world.seen.iter().rev().take(4);
        let recent: Vec<_> = recent
            .filter(|it| it.header.exchange != Exchange::IKE_SA_INIT)
            .collect();
        if recent.is_empty() {
            return;
        }
        let Seen {
            mut path,
            mut bytes,
            ..
        } = rng.pick(&recent).clone();
        if rng.percent(70) {
            let at = rng.below(bytes.len());
            bytes[at] ^= 1 << rng.below(8);
            (path.local, path.remote) = (path.remote, path.local);
        }
        world.deliver(path, &Datagram::frame(path.local.port(), &bytes), true);
    }

    fn damage(&mut self, node: usize, remote: usize) {
        let engine = self.engine(node, remote);
        let (world, rng) = (&mut self.world, &mut self.rng);
        let index = rng.below(self.setup.subnets);
        let host = &mut world.nodes[engine];
        match rng.below(9) {
            0 => world.reboot(node, millis(rng.pick(&[100, 5000, 60_000]))),
            1 => {
                world.network.isolated.insert(node);
                world.run(secs(rng.pick(&[2, 10, 50, 400])));
                world.network.isolated.clear();
            }
            2 => {
                if let Some(nat) = &mut world.nodes[A].nat {
                    let moved = self.setup.address(rng.pick(&[100, 101]));
                    *nat = Nat::new(moved, rng.within(1..30_000) as u16);
                }
            }
            3 => {
                host.kernel.sas.retain(|_, _| rng.percent(60));
                host.kernel.policies.retain(|_, _| rng.percent(80));
                host.kernel.event_loss = rng.pick(&[0, 50]);
                world.kernel_event(engine, KernelEvent::Changed);
            }
            4 => {
                host.store = Store::default();
                world.restart(engine, secs(1), false);
            }
            5 => {
                world.delete(node, &self.setup.name(remote, index));
                world.run(millis(rng.pick(&[0, 1500, 2010, 9000])));
                let connection = self.setup.connection(node, remote, index);
                world.add(node, connection, self.setup.initiates(node, remote));
            }
            6 if self.setup.ike.signatures => {
                // One node revokes the other's certificate, and that one gets a new one soon after.
                let [old, new] = [0, 1].map(|more| {
                    let until = Time(u64::from(u32::MAX) + 1000 * (self.renewals[remote] + more));
                    pki::ROOT.issue_node_with(remote, pki::valid(Time(0), until))
                });
                let install =
                    |world: &mut World, node: usize, change: &dyn Fn(&mut Credentials)| {
                        let mut credentials =
                            Credentials::clone(world.nodes[node].certificates.as_ref().unwrap());
                        change(&mut credentials);
                        world.set_certificates(node, credentials.into());
                    };
                let first = pki::ROOT.issue_node(remote);
                let lists = [pki::ROOT.revoke(&[&first, &old])];
                install(world, node, &|it| {
                    it.trust = pki::trust(&[&pki::ROOT], &lists, &[])
                });
                world.run(millis(rng.pick(&[0, 10, 5000])));
                install(world, remote, &|it| it.own = new.own().into());
                self.renewals[remote] += 1;
            }
            6 => {
                let psk = rng.bytes(20);
                for node in 0..world.nodes.len() {
                    world.set_psk(node, Some(psk.as_slice().into()));
                    world.run(millis(rng.pick(&[0, 10, 5000])));
                }
            }
            7 => {
                host.holds_ports = false;
                world.restart(engine, secs(rng.pick(&[1, 100, 400])), rng.percent(50));
            }
            _ => {
                host.kernel.refuses = [rng.pick(&OpKind::ALL), rng.pick(&OpKind::ALL)].into();
                world.run(secs(2));
                world.nodes[engine].kernel.refuses.clear();
            }
        }
    }

    fn play(mut self) {
        let nodes = self.setup.nodes;
        self.weather();
        self.world.start_all();
        for _ in 0..self.rng.within(3..12) {
            let pause = self.rng.pick(&[0, 12, 45, 600, 3000, 3000, 12_000]);
            self.world.run(millis(pause));
            let node = self.rng.below(nodes);
            let remote = (node + 1 + self.rng.below(nodes - 1)) % nodes;
            if self.harsh && self.rng.percent(40) {
                self.damage(node, remote);
            } else {
                self.disturb(node, remote);
            }
        }
        let world = &mut self.world;
        world.run(secs(5));
        (world.network, world.traffic.idle) = Default::default();
        for node in &mut world.nodes {
            (node.crash, node.kernel.event_loss) = (None, 0);
        }
        world.run(secs(2));
        let limit = minutes(if self.harsh { 20 } else { 8 });
        prove_alive(world, limit);
    }
}

/// Rare coincidences that the soak has turned up. They mean the same only while `Run` is unchanged.
#[test]
fn runs_in_which_a_working_ike_sa_looks_lost_end_well() {
    for seed in [1876, 4754, 8529, 23_028, 46_159, 57_228, 65_131, 80_027] {
        Run::new(seed, None).play();
    }
}

/// More of those. In turn, Libreswan 4.10 as a client is stuck after a mixed-up rekey, Libreswan takes
/// up two children in another order than ikeep, it has children that ikeep lacks or the reverse, the
/// kernel refuses its newest child, and a strict peer takes up a child very late.
#[test]
fn runs_in_which_the_peer_sees_things_differently_end_well() {
    let runs = [
        (Profile::Libreswan4, &[12_410, 66_913, 72_386][..]),
        (Profile::Libreswan4, &[52_281, 74_842, 98_972]),
        (Profile::Libreswan4, &[43_934, 56_856]),
        (Profile::Libreswan5, &[47_971, 67_809]),
        (Profile::Strict, &[74_622, 98_272]),
    ];
    for (profile, seeds) in runs {
        (seeds.iter()).for_each(|seed| Run::new(*seed, Some(profile)).play());
    }
}

#[test]
fn random_runs_break_no_invariant_and_end_in_agreement() {
    random_runs(None, false, RUNS_IN_CI);
}

#[test]
fn random_runs_of_sites_break_no_invariant_and_end_in_agreement() {
    random_runs(None, true, RUNS_IN_CI_FOR_EACH_PROFILE);
}

against_each_profile!(random_runs_of_sites, |profile| {
    random_runs(Some(profile), true, RUNS_IN_CI_FOR_EACH_PROFILE / 4)
});

against_each_profile!(random_runs, |profile| {
    random_runs(Some(profile), false, RUNS_IN_CI_FOR_EACH_PROFILE)
});

fn random_runs(profile: Option<Profile>, site: bool, runs_in_ci: u64) {
    let seeds = match std::env::var("IKEEP_SEED") {
        Ok(text) => {
            let (first, last) = text.split_once('-').unwrap_or((&text, &text));
            first.parse().unwrap()..last.parse::<u64>().unwrap() + 1
        }
        Err(_) => 0..if soaking() { RUNS_IN_SOAK } else { runs_in_ci },
    };
    let threads = thread::available_parallelism().map_or(1, NonZero::get);
    let fails = |seed: &u64| {
        let result = quietly(|| Run::varied(*seed, profile, site).play());
        result
            .map_err(|why| eprintln!("IKEEP_SEED={seed}: {why}"))
            .is_err()
    };
    let failed: Vec<u64> = thread::scope(|scope| {
        let work = |first| {
            let share = seeds.clone().skip(first).step_by(threads);
            scope.spawn(move || Vec::from_iter(share.filter(fails)))
        };
        let workers: Vec<_> = (0..threads).map(work).collect();
        workers
            .into_iter()
            .flat_map(|it| it.join().unwrap())
            .collect()
    });
    if let Some(&seed) = failed.iter().min() {
        Run::varied(seed, profile, site).play();
        panic!("seed {seed} failed only once");
    }
}

/// The old child's Delete comes on one IKE SA while its stand-in on another has no outbound SA yet,
/// since nothing has confirmed it or its rekey is being lost.
#[test]
fn runs_in_which_a_delete_comes_early_lose_nothing() {
    for seed in [202_135, 202_138, 204_493] {
        Run::varied(seed, None, true).play();
    }
}

/// The answer that makes a child is lost for seconds, while the older child's IKE SA only seems to be.
#[test]
fn runs_in_which_an_answer_is_lost_for_long_lose_nothing() {
    for seed in [301_429, 302_977] {
        Run::varied(seed, None, false).play();
    }
}

/// A stand-in is confirmed, but shares its reqid with an outbound SA that the peer does not have yet.
#[test]
fn a_run_in_which_a_stand_in_has_an_unconfirmed_twin_loses_nothing() {
    Run::varied(300_322, None, true).play();
}
