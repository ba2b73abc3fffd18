//! What other processes need to know of a running trigger: whose turn it is, and why it has
//! stopped taking messages.

use std::time::Duration;

use handfast_coordinator::Error;
use handfast_coordinator::admin::Admin;
use handfast_coordinator::postgres::{Connections, bigint_array, literal};
use sqlx::Row;
use sqlx::postgres::PgRow;

use super::{State, malformed};

/// How many of a serial trigger's past owners are remembered.
const PAST_OWNERS: usize = 16;
/// How the reason of a trigger that has failed begins.
pub(crate) const STOPPED: &str = "stopped: ";

/// A trigger that takes no messages, in a process that is alive.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Suspension {
    /// The trigger's service.
    pub service: String,
    /// The trigger's name.
    pub trigger: String,
    /// Why it is suspended, or has failed. It may quote a message.
    pub reason: String,
    /// How long it has been so.
    pub duration: Duration,
}

impl Suspension {
    /// Lists the suspended and failed triggers of every process on the log, the
    /// longest suspended first.
    pub async fn list(admin: &Admin) -> Result<Vec<Self>, Error> {
        let (options, schema) = admin.log_location();
        let connections = Connections::new(options, 1);
        let rows = connections.query(format!(
            "select i.service, s.name, s.reason, extract(epoch from now() - s.since)::float8
             from {schema}.suspensions s join {schema}.incarnations i on i.id = s.incarnation
             where i.expires_at > now() order by s.since"
        ));
        let rows = rows.await;
        connections.close_idle().await;
        let read = |row: &PgRow| -> Result<Self, sqlx::Error> {
            Ok(Self {
                service: row.try_get(0)?,
                trigger: row.try_get(1)?,
                reason: row.try_get(2)?,
                duration: Duration::try_from_secs_f64(row.try_get(3)?).unwrap_or_default(),
            })
        };
        match rows {
            Ok(rows) => rows
                .iter()
                .map(|row| read(row).map_err(malformed))
                .collect(),
            // No trigger has ever run on this log, so the table does not exist.
            Err(error) if error.sql_state().as_deref() == Some("42P01") => Ok(Vec::new()),
            Err(error) => Err(Error::Log(error)),
        }
    }
}

impl State {
    pub(crate) async fn record_suspension(&self, reason: Option<&str>) -> Result<(), Error> {
        let (schema, instance, incarnation) = (&self.schema, self.instance, self.incarnation);
        let name = literal(&self.name);
        let sql = match reason.map(literal) {
            // A trigger that runs also clears the failure of the one that it replaces.
            None => format!(
                "delete from {schema}.suspensions where instance = {instance}
                 or (incarnation = {incarnation} and name = {name} and reason like '{STOPPED}%')"
            ),
            Some(reason) => format!(
                "insert into {schema}.suspensions values ({instance}, {incarnation}, {name}, {reason})
                 on conflict (instance) do update set reason = excluded.reason"
            ),
        };
        self.outside(sql).await.map(drop)
    }

    /// Takes or keeps the turn of a serial trigger. If it is ours, this returns the incarnations
    /// that have had it.
    pub(crate) async fn take_turn(&self) -> Result<Option<Vec<i64>>, Error> {
        let (schema, trigger) = (&self.schema, self.trigger_literal());
        let (instance, own) = (self.instance, self.incarnation);
        let is_alive = |incarnation: &str| {
            format!(
                "exists (select from {schema}.incarnations
                         where id = {incarnation} and expires_at > clock_timestamp())"
            )
        };
        let rows = self.outside(format!(
            "insert into {schema}.serial_turns values ({trigger}, null, '{{}}')
             on conflict do nothing;
             update {schema}.serial_turns t set instance = {instance}, incarnations =
                 (({own})::bigint || array_remove(t.incarnations, ({own})::bigint))[:{PAST_OWNERS}]
             where trigger = {trigger} and {} and (instance is null or not {});
             select incarnations from {schema}.serial_turns
             where trigger = {trigger} and instance = {instance}",
            is_alive(&own.to_string()),
            is_alive("t.incarnations[1]")
        ));
        let owners = rows.await?.pop().map(|row| row.try_get(0));
        owners.transpose().map_err(malformed)
    }

    /// Whether recovery has only just begun to roll back a transaction of one of these.
    pub(crate) async fn has_fresh_abort(&self, incarnations: &[i64]) -> Result<bool, Error> {
        let sql = format!(
            "select from {}.decisions where incarnation = any ({}) and not is_commit
             and decided_at > now() - interval '2 s' limit 1",
            self.schema,
            bigint_array(incarnations.iter().copied())
        );
        Ok(!self.outside(sql).await?.is_empty())
    }

    pub(crate) async fn give_up_turn(&self) -> Result<(), Error> {
        let sql = format!(
            "update {}.serial_turns set instance = null where trigger = {} and instance = {}",
            self.schema,
            self.trigger_literal(),
            self.instance
        );
        self.outside(sql).await.map(drop)
    }
}
