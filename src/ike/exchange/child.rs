//! What both roles do to bring a negotiated child into being.

use std::time::Duration;

use crate::crypto::{EspSuite, Pair, Secret};
use crate::ike::context::Context;
use crate::ike::narrowing::{Grant, grant_among};
use crate::ike::peer::Peer;
use crate::ike::sa::{ChildSa, ChildState, EspSa, Meter, Scope, SessionId, Side};
use crate::ike::selectors::Proposed;
use crate::ike::{Checked, Required};
use crate::ike::{EventKind, Path, SaId, Selectors, TunnelId, limits};
use crate::wire::EspSpi;

/// Lower SPIs are reserved, or by custom left to manual keying.
const LOWEST_SPI: u32 = 0x1000;

/// Where a new child goes.
pub(super) enum Home {
    /// To the tunnel of the request, or of the child that it replaces.
    Known(Scope),
    Granted(Grant),
}

impl Home {
    pub fn selectors(&self) -> &Selectors {
        match self {
            Self::Known(scope) => &scope.selectors,
            Self::Granted(grant) => &grant.selectors,
        }
    }

    /// A tunnel that has the child's settings.
    pub fn lead(&self) -> TunnelId {
        match self {
            Self::Known(scope) => scope.tunnel,
            Self::Granted(grant) => grant.lead,
        }
    }
}

pub(super) struct Negotiated<'a> {
    pub session: SessionId,
    pub home: Home,
    pub suite: EspSuite,
    pub inbound_spi: EspSpi,
    pub outbound_spi: EspSpi,
    pub initiator: bool,
    pub rekey: bool,
    pub nonces: &'a Pair<&'a [u8]>,
    /// The secrets of its own key exchanges, in their order.
    pub shared: Vec<Secret>,
}

impl Peer {
    fn is_free(&self, spi: EspSpi, path: Path, cx: &Context) -> bool {
        self.children.get(spi).is_none()
            && !cx.sa_exists(SaId {
                spi,
                destination: path.local.ip(),
            })
    }

    /// A rekey can narrow a child, but not widen it (section 2.9.2).
    pub(super) fn home_after_rekey(&self, old: &Scope, proposed: &Proposed) -> Option<Home> {
        let (tunnel, selectors) = (
            self.tunnels.get(old.tunnel)?,
            proposed.narrow(&old.selectors)?,
        );
        match tunnel.is_bundle() && selectors != old.selectors {
            true => grant_among(self.members(tunnel), &(&selectors).into()).map(Home::Granted),
            false => Some(Home::Known(old.with(selectors))),
        }
    }

    pub(super) fn new_inbound_spi(&self, path: Path, cx: &mut Context) -> EspSpi {
        loop {
            let spi = EspSpi(cx.random.u64() as u32);
            if spi.0 >= LOWEST_SPI && self.is_free(spi, path, cx) {
                return spi;
            }
        }
    }

    /// Installs the inbound SA, and leaves it to settling when to send on the outbound one.
    /// Returns `false`, with nothing changed, if an SPI is that of an SA that exists.
    pub(super) fn add_child(&mut self, made: Negotiated<'_>, cx: &mut Context) -> Checked<bool> {
        let Negotiated {
            inbound_spi,
            outbound_spi,
            suite,
            rekey,
            ..
        } = made;
        let session = self.sessions.row(made.session)?;
        let path = session.path;
        // Or a peer could name another's SA behind the same NAT, and have it removed with its own.
        let taken = cx.sa_exists(SaId {
            spi: outbound_spi,
            destination: path.remote.ip(),
        });
        if taken
            || self.children.named(session.id, outbound_spi).is_some()
            || !self.is_free(inbound_spi, path, cx)
        {
            return Ok(false);
        }

        let scope = match made.home {
            Home::Known(scope) => scope,
            Home::Granted(grant) => self.place(grant, cx)?,
        };
        let (session, home) = (self.sessions.row(made.session)?, scope.tunnel);
        let (sa, tunnel) = (session.current().required()?, self.tunnels.row(home)?);
        let keys = sa
            .suite
            .prf
            .child_keys(suite.protection, &sa.sk_d, made.nonces, &made.shared);
        let (ours, theirs) = keys.into_ours(made.initiator);
        let after_siblings = self
            .children_of(tunnel)
            .last()
            .map(|(newest, _)| newest.created + Duration::from_millis(1));
        let sequence_limit = (!suite.esn).then_some(limits::PACKETS_WITHOUT_ESN);
        let mut child = ChildSa {
            inbound_spi,
            outbound_spi,
            session: session.id,
            scope,
            reqid: tunnel.reqid,
            suite,
            mode: tunnel.settings.mode,
            path,
            encapsulated: session.is_encapsulated(),
            created: after_siblings.map_or(cx.now, |at| at.max(cx.now)),
            lifetime: tunnel.settings.lifetime,
            rekey_packets: tunnel
                .settings
                .rekey_packets
                .into_iter()
                .chain(sequence_limit)
                .min(),
            inbound: EspSa::Installing(theirs),
            outbound: EspSa::Held(ours),
            state: ChildState::Active,
            confirmed: made.initiator,
            redundant: false,
            rekey_now: false,
            meter: Meter::new(cx.now),
        };
        child.install(Side::Inbound, cx);
        cx.out.report(
            tunnel.name(),
            EventKind::ChildEstablished {
                inbound: inbound_spi,
                outbound: outbound_spi,
                suite,
                rekey,
            },
        );
        self.on_served(home)?;
        if !rekey && !made.initiator {
            (self.tunnels.edit_unsaved(home)?.unsaved.comebacks).note_new_child(cx.now);
        }
        // Its first child can make a session the best one, which concerns every tunnel.
        if self.sessions.len() > 1 && self.sessions.row(made.session)?.pending.children_in_use == 0
        {
            self.unsettle_all();
        }
        self.children.insert(child);
        self.index_child(inbound_spi, cx)?;
        Ok(true)
    }
}
