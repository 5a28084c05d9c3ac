//! The arguments, from which the help, the completions and the manual page are made.

use std::ffi::OsString;
use std::net::SocketAddr;
use std::path::PathBuf;

use clap::builder::FalseyValueParser;
use clap::{Args, Parser, Subcommand};

use super::remote::UP_SECONDS;
use super::whack::WHACK_HELP;
use crate::config::{ipsec_conf, secrets, tunnels};
use crate::log::Format;

const EXAMPLES: &str = "\
Examples:
  ikeep genpsk /etc/ikeep/office.psk   Make a key
  ikeep check                          Look for mistakes in /etc/ikeep/ikeep.toml
  ikeep run                            Run the daemon
  ikeep up office                      Wait for a tunnel, or hear why it is down
  ikeep status office                  Show its subnets, SPIs and counters";

/// An IKEv2 daemon that survives its own restart
#[derive(Parser)]
#[command(name = "ikeep", version, after_help = EXAMPLES)]
pub(super) struct Ikeep {
    /// The daemon's control socket [default: /run/ikeep.ctl]
    #[arg(long, global = true, env = "IKEEP_SOCKET", value_name = "PATH")]
    pub socket: Option<PathBuf>,
    #[command(subcommand)]
    pub command: Action,
}

#[derive(Subcommand)]
pub(super) enum Action {
    /// Run the daemon in the foreground; stopping it leaves the tunnels up
    Run {
        #[command(flatten)]
        tunnels: Tunnels,
        #[command(flatten)]
        primary: Primary,
    },
    /// Keep the tunnels alive while the daemon is down
    Standby(Daemon),
    /// Drop the tunnels' traffic until the daemon runs; meant for early in the boot
    Block(Tunnels),
    /// Show the tunnels, and why any is down
    Status {
        /// Show this tunnel alone, in detail
        name: Option<String>,
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Bring a tunnel up, and wait for it
    Up {
        /// The tunnel
        name: String,
        /// How long to wait
        #[arg(long, value_name = "SECONDS", default_value_t = UP_SECONDS)]
        timeout: u64,
    },
    /// Take a tunnel down; its traffic is dropped until `ikeep up`
    Down {
        /// The tunnel
        name: String,
    },
    /// Replace a tunnel's keys now
    Rekey {
        /// The tunnel
        name: String,
        /// Rekey the IKE SA instead of the child SAs
        #[arg(long)]
        ike: bool,
    },
    /// Read the configuration and keys again, and change only what differs
    Reload,
    /// Look for mistakes in ikeep.toml, or in a file named *.conf or *.secrets
    Check {
        /// The file
        #[arg(env = "IKEEP_CONFIG", default_value = tunnels::DEFAULT_PATH)]
        file: PathBuf,
    },
    /// Check this machine: the kernel, privileges, ports, state and standby
    Doctor,
    /// Make a pre-shared key
    Genpsk {
        /// Write it to this new file, which only its owner can read, instead of printing it
        file: Option<PathBuf>,
    },
    /// Tell the peers, and remove every SA, policy and state file that ikeep made
    Cleanup {
        #[command(flatten)]
        tunnels: Tunnels,
        #[command(flatten)]
        daemon: Daemon,
    },
    /// Take the arguments of Libreswan's whack, as Submariner gives them
    #[command(after_help = WHACK_HELP, disable_help_flag = true)]
    Whack {
        /// The flags below
        #[arg(allow_hyphen_values = true, trailing_var_arg = true)]
        flags: Vec<OsString>,
    },
    /// Print a shell's completion script
    Completions {
        /// The shell
        shell: clap_complete::Shell,
    },
    /// Print the manual page
    Man {
        /// Write it to this folder instead, with a page for each command
        folder: Option<PathBuf>,
    },
}

/// ikeep in the place of Libreswan's daemon
#[derive(Parser)]
#[command(name = "pluto", version, args_override_self = true)]
pub(super) struct Pluto {
    /// Be the node's daemon: read this ipsec.conf and any ikeep.toml, and go to the background
    #[arg(long, value_name = "FILE")]
    pub config: Option<PathBuf>,
    /// Stay in the foreground
    #[arg(long)]
    pub nofork: bool,
    /// Log to this file [default: standard error, or in the background /var/log/pluto.log]
    #[arg(long, value_name = "FILE")]
    pub logfile: Option<PathBuf>,
    /// The NSS database [default: as ipsec.conf says, or /var/lib/ipsec/nss]
    #[arg(long, value_name = "DIR")]
    pub nssdir: Option<PathBuf>,
    /// Where the control socket, pluto.pid and the state go
    #[arg(long, value_name = "DIR")]
    pub rundir: Option<PathBuf>,
    /// Where the protected subnets are listed, for the next boot
    #[arg(long, env = "IKEEP_DATA_DIR", value_name = "DIR", default_value = tunnels::DEFAULT_DATA_DIR)]
    pub data_dir: PathBuf,
    /// Refused, since ikeep has no FIPS mode
    #[arg(long)]
    pub selftest: bool,
    /// Accepted for the callers' sake, and without effect
    #[arg(long, alias = "leak-detective")]
    stderrlog: bool,
    /// Accepted for the callers' sake, and without effect
    #[arg(long, value_name = "DIR")]
    ipsecdir: Option<PathBuf>,
    /// The control socket [default: /run/pluto/pluto.ctl]
    #[arg(long, env = "IKEEP_SOCKET", value_name = "PATH")]
    pub socket: Option<PathBuf>,
    #[command(flatten)]
    pub primary: Primary,
}

#[derive(Args)]
pub(super) struct Tunnels {
    /// The tunnels [default: /etc/ikeep/ikeep.toml, if it exists]
    #[arg(long, env = "IKEEP_CONFIG", value_name = "FILE")]
    config: Option<PathBuf>,
    /// Where the tunnels' subnets are listed, for a boot at which that file is broken
    #[arg(long, env = "IKEEP_DATA_DIR", value_name = "DIR", default_value = tunnels::DEFAULT_DATA_DIR)]
    data_dir: PathBuf,
}

impl Tunnels {
    /// That of the node's ipsec.conf.
    pub(super) fn ipsec_conf_list(&self) -> tunnels::SubnetList {
        tunnels::SubnetList::new(&self.data_dir, ipsec_conf::DEFAULT_PATH.as_ref())
    }
    pub(super) fn source(self) -> tunnels::Source {
        tunnels::Source::new(self.config, &self.data_dir)
    }
}

#[derive(Args)]
pub(super) struct Primary {
    /// Files of keys for the connections of whack and ipsec.conf
    #[arg(long, alias = "secretsfile", env = "IKEEP_SECRETS", value_name = "GLOB", default_values = secrets::DEFAULT_PATTERNS)]
    pub secrets: Vec<String>,
    #[command(flatten)]
    pub daemon: Daemon,
}

#[derive(Args)]
pub(super) struct Daemon {
    /// Where the state is saved, best on tmpfs [default: the standby's, or /run/ikeep]
    #[arg(long, env = "IKEEP_STATE_DIR", value_name = "DIR")]
    pub state_dir: Option<PathBuf>,
    /// Serve /metrics, /healthz and /livez over HTTP, such as on 127.0.0.1:9876
    #[arg(long, env = "IKEEP_METRICS", value_name = "ADDRESS:PORT")]
    pub metrics: Option<SocketAddr>,
    /// The form of the lines on standard error
    #[arg(
        long,
        env = "IKEEP_LOG",
        value_name = "FORMAT",
        default_value = "text",
        ignore_case = true
    )]
    pub log: Format,
    /// Log each message and each dropped datagram, but never a key
    #[arg(long, env = "IKEEP_DEBUG", value_parser = FalseyValueParser::new())]
    pub debug: bool,
}
