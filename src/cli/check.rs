//! `ikeep check`: reads a file as the daemon would, and says what it found there.

use std::io::{self, Write};
use std::path::Path;

use super::{Outcome, print};
use crate::config::{Error, secrets, tunnels};
use crate::ike::Time;

pub(super) fn run(file: &Path) -> Outcome {
    match file.extension() {
        Some(end) if end.eq_ignore_ascii_case("secrets") => check_secrets(file),
        _ => check_tunnels(file),
    }
}

fn check_secrets(file: &Path) -> Outcome {
    // The daemon passes over a secrets file that is missing, but here it is a mistake.
    file.metadata()
        .map_err(|error| format!("{}: {error}", file.display()))?;
    let pattern = glob::Pattern::escape(&file.to_string_lossy());
    let loaded = secrets::Files::default().load(&[pattern], Time::default());
    let (files, secrets) = loaded.map_err(|error| error.to_string())?;
    complain("warning", &files.warnings());
    print(format!("ok; pre-shared keys: {}\n", secrets.count()))
}

fn check_tunnels(file: &Path) -> Outcome {
    let config = tunnels::load(file);
    complain("warning", &config.warnings);
    let errors =
        Vec::from_iter((config.faults.iter().map(|fault| &fault.error)).chain(&config.lapses));
    if let Some((last, others)) = errors.split_last() {
        complain("ikeep", others.iter().copied());
        return Err(last.to_string());
    }
    for (tunnel, _) in &config.tunnels {
        let (peer, role) = (
            &tunnel.peer,
            if tunnel.initiate {
                "calls"
            } else {
                "waits for"
            },
        );
        for pair in &tunnel.pairs {
            let through = pair.routing.interface.as_ref();
            let through = through.map_or(String::new(), |it| format!(" through {}", it.name));
            print(format!(
                "{}: {}{through}, {role} {} (ID {})\n",
                pair.name, pair.subnets, peer.remote, peer.remote_id
            ))?;
        }
    }
    print(format!(
        "ok; connections: {}\n",
        config.sound_pairs().count()
    ))
}

fn complain<'a>(prefix: &str, errors: impl IntoIterator<Item = &'a Error>) {
    let mut stderr = io::BufWriter::new(io::stderr());
    for error in errors {
        let _ = writeln!(stderr, "{prefix}: {error}");
    }
}
