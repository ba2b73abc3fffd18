//! Real protocol bugs, planted from outside the product to show that the checker catches them.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Instant;

use async_trait::async_trait;
use clap::ValueEnum;
use handfast_coordinator::participant::{
    Branch, BranchContext, Finish, LogChallenge, Participant, Scan,
};
use handfast_coordinator::{ResourceError, Xid};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::LEASE;
use super::bank::{BROKER, DATABASE};
use super::wire::{Affliction, Blow};
use crate::steps::{Call, Moment, Step};

/// A bug to plant. The schedule then holds only the fault that brings it out.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ValueEnum)]
pub enum Bug {
    /// Branches commit with no commit row in the log; needs two-phase commits
    CommitBeforeLog,
    /// Recovery rolls back without writing an abort row
    NoAbortRow,
    /// Commit rows are forgotten while branches are still prepared
    ForgetEarly,
    /// "Unknown xid" is taken for success; needs two-phase commits
    TrustUnknownXid,
}

impl Bug {
    /// Replaces one of the log's functions, in the campaign's own database.
    pub(super) fn sql(self) -> Option<String> {
        let (function, body) = match self {
            Self::CommitBeforeLog => ("record_commits", "select"),
            Self::NoAbortRow => (
                "settle",
                "select coalesce(
                     (select d from handfast.decisions d where (incarnation, sequence) = ($1, $2)),
                     jsonb_populate_record(null::handfast.decisions,
                         '{\"is_commit\": false, \"is_certain\": true, \"branches\": []}'))",
            ),
            Self::ForgetEarly => (
                "forget",
                "delete from handfast.decisions where is_commit; select 0::bigint",
            ),
            Self::TrustUnknownXid => return None,
        };
        Some(format!(
            "do $do$ declare old regproc := 'handfast.{function}'; begin
                 execute format('create or replace '
                     || coalesce('function %s(%s) returns ' || pg_get_function_result(old), 'procedure %s(%s)')
                     || ' language sql as %L', old, pg_get_function_arguments(old), $body${body}$body$);
             end $do$"
        ))
    }

    pub(super) fn wrap(self, participant: Arc<dyn Participant>) -> Arc<dyn Participant> {
        match self {
            Self::TrustUnknownXid if participant.name() == DATABASE => {
                Arc::new(Trusting(participant, Mutex::default()))
            }
            _ => participant,
        }
    }

    pub(super) fn exposed_by(self) -> Affliction {
        let (moment, call, resource, blow) = match self {
            Self::CommitBeforeLog | Self::ForgetEarly => {
                (Moment::Before, Call::Commit, BROKER, Blow::Kill)
            }
            Self::NoAbortRow => (Moment::After, Call::Prepare, DATABASE, Blow::Freeze),
            Self::TrustUnknownXid => (Moment::Before, Call::Commit, DATABASE, Blow::Freeze),
        };
        Affliction::AtStep(Step::new(moment, call, resource).to_string(), blow)
    }
}

/// A MySQL that does not detach branches calls an xid unknown while its frozen owner is connected.
/// This plays such a server for a lease after it is first asked, and takes that answer for success.
struct Trusting(Arc<dyn Participant>, Mutex<HashMap<Xid, Instant>>);

#[async_trait]
impl Participant for Trusting {
    fn name(&self) -> &str {
        self.0.name()
    }

    async fn start(&self, context: &BranchContext) -> Result<Box<dyn Branch>, ResourceError> {
        self.0.start(context).await
    }

    async fn recover(&self) -> Result<Scan, ResourceError> {
        self.0.recover().await
    }

    async fn commit(&self, xid: &Xid, receipt: Option<&str>) -> Result<Finish, ResourceError> {
        let asked_at = *self
            .1
            .lock()
            .entry(xid.clone())
            .or_insert_with(Instant::now);
        let answer = match asked_at.elapsed() < LEASE {
            true => Finish::UnknownXid,
            false => self.0.commit(xid, receipt).await?,
        };
        Ok(match answer {
            Finish::UnknownXid => Finish::Done,
            answer => answer,
        })
    }

    async fn rollback(&self, xid: &Xid, receipt: Option<&str>) -> Result<Finish, ResourceError> {
        self.0.rollback(xid, receipt).await
    }

    async fn forget(&self, xid: &Xid) -> Result<(), ResourceError> {
        self.0.forget(xid).await
    }

    async fn is_in_log(&self, log: &dyn LogChallenge) -> Result<bool, ResourceError> {
        self.0.is_in_log(log).await
    }
}
