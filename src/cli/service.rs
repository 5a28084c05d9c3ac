//! `ipsec start`, `stop` and `restart`.

use std::io::{self, Write};
use std::path::Path;
use std::process::Command;
use std::thread::sleep;
use std::time::{Duration, Instant};

use rustix::net::sockopt::socket_peercred;
use rustix::process::{Signal, kill_process};

use super::remote::Remote;
use super::{Outcome, pluto};
use crate::control::Request;

const STOP_TIME: Duration = Duration::from_secs(30);
const POLL: Duration = Duration::from_millis(10);

fn has_systemd() -> bool {
    Path::new("/run/systemd/system").is_dir()
}

pub(super) fn run_tool(tool: &mut Command) -> Outcome {
    let (status, name) = (tool.status(), tool.get_program().display());
    match status.map_err(|error| format!("cannot run {name}: {error}"))? {
        status if status.success() => Ok(()),
        status => Err(format!("{name} failed with {status}")),
    }
}

pub(super) fn start(remote: &Remote, config: &Path) -> Outcome {
    if remote.connect_now().is_some() {
        Ok(())
    } else if has_systemd() {
        run_tool(Command::new("systemctl").args(["start", "ipsec.service"]))
    } else {
        pluto::run(&["pluto".into(), "--config".into(), config.into()])
    }
}

/// A daemon that runs is only told to read its files again, which has the same effect at no cost.
pub(super) fn restart(remote: &Remote, config: &Path) -> Outcome {
    if remote.connect_now().is_none() {
        return start(remote, config);
    }
    // Libreswan too starts in spite of a section that it cannot load.
    if let Err(mistakes) = remote.ask(&Request::Reload) {
        remote.ask(&Request::Doctor)?;
        let _ = writeln!(io::stderr(), "ipsec: {mistakes}");
    }
    Ok(())
}

pub(super) fn stop(remote: &Remote) -> Outcome {
    if has_systemd() {
        return run_tool(Command::new("systemctl").args(["stop", "ipsec.service"]));
    }
    let Some(daemon) = remote.connect_now() else {
        return Ok(());
    };
    (socket_peercred(daemon).and_then(|it| kill_process(it.pid, Signal::TERM)))
        .map_err(|error| format!("cannot signal the daemon: {error}"))?;
    let start = Instant::now();
    while remote.connect_now().is_some() {
        if start.elapsed() > STOP_TIME {
            return Err("the daemon has not stopped in 30 s".into());
        }
        sleep(POLL);
    }
    Ok(())
}
