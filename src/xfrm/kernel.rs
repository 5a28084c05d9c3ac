//! Changing and reading the kernel's tables.

use std::fs;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use netlink_packet_xfrm::XfrmMessage;
use netlink_packet_xfrm::constants::{XFRM_MSG_GETPOLICY, XFRM_MSG_GETSA, XFRMNLGRP_ACQUIRE};
use rustix::io::Errno;

use super::hashing::Thresholds;
use super::links::Links;
use super::socket::{BATCH, Error, Requests};
use super::uplink::Interfaces;
use super::{Listener, decode, encode, listeners};
use crate::crypto::{EspSuite, OsRandom, Protection, Random};
use crate::ike::{Dump, FoundSa, KernelOp, POLICY_PRIORITIES, REQIDS, Reqid, Sa, SaId, Usage};
use crate::wire::EspSpi;

/// Asking for one SA costs about as much as this many entries of a dump.
const LOOKUP_COST: usize = 4;

pub struct Kernel {
    pub(super) requests: Requests,
    /// The port of the socket on which this process hears of events, if it has one.
    pub(super) events_port: u32,
    /// Roughly how many SAs a dump would have.
    population: usize,
    /// Those that suited the last policies seen, for IPv6 and for IPv4.
    pub(super) thresholds: [Option<Thresholds>; 2],
}

/// An operation that the kernel did not carry out.
pub struct Refused<'a> {
    pub op: &'a KernelOp,
    pub error: Error,
}

impl Kernel {
    pub fn open() -> Result<Self, Error> {
        let mut kernel = Self {
            requests: Requests::open(libc::NETLINK_XFRM)?,
            events_port: 0,
            population: 0,
            thresholds: [None; 2],
        };
        // Anyone can open the socket. Only a request shows whether it is of use.
        kernel.stamp()?;
        Ok(kernel)
    }

    /// Carries out all of `ops`, whichever of them fail: those on SAs and policies in order, and then
    /// those on interfaces.
    pub fn apply<'a>(&mut self, ops: &'a [KernelOp]) -> Result<Vec<Refused<'a>>, Error> {
        let (mut refused, mut interfaces) = (Vec::new(), Interfaces::default());
        for batch in ops.chunks(BATCH) {
            let (mut sent, mut requests) = (Vec::new(), Vec::new());
            for op in batch {
                match encode::operation(op, &mut interfaces) {
                    Ok(None) => {}
                    Ok(Some(request)) => {
                        sent.push(op);
                        requests.push(request);
                    }
                    Err(error) => refused.push(Refused { op, error }),
                }
            }
            self.requests.exchange(requests, |position, reply| {
                if let (Some(&op), Err(error)) = (sent.get(position), reply) {
                    let removal = matches!(
                        op,
                        KernelOp::RemoveSa(_)
                            | KernelOp::RemovePolicy(_)
                            | KernelOp::RemoveUplinkBlock(_)
                    );
                    if !(removal && [Errno::SRCH, Errno::NOENT].contains(&error.errno)) {
                        refused.push(Refused { op, error });
                    }
                }
            })?;
        }
        for op in ops {
            match op {
                KernelOp::AddSa(_) => self.population += 1,
                KernelOp::RemoveSa(_) => self.population = self.population.saturating_sub(1),
                _ => {}
            }
        }
        change_interfaces(ops, &mut refused);
        Ok(refused)
    }

    /// The counters of each SA, or `None` if it is gone.
    pub fn measure(&mut self, ids: &[SaId]) -> Result<Vec<(SaId, Option<Usage>)>, Error> {
        let mut found = Vec::new();
        if ids.len() * LOOKUP_COST > self.population {
            found.extend(self.sas()?.iter().map(|sa| (sa.id, sa.usage)));
        } else {
            let mut failure = None;
            for batch in ids.chunks(BATCH) {
                let requests = batch
                    .iter()
                    .map(|id| XfrmMessage::GetSa(encode::sa_id(*id)));
                self.requests.exchange(requests, |_, reply| match reply {
                    Ok(payload) => found.extend(decode::sa(payload).map(|sa| (sa.id, sa.usage))),
                    Err(error) if error.errno == Errno::SRCH => {}
                    Err(error) => failure = Some(error),
                })?;
            }
            failure.map_or(Ok(()), Err)?;
        }
        found.sort_unstable_by_key(|(id, _)| *id);
        let usage = |id| Some(found[found.binary_search_by_key(&id, |(id, _)| *id).ok()?].1);
        Ok(ids.iter().map(|id| (*id, usage(*id))).collect())
    }

    pub fn sas(&mut self) -> Result<Vec<FoundSa>, Error> {
        let mut sas = Vec::with_capacity(self.population);
        self.requests
            .dump(XFRM_MSG_GETSA, |entry| sas.extend(decode::sa(entry)))?;
        self.population = sas.len();
        Ok(sas)
    }

    pub fn dump(&mut self) -> Result<Dump, Error> {
        let mut policies = Vec::new();
        self.requests.dump(XFRM_MSG_GETPOLICY, |entry| {
            policies.extend(decode::policy(entry));
        })?;
        let has_others = (policies.iter()).any(|it| !POLICY_PRIORITIES.contains(&it.priority));
        let interfaces = match policies.iter().any(|it| it.id.interface.is_some()) {
            true => Links::open()?.list()?,
            false => Vec::new(),
        };
        Ok(Dump {
            interfaces,
            sas: self.sas()?,
            other_daemon: has_others && self.has_other_daemon(),
            policies,
        })
    }

    /// Every IKE daemon listens for the kernel's requests for SAs, by netlink or by PF_KEY. In doubt
    /// there is one, so that its tunnels are left alone.
    fn has_other_daemon(&self) -> bool {
        let acquires =
            |it: &Listener| it.has_joined(XFRMNLGRP_ACQUIRE) && it.port != self.events_port;
        let key_sockets = fs::read_to_string("/proc/thread-self/net/pfkey").unwrap_or_default();
        key_sockets.lines().count() > 1 || listeners().map_or(true, |all| all.iter().any(acquires))
    }

    /// Whether the kernel takes an SA of this kind: adds one on loopback, and removes it.
    pub fn probe(&mut self, protection: Protection, esn: bool, ipv6: bool) -> Result<(), Error> {
        let loopback: IpAddr = match ipv6 {
            true => Ipv6Addr::LOCALHOST.into(),
            false => Ipv4Addr::LOCALHOST.into(),
        };
        let id = SaId {
            spi: EspSpi(OsRandom.u64() as u32 | 1 << 31),
            destination: loopback,
        };
        let sa = Sa {
            id,
            source: loopback,
            inbound: false,
            // If this process dies here, the daemon takes it for a leftover of its own.
            reqid: Reqid(*REQIDS.end()),
            suite: EspSuite {
                protection,
                group: None,
                esn,
                kem: None,
            },
            mode: crate::ike::EspMode::Tunnel,
            encapsulation: None,
            selector: None,
            interface: None,
            soft_packets: None,
        };
        let add = encode::sa(&sa, &encode::blank_keys(protection));
        self.requests.ask(XfrmMessage::AddSa(add))?;
        self.apply(&[KernelOp::RemoveSa(id)]).map(drop)
    }
}

fn change_interfaces<'a>(ops: &'a [KernelOp], refused: &mut Vec<Refused<'a>>) {
    let (mut links, mut removals) = (None, Vec::new());
    let mut with_links = |work: &dyn Fn(&mut Links) -> Result<(), Error>| {
        let links = links.get_or_insert_with(Links::open);
        work(links.as_mut().map_err(|error| error.clone())?)
    };
    for op in ops {
        match op {
            KernelOp::SetInterface(setting) => {
                let error = with_links(&|links| links.set(setting)).err();
                refused.extend(error.map(|error| Refused { op, error }));
            }
            KernelOp::RemoveInterface(name) => removals.push((op, &**name)),
            _ => {}
        }
    }
    if let Some((op, _)) = removals.first()
        && let Err(error) = with_links(&|links| links.remove(removals.iter().map(|it| it.1)))
    {
        refused.push(Refused { op, error });
    }
}
