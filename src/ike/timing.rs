//! Every span of time that the engine uses.

use std::time::Duration;

const fn seconds(count: u64) -> Duration {
    Duration::from_secs(count)
}

pub const FIRST_RETRANSMIT: Duration = Duration::from_millis(500);
pub const MAX_RETRANSMIT: Duration = seconds(5);
pub const FIRST_RETRY: Duration = seconds(1);
pub const MAX_RETRY: Duration = seconds(30);
/// A back-off starts afresh when it was not needed for this long after it ended.
pub const RETRY_RESET: Duration = seconds(5);
/// How long one IKE_SA_INIT request is repeated before a fresh one is made.
pub const INIT_ATTEMPT: Duration = seconds(30);
/// How long a responder waits for IKE_AUTH.
pub const HALF_OPEN: Duration = seconds(30);
/// A responder that restarts forgets a half-open SA, so after this long we make another.
pub const AUTH_PATIENCE: Duration = seconds(10);
/// How long IKE_AUTH stays open. A busy Libreswan answers late, and keeps what it then makes.
pub const AUTH_HOLD: Duration = seconds(60);
pub const COOKIE_PERIOD: Duration = seconds(60);
/// How long our handshake waits for a crossing one from the peer to finish instead.
pub const CROSSING: Duration = Duration::from_millis(1500);
/// An unfinished handshake from the peer counts as crossing ours only if it is younger than this.
pub const CROSSING_IS_RECENT: Duration = seconds(3);
/// How long after the peer's CREATE_CHILD_SA we leave the next one to it too.
pub const PEERS_TURN: Duration = Duration::from_millis(500);

/// How long a responder waits for IKE_FOLLOWUP_KE. RFC 9370 suggests 5 to 20 s.
pub const FOLLOW_UP: Duration = seconds(20);

/// The longest that the answer to a request is held back. Libreswan 5.4 gives up after 32 s.
pub const DEFERRAL: Duration = seconds(25);
/// The same for an ikeep, which keeps asking for [`HOLD`].
pub const DEFERRAL_BETWEEN_IKEEPS: Duration = seconds(120);

/// An IKE SA with a request unanswered for this long is silent.
pub const SILENCE: Duration = seconds(3);
/// How long an IKE SA gets to answer once the peer is known to be up.
pub const CHALLENGE: Duration = seconds(2);
/// How long an IKE SA that the peer ignores is kept beside one that works.
pub const IGNORED: Duration = seconds(10);
/// How long a silent peer's SAs are kept: Kubernetes' longest restart back-off and a margin.
pub const HOLD: Duration = seconds(6 * 60);
/// A silent peer's children leave the status after this long without life.
pub const LISTED: Duration = seconds(60);
/// ESP proves only the peer's kernel, so its daemon is probed this often in any case.
pub const PROBE_ANYWAY: Duration = seconds(5 * 60);
/// Between readings of the counters, which show whether the peer sends.
pub const MEASURE: Duration = seconds(15);
/// Between readings of counters on which a decision waits.
pub const MEASURE_CLOSELY: Duration = seconds(1);
/// The same for an IKE SA that the peer ignores, which has only seconds left to show life.
pub const MEASURE_WHILE_IGNORED: Duration = seconds(3);
/// How long ESP must go out with none coming back before the status says so.
pub const ONE_WAY: Duration = seconds(5);
pub const KEEPALIVE: Duration = seconds(20);

/// Rekeys come early by up to a tenth of the lifetime, but by no more than this.
pub const REKEY_SPREAD: Duration = seconds(150);
/// A child SA that could not be rekeyed is deleted this long after the end of its lifetime.
pub const REKEY_MARGIN: Duration = seconds(31 * 60);
/// An IKE SA whose rekey the peer has refused for this long is replaced from scratch.
pub const OVERDUE: Duration = seconds(10 * 60);
/// How long an IKE SA of an old PSK or old settings may wait for its replacement.
pub const EVICTION: Duration = seconds(60 * 60);
/// The same for one whose peer's certificate is no longer trusted. A peer that is only restarting has
/// the time to show another.
pub const DISTRUSTED: Duration = HOLD;
/// How long a closed child still takes packets that are on their way.
pub const LINGER: Duration = seconds(5);
/// How long the Delete of an IKE SA is repeated, and how long its answer can be repeated.
pub const IKE_DELETE: Duration = seconds(10);
/// How long an SA that has been rekeyed waits for its Delete.
pub const REKEYED_SA: Duration = HOLD;
/// How long a new IKE SA without children is kept beside a better one.
pub const SPARE_IKE_SA: Duration = seconds(10);
/// How long duplicate children are left alone, so that both ends have seen them all.
pub const DUPLICATES_SETTLE: Duration = seconds(3);
/// How long we keep sending on an old child while the peer has not shown that it has the new one.
pub const CHILD_CONFIRMATION: Duration = seconds(3);
/// How long a response of ours gets to reach the peer before we ask about the child that it made.
pub const RESPONSE_TRANSIT: Duration = seconds(1);
/// By this age an ikeep must know a child that we granted, however often our response was lost.
pub const CHILD_KNOWN_TO_IKEEP: Duration = seconds(30);
/// The same for an unknown peer. This is how long strongSwan waits for an answer.
pub const CHILD_KNOWN_TO_OTHERS: Duration = seconds(165);
/// How long our own rekey waits for Libreswan's Delete of a child that it has rekeyed.
pub const LATE_DELETE: Duration = seconds(3);
/// After this long Libreswan has forgotten that Delete, and we send our own.
pub const LATE_DELETE_FORGOTTEN: Duration = seconds(10);
/// For how long our answer to a crossing request from Libreswan is repeated unasked.
pub const RESPONSE_REPEATS: Duration = seconds(3);
/// How long Libreswan resends a request. If it has not taken up a child by then, it never will.
pub const UNCONFIRMED_CHILD: Duration = seconds(60);
/// Of two children made this far apart, both ends take the same one for the newer.
pub const CLEARLY_NEWER: Duration = seconds(1);

/// How long a connection that has left ikeep.toml keeps its tunnel.
pub const UNCONFIGURED: Duration = seconds(2);
/// How long a peer that has just made a child gets to install it, while only leftovers are sent on.
/// A peer that calls has nearly always lost those.
pub const LEFTOVER_PATIENCE: Duration = Duration::from_millis(250);
/// How long kernel objects with no saved state are left to forward.
pub const LEFTOVER: Duration = seconds(15 * 60);
/// How long inbound leftovers stay once their replacement works.
pub const LEFTOVER_LINGER: Duration = seconds(8);
/// Between comparisons with the kernel, which make up for lost events.
pub const AUDIT: Duration = seconds(60);
pub const AUDIT_AFTER_CHANGE: Duration = Duration::from_millis(300);
/// Between tries of what the kernel has refused.
pub const AUDIT_AFTER_REFUSAL: Duration = seconds(2);

/// After the peer has not granted several pairs of subnets in one child, they are asked for one by one
/// for this long.
pub const ONE_BY_ONE: Duration = MAX_RETRY;
/// A child that the peer makes this soon after we deleted a duplicate is meant to replace that one.
pub const COMEBACK: Duration = seconds(2);
/// How long duplicates are left alone once the peer has kept replacing them.
pub const DUPLICATES_TOLERATED: Duration = seconds(60 * 60);
/// The shortest wait between readings of the counters, for a peer that has a spare.
pub const MEASURE_FOR_SPARE: Duration = Duration::from_millis(500);
