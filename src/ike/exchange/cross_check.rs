//! Finding out whether the peer carried out one request of ours twice.
//!
//! Pluto 4.10 does if it starts an exchange while it computes its answer to CREATE_CHILD_SA. It makes
//! the SA, sends no answer, and takes the retransmission for a new request. A second child is
//! refused, while it sends on the first. A second IKE SA is granted, while the first has the
//! children. No probe shows either, so we ask about one child, and start afresh if we disagree.

use super::child_request::rekey_notice;
use crate::ike::Checked;
use crate::ike::context::Context;
use crate::ike::message::Contents;
use crate::ike::peer::Peer;
use crate::ike::quirks::Quirk;
use crate::ike::sa::{ChildSa, ChildState, Purpose, SessionId};
use crate::ike::{Cause, proposals, selectors};
use crate::wire::{EspSpi, NotifyKind, Payload};

impl Peer {
    /// Follows the response to a request that was sent more than once. The question is a rekey
    /// that cannot be granted, so it changes nothing: only the reason for the refusal counts.
    pub(super) fn cross_check(
        &mut self,
        id: SessionId,
        repeated: &Purpose,
        response: &Contents,
        cx: &mut Context,
    ) -> Checked {
        let session = self.sessions.row(id)?;
        let idle = session.request().is_none();
        if !idle || !session.has(Quirk::RunsRequestTwice) {
            return Ok(());
        }
        let (spi, scope) = match (repeated, response.error()) {
            (Purpose::Child(refused), Some(NotifyKind::TS_UNACCEPTABLE)) => {
                (refused.inbound_spi, &refused.scope)
            }
            (Purpose::RekeyIke(_), None) => {
                let active = self
                    .children
                    .of_session(id)
                    .filter(|child| child.is_active());
                let Some(child) = active.max_by_key(|child| child.confirmed) else {
                    return Ok(());
                };
                (child.inbound_spi, &child.scope)
            }
            _ => return Ok(()),
        };
        let path = session.path;
        let offer = proposals::impossible_offer(self.new_inbound_spi(path, cx));
        let mut payloads = vec![
            rekey_notice(spi),
            Payload::Sa(offer),
            Payload::Nonce(cx.nonce()),
        ];
        payloads.extend(selectors::payloads(&scope.selectors, None, true));
        payloads.extend((self.tunnels.get(scope.tunnel)).and_then(|it| it.settings.mode.notice()));
        let sa = self.sessions.edit(id)?.current_mut()?;
        sa.ask(Purpose::CrossCheck(spi), payloads, path, cx);
        Ok(())
    }

    pub(super) fn on_cross_check_response(
        &mut self,
        id: SessionId,
        spi: EspSpi,
        response: &Contents,
        cx: &mut Context,
    ) -> Checked {
        let ours = self.children.get(spi);
        // A child that we have closed meanwhile counts too, since its Delete has yet to go out.
        let is_undeleted = |it: &ChildSa| it.is_active() || it.state == ChildState::Closing;
        let detail = match response.error() {
            Some(NotifyKind::CHILD_SA_NOT_FOUND) if ours.is_some_and(is_undeleted) => {
                "the peer lost the child SAs when the IKE SA was rekeyed"
            }
            Some(NotifyKind::NO_PROPOSAL_CHOSEN) if ours.is_none() => {
                "the peer has installed a child SA that it refused"
            }
            None => "the peer has agreed to a cipher that does not exist",
            Some(_) => return Ok(()),
        };
        let session = self.sessions.edit(id)?;
        session.outdated.failing = true;
        // It would ignore the answer, which would leave us with an SA that it lacks.
        session.pending.deferred = None;
        self.review_sessions(cx);
        let detail = format!("{detail}, so the tunnels are negotiated again");
        self.fail(Cause::Protocol { detail }, cx);
        Ok(())
    }
}
