//! What goes into the engine and what comes out.

use std::net::{IpAddr, SocketAddr};

use serde::{Deserialize, Serialize};

use super::{Computed, Dump, Event, Host, Job, KernelEvent, KernelOp, Keyring, SaId, Usage};
use crate::crypto::{Agreed, Agreement, Secret};
use crate::pki::WallTime;
use crate::wire::{EspSpi, IkeSpi};

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Path {
    pub local: SocketAddr,
    pub remote: SocketAddr,
}

/// The outer addresses of a tunnel.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Gateways {
    pub local: IpAddr,
    pub remote: IpAddr,
}

impl From<Path> for Gateways {
    fn from(path: Path) -> Self {
        Self {
            local: path.local.ip(),
            remote: path.remote.ip(),
        }
    }
}

/// A UDP port that the engine needs. Any port but 500 also takes encapsulated ESP.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Listener {
    /// `None`: every local address, of both families.
    pub address: Option<IpAddr>,
    pub port: u16,
}

/// Names a peer, and the journal that holds its connections and SAs. Random, and never reused.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct JournalId(pub u64);

/// Names one of a peer's tunnels. They are numbered from 1, in the order in which they were made.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct TunnelId(pub u32);

/// A tunnel among those of all peers.
pub type TunnelRef = (JournalId, TunnelId);

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct RecordKey(pub u64);

/// The version of the records' encoding, as docs/state-format.md defines it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Format(pub u16);

impl Format {
    /// The one that every version of ikeep reads.
    pub const FIRST: Self = Self(1);
    pub const LATEST: Self = Self(2);
    pub const ALL: [Self; 2] = [Self::FIRST, Self::LATEST];
}

impl Default for Format {
    fn default() -> Self {
        Self::FIRST
    }
}

/// Why a journal was not resumed.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum Rejected {
    #[error("it does not decode")]
    Malformed,
    #[error("a later version of ikeep wrote it, and it needs {0:?}")]
    Needs(String),
}

/// Changes to one journal, to be saved together or not at all. `None` removes a record, and a
/// journal with no records left is deleted. Records hold keys: a superseded one must be erased.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Commit {
    pub journal: JournalId,
    /// If the journal had another so far, the changes are all of its records, and replace it.
    pub format: Format,
    pub changes: Vec<(RecordKey, Option<Secret>)>,
}

/// A journal's current records, in any order.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Journal {
    pub id: JournalId,
    pub format: Format,
    pub records: Vec<(RecordKey, Secret)>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Role {
    Primary,
    /// Keeps SAs alive, but makes no new IKE SA and lets no connection expire.
    Standby,
}

pub enum Input<'a> {
    /// A whole UDP payload, marker included.
    Datagram {
        path: Path,
        bytes: &'a [u8],
    },
    /// `Engine::next_timer` has come.
    Timer,
    /// What the wall clock says now. It comes before the keys, and again whenever that clock has been set.
    WallClock(WallTime),
    /// The keys and certificates, first read or read again.
    Keys(Box<dyn Keyring>),
    Kernel(KernelEvent),
    /// The kernel did not carry out `op`. `unsupported`: it lacks ESP or the algorithm.
    Refused {
        op: KernelOp,
        unsupported: bool,
        error: String,
    },
    /// This host did not let `Action::Send` out, as when a firewall or a missing route stops it.
    SendFailed {
        path: Path,
        bytes: Vec<u8>,
        error: String,
    },
    /// The answer to `Action::Measure`, with `None` for an SA that is gone. It may also be given
    /// unasked, so that a status has fresh counters; SAs of other programs are ignored.
    Usage(Vec<(SaId, Option<Usage>)>),
    /// The answer to `Action::Dump`.
    Dump(Dump),
    /// The answer to `Action::Locate`: the local and the remote address, or what went wrong.
    Located {
        peer: JournalId,
        found: Result<(IpAddr, IpAddr), String>,
    },
    /// The answer to `Action::Agree`: what `Agreement::run` returned.
    Agreed {
        ticket: IkeSpi,
        agreed: Option<Agreed>,
    },
    /// The answer to `Action::Compute`.
    Computed(Computed),
    /// The format in which all journals are to be saved from now on.
    Format(Format),
    /// A local address or route appeared, so what could not be sent is worth another try now.
    NetworkChanged,
}

/// To be carried out in order. The process may die between any two.
#[derive(Debug)]
pub enum Action {
    Save(Commit),
    Kernel(KernelOp),
    /// A whole UDP payload.
    Send {
        path: Path,
        bytes: Vec<u8>,
    },
    /// The peer may send on this inbound SPI before its response lets us install the SA. Keep such
    /// packets waiting if that is possible, and not for long: no `ReleaseEsp` need follow.
    HoldEsp(EspSpi),
    /// The response has come, and the SA and its policies are installed if they ever will be. This
    /// also comes for SPIs that were not held.
    ReleaseEsp(EspSpi),
    Listen(Listener),
    Unlisten(Listener),
    /// Read these SAs' counters. Other inputs may come before the answer.
    Measure(Vec<SaId>),
    /// Read the kernel's tables, and give them as the very next input. It is yielded only when no
    /// other action is queued.
    Dump,
    /// Resolve `host`, and find the address from which it is reached unless `local` fixes it.
    /// Other inputs may come before the answer.
    Locate {
        peer: JournalId,
        host: Host,
        local: Option<IpAddr>,
    },
    /// Run a stranger's key exchange, on another thread if it is slow. Other inputs may come
    /// before the answer.
    Agree {
        ticket: IkeSpi,
        agreement: Agreement,
    },
    /// Run this on another thread. Other inputs may come before the answer.
    Compute(Job),
    Report(Event),
}
