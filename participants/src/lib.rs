//! Handfast's message model and resource managers. Applications use them through the `handfast`
//! crate.

#[cfg(feature = "activemq")]
mod activemq;
mod broker;
pub mod conformance;
mod consumer;
mod delivery;
mod destination;
mod message;
#[cfg(feature = "mysql")]
mod mysql;
#[cfg(feature = "nats")]
mod nats;
#[cfg(feature = "postgres")]
pub mod plain;
#[cfg(feature = "postgres")]
mod postgres;
#[cfg(feature = "rabbitmq")]
mod rabbitmq;
mod trace;
pub mod transport;
mod value;

pub use broker::{Broker, Messaging};
pub use consumer::{Consumer, ConsumerOptions, MAX_BATCH};
pub use delivery::{Delivery, Redeliveries};
pub use destination::{Destination, MAX_NAME_BYTES, Source};
pub use message::{
    Body, Envelope, MAX_BODY_BYTES, MAX_DELAY, MAX_GROUP_BYTES, MAX_HEADER_BYTES, Message,
};
#[cfg(feature = "mysql")]
pub use mysql::{MySql, MySqlGuard};
#[cfg(feature = "postgres")]
#[doc(hidden)]
pub use postgres::{Lodger, stored};
#[cfg(feature = "postgres")]
pub use postgres::{PgAccess, PgGuard, Postgres};
pub use trace::TraceContext;
pub use value::{MAX_VALUE_DEPTH, Value};
