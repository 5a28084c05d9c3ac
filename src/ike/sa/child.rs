//! A child SA: a pair of ESP SAs, and how far each has got in the kernel.

use std::time::Duration;

use super::SessionId;
use crate::crypto::{EspSuite, SaKeys};
use crate::ike::context::Context;
use crate::ike::outbox::Stage;
use crate::ike::{
    Action, Encapsulation, EspMode, KernelOp, Path, Reqid, Sa, SaId, Selectors, Subnets, Time,
    TunnelId, Usage, limits, timers, timing,
};
use crate::wire::EspSpi;

/// Packets that must go unanswered before the tunnel looks one-way.
const ONE_WAY_PACKETS: u64 = 3;
/// The kernel refuses a whole batch of segments that would pass the last sequence number.
const LAST_SEQUENCE: u32 = u32::MAX - 1024;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Side {
    Inbound,
    Outbound,
}

/// One ESP SA. It only ever moves down this list, and loses its keys once the kernel has them, so
/// it can never be installed a second time with its sequence number back at zero.
#[derive(Debug)]
pub enum EspSa {
    /// Outbound, and kept back until the peer can receive it.
    Held(SaKeys),
    Installing(SaKeys),
    Installed,
    Gone,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ChildState {
    Active,
    /// Rekeyed. If it is still there at `until`, we delete it.
    Superseded {
        until: Time,
    },
    /// Our Delete is due or unanswered.
    Closing,
    /// Deleted, and kept for packets and Deletes that are still on their way.
    Closed {
        until: Time,
    },
}

/// What a child covers, or is asked to.
#[derive(Debug, Clone)]
pub struct Scope {
    /// A closed child or a request can outlast its tunnel.
    pub tunnel: TunnelId,
    /// The tunnel's subnets.
    pub whole: Subnets,
    /// The same, or less if the peer has narrowed them, or the lists of a bundle.
    pub selectors: Selectors,
}

impl Scope {
    pub fn is_whole(&self) -> bool {
        self.selectors == self.whole.into()
    }

    pub fn with(&self, selectors: Selectors) -> Self {
        Self { selectors, ..*self }
    }
}

#[derive(Debug)]
pub struct ChildSa {
    pub inbound_spi: EspSpi,
    pub outbound_spi: EspSpi,
    pub session: SessionId,
    pub scope: Scope,
    pub reqid: Reqid,
    pub suite: EspSuite,
    pub mode: EspMode,
    pub path: Path,
    pub encapsulated: bool,
    /// Distinct within a tunnel, so that it orders the children.
    pub created: Time,
    pub lifetime: Duration,
    pub rekey_packets: Option<u64>,
    pub inbound: EspSa,
    pub outbound: EspSa,
    pub state: ChildState,
    /// The peer is known to have installed its inbound SA.
    pub confirmed: bool,
    /// It lost a rekey collision.
    pub redundant: bool,
    pub rekey_now: bool,
    pub meter: Meter,
}

#[derive(Debug, Default)]
pub struct Meter {
    pub inbound: Usage,
    pub outbound: Usage,
    measured: Time,
    /// When inbound packets were last noticed, and how many had gone out by then.
    noticed: (Time, u64),
}

impl Meter {
    pub fn new(now: Time) -> Self {
        Self {
            measured: now,
            noticed: (now, 0),
            ..Self::default()
        }
    }

    /// Takes a reading. Returns what is new in it, and a time after which a packet came in.
    pub fn read(&mut self, side: Side, usage: Usage, now: Time) -> (Usage, Option<Time>) {
        let counter = if side == Side::Inbound {
            &mut self.inbound
        } else {
            &mut self.outbound
        };
        let new = Usage {
            bytes: usage.bytes.saturating_sub(counter.bytes),
            packets: usage.packets.saturating_sub(counter.packets),
            sequence: 0,
        };
        *counter = Usage {
            bytes: counter.bytes + new.bytes,
            packets: counter.packets + new.packets,
            sequence: counter.sequence.max(usage.sequence),
        };
        let mut heard_after = None;
        if side == Side::Inbound {
            // A reading at the meter's very start is only the baseline.
            if new.packets > 0 && now > self.measured {
                heard_after = Some(self.measured);
                self.noticed.0 = now;
            }
            self.measured = now;
        }
        if self.noticed.0 == now {
            self.noticed.1 = self.outbound.packets;
        }
        (new, heard_after)
    }

    pub fn is_one_way(&self, now: Time) -> bool {
        let (since, sent) = self.noticed;
        self.outbound.packets.saturating_sub(sent) >= ONE_WAY_PACKETS
            && now.since(since) >= timing::ONE_WAY
    }
}

impl ChildState {
    /// Just deleted.
    pub fn lingering(now: Time) -> Self {
        let until = (now + timing::LINGER).coarse();
        Self::Closed { until }
    }
}

impl Side {
    pub const BOTH: [Self; 2] = [Self::Inbound, Self::Outbound];
}

impl EspSa {
    pub fn in_kernel(&self) -> bool {
        matches!(self, Self::Installing(_) | Self::Installed)
    }
}

impl ChildSa {
    pub fn esp_sa_mut(&mut self, side: Side) -> &mut EspSa {
        if side == Side::Inbound {
            &mut self.inbound
        } else {
            &mut self.outbound
        }
    }

    pub fn esp_sa(&self, side: Side) -> &EspSa {
        if side == Side::Inbound {
            &self.inbound
        } else {
            &self.outbound
        }
    }

    pub fn sa_id(&self, side: Side) -> SaId {
        match side {
            Side::Inbound => SaId {
                spi: self.inbound_spi,
                destination: self.path.local.ip(),
            },
            Side::Outbound => SaId {
                spi: self.outbound_spi,
                destination: self.path.remote.ip(),
            },
        }
    }

    pub fn side_of(&self, id: SaId) -> Side {
        if id == self.sa_id(Side::Inbound) {
            Side::Inbound
        } else {
            Side::Outbound
        }
    }

    /// The SAs that have counters to read.
    pub fn kernel_ids(&self) -> impl Iterator<Item = SaId> {
        Side::BOTH
            .into_iter()
            .filter(|side| self.esp_sa(*side).in_kernel())
            .map(|side| self.sa_id(side))
    }

    pub fn kernel_sa(&self, side: Side) -> Sa {
        let inbound = side == Side::Inbound;
        let Path { local, remote } = self.path;
        let (from, to) = if inbound {
            (remote, local)
        } else {
            (local, remote)
        };
        let selector = |hull: Subnets| match inbound {
            true => (hull.remote, hull.local),
            false => (hull.local, hull.remote),
        };
        // In transport mode nothing else ties a packet to the address of its SA.
        let hull =
            (!self.scope.is_whole() || !self.mode.is_tunnel()).then(|| self.scope.selectors.hull());
        let ports = Encapsulation {
            source_port: from.port(),
            destination_port: to.port(),
        };
        Sa {
            id: self.sa_id(side),
            source: from.ip(),
            inbound,
            reqid: self.reqid,
            suite: self.suite,
            mode: self.mode,
            encapsulation: self.encapsulated.then_some(ports),
            selector: hull.flatten().map(selector),
            interface: self.scope.whole.interface,
            soft_packets: self.rekey_packets,
        }
    }

    pub fn is_in_use(&self) -> bool {
        matches!(
            self.state,
            ChildState::Active | ChildState::Superseded { .. }
        )
    }

    pub fn is_active(&self) -> bool {
        self.state == ChildState::Active
    }

    /// Whether it carries what `old` did before that was rekeyed or deleted.
    pub fn succeeds(&self, old: &Self) -> bool {
        !old.is_active()
            && self.session == old.session
            && self.created > old.created
            && self.scope.selectors.overlaps(&old.scope.selectors)
    }

    pub fn is_sending(&self) -> bool {
        self.outbound.in_kernel()
    }

    pub fn is_held(&self) -> bool {
        matches!(self.outbound, EspSa::Held(_))
    }

    /// The last sequence number in either direction, where they can run out.
    fn sequence(&self) -> Option<u32> {
        let Meter {
            inbound, outbound, ..
        } = self.meter;
        (!self.suite.esn).then_some(inbound.sequence.max(outbound.sequence))
    }

    /// Whether it cannot carry traffic both ways. At the last sequence number the kernel drops
    /// every packet, and says nothing.
    pub fn is_broken(&self) -> bool {
        matches!(self.inbound, EspSa::Gone)
            || matches!(self.outbound, EspSa::Gone)
            || self.sequence().is_some_and(|it| it >= LAST_SEQUENCE)
    }

    pub fn is_worn(&self) -> bool {
        let packets = self.meter.inbound.packets.max(self.meter.outbound.packets);
        self.rekey_packets.is_some_and(|limit| packets >= limit)
            || (self.sequence()).is_some_and(|it| u64::from(it) >= limits::PACKETS_WITHOUT_ESN)
    }

    /// When it is deleted if no rekey has replaced it.
    pub fn expiry(&self) -> Time {
        self.created + self.lifetime + timing::REKEY_MARGIN
    }

    /// `lifetime` is the one configured now. A longer one counts from the next child on.
    pub fn rekey_time(&self, lifetime: Duration) -> Time {
        match self.rekey_now || self.is_broken() || self.is_worn() {
            true => self.created,
            false => timers::rekey_time(
                self.created,
                lifetime.min(self.lifetime),
                self.inbound_spi.0.into(),
            ),
        }
    }

    /// Asks the kernel for an ESP SA that still has its keys.
    pub fn install(&mut self, side: Side, cx: &mut Context) {
        if let EspSa::Held(keys) | EspSa::Installing(keys) = self.esp_sa(side) {
            let keys = keys.clone();
            cx.out.kernel(
                Stage::Make,
                KernelOp::AddSa(Box::new((self.kernel_sa(side), keys.clone()))),
            );
            *self.esp_sa_mut(side) = EspSa::Installing(keys);
        }
    }

    pub fn remove(&mut self, side: Side, cx: &mut Context) {
        if std::mem::replace(self.esp_sa_mut(side), EspSa::Gone).in_kernel() {
            cx.out
                .kernel(Stage::Break, KernelOp::RemoveSa(self.sa_id(side)));
        }
    }

    /// Removes the outbound SA, after a last look at the counters.
    pub fn stop_sending(&mut self, cx: &mut Context) {
        if self.is_sending() {
            cx.out
                .push(Stage::Switch, Action::Measure(self.kernel_ids().collect()));
        }
        self.remove(Side::Outbound, cx);
    }

    /// Tells the kernel the ports of `path`.
    pub fn update_ports(&self, side: Side, cx: &mut Context) {
        if self.encapsulated && self.esp_sa(side).in_kernel() {
            cx.out.kernel(
                Stage::Switch,
                KernelOp::MoveSa(Box::new(self.kernel_sa(side))),
            );
        }
    }
}
