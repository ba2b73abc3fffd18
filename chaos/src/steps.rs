//! Getting at each step of the protocol, by wrapping a resource.
//!
//! Register `hook.wrap(handle.participant())` in place of the handle, and enlist the handle as
//! usual. The [`Hook`] is awaited before and after each call that the coordinator makes, so it can
//! record the call, delay it or block there for good.

use std::any::Any;
use std::fmt;
use std::str::FromStr;
use std::sync::Arc;

use async_trait::async_trait;
use futures_util::future::BoxFuture;
use handfast_coordinator::admin::{Decision, Finding, Holding};
use handfast_coordinator::participant::{
    Branch, BranchContext, CommitFailure, CommitRow, Companion, Finish, LogChallenge, Participant,
    Prepared, Scan, Vote, Work,
};
use handfast_coordinator::{LogId, ResourceError, Xid};

/// A call from the coordinator to a resource.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Call {
    /// [`Participant::start`].
    Start,
    /// [`Branch::end`].
    End,
    /// [`Branch::prepare`].
    Prepare,
    /// [`Branch::commit`].
    Commit,
    /// [`Branch::commit_one_phase`].
    CommitOnePhase,
    /// [`Branch::commit_with_decision`].
    CommitWithDecision,
    /// [`Branch::rollback`].
    Rollback,
    /// [`Participant::recover`].
    Scan,
    /// [`Participant::commit`].
    CommitByXid,
    /// [`Participant::rollback`].
    RollbackByXid,
}

const CALL_NAMES: [(Call, &str); 10] = [
    (Call::Start, "start"),
    (Call::End, "end"),
    (Call::Prepare, "prepare"),
    (Call::Commit, "commit"),
    (Call::CommitOnePhase, "commit-one-phase"),
    (Call::CommitWithDecision, "commit-with-decision"),
    (Call::Rollback, "rollback"),
    (Call::Scan, "scan"),
    (Call::CommitByXid, "commit-by-xid"),
    (Call::RollbackByXid, "rollback-by-xid"),
];

/// Which side of a [`Call`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Moment {
    /// The resource has not been called yet.
    Before,
    /// The resource has answered, well or badly, and the coordinator has yet to hear it.
    After,
}

/// A point in the protocol, written as in `after-prepare:orders`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Step {
    /// Before or after the call.
    pub moment: Moment,
    /// The call.
    pub call: Call,
    /// The name of the resource that is called.
    pub resource: String,
}

impl Step {
    /// The step at `moment` of `call` on `resource`.
    pub fn new(moment: Moment, call: Call, resource: &str) -> Self {
        Self {
            moment,
            call,
            resource: resource.to_owned(),
        }
    }
}

impl fmt::Display for Step {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let moment = match self.moment {
            Moment::Before => "before",
            Moment::After => "after",
        };
        let call = CALL_NAMES.iter().find(|(call, _)| *call == self.call);
        let call = call.map_or("", |(_, name)| name);
        write!(f, "{moment}-{call}:{}", self.resource)
    }
}

impl FromStr for Step {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let resource = text.split_once(':').unwrap_or_default().1;
        let sides =
            |(call, _)| [Moment::Before, Moment::After].map(|m| Self::new(m, call, resource));
        let mut steps = CALL_NAMES.into_iter().flat_map(sides);
        steps
            .find(|step| step.to_string() == text)
            .ok_or_else(|| "a step looks like after-prepare:orders".to_owned())
    }
}

/// What a wrapped participant awaits at each step. It is cheap to clone.
#[derive(Clone)]
pub struct Hook(Arc<dyn Fn(Step) -> BoxFuture<'static, ()> + Send + Sync>);

impl Hook {
    /// Makes a hook from an async function.
    pub fn new<F>(hook: impl Fn(Step) -> F + Send + Sync + 'static) -> Self
    where
        F: Future<Output = ()> + Send + 'static,
    {
        Self(Arc::new(move |step| Box::pin(hook(step))))
    }

    /// Wraps a participant, so that the calls to it and to its branches pass through this hook.
    pub fn wrap(&self, inner: Arc<dyn Participant>) -> Arc<dyn Participant> {
        Arc::new(Hooked {
            resource: inner.name().into(),
            hook: self.clone(),
            inner,
        })
    }
}

struct Hooked<T> {
    inner: T,
    resource: Arc<str>,
    hook: Hook,
}

impl<T> Hooked<T> {
    async fn step<R>(&self, call: Call, work: impl Future<Output = R>) -> R {
        (self.hook.0)(Step::new(Moment::Before, call, &self.resource)).await;
        let answer = work.await;
        (self.hook.0)(Step::new(Moment::After, call, &self.resource)).await;
        answer
    }
}

#[async_trait]
impl Participant for Hooked<Arc<dyn Participant>> {
    fn name(&self) -> &str {
        &self.resource
    }

    fn note_log(&self, log: LogId) {
        self.inner.note_log(log);
    }

    async fn start(&self, context: &BranchContext) -> Result<Box<dyn Branch>, ResourceError> {
        Ok(Box::new(Hooked {
            inner: self.step(Call::Start, self.inner.start(context)).await?,
            resource: self.resource.clone(),
            hook: self.hook.clone(),
        }))
    }

    async fn recover(&self) -> Result<Scan, ResourceError> {
        self.step(Call::Scan, self.inner.recover()).await
    }

    async fn commit(&self, xid: &Xid, receipt: Option<&str>) -> Result<Finish, ResourceError> {
        self.step(Call::CommitByXid, self.inner.commit(xid, receipt))
            .await
    }

    async fn rollback(&self, xid: &Xid, receipt: Option<&str>) -> Result<Finish, ResourceError> {
        self.step(Call::RollbackByXid, self.inner.rollback(xid, receipt))
            .await
    }

    async fn is_in_log(&self, log: &dyn LogChallenge) -> Result<bool, ResourceError> {
        self.inner.is_in_log(log).await
    }

    fn companion(self: Arc<Self>) -> Option<Arc<dyn Companion>> {
        self.inner.clone().companion()
    }

    async fn forget(&self, xid: &Xid) -> Result<(), ResourceError> {
        self.inner.forget(xid).await
    }

    async fn inspect(&self) -> Result<Scan, ResourceError> {
        self.inner.inspect().await
    }

    async fn holdings(&self, prepared: &[Prepared]) -> Result<Vec<Holding>, ResourceError> {
        self.inner.holdings(prepared).await
    }

    async fn finish_plain(&self, name: &str, decision: Decision) -> Result<Finish, ResourceError> {
        self.inner.finish_plain(name, decision).await
    }

    async fn diagnose(&self) -> Result<Vec<Finding>, ResourceError> {
        self.inner.diagnose().await
    }

    async fn rehearse(&self, work: &(dyn Any + Send + Sync)) -> Result<(), ResourceError> {
        self.inner.rehearse(work).await
    }
}

#[async_trait]
impl Branch for Hooked<Box<dyn Branch>> {
    fn work(&self) -> &(dyn Any + Send + Sync) {
        self.inner.work()
    }

    async fn end(&self) -> Result<Work, ResourceError> {
        self.step(Call::End, self.inner.end()).await
    }

    async fn prepare(&self) -> Result<Vote, ResourceError> {
        self.step(Call::Prepare, self.inner.prepare()).await
    }

    async fn commit(&self) -> Result<Finish, ResourceError> {
        self.step(Call::Commit, self.inner.commit()).await
    }

    async fn commit_one_phase(&self) -> Result<(), CommitFailure> {
        self.step(Call::CommitOnePhase, self.inner.commit_one_phase())
            .await
    }

    async fn rollback(&self) -> Result<Finish, ResourceError> {
        self.step(Call::Rollback, self.inner.rollback()).await
    }

    async fn is_read_only(&self) -> Result<bool, ResourceError> {
        self.inner.is_read_only().await
    }

    async fn commit_with_decision(&self, row: &CommitRow) -> Result<(), CommitFailure> {
        let commit = self.inner.commit_with_decision(row);
        self.step(Call::CommitWithDecision, commit).await
    }
}
