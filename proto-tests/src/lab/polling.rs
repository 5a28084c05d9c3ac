//! The gateway's `--trafficstatus`, every five seconds for as long as it leads.

use super::Pod;
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::time::Duration;

const INTERVAL: Duration = Duration::from_secs(5);

/// Dropping it ends the polls.
pub(super) struct Polling {
    _stop: Sender<()>,
}

impl Polling {
    pub fn start(pod: Pod) -> Self {
        let (_stop, stopped) = mpsc::channel();
        std::thread::spawn(move || {
            while stopped.recv_timeout(INTERVAL) == Err(RecvTimeoutError::Timeout) {
                // The gateway only logs a poll that fails.
                pod.command("/usr/sbin/ipsec whack --trafficstatus")
                    .output();
            }
        });
        Self { _stop }
    }
}
