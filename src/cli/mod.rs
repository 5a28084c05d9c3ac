//! The command line. The name that the program is called by chooses between `ikeep` and the
//! names of Libreswan's programs.

mod args;
mod block;
mod check;
mod commands;
mod doctor;
mod ipsec;
mod pluto;
mod remote;
mod service;
mod whack;

use std::io::{self, ErrorKind, Write};
use std::path::Path;
use std::process::ExitCode;

/// The error is printed as it is, after the program's name.
type Outcome = Result<(), String>;

pub fn main() -> ExitCode {
    let args: Vec<_> = std::env::args_os().collect();
    let called = args
        .first()
        .and_then(|first| Path::new(first).file_name()?.to_str());
    let rest = args.get(1..).unwrap_or_default();
    let (name, outcome) = match called {
        Some("whack") => ("whack", whack::whack(rest)),
        Some("ipsec") => ("ipsec", ipsec::run(rest)),
        Some("addconn") => ("addconn", ipsec::run(&[&["addconn".into()], rest].concat())),
        Some("pluto") => ("pluto", pluto::run(&args)),
        // Before clap, whose set-up would take longer than the call.
        _ if rest.first().is_some_and(|first| first == "whack") => {
            ("whack", whack::whack(&rest[1..]))
        }
        _ => ("ikeep", commands::ikeep()),
    };
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        // A daemon's last line has the form of its others.
        Err(why) if tracing::enabled!(tracing::Level::ERROR) => {
            tracing::error!("{why}");
            ExitCode::FAILURE
        }
        Err(why) => {
            let _ = writeln!(io::stderr(), "{name}: {why}");
            ExitCode::FAILURE
        }
    }
}

/// A reader that has seen enough, such as `head`, is no error.
fn print(bytes: impl AsRef<[u8]>) -> Outcome {
    match io::stdout().write_all(bytes.as_ref()) {
        Err(error) if error.kind() != ErrorKind::BrokenPipe => {
            Err(format!("cannot write: {error}"))
        }
        _ => Ok(()),
    }
}
