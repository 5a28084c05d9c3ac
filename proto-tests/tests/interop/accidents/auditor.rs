//! Compares what status says with what really passes, all through a run.

use super::site::{Role, Site};
use proto_tests::lab;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

/// How long status may call a tunnel up that passes nothing.
const TOLERANCE: Duration = Duration::from_secs(5);
/// A machine that stalls between two looks proves nothing, so it takes this many in a row too.
const FEWEST_LOOKS: usize = 6;

#[derive(Clone, Copy, Default)]
pub struct Findings {
    /// How often a tunnel's status was compared with a ping each way.
    pub looks: usize,
    /// The longest time for which a tunnel was wrongly called up.
    pub longest_untruth: Duration,
    /// The pair of subnets for which that went past the tolerance.
    pub fault: Option<(u8, u8)>,
}

pub struct Auditor {
    findings: Arc<Mutex<Findings>>,
    thread: std::thread::JoinHandle<()>,
}

impl Auditor {
    pub fn start(site: Arc<Site>) -> Self {
        let findings = Arc::<Mutex<Findings>>::default();
        let shared = findings.clone();
        let thread = std::thread::spawn(move || audit(&site, &shared));
        Self { findings, thread }
    }

    pub fn findings(&self) -> Findings {
        assert!(!self.thread.is_finished(), "the auditor has failed");
        *self.findings.lock().unwrap()
    }
}

fn audit(site: &Site, findings: &Mutex<Findings>) {
    // For each pair, the times of the latest looks that found it wrongly called up.
    let mut untruths = vec![Vec::new(); site.cable.pairs.len()];
    loop {
        let role = match site.service(Role::Primary).process {
            Some(_) => Role::Primary,
            None => Role::Standby,
        };
        let status = site.status(role);
        for (&pair, untruth) in site.cable.pairs.iter().zip(&mut untruths) {
            let called_up = status.as_ref().is_some_and(|it| site.is_up(it, pair));
            match called_up && !site.passes(pair) {
                true => untruth.push(Instant::now()),
                false => untruth.clear(),
            }
            let lasted = untruth.first().map(Instant::elapsed).unwrap_or_default();
            let mut findings = findings.lock().unwrap();
            findings.looks += usize::from(status.is_some());
            findings.longest_untruth = findings.longest_untruth.max(lasted);
            if lasted > TOLERANCE && untruth.len() >= FEWEST_LOOKS {
                findings.fault = Some(pair);
            }
        }
        lab::sleep(0.4);
    }
}
