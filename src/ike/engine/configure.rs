//! Applying ikeep.toml: what is sound runs, and the traffic of what is not is dropped.

use std::collections::{BTreeMap, BTreeSet};

use super::Engine;
use super::definition::Definition;
use crate::ike::context::OrReport;
use crate::ike::{
    Cause, CommandError, Configuration, Connection, EventKind, Faulty, Host, Identity, Origin,
    PeerKey, Subnets,
};

/// No ID that is parsed or received has a space in it, so no peer can claim this one.
const NOBODY: &str = "no one";

impl PeerKey {
    /// The peer of the connections that only drop traffic. It never calls and is never called.
    fn nobody() -> Self {
        Self {
            remote_id: Identity::Name(NOBODY.into()),
            local_id: None,
            local: None,
            remote: Host::Any,
        }
    }

    pub fn is_nobody(&self) -> bool {
        matches!(&self.remote_id, Identity::Name(name) if **name == *NOBODY)
    }
}

impl Engine {
    pub(super) fn configure(&mut self, configuration: Configuration) -> Result<(), CommandError> {
        let Configuration {
            connections,
            faulty,
        } = configuration;
        let old = self.names_where(|name| name.origin == Origin::Config);
        let others = self.directory.names.len() - old.len();
        let (mut names, mut definitions) = (BTreeSet::new(), Vec::with_capacity(connections.len()));
        let mut taken = Vec::new();
        for (mut connection, start) in connections {
            connection.origin = Origin::Config;
            let subnets = connection.subnets;
            if !names.insert(connection.name.clone()) {
                return Err(connection.invalid("the name is used twice"));
            }
            match self.check(connection, Some(start), others + definitions.len()) {
                Ok(definition) => definitions.push(definition),
                Err(ref error @ CommandError::PolicyTaken { ref name, .. }) => {
                    // The other daemon's policies protect this traffic, and must not be replaced.
                    let connection = Connection {
                        name: name.clone(),
                        ..Connection::dropping(subnets)
                    };
                    definitions.push(Definition::new(connection, None)?);
                    taken.push((name.as_str().into(), error.to_string()));
                }
                Err(error) => return Err(error),
            }
        }
        let mut reasons = self.keep_running(&old, &faulty, &mut names);
        let mut covered: BTreeSet<_> = (definitions.iter().map(|it| it.connection.subnets))
            .chain(
                reasons
                    .keys()
                    .filter_map(|it| Some(self.tunnel(*self.directory.names.get(it)?)?.1.subnets)),
            )
            .collect();
        reasons.extend(taken);
        for fault in faulty.into_iter().filter(|it| covered.insert(it.subnets)) {
            let definition = Definition::new(self.dropping(&fault, &names), Some(false))?;
            names.insert(definition.connection.name.clone());
            reasons.insert(definition.connection.name.as_str().into(), fault.reason);
            definitions.push(definition);
        }

        for name in old.iter().filter(|name| !names.contains(&***name)) {
            self.delete(name, "it is no longer configured");
        }
        (definitions.into_iter())
            .for_each(|definition| _ = self.define(definition).or_report(&mut self.cx));
        self.settle_exemptions();
        let cx = &mut self.cx;
        (cx.leftovers).end_harmful(|it| cx.policies.covers(it), &mut cx.out);
        for (name, reason) in &reasons {
            if self.mistakes.get(name) != Some(reason) {
                let reason = reason.clone();
                let event = EventKind::Failed(Cause::Misconfigured { reason });
                self.cx.out.report(Some(name), event);
            }
        }
        self.mistakes = reasons;
        Ok(())
    }

    /// Adds to `names` the running connections that a mistake concerns, and returns their reasons.
    fn keep_running(
        &self,
        old: &[Box<str>],
        faulty: &[Faulty],
        names: &mut BTreeSet<String>,
    ) -> BTreeMap<Box<str>, String> {
        let by_subnets: BTreeMap<Subnets, _> = faulty.iter().map(|it| (it.subnets, it)).collect();
        let by_name: BTreeMap<&str, _> = faulty.iter().map(|it| (&*it.name, it)).collect();
        let keep = |name: &str| {
            let (peer, tunnel) = self.tunnel(*self.directory.names.get(name)?)?;
            let fault = by_name.get(name).or(by_subnets.get(&tunnel.subnets))?;
            let kept = !peer.key.is_nobody() && names.insert(name.to_string());
            kept.then(|| (name.into(), fault.reason.clone()))
        };
        old.iter().map(|it| &**it).filter_map(keep).collect()
    }

    /// What stands in for a faulty connection. If its name is not free, its subnets serve as one.
    fn dropping(&self, fault: &Faulty, taken: &BTreeSet<String>) -> Connection {
        let is_taken = (self.directory.names.get(&*fault.name))
            .and_then(|place| self.tunnel(*place))
            .is_some_and(|(_, it)| it.names.iter().all(|name| name.origin != Origin::Config));
        let usable = Connection::check_name(&fault.name).is_ok()
            && !is_taken
            && !taken.contains(&fault.name);
        let mut connection = Connection::dropping(fault.subnets);
        connection.routing.clone_from(&fault.routing);
        if usable {
            connection.name.clone_from(&fault.name);
        } else if let Some(interface) = &fault.routing.interface {
            connection.name += &format!(" on {}", interface.name);
        }
        connection
    }
}

impl Connection {
    /// A connection that can never have a child, so that its policies drop all traffic.
    pub fn dropping(subnets: Subnets) -> Self {
        Self {
            name: subnets.to_string(),
            origin: Origin::Config,
            peer: PeerKey::nobody(),
            ike: Default::default(),
            subnets,
            child: Default::default(),
            routing: Default::default(),
        }
    }
}
