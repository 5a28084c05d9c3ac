//! The level at which each of the engine's events is logged.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use tracing::{debug, error, info, warn};

use super::STRANGER;
use crate::ike::{Cause, Dropped, Event, EventKind};

const SUMMARY_INTERVAL: Duration = Duration::from_secs(60);
/// A few stray datagrams are normal after any rekey, and not worth a line.
const SUMMARY_FLOOR: u64 = 10;

#[derive(Default)]
pub struct Events {
    drops: BTreeMap<Dropped, u64>,
    summarised: Option<Instant>,
}

impl Events {
    pub fn log(&mut self, Event { connection, kind }: &Event) {
        let (connection, event) = (connection.as_deref(), label(kind));
        match kind {
            EventKind::Dropped { why, .. } => {
                debug!(connection, event, "{kind}");
                self.summarise(*why);
            }
            EventKind::Failed(cause) if connection.is_none() || by_a_stranger(cause) => {
                warn!(target: STRANGER, connection, event, "{kind}");
            }
            EventKind::Failed(_) | EventKind::PolicyRepaired | EventKind::PoliciesWithdrawn => {
                warn!(connection, event, "{kind}")
            }
            EventKind::Inconsistency(_) => error!(connection, event, "{kind}"),
            _ => info!(connection, event, "{kind}"),
        }
    }

    fn summarise(&mut self, why: Dropped) {
        *self.drops.entry(why).or_default() += 1;
        let due = self
            .summarised
            .is_none_or(|last| last.elapsed() >= SUMMARY_INTERVAL);
        if due && self.drops.values().sum::<u64>() >= SUMMARY_FLOOR {
            self.summarised = Some(Instant::now());
            let counts: Vec<_> = (std::mem::take(&mut self.drops).iter())
                .map(|(why, count)| format!("{count} {}", why.label()))
                .collect();
            info!(
                event = "drop_summary",
                "datagrams dropped: {}",
                counts.join(", ")
            );
        }
    }
}

/// Our refusal of a caller that has not proved who it is.
fn by_a_stranger(cause: &Cause) -> bool {
    matches!(
        cause,
        Cause::AuthenticationFailed { by_peer: false }
            | Cause::PeerCertificate { ends_in: None, .. }
            | Cause::WrongId { .. }
            | Cause::Caller(_)
            | Cause::NoProposal {
                by_peer: false,
                esp: false,
                ..
            }
    )
}

fn label(kind: &EventKind) -> &'static str {
    match kind {
        EventKind::IkeEstablished { .. } => "ike_established",
        EventKind::IkeRekeyed { .. } => "ike_rekeyed",
        EventKind::IkeClosed { .. } => "ike_closed",
        EventKind::ChildEstablished { rekey: false, .. } => "child_established",
        EventKind::ChildEstablished { rekey: true, .. } => "child_rekeyed",
        EventKind::ChildClosed { .. } => "child_closed",
        EventKind::Failed(cause) => cause.label(),
        EventKind::PeerAnswers => "peer_answers",
        EventKind::PeerMoved { .. } => "peer_moved",
        EventKind::PskChanged => "psk_changed",
        EventKind::TookOver => "took_over",
        EventKind::PolicyRepaired => "policy_repaired",
        EventKind::PoliciesWithdrawn => "policies_withdrawn",
        EventKind::ConnectionRemoved { .. } => "connection_removed",
        EventKind::Inconsistency(_) => "inconsistency",
        EventKind::Dropped { .. } => "dropped",
    }
}
