//! A connection's settings, with those that it has from `conn %default` and by `also`.

use std::collections::{BTreeMap, HashMap};

use super::syntax::{Section, Setting};
use crate::config::Error;
use crate::config::values::quoted;

/// How many sections one connection may take in by `also`.
const MAX_LENDERS: usize = 16;
const MAX_KEYS: usize = 256;

/// Older and newer names of the keys that ikeep reads.
const ALIASES: [(&str, &str); 10] = [
    ("phase2alg", "esp"),
    ("keylife", "salifetime"),
    ("lifetime", "salifetime"),
    ("ipsec-lifetime", "salifetime"),
    ("leftsubnets", "leftsubnet"),
    ("rightsubnets", "rightsubnet"),
    ("leftpubkey", "leftrsasigkey"),
    ("rightpubkey", "rightrsasigkey"),
    ("leftecdsakey", "leftrsasigkey"),
    ("rightecdsakey", "rightrsasigkey"),
];

pub(super) type Sections<'a> = HashMap<&'a str, &'a Section>;

/// Each setting is taken out as it is read, so that those which nothing has read are left.
#[derive(Clone, Default)]
pub(super) struct Settings<'a> {
    values: BTreeMap<&'a str, (&'a Section, &'a Setting)>,
    /// The first mistake in any section that they come from.
    pub mistake: Option<Error>,
}

/// The settings of one section, which takes the blame for any that is missing.
pub(super) struct Draft<'a> {
    pub section: &'a Section,
    pub settings: Settings<'a>,
    /// Where the settings stand that have been taken out.
    taken: Vec<(&'a Section, &'a Setting)>,
}

impl<'a> Settings<'a> {
    /// Lays a section over these settings. Its own count more than those that it has by `also`.
    pub fn add(&mut self, section: &'a Section, all: &Sections<'a>) {
        self.add_with(section, all, &mut Vec::new());
    }

    fn add_with(&mut self, section: &'a Section, all: &Sections<'a>, lenders: &mut Vec<&'a str>) {
        self.mistake = self.mistake.take().or_else(|| section.syntax_error());
        let is_also = |it: &&Setting| *it.key == *"also";
        for also in section.settings.iter().filter(is_also) {
            for name in also
                .value
                .split([',', ' ', '\t'])
                .filter(|it| !it.is_empty())
            {
                let why = match all.get(name) {
                    _ if lenders.contains(&name) => continue,
                    _ if lenders.len() >= MAX_LENDERS => {
                        "also: a connection takes in at most 16 sections".into()
                    }
                    Some(lender) => {
                        lenders.push(name);
                        self.add_with(lender, all, lenders);
                        continue;
                    }
                    None => format!("also: there is no `conn` named {}", quoted(name)),
                };
                self.mistake
                    .get_or_insert_with(|| section.error(also.line, why));
                break;
            }
        }
        for setting in section.settings.iter().filter(|it| !is_also(it)) {
            let alias = ALIASES.iter().find(|(alias, _)| **alias == *setting.key);
            let key = alias.map_or(&*setting.key, |(_, key)| key);
            // An empty value undoes one that was inherited.
            if setting.value.is_empty() {
                self.values.remove(key);
            } else if self.values.len() < MAX_KEYS {
                self.values.insert(key, (section, setting));
            } else {
                (self.mistake).get_or_insert_with(|| {
                    section.error(setting.line, "a connection has at most 256 settings")
                });
            }
        }
    }

    pub fn get(&self, key: &str) -> Option<&'a str> {
        self.values.get(key).map(|(_, it)| &*it.value)
    }

    /// The first of the settings that are left to which `objection` has one.
    pub fn find_fault(&self, objection: impl Fn(&str, &str) -> Option<String>) -> Option<Error> {
        self.values.iter().find_map(|(key, (section, it))| {
            Some(section.error(it.line, objection(key, &it.value)?))
        })
    }
}

impl<'a> Draft<'a> {
    pub fn new(section: &'a Section, defaults: &Settings<'a>, all: &Sections<'a>) -> Self {
        let mut settings = defaults.clone();
        settings.add(section, all);
        Self {
            section,
            settings,
            taken: Vec::new(),
        }
    }

    pub fn take<T>(
        &mut self,
        key: &str,
        read: impl FnOnce(&'a str) -> Result<T, String>,
    ) -> Result<Option<T>, Error> {
        let Some((section, setting)) = self.settings.values.remove(key) else {
            return Ok(None);
        };
        self.taken.push((section, setting));
        let blame =
            |why| section.error(setting.line, format!("{}: {}", setting.key, shortened(why)));
        read(&setting.value).map(Some).map_err(blame)
    }

    /// A mistake about this key, at its line if it has one.
    pub fn error(&self, key: &str, why: impl std::fmt::Display) -> Error {
        let found = self.taken.iter().find(|(_, it)| *it.key == *key);
        let (section, line) = found.map_or((self.section, self.section.line), |(section, it)| {
            (*section, it.line)
        });
        section.error(line, format!("{key}: {}", shortened(why.to_string())))
    }
}

/// A value may be of any length, and a message may not.
fn shortened(text: String) -> String {
    const MAX_CHARS: usize = 400;
    text.chars().take(MAX_CHARS).collect()
}
