//! Numbers, strings and byte arrays, as Java's data streams write them.

use std::borrow::Cow;

use bytes::{Buf, BufMut, Bytes, BytesMut};
use simd_cesu8::mutf8;

use super::{CodecError, Result};

/// Reads fields from the front of a frame. It allocates only for bytes that are really there.
pub(super) struct Reader(pub Bytes);

impl From<bytes::TryGetError> for CodecError {
    fn from(_: bytes::TryGetError) -> Self {
        Self::Truncated
    }
}

impl Reader {
    pub fn u8(&mut self) -> Result<u8> {
        Ok(self.0.try_get_u8()?)
    }

    pub fn bool(&mut self) -> Result<bool> {
        Ok(self.u8()? != 0)
    }

    pub fn u16(&mut self) -> Result<u16> {
        Ok(self.0.try_get_u16()?)
    }

    pub fn i32(&mut self) -> Result<i32> {
        Ok(self.0.try_get_i32()?)
    }

    pub fn i64(&mut self) -> Result<i64> {
        Ok(self.0.try_get_i64()?)
    }

    pub fn take(&mut self, length: usize) -> Result<Bytes> {
        if length > self.0.len() {
            return Err(CodecError::Truncated);
        }
        Ok(self.0.split_to(length))
    }

    /// Gives `read` the bytes after a 16-bit length.
    pub fn short<T>(&mut self, read: impl FnOnce(&[u8]) -> T) -> Result<T> {
        let length = usize::from(self.u16()?);
        let value = read(self.0.get(..length).ok_or(CodecError::Truncated)?);
        self.0.advance(length);
        Ok(value)
    }

    /// Bytes after a 32-bit length.
    pub fn long(&mut self) -> Result<Bytes> {
        let length = usize::try_from(self.i32()?);
        self.take(length.map_err(|_| CodecError::Malformed("a length is negative"))?)
    }

    /// A field that starts with a presence byte.
    pub fn optional<T>(&mut self, read: impl FnOnce(&mut Self) -> Result<T>) -> Result<Option<T>> {
        self.bool()?.then(|| read(self)).transpose()
    }

    /// A header. Half a surrogate pair, which Java allows, becomes U+FFFD.
    pub fn string(&mut self) -> Result<Option<String>> {
        self.optional(|reader| reader.short(lossy_text))
    }

    pub fn bytes(&mut self) -> Result<Option<Bytes>> {
        self.optional(Self::long)
    }

    /// Runs `read`, and returns the bytes that it consumed too.
    pub fn capture<T>(&mut self, read: impl FnOnce(&mut Self) -> Result<T>) -> Result<(T, Bytes)> {
        let mut consumed = self.0.clone();
        let value = read(self)?;
        consumed.truncate(consumed.len() - self.0.len());
        Ok((value, consumed))
    }
}

/// Decodes modified or standard UTF-8: ActiveMQ's clients write both.
pub(super) fn text(bytes: &[u8]) -> Result<String> {
    let decoded = mutf8::decode(bytes).map(Cow::into_owned);
    decoded.map_err(|_| CodecError::Malformed("a string is not valid Unicode"))
}

pub(super) fn lossy_text(bytes: &[u8]) -> String {
    mutf8::decode_lossy(bytes).into_owned()
}

/// Writes fields. Whatever has a length can be too long for it.
pub(super) trait Writer: BufMut {
    fn put_bool(&mut self, value: bool) {
        self.put_u8(value.into());
    }

    /// So many nulls, falses or bytes of a zero.
    fn put_zeros(&mut self, count: usize) {
        self.put_bytes(0, count);
    }

    fn put_short(&mut self, bytes: &[u8]) -> Result<()> {
        let length = u16::try_from(bytes.len()).map_err(|_| CodecError::TooLarge {
            what: "a name or header",
            limit: u16::MAX.into(),
        })?;
        self.put_u16(length);
        self.put_slice(bytes);
        Ok(())
    }

    fn put_length(&mut self, length: usize) -> Result<()> {
        self.put_i32(i32::try_from(length).map_err(|_| CodecError::TooLarge {
            what: "a value",
            limit: i32::MAX as usize,
        })?);
        Ok(())
    }

    fn put_long(&mut self, bytes: &[u8]) -> Result<()> {
        self.put_length(bytes.len())?;
        self.put_slice(bytes);
        Ok(())
    }

    fn put_string(&mut self, value: Option<&str>) -> Result<()> {
        self.put_bool(value.is_some());
        value.map_or(Ok(()), |value| self.put_short(&mutf8::encode(value)))
    }

    fn put_array(&mut self, value: Option<&[u8]>) -> Result<()> {
        self.put_bool(value.is_some());
        value.map_or(Ok(()), |value| self.put_long(value))
    }

    /// The start of a nested object that is not null.
    fn put_object(&mut self, tag: u8) {
        self.put_slice(&[1, tag]);
    }
}

impl Writer for BytesMut {}
