//! Carrying a known outcome out on the branches.

use futures_util::future::join_all;
use tokio::time::{Instant, timeout_at};
use tracing::Instrument;

use super::{Completion, outage_backoff};
use crate::limits::within;
use crate::log::Record;
use crate::participant::{Content, Finish};
use crate::protocol::{BranchState, Decision, is_confirmed_by_answer};
use crate::resource::CALL_TIMEOUT;
use crate::supervisor::Enlisted;
use crate::{ErrorKind, finish};

impl Completion<'_> {
    /// Returns only when every branch is confirmed, however long an outage lasts. The caller is
    /// answered as soon as all that can be reached have committed.
    pub(super) async fn commit_branches(&mut self, states: &[BranchState]) {
        let readers = self
            .branches
            .iter()
            .zip(states)
            .filter(|(_, state)| **state == BranchState::ReadOnly);
        // They have nothing to lose, so a failure here changes nothing.
        join_all(readers.map(|(enlisted, _)| within(CALL_TIMEOUT, enlisted.branch.commit()))).await;

        let mut record = Record::of_commit(std::mem::take(&mut self.entries));
        if !self.is_overruled {
            self.commit_through_handles(&mut record).await;
        }
        // A server may let nobody else finish a branch while its connection is open.
        self.branches.clear();
        if !record.is_finished() {
            Box::pin(self.commit_until_confirmed(&mut record)).await;
        }
        self.turn = None;
        self.answer(Decision::Commit).await;
    }

    /// Stops at the first wave in which a branch fails.
    async fn commit_through_handles(&mut self, record: &mut Record) {
        while !record.is_finished() {
            let wave = record.wave();
            let has_no_rows = wave.iter().all(|entry| entry.content == Content::Messages);
            if has_no_rows && self.turn.is_some() {
                self.answer(Decision::Commit).await;
            }
            let in_wave = |enlisted: &&Enlisted| {
                wave.iter()
                    .any(|entry| entry.resource == enlisted.resource.name())
            };
            let commits = self.branches.iter().filter(in_wave).map(|enlisted| async {
                let commit = enlisted.branch.commit().instrument(enlisted.span.clone());
                let answer = within(CALL_TIMEOUT, commit).await;
                answer
                    .is_ok_and(|answer| is_confirmed_by_answer(answer, false))
                    .then(|| enlisted.resource.name().to_owned())
            });
            let confirmed: Vec<_> = join_all(commits).await.into_iter().flatten().collect();
            let is_whole_wave = confirmed.len() == wave.len();
            record.confirmed.extend(confirmed);
            if !is_whole_wave {
                return;
            }
        }
    }

    async fn commit_until_confirmed(&mut self, record: &mut Record) {
        let (shared, id) = (self.shared, self.ledger.id);
        let (mut backoff, mut reported) = (outage_backoff(), None);
        let answer_by = Instant::now() + CALL_TIMEOUT;
        loop {
            let mut committed = 0;
            let mut attempt = Box::pin(finish::commit_branches(shared, id, record, &mut committed));
            let result = match timeout_at(answer_by, &mut attempt).await {
                Ok(result) => result,
                Err(_) => {
                    self.answer(Decision::Commit).await;
                    attempt.await
                }
            };
            let Err(error) = result else { return };
            // A branch that is merely busy is worth waiting for, so that callers read their writes.
            if error.kind() != ErrorKind::Transient || Instant::now() >= answer_by {
                self.answer(Decision::Commit).await;
                let error = error.to_string();
                if reported
                    .replace(error.clone())
                    .is_none_or(|reported| reported != error)
                {
                    tracing::warn!(%id, error, "committed, but a branch is not finished yet; retrying");
                }
            }
            backoff.wait().await;
        }
    }

    /// Tries each branch once. Whatever stays prepared is found by a sweep.
    pub(super) async fn roll_back_branches(&mut self, states: &[BranchState]) {
        let branches = std::mem::take(&mut self.branches).into_iter().enumerate();
        join_all(branches.map(|(index, enlisted)| {
            let may_be_prepared = matches!(
                states.get(index),
                Some(BranchState::Prepared | BranchState::Doubtful)
            );
            self.roll_back_branch(enlisted, may_be_prepared)
        }))
        .await;
        self.turn = None;
    }

    async fn roll_back_branch(
        &self,
        Enlisted {
            resource,
            xid,
            branch,
            span,
        }: Enlisted,
        may_be_prepared: bool,
    ) {
        let answer = within(CALL_TIMEOUT, branch.rollback().instrument(span)).await;
        drop(branch);
        if !may_be_prepared || matches!(answer, Ok(Finish::Done)) {
            return;
        }
        self.shared.lease.note_stray();
        let entry = self
            .entries
            .iter()
            .find(|entry| entry.resource == resource.name());
        let receipt = entry.and_then(|entry| entry.receipt.as_deref());
        let id = self.ledger.id;
        let outcome = match resource.finish(Decision::Abort, &xid, receipt).await {
            Ok(Finish::Heuristic) => {
                self.shared
                    .log
                    .note_heuristic(id, resource.name(), Decision::Abort)
                    .await
            }
            other => other.map(drop),
        };
        if let Err(error) = outcome {
            tracing::warn!(%id, resource = resource.name(), %error, "left the rollback of a branch to recovery");
        }
    }
}
