//! A pair of subnets with one peer: what one connection, or several names for it, asks for.

use std::net::IpAddr;

use serde::{Deserialize, Serialize};

use super::context::Context;
use super::kernel::Demand;
use super::timers::Backoff;
use super::{Cause, ChildSettings, EventKind, Origin, Path, Reqid, Subnets, Time, Usage};
use crate::crypto::Group;
use crate::wire::EspSpi;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Gateways {
    pub local: IpAddr,
    pub remote: IpAddr,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Name {
    pub text: Box<str>,
    pub origin: Origin,
    /// Of the definition, to know a repeat.
    pub digest: u64,
    /// Added, or added again, in this process.
    #[serde(skip)]
    pub added: bool,
}

/// Whether a connection still asks for the tunnel.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(from = "Option<Time>", into = "Option<Time>")]
pub enum Standing {
    Named,
    /// Its name has gone to another way to the same peer. It is kept up until that one works.
    Replaced,
    /// It carries traffic for as long as its children last, but not beyond `until`.
    Deleted {
        until: Time,
    },
}

/// A replaced tunnel is saved as one whose deletion never comes.
const NEVER: Time = Time(u64::MAX);

impl From<Option<Time>> for Standing {
    fn from(end: Option<Time>) -> Self {
        match end {
            None => Self::Named,
            Some(NEVER) => Self::Replaced,
            Some(until) => Self::Deleted { until },
        }
    }
}

impl From<Standing> for Option<Time> {
    fn from(standing: Standing) -> Self {
        match standing {
            Standing::Named => None,
            Standing::Replaced => Some(NEVER),
            Standing::Deleted { until } => Some(until),
        }
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Tunnel {
    pub subnets: Subnets,
    pub reqid: Reqid,
    /// Unless it is `Standing::Named`, this is the name that it had last.
    pub names: Vec<Name>,
    pub settings: ChildSettings,
    /// Where the outbound policy points. While that is unknown, it only holds the traffic.
    pub gateways: Option<Gateways>,
    /// The policies are wanted: since a route or the first child, until the tunnel goes.
    pub guarded: bool,
    pub keep_up: bool,
    pub down: bool,
    pub standing: Standing,
    #[serde(skip)]
    pub live: Live,
}

/// What is not saved, because it follows from the rest or may start afresh.
#[derive(Debug, Default)]
pub struct Live {
    /// The live children, oldest first.
    pub children: Vec<EspSpi>,
    /// Traffic has asked for a child.
    pub demanded: bool,
    pub create_retry: Backoff,
    pub rekey_retry: Backoff,
    /// The group that the peer asked for with INVALID_KE_PAYLOAD.
    pub group: Option<Group>,
    pub next_measure: Option<Time>,
    pub trouble: Trouble,
    pub total_in: Usage,
    pub total_out: Usage,
    pub timer: Option<Time>,
}

/// The last failure, remembered so that retries do not fill the log.
#[derive(Debug, Default)]
pub struct Trouble(Option<Box<Cause>>);

impl Trouble {
    pub fn note(&mut self, cause: Cause, name: Option<&str>, cx: &mut Context) {
        if self.cause().is_none_or(|old| old.label() != cause.label()) {
            cx.out.report(name, EventKind::Failed(cause.clone()));
        }
        self.0 = Some(Box::new(cause));
    }

    pub fn cause(&self) -> Option<&Cause> {
        self.0.as_deref()
    }

    pub fn clear(&mut self) {
        self.0 = None;
    }
}

impl From<Path> for Gateways {
    fn from(path: Path) -> Self {
        Self {
            local: path.local.ip(),
            remote: path.remote.ip(),
        }
    }
}

impl Tunnel {
    pub fn name(&self) -> Option<&str> {
        self.names.first().map(|name| &*name.text)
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
        self.live
            .trouble
            .note(cause, self.names.first().map(|name| &*name.text), cx);
    }
}
