//! INFORMATIONAL: probes and Deletes, in both roles (RFC 7296 section 1.4).

use crate::ike::Checked;
use crate::ike::context::Context;
use crate::ike::message::Contents;
use crate::ike::peer::Peer;
use crate::ike::quirks::Quirk;
use crate::ike::sa::{ChildState, IkeSa, Phase, Purpose, SessionId};
use crate::ike::{Path, limits, timing};
use crate::wire::{Delete, EspSpi, IkeSpi, NotifyKind, Payload, Protocol};

fn delete_children(spis: Vec<EspSpi>) -> Payload {
    Payload::Delete(Delete {
        protocol: Protocol::ESP,
        spis,
    })
}

impl Contents {
    pub(super) fn deletes_ike(&self) -> bool {
        self.deletes()
            .any(|delete| delete.protocol == Protocol::IKE)
    }

    /// By our outbound SPIs.
    pub(super) fn deleted_children(&self) -> impl Iterator<Item = EspSpi> {
        self.deletes()
            .filter(|delete| delete.protocol == Protocol::ESP)
            .flat_map(|delete| delete.spis.iter().copied())
    }
}

impl IkeSa {
    pub fn ask_delete(&mut self, path: Path, cx: &mut Context) {
        let delete = Payload::Delete(Delete {
            protocol: Protocol::IKE,
            spis: Vec::new(),
        });
        self.ask(Purpose::DeleteIke, vec![delete], path, cx);
    }
}

impl Peer {
    pub fn ask_probe(&mut self, id: SessionId, cx: &mut Context) -> Checked {
        let session = self.sessions.edit(id)?;
        let path = session.path;
        session
            .current_mut()?
            .ask(Purpose::Probe, Vec::new(), path, cx);
        Ok(())
    }

    pub fn ask_child_deletes(&mut self, id: SessionId, cx: &mut Context) -> Checked {
        let session = self.sessions.edit(id)?;
        let next = || {
            session
                .abandoned
                .pop()
                .or_else(|| session.pending.deletes.pop_first())
        };
        let spis: Vec<_> = std::iter::from_fn(next)
            .take(limits::DELETES_PER_MESSAGE)
            .collect();
        // A Delete that may come too early to mean anything is sent once more.
        let early = (spis.iter()).find(|spi| cx.now < session.overtakes_until(**spi, cx));
        session.abandoned.extend(early);
        let (path, payloads) = (session.path, vec![delete_children(spis.clone())]);
        session
            .current_mut()?
            .ask(Purpose::DeleteChildren(spis), payloads, path, cx);
        Ok(())
    }

    pub(super) fn on_children_deleted(&mut self, spis: &[EspSpi], cx: &mut Context) {
        for spi in spis {
            if self
                .children
                .get(*spi)
                .is_some_and(|child| child.state == ChildState::Closing)
            {
                self.close_child(*spi, ChildState::lingering(cx.now), None, cx);
            }
        }
    }

    pub(super) fn answer_informational(
        &mut self,
        id: SessionId,
        on: IkeSpi,
        contents: &Contents,
        cx: &mut Context,
    ) -> Checked<Vec<Payload>> {
        // This is how an initiator says that it does not believe our AUTH (section 2.21.2).
        let disowned = contents
            .notification(NotifyKind::AUTHENTICATION_FAILED)
            .is_some();
        if disowned {
            self.fail(self.disbelief(), cx);
        }
        if disowned || contents.deletes_ike() {
            self.on_ike_deleted(id, on, "the peer deleted it", cx)?;
            return Ok(Vec::new());
        }
        let mut ours = Vec::new();
        for spi in contents.deleted_children() {
            let Some(child) = self.children.named(id, spi) else {
                continue;
            };
            let (spi, state, expected) = (
                child.inbound_spi,
                child.state,
                child.redundant || !child.is_active(),
            );
            // Section 1.4.1 leaves an SA out of the answer if our own Delete of it is on its way.
            let is_crossed = self.sessions.get(id).is_some_and(|it| {
                matches!(it.purpose(), Some(Purpose::DeleteChildren(spis)) if spis.contains(&spi))
                    && !it.has(Quirk::NeedsDeleteInAnswer)
            });
            ours.extend((!is_crossed).then_some(spi));
            if !matches!(state, ChildState::Closed { .. }) {
                let why = (!expected).then_some("the peer deleted it");
                self.close_child(spi, ChildState::lingering(cx.now), why, cx);
            }
        }
        Ok(Vec::from_iter(
            (!ours.is_empty()).then(|| delete_children(ours)),
        ))
    }

    /// The peer has ended this SA. If it was the one in use, its rival takes over, or else the
    /// children go with it.
    pub(super) fn on_ike_deleted(
        &mut self,
        id: SessionId,
        spi: IkeSpi,
        why: &'static str,
        cx: &mut Context,
    ) -> Checked {
        let session = self.sessions.row(id)?;
        if session.current().is_some_and(|sa| sa.local_spi() == spi) {
            match session.rival() {
                Some(rival) => self.promote(id, rival, cx)?,
                None => self.end_session(id, false, why, cx),
            }
        }
        let sa = self.sessions.edit(id)?.sa_mut(spi)?;
        (sa.phase, sa.request) = (
            Phase::Closed {
                until: (cx.now + timing::IKE_DELETE).coarse(),
            },
            None,
        );
        Ok(())
    }
}
