//! `ipsec` and `whack`. These run once for each of the gateway's calls, so they start no runtime
//! and build no clap parser.

use std::ffi::OsString;

use super::remote::{Remote, UP_SECONDS};
use super::{Outcome, print};
use crate::control::Request;
use crate::control::whack::{self, CERTIFICATE_MODE};

const VERSION: &str = concat!("ikeep ", env!("CARGO_PKG_VERSION"), "\n");

pub(super) const WHACK_HELP: &str = "\
Define a connection:
  --psk --encrypt --name NAME END --to END [OPTION...]
  END     --host ADDRESS|%any [--id ID] [--client SUBNET] [--ikeport PORT]
  OPTION  --forceencaps | --encaps yes|auto | --encapsulation yes|auto
          --dpdaction hold, --dpddelay SECONDS, --ipv4, --ipv6
          --ikelifetime SECONDS, --ipseclifetime SECONDS

Act on one, with --name NAME:
  --route, --initiate [--asynchronous], --terminate, --delete,
  --rekey-ike, --rekey-child

The daemon:
  --listen, --debug base|none, --trafficstatus, --status, --ctlsocket PATH

A value may also follow `=`. Any other flag is refused.
";

pub(super) fn whack(args: &[OsString]) -> Outcome {
    run_whack(&text(args)?)
}

pub(super) fn ipsec(args: &[OsString]) -> Outcome {
    let args = text(args)?;
    let Some((command, rest)) = args.split_first() else {
        return Err("expected whack, status or trafficstatus".into());
    };
    let show = |request| Remote::for_whack(None).show(&request);
    match (command.trim_start_matches("--"), rest) {
        ("whack", _) => run_whack(rest),
        ("status" | "statusall" | "briefstatus", [] | [_]) => show(Request::Status {
            name: rest.first().map(|&name| name.into()),
            json: false,
        }),
        ("trafficstatus", []) => show(Request::TrafficStatus(None)),
        ("version", []) => print(VERSION),
        // Only the gateway's certificate mode uses an NSS database or ipsec.conf.
        ("auto" | "add" | "addconn" | "checknss" | "initnss" | "import" | "certutil", _) => {
            Err(format!("{command}: {CERTIFICATE_MODE}"))
        }
        _ => Err(format!(
            "{:?} is not supported; ikeep has whack, status [NAME] and trafficstatus",
            args.join(" ")
        )),
    }
}

fn run_whack(args: &[&str]) -> Outcome {
    let invocation = match args {
        ["--help" | "-h"] => return print(WHACK_HELP),
        ["--version"] => return print(VERSION),
        _ => whack::parse(args)?,
    };
    let remote = Remote::for_whack(invocation.socket.map(Into::into));
    for request in &invocation.requests {
        remote.show(request)?;
    }
    (invocation.wait_for).map_or(Ok(()), |name| remote.wait_until_up(name, UP_SECONDS))
}

fn text(args: &[OsString]) -> Result<Vec<&str>, String> {
    let each = args
        .iter()
        .map(|arg| arg.to_str().ok_or_else(|| format!("{arg:?} is not UTF-8")));
    each.collect()
}
