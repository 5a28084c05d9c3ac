//! One file's text, as sections with their lines of `key=value`.

use std::path::Path;
use std::rc::Rc;

use crate::config::{Error, Mistake};
use crate::ike::limits;

const MAX_SETTINGS: usize = 256;
const MAX_KEY_BYTES: usize = 64;
/// With room for sections that only lend their settings to others.
pub(super) const MAX_SECTIONS: usize = 2 * limits::CONNECTIONS;

#[derive(Debug)]
pub(super) enum Item {
    Section(Rc<Section>),
    Include { pattern: String, line: usize },
}

#[derive(Debug, PartialEq, Eq)]
pub(super) enum Heading {
    Setup,
    Defaults,
    Conn(String),
    /// The line may have been meant for a heading, so the settings after it belong to no section.
    Unknown,
}

#[derive(Debug)]
pub(super) struct Section {
    pub path: Rc<Path>,
    pub line: usize,
    pub heading: Heading,
    pub settings: Vec<Setting>,
    /// The first line that could not be read.
    pub mistake: Option<Mistake>,
}

#[derive(Debug)]
pub(super) struct Setting {
    /// In lower case.
    pub key: Box<str>,
    pub value: Box<str>,
    pub line: usize,
}

impl Section {
    pub fn error(&self, line: usize, message: impl Into<String>) -> Error {
        let message = message.into();
        Mistake { line, message }.in_file(&self.path)
    }

    pub fn syntax_error(&self) -> Option<Error> {
        self.mistake.clone().map(|it| it.in_file(&self.path))
    }

    fn spoil(&mut self, line: usize, message: &str) {
        let message = message.into();
        self.mistake.get_or_insert(Mistake { line, message });
    }

    fn add(&mut self, key: &str, value: &str, line: usize) {
        match unquote(value) {
            _ if self.settings.len() >= MAX_SETTINGS => {
                self.spoil(line, "a section has at most 256 settings")
            }
            Ok(value) => self.settings.push(Setting {
                key: key.to_ascii_lowercase().into(),
                value: value.into(),
                line,
            }),
            Err(why) => self.spoil(line, why),
        }
    }
}

/// A value without its quotes and its comment. A `#` within a word, as in `@#0a0b`, starts none.
fn unquote(text: &str) -> Result<&str, &'static str> {
    let value = text.trim_start();
    let Some(quote) = value.chars().next().filter(|it| matches!(it, '"' | '\'')) else {
        let starts_comment = |(before, _): &(&str, &str)| before.ends_with(char::is_whitespace);
        let mut cuts = text
            .match_indices('#')
            .filter_map(|(at, _)| text.split_at_checked(at));
        return Ok(cuts
            .find(starts_comment)
            .map_or(text, |(before, _)| before)
            .trim());
    };
    let inside = value
        .strip_prefix(quote)
        .and_then(|it| it.split_once(quote));
    let (inside, after) = inside.ok_or("the quote is not closed on this line")?;
    match after.trim_start().chars().next() {
        None | Some('#') => Ok(inside),
        Some(_) => Err("text follows the closing quote"),
    }
}

fn as_setting(line: &str) -> Option<(&str, &str)> {
    let (key, value) = line.split_once('=')?;
    let key = key.trim_end();
    ((1..=MAX_KEY_BYTES).contains(&key.len()) && !key.contains(char::is_whitespace))
        .then_some((key, value))
}

/// Indentation is not required, since the `=` tells a setting from a heading.
pub(super) fn parse(path: &Path, text: &str) -> Result<Vec<Item>, Error> {
    let (shared, mut items, mut open) = (Rc::<Path>::from(path), Vec::new(), None::<Section>);
    let start = |heading, line| {
        let mut section = Section {
            path: shared.clone(),
            line,
            heading,
            settings: Vec::new(),
            mistake: None,
        };
        if section.heading == Heading::Unknown {
            section.spoil(line, "expected `conn NAME`, `config setup`, `include FILE`, or KEY=VALUE under one of the first two");
        }
        section
    };
    let close = |it: Option<Section>| it.map(|it| Item::Section(Rc::new(it)));
    for (line, whole) in (1..).zip(text.lines().flat_map(|it| it.split('\r'))) {
        let text = whole.trim();
        if text.is_empty() || text.starts_with('#') {
            continue;
        }
        if let Some((key, value)) = as_setting(text) {
            open.get_or_insert_with(|| start(Heading::Unknown, line))
                .add(key, value, line);
            continue;
        }
        let (word, rest) = text.split_once(char::is_whitespace).unwrap_or((text, ""));
        let heading = match (
            word.to_ascii_lowercase().as_str(),
            unquote(rest).unwrap_or_default(),
        ) {
            ("version", _) => continue,
            ("include", pattern) if !pattern.is_empty() => {
                items.extend(close(open.take()));
                items.push(Item::Include {
                    pattern: pattern.into(),
                    line,
                });
                None
            }
            ("config", name) if name.eq_ignore_ascii_case("setup") => Some(Heading::Setup),
            ("conn", name) if name.eq_ignore_ascii_case("%default") => Some(Heading::Defaults),
            ("conn", name) if !name.is_empty() => Some(Heading::Conn(name.into())),
            _ if whole.starts_with(char::is_whitespace)
                && let Some(section) = &mut open =>
            {
                section.spoil(line, "expected KEY=VALUE");
                None
            }
            _ => Some(Heading::Unknown),
        };
        items.extend(close(heading.and_then(|it| open.replace(start(it, line)))));
        if items.len() > MAX_SECTIONS {
            return Err(Error::new(path, "the file has more than 131,072 sections"));
        }
    }
    items.extend(close(open));
    Ok(items)
}
