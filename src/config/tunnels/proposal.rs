//! Proposals in strongSwan's spelling, such as `aes256gcm16-prfsha512-ecp256`.

use crate::config::values::suggest;
use crate::crypto::{Algorithm, Cipher, Group, Integrity, Prf};
use crate::ike::{EspProposal, IkeProposal};

const ALIASES: [(&str, &str); 9] = [
    ("aes256gcm", "aes256gcm16"),
    ("aes128gcm", "aes128gcm16"),
    ("aes256gcm128", "aes256gcm16"),
    ("aes128gcm128", "aes128gcm16"),
    ("sha2_256", "sha256"),
    ("sha2_384", "sha384"),
    ("sha2_512", "sha512"),
    ("x25519", "curve25519"),
    ("modpnone", "none"),
];

#[derive(Default)]
struct Words {
    ciphers: Vec<Cipher>,
    integrities: Vec<Integrity>,
    prfs: Vec<Prf>,
    groups: Vec<Option<Group>>,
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
    })
}

pub(super) fn esp(text: &str) -> Result<EspProposal, String> {
    let words = Words::parse(text)?;
    if !words.prfs.is_empty() {
        return Err("a PRF belongs in an IKE proposal".into());
    }
    Ok(EspProposal {
        integrities: words.integrities()?,
        ciphers: words.ciphers,
        groups: or(words.groups, &[None]),
        esn: or(words.esn, &[true, false]),
    })
}

impl Words {
    fn parse(text: &str) -> Result<Self, String> {
        let mut words = Self::default();
        for word in text.to_ascii_lowercase().split('-') {
            let alias = ALIASES.iter().find(|(alias, _)| *alias == word);
            words.add(alias.map_or(word, |(_, name)| name))?;
        }
        let aead = words.is_aead();
        if words.ciphers.is_empty() {
            Err(format!("{text:?} has no cipher, such as aes256gcm16"))
        } else if words.ciphers.iter().any(|cipher| cipher.is_aead() != aead) {
            Err("GCM and CBC ciphers go in separate proposals".into())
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
        } else if word == "esn" || word == "noesn" {
            add_once(&mut self.esn, word == "esn");
        } else {
            let known = (names::<Cipher>().chain(names::<Integrity>()))
                .chain(names::<Prf>().chain(names::<Group>()));
            return Err(format!(
                "ikeep has no algorithm {word:?}; {}",
                suggest(word, known)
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
            (true, false) => Err("GCM takes no integrity algorithm".into()),
            (false, _) => Ok(or(self.integrities.clone(), Integrity::ALL)),
        }
    }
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
