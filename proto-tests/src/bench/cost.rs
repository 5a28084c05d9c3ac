//! CPU and memory per tunnel in either role, always opposite a strongSwan.

use super::fleet::Fleet;
use super::kind::Kind;
use super::meter::{ms, poll};
use super::report::{Value, compare};
use super::site::Site;
use super::{ENGINES, engines, title, tunnels};
use crate::lab::{self, Engine, Lab, ML_PLUGIN};
use std::ops::Range;
use std::time::{Duration, Instant};

/// Tunnels that go through each step first, unmeasured: an emulator is slow to run new code, and
/// every engine sets something up on first use.
const WARM_UP: usize = 4;
/// How many tunnels of the further kinds are started at a time.
const TURN: usize = 10;
/// For one step. Libreswan can need a minute for its tunnels.
const CAP: Duration = Duration::from_secs(100);

pub fn run(lab: &Lab) {
    for role in [Role::Responder, Role::Initiator] {
        for engine in engines(&ENGINES) {
            Trial::new(lab, engine, role, Kind::Psk).run();
        }
    }
}

/// Libreswan is left out of this, since it is so far behind strongSwan with a PSK already.
pub fn of_other_kinds(lab: &Lab) {
    for kind in Kind::BEYOND_PSK {
        if !kind.works_with_strongswan() {
            println!("{} is left out, since {ML_PLUGIN} is not set", kind.title());
            continue;
        }
        for role in [Role::Responder, Role::Initiator] {
            for engine in engines(&[Engine::Ikeep, Engine::Strongswan]) {
                let unit = format!("{} tunnel", kind.title());
                Trial::new(lab, engine, role, kind).measure(&unit, Trial::connect_in_turns);
            }
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Role {
    Responder,
    Initiator,
}

struct Trial {
    near: Site,
    far: Site,
    role: Role,
}

/// Does something to these tunnels, and tells whether it was over by the deadline.
type Step = fn(&Trial, Range<usize>, Instant) -> bool;

impl Trial {
    fn new(lab: &Lab, engine: Engine, role: Role, kind: Kind) -> Self {
        let fleet = Fleet::of_kind(lab, kind, WARM_UP + tunnels(100));
        Self {
            far: fleet.far(Engine::Strongswan),
            near: fleet.near(engine).ready(),
            role,
        }
    }

    fn run(mut self) {
        if !self.measure("tunnel", Self::connect) {
            return;
        }
        let (near, far) = (&self.near.gateway.node, &self.far.gateway.node);
        near.ping(far, 10).finish().assert_none_lost();
        if self.role == Role::Responder {
            // ikeep trims its heap two seconds after a burst.
            lab::sleep(2.5);
            let (engine, meter) = (self.near.gateway.engine, self.near.meter());
            for (row, kb) in [
                ("Memory with 100 tunnels, MB", meter.resident_kb()),
                ("Memory less pages of files, MB", meter.anonymous_kb()),
            ] {
                compare(row, engine, Value::exact(kb / 1024.0));
            }
        }
        let _ = self.measure("child rekey", Self::rekey_children)
            && self.measure("IKE rekey", Self::rekey_ike_sas);
    }

    fn measure(&mut self, unit: &str, step: Step) -> bool {
        let (engine, meter) = (self.near.gateway.engine, self.near.meter());
        let role = match self.role {
            Role::Responder => "responder",
            Role::Initiator => "initiator",
        };
        let row = format!("CPU per {unit} as {role}, ms");
        let warm = step(self, 0..WARM_UP, Instant::now() + CAP);
        assert!(warm, "{row}: {} fails the warm-up", title(engine));
        let which = WARM_UP..self.near.all().end;
        let count = which.len() as f64;
        let (cpu, finished) = meter.during(&format!("{} {row}", engine.name()), || {
            step(self, which, Instant::now() + CAP)
        });
        compare(&row, engine, Value::capped(ms(cpu) / count, !finished));
        finished
    }

    fn starter(&self) -> &Site {
        match self.role {
            Role::Responder => &self.far,
            Role::Initiator => &self.near,
        }
    }

    fn bring_up(&self, which: Range<usize>, deadline: Instant) -> bool {
        let sas = 2 * which.end;
        self.starter().initiate(which);
        let mut ends = [&self.near, &self.far].into_iter();
        ends.all(|end| end.spis_become(deadline, |spis| spis.len() == sas))
    }

    /// All at once, signatures would keep the emulated far end busy until the initiator starts anew.
    fn connect_in_turns(&self, which: Range<usize>, deadline: Instant) -> bool {
        let mut firsts = which.clone().step_by(TURN);
        firsts.all(|first| self.bring_up(first..which.end.min(first + TURN), deadline))
    }

    fn connect(&self, which: Range<usize>, deadline: Instant) -> bool {
        let finished = self.bring_up(which, deadline);
        // Libreswan runs its last helper after the SAs are in.
        lab::sleep(1.0);
        finished
    }

    /// Until the old SAs are gone.
    fn rekey_children(&self, which: Range<usize>, deadline: Instant) -> bool {
        let (old, renewed) = (self.near.spis(), 2 * which.len());
        self.starter().rekey_children(which);
        self.near.spis_become(deadline, |spis| {
            spis.len() == old.len() && spis.difference(&old).count() == renewed
        })
    }

    fn rekey_ike_sas(&self, which: Range<usize>, deadline: Instant) -> bool {
        let done = which.end;
        self.starter().rekey_ike_sas(which);
        poll(deadline, || {
            let log = self.far.gateway.log();
            let count = |words| memchr::memmem::find_iter(log.as_bytes(), words).count();
            count("] rekeyed between") == done && count("IKE_SA deleted") == done
        })
    }
}
