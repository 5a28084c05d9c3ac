//! One file's text. No message quotes the file, since any word of a broken record may be the key.

use base64::Engine as _;
use base64::engine::general_purpose::STANDARD_PAD_INDIFFERENT as BASE64;

use crate::config::Mistake;
use crate::crypto::Secret;
use crate::ike::{Identity, limits};

/// Eight for each connection that there can be. It bounds the memory that a file takes.
const MAX_WORDS: usize = 8 * limits::CONNECTIONS;

/// What Libreswan and strongSwan keep in the same files.
const OTHER_KINDS: [&str; 11] = [
    "RSA", "ECDSA", "XAUTH", "PPK", "PPKS", "EAP", "NTLM", "PIN", "P12", "PKCS8", "BLISS",
];

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Item {
    Psk(Record),
    Include { pattern: String, line: usize },
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Record {
    pub ids: Vec<Identity>,
    pub wildcard: bool,
    pub key: Secret,
    pub line: usize,
}

#[derive(Clone, Copy)]
struct Word<'a> {
    bytes: &'a [u8],
    quoted: bool,
    line: usize,
}

impl Word<'_> {
    fn is(&self, keyword: &str) -> bool {
        !self.quoted && self.bytes.eq_ignore_ascii_case(keyword.as_bytes())
    }

    fn mistake(&self, message: &str) -> Mistake {
        Mistake {
            line: self.line,
            message: message.into(),
        }
    }

    fn identity(&self) -> Option<Identity> {
        str::from_utf8(self.bytes).ok()?.parse().ok()
    }
}

pub fn parse(bytes: &[u8]) -> Result<Vec<Item>, Mistake> {
    let mut items = Vec::new();
    let (mut record, mut room) = (Vec::new(), MAX_WORDS);
    let lines = bytes.split(|&byte| byte == b'\n').flat_map(|line| {
        line.strip_suffix(b"\r")
            .unwrap_or(line)
            .split(|&byte| byte == b'\r')
    });
    for (line, text) in (1..).zip(lines) {
        if text
            .first()
            .is_some_and(|&first| !first.is_ascii_whitespace() && first != b'#')
        {
            items.extend(item(&record)?);
            room -= record.len();
            record.clear();
        }
        split(text, line, &mut record, room)?;
    }
    items.extend(item(&record)?);
    Ok(items)
}

fn split<'a>(
    mut rest: &'a [u8],
    line: usize,
    words: &mut Vec<Word<'a>>,
    room: usize,
) -> Result<(), Mistake> {
    let is_quote = |byte: &u8| matches!(byte, b'"' | b'\'');
    loop {
        rest = rest.trim_ascii_start();
        let word = |bytes, quoted| Word {
            bytes,
            quoted,
            line,
        };
        if words.len() > room {
            return Err(word(rest, false).mistake("the file has more than 524,288 words"));
        }
        match rest {
            [] | [b'#', ..] => return Ok(()),
            [quote, inside @ ..] if is_quote(quote) => {
                let mut parts = inside.splitn(2, |byte| byte == quote);
                let (Some(bytes), Some(after)) = (parts.next(), parts.next()) else {
                    return Err(word(inside, true).mistake("the quote is not closed on this line"));
                };
                words.push(word(bytes, true));
                rest = after;
            }
            _ => {
                let end = rest
                    .iter()
                    .position(|byte| byte.is_ascii_whitespace() || is_quote(byte));
                let (bytes, after) = rest.split_at(end.unwrap_or(rest.len()));
                // A colon may touch the last selector, unless it is part of an IPv6 address.
                match bytes.strip_suffix(b":") {
                    Some(selector @ [_, ..]) if !is_ipv6(bytes) => {
                        words.extend([word(selector, false), word(b":", false)]);
                    }
                    _ => words.push(word(bytes, false)),
                }
                rest = after;
            }
        }
    }
}

fn is_ipv6(bytes: &[u8]) -> bool {
    str::from_utf8(bytes).is_ok_and(|text| text.parse::<std::net::Ipv6Addr>().is_ok())
}

fn item(words: &[Word<'_>]) -> Result<Option<Item>, Mistake> {
    let Some((first, rest)) = words.split_first() else {
        return Ok(None);
    };
    if first.is("include") {
        return match rest {
            [pattern] => Ok(Some(Item::Include {
                pattern: String::from_utf8_lossy(pattern.bytes).into(),
                line: first.line,
            })),
            _ => Err(first.mistake("include takes one file pattern")),
        };
    }
    // The end of an RSA key's block.
    if first.is("}") && rest.is_empty() {
        return Ok(None);
    }
    let mut halves = words.splitn(2, |word| word.is(":"));
    let (Some(selectors), Some([kind, values @ ..])) = (halves.next(), halves.next()) else {
        return Err(first.mistake("expected SELECTORS : PSK \"KEY\", with a space after the colon"));
    };
    if OTHER_KINDS.iter().any(|other| kind.is(other)) {
        return Ok(None);
    }
    if !kind.is("PSK") {
        return Err(kind.mistake("expected PSK after the colon"));
    }
    let key = match values {
        [] => return Err(kind.mistake("the key is missing after PSK")),
        [value] => key(value)?,
        [_, extra, ..] => {
            return Err(extra.mistake(
                "text follows the key; quote a key that has spaces, and start each record in column 1",
            ));
        }
    };
    let mut record = Record {
        ids: Vec::new(),
        wildcard: selectors.is_empty(),
        key,
        line: first.line,
    };
    for (position, selector) in (1..).zip(selectors) {
        match selector.identity() {
            Some(Identity::Address(ip)) if ip.is_unspecified() => record.wildcard = true,
            Some(id) => record.ids.push(id),
            None if selector.is("%any") || selector.is("%any6") => record.wildcard = true,
            None => {
                return Err(selector.mistake(&format!(
                    "selector {position} is not an IP address, @name, user@name or %any"
                )));
            }
        }
    }
    record.ids.sort();
    record.ids.dedup();
    Ok(Some(Item::Psk(record)))
}

fn key(word: &Word<'_>) -> Result<Secret, Mistake> {
    let key = match word.bytes {
        bytes if word.quoted => Ok(bytes.to_vec()),
        [b'0', b't' | b'T', text @ ..] => Ok(text.to_vec()),
        [b'0', b'x' | b'X', digits @ ..] => {
            hex::decode(digits).map_err(|_| "a key after 0x is an even number of hex digits")
        }
        [b'0', b's' | b'S', digits @ ..] => BASE64
            .decode(digits)
            .map_err(|_| "the key after 0s is not base64"),
        _ => Err("put the key in plain quotes, or start it with 0x, 0s or 0t"),
    };
    match key {
        Ok(key) if key.is_empty() => Err(word.mistake("the key is empty")),
        Ok(key) => Ok(key.into()),
        Err(message) => Err(word.mistake(message)),
    }
}
