//! `ikeep check`: reads a file as the daemon would, and says what it found there.

use std::io::{self, Write};
use std::path::Path;

use super::{Outcome, print};
use crate::config::ipsec_conf::{Auto, Conf, Reader};
use crate::config::{Error, secrets, tunnels};
use crate::ike::Time;

pub(super) fn run(file: &Path) -> Outcome {
    match file.extension() {
        Some(end) if end.eq_ignore_ascii_case("secrets") => check_secrets(file),
        Some(end) if end.eq_ignore_ascii_case("conf") => check_sections(file),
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

fn read_sections(file: &Path) -> Conf {
    let mut reader = Reader::new(file, None);
    reader.refresh(true);
    reader.conf
}

/// The mistakes of the sections that the daemon would load. Any other may only lend its settings.
fn refusals(conf: &Conf) -> impl Iterator<Item = &Error> {
    let loaded = conf
        .definitions
        .values()
        .filter(|it| it.auto > Auto::Ignore);
    loaded.filter_map(|it| Some(&it.outcome.as_ref().err()?.error))
}

/// It fails only for a mistake that belongs to no connection.
pub(super) fn libreswan_would_start(file: &Path) -> Outcome {
    let conf = read_sections(file);
    complain("warning", refusals(&conf));
    fail_for(&Vec::from_iter(&conf.errors))
}

fn check_sections(file: &Path) -> Outcome {
    let conf = read_sections(file);
    fail_for(&Vec::from_iter(conf.errors.iter().chain(refusals(&conf))))?;
    let mut lines = Vec::new();
    for definition in conf.definitions.values() {
        let unused = match definition.auto {
            Auto::Ignore => ", not loaded at the start",
            _ => "",
        };
        for it in definition.outcome.iter().flat_map(|it| &it.connections) {
            let (name, mode, peer) = (&it.name, it.child.mode.word(), &it.peer);
            lines.push(format!(
                "{name}: {}, in {mode} mode with {} (ID {}){unused}\n",
                it.subnets, peer.remote, peer.remote_id
            ));
        }
    }
    print(lines.concat())?;
    print(format!("ok; connections: {}\n", lines.len()))
}

fn fail_for(errors: &[&Error]) -> Outcome {
    errors.split_last().map_or(Ok(()), |(last, others)| {
        complain("ikeep", others.iter().copied());
        Err(last.to_string())
    })
}

fn check_tunnels(file: &Path) -> Outcome {
    let config = tunnels::load(file);
    complain("warning", &config.warnings);
    let errors =
        Vec::from_iter((config.faults.iter().map(|fault| &fault.error)).chain(&config.lapses));
    fail_for(&errors)?;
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
