//! A record as bytes, with the fields that only a later version knows.

use std::convert::Infallible;

use minicbor::encode::write::{Cursor, Write};
use minicbor::{CborLen, Decode, Decoder, Encode, Encoder};

use super::Rejected;
use crate::crypto::{Secret, wipe};

/// The field that lists, by name, the features without which the record would be misread. No
/// feature has a name yet, so this version can serve no record that lists one.
const NEEDS: u64 = 0;
/// The longest that the head of a map can be.
const MAP_HEAD: usize = 9;
/// Few records are longer than this.
const USUAL_LEN: usize = 1024;

/// The fields of a record that this version does not know. They are written back as they were read.
#[derive(Default)]
pub struct UnknownFields(Vec<Secret>);

impl From<minicbor::decode::Error> for Rejected {
    fn from(_: minicbor::decode::Error) -> Self {
        Self::Malformed
    }
}

impl UnknownFields {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Those of a record of which only `known` was understood, if anything.
    pub(super) fn find(bytes: &[u8], known: Option<&[u8]>) -> Result<Self, Rejected> {
        let known = known.map(fields).transpose()?.unwrap_or_default();
        let mut unknown = Vec::new();
        for (number, field) in fields(bytes)? {
            if number == NEEDS {
                let (_, features): (u64, Vec<&str>) = {
                    let mut decoder = Decoder::new(field);
                    (decoder.u64()?, decoder.decode()?)
                };
                if let Some(feature) = features.first() {
                    return Err(Rejected::Needs((*feature).into()));
                }
            } else if known.iter().all(|(it, _)| *it != number) {
                unknown.push(field.into());
            }
        }
        Ok(Self(unknown))
    }
}

/// The fields of a map, each with its number and with its bytes, which start with that number.
fn fields(bytes: &[u8]) -> Result<Vec<(u64, &[u8])>, Rejected> {
    let mut decoder = Decoder::new(bytes);
    let count = decoder.map()?.ok_or(Rejected::Malformed)?;
    let mut field = || {
        let (start, number) = (decoder.position(), decoder.u64()?);
        decoder.skip()?;
        let field = bytes.get(start..decoder.position());
        Ok((number, field.ok_or(Rejected::Malformed)?))
    };
    (0..count).map(|_| field()).collect()
}

/// The fields that the record has no place for go to `unknown`.
pub fn decode<'a, R>(bytes: &'a [u8], unknown: &mut UnknownFields) -> Result<R, Rejected>
where
    R: Decode<'a, ()> + Encode<()> + CborLen<()>,
{
    let decoded = minicbor::decode::<R>(bytes);
    match &decoded {
        // Nearly always it has nothing more than what was decoded.
        Ok(record) if minicbor::len(record) == bytes.len() => {}
        Ok(record) => *unknown = UnknownFields::find(bytes, Some(encode(record, None).expose()))?,
        // A feature that it needs is the better explanation.
        Err(_) => _ = UnknownFields::find(bytes, None)?,
    }
    Ok(decoded?)
}

/// Writes into a buffer that is large enough, and otherwise only counts.
struct Writer<'a> {
    buffer: &'a mut [u8],
    len: usize,
}

impl Write for Writer<'_> {
    type Error = Infallible;

    #[inline(always)]
    fn write_all(&mut self, bytes: &[u8]) -> Result<(), Infallible> {
        match (self.buffer.get_mut(self.len..self.len + bytes.len()), bytes) {
            // Most pieces are this short, and a call to copy them would take most of the time.
            (Some([place]), [byte]) => *place = *byte,
            (Some(place), _) => place.copy_from_slice(bytes),
            (None, _) => {}
        }
        self.len += bytes.len();
        Ok(())
    }
}

/// Returns the record's length, whether or not it fits the buffer.
#[expect(
    clippy::expect_used,
    reason = "no input can make plain data fail to encode"
)]
fn write_into(buffer: &mut [u8], record: &impl Encode<()>) -> usize {
    let mut writer = Writer { buffer, len: 0 };
    minicbor::encode(record, &mut writer).expect("a record encodes");
    writer.len
}

/// No buffer is grown, since that would leave copies of keys behind.
fn to_bytes(record: &impl Encode<()>) -> Secret {
    let mut first_try = [0; USUAL_LEN];
    let len = write_into(&mut first_try, record);
    let bytes = first_try.get(..len).map(<[u8]>::to_vec);
    wipe(first_try.get_mut(..len.min(USUAL_LEN)).unwrap_or_default());
    Secret::from(bytes.unwrap_or_else(|| {
        let mut bytes = vec![0; len];
        write_into(&mut bytes, record);
        bytes
    }))
}

#[expect(clippy::expect_used, reason = "these bytes were just encoded")]
pub fn encode(record: &impl Encode<()>, unknown: Option<&UnknownFields>) -> Secret {
    let known = to_bytes(record);
    let Some(UnknownFields(unknown)) = unknown else {
        return known;
    };
    let own = fields(known.expose()).expect("a record is a map");
    let all: Vec<_> = (own.into_iter().map(|(_, field)| field))
        .chain(unknown.iter().map(Secret::expose))
        .collect();
    let mut head = Encoder::new(Cursor::new([0; MAP_HEAD]));
    head.map(all.len() as u64).expect("the head fits");
    let head = head.into_writer();
    let head = head.get_ref().get(..head.position()).unwrap_or_default();
    [&[head], &all[..]].concat().concat().into()
}
