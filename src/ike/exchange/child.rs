//! What both roles do to bring a negotiated child into being.

use std::time::Duration;

use crate::crypto::{EspSuite, Pair, Secret};
use crate::ike::context::Context;
use crate::ike::peer::Peer;
use crate::ike::sa::{ChildSa, ChildState, EspSa, Meter, Scope, SessionId, Side};
use crate::ike::{Checked, Required};
use crate::ike::{EventKind, Path, SaId, limits};
use crate::wire::EspSpi;

/// Lower SPIs are reserved, or by custom left to manual keying.
const LOWEST_SPI: u32 = 0x1000;

pub(super) struct Negotiated<'a> {
    pub session: SessionId,
    pub scope: Scope,
    pub suite: EspSuite,
    pub inbound_spi: EspSpi,
    pub outbound_spi: EspSpi,
    pub initiator: bool,
    pub rekey: bool,
    pub nonces: &'a Pair<&'a [u8]>,
    pub shared: Option<Secret>,
}

impl Peer {
    fn is_free(&self, spi: EspSpi, path: Path, cx: &Context) -> bool {
        self.children.get(spi).is_none()
            && !cx.sa_exists(SaId {
                spi,
                destination: path.local.ip(),
            })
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
        let (session, tunnel) = (
            self.sessions.row(made.session)?,
            self.tunnels.row(made.scope.tunnel)?,
        );
        let (sa, path) = (session.current().required()?, session.path);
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

        let keys = sa.suite.prf.child_keys(
            suite.protection,
            &sa.sk_d,
            made.nonces,
            made.shared.as_ref(),
        );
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
            scope: made.scope,
            reqid: tunnel.reqid,
            suite,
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
        if !tunnel.routed {
            self.tunnels.edit(made.scope.tunnel)?.routed = true;
        }
        let unsaved = &mut self.tunnels.edit_unsaved(made.scope.tunnel)?.unsaved;
        (unsaved.demanded, unsaved.group) = (false, None);
        unsaved.failure.clear();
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
