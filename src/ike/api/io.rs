//! What goes into the engine and what comes out.

use std::net::{IpAddr, SocketAddr};

use serde::{Deserialize, Serialize};

use super::{Dump, Event, Host, KernelEvent, KernelOp, Keyring, SaId, Usage};
use crate::crypto::{Agreed, Agreement, Secret};
use crate::wire::IkeSpi;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Path {
    pub local: SocketAddr,
    pub remote: SocketAddr,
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

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct RecordKey(pub u64);

/// Changes to one journal, to be saved together or not at all. `None` removes a record, and a
/// journal with no records left is deleted. Records hold keys: a superseded one must be erased.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Commit {
    pub journal: JournalId,
    pub changes: Vec<(RecordKey, Option<Secret>)>,
}

/// A journal's current records, in any order.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Journal {
    pub id: JournalId,
    pub records: Vec<(RecordKey, Secret)>,
}

pub enum Input<'a> {
    /// A whole UDP payload, marker included.
    Datagram {
        path: Path,
        bytes: &'a [u8],
    },
    /// `Engine::next_timer` has come.
    Timer,
    /// The pre-shared keys, first read or read again.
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
    Report(Event),
}
