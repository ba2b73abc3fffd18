//! A transaction as user code holds it. Its outcome is brought about by a task of its own, the
//! [supervisor](crate::supervisor), so that dropping any future here is safe.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;
use tokio::sync::{OnceCell, oneshot};
use tokio::time::Instant;
use tracing::{Instrument, Span};

use crate::lane::{Keep, LaneState};
use crate::options::check_timeout;
use crate::participant::{Branch, BranchContext, Enlist};
use crate::protocol::Decision;
use crate::resource::Resource;
use crate::supervisor::{Command, Enlisted, Ledger, supervise};
use crate::{BoxError, Coordinator, Error, Isolation, Options, ResourceError, TransactionId, Xid};

/// A global transaction. Dropping it rolls it back, and so does its timeout.
#[must_use = "a transaction rolls back unless it is committed"]
pub struct Transaction {
    coordinator: Coordinator,
    ledger: Arc<Ledger>,
    isolation: Option<Isolation>,
    resources: Arc<[Arc<Resource>]>,
    /// One for each resource, so that a guard can borrow its branch for as long as `self`.
    slots: Box<[Slot]>,
    command: oneshot::Sender<Command>,
}

type Slot = OnceCell<(BranchContext, Arc<dyn Branch>)>;

impl Transaction {
    pub(crate) fn begin(
        coordinator: &Coordinator,
        options: &Options,
        lane: Option<Arc<LaneState>>,
    ) -> Result<Self, Error> {
        let shared = coordinator.shared();
        let timeout = check_timeout(options.timeout.unwrap_or(shared.timeout))?;
        // Taken before the check, so that a shutdown either refuses this or waits for it.
        let tracked = shared.transactions.token();
        if coordinator.refuses_transactions() {
            return Err(Error::ShuttingDown);
        }
        let ledger = Arc::new(Ledger::new(shared.lease.open_transaction(), timeout, lane));
        let (command, orders) = oneshot::channel();
        shared.runtime.spawn(
            supervise(coordinator.clone(), ledger.clone(), orders, tracked)
                .instrument(ledger.span.clone()),
        );
        let resources = shared.resources();
        Ok(Self {
            coordinator: coordinator.clone(),
            ledger,
            isolation: options.isolation,
            slots: resources.iter().map(|_| OnceCell::new()).collect(),
            resources,
            command,
        })
    }

    /// The id by which the outcome can be looked up.
    pub fn id(&self) -> TransactionId {
        self.ledger.id
    }

    /// The transaction's `tracing` span. [`Coordinator::run`] runs its work inside it.
    pub fn span(&self) -> &Span {
        &self.ledger.span
    }

    /// The coordinator that runs it.
    pub fn coordinator(&self) -> &Coordinator {
        &self.coordinator
    }

    /// How long is left until the timeout.
    pub fn time_left(&self) -> Duration {
        self.ledger
            .deadline
            .saturating_duration_since(Instant::now())
    }

    /// Joins a registered resource to the transaction, and returns the guard to work through: a
    /// sqlx connection for a database, and sends and acknowledgements for a broker.
    ///
    /// Call it as often as you like; a resource has one branch. A database's guard is exclusive:
    /// asking for a second while the first is alive is an error.
    pub fn enlist<'t, R: Enlist>(
        &'t self,
        resource: &'t R,
    ) -> BoxFuture<'t, Result<R::Guard<'t>, Error>> {
        // Boxed, so that callers' futures are provably Send whatever the guard's lifetime.
        Box::pin(async move {
            let participant = resource.participant();
            let name = participant.name();
            let index = self.resources.iter().position(|known| known.name() == name).ok_or_else(|| {
                Error::Config(format!("resource {name} is not registered with the coordinator, so it could not be recovered"))
            })?;
            if let Some(guard) = resource.without_branch(self) {
                return Ok(guard);
            }
            let (context, branch) = self.slots[index]
                .get_or_try_init(|| self.start_branch(index))
                .await?;
            let guard = context
                .in_time(resource.access(branch.work(), context))
                .await?;
            guard.map_err(|cause| Error::resource(name, cause))
        })
    }

    async fn start_branch(&self, index: usize) -> Result<(BranchContext, Arc<dyn Branch>), Error> {
        let (shared, resource, ledger) = (
            self.coordinator.shared(),
            &self.resources[index],
            &self.ledger,
        );
        let context = BranchContext {
            xid: match self.slots.iter().find_map(Slot::get) {
                Some((other, _)) => other.xid.sibling(resource.name()),
                None => Xid::of_branch(shared.log.id, ledger.id, resource.name()),
            },
            service: shared.lease.service.clone(),
            isolation: self.isolation,
            timeout: ledger.timeout,
            deadline: ledger.deadline,
            keep: ledger.lane.clone().map(|lane| Keep {
                lane,
                resource: index,
            }),
        };
        let branch = context
            .in_time(resource.participant.start(&context))
            .await?;
        let branch: Arc<dyn Branch> = branch
            .map_err(|cause| Error::resource(resource.name(), cause))?
            .into();
        ledger.add(Enlisted {
            resource: resource.clone(),
            xid: context.xid.clone(),
            branch: branch.clone(),
            span: tracing::info_span!(parent: &ledger.span, "branch", resource = resource.name()),
        })?;
        Ok((context, branch))
    }

    /// Makes sure that the transaction rolls back, even if `commit` is called.
    pub fn set_rollback_only(&self) {
        self.ledger.set_rollback_only();
    }

    /// Whether the transaction can only roll back: it was marked so, or it has timed out.
    pub fn is_rollback_only(&self) -> bool {
        self.ledger.doom().is_some()
    }

    /// Runs `callback` once the transaction is known to have committed.
    ///
    /// Callbacks run in the order of registration, before `commit` returns; after an unknown
    /// outcome, they run when this process learns it. A panic in one is contained. They are not
    /// durable: for what must survive a crash, send a message.
    pub fn after_commit(&self, callback: impl Future<Output = ()> + Send + 'static) {
        self.ledger.on(Decision::Commit, Box::pin(callback));
    }

    /// Runs `callback` once the transaction is known to have rolled back, whatever the reason,
    /// on the same terms as [`after_commit`](Self::after_commit).
    pub fn after_rollback(&self, callback: impl Future<Output = ()> + Send + 'static) {
        self.ledger.on(Decision::Abort, Box::pin(callback));
    }

    /// Commits. The only errors are [`Error::RolledBack`] and [`Error::Unknown`].
    ///
    /// `Ok` means that the decision is durable. Every branch that can be reached has committed
    /// by then, and the others will when they are back. If this future is dropped after it was
    /// first polled, the commit goes on.
    pub async fn commit(self) -> Result<(), Error> {
        let id = self.id();
        let (reply, answer) = oneshot::channel();
        if !self.order(Command::Commit(reply)) {
            return Err(Error::RolledBack {
                id,
                cause: Error::ShuttingDown.into(),
            });
        }
        answer.await.unwrap_or_else(|_| {
            let cause = ResourceError::unavailable("the coordinator stopped during the commit");
            Err(Error::Unknown { id, cause })
        })
    }

    /// Rolls back. It cannot fail: a server that cannot be reached rolls back by itself.
    pub async fn rollback(self) {
        let (reply, done) = oneshot::channel();
        self.order(Command::Rollback(reply));
        let _ = done.await;
    }

    /// Rolls back, and returns the [`Error::RolledBack`] for `cause`. After a timeout the cause
    /// is [`Error::TimedOut`] instead, since whatever failed then failed because of it.
    pub async fn rollback_because(self, cause: impl Into<BoxError>) -> Error {
        let cause = if self.time_left().is_zero() {
            Error::TimedOut(self.ledger.timeout).into()
        } else {
            cause.into()
        };
        let id = self.id();
        self.rollback().await;
        Error::RolledBack { id, cause }
    }

    /// Returns false if the supervisor has already been stopped.
    fn order(self, command: Command) -> bool {
        // From here on the supervisor alone holds the branches, and decides when they drop.
        drop(self.slots);
        self.command.send(command).is_ok()
    }
}

impl fmt::Debug for Transaction {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Transaction").field(&self.id()).finish()
    }
}
