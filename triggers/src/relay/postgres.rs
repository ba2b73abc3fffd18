//! Running a statement once for each body of a batch, in order, in two round trips.
//!
//! The bodies are bound into a setting, and a `DO` block loops over them. That needs no DDL right,
//! works in a branch that prepares, and passes through PgBouncer.

use handfast_coordinator::postgres::literal;
use handfast_participants::PgGuard;
use sqlx::postgres::PgArguments;
use sqlx::query::Query;
use sqlx::{AssertSqlSafe, Executor, PgConnection, Postgres, SqlSafeStr, SqlStr};

const STAGE: &str = "select set_config('handfast.relay_bodies', $1::text, true) is null";

/// Staging a body of this size takes the server about as long as a round trip would.
const LARGE_BODY: usize = 16 << 10;

/// The queries for one batch. They own their bodies.
pub(super) struct Batch {
    queries: Vec<Query<'static, Postgres, PgArguments>>,
    block: Option<String>,
}

impl Batch {
    pub(super) fn new(connection: &PgGuard<'_>, statement: &SqlStr, bodies: &[&str]) -> Self {
        // A prepared statement saves a round trip, but a pooler may not carry it.
        let query = |sql| sqlx::query(sql).persistent(connection.has_own_session());
        let bytes: usize = bodies.iter().map(|body| body.len()).sum();
        if bodies.len() == 1 || bytes >= bodies.len() * LARGE_BODY {
            let queries = bodies
                .iter()
                .map(|body| query(statement.clone()).bind(body));
            return Self {
                queries: queries.collect(),
                block: None,
            };
        }
        Self {
            queries: vec![query(STAGE.into_sql_str()).bind(bodies)],
            block: Some(block(statement.as_str())),
        }
    }

    pub(super) async fn run(self, connection: &mut PgConnection) -> Result<(), sqlx::Error> {
        for query in self.queries {
            connection.execute(query).await?;
        }
        if let Some(block) = self.block {
            connection
                .execute(sqlx::raw_sql(AssertSqlSafe(block)))
                .await?;
        }
        Ok(())
    }
}

/// PL/pgSQL looks a parameter up by name, so the variable `"$1"` stands for the body.
fn block(statement: &str) -> String {
    let step = match as_static(statement) {
        Some(statement) => format!("{statement}\n"),
        None => format!("execute {} using $1", literal(statement)),
    };
    let code = format!(
        "#variable_conflict use_column
         declare \"$1\" text; begin
         foreach \"$1\" in array current_setting('handfast.relay_bodies')::text[] loop {step};
         end loop; end"
    );
    format!("do {}", literal(&code))
}

/// The statement, if it surely means the same in PL/pgSQL, which then plans it only once.
fn as_static(statement: &str) -> Option<&str> {
    let statement = statement.trim().trim_end_matches(';');
    let lower = statement.to_ascii_lowercase();
    let is_change = matches!(
        lower.split_whitespace().next()?,
        "insert" | "update" | "delete"
    );
    (is_change && !lower.contains("returning") && !lower.contains(';')).then_some(statement)
}
