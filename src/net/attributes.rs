//! The attributes of netlink messages, for the families that no crate in use knows.

use netlink_packet_core::{DefaultNla, Emitable, NLA_F_NESTED, NlasIterator};

pub type Attribute = DefaultNla;

pub fn bytes(kind: u16, value: impl Into<Vec<u8>>) -> Attribute {
    DefaultNla::new(kind, value.into())
}

pub fn text(kind: u16, value: &str) -> Attribute {
    bytes(kind, format!("{value}\0"))
}

pub fn nested(kind: u16, attributes: &[Attribute]) -> Attribute {
    bytes(kind | NLA_F_NESTED, emit(&attributes))
}

pub fn emit(item: &impl Emitable) -> Vec<u8> {
    let mut bytes = vec![0; item.buffer_len()];
    item.emit(&mut bytes);
    bytes
}

/// The value of the first attribute of this kind.
pub fn find(attributes: &[u8], kind: u16) -> Option<&[u8]> {
    let mut all = NlasIterator::new(attributes).map_while(Result::ok);
    let found = all.find(|it| it.kind() == kind)?;
    let end = usize::from(found.length());
    found.into_inner().get(size_of::<libc::nlattr>()..end)
}
