//! One IKE SA: its keys, and its window of one message each way (RFC 7296 section 2.3).

use super::fragments::{self, Reassembly};
use super::{Promise, Purpose, Request};
use crate::crypto::{IkeKeys, IkeSuite, Pair, Plaintext, SaKeys, Secret};
use crate::ike::context::Context;
use crate::ike::message::{Contents, Refusal};
use crate::ike::timers::Resend;
use crate::ike::{Dropped, Path, Time, limits};
use crate::wire::{self, Exchange, Header, IkeSpi, Message, MessageId, Payload};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Phase {
    /// The peer has not proved who it is.
    Authenticating,
    Current,
    /// Made by the peer's rekey while ours is unanswered.
    Rival,
    /// Replaced or given up. `ours`: it is for us to send the Delete.
    Retiring {
        ours: bool,
        until: Time,
    },
    /// Deleted by the peer, and kept only to repeat the last response.
    Closed {
        until: Time,
    },
}

#[derive(Debug)]
pub struct IkeSa {
    pub spis: Pair<u64>,
    pub initiator: bool,
    pub suite: IkeSuite,
    pub sk_d: Secret,
    pub ours: SaKeys,
    pub theirs: SaKeys,
    pub fragmentation: bool,
    pub created: Time,
    pub phase: Phase,
    pub next_id: MessageId,
    pub request: Option<Box<Request>>,
    pub expected_id: MessageId,
    /// The exact bytes of the response to the request before `expected_id`.
    pub response: Vec<Vec<u8>>,
    /// Our last answer to a CREATE_CHILD_SA, while it awaits the peer's IKE_FOLLOWUP_KE.
    pub promise: Option<Box<Promise>>,
    pub pieces: Pieces,
}

/// The fragments that have come of the peer's next request, and of its response to ours.
#[derive(Debug, Default)]
pub struct Pieces {
    request: Reassembly,
    response: Reassembly,
}

/// An authentic message that fits the window.
pub enum Received {
    New(Opened),
    /// The last request again.
    Repeat,
    /// Nothing to do until more fragments come.
    Partial,
}

/// A whole message that has been decrypted.
pub struct Opened {
    pub plaintext: Plaintext,
    pub contents: Result<Contents, Refusal>,
}

impl IkeSa {
    /// Also returns SK_p, which only IKE_AUTH needs.
    pub fn new(
        suite: IkeSuite,
        spis: Pair<u64>,
        initiator: bool,
        skeyseed: &Secret,
        nonces: &Pair<&[u8]>,
        phase: Phase,
        now: Time,
    ) -> (Self, Pair<Secret>) {
        let IkeKeys {
            sk_d,
            traffic,
            sk_p,
        } = IkeKeys::derive(suite, skeyseed, nonces, &spis);
        let (ours, theirs) = traffic.into_ours(initiator);
        // IKE_SA_INIT took the initiator's first ID. After a rekey both ends start at zero.
        let first_id =
            |of_initiator: bool| MessageId((of_initiator && phase == Phase::Authenticating).into());
        let sa = Self {
            spis,
            initiator,
            suite,
            sk_d,
            ours,
            theirs,
            fragmentation: false,
            created: now,
            phase,
            next_id: first_id(initiator),
            request: None,
            expected_id: first_id(!initiator),
            response: Vec::new(),
            promise: None,
            pieces: Pieces::default(),
        };
        (sa, sk_p)
    }

    pub fn local_spi(&self) -> IkeSpi {
        IkeSpi(if self.initiator {
            self.spis.initiator
        } else {
            self.spis.responder
        })
    }

    /// Message IDs must not wrap (section 2.2), so the SA is rekeyed half way there.
    pub fn is_worn(&self) -> bool {
        self.next_id.max(self.expected_id).0 > u32::MAX / 2
    }

    /// Checks a message and decrypts it. The window moves only with [`Self::respond`], or when
    /// the caller takes `request`.
    pub fn receive(&mut self, header: Header, bytes: &[u8]) -> Result<Received, Dropped> {
        self.check_addressee(header)?;
        let new = match &self.request {
            _ if matches!(self.phase, Phase::Closed { .. }) => false,
            _ if !header.response => header.id == self.expected_id && header.id.0 < u32::MAX,
            Some(request) => {
                header.id == request.id && header.exchange == request.purpose.exchange()
            }
            None => false,
        };
        let repeat = !header.response && header.id.0.checked_add(1) == Some(self.expected_id.0);
        if !new && !repeat {
            return Err(Dropped::OutOfWindow);
        }
        self.open(header, bytes, repeat)
    }

    /// The same for the response to a request that was only [sealed](Self::seal).
    pub fn receive_response(&mut self, header: Header, bytes: &[u8]) -> Result<Received, Dropped> {
        self.check_addressee(header)?;
        self.open(header, bytes, false)
    }

    fn check_addressee(&self, header: Header) -> Result<(), Dropped> {
        let spis = (header.initiator_spi.0, header.responder_spi.0);
        // The flag test is what stops our own messages from being reflected at us.
        let is_ours = spis == (self.spis.initiator, self.spis.responder)
            && header.from_initiator != self.initiator;
        is_ours.then_some(()).ok_or(Dropped::UnknownSa)
    }

    fn open(&mut self, header: Header, bytes: &[u8], repeat: bool) -> Result<Received, Dropped> {
        if bytes.len() > limits::MESSAGE_BYTES {
            return Err(Dropped::OverLimit);
        }
        let mut outer = Message::parse(bytes)
            .map_err(|_| Dropped::Malformed)?
            .payloads;
        let Some(Payload::Encrypted(sealed)) = outer.pop() else {
            return Err(Dropped::NotAuthentic);
        };
        let piece = self
            .suite
            .protection
            .open(&self.theirs, bytes, &sealed)
            .ok_or(Dropped::NotAuthentic)?;
        if repeat {
            // One answer for each repeat, however many fragments it has (RFC 7383 section 2.6.1).
            let first = piece.fragment.is_none_or(|fragment| fragment.number == 1);
            return Ok(if first {
                Received::Repeat
            } else {
                Received::Partial
            });
        }
        let pieces = if header.response {
            &mut self.pieces.response
        } else {
            &mut self.pieces.request
        };
        let Some(whole) = pieces.add(piece)? else {
            return Ok(Received::Partial);
        };
        // Payloads outside the encryption are ignored, unless they forbid that.
        outer.retain(Payload::is_unsupported_critical);
        let contents = wire::parse_payloads(whole.first, &whole.bytes).map(|mut payloads| {
            payloads.append(&mut outer);
            Contents(payloads)
        });
        if let Ok(contents) = &contents {
            contents.trace("received", header);
        }
        Ok(Received::New(Opened {
            plaintext: whole,
            contents: contents
                .or(Err(Refusal::SYNTAX))
                .and_then(Contents::understood),
        }))
    }

    pub fn request_header(&self, exchange: Exchange) -> Header {
        Header {
            initiator_spi: IkeSpi(self.spis.initiator),
            responder_spi: IkeSpi(self.spis.responder),
            exchange,
            from_initiator: self.initiator,
            response: false,
            id: self.next_id,
        }
    }

    /// Fills the window. Settling sends the request once it is saved.
    pub fn ask(&mut self, purpose: Purpose, payloads: Vec<Payload>, path: Path, cx: &mut Context) {
        let Some(next_id) = self.next_id.0.checked_add(1) else {
            return;
        };
        let header = self.request_header(purpose.exchange());
        self.next_id = MessageId(next_id);
        let messages = self.seal(header, payloads, path, cx);
        self.pieces.response = Reassembly::default();
        self.request = Some(Box::new(Request {
            id: header.id,
            messages,
            purpose,
            resend: Resend::default(),
        }));
    }

    pub fn respond(
        &mut self,
        request: Header,
        payloads: Vec<Payload>,
        path: Path,
        cx: &mut Context,
    ) {
        self.response = self.seal(request.reply(), payloads, path, cx);
        self.expected_id = MessageId(request.id.0.saturating_add(1));
        self.drop_fragments();
        cx.out.send_all(path, &self.response);
    }

    /// Forgets what has come of the peer's next request.
    pub fn drop_fragments(&mut self) {
        self.pieces.request = Reassembly::default();
    }

    /// The message or its fragments, ready to send.
    pub fn seal(
        &self,
        header: Header,
        payloads: Vec<Payload>,
        path: Path,
        cx: &mut Context,
    ) -> Vec<Vec<u8>> {
        let whole = Plaintext::of(&payloads);
        Contents(payloads).trace("sending", header);
        let pieces = if self.fragmentation {
            fragments::split(whole, path)
        } else {
            vec![whole]
        };
        let protection = self.suite.protection;
        let seal = |piece| {
            protection.seal(
                &self.ours,
                &cx.ivs.next(protection, cx.random.as_mut()),
                header,
                piece,
            )
        };
        pieces.iter().filter_map(seal).collect()
    }
}
