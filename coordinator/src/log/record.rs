//! The log's rows, as the coordinator reads and writes them.

use serde::{Deserialize, Serialize};
use sqlx::Row as _;
use sqlx::postgres::PgRow;

use crate::participant::Content;
use crate::postgres::literal;
use crate::protocol::{self, Decision, Facts, OwnerFacts, Row};
use crate::{ResourceError, TransactionId};

/// A prepared branch, as a commit row names it. This is a stored format.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Entry {
    pub(crate) resource: String,
    pub(crate) content: Content,
    pub(crate) server: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) receipt: Option<String>,
}

/// A decision, and how far it has been carried out.
#[derive(Clone, Debug)]
pub(crate) struct Record {
    pub(crate) row: Row,
    pub(crate) entries: Vec<Entry>,
    /// The resources whose branch is confirmed finished.
    pub(crate) confirmed: Vec<String>,
    pub(crate) last_error: Option<String>,
}

impl Record {
    pub(super) const COLUMNS: &str =
        "d.is_commit, d.is_certain, d.branches::text, d.confirmed, d.last_error";

    pub(crate) fn of_commit(entries: Vec<Entry>) -> Self {
        Self {
            row: Row {
                decision: Decision::Commit,
                is_certain: true,
            },
            entries,
            confirmed: Vec::new(),
            last_error: None,
        }
    }

    pub(super) fn read(row: &PgRow) -> Result<Option<Self>, ResourceError> {
        let Some(is_commit) = row.try_get("is_commit")? else {
            return Ok(None);
        };
        let decision = if is_commit {
            Decision::Commit
        } else {
            Decision::Abort
        };
        Ok(Some(Self {
            row: Row {
                decision,
                is_certain: row.try_get("is_certain")?,
            },
            entries: serde_json::from_str(row.try_get("branches")?).map_err(|error| {
                ResourceError::permanent(format!("a commit row's branches are malformed: {error}"))
            })?,
            confirmed: row
                .try_get::<Option<_>, _>("confirmed")?
                .unwrap_or_default(),
            last_error: row.try_get("last_error")?,
        }))
    }

    pub(crate) fn is_finished(&self) -> bool {
        let is_confirmed = |entry: &Entry| self.confirmed.contains(&entry.resource);
        self.entries.iter().all(is_confirmed)
    }

    /// The branches that may be committed now. Empty when all are confirmed.
    pub(crate) fn wave(&self) -> Vec<Entry> {
        let state = |entry: &Entry| (entry.content, self.confirmed.contains(&entry.resource));
        let states: Vec<_> = self.entries.iter().map(state).collect();
        protocol::next_wave(&states)
            .into_iter()
            .map(|index| self.entries[index].clone())
            .collect()
    }
}

/// Everything that the log holds about one transaction.
#[derive(Clone, Debug)]
pub(crate) struct Standing {
    pub(crate) id: TransactionId,
    pub(crate) record: Option<Record>,
    pub(crate) owner: Option<OwnerFacts>,
}

impl Standing {
    pub(super) fn read(row: &PgRow) -> Result<Self, ResourceError> {
        let owner = match row.try_get("is_alive")? {
            None => None,
            Some(is_alive) => Some(OwnerFacts {
                is_alive,
                has_acknowledged: row.try_get("has_acknowledged")?,
                is_suspect: row.try_get("is_suspect")?,
            }),
        };
        Ok(Self {
            id: read_id(row)?,
            record: Record::read(row)?,
            owner,
        })
    }

    pub(crate) fn facts(&self) -> Facts {
        Facts {
            row: self.record.as_ref().map(|record| record.row),
            owner: self.owner,
        }
    }
}

pub(super) fn read_id(row: &PgRow) -> Result<TransactionId, ResourceError> {
    Ok(TransactionId {
        incarnation: row.try_get("incarnation")?,
        sequence: row.try_get("sequence")?,
    })
}

/// Writes a value as a `jsonb` literal.
pub(super) fn to_sql(value: &(impl Serialize + ?Sized)) -> String {
    // Strings, numbers and lists of them always serialize; an empty literal would be refused.
    literal(&serde_json::to_string(value).unwrap_or_default())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_entry_from_a_later_version_still_reads() {
        let stored = r#"{"resource":"mq","content":"messages","server":"1/5","added_later":1}"#;
        let entry: Entry = serde_json::from_str(stored).unwrap();
        assert_eq!(
            to_sql(&entry),
            r#"E'{"resource":"mq","content":"messages","server":"1/5"}'"#
        );
    }
}
