//! Keeps the ESP packets that overtake an IKE response in the kernel until their SA is installed.
//!
//! Libreswan and strongSwan send on a new child before their response is out. Its inbound SA cannot
//! be installed ahead of that response, which brings the keys or proves who has them. So while a
//! request is open, packets with its SPI wait in a netfilter queue, behind the node's firewall. Once
//! let go they meet the SA, or are dropped for want of one, like any other packet.
//!
//! This is best effort: where the kernel cannot do it, those packets are lost.

mod netfilter;
mod netlink;

use std::collections::VecDeque;
use std::io;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::thread;
use std::time::{Duration, Instant};

use crate::wire::EspSpi;
use netfilter::{Netfilter, Queue};

/// How many SPIs are held at once. Each costs every packet for this host up to four rules.
const MOST_HELD: usize = 32;
/// A request that is abandoned never releases its SPI, so only this many are remembered.
const MOST_UNRELEASED: usize = 4096;
/// Packets are let go after this long, even if no response has come.
const LONGEST_HOLD: Duration = Duration::from_secs(10);
/// The table outlasts its last queue by this much, to serve a peer's next request too.
const LINGER: Duration = Duration::from_millis(250);
/// After a failure, nothing is held for this long.
const PAUSE: Duration = Duration::from_secs(60);
/// How long a request is delayed at most. The first hold may load kernel modules, and any may have
/// to wait for another program's change to the firewall.
const PATIENCE: Duration = Duration::from_secs(1);

enum Order {
    Hold(EspSpi),
    Release(EspSpi),
}

/// The kernel is called by a thread, which starts with the first hold. Dropping this lets all go.
#[derive(Default)]
pub struct EspQueue {
    /// The thread's orders, and its receipt for each.
    thread: Option<(Sender<Order>, Receiver<()>)>,
    receipts_due: usize,
    /// The latest SPIs that the thread may be holding. It is not woken for others.
    unreleased: VecDeque<EspSpi>,
}

impl EspQueue {
    /// Returns once packets with this SPI are being held, or it is clear that they will not be soon.
    pub fn hold(&mut self, spi: EspSpi) {
        if self.thread.is_none() {
            let ((orders, inbox), (outbox, receipts)) = (mpsc::channel(), mpsc::channel());
            let started =
                thread::Builder::new().spawn(move || Holder::default().run(inbox, outbox));
            self.thread = started.is_ok().then_some((orders, receipts));
        }
        if self.unreleased.len() == MOST_UNRELEASED {
            self.unreleased.pop_front();
        }
        self.unreleased.push_back(spi);
        self.order(Order::Hold(spi));
    }

    /// Lets the packets with this SPI go on, in the order in which they came. It waits for that, since
    /// a kill would drop what is in the queue even though the SA is there.
    pub fn release(&mut self, spi: EspSpi) {
        let position = self.unreleased.iter().position(|it| *it == spi);
        if position.and_then(|it| self.unreleased.remove(it)).is_some() {
            self.order(Order::Release(spi));
        }
    }

    fn order(&mut self, order: Order) {
        let Some((orders, receipts)) = &self.thread else {
            return;
        };
        self.receipts_due -= receipts.try_iter().count();
        let _ = orders.send(order);
        // A thread that is late already is not waited for again.
        if self.receipts_due > 0 || receipts.recv_timeout(PATIENCE).is_err() {
            self.receipts_due += 1;
        }
    }
}

#[derive(Default)]
struct Holder {
    /// It exists only around holds, so that the node's ruleset is otherwise as its owner made it.
    netfilter: Option<Netfilter>,
    /// With the time at which each is let go, the earliest first.
    held: VecDeque<(Queue, Instant)>,
    failed_at: Option<Instant>,
}

impl Holder {
    fn run(mut self, orders: Receiver<Order>, receipts: Sender<()>) {
        let mut last_needed = Instant::now();
        loop {
            let due = self.held.front().map_or(last_needed + LINGER, |it| it.1);
            let left = due.checked_duration_since(Instant::now());
            let order = match (&self.netfilter, left) {
                (None, _) => orders.recv().map_err(RecvTimeoutError::from),
                (Some(_), Some(left)) => orders.recv_timeout(left),
                (Some(_), None) => Err(RecvTimeoutError::Timeout),
            };
            if !self.held.is_empty() {
                last_needed = Instant::now();
            }
            match order {
                Ok(Order::Hold(spi)) => {
                    self.hold(spi);
                    let _ = receipts.send(());
                }
                Ok(Order::Release(spi)) => {
                    self.release(|queue| queue.spi == spi);
                    let _ = receipts.send(());
                }
                Err(RecvTimeoutError::Timeout) => match self.held.front() {
                    Some(&(oldest, _)) => self.release(|queue| queue == oldest),
                    None => self.netfilter = None,
                },
                Err(RecvTimeoutError::Disconnected) => return self.release(|_| true),
            }
        }
    }

    fn hold(&mut self, spi: EspSpi) {
        if self.held.len() >= MOST_HELD || self.failed_at.is_some_and(|at| at.elapsed() < PAUSE) {
            return;
        }
        let Err(error) = self.try_hold(spi) else {
            return;
        };
        self.release(|_| true);
        self.netfilter = None;
        if self.failed_at.replace(Instant::now()).is_none() {
            tracing::info!(
                "cannot queue the packets that a peer sends on a new child SA ahead of its \
                 response, so a rekey or a takeover may lose a few: {error}"
            );
        }
    }

    fn try_hold(&mut self, spi: EspSpi) -> io::Result<()> {
        let netfilter = match &mut self.netfilter {
            Some(netfilter) => netfilter,
            none => none.insert(Netfilter::open()?),
        };
        let queue = netfilter.add_queue(spi)?;
        self.held.push_back((queue, Instant::now() + LONGEST_HOLD));
        netfilter.divert(self.held.iter().map(|(queue, _)| *queue))
    }

    fn release(&mut self, chosen: impl Fn(Queue) -> bool) {
        let Some(netfilter) = &self.netfilter else {
            return;
        };
        self.held.retain(|&(queue, _)| {
            if chosen(queue) {
                netfilter.remove_queue(queue);
            }
            !chosen(queue)
        });
    }
}
