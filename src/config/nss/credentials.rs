//! A connection's credentials, from the certificates that it names.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use super::private_key;
use super::tables::{Entry, FILES, Tables};
use crate::pki::{
    Authorities, Certificate, Credentials, MAX_CHAIN_LEN, Own, RsaPadding, Trust, WallTime,
};

/// A file that is younger than this may change again without getting a later time.
const CLOCK_GRAIN: Duration = Duration::from_millis(50);

/// The CAs under which a peer may have its certificate.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub enum Issuer {
    /// Those with the name of our own certificate's issuer.
    Same,
    Any,
    Named(Box<str>),
}

/// The two certificates go by their nicknames.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct Wanted {
    pub own: String,
    pub peer: Option<String>,
    pub issuer: Issuer,
}

#[derive(Debug, Clone)]
pub struct Lacking {
    pub message: String,
    /// What the peer was trusted by is gone, so its SAs are to end.
    pub withdraws: bool,
}

type Found<T> = Result<T, Lacking>;

/// It is read at the first need, and each answer is worked out once.
pub struct Database {
    folder: PathBuf,
    /// How the files looked just before they were read, unless that is no proof of their content.
    stamp: Option<Stamp>,
    tables: Option<Found<Arc<Tables>>>,
    own: HashMap<String, Found<Arc<Own>>>,
    authorities: HashMap<Option<Box<str>>, Found<Arc<Authorities>>>,
    credentials: HashMap<Wanted, Found<Arc<Credentials>>>,
}

/// Each file's inode and time.
type Stamp = [(u64, SystemTime); 2];

fn now() -> WallTime {
    WallTime::of(SystemTime::now())
}

impl Database {
    pub fn new(folder: &Path) -> Self {
        Self {
            folder: folder.into(),
            stamp: None,
            tables: None,
            own: HashMap::new(),
            authorities: HashMap::new(),
            credentials: HashMap::new(),
        }
    }

    pub fn folder(&self) -> &Path {
        &self.folder
    }

    /// Whether the answers that it has given may no longer hold.
    pub fn is_outdated(&self) -> bool {
        self.tables.is_some() && (self.stamp.is_none() || self.stamp != self.current_stamp())
    }

    fn current_stamp(&self) -> Option<Stamp> {
        let [public, private] = FILES.map(|name| {
            let file = self.folder.join(name).metadata().ok()?;
            let time = file.modified().ok()?;
            let is_young = time.elapsed().is_ok_and(|age| age < CLOCK_GRAIN);
            (!is_young).then_some((file.ino(), time))
        });
        Some([public?, private?])
    }

    fn lacking(&self, what: impl std::fmt::Display, withdraws: bool) -> Lacking {
        let message = format!("the NSS database in {} {what}", self.folder.display());
        Lacking { message, withdraws }
    }

    fn tables(&mut self) -> Found<Arc<Tables>> {
        if let Some(known) = &self.tables {
            return known.clone();
        }
        let (stamp, read) = (self.current_stamp(), Tables::read(&self.folder));
        self.stamp = stamp.filter(|_| read.is_ok());
        let read = read.map_err(|error| self.lacking(format!("cannot be read: {error}"), false));
        self.tables.insert(read.map(Arc::new)).clone()
    }

    pub fn credentials(&mut self, wanted: &Wanted) -> Found<Arc<Credentials>> {
        let known = self.credentials.get(wanted).cloned();
        let found = known.unwrap_or_else(|| self.find_credentials(wanted));
        self.credentials
            .entry(wanted.clone())
            .or_insert(found)
            .clone()
    }

    fn find_credentials(&mut self, wanted: &Wanted) -> Found<Arc<Credentials>> {
        let tables = self.tables()?;
        let known = self.own.get(&wanted.own).cloned();
        let own = known.unwrap_or_else(|| self.find_own(&tables, &wanted.own));
        let own = self.own.entry(wanted.own.clone()).or_insert(own).clone();
        let pinned = wanted.peer.iter().map(|it| self.named(&tables, it, true));
        let pinned: Vec<_> = pinned.collect::<Found<Vec<_>>>()?.concat();
        // What is trusted comes first, since its loss counts even while our own certificate is missing.
        let authorities = match (pinned.first(), &wanted.issuer, &own) {
            // Its CA, if we have that, can still revoke it.
            (Some((_, peer)), ..) => {
                let issuer = Some(&peer.issuer).filter(|it| **it != peer.subject);
                issuer.and_then(|it| self.authorities(&tables, Some(it)).ok())
            }
            (None, Issuer::Named(name), _) => Some(self.authorities(&tables, Some(name))?),
            (None, Issuer::Same, Ok(own)) => {
                Some(self.authorities(&tables, Some(&own.certificate.issuer))?)
            }
            (None, Issuer::Same | Issuer::Any, _) => Some(self.authorities(&tables, None)?),
        };
        let trust = Trust::new(
            authorities,
            pinned.into_iter().map(|(_, it)| it.clone()).collect(),
        );
        let trust = trust.ok_or_else(|| self.lacking("has nothing to trust", true))?;
        Ok(Arc::new(Credentials::new(
            own?,
            RsaPadding::Pss,
            trust,
            now(),
        )))
    }

    /// The certificates of one nickname, of which there is at least one. A renewal leaves several.
    fn named<'a>(
        &self,
        tables: &'a Tables,
        nickname: &str,
        withdraws: bool,
    ) -> Found<Vec<(&'a Entry, &'a Certificate)>> {
        let all = || {
            tables
                .certificates
                .iter()
                .filter(|it| it.nickname == nickname)
        };
        let sound =
            Vec::from_iter(all().filter_map(|it| Some((it, it.certificate.as_ref().ok()?))));
        let why = match all().find_map(|it| it.certificate.as_ref().err()) {
            _ if !sound.is_empty() => return Ok(sound),
            Some(flaw) => format!("has a certificate {nickname:?} that {flaw}"),
            None => format!("has no certificate {nickname:?}"),
        };
        Err(self.lacking(why, withdraws))
    }

    fn find_own(&self, tables: &Tables, nickname: &str) -> Found<Arc<Own>> {
        let (named, now) = (self.named(tables, nickname, false)?, now());
        let with_key = named
            .iter()
            .filter_map(|(entry, it)| Some((tables.keys.get(&entry.key_id)?, it)));
        let best = with_key.max_by_key(|(_, it)| (it.check_time(now).is_ok(), it.not_after));
        let no_key = || self.lacking(format!("has no private key for {nickname:?}"), false);
        let key = private_key::read(best.ok_or_else(no_key)?.0, tables.password.as_ref());
        let key = key.map_err(|why| self.lacking(why, false))?;
        let bundle = named
            .iter()
            .map(|(_, it)| *it)
            .chain(cas(tables).map(|(_, it)| it));
        (Own::new(bundle.cloned().collect(), Arc::new(key), now).map(Arc::new)).ok_or_else(no_key)
    }

    /// The trusted CAs, or those of them with this name, and the CAs below those.
    fn authorities(&mut self, tables: &Tables, name: Option<&str>) -> Found<Arc<Authorities>> {
        let key = name.map(Box::from);
        if let Some(known) = self.authorities.get(&key) {
            return known.clone();
        }
        let all = Vec::from_iter(cas(tables));
        let marked = all
            .iter()
            .filter(|(entry, _)| entry.is_trusted_ca)
            .map(|(_, it)| *it);
        let mut chosen = with_descendants(marked.collect(), &all);
        if let Some(name) = name {
            chosen.retain(|it| *it.subject == *name);
            chosen = with_descendants(chosen, &all);
        }
        // The order of the rows must not count as a change of trust.
        chosen.sort_by_key(|it| (Reverse(it.not_after), it.der.as_ref()));
        let found = match (chosen.is_empty(), name) {
            (true, Some(name)) => {
                Err(self.lacking(format!("has no CA {name} with the trust flag C"), true))
            }
            (true, None) => Err(self.lacking("has no CA with the trust flag C", true)),
            (false, _) => Authorities::new(chosen.into_iter().cloned().collect())
                .and_then(|it| it.with_lists(&tables.revocation_lists))
                .map_err(|why| self.lacking(format!("cannot be used: {why}"), false)),
        };
        self.authorities
            .entry(key)
            .or_insert(found.map(Arc::new))
            .clone()
    }
}

fn cas(tables: &Tables) -> impl Iterator<Item = (&Entry, &Certificate)> {
    let sound = tables
        .certificates
        .iter()
        .filter_map(|it| Some((it, it.certificate.as_ref().ok()?)));
    sound.filter(|(_, it)| it.may_issue)
}

fn with_descendants<'a>(
    mut chosen: Vec<&'a Certificate>,
    all: &[(&Entry, &'a Certificate)],
) -> Vec<&'a Certificate> {
    for _ in 1..MAX_CHAIN_LEN {
        let is_next = |it: &&Certificate| {
            !chosen.contains(it) && chosen.iter().any(|above| it.is_below(above))
        };
        let next = Vec::from_iter(all.iter().map(|(_, it)| *it).filter(is_next));
        chosen.extend(next);
    }
    chosen
}
