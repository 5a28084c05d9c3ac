//! The one way in for messages on an IKE SA: what state admits what, and who handles it.

use super::follow_up::Round;
use crate::ike::context::Context;
use crate::ike::context::OrReport;
use crate::ike::message::{Contents, Incoming, NotGranted, Refusal};
use crate::ike::outbox::Stage;
use crate::ike::peer::Peer;
use crate::ike::quirks::Quirk;
use crate::ike::sa::{Opened, Phase, Purpose, Received, Request, SessionId};
use crate::ike::timers::Resend;
use crate::ike::{Action, Cause, Dropped, Path, timing};
use crate::ike::{Checked, Required};
use crate::wire::{Exchange, Header, NotifyKind, Payload, Protocol};

impl Contents {
    pub(super) fn rekeys_ike(&self) -> bool {
        self.proposals()
            .and_then(<[_]>::first)
            .is_some_and(|proposal| proposal.protocol == Protocol::IKE)
    }
}

impl Peer {
    pub fn receive(
        &mut self,
        path: Path,
        header: Header,
        bytes: &[u8],
        cx: &mut Context,
    ) -> Result<(), Dropped> {
        let spi = header.receiver_spi();
        let session = self
            .sessions
            .iter()
            .find(|it| it.sas.iter().any(|sa| sa.local_spi() == spi))
            .ok_or(Dropped::UnknownSa)?;
        // Until its AUTH is checked, which takes our keys, a responder gets nothing from us.
        if session.is_authenticating() && (!header.response || !self.has_key(&session.local_id, cx))
        {
            return Err(Dropped::OutOfWindow);
        }
        let (id, answer_by) = (
            session.id,
            cx.now + session.detected.software.longest_deferral(),
        );
        let crossed = session
            .purpose()
            .is_some_and(|it| it.exchange() == Exchange::CREATE_CHILD_SA);
        let sa = (self.sessions.edit_unsaved(id).and_then(|it| it.sa_mut(spi)))
            .or(Err(Dropped::UnknownSa))?;
        let handled = match sa.receive(header, bytes)? {
            Received::Partial => Ok(()),
            Received::Repeat => {
                cx.out.send_all(path, &sa.response);
                self.on_answer_repeated(id, cx.now)
                    .and_then(|()| self.repeat_delete(id))
            }
            Received::New(Opened { contents, .. }) => {
                let answers =
                    header.response && matches!(sa.phase, Phase::Current | Phase::Authenticating);
                self.on_heard(id, path, answers, cx).or_report(cx);

                if header.response {
                    self.on_response(id, header, contents.ok(), cx)
                } else {
                    self.on_request(
                        id,
                        Incoming {
                            header,
                            path,
                            contents,
                            crossed,
                            answer_by,
                        },
                        cx,
                    )
                }
            }
        };
        handled.or_report(cx);
        Ok(())
    }

    /// `contents` is `None` if they made no sense. Each handler then finds its payloads missing.
    fn on_response(
        &mut self,
        id: SessionId,
        header: Header,
        contents: Option<Contents>,
        cx: &mut Context,
    ) -> Checked {
        let (spi, contents) = (header.receiver_spi(), contents.unwrap_or_default());
        let sa = self.sessions.edit(id)?.sa_mut(spi)?;
        let phase = sa.phase;
        let Request {
            purpose, resend, ..
        } = *sa.request.take().required()?;
        if let Some(request) = purpose.child() {
            (cx.out).push(Stage::Send, Action::ReleaseEsp(request.inbound_spi));
        }
        let Some(purpose) = self.follow_up_if_chosen(id, spi, purpose, &contents, cx)? else {
            return self.take_up_deferred(id, cx);
        };
        let (contents, added) = match purpose.follow_up() {
            Some(follow_up) => follow_up.conclude(contents),
            None => (contents, None),
        };
        match (&purpose, phase) {
            (Purpose::Auth(request), Phase::Authenticating) => {
                self.on_auth_response(id, request, &contents, cx)?;
            }
            (Purpose::DeleteIke, _) => {
                self.sessions.edit(id)?.sa_mut(spi)?.phase = Phase::Closed { until: cx.now };
            }
            // It ends the IKE SA at both ends (section 2.21.3).
            (_, Phase::Current) if contents.error() == Some(NotifyKind::INVALID_SYNTAX) => {
                self.fail(Cause::refused("a request", NotifyKind::INVALID_SYNTAX), cx);
                self.end_session(id, true, "the peer could not parse our request", cx);
            }
            (Purpose::Child(request), Phase::Current) => {
                self.on_child_response(id, request, &contents, None, added, cx)?;
                if contents.error() == Some(NotifyKind::CHILD_SA_NOT_FOUND)
                    && let Some(unknown) = request.replaces
                {
                    self.undo_rekey(unknown)?;
                }
            }
            (Purpose::RekeyIke(request), _) => {
                self.on_ike_rekey_response(id, spi, request, &contents, added, cx)?;
            }
            (Purpose::DeleteChildren(spis), _) => self.on_children_deleted(spis, cx),
            (Purpose::CrossCheck(child), Phase::Current) => {
                self.on_cross_check_response(id, *child, &contents, cx)?;
            }
            // A child that is made on a session which we have given up ends with it.
            (Purpose::Probe | Purpose::Auth(_) | Purpose::Child(_) | Purpose::CrossCheck(_), _) => {
            }
        }
        if resend.was_repeated() {
            self.cross_check(id, &purpose, &contents, cx)?;
            self.doubt_order(&purpose, resend.since(cx.now), cx)?;
        }
        self.take_up_deferred(id, cx)
    }

    fn take_up_deferred(&mut self, id: SessionId, cx: &mut Context) -> Checked {
        match self.sessions.edit_unsaved(id)?.pending.deferred.take() {
            Some(deferred) => self.on_request(id, *deferred, cx),
            None => Ok(()),
        }
    }

    pub fn on_request(&mut self, id: SessionId, incoming: Incoming, cx: &mut Context) -> Checked {
        let spi = incoming.header.receiver_spi();
        // With a window of one, a request proves that our last response has arrived, unless it is
        // a late one on an SA that was rekeyed before.
        let session = self.sessions.edit(id)?;
        let Ok(sa) = session.sa_mut(spi) else {
            // The SA has ended while the request waited.
            return Ok(());
        };
        let in_use = matches!(sa.phase, Phase::Current | Phase::Rival);
        if let Some(child) = session
            .unconfirmed
            .take_if(|_| in_use)
            .and_then(|spi| self.children.edit(spi).ok())
        {
            child.confirmed = true;
            self.agenda.unsettle(child.scope.tunnel);
        }
        let session = self.sessions.row(id)?;
        let must_wait = (incoming.contents.as_ref())
            .is_ok_and(|contents| self.must_wait(session, incoming.header, contents, cx.now));
        // A retransmission of a request that is waiting keeps the first one's time.
        let earlier = (session.pending.deferred.as_ref()).filter(|it| it.header == incoming.header);
        let answer_by = earlier.map_or(incoming.answer_by, |it| it.answer_by);
        if must_wait && cx.now < answer_by {
            let session = self.sessions.edit_unsaved(id)?;
            let incoming = Box::new(Incoming {
                answer_by,
                ..incoming
            });
            if session.pending.deferred.replace(incoming).is_none() {
                session.resend_now();
            }
            return Ok(());
        }
        let Incoming {
            header,
            path,
            contents,
            crossed,
            ..
        } = incoming;
        // A peer that works on its rival has settled the collision that way.
        if session.rival() == Some(spi)
            && contents
                .as_ref()
                .is_ok_and(|contents| !contents.deletes_ike())
        {
            self.promote(id, spi, cx)?;
        }
        let session = self.sessions.edit_unsaved(id)?;
        session
            .pending
            .deferred
            .take_if(|deferred| deferred.header.receiver_spi() == spi);
        let sa = session.sa_mut(spi)?;
        let current = sa.phase == Phase::Current;
        // A promise is kept only across the peer's INFORMATIONAL requests.
        let promise = (sa.promise)
            .take_if(|_| header.exchange != Exchange::INFORMATIONAL)
            .filter(|_| current);
        let answer = contents
            .map_err(NotGranted::from)
            .and_then(|contents| match header.exchange {
                Exchange::INFORMATIONAL => Ok(self.answer_informational(id, spi, &contents, cx)?),
                Exchange::CREATE_CHILD_SA if !current || must_wait => {
                    self.take_on_rekey(id, &contents)?;
                    Err(Refusal::LATER.into())
                }
                Exchange::CREATE_CHILD_SA => self.answer_create(id, &contents, Round::Create, cx),
                Exchange::IKE_FOLLOWUP_KE => self.answer_follow_up(id, promise, &contents, cx),
                _ => Err(Refusal::SYNTAX.into()),
            })
            .map_err(|it| it.refusal(cx));
        if matches!(answer, Err(Refusal(NotifyKind::INVALID_SYNTAX, _))) {
            self.on_ike_deleted(id, spi, "the peer sent a malformed request", cx)?;
        }
        let payloads = answer.unwrap_or_else(|refusal| refusal.payloads());
        let session = self.sessions.edit_unsaved(id)?;
        if header.exchange == Exchange::CREATE_CHILD_SA && session.has(Quirk::CannotCrossExchanges)
        {
            session.pending.creates_from = cx.now + timing::PEERS_TURN;
        }
        session.pending.answer_again = (crossed && session.has(Quirk::StopsResending))
            .then(|| Box::new(Resend::sent_at(cx.now)));
        self.sessions
            .edit(id)?
            .sa_mut(spi)?
            .respond(header, payloads, path, cx);
        Ok(())
    }

    pub(super) fn answer_create(
        &mut self,
        id: SessionId,
        request: &Contents,
        round: Round<'_>,
        cx: &mut Context,
    ) -> Result<Vec<Payload>, NotGranted> {
        match request.rekeys_ike() {
            true => self.answer_ike_rekey(id, request, round, cx),
            false => self.answer_child(id, request, round, cx),
        }
    }
}
