//! What follows when the peer refuses our request for a child.

use crate::crypto::Group;
use crate::ike::context::Context;
use crate::ike::peer::Peer;
use crate::ike::proposals::{self, EspTerms, Pfs};
use crate::ike::quirks::Quirk;
use crate::ike::sa::{ChildRequest, ChildState, SessionId};
use crate::ike::{Cause, Checked, timing};
use crate::wire::NotifyKind;

impl Peer {
    pub(super) fn on_child_refused(
        &mut self,
        id: SessionId,
        request: &ChildRequest,
        kind: NotifyKind,
        group: Option<Group>,
        pfs: Pfs,
        cx: &mut Context,
    ) -> Checked {
        let cause = self.child_refusal(request, kind, pfs);
        let old = request.replaces.and_then(|spi| self.children.get(spi));
        let known_by = old.map(|old| self.known_by(old, cx));
        let Ok(tunnel) = self.tunnels.edit_unsaved(request.scope.tunnel) else {
            // It was deleted while we asked.
            return Ok(());
        };
        // The first change of group is made at once. A peer that keeps changing its mind waits.
        if let Some(group) =
            group.filter(|group| EspTerms::new(&tunnel.settings).group(*group) == Some(*group))
            && tunnel.unsaved.group.replace(group).is_none()
        {
            tunnel.unsaved.create_retry.until = cx.now;
            return Ok(());
        }
        let is_for_subnets = matches!(
            kind,
            NotifyKind::TS_UNACCEPTABLE | NotifyKind::SINGLE_PAIR_REQUIRED
        );
        if is_for_subnets && request.is_for_several() {
            self.agenda.one_by_one_until = cx.now + timing::ONE_BY_ONE;
            tunnel.unsaved.create_retry.until = cx.now;
            return Ok(());
        }
        // The status shows a gap as such.
        if is_for_subnets && request.replaces.is_none() && !request.scope.is_whole() {
            return Ok(());
        }
        if let Some(old) = old {
            let may_help = is_for_subnets
                && !old.scope.selectors.is_one_pair()
                && self.sessions.row(id)?.has(Quirk::RekeysOnlyWide);
            tunnel.unsaved.rekey_wide = may_help && !tunnel.unsaved.rekey_wide;
            if tunnel.unsaved.rekey_wide {
                return Ok(());
            }
            tunnel.unsaved.rekey_retry.spend(cx.now, cx.random.as_mut());
        }
        // Such a peer needs an IKE SA for each child (section 4). An ikeep only says that at its limit.
        let session = self.sessions.row(id)?;
        if kind == NotifyKind::NO_ADDITIONAL_SAS && !session.detected.software.is_ikeep() {
            tunnel.fail(cause, cx);
            let session = self.sessions.edit(id)?;
            session.pending.refuses_children = true;
            session.outdated.failing |= old.is_some();
            self.review_sessions(cx);
            self.unsettle_all();
            return Ok(());
        }
        match kind {
            NotifyKind::TEMPORARY_FAILURE | NotifyKind::STATE_NOT_FOUND => return Ok(()),
            NotifyKind::CHILD_SA_NOT_FOUND => {}
            _ => tunnel.fail(cause, cx),
        }
        let Some(old) = old.filter(|old| old.is_in_use()) else {
            return Ok(());
        };
        // Our request may have overtaken the response from which the peer learns of the child. The
        // peer repeats its first refusal however late we get it, so the time of asking counts.
        if let Some(known_by) = known_by.filter(|_| !request.conclusive) {
            let retry = &mut tunnel.unsaved.rekey_retry;
            retry.until = retry.until.min(known_by);
        }
        let is_lost = match kind {
            NotifyKind::CHILD_SA_NOT_FOUND => request.conclusive,
            _ => old.is_broken(),
        };
        if is_lost {
            self.close_child(
                old.inbound_spi,
                ChildState::Closing,
                Some("it could not be rekeyed"),
                cx,
            );
        }
        Ok(())
    }

    pub(super) fn child_refusal(
        &self,
        request: &ChildRequest,
        kind: NotifyKind,
        pfs: Pfs,
    ) -> Cause {
        match (kind, self.tunnels.get(request.scope.tunnel)) {
            (NotifyKind::NO_PROPOSAL_CHOSEN | NotifyKind::INVALID_KE_PAYLOAD, Some(tunnel)) => {
                let offer = EspTerms::with(&tunnel.settings, false).offer(request.inbound_spi, pfs);
                Cause::NoProposal {
                    by_peer: true,
                    esp: true,
                    offered: proposals::describe(&offer),
                }
            }
            (NotifyKind::TS_UNACCEPTABLE | NotifyKind::SINGLE_PAIR_REQUIRED, _) => {
                Cause::SubnetsRefused {
                    by_peer: true,
                    asked: request.scope.selectors.to_string(),
                }
            }
            _ => Cause::refused("a child SA", kind),
        }
    }
}
