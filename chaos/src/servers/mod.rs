//! Throw-away servers, each on a free loopback port with a temporary folder of its own.
//!
//! A server stops and its folder goes when it is dropped, or when this process ends in any way.
//! None belongs to a tokio runtime, so tests can share one through a `static`.

mod activemq;
mod certificate;
mod mysql;
mod nats;
mod pgbouncer;
mod postgres;
pub mod process;
mod rabbitmq;

pub use activemq::{ActiveMq, ActiveMqBuilder, Product};
pub use mysql::{Flavor, MySql};
pub use nats::Nats;
pub use pgbouncer::PgBouncer;
pub use postgres::{Postgres, PostgresBuilder, Replication, Snapshot};
pub use rabbitmq::RabbitMq;
