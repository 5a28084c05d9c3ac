//! The two ends' IDs, and how they are proved.

use std::sync::Arc;

use super::Refusal;
use super::ends::Ends;
use super::settings::Draft;
use crate::config::Error;
use crate::config::nss::{Database, Issuer, Wanted};
use crate::config::values::quoted;
use crate::ike::{Identity, PeerKey};
use crate::pki::{self, Credentials};

/// The words of `authby` for signatures. ikeep takes any of them to allow all that it has.
const SIGNATURES: [&str; 13] = [
    "rsasig",
    "rsa",
    "rsa-sha2",
    "rsa-sha2_256",
    "rsa-sha2_384",
    "rsa-sha2_512",
    "ecdsa",
    "ecdsa-sha2",
    "ecdsa-sha2_256",
    "ecdsa-sha2_384",
    "ecdsa-sha2_512",
    "eddsa",
    "digsig",
];

enum Id {
    Unset,
    FromCertificate,
    Given(Identity),
}

fn id(text: &str) -> Result<Id, String> {
    match text.eq_ignore_ascii_case("%fromcert") {
        true => Ok(Id::FromCertificate),
        false => text
            .parse()
            .map(Id::Given)
            .map_err(|error| format!("{error}")),
    }
}

/// Whether it asks for signatures, and not for a pre-shared key.
fn signs(text: &str) -> Result<bool, String> {
    let lower = text.to_ascii_lowercase();
    let words = || lower.split([',', '|']).map(str::trim);
    match lower.as_str() {
        "secret" | "psk" => Ok(false),
        _ if words().all(|it| SIGNATURES.contains(&it) || it == "rsa-sha1")
            && lower != "rsa-sha1" =>
        {
            Ok(true)
        }
        _ => Err(format!(
            "{} is not supported; ikeep has secret, or else rsasig and ecdsa",
            quoted(text)
        )),
    }
}

fn issuer(text: &str) -> Result<Issuer, String> {
    match text.to_ascii_lowercase().as_str() {
        "%same" => Ok(Issuer::Same),
        "%any" => Ok(Issuer::Any),
        _ => (pki::name::parse(text).map(Issuer::Named))
            .ok_or_else(|| "expected %same, %any or a distinguished name".into()),
    }
}

fn method(draft: &mut Draft<'_>) -> Result<bool, Error> {
    let both = draft.take("authby", signs)?;
    let mut of = |key| Ok::<_, Error>(draft.take(key, signs)?.or(both).unwrap_or(true));
    match (of("leftauth")?, of("rightauth")?) {
        (left, right) if left == right => Ok(left),
        _ => Err(draft.error(
            "leftauth",
            "both ends must use a pre-shared key, or both certificates",
        )),
    }
}

/// The credentials are `None` for a pre-shared key, which is looked up in the secrets when it is needed.
pub(super) fn read(
    draft: &mut Draft<'_>,
    ends: &Ends,
    nss: &mut Database,
) -> Result<(PeerKey, Option<Arc<Credentials>>), Refusal> {
    let key = |what| ends.sides.map(|side| format!("{side}{what}"));
    let ([own_id, peer_id], [own_cert, peer_cert], [own_ca, peer_ca]) =
        (key("id"), key("cert"), key("ca"));
    let ours = draft.take(&own_id, id)?.unwrap_or(Id::Unset);
    let theirs = draft.take(&peer_id, id)?.unwrap_or(Id::Unset);
    let text = |it: &str| Ok(String::from(it));
    let (own, peer) = (draft.take(&own_cert, text)?, draft.take(&peer_cert, text)?);
    let issuer = match (
        draft.take(&peer_ca, issuer)?,
        draft.take(&own_ca, issuer)?,
        &theirs,
    ) {
        (Some(Issuer::Same), Some(named @ Issuer::Named(_)), _) => named,
        (Some(issuer), ..) => issuer,
        // With no name to check, any CA of the node would let in a stranger, such as one of OVN's nodes.
        (None, _, Id::FromCertificate) => Issuer::Same,
        (None, ..) => Issuer::Any,
    };
    let credentials = match (method(draft)?, own) {
        (false, _) => None,
        (true, None) => {
            let why = "it is required without `authby=secret`, since ikeep has no raw public keys";
            return Err(draft.error(&own_cert, why).into());
        }
        (true, Some(own)) => Some(nss.credentials(&Wanted { own, peer, issuer }).map_err(
            |it| Refusal {
                error: draft.error(&own_cert, it.message),
                withdraws: it.withdraws,
            },
        )?),
    };
    let own = credentials.as_ref().map(|it| &it.own.certificate);
    let local_id = match (ours, own) {
        (Id::Given(id), Some(own)) => {
            id.check_in(own)
                .map_err(|flaw| draft.error(&own_id, format!("the certificate {flaw}")))?;
            Some(id)
        }
        (Id::Given(id), None) => Some(id),
        (_, Some(own)) => Identity::all_in(own).next(),
        (Id::Unset, None) => None,
        (Id::FromCertificate, None) => {
            return Err(draft.error(&own_id, "%fromcert needs certificates").into());
        }
    };
    if own.is_some() && local_id.as_ref().is_none_or(Identity::is_pattern) {
        return Err(draft
            .error(&own_id, "this end needs one name of its certificate")
            .into());
    }
    let pinned = credentials
        .iter()
        .flat_map(|it| it.trust.pinned())
        .flat_map(Identity::all_in)
        .next();
    let remote_id = match (theirs, pinned, ends.remote.address()) {
        (Id::Given(id), ..) | (_, Some(id), _) => id,
        (Id::FromCertificate, ..) if own.is_some() => Identity::anyone(),
        (Id::Unset, _, Some(address)) => Identity::Address(address),
        _ => {
            return Err(draft
                .error(&peer_id, "the peer's ID has to be given, such as @name")
                .into());
        }
    };
    let (local, remote) = (ends.local, ends.remote.clone());
    Ok((
        PeerKey {
            remote_id,
            local_id,
            local,
            remote,
        },
        credentials,
    ))
}
