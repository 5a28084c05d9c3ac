//! Proposals in Libreswan's spelling, such as `aes_gcm256-sha2_512+sha2_256;dh19,aes256-sha2_256`.
//!
//! Lists such as a system's crypto policy name weak algorithms beside good ones. Those are left out, and
//! so is a proposal that has no other of their kind.

use crate::config::values::quoted;
use crate::crypto::{Algorithm, Cipher, Group, Integrity, Prf};
use crate::ike::{EspProposal, IkeProposal, default_protections};

/// A word comes without its underscores. For an algorithm that ikeep lacks, the list is empty.
fn ciphers(word: &str) -> Option<&'static [Cipher]> {
    use Cipher::*;
    let sized = |stems: &[&str], [long, short]: &'static [Cipher; 2], both: &'static [Cipher]| {
        let size = stems
            .iter()
            .filter_map(|stem| word.strip_prefix(stem))
            .min_by_key(|it| it.len())?;
        match size {
            "" => Some(both),
            "256" => Some(std::slice::from_ref(long)),
            "128" => Some(std::slice::from_ref(short)),
            "192" => Some(&[][..]),
            _ => None,
        }
    };
    const GCM: [Cipher; 2] = [Aes256Gcm, Aes128Gcm];
    const CBC: [Cipher; 2] = [Aes256Cbc, Aes128Cbc];
    let lacking = [
        "3des", "aesctr", "aesccm", "aesgcma", "aesgcmb", "aesgcm8", "aesgcm12", "camellia", "null",
    ];
    (sized(&["aesgcm", "aesgcmc", "aesgcm16"], &GCM, &GCM))
        .or_else(|| sized(&["aes", "aescbc"], &CBC, &CBC))
        .or((word == "chacha20poly1305").then_some(&[ChaCha20Poly1305]))
        .or(lacking.iter().any(|it| word.starts_with(it)).then_some(&[]))
}

fn hashes(word: &str) -> Option<&'static [Integrity]> {
    Some(match word.trim_start_matches("hmac") {
        "sha2" | "sha256" | "sha2256" | "sha2256128" => &[Integrity::Sha256],
        "sha384" | "sha2384" | "sha2384192" => &[Integrity::Sha384],
        "sha512" | "sha2512" | "sha2512256" => &[Integrity::Sha512],
        "sha" | "sha1" | "sha196" | "md5" | "aesxcbc" | "aescmac" => &[],
        _ => return None,
    })
}

fn groups(word: &str) -> Option<Vec<Group>> {
    let by_number = word
        .strip_prefix("dh")
        .and_then(|it| it.parse().ok())
        .map(Group::from_id);
    let lacking = ["modp1024", "modp1536", "modp6144", "modp8192"].contains(&word);
    let by_name = Group::from_name(word).map(Some).or(lacking.then_some(None));
    by_number.or(by_name).map(Vec::from_iter)
}

/// `None` stands for a kind of algorithm that the proposal does not mention.
#[derive(Default)]
struct Words {
    ciphers: Vec<Cipher>,
    hashes: Option<Vec<Integrity>>,
    groups: Option<Vec<Group>>,
}

impl Words {
    fn parse(text: &str) -> Result<Self, String> {
        let (mut words, lower) = (Self::default(), text.to_ascii_lowercase().replace('_', ""));
        let (first, rest) = lower.split_once(['-', ';']).unwrap_or((&lower, ""));
        let unknown = |word| format!("ikeep knows no algorithm {}", quoted(word));
        for word in first.split('+') {
            words
                .ciphers
                .extend(ciphers(word).ok_or_else(|| unknown(word))?);
        }
        for word in rest
            .split(['-', ';', '+'])
            .filter(|it| !["", "none", "null"].contains(it))
        {
            match (hashes(word), groups(word)) {
                (Some(found), _) => words.hashes.get_or_insert_default().extend(found),
                (_, Some(found)) => words.groups.get_or_insert_default().extend(found),
                _ => return Err(unknown(word)),
            }
        }
        Ok(words)
    }

    /// What is left of it, with CBC apart from the other ciphers.
    fn protections(&self) -> impl Iterator<Item = (Vec<Cipher>, Vec<Integrity>)> + use<> {
        let (aead, cbc): (Vec<Cipher>, Vec<Cipher>) =
            self.ciphers.iter().partition(|it| it.is_aead());
        let hashes = self.hashes.clone().unwrap_or(Integrity::ALL.into());
        let is_whole = !hashes.is_empty() && self.groups.as_ref().is_none_or(|it| !it.is_empty());
        [(aead, Vec::new()), (cbc, hashes)]
            .into_iter()
            .filter(move |(ciphers, _)| is_whole && !ciphers.is_empty())
    }

    fn groups(&self) -> Vec<Group> {
        self.groups.clone().unwrap_or(Group::ALL.into())
    }
}

fn each<T>(
    text: &str,
    make: impl Fn(&Words, (Vec<Cipher>, Vec<Integrity>)) -> T,
) -> Result<Vec<T>, String> {
    const MAX_BYTES: usize = 2048;
    if text.len() > MAX_BYTES {
        return Err("the list is longer than 2,048 bytes".into());
    }
    let mut all = Vec::new();
    for proposal in text.trim_end_matches('!').split(',').map(str::trim) {
        let words = Words::parse(proposal)?;
        all.extend(words.protections().map(|it| make(&words, it)));
    }
    match all.is_empty() {
        true => Err(format!(
            "ikeep has no suite of {}; it refuses SHA-1, 3DES and groups below 14",
            quoted(text)
        )),
        false => Ok(all),
    }
}

pub(super) fn ike(text: &str) -> Result<Vec<IkeProposal>, String> {
    each(text, |words, (ciphers, integrities)| IkeProposal {
        ciphers,
        integrities,
        prfs: (words.hashes.as_ref()).map_or(Prf::ALL.into(), |all| {
            all.iter().map(|it| it.prf()).collect()
        }),
        groups: words.groups(),
        kems: Vec::new(),
    })
}

/// What `pfs` and `esn` say of all proposals for ESP.
pub(super) struct ChildChoices {
    pub pfs: bool,
    pub esn: Vec<bool>,
}

impl ChildChoices {
    /// Without `pfs` a group is still offered, and the peer may leave it out.
    fn proposal(
        &self,
        (ciphers, integrities): (Vec<Cipher>, Vec<Integrity>),
        groups: Vec<Group>,
    ) -> EspProposal {
        EspProposal {
            ciphers,
            integrities,
            groups: groups
                .into_iter()
                .map(Some)
                .chain((!self.pfs).then_some(None))
                .collect(),
            kems: Vec::new(),
            esn: self.esn.clone(),
        }
    }

    pub fn esp(&self, text: &str) -> Result<Vec<EspProposal>, String> {
        each(text, |words, protection| {
            self.proposal(protection, words.groups())
        })
    }

    pub fn defaults(&self) -> Vec<EspProposal> {
        default_protections()
            .map(|it| self.proposal(it, Group::ALL.into()))
            .into()
    }
}
