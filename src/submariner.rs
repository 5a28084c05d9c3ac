//! What ikeep can tell of Submariner's gateway from its calls, and how long it waits for one.
//!
//! The gateway never says that it has stopped leading, and never deletes a connection that it has
//! forgotten over a restart. Both have to be read from the calls that do not come.

use std::time::Duration;

use crate::ike::{Controller, Identity, PeerKey, Time};

/// A gateway that leads calls every 5 s.
const CALL_GAP: Duration = Duration::from_secs(8);
/// A gateway that has lost its lease keeps calling until it notices, which takes less than this.
const LEASE_DOUBT: Duration = Duration::from_secs(20);
/// A resumed connection that the gateway does not add again within this time is deleted.
const ADD_AFTER_RESUME: Duration = Duration::from_secs(10 * 60);
const ADD_AFTER_DELETE: Duration = Duration::from_secs(10);
/// It covers a NAT discovery that gets no answer, which takes 61 s.
const ADD_AFTER_SERVER_RESTART: Duration = Duration::from_secs(75);

/// The gateway imports its certificate beside its other work, and allows itself 30 s for that.
pub const IMPORT_TIME: Duration = Duration::from_secs(35);

/// Whether a connection is the gateway's, which gives up a cable for good once a call for it has failed.
pub fn is_cable(name: &str) -> bool {
    name.starts_with("submariner-cable-")
}

#[derive(Debug, Default, Clone, Copy)]
pub enum Gateway {
    #[default]
    Absent,
    /// It has begun to poll after a pause, in which it may have lost its lease.
    Returning {
        since: Time,
        last_call: Time,
    },
    Leading {
        last_call: Time,
    },
}

impl Controller for Gateway {
    fn time_to_add_after_resume(&self) -> Duration {
        ADD_AFTER_RESUME
    }

    /// The gateway deletes a connection and adds it again whenever a preferred server restarts, and
    /// it names the two ends only where one is such a server.
    fn time_to_add_after_delete(&self, peer: &PeerKey) -> Duration {
        match peer.remote_id {
            Identity::Address(_) => ADD_AFTER_DELETE,
            _ => ADD_AFTER_SERVER_RESTART,
        }
    }

    /// Only a leader makes calls for connections.
    fn note_call(&mut self, now: Time, defines: bool) {
        let (leading, unbroken) = (Self::Leading { last_call: now }, |at| now < at + CALL_GAP);
        *self = match *self {
            _ if defines => leading,
            Self::Leading { last_call } if unbroken(last_call) => leading,
            Self::Returning { since, last_call } if unbroken(last_call) => {
                match now.since(since) >= LEASE_DOUBT {
                    true => leading,
                    false => Self::Returning {
                        since,
                        last_call: now,
                    },
                }
            }
            _ => Self::Returning {
                since: now,
                last_call: now,
            },
        };
    }

    fn leads_until(&self) -> Time {
        match *self {
            Self::Leading { last_call } => last_call + CALL_GAP,
            Self::Absent | Self::Returning { .. } => Time::default(),
        }
    }

    fn has_led_since(&self, time: Time) -> bool {
        matches!(*self, Self::Leading { last_call } if last_call >= time + LEASE_DOUBT)
    }
}
