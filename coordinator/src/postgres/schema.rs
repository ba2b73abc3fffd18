//! The schema that holds Handfast's tables, and its migrations.
//!
//! sqlx's migrator takes a session lock, which is unsafe through PgBouncer, and needs the right
//! to create tables even when there is nothing to do.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use handfast_migrations::Component;
use sqlx::Row;

use super::{Connections, identifier};
use crate::limits::within;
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
        let rows = connection
            .query(format!(
                "begin isolation level read committed, read write;
                 set local idle_in_transaction_session_timeout = '30s';
                 {} {}",
                self.groundwork(),
                self.version_query(component)
            ))
            .await?;
        let steps: String = self.steps(component).skip(version_in(&rows)?).collect();
        connection.query(format!("{steps} commit")).await?;
        connection.release();
        Ok(())
    }

    /// What [`Schema::migrate`] does, as SQL that skips the steps which are applied already.
    pub(crate) fn script(&self, components: &[Component]) -> String {
        let mut script = self.groundwork();
        for &component in components {
            let applied = self.version_query(component);
            for (version, step) in (1..).zip(self.steps(component)) {
                script += &format!(
                    "\ndo $step$ begin if ({applied}) < {version} then\n\n{step}\nend if; end $step$;\n"
                );
            }
        }
        script
    }

    /// What a role needs in order to use the tables that exist.
    pub(crate) fn grants(&self, role: &str) -> String {
        let role = identifier(role);
        format!(
            "grant usage on schema {self} to {role};
grant select, insert, update, delete on all tables in schema {self} to {role};\n"
        )
    }

    fn groundwork(&self) -> String {
        let name = self.name();
        // CREATE SCHEMA IF NOT EXISTS needs a right on the database even if the schema exists.
        format!(
            "set local client_min_messages = warning;
select pg_advisory_xact_lock({LOCK_KEY});
do $$ begin
    if not exists (select from pg_namespace where nspname = '{name}') then
        create schema {self};
    end if;
end $$;
create table if not exists {self}.migrations (
    component text not null,
    version integer not null,
    applied_at timestamptz not null default now(),
    primary key (component, version)
);\n"
        )
    }

    fn steps(&self, Component { name, steps }: Component) -> impl Iterator<Item = String> {
        (1..).zip(steps).map(move |(version, sql): (usize, _)| {
            let sql = sql.replace("{schema}", &self.to_string());
            format!("{sql}\ninsert into {self}.migrations values ('{name}', {version});\n")
        })
    }

    fn version_query(&self, Component { name, .. }: Component) -> String {
        format!("select count(*) from {self}.migrations where component = '{name}'")
    }
}

fn version_in(rows: &[sqlx::postgres::PgRow]) -> Result<usize, ResourceError> {
    let count: i64 = rows.last().ok_or(sqlx::Error::RowNotFound)?.try_get(0)?;
    usize::try_from(count).map_err(ResourceError::permanent)
}
