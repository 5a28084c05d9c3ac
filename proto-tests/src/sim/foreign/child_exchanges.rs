//! Making and rekeying children, in both roles (RFC 7296 sections 1.3, 2.8.1 and 2.25.1).

use ikeep::crypto::*;
use ikeep::ike::Subnets;
use ikeep::wire::*;

use super::children::Child;
use super::jobs::Job;
use super::window::{Asked, Stage};
use super::{Foreign, Output, Quirk, Serial};
use crate::sim::excuses::Excuse;
use crate::sim::peer::*;

pub(super) struct ChildRequest {
    pub subnets: Subnets,
    spi: EspSpi,
    nonce: Vec<u8>,
    key: Option<PrivateKey>,
    replaces: Option<EspSpi>,
    /// The lower nonce of the other end's rekey of the same child, if one has crossed this.
    rival_nonce: Option<Vec<u8>>,
}

/// One end's part in a child's keys.
struct Part<'a> {
    spi: EspSpi,
    nonce: &'a [u8],
}

fn selectors(subnets: Subnets, initiator: bool) -> [Payload; 2] {
    let nets = Pair::from_ours(initiator, subnets.local, subnets.remote);
    [
        Payload::TsI(vec![selector(nets.initiator)]),
        Payload::TsR(vec![selector(nets.responder)]),
    ]
}

/// Whether a request has these subnets among its selectors. The model has a child for each pair, and
/// narrows to the first that it knows.
fn names(request: &[Payload], subnets: Subnets) -> bool {
    let (mut theirs, mut ours) = (false, false);
    for payload in request {
        match payload {
            Payload::TsI(list) => theirs = list.contains(&selector(subnets.remote)),
            Payload::TsR(list) => ours = list.contains(&selector(subnets.local)),
            _ => {}
        }
    }
    theirs && ours
}

impl Foreign {
    /// A new SPI with its proposal, and a private key if the child has a key exchange.
    fn esp_terms(&mut self, in_auth: bool) -> (EspSpi, Proposal, Option<PrivateKey>) {
        let spi = EspSpi(self.rng.within(0x1000..1 << 32) as u32);
        let group = self.profile.pfs().filter(|_| !in_auth);
        let mut proposal = esp_proposal(spi);
        proposal.transforms.extend(group.map(Group::transform));
        proposal.transforms.extend(self.profile.esn_transform());
        let key = group.map(|group| PrivateKey::generate(group, &mut self.rng));
        (spi, proposal, key)
    }

    fn derive_child(
        &self,
        ike: Serial,
        subnets: Subnets,
        [ours, theirs]: [Part<'_>; 2],
        shared: Option<Secret>,
        initiator: bool,
    ) -> Child {
        let nonces = Pair::from_ours(initiator, ours.nonce, theirs.nonce);
        let (prf, sk_d) = (self.profile.suite().prf, &self.ike_sas[&ike].session.sk_d);
        let keys = prf.child_keys(gcm(), sk_d, &nonces, shared.as_slice());
        Child {
            ike,
            subnets,
            inbound: ours.spi,
            outbound: theirs.spi,
            keys: keys.into_ours(initiator),
            usable: true,
            disowned: false,
            successor: None,
            life: (0, self.now),
        }
    }

    pub(super) fn child_request(
        &mut self,
        subnets: Subnets,
        replaces: Option<EspSpi>,
        in_auth: bool,
    ) -> (ChildRequest, Vec<Payload>) {
        let ((spi, proposal, key), nonce) = (self.esp_terms(in_auth), self.rng.bytes(32));
        let mut payloads = Vec::from_iter(replaces.map(rekey_sa));
        payloads.push(Payload::Sa(vec![proposal]));
        payloads.extend((!in_auth).then(|| Payload::Nonce(nonce.clone())));
        payloads.extend(key.as_ref().map(key_share));
        payloads.extend(selectors(subnets, true));
        let request = ChildRequest {
            subnets,
            spi,
            nonce,
            key,
            replaces,
            rival_nonce: None,
        };
        (request, payloads)
    }

    /// The child that a request asks to rekey, or why no child can be made just now.
    fn rekeyed_child(
        &self,
        ike: Serial,
        request: &[Payload],
    ) -> Result<Option<EspSpi>, NotifyKind> {
        let (sa, strict) = (&self.ike_sas[&ike], !self.has(Quirk::IgnoresCollisions));
        let ike_sa_ends = matches!(sa.asked(), Some(Asked::RekeyIke(_) | Asked::DeleteIke))
            || matches!(sa.stage, Stage::Replaced(_));
        if strict && ike_sa_ends {
            return Err(NotifyKind::TEMPORARY_FAILURE);
        }
        let Some(named) = notify(request, NotifyKind::REKEY_SA) else {
            return Ok(None);
        };
        let is_named = |it: &&Child| it.ike == ike && named.spi == it.outbound.0.to_be_bytes();
        let old = (self.children.iter().find(is_named)).ok_or(NotifyKind::CHILD_SA_NOT_FOUND)?;
        match strict && (old.successor.is_some() || self.is_deleting(old.inbound)) {
            true => Err(NotifyKind::TEMPORARY_FAILURE),
            false => Ok(Some(old.inbound)),
        }
    }

    /// `auth_nonces` are those of IKE_SA_INIT, for the first child. `excuse` is for the packets
    /// that it sends on the child before the other end has the answer.
    pub(super) fn answer_child(
        &mut self,
        ike: Serial,
        request: &[Payload],
        auth_nonces: Option<Pair<Vec<u8>>>,
        excuse: Excuse,
    ) -> Vec<Payload> {
        let replaces = match self.rekeyed_child(ike, request) {
            Ok(replaces) => replaces,
            Err(kind) => return refusal(kind),
        };
        let in_auth = auth_nonces.is_some();
        let (spi, proposal, key) = self.esp_terms(in_auth);
        let Some(choice) = choose(request, proposal) else {
            return refusal(NotifyKind::NO_PROPOSAL_CHOSEN);
        };
        let share = key.as_ref().map(|key| their_share(request, key.group()));
        let shared = match share.transpose() {
            Ok(share) => key.as_ref().zip(share).and_then(|(key, it)| key.agree(it)),
            Err(refusal) => return vec![refusal],
        };
        let outbound = esp_spi(request).expect("a proposal has an SPI");
        let is_asked = |it: &Subnets| names(request, *it);
        // A request that is carried out twice fails here, because the kernel has its SA already.
        let is_new = self.children.iter().all(|it| it.outbound != outbound);
        let Some(subnets) = (self.tunnels.keys().copied().find(is_asked)).filter(|_| is_new) else {
            return refusal(NotifyKind::TS_UNACCEPTABLE);
        };
        let nonces = auth_nonces.unwrap_or_else(|| Pair {
            initiator: nonce(request).expect("the request has a nonce").to_vec(),
            responder: self.rng.bytes(32),
        });
        let parts = [(spi, &nonces.responder), (outbound, &nonces.initiator)];
        let parts = parts.map(|(spi, nonce)| Part { spi, nonce });
        let mut child = self.derive_child(ike, subnets, parts, shared, false);
        child.usable = replaces.is_none() || self.has(Quirk::SendsBeforeAnswering);
        if child.usable {
            self.out.push(Output::Excuse(outbound, excuse));
        }
        self.add_child(child);
        if let Some(old) = replaces.and_then(|old| self.child(old)) {
            old.successor = Some(spi);
        }
        if let Some(Asked::Child(ours)) = self.sa(ike).request.as_mut().map(|it| &mut it.asked)
            && replaces.is_some_and(|old| ours.replaces == Some(old))
        {
            ours.rival_nonce = Some((&nonces.initiator).min(&nonces.responder).clone());
        }

        let mut answer = vec![choice];
        answer.extend((!in_auth).then_some(Payload::Nonce(nonces.responder)));
        answer.extend(key.as_ref().map(key_share));
        answer.extend(selectors(subnets, false));
        answer
    }

    pub(super) fn on_child_response(
        &mut self,
        ike: Serial,
        request: ChildRequest,
        response: &[Payload],
        auth_nonces: Option<Pair<Vec<u8>>>,
    ) {
        if let Some(kind) = error(response) {
            return self.on_child_refused(&request, kind);
        }
        let kinds = || proposals(response)[0].transforms.iter().map(|it| it.kind);
        let has_esn = kinds().any(|kind| kind == TransformKind::ESN);
        let offered = self.profile.esn_transform().is_some();
        assert_eq!(has_esn, offered, "the answer must mirror the offer's ESN");
        let nonces = auth_nonces.unwrap_or_else(|| Pair {
            initiator: request.nonce.clone(),
            responder: nonce(response).expect("the answer has a nonce").to_vec(),
        });
        let shared = (request.key.as_ref()).and_then(|key| key.agree(public(response)?));
        let outbound = esp_spi(response).expect("a proposal has an SPI");
        let parts = [
            (request.spi, &nonces.initiator),
            (outbound, &nonces.responder),
        ];
        let parts = parts.map(|(spi, nonce)| Part { spi, nonce });
        let mut child = self.derive_child(ike, request.subnets, parts, shared, true);
        // Its children have moved if the other end has rekeyed the IKE SA meanwhile.
        child.ike = self.heir(ike);

        let lowest = (&nonces.initiator).min(&nonces.responder);
        let lost = !self.has(Quirk::IgnoresCollisions)
            && request.rival_nonce.is_some_and(|rival| *lowest < rival);
        let unwanted = lost || !self.tunnels.contains_key(&request.subnets);
        child.usable = !unwanted;
        self.add_child(child);
        if unwanted {
            self.jobs.push((self.now, Job::DeleteChild(request.spi)));
        } else if let Some(old) = request.replaces.and_then(|old| self.child(old)) {
            old.successor = Some(request.spi);
            let job = Job::DeleteChild(old.inbound);
            self.after_rekey(job);
        }
    }

    fn on_child_refused(&mut self, request: &ChildRequest, kind: NotifyKind) {
        let Some(old) = request.replaces else {
            let again = (!self.has(Quirk::WaitsForTraffic)).then(|| self.retry_time());
            if let Some(tunnel) = self.tunnels.get_mut(&request.subnets) {
                tunnel.create_at = again;
            }
            return;
        };
        if self.has(Quirk::DropsRefusedRekey) {
            self.log("drops its rekey");
        } else if kind != NotifyKind::CHILD_SA_NOT_FOUND {
            let at = self.retry_time();
            self.jobs.push((at, Job::RekeyChild(old)));
        } else if self.child(old).is_some_and(|it| it.successor.is_none()) {
            self.remove_child(old, None);
        }
    }
}
