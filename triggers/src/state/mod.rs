//! A trigger's rows in the log's database.
//!
//! History and joins are written inside the global transaction. The rest goes through connections
//! of its own. Everything uses the simple query protocol, like the log.

pub(crate) mod history;
mod joins;
mod keys;
mod presence;

use std::time::Duration;

use handfast_coordinator::participant::Enlist;
use handfast_coordinator::postgres::{Connections, READ_COMMITTED, Schema, literal};
use handfast_coordinator::{Coordinator, Error, ErrorKind, ResourceError, Transaction};
use handfast_participants::{PgAccess, Postgres};
use sqlx::postgres::{PgConnectOptions, PgPoolOptions, PgRow};
use sqlx::{AssertSqlSafe, Executor};

pub(crate) use joins::Arrival;
pub(crate) use keys::Keys;
pub(crate) use presence::STOPPED;
pub use presence::Suspension;

use crate::settings::Settings;

/// The name of the [`state_resource`].
pub const STATE_RESOURCE: &str = "handfast.triggers";
const OWN_CONNECTIONS: usize = 2;
const POOL_SIZE: u32 = 32;
const POOL_PATIENCE: Duration = Duration::from_secs(10);

pub(crate) struct State {
    /// `service/name`.
    pub(crate) trigger: String,
    name: String,
    /// Tells this start of the trigger from every other.
    instance: i64,
    incarnation: i64,
    schema: Schema,
    connections: Connections,
    /// Only a trigger with a history or a join has one.
    resource: Option<PgAccess>,
}

impl State {
    pub(crate) async fn open(
        coordinator: &Coordinator,
        settings: &Settings,
    ) -> Result<Self, Error> {
        let (options, schema) = coordinator.log_location();
        let connections = Connections::new(options, OWN_CONNECTIONS);
        (schema.migrate(&connections, handfast_migrations::TRIGGERS))
            .await
            .map_err(Error::Log)?;
        let resource = if settings.keeps_state() {
            // Sharing a registered resource's branch keeps the last-resource path open.
            let shared = coordinator
                .participant_in_log()
                .await
                .map(Postgres::access_as);
            Some(shared.unwrap_or_else(|| register_state_resource(coordinator)))
        } else {
            None
        };
        Ok(Self {
            trigger: format!("{}/{}", coordinator.service(), settings.name),
            name: settings.name.clone(),
            instance: rand::random(),
            incarnation: coordinator.incarnation(),
            schema: schema.clone(),
            connections,
            resource,
        })
    }

    pub(crate) async fn close(&self) {
        self.connections.close_idle().await;
    }

    fn trigger_literal(&self) -> String {
        literal(&self.trigger)
    }

    /// Runs statements that are safe to repeat, in a transaction of their own.
    async fn outside(&self, sql: String) -> Result<Vec<PgRow>, Error> {
        let rows = self.connections.query(format!("{READ_COMMITTED} {sql}"));
        rows.await.map_err(|error| Error::Log(as_setup(error)))
    }

    async fn inside(&self, tx: &Transaction, sql: String) -> Result<Vec<PgRow>, Error> {
        let resource = (self.resource.as_ref())
            .ok_or_else(|| Error::Config("the trigger keeps no state".into()))?;
        let mut connection = tx.enlist(resource).await?;
        let rows = connection.fetch_all(sqlx::raw_sql(AssertSqlSafe(sql)));
        rows.await
            .map_err(|error| Error::resource(resource.participant().name(), as_setup(error.into())))
    }
}

/// A missing table or grant of Handfast's own is no message's fault.
pub(crate) fn as_setup(error: ResourceError) -> ResourceError {
    match error.sql_state() {
        Some(state) if state.starts_with("42") || state.starts_with("3F") => {
            ResourceError::new(ErrorKind::Setup, error)
        }
        _ => error,
    }
}

fn malformed(error: impl Into<handfast_coordinator::BoxError>) -> Error {
    Error::Log(ResourceError::setup(error))
}

fn bytea(bytes: &[u8]) -> String {
    format!(r"E'\\x{}'::bytea", hex::encode(bytes))
}

/// Registers the log's database as the resource `handfast.triggers`, and returns its handle.
///
/// Triggers write their history and their joins through it when none of the registered resources
/// is in the log's database. Call it in a process that only recovers for others.
pub fn register_state_resource(coordinator: &Coordinator) -> PgAccess {
    let own = state_resource(coordinator.log_location().0).participant();
    // This fails only if the name is registered already. Handles go by name, so ours then enlists
    // that one.
    let _ = coordinator.register_participant(own.clone());
    Postgres::access_as(own)
}

/// The resource of [`register_state_resource`], for an operator's view that has no coordinator.
pub fn state_resource(log: &PgConnectOptions) -> Postgres {
    let pool = PgPoolOptions::new()
        .max_connections(POOL_SIZE)
        .acquire_timeout(POOL_PATIENCE)
        .test_before_acquire(false)
        .connect_lazy_with(log.clone());
    Postgres::from_pool(STATE_RESOURCE, pool)
}
