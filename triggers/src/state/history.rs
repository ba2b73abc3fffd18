//! Keys that are remembered for a while: the history, Only one joins, and lone runs.

use std::collections::HashSet;
use std::time::Duration;

use handfast_coordinator::postgres::{Schema, interval, literal};
use handfast_coordinator::{Error, Transaction};
use sqlx::Row;

use super::{Keys, State, bytea, malformed};

const TIDY_BATCH: usize = 10_000;

impl State {
    /// The history itself, or that of the Only one join of this name.
    fn scope(&self, join: Option<&str>) -> String {
        match join {
            None => self.trigger_literal(),
            Some(join) => literal(&format!("{}#{join}", self.trigger)),
        }
    }

    /// Enters keys in a history, and returns those that were new. A key that another transaction
    /// has entered waits for that one's outcome, so only a committed row makes a duplicate.
    pub(crate) async fn remember<'k>(
        &self,
        tx: &Transaction,
        join: Option<&str>,
        keys: &Keys<'k>,
        window: Duration,
    ) -> Result<HashSet<&'k [u8]>, Error> {
        if keys.is_empty() {
            return Ok(HashSet::new());
        }
        let sql = entering(&self.schema, &self.scope(join), keys, window);
        keys.among(&self.inside(tx, sql).await?).map_err(malformed)
    }

    /// Takes keys out again, so that a dead letter can be replayed.
    pub(crate) async fn forget(
        &self,
        tx: &Transaction,
        join: Option<&str>,
        keys: &Keys<'_>,
    ) -> Result<(), Error> {
        if keys.is_empty() {
            return Ok(());
        }
        let sql = format!(
            "delete from {}.history where trigger = {}
             and key = any (array(select decode(unnest({}), 'hex')))",
            self.schema,
            self.scope(join),
            keys.literal()
        );
        self.inside(tx, sql).await.map(drop)
    }

    /// Records that a message is about to run alone, and returns how many of its earlier lone
    /// runs never came back.
    pub(crate) async fn begin_lone_run(&self, key: &[u8], run: i64) -> Result<i64, Error> {
        let (schema, trigger, key) = (&self.schema, self.trigger_literal(), bytea(key));
        let rows = self.outside(format!(
            "insert into {schema}.lone_runs values ({trigger}, sha256({key}), {run})
             on conflict do nothing;
             select count(*) from {schema}.lone_runs
             where trigger = {trigger} and key = sha256({key}) and run <> {run}"
        ));
        let count = rows.await?.pop().ok_or(sqlx::Error::RowNotFound);
        count.and_then(|row| row.try_get(0)).map_err(malformed)
    }

    /// Erases one lone run of a message, or all of them.
    pub(crate) async fn end_lone_runs(&self, key: &[u8], run: Option<i64>) -> Result<(), Error> {
        let which = run
            .map(|run| format!("and run = {run}"))
            .unwrap_or_default();
        let sql = format!(
            "delete from {}.lone_runs where trigger = {} and key = sha256({}) {which}",
            self.schema,
            self.trigger_literal(),
            bytea(key)
        );
        self.outside(sql).await.map(drop)
    }

    /// Deletes what has expired, whichever trigger left it. Returns whether there may be more.
    pub(crate) async fn tidy(&self) -> Result<bool, Error> {
        let schema = &self.schema;
        let rows = self.outside(format!(
            "delete from {schema}.lone_runs where started_at < now() - interval '30 days';
             delete from {schema}.suspensions s where not exists (
                 select from {schema}.incarnations i
                 where i.id = s.incarnation and i.expires_at > now() - interval '1 day');
             delete from {schema}.history where ctid = any (array(
                 select ctid from {schema}.history where expires_at < now()
                 limit {TIDY_BATCH} for update skip locked))
             returning true"
        ));
        Ok(rows.await?.len() == TIDY_BATCH)
    }
}

/// The statement behind [`State::remember`]. `scope` is a SQL literal.
pub(crate) fn entering(schema: &Schema, scope: &str, keys: &Keys, window: Duration) -> String {
    let (keys, window) = (keys.literal(), interval(window));
    format!("select {schema}.remember({scope}, {keys}, {window})")
}

/// [`entering`] one key, or failing if it is there.
pub(crate) fn entering_once(schema: &Schema, scope: &str, key: &[u8], window: Duration) -> String {
    let (key, window) = (Keys::from_iter([key]).literal(), interval(window));
    format!("call {schema}.remember_or_fail({scope}, {key}, {window})")
}

/// A query for those of the keys that a committed transaction has entered.
pub(crate) fn looking_up(schema: &Schema, scope: &str, keys: &Keys) -> String {
    format!("select {schema}.remembered({scope}, {})", keys.literal())
}
