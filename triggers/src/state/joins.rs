//! The messages that wait in All joins.

use std::sync::Arc;
use std::time::Duration;

use handfast_coordinator::postgres::{interval, literal, text_array};
use handfast_coordinator::{BoxError, Error, Transaction};
use handfast_participants::stored;
use sqlx::Row;
use sqlx::postgres::PgRow;

use super::{State, bytea, malformed};
use crate::received::Part;

/// What became of a message that arrived at an All join.
pub(crate) enum Arrival {
    /// It is stored.
    Waiting,
    /// Another of its type is waiting already.
    Repeated,
    /// It completes the join with these, which are stored no longer.
    Complete(Vec<Part>),
}

impl State {
    /// Lets the parts arrive in turn, in one round trip, and answers for each.
    pub(crate) async fn arrive(
        &self,
        tx: &Transaction,
        join: &str,
        types: &[Arc<str>],
        timeout: Duration,
        parts: &[&Part],
    ) -> Result<Vec<Arrival>, Error> {
        let mut calls = Vec::new();
        for (place, part) in parts.iter().enumerate() {
            let activation = part.message.envelope.activation.as_deref();
            let (headers, body) = stored::encode(&part.message).map_err(malformed)?;
            let arguments = [
                self.trigger_literal(),
                literal(join),
                format!("sha256({})", bytea(activation.unwrap_or("").as_bytes())),
                interval(timeout),
                text_array(types),
                literal(&part.document_type),
                literal(&part.resource),
                literal(&part.source.to_string()),
                part.history_key.as_deref().map_or("null".into(), bytea),
                bytea(&headers),
                bytea(&body),
            ];
            let (schema, arguments) = (&self.schema, arguments.join(","));
            calls.push(format!(
                "select {place} as place, * from {schema}.arrive({arguments});"
            ));
        }
        let rows = self.inside(tx, calls.concat()).await?;
        let place_of = |row: &PgRow| row.try_get::<i32, _>("place").ok();
        let answers = rows.chunk_by(|one, next| place_of(one) == place_of(next));
        let read = |rows: &[PgRow]| {
            Ok(match rows[0].try_get("outcome").map_err(malformed)? {
                "waiting" => Arrival::Waiting,
                "repeated" => Arrival::Repeated,
                _ => Arrival::Complete(read_parts(rows)?),
            })
        };
        answers.map(read).collect()
    }

    pub(crate) async fn has_expired_joins(&self) -> Result<bool, Error> {
        let sql = format!("select true from {} limit 1", self.expired_joins());
        Ok(!self.outside(sql).await?.is_empty())
    }

    /// Removes up to `limit` expired joins, and returns each one's parts in order of arrival.
    pub(crate) async fn take_expired_joins(
        &self,
        tx: &Transaction,
        limit: usize,
    ) -> Result<Vec<Vec<Part>>, Error> {
        let schema = &self.schema;
        // Two statements, so that the second sees every part that committed before the lock.
        let lock = format!(
            "select id from {} order by expires_at limit {limit} for update skip locked",
            self.expired_joins()
        );
        let rows = self.inside(tx, lock).await?;
        let ids = rows.iter().map(|row| row.try_get(0));
        let ids: Vec<i64> = ids.collect::<Result<_, _>>().map_err(malformed)?;
        let ids = handfast_coordinator::postgres::bigint_array(ids);
        let take = format!(
            "select * from {schema}.join_parts where join_id = any ({ids})
             order by join_id, arrived_at;
             delete from {schema}.joins where id = any ({ids})"
        );
        let rows = self.inside(tx, take).await?;
        let join_of = |row: &PgRow| row.try_get::<i64, _>("join_id").ok();
        let joins = rows.chunk_by(|one, next| join_of(one) == join_of(next));
        joins.map(read_parts).collect()
    }

    fn expired_joins(&self) -> String {
        let (schema, trigger) = (&self.schema, self.trigger_literal());
        format!("{schema}.joins where trigger = {trigger} and expires_at <= now()")
    }
}

fn read_parts(rows: &[PgRow]) -> Result<Vec<Part>, Error> {
    let read = |row: &PgRow| -> Result<Part, BoxError> {
        let headers: Vec<u8> = row.try_get("headers")?;
        Ok(Part {
            document_type: row.try_get::<&str, _>("document_type")?.into(),
            resource: row.try_get::<&str, _>("resource")?.into(),
            source: std::sync::Arc::new(row.try_get::<&str, _>("source")?.parse()?),
            history_key: row.try_get("history_key")?,
            message: stored::decode(&headers, row.try_get("body")?)?.into(),
        })
    };
    rows.iter()
        .map(|row| read(row).map_err(malformed))
        .collect()
}
