//! Finds each tunnel's settings in the text, whichever of TOML's ways to nest tables it uses.

use std::collections::HashMap;
use std::ops::Range;

use ipnet::IpNet;
use toml::de::DeTable;

use super::statements::{Statement, Statements};
use super::{Flaw, PAIR_SEPARATOR, settings};
use crate::config::values;
use crate::config::values::quoted;
use crate::ike::{Interface, limits};

/// Statements with a mistake, past which the file is not worth reading on.
const MAX_FLAWS: usize = 2 * limits::CONNECTIONS;
const EXPECTED_HEADING: &str = "settings go under a heading such as [tunnels.NAME]";

/// A tunnel whose values have not been read yet.
#[derive(Default)]
pub(super) struct Draft {
    /// `None` for settings that are under no usable heading.
    pub name: Option<String>,
    pub start: usize,
    /// Each key, and where its value is in the text. Only a draft with a flaw has a key twice.
    pub values: Vec<(&'static str, Range<usize>)>,
    /// The first one.
    pub flaw: Option<Flaw>,
}

/// The table to which a key belongs.
#[derive(Clone, Copy)]
enum Scope {
    Root,
    Tunnels,
    Draft(usize),
}

#[derive(Default)]
struct Outline {
    drafts: Vec<Draft>,
    by_name: HashMap<String, usize>,
    flaws: usize,
}

/// The drafts in the order of the text. An error means that the file is past a limit.
pub(super) fn drafts(text: &str) -> Result<Vec<Draft>, Flaw> {
    let (mut outline, mut scope) = (Outline::default(), Scope::Root);
    for statement in Statements::new(text) {
        if statement.text.starts_with('[') {
            scope = outline.heading(&statement);
        } else {
            outline.assignment(&statement, scope);
        }
        if outline.drafts.len() > limits::CONNECTIONS || outline.flaws > MAX_FLAWS {
            let message = "the file has more than 65,536 tunnels, or as many mistakes";
            return Err(Flaw::new(statement.start, message));
        }
    }
    Ok(outline.drafts)
}

impl Outline {
    fn heading(&mut self, statement: &Statement<'_>) -> Scope {
        let known = self.drafts.len();
        let visited = parse(statement).map(|it| self.visit(&it, statement.start, Scope::Root));
        match visited {
            Ok(Scope::Draft(index)) if index < known => {
                let flaw = Flaw::new(statement.start, "another tunnel has this name");
                self.blame(Scope::Root, flaw)
            }
            Ok(scope) => scope,
            Err(flaw) => self.blame(Scope::Root, flaw),
        }
    }

    fn assignment(&mut self, statement: &Statement<'_>, scope: Scope) {
        let flaw = match parse(statement) {
            Ok(table) => {
                self.visit(&table, statement.start, scope);
                return;
            }
            Err(flaw) => flaw,
        };
        if let Scope::Draft(index) = self.blame(scope, flaw)
            && let Some((key, _)) = statement.text.split_once(['=', ':', ' '])
        {
            let value = statement.start + key.len() + 1..statement.start + statement.text.len();
            self.set(index, key.trim(), value);
        }
    }

    /// Returns the innermost scope that the table opens. Its spans count from `base`.
    fn visit(&mut self, table: &DeTable<'_>, base: usize, scope: Scope) -> Scope {
        let mut innermost = scope;
        for (key, value) in table {
            let (at, key) = (base + key.span().start, key.get_ref());
            innermost = match (scope, value.get_ref().as_table()) {
                (Scope::Root, Some(inner)) if key.eq_ignore_ascii_case("tunnels") => {
                    self.visit(inner, base, Scope::Tunnels)
                }
                (Scope::Tunnels, Some(inner)) => {
                    let draft = self.named(key, at);
                    self.visit(inner, base, draft)
                }
                (Scope::Draft(index), None) => {
                    let span = value.span();
                    self.set(index, key, base + span.start..base + span.end);
                    scope
                }
                _ => {
                    let message = format!("unexpected {}; {EXPECTED_HEADING}", quoted(key));
                    self.blame(scope, Flaw::new(at, message))
                }
            };
        }
        innermost
    }

    fn named(&mut self, name: &str, at: usize) -> Scope {
        if let Some(&index) = self.by_name.get(name) {
            return Scope::Draft(index);
        }
        let checked = match values::name(name) {
            Ok(_) if name.contains(PAIR_SEPARATOR) => Err("a tunnel's name has no /".into()),
            checked => checked,
        };
        match checked {
            Ok(name) => {
                self.by_name.insert(name.clone(), self.drafts.len());
                Scope::Draft(self.open(Some(name), at))
            }
            Err(why) => self.blame(Scope::Root, Flaw::new(at, why)),
        }
    }

    fn open(&mut self, name: Option<String>, start: usize) -> usize {
        self.drafts.push(Draft {
            name,
            start,
            ..Draft::default()
        });
        self.drafts.len() - 1
    }

    /// A misspelt key is a mistake, but its value is filed under the key that was meant, so that
    /// the tunnel's subnets can still be found.
    fn set(&mut self, index: usize, written: &str, value: Range<usize>) {
        let at = value.start;
        let key = settings::key(written).map(Some).unwrap_or_else(|| {
            let (meant, hint) = settings::guess(written);
            let message = format!("unknown key {}; {hint}", quoted(written));
            self.blame(Scope::Draft(index), Flaw::new(at, message));
            meant
        });
        let (Some(key), Some(draft)) = (key, self.drafts.get_mut(index)) else {
            return;
        };
        let earlier = draft.values.iter().filter(|(it, _)| *it == key).count();
        if earlier < 4 {
            draft.values.push((key, value));
        }
        if earlier > 0 {
            let flaw = Flaw::new(at, format!("`{key}` is set twice"));
            self.blame(Scope::Draft(index), flaw);
        }
    }

    /// A mistake outside of any tunnel starts a draft without a name.
    fn blame(&mut self, scope: Scope, flaw: Flaw) -> Scope {
        let index = match scope {
            Scope::Draft(index) => index,
            Scope::Root | Scope::Tunnels => self.open(None, flaw.at),
        };
        if let Some(draft) = self.drafts.get_mut(index) {
            draft.flaw.get_or_insert(flaw);
        }
        self.flaws += 1;
        Scope::Draft(index)
    }
}

impl Draft {
    /// Where the key's value is, or the heading if the key is not set.
    pub(super) fn place_of(&self, key: &str) -> usize {
        let found = self.values.iter().find(|(it, _)| *it == key);
        found.map_or(self.start, |(_, value)| value.start)
    }

    /// The interface, if the tunnel is meant to have one. If its name cannot be made out, the error says
    /// that the tunnel's subnets stand for nothing that is known.
    pub(super) fn salvage_interface(&self, text: &str) -> Result<Option<Box<Interface>>, ()> {
        let Some(name) = self.salvage_word(text, "interface") else {
            return Ok(None);
        };
        Interface::check_name(name).or(Err(()))?;
        Ok(Some(Box::new(Interface {
            name: name.into(),
            mtu: None,
        })))
    }

    /// The key's value, with or without its quotes.
    pub(super) fn salvage_word<'a>(&self, text: &'a str, key: &str) -> Option<&'a str> {
        let (_, value) = self.values.iter().find(|(it, _)| *it == key)?;
        Some(text.get(value.clone())?.trim_matches(['"', '\'', ' ']))
    }

    /// Whatever looks like a subnet in the key's value, however badly that is written.
    pub(super) fn salvage(&self, text: &str, key: &str) -> Vec<IpNet> {
        let in_subnet = |c: char| c.is_ascii_alphanumeric() || matches!(c, '.' | ':' | '/');
        (self.values.iter().filter(|(it, _)| *it == key))
            .filter_map(|(_, value)| text.get(value.clone()))
            .flat_map(str::lines)
            .filter_map(|line| line.split('#').next())
            .flat_map(|line| line.split(|c| !in_subnet(c)))
            .filter(|word| word.contains(['.', ':']))
            .take(limits::CONNECTIONS)
            .filter_map(|word| Some(values::subnet(word).ok()?.trunc()))
            .collect()
    }
}

fn parse<'a>(statement: &Statement<'a>) -> Result<DeTable<'a>, Flaw> {
    let &Statement { start, text, fits } = statement;
    if !fits {
        let message = "this value is too large or too deeply nested; a list has at most 65,536 \
            entries, and many tunnels need a heading each";
        return Err(Flaw::new(start, message));
    }
    let table = DeTable::parse(text).map_err(|error| {
        let at = error.span().map_or(0, |span| span.start);
        let mut message = format!("not valid TOML: {}", error.message());
        // Text pasted from a web page has curly quotes and no-break spaces, which look right.
        let (before, after) = text.split_at_checked(at).unwrap_or_default();
        let line = before.rsplit('\n').take(1).chain(after.lines().take(1));
        if let Some(odd) = line.flat_map(str::chars).find(|c| !c.is_ascii()) {
            message += &format!("; the line has the character U+{:04X}", u32::from(odd));
        }
        Flaw::new(start + at, message)
    })?;
    Ok(table.into_inner())
}
