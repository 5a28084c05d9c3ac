//! INITIAL_CONTACT, by which an end says that it has no other IKE SA with the peer (RFC 7296 section 2.4).
//!
//! Other daemons then drop their SAs without a word, so it is sent only when that can cost nothing. They
//! also send it wrongly, so one that comes deletes nothing by itself.

use std::collections::BTreeMap;

use crate::ike::context::Context;
use crate::ike::handshake::{Handshake, Responder};
use crate::ike::peer::Peer;
use crate::ike::sa::{Health, Session, SessionId};
use crate::ike::{Checked, Host, JournalId, Path, PeerKey, Time, timing};

/// What a peer may know of the others.
#[derive(Clone, Copy)]
pub struct Neighbours<'a> {
    pub responder: &'a Responder,
    pub keys: &'a BTreeMap<PeerKey, JournalId>,
}

impl Peer {
    /// Whether nothing is left of an earlier life with this peer, and no other SA is on its way.
    pub fn is_first_contact(
        &self,
        (handshake, path): (&Handshake, Path),
        neighbours: Neighbours<'_>,
        cx: &Context,
    ) -> bool {
        let remote = path.remote.ip();
        let lowest = PeerKey {
            remote_id: self.key.remote_id.clone(),
            local_id: None,
            local: None,
            remote: Host::Any,
        };
        let namesakes = (neighbours.keys.range(&lowest..))
            .take_while(|(key, _)| key.remote_id == lowest.remote_id);
        // Other hosts may have the same private address for an ID, as the clusters of a gateway can.
        let id_is_unique = self.pairs().all(|it| it.is_configured())
            && !(self.key.local_id.is_none() && handshake.detected.local_nat);
        id_is_unique
            && namesakes.take(2).count() == 1
            && self.sessions.is_empty()
            && neighbours.responder.last_call(remote).is_none()
            && !cx.leftovers.lead_to(remote)
    }

    /// Whether our INITIAL_CONTACT may be on its way, and would end an IKE SA that the peer makes now.
    pub fn awaits_first_contact(&self) -> bool {
        self.sessions.iter().any(|it| {
            it.pending.first_contact
                && it.is_authenticating()
                && it.liveness.health == Health::Answering
                && !it.detected.software.is_ikeep()
        })
    }

    /// The sessions from before the peer `called` count as lost at once, so that new children take their
    /// traffic. They are still asked, and one that answers is kept.
    pub(super) fn on_initial_contact(
        &mut self,
        id: SessionId,
        called: Time,
        cx: &Context,
    ) -> Checked {
        let new = self.sessions.row(id)?;
        let is_lost = |it: &&Session| {
            let same_host =
                self.key.remote != Host::Any || it.path.remote.ip() == new.path.remote.ip();
            it.id != id && it.is_established() && it.liveness.heard < called && same_host
        };
        for lost in Vec::from_iter(self.sessions.iter().filter(is_lost).map(|it| it.id)) {
            let session = self.sessions.edit_unsaved(lost)?;
            session.resend_now();
            let liveness = &mut session.liveness;
            (liveness.health, liveness.disowned) = (Health::Ignored { since: cx.now }, true);
            liveness.challenge = None;
            liveness.next_measure = liveness.next_measure.min(cx.now + timing::MEASURE_CLOSELY);
        }
        Ok(())
    }
}
