//! The locks that prepared branches hold, and the sessions that wait for them.

use std::collections::{BTreeMap, HashMap};

use handfast_coordinator::ResourceError;
use handfast_coordinator::admin::{BlockedSession, Holding};
use handfast_coordinator::participant::{Content, Prepared};
use handfast_coordinator::postgres::{Connections, Schema, literal};
use sqlx::Row;

use super::gid;

/// Each lock mode, and by position the modes that it conflicts with.
const CONFLICTS: [(&str, u8); 8] = [
    ("AccessShareLock", 0b1000_0000),
    ("RowShareLock", 0b1100_0000),
    ("RowExclusiveLock", 0b1111_0000),
    ("ShareUpdateExclusiveLock", 0b1111_1000),
    ("ShareLock", 0b1110_1100),
    ("ShareRowExclusiveLock", 0b1111_1100),
    ("ExclusiveLock", 0b1111_1110),
    ("AccessExclusiveLock", 0b1111_1111),
];

/// What a lock is on, as text that is equal for the holder and the waiter.
const OBJECT: &str = "row(l.locktype, l.database, l.relation, l.page, l.tuple, l.transactionid,
    l.classid, l.objid, l.objsubid)::text";

#[derive(Default)]
struct Locks {
    described: Vec<String>,
    blocked: BTreeMap<i32, BlockedSession>,
    has_rows: bool,
    has_messages: bool,
}

/// The joins are made here, since the planner knows nothing of these views and would loop.
pub(super) async fn holdings(
    connections: &Connections,
    schema: &Schema,
    prepared: &[Prepared],
) -> Result<Vec<Holding>, ResourceError> {
    let waiters = waiters(connections).await?;
    // A prepared branch has no pid. Its locks share a virtual id with that on its own xid.
    let sql = format!(
        "select l.virtualtransaction, l.transactionid::text, {OBJECT}, l.mode, l.locktype,
             c.oid::regclass::text, c.relnamespace = (select oid from pg_namespace where nspname = {})
                 and c.relname in ('messages', 'vacated_groups')
         from pg_locks l left join pg_class c on c.oid = l.relation and c.relkind in ('r', 'p')
         where l.pid is null and l.mode <> 'SIReadLock'",
        literal(schema.name())
    );
    let (mut by_holder, mut holders) = (HashMap::<String, Locks>::new(), HashMap::new());
    for row in connections.query(sql).await? {
        let (holder, mode): (String, &str) = (row.try_get(0)?, row.try_get(3)?);
        if let Some(xid) = row.try_get::<Option<String>, _>(1)? {
            holders.insert(xid, holder.clone());
        }
        let locks = by_holder.entry(holder).or_default();
        if let Some(table) = row.try_get::<Option<&str>, _>(5)? {
            locks.described.push(format!("{mode} on {table}"));
            let is_queue = row.try_get::<Option<bool>, _>(6)? == Some(true);
            let writes = !matches!(mode, "AccessShareLock" | "RowShareLock");
            locks.has_messages |= writes && is_queue;
            locks.has_rows |= writes && !is_queue;
        } else if row.try_get::<&str, _>(4)? == "advisory" {
            locks.described.push(format!("advisory {mode}"));
        }
        for (wanted, session) in waiters
            .get(row.try_get::<&str, _>(2)?)
            .into_iter()
            .flatten()
        {
            if conflicts(mode, wanted) {
                locks.blocked.insert(session.pid, session.clone());
            }
        }
    }
    let sql =
        "select gid, transaction::text from pg_prepared_xacts where database = current_database()";
    let mut by_branch = HashMap::new();
    for row in connections.query(sql.into()).await? {
        let holder = holders.get(row.try_get::<&str, _>(1)?);
        let locks = holder.and_then(|holder| by_holder.remove(holder));
        by_branch.insert(gid::read(row.try_get(0)?), locks);
    }
    let holdings = prepared.iter().map(|branch| {
        let mut locks = by_branch.remove(&branch.id).flatten().unwrap_or_default();
        let mut holding = Holding::from(match (locks.has_rows, locks.has_messages) {
            (true, true) => Content::Both,
            (false, true) => Content::Messages,
            (_, false) => Content::Rows,
        });
        locks.described.sort();
        holding.locks = locks.described;
        holding.blocks = locks.blocked.into_values().collect();
        holding
    });
    Ok(holdings.collect())
}

/// The sessions that wait for a lock, with the mode that each wants, by what the lock is on.
async fn waiters(
    connections: &Connections,
) -> Result<HashMap<String, Vec<(String, BlockedSession)>>, ResourceError> {
    let sql = format!(
        "select {OBJECT}, l.mode, l.pid, a.usename::text, nullif(a.application_name, ''),
             extract(epoch from now() - a.query_start)::float8
         from pg_locks l join pg_stat_activity a using (pid) where not l.granted"
    );
    let mut waiters = HashMap::<_, Vec<_>>::new();
    for row in connections.query(sql).await? {
        let session = BlockedSession {
            pid: row.try_get(2)?,
            user: row.try_get(3)?,
            application: row.try_get(4)?,
            waited_seconds: row.try_get(5)?,
        };
        let queue = waiters.entry(row.try_get(0)?).or_default();
        queue.push((row.try_get(1)?, session));
    }
    Ok(waiters)
}

fn conflicts(held: &str, wanted: &str) -> bool {
    let position = |mode| CONFLICTS.iter().position(|(name, _)| *name == mode);
    (position(held).zip(position(wanted)))
        .is_some_and(|(held, wanted)| CONFLICTS[held].1 >> wanted & 1 == 1)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn conflicts_are_mutual_and_writers_do_not_block_each_other_on_a_table() {
        for (a, _) in CONFLICTS {
            for (b, _) in CONFLICTS {
                assert_eq!(conflicts(a, b), conflicts(b, a), "{a} and {b}");
            }
        }
        assert!(!conflicts("RowExclusiveLock", "RowExclusiveLock"));
        assert!(conflicts("RowExclusiveLock", "ShareLock"));
    }
}
