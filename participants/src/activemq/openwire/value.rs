//! Primitive maps: the properties of a message, and the body of a map message.

use bytes::{BufMut, Bytes, BytesMut};
use simd_cesu8::mutf8;

use super::primitive::{Reader, Writer, lossy_text};
use super::{CodecError, MAX_DEPTH, MAX_VALUES, Result};

/// Entries in the order in which they were written.
pub type Map = Vec<(String, Primitive)>;

/// A value in a primitive map, named after its Java type.
#[derive(Debug, Clone, PartialEq)]
#[allow(missing_docs)]
pub enum Primitive {
    Null,
    Bool(bool),
    Byte(i8),
    Char(u16),
    Short(i16),
    Int(i32),
    Long(i64),
    Double(f64),
    Float(f32),
    String(String),
    Bytes(Bytes),
    Map(Map),
    List(Vec<Primitive>),
}

const USUAL_MAP_BYTES: usize = 128;

/// Reads a primitive map.
pub fn decode_map(bytes: Bytes) -> Result<Map> {
    let mut budget = MAX_VALUES;
    read_map(&mut Reader(bytes), 0, &mut budget)
}

/// Writes a primitive map, unless [`decode_map`] would refuse it.
pub fn encode_map(map: &[(String, Primitive)]) -> Result<Bytes> {
    let (mut out, mut budget) = (BytesMut::with_capacity(USUAL_MAP_BYTES), MAX_VALUES);
    write_map(&mut out, map, 0, &mut budget)?;
    Ok(out.freeze())
}

/// Accounts for a map or list. A null takes one byte on the wire and many in memory, so the size
/// of the frame is not limit enough.
fn enter(count: usize, depth: usize, budget: &mut usize) -> Result<usize> {
    if depth > MAX_DEPTH {
        return Err(CodecError::TooDeep);
    }
    *budget = budget.checked_sub(count).ok_or(CodecError::TooMany)?;
    Ok(count)
}

fn read_count(reader: &mut Reader, depth: usize, budget: &mut usize) -> Result<usize> {
    // A negative count stands for null.
    enter(usize::try_from(reader.i32()?).unwrap_or(0), depth, budget)
}

fn read_map(reader: &mut Reader, depth: usize, budget: &mut usize) -> Result<Map> {
    (0..read_count(reader, depth, budget)?)
        .map(|_| {
            let key = reader.short(lossy_text)?;
            Ok((key, read_value(reader, depth + 1, budget)?))
        })
        .collect()
}

fn read_value(reader: &mut Reader, depth: usize, budget: &mut usize) -> Result<Primitive> {
    Ok(match reader.u8()? {
        0 => Primitive::Null,
        1 => Primitive::Bool(reader.bool()?),
        2 => Primitive::Byte(reader.u8()?.cast_signed()),
        3 => Primitive::Char(reader.u16()?),
        4 => Primitive::Short(reader.u16()?.cast_signed()),
        5 => Primitive::Int(reader.i32()?),
        6 => Primitive::Long(reader.i64()?),
        7 => Primitive::Double(f64::from_bits(reader.i64()?.cast_unsigned())),
        8 => Primitive::Float(f32::from_bits(reader.i32()?.cast_unsigned())),
        9 => Primitive::String(reader.short(lossy_text)?),
        10 => Primitive::Bytes(reader.long()?),
        11 => Primitive::Map(read_map(reader, depth, budget)?),
        12 => Primitive::List(
            (0..read_count(reader, depth, budget)?)
                .map(|_| read_value(reader, depth + 1, budget))
                .collect::<Result<_>>()?,
        ),
        13 => Primitive::String(lossy_text(&reader.long()?)),
        other => return Err(CodecError::UnexpectedType(other)),
    })
}

fn write_map(
    out: &mut BytesMut,
    map: &[(String, Primitive)],
    depth: usize,
    budget: &mut usize,
) -> Result<()> {
    out.put_length(enter(map.len(), depth, budget)?)?;
    map.iter().try_for_each(|(key, value)| {
        out.put_short(&mutf8::encode(key))?;
        write_value(out, value, depth + 1, budget)
    })
}

fn write_value(
    out: &mut BytesMut,
    value: &Primitive,
    depth: usize,
    budget: &mut usize,
) -> Result<()> {
    let mut tagged = |tag: u8, bytes: &[u8]| {
        out.put_u8(tag);
        out.put_slice(bytes);
    };
    match value {
        Primitive::Null => tagged(0, &[]),
        Primitive::Bool(value) => tagged(1, &[u8::from(*value)]),
        Primitive::Byte(value) => tagged(2, &value.to_be_bytes()),
        Primitive::Char(value) => tagged(3, &value.to_be_bytes()),
        Primitive::Short(value) => tagged(4, &value.to_be_bytes()),
        Primitive::Int(value) => tagged(5, &value.to_be_bytes()),
        Primitive::Long(value) => tagged(6, &value.to_be_bytes()),
        Primitive::Double(value) => tagged(7, &value.to_be_bytes()),
        Primitive::Float(value) => tagged(8, &value.to_be_bytes()),
        Primitive::String(value) => write_string(out, value, depth)?,
        Primitive::Bytes(value) => {
            out.put_u8(10);
            out.put_long(value)?;
        }
        Primitive::Map(map) => {
            out.put_u8(11);
            write_map(out, map, depth, budget)?;
        }
        Primitive::List(list) => {
            out.put_u8(12);
            out.put_length(enter(list.len(), depth, budget)?)?;
            for item in list {
                write_value(out, item, depth + 1, budget)?;
            }
        }
    }
    Ok(())
}

/// Java writes these strings in modified UTF-8, but reads those of the outermost map as standard
/// UTF-8. Writing what it reads keeps emoji and NUL whole.
fn write_string(out: &mut BytesMut, value: &str, depth: usize) -> Result<()> {
    let bytes = match depth {
        1 => value.as_bytes().into(),
        _ => mutf8::encode(value),
    };
    if u16::try_from(bytes.len()).is_ok() {
        out.put_u8(9);
        out.put_short(&bytes)
    } else {
        out.put_u8(13);
        out.put_long(&bytes)
    }
}
