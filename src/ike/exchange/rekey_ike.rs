//! Rekeying the IKE SA, in both roles (RFC 7296 sections 1.3.2, 2.8.2 and 2.18).

use super::follow_up::{OurPart, Round};
use crate::crypto::{Algorithm, IkeSuite, Pair, PrivateKey, Secret};
use crate::ike::context::Context;
use crate::ike::message::{Contents, NotGranted, Refusal};
use crate::ike::peer::Peer;
use crate::ike::proposals::{self, IkeTerms};
use crate::ike::quirks::Quirk;
use crate::ike::sa::{IkeRekeyRequest, IkeSa, Phase, Purpose, Rival, Session, SessionId};
use crate::ike::{Cause, EventKind, Time, timing};
use crate::ike::{Checked, Required};
use crate::wire::{IkeSpi, KeyShare, NotifyKind, Payload};

impl IkeSa {
    /// It starts as a rival, until it is known which SA carries on.
    fn successor(
        &self,
        suite: IkeSuite,
        spis: Pair<u64>,
        initiator: bool,
        nonces: &Pair<&[u8]>,
        shared: &[Secret],
        now: Time,
    ) -> Self {
        let skeyseed = self.suite.prf.rekeyed_skeyseed(&self.sk_d, nonces, shared);
        let (mut sa, _) = Self::new(suite, spis, initiator, &skeyseed, nonces, Phase::Rival, now);
        sa.fragmentation = self.fragmentation;
        sa
    }
}

impl Session {
    pub(super) fn rival(&self) -> Option<IkeSpi> {
        self.sas
            .iter()
            .find(|sa| sa.phase == Phase::Rival)
            .map(IkeSa::local_spi)
    }
}

impl Peer {
    pub fn ask_ike_rekey(&mut self, id: SessionId, cx: &mut Context) -> Checked {
        let session = self.sessions.edit(id)?;
        let (path, is_ikeep) = (session.path, session.detected.software.is_ikeep());
        let sa = session.current_mut()?;
        // An ikeep may have been upgraded since it refused ML-KEM.
        let hybrid = cx.allows_hybrid() && (sa.suite.kem.is_some() || is_ikeep);
        let terms = IkeTerms::with(&self.settings.proposals, hybrid);
        let group = terms
            .group(self.initiator.group.or(Some(sa.suite.group)))
            .required()?;
        let key = PrivateKey::generate(group, cx.random.as_mut());
        let request = IkeRekeyRequest {
            spi: cx.new_ike_spi(),
            nonce: cx.nonce(),
            key,
            rival: None,
            follow_up: None,
        };
        let payloads = vec![
            Payload::Sa(terms.offer(&request.spi.0.to_be_bytes())),
            Payload::Nonce(request.nonce.clone()),
            Payload::Ke(KeyShare {
                group: group.id(),
                public: request.key.public().required()?,
            }),
        ];
        sa.ask(Purpose::RekeyIke(Box::new(request)), payloads, path, cx);
        Ok(())
    }

    pub(super) fn answer_ike_rekey(
        &mut self,
        id: SessionId,
        contents: &Contents,
        round: Round<'_>,
        cx: &mut Context,
    ) -> Result<Vec<Payload>, NotGranted> {
        let offers = contents
            .proposals()
            .filter(|_| contents.nonce().is_some())
            .ok_or(Refusal::SYNTAX)?;
        let share = contents.key_share().ok_or(Refusal::NO_PROPOSAL)?;
        let terms = IkeTerms::with(&self.settings.proposals, cx.allows_hybrid());
        let choice = terms.choose::<8>(offers, share.group);
        let Some(choice) = choice.filter(|choice| choice.spi != [0; 8]) else {
            self.fail_rekey(
                id,
                Cause::NoProposal {
                    by_peer: false,
                    esp: false,
                    offered: proposals::describe(offers),
                },
                cx,
            )?;
            return Err(Refusal::NO_PROPOSAL.into());
        };
        let session = self.sessions.edit(id)?;
        // Section 2.25.2: not while one of our requests makes or deletes a child. RFC 9370 adds the
        // second exchange of our own rekey.
        let busy = session.purpose().is_some_and(|it| {
            matches!(it, Purpose::Child(_) | Purpose::DeleteChildren(_)) || it.follow_up().is_some()
        });
        if busy || session.rival().is_some() {
            return Err(Refusal::LATER.into());
        }
        let ours = OurPart::new(&round, contents, Some(choice.suite.group), cx)?;
        let spi = round
            .promised_spi()
            .map(u64::from_be_bytes)
            .map_or_else(|| cx.new_ike_spi(), IkeSpi);
        let mut payloads = vec![Payload::Sa(choice.answer(&spi.0.to_be_bytes()))];
        payloads.extend(ours.payloads());
        let must_follow_up = round.must_follow_up(choice.suite.kem, &payloads)?;

        let (old, nonces) = (session.current_mut()?, ours.nonces());
        let collided = match old.request.as_mut().map(|request| &mut request.purpose) {
            Some(Purpose::RekeyIke(request)) => {
                request.rival = Some(Rival::new(spi, &nonces));
                true
            }
            _ => false,
        };
        if let Some(kem) = must_follow_up {
            return self.promise(id, contents, payloads, kem, ours.shared, cx);
        }
        let spis = Pair {
            initiator: u64::from_be_bytes(choice.spi),
            responder: spi.0,
        };
        let new = old.successor(choice.suite, spis, false, &nonces, &ours.shared, cx.now);
        session.sas.push(new);
        cx.ike_spis.insert(spi, self.id);
        if !collided {
            self.promote(id, spi, cx)?;
        }
        Ok(payloads)
    }

    /// `added` is the secret of a follow-up.
    pub(super) fn on_ike_rekey_response(
        &mut self,
        id: SessionId,
        on: IkeSpi,
        request: &IkeRekeyRequest,
        contents: &Contents,
        added: Option<Secret>,
        cx: &mut Context,
    ) -> Checked {
        let terms = IkeTerms::new(&self.settings.proposals);
        let session = self.sessions.edit(id)?;
        let (old, rival) = (
            session
                .sas
                .iter()
                .find(|sa| sa.local_spi() == on)
                .required()?,
            session.rival(),
        );
        let still_current = old.phase == Phase::Current;
        let group = request.key.group();
        let made = || {
            let choice = terms
                .accept::<8>(contents.proposals()?, group)
                .filter(|choice| choice.spi != [0; 8])?;
            let nonces = Pair {
                initiator: request.nonce.as_slice(),
                responder: contents.nonce()?,
            };
            let spis = Pair {
                initiator: request.spi.0,
                responder: u64::from_be_bytes(choice.spi),
            };
            (choice.suite.kem.is_some() == added.is_some()).then_some(())?;
            let first = request.key.agree(contents.public(group)?)?;
            let shared = Vec::from_iter([first].into_iter().chain(added));
            let lost = request
                .rival
                .as_ref()
                .is_some_and(|it| Some(it.spi) == rival && it.beats(&nonces));
            Some((
                old.successor(choice.suite, spis, true, &nonces, &shared, cx.now),
                lost,
            ))
        };
        let Some((mut new, lost)) = made() else {
            return match rival {
                // The peer finished its own rekey without noticing ours.
                Some(rival) => self.promote(id, rival, cx),
                None if still_current => self.on_ike_rekey_refused(id, contents, cx),
                None => Ok(()),
            };
        };
        let wins = still_current && !lost;
        if !wins {
            let kept = match session.is_established() {
                true => timing::REKEYED_SA,
                false => timing::IKE_DELETE,
            };
            new.phase = Phase::Retiring {
                ours: true,
                until: cx.now + kept,
            };
        }
        session.sas.push(new);
        // Libreswan grants this while it still waits for our answer about a child, and then forgets
        // that request. So its next request proves nothing, and a rekey has to show what it has.
        if session.has(Quirk::CannotCrossExchanges)
            && let Some(spi) = session.unconfirmed.take()
            && let Some(child) = self
                .children
                .edit(spi)
                .ok()
                .filter(|child| !child.confirmed)
        {
            child.rekey_now = true;
            self.agenda.unsettle(child.scope.tunnel);
        }
        cx.ike_spis.insert(request.spi, self.id);
        match wins.then_some(request.spi).or(rival) {
            Some(successor) => self.promote(id, successor, cx),
            None => Ok(()),
        }
    }

    fn on_ike_rekey_refused(
        &mut self,
        id: SessionId,
        contents: &Contents,
        cx: &mut Context,
    ) -> Checked {
        let terms = IkeTerms::new(&self.settings.proposals);
        let session = self.sessions.edit(id)?;
        let (age, group) = session
            .current()
            .map(|sa| (cx.now.since(sa.created), sa.suite.group))
            .required()?;
        if let Some(wanted) = contents
            .wanted_group()
            .filter(|wanted| terms.group(Some(*wanted)) == Some(*wanted))
        {
            // The first change of group is made at once. A peer that keeps changing its mind waits.
            if self.initiator.group.replace(wanted).unwrap_or(group) != group || wanted == group {
                session
                    .pending
                    .rekey_retry
                    .spend(cx.now, cx.random.as_mut());
            }
            return Ok(());
        }
        session
            .pending
            .rekey_retry
            .spend(cx.now, cx.random.as_mut());
        let (cause, hopeless) = match contents.error() {
            Some(NotifyKind::TEMPORARY_FAILURE | NotifyKind::STATE_NOT_FOUND) => (None, false),
            Some(NotifyKind::NO_PROPOSAL_CHOSEN | NotifyKind::INVALID_KE_PAYLOAD) => {
                let offered = proposals::describe(&terms.offer(&[]));
                (
                    Some(Cause::NoProposal {
                        by_peer: true,
                        esp: false,
                        offered,
                    }),
                    false,
                )
            }
            Some(kind) => (
                Some(Cause::refused("to rekey the IKE SA", kind)),
                kind == NotifyKind::NO_ADDITIONAL_SAS,
            ),
            None => (Some(Cause::nonsense("rekeying the IKE SA")), true),
        };
        session.outdated.failing |=
            hopeless || age > self.settings.lifetime.saturating_add(timing::OVERDUE);
        self.review_sessions(cx);
        cause.map_or(Ok(()), |cause| self.fail_rekey(id, cause, cx))
    }

    fn fail_rekey(&mut self, id: SessionId, cause: Cause, cx: &mut Context) -> Checked {
        let name = self.tunnels.iter().next().and_then(|it| it.name());
        (self.sessions.edit_unsaved(id)?.pending.rekey_failure).note(cause, name, cx);
        Ok(())
    }

    /// Makes a rival the current SA. Whoever made it deletes the SA that it replaces, and
    /// whoever made a rival that lost deletes that.
    pub(super) fn promote(&mut self, id: SessionId, spi: IkeSpi, cx: &mut Context) -> Checked {
        let session = self.sessions.edit(id)?;
        let (ours, suite) = session
            .sas
            .iter()
            .find(|sa| sa.local_spi() == spi)
            .map(|sa| (sa.initiator, sa.suite))
            .required()?;
        let until = cx.now + timing::REKEYED_SA;
        for sa in &mut session.sas {
            sa.promise = None;
            sa.phase = match sa.phase {
                _ if sa.local_spi() == spi => Phase::Current,
                Phase::Current => Phase::Retiring { ours, until },
                Phase::Rival => Phase::Retiring { ours: false, until },
                other => other,
            };
        }
        session.rekey_now = false;
        // A rekey makes up for refused rekeys, but not for children on which the ends disagree.
        session.outdated.failing &= session.pending.rekey_failure.cause().is_none();
        session.pending.rekey_failure.clear();
        self.initiator.group = Some(suite.group);
        self.review_sessions(cx);
        self.report(EventKind::IkeRekeyed { suite }, cx);
        Ok(())
    }
}
