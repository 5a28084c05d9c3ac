//! Rekeying the IKE SA, in both roles (RFC 7296 sections 1.3.2, 2.8.2 and 2.25.2).

use ikeep::crypto::*;
use ikeep::wire::*;

use super::jobs::Job;
use super::window::{Asked, IkeSa, Stage};
use super::{Foreign, Quirk, Serial};
use crate::sim::peer::*;

pub(super) struct IkeRequest {
    key: PrivateKey,
    payloads: Vec<Payload>,
    /// The SA that a crossing rekey of the other end has made, and its lower nonce.
    pub rival: Option<(Serial, Vec<u8>)>,
}

fn lower_nonce(ours: &[Payload], theirs: &[Payload]) -> Vec<u8> {
    let lower = nonce(ours).min(nonce(theirs));
    lower.expect("both have a nonce").to_vec()
}

impl Foreign {
    fn ike_terms(&mut self) -> (PrivateKey, Vec<Payload>) {
        let suite = self.profile.suite();
        let key = PrivateKey::generate(suite.group, &mut self.rng);
        let payloads = vec![
            Payload::Sa(vec![ike_proposal(suite, &self.rng.bytes(8))]),
            Payload::Nonce(self.rng.bytes(32)),
            key_share(&key),
        ];
        (key, payloads)
    }

    fn derive_ike_sa(
        &mut self,
        old: Serial,
        key: &PrivateKey,
        [ours, theirs]: [&[Payload]; 2],
        initiator: bool,
    ) -> Serial {
        let old = &self.ike_sas[&old];
        let session =
            (old.session).successor(self.profile.suite(), (key, None), ours, theirs, initiator);
        let session = session.expect("the rekey's payloads are whole");
        let mut new = IkeSa::new(session, Stage::Contested, old.path, self.now);
        (new.encapsulated, new.follows) = (old.encapsulated, old.follows);
        self.add_ike_sa(new)
    }

    /// The IKE SA that has this one's children now.
    pub(super) fn heir(&self, serial: Serial) -> Serial {
        match self.ike_sas[&serial].stage {
            Stage::Replaced(by) if self.ike_sas.contains_key(&by) => self.heir(by),
            _ => serial,
        }
    }

    pub(super) fn replace_ike_sa(&mut self, old: Serial, new: Serial) {
        self.sa(old).stage = Stage::Replaced(new);
        self.sa(new).stage = Stage::Established;
        let lingering = self.lingering.iter_mut().map(|(_, child)| child);
        let children = self.children.iter_mut().chain(lingering);
        (children.filter(|it| it.ike == old)).for_each(|it| it.ike = new);
    }

    pub(super) fn ask_ike_rekey(&mut self, serial: Serial) {
        let (key, payloads) = self.ike_terms();
        let request = IkeRequest {
            key,
            payloads: payloads.clone(),
            rival: None,
        };
        self.ask(serial, Asked::RekeyIke(request), payloads);
    }

    pub(super) fn answer_ike_rekey(&mut self, serial: Serial, request: &[Payload]) -> Vec<Payload> {
        let (strict, sa) = (!self.has(Quirk::IgnoresCollisions), &self.ike_sas[&serial]);
        let busy = matches!(
            sa.asked(),
            Some(Asked::Child(_) | Asked::DeleteChild(_) | Asked::DeleteIke)
        );
        if strict && (busy || !sa.is_established()) {
            return refusal(NotifyKind::TEMPORARY_FAILURE);
        }
        let (key, mut answer) = self.ike_terms();
        let Some(choice) = choose(request, proposals(&answer)[0].clone()) else {
            return refusal(NotifyKind::NO_PROPOSAL_CHOSEN);
        };
        if let Err(refusal) = their_share(request, key.group()) {
            return vec![refusal];
        }
        answer[0] = choice;
        let new = self.derive_ike_sa(serial, &key, [&answer, request], false);
        match self.sa(serial).request.as_mut().map(|it| &mut it.asked) {
            Some(Asked::RekeyIke(ours)) if strict => {
                ours.rival = Some((new, lower_nonce(&answer, request)));
            }
            _ => self.replace_ike_sa(serial, new),
        }
        answer
    }

    pub(super) fn on_ike_rekey_response(
        &mut self,
        serial: Serial,
        request: IkeRequest,
        response: &[Payload],
    ) {
        let rival = (request.rival).filter(|(rival, _)| self.ike_sas.contains_key(rival));
        if error(response).is_some() {
            if let Some((rival, _)) = rival {
                self.replace_ike_sa(serial, rival);
            } else if !self.has(Quirk::DropsRefusedRekey) {
                let at = self.retry_time();
                self.jobs.push((at, Job::RekeyIke(serial)));
            }
            return;
        }
        let new = self.derive_ike_sa(serial, &request.key, [&request.payloads, response], true);
        let (winner, loser) = match &rival {
            Some((rival, its)) if lower_nonce(&request.payloads, response) < *its => {
                (*rival, Some(new))
            }
            _ => (new, rival.map(|(rival, _)| rival)),
        };
        self.replace_ike_sa(serial, winner);
        if let Some(loser) = loser {
            self.sa(loser).stage = Stage::Replaced(winner);
        }
        // The winner's maker deletes the old SA, and the loser's maker the loser.
        self.after_rekey(Job::DeleteIke(if winner == new { serial } else { new }));
    }
}
