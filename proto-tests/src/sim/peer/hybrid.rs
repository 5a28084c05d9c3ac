//! The scripted peer's side of ML-KEM. It takes part if its suite names one.

use ikeep::crypto::*;
use ikeep::wire::*;

use super::*;

/// The notification that ties an IKE_FOLLOWUP_KE to its CREATE_CHILD_SA.
pub fn link(data: &[u8]) -> Payload {
    Payload::notify(NotifyKind::ADDITIONAL_KEY_EXCHANGE, data)
}

impl Peer {
    /// The payload with which it starts the exchange.
    pub fn kem_request(&mut self) -> Payload {
        let kem = self.suite.kem.unwrap_or(Kem::MlKem768);
        let (key, public) = kem.generate().expect("aws-lc has ML-KEM");
        self.kem_key = Some(key);
        Payload::key_share(kem.id(), public)
    }

    /// The request that follows up on this response to a CREATE_CHILD_SA, if that asks for one.
    pub fn follow_up_request(&mut self, response: &[Payload]) -> Option<Vec<Payload>> {
        let asked = notify(response, NotifyKind::ADDITIONAL_KEY_EXCHANGE)?;
        Some(vec![self.kem_request(), link(&asked.data)])
    }

    /// IKE_INTERMEDIATE as the initiator. Returns the response.
    pub fn intermediate(&mut self, world: &mut World) -> Option<Vec<Payload>> {
        let payloads = [self.kem_request()];
        self.request(world, Exchange::IKE_INTERMEDIATE, &payloads)
    }

    pub(super) fn encapsulate(&mut self, request: &[Payload]) -> Vec<Payload> {
        let kem = self.suite.kem.unwrap_or(Kem::MlKem768);
        let Some(agreed) = public(request).and_then(|it| kem.encapsulate(it)) else {
            return vec![Payload::notify(NotifyKind::INVALID_SYNTAX, &[])];
        };
        self.added = Some(agreed.shared);
        vec![Payload::key_share(kem.id(), agreed.public)]
    }

    /// Takes the secret of an exchange that has ended, and after IKE_INTERMEDIATE changes its keys.
    pub fn learn_secret(
        &mut self,
        header: Header,
        request: &[Payload],
        response: &[Payload],
    ) -> Option<()> {
        if let Some(key) = self.kem_key.take() {
            self.added = key.decapsulate(public(response)?);
        }
        let shared = (self.added).take_if(|_| header.exchange == Exchange::IKE_INTERMEDIATE)?;
        let (old, prf) = (self.session.clone()?, self.suite.prf);
        let digest = |sk_p: &Secret, header, payloads| {
            let Plaintext {
                first,
                fragment,
                bytes: body,
            } = plaintext(payloads);
            let payloads = vec![Payload::Encrypted(Encrypted {
                first,
                fragment,
                body,
            })];
            prf.compute(sk_p.expose(), &[&Message { header, payloads }.encode()])
        };
        self.intermediate = [
            digest(&old.sk_p.initiator, header, request).expose(),
            digest(&old.sk_p.responder, header.reply(), response).expose(),
            &[0, 0, 0, 2],
        ]
        .concat();
        let [first, second] =
            [&self.init.initiator, &self.init.responder].map(|it| Message::parse(it));
        let (first, second) = (first.ok()?.payloads, second.ok()?.payloads);
        let nonces = Pair::from_ours(true, nonce(&first)?, nonce(&second)?);
        let seed = prf.rekeyed_skeyseed(&old.sk_d, &nonces, &[shared]);
        self.session = Some(Session {
            next_id: old.next_id,
            ..Session::derive(self.suite, &seed, &nonces, old.spis, old.initiator)
        });
        Some(())
    }
}
