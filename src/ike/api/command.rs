//! What an operator or the gateway can ask of the engine.

use serde::{Deserialize, Serialize};

use super::{Connection, Subnets};

/// Repeating a command changes nothing, except for `Rekey`.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum Command {
    /// Defines a connection, or replaces the one of that name.
    Add(Box<Connection>),
    /// Installs the policies: matching traffic is held, and starts a negotiation.
    Route(String),
    /// Routes the connection and keeps it up from now on. Undoes `Down`.
    Initiate(String),
    /// Deletes the children and refuses new ones. The policies stay.
    Down(String),
    /// Hides the name at once, and removes the tunnel unless it is added again within 2 s.
    Delete(String),
    Rekey {
        name: String,
        ike: bool,
    },
    /// Makes these the connections of `Origin::Config`, all routed, and initiated if paired with
    /// `true`. Those that are unchanged are untouched. On an error nothing changes.
    Configure(Vec<(Connection, bool)>),
    /// The gateway asked for the traffic status, so this node still is the gateway.
    Polled,
    /// The process is about to end: pending deletes take effect, and nothing else happens.
    Shutdown,
    /// Tells the peers and removes all that ikeep made. `Engine::is_empty` says when it is done.
    Cleanup,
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
        "{name:?}: another program has an xfrm policy for {subnets} to a different gateway; \
         stop that tunnel, or remove the policy with `ip xfrm policy delete`"
    )]
    PolicyTaken { name: String, subnets: Subnets },
}
