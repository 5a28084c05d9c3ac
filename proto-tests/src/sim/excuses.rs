//! The losses that another daemon's own behaviour forces. Each is excused by its cause, for the
//! packets of one SA, and for no longer than the cause lasts.

use std::collections::{BTreeMap, BTreeSet};

use ikeep::ike::{Subnets, Time};
use ikeep::wire::{EspSpi, Header, IkeSpi, MessageId};

use super::traffic::hosts;
use super::{Purpose, World};

/// Names an exchange, by its request or its response alike.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Slot {
    spis: (IkeSpi, IkeSpi),
    asked_by_initiator: bool,
    id: MessageId,
}

impl Slot {
    pub fn of(header: &Header) -> Self {
        Self {
            spis: (header.initiator_spi, header.responder_spi),
            asked_by_initiator: header.from_initiator != header.response,
            id: header.id,
        }
    }
}

/// An IKE message that a running engine was given.
#[derive(Debug, Clone, Copy)]
pub struct Arrival {
    pub at: Time,
    pub header: Header,
    /// The node, and which of its processes.
    pub(super) receiver: (usize, u64),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Excuse {
    /// The peer sends on a new child before its answer has reached ikeep, which needs that answer
    /// for the keys. It ends when ikeep has the answer.
    OvertakesAnswer(Slot),
    /// The peer sends on a child that it made without answering.
    NeverAnswered,
    /// The peer removes an inbound SA as soon as it is deleted. It covers only slow packets that
    /// had left by then.
    OvertakenByDelete,
    /// The peer has dropped its IKE SA, since the network lost every copy of this request or of
    /// the answer, or ikeep was down.
    GaveUp(Slot),
}

#[derive(Default)]
pub(super) struct Excuses {
    by_spi: BTreeMap<EspSpi, Excuse>,
    /// The SPIs whose early packets an engine has asked the kernel to keep waiting.
    pub held: BTreeSet<EspSpi>,
}

impl Excuses {
    pub fn cover(&self, spi: EspSpi, slow: bool) -> bool {
        (self.by_spi.get(&spi)).is_some_and(|excuse| match excuse {
            Excuse::OvertakesAnswer(_) | Excuse::NeverAnswered => true,
            Excuse::OvertakenByDelete | Excuse::GaveUp(_) => slow,
        })
    }

    /// An engine has seen through all that this response called for. Tells whether an excuse ends.
    pub fn answered(&mut self, response: &Header) -> bool {
        let over = Excuse::OvertakesAnswer(Slot::of(response));
        self.by_spi
            .extract_if(.., |_, excuse| *excuse == over)
            .count()
            > 0
    }

    /// An engine has installed this SA, so it has the answer.
    pub fn installed(&mut self, spi: EspSpi) {
        if let Some(Excuse::OvertakesAnswer(_)) = self.by_spi.get(&spi) {
            self.by_spi.remove(&spi);
        }
    }
}

impl World {
    /// A peer that gives up is to blame, unless a process of ikeep got its request, is still
    /// running, and has not answered.
    fn is_valid(&self, excuse: Excuse) -> bool {
        let Excuse::GaveUp(slot) = excuse else {
            return true;
        };
        let mut responses = self.seen.iter().filter(|it| it.header.response);
        responses.any(|it| Slot::of(&it.header) == slot)
            || !self.arrivals.iter().any(|it| {
                let (node, process) = it.receiver;
                Slot::of(&it.header) == slot && self.nodes[node].process == process
            })
    }

    pub(super) fn excuse(&mut self, spi: EspSpi, excuse: Excuse) {
        // The kernel can hold what overtakes the answer to a rekey, so ikeep must have asked for that.
        let unheld = matches!(excuse, Excuse::OvertakesAnswer(slot)
            if !self.traffic.excuses.held.contains(&spi)
                && (self.seen.iter().rev())
                    .any(|it| it.asks(Purpose::RekeyChild) && Slot::of(&it.header) == slot));
        if self.is_valid(excuse) && !unheld {
            self.traffic.excuses.by_spi.insert(spi, excuse);
        }
    }

    pub(super) fn excuse_outage(&mut self, subnets: Subnets, excuse: Excuse) {
        if self.is_valid(excuse) {
            self.traffic.forget(hosts(subnets));
        }
    }
}
