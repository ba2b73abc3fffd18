//! What an operator sees of the outboxes.

use handfast_coordinator::admin::Admin;
use handfast_coordinator::postgres::{Connections, literal};
use handfast_coordinator::{Error, ResourceError};
use serde::Serialize;
use sqlx::Row;
use sqlx::postgres::PgRow;

use crate::dead_letter::SUFFIX;

/// The sends to one RabbitMQ or NATS resource that are still in the log's database.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Outbox {
    /// The resource's name.
    pub resource: String,
    /// How many are due, and wait to be forwarded.
    pub waiting: i64,
    /// How many the broker would not take. They are the dead letters of [`Outbox::queue_for`].
    pub unroutable: i64,
}

impl Outbox {
    /// The name under which a resource's own handle shows its outbox, as if it were a queue.
    pub fn queue_for(resource: &str) -> String {
        format!("handfast.{resource}.outbox")
    }

    /// Lists the outboxes on the log that hold anything.
    pub async fn list(admin: &Admin) -> Result<Vec<Self>, Error> {
        let (options, schema) = admin.log_location();
        let pattern = literal(r"^handfast\.(.+)\.outbox$");
        let connections = Connections::new(options, 1);
        let rows = connections.query(format!(
            "select * from (
                 select substring(queue from {pattern}) as resource,
                     (select count(*) from {schema}.undelayed(queue)) as waiting,
                     (select count(*) from {schema}.undelayed(queue || '{SUFFIX}')) as unroutable
                 from {schema}.sources where queue ~ {pattern}
             ) outboxes where waiting + unroutable > 0 order by resource"
        ));
        let rows = rows.await;
        connections.close_idle().await;
        let read = |row: &PgRow| -> Result<Self, ResourceError> {
            Ok(Self {
                resource: row.try_get(0)?,
                waiting: row.try_get(1)?,
                unroutable: row.try_get(2)?,
            })
        };
        match rows {
            // The built-in queues have never been used on this log.
            Err(error)
                if matches!(
                    error.sql_state().as_deref(),
                    Some("42P01" | "42883" | "3F000")
                ) =>
            {
                Ok(Vec::new())
            }
            rows => rows
                .and_then(|rows| rows.iter().map(read).collect())
                .map_err(Error::Log),
        }
    }
}
