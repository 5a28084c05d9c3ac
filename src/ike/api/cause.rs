//! What is wrong with a tunnel, in words for its operator.

use std::fmt;
use std::net::SocketAddr;
use std::time::Duration;

use super::EspMode;
use crate::crypto::EspSuite;
use crate::pki::Flaw;

/// Why a tunnel is not working, or not as it was asked to.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Cause {
    NoAnswer {
        remote: SocketAddr,
    },
    /// The peer's name did not resolve, or no route leads to it.
    Unreachable {
        detail: String,
    },
    SendRefused {
        remote: SocketAddr,
        detail: String,
    },
    NoPsk,
    /// The peer named an ID that no connection expects from where it is.
    WrongId {
        sent: String,
        remote: SocketAddr,
    },
    /// `by_peer`: the peer refused our proof, as opposed to ours refusing the peer's.
    AuthenticationFailed {
        by_peer: bool,
    },
    OwnCertificate(Flaw),
    /// `ends_in` is set if the tunnel was made before the flaw, and still runs.
    PeerCertificate {
        flaw: Flaw,
        ends_in: Option<Duration>,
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
    /// One end wants tunnel mode, and the other transport mode.
    OtherMode {
        ours: EspMode,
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
    /// The kernel refused something other than a new SA.
    KernelRefusedChange {
        what: &'static str,
        detail: String,
    },
    /// Another program's policy has a higher priority for the same traffic.
    Overridden,
    /// The policies were left out because the node no longer seems to be the gateway.
    Withdrawn,
    /// Its definition has a mistake.
    Misconfigured {
        reason: String,
    },
    /// The IKE SA has to be replaced within `left`, and `because` is why that has not worked yet.
    Outdated {
        what: &'static str,
        left: Duration,
        because: Option<Box<Cause>>,
    },
    /// The tunnel of the connection's last definition carries the traffic.
    EarlierDefinition {
        because: Option<Box<Cause>>,
    },
    /// Another connection for the same subnets gets the outbound traffic.
    SubnetsShared,
    /// The other connection's peer groups the subnets into children differently, and the kernel
    /// takes inbound packets on only one kind.
    GroupedDifferently,
    /// The children cover only a part of the subnets. `wanted`: ikeep is to keep all of them up.
    Narrowed {
        covered: String,
        missing: String,
        wanted: bool,
    },
    InterfaceDown {
        name: Box<str>,
    },
    /// A caller was turned away before it had proved who it is, so it may have been anyone.
    Caller(Box<Cause>),
}

impl From<Flaw> for Cause {
    /// The reason to refuse a peer.
    fn from(flaw: Flaw) -> Self {
        Self::PeerCertificate {
            flaw,
            ends_in: None,
        }
    }
}

impl Cause {
    /// A fixed word for metrics and JSON.
    pub fn label(&self) -> &'static str {
        match self {
            Self::NoAnswer { .. } => "no_answer",
            Self::Unreachable { .. } => "unreachable",
            Self::SendRefused { .. } => "send_refused",
            Self::NoPsk => "no_psk",
            Self::WrongId { .. } => "wrong_id",
            Self::AuthenticationFailed { .. } => "authentication_failed",
            Self::OwnCertificate(_) => "own_certificate",
            Self::PeerCertificate { .. } => "peer_certificate",
            Self::NoProposal { .. } => "no_proposal",
            Self::SubnetsRefused { .. } => "subnets_refused",
            Self::OtherMode { .. } => "other_mode",
            Self::Protocol { .. } => "protocol",
            Self::KernelRefused { .. } | Self::KernelRefusedChange { .. } => "kernel_refused",
            Self::Overridden => "policy_overridden",
            Self::Withdrawn => "policies_withdrawn",
            Self::Misconfigured { .. } => "misconfigured",
            Self::Outdated { .. } => "outdated",
            Self::EarlierDefinition { .. } => "earlier_definition",
            Self::SubnetsShared => "subnets_shared",
            Self::GroupedDifferently => "grouped_differently",
            Self::Narrowed { .. } => "narrowed",
            Self::InterfaceDown { .. } => "interface_down",
            Self::Caller(cause) => cause.label(),
        }
    }

    /// Whether it calls for an alarm. The others are worth knowing, but cost no traffic that was asked
    /// for, or are in any stranger's power to bring about.
    pub fn is_fault(&self) -> bool {
        !matches!(
            self,
            Self::EarlierDefinition { .. }
                | Self::SubnetsShared
                | Self::Narrowed { wanted: false, .. }
                | Self::Caller(_)
        )
    }

    /// What the operator should do about it.
    pub fn advice(&self) -> &'static str {
        match self {
            Self::NoAnswer { .. } => {
                "check that the peer runs and that firewalls pass this UDP port"
            }
            Self::Unreachable { .. } => "check the peer's name and this host's routes",
            Self::SendRefused { .. } => "check this host's own firewall, addresses and routes",
            Self::NoPsk => "add a PSK for this pair of IDs",
            Self::WrongId { .. } => "make this end's remote ID the same as the peer's own ID",
            Self::KernelRefusedChange { .. } => "ikeep keeps trying; see the kernel's log",
            Self::Overridden => "find it with `ip xfrm policy`, and remove it",
            Self::Withdrawn => "they return once the gateway runs here, or the peer answers",
            Self::Misconfigured { .. } => "mend the file, and run `ikeep reload`",
            Self::Outdated { .. } => "give both ends the same key and settings, or undo the change",
            Self::EarlierDefinition { .. } => "it stays until the new definition works",
            Self::SubnetsShared => "this one takes over if that one fails",
            Self::GroupedDifferently => "give both peers the same subnets in each child SA",
            Self::InterfaceDown { .. } => "bring it up with `ip link set`, and check its routes",
            Self::Caller(cause) => cause.advice(),
            Self::OwnCertificate(flaw) | Self::PeerCertificate { flaw, .. } => flaw.advice(),
            Self::AuthenticationFailed { .. } => "check that both ends have the same PSK and IDs",
            Self::NoProposal { .. } => "allow a common suite on both ends",
            Self::SubnetsRefused { .. } | Self::Narrowed { .. } => {
                "make the two ends' subnets mirror each other"
            }
            Self::OtherMode { .. } => "give both ends the same mode",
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
            Self::SendRefused { remote, detail } => {
                write!(f, "this host refuses to send to {remote}: {detail}")
            }
            Self::NoPsk => f.write_str("no PSK matches the IDs"),
            Self::WrongId { sent, remote } => write!(
                f,
                "authentication failed: {remote} sent the ID {sent}, which no connection expects of it"
            ),
            Self::KernelRefusedChange { what, detail } => {
                write!(f, "the kernel refused to {what}: {detail}")
            }
            Self::Overridden => f.write_str("another program's xfrm policy takes this traffic"),
            Self::Withdrawn => f.write_str(
                "the policies were removed by another program and are left out, since no gateway \
                 leads on this node",
            ),
            Self::Misconfigured { reason } => f.write_str(reason),
            Self::Outdated {
                what,
                left,
                because,
            } => {
                let minutes = left.as_secs().div_ceil(60);
                write!(
                    f,
                    "{what}, so the tunnel ends in {minutes} min unless it is replaced"
                )?;
                because.iter().try_for_each(|it| write!(f, " ({it})"))
            }
            Self::EarlierDefinition { because } => {
                f.write_str("the connection's earlier definition carries the traffic")?;
                because
                    .iter()
                    .try_for_each(|it| write!(f, " (the new one: {it})"))
            }
            Self::SubnetsShared => {
                f.write_str("another connection with the same subnets gets the outbound traffic")
            }
            Self::GroupedDifferently => f.write_str(
                "this peer's packets are dropped while another connection has the same subnets in \
                 a different kind of child SA",
            ),
            Self::Narrowed {
                covered, missing, ..
            } => {
                write!(
                    f,
                    "the peer has agreed to {covered} only, so {missing} is dropped"
                )
            }
            Self::InterfaceDown { name } => write!(f, "the interface {name} is down"),
            Self::OwnCertificate(flaw) => write!(f, "our certificate {flaw}"),
            Self::PeerCertificate { flaw, ends_in } => {
                write!(f, "the peer's certificate {flaw}")?;
                ends_in.map_or(Ok(()), |left| {
                    let minutes = left.as_secs().div_ceil(60);
                    write!(
                        f,
                        ", so the tunnel ends in {minutes} min unless the peer shows another"
                    )
                })
            }
            Self::Caller(cause) => write!(f, "the last caller was refused: {cause}"),
            Self::AuthenticationFailed { by_peer: true } => {
                f.write_str("authentication failed: the peer refused our PSK or ID")
            }
            Self::AuthenticationFailed { by_peer: false } => {
                f.write_str("authentication failed: the peer's PSK is not the one configured")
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
            Self::OtherMode { ours } => write!(f, "the peer does not use {} mode", ours.word()),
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
