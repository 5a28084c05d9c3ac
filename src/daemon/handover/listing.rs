//! Who is there. Each process binds an xfrm netlink socket to a port of a known pattern and joins
//! a multicast group, which takes CAP_NET_ADMIN. The kernel lists such sockets for exactly as long
//! as their processes live, frozen or not, and no other process can add itself to that list.

use std::collections::BTreeSet;
use std::io;
use std::os::fd::OwnedFd;

use netlink_packet_xfrm::constants::XFRMNLGRP_REPORT;
use rustix::io::Errno;

use crate::crypto::{OsRandom, Random};
use crate::xfrm;

/// The port's top byte. Ports that the kernel picks are process IDs or negative.
const PREFIX: u32 = 0x6b;
/// The same for a process that holds or wants the [`TakeoverLock`].
const LOCK_PREFIX: u32 = 0x6c;
/// The same for `ikeep doctor`, which the others ignore.
const TRIAL_PREFIX: u32 = 0x6d;
const RANDOM_BITS: u32 = 22;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ProcessKind {
    Primary = 0,
    Standby = 1,
    /// Owns nothing, and holds no port.
    Client = 2,
}

/// A process, by its netlink port.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct ProcessId(pub(super) u32);

impl ProcessId {
    pub(super) fn at(port: u32) -> Option<Self> {
        (port >> 24 == PREFIX).then_some(Self(port))
    }

    pub fn kind(self) -> ProcessKind {
        match self.0 >> RANDOM_BITS & 3 {
            0 => ProcessKind::Primary,
            1 => ProcessKind::Standby,
            _ => ProcessKind::Client,
        }
    }
}

/// The right to take the state, which one process in the network namespace has at a time.
pub struct TakeoverLock(#[expect(dead_code, reason = "closing it unlocks")] OwnedFd);

impl TakeoverLock {
    /// `None` if another process has it or wants it too. Of two that want it at once, at least one
    /// sees the other, as each is listed before it looks.
    pub fn take() -> io::Result<Option<Self>> {
        let (own, socket) = list(LOCK_PREFIX << 24)?;
        let is_rival = |port: &u32| port >> 24 == LOCK_PREFIX && *port != own;
        Ok((!listed()?.iter().any(is_rival)).then_some(Self(socket)))
    }
}

/// The process is listed until the socket is closed.
pub(super) fn register(kind: ProcessKind) -> io::Result<(ProcessId, OwnedFd)> {
    let (port, socket) = list(PREFIX << 24 | (kind as u32) << RANDOM_BITS)?;
    Ok((ProcessId(port), socket))
}

pub(super) fn processes() -> io::Result<BTreeSet<ProcessId>> {
    Ok(listed()?.into_iter().filter_map(ProcessId::at).collect())
}

/// Whether a process can see itself in the list, as the others would have to.
pub fn is_listing_visible() -> io::Result<bool> {
    let (own, _socket) = list(TRIAL_PREFIX << 24)?;
    Ok(listed()?.contains(&own))
}

fn list(high_bits: u32) -> io::Result<(u32, OwnedFd)> {
    loop {
        let port = high_bits | OsRandom.u64() as u32 >> (32 - RANDOM_BITS);
        // Only Mobile IPv6 uses this group.
        match xfrm::open_socket(port, 1 << (XFRMNLGRP_REPORT - 1)) {
            Err(Errno::ADDRINUSE) => {}
            opened => return Ok((port, opened?)),
        }
    }
}

/// The ports of the xfrm sockets that are in a group.
fn listed() -> io::Result<Vec<u32>> {
    Ok(xfrm::listeners()?.iter().map(|it| it.port).collect())
}
