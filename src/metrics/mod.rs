//! Metrics in Prometheus's text format, written straight from the engine's status: nothing is
//! kept for each tunnel between scrapes.

mod counters;
pub mod kernel;

use std::fmt::{Display, Write};

use crate::ike::{State, Status};
pub use counters::Counters;

/// What is true of the node as a whole.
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

#[derive(Default)]
struct Page(String);

impl Page {
    /// A name that ends in `_total` is a counter's.
    fn family(&mut self, name: &str, help: &str) {
        let kind = if name.ends_with("_total") {
            "counter"
        } else {
            "gauge"
        };
        let _ = writeln!(
            self.0,
            "# HELP ikeep_{name} {help}\n# TYPE ikeep_{name} {kind}"
        );
    }

    fn single(&mut self, name: &str, help: &str, value: impl Display) {
        self.family(name, help);
        let _ = writeln!(self.0, "ikeep_{name} {value}");
    }

    /// Label values need no escaping: they are fixed words, or names that the engine has checked.
    fn labelled<'a, const N: usize>(
        &mut self,
        name: &str,
        help: &str,
        labels: [&str; N],
        samples: impl IntoIterator<Item = ([&'a str; N], u64)>,
    ) {
        self.family(name, help);
        for (values, sample) in samples {
            self.0.extend(["ikeep_", name]);
            for (position, (label, value)) in labels.iter().zip(values).enumerate() {
                let opening = if position == 0 { "{" } else { "," };
                self.0.extend([opening, label, "=\"", value, "\""]);
            }
            let _ = writeln!(self.0, "}} {sample}");
        }
    }
}

pub fn render(facts: &Facts, tunnels: &[Status<'_>], counters: &Counters) -> String {
    let mut page = Page::default();
    node(&mut page, facts);
    counters.render(&mut page);
    let errors = kernel::errors().unwrap_or_default();
    page.labelled(
        "xfrm_errors_total",
        "Packets that the kernel's IPsec dropped, for any program on the node.",
        ["counter"],
        errors.iter().map(|(name, count)| ([name.as_str()], *count)),
    );
    each_tunnel(&mut page, tunnels);
    page.0
}

fn node(page: &mut Page, facts: &Facts) {
    let version = [([env!("CARGO_PKG_VERSION")], 1)];
    page.labelled(
        "build_info",
        "The version that answered.",
        ["version"],
        version,
    );
    let flags = [
        ("primary_up", "Whether a primary is running.", facts.primary),
        (
            "state_saved",
            "Whether saving the state works.",
            facts.saving,
        ),
        (
            "config_ok",
            "Whether the files last read are in effect.",
            facts.files_in_effect,
        ),
    ];
    for (name, help, flag) in flags {
        page.single(name, help, u8::from(flag));
    }
    page.single(
        "standbys",
        "Standbys that guard the tunnels.",
        facts.standbys,
    );
    page.single(
        "ports_failed",
        "UDP ports that cannot be opened.",
        facts.ports_failed,
    );
    page.single(
        "resumes_total",
        "Starts of a primary on saved state.",
        facts.resumes,
    );
    page.single(
        "standby_takeovers_total",
        "Times that a standby took over.",
        facts.takeovers,
    );
}

fn each_tunnel(page: &mut Page, tunnels: &[Status<'_>]) {
    page.labelled(
        "tunnel_up",
        "Whether the tunnel is up.",
        ["name"],
        tunnels
            .iter()
            .map(|it| ([it.name], u64::from(it.state == State::Up))),
    );
    page.labelled(
        "tunnel_state",
        "The state of each tunnel that is not up or has a fault, and why.",
        ["name", "state", "cause"],
        (tunnels
            .iter()
            .filter(|it| it.state != State::Up || it.is_failing()))
        .map(|it| {
            let fault = it.cause.as_ref().filter(|cause| cause.is_fault());
            let cause = fault.map_or("none", |cause| cause.label());
            ([it.name, state_word(it.state), cause], 1)
        }),
    );
    let directions = || {
        (tunnels.iter()).flat_map(|it| {
            [
                ([it.name, "in"], it.total_in),
                ([it.name, "out"], it.total_out),
            ]
        })
    };
    page.labelled(
        "tunnel_bytes_total",
        "Bytes that the tunnel carried.",
        ["name", "direction"],
        directions().map(|(labels, usage)| (labels, usage.bytes)),
    );
    page.labelled(
        "tunnel_packets_total",
        "Packets that the tunnel carried.",
        ["name", "direction"],
        directions().map(|(labels, usage)| (labels, usage.packets)),
    );
}
