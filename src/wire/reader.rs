//! The one bounds-checked reader under all parsing, and its writing counterpart.

use super::ParseError;

pub(super) struct Reader<'a>(&'a [u8]);

impl<'a> Reader<'a> {
    pub fn new(bytes: &'a [u8]) -> Self {
        Self(bytes)
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn take(&mut self, len: usize) -> Result<&'a [u8], ParseError> {
        self.0.split_off(..len).ok_or(ParseError::Truncated)
    }

    pub fn array<const N: usize>(&mut self) -> Result<[u8; N], ParseError> {
        self.take(N)?.try_into().map_err(|_| ParseError::Truncated)
    }

    pub fn u8(&mut self) -> Result<u8, ParseError> {
        self.array().map(u8::from_be_bytes)
    }

    pub fn u16(&mut self) -> Result<u16, ParseError> {
        self.array().map(u16::from_be_bytes)
    }

    pub fn u32(&mut self) -> Result<u32, ParseError> {
        self.array().map(u32::from_be_bytes)
    }

    pub fn rest(self) -> &'a [u8] {
        self.0
    }

    /// Reads the frame that payloads, proposals, transforms and selectors share: two bytes, then
    /// a length that counts these four, then the body.
    pub fn frame(&mut self) -> Result<([u8; 2], Reader<'a>), ParseError> {
        let lead = self.array()?;
        let len = usize::from(self.u16()?).checked_sub(4);
        let body = self.take(len.ok_or(ParseError::Malformed("length field"))?)?;
        Ok((lead, Self(body)))
    }

    pub fn finish(self, what: &'static str) -> Result<(), ParseError> {
        self.is_empty()
            .then_some(())
            .ok_or(ParseError::Malformed(what))
    }
}

/// Writes the frame that [`Reader::frame`] reads.
pub(super) fn write_frame(out: &mut Vec<u8>, lead: [u8; 2], body: impl FnOnce(&mut Vec<u8>)) {
    let start = out.len();
    out.extend(lead);
    out.extend([0, 0]);
    body(out);
    let len = (out.len() - start) as u16;
    if let Some(field) = out.get_mut(start + 2..start + 4) {
        field.copy_from_slice(&len.to_be_bytes());
    }
}
