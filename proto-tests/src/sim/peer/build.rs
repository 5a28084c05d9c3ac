//! Payloads to send, and the parts of those that came.

use ikeep::crypto::{Algorithm, Cipher, Group, IkeSuite, Plaintext, PrivateKey, Protection};
use ikeep::wire::*;
use ipnet::IpNet;

pub fn gcm() -> Protection {
    Protection::new(Cipher::Aes256Gcm, None).expect("GCM needs no integrity algorithm")
}

pub fn plaintext(payloads: &[Payload]) -> Plaintext {
    let mut bytes = Vec::new();
    Plaintext {
        first: encode_payloads(payloads, &mut bytes),
        fragment: None,
        bytes,
    }
}

fn transforms(protection: Protection) -> Vec<Transform> {
    let integrity = protection.integrity().map(Algorithm::transform);
    [protection.cipher().transform()]
        .into_iter()
        .chain(integrity)
        .collect()
}

pub fn ike_proposal(suite: IkeSuite, spi: &[u8]) -> Proposal {
    let mut transforms = transforms(suite.protection);
    transforms.extend([suite.prf.transform(), suite.group.transform()]);
    transforms.extend(suite.kem.map(Algorithm::transform));
    Proposal {
        number: 1,
        protocol: Protocol::IKE,
        spi: spi.to_vec(),
        transforms,
    }
}

/// AES-GCM, with no group and no ESN transform.
pub fn esp_proposal(spi: EspSpi) -> Proposal {
    Proposal {
        number: 1,
        protocol: Protocol::ESP,
        spi: spi.0.to_be_bytes().to_vec(),
        transforms: transforms(gcm()),
    }
}

/// Answers with `wanted`, under the number of the first proposal in `request` that allows it.
pub fn choose(request: &[Payload], wanted: Proposal) -> Option<Payload> {
    let fits = |offer: &&Proposal| {
        let has_kind = |it: &Transform| wanted.transforms.iter().any(|ours| ours.kind == it.kind);
        wanted
            .transforms
            .iter()
            .all(|it| offer.transforms.contains(it))
            && offer.transforms.iter().all(has_kind)
    };
    let number = proposals(request).iter().find(fits)?.number;
    Some(Payload::Sa(vec![Proposal { number, ..wanted }]))
}

pub fn key_share(key: &PrivateKey) -> Payload {
    Payload::Ke(KeyShare {
        group: key.group().id(),
        public: key.public().expect("a generated key is valid"),
    })
}

/// The public value in `request`, or the refusal that asks for one of this group.
pub fn their_share(request: &[Payload], group: Group) -> Result<&[u8], Payload> {
    let fitting = request.iter().find_map(|payload| match payload {
        Payload::Ke(share) if share.group == group.id() => Some(share.public.as_slice()),
        _ => None,
    });
    let wanted = group.id().to_be_bytes();
    fitting.ok_or_else(|| Payload::notify(NotifyKind::INVALID_KE_PAYLOAD, &wanted))
}

pub fn refusal(kind: NotifyKind) -> Vec<Payload> {
    vec![Payload::notify(kind, &[])]
}

pub fn selector(net: IpNet) -> TrafficSelector {
    TrafficSelector::Range {
        protocol: 0,
        ports: 0..=u16::MAX,
        addresses: net.network()..=net.broadcast(),
    }
}

pub fn rekey_sa(spi: EspSpi) -> Payload {
    Payload::Notify(Notify {
        kind: NotifyKind::REKEY_SA,
        protocol: Protocol::ESP,
        spi: spi.0.to_be_bytes().to_vec(),
        data: Vec::new(),
    })
}

/// With no SPI, the Delete of the IKE SA.
pub fn delete(spis: &[EspSpi]) -> Payload {
    Payload::Delete(Delete {
        protocol: if spis.is_empty() {
            Protocol::IKE
        } else {
            Protocol::ESP
        },
        spis: spis.to_vec(),
    })
}

/// Puts `payload` in the place of the one of its type.
pub fn replace(payloads: &mut Vec<Payload>, payload: Payload) {
    match payloads.iter_mut().find(|it| it.kind() == payload.kind()) {
        Some(slot) => *slot = payload,
        None => payloads.push(payload),
    }
}

macro_rules! first {
    ($payloads:expr, $pattern:pat $(if $guard:expr)? => $value:expr) => {
        $payloads.iter().find_map(|payload| match payload {
            $pattern $(if $guard)? => Some($value),
            _ => None,
        })
    };
}

pub fn notify(payloads: &[Payload], kind: NotifyKind) -> Option<&Notify> {
    first!(payloads, Payload::Notify(it) if it.kind == kind => it)
}

pub fn error(payloads: &[Payload]) -> Option<NotifyKind> {
    first!(payloads, Payload::Notify(it) if it.kind.is_error() => it.kind)
}

pub fn proposals(payloads: &[Payload]) -> &[Proposal] {
    first!(payloads, Payload::Sa(it) => it.as_slice()).unwrap_or_default()
}

pub fn nonce(payloads: &[Payload]) -> Option<&[u8]> {
    first!(payloads, Payload::Nonce(it) => it.as_slice())
}

pub fn public(payloads: &[Payload]) -> Option<&[u8]> {
    first!(payloads, Payload::Ke(it) => it.public.as_slice())
}

pub fn deleted(payloads: &[Payload]) -> &[EspSpi] {
    first!(payloads, Payload::Delete(it) => it.spis.as_slice()).unwrap_or_default()
}

pub fn esp_spi(payloads: &[Payload]) -> Option<EspSpi> {
    let spi = proposals(payloads).first()?.spi.as_slice().try_into();
    spi.ok().map(u32::from_be_bytes).map(EspSpi)
}

pub(super) fn ike_spi(payloads: &[Payload]) -> Option<u64> {
    let spi = proposals(payloads).first()?.spi.as_slice().try_into();
    spi.ok().map(u64::from_be_bytes)
}
