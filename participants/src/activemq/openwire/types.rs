//! The commands and their parts, reduced to the fields that this client uses.

use std::fmt;

use bytes::Bytes;

/// The type bytes.
pub(super) mod tag {
    pub const EMPTY: u8 = 0;
    pub const WIRE_FORMAT: u8 = 1;
    pub const BROKER_INFO: u8 = 2;
    pub const CONNECTION_INFO: u8 = 3;
    pub const SESSION_INFO: u8 = 4;
    pub const CONSUMER_INFO: u8 = 5;
    pub const PRODUCER_INFO: u8 = 6;
    pub const TRANSACTION_INFO: u8 = 7;
    pub const DESTINATION_INFO: u8 = 8;
    pub const REMOVE_SUBSCRIPTION: u8 = 9;
    pub const KEEP_ALIVE: u8 = 10;
    pub const SHUTDOWN: u8 = 11;
    pub const REMOVE_INFO: u8 = 12;
    pub const CONNECTION_ERROR: u8 = 16;
    pub const CONSUMER_CONTROL: u8 = 17;
    pub const MESSAGE_PULL: u8 = 20;
    pub const MESSAGE_DISPATCH: u8 = 21;
    pub const MESSAGE_ACK: u8 = 22;
    pub const BLOB_MESSAGE: u8 = 29;
    pub const RESPONSE: u8 = 30;
    pub const EXCEPTION_RESPONSE: u8 = 31;
    pub const ARRAY_RESPONSE: u8 = 33;
    pub const INTEGER_RESPONSE: u8 = 34;
    pub const QUEUE: u8 = 100;
    pub const TOPIC: u8 = 101;
    pub const TEMPORARY_QUEUE: u8 = 102;
    pub const TEMPORARY_TOPIC: u8 = 103;
    pub const MESSAGE_ID: u8 = 110;
    pub const LOCAL_TRANSACTION_ID: u8 = 111;
    pub const XA_TRANSACTION_ID: u8 = 112;
    pub const CONNECTION_ID: u8 = 120;
    pub const SESSION_ID: u8 = 121;
    pub const CONSUMER_ID: u8 = 122;
    pub const PRODUCER_ID: u8 = 123;
    pub const BROKER_ID: u8 = 124;
}

/// The type bytes of messages, which say how to read the body.
pub mod message_type {
    /// No body.
    pub const PLAIN: u8 = 23;
    /// Raw bytes.
    pub const BYTES: u8 = 24;
    /// A primitive map.
    pub const MAP: u8 = 25;
    /// A serialized Java object.
    pub const OBJECT: u8 = 26;
    /// A sequence of primitives.
    pub const STREAM: u8 = 27;
    /// A string.
    pub const TEXT: u8 = 28;
    /// A reference to a file kept outside the broker.
    pub const BLOB: u8 = super::tag::BLOB_MESSAGE;
}

/// A queue or a topic.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Address {
    /// Whether it is a topic.
    pub topic: bool,
    /// Whether it ends with the connection that made it.
    pub temporary: bool,
    /// Its name, in which the brokers read commas and wildcards as syntax.
    pub name: String,
}

impl Address {
    /// A lasting queue.
    pub fn queue(name: &str) -> Self {
        Self {
            topic: false,
            temporary: false,
            name: name.to_owned(),
        }
    }

    /// A lasting topic.
    pub fn topic(name: &str) -> Self {
        Self {
            topic: true,
            ..Self::queue(name)
        }
    }
}

/// An X/Open transaction id.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct WireXid {
    /// The format id.
    pub format: i32,
    /// The global transaction id.
    pub global: Bytes,
    /// The branch qualifier.
    pub branch: Bytes,
}

/// The id under which work is done.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum TxId {
    /// A branch of a global transaction.
    Xa(WireXid),
    /// A transaction that lives and dies with its connection.
    Local(i64),
}

/// What a `TransactionInfo` asks for.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Verb {
    /// `xa_start`.
    Begin = 0,
    /// `xa_prepare`.
    Prepare = 1,
    /// `xa_commit` with `TMONEPHASE`.
    CommitOnePhase = 2,
    /// `xa_commit`.
    Commit = 3,
    /// `xa_rollback`.
    Rollback = 4,
    /// `xa_recover`.
    Recover = 5,
    /// `xa_forget`.
    Forget = 6,
    /// `xa_end`.
    End = 7,
}

/// What an acknowledgement says of its message.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum AckKind {
    /// Not consumed, but the broker may send this many more.
    Delivered(i32),
    /// Consumed.
    Consumed,
    /// It expired before anyone processed it.
    Expired,
}

/// What identifies a durable subscription.
#[derive(Debug, Clone)]
pub struct Subscription {
    /// The client id of the one connection that may consume it.
    pub client_id: String,
    /// Its name.
    pub name: String,
}

/// What a `ConsumerInfo` asks for.
#[derive(Debug, Clone, Copy)]
pub struct ConsumerInfo<'a> {
    /// Unique on its connection.
    pub id: i64,
    /// Where to consume from.
    pub address: &'a Address,
    /// How many messages the broker sends ahead; with 0, it waits to be pulled.
    pub prefetch: i32,
    /// Whether it only looks at the messages.
    pub browser: bool,
    /// Whether Classic is to serve one consumer of the queue at a time.
    pub exclusive: bool,
    /// A JMS selector.
    pub selector: Option<&'a str>,
    /// The durable subscription to consume.
    pub subscription: Option<&'a Subscription>,
}

impl<'a> ConsumerInfo<'a> {
    /// A plain consumer.
    pub fn new(id: i64, address: &'a Address, prefetch: usize) -> Self {
        // Classic takes its own defaults for "unset", and puts its policy in their place.
        let is_default = matches!(prefetch, 100 | 500 | 1000 | 32767);
        Self {
            id,
            address,
            prefetch: i32::try_from(prefetch).unwrap_or(i32::MAX) + i32::from(is_default),
            browser: false,
            exclusive: false,
            selector: None,
            subscription: None,
        }
    }
}

/// A message, with its body and properties still in bytes.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct WireMessage {
    /// One of [`message_type`].
    pub kind: u8,
    /// `JMSXGroupID`.
    pub group: Option<String>,
    /// `JMSCorrelationID`.
    pub correlation_id: Option<String>,
    /// Milliseconds since the epoch, or 0 for never.
    pub expiration: i64,
    /// From 0 to 9.
    pub priority: u8,
    /// `JMSReplyTo`.
    pub reply_to: Option<Address>,
    /// Milliseconds since the epoch.
    pub timestamp: i64,
    /// `JMSType`.
    pub jms_type: Option<String>,
    /// The body, if it has one.
    pub content: Option<Bytes>,
    /// A primitive map.
    pub properties: Option<Bytes>,
    /// Whether `content` is deflated.
    pub compressed: bool,
}

/// What an acknowledgement must repeat. The ids are kept as they came, since the broker compares
/// them with its own.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Receipt {
    pub(super) destination: Bytes,
    pub(super) message_id: Bytes,
    /// The broker's number for this delivery.
    pub sequence: i64,
}

/// A message on its way to a consumer.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Dispatch {
    /// `JMSMessageID`.
    pub id: String,
    /// How to acknowledge it.
    pub receipt: Receipt,
    /// How often the broker knows it to have been delivered before.
    pub redeliveries: u32,
    /// The message.
    pub message: WireMessage,
}

/// A Java exception: only its class and text travel.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Exception {
    /// The full name of its class.
    pub class: String,
    /// Its message.
    pub text: String,
}

impl fmt::Display for Exception {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let class = self.class.rsplit('.').next().unwrap_or_default();
        let text = self.text.replace(char::is_control, " ");
        write!(f, "{class}: {text}")
    }
}

/// The answer to a command.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Reply {
    /// It was done.
    Done,
    /// The vote on a prepare.
    Integer(i32),
    /// The prepared branches.
    Xids(Vec<WireXid>),
    /// It failed.
    Failed(Exception),
}

/// What the broker proposes for the connection.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct WireFormat {
    /// The newest version that it speaks.
    pub version: i32,
    /// The milliseconds of silence after which it hangs up, unless it never does.
    pub max_inactivity: Option<u64>,
    /// The largest frame that it takes, if it has a limit.
    pub max_frame: Option<u64>,
}

/// A frame from the broker.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Incoming {
    /// The first frame.
    WireFormat(WireFormat),
    /// Who the broker is.
    Broker {
        /// Lasts across restarts on Artemis, but not on Classic.
        id: String,
        /// Its configured name.
        name: String,
    },
    /// The answer to the command with this id.
    Reply(i32, Reply),
    /// A message for the consumer with this id or, without one, the end of its pull.
    Dispatch(i64, Option<Box<Dispatch>>),
    /// A command that asked for no answer failed.
    Error(Exception),
    /// The broker closed the consumer with this id.
    ConsumerClosed(i64),
    /// A sign of life.
    KeepAlive {
        /// Whether the broker wants one back.
        answer: bool,
    },
    /// The broker is stopping.
    Shutdown,
    /// Something that a client may ignore.
    Other,
}
