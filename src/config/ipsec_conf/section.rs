//! From a `conn` section's settings to its connections.

use std::sync::Arc;

use super::ends::{Addresses, Ends};
use super::proposal::{self, ChildChoices};
use super::settings::Draft;
use super::{authentication, other_keys};
use crate::config::nss::Database;
use crate::config::tunnels::Pair;
use crate::config::values::quoted;
use crate::config::{Error, values};
use crate::ike::{
    ChildSettings, Connection, DEFAULT_DPD_DELAY, DEFAULT_LIFETIME, EspMode, IkeSettings, Origin,
    PAIR_SEPARATOR,
};
use crate::pki::Credentials;
use crate::xfrm::SourceRoute;

/// What becomes of a section when the daemon starts. Each does all that the one before it does.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Auto {
    Ignore,
    Add,
    Route,
    Start,
}

#[derive(Debug)]
pub struct Definition {
    pub auto: Auto,
    /// The traffic that it is to protect, as far as that can be made out.
    pub pairs: Vec<Pair>,
    pub outcome: Result<Sound, Refusal>,
}

#[derive(Debug)]
pub struct Sound {
    /// One for each pair of subnets.
    pub connections: Vec<Connection>,
    pub credentials: Option<Arc<Credentials>>,
    pub source_routes: Vec<SourceRoute>,
}

#[derive(Debug)]
pub struct Refusal {
    pub error: Error,
    /// What its peer was trusted by is gone from the NSS database.
    pub withdraws: bool,
}

impl From<Error> for Refusal {
    fn from(error: Error) -> Self {
        Self {
            error,
            withdraws: false,
        }
    }
}

fn auto(text: &str) -> Result<Auto, String> {
    match text.to_ascii_lowercase().as_str() {
        "ignore" => Ok(Auto::Ignore),
        "add" | "keep" => Ok(Auto::Add),
        "route" | "ondemand" => Ok(Auto::Route),
        "start" | "up" => Ok(Auto::Start),
        _ => Err("expected ignore, add, route or start".into()),
    }
}

fn mode(text: &str) -> Result<EspMode, String> {
    values::mode(text).map_err(|_| {
        format!(
            "{} is not supported; ikeep has tunnel and transport",
            quoted(text)
        )
    })
}

fn ike_settings(
    draft: &mut Draft<'_>,
    ends: &Ends,
    signatures: bool,
) -> Result<IkeSettings, Error> {
    let port = |text: &str| (text != "500").then(|| values::port(text)).transpose();
    let [local_port, remote_port] = ends
        .sides
        .map(|side| draft.take(&format!("{side}ikeport"), port));
    // With `no` Libreswan cannot pass a NAT, so ikeep's own choice is the same wherever that works.
    let forces = |text: &str| Ok(!text.eq_ignore_ascii_case("auto") && values::flag(text)?);
    let dpd_delay = |text: &str| {
        (text.trim_end_matches('s') != "0")
            .then(|| values::dpd_delay(text))
            .transpose()
    };
    Ok(IkeSettings {
        local_port: local_port?.flatten(),
        remote_port: remote_port?.flatten(),
        force_encapsulation: draft.take("encapsulation", forces)?.unwrap_or_default(),
        proposals: draft.take("ike", proposal::ike)?.unwrap_or_default(),
        lifetime: draft
            .take("ikelifetime", values::lifetime)?
            .unwrap_or(DEFAULT_LIFETIME),
        dpd_delay: draft
            .take("dpddelay", dpd_delay)?
            .flatten()
            .unwrap_or(DEFAULT_DPD_DELAY),
        signatures,
    })
}

fn child_settings(draft: &mut Draft<'_>, mode: EspMode) -> Result<ChildSettings, Error> {
    let esn = |text: &str| {
        (!text.eq_ignore_ascii_case("either"))
            .then(|| values::flag(text))
            .transpose()
    };
    let choices = ChildChoices {
        pfs: draft.take("pfs", values::flag)?.unwrap_or(true),
        esn: draft
            .take("esn", esn)?
            .flatten()
            .map_or(vec![true, false], |it| vec![it]),
    };
    Ok(ChildSettings {
        proposals: draft
            .take("esp", |it| choices.esp(it))?
            .unwrap_or_else(|| choices.defaults()),
        lifetime: draft
            .take("salifetime", values::lifetime)?
            .unwrap_or(DEFAULT_LIFETIME),
        rekey_packets: None,
        mode,
    })
}

fn source_routes(draft: &mut Draft<'_>, ends: &Ends) -> Result<Vec<SourceRoute>, Error> {
    let [ours, theirs] = ends.sides.map(|side| format!("{side}sourceip"));
    draft.take(&theirs, |_| Ok(()))?;
    let Some(source) = draft.take(&ours, values::address)? else {
        return Ok(Vec::new());
    };
    let served = ends
        .pairs
        .iter()
        .filter(|it| it.subnets.local.contains(&source));
    let routes = Vec::from_iter(served.map(|it| SourceRoute {
        to: it.subnets.remote,
        source,
    }));
    let takes_ike = |it: &SourceRoute| {
        it.to.prefix_len() == 0
            || (ends.local.is_none()
                && ends
                    .remote
                    .address()
                    .is_some_and(|peer| it.to.contains(&peer)))
    };
    match routes.iter().find(|it| takes_ike(it)) {
        Some(route) => Err(draft.error(
            &ours,
            format!(
                "it is not supported towards {}, which has the peer too",
                route.to
            ),
        )),
        None if routes.is_empty() => {
            Err(draft.error(&ours, "it lies in none of this end's subnets"))
        }
        None => Ok(routes),
    }
}

impl Definition {
    pub(super) fn new(
        name: &str,
        mut draft: Draft<'_>,
        node: &Addresses,
        nss: &mut Database,
        room: usize,
    ) -> Self {
        // Neither is meant to protect all of the traffic between its ends.
        let is_exception = draft.settings.get("mark").is_some()
            || (draft.settings.get("type"))
                .is_some_and(|it| it.to_ascii_lowercase().starts_with("pass"));
        let (auto, mode) = (draft.take("auto", auto), draft.take("type", mode));
        // If it is unclear whether a section is to be used, its traffic is protected.
        let assumed = auto
            .clone()
            .map_or(Auto::Route, |it| it.unwrap_or(Auto::Ignore));
        let ends = Ends::read(name, &mut draft, node, room);
        let pairs = ends
            .iter()
            .filter(|_| !is_exception)
            .flat_map(|it| it.pairs.clone())
            .collect();
        let outcome = (draft.settings.mistake.take().map_or(Ok(()), Err))
            .and_then(|()| auto.and(mode))
            .and_then(|mode| Ok((mode.unwrap_or_default(), ends?)))
            .map_err(Refusal::from)
            .and_then(|(mode, ends)| Sound::new(name, &mut draft, (assumed, mode), ends, nss));
        Self {
            auto: assumed,
            pairs,
            outcome,
        }
    }
}

impl Sound {
    fn new(
        name: &str,
        draft: &mut Draft<'_>,
        (auto, mode): (Auto, EspMode),
        ends: Ends,
        nss: &mut Database,
    ) -> Result<Self, Refusal> {
        let (peer, credentials) = authentication::read(draft, &ends, nss)?;
        let (ike, child) = (
            ike_settings(draft, &ends, credentials.is_some())?,
            child_settings(draft, mode)?,
        );
        let source_routes = source_routes(draft, &ends)?;
        draft
            .settings
            .find_fault(other_keys::objection)
            .map_or(Ok(()), Err)?;
        let connection = |pair: Pair| Connection {
            name: pair.name,
            origin: if auto >= Auto::Route {
                Origin::RoutedSection
            } else {
                Origin::Section
            },
            peer: peer.clone(),
            ike: ike.clone(),
            subnets: pair.subnets,
            child: child.clone(),
            routing: pair.routing,
        };
        let connections = Vec::from_iter(ends.pairs.into_iter().map(connection));
        let checked = match name.contains(PAIR_SEPARATOR) {
            true => Err("a name has no `/`, which sets off the pairs of subnets"),
            false => connections.iter().try_for_each(Connection::check),
        };
        checked.map_err(|why| draft.section.error(draft.section.line, why))?;
        Ok(Self {
            connections,
            credentials,
            source_routes,
        })
    }
}
