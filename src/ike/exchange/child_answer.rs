//! Answering a request for a child, new or rekeyed (RFC 7296 sections 1.3.1, 1.3.3 and 2.25.1).

use super::child::{Home, Negotiated};
use super::follow_up::{OurPart, Round};

use crate::ike::Checked;
use crate::ike::context::Context;
use crate::ike::message::{Contents, NotGranted, Refusal};
use crate::ike::peer::Peer;
use crate::ike::proposals::{self, EspTerms, Pfs};
use crate::ike::quirks::Quirk;
use crate::ike::sa::{ChildState, Purpose, Rival, SessionId};
use crate::ike::selectors;
use crate::ike::tunnel::Tunnel;
use crate::ike::{Cause, limits, timing};
use crate::wire::{EspSpi, NotifyKind, Payload, Protocol};

impl Peer {
    /// The child that a request wants to rekey, if it is a rekey.
    fn rekeyed_child(
        &mut self,
        id: SessionId,
        contents: &Contents,
    ) -> Result<Option<EspSpi>, Refusal> {
        let Some(notify) = contents.notification(NotifyKind::REKEY_SA) else {
            return Ok(None);
        };
        let spi = notify
            .spi
            .as_slice()
            .try_into()
            .map_err(|_| Refusal::SYNTAX)?;
        let child = self
            .children
            .named(id, EspSpi(u32::from_be_bytes(spi)))
            .filter(|_| notify.protocol == Protocol::ESP);
        let awaited = self
            .sessions
            .get(id)
            .and_then(|session| session.purpose()?.child());
        match child {
            Some(child) if child.is_in_use() => Ok(Some(child.inbound_spi)),
            Some(child) if child.state == ChildState::Closing => Err(Refusal::LATER),
            // It may be the child of a response that is still on its way to us.
            None if awaited.is_some() => Err(Refusal::LATER),
            _ => Err(Refusal::of(NotifyKind::CHILD_SA_NOT_FOUND)),
        }
    }

    /// Libreswan does not ask again for a rekey that was put off, so we do it instead.
    pub(super) fn take_on_rekey(&mut self, id: SessionId, contents: &Contents) -> Checked {
        if let Ok(Some(spi)) = self.rekeyed_child(id, contents)
            && self.sessions.row(id)?.has(Quirk::DropsPostponedRekey)
        {
            let child = self.children.edit(spi)?;
            child.rekey_now = true;
            self.agenda.unsettle(child.scope.tunnel);
        }
        Ok(())
    }

    /// The peer has asked again, so it learns of the child that we answered with only now. If we
    /// have deleted that child meanwhile, our Delete meant nothing to it.
    pub(super) fn repeat_delete(&mut self, id: SessionId) -> Checked {
        let session = self.sessions.row(id)?;
        let Some(spi) = session.unconfirmed else {
            return Ok(());
        };
        let deleted = (self.children.get(spi)).is_none_or(|it| !it.is_in_use() && !it.confirmed);
        if deleted && !session.abandoned.contains(&spi) && !session.detected.software.is_ikeep() {
            self.sessions.edit(id)?.abandoned.push(spi);
        }
        Ok(())
    }

    /// If we have closed this child because the peer never got the answer that made it, the peer
    /// still uses the child that it had asked to rekey.
    pub(super) fn undo_rekey(&mut self, unknown: EspSpi) -> Checked {
        if let Some(new) =
            (self.children.get(unknown)).filter(|it| !it.confirmed && !it.is_in_use())
            && let Some(tunnel) = self.tunnels.get(new.scope.tunnel)
            && let Some((old, _)) = self
                .children_of(tunnel)
                .filter(|(old, _)| old.is_in_use() && old.is_sending() && new.succeeds(old))
                .last()
        {
            self.children.edit(old.inbound_spi)?.state = ChildState::Active;
        }
        Ok(())
    }

    pub(super) fn answer_child(
        &mut self,
        id: SessionId,
        contents: &Contents,
        round: Round<'_>,
        cx: &mut Context,
    ) -> Result<Vec<Payload>, NotGranted> {
        let (offers, asked) = contents
            .proposals()
            .zip(contents.selectors_on(self.sessions.row(id)?, false))
            .ok_or(Refusal::SYNTAX)?;
        let in_auth = matches!(round, Round::Auth(_));
        let replaced = if in_auth {
            None
        } else {
            self.rekeyed_child(id, contents)?
        };
        let old = replaced
            .and_then(|spi| self.children.get(spi))
            .map(|old| old.scope.clone());
        let session = self.sessions.row(id)?;
        let (path, courteous) = (
            session.path,
            !(session.initiator && session.detected.software.is_ikeep()),
        );
        if matches!(session.purpose(), Some(Purpose::RekeyIke(_))) {
            // Section 2.25.2 leaves no choice.
            return Err(Refusal::LATER.into());
        }
        // Our rekey of this child is past the point at which two can cross (RFC 9370 section 2.2.4).
        if let Some(Purpose::Child(ours)) = session.purpose()
            && ours.follow_up.is_some()
            && replaced.is_some()
            && ours.replaces == replaced
        {
            return Err(Refusal::LATER.into());
        }

        let home = match &old {
            Some(old) => self.home_after_rekey(old, &asked.proposed(old.whole.ports)),
            None => self.grant(asked, cx).map(Home::Granted),
        };
        let Some(home) = home else {
            if self.tunnels.iter().next().is_some_and(Tunnel::is_enabled) {
                let cause = Cause::SubnetsRefused {
                    by_peer: false,
                    asked: asked.describe(),
                };
                self.failures.note_refused_child(
                    cause,
                    self.tunnels.iter().next().and_then(Tunnel::name),
                    cx,
                );
            }
            return Err(Refusal::of(NotifyKind::TS_UNACCEPTABLE).into());
        };
        let (has_room, left_out) = match &home {
            Home::Granted(grant) => (self.has_room_for(grant), grant.left_out.clone()),
            Home::Known(scope) => {
                let children = &self.tunnels.row(scope.tunnel)?.unsaved.children;
                (children.len() < limits::CHILDREN_PER_CONNECTION, Vec::new())
            }
        };
        let tunnel = self.tunnels.edit_unsaved(home.lead())?;
        if !has_room {
            return Err(Refusal::of(NotifyKind::NO_ADDITIONAL_SAS).into());
        }
        // A wish for transport mode can be declined, but that mode cannot be forced on the peer.
        let mode = tunnel.settings.mode;
        if !mode.is_tunnel() && contents.mode() != mode {
            tunnel.fail(Cause::OtherMode { ours: mode }, cx);
            return Err(Refusal::NO_PROPOSAL.into());
        }
        let pfs = match contents.key_share() {
            _ if in_auth => Pfs::NotInAuth,
            Some(share) => Pfs::Group(share.group),
            None => Pfs::Without,
        };
        let Some(choice) = EspTerms::with(&tunnel.settings, cx.allows_hybrid()).choose(offers, pfs)
        else {
            tunnel.fail(
                Cause::NoProposal {
                    by_peer: false,
                    esp: true,
                    offered: proposals::describe(offers),
                },
                cx,
            );
            return Err(Refusal::NO_PROPOSAL.into());
        };

        let inbound_spi = round
            .promised_spi()
            .map(u32::from_be_bytes)
            .map_or_else(|| self.new_inbound_spi(path, cx), EspSpi);
        let mut payloads = vec![Payload::Sa(choice.answer(&inbound_spi.0.to_be_bytes()))];
        let selectors = selectors::payloads(home.selectors(), None, false)
            .into_iter()
            .chain(mode.notice());
        let ours;
        let (nonces, shared) = match &round {
            Round::Auth(nonces) => {
                payloads.extend(selectors);
                (nonces.clone(), Vec::new())
            }
            _ => {
                ours = OurPart::new(&round, contents, choice.suite.group, cx)?;
                payloads.extend(ours.payloads().chain(selectors));
                (ours.nonces(), ours.shared.clone())
            }
        };
        let must_follow_up = round.must_follow_up(choice.suite.kem, &payloads)?;
        if let Some(kem) = must_follow_up {
            self.note_child_rival(id, replaced, Rival::new(inbound_spi, &nonces))?;
            return self.promise(id, contents, payloads, kem, shared, cx);
        }

        let made = Negotiated {
            session: id,
            home,
            suite: choice.suite,
            inbound_spi,
            outbound_spi: choice.spi,
            initiator: false,
            rekey: replaced.is_some(),
            nonces: &nonces,
            shared,
        };
        if !self.add_child(made, cx)? {
            return Err(Refusal::NO_PROPOSAL.into());
        }
        // The peer wants these too, and cannot know that it has to ask again.
        for id in left_out {
            let is_served = self.is_served(self.tunnels.row(id)?);
            self.tunnels.edit_unsaved(id)?.unsaved.demanded = !is_served;
            self.agenda.unsettle(id);
        }
        if let Some(old) = replaced {
            let old = self.children.edit(old)?;
            self.agenda.unsettle(old.scope.tunnel);
            // The peer could not name a child that it lacks.
            old.confirmed = true;
            old.state = ChildState::Superseded {
                until: cx.now + timing::REKEYED_SA,
            };
        }
        let session = self.sessions.edit(id)?;
        session.unconfirmed = Some(inbound_spi);
        session.pending.answered = cx.now;
        if courteous && replaced.is_none() {
            session.pending.creates_from = cx.now + timing::PEERS_TURN;
        }
        self.note_child_rival(id, replaced, Rival::new(inbound_spi, &nonces))?;
        Ok(payloads)
    }

    /// Tells our own open request, if it rekeys the same child, about the peer's rekey.
    fn note_child_rival(
        &mut self,
        id: SessionId,
        replaced: Option<EspSpi>,
        rival: Rival<EspSpi>,
    ) -> Checked {
        let request = self.sessions.edit(id)?.current_mut()?.request.as_mut();
        if let Some(Purpose::Child(ours)) = request.map(|it| &mut it.purpose)
            && replaced.is_some()
            && ours.replaces == replaced
        {
            ours.rival = Some(rival);
        }
        Ok(())
    }
}
