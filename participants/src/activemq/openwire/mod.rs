//! OpenWire version 12 in its loose encoding, without the cache: bytes in, bytes out, no I/O.
//!
//! A frame is a big-endian `i32` length, a type byte and untagged fields. Only what a client sends
//! is encoded ([`Encoder`]) and only what a broker sends is decoded ([`decode`]).
//!
//! Decoding has two levels. A frame that does not parse ends the connection. The body and the
//! properties of a message are written by other clients, and the broker may never have looked at
//! them, so they stay bytes until [`body`] and [`value`] are asked: one bad message cannot take
//! down its consumer.
//!
//! This module uses nothing else of the crate, so that the fuzz target can compile it alone.

pub mod body;
mod decode;
mod encode;
mod primitive;
#[cfg(test)]
mod tests;
mod types;
pub mod value;

pub use decode::{decode, split_frame};
pub use encode::{Encoder, Packed};
pub use types::*;

/// The protocol version that both ends must speak.
pub const VERSION: i32 = 12;

/// How deep objects, maps and lists may nest.
pub const MAX_DEPTH: usize = 32;

/// How many values one set of properties or one map body may hold, nested ones included.
pub const MAX_VALUES: usize = 100_000;

/// Bytes that cannot be read, or a value that cannot be written.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum CodecError {
    /// A frame, or a body once inflated, is past the limit.
    #[error("{what} is larger than the limit of {limit} bytes")]
    TooLarge {
        /// What was measured.
        what: &'static str,
        /// The most that it may be.
        limit: usize,
    },
    /// Past [`MAX_DEPTH`].
    #[error("values are nested more than {MAX_DEPTH} deep")]
    TooDeep,
    /// Past [`MAX_VALUES`].
    #[error("a map holds more than {MAX_VALUES} values")]
    TooMany,
    /// A field runs past the end of its frame.
    #[error("the data ends in the middle of a field")]
    Truncated,
    /// A type byte that does not belong where it stands.
    #[error("unexpected OpenWire type {0}")]
    UnexpectedType(u8),
    /// Anything else that breaks the format.
    #[error("{0}")]
    Malformed(&'static str),
}

type Result<T> = std::result::Result<T, CodecError>;
