//! Frames for the broker.

use bytes::{BufMut, Bytes, BytesMut};

use super::primitive::Writer;
use super::types::tag;
use super::value::{Primitive, encode_map};
use super::{
    AckKind, Address, ConsumerInfo, Receipt, Result, Subscription, TxId, VERSION, Verb,
    WireMessage, message_type,
};

/// A connection has one session, and that session one producer.
const ONLY: i64 = 1;
/// Enough for a transaction with one small message.
const USUAL_WRITE_BYTES: usize = 2048;

/// The parts of a send that are the same on any connection and in any transaction.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Packed {
    /// The type of the message, then its destination.
    pub head: Bytes,
    /// Everything after its id.
    pub tail: Bytes,
}

impl Packed {
    /// More than the ids and the xid add to a send.
    const FRAMING: usize = 512;

    /// Encodes a persistent `message` for `to`.
    pub fn new(to: &Address, message: &WireMessage) -> Result<Self> {
        let sizes =
            [&message.content, &message.properties].map(|part| part.as_ref().map_or(0, Bytes::len));
        let mut out = BytesMut::with_capacity(sizes[0] + sizes[1] + 192);
        out.put_u8(message.kind);
        put_address(&mut out, Some(to))?;
        let head = out.split().freeze();

        let (content, blob) = match message.content.as_deref() {
            Some(location) if message.kind == message_type::BLOB => (None, location),
            content => (content, &[][..]),
        };
        out.put_zeros(1); // The original transaction.
        out.put_string(message.group.as_deref())?;
        out.put_i32(0); // Its number in the group.
        out.put_string(message.correlation_id.as_deref())?;
        out.put_bool(true); // Persistent.
        out.put_i64(message.expiration);
        out.put_u8(message.priority);
        put_address(&mut out, message.reply_to.as_ref())?;
        out.put_i64(message.timestamp);
        out.put_string(message.jms_type.as_deref())?;
        out.put_array(content)?;
        out.put_array(message.properties.as_deref())?;
        out.put_zeros(2); // An advisory's payload, and the target consumer.
        out.put_bool(message.compressed);
        out.put_zeros(4 + 1 + 8 + 1 + 2 + 1 + 8 + 8 + 1); // The broker's own bookkeeping.
        out.put_slice(blob);
        let tail = out.freeze();
        Ok(Self { head, tail })
    }

    /// Its destination as it is encoded, if that is a queue.
    pub fn queue(&self) -> Option<&[u8]> {
        self.head
            .get(1..)
            .filter(|address| address.starts_with(&[1, tag::QUEUE]))
    }

    /// A little more than the size of its frame.
    pub fn frame_size(&self) -> usize {
        self.head.len() + self.tail.len() + Self::FRAMING
    }
}

/// Writes the commands of one connection into a buffer.
///
/// Each command takes `reply`: the id under which the broker is to answer it, or `None` for no
/// answer. A command that fails leaves nothing behind.
#[derive(Debug)]
pub struct Encoder {
    connection: String,
    /// Classic silently drops a message whose id it has seen, so no number is used twice.
    sent: i64,
    out: BytesMut,
}

impl Encoder {
    /// For the connection with this id, which no other may ever have.
    pub fn new(connection: String) -> Self {
        Self {
            connection,
            sent: 0,
            out: BytesMut::new(),
        }
    }

    /// Whether nothing has been written since the last [`Encoder::take`].
    pub fn is_empty(&self) -> bool {
        self.out.is_empty()
    }

    /// Takes what has been written.
    pub fn take(&mut self) -> Bytes {
        // A buffer that was split would keep the room of its largest message for good.
        std::mem::take(&mut self.out).freeze()
    }

    /// The greeting: the plainest encoding, and our limits.
    pub fn wire_format(&mut self, max_inactivity_ms: i64, max_frame: i64) -> Result<()> {
        let properties = [
            ("TightEncodingEnabled", Primitive::Bool(false)),
            ("CacheEnabled", Primitive::Bool(false)),
            ("SizePrefixDisabled", Primitive::Bool(false)),
            ("StackTraceEnabled", Primitive::Bool(false)),
            ("TcpNoDelayEnabled", Primitive::Bool(true)),
            ("MaxInactivityDuration", Primitive::Long(max_inactivity_ms)),
            // The misspelling is the protocol's.
            ("MaxInactivityDurationInitalDelay", Primitive::Long(10_000)),
            ("MaxFrameSize", Primitive::Long(max_frame)),
        ];
        let properties = encode_map(&properties.map(|(key, value)| (key.to_owned(), value)))?;
        self.frame(tag::WIRE_FORMAT, |out, _| {
            out.put_slice(b"ActiveMQ");
            out.put_i32(VERSION);
            out.put_array(Some(&properties))
        })
    }

    /// Logs in.
    pub fn connection_info(
        &mut self,
        reply: Option<i32>,
        client_id: &str,
        user: Option<&str>,
        password: Option<&str>,
    ) -> Result<()> {
        self.command(tag::CONNECTION_INFO, reply, |out, connection| {
            put_id(out, tag::CONNECTION_ID, connection, &[])?;
            out.put_string(Some(client_id))?;
            out.put_string(password)?;
            out.put_string(user)?;
            // No broker path and no address of our own. The last two flags, fault tolerance and
            // reconnection, would let the broker drop sends as duplicates.
            out.put_slice(&[0, 0, 1, 1, 0, 0, 0]);
            Ok(())
        })
    }

    /// Opens the session.
    pub fn session_info(&mut self, reply: Option<i32>) -> Result<()> {
        self.command(tag::SESSION_INFO, reply, |out, connection| {
            put_id(out, tag::SESSION_ID, connection, &[ONLY])
        })
    }

    /// Opens the producer, for any destination. It has no window: given one, both brokers put off
    /// a send that finds no room, and carry on with the commands after it.
    pub fn producer_info(&mut self, reply: Option<i32>) -> Result<()> {
        self.command(tag::PRODUCER_INFO, reply, |out, connection| {
            put_id(out, tag::PRODUCER_ID, connection, &[ONLY, ONLY])?;
            out.put_zeros(3 + 4);
            Ok(())
        })
    }

    /// Opens a consumer.
    pub fn consumer_info(&mut self, reply: Option<i32>, info: &ConsumerInfo<'_>) -> Result<()> {
        self.command(tag::CONSUMER_INFO, reply, |out, connection| {
            put_id(out, tag::CONSUMER_ID, connection, &[ONLY, info.id])?;
            out.put_bool(info.browser);
            put_address(out, Some(info.address))?;
            out.put_i32(info.prefetch);
            out.put_i32(0); // No limit on pending messages.
            out.put_bool(true); // Dispatched by the connection's own thread.
            out.put_string(info.selector)?;
            out.put_string(info.subscription.map(|durable| &*durable.client_id))?;
            out.put_string(info.subscription.map(|durable| &*durable.name))?;
            out.put_slice(&[0, info.exclusive.into(), 0]);
            out.put_zeros(1 + 2 + 3 + 1);
            Ok(())
        })
    }

    /// Closes a consumer. The broker counts a delivery for the messages up to the one with the
    /// sequence number `last_delivered`; -1 stands for none.
    pub fn remove_consumer(
        &mut self,
        reply: Option<i32>,
        consumer: i64,
        last_delivered: i64,
    ) -> Result<()> {
        self.command(tag::REMOVE_INFO, reply, |out, connection| {
            put_id(out, tag::CONSUMER_ID, connection, &[ONLY, consumer])?;
            out.put_i64(last_delivered);
            Ok(())
        })
    }

    /// Deletes a durable subscription.
    pub fn remove_subscription(
        &mut self,
        reply: Option<i32>,
        subscription: &Subscription,
    ) -> Result<()> {
        self.command(tag::REMOVE_SUBSCRIPTION, reply, |out, connection| {
            put_id(out, tag::CONNECTION_ID, connection, &[])?;
            out.put_string(Some(&subscription.name))?;
            out.put_string(Some(&subscription.client_id))
        })
    }

    /// Logs out and says goodbye.
    pub fn shutdown(&mut self) -> Result<()> {
        self.command(tag::REMOVE_INFO, None, |out, connection| {
            put_id(out, tag::CONNECTION_ID, connection, &[])?;
            out.put_i64(-1);
            Ok(())
        })?;
        self.command(tag::SHUTDOWN, None, |_, _| Ok(()))
    }

    /// A sign of life.
    pub fn keep_alive(&mut self) -> Result<()> {
        self.command(tag::KEEP_ALIVE, None, |_, _| Ok(()))
    }

    /// An XA verb. Only [`Verb::Recover`] goes without a transaction.
    pub fn transaction(&mut self, reply: Option<i32>, verb: Verb, tx: Option<&TxId>) -> Result<()> {
        self.command(tag::TRANSACTION_INFO, reply, |out, connection| {
            put_id(out, tag::CONNECTION_ID, connection, &[])?;
            put_tx(out, connection, tx)?;
            out.put_u8(verb as u8);
            Ok(())
        })
    }

    /// Creates the queue that [`Packed::queue`] gave, unless it exists.
    pub fn add_queue(&mut self, reply: Option<i32>, queue: &[u8]) -> Result<()> {
        self.command(tag::DESTINATION_INFO, reply, |out, connection| {
            put_id(out, tag::CONNECTION_ID, connection, &[])?;
            out.put_slice(queue);
            out.put_zeros(1 + 8 + 1); // Add, with no timeout and no broker path.
            Ok(())
        })
    }

    /// Sends a message, under a new id.
    pub fn send(&mut self, reply: Option<i32>, tx: &TxId, send: &Packed) -> Result<()> {
        let (&kind, destination) = send
            .head
            .split_first()
            .ok_or(super::CodecError::Truncated)?;
        self.sent += 1;
        let number = self.sent;
        self.out.reserve(send.head.len() + send.tail.len());
        self.command(kind, reply, |out, connection| {
            put_id(out, tag::PRODUCER_ID, connection, &[ONLY, ONLY])?;
            out.put_slice(destination);
            put_tx(out, connection, Some(tx))?;
            out.put_zeros(1); // The original destination.
            out.put_object(tag::MESSAGE_ID);
            out.put_string(None)?; // Artemis needs an id made of numbers, not a text.
            put_id(out, tag::PRODUCER_ID, connection, &[ONLY, ONLY])?;
            out.put_i64(number);
            out.put_i64(0);
            out.put_slice(&send.tail);
            Ok(())
        })
    }

    /// Acknowledges one message. A range could take in messages that other branches hold.
    pub fn ack(
        &mut self,
        reply: Option<i32>,
        tx: Option<&TxId>,
        consumer: i64,
        kind: AckKind,
        receipt: &Receipt,
    ) -> Result<()> {
        let (kind, count) = match kind {
            AckKind::Delivered(credit) => (0, credit),
            AckKind::Consumed => (2, 1),
            AckKind::Expired => (6, 1),
        };
        self.command(tag::MESSAGE_ACK, reply, |out, connection| {
            out.put_slice(&receipt.destination);
            put_tx(out, connection, tx)?;
            put_id(out, tag::CONSUMER_ID, connection, &[ONLY, consumer])?;
            out.put_u8(kind);
            out.put_slice(&receipt.message_id);
            out.put_slice(&receipt.message_id);
            out.put_i32(count);
            out.put_zeros(1); // No poison cause.
            Ok(())
        })
    }

    /// Asks for one message for a consumer without prefetch. The broker says at once when there is
    /// none.
    pub fn pull(&mut self, consumer: i64, from: &Address) -> Result<()> {
        self.command(tag::MESSAGE_PULL, None, |out, connection| {
            put_id(out, tag::CONSUMER_ID, connection, &[ONLY, consumer])?;
            put_address(out, Some(from))?;
            out.put_i64(-1);
            out.put_zeros(2);
            Ok(())
        })
    }

    fn command(
        &mut self,
        kind: u8,
        reply: Option<i32>,
        fields: impl FnOnce(&mut BytesMut, &str) -> Result<()>,
    ) -> Result<()> {
        self.frame(kind, |out, connection| {
            out.put_i32(reply.unwrap_or(0));
            out.put_bool(reply.is_some());
            fields(out, connection)
        })
    }

    fn frame(
        &mut self,
        kind: u8,
        fields: impl FnOnce(&mut BytesMut, &str) -> Result<()>,
    ) -> Result<()> {
        let start = self.out.len();
        self.out
            .reserve(if start == 0 { USUAL_WRITE_BYTES } else { 0 });
        self.out.put_u32(0);
        self.out.put_u8(kind);
        let written = fields(&mut self.out, &self.connection);
        match written {
            Ok(()) => {
                // Whoever sends has checked the size against a limit far below 4 GiB.
                let length = (self.out.len() - start - 4) as u32;
                self.out[start..start + 4].copy_from_slice(&length.to_be_bytes());
            }
            Err(_) => self.out.truncate(start),
        }
        written
    }
}

/// Every id is the connection's, followed by some numbers.
fn put_id(out: &mut BytesMut, kind: u8, connection: &str, numbers: &[i64]) -> Result<()> {
    out.put_object(kind);
    out.put_string(Some(connection))?;
    numbers.iter().for_each(|&number| out.put_i64(number));
    Ok(())
}

fn put_tx(out: &mut BytesMut, connection: &str, tx: Option<&TxId>) -> Result<()> {
    match tx {
        None => {
            out.put_zeros(1);
            Ok(())
        }
        Some(TxId::Local(number)) => {
            out.put_object(tag::LOCAL_TRANSACTION_ID);
            out.put_i64(*number);
            put_id(out, tag::CONNECTION_ID, connection, &[])
        }
        Some(TxId::Xa(xid)) => {
            out.put_object(tag::XA_TRANSACTION_ID);
            out.put_i32(xid.format);
            out.put_array(Some(&xid.global))?;
            out.put_array(Some(&xid.branch))
        }
    }
}

fn put_address(out: &mut BytesMut, address: Option<&Address>) -> Result<()> {
    let Some(address) = address else {
        out.put_zeros(1);
        return Ok(());
    };
    out.put_object(match (address.topic, address.temporary) {
        (false, false) => tag::QUEUE,
        (true, false) => tag::TOPIC,
        (false, true) => tag::TEMPORARY_QUEUE,
        (true, true) => tag::TEMPORARY_TOPIC,
    });
    out.put_string(Some(&address.name))
}
