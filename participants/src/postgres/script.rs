//! Several statements in one round trip, and how far they got.

use futures_util::TryStreamExt;
use handfast_coordinator::ResourceError;
use handfast_coordinator::participant::CommitRow;
use sqlx::postgres::{PgDatabaseError, PgRow, PgSeverity};
use sqlx::{AssertSqlSafe, Either, Executor, PgConnection, Row};

use super::queue::CLAIM_LOST;

/// The column in which the check reports the transaction's id, if it has one.
const XID: &str = "xid";

const USUAL_BYTES: usize = 768;

#[derive(Default)]
pub(super) struct Script {
    sql: String,
    statements: usize,
    /// Where the check stands, if there is one.
    check: Option<usize>,
}

/// What a script's statements returned.
pub(super) struct Answer {
    /// The id that Postgres has given the transaction, which it does at the first write.
    pub(super) xid: Option<String>,
    pub(super) is_serializable: bool,
}

pub(super) struct Failure {
    pub(super) error: ResourceError,
    /// The statement that the server refused. `None` if it is not known how far the script got.
    pub(super) refused_at: Option<usize>,
    /// Whether it refused because this is not the branch's transaction, in good order.
    pub(super) is_guard: bool,
}

impl Script {
    /// Adds one statement and returns its place. Only the last may hold several.
    pub(super) fn push(&mut self, statement: &str) -> usize {
        self.push_with(|sql| sql.push_str(statement))
    }

    /// [`Script::push`], for a statement that `write` appends.
    pub(super) fn push_with(&mut self, write: impl FnOnce(&mut String)) -> usize {
        if self.sql.is_empty() {
            self.sql.reserve(USUAL_BYTES);
        }
        write(&mut self.sql);
        self.sql.push(';');
        self.statements += 1;
        self.statements - 1
    }

    /// Adds a statement that fails unless this is still the branch's transaction, in good order.
    /// Without it, COMMIT and PREPARE would answer an aborted transaction with success.
    ///
    /// `marker` is the value that `handfast.branch` should have. The statement also makes the
    /// commit durable, and reports the transaction's id, which it assigns if `writes_follow`.
    pub(super) fn push_check(&mut self, marker: u64, writes_follow: bool) {
        let id = match writes_follow {
            true => "pg_current_xact_id()",
            false => "pg_current_xact_id_if_assigned()",
        };
        self.check = Some(self.push(&format!(
            "select {id}::text as {XID}, \
             (case current_setting('handfast.branch', true) when '{marker}' then 'on' else 'ended early' end)::bool, \
             case current_setting('synchronous_commit') when 'on' then null when 'remote_apply' then null \
             else set_config('synchronous_commit', 'on', true) end"
        )));
    }

    pub(super) async fn run(self, connection: &mut PgConnection) -> Result<Answer, Failure> {
        let mut results = connection.fetch_many(sqlx::raw_sql(AssertSqlSafe(self.sql)));
        let mut answer = Answer {
            xid: None,
            is_serializable: false,
        };
        let mut completed = 0;
        loop {
            match results.try_next().await {
                Ok(Some(Either::Left(_))) => completed += 1,
                Ok(Some(Either::Right(row))) => answer.take_in(&row),
                Ok(None) => return Ok(answer),
                Err(error) => {
                    return Err(Failure::new(
                        error,
                        completed,
                        self.check == Some(completed),
                    ));
                }
            }
        }
    }
}

impl Answer {
    fn take_in(&mut self, row: &PgRow) {
        if let Ok(xid) = row.try_get(XID) {
            self.xid = xid;
        }
        self.is_serializable |= row
            .try_get::<&str, _>("transaction_isolation")
            .is_ok_and(|level| level == "serializable");
    }
}

impl Failure {
    fn new(error: sqlx::Error, completed: usize, is_at_check: bool) -> Self {
        let refusal = error
            .as_database_error()
            .and_then(|error| error.try_downcast_ref::<PgDatabaseError>());
        // A pooler that loses its server reports class 08, and may have lost earlier replies too.
        let refusal = refusal.filter(|error| {
            error.severity() == PgSeverity::Error && !error.code().starts_with("08")
        });
        let refused_at = refusal.map(|_| completed);
        let guarded = refusal.and_then(|refusal| explain_guard(refusal, is_at_check));
        Self {
            is_guard: guarded.is_some(),
            error: (guarded.or_else(|| explain_prepare(refusal?))).unwrap_or_else(|| error.into()),
            refused_at,
        }
    }

    /// Whether a delivery's claim had been lost.
    pub(super) fn is_claim_lost(&self) -> bool {
        self.error.sql_state().as_deref() == Some(CLAIM_LOST)
    }
}

impl From<ResourceError> for Failure {
    /// For a failure before anything was sent.
    fn from(error: ResourceError) -> Self {
        Self {
            error,
            refused_at: Some(0),
            is_guard: false,
        }
    }
}

fn explain_guard(refusal: &PgDatabaseError, is_at_check: bool) -> Option<ResourceError> {
    let ended_early = "user code ended the transaction, with COMMIT, ROLLBACK or a refused \
        begin_with, or rolled back past messages that had been sent; what it committed itself stays";
    Some(match refusal.code() {
        "25P02" => ResourceError::permanent(
            "a statement failed earlier in the transaction and its error was ignored; \
             to carry on after an error, run the statement in a savepoint",
        ),
        "22P02" if is_at_check => ResourceError::permanent(ended_early),
        CommitRow::WRONG_TRANSACTION => ResourceError::permanent(ended_early),
        CommitRow::WRONG_SERVER => ResourceError::transient(refusal.message()),
        _ => return None,
    })
}

fn explain_prepare(refusal: &PgDatabaseError) -> Option<ResourceError> {
    Some(match (refusal.routine()?, refusal.code()) {
        ("MarkAsPreparing", "55000") => ResourceError::setup(
            "this transaction spans resources, and the server cannot prepare one because \
             max_prepared_transactions is 0; run ALTER SYSTEM SET max_prepared_transactions = 100, \
             then restart the server",
        ),
        ("MarkAsPreparing", "53200") => ResourceError::unavailable(
            "the server has no room for another prepared transaction; \
             raise max_prepared_transactions, then restart the server",
        ),
        _ => return None,
    })
}
