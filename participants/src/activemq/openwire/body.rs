//! The bodies of text, bytes and map messages.

use std::io::{ErrorKind, Read};

use bytes::{Bytes, BytesMut};
use flate2::bufread::ZlibDecoder;
use simd_cesu8::mutf8;

use super::primitive::{Reader, Writer, text};
use super::value::{Map, decode_map};
use super::{CodecError, Result, WireMessage, message_type};

/// A body that this client understands.
#[derive(Debug, Clone, PartialEq)]
pub enum Content {
    /// Of a text message.
    Text(String),
    /// Of a bytes message.
    Bytes(Bytes),
    /// Of a map message.
    Map(Map),
}

/// Reads the body of `message`, inflating it to at most `limit` bytes. The other types, serialized
/// Java objects above all, are never looked into: they give `None`.
pub fn decode(message: &WireMessage, limit: usize) -> Result<Option<Content>> {
    let content = message.content.clone().unwrap_or_default();
    let is_deflated = message.compressed && !content.is_empty();
    let plain = || match is_deflated {
        true => inflate(&content, limit),
        false => Ok(content.clone()),
    };
    Ok(Some(match message.kind {
        message_type::BYTES if is_deflated => Content::Bytes(inflate_bytes(content, limit)?),
        message_type::BYTES => Content::Bytes(content),
        message_type::TEXT if content.is_empty() => Content::Text(String::new()),
        message_type::TEXT => Content::Text(decode_text(plain()?)?),
        message_type::MAP if content.is_empty() => Content::Map(Map::new()),
        message_type::MAP => Content::Map(decode_map(plain()?)?),
        _ => return Ok(None),
    }))
}

/// The content of a text message.
pub fn encode_text(text: &str) -> Result<Bytes> {
    let mut out = BytesMut::with_capacity(text.len() + 4);
    out.put_long(&mutf8::encode(text))?;
    Ok(out.freeze())
}

fn decode_text(content: Bytes) -> Result<String> {
    const NULL: [u8; 4] = (-1i32).to_be_bytes();
    if *content == NULL {
        return Ok(String::new());
    }
    text(&Reader(content).long()?)
}

/// A bytes message puts its plain length in front of the deflated data.
fn inflate_bytes(content: Bytes, limit: usize) -> Result<Bytes> {
    let mut reader = Reader(content);
    let length = reader.i32()?;
    let plain = inflate(&reader.0, limit)?;
    match usize::try_from(length) == Ok(plain.len()) {
        true => Ok(plain),
        false => Err(CodecError::Truncated),
    }
}

fn inflate(deflated: &[u8], limit: usize) -> Result<Bytes> {
    let mut plain = Vec::new();
    let read = ZlibDecoder::new(deflated)
        .take(limit as u64 + 1)
        .read_to_end(&mut plain);
    // Artemis flushes its streams without ending them. Every body states its own length, so one
    // that is really cut short is still caught.
    if read.is_err_and(|error| error.kind() != ErrorKind::UnexpectedEof) {
        return Err(CodecError::Malformed("a compressed body is corrupt"));
    }
    if plain.len() > limit {
        let what = "a body, once decompressed,";
        return Err(CodecError::TooLarge { what, limit });
    }
    Ok(plain.into())
}
