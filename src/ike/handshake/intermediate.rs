//! IKE_INTERMEDIATE, which adds ML-KEM to a new IKE SA before either end says who it is (RFC 9242, and
//! RFC 9370 section 2.2.2).

use super::Handshake;
use crate::crypto::{Algorithm, Kem, KemKey, Pair, Plaintext, Secret};
use crate::ike::context::Context;
use crate::ike::sa::{IkeSa, Phase, Received};
use crate::ike::timers::Resend;
use crate::ike::{Cause, Checked, Dropped, Path, Required};
use crate::wire::{Encrypted, Exchange, Header, Message, MessageId, Payload};

/// The ID of IKE_AUTH after one IKE_INTERMEDIATE.
const AUTH_ID: MessageId = MessageId(2);

/// The initiator's unanswered request.
pub struct Asking {
    pub handshake: Handshake,
    pub path: Path,
    pub messages: Vec<Vec<u8>>,
    pub resend: Resend,
    request: Plaintext,
    key: KemKey,
}

/// The message as AUTH covers it: in one piece, and without what encryption adds (section 3.3.2).
fn unsealed(header: Header, plaintext: Plaintext) -> Vec<u8> {
    let payloads = vec![Payload::Encrypted(Encrypted {
        first: plaintext.first,
        fragment: None,
        body: plaintext.bytes,
    })];
    Message { header, payloads }.encode()
}

impl Handshake {
    /// The key exchange that has yet to run before IKE_AUTH may.
    pub fn missing_exchange(&self) -> Option<Kem> {
        self.sa.suite.kem.filter(|_| self.intermediate.is_empty())
    }

    /// Binds the exchange into AUTH, and changes all keys. Returns the SA with the old ones.
    fn add_exchange(
        &mut self,
        request: Header,
        messages: Pair<Plaintext>,
        shared: Secret,
    ) -> IkeSa {
        let (old, nonces) = (&self.sa, self.nonces.borrowed());
        let prf = old.suite.prf;
        let digest = |sk_p: &Secret, header, plaintext| {
            prf.compute(sk_p.expose(), &[&unsealed(header, plaintext)])
        };
        self.intermediate = [
            digest(&self.sk_p.initiator, request, messages.initiator).expose(),
            digest(&self.sk_p.responder, request.reply(), messages.responder).expose(),
            &AUTH_ID.0.to_be_bytes(),
        ]
        .concat();

        let skeyseed = prf.rekeyed_skeyseed(&old.sk_d, &nonces, &[shared]);
        let (mut new, sk_p) = IkeSa::new(
            old.suite,
            old.spis.clone(),
            old.initiator,
            &skeyseed,
            &nonces,
            Phase::Authenticating,
            old.created,
        );
        new.fragmentation = old.fragmentation;
        match new.initiator {
            true => new.next_id = AUTH_ID,
            false => new.expected_id = AUTH_ID,
        }
        self.sk_p = sk_p;
        std::mem::replace(&mut self.sa, new)
    }

    /// Handles a caller's request or one fragment of it. Tells whether more fragments have to come.
    pub(super) fn answer_intermediate(
        &mut self,
        path: Path,
        header: Header,
        bytes: &[u8],
        cx: &mut Context,
    ) -> Result<bool, Dropped> {
        let kem = self.sa.suite.kem.filter(|_| header.id == MessageId(1));
        let kem = kem.ok_or(Dropped::OutOfWindow)?;
        let sa = self.earlier.as_deref_mut().unwrap_or(&mut self.sa);
        let opened = match sa.receive(header, bytes)? {
            Received::New(opened) => opened,
            Received::Partial => return Ok(true),
            Received::Repeat => {
                cx.out.send_all(path, &sa.response);
                return Ok(false);
            }
        };
        let agreed = opened.contents.and_then(|it| it.encapsulate(kem));
        let agreed = agreed.map_err(|refusal| {
            sa.respond(header, refusal.payloads(), path, cx);
            Dropped::Malformed
        })?;
        let payloads = vec![Payload::key_share(kem.id(), agreed.public)];
        let messages = Pair {
            initiator: opened.plaintext,
            responder: Plaintext::of(&payloads),
        };
        sa.respond(header, payloads, path, cx);
        self.earlier = Some(Box::new(self.add_exchange(header, messages, agreed.shared)));
        Ok(false)
    }
}

impl Asking {
    pub fn new(handshake: Handshake, kem: Kem, path: Path, cx: &mut Context) -> Checked<Self> {
        let (key, public) = kem.generate().required()?;
        let payloads = vec![Payload::key_share(kem.id(), public)];
        let header = handshake.sa.request_header(Exchange::IKE_INTERMEDIATE);
        Ok(Self {
            request: Plaintext::of(&payloads),
            messages: handshake.sa.seal(header, payloads, path, cx),
            resend: Resend::default(),
            handshake,
            path,
            key,
        })
    }

    /// Returns `None` while fragments are missing. After a success the handshake has its new keys.
    pub fn on_response(
        &mut self,
        header: Header,
        bytes: &[u8],
    ) -> Result<Option<Result<(), Cause>>, Dropped> {
        let asked = self.handshake.sa.request_header(Exchange::IKE_INTERMEDIATE);
        if header != asked.reply() {
            return Err(Dropped::OutOfWindow);
        }
        let Received::New(opened) = self.handshake.sa.receive_response(header, bytes)? else {
            return Ok(None);
        };
        let contents = opened.contents.unwrap_or_default();
        let Some(shared) = (contents.public(self.key.kem)).and_then(|it| self.key.decapsulate(it))
        else {
            return Ok(Some(Err(match contents.error() {
                Some(kind) => Cause::refused("IKE_INTERMEDIATE", kind),
                None => Cause::nonsense("IKE_INTERMEDIATE"),
            })));
        };
        let messages = Pair {
            initiator: self.request.clone(),
            responder: opened.plaintext,
        };
        self.handshake.add_exchange(asked, messages, shared);
        Ok(Some(Ok(())))
    }
}
