//! Proposals in strongSwan's spelling, such as `aes256gcm16-prfsha512-ecp256`.

use crate::config::values::hint;
use crate::crypto::{Algorithm, Cipher, Group, Integrity, Kem, Prf};
use crate::ike::{EspProposal, IkeProposal};

const ALIASES: [(&str, &str); 10] = [
    ("aes256gcm", "aes256gcm16"),
    ("aes128gcm", "aes128gcm16"),
    ("aes256gcm128", "aes256gcm16"),
    ("aes128gcm128", "aes128gcm16"),
    ("sha2_256", "sha256"),
    ("sha2_384", "sha384"),
    ("sha2_512", "sha512"),
    ("chacha20_poly1305", "chacha20poly1305"),
    ("x25519", "curve25519"),
    ("modpnone", "none"),
];

/// Libreswan's and OpenIKED's spellings, without `hmac` and underscores. They are suggested and not
/// accepted, because some stand for several algorithms there.
const OTHER_SPELLINGS: [(&str, &[&str]); 16] = [
    (
        "aes256gcm16",
        &[
            "aesgcm",
            "aesgcm256",
            "aesgcmc",
            "aesgcmc256",
            "aesgcm16",
            "aesgcm16256",
        ],
    ),
    ("aes128gcm16", &["aesgcm128", "aesgcmc128", "aesgcm16128"]),
    ("aes256", &["aes", "aescbc", "aescbc256", "aes256cbc"]),
    ("aes128", &["aescbc128", "aes128cbc"]),
    ("sha256", &["sha2", "sha2256", "sha2256128"]),
    ("sha384", &["sha2384", "sha2384192"]),
    ("sha512", &["sha2512", "sha2512256"]),
    ("modp2048", &["dh14"]),
    ("modp3072", &["dh15"]),
    ("modp4096", &["dh16"]),
    ("ecp256", &["dh19"]),
    ("ecp384", &["dh20"]),
    ("ecp521", &["dh21"]),
    ("curve25519", &["dh31"]),
    ("ke1_mlkem768", &["mlkem768", "addke1=mlkem768"]),
    ("ke1_mlkem1024", &["mlkem1024", "addke1=mlkem1024"]),
];

#[derive(Default)]
struct Words {
    ciphers: Vec<Cipher>,
    integrities: Vec<Integrity>,
    prfs: Vec<Prf>,
    groups: Vec<Option<Group>>,
    kems: Vec<Option<Kem>>,
    esn: Vec<bool>,
}

pub(super) fn ike(text: &str) -> Result<IkeProposal, String> {
    let mut words = Words::parse(text)?;
    if !words.esn.is_empty() || words.groups.contains(&None) {
        return Err("`esn`, `noesn` and `none` belong in an ESP proposal".into());
    }
    if words.prfs.is_empty() {
        // The hash names the PRF too, and beside GCM it names only that.
        words.prfs = words.integrities.iter().map(|hash| hash.prf()).collect();
        if words.is_aead() {
            words.integrities.clear();
        }
    }
    Ok(IkeProposal {
        integrities: words.integrities()?,
        ciphers: words.ciphers,
        prfs: or(words.prfs, Prf::ALL),
        groups: or(words.groups.into_iter().flatten().collect(), Group::ALL),
        kems: words.kems,
    })
}

pub(super) fn esp(text: &str) -> Result<EspProposal, String> {
    let words = Words::parse(text)?;
    if !words.prfs.is_empty() {
        return Err("a PRF belongs in an IKE proposal".into());
    }
    if !words.kems.is_empty() && words.groups.iter().all(Option::is_none) {
        return Err("ML-KEM adds to a group, so name one too, such as ecp256".into());
    }
    Ok(EspProposal {
        integrities: words.integrities()?,
        ciphers: words.ciphers,
        groups: or(words.groups, &[None]),
        kems: words.kems,
        esn: or(words.esn, &[true, false]),
    })
}

impl Words {
    fn parse(text: &str) -> Result<Self, String> {
        let mut words = Self::default();
        for word in text.to_ascii_lowercase().split(['-', ';', '+']) {
            let alias = ALIASES.iter().find(|(alias, _)| *alias == word);
            words.add(alias.map_or(word, |(_, name)| name))?;
        }
        let aead = words.is_aead();
        if text.contains([';', '+']) {
            Err("join the words of a proposal with `-`".into())
        } else if words.ciphers.is_empty() {
            Err(format!("{text:?} has no cipher, such as aes256gcm16"))
        } else if words.ciphers.iter().any(|cipher| cipher.is_aead() != aead) {
            Err("CBC and the other ciphers go in separate proposals".into())
        } else {
            Ok(words)
        }
    }

    fn add(&mut self, word: &str) -> Result<(), String> {
        if let Some(cipher) = Cipher::from_name(word) {
            add_once(&mut self.ciphers, cipher);
        } else if let Some(integrity) = Integrity::from_name(word) {
            add_once(&mut self.integrities, integrity);
        } else if let Some(prf) = Prf::from_name(word) {
            add_once(&mut self.prfs, prf);
        } else if Group::from_name(word).is_some() || word == "none" {
            add_once(&mut self.groups, Group::from_name(word));
        } else if Kem::from_name(word).is_some() || word == "ke1_none" {
            add_once(&mut self.kems, Kem::from_name(word));
        } else if word == "esn" || word == "noesn" {
            add_once(&mut self.esn, word == "esn");
        } else {
            return Err(format!(
                "ikeep has no algorithm {word:?}; {}",
                suggest(word)
            ));
        }
        Ok(())
    }

    fn is_aead(&self) -> bool {
        self.ciphers.first().is_some_and(|cipher| cipher.is_aead())
    }

    fn integrities(&self) -> Result<Vec<Integrity>, String> {
        match (self.is_aead(), self.integrities.is_empty()) {
            (true, true) => Ok(Vec::new()),
            (true, false) => Err("only CBC takes an integrity algorithm".into()),
            (false, _) => Ok(or(self.integrities.clone(), Integrity::ALL)),
        }
    }
}

/// Suggests only another spelling of the same algorithm, or a slip of one letter. A word that merely
/// looks alike, as CBC's `aes256` does to `aes_gcm256`, would be the wrong algorithm.
fn suggest(word: &str) -> String {
    let known: Vec<_> = (names::<Cipher>().chain(names::<Integrity>()))
        .chain(names::<Prf>().chain(names::<Group>()))
        .chain(names::<Kem>())
        .collect();
    let plain = word.replace("hmac", "").replace('_', "");
    let digits = |word: &str| word.replace(|c: char| !c.is_ascii_digit(), "");
    let is_slip =
        |name: &&str| digits(name) == digits(&plain) && strsim::osa_distance(name, &plain) <= 1;
    let other = OTHER_SPELLINGS
        .iter()
        .find(|(_, others)| others.contains(&&*plain));
    let meant = other
        .map(|(name, _)| *name)
        .or_else(|| known.iter().copied().find(is_slip));
    hint(meant, &known)
}

fn names<A: Algorithm>() -> impl Iterator<Item = &'static str> {
    A::ALL.iter().map(|it| it.name())
}

fn add_once<T: PartialEq>(list: &mut Vec<T>, item: T) {
    if !list.contains(&item) {
        list.push(item);
    }
}

fn or<T: Clone>(given: Vec<T>, default: &[T]) -> Vec<T> {
    if given.is_empty() {
        default.to_vec()
    } else {
        given
    }
}
