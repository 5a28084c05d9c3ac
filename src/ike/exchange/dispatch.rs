//! The one way in for messages on an IKE SA: what state admits what, and who handles it.

use super::{Contents, Refusal};
use crate::ike::context::Context;
use crate::ike::peer::Peer;
use crate::ike::sa::{ChildSa, Health, Lineage, LineageId, Phase, Purpose, Received};
use crate::ike::{Cause, Dropped, Path, Time, timing};
use crate::wire::{Exchange, Header, NotifyKind, ParseError, Protocol};

/// An authentic request that is next in the window.
#[derive(Debug)]
pub struct Incoming {
    header: Header,
    path: Path,
    contents: Result<Contents, Refusal>,
}

impl Contents {
    fn rekeys_ike(&self) -> bool {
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
        let lineage = self
            .lineages
            .iter_live()
            .find(|it| it.sas.iter().any(|sa| sa.local_spi() == spi));
        let lineage = lineage.ok_or(Dropped::UnknownSa)?;
        // Until its AUTH is checked, which takes the PSK, a responder gets nothing from us.
        if lineage.is_authenticating()
            && (!header.response || cx.psk(&lineage.local_id, &self.key).is_none())
        {
            return Err(Dropped::OutOfWindow);
        }
        let id = lineage.id;
        let sa = lineage.sa_mut(spi).ok_or(Dropped::UnknownSa)?;
        match sa.receive(header, bytes)? {
            Received::Partial => {}
            Received::Repeat => cx.out.send_all(path, &sa.response),
            Received::New(contents) => {
                let answers =
                    header.response && matches!(sa.phase, Phase::Current | Phase::Authenticating);
                self.on_heard(id, path, answers, cx);
                let contents = contents
                    .map_err(|_: ParseError| Refusal::SYNTAX)
                    .and_then(Contents::understood);
                if header.response {
                    self.on_response(id, header, contents.ok(), cx);
                } else {
                    self.on_request(
                        id,
                        Incoming {
                            header,
                            path,
                            contents,
                        },
                        cx,
                    );
                }
            }
        }
        Ok(())
    }

    /// `contents` is `None` if they made no sense. Each handler then finds its payloads missing.
    fn on_response(
        &mut self,
        id: LineageId,
        header: Header,
        contents: Option<Contents>,
        cx: &mut Context,
    ) -> Option<()> {
        let (spi, contents) = (header.receiver_spi(), contents.unwrap_or_default());
        let sa = self.lineages.edit(id)?.sa_mut(spi)?;
        let phase = sa.phase;
        match (sa.request.take()?.purpose, phase) {
            (Purpose::Auth(request), Phase::Authenticating) => {
                self.on_auth_response(id, *request, &contents, cx);
            }
            (Purpose::DeleteIke, _) => sa.phase = Phase::Closed { until: cx.now },
            // It ends the IKE SA at both ends (section 2.21.3).
            (_, Phase::Current) if contents.error() == Some(NotifyKind::INVALID_SYNTAX) => {
                self.fail(Cause::refused("a request", NotifyKind::INVALID_SYNTAX), cx);
                self.end_lineage(id, true, "the peer could not parse our request", cx);
            }
            (Purpose::Child(request), Phase::Current) => {
                self.on_child_response(id, &request, &contents, None, cx);
            }
            (Purpose::RekeyIke(request), _) => {
                self.on_ike_rekey_response(id, spi, &request, &contents, cx);
            }
            (Purpose::DeleteChildren(spis), _) => self.on_children_deleted(&spis, cx),
            // A child that is made on a lineage which we have given up ends with it.
            (Purpose::Probe | Purpose::Auth(_) | Purpose::Child(_), _) => {}
        }
        let deferred = self.lineages.live(id)?.work.deferred.take()?;
        self.on_request(id, *deferred, cx)
    }

    fn on_request(&mut self, id: LineageId, incoming: Incoming, cx: &mut Context) -> Option<()> {
        let spi = incoming.header.receiver_spi();
        // With a window of one, a request proves that our last response has arrived, unless it is
        // a late one on an SA that was rekeyed before.
        let lineage = self.lineages.edit(id)?;
        let in_use = matches!(lineage.sa_mut(spi)?.phase, Phase::Current | Phase::Rival);
        if let Some(child) = lineage
            .unconfirmed
            .take_if(|_| in_use)
            .and_then(|spi| self.children.edit(spi))
        {
            child.confirmed = true;
            self.unsettled.insert(child.tunnel);
        }
        let lineage = self.lineages.get(id)?;
        if incoming
            .contents
            .as_ref()
            .is_ok_and(|contents| self.must_wait(lineage, incoming.header, contents, cx.now))
        {
            let lineage = self.lineages.live(id)?;
            if lineage.work.deferred.replace(Box::new(incoming)).is_none() {
                lineage.hurry();
            }
            return None;
        }
        let Incoming {
            header,
            path,
            contents,
        } = incoming;
        // A peer that works on its rival has settled the collision that way.
        if lineage.rival() == Some(spi)
            && contents
                .as_ref()
                .is_ok_and(|contents| !contents.deletes_ike())
        {
            self.promote(id, spi, cx);
        }
        let lineage = self.lineages.live(id)?;
        lineage
            .work
            .deferred
            .take_if(|deferred| deferred.header.receiver_spi() == spi);
        let current = lineage.sa_mut(spi)?.phase == Phase::Current;
        let answer = contents.and_then(|contents| match header.exchange {
            Exchange::INFORMATIONAL => Ok(self.answer_informational(id, spi, &contents, cx)),
            Exchange::CREATE_CHILD_SA if !current => {
                self.take_on_rekey(id, &contents);
                Err(Refusal::LATER)
            }
            Exchange::CREATE_CHILD_SA if contents.rekeys_ike() => {
                self.answer_ike_rekey(id, &contents, cx)
            }
            Exchange::CREATE_CHILD_SA => self.answer_child(id, &contents, None, cx),
            _ => Err(Refusal::SYNTAX),
        });
        if matches!(answer, Err(Refusal(NotifyKind::INVALID_SYNTAX, _))) {
            self.on_ike_deleted(id, spi, "the peer sent a malformed request", cx);
        }
        let payloads = answer.unwrap_or_else(|refusal| refusal.payloads());
        let lineage = self.lineages.live(id)?;
        if header.exchange == Exchange::CREATE_CHILD_SA && !lineage.traits.ikeep {
            lineage.work.creates_from = cx.now + timing::COURTESY;
        }
        self.lineages
            .edit(id)?
            .sa_mut(spi)?
            .respond(header, payloads, path, cx);
        Some(())
    }

    /// Whether the peer may take this child for a duplicate of one that we have stopped sending
    /// on. That one's IKE SA has looked lost for a few seconds, or is about to rekey it.
    fn has_only_broken_twins(&self, child: &ChildSa, now: Time) -> bool {
        let all = self
            .tunnels
            .get(child.tunnel)
            .into_iter()
            .flat_map(|it| self.children_of(it));
        let mut twins = all
            .filter(|(other, _)| other.inbound_spi != child.inbound_spi)
            .peekable();
        let may_mend = |on: &Lineage| match on.watch.health {
            Health::Ignored { since } => now.since(since) < timing::IGNORED,
            Health::Answering => on.work.rekeys.contains(&child.tunnel),
            Health::Silent => false,
        };
        child.is_sending()
            && twins.peek().is_some()
            && twins.all(|(other, on)| other.is_broken() && on.id != child.lineage && may_mend(on))
    }

    /// Whether a request has to wait for the response to ours. To the peer that is only a slow
    /// network, where TEMPORARY_FAILURE would make Libreswan drop a rekey, and obeying a Delete
    /// that overtook a response would leave us nothing to send on. It cannot deadlock: in each
    /// case our own request is of a kind that the peer answers at once.
    fn must_wait(&self, lineage: &Lineage, header: Header, contents: &Contents, now: Time) -> bool {
        let on_current = lineage
            .current()
            .is_some_and(|sa| sa.local_spi() == header.receiver_spi());
        let creates = on_current && header.exchange == Exchange::CREATE_CHILD_SA;
        let rekeys_ike = creates && contents.rekeys_ike();
        let informs = header.exchange == Exchange::INFORMATIONAL;
        // The same holds while we ask on another IKE SA. The peer's retransmission ends that wait.
        let others = self
            .lineages
            .iter()
            .filter(|other| other.id != lineage.id && other.is_answering());
        let asked: Vec<_> = others
            .filter_map(|other| Some(other.purpose()?.child()?.tunnel))
            .collect();
        let mut deleted = contents
            .deleted_children()
            .filter_map(|spi| self.child_named(lineage.id, spi));
        let awaits_successor = |child: &ChildSa| {
            asked.contains(&child.tunnel)
                || (lineage.traits.ikeep && self.has_only_broken_twins(child, now))
        };
        match lineage.purpose() {
            _ if informs && deleted.any(awaits_successor) => true,
            // Pluto 4.10 aborts if it has a request and a response of this kind in hand at once,
            // and no Libreswan compares nonces. Only ikeep defers, so these peers do answer.
            Some(Purpose::Child(_) | Purpose::RekeyIke(_)) if creates && !lineage.traits.ikeep => {
                true
            }
            Some(Purpose::Child(ours)) => {
                let concerns_ours = |spi| {
                    self.child_named(lineage.id, spi)
                        .is_none_or(|child| child.tunnel == ours.tunnel)
                };
                rekeys_ike || (informs && contents.deleted_children().any(concerns_ours))
            }
            Some(Purpose::DeleteChildren(_)) => rekeys_ike,
            Some(Purpose::RekeyIke(_)) => {
                on_current && informs && contents.deletes_ike() && lineage.rival().is_none()
            }
            _ => false,
        }
    }
}
