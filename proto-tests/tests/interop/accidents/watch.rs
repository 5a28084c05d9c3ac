//! What must hold at every instant of a run, and what counts as a recovery.

use super::auditor::Auditor;
use super::site::{ROLES, Site};
use proto_tests::lab::{self, Capture, Lab, PATIENCE, Pings};
use std::sync::Arc;
use std::time::Instant;

pub const PING_MS: u64 = 20;
/// How many pings may leave in the clear between a flush of the policies and ikeep's repair.
pub const WINDOW: usize = 10;
/// A frozen process has to be ended, and then a retry can be half a minute away.
pub const RECOVERY: u64 = 2 * PATIENCE;

/// Says what is still wrong, if anything is.
fn check_health(site: &Site) -> Result<(), String> {
    if let Some(role) = ROLES.into_iter().find(|role| site.is_stopped(*role)) {
        return Err(format!("{role:?} is still frozen"));
    }
    if let Some(pair) = site.cable.pairs.iter().find(|it| !site.passes(**it)) {
        return Err(format!("the pair {pair:?} passes nothing"));
    }
    let directories = site.state_directories();
    if let Some(directory) = directories.iter().find(|it| !it.join("manifest").exists()) {
        return Err(format!("{directory:?} has no manifest"));
    }
    for role in ROLES {
        let status = site.status(role).ok_or(format!("{role:?}: no status"))?;
        let (node, tunnels) = (&status["node"], status["tunnels"].as_array().unwrap());
        let mut notes = node["notes"].as_array().unwrap().iter();
        let is_well = node["primary"] == true
            && node["standbys"] == 1
            && node["save_error"].is_null()
            && notes.all(|note| note["level"] != "error")
            && tunnels
                .iter()
                .all(|it| it["problem"].is_null() || it["name"] == "roamer")
            && site.cable.pairs.iter().all(|it| site.is_up(&status, *it));
        if !is_well {
            let problems: Vec<_> = tunnels
                .iter()
                .map(|it| (&it["state"], &it["problem"]))
                .collect();
            return Err(format!("{role:?}: {node} {problems:?}"));
        }
    }
    // The waiting tunnel may tell of its last caller, but no stranger makes the node unhealthy.
    match site.healthz() {
        Ok(answer) if answer.starts_with("HTTP/1.1 200") => {}
        answer => return Err(format!("/healthz: {answer:?}")),
    }
    Ok(())
}

/// Pings, a capture and an auditor, for as long as it lives.
pub struct Watch {
    capture: Capture,
    _pings: Pings,
    pub auditor: Auditor,
    /// How many packets have left in the clear after flushes.
    pub excused: usize,
}

impl Watch {
    /// Returns once the site is healthy.
    pub fn start(lab: &Lab, site: &Arc<Site>) -> Self {
        site.node.wait_for_cable(&site.peer, &site.cable, PATIENCE);
        let watch = Self {
            capture: lab.capture(),
            _pings: site.node.ping(&site.peer, PING_MS),
            auditor: Auditor::start(site.clone()),
            excused: 0,
        };
        watch.wait_for_health(site);
        watch
    }

    pub fn leaked(&self) -> usize {
        let seen = self.capture.seen();
        seen.cleartext.get(&1).map_or(0, |all| all - self.excused)
    }

    #[track_caller]
    pub fn check(&self) {
        assert_eq!(self.leaked(), 0, "packets left in the clear");
        let fault = self.auditor.findings().fault;
        assert_eq!(fault, None, "status says up while nothing passes");
    }

    /// Gives a flush its window, and returns how many packets left in it.
    pub fn excuse(&mut self, flushes: usize) -> usize {
        for _ in 0..2 * WINDOW {
            lab::sleep(PING_MS as f64 / 1000.0);
        }
        let leaked = self.leaked();
        assert!(leaked <= flushes * WINDOW, "{leaked} packets in the clear");
        self.excused += leaked;
        leaked
    }

    #[track_caller]
    pub fn wait_for_health(&self, site: &Site) {
        let start = Instant::now();
        while let Err(fault) = check_health(site) {
            self.check();
            assert!(start.elapsed().as_secs() < RECOVERY, "no recovery: {fault}");
            lab::sleep(0.3);
        }
        self.check();
    }
}
