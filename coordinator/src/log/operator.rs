//! The statements behind the operator's commands.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::time::Duration;

use sqlx::Row as _;
use sqlx::postgres::PgConnectOptions;

use super::record::{read_id, to_sql};
use super::{CONNECTIONS, Entry, Log, Record, Standing, first_number, id_arrays};
use crate::admin::{AuditRecord, Process};
use crate::postgres::{Connections, Schema, bigint_array, interval, literal, text_array};
use crate::protocol::Decision;
use crate::{ResourceError, TransactionId};

/// A live owner's transaction counts as stuck once it has been prepared or decided for this long.
pub(crate) const COMMIT_GRACE: Duration = Duration::from_secs(5);
const UNDEFINED_TABLE: &str = "42P01";

/// A [`Standing`], and what only an operator cares about.
pub(crate) struct Dossier {
    pub(crate) standing: Standing,
    /// How long ago it was decided.
    pub(crate) age_seconds: Option<f64>,
    pub(crate) is_kept: bool,
    /// The resources with heuristic damage.
    pub(crate) damaged: Vec<String>,
}

/// The incarnations that the log knows.
#[derive(Default)]
pub(crate) struct Owners {
    processes: BTreeMap<i64, Process>,
    /// Those whose rows may have been lost, and that may have left a branch.
    pub(crate) suspects: Vec<i64>,
}

impl Owners {
    pub(crate) fn of(&self, id: TransactionId) -> Option<Process> {
        self.processes.get(&id.incarnation).cloned()
    }

    pub(crate) fn alive(&self) -> Vec<Process> {
        let alive = self.processes.values().filter(|process| process.is_alive);
        alive.cloned().collect()
    }
}

impl Log {
    /// Opens a log without writing anything. Gives `None` if its tables are not there.
    pub(crate) async fn attach(
        options: &PgConnectOptions,
        schema: &Schema,
    ) -> Result<Option<Self>, ResourceError> {
        match Self::load(Connections::new(options, CONNECTIONS), schema.clone()).await {
            Err(error) if error.sql_state().as_deref() == Some(UNDEFINED_TABLE) => Ok(None),
            log => log.map(Some),
        }
    }

    /// Reads these transactions, and every other that is damaged or overdue.
    pub(crate) async fn dossiers(
        &self,
        mut ids: Vec<TransactionId>,
    ) -> Result<(Owners, Vec<Dossier>), ResourceError> {
        let (schema, grace) = (&self.schema, interval(COMMIT_GRACE));
        let overdue = format!(
            "select incarnation, sequence from {schema}.decisions
             where incarnation = i.id and is_commit and decided_at < now() - {grace}"
        );
        let sql = format!(
            "set local jit = off;
             select incarnation, sequence, resource from {schema}.heuristics order by resource;
             select d.*, null::text from {schema}.incarnations i, lateral (
                 {overdue} and sequence >= i.next_sequence
                 union all {overdue} and sequence = any (i.open_sequences)) d
             where i.expires_at > now()"
        );
        let mut damaged = HashMap::<_, Vec<String>>::new();
        for row in self.query(sql).await? {
            let resource: Option<String> = row.try_get(2)?;
            damaged.entry(read_id(&row)?).or_default().extend(resource);
        }
        ids.extend(damaged.keys());
        let standings = self.survey(&ids).await?;

        let decided = standings.iter().filter(|found| found.record.is_some());
        let decided: Vec<_> = decided.map(|found| found.id).collect();
        let sql = format!(
            "select incarnation, sequence, extract(epoch from now() - decided_at)::float8, is_kept
             from {schema}.decisions where (incarnation, sequence) in (select * from unnest({}))",
            id_arrays(&decided)
        );
        let mut rows = HashMap::new();
        for row in self.query(sql).await? {
            rows.insert(read_id(&row)?, (row.try_get(2)?, row.try_get(3)?));
        }
        let owners = self.owners().await?;
        let suspects: HashSet<_> = owners.suspects.iter().collect();
        let dossiers = standings.into_iter().map(|mut standing| {
            if let Some(owner) = &mut standing.owner {
                owner.is_suspect |= suspects.contains(&standing.id.incarnation);
            }
            let (age_seconds, is_kept) = rows.remove(&standing.id).unwrap_or_default();
            Dossier {
                age_seconds,
                is_kept,
                damaged: damaged.remove(&standing.id).unwrap_or_default(),
                standing,
            }
        });
        let dossiers = dossiers.collect();
        Ok((owners, dossiers))
    }

    /// A move that no coordinator has noticed yet counts too: the first to start will.
    async fn owners(&self) -> Result<Owners, ResourceError> {
        let schema = &self.schema;
        let sql = format!(
            "select id, service, expires_at > now(), extract(epoch from now() - started_at)::float8,
                 not is_retired and (is_suspect or (select {schema}.has_moved(l) from {schema}.log l))
             from {schema}.incarnations order by id"
        );
        let mut owners = Owners::default();
        for row in self.query(sql).await? {
            let id: i64 = row.try_get(0)?;
            let process = Process {
                incarnation: format!("{id:016x}"),
                service: row.try_get(1)?,
                is_alive: row.try_get(2)?,
                age_seconds: row.try_get(3)?,
            };
            owners.processes.insert(id, process);
            owners
                .suspects
                .extend(row.try_get::<bool, _>(4)?.then_some(id));
        }
        Ok(owners)
    }

    /// The ids of decisions and of audit records that start with `prefix`, which has a dash.
    pub(crate) async fn ids_starting(
        &self,
        prefix: &str,
        most: usize,
    ) -> Result<Vec<String>, ResourceError> {
        let sequence = prefix.split('-').next().and_then(|text| text.parse().ok());
        let (schema, sequence, prefix) = (&self.schema, bigint_array(sequence), literal(prefix));
        let sql = format!(
            "select * from (
                 select subject from {schema}.audit
                 union select sequence || '-' || lpad(to_hex(incarnation), 16, '0')
                 from {schema}.incarnations i join {schema}.decisions on incarnation = i.id
                 where sequence = any ({sequence})) ids
             where starts_with(subject, {prefix}) limit {most}"
        );
        let rows = self.query(sql).await?;
        rows.iter().map(|row| Ok(row.try_get(0)?)).collect()
    }

    /// The subjects of the audit records that name this branch.
    pub(crate) async fn audited_as(&self, branch: &str) -> Result<Vec<String>, ResourceError> {
        let (schema, branch) = (&self.schema, literal(branch));
        let sql = format!("select subject from {schema}.audit where {branch} = any (branches)");
        let rows = self.query(sql).await?;
        rows.iter().map(|row| Ok(row.try_get(0)?)).collect()
    }

    pub(crate) async fn audit(&self, subject: &str) -> Result<Vec<AuditRecord>, ResourceError> {
        let sql = format!(
            "select action, branches, operator, role, reason, is_done,
                 to_char(acted_at at time zone 'UTC', 'YYYY-MM-DD\"T\"HH24:MI:SS\"Z\"') as at
             from {}.audit where subject = {} order by id",
            self.schema,
            literal(subject)
        );
        let rows = self.query(sql).await?;
        let records = rows.iter().map(|row| {
            Ok(AuditRecord {
                action: row.try_get("action")?,
                branches: row.try_get("branches")?,
                operator: row.try_get("operator")?,
                role: row.try_get("role")?,
                at: row.try_get("at")?,
                reason: row.try_get("reason")?,
                is_done: row.try_get("is_done")?,
            })
        });
        records.collect()
    }

    /// Returns the record's number, once it is durable.
    pub(crate) async fn begin_audit(
        &self,
        subject: &str,
        branches: &[String],
        action: &str,
        operator: &str,
        reason: &str,
    ) -> Result<i64, ResourceError> {
        let schema = &self.schema;
        let values = [subject, action, operator, reason].map(literal).join(", ");
        let sql = format!(
            "insert into {schema}.audit (subject, action, operator, reason, branches) values ({values}, {})
             returning id, {schema}.force_flush()",
            text_array(branches)
        );
        first_number(&self.query(sql).await?)
    }

    pub(crate) async fn end_audit(&self, record: i64) -> Result<(), ResourceError> {
        let schema = &self.schema;
        let change = format!("update {schema}.audit set is_done = true where id = {record}");
        self.write(change).await
    }

    async fn write(&self, statements: String) -> Result<(), ResourceError> {
        let schema = &self.schema;
        let sql = format!("select {schema}.force_flush(), {schema}.check_lineage(); {statements}");
        self.query(sql).await.map(drop)
    }

    /// Proposes a decision whatever is known of the owner, and returns the row that won. A commit
    /// row comes to name all of `entries`, since recovery finishes only what it names.
    pub(crate) async fn impose(
        &self,
        id: TransactionId,
        decision: Decision,
        entries: &[Entry],
    ) -> Result<Record, ResourceError> {
        let (schema, is_commit) = (&self.schema, decision == Decision::Commit);
        let mut sql = format!(
            "insert into {schema}.decisions (incarnation, sequence, is_commit, is_certain)
             values ({}, {}, {is_commit}, {is_commit}) on conflict do nothing;",
            id.incarnation, id.sequence
        );
        for entry in entries.iter().filter(|_| is_commit) {
            let change = format!(
                "is_finished = false, branches = branches || {}",
                to_sql(&[entry])
            );
            let named = to_sql(&serde_json::json!([{ "resource": entry.resource }]));
            let update = self.update(id, &change);
            sql += &format!("{update} and is_commit and not branches @> {named};");
        }
        self.write(sql).await?;
        let record = self.settle(id, None, &[]).await?;
        Ok(record.ok_or(sqlx::Error::RowNotFound)?)
    }

    /// Clears damage, counts branches as confirmed, and stops keeping the row. The row itself goes
    /// only as any other does: once its owner has acknowledged it and scans show no branch.
    pub(crate) async fn forgive(
        &self,
        id: TransactionId,
        damaged: &[String],
        written_off: &[String],
    ) -> Result<Option<Record>, ResourceError> {
        let (schema, damaged) = (&self.schema, text_array(damaged));
        let change = format!(
            "is_kept = false, confirmed = array(select distinct unnest(confirmed || {}))",
            text_array(written_off)
        );
        self.write(format!(
            "{}; delete from {schema}.heuristics
             where (incarnation, sequence) = ({}, {}) and resource = any ({damaged})",
            self.update(id, &change),
            id.incarnation,
            id.sequence
        ))
        .await?;
        self.settle(id, None, &[]).await
    }

    pub(crate) async fn trust(&self, incarnations: &[i64]) -> Result<(), ResourceError> {
        let (schema, ids) = (&self.schema, bigint_array(incarnations.iter().copied()));
        self.write(format!(
            "update {schema}.incarnations set is_suspect = false where id = any ({ids})"
        ))
        .await
    }

    pub(crate) async fn distrust(&self) -> Result<(), ResourceError> {
        let schema = &self.schema;
        (self.write(format!(
            "update {schema}.incarnations set is_suspect = true"
        )))
        .await
    }

    /// What the log holds so far is the original's business, so all of it is closed.
    pub(crate) async fn take_new_id(&self) -> Result<(), ResourceError> {
        let schema = &self.schema;
        self.write(format!(
            "update {schema}.log set id = default;
             update {schema}.incarnations set is_retired = true, expires_at = least(expires_at, now());
             update {schema}.decisions set is_finished = true,
                 confirmed = array(select jsonb_array_elements(branches) ->> 'resource')
             where is_commit and not is_finished"
        ))
        .await
    }
}
