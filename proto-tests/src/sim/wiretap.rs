//! Reads the engines' messages, with the keys that it finds in their saved state.

use std::collections::BTreeMap;
use std::fmt;

use ikeep::crypto::{Plaintext, Protection, SaKeys};
use ikeep::ike::{Format, Path, Time};
use ikeep::wire::*;

use super::{Store, samples};

#[derive(Debug, Clone)]
pub struct Seen {
    pub at: Time,
    pub node: usize,
    pub path: Path,
    /// Without the marker.
    pub bytes: Vec<u8>,
    pub header: Header,
    pub encrypted: Option<Encrypted>,
    /// Decrypted, if the key was ever saved. Of a message's fragments, the last has them all.
    pub payloads: Vec<Payload>,
}

/// What a request is for.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Purpose {
    Init,
    Intermediate,
    Auth,
    NewChild,
    RekeyChild,
    /// A rekey of a child with a cipher that does not exist.
    CrossCheck,
    RekeyIke,
    FollowUp,
    DeleteChild,
    DeleteIke,
    Probe,
}

impl Seen {
    pub fn notifies(&self, kind: NotifyKind) -> bool {
        super::peer::notify(&self.payloads, kind).is_some()
    }

    pub fn asks(&self, purpose: Purpose) -> bool {
        self.ends_message()
            && !self.header.response
            && Purpose::of(self.header.exchange, &self.payloads) == purpose
    }

    pub fn ends_message(&self) -> bool {
        self.fragment().is_none_or(|it| it.number == it.total)
    }

    pub fn fragment(&self) -> Option<Fragment> {
        self.encrypted.as_ref()?.fragment
    }

    pub fn answers(&self, exchange: Exchange) -> bool {
        self.header.response && self.header.exchange == exchange
    }
}

impl Purpose {
    pub fn of(exchange: Exchange, payloads: &[Payload]) -> Self {
        let deleted = payloads.iter().find_map(|payload| match payload {
            Payload::Delete(delete) => Some(delete.protocol),
            _ => None,
        });
        let rekey = super::peer::notify(payloads, NotifyKind::REKEY_SA).is_some();
        let child = payloads.iter().any(|it| matches!(it, Payload::TsI(_)));
        let mut offered = super::peer::proposals(payloads)
            .iter()
            .flat_map(|it| &it.transforms);
        let impossible = offered.any(|it| it.id == u16::MAX);
        match (exchange, deleted) {
            (Exchange::IKE_SA_INIT, _) => Self::Init,
            (Exchange::IKE_INTERMEDIATE, _) => Self::Intermediate,
            (Exchange::IKE_FOLLOWUP_KE, _) => Self::FollowUp,
            (Exchange::IKE_AUTH, _) => Self::Auth,
            (Exchange::CREATE_CHILD_SA, _) if rekey && impossible => Self::CrossCheck,
            (Exchange::CREATE_CHILD_SA, _) if rekey => Self::RekeyChild,
            (Exchange::CREATE_CHILD_SA, _) if child => Self::NewChild,
            (Exchange::CREATE_CHILD_SA, _) => Self::RekeyIke,
            (_, Some(Protocol::IKE)) => Self::DeleteIke,
            (_, Some(_)) => Self::DeleteChild,
            (_, None) => Self::Probe,
        }
    }
}

/// One direction of one IKE SA.
pub(super) type Channel = (IkeSpi, IkeSpi, bool);

pub(super) fn channel(header: &Header) -> Channel {
    (
        header.initiator_spi,
        header.responder_spi,
        header.from_initiator,
    )
}

#[derive(Default)]
pub(super) struct Wiretap {
    keys: BTreeMap<Channel, (Protection, SaKeys)>,
    joiner: Joiner,
}

/// Joins the fragments of messages that come in order.
#[derive(Default)]
pub(super) struct Joiner(Vec<Plaintext>);

impl Joiner {
    pub fn add(&mut self, piece: Plaintext) -> Option<Vec<Payload>> {
        let Fragment { number, total } = piece.fragment.unwrap_or(Fragment {
            number: 1,
            total: 1,
        });
        self.0.truncate(usize::from(number) - 1);
        self.0.push(piece);
        let pieces = (number == total).then(|| std::mem::take(&mut self.0))?;
        let bytes: Vec<u8> = pieces.iter().flat_map(|it| &it.bytes).copied().collect();
        parse_payloads(pieces[0].first, &bytes).ok()
    }
}

impl Wiretap {
    pub fn keys(&self, header: &Header) -> Option<&(Protection, SaKeys)> {
        self.keys.get(&channel(header))
    }

    pub fn read(&mut self, at: Time, node: usize, path: Path, bytes: &[u8], store: &Store) -> Seen {
        let message = Message::parse(bytes).expect("what the engine sends parses");
        let (header, mut payloads) = (message.header, message.payloads);
        let encrypted = match payloads.pop_if(|last| matches!(last, Payload::Encrypted(_))) {
            Some(Payload::Encrypted(encrypted)) => Some(encrypted),
            _ => None,
        };
        if let Some(encrypted) = &encrypted {
            let open =
                |(protection, keys): &(Protection, SaKeys)| protection.open(keys, bytes, encrypted);
            // The keys of IKE_INTERMEDIATE are never saved.
            if self.keys(&header).is_none()
                && header.exchange != Exchange::IKE_INTERMEDIATE
                && let Some(keys) = candidates(store).find(|keys| open(keys).is_some())
            {
                self.keys.insert(channel(&header), keys);
            }
            if let Some(plain) = self.keys(&header).and_then(open) {
                payloads = self.joiner.add(plain).unwrap_or_default();
            }
        }
        Seen {
            at,
            node,
            path,
            bytes: bytes.to_vec(),
            header,
            encrypted,
            payloads,
        }
    }
}

/// What precedes a saved key of this length: the first of a pair has the number 0, the second 1.
fn key_prefix(format: Format, number: u8, len: usize) -> Vec<u8> {
    match (format, len as u8) {
        (Format::FIRST, len) => vec![len],
        (_, len @ ..24) => vec![number, 0x40 + len],
        (_, len) => vec![number, 0x58, len],
    }
}

/// Whatever looks like saved keys: two runs of bytes, each after its length.
fn candidates(store: &Store) -> impl Iterator<Item = (Protection, SaKeys)> {
    let records = || {
        let journals = store.0.values();
        journals.flat_map(|(format, all)| all.values().map(|it| (*format, it.expose())))
    };
    samples::protections()
        .into_iter()
        .flat_map(move |protection| {
            let (cipher, integrity) = (
                protection.cipher().key_len(),
                protection.integrity_key_len(),
            );
            records().flat_map(move |(format, record)| {
                let (first, second) = (
                    key_prefix(format, 0, cipher),
                    key_prefix(format, 1, integrity),
                );
                memchr::memchr_iter(first[first.len() - 1], record).filter_map(move |at| {
                    let (cipher, rest) = record[at + 1..].split_at_checked(cipher)?;
                    let integrity = rest.strip_prefix(&second[..])?.get(..integrity)?;
                    let (cipher, integrity) = (cipher.into(), integrity.into());
                    Some((protection, SaKeys { cipher, integrity }))
                })
            })
        })
}

pub(super) fn describe_header(header: &Header) -> String {
    let kind = if header.response {
        "response"
    } else {
        "request"
    };
    let [initiator, responder] = [header.initiator_spi, header.responder_spi].map(|it| it.0 >> 48);
    let (exchange, id) = (header.exchange, header.id.0);
    format!("{initiator:04x}/{responder:04x} {exchange} {kind} {id}")
}

impl fmt::Display for Seen {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&describe_header(&self.header))?;
        if let Some(Fragment { number, total }) = self.fragment() {
            write!(f, " ({number}/{total})")?;
        }
        if self.ends_message() && !self.header.response {
            write!(
                f,
                " {:?}",
                Purpose::of(self.header.exchange, &self.payloads)
            )?;
        }
        for payload in &self.payloads {
            match payload {
                Payload::Notify(it) if it.kind.is_error() || it.kind == NotifyKind::COOKIE => {
                    write!(f, " {}", it.kind)?;
                }
                Payload::Notify(it) if !it.spi.is_empty() => {
                    write!(f, " of 0x{}", hex::encode(&it.spi))?;
                }
                Payload::Delete(delete) => {
                    (delete.spis.iter()).try_for_each(|spi| write!(f, " D({spi})"))?;
                }
                _ => {}
            }
        }
        Ok(())
    }
}
