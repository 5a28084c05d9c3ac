//! A model of another IKE daemon, which runs on a node in place of an engine. It shares no code
//! with the engine, and has one peer. Its SAs have no lifetime: a story tells it when to rekey.

mod child_exchanges;
mod children;
mod handshake;
mod host;
mod informational;
mod jobs;
mod profile;
mod rekey_ike;
mod window;

use std::collections::BTreeMap;
use std::time::Duration;

use ikeep::crypto::{Ivs, Secret};
use ikeep::ike::{Command, Connection, Path, Reqid, Subnets, Time};
use ikeep::wire::{EspSpi, Payload};

pub use profile::{Profile, Quirk};

use super::excuses::Excuse;
use super::{Rng, millis};
use children::Child;
use handshake::Call;
use jobs::Job;
use window::IkeSa;

/// Names an IKE SA. A later one has a higher number.
type Serial = u32;

struct Tunnel {
    connection: Connection,
    reqid: Reqid,
    /// It was told to initiate, and so makes a new child whenever it has none.
    keep_up: bool,
    create_at: Option<Time>,
    /// The inbound SPI of the child that it sends on.
    owner: Option<EspSpi>,
}

enum Output {
    /// The payloads are those inside the message.
    Send(Path, Vec<u8>, Vec<Payload>),
    /// Packets with this SPI may be lost.
    Excuse(EspSpi, Excuse),
    /// This tunnel's traffic may be lost until it has passed both ways again.
    Outage(Subnets, Excuse),
    Log(String),
}

pub struct Foreign {
    pub profile: Profile,
    /// How long it takes to answer CREATE_CHILD_SA, if it can mix up exchanges meanwhile.
    pub computing: Duration,
    /// How often it has mixed up two exchanges.
    pub mixups: usize,
    pub(super) running: bool,
    now: Time,
    rng: Rng,
    ivs: Ivs,
    psk: Option<Secret>,
    tunnels: BTreeMap<Subnets, Tunnel>,
    call: Option<Call>,
    ike_sas: BTreeMap<Serial, IkeSa>,
    serials: Serial,
    /// Oldest first.
    children: Vec<Child>,
    /// Deleted children whose inbound SA stays until then.
    lingering: Vec<(Time, Child)>,
    /// The requests that it has yet to send, each no sooner than its time.
    jobs: Vec<(Time, Job)>,
    /// A command has come since the last step.
    commanded: bool,
    next_liveness_check: Time,
    out: Vec<Output>,
}

impl Foreign {
    pub fn new(profile: Profile) -> Self {
        Self::with_rng(profile, Rng::new(0))
    }

    fn with_rng(profile: Profile, mut rng: Rng) -> Self {
        Self {
            profile,
            computing: millis(2),
            mixups: 0,
            running: false,
            now: Time::default(),
            ivs: Ivs::new(&mut rng),
            rng,
            psk: None,
            tunnels: BTreeMap::new(),
            call: None,
            ike_sas: BTreeMap::new(),
            serials: 0,
            children: Vec::new(),
            lingering: Vec::new(),
            jobs: Vec::new(),
            commanded: false,
            next_liveness_check: Time::default(),
            out: Vec::new(),
        }
    }

    fn has(&self, quirk: Quirk) -> bool {
        self.profile.has(quirk)
    }

    fn log(&mut self, text: impl Into<String>) {
        self.out.push(Output::Log(text.into()));
    }

    /// Any of its connections, for the IDs, addresses and ports that they share.
    fn settings(&self) -> Option<&Connection> {
        Some(&self.tunnels.values().next()?.connection)
    }

    fn named(&mut self, name: &str) -> Option<&mut Tunnel> {
        (self.tunnels.values_mut()).find(|tunnel| tunnel.connection.name == name)
    }

    /// It acts on commands in its next step, so those of one instant count together.
    fn command(&mut self, command: Command) -> Option<()> {
        let now = self.now;
        self.commanded = true;
        match command {
            Command::Add(connection) => {
                let highest = self.tunnels.values().map(|tunnel| tunnel.reqid.0).max();
                self.tunnels.entry(connection.subnets).or_insert(Tunnel {
                    connection: *connection,
                    reqid: Reqid(highest.unwrap_or(0) + 1),
                    keep_up: false,
                    create_at: None,
                    owner: None,
                });
            }
            Command::Initiate(name) => {
                let tunnel = self.named(&name)?;
                (tunnel.keep_up, tunnel.create_at) = (true, Some(now));
            }
            Command::Rekey { name, ike } => {
                let owner = self.named(&name)?.owner?;
                let job = match ike {
                    true => Job::RekeyIke(self.child(owner)?.ike),
                    false => Job::RekeyChild(owner),
                };
                self.jobs.push((now, job));
            }
            Command::Delete(name) => {
                let subnets = self.named(&name)?.connection.subnets;
                self.delete_tunnel(subnets);
            }
            _ => {}
        }
        Some(())
    }

    fn delete_tunnel(&mut self, subnets: Subnets) {
        self.tunnels.remove(&subnets);
        let mut jobs = Vec::new();
        for child in self.children.iter_mut().filter(|it| it.subnets == subnets) {
            (child.usable, child.disowned) = (false, true);
            jobs.push(Job::DeleteChild(child.inbound));
        }
        if self.tunnels.is_empty() {
            jobs = self.ike_sas.keys().copied().map(Job::DeleteIke).collect();
            self.jobs.clear();
            self.call = None;
        }
        let now = self.now;
        self.jobs.extend(jobs.into_iter().map(|job| (now, job)));
    }
}
