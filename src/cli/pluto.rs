//! `pluto`. With `--config` it is the node's daemon, and otherwise the one that Submariner's gateway starts.

use std::ffi::OsString;
use std::fs::{self, File};
use std::os::unix::fs::OpenOptionsExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::thread::sleep;
use std::time::Duration;

use clap::Parser;

use super::Outcome;
use super::args::Pluto;
use super::commands::{run_primary, start};
use super::remote::Remote;
use crate::config::tunnels::{Source, SubnetList};
use crate::control::{ConfSource, PLUTO_SOCKET, Request, Sources};
use crate::daemon::Options;

/// For a daemon in the background, whose standard error nobody reads.
const DEFAULT_LOG: &str = "/var/log/pluto.log";
const POLL: Duration = Duration::from_millis(10);

/// The first of the arguments is the program's name.
pub(super) fn run(args: &[OsString]) -> Outcome {
    let mut pluto = Pluto::parse_from(args);
    if pluto.selftest {
        return Err(
            "ikeep has no self-test, and its cryptography is not validated under FIPS 140".into(),
        );
    }
    let in_rundir = |name| pluto.rundir.as_ref().map(|it| it.join(name));
    let socket = pluto
        .socket
        .or(in_rundir("pluto.ctl"))
        .unwrap_or(PLUTO_SOCKET.into());
    let daemon = &mut pluto.primary.daemon;
    daemon.state_dir = daemon.state_dir.take().or(in_rundir("ikeep"));
    let (remote, is_nodes) = (
        Remote::for_whack(Some(socket.clone())),
        pluto.config.is_some(),
    );
    if is_nodes && remote.connect_now().is_some() {
        return Err(format!(
            "another daemon listens on {}; stop it first",
            socket.display()
        ));
    }
    if is_nodes && !pluto.nofork {
        return detach(args, &pluto.logfile.unwrap_or(DEFAULT_LOG.into()), &remote);
    }
    if let Some(path) = &pluto.logfile {
        rustix::stdio::dup2_stderr(open_log(path)?).map_err(|error| error.to_string())?;
    }
    if is_nodes {
        announce(socket.with_file_name("pluto.pid"))?;
    }
    let sources = Sources {
        config: is_nodes.then(|| Source::new(None, &pluto.data_dir)),
        ipsec_conf: pluto.config.map(|path| ConfSource {
            list: SubnetList::new(&pluto.data_dir, &path),
            nss_folder: pluto.nssdir,
            path,
        }),
        secrets: pluto.primary.secrets,
    };
    let options = Options {
        pluto: !is_nodes,
        ..start(pluto.primary.daemon, socket)
    };
    run_primary(options, sources)
}

fn open_log(path: &Path) -> Result<File, String> {
    (File::options()
        .append(true)
        .create(true)
        .mode(0o600)
        .open(path))
    .map_err(|error| format!("cannot open {}: {error}", path.display()))
}

/// Scripts find the daemon by its name and by its file.
fn announce(pid_file: PathBuf) -> Outcome {
    let _ = rustix::thread::set_name(c"pluto");
    (pid_file.parent().map_or(Ok(()), fs::create_dir_all))
        .and_then(|()| fs::write(&pid_file, format!("{}\n", std::process::id())))
        .map_err(|error| format!("cannot write {}: {error}", pid_file.display()))
}

/// Starts the daemon in the background, and returns once it answers.
fn detach(args: &[OsString], log: &Path, remote: &Remote) -> Outcome {
    let failed = |error| format!("cannot start the daemon: {error}");
    let mut daemon = Command::new(std::env::current_exe().map_err(failed)?);
    daemon
        .arg0("pluto")
        .args(args.iter().skip(1))
        .arg("--nofork")
        .process_group(0);
    daemon
        .stdin(Stdio::null())
        .stdout(Stdio::null())
        .stderr(open_log(log)?);
    let mut daemon = daemon.spawn().map_err(failed)?;
    while remote.connect_now().is_none() {
        if let Some(status) = daemon.try_wait().map_err(failed)? {
            return Err(format!(
                "the daemon ended with {status}; see {}",
                log.display()
            ));
        }
        sleep(POLL);
    }
    remote.ask(&Request::Doctor).map(drop)
}
