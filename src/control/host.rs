//! What the front end needs of the daemon.

use std::path::PathBuf;

use crate::ike::{
    Command, CommandError, Engine, Input, Listener, PAIR_SEPARATOR, Role, Status, Time,
};

/// The process that owns the state: a primary, or a standby that has taken over.
pub trait Host {
    /// Runs the command, and has carried out its actions on return.
    fn command(&mut self, command: Command) -> Result<(), CommandError>;

    /// As `command`, for an input.
    fn input(&mut self, input: Input<'_>);

    /// Gives the engine the kernel's present counters for every SA.
    fn refresh_usage(&mut self);

    fn engine(&self) -> &Engine;

    fn now(&self) -> Time;

    fn node(&self) -> Node;
}

/// Facts about this machine that the engine does not have.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Node {
    pub role: Role,
    /// The ports that could not be opened, each with why and what to do about it.
    pub bind_errors: Vec<(Listener, String)>,
    pub state_dir: PathBuf,
    pub state_on_tmpfs: bool,
    /// Why the state is not being saved, while that lasts.
    pub save_error: Option<String>,
    /// Why a directory that should have a copy of the state has none, although another has.
    pub copy_error: Option<String>,
    /// Lines that standard error did not take, and that the log has yet to mention.
    pub log_lines_dropped: u64,
    /// How many standbys guard the tunnels now.
    pub standbys: u32,
    /// How often a standby has taken over this state.
    pub takeovers: u64,
    /// How many primaries have started on this state.
    pub generation: u32,
}

pub(super) fn run(host: &mut dyn Host, command: Command) -> Result<(), String> {
    host.command(command).map_err(|error| error.to_string())
}

/// The connection of that name, or all pairs of subnets of the tunnel of that name.
pub(super) fn named<'a>(host: &'a dyn Host, name: &str) -> Vec<Status<'a>> {
    let (engine, now) = (host.engine(), host.now());
    let prefix = format!("{name}{PAIR_SEPARATOR}");
    let exact = engine
        .status_from(now, name)
        .take(1)
        .filter(|it| it.name == name);
    let pairs = engine
        .status_from(now, &prefix)
        .take_while(|it| it.name.starts_with(&prefix));
    exact.chain(pairs).collect()
}
