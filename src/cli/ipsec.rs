//! Libreswan's `ipsec` command, as far as its callers use it. Like `whack`, it builds no clap parser.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::Command;

use super::remote::{Remote, UP_SECONDS};
use super::{Outcome, check, pluto, print, service, whack};
use crate::config::{ipsec_conf, nss};
use crate::control::Request;
use crate::submariner;

/// Open vSwitch takes the form of its calls, and the place of the NSS database, from this one line.
const VERSION: &str = concat!(
    "Libreswan 5.2 commands, by ikeep ",
    env!("CARGO_PKG_VERSION"),
    "\n"
);

const HELP: &str = "\
ipsec [auto] [--config FILE] [--ctlsocket PATH] [--asynchronous] COMMAND

A section of ipsec.conf:
  add NAME, start NAME, up NAME, route NAME, down NAME, delete NAME

The daemon:
  start, stop, restart, rereadsecrets, rereadall, listen
  status [NAME], showstates, trafficstatus

Others:
  checkconfig, checknss, version, whack FLAG..., pluto FLAG...

A command may have `--` before it.
";

#[derive(Default)]
struct Line<'a> {
    /// The command, and its arguments.
    words: Vec<&'a str>,
    config: Option<PathBuf>,
    socket: Option<PathBuf>,
    nss_folder: Option<PathBuf>,
    asynchronous: bool,
}

impl<'a> Line<'a> {
    fn parse(args: &[&'a str]) -> Result<Self, String> {
        let (mut line, mut rest) = (Self::default(), args.iter().copied());
        while let Some(arg) = rest.next() {
            let (flag, attached) = arg
                .split_once('=')
                .map_or((arg, None), |(flag, value)| (flag, Some(value)));
            let mut value = || {
                (attached.or_else(|| rest.next()).map(PathBuf::from))
                    .ok_or_else(|| format!("{flag}: a value is missing"))
            };
            match flag {
                "--config" => line.config = Some(value()?),
                "--ctlsocket" => line.socket = Some(value()?),
                "--nssdir" => line.nss_folder = Some(value()?),
                "--asynchronous" => line.asynchronous = true,
                "--verbose" => {}
                // These only group Libreswan's commands.
                "auto" | "setup" if line.words.is_empty() => {}
                _ => line.words.push(arg.trim_start_matches("--")),
            }
        }
        Ok(line)
    }
}

pub(super) fn run(args: &[OsString]) -> Outcome {
    let text = whack::text(args)?;
    match text.split_first() {
        Some((&"whack", flags)) => return whack::run_whack(flags),
        Some((&"pluto", _)) => return pluto::run(args),
        _ => {}
    }
    let line = Line::parse(&text)?;
    let remote = Remote::for_whack(line.socket);
    let config = || {
        line.config
            .clone()
            .unwrap_or(ipsec_conf::DEFAULT_PATH.into())
    };
    let load = |name: &str| {
        let patience = submariner::is_cable(name).then_some(submariner::IMPORT_TIME);
        let (name, file) = (name.into(), line.config.clone());
        remote.insist(&Request::Load { name, file }, patience.unwrap_or_default())
    };
    let up = |name: &str| {
        remote.show(&Request::Initiate(name.into()))?;
        if line.asynchronous {
            Ok(())
        } else {
            remote.wait_until_up(name.into(), UP_SECONDS)
        }
    };
    match line.words[..] {
        ["checkconfig"] | ["addconn", "checkconfig"] => check::libreswan_would_start(&config()),
        ["add" | "replace" | "addconn", name] => load(name),
        ["start", name] => load(name).and_then(|()| up(name)),
        ["up", name] => up(name),
        ["route" | "ondemand", name] => remote.show(&Request::Route(name.into())),
        ["down", name] => remote.show(&Request::Down(name.into())),
        ["delete", name] => remote.show(&Request::Delete(name.into())),
        ["rereadsecrets" | "rereadcerts" | "rereadall" | "listen" | "ready"] => {
            remote.show(&Request::Listen)
        }
        ["status" | "statusall" | "briefstatus"] => remote.show(&Request::PlutoStatus),
        ["status" | "statusall" | "briefstatus", name] => remote.show(&Request::Status {
            name: Some(name.into()),
            json: false,
        }),
        ["showstates"] => remote.show(&Request::PlutoStates),
        ["trafficstatus"] => remote.show(&Request::TrafficStatus(None)),
        ["start"] => service::start(&remote, &config()),
        ["restart"] => service::restart(&remote, &config()),
        ["stop"] => service::stop(&remote),
        ["checknss" | "initnss"] => make_nss_database(line.nss_folder.as_deref()),
        // These set up and remove Libreswan's logging of packets, which ikeep does not have.
        ["checknflog" | "stopnflog"] => Ok(()),
        ["version"] => print(VERSION),
        ["help"] => print(HELP),
        _ => Err(format!(
            "{:?} is not supported; see `ipsec help`",
            text.join(" ")
        )),
    }
}

/// The callers' tools need a database to put their keys in. NSS's own tool makes it.
fn make_nss_database(folder: Option<&Path>) -> Outcome {
    let folder = folder.unwrap_or(nss::DEFAULT_FOLDER.as_ref());
    if folder.join("cert9.db").exists() {
        return Ok(());
    }
    let mut certutil = Command::new("certutil");
    certutil
        .args(["-N", "--empty-password", "-d"])
        .arg(format!("sql:{}", folder.display()));
    service::run_tool(&mut certutil)
}
