//! What the engine reports for logs and metrics. Nothing here holds a key or a peer's raw bytes.

use std::fmt;
use std::net::SocketAddr;

use serde::{Deserialize, Serialize};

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
    ConnectionRemoved {
        why: &'static str,
    },
    /// A datagram was not acted on. Anyone can cause this, at any rate.
    Dropped {
        from: SocketAddr,
        why: Dropped,
    },
}

/// Why a tunnel is not working.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum Cause {
    NoAnswer {
        remote: SocketAddr,
    },
    /// The peer's name did not resolve, or no route leads to it.
    Unreachable {
        detail: String,
    },
    NoPsk,
    /// `by_peer`: the peer refused our proof, as opposed to ours refusing the peer's.
    AuthenticationFailed {
        by_peer: bool,
    },
    /// `offered` is the offer of the side that was refused.
    NoProposal {
        by_peer: bool,
        esp: bool,
        offered: String,
    },
    SubnetsRefused {
        by_peer: bool,
        asked: String,
    },
    /// Any other error from the peer, or an answer that made no sense.
    Protocol {
        detail: String,
    },
    KernelRefused {
        unsupported: bool,
        suite: EspSuite,
        detail: String,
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

impl Cause {
    /// A fixed word for metrics and JSON.
    pub fn label(&self) -> &'static str {
        match self {
            Self::NoAnswer { .. } => "no_answer",
            Self::Unreachable { .. } => "unreachable",
            Self::NoPsk => "no_psk",
            Self::AuthenticationFailed { .. } => "authentication_failed",
            Self::NoProposal { .. } => "no_proposal",
            Self::SubnetsRefused { .. } => "subnets_refused",
            Self::Protocol { .. } => "protocol",
            Self::KernelRefused { .. } => "kernel_refused",
        }
    }

    /// What the operator should do about it.
    pub fn advice(&self) -> &'static str {
        match self {
            Self::NoAnswer { .. } => {
                "check that the peer runs and that firewalls pass this UDP port"
            }
            Self::Unreachable { .. } => "check the peer's name and this host's routes",
            Self::NoPsk => "add a PSK for this pair of IDs",
            Self::AuthenticationFailed { .. } => "check that both ends have the same PSK and IDs",
            Self::NoProposal { .. } => "allow a common suite on both ends",
            Self::SubnetsRefused { .. } => "make the two ends' subnets mirror each other",
            Self::Protocol { .. } => "see the peer's log",
            Self::KernelRefused { .. } => {
                "load the kernel module or choose another suite; `ikeep doctor` lists what this kernel has"
            }
        }
    }
}

impl fmt::Display for Cause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::NoAnswer { remote } => write!(f, "no answer from {remote}"),
            Self::Unreachable { detail } => write!(f, "cannot reach the peer: {detail}"),
            Self::NoPsk => f.write_str("no PSK matches the IDs"),
            Self::AuthenticationFailed { by_peer: true } => {
                f.write_str("authentication failed: the peer refused our PSK or ID")
            }
            Self::AuthenticationFailed { by_peer: false } => {
                f.write_str("authentication failed: the peer's PSK or ID is not the one configured")
            }
            Self::NoProposal {
                by_peer,
                esp,
                offered,
            } => {
                let protocol = if *esp { "ESP" } else { "IKE" };
                let who = if *by_peer { "we" } else { "the peer" };
                write!(
                    f,
                    "no common proposal for {protocol}: {who} offered {offered}"
                )
            }
            Self::SubnetsRefused {
                by_peer: true,
                asked,
            } => {
                write!(f, "subnets refused: the peer does not accept {asked}")
            }
            Self::SubnetsRefused {
                by_peer: false,
                asked,
            } => {
                write!(
                    f,
                    "subnets refused: the peer asked for {asked}, which no connection allows"
                )
            }
            Self::Protocol { detail } => f.write_str(detail),
            Self::KernelRefused {
                unsupported: true,
                suite,
                detail,
            } => {
                write!(
                    f,
                    "the kernel lacks an algorithm for {}: {detail}",
                    suite.protection
                )
            }
            Self::KernelRefused { detail, .. } => write!(f, "the kernel refused the SA: {detail}"),
        }
    }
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
                "the PSK changed; the tunnel is replaced once the peer has the new one, \
                 and deleted in an hour otherwise",
            ),
            Self::TookOver => f.write_str("took over the policies and SAs found in the kernel"),
            Self::PolicyRepaired => f.write_str("put back a policy that was removed or changed"),
            Self::ConnectionRemoved { why } => write!(f, "connection removed: {why}"),
            Self::Dropped { from, why } => {
                write!(f, "dropped a datagram from {from}: {}", why.label())
            }
        }
    }
}
