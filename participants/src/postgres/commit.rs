//! Ending a Postgres branch: the three commit paths, and rollback.

use std::any::Any;
use std::sync::atomic::Ordering;
use std::time::Duration;

use async_trait::async_trait;
use handfast_coordinator::participant::{
    Branch, CommitFailure, CommitRow, Content, Finish, Vote, Work, within,
};
use handfast_coordinator::postgres::{Connection, literal};
use handfast_coordinator::{Backoff, ErrorKind, ResourceError};
use sqlx::Row;
use tokio::time::Instant;

use super::branch::{PgBranch, Phase};
use super::gid;
use super::link::Link;
use super::participant::finish_prepared;
use super::script::{Answer, Failure, Script};
use super::server::CRASH_MARK;

/// How long a one-phase COMMIT has, and then how long its lost reply is investigated.
const COMMIT_TIMEOUT: Duration = Duration::from_secs(10);
const SETTLE_TIMEOUT: Duration = Duration::from_secs(5);

/// Undoes a user's `SET ROLE`, once deferred triggers have run under it. Handfast's tables are
/// the login role's, and only the role that prepares a branch may finish it.
const AS_LOGIN_ROLE: [&str; 2] = ["set constraints all immediate", "set local role to default"];

/// The connection on which a branch ends. Dropping it closes the connection.
enum Channel<'a> {
    Link(Link),
    /// For a branch that has run nothing yet.
    Own(Connection<'a>),
}

impl Channel<'_> {
    async fn run(&mut self, script: Script) -> Result<Answer, Failure> {
        match self {
            Self::Link(link) => script.run(link.connection()?).await,
            Self::Own(connection) => script.run(connection.raw()).await,
        }
    }
}

impl PgBranch {
    /// Takes the connection, and writes the statements that complete the branch's work.
    /// `is_guarded` says that a later statement checks the transaction.
    async fn wrap_up(&self, is_guarded: bool) -> Result<(Channel<'_>, Script), ResourceError> {
        let link = self.link.lock().await.take();
        let channel = match link {
            Some(link) => Channel::Link(link),
            None => Channel::Own(Box::pin(self.server.commits.acquire()).await?),
        };
        let (mut script, mut state) = (Script::default(), self.state.lock());
        if let Channel::Own(_) = channel {
            let timeout = self.context.timeout.as_millis();
            script.push("begin isolation level read committed, read write");
            script.push("set local handfast.branch = 0");
            script.push(&format!(
                "set local idle_in_transaction_session_timeout = {timeout}"
            ));
        }
        // In a transaction that has ended, the mail would fail first, with a misleading error.
        if !is_guarded || state.mail.is_used() {
            script.push_check(state.flushes, state.mail.is_used());
        }
        if state.has_rows {
            for statement in AS_LOGIN_ROLE {
                script.push(statement);
            }
        }
        if state.mail.is_used() {
            (state.mail).write_acknowledgements(&self.queues.schema, &mut script);
            state.mail.write_sends(&self.queues.schema, &mut script);
        }
        Ok((channel, script))
    }

    /// Runs `script` and then `end`, which ends the transaction, and passes the connection on.
    /// A failure says whether `end` is known not to have taken effect.
    async fn run_to_end(
        &self,
        mut channel: Channel<'_>,
        mut script: Script,
        end: &str,
    ) -> Result<Answer, (Failure, bool)> {
        let is_chained = matches!(&channel, Channel::Link(link) if link.should_chain(&self.context, &self.server.pool));
        let (before, after) = match &channel {
            Channel::Link(link) => link.around_end(is_chained),
            Channel::Own(_) => (None, ""),
        };
        if let Some(statement) = before {
            script.push(statement);
        }
        let end_at = script.push(end);
        script.push(after);
        match (channel.run(script).await, channel) {
            (Ok(answer), Channel::Link(link)) => {
                self.state.lock().tag = None;
                link.pass_on(is_chained, &self.context);
                Ok(answer)
            }
            (Ok(answer), Channel::Own(connection)) => {
                connection.release();
                Ok(answer)
            }
            (Err(failure), channel) => {
                let is_refused = failure.refused_at.is_some_and(|place| place <= end_at);
                Err((self.after_failure(channel, failure).await, is_refused))
            }
        }
    }

    /// Keeps a connection that is still in step with its server, for the rollback to clean up.
    async fn after_failure(&self, channel: Channel<'_>, failure: Failure) -> Failure {
        if failure.is_claim_lost() {
            self.state.lock().mail.note_lost();
        }
        if let (Channel::Link(link), Some(_)) = (channel, failure.refused_at) {
            *self.link.lock().await = Some(link);
        }
        failure
    }

    fn note_committed(&self) {
        let mut state = self.state.lock();
        if state.mail.is_used() {
            let mail = std::mem::take(&mut state.mail);
            drop(state);
            mail.note_committed(&self.queues);
        }
    }

    /// Finds out what became of a COMMIT whose reply was lost.
    async fn settle(&self, xid: &str, cause: ResourceError) -> Result<(), CommitFailure> {
        // The COMMIT may still be on its way, and ending the backend that waits for it settles it.
        let sql = format!(
            "select pg_xact_status({xid}::xid8), {CRASH_MARK};
             select pg_terminate_backend(pid) from pg_stat_activity
             where backend_xid = {xid}::xid8::xid and state = 'idle in transaction' and {CRASH_MARK} = {mark}",
            xid = literal(xid),
            mark = literal(self.profile.crash_mark.as_deref().unwrap_or_default()),
        );
        let gives_up_at = Instant::now() + SETTLE_TIMEOUT;
        let mut backoff = Backoff::new(Duration::from_millis(5), Duration::from_millis(250));
        while Instant::now() < gives_up_at {
            match within(SETTLE_TIMEOUT, self.server.refresh(&sql)).await {
                Ok((profile, _)) if profile.identity != self.profile.identity => break,
                Ok((_, rows)) => {
                    let column = |index| rows.first()?.try_get::<Option<&str>, _>(index).ok()?;
                    // After a crash, an id that had not reached the disk is given out again.
                    let is_same_run =
                        column(1).is_some() && column(1) == self.profile.crash_mark.as_deref();
                    match column(0) {
                        Some("committed") if is_same_run => return Ok(()),
                        Some("aborted") => return Err(CommitFailure::RolledBack(cause)),
                        Some("in progress") => {}
                        _ => break,
                    }
                }
                // The server has not reached that id since it crashed, so nothing of it survived.
                Err(error) if error.sql_state().as_deref() == Some("22023") => {
                    let profile = within(SETTLE_TIMEOUT, self.server.profile()).await;
                    if profile.is_ok_and(|profile| profile.identity == self.profile.identity) {
                        return Err(CommitFailure::RolledBack(cause));
                    }
                }
                Err(_) => {}
            }
            backoff.wait().await;
        }
        Err(CommitFailure::Unknown(cause))
    }
}

#[async_trait]
impl Branch for PgBranch {
    fn work(&self) -> &(dyn Any + Send + Sync) {
        self
    }

    async fn end(&self) -> Result<Work, ResourceError> {
        self.check_usable()?;
        let state = self.state.lock();
        let content = match (state.has_rows, state.mail.is_used()) {
            (true, true) => Content::Both,
            (true, false) => Content::Rows,
            (false, _) => Content::Messages,
        };
        Ok(Work {
            content,
            can_prepare: self.profile.can_prepare,
        })
    }

    async fn is_read_only(&self) -> Result<bool, ResourceError> {
        if self.state.lock().mail.is_used() {
            return Ok(false);
        }
        let mut slot = self.link.lock().await;
        let Some(link) = slot.as_mut() else {
            return Ok(true);
        };
        let mut script = Script::default();
        script.push_check(0, false);
        script.push("show transaction_isolation");
        let answer = script
            .run(link.connection()?)
            .await
            .map_err(|failure| failure.error)?;
        // A serializable reader can still be refused at its commit.
        Ok(answer.xid.is_none() && !answer.is_serializable)
    }

    async fn prepare(&self) -> Result<Vote, ResourceError> {
        // Asking costs a round trip, and preparing a reader is harmless, so follow the habit.
        let skips_question =
            self.server.tends_to_write.load(Ordering::Relaxed) && self.state.lock().has_rows;
        if !skips_question && self.is_read_only().await? {
            return Ok(Vote::ReadOnly);
        }
        let (channel, script) = self.wrap_up(false).await?;
        let prepare = format!(
            "prepare transaction {}",
            literal(&gid::spell(&self.context.xid))
        );
        self.state.lock().phase = Phase::InDoubt;
        let result = self.run_to_end(channel, script, &prepare).await;
        let mut state = self.state.lock();
        match result {
            Ok(Answer { xid, .. }) => {
                state.phase = Phase::Prepared;
                self.server
                    .tends_to_write
                    .store(xid.is_some(), Ordering::Relaxed);
                Ok(Vote::Prepared {
                    server: self.profile.identity.clone(),
                    receipt: xid,
                })
            }
            Err((failure, is_refused)) => {
                if is_refused {
                    state.phase = Phase::Unprepared;
                }
                Err(failure.error)
            }
        }
    }

    async fn commit(&self) -> Result<Finish, ResourceError> {
        if self.state.lock().phase == Phase::Prepared {
            let finish = finish_prepared(&self.server.commits, "commit", &self.context.xid).await?;
            self.note_committed();
            return Ok(finish);
        }
        // A reader has kept its transaction, and its locks, until the decision.
        let link = self.link.lock().await.take();
        if let Some(link) = link {
            let ended = self
                .run_to_end(Channel::Link(link), Script::default(), "commit")
                .await;
            ended.map_err(|(failure, _)| failure.error)?;
        }
        Ok(Finish::Done)
    }

    async fn commit_one_phase(&self) -> Result<(), CommitFailure> {
        // The transaction's id must be in hand before COMMIT is sent, in case its reply is lost.
        let complete_work = async {
            let (mut channel, script) = self.wrap_up(false).await?;
            match channel.run(script).await {
                Ok(answer) => Ok((channel, answer.xid)),
                Err(failure) => Err(self.after_failure(channel, failure).await.error),
            }
        };
        let completed = self
            .context
            .in_time(complete_work)
            .await
            .map_err(ResourceError::transient);
        let (channel, xid) = completed.flatten().map_err(CommitFailure::RolledBack)?;
        let commit = async { Ok(self.run_to_end(channel, Script::default(), "commit").await) };
        match (within(COMMIT_TIMEOUT, commit).await, xid) {
            (Ok(Ok(_)), _) => {}
            (Ok(Err((Failure { error, .. }, true))), _)
            | (Ok(Err((Failure { error, .. }, _))) | Err(error), None) => {
                return Err(CommitFailure::RolledBack(error));
            }
            (Ok(Err((Failure { error, .. }, false))) | Err(error), Some(xid)) => {
                self.settle(&xid, error).await?
            }
        }
        self.note_committed();
        Ok(())
    }

    async fn commit_with_decision(&self, row: &CommitRow) -> Result<(), CommitFailure> {
        let (channel, mut script) = self
            .wrap_up(true)
            .await
            .map_err(CommitFailure::RolledBack)?;
        let marker = self.state.lock().flushes;
        let row_at = script.push(&row.statement(marker, self.server.challenged_start()));
        // From here on, ending the backend could cut short its wait for a synchronous standby.
        self.state.lock().tag = None;
        match self.run_to_end(channel, script, "commit").await {
            Ok(_) => {
                self.note_committed();
                Ok(())
            }
            Err((
                Failure {
                    error,
                    refused_at: Some(place),
                    is_guard,
                },
                _,
            )) if place < row_at || is_guard => {
                if error.kind() == ErrorKind::Transient {
                    // It may be another server now, which has to meet the challenge again.
                    self.server.forget_profile();
                }
                Err(CommitFailure::RolledBack(error))
            }
            Err((failure, _)) => Err(CommitFailure::Unknown(failure.error)),
        }
    }

    async fn rollback(&self) -> Result<Finish, ResourceError> {
        let phase = self.state.lock().phase;
        if phase != Phase::Prepared {
            self.roll_back_work().await?;
        }
        match phase {
            Phase::Unprepared => Ok(Finish::Done),
            _ => finish_prepared(&self.server.commits, "rollback", &self.context.xid).await,
        }
    }
}
