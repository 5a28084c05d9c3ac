//! Metrics in Prometheus's text format, made from the engine's status: nothing is kept for each
//! tunnel between scrapes.

mod counters;
pub mod kernel;
mod page;

use std::fmt;
use std::time::Duration;

use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, prometheus_text};
use prometheus_client::registry::Registry;

use self::page::Page;
use crate::ike::{State, Status, Usage};
pub use counters::Counters;

/// What is true of the node as a whole.
#[derive(Debug)]
pub struct Facts {
    pub primary: bool,
    pub standbys: u32,
    pub takeovers: u64,
    pub resumes: u32,
    pub saving: bool,
    pub files_in_effect: bool,
    pub ports_failed: usize,
}

pub fn state_word(state: State) -> &'static str {
    match state {
        State::Up => "up",
        State::Silent => "silent",
        State::Connecting => "connecting",
        State::Waiting => "waiting",
        State::Broken => "broken",
        State::Down => "down",
    }
}

pub fn render(facts: Facts, tunnels: &[Status<'_>], counters: &Counters) -> String {
    let mut registry = Registry::with_prefix("ikeep");
    registry.register_collector(Box::new(Scrape {
        facts,
        counters: counters.clone(),
        tunnels: tunnels.iter().map(Tunnel::of).collect(),
    }));
    let mut text = String::new();
    prometheus_text::encode(&mut text, &registry).expect("a string takes any text");
    text
}

#[derive(Debug)]
struct Scrape {
    facts: Facts,
    counters: Counters,
    tunnels: Vec<Tunnel>,
}

#[derive(Debug)]
struct Tunnel {
    name: String,
    state: State,
    /// It is set for a tunnel that is not up or has a fault.
    cause: Option<&'static str>,
    traffic: [(&'static str, Usage); 2],
    time_left: Vec<(&'static str, Duration)>,
}

impl Tunnel {
    fn of(status: &Status<'_>) -> Self {
        let fault = status.cause.as_ref().filter(|cause| cause.is_fault());
        Self {
            name: status.name.into(),
            state: status.state,
            cause: (status.state != State::Up || status.is_failing())
                .then(|| fault.map_or("none", |cause| cause.label())),
            traffic: [("in", status.total_in), ("out", status.total_out)],
            time_left: status.certificates.time_left().collect(),
        }
    }
}

impl Collector for Scrape {
    fn encode(&self, encoder: DescriptorEncoder) -> fmt::Result {
        let mut page = Page(encoder);
        node(&mut page, &self.facts)?;
        self.counters.render(&mut page)?;
        let errors = kernel::errors().unwrap_or_default();
        page.labelled(
            "xfrm_errors_total",
            "Packets that the kernel's IPsec dropped, for any program on the node.",
            ["counter"],
            errors.iter().map(|(name, count)| ([name.as_str()], *count)),
        )?;
        each_tunnel(&mut page, &self.tunnels)
    }
}

fn node(page: &mut Page, facts: &Facts) -> fmt::Result {
    let version = [([env!("CARGO_PKG_VERSION")], 1)];
    page.labelled(
        "build_info",
        "The version that answered.",
        ["version"],
        version,
    )?;
    let series = [
        (
            "primary_up",
            "Whether a primary is running.",
            facts.primary.into(),
        ),
        (
            "state_saved",
            "Whether saving the state works.",
            facts.saving.into(),
        ),
        (
            "config_ok",
            "Whether the files last read are in effect.",
            facts.files_in_effect.into(),
        ),
        (
            "standbys",
            "Standbys that guard the tunnels.",
            facts.standbys.into(),
        ),
        (
            "ports_failed",
            "UDP ports that cannot be opened.",
            facts.ports_failed as u64,
        ),
        (
            "resumes_total",
            "Starts of a primary on saved state.",
            facts.resumes.into(),
        ),
        (
            "standby_takeovers_total",
            "Times that a standby took over.",
            facts.takeovers,
        ),
    ];
    (series.into_iter()).try_for_each(|(name, help, value)| page.single(name, help, value))
}

fn each_tunnel(page: &mut Page, tunnels: &[Tunnel]) -> fmt::Result {
    page.labelled(
        "tunnel_up",
        "Whether the tunnel is up.",
        ["name"],
        (tunnels.iter()).map(|it| ([it.name.as_str()], u64::from(it.state == State::Up))),
    )?;
    page.labelled(
        "tunnel_state",
        "The state of each tunnel that is not up or has a fault, and why.",
        ["name", "state", "cause"],
        (tunnels.iter()).filter_map(|it| Some(([&it.name, state_word(it.state), it.cause?], 1))),
    )?;
    // They are rounded up, so that zero means expired.
    let days = |left: &Duration| left.as_secs().div_ceil(24 * 3600);
    page.labelled(
        "certificate_days_left",
        "Days until our certificate, the peer's or the revocation list expires.",
        ["name", "of"],
        (tunnels.iter()).flat_map(|it| {
            it.time_left
                .iter()
                .map(|(word, left)| ([it.name.as_str(), word], days(left)))
        }),
    )?;
    let directions = || {
        (tunnels.iter())
            .flat_map(|it| (it.traffic).map(|(way, usage)| ([it.name.as_str(), way], usage)))
    };
    page.labelled(
        "tunnel_bytes_total",
        "Bytes that the tunnel carried.",
        ["name", "direction"],
        directions().map(|(labels, usage)| (labels, usage.bytes)),
    )?;
    page.labelled(
        "tunnel_packets_total",
        "Packets that the tunnel carried.",
        ["name", "direction"],
        directions().map(|(labels, usage)| (labels, usage.packets)),
    )
}
