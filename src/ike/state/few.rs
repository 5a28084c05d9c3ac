//! A list that nearly always has one item, and then needs no memory of its own.

use std::ops::Deref;

use minicbor::encode::Write;
use minicbor::{CborLen, Decode, Decoder, Encode, Encoder, decode, encode};

pub enum Few<T> {
    One([T; 1]),
    Other(Vec<T>),
}

impl<T> Few<T> {
    pub fn of<'a, S>(items: &'a [S], convert: impl Fn(&'a S) -> T) -> Self {
        match items {
            [one] => Self::One([convert(one)]),
            _ => Self::Other(items.iter().map(convert).collect()),
        }
    }
}

impl<T> Deref for Few<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        match self {
            Self::One(one) => one,
            Self::Other(list) => list,
        }
    }
}

impl<C, T: Encode<C>> Encode<C> for Few<T> {
    fn encode<W: Write>(
        &self,
        to: &mut Encoder<W>,
        cx: &mut C,
    ) -> Result<(), encode::Error<W::Error>> {
        (**self).encode(to, cx)
    }
}

impl<C, T: CborLen<C>> CborLen<C> for Few<T> {
    fn cbor_len(&self, cx: &mut C) -> usize {
        (**self).cbor_len(cx)
    }
}

impl<'b, C, T: Decode<'b, C>> Decode<'b, C> for Few<T> {
    fn decode(from: &mut Decoder<'b>, cx: &mut C) -> Result<Self, decode::Error> {
        let start = from.position();
        if from.array()? == Some(1) {
            return Ok(Self::One([from.decode_with(cx)?]));
        }
        from.set_position(start);
        from.decode_with(cx).map(Self::Other)
    }
}
