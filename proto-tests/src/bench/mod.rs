//! ikeep, Libreswan and strongSwan on the same work. See `docs/performance.md` for the method.

pub mod bare;
mod chart;
mod core;
mod cost;
mod endurance;
mod fleet;
mod floor;
mod kind;
mod mesh;
mod meter;
pub mod pure;
pub mod report;
mod restart;
mod scale;
mod sections;
mod site;
mod sites;
mod storm;
mod throughput;
mod vici;
mod whack;

use crate::lab::{self, Engine, Lab, Options};

/// In the order of the tables' columns.
const ENGINES: [Engine; 3] = [Engine::Ikeep, Engine::Strongswan, Engine::Libreswan5];

pub struct Part {
    pub name: &'static str,
    work: Work,
}

enum Work {
    /// In the lab, with the machine to itself.
    Esp(fn(&Lab)),
    /// The same, with certificates and Open vSwitch's tools at hand.
    Certified(fn(&Lab)),
    /// In the lab, on the host's own kernel.
    Native(fn(&Lab)),
    Plain(fn()),
}

pub const PARTS: [Part; 15] = [
    Part::new("cost", Work::Esp(cost::run)),
    Part::new("floor", Work::Esp(floor::run)),
    Part::new("kinds", Work::Certified(cost::of_other_kinds)),
    Part::new("mesh", Work::Certified(mesh::run)),
    Part::new("restart", Work::Esp(restart::run)),
    Part::new("whack", Work::Native(whack::run)),
    Part::new("sections", Work::Native(sections::run)),
    Part::new("throughput", Work::Esp(throughput::run)),
    Part::new("core", Work::Plain(core::run)),
    Part::new("scale", Work::Esp(scale::run)),
    Part::new("growth", Work::Certified(scale::of_other_kinds)),
    Part::new("sites", Work::Esp(sites::run)),
    Part::new("storm", Work::Esp(storm::run)),
    Part::new("idle", Work::Esp(endurance::idle)),
    Part::new("flat", Work::Esp(endurance::flat)),
];

pub fn part(name: &str) -> &'static Part {
    let found = PARTS.iter().find(|part| part.name == name);
    found.unwrap_or_else(|| panic!("{name:?} is none of {:?}", PARTS.map(|part| part.name)))
}

impl Part {
    const fn new(name: &'static str, work: Work) -> Self {
        Self { name, work }
    }

    pub fn run(&self) {
        let esp = match setting("SHARED") {
            Some(_) => Options::alone(),
            None => Options::exclusive(),
        }
        .limit(2 * 3600);
        match self.work {
            Work::Esp(scenario) => esp.run(scenario),
            Work::Certified(scenario) => {
                kind::Kind::prepare();
                lab::openvswitch_root();
                esp.run(scenario);
            }
            Work::Native(scenario) => Options::native().run(scenario),
            Work::Plain(work) => work(),
        }
    }
}

fn setting(name: &str) -> Option<String> {
    std::env::var(format!("IKEEP_BENCH_{name}")).ok()
}

/// `full`, or fewer for a trial run.
fn tunnels(full: usize) -> usize {
    setting("MOST").map_or(full, |most| full.min(most.parse().unwrap()))
}

/// Those of `all` that this run is to measure.
fn engines(all: &[Engine]) -> Vec<Engine> {
    let names = setting("ENGINES");
    let wanted = |engine: &Engine| names.as_ref().is_none_or(|it| it.contains(engine.name()));
    all.iter().copied().filter(wanted).collect()
}

fn title(engine: Engine) -> &'static str {
    match engine {
        Engine::Ikeep => "ikeep",
        Engine::Libreswan4 => "Libreswan 4.10",
        Engine::Libreswan5 => "Libreswan 5.2",
        Engine::Strongswan => "strongSwan 6.0",
        Engine::Strongswan5 => "strongSwan 5.9",
        Engine::Openiked => "OpenIKED 7.4",
    }
}
