//! A pair of subnets with one peer: what one connection, or several names for it, asks for.
//!
//! A child that serves several of those belongs to a further tunnel without a name, a *bundle*.

use super::context::Context;
use super::failure::LastFailure;
use super::sa::Scope;
use super::selectors::Trigger;
use super::spd::Demand;
use super::timers::Backoff;
use super::{
    Cause, ChildSettings, Gateways, Origin, PAIR_SEPARATOR, Reqid, Routing, Selectors, Subnets,
    Time, TunnelId, Usage, timing,
};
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
    /// For a bundle, the first of its pairs.
    pub subnets: Subnets,
    pub routing: Routing,
    pub bundle: Option<Box<Bundle>>,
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

/// It is made with its first child, and goes with its last. It has no policies: its members point
/// theirs at its reqid.
#[derive(Debug)]
pub struct Bundle {
    /// Those of each of its children.
    pub selectors: Selectors,
    /// The tunnels that it was made for, in order. Some may have gone since.
    pub members: Vec<TunnelId>,
    /// What the log calls it. This and the following are not saved.
    pub label: Box<str>,
    /// A member has gone or changed, so the others want a child of their own.
    pub stale: bool,
    /// What the members last saw of it.
    pub service: Service,
}

impl Bundle {
    pub fn new(selectors: Selectors, members: Vec<TunnelId>) -> Box<Self> {
        Box::new(Self {
            selectors,
            members,
            label: Box::default(),
            stale: false,
            service: Service::default(),
        })
    }
}

/// What a tunnel's own children can do for the subnets that they cover.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq)]
pub struct Service {
    pub in_use: bool,
    pub has_outbound: bool,
    pub sends: bool,
    /// One sends, whole, to a peer that answers.
    pub answered: bool,
    /// The peer is also known to have installed each one that sends.
    pub confirmed: bool,
    /// One needs no replacement.
    pub lasting: bool,
    pub gateways: Option<Gateways>,
}

/// Whether the peer makes again the duplicate children that we delete, as strongSwan can be told to.
#[derive(Debug, Default)]
pub struct Comebacks {
    cleared: Option<Time>,
    count: u8,
}

impl Comebacks {
    pub fn note_cleared(&mut self, now: Time) {
        self.cleared = Some(now);
    }

    pub fn note_new_child(&mut self, now: Time) {
        let prompt = (self.cleared).is_some_and(|at| now.since(at) <= timing::COMEBACK);
        self.count = if prompt {
            self.count.saturating_add(1)
        } else {
            0
        };
    }

    /// Until when to leave duplicates alone. One comeback can be chance.
    pub fn tolerated_until(&self) -> Time {
        let cleared = self.cleared.filter(|_| self.count >= 2);
        cleared.map_or(Time::default(), |at| at + timing::DUPLICATES_TOLERATED)
    }
}

/// What is not saved, because it follows from the rest or may start afresh.
#[derive(Debug, Default)]
pub struct Unsaved {
    /// The children in use, oldest first.
    pub children: Vec<EspSpi>,
    /// The children that are out of use and still have a record.
    pub closed: Vec<EspSpi>,
    /// The bundles of which it is a member.
    pub bundles: Vec<TunnelId>,
    /// Traffic, or the peer, has asked for a child.
    pub demanded: bool,
    /// A packet that found no SA, for the next request.
    pub trigger: Option<Box<Trigger>>,
    pub comebacks: Comebacks,
    pub create_retry: Backoff,
    pub rekey_retry: Backoff,
    /// The group that the peer asked for with INVALID_KE_PAYLOAD.
    pub group: Option<Group>,
    /// The peer has refused the subnets of a rekey, so the next offers it all addresses too.
    pub rekey_wide: bool,
    pub next_measure: Option<Time>,
    pub failure: LastFailure,
    pub total_in: Usage,
    pub total_out: Usage,
    pub timer: Option<Time>,
}

impl Tunnel {
    /// It has no name and no policies yet.
    pub fn new(id: TunnelId, subnets: Subnets, reqid: Reqid) -> Self {
        Self {
            id,
            subnets,
            routing: Routing::default(),
            bundle: None,
            reqid,
            names: Vec::new(),
            settings: ChildSettings::default(),
            gateways: None,
            routed: false,
            keep_up: false,
            down: false,
            standing: Standing::Named,
            unsaved: Unsaved::default(),
        }
    }

    pub fn name(&self) -> Option<&str> {
        name_of(&self.names, &self.bundle)
    }

    /// The tunnel in a file of which it is one pair among several.
    pub fn group(&self) -> Option<&str> {
        let name = self.names.iter().find(|it| it.origin != Origin::Whack)?;
        Some(name.text.split_once(PAIR_SEPARATOR)?.0)
    }

    pub fn is_bundle(&self) -> bool {
        self.bundle.is_some()
    }

    pub fn is_stale(&self) -> bool {
        self.bundle.as_ref().is_some_and(|it| it.stale)
    }

    pub fn scope(&self) -> Scope {
        let of_bundle = self.bundle.as_ref().map(|it| it.selectors.clone());
        Scope {
            tunnel: self.id,
            whole: self.subnets,
            selectors: of_bundle.unwrap_or(self.subnets.into()),
        }
    }

    pub fn is_named(&self) -> bool {
        self.standing == Standing::Named
    }

    pub fn is_enabled(&self) -> bool {
        !self.down && !matches!(self.standing, Standing::Deleted { .. })
    }

    pub fn is_configured(&self) -> bool {
        self.names.iter().any(|name| name.origin.is_configured())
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
            .note(cause, name_of(&self.names, &self.bundle), cx);
    }
}

fn name_of<'a>(names: &'a [Name], bundle: &'a Option<Box<Bundle>>) -> Option<&'a str> {
    let own = names.first().map(|name| &*name.text);
    own.or(bundle.as_ref().map(|it| &*it.label))
}
