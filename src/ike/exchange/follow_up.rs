//! IKE_FOLLOWUP_KE, which adds ML-KEM to a CREATE_CHILD_SA (RFC 9370 section 2.2.4).
//!
//! The two exchanges count as one that takes longer. Each end keeps the other's first message, and hands
//! it to the usual handler once the second secret is known. So a crash between them leaves no half-made SA.

use crate::crypto::{Algorithm, Group, Kem, Pair, Secret};
use crate::ike::context::Context;
use crate::ike::message::{Contents, NotGranted, Refusal};
use crate::ike::peer::Peer;
use crate::ike::sa::{FollowUp, Phase, Promise, Purpose, SessionId};
use crate::ike::{Checked, Required};
use crate::wire::{IkeSpi, NotifyKind, Payload};

const NO_STATE: Refusal = Refusal::of(NotifyKind::STATE_NOT_FOUND);

/// The exchange in which a request for an SA is being answered.
pub(super) enum Round<'a> {
    /// With the nonces of IKE_SA_INIT.
    Auth(Pair<&'a [u8]>),
    Create,
    /// With what was answered before, and the secret that this exchange adds.
    FollowUp(&'a Promise, Secret),
}

/// The responder's nonce and key exchanges.
pub(super) struct OurPart<'a> {
    their_nonce: &'a [u8],
    nonce: Vec<u8>,
    key_share: Option<Payload>,
    pub shared: Vec<Secret>,
}

impl Round<'_> {
    /// Our SPI for the new SA, if the peer has been told one.
    pub fn promised_spi<const LEN: usize>(&self) -> Option<[u8; LEN]> {
        let Self::FollowUp(promise, _) = self else {
            return None;
        };
        promise.answer.proposals()?.first()?.spi[..].try_into().ok()
    }

    /// The key exchange that has to run before the SA of this `answer` can be made. If it has run, the
    /// answer must be the one that the peer got, which a reload meanwhile may have changed.
    pub fn must_follow_up(
        &self,
        kem: Option<Kem>,
        answer: &[Payload],
    ) -> Result<Option<Kem>, Refusal> {
        match self {
            Self::FollowUp(promise, _) => {
                (promise.answer.0 == answer).then_some(None).ok_or(NO_STATE)
            }
            Self::Auth(_) | Self::Create => Ok(kem),
        }
    }
}

impl<'a> OurPart<'a> {
    pub fn new(
        round: &Round<'_>,
        request: &'a Contents,
        group: Option<Group>,
        cx: &mut Context,
    ) -> Result<Self, Refusal> {
        let their_nonce = request.nonce().ok_or(Refusal::SYNTAX)?;
        let (nonce, key_share, shared) = match (round, group) {
            (Round::FollowUp(promise, added), _) => (
                promise.answer.nonce().ok_or(NO_STATE)?.to_vec(),
                promise.answer.key_share().cloned().map(Payload::Ke),
                vec![promise.shared.clone(), added.clone()],
            ),
            (_, Some(group)) => {
                let (nonce, agreed) = (cx.nonce(), request.agree(group, cx.random.as_mut())?);
                (
                    nonce,
                    Some(Payload::key_share(group.id(), agreed.public)),
                    vec![agreed.shared],
                )
            }
            (_, None) => (cx.nonce(), None, Vec::new()),
        };
        Ok(Self {
            their_nonce,
            nonce,
            key_share,
            shared,
        })
    }

    pub fn nonces(&self) -> Pair<&[u8]> {
        Pair {
            initiator: self.their_nonce,
            responder: &self.nonce,
        }
    }

    pub fn payloads(&self) -> impl Iterator<Item = Payload> {
        [Payload::Nonce(self.nonce.clone())]
            .into_iter()
            .chain(self.key_share.clone())
    }
}

impl FollowUp {
    /// Returns the first response with the second secret, or else this response, for its error.
    pub(super) fn conclude(&self, response: Contents) -> (Contents, Option<Secret>) {
        match (response.public(self.key.kem)).and_then(|it| self.key.decapsulate(it)) {
            Some(added) => (self.response.clone(), Some(added)),
            None => (response, None),
        }
    }
}

impl Contents {
    /// The additional key exchange that a response has chosen, and the link to quote in it.
    fn asks_to_follow_up(&self) -> Option<(Kem, &[u8])> {
        let transforms = &self.proposals()?.first()?.transforms;
        let link = self.notification(NotifyKind::ADDITIONAL_KEY_EXCHANGE)?;
        Some((transforms.iter().find_map(Kem::from_transform)?, &link.data))
    }
}

impl Peer {
    /// Keeps our answer to a CREATE_CHILD_SA, and returns it with the link that asks for a follow-up.
    pub(super) fn promise(
        &mut self,
        id: SessionId,
        request: &Contents,
        answer: Vec<Payload>,
        kem: Kem,
        mut shared: Vec<Secret>,
        cx: &Context,
    ) -> Result<Vec<Payload>, NotGranted> {
        let answer = Contents(answer);
        let link = Payload::notify(
            NotifyKind::ADDITIONAL_KEY_EXCHANGE,
            answer.nonce().required()?,
        );
        let payloads = answer.0.iter().cloned().chain([link]).collect();
        self.sessions.edit(id)?.current_mut()?.promise = Some(Box::new(Promise {
            request: request.clone(),
            answer,
            kem,
            shared: shared.pop().required()?,
            since: cx.now,
        }));
        Ok(payloads)
    }

    pub(super) fn answer_follow_up(
        &mut self,
        id: SessionId,
        promise: Option<Box<Promise>>,
        contents: &Contents,
        cx: &mut Context,
    ) -> Result<Vec<Payload>, NotGranted> {
        let link = contents.notification(NotifyKind::ADDITIONAL_KEY_EXCHANGE);
        let link = link.map(|it| it.data.as_slice());
        let promise = promise
            .filter(|it| it.answer.nonce() == link)
            .ok_or(NO_STATE)?;
        let agreed = contents.encapsulate(promise.kem)?;
        let round = Round::FollowUp(&promise, agreed.shared);
        // Whatever now stands in the way, the peer finds it out by starting again.
        match self.answer_create(id, &promise.request, round, cx) {
            Ok(_) => Ok(vec![Payload::key_share(promise.kem.id(), agreed.public)]),
            Err(NotGranted::Refused(_)) => Err(NO_STATE.into()),
            Err(error) => Err(error),
        }
    }

    /// Goes on to IKE_FOLLOWUP_KE if the response calls for it, or drops a rekey that has lost to the
    /// peer's. Otherwise it gives the request back, for the response to be handled.
    pub(super) fn follow_up_if_chosen(
        &mut self,
        id: SessionId,
        on: IkeSpi,
        mut purpose: Purpose,
        response: &Contents,
        cx: &mut Context,
    ) -> Checked<Option<Purpose>> {
        let session = self.sessions.edit(id)?;
        let (path, rival) = (session.path, session.rival());
        let sa = session.sa_mut(on)?;
        let goes_on = sa.phase == Phase::Current && purpose.follow_up().is_none();
        let Some(((kem, link), responder)) = response
            .asks_to_follow_up()
            .zip(response.nonce())
            .filter(|_| goes_on)
        else {
            return Ok(Some(purpose));
        };
        // `lost` is set only if the two ends' rekeys have crossed.
        let (lost, follow_up) = match &mut purpose {
            Purpose::Child(it) => {
                let nonces = Pair {
                    initiator: &it.nonce[..],
                    responder,
                };
                (
                    it.rival.as_ref().map(|it| it.beats(&nonces)),
                    &mut it.follow_up,
                )
            }
            Purpose::RekeyIke(it) => {
                let nonces = Pair {
                    initiator: &it.nonce[..],
                    responder,
                };
                (
                    it.rival.as_ref().map(|it| it.beats(&nonces)),
                    &mut it.follow_up,
                )
            }
            _ => return Ok(Some(purpose)),
        };
        if lost == Some(true) {
            if let Some(request) = purpose.child() {
                self.agenda.unsettle(request.scope.tunnel);
            } else if let Some(rival) = rival {
                self.promote(id, rival, cx)?;
            }
            return Ok(None);
        }
        // The peer drops a rekey that has lost.
        sa.promise.take_if(|_| lost.is_some());
        let (key, public) = kem.generate().required()?;
        *follow_up = Some(Box::new(FollowUp {
            response: response.clone(),
            key,
        }));
        let payloads = vec![
            Payload::key_share(kem.id(), public),
            Payload::notify(NotifyKind::ADDITIONAL_KEY_EXCHANGE, link),
        ];
        sa.ask(purpose, payloads, path, cx);
        if let Some(request) = self.sessions.row(id)?.purpose().and_then(Purpose::child) {
            self.hold_overtakers(request, cx);
        }
        Ok(None)
    }
}
