//! A pair of subnets with one peer: what one connection, or several names for it, asks for.

use super::context::Context;
use super::failure::LastFailure;
use super::sa::Scope;
use super::spd::Demand;
use super::timers::Backoff;
use super::{Cause, ChildSettings, Gateways, Origin, Reqid, Subnets, Time, TunnelId, Usage};
use crate::crypto::Group;
use crate::wire::EspSpi;

#[derive(Debug)]
pub struct Name {
    pub text: Box<str>,
    pub origin: Origin,
    /// Of the definition, to know a repeat.
    pub digest: u64,
    /// Added, or added again, in this process.
    pub added: bool,
}

/// Whether a connection still asks for the tunnel.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]

pub enum Standing {
    Named,
    /// Its name has gone to another way to the same peer. It is kept up until that one works.
    Replaced,
    /// It carries traffic for as long as its children last, but not beyond `until`.
    Deleted {
        until: Time,
    },
}

#[derive(Debug)]
pub struct Tunnel {
    pub id: TunnelId,
    pub subnets: Subnets,
    pub reqid: Reqid,
    /// Unless it is `Standing::Named`, this is the name that it had last.
    pub names: Vec<Name>,
    pub settings: ChildSettings,
    /// Where the outbound policy points. While that is unknown, it only holds the traffic.
    pub gateways: Option<Gateways>,
    /// The policies are wanted: since a route or the first child, until the tunnel goes.
    pub routed: bool,
    pub keep_up: bool,
    pub down: bool,
    pub standing: Standing,
    pub unsaved: Unsaved,
}

/// What is not saved, because it follows from the rest or may start afresh.
#[derive(Debug, Default)]
pub struct Unsaved {
    /// The children in use, oldest first.
    pub children: Vec<EspSpi>,
    /// Traffic has asked for a child.
    pub demanded: bool,
    pub create_retry: Backoff,
    pub rekey_retry: Backoff,
    /// The group that the peer asked for with INVALID_KE_PAYLOAD.
    pub group: Option<Group>,
    pub next_measure: Option<Time>,
    pub failure: LastFailure,
    pub total_in: Usage,
    pub total_out: Usage,
    pub timer: Option<Time>,
}

impl Tunnel {
    pub fn name(&self) -> Option<&str> {
        self.names.first().map(|name| &*name.text)
    }

    pub fn scope(&self) -> Scope {
        Scope {
            tunnel: self.id,
            whole: self.subnets,
            subnets: self.subnets,
        }
    }

    pub fn is_named(&self) -> bool {
        self.standing == Standing::Named
    }

    pub fn is_enabled(&self) -> bool {
        !self.down && !matches!(self.standing, Standing::Deleted { .. })
    }

    pub fn is_configured(&self) -> bool {
        self.names.iter().any(|name| name.origin == Origin::Config)
    }

    pub fn demand(&self) -> Demand {
        let added = self.names.iter().any(|name| name.added);
        match self.standing {
            Standing::Deleted { .. } => Demand::Deleted,
            Standing::Replaced => Demand::Replaced,
            Standing::Named if added || self.is_configured() => Demand::Wanted,
            Standing::Named => Demand::Resumed,
        }
    }

    /// Losing its last name deletes the tunnel at `until`. Before that it can be given a name again.
    pub fn drop_name(&mut self, name: &str, until: Time) {
        if self.names.len() > 1 {
            self.names.retain(|other| *other.text != *name);
        } else {
            self.delete_by(until);
        }
    }

    pub fn delete_by(&mut self, deadline: Time) {
        let until = match self.standing {
            Standing::Deleted { until } => until.min(deadline),
            Standing::Named | Standing::Replaced => deadline,
        };
        self.standing = Standing::Deleted { until };
    }

    pub fn fail(&mut self, cause: Cause, cx: &mut Context) {
        self.unsaved
            .failure
            .note(cause, self.names.first().map(|name| &*name.text), cx);
    }
}
