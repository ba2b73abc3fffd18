//! Installing Handfast's tables ahead of time, for roles that may not create them.

use handfast_migrations::Component;
use sqlx::postgres::PgConnectOptions;

use crate::ResourceError;
use crate::postgres::{Connections, Schema};

/// The tables that one database needs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Tables {
    /// Those of the log's database.
    Log,
    /// Those of a Postgres resource that serves as a broker.
    Queues,
}

impl Tables {
    fn components(self) -> &'static [Component] {
        match self {
            Self::Log => &[handfast_migrations::LOG, handfast_migrations::TRIGGERS],
            Self::Queues => &[handfast_migrations::QUEUE],
        }
    }

    /// SQL that creates or upgrades them, and lets `role` use them. It is safe to run again.
    pub fn script(self, schema: &Schema, role: Option<&str>) -> String {
        let grants = role.map(|role| schema.grants(role)).unwrap_or_default();
        format!(
            "begin;\n{}{grants}commit;",
            schema.script(self.components())
        )
    }

    /// Does what [`Tables::script`] does.
    pub async fn install(
        self,
        database: &PgConnectOptions,
        schema: &Schema,
        role: Option<&str>,
    ) -> Result<(), ResourceError> {
        let connections = Connections::new(database, 1);
        for component in self.components() {
            schema.migrate(&connections, *component).await?;
        }
        if let Some(role) = role {
            connections.query(schema.grants(role)).await?;
        }
        connections.close_idle().await;
        Ok(())
    }
}
