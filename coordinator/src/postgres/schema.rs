//! The schema that holds Handfast's tables, and its migrations.
//!
//! sqlx's migrator takes a session lock, which is unsafe through PgBouncer, and needs the right
//! to create tables even when there is nothing to do.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use handfast_migrations::Component;
use sqlx::Row;

use super::Connections;
use crate::error::within;
use crate::{Error, ErrorKind, ResourceError};

/// The advisory lock that lets one process migrate at a time: "handfast" in ASCII.
const LOCK_KEY: i64 = i64::from_be_bytes(*b"handfast");
const MIGRATION_TIMEOUT: Duration = Duration::from_secs(600);

/// A schema's name. It displays quoted, ready for SQL.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Schema(Arc<str>);

impl Default for Schema {
    fn default() -> Self {
        Self("handfast".into())
    }
}

impl fmt::Display for Schema {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "\"{}\"", self.0)
    }
}

impl Schema {
    /// Checks the name: 1 to 63 ASCII letters, digits and underscores. As in unquoted SQL,
    /// letter case does not matter.
    pub fn new(name: &str) -> Result<Self, Error> {
        let is_plain = name
            .bytes()
            .all(|byte| byte.is_ascii_alphanumeric() || byte == b'_');
        if is_plain && (1..=63).contains(&name.len()) {
            Ok(Self(name.to_ascii_lowercase().into()))
        } else {
            Err(Error::Config(format!(
                "{name:?} cannot name a schema: use 1 to 63 ASCII letters, digits and underscores"
            )))
        }
    }

    /// The name, unquoted.
    pub fn name(&self) -> &str {
        &self.0
    }

    /// Brings a component up to date. Any number of processes may do so at once. If it is up to
    /// date already, or newer than this binary, nothing is written and no DDL right is needed.
    pub async fn migrate(
        &self,
        connections: &Connections,
        component: Component,
    ) -> Result<(), ResourceError> {
        match connections.query(self.version_query(component)).await {
            Ok(rows) if version_in(&rows)? >= component.steps.len() => return Ok(()),
            Err(error) if error.kind() != ErrorKind::Permanent => return Err(error),
            _ => {}
        }
        within(MIGRATION_TIMEOUT, self.apply(connections, component))
            .await
            .map_err(|error| match error.kind() {
                ErrorKind::Permanent => ResourceError::setup(format!(
                    "cannot install Handfast's {} tables in schema {self}: {error}",
                    component.name
                )),
                _ => error,
            })
    }

    async fn apply(
        &self,
        connections: &Connections,
        component: Component,
    ) -> Result<(), ResourceError> {
        let mut connection = connections.acquire().await?;
        let name = self.name();
        // CREATE SCHEMA IF NOT EXISTS needs a right on the database even if the schema exists.
        let rows = connection
            .query(format!(
                "begin isolation level read committed, read write;
                 set local idle_in_transaction_session_timeout = '30s';
                 set local client_min_messages = warning;
                 select pg_advisory_xact_lock({LOCK_KEY});
                 do $$ begin
                     if not exists (select from pg_namespace where nspname = '{name}') then
                         create schema {self};
                     end if;
                 end $$;
                 {}; {}",
                self.migrations_table(),
                self.version_query(component)
            ))
            .await?;
        let steps = self.steps_after(version_in(&rows)?, component);
        connection.query(format!("{steps} commit")).await?;
        connection.release();
        Ok(())
    }

    fn migrations_table(&self) -> String {
        format!(
            "create table if not exists {self}.migrations (
    component text not null,
    version integer not null,
    applied_at timestamptz not null default now(),
    primary key (component, version)
)"
        )
    }

    fn steps_after(&self, version: usize, Component { name, steps }: Component) -> String {
        let schema = self.to_string();
        let numbered = (1..).zip(steps).skip(version);
        numbered
            .map(|(version, sql): (usize, _)| {
                let sql = sql.replace("{schema}", &schema);
                format!("{sql}\ninsert into {self}.migrations values ('{name}', {version});\n")
            })
            .collect()
    }

    fn version_query(&self, Component { name, .. }: Component) -> String {
        format!("select count(*) from {self}.migrations where component = '{name}'")
    }
}

fn version_in(rows: &[sqlx::postgres::PgRow]) -> Result<usize, ResourceError> {
    let count: i64 = rows.last().ok_or(sqlx::Error::RowNotFound)?.try_get(0)?;
    usize::try_from(count).map_err(ResourceError::permanent)
}
