//! The task that sees one transaction through, whatever becomes of the code that began it.

use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use tokio::sync::oneshot;
use tokio::time::Instant;
use tokio_util::task::task_tracker::TaskTrackerToken;
use tracing::Span;

use crate::completion::Completion;
use crate::lane::LaneState;
use crate::participant::Branch;
use crate::protocol::Decision;
use crate::resource::Resource;
use crate::{Coordinator, Error, TransactionId, Xid};

pub(crate) type Reply = oneshot::Sender<Result<(), Error>>;

pub(crate) enum Command {
    Commit(Reply),
    Rollback(oneshot::Sender<()>),
}

pub(crate) struct Enlisted {
    pub(crate) resource: Arc<Resource>,
    pub(crate) xid: Xid,
    pub(crate) branch: Arc<dyn Branch>,
    pub(crate) span: Span,
}

/// What user code and the supervisor share.
pub(crate) struct Ledger {
    pub(crate) id: TransactionId,
    pub(crate) timeout: Duration,
    pub(crate) deadline: Instant,
    pub(crate) lane: Option<Arc<LaneState>>,
    pub(crate) span: Span,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    enlisted: Vec<Enlisted>,
    is_sealed: bool,
    is_rollback_only: bool,
    callbacks: Vec<(Decision, BoxFuture<'static, ()>)>,
}

impl Ledger {
    pub(crate) fn new(id: TransactionId, timeout: Duration, lane: Option<Arc<LaneState>>) -> Self {
        Self {
            id,
            timeout,
            deadline: Instant::now() + timeout,
            lane,
            span: tracing::info_span!("transaction", %id, outcome = tracing::field::Empty),
            state: Mutex::default(),
        }
    }

    pub(crate) fn add(&self, enlisted: Enlisted) -> Result<(), Error> {
        let mut state = self.state.lock();
        if state.is_sealed {
            return Err(Error::TimedOut(self.timeout));
        }
        state.enlisted.push(enlisted);
        Ok(())
    }

    /// Takes the branches. No more can be added.
    pub(crate) fn seal(&self) -> Vec<Enlisted> {
        let mut state = self.state.lock();
        state.is_sealed = true;
        std::mem::take(&mut state.enlisted)
    }

    pub(crate) fn set_rollback_only(&self) {
        self.state.lock().is_rollback_only = true;
    }

    /// Why the transaction cannot commit, if that is already certain.
    pub(crate) fn doom(&self) -> Option<Error> {
        if Instant::now() >= self.deadline {
            Some(Error::TimedOut(self.timeout))
        } else {
            self.state
                .lock()
                .is_rollback_only
                .then_some(Error::RollbackOnly)
        }
    }

    pub(crate) fn on(&self, decision: Decision, callback: BoxFuture<'static, ()>) {
        self.state.lock().callbacks.push((decision, callback));
    }

    /// Runs the callbacks for this outcome, once.
    pub(crate) async fn announce(&self, outcome: Decision) {
        let callbacks = std::mem::take(&mut self.state.lock().callbacks);
        for (decision, callback) in callbacks {
            if decision == outcome && AssertUnwindSafe(callback).catch_unwind().await.is_err() {
                tracing::error!(id = %self.id, "a transaction's callback panicked");
            }
        }
    }
}

pub(crate) async fn supervise(
    coordinator: Coordinator,
    ledger: Arc<Ledger>,
    mut orders: oneshot::Receiver<Command>,
    _tracked: TaskTrackerToken,
) {
    let shared = coordinator.shared();
    let order = tokio::select! {
        biased;
        order = &mut orders => Some(order),
        () = tokio::time::sleep_until(ledger.deadline) => None,
        () = shared.stop.cancelled() => {
            orders.close();
            None
        }
    };
    let completion = Completion::new(shared, &ledger);
    let order = match (order, ledger.doom()) {
        (Some(Ok(Command::Commit(reply))), None) => {
            // Cut off, a commit leaves what a crash would, and recovery takes over.
            tokio::select! {
                biased;
                () = shared.stop.cancelled() => {}
                () = Box::pin(completion.commit(reply)) => {}
            }
            return;
        }
        (Some(order), _) => {
            Box::pin(completion.roll_back()).await;
            order.ok()
        }
        (None, _) => {
            Box::pin(completion.roll_back()).await;
            shared
                .stop
                .run_until_cancelled(&mut orders)
                .await
                .and_then(Result::ok)
                .or_else(|| {
                    orders.close();
                    orders.try_recv().ok()
                })
        }
    };
    ledger.announce(Decision::Abort).await;
    // The caller may have gone, and then nobody needs the answer.
    match order {
        Some(Command::Commit(reply)) => {
            let cause = ledger.doom().unwrap_or(Error::ShuttingDown).into();
            let _ = reply.send(Err(Error::RolledBack {
                id: ledger.id,
                cause,
            }));
        }
        Some(Command::Rollback(reply)) => drop(reply),
        None => {}
    }
}
