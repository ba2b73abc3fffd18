//! Frames from the broker.

use bytes::{Buf, Bytes, BytesMut};

use super::primitive::Reader;
use super::types::tag;
use super::value::{Primitive, decode_map};
use super::{
    Address, CodecError, Dispatch, Exception, Incoming, MAX_DEPTH, Receipt, Reply, Result,
    WireFormat, WireMessage, WireXid, message_type,
};

/// Takes the first frame off `buffer`, without its length, once all of it is there. A length past
/// `limit` is refused at once, before anything is allocated for it.
pub fn split_frame(buffer: &mut BytesMut, limit: usize) -> Result<Option<Bytes>> {
    let Some(&prefix) = buffer.first_chunk() else {
        return Ok(None);
    };
    let length = u32::from_be_bytes(prefix) as usize;
    if length > limit {
        let what = "a frame from the broker";
        return Err(CodecError::TooLarge { what, limit });
    }
    if buffer.len() - prefix.len() < length {
        return Ok(None);
    }
    buffer.advance(prefix.len());
    Ok(Some(buffer.split_to(length).freeze()))
}

/// Reads a frame that [`split_frame`] returned.
pub fn decode(frame: Bytes) -> Result<Incoming> {
    let reader = &mut Reader(frame);
    let kind = reader.u8()?;
    match kind {
        tag::EMPTY => return Ok(Incoming::Other),
        tag::WIRE_FORMAT => return wire_format(reader).map(Incoming::WireFormat),
        _ => {}
    }
    let _command_id = reader.i32()?;
    let answer = reader.bool()?;
    Ok(match kind {
        tag::BROKER_INFO => broker_info(reader)?,
        tag::KEEP_ALIVE => Incoming::KeepAlive { answer },
        tag::SHUTDOWN => Incoming::Shutdown,
        tag::CONNECTION_ERROR => Incoming::Error(exception(reader)?),
        tag::CONSUMER_CONTROL => {
            address(reader)?;
            match reader.bool()? {
                true => Incoming::ConsumerClosed(consumer_id(reader)?),
                false => Incoming::Other,
            }
        }
        tag::MESSAGE_DISPATCH => dispatch(reader)?,
        tag::RESPONSE => Incoming::Reply(reader.i32()?, Reply::Done),
        tag::INTEGER_RESPONSE => Incoming::Reply(reader.i32()?, Reply::Integer(reader.i32()?)),
        tag::ARRAY_RESPONSE => Incoming::Reply(reader.i32()?, Reply::Xids(xids(reader)?)),
        tag::EXCEPTION_RESPONSE => {
            Incoming::Reply(reader.i32()?, Reply::Failed(exception(reader)?))
        }
        _ => Incoming::Other,
    })
}

fn wire_format(reader: &mut Reader) -> Result<WireFormat> {
    if *reader.take(8)? != *b"ActiveMQ" {
        return Err(CodecError::Malformed("the greeting is not ActiveMQ's"));
    }
    let version = reader.i32()?;
    let properties = reader.bytes()?.map(decode_map).transpose()?;
    let positive = |name: &str| {
        properties.iter().flatten().find_map(|entry| match entry {
            (key, Primitive::Long(value @ 1..)) if key == name => Some(value.cast_unsigned()),
            _ => None,
        })
    };
    Ok(WireFormat {
        version,
        max_inactivity: positive("MaxInactivityDuration"),
        max_frame: positive("MaxFrameSize"),
    })
}

fn broker_info(reader: &mut Reader) -> Result<Incoming> {
    let id = object(reader, tag::BROKER_ID, Reader::string)?.flatten();
    let _url = reader.string()?;
    skip_array(reader, 0)?;
    Ok(Incoming::Broker {
        id: id.unwrap_or_default(),
        name: reader.string()?.unwrap_or_default(),
    })
}

fn exception(reader: &mut Reader) -> Result<Exception> {
    let (class, text) = reader
        .optional(|reader| Ok((reader.string()?, reader.string()?)))?
        .unwrap_or_default();
    Ok(Exception {
        class: class.unwrap_or_default(),
        text: text.unwrap_or_default(),
    })
}

fn xids(reader: &mut Reader) -> Result<Vec<WireXid>> {
    let count = reader.optional(Reader::u16)?.unwrap_or(0);
    let mut xids = Vec::new();
    for _ in 0..count {
        xids.extend(object(reader, tag::XA_TRANSACTION_ID, |reader| {
            Ok(WireXid {
                format: reader.i32()?,
                global: reader.bytes()?.unwrap_or_default(),
                branch: reader.bytes()?.unwrap_or_default(),
            })
        })?);
    }
    // The count has 16 bits and wraps. Taking its word would hide prepared branches.
    if !reader.0.is_empty() {
        return Err(CodecError::Malformed(
            "the broker holds more prepared branches than OpenWire can list",
        ));
    }
    Ok(xids)
}

fn dispatch(reader: &mut Reader) -> Result<Incoming> {
    let consumer = consumer_id(reader)?;
    let (_, destination) = reader.capture(address)?;
    let Some(kind) = reader.optional(Reader::u8)? else {
        return Ok(Incoming::Dispatch(consumer, None));
    };
    let ((id, sequence), message_id, message) = message(reader, kind, 1)?;
    let dispatch = Dispatch {
        id,
        receipt: Receipt {
            destination,
            message_id,
            sequence,
        },
        redeliveries: reader.i32()?.try_into().unwrap_or(0),
        message,
    };
    Ok(Incoming::Dispatch(consumer, Some(Box::new(dispatch))))
}

/// A message, after its id as [`message_id`] reads it and as it came.
fn message(
    reader: &mut Reader,
    kind: u8,
    depth: usize,
) -> Result<((String, i64), Bytes, WireMessage)> {
    if !(message_type::PLAIN..=message_type::BLOB).contains(&kind) {
        return Err(CodecError::UnexpectedType(kind));
    }
    // The command header, producer, destination, transaction and original destination.
    skip(reader, "4boooo", depth)?;
    let (id, raw_id) = reader.capture(message_id)?;
    skip(reader, "o", depth)?;
    let mut message = WireMessage {
        kind,
        group: reader.string()?,
        ..WireMessage::default()
    };
    let _group_sequence = reader.i32()?;
    message.correlation_id = reader.string()?;
    let _persistent = reader.bool()?;
    message.expiration = reader.i64()?;
    message.priority = reader.u8()?;
    message.reply_to = address(reader)?;
    message.timestamp = reader.i64()?;
    message.jms_type = reader.string()?;
    message.content = reader.bytes()?;
    message.properties = reader.bytes()?;
    // An advisory's payload, and the target consumer.
    skip(reader, "oo", depth)?;
    message.compressed = reader.bool()?;
    // The broker's own bookkeeping.
    skip(reader, "4a8sbba88b", depth)?;
    if kind == message_type::BLOB {
        // Where its file is stands in for the body.
        message.content = Some(reader.capture(|reader| skip(reader, "ssb", depth))?.1);
    }
    Ok((id, raw_id, message))
}

/// The id as JMS shows it, and the broker's sequence number.
fn message_id(reader: &mut Reader) -> Result<(String, i64)> {
    let id = object(reader, tag::MESSAGE_ID, |reader| {
        let text = reader.string()?;
        let producer = object(reader, tag::PRODUCER_ID, |reader| {
            Ok((reader.string()?, reader.i64()?, reader.i64()?))
        })?;
        let number = reader.i64()?;
        let id = text.unwrap_or_else(|| {
            let (connection, producer, session) = producer.unwrap_or_default();
            let connection = connection.unwrap_or_default();
            format!("{connection}:{session}:{producer}:{number}")
        });
        Ok((id, reader.i64()?))
    })?;
    id.ok_or(CodecError::Malformed("a message has no id"))
}

fn consumer_id(reader: &mut Reader) -> Result<i64> {
    let id = object(reader, tag::CONSUMER_ID, |reader| {
        skip(reader, "s8", 0)?;
        reader.i64()
    })?;
    id.ok_or(CodecError::Malformed("a consumer has no id"))
}

fn address(reader: &mut Reader) -> Result<Option<Address>> {
    reader.optional(|reader| match reader.u8()? {
        kind @ tag::QUEUE..=tag::TEMPORARY_TOPIC => Ok(Address {
            topic: matches!(kind, tag::TOPIC | tag::TEMPORARY_TOPIC),
            temporary: kind >= tag::TEMPORARY_QUEUE,
            name: reader.string()?.unwrap_or_default(),
        }),
        other => Err(CodecError::UnexpectedType(other)),
    })
}

/// A nested object that is null or of the type `expected`.
fn object<T>(
    reader: &mut Reader,
    expected: u8,
    read: impl FnOnce(&mut Reader) -> Result<T>,
) -> Result<Option<T>> {
    reader.optional(|reader| match reader.u8()? {
        kind if kind == expected => read(reader),
        other => Err(CodecError::UnexpectedType(other)),
    })
}

/// Passes over fields, one for each letter of `layout`: `b` a byte, `4` and `8` numbers of that
/// width, `s` a string, `y` a byte array, `o` an object and `a` an array of objects.
fn skip(reader: &mut Reader, layout: &str, depth: usize) -> Result<()> {
    layout.bytes().try_for_each(|field| match field {
        b'b' => reader.u8().map(drop),
        b'4' => reader.i32().map(drop),
        b'8' => reader.i64().map(drop),
        b's' => reader.optional(|reader| reader.short(|_| ())).map(drop),
        b'y' => reader.bytes().map(drop),
        b'a' => skip_array(reader, depth),
        _ => skip_object(reader, depth + 1),
    })
}

fn skip_array(reader: &mut Reader, depth: usize) -> Result<()> {
    let count = reader.optional(Reader::u16)?.unwrap_or(0);
    (0..count).try_for_each(|_| skip_object(reader, depth + 1))
}

/// Objects carry no length, so passing over one takes its layout. Besides ids, these are the
/// payloads of advisory messages.
fn skip_object(reader: &mut Reader, depth: usize) -> Result<()> {
    let Some(kind) = reader.optional(Reader::u8)? else {
        return Ok(());
    };
    if depth > MAX_DEPTH {
        return Err(CodecError::TooDeep);
    }
    let layout = match kind {
        tag::QUEUE..=tag::TEMPORARY_TOPIC | tag::CONNECTION_ID | tag::BROKER_ID => "s",
        tag::SESSION_ID => "s8",
        tag::CONSUMER_ID | tag::PRODUCER_ID => "s88",
        tag::MESSAGE_ID => "so88",
        tag::LOCAL_TRANSACTION_ID => "8o",
        tag::XA_TRANSACTION_ID => "4yy",
        tag::BROKER_INFO => "4bosasbbbbb8ss",
        tag::CONNECTION_INFO => "4bosssabbbbbs",
        tag::CONSUMER_INFO => "4bobo44bsssbbbbaobbba",
        tag::PRODUCER_INFO => "4booab4",
        tag::DESTINATION_INFO => "4boob8a",
        tag::REMOVE_SUBSCRIPTION => "4boss",
        tag::REMOVE_INFO => "4bo8",
        _ => return message(reader, kind, depth).map(drop),
    };
    skip(reader, layout, depth)
}
