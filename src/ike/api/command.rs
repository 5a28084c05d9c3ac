//! What an operator or the gateway can ask of the engine.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{Connection, Routing, Subnets};

/// Repeating a command changes nothing, except for `Rekey`.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum Command {
    /// Defines a connection, or replaces the one of that name. A tunnel that works under the old
    /// definition carries the traffic until the new one has a child. One of
    /// `Origin::RoutedSection` is routed too.
    Add(Box<Connection>),
    /// Installs the policies: matching traffic is held, and starts a negotiation.
    Route(String),
    /// Routes the connection and keeps it up from now on. Undoes `Down`.
    Initiate(String),
    /// Deletes the children and refuses new ones. The policies stay.
    Down(String),
    /// Hides the name at once, and removes the tunnel unless it is soon added again.
    Delete(String),
    /// As `Delete`, for a caller that knows how long the tunnel should wait for that.
    Unload {
        name: String,
        wait: Duration,
    },
    Rekey {
        name: String,
        ike: bool,
    },
    /// Makes these the connections of `Origin::Config`. Those that are unchanged are untouched. On
    /// an error nothing changes.
    Configure(Configuration),
    /// The gateway asked for the traffic status, so this node still is the gateway.
    Polled,
    /// The process is about to end: pending deletes take effect, and nothing else happens.
    Shutdown,
    /// Deletes the connections that whack has added, and leaves those from files.
    DeleteWhackConnections,
    /// Tells the peers and removes all that ikeep made. `Engine::is_empty` says when it is done.
    Cleanup,
}

/// All that ikeep.toml asks for.
#[derive(Debug, Default, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Configuration {
    /// Each is routed, and also initiated if it is paired with `true`.
    pub connections: Vec<(Connection, bool)>,
    pub faulty: Vec<Faulty>,
}

/// A pair of subnets whose definition has a mistake. A configured connection that has its subnets
/// or its name runs on as it was. Without one, the pair's traffic is dropped.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Faulty {
    pub name: String,
    pub subnets: Subnets,
    pub routing: Routing,
    pub reason: String,
}

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum CommandError {
    #[error("no connection is named {0:?}")]
    Unknown(String),
    #[error("{name:?}: {reason}")]
    Invalid { name: String, reason: &'static str },
    #[error("{0:?}: the peer's address is not known, so it has to call first")]
    NoAddress(String),
    #[error("{0:?} is not up, so there is nothing to rekey")]
    NotUp(String),
    #[error(
        "{name:?}: another program has an xfrm policy for {subnets} to a different gateway, and \
         another IKE daemon is running; stop that tunnel or that daemon"
    )]
    PolicyTaken { name: String, subnets: Subnets },
}
