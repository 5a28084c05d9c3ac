//! Distinguished names, in one spelling in which equal names are equal text.
//!
//! Programs print the attributes in opposite orders, and CAs encode the same text in different string
//! types. So the spelling has the attributes sorted and their values in lower case, as in
//! `O=example, CN=gateway-1`. It escapes each byte that could mean something in a log, a list or a pattern.

use std::fmt::Write;

use x509_cert::der::asn1::{Any, BmpString};
use x509_cert::der::oid::ObjectIdentifier as Oid;
use x509_cert::der::{Decode, Tag, Tagged};
use x509_cert::name::Name;

const MAX_LEN: usize = 1024;

/// In the order in which they are written, each with its spellings.
const ATTRIBUTES: [(Oid, &[&str]); 10] = [
    (Oid::new_unwrap("2.5.4.6"), &["C"]),
    (Oid::new_unwrap("2.5.4.8"), &["ST", "S"]),
    (Oid::new_unwrap("2.5.4.7"), &["L"]),
    (Oid::new_unwrap("0.9.2342.19200300.100.1.25"), &["DC"]),
    (Oid::new_unwrap("2.5.4.10"), &["O"]),
    (Oid::new_unwrap("2.5.4.11"), &["OU"]),
    (Oid::new_unwrap("2.5.4.3"), &["CN"]),
    (Oid::new_unwrap("2.5.4.5"), &["serialNumber"]),
    (Oid::new_unwrap("0.9.2342.19200300.100.1.1"), &["UID"]),
    (
        Oid::new_unwrap("1.2.840.113549.1.9.1"),
        &["E", "email", "emailAddress"],
    ),
];

/// A `*` stays as it is only in a pattern.
fn escape(value: &[u8], is_pattern: bool) -> String {
    let mut text = String::new();
    for byte in value.trim_ascii().iter().map(u8::to_ascii_lowercase) {
        let is_plain = byte.is_ascii_alphanumeric() || b" !$%&()+-./:;?@[]_~".contains(&byte);
        match is_plain || (is_pattern && byte == b'*') {
            true => text.push(byte.into()),
            false => _ = write!(text, "\\{byte:02x}"),
        }
    }
    text
}

fn join(mut attributes: Vec<(Oid, String)>) -> Option<Box<str>> {
    let rank = |oid: Oid| ATTRIBUTES.iter().take_while(|it| it.0 != oid).count();
    attributes.sort_by(|a, b| (rank(a.0), a).cmp(&(rank(b.0), b)));
    let write = |(oid, value): &(Oid, String)| match ATTRIBUTES.get(rank(*oid)) {
        Some((_, [name, ..])) => format!("{name}={value}"),
        _ => format!("{oid}={value}"),
    };
    let text = Vec::from_iter(attributes.iter().map(write)).join(", ");
    (text.len() <= MAX_LEN).then(|| text.into())
}

fn value(any: &Any) -> String {
    match any.tag() {
        Tag::BmpString if let Ok(text) = any.decode_as::<BmpString>() => {
            escape(text.to_string().as_bytes(), false)
        }
        _ => escape(any.value(), false),
    }
}

/// It is empty for a name with no attribute, and `None` for one that is too long.
pub(super) fn of(name: &Name) -> Option<Box<str>> {
    join(name.iter().map(|it| (it.oid, value(&it.value))).collect())
}

pub fn from_der(der: &[u8]) -> Option<Box<str>> {
    (der.len() <= MAX_LEN).then_some(())?;
    of(&Name::from_der(der).ok()?).filter(|it| !it.is_empty())
}

/// Cuts the text at each separator that is neither quoted nor escaped, and undoes the quotes and escapes.
fn split(text: &[u8], separator: u8) -> Option<Vec<Vec<u8>>> {
    let (mut rest, mut parts, mut quoted) = (text, vec![Vec::new()], false);
    while let Some(&byte) = rest.split_off_first() {
        match byte {
            b'"' => quoted = !quoted,
            b'\\' if let Some(Ok(escaped)) = rest.get(..2).map(hex::decode) => {
                rest = rest.get(2..)?;
                parts.last_mut()?.extend(escaped);
            }
            b'\\' => parts.last_mut()?.push(*rest.split_off_first()?),
            _ if byte == separator && !quoted => parts.push(Vec::new()),
            _ => parts.last_mut()?.push(byte),
        }
    }
    (!quoted).then_some(parts)
}

/// Reads a name or a pattern as strongSwan, Libreswan or OpenSSL write it: `O=Example, CN=gateway-1`, with
/// the attributes in any order, or `/O=Example/CN=gateway-1`.
pub fn parse(text: &str) -> Option<Box<str>> {
    let (text, separator) = text
        .strip_prefix('/')
        .map_or((text, b','), |rest| (rest, b'/'));
    let attribute = |part: Vec<u8>| {
        let mut halves = part.splitn(2, |byte| *byte == b'=');
        let key = str::from_utf8(halves.next()?).ok()?.trim();
        let is_named = |names: &[&str]| names.iter().any(|it| it.eq_ignore_ascii_case(key));
        let known = ATTRIBUTES.iter().find(|(_, names)| is_named(names));
        let oid = known.map(|it| it.0).or_else(|| Oid::new(key).ok())?;
        Some((oid, escape(halves.next()?, true)))
    };
    // An escaped star would become a wildcard.
    (!text.contains("\\*") && !text.to_ascii_lowercase().contains("\\2a")).then_some(())?;
    let parts = split(text.as_bytes(), separator)?;
    join(parts.into_iter().map(attribute).collect::<Option<_>>()?)
}
