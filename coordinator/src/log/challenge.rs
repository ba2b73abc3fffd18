//! Finding out whether a connection leads to the log's database.

use async_trait::async_trait;
use sqlx::{AssertSqlSafe, Executor, PgConnection, Row};

use super::Log;
use crate::ResourceError;
use crate::participant::LogChallenge;

#[async_trait]
impl LogChallenge for Log {
    fn asker(&self) -> i64 {
        self.incarnation
    }

    async fn is_met_by(&self, other: &mut PgConnection) -> Result<bool, ResourceError> {
        let key = rand::random_range(0..i64::MAX);
        // A statement that can be repeated comes first, to weed out connections that have died.
        self.connections.query("select".into()).await?;
        let mut holder = self.connections.acquire().await?;
        holder
            .query(format!(
                "begin; set local idle_in_transaction_session_timeout = '30s';
                 select pg_advisory_xact_lock({key})"
            ))
            .await?;
        let schema = self.schema.name();
        let question = format!(
            "select not pg_try_advisory_xact_lock({key}) and exists (
                 select from pg_class c join pg_namespace n on n.oid = c.relnamespace
                 where (n.nspname, c.relname) = ('{schema}', 'decisions')
                     and has_schema_privilege(n.oid, 'usage') and has_table_privilege(c.oid, 'insert'))"
        );
        let answer = other
            .fetch_one(sqlx::raw_sql(AssertSqlSafe(question)))
            .await?;
        // This also shows that the lock was held throughout.
        holder.query("rollback".into()).await?;
        holder.release();
        Ok(answer.try_get(0)?)
    }
}
