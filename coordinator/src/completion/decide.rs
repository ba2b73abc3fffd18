//! From the end of the work to a known outcome.

use std::convert::identity;
use std::pin::pin;
use std::time::Duration;

use futures_util::future::join_all;
use tokio::time::{Instant, sleep_until};
use tracing::Instrument;

use super::{Completion, outage_backoff};
use crate::limits::{before, contained, within};
use crate::log::Entry;
use crate::participant::{CommitFailure, Vote};
use crate::protocol::{Ballot, BranchState, Candidate, Decision, Owner, Report, Step};
use crate::supervisor::Enlisted;
use crate::{Error, ErrorKind, ResourceError, telemetry};

/// How long the last resource has to commit before the log is asked what became of it.
const LAST_RESOURCE_TIMEOUT: Duration = Duration::from_secs(10);
/// What a one-phase commit gets beyond the deadline, since cutting it off hides its outcome.
const ONE_PHASE_GRACE: Duration = Duration::from_secs(30);
/// How long a caller waits for a lost reply to be settled before it is told "unknown".
const PATIENCE: Duration = Duration::from_secs(5);

impl Completion<'_> {
    /// Returns no decision only if it can never be learned. The caller has been told so by then.
    pub(super) async fn decide(&mut self) -> (Option<Decision>, Vec<BranchState>) {
        let mut candidates = Vec::with_capacity(self.branches.len());
        for enlisted in &self.branches {
            match self.end(enlisted).await {
                Ok(candidate) => candidates.push(candidate),
                Err(error) => {
                    self.cause = Some(error);
                    return (Some(Decision::Abort), Vec::new());
                }
            }
        }
        let mut owner = Owner::new(candidates.clone());
        loop {
            let began_at = Instant::now();
            let report = match owner.step() {
                Step::Finish(decision) => return (Some(*decision), owner.states().to_vec()),
                Step::GiveUp => return (None, Vec::new()),
                Step::Survey(asked) => self.survey(asked).await,
                Step::Prepare(asked) => self.prepare(asked, &candidates).await,
                Step::Settle(proposal) => Box::pin(self.settle(*proposal)).await,
                _ if !self.await_turn().await => Report::Refused,
                Step::CommitOnePhase(index) => self.commit_one_phase(*index).await,
                Step::CommitWithDecision(index) => self.commit_with_decision(*index).await,
                Step::WriteCommit => self.write_commit().await,
            };
            telemetry::note_step(owner.step(), began_at);
            owner.advance(report);
        }
    }

    async fn in_time<T>(
        &self,
        enlisted: &Enlisted,
        call: impl Future<Output = Result<T, ResourceError>> + Unpin,
    ) -> Result<T, Error> {
        let call = contained(call.instrument(enlisted.span.clone()), identity);
        let answer = before(|| sleep_until(self.ledger.deadline), call).await;
        let answer = answer.ok_or(Error::TimedOut(self.ledger.timeout))?;
        answer.map_err(|cause| Error::resource(enlisted.resource.name(), cause))
    }

    async fn end(&self, enlisted: &Enlisted) -> Result<Candidate, Error> {
        let describe = pin!(async {
            Ok(Candidate {
                work: enlisted.branch.end().await?,
                is_in_log: self.branches.len() > 1
                    && enlisted.resource.is_in_log(&self.shared.log).await,
            })
        });
        self.in_time(enlisted, describe).await
    }

    fn vote_no(&mut self, error: Error) -> Ballot {
        self.cause.get_or_insert(error);
        Ballot::No
    }

    async fn survey(&mut self, asked: &[usize]) -> Report {
        let asked = asked.iter().map(|&index| &self.branches[index]);
        let answers =
            join_all(asked.map(|enlisted| self.in_time(enlisted, enlisted.branch.is_read_only())))
                .await;
        let ballots = answers.into_iter().map(|answer| match answer {
            Ok(true) => Ballot::ReadOnly,
            Ok(false) => Ballot::Yes,
            Err(error) => self.vote_no(error),
        });
        Report::Votes(ballots.collect())
    }

    async fn prepare(&mut self, asked: &[usize], candidates: &[Candidate]) -> Report {
        let branches = asked.iter().map(|&index| &self.branches[index]);
        let votes =
            join_all(branches.map(|enlisted| self.in_time(enlisted, enlisted.branch.prepare())))
                .await;
        let ballots = asked.iter().zip(votes).map(|(&index, vote)| match vote {
            Ok(Vote::Prepared { server, receipt }) => {
                let resource = self.branches[index].resource.name().to_owned();
                self.entries.push(Entry {
                    resource,
                    content: candidates[index].work.content,
                    server,
                    receipt,
                });
                Ballot::Yes
            }
            Ok(Vote::ReadOnly) => Ballot::ReadOnly,
            Err(error) => self.vote_no(error),
        });
        Report::Votes(ballots.collect())
    }

    /// In a lane, nothing is decided while an earlier transaction is unfinished.
    async fn await_turn(&mut self) -> bool {
        let Some(lane) = &self.ledger.lane else {
            return true;
        };
        let finished = pin!(lane.earlier_finished());
        if before(|| sleep_until(self.ledger.deadline), finished)
            .await
            .is_none()
        {
            let cause =
                ResourceError::unavailable("the worker's previous transaction is still unfinished");
            self.cause = Some(Error::Log(cause));
            return false;
        }
        self.turn = Some(lane.take_turn());
        true
    }

    async fn commit_one_phase(&mut self, index: usize) -> Report {
        let commit = self.branches[index].branch.commit_one_phase();
        let commit = commit.instrument(self.branches[index].span.clone());
        let answer = commit_by(self.ledger.deadline + ONE_PHASE_GRACE, commit).await;
        if let Err(CommitFailure::Unknown(cause)) = &answer {
            self.answer_unknown(cause.clone());
        }
        self.report_local_commit(index, answer)
    }

    async fn commit_with_decision(&mut self, index: usize) -> Report {
        let row = self.shared.log.commit_row(self.ledger.id, &self.entries);
        let commit = self.branches[index].branch.commit_with_decision(&row);
        let commit = commit.instrument(self.branches[index].span.clone());
        let answer = commit_by(Instant::now() + LAST_RESOURCE_TIMEOUT, commit).await;
        let report = self.report_local_commit(index, answer);
        if report == Report::Lost {
            // This closes its connection, so that the settle need not wait for it.
            let _ = within(PATIENCE, self.branches[index].branch.rollback()).await;
            // Losing to an abort row looks like any duplicate key, but a retry would succeed.
            self.cause.take_if(|cause| is_lost_race(cause));
        }
        report
    }

    fn report_local_commit(&mut self, index: usize, answer: Result<(), CommitFailure>) -> Report {
        let (report, cause) = match answer {
            Ok(()) => return Report::Decided(Decision::Commit),
            Err(CommitFailure::RolledBack(cause)) => (Report::Refused, cause),
            Err(CommitFailure::Unknown(cause)) => (Report::Lost, cause),
        };
        self.cause = Some(Error::resource(self.branches[index].resource.name(), cause));
        report
    }

    async fn write_commit(&mut self) -> Report {
        match self
            .shared
            .writer
            .commit(self.ledger.id.sequence, self.entries.clone())
            .await
        {
            Ok(()) => Report::Decided(Decision::Commit),
            Err(CommitFailure::RolledBack(cause)) => {
                self.cause = Some(Error::Log(cause));
                Report::Refused
            }
            Err(CommitFailure::Unknown(_)) => Report::Lost,
        }
    }

    /// Goes on until the log answers, long after the caller has been told "unknown".
    async fn settle(&mut self, proposal: Decision) -> Report {
        let (log, id, gives_up_at) = (&self.shared.log, self.ledger.id, Instant::now() + PATIENCE);
        let mut backoff = outage_backoff();
        loop {
            let attempt = async {
                let record = log
                    .settle(id, Some(proposal), &self.entries)
                    .await?
                    .ok_or_else(|| {
                        ResourceError::new(
                            ErrorKind::Setup,
                            "the log was restored or failed over, and may have lost the decision",
                        )
                    })?;
                if self.reply.is_none() {
                    log.keep(id).await?;
                }
                Ok(record)
            };
            match within(PATIENCE, attempt).await {
                Ok(record) => {
                    self.follow(&record.entries);
                    return Report::Decided(record.row.decision);
                }
                Err(cause) if Instant::now() >= gives_up_at => self.answer_unknown(cause),
                Err(_) => {}
            }
            backoff.wait().await;
        }
    }

    /// A row that an operator wrote lacks the receipts by which recovery keeps the owner out of its
    /// commits. So the owner gives up its handles, and commits as one more recoverer.
    fn follow(&mut self, standing: &[Entry]) {
        for own in &mut self.entries {
            let named = standing.iter().find(|it| it.resource == own.resource);
            if let Some(named) = named.filter(|named| named.receipt != own.receipt) {
                own.receipt.clone_from(&named.receipt);
                self.is_overruled = true;
            }
        }
    }
}

async fn commit_by(
    deadline: Instant,
    commit: impl Future<Output = Result<(), CommitFailure>> + Unpin,
) -> Result<(), CommitFailure> {
    let silence = || CommitFailure::Unknown(ResourceError::unavailable("no answer to the commit"));
    let commit = contained(commit, CommitFailure::Unknown);
    before(|| sleep_until(deadline), commit)
        .await
        .ok_or_else(silence)?
}

fn is_lost_race(error: &Error) -> bool {
    let constraint = error
        .find::<sqlx::Error>()
        .and_then(|error| error.as_database_error()?.constraint());
    constraint == Some("handfast_one_decision")
}
