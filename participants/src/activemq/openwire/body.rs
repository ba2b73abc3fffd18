//! The bodies of text, bytes and map messages.

use std::io::Read;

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
    // A bytes message puts its plain length in front of the deflated data.
    let plain = |prefix: usize| match message.content.clone() {
        Some(content) if message.compressed && !content.is_empty() => {
            inflate(content.get(prefix..).ok_or(CodecError::Truncated)?, limit)
        }
        content => Ok(content.unwrap_or_default()),
    };
    Ok(Some(match message.kind {
        message_type::BYTES => Content::Bytes(plain(4)?),
        message_type::TEXT => Content::Text(decode_text(plain(0)?)?),
        message_type::MAP => match plain(0)? {
            content if content.is_empty() => Content::Map(Map::new()),
            content => Content::Map(decode_map(content)?),
        },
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
    if content.is_empty() || *content == NULL {
        return Ok(String::new());
    }
    text(&Reader(content).long()?)
}

fn inflate(deflated: &[u8], limit: usize) -> Result<Bytes> {
    let mut plain = Vec::new();
    ZlibDecoder::new(deflated)
        .take(limit as u64 + 1)
        .read_to_end(&mut plain)
        .map_err(|_| CodecError::Malformed("a compressed body is corrupt"))?;
    if plain.len() > limit {
        let what = "a body, once decompressed,";
        return Err(CodecError::TooLarge { what, limit });
    }
    Ok(plain.into())
}
