//! A view of one connection.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{
    Cause, EspMode, Identity, Listener, Origin, Path, PeerKey, Routing, Selectors, Subnets, Usage,
};
use crate::crypto::{EspSuite, IkeSuite};
use crate::wire::{EspSpi, IkeSpi};

#[derive(Debug, Clone)]
pub struct Status<'a> {
    pub name: &'a str,
    pub origin: Origin,
    pub peer: &'a PeerKey,
    pub subnets: Subnets,
    pub mode: EspMode,
    pub routing: &'a Routing,
    /// The ports that the connection needs.
    pub listeners: [Option<Listener>; 2],
    pub state: State,
    /// The last thing that went wrong, unless it has since gone right.
    pub cause: Option<Cause>,
    /// The children that carry traffic, oldest first. Those of a peer that has shown no life for
    /// a minute are left out.
    pub children: Vec<ChildStatus>,
    /// Counted over all its children that this process has seen. A child of several connections
    /// counts for the first of them alone.
    pub total_in: Usage,
    pub total_out: Usage,
    pub certificates: CertificateStatus<'a>,
}

/// The spans are those until each expires. All of it is empty for a tunnel with a pre-shared key.
#[derive(Debug, Default, Clone)]
pub struct CertificateStatus<'a> {
    /// A standby knows neither this nor the revocation lists.
    pub local: Option<Duration>,
    /// The ID that the peer has proved, and how long its chain lasts.
    pub remote: Option<(&'a Identity, Duration)>,
    pub revocation_lists: Option<Duration>,
}

impl CertificateStatus<'_> {
    /// Those that are known, each with a fixed word for metrics and JSON.
    pub fn time_left(&self) -> impl Iterator<Item = (&'static str, Duration)> + use<> {
        let all = [
            ("local", self.local),
            ("remote", self.remote.map(|it| it.1)),
            ("crl", self.revocation_lists),
        ];
        all.into_iter()
            .filter_map(|(word, left)| Some((word, left?)))
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum State {
    Up,
    /// The SAs are held for a peer that does not answer.
    Silent,
    Connecting,
    /// For the peer to call, or for traffic.
    Waiting,
    /// Nothing can pass, for a cause on this host: its definition, or its policies in the kernel.
    Broken,
    /// By `Command::Down`.
    Down,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct ChildStatus {
    pub inbound_spi: EspSpi,
    pub outbound_spi: EspSpi,
    /// What it carries of this connection's subnets.
    pub covers: Selectors,
    /// How many connections it was made for.
    pub connections: usize,
    pub suite: EspSuite,
    pub path: Path,
    pub encapsulated: bool,
    /// As last measured.
    pub inbound: Usage,
    pub outbound: Usage,
    /// ESP has been going out for some seconds, and none has come back.
    pub one_way: bool,
    pub age: Duration,
    pub rekey_in: Duration,
    /// The initiator's, then the responder's.
    pub ike_spis: (IkeSpi, IkeSpi),
    pub ike_suite: IkeSuite,
    pub ike_rekey_in: Duration,
    /// Since IKE_AUTH, across rekeys.
    pub ike_age: Duration,
    pub restarts_survived: u32,
}

impl Status<'_> {
    /// Whether it needs an operator, now or before it is too late.
    pub fn is_failing(&self) -> bool {
        match self.state {
            State::Silent | State::Connecting | State::Broken => true,
            State::Up | State::Waiting => self.cause.as_ref().is_some_and(Cause::is_fault),
            State::Down => false,
        }
    }
}
