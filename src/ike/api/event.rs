//! What the engine reports for logs and metrics. Nothing here holds a key or a peer's raw bytes.

use std::fmt;
use std::net::SocketAddr;

use super::{Cause, Inconsistency};

use crate::crypto::{EspSuite, IkeSuite};
use crate::wire::EspSpi;

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Event {
    /// For an event of a whole peer, its first connection. `None` if it belongs to none.
    pub connection: Option<String>,
    pub kind: EventKind,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum EventKind {
    IkeEstablished {
        remote: SocketAddr,
        suite: IkeSuite,
        encapsulated: bool,
    },
    IkeRekeyed {
        suite: IkeSuite,
    },
    IkeClosed {
        remote: SocketAddr,
        why: &'static str,
    },
    ChildEstablished {
        inbound: EspSpi,
        outbound: EspSpi,
        suite: EspSuite,
        rekey: bool,
    },
    ChildClosed {
        inbound: EspSpi,
        why: &'static str,
    },
    /// Reported when the cause changes, not at each retry.
    Failed(Cause),
    PeerAnswers,
    PeerMoved {
        to: SocketAddr,
    },
    PskChanged,
    /// Policies and SAs that were found in the kernel now belong to the connection.
    TookOver,
    PolicyRepaired,
    PoliciesWithdrawn,
    ConnectionRemoved {
        why: &'static str,
    },
    Inconsistency(Inconsistency),
    /// A datagram was not acted on. Anyone can cause this, at any rate.
    Dropped {
        from: SocketAddr,
        why: Dropped,
    },
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Dropped {
    NotIke,
    Malformed,
    UnknownPeer,
    UnknownSa,
    NotAuthentic,
    OutOfWindow,
    /// Asked to come back with a cookie.
    Cookie,
    OverLimit,
}

impl Dropped {
    /// A fixed word for metrics and logs.
    pub fn label(self) -> &'static str {
        match self {
            Self::NotIke => "not_ike",
            Self::Malformed => "malformed",
            Self::UnknownPeer => "unknown_peer",
            Self::UnknownSa => "unknown_sa",
            Self::NotAuthentic => "not_authentic",
            Self::OutOfWindow => "out_of_window",
            Self::Cookie => "cookie",
            Self::OverLimit => "over_limit",
        }
    }
}

impl fmt::Display for EventKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::IkeEstablished {
                remote,
                suite,
                encapsulated,
            } => {
                let esp = if *encapsulated {
                    "ESP in UDP"
                } else {
                    "plain ESP"
                };
                write!(f, "IKE SA established with {remote}: {suite}, {esp}")
            }
            Self::IkeRekeyed { suite } => write!(f, "IKE SA rekeyed: {suite}"),
            Self::IkeClosed { remote, why } => write!(f, "IKE SA closed with {remote}: {why}"),
            Self::ChildEstablished {
                inbound,
                outbound,
                suite,
                rekey,
            } => {
                let verb = if *rekey { "rekeyed" } else { "established" };
                write!(f, "child SA {verb}: in {inbound}, out {outbound}, {suite}")
            }
            Self::ChildClosed { inbound, why } => write!(f, "child SA {inbound} closed: {why}"),
            Self::Failed(cause) => write!(f, "{cause}; {}", cause.advice()),
            Self::PeerAnswers => f.write_str("the peer answers again"),
            Self::PeerMoved { to } => write!(f, "the peer moved to {to}"),
            Self::PskChanged => f.write_str(
                "the PSK was changed or withdrawn; the tunnel is replaced once both ends have the \
                 same one, and deleted in an hour otherwise",
            ),
            Self::TookOver => f.write_str("took over the policies and SAs found in the kernel"),
            Self::PolicyRepaired => f.write_str("put back a policy that was removed or changed"),
            Self::PoliciesWithdrawn => Cause::Withdrawn.fmt(f),
            Self::ConnectionRemoved { why } => write!(f, "connection removed: {why}"),
            Self::Inconsistency(error) => error.fmt(f),
            Self::Dropped { from, why } => {
                write!(f, "dropped a datagram from {from}: {}", why.label())
            }
        }
    }
}
