//! `whack`. It runs once for each of the gateway's calls, so it starts no runtime and builds no clap
//! parser.

use std::ffi::OsString;

use super::remote::{Remote, UP_SECONDS};
use super::{Outcome, print};

use crate::control::whack;
use crate::submariner;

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
  --listen, --debug base|none, --trafficstatus, --status, --showstates,
  --ctlsocket PATH

A value may also follow `=`. Any other flag is refused.
";

pub(super) fn whack(args: &[OsString]) -> Outcome {
    run_whack(&text(args)?)
}

pub(super) fn run_whack(args: &[&str]) -> Outcome {
    let invocation = match args {
        ["--help" | "-h"] => return print(WHACK_HELP),
        ["--version"] => return print(VERSION),
        _ => whack::parse(args)?,
    };
    let remote = Remote::for_whack(invocation.socket.map(Into::into));
    for request in &invocation.requests {
        remote.show(request)?;
    }
    let Some(name) = invocation.wait_for else {
        return Ok(());
    };
    match (
        submariner::is_cable(&name),
        remote.wait_until_up(name, UP_SECONDS),
    ) {
        // The daemon keeps trying, and the gateway's polls show how that goes.
        (true, Err(why)) => print(format!("not up yet: {why}\n")),
        (_, outcome) => outcome,
    }
}

pub(super) fn text(args: &[OsString]) -> Result<Vec<&str>, String> {
    let each = args
        .iter()
        .map(|arg| arg.to_str().ok_or_else(|| format!("{arg:?} is not UTF-8")));
    each.collect()
}
