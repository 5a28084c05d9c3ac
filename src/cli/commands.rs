//! What each subcommand does.

use std::ffi::OsString;
use std::fs::File;
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use clap::{CommandFactory, Parser};

use super::args::{Action, Daemon, Ikeep};
use super::remote::Remote;
use super::{Outcome, block, check, doctor, print, whack};
use crate::control::{Frontend, PRIMARY_SOCKET, Request, STANDBY_SOCKET, Sources};
use crate::crypto::{OsRandom, Random};
use crate::daemon::{self, Options};
use crate::log;

pub(super) fn ikeep() -> Outcome {
    let Ikeep { socket, command } = Ikeep::parse();
    let remote = Remote::for_ikeep(socket.clone());
    let socket_or = |default: &str| socket.unwrap_or(default.into());
    match command {
        Action::Run { tunnels, primary } => {
            let sources = Sources {
                config: Some(tunnels.source()),
                ipsec_conf: None,
                secrets: primary.secrets,
            };
            run_primary(start(primary.daemon, socket_or(PRIMARY_SOCKET)), sources)
        }
        Action::Standby(args) => {
            daemon::standby(start(args, socket_or(STANDBY_SOCKET))).map_err(text)
        }
        Action::Block(tunnels) => block::run(&tunnels.ipsec_conf_list(), &tunnels.source()),
        Action::Cleanup { tunnels, daemon } => {
            let lists = [tunnels.ipsec_conf_list(), tunnels.source().list];
            daemon::cleanup(start(daemon, socket_or(PRIMARY_SOCKET))).map_err(text)?;
            lists.iter().try_for_each(|it| it.write(&[])).map_err(text)
        }
        Action::Status { name, json } => remote.show(&Request::Status { name, json }),
        Action::Up { name, timeout } => {
            remote.show(&Request::Initiate(name.clone()))?;
            remote.wait_until_up(name, timeout)
        }
        Action::Down { name } => remote.show(&Request::Down(name)),
        Action::Rekey { name, ike } => remote.show(&Request::Rekey { name, ike }),
        Action::Reload => remote.show(&Request::Reload),
        Action::Check { file } => check::run(&file),
        Action::Doctor => doctor::run(&remote),
        Action::Genpsk { file } => genpsk(file.as_deref()),
        Action::Whack { flags } => whack::whack(&with_socket(flags, remote.chosen)),
        Action::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Ikeep::command(), "ikeep", &mut script);
            print(script)
        }
        Action::Man {
            folder: Some(folder),
        } => clap_mangen::generate_to(Ikeep::command(), &folder)
            .map_err(|error| format!("{}: {error}", folder.display())),
        Action::Man { folder: None } => {
            let mut page = Vec::new();
            clap_mangen::Man::new(Ikeep::command())
                .render(&mut page)
                .map_err(text)?;
            print(page)
        }
    }
}

/// Hands `--socket` on to whack, unless its own flags name a socket or need none.
fn with_socket(mut flags: Vec<OsString>, socket: Option<PathBuf>) -> Vec<OsString> {
    let overrides = |flag: &OsString| {
        let flag = flag.to_string_lossy();
        let name = flag.split('=').next();
        matches!(
            name,
            Some("--ctlsocket" | "--socket" | "--help" | "-h" | "--version")
        )
    };
    if let Some(socket) = socket.filter(|_| !flags.iter().any(overrides)) {
        flags.splice(..0, ["--ctlsocket".into(), socket.into()]);
    }
    flags
}

/// Starts the log.
pub(super) fn start(args: Daemon, control_socket: PathBuf) -> Options {
    log::init(args.log, args.debug);
    Options {
        pluto: false,
        state_dir: args.state_dir,
        control_socket,
        metrics: args.metrics,
    }
}

pub(super) fn run_primary(options: Options, sources: Sources) -> Outcome {
    daemon::run(options, Frontend::new(sources)).map_err(text)
}

/// Hex, because no peer's configuration takes any of its characters for something else.
fn genpsk(file: Option<&Path>) -> Outcome {
    let line = hex::encode(OsRandom.bytes(32)) + "\n";
    let Some(path) = file else {
        return print(line);
    };
    (File::options()
        .write(true)
        .create_new(true)
        .mode(0o600)
        .open(path))
    .and_then(|mut file| file.write_all(line.as_bytes()))
    .map_err(|error| format!("cannot create {}: {error}", path.display()))
}

fn text(error: impl ToString) -> String {
    error.to_string()
}
