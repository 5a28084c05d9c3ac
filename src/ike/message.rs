//! The payloads of a message by what they are for, and the ways of turning a request down.

use super::sa::Session;
use super::{Cause, EspMode, Evidence, Identity, Path, Time};
use crate::crypto::{Agreed, Agreement, Algorithm, Group, Kem, PrivateKey, Random};
use crate::ike::Inconsistency;
use crate::ike::context::{Context, OrReport};
use crate::ike::selectors::SelectorPayloads;
use crate::wire::{
    Auth, Cert, Delete, Header, Id, KeyShare, Notify, NotifyKind, Payload, Proposal,
};

/// RFC 7296 section 3.9.
const NONCE_LEN: std::ops::RangeInclusive<usize> = 16..=256;

#[derive(Debug, Default, Clone, PartialEq, Eq)]
pub struct Contents(pub Vec<Payload>);

macro_rules! each {
    ($contents:expr, $variant:ident) => {
        $contents.0.iter().filter_map(|payload| match payload {
            Payload::$variant(inner) => Some(inner),
            _ => None,
        })
    };
}

impl Contents {
    pub fn proposals(&self) -> Option<&[Proposal]> {
        each!(self, Sa).next().map(Vec::as_slice)
    }

    pub fn key_share(&self) -> Option<&KeyShare> {
        each!(self, Ke).next()
    }

    /// The public value, if it is of this group or this kind of ML-KEM.
    pub fn public(&self, group: impl Algorithm) -> Option<&[u8]> {
        self.key_share()
            .filter(|share| share.group == group.id())
            .map(|share| share.public.as_slice())
    }

    /// Our side of a request's key exchange, which has to be in this group.
    pub fn agree(&self, group: Group, random: &mut dyn Random) -> Result<Agreed, Refusal> {
        let peer = self
            .public(group)
            .ok_or_else(|| Refusal::use_group(group))?
            .to_vec();
        let key = PrivateKey::generate(group, random);
        Agreement { key, peer }.run().ok_or(Refusal::SYNTAX)
    }

    /// The same for an additional key exchange, whose method has been agreed before.
    pub fn encapsulate(&self, kem: Kem) -> Result<Agreed, Refusal> {
        (self.public(kem).and_then(|it| kem.encapsulate(it))).ok_or(Refusal::SYNTAX)
    }

    pub fn nonce(&self) -> Option<&[u8]> {
        each!(self, Nonce)
            .next()
            .map(Vec::as_slice)
            .filter(|nonce| NONCE_LEN.contains(&nonce.len()))
    }

    pub fn initiator_id(&self) -> Option<&Id> {
        each!(self, IdI).next()
    }

    pub fn responder_id(&self) -> Option<&Id> {
        each!(self, IdR).next()
    }

    pub fn auth(&self) -> Option<&Auth> {
        each!(self, Auth).next()
    }

    pub fn psk_auth(&self) -> Option<&[u8]> {
        let auth = self.auth().filter(|auth| auth.method == Auth::SHARED_KEY)?;
        Some(&auth.data)
    }

    /// The sender's own comes first (section 3.6).
    pub fn certificates(&self) -> impl Iterator<Item = &[u8]> {
        let x509 = each!(self, Cert).filter(|it| it.encoding == Cert::X509);
        x509.map(|it| it.data.as_slice())
    }

    /// What this IKE_AUTH message offers for `id`, whose AUTH has to cover `octets`.
    pub fn evidence(&self, id: &Id, octets: Vec<u8>) -> Option<Evidence> {
        Some(Evidence {
            id: id.clone(),
            auth: self.auth()?.clone(),
            chain: self.certificates().map(<[u8]>::to_vec).collect(),
            octets,
        })
    }

    /// `initiator`: we started this exchange.
    pub fn selectors(&self, initiator: bool) -> Option<SelectorPayloads<'_>> {
        let (first, second) = (each!(self, TsI).next()?, each!(self, TsR).next()?);
        let (local, remote) = if initiator {
            (first, second)
        } else {
            (second, first)
        };
        Some(SelectorPayloads {
            local,
            remote,
            translated: None,
        })
    }

    /// The same on an IKE SA. In transport mode across a NAT, each end names the addresses that it knows,
    /// and those of the IKE SA count instead (section 2.23.1).
    pub fn selectors_on(&self, session: &Session, initiator: bool) -> Option<SelectorPayloads<'_>> {
        let has_nat = session.detected.local_nat || session.detected.remote_nat;
        Some(SelectorPayloads {
            translated: (has_nat && !self.mode().is_tunnel()).then(|| session.path.into()),
            ..self.selectors(initiator)?
        })
    }

    /// The mode that it asks for or agrees to.
    pub fn mode(&self) -> EspMode {
        match self.notification(NotifyKind::USE_TRANSPORT_MODE) {
            Some(_) => EspMode::Transport,
            None => EspMode::Tunnel,
        }
    }

    pub fn notifications(&self, kind: NotifyKind) -> impl Iterator<Item = &Notify> {
        each!(self, Notify).filter(move |notify| notify.kind == kind)
    }

    pub fn notification(&self, kind: NotifyKind) -> Option<&Notify> {
        self.notifications(kind).next()
    }

    pub fn error(&self) -> Option<NotifyKind> {
        each!(self, Notify)
            .map(|notify| notify.kind)
            .find(|kind| kind.is_error())
    }

    /// The group that an INVALID_KE_PAYLOAD asks for.
    pub fn wanted_group(&self) -> Option<Group> {
        let data = self
            .notification(NotifyKind::INVALID_KE_PAYLOAD)?
            .data
            .as_slice();
        Group::from_id(u16::from_be_bytes(data.try_into().ok()?))
    }

    pub fn deletes(&self) -> impl Iterator<Item = &Delete> {
        each!(self, Delete)
    }

    /// Refuses a message with a critical payload that we do not know (section 2.5).
    pub fn understood(self) -> Result<Self, Refusal> {
        match self
            .0
            .iter()
            .find(|payload| payload.is_unsupported_critical())
        {
            Some(payload) => Err(Refusal(
                NotifyKind::UNSUPPORTED_CRITICAL_PAYLOAD,
                vec![payload.kind()],
            )),
            None => Ok(self),
        }
    }

    /// Logs the kinds of the payloads, and never their content.
    pub fn trace(&self, verb: &str, header: Header) {
        let name = |payload: &Payload| match payload {
            Payload::Sa(_) => "SA".into(),
            Payload::Ke(share) => format!("KE({})", share.group),
            Payload::IdI(_) => "IDi".into(),
            Payload::IdR(_) => "IDr".into(),
            Payload::Cert(_) => "CERT".into(),
            Payload::CertReq(_) => "CERTREQ".into(),
            Payload::Auth(_) => "AUTH".into(),
            Payload::Nonce(_) => "Nonce".into(),
            Payload::Notify(notify) => format!("N({})", notify.kind),
            Payload::Delete(delete) => format!("Delete({})", delete.spis.len()),
            Payload::TsI(_) => "TSi".into(),
            Payload::TsR(_) => "TSr".into(),
            other => format!("payload {}", other.kind()),
        };
        tracing::debug!(
            "{verb} {} {} {} on {}: [{}]",
            header.exchange,
            if header.response {
                "response"
            } else {
                "request"
            },
            header.id.0,
            header.initiator_spi,
            self.0.iter().map(name).collect::<Vec<String>>().join(" "),
        );
    }
}

/// Why a handler has no answer that grants the request.
pub enum NotGranted {
    Refused(Refusal),
    Inconsistent(Inconsistency),
}

impl From<Refusal> for NotGranted {
    fn from(refusal: Refusal) -> Self {
        Self::Refused(refusal)
    }
}

impl From<Inconsistency> for NotGranted {
    fn from(error: Inconsistency) -> Self {
        Self::Inconsistent(error)
    }
}

impl NotGranted {
    /// What the peer is told. After an error of ours it is asked to try again later.
    pub fn refusal(self, cx: &mut Context) -> Refusal {
        match self {
            Self::Refused(refusal) => refusal,
            Self::Inconsistent(error) => Err(error).or_report(cx).unwrap_or(Refusal::LATER),
        }
    }
}

/// An authentic request that is next in the window.
#[derive(Debug)]
pub struct Incoming {
    pub header: Header,
    pub path: Path,
    pub contents: Result<Contents, Refusal>,
    /// It came while a CREATE_CHILD_SA of ours was unanswered.
    pub crossed: bool,
    /// When it has to be answered, even if our own request is still open.
    pub answer_by: Time,
}

/// The error notification with which a request is turned down.
#[derive(Debug)]
pub struct Refusal(pub NotifyKind, pub Vec<u8>);

impl Refusal {
    pub const LATER: Self = Self::of(NotifyKind::TEMPORARY_FAILURE);
    pub const NO_PROPOSAL: Self = Self::of(NotifyKind::NO_PROPOSAL_CHOSEN);
    pub const SYNTAX: Self = Self::of(NotifyKind::INVALID_SYNTAX);

    pub const fn of(kind: NotifyKind) -> Self {
        Self(kind, Vec::new())
    }

    pub fn use_group(group: Group) -> Self {
        Self(
            NotifyKind::INVALID_KE_PAYLOAD,
            group.id().to_be_bytes().to_vec(),
        )
    }

    pub fn payloads(&self) -> Vec<Payload> {
        vec![Payload::notify(self.0, &self.1)]
    }
}

impl Cause {
    pub(super) fn refused(what: &str, kind: NotifyKind) -> Self {
        Self::Protocol {
            detail: format!("the peer refused {what} with {kind}"),
        }
    }

    pub(super) fn wrong_id(id: Option<&Id>, path: Path) -> Self {
        match id {
            Some(id) => Self::WrongId {
                sent: Identity::describe(id),
                remote: path.remote,
            },
            None => Self::AuthenticationFailed { by_peer: false },
        }
    }

    pub(super) fn nonsense(what: &str) -> Self {
        Self::Protocol {
            detail: format!("the peer's answer about {what} does not fit the request"),
        }
    }
}
