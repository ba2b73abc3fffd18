//! The decision log: the statements that the coordinator sends to it. The tables and functions
//! are described in the migration files.

mod challenge;
mod operator;
mod record;
mod writer;

use std::time::Duration;

use sqlx::Row as _;
use sqlx::postgres::{PgConnectOptions, PgRow};
use tokio::sync::Semaphore;

pub(crate) use operator::{COMMIT_GRACE, Dossier, Owners};
pub(crate) use record::{Entry, Record, Standing};
pub(crate) use writer::Writer;

use crate::participant::CommitRow;
use crate::postgres::{Connections, READ_COMMITTED, Schema, bigint_array, literal, text_array};
use crate::protocol::Decision;
use crate::{LogId, ResourceError, TransactionId};

/// Connections for recovery, look-ups and challenges. Leases and commit rows have their own.
const CONNECTIONS: usize = 4;
/// How long a settle waits for an owner's open transaction before it lets others have a turn.
const LOCK_TIMEOUT: Duration = Duration::from_secs(1);
pub(crate) const FORGET_BATCH: i64 = 50_000;

pub(crate) struct Log {
    pub(crate) id: LogId,
    pub(crate) schema: Schema,
    pub(crate) connections: Connections,
    /// Recovery queues here, outside any timeout, and leaves a connection for everything else.
    pub(crate) recovery_turns: Semaphore,
    /// This coordinator's incarnation.
    pub(crate) incarnation: i64,
}

impl Log {
    pub(crate) async fn open(
        options: &PgConnectOptions,
        schema: Schema,
    ) -> Result<Self, ResourceError> {
        let connections = Connections::new(options, CONNECTIONS);
        schema
            .migrate(&connections, handfast_migrations::LOG)
            .await?;
        Self::load(connections, schema).await
    }

    async fn load(connections: Connections, schema: Schema) -> Result<Self, ResourceError> {
        let rows = connections
            .query(format!("select id from {schema}.log"))
            .await?;
        Ok(Self {
            id: LogId(first_number(&rows)?.cast_unsigned()),
            schema,
            connections,
            recovery_turns: Semaphore::new(CONNECTIONS - 1),
            incarnation: rand::random_range(1..i64::MAX),
        })
    }

    async fn query(&self, sql: String) -> Result<Vec<PgRow>, ResourceError> {
        let lock_timeout = LOCK_TIMEOUT.as_millis();
        let sql = format!("{READ_COMMITTED} set local lock_timeout = {lock_timeout}; {sql}");
        self.connections.query(sql).await
    }

    /// The row that a last resource inserts inside its own transaction.
    pub(crate) fn commit_row(&self, id: TransactionId, entries: &[Entry]) -> CommitRow {
        let (schema, entries) = (&self.schema, record::to_sql(entries));
        let (incarnation, sequence) = (id.incarnation, id.sequence);
        CommitRow(format!(
            "call {schema}.record_commit({incarnation}, {sequence}, {entries}"
        ))
    }

    /// Proposes a decision, or none, and returns the row that stands, which is durable by then.
    /// An abort is not written for an incarnation that is unknown or suspect.
    pub(crate) async fn settle(
        &self,
        id: TransactionId,
        proposal: Option<Decision>,
        entries: &[Entry],
    ) -> Result<Option<Record>, ResourceError> {
        let (proposal, entries) = match proposal {
            Some(Decision::Commit) => ("true", entries),
            Some(Decision::Abort) => ("false", &[][..]),
            None => ("null", &[][..]),
        };
        let (schema, columns, entries) = (&self.schema, Record::COLUMNS, record::to_sql(entries));
        let TransactionId {
            incarnation,
            sequence,
        } = id;
        let sql = format!(
            "select {columns} from {schema}.settle({incarnation}, {sequence}, {proposal}, {entries}) d"
        );
        self.query(sql)
            .await?
            .first()
            .map_or(Ok(None), Record::read)
    }

    /// Makes sure that commit rows are durable, in one flush. Returns those that it could lock.
    /// One that was read before it was durable may have given way to an abort row in a failover.
    pub(crate) async fn touch(
        &self,
        ids: &[TransactionId],
    ) -> Result<Vec<TransactionId>, ResourceError> {
        let (schema, ids) = (&self.schema, id_arrays(ids));
        let sql = format!(
            "update {schema}.decisions set is_commit = is_commit where ctid = any (array(
                 select ctid from {schema}.decisions
                 where is_commit and (incarnation, sequence) in (select * from unnest({ids}))
                 for update skip locked))
             returning incarnation, sequence, {schema}.force_flush()"
        );
        self.query(sql).await?.iter().map(record::read_id).collect()
    }

    /// Reads where these transactions stand.
    pub(crate) async fn read(&self, ids: &[TransactionId]) -> Result<Vec<Standing>, ResourceError> {
        self.standings(&format!("select * from unnest({})", id_arrays(ids)))
            .await
    }

    /// Reads where these transactions stand, along with the commits that dead owners left
    /// unfinished.
    pub(crate) async fn survey(
        &self,
        ids: &[TransactionId],
    ) -> Result<Vec<Standing>, ResourceError> {
        let (schema, ids) = (&self.schema, id_arrays(ids));
        let unfinished = format!(
            "select incarnation, sequence from {schema}.decisions
             where incarnation = i.id and is_commit and not is_finished"
        );
        self.standings(&format!(
            "select * from unnest({ids})
             union select d.* from {schema}.incarnations i, lateral (
                 {unfinished} and sequence >= i.next_sequence
                 union all {unfinished} and sequence = any (i.open_sequences)) d
             where i.expires_at < now() and not i.is_retired"
        ))
        .await
    }

    async fn standings(&self, wanted: &str) -> Result<Vec<Standing>, ResourceError> {
        let (schema, columns) = (&self.schema, Record::COLUMNS);
        // The planner overrates the joins, and would spend longer compiling them than running.
        let sql = format!(
            "set local jit = off;
             select {columns}, w.incarnation, w.sequence, i.expires_at > now() as is_alive,
                 {schema}.is_acknowledged(i, w.sequence) as has_acknowledged, i.is_suspect
             from ({wanted}) w (incarnation, sequence)
             left join {schema}.incarnations i on i.id = w.incarnation
             left join lateral (select * from {schema}.decisions
                 where (incarnation, sequence) = (w.incarnation, w.sequence) limit 1) d on true"
        );
        self.query(sql).await?.iter().map(Standing::read).collect()
    }

    /// Records what recovery has confirmed, so that a process with other resources can go on.
    /// Losing this only repeats work, so it waits for no flush.
    pub(crate) async fn note_progress(
        &self,
        id: TransactionId,
        record: &Record,
        error: Option<&str>,
    ) -> Result<(), ResourceError> {
        let (confirmed, error) = (
            text_array(&record.confirmed),
            error.map_or("null".into(), literal),
        );
        let change = format!(
            "confirmed = array(select distinct unnest(confirmed || {confirmed})),
             is_finished = is_finished or {}, last_error = {error}",
            record.is_finished()
        );
        self.query(format!(
            "set local synchronous_commit = off; {}",
            self.update(id, &change)
        ))
        .await
        .map(drop)
    }

    /// Records that a branch was still prepared after the abort row was written.
    pub(crate) async fn note_abort_certain(&self, id: TransactionId) -> Result<(), ResourceError> {
        self.query(self.update(id, "is_certain = true"))
            .await
            .map(drop)
    }

    /// Keeps the row for a caller that was told "unknown".
    pub(crate) async fn keep(&self, id: TransactionId) -> Result<(), ResourceError> {
        self.query(self.update(id, "is_kept = true"))
            .await
            .map(drop)
    }

    fn update(
        &self,
        TransactionId {
            incarnation,
            sequence,
        }: TransactionId,
        change: &str,
    ) -> String {
        let schema = &self.schema;
        format!(
            "update {schema}.decisions set {change} where (incarnation, sequence) = ({incarnation}, {sequence})"
        )
    }

    pub(crate) async fn note_heuristic(
        &self,
        id: TransactionId,
        resource: &str,
        decision: Decision,
    ) -> Result<(), ResourceError> {
        tracing::error!(%id, resource, ?decision, "heuristic damage: someone finished this branch the other way");
        crate::telemetry::note_heuristic();
        let (schema, resource, was_commit) = (
            &self.schema,
            literal(resource),
            decision == Decision::Commit,
        );
        let TransactionId {
            incarnation,
            sequence,
        } = id;
        self.query(format!(
            "select {schema}.force_flush();
             insert into {schema}.heuristics values ({incarnation}, {sequence}, {resource}, {was_commit})
             on conflict do nothing"
        ))
        .await
        .map(drop)
    }

    /// The transactions with heuristic damage that no operator has cleared.
    pub(crate) async fn damaged(&self) -> Result<Vec<TransactionId>, ResourceError> {
        let sql = format!(
            "select distinct incarnation, sequence from {}.heuristics",
            self.schema
        );
        self.query(sql).await?.iter().map(record::read_id).collect()
    }

    /// Forgets up to [`FORGET_BATCH`] commit rows, and returns how many. `scanned` holds the name
    /// and the server of each resource that has just been scanned.
    pub(crate) async fn forget(
        &self,
        scanned: &[(&str, &str)],
        listed: &[TransactionId],
    ) -> Result<i64, ResourceError> {
        let scanned = text_array(
            scanned
                .iter()
                .map(|(name, server)| format!("{name} {server}")),
        );
        let (schema, listed) = (&self.schema, id_arrays(listed));
        let sql = format!(
            "set local jit = off; select {schema}.forget({scanned}, {listed}, {FORGET_BATCH})"
        );
        first_number(&self.query(sql).await?)
    }

    /// How many leases are running that have not been renewed for `age`.
    pub(crate) async fn silent_leases(&self, age: Duration) -> Result<i64, ResourceError> {
        let (schema, age) = (&self.schema, crate::postgres::interval(age));
        let sql = format!(
            "select count(*) from {schema}.incarnations where expires_at > now() and renewed_at < now() - {age}"
        );
        first_number(&self.query(sql).await?)
    }
}

fn first_number(rows: &[PgRow]) -> Result<i64, ResourceError> {
    Ok(rows.first().ok_or(sqlx::Error::RowNotFound)?.try_get(0)?)
}

fn id_arrays(ids: &[TransactionId]) -> String {
    let incarnations = bigint_array(ids.iter().map(|id| id.incarnation));
    format!(
        "{incarnations}, {}",
        bigint_array(ids.iter().map(|id| id.sequence))
    )
}
