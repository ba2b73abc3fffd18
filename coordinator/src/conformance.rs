//! The checks that every [`Participant`] must pass. They drive it directly, and need no log.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::try_join_all;
use tokio::time::Instant;

use crate::participant::{Branch, BranchContext, Enlist, Finish, Participant, PreparedId, Vote};
use crate::protocol::Decision;
use crate::{BoxError, LogId, TransactionId, Xid};

/// How long a condition may take to come true, on a busy machine.
const PATIENCE: Duration = Duration::from_secs(60);

/// Connects the checks to one kind of resource, on a real server.
pub trait Fixture {
    /// The handle that applications enlist.
    type Resource: Enlist;

    /// Opens the resource anew, as another process would: same name and server, nothing shared.
    fn open(&self) -> impl Future<Output = Result<Self::Resource, BoxError>>;

    /// Does one unit of work, such as an insert or a send, through the branch's
    /// [guard](TestBranch::guard). The key is of letters and digits.
    fn write(
        &self,
        resource: &Self::Resource,
        branch: &TestBranch,
        key: &str,
    ) -> impl Future<Output = Result<(), BoxError>>;

    /// Counts the committed units of work under a key, without waiting for open branches.
    fn count(&self, key: &str) -> impl Future<Output = Result<usize, BoxError>>;
}

/// A check that a participant failed.
#[derive(Debug, thiserror::Error)]
#[error("{check}: {cause}")]
pub struct Violation {
    /// The name of the check.
    pub check: &'static str,
    /// What went wrong.
    #[source]
    pub cause: BoxError,
}

impl Violation {
    /// Runs one check, with a time limit.
    pub async fn unless(
        check: &'static str,
        run: impl Future<Output = Result<(), BoxError>>,
    ) -> Result<(), Self> {
        let result = tokio::time::timeout(2 * PATIENCE, Box::pin(run)).await;
        result
            .unwrap_or_else(|_| Err("it did not finish".into()))
            .map_err(|cause| Self { check, cause })
    }
}

/// Runs every check, and stops at the first that fails.
pub async fn check_participant(fixture: &impl Fixture) -> Result<(), Violation> {
    use Decision::{Abort, Commit};
    let suite = Suite(fixture);
    Violation::unless("one-phase commit", suite.one_phase()).await?;
    Violation::unless("two-phase commit", suite.two_phase(Commit)).await?;
    Violation::unless("rollback after prepare", suite.two_phase(Abort)).await?;
    Violation::unless("rollback and drop before prepare", suite.unprepared()).await?;
    Violation::unless("commit by another process", suite.recovered(Commit)).await?;
    Violation::unless("rollback by another process", suite.recovered(Abort)).await?;
    Violation::unless("a branch with no work", suite.empty()).await?;
    Violation::unless("an unknown xid", suite.unknown_xid()).await?;
    Violation::unless("concurrent branches", suite.concurrent()).await
}

/// A branch that a check drives by hand.
pub struct TestBranch {
    /// The branch.
    pub branch: Box<dyn Branch>,
    /// What it was started with.
    pub context: BranchContext,
}

impl TestBranch {
    /// Starts a branch under a random xid.
    pub async fn start(resource: &impl Enlist) -> Result<Self, BoxError> {
        let participant = resource.participant();
        let context = BranchContext {
            xid: random_xid(participant.name()),
            service: "conformance".into(),
            isolation: None,
            timeout: PATIENCE,
            deadline: Instant::now() + PATIENCE,
            keep: None,
        };
        Ok(Self {
            branch: participant.start(&context).await?,
            context,
        })
    }

    /// The guard that `enlist` would give.
    pub async fn guard<R: Enlist>(&self, resource: &R) -> Result<R::Guard<'_>, BoxError> {
        Ok(resource.access(self.branch.work(), &self.context).await?)
    }

    /// Ends the work and commits it in one phase.
    pub async fn commit(self) -> Result<(), BoxError> {
        self.branch.end().await?;
        Ok(self.branch.commit_one_phase().await?)
    }

    /// Ends the work and prepares it. Returns the server and the receipt of the vote.
    pub async fn prepare(&self) -> Result<(String, Option<String>), BoxError> {
        self.branch.end().await?;
        match self.branch.prepare().await? {
            Vote::Prepared { server, receipt } => Ok((server, receipt)),
            Vote::ReadOnly => Err("a branch that had done work voted read-only".into()),
        }
    }
}

/// Fails with `complaint` unless `condition` holds.
pub fn ensure(condition: bool, complaint: &str) -> Result<(), BoxError> {
    if condition {
        Ok(())
    } else {
        Err(complaint.into())
    }
}

/// Fails with `complaint` unless `condition` comes true within a minute.
pub async fn eventually(
    complaint: &str,
    mut condition: impl AsyncFnMut() -> Result<bool, BoxError>,
) -> Result<(), BoxError> {
    let deadline = Instant::now() + PATIENCE;
    while !condition().await? {
        ensure(Instant::now() < deadline, complaint)?;
        tokio::time::sleep(Duration::from_millis(50)).await;
    }
    Ok(())
}

/// Finishes a prepared branch as recovery would. A server may need a moment to notice that the
/// branch's own connection has closed.
pub async fn finish_elsewhere(
    participant: &dyn Participant,
    xid: &Xid,
    decision: Decision,
) -> Result<(), BoxError> {
    eventually("another process could not finish the branch", async || {
        Ok(finish(participant, xid, decision, None).await? == Finish::Done)
    })
    .await
}

async fn finish(
    participant: &dyn Participant,
    xid: &Xid,
    decision: Decision,
    receipt: Option<&str>,
) -> Result<Finish, BoxError> {
    Ok(match decision {
        Decision::Commit => participant.commit(xid, receipt).await?,
        Decision::Abort => participant.rollback(xid, receipt).await?,
    })
}

fn random_xid(resource: &str) -> Xid {
    let id = TransactionId {
        incarnation: rand::random_range(0..i64::MAX),
        sequence: 1,
    };
    Xid::of_branch(LogId(rand::random()), id, resource)
}

async fn is_listed(participant: &dyn Participant, xid: &Xid) -> Result<bool, BoxError> {
    let id = PreparedId::Xid(xid.clone());
    Ok(participant
        .recover()
        .await?
        .prepared
        .iter()
        .any(|prepared| prepared.id == id))
}

struct Suite<'a, F>(&'a F);

impl<F: Fixture> Suite<'_, F> {
    async fn written(&self, resource: &F::Resource) -> Result<(TestBranch, String), BoxError> {
        let (branch, key) = (
            TestBranch::start(resource).await?,
            format!("k{:016x}", rand::random::<u64>()),
        );
        self.0.write(resource, &branch, &key).await?;
        Ok((branch, key))
    }

    async fn expect(&self, key: &str, decision: Decision) -> Result<(), BoxError> {
        if decision == Decision::Abort {
            return ensure(
                self.0.count(key).await? == 0,
                "work shows that was not committed",
            );
        }
        eventually("committed work does not show", async || {
            Ok(self.0.count(key).await? > 0)
        })
        .await?;
        ensure(self.0.count(key).await? == 1, "work took effect twice")
    }

    async fn stranger(&self) -> Result<Arc<dyn Participant>, BoxError> {
        Ok(self.0.open().await?.participant())
    }

    async fn one_phase(&self) -> Result<(), BoxError> {
        let resource = self.0.open().await?;
        let (branch, key) = self.written(&resource).await?;
        self.expect(&key, Decision::Abort).await?;
        branch.commit().await?;
        self.expect(&key, Decision::Commit).await
    }

    async fn two_phase(&self, decision: Decision) -> Result<(), BoxError> {
        let (resource, stranger) = (self.0.open().await?, self.stranger().await?);
        let (test, key) = self.written(&resource).await?;
        let (server, _) = test.prepare().await?;
        ensure(
            stranger.recover().await?.server == server,
            "the vote and the scan name different servers",
        )?;
        ensure(
            is_listed(&*stranger, &test.context.xid).await?,
            "a prepared branch is not listed",
        )?;
        self.expect(&key, Decision::Abort).await?;
        let finish = match decision {
            Decision::Commit => test.branch.commit().await?,
            Decision::Abort => test.branch.rollback().await?,
        };
        ensure(
            finish == Finish::Done,
            "the branch was not reported as finished",
        )?;
        ensure(
            !is_listed(&*stranger, &test.context.xid).await?,
            "a finished branch is still listed",
        )?;
        self.expect(&key, decision).await
    }

    async fn unprepared(&self) -> Result<(), BoxError> {
        let resource = self.0.open().await?;
        let (rolled_back, first) = self.written(&resource).await?;
        rolled_back.branch.rollback().await?;
        let late = self.0.write(&resource, &rolled_back, &first);
        ensure(late.await.is_err(), "a branch took work after its rollback")?;
        let (dropped, second) = self.written(&resource).await?;
        drop((rolled_back, dropped));
        // A later branch on the same connections must not carry their work along.
        let (later, third) = self.written(&resource).await?;
        later.commit().await?;
        self.expect(&third, Decision::Commit).await?;
        self.expect(&first, Decision::Abort).await?;
        self.expect(&second, Decision::Abort).await
    }

    async fn recovered(&self, decision: Decision) -> Result<(), BoxError> {
        let (resource, stranger) = (self.0.open().await?, self.stranger().await?);
        let (test, key) = self.written(&resource).await?;
        let ((_, receipt), xid) = (test.prepare().await?, test.context.xid.clone());
        drop((test, resource));
        // Refusing is as good as doing nothing.
        let _ = stranger.forget(&xid).await;
        ensure(
            is_listed(&*stranger, &xid).await?,
            "a prepared branch did not outlive its owner, or a forget",
        )?;
        self.expect(&key, Decision::Abort).await?;
        finish_elsewhere(&*stranger, &xid, decision).await?;
        let again = finish(&*stranger, &xid, decision, receipt.as_deref()).await?;
        ensure(
            again == Finish::UnknownXid,
            "finishing a branch twice did not answer UnknownXid",
        )?;
        ensure(
            !is_listed(&*stranger, &xid).await?,
            "a finished branch is still listed",
        )?;
        self.expect(&key, decision).await
    }

    async fn empty(&self) -> Result<(), BoxError> {
        let resource = self.0.open().await?;
        let test = TestBranch::start(&resource).await?;
        drop(test.guard(&resource).await?);
        test.branch.end().await?;
        let vote = test.branch.prepare().await?;
        let is_held = is_listed(&*resource.participant(), &test.context.xid).await?;
        ensure(
            vote != Vote::ReadOnly || !is_held,
            "a branch voted read-only and stayed prepared",
        )?;
        ensure(
            test.branch.commit().await? != Finish::Heuristic,
            "an empty branch was reported as damaged",
        )?;
        ensure(
            !is_listed(&*resource.participant(), &test.context.xid).await?,
            "a finished branch is still listed",
        )?;
        TestBranch::start(&resource).await?.commit().await
    }

    async fn unknown_xid(&self) -> Result<(), BoxError> {
        let resource = self.0.open().await?;
        let (live, key) = self.written(&resource).await?;
        let participant = resource.participant();
        for decision in [Decision::Commit, Decision::Abort] {
            let answer = finish(
                &*participant,
                &random_xid(participant.name()),
                decision,
                None,
            )
            .await?;
            ensure(
                answer == Finish::UnknownXid,
                "an unknown xid did not answer UnknownXid",
            )?;
        }
        live.commit().await?;
        self.expect(&key, Decision::Commit).await
    }

    async fn concurrent(&self) -> Result<(), BoxError> {
        let resource = self.0.open().await?;
        let branches = try_join_all((0..4).map(|_| self.written(&resource))).await?;
        try_join_all(branches.iter().map(|(test, _)| test.prepare())).await?;
        for (index, (test, key)) in branches.iter().enumerate().rev() {
            if index % 2 == 0 {
                test.branch.commit().await?;
                self.expect(key, Decision::Commit).await?;
            } else {
                test.branch.rollback().await?;
                self.expect(key, Decision::Abort).await?;
            }
        }
        Ok(())
    }
}
